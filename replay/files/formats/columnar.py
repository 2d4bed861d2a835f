"""Parquet and Arrow (Feather) files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from replay.files.formats.files import File
from replay.files.formats.reading import Reading
from replay.files.inference.cells import SAMPLE_ROWS, Chunk, flattened
from replay.wire.ipc import ARROW_MAGIC, FILE_MAGIC

_PARQUET = b"PAR1"
MAGIC = (_PARQUET, *ARROW_MAGIC)


@dataclass(frozen=True)
class Columnar:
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
            for table in (_parquet if magic.startswith(_PARQUET) else _arrow)(source, names, rows):
                yield Chunk(flattened(table), partial(_place, first))
                first += table.num_rows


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


def _arrow(source: Any, names: list[str] | None, rows: int) -> Iterator[pa.Table]:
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
