"""The first step of sequencing: which rows are sound, new and plausible in time.

Rows keep their order of arrival. Each symbol has a clock, which is the newest time among its books.
A book up to a second behind that is jitter: it goes on with the run, and the clock stands still.

A single wild timestamp must not end a run. So the first book after a pause, or after time went
back further, is held until the symbol's next book confirms its time or contradicts it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined, spliced
from replay.market import repeats
from replay.market.books import COLUMNS, PLAIN_SIGNAL, PUBLISHED_HORIZONS, TRADE_SIDE
from replay.market.checks import (
    ALREADY_STORED,
    HELD,
    JITTER_NS,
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
from replay.market.repeats import BOOKS, TRADES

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
        ("last_ns", np.int64),  # the symbol's clock
        ("behind_ns", np.int64),  # how far the last accepted book was behind it
        ("dropped", np.int64),  # how many of its books were faulty or repeats
        ("drop_reason", np.int64),  # that of the last of them
        ("book", np.float64, len(COLUMNS)),
        ("held", HELD_BOOK),
    ],
    align=True,
)


@inlined
def _is_on_time(record: Record, ts_ns: int, pause_ns: int) -> bool:
    """True if a book at this time goes on from the last one, and so need not be held."""
    return bool(record.has_started and _goes_on(record.last_ns, ts_ns, pause_ns))


@inlined
def _accept(record: Record, book: Book, ts_ns: int) -> int:
    """Make this the symbol's last book, and return the time of its event."""
    is_jitter = record.has_started and follows(ts_ns, record.last_ns, JITTER_NS)
    record.last_ns = record.last_ns if is_jitter else ts_ns
    record.behind_ns = record.last_ns - ts_ns
    record.has_started = True
    copy_book(record.book, book)
    return int(record.last_ns)


@compiled
def admit(
    records: NDArray[Any],
    pasts: NDArray[Any],
    rows: tuple[NDArray[Any], ...],
    held: int,
    priced: bool,
    pause_ns: int,
) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.int8], NDArray[np.int64] | None]:
    """Judge a batch whose first `held` rows are the books that its symbols were holding.

    `pasts` are (slots, 2) PAST records, or none if repeats are to be served. Among `rows`, `trade`
    and `after_loss` may be empty.

    Returns the accepted rows in order, and for every row whether it opens a run and its reason.
    Last comes every row's time by its symbol's clock, or None if that changes no time.
    """
    size = len(rows[0])
    accepted = np.empty(size, np.int64)
    opens_run = np.empty(size, np.bool_)
    reasons = np.empty(size, np.int8)
    clock_ns = np.empty(size, np.int64)
    out = (accepted, opens_run, reasons, clock_ns, np.empty(len(records), np.int64))
    count, has_jitter = judge_rows(records, pasts, rows, held, priced, pause_ns, out)
    return accepted[:count], opens_run, reasons, clock_ns if has_jitter else None


@spliced
def judge_rows(
    records: NDArray[Any],
    pasts: NDArray[Any],
    rows: tuple[NDArray[Any], ...],
    held: int,
    priced: bool,
    pause_ns: int,
    out: tuple[NDArray[Any], ...],
) -> tuple[int, bool]:
    """Fill `out` with the results of `admit`. Returns the count accepted, and if any was jitter."""
    slot, stamp_ns, source_ns, levels, trade, after_loss = rows
    accepted, opens_run, reasons, clock_ns, held_row = out  # the last by slot, while it is holding
    for row in range(len(slot)):
        opens_run[row] = True
        reasons[row] = HELD
        clock_ns[row] = source_ns[row]
    for row in range(held):
        held_row[slot[row]] = row
    has_jitter = False
    count = 0
    for row in range(held, len(slot)):
        record = records[slot[row]]
        is_trade = len(trade) > 0 and not np.isnan(trade[row, TRADE_SIDE])
        # A signal that comes again only sets its value again, so it needs no past.
        has_past = len(pasts) > 0 and not (is_trade and trade[row, TRADE_SIDE] >= PLAIN_SIGNAL)
        kind = TRADES if is_trade else BOOKS
        book = levels[row]
        ts_ns = source_ns[row]

        # 1. Is it sound, and is it new?
        reason = trade_fault(trade[row], ts_ns) if is_trade else book_fault(book, priced)
        row_print = np.uint64(0)
        if has_past and reason == SERVED:
            row_print = repeats.trade_print(trade[row]) if is_trade else repeats.book_print(book)
            if repeats.is_repeat(pasts[slot[row], kind], stamp_ns[row], row_print):
                reason = ALREADY_STORED

        # 2. A loss before a repeat is a loss of what has been served, and so is none.
        if len(after_loss) and after_loss[row] and reason != ALREADY_STORED:
            record.has_lost = True
            if len(pasts):
                pasts[slot[row], BOOKS].has_break = True
                pasts[slot[row], TRADES].has_break = True

        # 3. A sound book confirms the time of the one that is held, or contradicts it.
        if record.is_holding and not is_trade and reason in (SERVED, ALREADY_STORED):
            waiting = held_row[slot[row]]
            held_book = levels[waiting]
            if ts_ns == source_ns[waiting] and same_book(book, held_book):
                reasons[row] = _dropped(record, REPEAT)
                continue
            reasons[waiting] = _release(
                record, held_book, source_ns[waiting], ts_ns, reason == SERVED, pause_ns
            )
            if reasons[waiting] == SERVED:
                accepted[count] = waiting
                count += 1
                if len(pasts):
                    held_print = repeats.book_print(held_book)
                    repeats.remember(pasts[slot[row], BOOKS], stamp_ns[waiting], held_print)

        # 4. The row itself is dropped, held or accepted.
        if reason != SERVED:
            reasons[row] = reason if is_trade else _dropped(record, reason)
            continue
        if not is_trade and not _is_on_time(record, ts_ns, pause_ns):
            _hold(record)
            held_row[slot[row]] = row
            continue
        if has_past:
            repeats.remember(pasts[slot[row], kind], stamp_ns[row], row_print)
        if not is_trade and _is_last_again(record, book, ts_ns):
            reasons[row] = _dropped(record, REPEAT)
            continue
        if not is_trade:
            clock_ns[row] = _accept(record, book, ts_ns)
            has_jitter |= clock_ns[row] != ts_ns
            opens_run[row] = record.has_lost
            record.has_lost = False
        reasons[row] = SERVED
        accepted[count] = row
        count += 1
    return count, has_jitter


@inlined
def _goes_on(last_ns: int, ts_ns: int, pause_ns: int) -> bool:
    return follows(last_ns, ts_ns, pause_ns) or follows(ts_ns, last_ns, JITTER_NS)


@inlined
def _is_last_again(record: Record, book: Book, ts_ns: int) -> bool:
    is_same_time = record.has_started and ts_ns == record.last_ns - record.behind_ns
    return bool(is_same_time and same_book(book, record.book))


@inlined
def _dropped(record: Record, reason: int) -> int:
    record.dropped += 1
    record.drop_reason = reason
    return reason


@inlined
def _hold(record: Record) -> None:
    record.is_holding = True
    record.had_lost = record.has_lost
    record.has_lost = False


@inlined
def _release(
    record: Record, book: Book, held_ns: int, next_ns: int, is_next_new: bool, pause_ns: int
) -> int:
    """Accept or reject the held book by the time of the next one, and return its reason."""
    is_behind = record.has_started and held_ns < record.last_ns
    if _is_on_time(record, next_ns, pause_ns) or not is_next_new:
        is_confirmed = False
    elif is_behind:
        is_confirmed = next_ns < record.last_ns and _goes_on(held_ns, next_ns, pause_ns)
    else:
        is_confirmed = next_ns >= held_ns or follows(next_ns, held_ns, pause_ns)
    record.is_holding = False
    if is_confirmed:
        _accept(record, book, held_ns)
        return SERVED
    record.has_lost |= record.had_lost
    return _dropped(record, TIME_BACKWARDS if is_behind else TIME_JUMP)
