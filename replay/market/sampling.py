"""The second step of sequencing: which accepted books are events, and their run and `seq`.

Most samplings pick some of the books. A clock instead gives an event at the end of every period,
with the book that stands then. The engine has no timer, so that event comes out when the symbol's
next book or trade shows that the period is over.
"""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.market.books import COLUMNS
from replay.market.checks import SAMPLED_OUT, Book, copy_book, follows, same_book

Record = Any  # one NUMBERING
Integers = NDArray[np.int64]

# A clock ends its run after this many periods without a book. That bounds what one book can cost.
MOST_IDLE_PERIODS = 1000
ROW, RUN, SEQ, TICK_NS = range(4)  # what is noted of each event

NUMBERING = np.dtype(
    [
        ("next_seq", np.int64),
        ("run", np.int64),
        ("skipped", np.int64),  # books since the last event
        ("last_ns", np.int64),  # of the last accepted book
        ("book", np.float64, len(COLUMNS)),  # that book, where the sampling needs it
        ("due_ns", np.int64),  # the clock's next tick
        ("has_clock", np.bool_),  # that tick has been set
    ],
    align=True,
)


@dataclass(frozen=True)
class Sampling:
    """Which books are events. At most one field differs from its default."""

    changed: bool = False  # only books that differ from the one before
    every: int = 1  # one book in so many
    period_ns: int = 0  # the first book of each period
    clock_ns: int = 0  # the book that stands at the end of each period

    @classmethod
    def parse(cls, text: str) -> Self:
        if text in ("all", "changed"):
            return cls(changed=text == "changed")
        if re.fullmatch(r"[1-9][0-9]{0,8}", text):
            return cls(every=int(text))
        match = re.fullmatch(r"(first:)?(?:([1-9][0-9]{0,8})ms|([1-9][0-9]{0,5})s)", text)
        if not match:
            raise ValueError(
                "must be all, changed, a number of books such as 10, "
                "or a period such as 100ms or 5s"
            )
        period_ns = int(match[2]) * 10**6 if match[2] else int(match[3]) * 10**9
        return cls(period_ns=period_ns) if match[1] else cls(clock_ns=period_ns)

    def __str__(self) -> str:
        """The one text that stands for this sampling, however it was spelt."""
        ms = (self.clock_ns or self.period_ns) // 10**6
        if ms:
            period = f"{ms}ms" if ms % 1000 else f"{ms // 1000}s"
            return period if self.clock_ns else f"first:{period}"
        if self.every > 1:
            return str(self.every)
        return "changed" if self.changed else "all"


@inlined
def pick(
    record: Record, book: Book, ts_ns: int, fresh: bool, changed: bool, every: int, period_ns: int
) -> bool:
    """Give an accepted book the next `seq`, unless the sampling leaves it out."""
    is_left_out = not fresh and (
        record.skipped + 1 < every
        or (changed and same_book(book, record.book))
        or (period_ns > 0 and ts_ns // period_ns == record.last_ns // period_ns)
    )
    record.last_ns = ts_ns
    if changed:
        copy_book(record.book, book)
    if is_left_out:
        record.skipped += 1
        return False
    if fresh:
        record.run = record.next_seq
    record.skipped = 0
    record.next_seq += 1
    return True


@compiled
def pick_rows(
    records: NDArray[Any],
    accepted: Integers,
    rows: tuple[NDArray[Any], ...],
    reasons: NDArray[np.int8],
    changed: bool,
    every: int,
    period_ns: int,
) -> tuple[Integers, int, int, Integers]:
    """Number the accepted rows, and mark in `reasons` the books that are left out.

    Returns (3, accepted) the ROW, RUN and SEQ of the events, how many there are, how many of them
    kept their row, and by row the `seq` of the event that a trade precedes.
    """
    slot, ts_ns, levels, is_trade, opens_run = rows
    events = np.empty((3, len(accepted)), np.int64)
    trade_seq = np.empty(len(is_trade), np.int64)
    count = 0
    in_place = 0
    for row in accepted:
        record = records[slot[row]]
        if len(is_trade) and is_trade[row]:
            trade_seq[row] = record.next_seq
        elif pick(record, levels[row], ts_ns[row], opens_run[row], changed, every, period_ns):
            events[ROW, count] = row
            events[RUN, count] = record.run
            events[SEQ, count] = record.next_seq - 1
            in_place += row == count
            count += 1
        else:
            reasons[row] = SAMPLED_OUT
    return events, count, in_place, trade_seq


@inlined
def _stand(record: Record, book: Book, ts_ns: int) -> None:
    """Make this the book that the clock's next tick gives."""
    record.last_ns = ts_ns
    record.skipped += 1
    copy_book(record.book, book)


@compiled(_nrt=False)
def run_clocks(
    records: NDArray[Any],
    accepted: Integers,
    rows: tuple[NDArray[Any], ...],
    reasons: NDArray[np.int8],
    clock: tuple[int, int],
    out: tuple[NDArray[Any], ...],
) -> tuple[int, int]:
    """Run the clocks over accepted rows until `out` is nearly full. Returns rows and ticks done.

    `clock` is the period and the longest silence within a run. `out` is (4, room) for what is
    noted of the ticks, (room, 40) for their books, and the trades' `seq` by row.
    """
    slot, ts_ns, levels, is_trade, opens_run = rows
    period_ns, longest_ns = clock
    events, books, trade_seq = out
    count = 0
    for done, row in enumerate(accepted):
        if count + MOST_IDLE_PERIODS + 1 > len(books):
            return done, count
        record = records[slot[row]]
        is_book = not (len(is_trade) and is_trade[row])
        is_running = record.has_clock and follows(record.last_ns, ts_ns[row], longest_ns)
        if is_book and (opens_run[row] or not is_running):
            record.run = record.next_seq
            record.due_ns = -(-ts_ns[row] // period_ns) * period_ns
            record.has_clock = True
            is_running = False
        # A trade moves the clock too. Otherwise a tick would see trades that came after it.
        while is_running and record.due_ns < ts_ns[row]:
            events[ROW, count] = row
            events[RUN, count] = record.run
            events[SEQ, count] = record.next_seq
            events[TICK_NS, count] = record.due_ns
            copy_book(books[count], record.book)
            record.next_seq += 1
            record.due_ns += period_ns
            record.skipped = 0
            count += 1
        if not is_book:
            trade_seq[row] = record.next_seq
            continue
        if record.skipped:  # the book before this one never stood at a tick
            reasons[row] = SAMPLED_OUT
        _stand(record, levels[row], ts_ns[row])
    return len(accepted), count
