"""Whether a symbol's book is a price at all, and whether its running scales still apply.

Inputs, targets and forecasts are all measured against running scales, which take thousands of
events to forget. So one rule, the same in serving and in training, marks each book:

- ODD: its spread is more than ten times the usual one. A mid between such quotes is no price, so
  nothing follows it or learns from it. After five minutes the wide spread is the new normal.
- RESUMED: it opens a run, or follows a gap. No move and no order flow reaches back across that.
- RESCALED: the market has become another one, or has calmed down after an upheaval. The running
  scales start again from this book. What has been learnt is in their units, and stays.

An upheaval is a market far rougher than in the half hour before. It may soon be over, so what is
learnt online is left as it was until the market has calmed down, or has been rough for long.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined
from adapters.history import History
from adapters.numerics import Floats, Record, warming
from adapters.spec import WINDOW, Spec

USUAL, ODD, RESUMED, RESCALED = range(4)
Marks = NDArray[np.int8]

# A prediction's `quality` is the first of these faults that applies, or else "ok".
QUALITIES = ("ok", "odd_book", "after_gap", "warming_up", "trades_stopped")
OK, ODD_BOOK, AFTER_GAP, WARMING_UP, TRADES_STOPPED = range(len(QUALITIES))
# Inputs have settled once both so many books and so much time have passed since they started.
_SETTLING_BOOKS = 30
_SETTLING_NS = 10 * 10**9

ODD_SPREADS = 10.0  # usual spreads
NEW_NORMAL_NS = 300 * 10**9
# Where a tick is tiny, a spread of a hundred ticks is common for a moment, and its mid is a price.
_NARROWEST_BPS = 0.5
_NARROWING = 40.0  # a spread so many times below the usual one shows that the usual one was odd
_LONG_ODD_NS = 5 * 10**9  # an odd stretch this long is a gap in the prices
_GAP_NS = 60 * 10**9  # a gap is longer than this,
_GAP_INTERVALS = 30.0  # and than so many of the usual intervals between books

# A book's roughness is its spread plus this many times the move of its mid.
_MOVE_WEIGHT = 20.0
_SCALE_RATE = 0.002  # for each book, as in the features' own scales
_RECENT_RATE = 0.1
_CALM_NS = 1_800 * 10**9  # the memory of the calm roughness
_UPHEAVAL = 5.0  # times the calm roughness
_CALMED = 3.0  # an upheaval is over once the recent roughness is so many times below the scales'

CONDITIONS = np.dtype(
    [
        ("last_ns", np.int64),  # of the last book, odd or not
        ("interval_ns", np.float64),  # the usual one between two books
        ("mid", np.float64),  # of the last book that was not odd
        ("books", np.float64),  # in the running means, since the scales last started
        ("all_books", np.float64),  # that were not odd
        ("spread", np.float64),  # bps; the usual one
        ("scaled", np.float64),  # bps; the roughness as the running scales remember it,
        ("recent", np.float64),  # over the last ten books or so,
        ("calm", np.float64),  # and over half an hour, which an upheaval raises only slowly
        ("odd_books", np.float64),  # in a row
        ("odd_since_ns", np.int64),
        ("resumes", np.int64),  # the next book that is not odd is RESUMED
        ("stale_rows", np.int64),  # of the window: those of odd books, and those before a gap
        ("unsettled", np.int64),  # the quality while the inputs settle,
        ("settled_books", np.float64),  # until `all_books` is this
        ("settled_ns", np.int64),  # and the time is this
    ]
)


@inlined
def on_book(record: Record, ts_ns: int, fresh: bool, bid: float, ask: float) -> int:
    """Move a symbol's CONDITIONS on by one book, and return the book's mark."""
    mid = (bid + ask) / 2
    spread = spread_bps(bid, ask)
    interval_ns = _follow_time(record, ts_ns, fresh)
    is_wide = record.books > 0 and spread > ODD_SPREADS * record.spread
    if is_wide and _is_still_odd(record, ts_ns):
        record.stale_rows = WINDOW
        return ODD
    record.resumes |= record.odd_books > 0 and ts_ns - record.odd_since_ns >= _LONG_ODD_NS
    mark = RESUMED if record.resumes else USUAL
    if is_wide or (record.books > 0 and _is_outdated(record, mid, spread)):
        mark = RESCALED
        record.books = 0
    has_moved = record.books > 0 and mark == USUAL
    move = 1e4 * abs(mid - record.mid) / mid if has_moved else 0.0
    record.mid = mid
    _follow_settling(record, ts_ns, mark)
    record.resumes = record.odd_books = 0
    _follow_roughness(record, spread, move, interval_ns)
    return mark


@inlined
def spread_bps(bid: float, ask: float) -> float:
    """A book's spread, counted as at least half a basis point."""
    return max(2e4 * (ask - bid) / (bid + ask), _NARROWEST_BPS)


@inlined
def quality_of(record: Record) -> int:
    """The quality of the newest book, as far as its CONDITIONS tell."""
    if record.odd_books:
        return ODD_BOOK
    return WARMING_UP if record.unsettled == OK and is_upheaval(record) else int(record.unsettled)


@inlined
def is_upheaval(record: Record) -> bool:
    """True while a symbol's market is so much rougher than it was that it teaches nothing."""
    return bool(record.scaled > _UPHEAVAL * record.calm)


@inlined
def _follow_settling(record: Record, ts_ns: int, mark: int) -> None:
    record.stale_rows = max(record.stale_rows - 1, 0)
    if mark != USUAL:
        is_gap = record.all_books > 0 and record.resumes
        record.unsettled = AFTER_GAP if is_gap else WARMING_UP
        record.stale_rows = WINDOW - 1
        record.settled_books = record.all_books + _SETTLING_BOOKS
        record.settled_ns = ts_ns + _SETTLING_NS
    elif record.all_books >= record.settled_books and ts_ns >= record.settled_ns:
        record.unsettled = OK


@inlined
def _follow_time(record: Record, ts_ns: int, fresh: bool) -> float:
    """Notice a gap. Returns the time since the book before, or 0 across a gap."""
    interval_ns = float(max(ts_ns - record.last_ns, 0)) if record.books > 0 and not fresh else 0.0
    record.last_ns = ts_ns
    longest_ns = max(_GAP_NS, _GAP_INTERVALS * record.interval_ns)
    # A gap counts in part, so that a feed which has become slow is soon taken for one.
    rate = warming(record.all_books, 0.01)
    record.interval_ns += rate * (min(interval_ns, longest_ns) - record.interval_ns)
    if fresh or interval_ns > longest_ns:
        record.resumes = 1
        record.odd_since_ns = ts_ns  # a time without books makes no spread normal
        return 0.0
    return interval_ns


@inlined
def _is_still_odd(record: Record, ts_ns: int) -> bool:
    """Count a wide book. Such books are normal once they last long, or outnumber the others."""
    if not record.odd_books:
        record.odd_since_ns = ts_ns
    record.odd_books += 1
    return bool(ts_ns - record.odd_since_ns < NEW_NORMAL_NS and record.odd_books <= record.books)


@inlined
def _is_outdated(record: Record, mid: float, spread: float) -> bool:
    """True if the running scales describe a market that is no longer there."""
    has_leapt = not mid / 2 < record.mid < 2 * mid
    has_narrowed = _NARROWING * spread < record.spread
    has_calmed = is_upheaval(record) and record.scaled > _CALMED * record.recent
    return bool(has_leapt or has_narrowed or has_calmed)


@inlined
def _follow_roughness(record: Record, spread: float, move: float, interval_ns: float) -> None:
    record.books += 1
    roughness = spread + _MOVE_WEIGHT * move
    rate = warming(record.books, _SCALE_RATE)
    record.spread += rate * (spread - record.spread)
    record.scaled += rate * (roughness - record.scaled)
    record.recent += warming(record.books, _RECENT_RATE) * (roughness - record.recent)
    record.all_books += 1
    if record.all_books * _SCALE_RATE < 1:
        record.calm = record.scaled
    else:
        calm_rate = min(interval_ns * (1 / _CALM_NS), _SCALE_RATE)
        record.calm += calm_rate * (min(roughness, 4 * record.calm) - record.calm)


def marks_of(history: History, spec: Spec) -> Marks:
    """(events,) the mark of each book of a history. FI-2010's own files are taken as they are."""
    if not spec.live:
        return np.where(history.fresh, RESUMED, USUAL).astype(np.int8)
    return _marks(np.zeros(1, CONDITIONS), history.ts_ns, history.fresh, history.levels)


@compiled(nogil=True)
def _marks(
    records: NDArray[Any], ts_ns: NDArray[np.int64], fresh: NDArray[np.bool_], levels: Floats
) -> Marks:
    marks = np.empty(len(ts_ns), np.int8)
    for event, book in enumerate(levels):
        marks[event] = on_book(records[0], ts_ns[event], fresh[event], book[2], book[0])
    return marks
