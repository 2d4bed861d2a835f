"""Parquet and Arrow (Feather) files, and Arrow tables in memory."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from replay.files.containers.cells import SAMPLE_ROWS, Chunk
from replay.files.file import File
from replay.wire.ipc import ARROW_MAGIC, FILE_MAGIC

_PARQUET = b"PAR1"
MAGIC = (_PARQUET, *ARROW_MAGIC)


@dataclass(frozen=True)
class Columnar:
    """A Container that stores each column apart. It reads just those asked for, and never thins."""

    file: File
    in_memory: pa.Table | None = None  # then `file` only names it

    def sample(self) -> Chunk:
        return next(self._chunks(None, SAMPLE_ROWS), Chunk(pa.table({}), str))

    def chunks(
        self, names: list[str], numeric: Collection[str], block_bytes: int, thinned: bool
    ) -> Iterator[Chunk]:
        return self._chunks(names, block_bytes // 128)

    def _chunks(self, names: list[str] | None, rows: int) -> Iterator[Chunk]:
        first = 0
        for table in self._tables(names, rows):
            chosen = table if names is None else table.select(names)
            for start in range(0, table.num_rows, rows):
                yield Chunk(chosen.slice(start, rows), partial(_place, first + start))
            first += table.num_rows

    def _tables(self, names: list[str] | None, rows: int) -> Iterator[pa.Table]:
        if self.in_memory is not None:
            yield self.in_memory
            return
        magic = self.file.head(len(FILE_MAGIC))
        with self.file.random_access() as source:
            if magic.startswith(_PARQUET):
                file = pq.ParquetFile(source, buffer_size=2**18, pre_buffer=False)
                batches = file.iter_batches(rows, columns=names)
            elif magic == FILE_MAGIC:
                file = pa.ipc.open_file(source)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pa.ipc.open_stream(source)
            for batch in batches:
                batch.validate(full=not magic.startswith(_PARQUET))
                yield pa.Table.from_batches([batch])


def _place(first: int, row: int) -> str:
    return f"row {first + row + 1}"
