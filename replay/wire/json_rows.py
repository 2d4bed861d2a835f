"""Columns as one JSON object for each row, written without a Python object for each value.

msgspec spells the names, the texts and the prices, one to a line. Compiled code then starts each
row as a copy of a template, which has the names and blank room for the values, and fills that in.
JSON ignores the blanks that a short value leaves.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined

Text = NDArray[np.uint8]
Integers = NDArray[np.int64]

_LINE, _INTEGER, _FRACTION = range(3)  # the kinds of a field
_DECIMALS = 7  # of a float32, which has no more digits
_LARGEST = 1e11  # with its decimals, such a number still fits an int64
_NULL = np.iinfo(np.int64).min
_NULL_TEXT = np.frombuffer(b"null", np.uint8)
_OPEN, _CLOSE, _COLON, _COMMA, _POINT, _MINUS, _BLANK, _NEWLINE = b"{}:,.- \n"
_DIGIT_PAIRS = np.array([list(b"%02d" % number) for number in range(100)], np.uint8)
_encode_lines = msgspec.json.Encoder().encode_lines


class Picked(NamedTuple):
    """A column that is given as each row's place among some values."""

    values: Sequence[Any]
    places: NDArray[np.integer]


def encode_rows(columns: Mapping[str, NDArray[Any] | Picked], rows: int) -> list[bytes]:
    """A message for each row. A column of one value has it in every row.

    A float32 is rounded to seven decimals, and a float64 keeps every digit. NaN becomes null.
    """
    spelt: list[Any] = list(columns)
    kinds = np.full(len(columns), _LINE)
    cells = np.empty((len(columns), rows), np.int64)  # a line's number, an integer, or its bits
    for field, column in enumerate(columns.values()):
        if isinstance(column, Picked) and len(column.values) <= rows:
            cells[field] = column.places + np.int64(len(spelt))
            spelt += column.values
        elif isinstance(column, Picked):
            cells[field] = np.arange(len(spelt), len(spelt) + rows)
            spelt += map(column.values.__getitem__, column.places.tolist())
        elif column.dtype == np.float64:
            cells[field] = np.arange(len(spelt), len(spelt) + len(column))
            spelt += column.tolist()
        elif column.dtype == np.float32:
            kinds[field] = _FRACTION
            cells[field] = column.view(np.int32)
        else:
            kinds[field] = _INTEGER
            cells[field] = column
    lines = np.frombuffer(_encode_lines(spelt), np.uint8)
    text = _write(lines, len(spelt), kinds, cells)
    messages: list[bytes] = text.view(f"V{text.shape[1]}").ravel().tolist()
    return messages


@compiled
def _write(lines: Text, count: int, kinds: Integers, cells: Integers) -> Text:
    """(rows, bytes) the messages. The first of the `count` lines are the fields' names."""
    fields, rows = cells.shape
    starts = np.zeros(count + 1, np.int64)
    line = 0
    for at in range(len(lines)):
        starts[line + 1] = at + 1
        line += lines[at] == _NEWLINE

    # A field is a comma, its name, a colon, and room for its longest value.
    ends = np.zeros(fields + 1, np.int64)
    for field in range(fields):
        if kinds[field] == _FRACTION:
            _round(cells[field])
        name_bytes = starts[field + 1] - starts[field] + 1
        ends[field + 1] = ends[field] + name_bytes + _room(cells[field], kinds[field], starts)
    template = np.full(ends[fields] + 1, _BLANK, np.uint8)
    for field in range(fields):
        colon = ends[field] + starts[field + 1] - starts[field]
        template[ends[field]] = _COMMA if field else _OPEN
        _put_line(template, colon, lines, starts, field)
        template[colon] = _COLON
    template[ends[fields]] = _CLOSE

    text = np.empty((rows, len(template)), np.uint8)
    for row in range(rows):
        message = text[row]
        for at in range(len(template)):
            message[at] = template[at]
        for field in range(fields):
            if kinds[field] == _LINE:
                _put_line(message, ends[field + 1], lines, starts, cells[field, row])
            else:
                _put_number(message, ends[field + 1], cells[field, row], kinds[field])
    return text


@inlined
def _round(cells: Integers) -> None:
    """Replace the bits of each float32 by its digits without the point, or by _NULL."""
    for row in range(len(cells)):
        number = np.float64(np.int32(cells[row]).view(np.float32))
        cells[row] = np.int64(np.rint(number * 10**_DECIMALS)) if abs(number) < _LARGEST else _NULL


@inlined
def _room(cells: Integers, kind: int, starts: Integers) -> int:
    """How many bytes the longest of a field's values takes."""
    if kind == _LINE:
        room = 0
        for row in range(len(cells)):
            room = max(room, starts[cells[row] + 1] - starts[cells[row]] - 1)
        return room
    largest = 10**_DECIMALS if kind == _FRACTION else 0  # which leaves room for null too
    is_signed = False
    for row in range(len(cells)):
        largest = max(largest, abs(cells[row]))  # _NULL stays negative
        is_signed |= cells[row] < 0
    room = 1 + is_signed + (kind == _FRACTION)
    while largest >= 10:
        largest //= 10
        room += 1
    return room


# These write backwards from `end`. An unsigned index spares numba its test for a negative one.


@inlined
def _put_line(text: Text, end: int, lines: Text, starts: Integers, line: int) -> None:
    shift = end - starts[line + 1] + 1
    for at in range(starts[line], starts[line + 1] - 1):
        text[np.uint64(at + shift)] = lines[np.uint64(at)]


@inlined
def _put_number(text: Text, end: int, number: int, kind: int) -> None:
    if number == _NULL:
        for place in range(len(_NULL_TEXT)):
            text[end - len(_NULL_TEXT) + place] = _NULL_TEXT[place]
        return
    whole = np.uint64(abs(number))
    if kind == _FRACTION:
        # With a 1 before it, the fraction keeps its leading zeros. The point replaces that 1.
        one = np.uint64(10**_DECIMALS)
        end = _put_digits(text, end, one + whole % one)
        text[np.uint64(end)] = _POINT
        whole //= one
    end = _put_digits(text, end, whole)
    if number < 0:
        text[np.uint64(end - 1)] = _MINUS


@inlined
def _put_digits(text: Text, end: int, number: np.uint64) -> int:
    """Two digits at a time. Returns where they start."""
    hundred = np.uint64(100)
    while True:
        pair = number % hundred
        text[np.uint64(end - 1)] = _DIGIT_PAIRS[pair, 1]
        if number < np.uint64(10):
            return end - 1
        text[np.uint64(end - 2)] = _DIGIT_PAIRS[pair, 0]
        if number < hundred:
            return end - 2
        number //= hundred
        end -= 2
