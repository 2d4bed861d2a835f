"""From format 1, where the names of files said what was live, to commits that list them.

`_convert` only reads, and gives the blobs that later formats add. A serving process writes them
beside the old ones and then changes `store.json`; until that one write, the store is whole in
format 1. A reader instead lays the same blobs over the folder, in memory. Parquet files and models
stay as they are, and so does the daemon's state, which `commits` reads.
"""

import hashlib
import re
import shutil
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from streamer.errors import Damaged
from streamer.store.blobs import Folder, sync_folder
from streamer.store.consistency import check_consistent
from streamer.store.manifest import Commit, DataFile, Header, Manifest, commit_span, opening_blobs
from streamer.store.marker import MARKER, new_marker
from streamer.store.numbered import Document, NumberedLog, read_json
from streamer.store.parquet import describe_file, file_name, write_file
from streamer.store.policy import Policy, policy_document
from streamer.store.requests import CLOSED, Request, Verdict, verdicts_table
from streamer.store.tables import Tables
from streamer.store.upgrade.state_1 import stored_records

_OLD_TABLES = ("journal", "predictions", "outcomes", "rejects")
_NEW_FOLDERS = ("commits", "state", "placements", "policies", "closed")


class _OldCommit(msgspec.Struct, frozen=True):
    """A commit of format 1, with the steps that its owner may not have finished."""

    state: bytes = b""
    files: Sequence[tuple[str, str]] = ()  # a hidden draft, and the name that it is to have
    verdicts: Sequence[Verdict] = ()
    final: bool = False


class _OldHome(msgspec.Struct, frozen=True):
    partitions: tuple[str, ...]


@dataclass(eq=False)
class Overlay:
    """A folder with more blobs, and other names for some of its files, all only in memory."""

    folder: Folder
    added: dict[str, bytes] = field(default_factory=dict)
    drafts: dict[str, str] = field(default_factory=dict)  # by the name that each is to have
    covered: set[str] = field(default_factory=set)  # files whose rows a joined file also has

    def put(self, name: str, content: bytes) -> bool:
        self.added[name] = content
        return True

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if name in self.added:
            return self.added[name][start:stop]
        with suppress(FileNotFoundError, KeyError):
            return self.folder.get(self.drafts[name], start, stop)
        return self.folder.get(name, start, stop)

    def list(self, prefix: str) -> set[str]:
        on_disk = {name for name in self.folder.list(prefix) if not _is_from_an_attempt(name)}
        new = {name for name in [*self.added, *self.drafts] if name.startswith(prefix)}
        return (on_disk | new) - self.covered

    def delete(self, name: str) -> None:
        self.added.pop(name, None)

    def where(self, name: str) -> str:
        return self.folder.where(name)


def preview(path: Path) -> Overlay:
    """Show a store of format 1 as its migration would leave it, changing nothing on the disk."""
    while True:
        with suppress(FileNotFoundError):  # an old daemon is at work on it
            return _convert(Folder(path))


def migrate(folder: Folder, torn: bool) -> bytes:
    """Migrate the store in place, but for its `store.json`, whose new content this returns.

    With `torn`, files may be missing, as they are in a store that is about to be repaired.
    """
    path = folder.path
    converted = _convert(folder)
    if not torn:
        check_consistent(Tables(converted))
    written = [name for each in (*_NEW_FOLDERS, "verdicts") for name in folder.list(f"{each}/")]
    for name in [*filter(_is_from_an_attempt, written), *converted.covered]:
        folder.delete(name)
    for name, draft in converted.drafts.items():
        (path / draft).rename(path / name)
        sync_folder((path / name).parent)
    for name, content in converted.added.items():
        if name != MARKER:
            folder.put(name, content)
    return converted.added[MARKER]


def remove_leftovers(path: Path) -> None:
    """Delete what only format 1 read. `policy/` goes last, so that a killed removal is resumed."""
    folder = Folder(path)
    if not NumberedLog(folder, "policy").latest_number():
        return
    for name in folder.list("verdicts/"):
        if not commit_span(name):
            folder.delete(name)
    for child in path.glob("verdicts/*/"):
        with suppress(OSError):  # it holds a table of format 2
            child.rmdir()
    for table in _OLD_TABLES:
        for draft in path.glob(f"{table}/*/.*.parquet"):
            draft.unlink(missing_ok=True)
    for name in ("log", "symbols", "policy"):
        shutil.rmtree(path / name, ignore_errors=True)


def _convert(folder: Folder) -> Overlay:
    """Lay today's placements, commits, policy and marker over a folder of format 1."""
    overlay = Overlay(folder)
    commits = dict(_old_commits(folder))
    latest = [commit for _, commit in commits.values()]
    verdicts = _convert_requests(overlay, latest)
    placements = dict(_old_placements(folder, latest))
    overlay.put(NumberedLog(overlay, "placements").name(1), msgspec.json.encode(placements))
    last = list(commits)[-1:]  # the partition that keeps the verdicts of symbols without one
    for partition, (number, old) in commits.items():
        files = _live_files(overlay, partition, number, old)
        expired = dict.fromkeys(_OLD_TABLES, number)  # which also keeps compaction off these files
        header = Header(final=old.final, expired_commits=expired, expired_ns=_expired_ns(files))
        if own := [each for each in verdicts if placements.get(each.symbol, last)[-1] == partition]:
            name = file_name("verdicts", partition, 0, 0, 0)
            files.append(write_file(overlay, name, verdicts_table(own), (0, 0), own[-1].decided_ns))
        manifest = Manifest(partition, number, replace(header, added=tuple(files)))
        overlay.added |= opening_blobs(Commit(manifest, old.state))
    policy = _convert_policy(overlay)
    # From the content, so that a preview and the migration agree.
    seed = repr((policy, [(number, zlib.crc32(old.state)) for number, old in commits.values()]))
    overlay.put(MARKER, new_marker(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:7])))
    return overlay


def _old_commits(folder: Folder) -> Iterator[tuple[str, tuple[int, _OldCommit]]]:
    for path in sorted(folder.path.glob("log/*/")):
        old_log = NumberedLog(folder, f"log/{path.name}")
        if number := old_log.latest_number():
            content = folder.get(old_log.name(number))
            if zlib.crc32(content[4:]).to_bytes(4) != content[:4]:
                raise Damaged(folder.where(old_log.name(number)), "its checksum fails")
            yield path.name, (number, msgspec.msgpack.decode(content[4:], type=_OldCommit))


def _live_files(overlay: Overlay, partition: str, number: int, old: _OldCommit) -> list[DataFile]:
    """Format 1 read the files of a folder in order, without those that a joined file covers."""
    path = overlay.folder.path
    overlay.drafts |= {name: draft for draft, name in old.files if (path / draft).exists()}
    files = []
    for table in _OLD_TABLES:
        listed = set(filter(commit_span, overlay.list(f"{table}/{partition}/")))
        names = set(listed)
        if table == "predictions" and listed:
            # These expired oldest first. So if there are any, the last commit's must be there too.
            names |= {name for _, name in old.files if name.startswith(table)}
        spans = {name: span for name in names if (span := commit_span(name))}
        reached = -1
        for name in sorted(spans, key=lambda name: (spans[name][0], -spans[name][1])):
            if spans[name][1] <= reached:
                overlay.covered.add(name)
            elif spans[name][1] <= number:
                reached = spans[name][1]
                files.append(_described(overlay, name, spans[name], name in listed))
    return files


def _described(overlay: Overlay, name: str, span: tuple[int, int], exists: bool) -> DataFile:
    """A file that is rotten or missing stays live, so that whoever needs it is told."""
    size = 0
    written_ns = 0
    if exists:
        status = (overlay.folder.path / overlay.drafts.get(name, name)).stat()
        size = status.st_size
        written_ns = status.st_mtime_ns
        with suppress(Damaged):
            return describe_file(overlay, name, size, span, written_ns)
    known = (name, *span, size, None, 0, 0, 0)
    any_row = ("", chr(sys.maxunicode), -(2**63), 2**63 - 1)
    return DataFile(*known, *any_row, written_ns)


def _expired_ns(files: Sequence[DataFile]) -> int:
    """Format 1 did not record what had expired. All of that was older than the predictions."""
    kept = [file.min_ns for file in files if file.table == "predictions"]
    return min(kept, default=2**63 - 1)


def _convert_requests(overlay: Overlay, commits: Sequence[_OldCommit]) -> list[Verdict]:
    """Move the requests over, and give all verdicts, oldest first."""
    folder = overlay.folder
    verdicts = {(each.request, each.symbol): each for old in commits for each in old.verdicts}
    for name in sorted(folder.list("verdicts/")):
        if name.endswith(".json"):
            verdict = read_json(folder, name, Verdict)
            verdicts[verdict.request, verdict.symbol] = verdict
        elif name.endswith("/request"):
            overlay.put(CLOSED + read_json(folder, name, Request).id, folder.get(name))
    return sorted(verdicts.values(), key=lambda verdict: verdict.decided_ns)


def _old_placements(
    folder: Folder, commits: Sequence[_OldCommit]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Format 1 had a log for each symbol, under a hash of the name that the state holds."""
    symbols = {name for old in commits if old.state for name in stored_records(old.state)}
    for symbol in sorted(symbols):
        hashed = hashlib.sha256(symbol.encode(errors="surrogatepass")).hexdigest()[:24]
        home = Document(folder, f"symbols/{hashed}", _OldHome, _OldHome(())).read()
        if home.partitions:
            yield symbol, home.partitions


def _convert_policy(overlay: Overlay) -> Policy | None:
    policy = policy_document(overlay.folder, "policy").read()
    if policy and re.fullmatch(r"\d+ms", policy.sample):
        policy = replace(policy, sample=f"first:{policy.sample}")  # which is what it meant
    return policy_document(overlay).amend(lambda _: policy)


def _is_from_an_attempt(name: str) -> bool:
    """Tell whether a blob was written by a migration that was killed."""
    folder = name.partition("/")[0]
    return folder in _NEW_FOLDERS or (folder == "verdicts" and commit_span(name) is not None)
