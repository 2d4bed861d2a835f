"""Drops stretches of books and trades that repeat stored ones.

They come when a topic holds some of what was replayed before, or a producer sends a batch again.
Only a symbol whose time goes back, or that has just changed its source, is looked at. Its rows are
then compared with the journal, so a clock that really steps back is still served.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled
from replay.market.books import Books, concat
from replay.market.sequencer import Sampling, is_faulty
from streamer.daemon.lookup import BOOKS, TRADES, Lookup, Stored, fingerprints
from streamer.daemon.stretches import (
    NEW,
    REPEAT,
    UNDECIDED,
    Comparison,
    NewestBook,
    SampledComparison,
)
from streamer.engine import Engine

_ROW = np.dtype(
    [
        ("last_ns", np.int64, 2),  # the stamps of its last book and its last trade
        ("arrived_ns", np.int64),  # the daemon's clock at its last row
        ("has_arrived", np.int64),  # 1 if it has had a row since the last commit
        # For its books and its trades: 1 while they are being compared with the stored ones.
        ("suspect", np.int64, 2),
        # After a step back, the newest stored stamp, and that from which to compare again. Else 0.
        ("end_ns", np.int64, 2),
        ("resume_ns", np.int64, 2),
    ]
)
_NOTHING = Books.empty()
_NO_TRADES = np.empty(0, np.bool_)
_GAP_NS = 60 * 10**9  # where the journal has a longer gap, comparing rests until its end
_MOST_POSTPONED = 50_000  # rows that wait for the store; then reading waits too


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
        if ts_ns[row] < state.last_ns[kind] or ts_ns[row] >= state.resume_ns[kind] > 0:
            state.suspect[kind] = 1
        suspect[row] = state.suspect[BOOKS] or state.suspect[TRADES]
        if suspect[row]:
            count += 1
        else:
            state.last_ns[kind] = ts_ns[row]
    return count


class Overlaps:
    """Sorts a partition's rows into new ones and repeats."""

    def __init__(self, engine: Engine, lookup: Lookup) -> None:
        self.undecided = _NOTHING  # rows that wait for their symbol's next one
        self._table = engine.declare("arrivals", _ROW)
        self._engine = engine
        self._lookup = lookup
        self._is_postponed = False
        self._comparisons: dict[tuple[str, int], Comparison] = {}

    @property
    def arrived_ns(self) -> NDArray[np.int64]:
        """(slots,) the daemon's clock at each symbol's last row."""
        return self._table.rows["arrived_ns"]

    @property
    def is_full(self) -> bool:
        return self._is_postponed and len(self.undecided) >= _MOST_POSTPONED

    def take_arrivals(self) -> NDArray[np.intp]:
        """The slots that have had a row since the last call."""
        has_arrived = self._table.rows["has_arrived"]
        slots = np.flatnonzero(has_arrived)
        has_arrived[slots] = 0
        return slots

    def take_postponed(self, served: Container[str]) -> Books:
        """The rows that could not be compared while the store was away, to be sifted again."""
        if not (self._is_postponed and self._lookup.may_read()):
            return _NOTHING
        is_served = _is_of(self.undecided, served)
        rows = self._engine.numbered(self.undecided[is_served])
        self.undecided = self.undecided[~is_served]
        self._is_postponed = False
        return rows

    def take_over(self, symbols: Iterable[str], undecided: Books) -> None:
        """These symbols arrive from a partition with such rows. Their own among them come along.

        They replace any that a symbol left here when it departed, as those went along then.
        """
        names = set(symbols)
        self._drop_undecided(names)
        self.undecided = concat([self.undecided, undecided[_is_of(undecided, names)]])

    def expect(self, symbols: Iterable[str]) -> None:
        """These symbols have a new source, which may repeat even the rows of their last stamp."""
        slots = [self._engine.slot_of[symbol] for symbol in symbols]
        rows = self._table.rows
        last_ns = self._engine.readings().last_ns[slots]
        rows["last_ns"][slots, BOOKS] = np.maximum(rows["last_ns"][slots, BOOKS], last_ns)
        rows["suspect"][slots] = rows["last_ns"][slots] != 0

    def forget(self, symbols: Iterable[str]) -> None:
        names = set(symbols)
        self._table.rows[[self._engine.slot_of[symbol] for symbol in names]] = 0
        self._drop_undecided(names)

    def sift(self, books: Books, now_ns: int, serve: Callable[[Books], None]) -> int:
        """Hand the new rows to `serve`, and return how many were repeats.

        The unsuspected rows go first, so that the others can be compared with them too.
        """
        books = self._engine.numbered(books)
        is_trade = _NO_TRADES if books.trade is None else books.is_trade
        suspect = np.empty(len(books), np.bool_)
        if not _note_rows(
            self._table.rows, books.symbol_id, books.ts_ns, is_trade, now_ns, suspect
        ):
            serve(books)
            return 0
        if not suspect.all():
            serve(books[~suspect])
        rows = self._with_undecided(books[suspect])
        outcomes = self._decide_all(rows)
        undecided = rows[outcomes == UNDECIDED]
        undecided.symbols = tuple(undecided.symbols) if len(undecided) else ()
        self.undecided = concat([self.undecided, undecided])
        if (outcomes == NEW).any():
            serve(rows[outcomes == NEW])
        return int((outcomes == REPEAT).sum())

    def _drop_undecided(self, symbols: Container[str]) -> None:
        self._comparisons = {
            key: each for key, each in self._comparisons.items() if key[0] not in symbols
        }
        self.undecided = self.undecided[~_is_of(self.undecided, symbols)]

    def _with_undecided(self, rows: Books) -> Books:
        """The rows, behind those of the same symbols that were left undecided."""
        if not len(self.undecided):
            return rows
        earlier = self._engine.numbered(self.undecided)
        goes_on = np.isin(earlier.symbol_id, rows.symbol_id)
        self.undecided = self.undecided[~goes_on]
        return self._engine.numbered(concat([earlier[goes_on], rows]))

    def _decide_all(self, rows: Books) -> NDArray[np.int8]:
        """The outcomes for the rows, symbol by symbol."""
        outcomes = np.full(len(rows), UNDECIDED, np.int8)
        is_sound = ~is_faulty(rows)
        is_trade = rows.is_trade
        order = np.argsort(rows.symbol_id, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(rows.symbol_id[order])) + 1):
            slot = int(rows.symbol_id[own[0]])
            books = own[~is_trade[own]]
            trades = own[is_trade[own]]
            outcomes[books] = self._decide_kind(slot, BOOKS, rows[books], is_sound[books])
            waiting = books[outcomes[books] == UNDECIDED]
            if len(waiting) and len(trades):
                # Trades that went back with the books keep their place among them. Once they
                # reach the present they wait no longer, since no further book may come.
                is_in_past = rows.ts_ns[trades[-1]] < self._end_ns(slot, BOOKS, rows[waiting])
                trades = trades[trades < waiting[0]] if is_in_past else trades
            outcomes[trades] = self._decide_kind(slot, TRADES, rows[trades], is_sound[trades])
        return outcomes

    def _decide_kind(
        self, slot: int, kind: int, rows: Books, is_sound: NDArray[np.bool_]
    ) -> NDArray[np.int8]:
        """Faulty rows and wild stamps are never stored, and would break up a stretch."""
        outcomes = np.full(len(rows), NEW, np.int8)
        sound = np.flatnonzero(is_sound)
        passed_over: list[int] = []
        ahead: list[int] = []
        if kind == BOOKS and len(sound):
            passed_over, ahead = self._wild_stamps(slot, rows[sound])
        if len(compared := np.delete(sound, passed_over + ahead)):
            outcomes[compared] = self._decide(slot, kind, rows[compared])
        for at in passed_over:  # it shares the outcome of the next book, and so waits for that one
            outcomes[sound[at]] = outcomes[sound[at + 1]] if at + 1 < len(sound) else UNDECIDED
        # A faulty row keeps its place behind those that wait, as it may tell of a loss.
        outcomes[np.logical_or.accumulate(outcomes == UNDECIDED)] = UNDECIDED
        if len(rows) and outcomes[-1] == UNDECIDED:
            self._table.rows["suspect"][slot, kind] = 1
        return outcomes

    def _wild_stamps(self, slot: int, books: Books) -> tuple[list[int], list[int]]:
        """Two lists of the books whose time the next book contradicts.

        The first are those that a stretch in the past passes over, or may yet if they come last.
        The second lie far ahead, and would make new books after them look like part of the past.
        """
        pause_ns = self._engine.sequencer.pause_ns
        newest_ns = self._end_ns(slot, BOOKS, books)
        going = self._comparisons.get((self._engine.symbols[slot], BOOKS))
        last_ns = going.last_ns if going else newest_ns
        times = books.ts_ns.tolist()
        passed_over = []
        ahead = []
        for row, ts_ns in enumerate(times):
            next_ns = times[row + 1] if row + 1 < len(times) else last_ns
            is_in_time = 0 <= ts_ns - last_ns <= pause_ns or 0 <= ts_ns - newest_ns <= pause_ns
            if last_ns < newest_ns and not is_in_time and 0 <= next_ns - last_ns <= pause_ns:
                passed_over.append(row)
            elif next_ns <= newest_ns + pause_ns < ts_ns and row + 1 < len(times):
                ahead.append(row)
            else:
                last_ns = ts_ns
                newest_ns = max(newest_ns, ts_ns)
        return passed_over, ahead

    def _last_ns(self, slot: int, kind: int, rows: Books) -> int:
        """The stamp of the symbol's last book, or trade, before these."""
        if kind == BOOKS and rows.source_ns[0] == rows.ts_ns[0]:
            # The engine's time is the better one: no wild stamp has moved it.
            return int(self._engine.sequencer.admission.rows["last_ns"][slot])
        return int(self._table.rows["last_ns"][slot, kind])

    def _end_ns(self, slot: int, kind: int, rows: Books) -> int:
        """The newest such stamp, which is later while an earlier step back has not caught up."""
        return max(self._last_ns(slot, kind, rows), int(self._table.rows["end_ns"][slot, kind]))

    def _decide(self, slot: int, kind: int, rows: Books) -> list[int]:
        """The outcomes for one symbol's books, or for its trades."""
        key = (self._engine.symbols[slot], kind)
        state = self._table.rows[slot]
        times = rows.ts_ns.tolist()
        try:
            comparison = self._comparison(key, slot, rows)
            outcomes = [NEW] * len(rows)
            if comparison is not None:
                outcomes = self._compare(key, comparison, times, fingerprints(rows, kind).tolist())
        except _Undecided:
            return [UNDECIDED] * len(rows)
        state["last_ns"][kind] = times[-1]
        for field in ("suspect", "end_ns", "resume_ns"):
            state[field][kind] = 0
        self._comparisons.pop(key, None)
        if comparison is None or (comparison.is_over and times[-1] >= comparison.end_ns):
            return outcomes
        state["end_ns"][kind] = comparison.end_ns
        next_ns = comparison.stored.next_after(times[-1]) or comparison.end_ns
        if outcomes[-1] == NEW and next_ns > times[-1] + _GAP_NS:
            state["resume_ns"][kind] = next_ns
        else:
            state["suspect"][kind] = 1
            self._comparisons[key] = comparison
        return outcomes

    def _comparison(self, key: tuple[str, int], slot: int, rows: Books) -> Comparison | None:
        """The comparison that is under way, or a new one. None if the rows need none."""
        symbol, kind = key
        ts_ns = rows.ts_ns
        goes_back = bool((np.diff(ts_ns) < 0).any())
        going = self._comparisons.get(key)
        if going and not goes_back and ts_ns[0] >= going.last_ns:
            return going
        state = self._table.rows[slot]
        end_ns = self._end_ns(slot, kind, rows)
        is_in_past = end_ns > self._last_ns(slot, kind, rows)
        at_new_source = bool(state["suspect"][kind]) and not going and ts_ns[0] == end_ns
        earlier = np.flatnonzero(ts_ns < end_ns)
        if not (len(earlier) or goes_back or at_new_source):
            return None
        from_ns = int(ts_ns.min())
        stored = None if is_in_past else self._lookup.in_memory(symbol, kind, from_ns)
        is_lone = kind == BOOKS and len(earlier) == 1 and not (at_new_source or is_in_past)
        if stored is None and is_lone and (np.diff(np.delete(ts_ns, earlier)) >= 0).all():
            # One book out of time is not worth a read of the store: the engine rejects it.
            if len(rows) == 1:
                raise _Undecided
            if earlier[0] < len(rows) - 1 and ts_ns[earlier[0] + 1] > end_ns:
                return None
        stored = stored or self._read(key, from_ns)
        sampling = self._engine.sequencer.sampling
        if kind == BOOKS and sampling != Sampling():
            newest = None if is_in_past else self._newest_book(slot, rows)
            return SampledComparison(stored, end_ns, sampling, newest)
        return Comparison(stored, end_ns, at_new_source, kind == BOOKS)

    def _newest_book(self, slot: int, rows: Books) -> NewestBook:
        sequencer = self._engine.sequencer
        book = replace(rows[:1], levels=sequencer.admission.rows["book"][[slot]])
        is_stored = not sequencer.numbering.rows["skipped"][slot]
        return NewestBook(int(fingerprints(book, BOOKS)[0]), is_stored)

    def _compare(
        self, key: tuple[str, int], comparison: Comparison, times: list[int], prints: list[int]
    ) -> list[int]:
        """Decide the rows, reading further stored ones whenever those in hand run out."""
        outcomes: list[int] = []
        while (goes_on_ns := comparison.stored.goes_on_ns) is not None:
            later = (row for row in range(len(outcomes), len(times)) if times[row] >= goes_on_ns)
            if (end := next(later, None)) is None:
                break
            part = comparison.decide(times[len(outcomes) : end], prints[len(outcomes) : end])
            outcomes += [REPEAT if outcome == UNDECIDED else outcome for outcome in part]
            comparison.load(self._read(key, times[end]))
        return outcomes + comparison.decide(times[len(outcomes) :], prints[len(outcomes) :])

    def _read(self, key: tuple[str, int], from_ns: int) -> Stored:
        if (stored := self._lookup.anywhere(*key, from_ns)) is None:
            self._is_postponed = True
            raise _Undecided
        return stored


def _is_of(rows: Books, symbols: Container[str]) -> NDArray[np.bool_]:
    return np.array([symbol in symbols for symbol in rows.symbols], np.bool_)[rows.symbol_id]


class _Undecided(Exception):
    """The rows must wait for their symbol's next one, or for the store."""
