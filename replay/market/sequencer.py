"""Turns a stream of books and trades into each symbol's numbered events and accepted trades."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.market.admission import ADMISSION, admit
from replay.market.books import COLUMNS, NO_TIME, OPTIONAL, Books, concat
from replay.market.checks import HELD, REASONS, REJECTED, REPEAT, SERVED
from replay.market.repeats import PAST
from replay.market.sampling import (
    MOST_IDLE_PERIODS,
    NUMBERING,
    ROW,
    SEQ,
    TICK_NS,
    Sampling,
    pick_rows,
    run_clocks,
)
from replay.market.sampling import RUN as RUN
from replay.market.signals import SIGNAL_NAMES, with_numbers
from replay.market.slots import Slots

__all__ = ["REASONS", "REJECTED", "REPEAT", "Sampling", "Sequenced", "Sequencer"]

Integers = NDArray[np.int64]
Rows = tuple[NDArray[Any], ...]  # slot, time, levels, whether a trade, whether it opens a run

_NOTHING = Books.empty()
_NO_REASONS = np.empty(0, np.int8)
_NO_FLAGS = np.empty(0, np.bool_)
_NO_PASTS = np.empty((0, 2), PAST)
_NO_TRADES = np.empty((0, 3))
_CLOCKED_ROWS = 256
_HELD_COLUMNS = ("recorded_ns", "origin", "published")  # the optional ones that are kept


@dataclass(slots=True)
class Sequenced:
    """What became of a batch. In all three parts, `symbol_id` is the slot."""

    events: Books  # with `run` and `seq`
    trades: Books  # and signals, each with the `seq` of the event that it precedes
    dropped: Books
    reasons: NDArray[np.int8]  # (dropped,) indices into REASONS
    is_holding: bool = False  # some book of the batch waits for its time to be confirmed


class Sequencer:
    """Checks rows, drops repeats, samples, and assigns run and `seq`.

    The result does not depend on how the stream is cut into batches. With `serves_once` it also
    drops the rows of any time that it has served before, as `replay.market.repeats` explains.
    """

    def __init__(self, pause_ns: int, sampling: Sampling, serves_once: bool = False) -> None:
        self.pause_ns = pause_ns
        self.sampling = sampling
        # Under a clock, a longer one ends the run.
        self.longest_silence_ns = min(MOST_IDLE_PERIODS * sampling.clock_ns, pause_ns)
        self.slots = Slots()
        self.admission = self.slots.declare("admission", ADMISSION)
        self.numbering = self.slots.declare("numbering", NUMBERING)
        self.signal_names = self.slots.declare("signal_names", SIGNAL_NAMES)
        self.pasts = self.slots.declare("past", PAST, (2,)) if serves_once else None

    def process(self, books: Books) -> Sequenced:
        books = self.slots.numbered(books)
        held = self._take_held(books)
        if len(held):
            books = concat([held, books])
        if books.signal is not None:
            books.trade = with_numbers(books, self.signal_names.rows["names"])
        arrays = (
            books.symbol_id,
            books.ts_ns,
            books.source_ns,
            books.levels,
            _NO_TRADES if books.trade is None else books.trade,
            _NO_FLAGS if books.after_loss is None else books.after_loss,
        )
        pasts = self.pasts.allocated if self.pasts else _NO_PASTS
        accepted, opens_run, reasons, clock_ns = admit(
            self.admission.allocated, pasts, arrays, len(held), books.priced, self.pause_ns
        )
        if clock_ns is not None:
            books.own_ns = np.where(clock_ns == books.source_ns, NO_TIME, books.source_ns)
            books = books.at_source_times(clock_ns)
        is_trade = _NO_FLAGS if books.trade is None else books.is_trade
        rows = (books.symbol_id, books.source_ns, books.levels, is_trade, opens_run)
        if self.sampling.clock_ns:
            events, trade_seq = self._tick(books, accepted, rows, reasons)
        else:
            events, trade_seq = self._pick(books, accepted, rows, reasons)
        result = Sequenced(events, _NOTHING, _NOTHING, _NO_REASONS)
        if books.trade is not None:
            trades = np.flatnonzero(is_trade & (reasons == SERVED))
            result.trades = books[trades]
            result.trades.seq = trade_seq[trades]
        if events is not books and reasons.any():
            waiting = books[reasons == HELD]
            self._hold(waiting)
            result.is_holding = len(waiting) > 0
            result.dropped = books[reasons > HELD]
            result.reasons = reasons[reasons > HELD]
        events.after_loss = None
        events.trade = None
        events.signal = None
        return result

    def portions(self, books: Books) -> Iterator[Books]:
        """The batch in parts whose events fit in memory: under a clock, one row can give many."""
        rows = _CLOCKED_ROWS if self.sampling.clock_ns else max(len(books), 1)
        return (books[start : start + rows] for start in range(0, len(books), rows))

    def open_run(self, symbols: Iterable[str] | None = None) -> None:
        """Make the next book of these symbols, or of all, open a run, because events were lost."""
        symbols = None if symbols is None else list(symbols)
        self.admission.rows["has_lost"][self._slots_of(symbols)] = True
        self.change_source(symbols)  # which has had to begin anew

    def change_source(self, symbols: Iterable[str] | None = None) -> None:
        """These symbols, or all, have a new source. It may repeat rows of their newest stamp."""
        if self.pasts:
            slots = self._slots_of(symbols)
            self.pasts.rows["has_break"][slots] = True
            self.pasts.rows["has_new_source"][slots] = True

    def held_origins(self) -> list[int]:
        """The `origin` of each book that waits for its time to be confirmed."""
        records = self.admission.rows
        origins: list[int] = records["held"]["origin"][records["is_holding"]].tolist()
        return origins

    def _slots_of(self, symbols: Iterable[str] | None) -> slice | list[int]:
        return slice(None) if symbols is None else [self.slots.number[name] for name in symbols]

    def _pick(
        self, books: Books, accepted: Integers, rows: Rows, reasons: NDArray[np.int8]
    ) -> tuple[Books, Integers]:
        sampling = self.sampling
        rules = (sampling.changed, sampling.every, sampling.period_ns)
        noted, count, in_place, trade_seq = pick_rows(
            self.numbering.allocated, accepted, rows, reasons, *rules
        )
        events = books if in_place == len(books) else books[noted[ROW, :count]]
        events.run = noted[RUN, :count]
        events.seq = noted[SEQ, :count]
        return events, trade_seq

    def _tick(
        self, books: Books, accepted: Integers, rows: Rows, reasons: NDArray[np.int8]
    ) -> tuple[Books, Integers]:
        clock = (self.sampling.clock_ns, self.longest_silence_ns)
        room = len(accepted) + MOST_IDLE_PERIODS + 1
        out = (
            np.empty((4, room), np.int64),
            np.empty((room, len(COLUMNS))),
            np.empty(len(books), np.int64),
        )
        parts = [books[:0]]
        parts[0].run = parts[0].seq = accepted[:0]
        while len(accepted):
            done, count = run_clocks(self.numbering.allocated, accepted, rows, reasons, clock, out)
            parts.append(_ticks(books, out[0][:, :count].copy(), out[1][:count].copy()))
            accepted = accepted[done:]
        return concat(parts), out[2]

    def _take_held(self, books: Books) -> Books:
        """Take out the books that the symbols of this batch are holding."""
        is_holding = self.admission.allocated["is_holding"][books.symbol_id]
        if not np.count_nonzero(is_holding):
            return _NOTHING
        slots = np.unique(books.symbol_id[is_holding])
        rows = self.admission.rows["held"][slots]
        self.admission.rows["held"][slots] = np.zeros((), rows.dtype)
        held = Books(books.symbols, slots, rows["ts_ns"], rows["levels"], priced=books.priced)
        for name in _HELD_COLUMNS:
            if (rows[name] != OPTIONAL[name]).any():
                setattr(held, name, rows[name])
        return held

    def _hold(self, books: Books) -> None:
        rows = self.admission.rows["held"]
        for name in ("ts_ns", "levels", *_HELD_COLUMNS):
            column = getattr(books, name)
            rows[name][books.symbol_id] = OPTIONAL[name] if column is None else column


def _ticks(books: Books, noted: Integers, levels: NDArray[np.float64]) -> Books:
    """A clock's events. Each has the origin of the row that ended its period."""
    rows = noted[ROW]
    events = Books(books.symbols, books.symbol_id[rows], noted[TICK_NS], levels)
    events.priced = books.priced
    events.run = noted[RUN]
    events.seq = noted[SEQ]
    if books.origin is not None:
        events.origin = books.origin[rows]
    if books.recorded_ns is not None:
        is_restamped = books.recorded_ns[rows] != NO_TIME
        events.recorded_ns = np.where(is_restamped, noted[TICK_NS], NO_TIME)
        events.ts_ns = np.where(is_restamped, books.ts_ns[rows], noted[TICK_NS])
    return events
