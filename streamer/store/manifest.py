"""The form of a commit: a manifest that says which files are live, then the owner's state.

A commit is the blob `commits/PARTITION/N`. It holds four bytes of length, the compressed header and
the state, so a reader of tables fetches only its beginning. The header lists the recent changes to
the live files. All older files are in a catalog, a blob that is rewritten now and then. So the size
of a commit does not depend on the age of the store.
"""

import re
import secrets
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from streamer.errors import Damaged
from streamer.store.blobs import Blobs
from streamer.store.numbered import NumberedLog

INPUT_TABLES = ("journal", "trades", "signals")  # what was served
EVENT_TABLES = (*INPUT_TABLES, "predictions", "outcomes")  # their files are sorted by symbol
TABLES = (*EVENT_TABLES, "rejects", "verdicts")
STATE_FOLDER = "state"  # of catalogs and attachments
_FILE_NAME = re.compile(r"[^/]+/[^/]+/(\d{12})-(\d{12})(-\w+)?\.parquet")
_MOST_CHANGES = 192  # past so many, a commit brings a new catalog
_RECENT_FILES = 96  # these stay out of a new catalog, since compaction will soon replace them
_LENGTH_BYTES = 4
_FIRST_READ_BYTES = 32_768


class DataFile(msgspec.Struct, frozen=True, array_like=True):
    """A live Parquet file. The files that share their first and last commit form a segment."""

    name: str
    first_commit: int
    last_commit: int
    size: int
    crc32: int | None  # None for a file that format 1 wrote
    rows: int
    unpacked_bytes: int
    symbols: int  # how many different ones it holds; 0 if unknown
    first_symbol: str  # in the order of the alphabet
    last_symbol: str
    min_ns: int  # of the column `ts`
    max_ns: int
    written_ns: int  # when its newest rows were committed, by the wall clock

    @property
    def table(self) -> str:
        return self.name.partition("/")[0]

    @property
    def partition(self) -> str:
        return self.name.split("/")[1]

    @property
    def is_format_1(self) -> bool:
        """Whether format 1 wrote it, so that it has no checksum and may not be sorted."""
        return self.crc32 is None


class StateBlob(msgspec.Struct, frozen=True, array_like=True):
    """A catalog or an attachment: a blob in `state/` that many commits can name."""

    name: str
    crc32: int

    @classmethod
    def new(cls, partition: str, content: bytes) -> Self:
        name = f"{STATE_FOLDER}/{partition}/{secrets.token_hex(8)}"
        return cls(name, zlib.crc32(content))

    def read(self, blobs: Blobs) -> bytes:
        return checked(blobs, self.name, blobs.get(self.name), self.crc32)


class Header(msgspec.Struct, frozen=True):
    """All of a commit but the state."""

    nonce: str = ""  # makes each commit's bytes unique, so that a writer can recognise its own
    final: bool = True  # its owner served nothing after it
    catalog: StateBlob | None = None
    added: tuple[DataFile, ...] = ()  # since the catalog
    removed: tuple[str, ...] = ()  # from the catalog
    attachments: dict[str, StateBlob] = {}
    state_crc32: int = 0
    documents: dict[str, int] = {}  # the versions of the policy and placements that it counts on
    expired_commits: dict[str, int] = {}  # by table: rows up to this commit may have expired
    expired_ns: int | None = None  # none of the journal's expired rows was later than this


@dataclass(frozen=True)
class Manifest:
    """The files of a partition that are live as of one commit."""

    partition: str
    number: int = 0  # 0 before the first commit
    header: Header = field(default_factory=Header)
    catalog: Sequence[DataFile] = ()

    @cached_property
    def files(self) -> dict[str, DataFile]:
        """All live files by name. In a table, the order of names is that of commits and symbols."""
        removed = set(self.header.removed)
        kept = [file for file in self.catalog if file.name not in removed]
        live = sorted([*kept, *self.header.added], key=lambda file: file.name)
        return {file.name: file for file in live}

    def files_of(self, table: str) -> list[DataFile]:
        """List the live files of one table, oldest first."""
        return [file for name, file in self.files.items() if name.startswith(f"{table}/")]

    def state_blobs(self) -> list[StateBlob]:
        """List the catalog and the attachments."""
        return [*filter(None, [self.header.catalog]), *self.header.attachments.values()]

    def names(self) -> set[str]:
        """Name every blob that the commit needs."""
        return {*self.files, *(blob.name for blob in self.state_blobs())}


@dataclass(frozen=True)
class Commit:
    """All that a partition's owner needs to go on. The store does not look into the state."""

    manifest: Manifest
    state: bytes = b""
    attachments: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return self.manifest.number

    @property
    def final(self) -> bool:
        """Whether its owner served nothing after it."""
        return self.manifest.header.final

    def to_bytes(self) -> bytes:
        header = zlib.compress(msgspec.msgpack.encode(self.manifest.header), 1)
        return len(header).to_bytes(_LENGTH_BYTES) + header + self.state

    def followed_by(
        self,
        state: bytes,
        added: Sequence[DataFile] = (),
        removed: Collection[str] = (),
        attach: Mapping[str, bytes | None] | None = None,
        **changes: Any,
    ) -> tuple["Commit", dict[str, bytes]]:
        """Make the next commit, with `changes` to its header, and the blobs to write first."""
        partition = self.manifest.partition
        old = self.manifest.header
        new_blobs: dict[str, bytes] = {}
        named = dict(old.attachments)  # the blob of each attachment
        attachments = dict(self.attachments)
        for key, content in (attach or {}).items():
            named.pop(key, None)
            attachments.pop(key, None)
            if content is not None:
                named[key] = StateBlob.new(partition, content)
                attachments[key] = new_blobs[named[key].name] = content
        recent = {file.name for file in old.added}
        header = replace(
            old,
            nonce=secrets.token_hex(8),
            added=(*(file for file in old.added if file.name not in removed), *added),
            removed=(*old.removed, *(name for name in removed if name not in recent)),
            attachments=named,
            state_crc32=zlib.crc32(state),
            **changes,
        )
        manifest = Manifest(partition, self.number + 1, header, self.manifest.catalog)
        if len(header.added) + len(header.removed) > _MOST_CHANGES:
            manifest = _with_new_catalog(manifest, new_blobs)
        return Commit(manifest, state, attachments), new_blobs


def commit_log(blobs: Blobs, partition: str) -> NumberedLog:
    """Give the numbered blobs that hold a partition's commits."""
    return NumberedLog(blobs, f"commits/{partition}")


def opening_blobs(commit: Commit) -> dict[str, bytes]:
    """Give the blobs that make this commit the first of a partition's log, as in a copy.

    They must be written in this order, since the commit names the others.
    """
    old = commit.manifest
    before = Commit(Manifest(old.partition, old.number - 1))
    new, blobs = before.followed_by(
        commit.state,
        sorted(old.files.values(), key=lambda file: file.last_commit),
        attach=commit.attachments,
        final=commit.final,
        expired_commits=old.header.expired_commits,
        expired_ns=old.header.expired_ns,
    )
    return blobs | {f"commits/{old.partition}/{old.number:012}": new.to_bytes()}


def read_manifest(blobs: Blobs, partition: str, number: int) -> Manifest:
    """Read a commit without its state. Raise FileNotFoundError if it is no longer there."""
    name = commit_log(blobs, partition).name(number)
    content = blobs.get(name, 0, _FIRST_READ_BYTES)
    if len(content) == _FIRST_READ_BYTES < _state_start(content):
        content = blobs.get(name)
    try:
        packed = content[_LENGTH_BYTES : _state_start(content)]
        header = msgspec.msgpack.decode(zlib.decompress(packed), type=Header)
    except (zlib.error, msgspec.DecodeError):
        raise Damaged(blobs.where(name), "its checksum fails") from None
    catalog = _read_catalog(blobs, header.catalog) if header.catalog else ()
    return Manifest(partition, number, header, catalog)


def read_commit(blobs: Blobs, manifest: Manifest, earlier: Commit | None) -> Commit:
    """Read the rest of a commit. Attachments that it shares with `earlier` are not read again."""
    if not manifest.number:
        return Commit(manifest)
    name = commit_log(blobs, manifest.partition).name(manifest.number)
    content = blobs.get(name)
    state = checked(blobs, name, content[_state_start(content) :], manifest.header.state_crc32)
    attachments = {}
    for key, blob in manifest.header.attachments.items():
        if earlier and earlier.manifest.header.attachments.get(key) == blob:
            attachments[key] = earlier.attachments[key]
        else:
            attachments[key] = blob.read(blobs)
    return Commit(manifest, state, attachments)


def commit_span(name: str) -> tuple[int, int] | None:
    """Give the first and last commit in the name of a table's file, or None for any other name."""
    match = _FILE_NAME.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None


def checked(blobs: Blobs, name: str, content: bytes, crc32: int) -> bytes:
    """Pass a blob's content on, unless its checksum fails."""
    if zlib.crc32(content) != crc32:
        raise Damaged(blobs.where(name), "its checksum fails")
    return content


def _state_start(content: bytes) -> int:
    return _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES])


def _with_new_catalog(manifest: Manifest, new_blobs: dict[str, bytes]) -> Manifest:
    recent = manifest.header.added[-_RECENT_FILES:]
    recent_names = {file.name for file in recent}
    catalog = [file for name, file in manifest.files.items() if name not in recent_names]
    content = zlib.compress(msgspec.msgpack.encode(catalog), 1)
    blob = StateBlob.new(manifest.partition, content)
    new_blobs[blob.name] = content
    header = replace(manifest.header, catalog=blob, added=recent, removed=())
    return Manifest(manifest.partition, manifest.number, header, catalog)


@lru_cache(64)
def _read_catalog(blobs: Blobs, blob: StateBlob) -> list[DataFile]:
    return msgspec.msgpack.decode(zlib.decompress(blob.read(blobs)), type=list[DataFile])
