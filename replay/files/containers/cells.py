"""Tables in chunks, and their cells as numbers."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.file import File
from replay.market.book_table import symbol_ids

NULLS = (
    "", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "NaN", "nan", "NaT", "\\N", "-",
    "0n", "0N",
)  # fmt: skip
_TEXT_TYPES = {pa.string().id, pa.large_string().id, pa.string_view().id}
SAMPLE_ROWS = 1000
SAMPLE_BYTES = 2**18


class Chunk(NamedTuple):
    """Some rows of a table, and a function that finds a row's line for an error message."""

    table: pa.Table
    place: Callable[[int], str]  # where a row is in the file

    def filled(self) -> "Chunk":
        """The chunk without its blank rows."""
        is_blank = np.ones(self.table.num_rows, np.bool_)
        for column in self.table.columns[::-1]:  # numbers come last, and are the quickest to test
            is_blank &= blank(column)
            if not is_blank.any():
                return self
        rows = np.flatnonzero(~is_blank)
        place = self.place  # so that the new chunk does not keep this one's table alive
        return Chunk(self.table.take(rows), lambda row: place(int(rows[row])))


class BadCell(Exception):
    """A fault in one row of a chunk, which `located` turns into an error with its place."""

    def __init__(self, row: int, cause: str) -> None:
        self.row = row
        self.cause = cause


@contextmanager
def located(file: File, place: Callable[[int], str]) -> Iterator[None]:
    try:
        yield
    except BadCell as bad:
        raise file.error(bad.cause, place(bad.row)) from None
    except pa.ArrowException as error:
        raise file.error(error, f"from {place(0)}") from error


def is_text(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind).id in _TEXT_TYPES


def is_plain(kind: pa.DataType) -> bool:
    """Whether cells of this type can be read as words."""
    return is_text(kind) or bool(pa.types.is_primitive(kind))


def text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trimmed strings, null where a cell says that it is empty."""
    trimmed = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.is_in(trimmed, pa.array(NULLS)), None, trimmed)


def any_cell_matches(column: pa.ChunkedArray, pattern: str, *marks: bytes) -> bool:
    """Whether any cell fits a pattern. None can without one of `marks`, a quick test."""
    cells = column if column.type == pa.string() else column.cast(pa.string())
    data = b"".join(chunk.buffers()[2] or b"" for chunk in cells.chunks)
    if not any(mark in data for mark in marks):
        return False
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def blank(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    is_blank = column.is_null()
    if is_text(column.type):
        is_empty = pc.equal(pc.ascii_trim_whitespace(column.cast(pa.string())), "")
        is_blank = pc.or_kleene(is_blank, is_empty)
    return np.asarray(is_blank.to_numpy(zero_copy_only=False), np.bool_)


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


def is_numeric(column: pa.ChunkedArray) -> bool:
    try:
        is_time = pa.types.is_temporal(column.type)
        return not is_time and numbers(column, "").null_count < len(column)
    except BadCell:
        return False


def floats(table: pa.Table, name: str) -> NDArray[np.float64]:
    """(rows,) one column's numbers, with NaN for an empty cell."""
    return np.asarray(numbers(table[name], name).to_numpy(zero_copy_only=False))


def distinct_words(column: pa.ChunkedArray) -> tuple[list[str], NDArray[np.int32]]:
    """The distinct cells as trimmed text, with "" for an empty one, and each row's among them."""
    cells, places = symbol_ids(column.cast(pa.string()))
    words: dict[str, int] = {}
    numbered = [words.setdefault(cell.strip(), len(words)) for cell in cells]
    return list(words), np.array(numbered, np.int32)[places]


def cast(column: pa.ChunkedArray, kind: pa.DataType, name: str, wanted: str) -> pa.ChunkedArray:
    try:
        return column.cast(kind)
    except pa.ArrowInvalid:
        row = first_failure(column, lambda part: part.cast(kind))
        raise bad_cell(column, row, name, wanted) from None


def bad_cell(column: pa.ChunkedArray, row: int, name: str, wanted: str) -> BadCell:
    value = column[row].as_py()
    subject = f"`{name}`" if name else "it"
    shown = "empty" if value in (None, "") else repr(value)[:60]
    return BadCell(row, f"{subject} is {shown}, not {wanted}")


def first_failure(column: pa.ChunkedArray, attempt: Callable[[pa.ChunkedArray], object]) -> int:
    """The first row for which an Arrow function fails, which Arrow does not tell."""

    def fails_by(row: int) -> bool:
        with suppress(pa.ArrowInvalid):
            attempt(column.slice(0, row + 1))
            return False
        return True

    return bisect_left(range(len(column) - 1), True, key=fails_by)


def _from_decimals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decimals as the nearest floats. Arrow's cast can miss those, and make 0.3 two prices."""
    scale = 10.0**column.type.scale
    units = pc.round(pc.multiply(column.cast(pa.float64()), scale))
    if 1 <= scale <= 1e22 and (pc.max(pc.abs(units)).as_py() or 0) < 2**50:
        return pc.divide(units, scale)  # both are exact, so this is the nearest float
    return column.cast(pa.string()).cast(pa.float64())
