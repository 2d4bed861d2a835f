"""Writing a partition's commits. Whoever appends the next commit owns the partition."""

import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from streamer import clock
from streamer.errors import Fenced
from streamer.store.blobs import DRAFT_SUFFIX, Blobs, Unavailable, at_once
from streamer.store.manifest import (
    EVENT_TABLES,
    STATE_FOLDER,
    TABLES,
    Commit,
    DataFile,
    Manifest,
    commit_log,
    commit_span,
)
from streamer.store.parquet import FILE_ROWS, by_symbol, file_name, write_file
from streamer.store.requests import Verdict, verdicts_table
from streamer.store.store import Store

# A commit of so many rows has a backlog behind it. A smaller one leaves the cores to serving.
_ROWS_FOR_THREADS = 300_000


class CommitLog:
    """A partition's commits, as its owner writes them. The writer and the upkeep share one."""

    def __init__(self, store: Store, partition: str, last: Commit | None = None) -> None:
        """A new owner calls `claim` next. Expiry and repair give `last`, and so claim nothing."""
        self.partition = partition
        self._store = store
        self._blobs = store.blobs
        self._last = last or Commit(Manifest(partition))
        self._lock = threading.Lock()

    @property
    def manifest(self) -> Manifest:
        """The manifest of the last commit that this owner wrote."""
        return self._last.manifest

    def claim(self) -> Commit:
        """Take the partition by repeating its latest commit, and return that commit.

        The earlier owner's next commit then fails. So whatever it had written without committing
        can never become live, and is deleted here.
        """
        written = set(self._list_written())
        while True:
            last = self._last = self._store.latest(self.partition)
            with suppress(Fenced):
                self._append(*last.followed_by(last.state, final=False), patient=False)
                break
        at_once(self._blobs.delete, written - self.manifest.names())
        self._store.requests.refresh()
        self._store.requests.read_verdicts()
        return last

    def commit(
        self,
        state: bytes,
        tables: Mapping[str, pa.Table] | None = None,
        verdicts: Sequence[Verdict] = (),
        attach: Mapping[str, bytes | None] | None = None,
        final: bool = False,
    ) -> None:
        """Make the state, the rows and the verdicts durable, all or none. Raise Fenced.

        An attachment is written once and stays with later commits, until it is replaced or set to
        None. While S3 is unavailable this waits, until the store is told to give up.
        """
        tables = dict(tables or {})
        if verdicts:
            tables["verdicts"] = verdicts_table(verdicts)
        with self._lock:
            # 1. The rows. No reader finds them yet.
            files = self._write_tables(tables)
            # 2. The commit, which makes them live.
            commit, new_blobs = self._last.followed_by(
                state, files, attach=attach, final=final, documents=self._store.document_numbers()
            )
            self._append(commit, new_blobs, files)
        self._store.requests.note(verdicts)

    def replace_files(self, old: Sequence[DataFile], new: Sequence[DataFile] = ()) -> None:
        """Commit a compaction, or with no new files an expiry, and delete the old files."""
        with self._lock:
            last = self._last
            names = {file.name for file in old}
            changes = {} if new else _expiry_record(last.manifest, old)
            changes["documents"] = self._store.document_numbers()
            commit, new_blobs = last.followed_by(last.state, new, names, None, **changes)
            self._append(commit, new_blobs, new)
        for name in names:
            self._store.patiently(partial(self._blobs.delete, name))

    def _write_tables(self, tables: Mapping[str, pa.Table]) -> list[DataFile]:
        number = self._last.number + 1
        span = (number, number)
        pieces = {}
        for table, rows in tables.items():
            if len(rows) and table in EVENT_TABLES:
                rows = by_symbol(rows)
            for place, start in enumerate(range(0, len(rows), FILE_ROWS)):
                name = file_name(table, self.partition, *span, place)
                pieces[name] = rows.slice(start, FILE_ROWS)

        def write(name: str) -> DataFile:
            once = partial(write_file, self._blobs, name, pieces[name], span, clock.now_ns())
            return self._store.patiently(once)

        is_large = sum(map(len, pieces.values())) >= _ROWS_FOR_THREADS
        try:
            return at_once(write, pieces) if is_large else list(map(write, pieces))
        except Unavailable:
            raise
        except OSError:
            discard(self._blobs, pieces)  # the disk may be full
            raise

    def _append(
        self,
        commit: Commit,
        new_blobs: Mapping[str, bytes],
        new_files: Collection[DataFile] = (),
        patient: bool = True,
    ) -> None:
        """Write the commit, or raise Fenced.

        An owner is `patient` with S3, as it would otherwise not know whether its commit stands.
        Writing again is safe, since S3's `put` counts a blob with the same content as its own.
        """

        def write() -> bool:
            for name, content in new_blobs.items():
                self._blobs.put(name, content)
            return commit_log(self._blobs, self.partition).append(commit.number, commit.to_bytes())

        if not (self._store.patiently(write) if patient else write()):
            # The next owner may have built on this very commit, and then needs its files.
            with suppress(Unavailable):
                live = self._store.manifest(self.partition).names()
                written = {*new_blobs, *(file.name for file in new_files)}
                discard(self._blobs, written - live)
            raise Fenced(self.partition)
        outdated = set(self.manifest.state_blobs()) - set(commit.manifest.state_blobs())
        self._last = commit
        self._store.remember(commit)
        discard(self._blobs, (blob.name for blob in outdated))

    def _list_written(self) -> Iterable[str]:
        """List the files that the partition's owners have written, but none that a user added."""
        folders = [f"{top}/{self.partition}/" for top in (*TABLES, STATE_FOLDER, "commits")]
        for name in chain.from_iterable(at_once(self._blobs.list, folders)):
            if name.startswith(STATE_FOLDER) or commit_span(name) or name.endswith(DRAFT_SUFFIX):
                yield name


def discard(blobs: Blobs, names: Iterable[str]) -> None:
    """Delete blobs that no commit names. If that fails, the partition's next claim does it."""
    with suppress(OSError):
        for name in names:
            blobs.delete(name)


def _expiry_record(manifest: Manifest, expired: Sequence[DataFile]) -> dict[str, Any]:
    """Say how far rows have expired, so that `verify` can tell their absence from a loss."""
    header = manifest.header
    times = [file.max_ns for file in expired if file.table == "journal"]
    if header.expired_ns is not None:
        times.append(header.expired_ns)
    commits = dict(header.expired_commits)
    for file in expired:
        commits[file.table] = max(file.last_commit, commits.get(file.table, 0))
    return {"expired_commits": commits, "expired_ns": max(times, default=None)}
