"""Tables in chunks, and their cells as numbers."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.formats.files import File

NULLS = (
    "",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "null",
    "NULL",
    "None",
    "NaN",
    "nan",
    "NaT",
    "\\N",
    "-",
    "0n",
    "0N",
)
SAMPLE_ROWS = 1000


class Chunk(NamedTuple):
    table: pa.Table
    place: Callable[[int], str]  # where a row is in the file


class Table(Protocol):
    """A file of rows and named columns."""

    @property
    def file(self) -> File: ...

    def sample(self) -> Chunk:
        """The first rows, with every column."""

    def chunks(self, other: Sequence[str] = (), numeric: Sequence[str] = ()) -> Iterator[Chunk]:
        """All rows of these columns. The `numeric` ones are fit for `numbers`."""

    def last_rows(self, names: Sequence[str]) -> pa.Table | None:
        """These columns of the last rows; None if it costs little more to read them from all rows."""


class BadCell(Exception):
    def __init__(self, row: int, cause: str) -> None:
        self.row, self.cause = row, cause


@contextmanager
def located(file: File, chunk: Chunk) -> Iterator[None]:
    try:
        yield
    except BadCell as bad:
        raise file.error(bad.cause, chunk.place(bad.row)) from None
    except pa.ArrowException as error:
        raise file.error(error, f"from {chunk.place(0)}") from error


def flattened(table: pa.Table) -> pa.Table:
    """The fields of a struct count as columns, named `struct.field`."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


@lru_cache(4096)
def letters(name: str) -> str:
    """A column's name without case and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trimmed strings, null where a cell says that it is empty."""
    trimmed = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.is_in(trimmed, pa.array(NULLS)), None, trimmed)


def blank(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    if is_text(column.type):
        column = pc.fill_null(
            pc.equal(pc.ascii_trim_whitespace(column.cast(pa.string())), ""), True
        )
    else:
        column = column.is_null()
    return np.asarray(column.to_numpy(zero_copy_only=False), np.bool_)


def blank_rows(table: pa.Table) -> NDArray[np.bool_]:
    rows = np.full(table.num_rows, bool(table[-1].null_count or is_text(table[-1].type)))
    for column in table.itercolumns():
        if not rows.any():
            break
        rows &= blank(column)
    return rows


def numbers(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """A column of any type as float64."""
    if column.type == pa.float64():
        return column
    if pa.types.is_decimal(column.type):
        return _from_decimals(column)
    try:
        return column.cast(pa.float64(), safe=False)
    except pa.ArrowNotImplementedError:
        raise BadCell(0, f"`{name}` holds {column.type}, not numbers") from None
    except pa.ArrowInvalid:
        return cast(text(column), pa.float64(), name, "a number")


def cast(column: pa.ChunkedArray, kind: pa.DataType, name: str, wanted: str) -> pa.ChunkedArray:
    try:
        return column.cast(kind)
    except pa.ArrowInvalid:
        raise bad_cell(
            column, first_failure(column, lambda part: part.cast(kind)), name, wanted
        ) from None


def bad_cell(column: pa.ChunkedArray, row: int, name: str, wanted: str) -> BadCell:
    value = column[row].as_py()
    return BadCell(
        row,
        f"{f'`{name}`' if name else 'it'} is {'empty' if value is None else repr(value)[:60]}, not {wanted}",
    )


def first_failure(column: pa.ChunkedArray, attempt: Callable[[pa.ChunkedArray], object]) -> int:
    """The first row for which an Arrow function fails, which Arrow does not tell."""
    low, high = 0, len(column)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            attempt(column.slice(low, middle - low))
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low


def first_true(mask: pa.ChunkedArray) -> int:
    return int(pc.index(mask, True).as_py())


def _from_decimals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow's own cast can miss the nearest float, so that 0.3 in two files would be two prices."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_decimal128(array.type) and 0 <= array.type.scale <= 22 and len(array):
        low, high = (
            np.frombuffer(array.buffers()[1], np.int64)[2 * array.offset :][: 2 * len(array)]
            .reshape(-1, 2)
            .T
        )
        if np.all((high == low >> 63) & (np.abs(low) < 2**53)):
            return pa.array(
                low / 10.0**array.type.scale, mask=array.is_null().to_numpy(zero_copy_only=False)
            )
    return array.cast(pa.string()).cast(pa.float64())
