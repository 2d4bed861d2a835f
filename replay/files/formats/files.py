"""Files, wherever they lie and however they are compressed."""

import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any, Self

import pyarrow as pa

from replay.errors import DataError

MAX_LINE_BYTES = 32 * 2**20
_MAX_NESTING = 3  # zips within zips
_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bz2",
    b"\x04\x22\x4d\x18": "lz4",
}
_XZ, _ZIP = b"\xfd7zXZ\0", (b"PK\x03\x04", b"PK\x05\x06")
_EXTENSIONS = re.compile(
    r"(\.(gz|xz|zstd?|bz2|lz4|zip|csv|tsv|txt|dat|log|jsonl?|ndjson|parquet|parq|pq|feather|arrow|dbn))+$",
    re.I,
)
_READ_ERRORS = (
    OSError,
    EOFError,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
    pa.ArrowException,
)


class NotBooks(DataError):
    """The file holds something else. Among others in a folder, it is passed over."""


@dataclass(frozen=True)
class File:
    path: Path
    members: tuple[str, ...] = ()  # the way into a zip
    named: bool = False  # by the user, not found in a folder or a zip

    def __str__(self) -> str:
        return str(self.location)

    @property
    def location(self) -> PurePath:
        return self.path.joinpath(*(member.lstrip("/") for member in self.members))

    @property
    def stem(self) -> str:
        return _EXTENSIONS.sub("", self.location.name)

    @property
    def may_be_data(self) -> bool:
        """By its name: a README, a licence or a script need not be understood."""
        return self.named or (
            self.stem != self.location.name and self.location.suffix.lower() not in (".txt", ".log")
        )

    def error(self, cause: object, place: str = "") -> DataError:
        return DataError(f"{self}{place and ', '}{place}: {' '.join(str(cause).split())}")

    def head(self, size: int = 4096) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The plain bytes. An error in reading them is raised as a DataError."""
        with ExitStack() as stack:
            stream = self._stored(stack)
            try:
                yield self._inflated(stream, stack)
            except _READ_ERRORS as error:
                place = f"near byte {stream.tell()}" if not stream.closed and stream.tell() else ""
                raise self.error(f"it is cut off or damaged ({error})", place) from error

    @contextmanager
    def random_access(self) -> Iterator[Any]:
        """A source for Arrow's readers, which seek: the file itself, or else a plain temporary copy."""
        with self.open() as stream, ExitStack() as stack:
            if not self.members and stream.seekable() and not isinstance(stream, lzma.LZMAFile):
                yield stack.enter_context(pa.OSFile(str(self.path)))
            else:
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, copy)
                yield copy

    def blocks(self, size: int, skip: int = 0) -> Iterator[bytearray]:
        """Whole lines, about `size` bytes of them at a time. A line end within quotes is no place to cut."""
        with self.open() as stream:
            stream.read(skip)
            rest = bytearray()
            while True:
                block = bytearray(len(rest) + size)
                block[: len(rest)] = rest
                filled = stream.readinto(memoryview(block)[len(rest) :])  # type: ignore[attr-defined]
                if not filled:
                    break
                del block[len(rest) + filled :]
                end = _last_line_end(block)
                rest = block[end:]
                if len(rest) > MAX_LINE_BYTES:
                    raise self.error(
                        f"a line is longer than {MAX_LINE_BYTES} bytes", f"after byte {skip}"
                    )
                del block[end:]
                if block:
                    skip += len(block)
                    yield block
            if rest:
                yield rest

    def lines(self, size: int) -> Iterator[list[tuple[int, bytes]]]:
        """The lines that are not blank, with their numbers, in lists of about `size` bytes."""
        first = 1
        for block in self.blocks(size):
            lines = bytes(block).removeprefix(b"\xef\xbb\xbf").splitlines()
            yield [
                (number, line)
                for number, line in enumerate(lines, first)
                if line and not line.isspace()
            ]
            first += len(lines)

    def unzipped(self) -> list[Self]:
        """The files within, if this is a zip, or else itself."""
        with ExitStack() as stack:
            stream = self._stored(stack)
            try:
                if len(self.members) == _MAX_NESTING or not stream.read(4).startswith(_ZIP):
                    return [self]
                names = sorted(zipfile.ZipFile(stream).namelist(), key=natural_order)
            except _READ_ERRORS as error:
                raise self.error(f"the zip is cut off or damaged ({error})") from error
        if "[Content_Types].xml" in names:  # a workbook, which is no archive to its user
            return [self]
        shown = [
            name
            for name in names
            if not name.endswith("/") and not any(map(is_hidden, name.split("/")))
        ]
        members = [
            type(self)(self.path, (*self.members, name), self.named and len(shown) == 1)
            for name in shown
        ]
        return [
            file
            for member in members
            for file in (member.unzipped() if _may_be_zip(member) else [member])
        ]

    def _stored(self, stack: ExitStack) -> IO[bytes]:
        try:
            stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
            for member in self.members:
                stream = stack.enter_context(
                    stack.enter_context(zipfile.ZipFile(stream)).open(member)
                )
        except (
            *_READ_ERRORS,
            RuntimeError,
        ) as error:  # zipfile's error for encryption and unknown methods
            raise self.error(getattr(error, "strerror", None) or error) from error
        return stream

    def _inflated(self, stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
        magic = stream.read(6)
        stream.seek(0)
        if magic == _XZ:
            return stack.enter_context(lzma.open(stream))
        codec = next((codec for start, codec in _CODECS.items() if magic.startswith(start)), None)
        return (
            stack.enter_context(io.BufferedReader(pa.CompressedInputStream(stream, codec)))
            if codec
            else stream
        )


def is_hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name in (
        "__MACOSX",
        "_SUCCESS",
        "_metadata",
        "_common_metadata",
    )


def natural_order(name: object) -> list[str]:
    """A sort key by which part-2 comes before part-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(name))]


def _may_be_zip(file: File) -> bool:
    return file.location.suffix.lower() == ".zip"


def _last_line_end(block: bytearray) -> int:
    last = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
    if block.find(b'"', 0, last) < 0 or not block.count(b'"', 0, last) % 2:
        return last
    end = last
    for _ in range(1000):  # past this the quote is a stray one, which the parser is left to report
        start = block.rfind(b"\n", 0, max(end - 1, 0)) + 1
        if block.count(b'"', start, end) % 2:
            return start or last
        end = start
    return last


def sequels(files: Iterable[File]) -> list[list[File]]:
    """The files in series, each of those whose paths differ only in a date or a last number."""
    series: dict[str, list[File]] = {}
    for file in sorted(files, key=natural_order):
        name = re.sub(
            r"\d{4}-?\d\d-?\d\d[\dT_-]*|[\W_]\d+$",
            "",
            str(file.location.with_name(file.stem or "_")),
        )
        series.setdefault(name, []).append(file)
    return list(series.values())
