"""Columns as one JSON object for each row, written without a Python object for each value.

Rows start as copies of one template that has the names and blank room for the values, and each
column is then filled in. JSON ignores the blanks that a short value leaves.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined

Text = NDArray[np.uint8]  # (rows, bytes)
Integers = NDArray[np.int64]

_BLOCK_ROWS = 1_024  # their text stays in the processor's cache until it has been sent
FEW_ROWS = 16  # so few go through msgspec, which is done before a template would be ready
_DECIMALS = 7  # of a float32, which has no more digits
_LARGEST = 1e11  # with its decimals, such a number still fits an int64
_NULL = np.iinfo(np.int64).min
_NULL_TEXT = np.frombuffer(b"null", np.uint8)
_POINT, _MINUS = b".-"
_DIGIT_PAIRS = np.array([list(b"%02d" % number) for number in range(100)], np.uint8)
_encode = msgspec.json.Encoder().encode


class Picked(NamedTuple):
    """A column that is given as each row's place among some values."""

    values: Sequence[Any]
    places: NDArray[np.integer]


class _Texts(NamedTuple):
    table: Text
    places: Integers

    @property
    def width(self) -> int:
        return int(self.table.shape[1])


class _Numbers(NamedTuple):
    digits: Integers  # each number without its point, or _NULL
    decimals: int
    width: int


def encode_rows(
    columns: Mapping[str, NDArray[Any] | Picked], constants: Mapping[str, object], rows: int
) -> Iterator[bytes]:
    """A message for each of at least one row, which ends with the constants.

    A float32 is rounded to seven decimals, and a float64 keeps every digit. NaN becomes null.
    """
    if rows <= FEW_ROWS:
        by_row = zip(*map(_values, columns.values()), strict=True)
        return (_encode({**dict(zip(columns, row, strict=True)), **constants}) for row in by_row)
    fields = [_field(column) for column in columns.values()]
    template = bytearray()
    starts = []
    for name, field in zip(columns, fields, strict=True):
        template += b"%b%b:" % (b"," if template else b"{", _encode(name))
        starts.append(len(template))
        template += b" " * field.width
    template += b"," + _encode(constants)[1:] if constants else b"}"

    def block(first: int) -> list[bytes]:
        count = min(rows - first, _BLOCK_ROWS)
        own = slice(first, first + count)
        text = np.frombuffer(template * count, np.uint8).reshape(count, -1)
        for start, field in zip(starts, fields, strict=True):
            if isinstance(field, _Texts):
                _put_texts(text, start, field.table, field.places[own])
            else:
                _put_numbers(text, start + field.width, field.digits[own], field.decimals)
        messages: list[bytes] = text.view(f"V{len(template)}").ravel().tolist()
        return messages

    return chain.from_iterable(map(block, range(0, rows, _BLOCK_ROWS)))


def _values(column: NDArray[Any] | Picked) -> list[Any]:
    if isinstance(column, Picked):
        return [column.values[place] for place in column.places.tolist()]
    values: list[Any] = column.tolist()
    if column.dtype != np.float32:
        return values
    one = 10**_DECIMALS
    return [round(value * one) / one if abs(value) < _LARGEST else None for value in values]


def _field(column: NDArray[Any] | Picked) -> _Texts | _Numbers:
    if isinstance(column, Picked):
        return _texts(*column)
    if column.dtype == np.float64:
        # Few prices are distinct, and the library knows each one's shortest spelling.
        distinct = np.unique(column)
        return _texts(distinct.tolist(), distinct.searchsorted(column))
    if column.dtype == np.float32:
        digits = _rounded(column.astype(np.float64))
        return _Numbers(digits, _DECIMALS, _width(digits, _DECIMALS))
    digits = column.astype(np.int64)
    return _Numbers(digits, 0, _width(digits, 0))


def _texts(values: Sequence[Any], places: NDArray[np.integer]) -> _Texts:
    if len(values) > len(places):
        values = list(map(values.__getitem__, places.tolist()))
        places = np.arange(len(places))
    texts = list(map(_encode, values))
    width = max(map(len, texts))
    table = np.frombuffer(b"".join([text.ljust(width) for text in texts]), np.uint8)
    return _Texts(table.reshape(-1, width), places.astype(np.int64))


@compiled
def _rounded(values: NDArray[np.float64]) -> Integers:
    digits = np.empty(len(values), np.int64)
    for row, value in enumerate(values):
        digits[row] = np.rint(value * 10**_DECIMALS) if abs(value) < _LARGEST else _NULL
    return digits


@compiled
def _width(digits: Integers, decimals: int) -> int:
    """The room for the longest number, with its point and with a sign if any has one."""
    largest = 0
    is_signed = False
    for number in digits:
        largest = max(largest, abs(number) if number != _NULL else 10 ** (len(_NULL_TEXT) - 1))
        is_signed |= _NULL < number < 0
    count = 1
    while largest >= 10:
        largest //= 10
        count += 1
    return max(count, decimals + 1) + (decimals > 0) + is_signed


@compiled
def _put_numbers(text: Text, end: int, digits: Integers, decimals: int) -> None:
    """Write each row's number backwards from `end`. `decimals` is 0 or _DECIMALS."""
    one = np.uint64(10**_DECIMALS)
    for row, number in enumerate(digits):
        line = text[row]
        if number == _NULL:
            for place, letter in enumerate(_NULL_TEXT):
                line[end - len(_NULL_TEXT) + place] = letter
            continue
        whole = np.uint64(abs(number))
        at = end
        if decimals:
            # With a 1 before it, the fraction keeps its leading zeros. The point replaces that 1.
            at = _put_digits(line, at, one + whole % one)
            line[at] = _POINT
            whole //= one
        at = _put_digits(line, at, whole)
        if number < 0:
            line[at - 1] = _MINUS


@inlined
def _put_digits(line: Text, at: int, number: np.uint64) -> int:
    """Write a number that ends before `at`, two digits at a time. Returns where it starts."""
    hundred = np.uint64(100)
    while True:
        pair = number % hundred
        line[np.uint64(at - 1)] = _DIGIT_PAIRS[pair, 1]  # unsigned, so not tested for a negative
        if number < np.uint64(10):
            return at - 1
        line[np.uint64(at - 2)] = _DIGIT_PAIRS[pair, 0]
        if number < hundred:
            return at - 2
        number //= hundred
        at -= 2


@compiled
def _put_texts(text: Text, start: int, table: Text, places: Integers) -> None:
    for row, place in enumerate(places):
        line = text[row, start:]
        for at in range(table.shape[1]):
            line[at] = table[place, at]
