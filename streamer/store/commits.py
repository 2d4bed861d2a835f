"""A partition's commit log: whoever appends the next commit owns the partition."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import pyarrow as pa

from streamer.errors import Damaged, Fenced
from streamer.store.files import Log, make_folder, names, sync
from streamer.store.parquet import write_table
from streamer.store.requests import Requests, Verdict
from streamer.store.store import TABLES, Store

Staged = tuple[
    str, str
]  # a durable dot-file and the name that it is to have, both from the store's root


class Commit(msgspec.Struct, frozen=True):
    """A partition's state, and what is still to be done once it is in the log. All of that can be done twice."""

    state: bytes = b""
    files: Sequence[Staged] = ()
    dropped: Sequence[str] = ()
    verdicts: Sequence[Verdict] = ()
    final: bool = False  # its owner served nothing after it


class Commits:
    def __init__(self, store: Store, partition: str) -> None:
        self._root, self._partition, self._requests = store.path, partition, Requests(store)
        self._log = Log(store.path / "log" / partition)
        self.claim_number = self._number = 0

    def latest_number(self) -> int:
        return self._log.number()

    def latest(self) -> tuple[int, Commit]:
        number, content = self._log.latest()
        if content is None:
            return 0, Commit(final=True)
        if _checksum(content[4:]) != content[:4]:
            raise Damaged(self._log.path(number), "its checksum fails")
        return number, msgspec.msgpack.decode(content[4:], type=Commit)

    def claim(self) -> Commit:
        """Take the partition by committing the latest commit again, then finish what its owner left undone."""
        while True:
            self._number, commit = self.latest()
            with suppress(Fenced):
                self._append(msgspec.structs.replace(commit, final=False))
                break
        self.claim_number = self._number
        self._remove_orphans()
        return commit

    def commit(self, commit: Commit, tables: Mapping[str, pa.Table]) -> None:
        """Data files first, under names that readers skip; then the commit; then the files' real names."""
        name = f"{self._number + 1:012}-{self._number + 1:012}.parquet"
        files = [self.stage(kind, name, table) for kind, table in tables.items() if len(table)]
        self._append(msgspec.structs.replace(commit, files=[*files, *commit.files]))

    def stage(self, kind: str, name: str, table: pa.Table) -> Staged:
        folder = Path(kind, self._partition)
        draft = folder / f".{self.claim_number}.{name}"
        make_folder(self._root / folder)
        try:
            write_table(table, self._root / draft)
            sync(self._root / draft)
        except FileNotFoundError:
            raise Fenced(self._partition) from None  # the next owner took it for an orphan
        except OSError:
            (self._root / draft).unlink(missing_ok=True)
            raise
        sync(self._root / folder)
        return str(draft), str(folder / name)

    def _append(self, commit: Commit) -> None:
        content = msgspec.msgpack.encode(commit)
        if not self._log.append(self._number + 1, _checksum(content) + content):
            raise Fenced(self._partition)
        self._number += 1
        self._finish(commit)

    def _finish(self, commit: Commit) -> None:
        for draft, name in commit.files:
            with suppress(FileNotFoundError):
                (self._root / draft).rename(self._root / name)
        for name in commit.dropped:
            (self._root / name).unlink(missing_ok=True)
        for folder in {Path(name).parent for _, name in commit.files}:
            sync(self._root / folder)
        for verdict in commit.verdicts:
            self._requests.answer(verdict)

    def _remove_orphans(self) -> None:
        """Only the drafts of earlier owners: a later one may be at work already."""
        for kind in TABLES:
            folder = self._root / kind / self._partition
            for name in names(folder, hidden=True):
                if (claim := name.split(".")[1]).isdecimal() and int(claim) < self.claim_number:
                    (folder / name).unlink(missing_ok=True)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)
