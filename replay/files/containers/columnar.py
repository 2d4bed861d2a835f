"""Parquet and Arrow (Feather) files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from replay.files.containers.cells import SAMPLE_ROWS, Chunk, flattened
from replay.files.file import File
from replay.files.read_state import Reading
from replay.wire.ipc import ARROW_MAGIC, FILE_MAGIC

_PARQUET = b"PAR1"
_ROWS_IN_MEMORY = 2**15
MAGIC = (_PARQUET, *ARROW_MAGIC)


@dataclass(frozen=True)
class Columnar:
    """A FileTable whose columns can be read apart."""

    file: File
    reading: Reading

    def sample(self) -> Chunk:
        return next(self._chunks(None, SAMPLE_ROWS))

    def chunks(self, other: Sequence[str] = (), numeric: Sequence[str] = ()) -> Iterator[Chunk]:
        return self._chunks([*other, *numeric], self.reading.block_bytes // 128)

    def last_rows(self, names: Sequence[str]) -> pa.Table | None:
        return None

    def _chunks(self, names: list[str] | None, rows: int) -> Iterator[Chunk]:
        first = 0
        with self.file.random_access() as source:
            source.seek(0)
            magic = source.read(len(FILE_MAGIC))
            source.seek(0)
            is_parquet = magic.startswith(_PARQUET)
            for table in _parquet(source, names, rows) if is_parquet else _arrow(source, rows):
                flat = flattened(table)
                chosen = flat if names is None else flat.select(list(dict.fromkeys(names)))
                yield Chunk(chosen, partial(_place, first))
                first += table.num_rows


@dataclass(frozen=True)
class InMemory:
    """A FileTable that is in no file. `file` only names it."""

    file: File
    table: pa.Table

    def sample(self) -> Chunk:
        return Chunk(flattened(self.table.slice(0, SAMPLE_ROWS)), partial(_place, 0))

    def chunks(self, other: Sequence[str] = (), numeric: Sequence[str] = ()) -> Iterator[Chunk]:
        table = flattened(self.table).select([*other, *numeric])
        for first in range(0, table.num_rows, _ROWS_IN_MEMORY):
            yield Chunk(table.slice(first, _ROWS_IN_MEMORY), partial(_place, first))

    def last_rows(self, names: Sequence[str]) -> pa.Table | None:
        return None


def _parquet(source: Any, names: list[str] | None, rows: int) -> Iterator[pa.Table]:
    file = pq.ParquetFile(source, buffer_size=2**18, pre_buffer=False)
    if names is not None:
        names = [
            top
            for top in file.schema_arrow.names
            if any(f"{name}.".startswith(f"{top}.") for name in names)
        ]
    if not file.metadata.num_rows:
        yield file.schema_arrow.empty_table()
    for batch in file.iter_batches(rows, columns=names):
        yield pa.Table.from_batches([batch])


def _arrow(source: Any, rows: int) -> Iterator[pa.Table]:
    is_file = source.read(len(FILE_MAGIC)) == FILE_MAGIC
    source.seek(0)
    reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
    empty = True
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch.validate(full=True)
        for start in range(0, batch.num_rows, rows):
            empty = False
            yield pa.Table.from_batches([batch.slice(start, rows)])
    if empty:
        yield reader.schema.empty_table()


def _place(first: int, row: int) -> str:
    return f"row {first + row + 1}"
