"""From levels in any order and number to the ten best of each side, with NaN for absent ones.

A level is absent if its size is 0, or if it has no size and no price. Several orders at one price
are one level, of their total size. Bad values pass through, for the sequencer to count.
"""

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.market.books import DEPTH

ASK, BID = 0, 1
WIDTH = 4 * DEPTH
# In MessagePack a level is a pair's marker, then a marker and eight bytes for each number.
_PACKED_LEVEL_BYTES = 19


class Level(msgspec.Struct, array_like=True, gc=False):
    """A level as JSON writes it. Further items, such as a count of orders, are skipped."""

    price: float
    size: float


# Packs `(asks, bids)`, two lists of Level. MessagePack lays the floats out at fixed places, where
# compiled code reads them with no Python for each level.
pack_levels = msgspec.msgpack.Encoder().encode


@compiled(nogil=True)
def tidy(levels: NDArray[np.float64]) -> NDArray[np.float64]:
    """(books, 4 × any depth) in the order of COLUMNS, as (books, 40). In place at depth ten."""
    out = levels if levels.shape[1] == WIDTH else np.empty((len(levels), WIDTH))
    for book in range(len(levels)):
        if levels.shape[1] != WIDTH or not _in_order(levels, book):
            tidy_book(levels, out, book)
    return out


@inlined
def tidy_book(levels: NDArray[np.float64], out: NDArray[np.float64], book: int) -> None:
    """Tidy one row of `levels` into the same row of `out`, which may be the same array."""
    for side in range(2):
        count = 0
        for at in range(2 * side, levels.shape[1], 4):
            count = _insert(out, book, side, count, levels[book, at], levels[book, at + 1])
        _pad(out, book, side, count)


@compiled(nogil=True)
def fill_side(
    out: NDArray[np.float64],
    side: int,
    ends: NDArray[np.int64],
    prices: NDArray[np.float64],
    sizes: NDArray[np.float64],
) -> None:
    """Fill one side of (books, 40) from lists laid end to end."""
    start = 0
    for book, end in enumerate(ends):
        count = 0
        while count < min(end - start, DEPTH):  # the usual case: in order, and none absent
            at = start + count
            in_order = count == 0 or (prices[at] - prices[at - 1]) * (1 - 2 * side) > 0
            if not (in_order and sizes[at] > 0):
                break
            out[book, 4 * count + 2 * side] = prices[at]
            out[book, 4 * count + 2 * side + 1] = sizes[at]
            count += 1
        for at in range(start + count, end):
            count = _insert(out, book, side, count, prices[at], sizes[at])
        _pad(out, book, side, count)
        start = end


@compiled(nogil=True)
def whole_books(changes: NDArray[np.float64], ends: NDArray[np.int64]) -> NDArray[np.float64]:
    """(books, 40) from (levels, 3) side, price and size. Book i holds those up to `ends[i]`."""
    out = np.empty((len(ends), WIDTH))
    counts = np.zeros(2, np.int64)
    start = 0
    for book, end in enumerate(ends):
        counts[ASK] = counts[BID] = 0
        for at in range(start, end):
            side = int(changes[at, 0])
            counts[side] = _insert(out, book, side, counts[side], changes[at, 1], changes[at, 2])
        for side in range(2):
            _pad(out, book, side, counts[side])
        start = end
    return out


@compiled(nogil=True)
def unpack_books(packed: bytearray, out: NDArray[np.float64]) -> list[int]:
    """Fill (books, 40) from packed levels, book after book. Returns the books not finite."""
    spoilt = []
    at = 0
    for book in range(len(out)):
        at += 1
        finite = True
        for side in range(2):
            length, at = _array_length(packed, at)
            count = 0
            for _ in range(length):
                price = _float(packed, at + 2)
                size = _float(packed, at + 11)
                finite &= np.isfinite(price) and np.isfinite(size)
                count = _insert(out, book, side, count, price, size)
                at += _PACKED_LEVEL_BYTES
            _pad(out, book, side, count)
        if not finite:
            spoilt.append(book)
    return spoilt


@compiled
def unpack_changes(packed: bytes, out: NDArray[np.float64]) -> bool:
    """Fill (levels, 3) with side, price and size from packed messages. Tells if all are finite."""
    row = at = 0
    finite = True
    while at < len(packed):
        at += 1
        for side in range(2):
            length, at = _array_length(packed, at)
            for _ in range(length):
                out[row, 0] = side
                out[row, 1] = _float(packed, at + 2)
                out[row, 2] = _float(packed, at + 11)
                finite &= np.isfinite(out[row, 1]) and np.isfinite(out[row, 2])
                row += 1
                at += _PACKED_LEVEL_BYTES
    return finite


@inlined
def _in_order(levels: NDArray[np.float64], book: int) -> bool:
    good = (levels[book, 1] > 0) & (levels[book, 3] > 0)
    for at in range(4, WIDTH, 4):
        good &= (levels[book, at] > levels[book, at - 4]) & (levels[book, at + 1] > 0)
        good &= (levels[book, at + 2] < levels[book, at - 2]) & (levels[book, at + 3] > 0)
    return bool(good)


@inlined
def _insert(
    out: NDArray[np.float64], book: int, side: int, count: int, price: float, size: float
) -> int:
    """Insert a level among the `count` best so far, and return their new count."""
    if size == 0 or (np.isnan(size) and (np.isnan(price) or price == 0)):
        return count
    sign = 1.0 - 2.0 * side
    at = end = 4 * count + 2 * side
    while at >= 4 and sign * price < sign * out[book, at - 4]:
        at -= 4
    if at >= 4 and price == out[book, at - 4] and size > 0 and out[book, at - 3] > 0:
        out[book, at - 3] += size
        return count
    if end >= WIDTH:
        end -= 4  # the tenth level makes way
    while end > at:
        out[book, end] = out[book, end - 4]
        out[book, end + 1] = out[book, end - 3]
        end -= 4
    if at < WIDTH:
        out[book, at] = price
        out[book, at + 1] = size
    return min(count + 1, DEPTH)


@inlined
def _pad(out: NDArray[np.float64], book: int, side: int, count: int) -> None:
    for at in range(4 * count + 2 * side, WIDTH, 4):
        out[book, at] = out[book, at + 1] = np.nan


@inlined
def _array_length(packed: bytes | bytearray, at: int) -> tuple[int, int]:
    """The length of the MessagePack array that starts here, and where its first item is."""
    if packed[at] < 0xDC:
        return int(packed[at] & 0x0F), at + 1
    width = 2 if packed[at] == 0xDC else 4
    length = 0
    for offset in range(width):
        length = length * 256 + packed[at + 1 + offset]
    return length, at + 1 + width


@inlined
def _float(packed: bytes | bytearray, at: int) -> float:
    bits = np.uint64(0)
    for offset in range(8):
        bits = bits << np.uint64(8) | np.uint64(packed[np.uint64(at + offset)])
    return float(np.uint64(bits).view(np.float64))
