"""Drops stretches of books and trades that repeat stored ones.

They come when a topic holds some of what was replayed before, or a producer sends a batch again.
Only a symbol whose time goes back, or that has just changed its source, is looked at. Its rows are
then compared with the journal, so a clock that really steps back is still served.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled
from replay.market.books import Books, concat
from streamer.daemon.lookup import BOOKS, TRADES, Lookup, Stored, fingerprints
from streamer.engine import Engine

TABLE = "arrivals"
_ROW = np.dtype(
    [
        ("last_ns", np.int64, 2),  # the stamps of its last book and its last trade
        ("arrived_ns", np.int64),  # the daemon's clock at its last row
        ("has_arrived", np.int64),  # 1 if it has had a row since the last commit
        # 1 while its books, or its trades, are being compared with the stored ones.
        ("suspect", np.int64, 2),
    ]
)
_NO_TRADES = np.empty(0, np.bool_)
_MOST_UNMATCHED = 100_000  # rows; then a step back is taken as real, and comparing ends
_MOST_MISSED = 4  # stored events that a sampled stretch may pass without repeating two
NEW, REPEAT, UNDECIDED = range(3)


@compiled
def _note_rows(
    table: Any,
    slot: NDArray[np.int32],
    ts_ns: NDArray[np.int64],
    is_trade: NDArray[np.bool_],
    now_ns: int,
    suspect: NDArray[np.bool_],
) -> int:
    """Flag each symbol's rows from its first step back on, and return how many those are."""
    count = 0
    for row in range(len(slot)):
        state = table[slot[row]]
        kind = TRADES if len(is_trade) and is_trade[row] else BOOKS
        state.arrived_ns = now_ns
        state.has_arrived = 1
        if ts_ns[row] < state.last_ns[kind]:
            state.suspect[kind] = 1
        suspect[row] = state.suspect[BOOKS] or state.suspect[TRADES]
        if suspect[row]:
            count += 1
        else:
            state.last_ns[kind] = ts_ns[row]
    return count


class _Comparison:
    """Follows one symbol's books, or its trades, through the stored ones up to `end_ns`.

    Two rows in a row that equal two stored rows in a row confirm a repeat, and so does reaching the
    last stored row. Within the last stamp nothing less counts, as a book may return to an earlier
    state and two trades may be identical.
    """

    def __init__(self, stored: Stored, end_ns: int, at_new_source: bool, are_books: bool) -> None:
        self.stored = stored
        self.end_ns = end_ns
        self.last_ns = -(2**63)  # of the last row that was decided
        self.is_over = False
        self._may_open_at_end = at_new_source
        self._are_books = are_books
        self._cursor: int | None = None  # the stored row that a confirmed stretch repeats next
        self._unmatched = 0

    def load(self, stored: Stored) -> None:
        """Go on with the stored rows that follow those in hand."""
        self._cursor = None if self._cursor is None else 0
        self.stored = stored

    def decide(self, times: list[int], prints: list[int]) -> list[int]:
        """NEW, REPEAT or UNDECIDED for each row. Undecided ones are the last, and come again."""
        verdicts: list[int] = []
        while len(verdicts) < len(times):
            row = len(verdicts)
            if times[row] < self.stored.expired_ns:
                decided = [REPEAT]
            else:
                decided = self._stretch(times, prints, row)
            verdicts += decided
            if decided[0] == NEW:
                self._note_new(times[row], prints[row])
            else:
                self.is_over = False
            if decided[0] != UNDECIDED:
                self.last_ns = times[len(verdicts) - 1]
                self._may_open_at_end = False
        return verdicts

    def _stretch(self, times: list[int], prints: list[int], row: int) -> list[int]:
        """The verdicts on the row, and on as many after it as are decided with it."""
        if self._cursor is not None:
            if self._equals(self._cursor, times[row], prints[row]):
                self._cursor += 1
                return [REPEAT]
            if self._are_books and self._equals(self._cursor - 1, times[row], prints[row]):
                return [REPEAT]
        at_end = times[row] >= self.end_ns
        if at_end and not self._may_open_at_end:
            return [NEW]
        for start in self._places(times[row], prints[row]):
            end, cursor = self._follow(times, prints, row, start)
            has_returned = end < len(times) and times[end] >= self.end_ns
            if self._is_last(cursor) or (not at_end and (cursor - start > 1 or has_returned)):
                self._cursor = cursor
                self._unmatched = 0
                return [REPEAT] * (end - row)
            if end == len(times):
                return [UNDECIDED] * (end - row)
        return [NEW]

    def _follow(self, times: list[int], prints: list[int], row: int, at: int) -> tuple[int, int]:
        """The first row, and the first stored row, at which the two differ."""
        start = at
        while row < len(times):
            if self._equals(at, times[row], prints[row]):
                at += 1
            elif not (self._are_books and self._equals(at - 1, times[row], prints[row])):
                break
            row += 1
            if self._is_last(at) and at > start:
                break
        return row, at

    def _places(self, ts_ns: int, fingerprint: int) -> Iterable[int]:
        times = self.stored.times
        same_stamp = range(bisect_left(times, ts_ns), bisect_right(times, ts_ns))
        return (at for at in same_stamp if self.stored.prints[at] == fingerprint)

    def _equals(self, at: int, ts_ns: int, fingerprint: int) -> bool:
        stored = self.stored
        is_stored = 0 <= at < len(stored.times)
        return is_stored and stored.prints[at] == fingerprint and stored.times[at] == ts_ns

    def _is_last(self, cursor: int) -> bool:
        return cursor == len(self.stored.times) and self.stored.is_complete

    def _note_new(self, ts_ns: int, fingerprint: int) -> None:
        """A row past the end is about to be stored, and a later one of its batch may repeat it."""
        self._unmatched += 1
        self.is_over |= ts_ns > self.end_ns or self._unmatched > _MOST_UNMATCHED
        if ts_ns >= self.end_ns and self.stored.is_complete:
            self.stored.times.append(ts_ns)
            self.stored.prints.append(fingerprint)
            self.end_ns = ts_ns
            self._cursor = None


class _SampledComparison(_Comparison):
    """The same for books that were sampled, of which the journal has only some.

    A stretch that holds two of the next few stored books is a repeat up to the end.
    """

    def _stretch(self, times: list[int], prints: list[int], row: int) -> list[int]:
        if times[row] > self.end_ns or (times[row] == self.end_ns and self._cursor is None):
            return [NEW]
        if self._cursor is not None:
            return [REPEAT]
        first = bisect_left(self.stored.times, times[row])
        upcoming = set(self.stored.prints[first : first + _MOST_MISSED])
        repeated = set()
        for end in range(row, len(times)):
            if times[end] > self.end_ns:
                is_repeat = repeated or (not upcoming and end - row > 1)
                return [REPEAT if is_repeat else NEW] * (end - row)
            repeated |= upcoming & {prints[end]}
            if len(repeated) > 1:
                self._cursor = 0
                return [REPEAT] * (end + 1 - row)
            if bisect_left(self.stored.times, times[end]) > first + _MOST_MISSED:
                return [NEW] * (end + 1 - row)
        return [UNDECIDED] * (len(times) - row)


class Overlaps:
    """Sorts a partition's rows into new ones and repeats."""

    def __init__(self, engine: Engine, lookup: Lookup, is_sampled: bool) -> None:
        self.undecided = Books.empty()  # rows that wait for their symbol's next one
        self.table = engine.declare(TABLE, _ROW)
        self._engine = engine
        self._lookup = lookup
        self._is_sampled = is_sampled
        self._comparisons: dict[tuple[str, int], _Comparison] = {}

    def expect(self, symbols: Iterable[str]) -> None:
        """These symbols have a new source, which may repeat even the rows of their last stamp."""
        slots = [self._engine.slot_of[symbol] for symbol in symbols]
        rows = self.table.rows
        last_ns = self._engine.readings().last_ns[slots]
        rows["last_ns"][slots, BOOKS] = np.maximum(rows["last_ns"][slots, BOOKS], last_ns)
        rows["suspect"][slots] = rows["last_ns"][slots] != 0

    def forget(self, symbols: Iterable[str]) -> None:
        names = set(symbols)
        self.table.rows[[self._engine.slot_of[symbol] for symbol in names]] = 0
        self._comparisons = {
            key: comparison for key, comparison in self._comparisons.items() if key[0] not in names
        }
        if len(self.undecided):
            gone = np.array([symbol in names for symbol in self.undecided.symbols])
            self.undecided = self.undecided[~gone[self.undecided.symbol_id]]

    def sift(self, books: Books, now_ns: int, serve: Callable[[Books], None]) -> int:
        """Hand the new rows to `serve`, and return how many were repeats.

        The unsuspected rows go first, so that the others can be compared with them too.
        """
        books = self._engine.numbered(books)
        is_trade = _NO_TRADES if books.trade is None else books.is_trade
        suspect = np.empty(len(books), np.bool_)
        if not _note_rows(self.table.rows, books.symbol_id, books.ts_ns, is_trade, now_ns, suspect):
            serve(books)
            return 0
        if not suspect.all():
            serve(books[~suspect])
        rows = self._with_undecided(books[suspect])
        verdicts = self._decide_all(rows)
        undecided = rows[verdicts == UNDECIDED]
        undecided.symbols = tuple(undecided.symbols) if len(undecided) else ()
        self.undecided = concat([self.undecided, undecided])
        if (verdicts == NEW).any():
            serve(rows[verdicts == NEW])
        return int((verdicts == REPEAT).sum())

    def _with_undecided(self, rows: Books) -> Books:
        """The rows, behind those of the same symbols that were left undecided."""
        if not len(self.undecided):
            return rows
        earlier = self._engine.numbered(self.undecided)
        goes_on = np.isin(earlier.symbol_id, rows.symbol_id)
        self.undecided = self.undecided[~goes_on]
        return self._engine.numbered(concat([earlier[goes_on], rows]))

    def _decide_all(self, rows: Books) -> NDArray[np.int8]:
        verdicts = np.full(len(rows), NEW, np.int8)
        stream = 2 * rows.symbol_id.astype(np.int64) + rows.is_trade
        order = np.argsort(stream, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(stream[order])) + 1):
            slot, kind = divmod(int(stream[own[0]]), 2)
            verdicts[own] = self._decide(slot, kind, rows[own])
        return verdicts

    def _decide(self, slot: int, kind: int, rows: Books) -> list[int]:
        """The verdicts on one symbol's books, or on its trades."""
        key = (self._engine.symbols[slot], kind)
        state = self.table.rows[slot]
        times = rows.ts_ns.tolist()
        try:
            comparison = self._comparison(key, slot, rows)
            verdicts = [NEW] * len(rows)
            if comparison is not None:
                verdicts = self._compare(key, comparison, times, fingerprints(rows, kind).tolist())
        except _Undecided:
            state["suspect"][kind] = 1
            return [UNDECIDED] * len(rows)
        is_over = comparison is None or comparison.is_over
        state["suspect"][kind] = not is_over
        if comparison is None or is_over:
            self._comparisons.pop(key, None)
            state["last_ns"][kind] = times[-1]
        else:
            self._comparisons[key] = comparison
            state["last_ns"][kind] = comparison.end_ns
        return verdicts

    def _comparison(self, key: tuple[str, int], slot: int, rows: Books) -> _Comparison | None:
        """The comparison that is under way, or a new one. None if the rows need none."""
        symbol, kind = key
        ts_ns = rows.ts_ns
        goes_back = bool((np.diff(ts_ns) < 0).any())
        going = self._comparisons.get(key)
        if going and not goes_back and ts_ns[0] >= going.last_ns:
            return going
        state = self.table.rows[slot]
        end_ns = int(state["last_ns"][kind])
        if kind == BOOKS and rows.source_ns[0] == ts_ns[0]:
            # The engine's time is the better one: no wild stamp has moved it.
            end_ns = int(self._engine.readings().last_ns[slot])
        at_new_source = bool(state["suspect"][kind]) and not going and ts_ns[0] == end_ns
        earlier = np.flatnonzero(ts_ns < end_ns)
        if not (len(earlier) or goes_back or at_new_source):
            return None
        from_ns = int(ts_ns.min())
        stored = self._lookup.in_memory(symbol, kind, from_ns)
        is_lone = kind == BOOKS and len(earlier) == 1 and not at_new_source
        if stored is None and is_lone:
            # One book out of time is not worth a read of the store: the engine rejects it.
            if earlier[0] == len(rows) - 1 and len(rows) == 1:
                raise _Undecided
            if earlier[0] < len(rows) - 1 and ts_ns[earlier[0] + 1] > end_ns:
                return None
        kind_of = _SampledComparison if self._is_sampled and kind == BOOKS else _Comparison
        return kind_of(stored or self._read(key, from_ns), end_ns, at_new_source, kind == BOOKS)

    def _compare(
        self, key: tuple[str, int], comparison: _Comparison, times: list[int], prints: list[int]
    ) -> list[int]:
        """Decide the rows, reading further stored ones whenever those in hand run out."""
        verdicts: list[int] = []
        while not comparison.stored.is_complete:
            last_ns = comparison.stored.times[-1]
            later = (row for row in range(len(verdicts), len(times)) if times[row] > last_ns)
            if (end := next(later, None)) is None:
                break
            part = comparison.decide(times[len(verdicts) : end], prints[len(verdicts) : end])
            verdicts += [REPEAT if verdict == UNDECIDED else verdict for verdict in part]
            comparison.load(self._read(key, times[end]))
        return verdicts + comparison.decide(times[len(verdicts) :], prints[len(verdicts) :])

    def _read(self, key: tuple[str, int], from_ns: int) -> Stored:
        if (stored := self._lookup.anywhere(*key, from_ns)) is None:
            raise _Undecided
        return stored


class _Undecided(Exception):
    """The rows must wait for their symbol's next one, or for the store."""
