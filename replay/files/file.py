"""Files, wherever they lie and however they are compressed."""

import io
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any, Self, cast

import numpy as np
import pyarrow as pa

from replay.errors import DataError

MAX_LINE_BYTES = 32 * 2**20
BOM = b"\xef\xbb\xbf"
_MAX_NESTING = 3  # archives within archives
_MAX_STREAMED_MEMBERS = 64  # a compressed tar is unpacked from its start for each member
_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bz2",
    b"\x04\x22\x4d\x18": "lz4",
}
_XZ = b"\xfd7zXZ\0"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_TAR = slice(257, 262)  # where a tar's first header says "ustar"
_ARCHIVE_NAME = re.compile(r"\.(zip|tgz|tar(\.\w+)?)$", re.I)
_EXTENSIONS = re.compile(
    r"(\.(gz|xz|zstd?|bz2|lz4|zip|tar|tgz|csv|tsv|txt|data?|log|jsonl?|ndjson"
    r"|parquet|parq|pq|feather|arrow|dbn))+$",
    re.I,
)
_HIDDEN = ("__MACOSX", "_SUCCESS", "_metadata", "_common_metadata")
_READ_ERRORS = (
    OSError,
    EOFError,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
    tarfile.TarError,
    pa.ArrowException,
)


class NotBooks(DataError):
    """The file holds something else. Among others in a folder, it is passed over."""


class NoRows(NotBooks):
    """The table has only a header. Among other files it is passed over, even if it is named."""


@dataclass(frozen=True)
class File:
    """A file on disk, or a member of a zip or a tar. Each read opens it anew."""

    path: Path
    members: tuple[str, ...] = ()  # the way into an archive
    named: bool = False  # by the user, not found in a folder or an archive
    encoding: str | None = None  # of text that is not UTF-8

    def __str__(self) -> str:
        return str(self.location)

    @cached_property
    def location(self) -> PurePath:
        return self.path.joinpath(*(member.lstrip("/") for member in self.members))

    @cached_property
    def folders(self) -> tuple[str, ...]:
        return Path(self.location).absolute().parts[:-1]

    @cached_property
    def stem(self) -> str:
        return _EXTENSIONS.sub("", self.location.name)

    @property
    def may_be_data(self) -> bool:
        """False for a README, a licence or a script, which may be unreadable without harm."""
        is_prose = self.location.suffix.lower() in (".txt", ".log")
        return self.named or (self.stem != self.location.name and not is_prose)

    def no_books(self, cause: str) -> NotBooks:
        return NotBooks(f"{self}: {cause}")

    def error(self, cause: object, place: str = "") -> DataError:
        return DataError(f"{self}{place and ', '}{place}: {' '.join(str(cause).split())}")

    def head(self, size: int = 4096) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The plain bytes, with text as UTF-8. An error in reading is raised as a DataError."""
        with ExitStack() as stack:
            stored = self._stored(stack)
            try:
                stream = _inflated(stored, stack)
                if self.encoding:
                    raw = pa.input_stream(stream)
                    recoded = pa.transcoding_input_stream(raw, self.encoding, "utf-8")
                    stream = stack.enter_context(io.BufferedReader(recoded))
                yield stream
            except UnicodeError as error:
                raise self.error(f"it is not {self.encoding or 'UTF-8'} text ({error})") from None
            except _READ_ERRORS as error:
                place = f"near byte {stored.tell()}" if not stored.closed and stored.tell() else ""
                raise self.error(f"it is cut off or damaged ({error})", place) from error

    @contextmanager
    def random_access(self) -> Iterator[Any]:
        """A source for Arrow's readers, which seek: the file itself, or a plain temporary copy."""
        with self.open() as stream, ExitStack() as stack:
            if self._is_plain(stream):
                yield stack.enter_context(pa.OSFile(str(self.path)))
            else:
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield copy

    def blocks(self, size: int, skip: int = 0, quoted: bool = True) -> Iterator[bytes]:
        """Yield whole lines, about `size` bytes at a time, from the byte `skip` on.

        If `quoted`, a line end within quotes ends no line, as in CSV.
        """
        with self.open() as stream:
            stream.read(skip)
            rest = b""
            while len(data := stream.read(size)) == size:
                block = rest + data + stream.readline(4096)  # so mostly nothing is left to cut off
                end = last_line_end(block, len(block), quoted)
                rest = block[end:]
                if len(rest) > MAX_LINE_BYTES:
                    cause = f"a line is longer than {MAX_LINE_BYTES} bytes"
                    raise self.error(cause, f"after byte {skip}")
                if end:
                    skip += end
                    yield block[:end]
            if rest or data:
                yield rest + data

    def unpacked(self) -> list[Self]:
        """The files within, if this is an archive, or else itself."""
        names = self._member_names() if len(self.members) < _MAX_NESTING else None
        if names is None or "[Content_Types].xml" in names:  # a workbook is no archive to its user
            return [self]
        shown = [name for name in names if not any(map(is_hidden, name.split("/")))]
        named = self.named and len(shown) == 1
        files = []
        for name in sorted(shown, key=natural_order):
            member = replace(self, members=(*self.members, name), named=named)
            files += member.unpacked() if _ARCHIVE_NAME.search(name) else [member]
        return files

    def _member_names(self) -> list[str] | None:
        head = self.head(512)
        if not head.startswith(_ZIP) and head[_TAR] != b"ustar":
            return None
        with self.open() as stream:
            if head.startswith(_ZIP):
                try:
                    names = zipfile.ZipFile(stream).namelist()
                except _READ_ERRORS as error:
                    raise self.error(f"the zip is cut off or damaged ({error})") from error
                return [name for name in names if not name.endswith("/")]
            most = None if self._is_plain(stream) else _MAX_STREAMED_MEMBERS + 1
            with _open_tar(stream) as tar:
                names = list(islice((each.name for each in tar if each.isfile()), most))
        if len(names) == most:
            raise self.error(f"it packs over {_MAX_STREAMED_MEMBERS} files; unpack it first")
        return names

    def _is_plain(self, stream: IO[bytes]) -> bool:
        return not self.members and isinstance(getattr(stream, "raw", None), io.FileIO)

    def _stored(self, stack: ExitStack) -> IO[bytes]:
        try:
            stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
            for member in self.members:
                stream = _open_member(_inflated(stream, stack), member, stack)
        except (*_READ_ERRORS, RuntimeError) as error:  # zipfile's, for encryption
            raise self.error(getattr(error, "strerror", None) or error) from error
        return stream


def is_hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name in _HIDDEN


def natural_order(name: object) -> list[str]:
    """A sort key by which part-2 comes before part-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(name))]


def _inflated(stream: Any, stack: ExitStack) -> IO[bytes]:
    magic = stream.peek(8)
    if magic.startswith(_XZ):
        return stack.enter_context(lzma.open(stream))
    for start, codec in _CODECS.items():
        if magic.startswith(start):
            return stack.enter_context(io.BufferedReader(pa.CompressedInputStream(stream, codec)))
    return cast(IO[bytes], stream)


def _open_tar(stream: IO[bytes]) -> tarfile.TarFile:
    return tarfile.open(fileobj=stream, mode="r:" if stream.seekable() else "r|", bufsize=2**16)


def _open_member(archive: Any, name: str, stack: ExitStack) -> IO[bytes]:
    if archive.peek(8).startswith(_ZIP):
        return stack.enter_context(stack.enter_context(zipfile.ZipFile(archive)).open(name))
    tar = stack.enter_context(_open_tar(archive))
    member = tar.extractfile(next(each for each in tar if each.name == name))
    assert member is not None
    return stack.enter_context(io.BufferedReader(Pieces(iter(partial(member.read, 2**18), b""))))


class Pieces(io.RawIOBase):
    """A stream, which cannot seek, of the bytes that an iterator gives."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._piece = io.BytesIO()
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not (count := self._piece.readinto(buffer)):
            self._piece = io.BytesIO(next(self._pieces, b""))
            count = self._piece.readinto(buffer)
        self._position += count
        return count


def last_line_end(block: bytes, size: int, quoted: bool = True) -> int:
    """Where the last whole line ends within the first `size` bytes, or 0."""
    last = block.rfind(b"\n", 0, size) + 1 or block.rfind(b"\r", 0, size - 1) + 1
    if not quoted or block.find(b'"', 0, last) < 0:
        return last
    if not np.count_nonzero(np.frombuffer(block, np.uint8, last) == ord('"')) % 2:
        return last
    end = last
    for _ in range(1000):  # past this the quote is a stray one, which the parser is left to report
        start = block.rfind(b"\n", 0, max(end - 1, 0)) + 1
        if block.count(b'"', start, end) % 2:
            return start or last
        end = start
    return last
