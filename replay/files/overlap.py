"""The stretch that two files both hold, so that it is read once.

Where stamps are coarse, a symbol has several rows of one time, and a book may really return to an
earlier state among them. So a row goes only as part of a stretch that repeats, in order, the rows
that another file has for that symbol and time, up to the end of either.
"""

from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.errors import DataError
from replay.files.inference.separation import are_interleaved_books
from replay.files.merge import Origins
from replay.files.read_state import Reading
from replay.files.series import previous_rows
from replay.market.books import Books
from replay.market.levels import WIDTH

OVERLAP = "left out {} rows that another file has too"
_LEAST_TURNS = 8


class OverlapScreen:
    """Takes the shared rows of files once, and notices files that give two books one name.

    Files that overlap from their first rows on have been told apart before; see `naming`.
    """

    def __init__(self, names: Sequence[str], reading: Reading) -> None:
        self._names = names
        self._reading = reading
        self._judged: set[tuple[int, int]] = set()

    def __call__(self, books: Books, order: NDArray[np.intp], origins: Origins) -> NDArray[np.intp]:
        stream = origins.stream[order]
        symbol_id = books.symbol_id[order]
        some_stream = np.zeros(len(books.symbols), np.int64)
        some_stream[symbol_id] = stream
        if (some_stream[symbol_id] == stream).all():
            return order
        kept = without_overlap(books, order, origins)
        self._reading.count(OVERLAP, len(order) - len(kept))
        if books.levels.shape[1] == WIDTH:
            self._judge(books, kept[~books.is_trade[kept]], origins.stream)
        return kept

    def _judge(self, books: Books, rows: NDArray[np.intp], stream: NDArray[np.int64]) -> None:
        """Look at the two files whose books of one symbol take turns most often."""
        before = previous_rows(books.symbol_id[rows])
        turns = np.stack([stream[rows], stream[rows[before]]], axis=1)[before >= 0]
        turns = np.sort(turns[turns[:, 0] != turns[:, 1]], axis=1)
        pairs, counts = np.unique(turns, axis=0, return_counts=True)
        if counts.max(initial=0) < _LEAST_TURNS:
            return
        one, other = pairs[counts.argmax()].tolist()
        if (one, other) in self._judged:
            return
        self._judged.add((one, other))
        rows = rows[np.isin(stream[rows], (one, other))]
        paths = [PurePath(self._names[number]) for number in (one, other)]
        in_two_folders = paths[0].parent != paths[1].parent
        differ = are_interleaved_books(books[rows], stream[rows], is_likely=in_two_folders)
        if differ and self._reading.options.check_market:
            raise DataError(
                f"{paths[0]}: {paths[1]} has different books of the same symbol at the same times; "
                "put each in a folder called venue=NAME, or set --no-check-market to merge them"
            )
        note = "another file has its symbols at the same times, and the books of both are taken"
        self._reading.note(str(paths[0]), note)


def without_overlap(books: Books, order: NDArray[np.intp], origins: Origins) -> NDArray[np.intp]:
    """These rows of `books`, in this order, without those that repeat another stream's."""
    stream = origins.stream[order]
    symbol_id = books.symbol_id[order]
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
    return sums


@compiled
def row_checksums(values: NDArray[np.float64]) -> NDArray[np.uint64]:
    """(rows,) of (rows, columns). Every NaN counts alike."""
    sums = np.empty(len(values), np.uint64)
    for row in range(len(values)):
        total = np.uint64(1)
        for column in range(values.shape[1]):
            value = values[row, column]
            bits = np.float64(-np.inf if np.isnan(value) else value).view(np.uint64)
            total = (total ^ bits) * np.uint64(0x9E3779B97F4A7C15)
            total ^= total >> np.uint64(29)
        sums[row] = total
    return sums


@compiled
def _kept(
    sums: NDArray[np.uint64],
    part_starts: NDArray[np.int64],
    new_time: NDArray[np.bool_],
    opening_trade: NDArray[np.bool_],
    closing_trade: NDArray[np.bool_],
) -> NDArray[np.int64]:
    """For each symbol and time, its rows that stay and then -1 for each that goes.

    A part is the rows that one stream has for them. The stream that began first comes first.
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
        if repeats < count and _holds_all(sums, kept, first, count, start, end):
            count = repeats = 0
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
def _holds_all(
    sums: NDArray[np.uint64], kept: NDArray[np.int64], first: int, count: int, start: int, end: int
) -> bool:
    """Whether a part holds all the kept rows, in order, after other rows of its own."""
    found = False
    for row in range(start + 1, end - count + 1):
        found = found or _are_equal(sums, kept, first, row, count)
    return found and count > 1


@inlined
def _are_equal(
    sums: NDArray[np.uint64], kept: NDArray[np.int64], at: int, row: int, length: int
) -> bool:
    step = 0
    while step < length and sums[kept[at + step]] == sums[row + step]:
        step += 1
    return step == length
