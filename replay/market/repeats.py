"""A moment is served once: what the daemon remembers so that it can drop rows that come again.

A symbol has one PAST record for its books and one for its trades. Each holds two things.

1. The spans of time that have been served. A row inside a span is a repeat, and a row outside them
   is new. So a resent batch is dropped, while a backfill and days out of order are served.
2. The stamps and fingerprints of the last 64 rows. They decide at the seam, which is the newest
   end of the span that is still growing. New rows fall there too, because stamps are coarse or
   jitter, so time alone cannot tell.

Both go by the stamp of the message, and neither needs the store or makes a row wait.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined, subroutine
from replay.market.books import TRADE_SIDE
from replay.market.checks import JITTER_NS, follows

Record = Any  # one PAST

BOOKS, TRADES = range(2)  # a symbol's two records
MOST_SPANS = 256  # the open one included; past that, the two closest merge
SEAM_ROWS = 64
LONGEST_STEP_NS = 60 * 10**9  # a longer jump in time ends a span
_FIRST, _LAST = range(2)  # the ends of a span

PAST = np.dtype(
    [
        ("rows", np.int64),  # how many have been served
        ("newest_ns", np.int64),  # the stamp of the last of them
        ("open_span", np.int64, 2),  # the one that it extended
        ("closed_count", np.int64),
        ("closed_until_ns", np.int64),  # no closed span reaches further
        ("has_break", np.bool_),  # rows were lost, or the source changed, since the last row
        ("has_new_source", np.bool_),  # since the last row; it may begin by repeating that row
        ("is_dropping", np.bool_),  # the row before was a repeat
        # A bit for each row of the seam that these repeats have matched. It excuses one repeat, so
        # that a third equal trade is served after two have been sent again.
        ("matched", np.uint64),
        ("seam_ns", np.int64, SEAM_ROWS),  # a ring, in which row n has the place n % SEAM_ROWS
        ("seam_prints", np.uint64, SEAM_ROWS),
        ("closed_spans", np.int64, (MOST_SPANS, 2)),  # by their first times
    ],
    align=True,
)


@inlined
def fingerprint(values: NDArray[np.float64], count: int) -> np.uint64:
    """A hash of the first `count` values. It is stored, so it must never change."""
    total = np.uint64(0)
    for place in range(count):
        value = values[place]
        bits = np.float64(0.0 if np.isnan(value) else value + 0.0).view(np.uint64)
        bits = (bits ^ (bits >> np.uint64(32))) + np.uint64(place)
        bits *= np.uint64(0x9E3779B97F4A7C15)
        total += bits ^ (bits >> np.uint64(29))
    return total


@inlined
def book_print(book: NDArray[np.float64]) -> np.uint64:
    return fingerprint(book, len(book))


@inlined
def trade_print(trade: NDArray[np.float64]) -> np.uint64:
    """A trade's side is left out, since one source may have it and another not."""
    return fingerprint(trade, TRADE_SIDE)


@subroutine
def is_repeat(record: Record, ts_ns: int, row_print: np.uint64) -> bool:
    """Tell whether a row has been served before. Ask once for each row, in order of arrival."""
    if not record.rows:
        return False
    if not record.open_span[_FIRST] <= ts_ns <= record.open_span[_LAST]:
        repeats = _is_in_closed_span(record, ts_ns)
    elif ts_ns == record.newest_ns:
        repeats = _repeats_newest(record, row_print)
    elif _is_before_seam(record, ts_ns):
        repeats = True
    else:
        is_catching_up = record.is_dropping and ts_ns < record.newest_ns
        repeats = is_catching_up or _matches(record, ts_ns, row_print) != 0
    if not repeats or ts_ns != record.newest_ns:
        record.matched = 0
    record.is_dropping = repeats
    return repeats


@subroutine
def remember(record: Record, ts_ns: int, row_print: np.uint64) -> None:
    """Note that a row is served."""
    span = record.open_span
    is_near = (
        span[_FIRST] <= ts_ns <= span[_LAST]
        or follows(span[_LAST], ts_ns, LONGEST_STEP_NS)
        or follows(ts_ns, record.newest_ns, JITTER_NS)
    )
    if record.rows and is_near and not record.has_break:
        span[_FIRST] = min(span[_FIRST], ts_ns)
        span[_LAST] = max(span[_LAST], ts_ns)
    else:
        if record.rows:
            _close_span(record)
        span[_FIRST] = ts_ns
        span[_LAST] = ts_ns
    record.seam_ns[record.rows % SEAM_ROWS] = ts_ns
    record.seam_prints[record.rows % SEAM_ROWS] = row_print
    record.rows += 1
    record.newest_ns = ts_ns
    record.has_break = False
    record.has_new_source = False


@compiled
def remember_rows(
    records: NDArray[Any],
    slot: NDArray[np.int32],
    ts_ns: NDArray[np.int64],
    values: NDArray[np.float64],
    opens_run: NDArray[np.bool_],
    kind: int,
) -> None:
    """Note rows that were served earlier. `values` are their levels, or their trades."""
    for row in range(len(slot)):
        record = records[slot[row], kind]
        record.has_break = opens_run[row]
        row_print = trade_print(values[row]) if kind == TRADES else book_print(values[row])
        remember(record, ts_ns[row], row_print)


@inlined
def _repeats_newest(record: Record, row_print: np.uint64) -> bool:
    """At the newest stamp, books A, B, A are real, and so are two equal trades.

    So a match counts only after another repeat, or as the first row of a new source.
    """
    if not (record.is_dropping or record.has_new_source):
        return False
    unused = _matches(record, record.newest_ns, row_print) & ~record.matched
    if unused:
        record.matched |= unused & (~unused + np.uint64(1))  # its lowest bit
        return True
    # A stamp may have more rows than the seam. Repeats then go on until they have met all of it.
    has_overflowed = _is_before_seam(record, record.newest_ns)
    return bool(record.is_dropping and has_overflowed and ~record.matched != 0)


@inlined
def _matches(record: Record, ts_ns: int, row_print: np.uint64) -> np.uint64:
    """A bit for each row of the seam that has this stamp and content."""
    bits = np.uint64(0)
    for place in range(min(record.rows, SEAM_ROWS)):
        if record.seam_ns[place] == ts_ns and record.seam_prints[place] == row_print:
            bits |= np.uint64(1) << np.uint64(place)
    return bits


@inlined
def _is_before_seam(record: Record, ts_ns: int) -> bool:
    """True if rows with this stamp may have left the seam. Some of its oldest stamp may have."""
    is_before: bool = record.rows > SEAM_ROWS
    for place in range(SEAM_ROWS):
        is_before &= ts_ns <= record.seam_ns[place]
    return is_before


@inlined
def _is_in_closed_span(record: Record, ts_ns: int) -> bool:
    if ts_ns > record.closed_until_ns:
        return False
    spans = record.closed_spans
    is_inside = False
    for place in range(record.closed_count):
        is_inside |= spans[place, _FIRST] <= ts_ns <= spans[place, _LAST]
    return is_inside


@inlined
def _close_span(record: Record) -> None:
    """Put the open span in its place among the closed ones."""
    spans = record.closed_spans
    place = record.closed_count
    while place and spans[place - 1, _FIRST] > record.open_span[_FIRST]:
        _copy_span(spans[place], spans[place - 1])
        place -= 1
    _copy_span(spans[place], record.open_span)
    record.closed_count += 1
    record.closed_until_ns = max(record.closed_until_ns, record.open_span[_LAST])
    if record.closed_count == MOST_SPANS:
        _merge_closest(spans)
        record.closed_count -= 1


@inlined
def _merge_closest(spans: NDArray[np.int64]) -> None:
    closest = 0
    for place in range(1, len(spans) - 1):
        if _gap_after(spans, place) < _gap_after(spans, closest):
            closest = place
    spans[closest, _LAST] = max(spans[closest, _LAST], spans[closest + 1, _LAST])
    for place in range(closest + 1, len(spans) - 1):
        _copy_span(spans[place], spans[place + 1])


@inlined
def _gap_after(spans: NDArray[np.int64], place: int) -> int:
    return int(spans[place + 1, _FIRST] - spans[place, _LAST])


@inlined
def _copy_span(target: NDArray[np.int64], source: NDArray[np.int64]) -> None:
    target[_FIRST] = source[_FIRST]
    target[_LAST] = source[_LAST]
