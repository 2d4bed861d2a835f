"""From levels in any order and number to the ten best of each side, with NaN for absent ones.

A level is absent if its size is 0, or if it has no size and no price. Several orders at one price
are one level, of their total size. Bad values pass through, for the sequencer to count.
"""

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.market.books import BOOK_SIZE, DEPTH

ASK, BID = 0, 1


@compiled(nogil=True)
def tidy(levels: NDArray[np.float64]) -> NDArray[np.float64]:
    """(books, 4 × any depth) in the order of COLUMNS, as (books, 40). In place at depth ten."""
    out = levels if levels.shape[1] == BOOK_SIZE else np.empty((len(levels), BOOK_SIZE))
    for book in range(len(levels)):
        if levels.shape[1] != BOOK_SIZE or not _in_order(levels, book):
            for side in range(2):
                count = 0
                for at in range(2 * side, levels.shape[1], 4):
                    count = _insert(out, book, side, count, levels[book, at], levels[book, at + 1])
                _pad(out, book, side, count)
    return out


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
        fill_levels(out, book, side, prices[start:end], sizes[start:end])
        start = end


@inlined
def fill_levels(
    out: NDArray[np.float64],
    book: int,
    side: int,
    prices: NDArray[np.float64],
    sizes: NDArray[np.float64],
) -> None:
    """Fill one side of one row of (books, 40)."""
    count = 0
    while count < min(len(prices), DEPTH):  # the usual case: in order, and none absent
        in_order = count == 0 or (prices[count] - prices[count - 1]) * (1 - 2 * side) > 0
        if not (in_order and sizes[count] > 0):
            break
        out[book, 4 * count + 2 * side] = prices[count]
        out[book, 4 * count + 2 * side + 1] = sizes[count]
        count += 1
    for at in range(count, len(prices)):
        count = _insert(out, book, side, count, prices[at], sizes[at])
    _pad(out, book, side, count)


@inlined
def fill_book(
    out: NDArray[np.float64], book: int, changes: NDArray[np.float64], start: int, end: int
) -> None:
    """Fill one row of (books, 40) from these rows of (levels, 3) side, price and size."""
    asks = bids = 0
    for at in range(start, end):
        if changes[at, 0] == ASK:
            asks = _insert(out, book, ASK, asks, changes[at, 1], changes[at, 2])
        else:
            bids = _insert(out, book, BID, bids, changes[at, 1], changes[at, 2])
    _pad(out, book, ASK, asks)
    _pad(out, book, BID, bids)


@inlined
def _in_order(levels: NDArray[np.float64], book: int) -> bool:
    good = (levels[book, 1] > 0) & (levels[book, 3] > 0)
    for at in range(4, BOOK_SIZE, 4):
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
    if end >= BOOK_SIZE:
        end -= 4  # the tenth level makes way
    while end > at:
        out[book, end] = out[book, end - 4]
        out[book, end + 1] = out[book, end - 3]
        end -= 4
    if at < BOOK_SIZE:
        out[book, at] = price
        out[book, at + 1] = size
    return min(count + 1, DEPTH)


@inlined
def _pad(out: NDArray[np.float64], book: int, side: int, count: int) -> None:
    for at in range(4 * count + 2 * side, BOOK_SIZE, 4):
        out[book, at] = out[book, at + 1] = np.nan
