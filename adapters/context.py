"""The 24 inputs on clock time and trades, which enter beside the window for the newest event.

Most are sums that fade with clock time, each against its own running size. A trade counts from
the next book on and its own stamp is never read, so a late or wrongly stamped one does no harm.
Without trades, or once they have stopped, the inputs on trades are zero.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import inlined
from adapters.features import BEST, NEAR
from adapters.numerics import HUGE, Record, Row, bounded, fading, log, squash, warming
from adapters.spec import CONTEXT, WIDTH


class Context(IntEnum):
    """The column of each input. Swapping bids and asks negates those before GAP."""

    RETURN_300MS = 40
    RETURN_3S = 41
    RETURN_30S = 42
    RETURN_300S = 43
    FLOW_300MS = 44
    FLOW_3S = 45
    FLOW_30S = 46
    TRADED_300MS = 47
    TRADED_3S = 48
    TRADED_30S = 49
    TRADED_300S = 50
    TRADED_1_EVENT = 51
    TRADED_10_EVENTS = 52
    TRADE_SIDE = 53
    TRADE_DISTANCE = 54
    MICRO_PRICE = 55
    # From here on, swapping bids and asks changes nothing.
    GAP = 56
    EVENTS_300MS = 57
    EVENTS_30S = 58
    VARIANCE_3S = 59
    VARIANCE_30S = 60
    VARIANCE_PER_EVENT = 61
    SPREAD = 62
    TRADE_RATE = 63


TRADE_COLUMNS = [column for column in Context if column.name.startswith("TRADE")]
TRADE_FLOWS = ("none", "flowing", "stopped")
NONE, FLOWING, STOPPED = range(3)

Fading = tuple[float, float, float, float]  # what a gap leaves of sums over 0.3, 3, 30 and 300 s
_RETURNS = Context.RETURN_300MS - WIDTH  # places in `sums`
_FLOWS = Context.FLOW_300MS - WIDTH
_TRADED = Context.TRADED_300MS - WIDTH
_TRADED_1_EVENT = Context.TRADED_1_EVENT - WIDTH
_TRADED_10_EVENTS = Context.TRADED_10_EVENTS - WIDTH
_SUMS = Context.TRADE_SIDE - WIDTH
# Trades have stopped after this many times the usual number of events between two, and a minute.
_SILENT_GAPS = 30
_SILENT_SECONDS = 60.0

CONTEXT_MEMORY = np.dtype(
    [
        ("last_ns", np.int64),
        ("mid", np.float64),
        ("events", np.float64),  # of this run
        ("sums", np.float32, _SUMS),  # the signed sums, in the order of their columns
        ("squares", np.float32, _SUMS),  # the running mean of each one's square
        ("counts", np.float64, 2),  # events, faded over 0.3 and 30 s
        ("variances", np.float64, 3),  # squared moves in units: faded over 3 and 30 s, and the mean
        ("trade_flow", np.int64),  # NONE, FLOWING or STOPPED
        ("trades", np.float64),  # ever
        ("root_size", np.float64),  # the running mean of a trade's root size
        ("sized", np.float64),  # the trades in that mean
        ("unread", np.float64),  # signed root sizes since the last book, against that mean
        ("trade_count", np.float64),  # faded over 3 s
        ("trade_side", np.float64),  # the mean side of the last few
        ("trade_price", np.float64),
        ("silent_events", np.float64),  # since the last trade
        ("silent_seconds", np.float64),
        ("usual_silence", np.float64),  # events between two trades that have a book between them
    ]
)


def trade_flow(contexts: NDArray[Any]) -> NDArray[np.int64]:
    """(symbols,) the index in TRADE_FLOWS of each CONTEXT_MEMORY record."""
    return np.asarray(contexts["trade_flow"])


@inlined
def on_trade(context: Record, ts_ns: int, price: float, size: float, side: float) -> None:
    """Note a trade for the next book. `side` is 1 for a buyer and -1 for a seller.

    A `side` of 0 is unknown, and is inferred: a trade above the last mid had a buyer.
    """
    if not (0 < size < HUGE and abs(price) < HUGE):
        return
    if not side and context.mid:
        side = np.sign(price - context.mid) if abs(price / context.mid - 1) > 1e-12 else 0.0
    context.trades += 1
    context.sized += 1
    root = np.sqrt(size)
    # A mean that began with a freak trade would take thousands of trades to recover.
    if context.sized <= 2 and not root / 1_000 < context.root_size < 1_000 * root:
        context.root_size = root
        context.sized = 1.0
    capped = min(root, 8 * context.root_size)
    context.root_size += warming(context.sized, 0.005) * (capped - context.root_size)
    context.unread += side * capped / context.root_size
    context.trade_count += 1
    context.trade_side += 0.5 * (side - context.trade_side)
    context.trade_price = price
    if context.silent_events and context.trade_flow == FLOWING:
        rate = warming(context.trades - 1, 0.02)
        context.usual_silence += rate * (context.silent_events - context.usual_silence)
    context.silent_events = context.silent_seconds = 0.0
    context.trade_flow = FLOWING


@inlined
def on_context(context: Record, memory: Record, ts_ns: int, fresh: bool, row: Row) -> None:
    """Write an event's context to `row[40:64]`, once `features.on_book` has read its book."""
    if fresh or not memory.mid / 2 < context.mid < 2 * memory.mid:
        _start(context, memory, ts_ns)
    seconds = 1e-9 * max(ts_ns - context.last_ns, 0)
    per_unit = 1 / max(memory.unit, 1e-9 * memory.mid)
    move = bounded((memory.mid - context.mid) * per_unit, 20.0)
    context.last_ns = ts_ns
    context.mid = memory.mid
    context.events += 1
    _follow_silence(context, seconds)
    left = (fading(seconds / 0.3), fading(seconds / 3), fading(seconds / 30), fading(seconds / 300))
    _follow_sums(context, left, move, _order_flow(memory))
    _follow_pace(context, left, move)
    _describe_sums(context, row)
    _describe_pace(context, seconds, row)
    _describe_quotes(memory, per_unit, row)
    _describe_trades(context, per_unit, row)
    squash(row, WIDTH, WIDTH + CONTEXT)


@inlined
def _start(context: Record, memory: Record, ts_ns: int) -> None:
    """Forget the run before. What is known of the feed of trades stays."""
    context.last_ns = ts_ns
    context.mid = context.trade_price = memory.mid
    context.events = context.unread = context.trade_count = context.trade_side = 0.0
    for place in range(_SUMS):
        context.sums[place] = context.squares[place] = 0
    context.counts[0] = context.counts[1] = 0.0
    context.variances[0] = context.variances[1] = context.variances[2] = 0.0


@inlined
def _order_flow(memory: Record) -> float:
    """The size that joined the bids or left the asks with this event, mostly at the best."""
    ask, bid = memory.ask, memory.bid
    best = bid.added[BEST] - bid.removed[BEST] - ask.added[BEST] + ask.removed[BEST]
    near = bid.added[NEAR] - bid.removed[NEAR] - ask.added[NEAR] + ask.removed[NEAR]
    return float(best + 0.5 * near)


@inlined
def _follow_silence(context: Record, seconds: float) -> None:
    context.silent_events += 1
    context.silent_seconds += seconds
    overdue = context.silent_events > _SILENT_GAPS * max(context.usual_silence, 3.0)
    if context.trade_flow == FLOWING and overdue and context.silent_seconds > _SILENT_SECONDS:
        context.trade_flow = STOPPED


@inlined
def _follow_sums(context: Record, left: Fading, move: float, flow: float) -> None:
    traded = bounded(context.unread, 100.0)
    context.unread = 0.0
    for scale in range(4):
        context.sums[_RETURNS + scale] = _faded(context.sums[_RETURNS + scale], left[scale]) + move
        context.sums[_TRADED + scale] = _faded(context.sums[_TRADED + scale], left[scale]) + traded
    for scale in range(3):
        context.sums[_FLOWS + scale] = _faded(context.sums[_FLOWS + scale], left[scale]) + flow
    context.sums[_TRADED_1_EVENT] = traded
    context.sums[_TRADED_10_EVENTS] = _faded(context.sums[_TRADED_10_EVENTS], 0.9) + traded


@inlined
def _follow_pace(context: Record, left: Fading, move: float) -> None:
    context.counts[0] = left[0] * context.counts[0] + 1
    context.counts[1] = left[2] * context.counts[1] + 1
    context.variances[0] = _faded(context.variances[0], left[1]) + move * move
    context.variances[1] = _faded(context.variances[1], left[2]) + move * move
    rate = warming(context.events, 0.001)
    context.variances[2] = _faded(context.variances[2], 1 - rate) + rate * move * move
    context.trade_count = _faded(context.trade_count, left[1])


@inlined
def _faded(total: float, left: float) -> float:
    """A sum that has all but gone becomes zero, as arithmetic on tiny numbers is very slow."""
    return total * left if abs(total) > 1e-6 else 0.0


@inlined
def _describe_sums(context: Record, row: Row) -> None:
    rate = np.float32(warming(context.events, 0.0005))
    for place in range(_SUMS):
        total = context.sums[place]
        square = total * total + np.float32(1e-3)
        context.squares[place] += rate * (square - context.squares[place])
        row[WIDTH + place] = total / np.sqrt(context.squares[place])


@inlined
def _describe_pace(context: Record, seconds: float, row: Row) -> None:
    """How fast events come and the mid moves, which relates a horizon to a number of events."""
    row[Context.GAP] = 0.3 * log(seconds + 1e-4) + 0.6
    row[Context.EVENTS_300MS] = 0.7 * log(context.counts[0]) - 0.7
    row[Context.EVENTS_30S] = 0.5 * log(context.counts[1]) - 2
    row[Context.VARIANCE_3S] = 0.4 * log(context.variances[0] + 0.02) + 0.5
    row[Context.VARIANCE_30S] = 0.4 * log(context.variances[1] + 0.05)
    row[Context.VARIANCE_PER_EVENT] = 0.5 * log(context.variances[2] + 0.002) + 1.5


@inlined
def _describe_quotes(memory: Record, per_unit: float, row: Row) -> None:
    ask, bid = memory.ask, memory.bid
    spread = (ask.price[0] + bid.price[0]) * per_unit
    imbalance = (bid.size[0] - ask.size[0]) / max(bid.size[0] + ask.size[0], 1 / HUGE)
    row[Context.MICRO_PRICE] = 1.5 * imbalance * min(spread, 2.0)
    row[Context.SPREAD] = 1.5 * log(max(spread, 0.0) + 0.1) - 0.3


@inlined
def _describe_trades(context: Record, per_unit: float, row: Row) -> None:
    if context.trade_flow == FLOWING:
        row[Context.TRADE_SIDE] = context.trade_side
        row[Context.TRADE_DISTANCE] = (context.trade_price - context.mid) * per_unit
        row[Context.TRADE_RATE] = 0.5 + 0.5 * log(1 + context.trade_count)
        return
    for column in range(WIDTH + _TRADED, WIDTH + _SUMS):
        row[column] = 0
    row[Context.TRADE_SIDE] = row[Context.TRADE_DISTANCE] = row[Context.TRADE_RATE] = 0
