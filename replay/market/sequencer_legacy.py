"""Turns books into events: checks them, drops repeats, samples, and assigns run and `seq`."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.market.books import ASK_PX, BID_PX, COLUMNS, DEPTH, Books, concat
from replay.market.slots_legacy import Slots

# What becomes of a book. From REJECTED on, it is a fault of the feed.
FATES = (
    "served", "held", "repeat", "sampled_out",
    "not_finite", "bad_price", "negative_size", "empty_side", "unordered", "crossed", "time_backwards", "time_jump",
)  # fmt: skip
REASONS = FATES
SERVED, HELD, REPEAT, SAMPLED_OUT = range(4)
(
    _NOT_FINITE,
    _BAD_PRICE,
    _NEGATIVE_SIZE,
    _EMPTY_SIDE,
    _UNORDERED,
    _CROSSED,
    _TIME_BACKWARDS,
    _TIME_JUMP,
) = range(4, 12)
REJECTED = _NOT_FINITE
LARGEST, SMALLEST_PRICE = 1e30, 1e-30

# A slot's row of the clock. LOST is set where events are known to be missing before the next one.
NEXT_SEQ, RUN, LAST_NS, LOST, _HELD_LOST, _HELD_ROW, _UNSAMPLED = range(7)


@dataclass(frozen=True)
class Sampling:
    changed: bool = False
    every: int = 1
    period_ns: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if text in ("all", "changed"):
            return cls(changed=text == "changed")
        if not (match := re.fullmatch(r"(?:first:)?([1-9]\d{0,8})(ms)?", text)):
            raise ValueError(
                "must be all, changed, a number of events such as 10, or a period such as 100ms"
            )
        return cls(period_ns=int(match[1]) * 10**6) if match[2] else cls(every=int(match[1]))


@dataclass(slots=True)
class Sequenced:
    events: Books  # with `run` and `seq`; `symbol_id` is the slot
    dropped: Books  # what is neither an event nor held
    fates: NDArray[np.int8]  # (dropped,)

    @property
    def reasons(self) -> NDArray[np.int8]:
        return self.fates


_NOTHING, _NO_FATES, _NO_LOSS = Books.empty(), np.empty(0, np.int8), np.empty(0, np.bool_)


class Sequencer:
    """The first event after a pause, or after time went back, is held until the next one confirms its time."""

    def __init__(self, slots: Slots, pause_ns: int, sampling: Sampling) -> None:
        self.slots = slots
        self.held = _NOTHING
        self._rules = (pause_ns, sampling.changed, sampling.every, sampling.period_ns)
        slots.declare(
            clock=np.zeros((1, 7), np.int64),
            last_book=np.zeros((1, len(COLUMNS))),
            quote=np.zeros((1, 2)),
        )

    def process(self, books: Books) -> Sequenced:
        books, state = self.slots.numbered(books), self.slots.arrays
        if held := len(self.held.ts_ns):
            books = concat([self.held, books])
        after_loss = _NO_LOSS if books.after_loss is None else books.after_loss
        table, count, whole = _sequence(
            state["clock"], state["last_book"], state["quote"],
            books.symbol_id, books.source_ns, books.levels, after_loss, held, books.priced, *self._rules,
        )  # fmt: skip
        if whole:
            books.run, books.seq, books.after_loss = table[1], table[2], None
            return Sequenced(books, _NOTHING, _NO_FATES)
        events, fates = books[table[0, :count]], table[3].astype(np.int8)
        events.run, events.seq, events.after_loss = table[1, :count], table[2, :count], None
        self.held, dropped = books[fates == HELD], fates > HELD
        return Sequenced(events, books[dropped], fates[dropped])

    def lose(self) -> None:
        """Events of unknown symbols were lost: every symbol's next one opens a run."""
        self.slots["clock"][:, LOST] = 1


# Otherwise each call counts references to the arrays that it is passed, which doubles the cost of a book.


@inlined
def _side_fault(levels: NDArray[np.float64], row: int, side: int) -> int:
    sign, before, ended = 1.0 if side == ASK_PX else -1.0, -np.inf, False
    for level in range(DEPTH):
        price, size = levels[row, 4 * level + side], levels[row, 4 * level + side + 1]
        if SMALLEST_PRICE <= price <= LARGEST and 0 <= size <= LARGEST:
            if ended or sign * price < before:
                return _UNORDERED
            before = sign * price
        elif np.isnan(price) and np.isnan(size):
            ended = True
        elif not (abs(price) <= LARGEST and abs(size) <= LARGEST):
            return _NOT_FINITE
        else:
            return _NEGATIVE_SIZE if size < 0 else _BAD_PRICE
    return _EMPTY_SIDE if before == -np.inf else SERVED


@inlined
def _fault(levels: NDArray[np.float64], row: int, priced: bool) -> int:
    if not priced:
        for value in levels[row]:
            if not abs(value) <= LARGEST:
                return _NOT_FINITE
        return SERVED
    fault = _side_fault(levels, row, ASK_PX) or _side_fault(levels, row, BID_PX)
    return fault or (_CROSSED if levels[row, BID_PX] > levels[row, ASK_PX] else SERVED)


@inlined
def _same(these: NDArray[np.float64], this: int, those: NDArray[np.float64], that: int) -> bool:
    for column in range(4 * DEPTH):
        one, other = these[this, column], those[that, column]
        if one != other and not (np.isnan(one) and np.isnan(other)):
            return False
    return True


@inlined
def _follows(earlier_ns: int, later_ns: int, pause_ns: int) -> bool:
    return (
        later_ns >= earlier_ns and 0 <= later_ns - earlier_ns <= pause_ns
    )  # a difference may overflow


@inlined
def _held_fate(started: bool, last_ns: int, held_ns: int, next_ns: int, pause_ns: int) -> int:
    """What the next event says of the one that was held for its time."""
    if started and held_ns < last_ns:
        return (
            SERVED
            if next_ns < last_ns and _follows(held_ns, next_ns, pause_ns)
            else _TIME_BACKWARDS
        )
    if started and _follows(last_ns, next_ns, pause_ns):
        return _TIME_JUMP
    return SERVED if next_ns >= held_ns or _follows(next_ns, held_ns, pause_ns) else _TIME_JUMP


@inlined
def _take(
    clock: NDArray[np.int64],
    last_book: NDArray[np.float64],
    quote: NDArray[np.float64],
    levels: NDArray[np.float64],
    row: int,
    owner: int,
    ts_ns: int,
    fresh: bool | np.bool_,
    sampling: tuple[bool, int, int],
) -> int:
    """Move the symbol's clock on to a sound book, which is served unless sampling leaves it out."""
    changed, every, period_ns = sampling
    left_out = not fresh and (
        (changed and _same(levels, row, last_book, owner))
        or clock[owner, _UNSAMPLED] + 1 < every
        or (period_ns > 0 and ts_ns // period_ns == clock[owner, LAST_NS] // period_ns)
    )
    clock[owner, LAST_NS], clock[owner, _UNSAMPLED] = (
        ts_ns,
        clock[owner, _UNSAMPLED] + 1 if left_out else 0,
    )
    for column in range(4 * DEPTH):
        last_book[owner, column] = levels[row, column]
    if left_out:
        return SAMPLED_OUT
    quote[owner, 0], quote[owner, 1] = levels[row, BID_PX], levels[row, ASK_PX]
    if fresh:
        clock[owner, RUN] = clock[owner, NEXT_SEQ]
    clock[owner, NEXT_SEQ] += 1
    return SERVED


@inlined
def _note(
    events: NDArray[np.int64], count: int, row: int, clock: NDArray[np.int64], owner: int
) -> int:
    events[0, count], events[1, count], events[2, count] = (
        row,
        clock[owner, RUN],
        clock[owner, NEXT_SEQ] - 1,
    )
    return count + 1


@compiled
def _sequence(
    clock: NDArray[np.int64],
    last_book: NDArray[np.float64],
    quote: NDArray[np.float64],
    slot: NDArray[np.int32],
    ts_ns: NDArray[np.int64],
    levels: NDArray[np.float64],
    after_loss: NDArray[np.bool_],
    held: int,
    priced: bool,
    pause_ns: int,
    changed: bool,
    every: int,
    period_ns: int,
) -> tuple[NDArray[np.int64], int, bool]:
    """(4, books) each event's row, run and `seq`, and each book's fate; the number of events; and whether they are
    all the rows, in order.

    The first `held` rows are the books that earlier calls held. `after_loss` may be empty.
    """
    events = np.full((4, len(slot)), HELD, np.int64)
    fates, count, whole, sampling = events[3], 0, held == 0, (changed, every, period_ns)
    for row in range(held):
        clock[slot[row], _HELD_ROW] = row + 1
    for row in range(held, len(slot)):
        owner, time = int(slot[row]), ts_ns[row]
        waiting, started, last_ns = (
            clock[owner, _HELD_ROW] - 1,
            clock[owner, NEXT_SEQ] > 0,
            clock[owner, LAST_NS],
        )
        if len(after_loss) and after_loss[row]:
            clock[owner, LOST] = 1
        fault = _fault(levels, row, priced)
        if fault:
            fates[row] = fault
            continue
        if (waiting >= 0 and time == ts_ns[waiting] and _same(levels, row, levels, waiting)) or (
            started and time == last_ns and _same(levels, row, last_book, owner)
        ):
            fates[row] = REPEAT
            continue
        if waiting >= 0:
            clock[owner, _HELD_ROW], fates[waiting] = (
                0,
                _held_fate(started, last_ns, ts_ns[waiting], time, pause_ns),
            )
            if fates[waiting] == SERVED:
                _take(
                    clock,
                    last_book,
                    quote,
                    levels,
                    waiting,
                    owner,
                    ts_ns[waiting],
                    np.bool_(True),
                    sampling,
                )
                count, started, last_ns = (
                    _note(events, count, waiting, clock, owner),
                    True,
                    ts_ns[waiting],
                )
            else:
                clock[owner, LOST] |= clock[owner, _HELD_LOST]
        if started and _follows(last_ns, time, pause_ns):
            fates[row] = _take(
                clock, last_book, quote, levels, row, owner, time, clock[owner, LOST] > 0, sampling
            )
            if fates[row] == SERVED:
                count = _note(events, count, row, clock, owner)
        else:
            clock[owner, _HELD_ROW], clock[owner, _HELD_LOST], whole = (
                row + 1,
                clock[owner, LOST],
                False,
            )
        clock[owner, LOST] = 0
    for row in range(len(slot)):
        clock[slot[row], _HELD_ROW] = 0
    return events, count, whole and count == len(slot)
