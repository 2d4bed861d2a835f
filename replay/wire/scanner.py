"""The commonest message, a whole book in plain JSON, read for a whole poll in one compiled call.

A JSON library makes a Python object of each of a book's forty numbers, which costs more than the
forecast does. The scanner judges nothing: it passes over a message that has anything unusual,
such as an escape, an exponent or levels out of order, and the general decoder then reads that one.

Each helper takes the place `at` where its item starts, and returns the place after the item, or
FAILED. Given FAILED it fails too, so that a caller checks only once.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.market.books import COLUMNS, DEPTH, NO_TIME, Books
from replay.market.epochs import EARLIEST_NS, LATEST_NS
from replay.wire.rejects import MAX_DEPTH, MAX_MESSAGE_BYTES, MAX_SYMBOL_LENGTH

Text = NDArray[np.uint8]  # messages end to end, each followed by a zero byte, which no item holds

FAILED = -1
_SPACE, _QUOTE, _COMMA, _DOT, _ZERO, _COLON, _BACKSLASH, _TILDE, _NEWLINE = b' ",.0:\\~\n'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_MOST_DIGITS = 19  # which a uint64 always holds
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MOST_DIGITS + 1)])
_KEYS = np.array([b'"asks"', b'"bids"', b'"symbol"', b'"ts"', b'"recorded_ts"'], "S16")
_KEYS = _KEYS.view(np.uint8).reshape(-1, 16)  # (keys, bytes), padded with zeros
_ASKS, _BIDS, _SYMBOL, _TS, _RECORDED_TS = range(5)
_REQUIRED = 1 << _ASKS | 1 << _BIDS | 1 << _SYMBOL | 1 << _TS
# What the scan notes of each book, beside its levels.
_INDEX, _TS_NS, _RECORDED_NS, _NAME_START, _NAME_END = range(5)


def scan_books(values: Sequence[bytes | None]) -> Books:
    """The plain books among the messages. `origin` is the index of each one's message."""
    messages = values if all(values) else [value or b"" for value in values]
    text = np.frombuffer(b"\0".join([*messages, b""]), np.uint8)  # type: ignore[list-item]
    lengths = np.fromiter(map(len, messages), np.int64, len(messages))  # type: ignore[arg-type]
    levels = np.empty((len(messages), len(COLUMNS)))
    notes = np.empty((5, len(messages)), np.int64)
    count, has_recorded = _scan(text, lengths, levels, notes)
    symbol_id = np.empty(count, np.int32)
    names = _number_symbols(text, notes, symbol_id).tobytes().decode().splitlines()
    return Books(
        tuple(names),
        symbol_id,
        notes[_TS_NS, :count],
        levels[:count],
        recorded_ns=notes[_RECORDED_NS, :count] if has_recorded else None,
        origin=notes[_INDEX, :count],
    )


@compiled(nogil=True)
def _scan(
    text: Text, lengths: NDArray[np.int64], levels: NDArray[np.float64], notes: NDArray[np.int64]
) -> tuple[int, bool]:
    """Fill the first rows of `levels`. Returns their count, and whether any has a recorded time."""
    count = 0
    has_recorded = False
    start = 0
    for index in range(len(lengths)):
        end = start + lengths[index]
        if lengths[index] <= MAX_MESSAGE_BYTES and _book(text, start, levels, notes, count) == end:
            notes[_INDEX, count] = index
            has_recorded |= notes[_RECORDED_NS, count] != NO_TIME
            count += 1
        start = end + 1
    return count, has_recorded


@compiled
def _number_symbols(text: Text, notes: NDArray[np.int64], symbol_id: NDArray[np.int32]) -> Text:
    """Fill `symbol_id` through a hash table, and return the distinct names, one to a line."""
    size = 2
    while size < 2 * len(symbol_id):
        size *= 2
    first_rows = np.full(size, -1, np.int64)
    names = np.empty(len(symbol_id) * (MAX_SYMBOL_LENGTH + 1), np.uint8)
    length = 0
    distinct = 0
    for row in range(len(symbol_id)):
        bucket = 0
        for at in range(notes[_NAME_START, row], notes[_NAME_END, row]):
            bucket = (bucket * 1021 + text[at]) & (size - 1)
        while first_rows[bucket] >= 0 and not _same_name(text, notes, row, first_rows[bucket]):
            bucket = (bucket + 1) & (size - 1)
        if first_rows[bucket] >= 0:
            symbol_id[row] = symbol_id[first_rows[bucket]]
            continue
        first_rows[bucket] = row
        symbol_id[row] = distinct
        distinct += 1
        for at in range(notes[_NAME_START, row], notes[_NAME_END, row]):
            names[length] = text[at]
            length += 1
        names[length] = _NEWLINE
        length += 1
    return names[:length]


@inlined
def _same_name(text: Text, notes: NDArray[np.int64], row: int, other: int) -> bool:
    """Names end at their closing quote, so two of different lengths differ there at the latest."""
    shift = notes[_NAME_START, other] - notes[_NAME_START, row]
    at = notes[_NAME_START, row]
    while at <= notes[_NAME_END, row] and _byte(text, at) == _byte(text, at + shift):
        at += 1
    return bool(at > notes[_NAME_END, row])


@inlined
def _book(
    text: Text, at: int, levels: NDArray[np.float64], notes: NDArray[np.int64], row: int
) -> int:
    notes[_RECORDED_NS, row] = NO_TIME
    seen = 0
    at = _past(text, at, _OPEN_OBJECT)
    while at != FAILED:
        key, at = _key(text, at)
        if at == FAILED or seen & 1 << key:
            return FAILED
        seen |= 1 << key
        if key == _SYMBOL:
            notes[_NAME_START, row] = at + 1
            at = _name(text, at)
            notes[_NAME_END, row] = at - 1
        elif key == _TS:
            notes[_TS_NS, row], at = _time(text, at)
        elif key == _RECORDED_TS:
            notes[_RECORDED_NS, row], at = _integer(text, at)
        else:
            at = _side(text, at, levels, row, key)
        end = _past(text, at, _CLOSE_OBJECT)
        if end != FAILED:
            return end if seen & _REQUIRED == _REQUIRED else FAILED
        at = _past(text, at, _COMMA)
    return FAILED


@inlined
def _key(text: Text, at: int) -> tuple[int, int]:
    """The key's row in _KEYS, and where its value starts."""
    for key in range(len(_KEYS)):
        length = 0
        while _KEYS[key, length] and _KEYS[key, length] == _byte(text, at + length):
            length += 1
        if not _KEYS[key, length]:
            return key, _past(text, at + length, _COLON)
    return 0, FAILED


@inlined
def _name(text: Text, at: int) -> int:
    """A symbol in printable ASCII that is not blank, and so needs no further check."""
    if _byte(text, at) != _QUOTE or _byte(text, at + 1) in (_QUOTE, _SPACE):
        return FAILED
    for end in range(at + 1, at + MAX_SYMBOL_LENGTH + 2):
        byte = _byte(text, end)
        if byte == _QUOTE:
            return end + 1
        if byte < _SPACE or byte > _TILDE or byte == _BACKSLASH:
            break
    return FAILED


@inlined
def _time(text: Text, at: int) -> tuple[int, int]:
    """A whole number of s, ms, µs or ns since 1970, in ns."""
    ts, at = _integer(text, at)
    while EARLIEST_NS // 10**9 <= ts <= LATEST_NS // 1000:
        ts *= 1000
    return ts, at if EARLIEST_NS <= ts <= LATEST_NS else FAILED


@inlined
def _side(text: Text, at: int, levels: NDArray[np.float64], row: int, side: int) -> int:
    """Pairs of price and size, the best first and none of size 0."""
    away = 1.0 - 2.0 * side  # the direction in which prices leave the best
    last_price = -away * np.inf
    count = 0
    at = _past(text, at, _OPEN_LIST)
    while True:
        price, at = _number(text, _past(text, at, _OPEN_LIST))
        size, at = _number(text, _past(text, at, _COMMA))
        at = _past(text, at, _CLOSE_LIST)
        if at == FAILED or size == 0 or away * price <= away * last_price or count == MAX_DEPTH:
            return FAILED
        if count < DEPTH:
            levels[row, 4 * count + 2 * side] = price
            levels[row, 4 * count + 2 * side + 1] = size
        last_price = price
        count += 1
        if _byte(text, at) != _COMMA:
            break
        at = _past(text, at, _COMMA)
    for level in range(count, DEPTH):
        levels[row, 4 * level + 2 * side] = np.nan
        levels[row, 4 * level + 2 * side + 1] = np.nan
    return _past(text, at, _CLOSE_LIST)


@inlined
def _number(text: Text, at: int) -> tuple[float, int]:
    """A decimal with no sign or exponent, bare or in quotes."""
    if at == FAILED:
        return 0.0, FAILED
    quoted = _byte(text, at) == _QUOTE
    start = at + quoted
    digits, point = _digits(text, start, np.uint64(0))
    end = point
    places = 0
    if _byte(text, point) == _DOT:
        digits, end = _digits(text, point + 1, digits)
        places = end - point - 1
        if not places:
            return 0.0, FAILED
    if not _is_whole_part(text, start, point) or point - start + places > _MOST_DIGITS:
        return 0.0, FAILED
    if quoted and _byte(text, end) != _QUOTE:
        return 0.0, FAILED
    return _quotient(digits, _POWERS_OF_TEN[places]), end + quoted


@inlined
def _integer(text: Text, at: int) -> tuple[int, int]:
    digits, end = _digits(text, at, np.uint64(0))
    number = np.int64(digits)
    fits = _is_whole_part(text, at, end) and end - at <= _MOST_DIGITS and number >= 0
    return number, end if fits else FAILED  # type: ignore[return-value]


@inlined
def _digits(text: Text, at: int, number: np.uint64) -> tuple[np.uint64, int]:
    """Append the digits that start here to `number`."""
    while _ZERO <= _byte(text, at) <= _ZERO + 9:
        number = number * np.uint64(10) + np.uint64(_byte(text, at) - _ZERO)
        at += 1
    return number, at


@inlined
def _is_whole_part(text: Text, start: int, end: int) -> bool:
    """JSON wants a digit before the point, and no leading zero."""
    return end == start + 1 or (end > start and _byte(text, start) != _ZERO)


@inlined
def _quotient(digits: np.uint64, power: float) -> float:
    """The float64 nearest to `digits / power`, as any JSON parser gives it.

    Up to 2**53 both are exact, so one division rounds correctly. Past that, the first quotient is
    corrected by its remainder, which Dekker's product gives without rounding.
    """
    if digits <= np.uint64(2**53):
        return float(np.int64(digits)) / power
    rounded = float(digits)
    quotient = rounded / power
    quotient_high, quotient_low = _halves(quotient)
    power_high, power_low = _halves(power)
    product = quotient * power
    error = quotient_high * power_high - product + quotient_high * power_low
    error = error + quotient_low * power_high + quotient_low * power_low
    remainder = rounded - product - error + float(np.int64(digits - np.uint64(rounded)))
    return quotient + remainder / power


@inlined
def _halves(number: float) -> tuple[float, float]:
    """Two numbers of 26 bits each that add up to this one."""
    scaled = number * (2.0**27 + 1)
    high = scaled - (scaled - number)
    return high, number - high


@inlined
def _past(text: Text, at: int, mark: int) -> int:
    """This punctuation mark, and the one space that writers such as Python's put after it."""
    if at == FAILED or _byte(text, at) != mark:
        return FAILED
    return at + 2 if _byte(text, at + 1) == _SPACE else at + 1


@inlined
def _byte(text: Text, at: int) -> int:
    """An unsigned index spares numba its test for a negative one."""
    return text[np.uint64(at)]  # type: ignore[no-any-return]
