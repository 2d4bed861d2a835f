"""The first step of sequencing: which rows are sound, new and plausible in time.

A single wild timestamp must not end a run. So the first book after a pause, or after time went
back, is held until the symbol's next book confirms its time or contradicts it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.market.books import COLUMNS, PUBLISHED_HORIZONS, TRADE_SIDE
from replay.market.checks import (
    HELD,
    REPEAT,
    SERVED,
    TIME_BACKWARDS,
    TIME_JUMP,
    Book,
    book_fault,
    copy_book,
    follows,
    same_book,
    trade_fault,
)

Record = Any  # one ADMISSION

HELD_BOOK = np.dtype(  # the columns of its row in `Books`
    [
        ("ts_ns", np.int64),
        ("recorded_ns", np.int64),
        ("origin", np.int64),
        ("levels", np.float64, len(COLUMNS)),
        ("published", np.int8, len(PUBLISHED_HORIZONS)),
    ],
    align=True,
)
ADMISSION = np.dtype(
    [
        ("has_started", np.bool_),  # a book has been accepted
        ("has_lost", np.bool_),  # events are known to be missing before the next book
        ("is_holding", np.bool_),
        ("had_lost", np.bool_),  # events were missing before the held book
        ("last_ns", np.int64),  # of the last accepted book
        ("book", np.float64, len(COLUMNS)),
        ("held", HELD_BOOK),
    ],
    align=True,
)


@inlined
def screen(record: Record, book: Book, ts_ns: int, priced: bool) -> int:
    """The book's fault, REPEAT if it is the last book again with the same time, or SERVED."""
    fault = book_fault(book, priced)
    if fault:
        return fault
    is_repeat = record.has_started and ts_ns == record.last_ns and same_book(book, record.book)
    return REPEAT if is_repeat else SERVED


@inlined
def is_on_time(record: Record, ts_ns: int, pause_ns: int) -> bool:
    """True if a book at this time goes on from the last one, and so need not be held."""
    return bool(record.has_started and follows(record.last_ns, ts_ns, pause_ns))


@inlined
def accept(record: Record, book: Book, ts_ns: int) -> None:
    record.has_started = True
    record.last_ns = ts_ns
    copy_book(record.book, book)


@compiled
def admit(
    records: NDArray[Any],
    slot: NDArray[np.int32],
    ts_ns: NDArray[np.int64],
    levels: NDArray[np.float64],
    trade: NDArray[np.float64],
    after_loss: NDArray[np.bool_],
    held: int,
    priced: bool,
    pause_ns: int,
) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.int8]]:
    """Judge a batch whose first `held` rows are the books that its symbols were holding.

    Returns the accepted rows in order, and for every row whether it opens a run and its reason.
    `trade` and `after_loss` may have no rows.
    """
    accepted = np.empty(len(slot), np.int64)
    opens_run = np.empty(len(slot), np.bool_)
    reasons = np.empty(len(slot), np.int8)
    held_row = np.empty(len(records), np.int64)  # by slot; read only while it is holding
    count = 0
    for row in range(len(slot)):
        record = records[slot[row]]
        reasons[row] = HELD
        opens_run[row] = True
        if row < held:
            held_row[slot[row]] = row
            continue
        if len(after_loss) and after_loss[row]:
            record.has_lost = True
        if len(trade) and not np.isnan(trade[row, TRADE_SIDE]):
            reasons[row] = trade_fault(trade[row], ts_ns[row])
            accepted[count] = row
            count += reasons[row] == SERVED
            continue
        reason = screen(record, levels[row], ts_ns[row], priced)
        if reason == SERVED and record.is_holding:
            waiting = held_row[slot[row]]
            if ts_ns[row] == ts_ns[waiting] and same_book(levels[row], levels[waiting]):
                reason = REPEAT
            else:
                verdict = _release(record, levels[waiting], ts_ns[waiting], ts_ns[row], pause_ns)
                reasons[waiting] = verdict
                accepted[count] = waiting
                count += verdict == SERVED
        if reason != SERVED:
            reasons[row] = reason
            continue
        if is_on_time(record, ts_ns[row], pause_ns):
            accept(record, levels[row], ts_ns[row])
            reasons[row] = SERVED
            opens_run[row] = record.has_lost
            accepted[count] = row
            count += 1
        else:
            record.is_holding = True
            record.had_lost = record.has_lost
            held_row[slot[row]] = row
        record.has_lost = False
    return accepted[:count], opens_run, reasons


@inlined
def _release(record: Record, book: Book, held_ns: int, next_ns: int, pause_ns: int) -> int:
    """Accept or reject the held book by the time of the next one, and return its reason."""
    if record.has_started and held_ns < record.last_ns:
        is_confirmed = next_ns < record.last_ns and follows(held_ns, next_ns, pause_ns)
        reason = SERVED if is_confirmed else TIME_BACKWARDS
    elif is_on_time(record, next_ns, pause_ns):
        reason = TIME_JUMP
    else:
        is_confirmed = next_ns >= held_ns or follows(next_ns, held_ns, pause_ns)
        reason = SERVED if is_confirmed else TIME_JUMP
    record.is_holding = False
    if reason == SERVED:
        accept(record, book, held_ns)
    elif record.had_lost:
        record.has_lost = True
    return reason
