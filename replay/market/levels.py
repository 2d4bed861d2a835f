"""From levels in any order and number to the ten best of each side, with NaN for those that are absent.

A level is absent if its size is 0, or if it has no size and no price. Nothing else is judged here.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from replay.market.books import DEPTH

ASK, BID = 0, 1
WIDTH = 4 * DEPTH
_PACKED_LEVEL = (
    19  # bytes of MessagePack: a pair's marker, then a marker and eight bytes for each number
)


@njit(cache=True, nogil=True)
def tidy(levels: NDArray[np.float64]) -> NDArray[np.float64]:
    """(events, 4 × any depth) in the order of COLUMNS, as (events, 40). Works in place at depth ten."""
    out = levels if levels.shape[1] == WIDTH else np.empty((len(levels), WIDTH))
    for event in range(len(levels)):
        if levels.shape[1] == WIDTH and _in_order(levels, event):
            continue
        for side in (ASK, BID):
            count = 0
            for at in range(2 * side, levels.shape[1], 4):
                count = _place(out, event, side, count, levels[event, at], levels[event, at + 1])
            _pad(out, event, side, count)
    return out


@njit(cache=True, nogil=True)
def fill_side(
    out: NDArray[np.float64],
    side: int,
    ends: NDArray[np.int64],
    prices: NDArray[np.float64],
    sizes: NDArray[np.float64],
) -> None:
    """One side of (events, 40) from lists laid end to end."""
    start = 0
    for event, end in enumerate(ends):
        count = 0
        while count < min(end - start, DEPTH):  # the usual case: in order, and none absent
            price, size = prices[start + count], sizes[start + count]
            if not (
                size > 0
                and (count == 0 or (price - prices[start + count - 1]) * (1 - 2 * side) > 0)
            ):
                break
            out[event, 4 * count + 2 * side], out[event, 4 * count + 2 * side + 1] = price, size
            count += 1
        for at in range(start + count, end):
            count = _place(out, event, side, count, prices[at], sizes[at])
        _pad(out, event, side, count)
        start = end


@njit(cache=True, nogil=True)
def unpack_books(packed: bytearray, out: NDArray[np.float64]) -> list[int]:
    """Fill (events, 40) from MessagePack, one `[asks, bids]` after another. Returns the events that are not finite."""
    spoilt = []
    at = 0
    for event in range(len(out)):
        at += 1
        finite = True
        for side in (ASK, BID):
            length, at = _array_length(packed, at)
            count = 0
            for _ in range(length):
                price, size = _float(packed, at + 2), _float(packed, at + 11)
                finite &= np.isfinite(price) and np.isfinite(size)
                count = _place(out, event, side, count, price, size)
                at += _PACKED_LEVEL
            _pad(out, event, side, count)
        if not finite:
            spoilt.append(event)
    return spoilt


@njit(cache=True)
def unpack_changes(packed: bytes, out: NDArray[np.float64]) -> bool:
    """Fill (levels, 3) with side, price and size from one `[asks, bids]` in MessagePack. Tells if all are finite."""
    row, at, finite = 0, 1, True
    for side in (ASK, BID):
        length, at = _array_length(packed, at)
        for _ in range(length):
            out[row, 0], out[row, 1], out[row, 2] = (
                side,
                _float(packed, at + 2),
                _float(packed, at + 11),
            )
            finite &= np.isfinite(out[row, 1]) and np.isfinite(out[row, 2])
            row += 1
            at += _PACKED_LEVEL
    return finite


@njit(cache=True, inline="always")
def _in_order(levels: NDArray[np.float64], event: int) -> bool:
    good = (levels[event, 1] > 0) & (levels[event, 3] > 0)
    for at in range(4, WIDTH, 4):
        good &= (levels[event, at] > levels[event, at - 4]) & (levels[event, at + 1] > 0)
        good &= (levels[event, at + 2] < levels[event, at - 2]) & (levels[event, at + 3] > 0)
    return bool(good)


@njit(cache=True, inline="always")
def _place(
    out: NDArray[np.float64], event: int, side: int, count: int, price: float, size: float
) -> int:
    """Insert a level among the `count` best so far, and return their new count."""
    if not (size == 0 or (size != size and (price != price or price == 0))):
        sign = 1.0 - 2.0 * side
        at = 4 * count + 2 * side
        while at >= 4 and sign * price < sign * out[event, at - 4]:
            if at < WIDTH:
                out[event, at], out[event, at + 1] = out[event, at - 4], out[event, at - 3]
            at -= 4
        if at < WIDTH:
            out[event, at], out[event, at + 1] = price, size
        count = min(count + 1, DEPTH)
    return count


@njit(cache=True, inline="always")
def _pad(out: NDArray[np.float64], event: int, side: int, count: int) -> None:
    for at in range(4 * count + 2 * side, WIDTH, 4):
        out[event, at] = out[event, at + 1] = np.nan


@njit(cache=True, inline="always")
def _array_length(packed: bytes | bytearray, at: int) -> tuple[int, int]:
    """The length of the array that starts here, and where its first item is."""
    width = 0 if packed[at] < 0xDC else 2 if packed[at] == 0xDC else 4
    length = np.int64(0 if width else packed[at] & 0x0F)
    for offset in range(width):
        length = length * 256 + packed[at + 1 + offset]
    return int(length), at + 1 + width


@njit(cache=True, inline="always")
def _float(packed: bytes | bytearray, at: int) -> float:
    bits = np.uint64(0)
    for offset in range(8):
        bits = bits << np.uint64(8) | np.uint64(packed[np.uint64(at + offset)])
    return float(np.uint64(bits).view(np.float64))
