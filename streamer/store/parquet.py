"""Tables as Parquet blobs: written sorted by symbol, and read a few row groups at a time."""

import io
import secrets
import zlib
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamer.errors import Damaged
from streamer.store.blobs import Blobs
from streamer.store.manifest import EVENT_TABLES, DataFile

FILE_ROWS = 250_000
LARGE_GROUP_ROWS = 16_384
_SMALL_GROUP_ROWS = 4_096  # for files of many symbols, whose readers each want only a few rows
_COUNTERS = ("ts", "seq", "run", "recorded_ts")
_TAIL_BYTES = 65_536  # most footers fit in so many
_TRAILER_BYTES = 8  # the footer's length and "PAR1"


@dataclass(frozen=True)
class Selection:
    """The rows that a reader wants. None stands for no limit."""

    symbols: Sequence[str] | None = None  # sorted
    start_ns: int | None = None
    end_ns: int | None = None
    last: int | None = None  # the reader keeps only so many of the newest, so others may be missing

    def overlaps(self, bounds: "DataFile | _Group") -> bool:
        """Tell whether a file or a row group may hold such rows."""
        if self.start_ns is not None and bounds.max_ns < self.start_ns:
            return False
        if self.end_ns is not None and bounds.min_ns >= self.end_ns:
            return False
        if self.symbols is None:
            return True
        place = bisect_left(self.symbols, bounds.first_symbol)
        return place < len(self.symbols) and self.symbols[place] <= bounds.last_symbol

    def groups_among(self, groups: Sequence["_Group"]) -> list[int]:
        """Give the places of the row groups that must be read, in order."""
        places = []
        wanted_rows = 0  # in the groups taken so far, counting only those that are wanted whole
        for place, group in reversed(list(enumerate(groups))):
            if self.overlaps(group) and (self.last is None or wanted_rows < self.last):
                places.append(place)
                has_end = self.end_ns is not None and group.max_ns >= self.end_ns
                has_start = self.start_ns is not None and group.min_ns < self.start_ns
                if group.first_symbol == group.last_symbol and not has_start and not has_end:
                    wanted_rows += group.rows
        return places[::-1]

    def apply(self, table: pa.Table) -> pa.Table:
        """Keep the wanted rows of a table."""
        masks = []
        if self.symbols is not None:
            masks.append(pc.is_in(table["symbol"], pa.array(self.symbols, pa.string())))
        if self.start_ns is not None:
            masks.append(pc.greater_equal(table["ts"].cast(pa.int64()), self.start_ns))
        if self.end_ns is not None:
            masks.append(pc.less(table["ts"].cast(pa.int64()), self.end_ns))
        if not masks:
            return table
        rows = np.flatnonzero(np.logical_and.reduce([mask.to_numpy() for mask in masks]))
        if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
            return table.slice(rows[0], len(rows))  # the usual case, and it copies nothing
        return table.take(rows)


class Fragment:
    """The row groups of one file that may hold a selection, fetched with one request."""

    def __init__(self, blobs: Blobs, file: DataFile, selection: Selection) -> None:
        self.file = file
        self._where = blobs.where(file.name)
        self._selection = selection
        self._metadata, groups = _footer(blobs, file.name, file.size, file.written_ns)
        self._groups = selection.groups_among(groups)
        start = min((groups[place].start for place in self._groups), default=0)
        stop = max((groups[place].stop for place in self._groups), default=0)
        self._content = blobs.get(file.name, start, stop) if self._groups else b""
        self._start = start

    def read(
        self, columns: Collection[str] | None = None, dictionaries: Collection[str] = ()
    ) -> pa.Table:
        """Decode the selected rows. Of `columns`, those that the file lacks are left out."""
        present = _column_names(self._metadata)
        wanted = {*(present if columns is None else columns), "symbol"}
        if self._selection.start_ns is not None or self._selection.end_ns is not None:
            wanted.add("ts")
        with naming_damage(self._where):
            reader = pq.ParquetFile(
                _ByteRange(self._content, self._start, self.file.size),
                metadata=self._metadata,
                read_dictionary=[name for name in dictionaries if name in present],
                pre_buffer=False,
                page_checksum_verification=True,
            )
            names = [name for name in present if name in wanted]
            table = reader.read_row_groups(self._groups, names, use_threads=False)
        table = self._selection.apply(table)
        may_be_unsorted = self.file.is_format_1 and self.file.table in EVENT_TABLES
        return by_symbol(table) if may_be_unsorted else table


def by_symbol(table: pa.Table) -> pa.Table:
    """Sort a table by symbol, keeping each symbol's rows in their order."""
    runs = _symbol_runs(table)
    if pc.all(pc.less(runs.values[:-1], runs.values[1:]), min_count=0).as_py():
        return table
    encoded = runs.values.dictionary_encode()
    ranks = pc.rank(encoded.dictionary).to_numpy()
    # NumPy sorts narrow integers by radix, several times as fast.
    keys = ranks.astype(np.min_scalar_type(len(ranks)))[encoded.indices.to_numpy()]
    keys = keys.repeat(np.diff(runs.run_ends.to_numpy(), prepend=0))
    return table.take(np.argsort(keys, kind="stable"))


def file_name(table: str, partition: str, first: int, last: int, place: int) -> str:
    """Name a file after its commits and its place in the segment. No two writers' names meet."""
    return f"{table}/{partition}/{first:012}-{last:012}-{place:05}{secrets.token_hex(4)}.parquet"


def write_file(
    blobs: Blobs, name: str, rows: pa.Table, span: tuple[int, int], written_ns: int
) -> DataFile:
    """Store rows as one file, and describe it for the manifest."""
    is_by_symbol = name.partition("/")[0] in EVENT_TABLES
    symbol_ends = _symbol_runs(rows).run_ends.to_pylist() if is_by_symbol else [len(rows)]
    symbols = len(symbol_ends)
    sink = pa.BufferOutputStream()  # a Python file would take the interpreter's lock for each page
    footers: list[Any] = []
    # Dictionaries and statistics only where they pay: on a book's 40 columns they double the cost.
    with pq.ParquetWriter(
        sink,
        rows.schema,
        # Forecasts are float32, and hardly compress.
        compression={
            field.name: "none" if field.type == pa.float32() else "zstd" for field in rows.schema
        },
        use_dictionary=[field.name for field in rows.schema if field.type == pa.string()],
        column_encoding=dict.fromkeys(_COUNTERS, "DELTA_BINARY_PACKED"),
        write_statistics=["symbol", "ts", "seq"],
        write_page_checksum=True,
        metadata_collector=footers,
    ) as writer:
        for start, end in pairwise(_group_bounds(symbol_ends)):
            writer.write_table(rows.slice(start, end - start))
    content = sink.getvalue().to_pybytes()
    blobs.put(name, content)
    known = (name, *span, len(content), zlib.crc32(content), len(rows), rows.nbytes, symbols)
    return DataFile(*known, *_bounds(_groups(footers[0])), written_ns)


def describe_file(
    blobs: Blobs, name: str, size: int, span: tuple[int, int], written_ns: int
) -> DataFile:
    """Describe a file for the manifest from its footer alone."""
    metadata, groups = _footer(blobs, name, size, written_ns)
    unpacked = sum(metadata.row_group(place).total_byte_size for place in range(len(groups)))
    known = (name, *span, size, None, metadata.num_rows, unpacked, 0)
    return DataFile(*known, *_bounds(groups), written_ns)


def read_whole(blobs: Blobs, file: DataFile) -> bytes:
    """Fetch a file, and prove that it is as it was written."""
    content = blobs.get(file.name)
    where = blobs.where(file.name)
    if len(content) != file.size:
        raise Damaged(where, f"it has {len(content):,} bytes, not {file.size:,}")
    if file.is_format_1:
        with naming_damage(where):
            pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    elif zlib.crc32(content) != file.crc32:
        raise Damaged(where, "its checksum fails")
    return content


@contextmanager
def naming_damage(where: str) -> Iterator[None]:
    """Name the file whose bytes Arrow cannot decode."""
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        raise Damaged(where, str(error).partition("\n")[0]) from None


class _Group(NamedTuple):
    """Where a row group lies in its file, and the bounds of its rows."""

    start: int
    stop: int
    first_symbol: str
    last_symbol: str
    min_ns: int
    max_ns: int
    rows: int


class _ByteRange(io.BytesIO):
    """A part of a file, which Arrow can read as if the rest were there."""

    def __init__(self, content: bytes, start: int, file_size: int) -> None:
        super().__init__(content)
        self._start = start
        self._file_size = file_size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + self._file_size if whence == io.SEEK_END else offset
        return super().seek(max(position - self._start, 0)) + self._start

    def tell(self) -> int:
        return super().tell() + self._start


# A report goes round up to 17 files in each of three tables, so fewer would never be met again.
# A large file's footer takes a megabyte, and is kept even once the file has gone.
@lru_cache(64)
def _footer(blobs: Blobs, name: str, size: int, written_ns: int) -> tuple[Any, list[_Group]]:
    """Read a file's footer. It is cached, since each symbol's adaptation reads the same files."""
    tail = blobs.get(name, max(size - _TAIL_BYTES, 0), size)
    footer_bytes = int.from_bytes(tail[-_TRAILER_BYTES:-4], "little") + _TRAILER_BYTES
    if len(tail) < footer_bytes <= size:
        tail = blobs.get(name, size - footer_bytes, size)
    with naming_damage(blobs.where(name)):
        metadata = pq.read_metadata(pa.BufferReader(tail))
        return metadata, _groups(metadata)


def _column_names(metadata: Any) -> list[str]:
    """Avoids `metadata.schema`, whose reference cycle keeps a footer until the collector runs."""
    names: list[str] = pq.ParquetSchema(metadata).names
    return names


def _groups(metadata: Any) -> list[_Group]:
    names = _column_names(metadata)
    groups = []
    for place in range(metadata.num_row_groups):
        group = metadata.row_group(place)
        last_column = group.column(len(names) - 1)
        stop = _column_start(last_column) + last_column.total_compressed_size
        times = group.column(names.index("ts")).statistics
        symbols = group.column(names.index("symbol")).statistics if "symbol" in names else None
        first, last = (symbols.min, symbols.max) if symbols and symbols.has_min_max else ("", "")
        start = _column_start(group.column(0))
        groups.append(
            _Group(start, stop, first, last, times.min_raw, times.max_raw, group.num_rows)
        )
    return groups


def _group_bounds(symbol_ends: Sequence[int]) -> list[int]:
    """Cut rows into groups that end where a symbol does, so that its reader decodes no other."""
    bounds = [0]
    for end in symbol_ends:
        rows = end - bounds[-1]
        if rows >= _SMALL_GROUP_ROWS or end == symbol_ends[-1]:
            groups = -(-rows // LARGE_GROUP_ROWS)
            bounds += [bounds[-1] + rows * (number + 1) // groups for number in range(groups)]
    return bounds


def _symbol_runs(table: pa.Table) -> Any:
    """Give the runs of equal symbols, which is quicker than hashing every row's."""
    return pc.run_end_encode(table["symbol"].cast(pa.string()).combine_chunks())


def _column_start(column: Any) -> int:
    return int(column.dictionary_page_offset or column.data_page_offset)


def _bounds(groups: Sequence[_Group]) -> tuple[str, str, int, int]:
    return (
        min(group.first_symbol for group in groups),
        max(group.last_symbol for group in groups),
        min(group.min_ns for group in groups),
        max(group.max_ns for group in groups),
    )
