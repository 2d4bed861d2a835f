"""Rows that two files both hold, which are read only once.

Where stamps are coarse, a symbol has several rows of one time, and a book may really return to an
earlier state among them. So it is not enough that a row equals another. Rows are dropped only if
they repeat, in order, those that another file has for that symbol and time, up to the end of
either. A B C and B C D give A B C D, while A B and A C give A B A C.
"""

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.files.merge import Origins, Screen
from replay.files.read_state import Reading
from replay.market.books import Books
from replay.market.repeats import fingerprint


def overlap_screen(reading: Reading) -> Screen:
    """A screen for `merge` that drops the rows which another file has too, and counts them."""

    def screen(books: Books, order: NDArray[np.intp], origins: Origins) -> NDArray[np.intp]:
        kept = without_overlap(books, order, origins)
        reading.count("left out {} rows that another file has too", len(order) - len(kept))
        return kept

    return screen


def without_overlap(books: Books, order: NDArray[np.intp], origins: Origins) -> NDArray[np.intp]:
    """These rows of `books`, in this order, without those that repeat another stream's."""
    stream = origins.stream[order]
    symbol_id = books.symbol_id[order]
    some_stream = np.zeros(len(books.symbols), np.int64)
    some_stream[symbol_id] = stream
    if (some_stream[symbol_id] == stream).all():  # no symbol is in two streams
        return order
    ts_ns = books.ts_ns[order]
    places = np.lexsort((stream, origins.first_ns[stream], ts_ns, symbol_id))
    rows = order[places]
    stream = stream[places]
    ts_ns = ts_ns[places]
    new_time = np.append(True, (np.diff(ts_ns) != 0) | (np.diff(symbol_id[places]) != 0))
    new_part = new_time | np.append(True, np.diff(stream) != 0)
    is_trade = books.is_trade[rows]
    kept = _kept(
        checksums(books)[rows],
        np.append(np.flatnonzero(new_part), len(rows)),
        new_time,
        is_trade & (ts_ns == origins.first_ns[stream]),
        is_trade & (ts_ns == origins.last_ns[stream]),
    )
    # The rows of a symbol and time take the first of the places that they had together.
    places = places[np.lexsort((places, new_time.cumsum()))]
    result = np.empty_like(order)
    result[places] = np.where(kept < 0, -1, rows[kept])
    return result[result >= 0]


def checksums(books: Books) -> NDArray[np.uint64]:
    """(rows,) numbers that are equal where the levels, or the trades, are equal."""
    sums = row_checksums(books.levels)
    if books.trade is not None:
        sums[books.is_trade] = row_checksums(books.trade[books.is_trade])
    if books.signal is not None:
        sums[books.is_signal] ^= row_checksums(books.signal[books.is_signal, None].view(np.float64))
    return sums


@compiled
def row_checksums(values: NDArray[np.float64]) -> NDArray[np.uint64]:
    """(rows,) a fingerprint of each row of (rows, columns)."""
    sums = np.empty(len(values), np.uint64)
    for row in range(len(values)):
        sums[row] = fingerprint(values[row], values.shape[1])
    return sums


@compiled
def _kept(
    sums: NDArray[np.uint64],
    part_starts: NDArray[np.int64],
    new_time: NDArray[np.bool_],
    opening_trade: NDArray[np.bool_],
    closing_trade: NDArray[np.bool_],
) -> NDArray[np.int64]:
    """For each symbol and time, the rows that stay, followed by a -1 for each that is dropped.

    The rows are sorted by symbol, time and stream. A part is one stream's rows of a symbol and
    time, and the part of the stream that began first comes first.
    """
    kept = np.full(len(sums), -1, np.int64)
    first = count = 0  # the rows so far of this symbol and time are kept[first : first + count]
    for part in range(len(part_starts) - 1):
        start = part_starts[part]
        end = part_starts[part + 1]
        if new_time[start]:
            first = start
            count = 0
        repeats = _repeats(sums, kept, first, count, start, end)
        if repeats == 1 and opening_trade[start] and closing_trade[kept[first + count - 1]]:
            repeats = 0  # one file ends where the next begins, and two trades may well be equal
        # The part may hold all the kept rows, in order, after other rows of its own.
        for row in range(start + 1, end - count + 1 if count > max(repeats, 1) else 0):
            if _are_equal(sums, kept, first, row, count):
                count = repeats = 0
                break
        for row in range(start + repeats, end):
            kept[first + count] = row
            count += 1
    return kept


@inlined
def _repeats(
    sums: NDArray[np.uint64], kept: NDArray[np.int64], first: int, count: int, start: int, end: int
) -> int:
    """How many of a part's first rows repeat the kept ones, up to the end of either."""
    for offset in range(count):
        length = min(count - offset, end - start)
        if _are_equal(sums, kept, first + offset, start, length):
            return length
    return 0


@inlined
def _are_equal(
    sums: NDArray[np.uint64], kept: NDArray[np.int64], at: int, row: int, length: int
) -> bool:
    step = 0
    while step < length and sums[kept[at + step]] == sums[row + step]:
        step += 1
    return step == length
