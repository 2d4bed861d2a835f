"""Tables as Parquet."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from streamer.errors import Damaged

ROW_GROUP = 16_384


def write_table(table: pa.Table, path: Path) -> None:
    """Dictionaries and statistics only where they pay: over a book's forty columns they double the cost."""
    texts = [field.name for field in table.schema if field.type == pa.string()]
    counters = [
        field.name for field in table.schema if field.name in ("ts", "seq", "run", "recorded_ts")
    ]
    pq.write_table(
        table,
        path,
        row_group_size=ROW_GROUP,
        compression="zstd",
        use_dictionary=texts,
        column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
        write_statistics=["symbol", "ts", "seq"],
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file if it has rotted. Arrow's errors about content carry no error number."""
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        if isinstance(error, FileNotFoundError) or getattr(error, "errno", None):
            raise
        raise Damaged(path, str(error).partition("\n")[0]) from None
