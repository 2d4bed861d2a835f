"""The 24 inputs on clock time, trades and the best queues, given for the newest event only.

The first nine are sums that fade, each against its own running size. None remembers a direction
for more than seconds, as a network would learn slower trends by heart. A trade counts from the
next book on and its own stamp is never read, so a late or wrongly stamped one does no harm.
Without trades, or once they have stopped, the inputs on trades are zero.
"""

from typing import NamedTuple

import numpy as np

from adapters.compiling import inlined
from adapters.features import BEST, MEDIUM, NEAR
from adapters.numerics import HUGE, Record, Row, bounded, fading, rough_log, squash, warming
from adapters.spec import CONTEXT, WIDTH


class _Context(NamedTuple):
    """The column of each input. Swapping bids and asks negates those before THINNER_QUEUE."""

    RETURN_300MS: int = 40
    RETURN_3S: int = 41
    BEST_FLOW_30MS: int = 42
    FLOW_3S: int = 43
    CANCELLED_1S: int = 44  # size that left the best queues without a trade
    TRADED_300MS: int = 45
    TRADED_3S: int = 46
    TRADED_1_EVENT: int = 47
    TRADED_10_EVENTS: int = 48
    TRADE_DISTANCE: int = 49
    MICRO_PRICE: int = 50
    QUEUE_IMBALANCE: int = 51  # unlike the window's, it tells a nearly empty queue from a small one
    SECOND_IMBALANCE: int = 52
    MEDIUM_COST_IMBALANCE: int = 53
    QUOTE_MOVES: int = 54  # the way that each best price last went
    AGE_IMBALANCE: int = 55  # how long each best price has stood
    # From here on, swapping bids and asks changes nothing.
    THINNER_QUEUE: int = 56
    SPREAD: int = 57
    SPREAD_CHANGE_3S: int = 58
    EVENTS_300MS: int = 59
    EVENTS_30S: int = 60
    VARIANCE_30S: int = 61
    VARIANCE_PER_EVENT: int = 62
    TRADE_RECENCY: int = 63


Context = _Context()  # an enum cannot index an array before numba 0.68
TRADE_COLUMNS = [
    column for name, column in Context._asdict().items() if name.startswith(("TRADE", "CANCELLED"))
]
NONE, FLOWING, STOPPED = range(3)  # the states of a feed of trades

_SUMS = Context.TRADE_DISTANCE - WIDTH
# Trades have stopped after this many times the usual number of events between two, and a minute.
_SILENT_GAPS = 30
_SILENT_SECONDS = 60.0

_QUOTE = np.dtype(
    [
        ("seconds", np.float64),  # for which the best price has stood
        ("outwards", np.float64),  # 1 if it last moved away from the mid, -1 if towards it
        ("was_hit", np.int64),  # by a trade since the last book
    ]
)
CONTEXT_MEMORY = np.dtype(
    [
        ("last_ns", np.int64),
        ("mid", np.float64),
        ("events", np.float64),  # of this run
        ("sums", np.float32, _SUMS),  # the signed sums, in the order of their columns
        ("squares", np.float32, _SUMS),  # the running mean of each one's square
        ("ask", _QUOTE),
        ("bid", _QUOTE),
        ("spread", np.float64),  # its mean over 3 s
        ("counts", np.float64, 2),  # events, faded over 0.3 and 30 s
        ("variances", np.float64, 2),  # squared moves in units: faded over 30 s, and their mean
        ("trade_flow", np.int64),  # NONE, FLOWING or STOPPED
        ("trades", np.float64),  # ever
        ("root_size", np.float64),  # the running mean of a trade's root size
        ("sized", np.float64),  # the trades in that mean
        ("unread", np.float64),  # signed root sizes since the last book, against that mean
        ("trade_price", np.float64),
        ("silent_events", np.float64),  # since the last trade
        ("silent_seconds", np.float64),
        ("usual_silence", np.float64),  # events between two trades that have a book between them
    ]
)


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
    context.ask.was_hit |= side > 0
    context.bid.was_hit |= side < 0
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
    _follow_sums(context, memory, seconds, move)
    _describe_sums(context, row)
    _describe_pace(context, seconds, move, row)
    _describe_queues(memory, per_unit, row)
    _describe_quotes(context, memory, seconds, per_unit, row)
    _describe_trades(context, per_unit, row)
    squash(row, WIDTH, WIDTH + CONTEXT)


@inlined
def _start(context: Record, memory: Record, ts_ns: int) -> None:
    """Forget the run before. What is known of the feed of trades stays."""
    context.last_ns = ts_ns
    context.mid = context.trade_price = memory.mid
    context.spread = _spread(memory)
    context.events = context.unread = 0.0
    for place in range(_SUMS):
        context.sums[place] = context.squares[place] = 0
    for quote in (context.ask, context.bid):
        quote.seconds = quote.outwards = 0.0
    context.counts[0] = context.counts[1] = 0.0
    context.variances[0] = context.variances[1] = 0.0


@inlined
def _spread(memory: Record) -> float:
    return float(memory.ask.price[0] + memory.bid.price[0])  # a bid is negated there


@inlined
def _follow_silence(context: Record, seconds: float) -> None:
    context.silent_events += 1
    context.silent_seconds += seconds
    overdue = context.silent_events > _SILENT_GAPS * max(context.usual_silence, 3.0)
    if context.trade_flow == FLOWING and overdue and context.silent_seconds > _SILENT_SECONDS:
        context.trade_flow = STOPPED


@inlined
def _follow_sums(context: Record, memory: Record, seconds: float, move: float) -> None:
    ask, bid = memory.ask, memory.bid
    # Order flow is the size that joined the bids or left the asks with this event.
    best_flow = bid.added[BEST] - bid.removed[BEST] - ask.added[BEST] + ask.removed[BEST]
    near_flow = bid.added[NEAR] - bid.removed[NEAR] - ask.added[NEAR] + ask.removed[NEAR]
    asks_cancelled = 0.0 if context.ask.was_hit else ask.removed[BEST]
    bids_cancelled = 0.0 if context.bid.was_hit else bid.removed[BEST]
    traded = bounded(context.unread, 100.0)
    context.unread = 0.0
    context.ask.was_hit = context.bid.was_hit = 0
    left_300ms = fading(seconds * (1 / 0.3))
    left_3s = fading(seconds * (1 / 3))
    _add(context, Context.RETURN_300MS, left_300ms, move)
    _add(context, Context.RETURN_3S, left_3s, move)
    _add(context, Context.BEST_FLOW_30MS, fading(seconds * (1 / 0.03)), best_flow)
    _add(context, Context.FLOW_3S, left_3s, best_flow + 0.5 * near_flow)
    _add(context, Context.CANCELLED_1S, fading(seconds), asks_cancelled - bids_cancelled)
    _add(context, Context.TRADED_300MS, left_300ms, traded)
    _add(context, Context.TRADED_3S, left_3s, traded)
    _add(context, Context.TRADED_1_EVENT, 0.0, traded)
    _add(context, Context.TRADED_10_EVENTS, 0.9, traded)


@inlined
def _add(context: Record, column: int, left: float, value: float) -> None:
    context.sums[column - WIDTH] = _faded(context.sums[column - WIDTH], left) + value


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
def _describe_pace(context: Record, seconds: float, move: float, row: Row) -> None:
    """How fast events come and the mid moves, which relates a horizon to a number of events."""
    left_30s = fading(seconds * (1 / 30))
    rate = warming(context.events, 0.001)
    context.counts[0] = fading(seconds * (1 / 0.3)) * context.counts[0] + 1
    context.counts[1] = left_30s * context.counts[1] + 1
    context.variances[0] = _faded(context.variances[0], left_30s) + move * move
    context.variances[1] = _faded(context.variances[1], 1 - rate) + rate * move * move
    row[Context.EVENTS_300MS] = 0.7 * rough_log(context.counts[0]) - 0.7
    row[Context.EVENTS_30S] = 0.5 * rough_log(context.counts[1]) - 2
    row[Context.VARIANCE_30S] = 0.4 * rough_log(context.variances[0] + 0.05)
    row[Context.VARIANCE_PER_EVENT] = 0.5 * rough_log(context.variances[1] + 0.002) + 1.5


@inlined
def _describe_queues(memory: Record, per_unit: float, row: Row) -> None:
    """Which side is about to give way, and what lies behind it."""
    ask, bid = memory.ask, memory.bid
    per_size = 1 / max(memory.best_size, 1 / HUGE)
    bids = rough_log(bid.size[0] * per_size + 0.002)
    asks = rough_log(ask.size[0] * per_size + 0.002)
    second_bids = rough_log(bid.size[1] * per_size + 0.05)
    second_asks = rough_log(ask.size[1] * per_size + 0.05)
    imbalance = (bid.size[0] - ask.size[0]) / max(bid.size[0] + ask.size[0], 1 / HUGE)
    row[Context.MICRO_PRICE] = 1.5 * imbalance * min(_spread(memory) * per_unit, 2.0)
    row[Context.QUEUE_IMBALANCE] = 0.5 * (bids - asks)
    row[Context.THINNER_QUEUE] = 0.6 * min(bids, asks) + 0.7
    row[Context.SECOND_IMBALANCE] = 0.7 * (second_bids - second_asks)
    row[Context.MEDIUM_COST_IMBALANCE] = (ask.cost[MEDIUM] - bid.cost[MEDIUM]) * per_unit


@inlined
def _describe_quotes(
    context: Record, memory: Record, seconds: float, per_unit: float, row: Row
) -> None:
    """What the best prices have lately done."""
    for quote, side in ((context.ask, memory.ask), (context.bid, memory.bid)):
        change = side.price[0] - side.old_price[0]
        quote.seconds = 0.0 if change else quote.seconds + seconds
        quote.outwards = np.sign(change) if change else quote.outwards
    ages = rough_log(context.bid.seconds + 0.01) - rough_log(context.ask.seconds + 0.01)
    spread = _spread(memory)
    # The mean is of the spread that stood over the gap, which is the last book's.
    stood = memory.ask.old_price[0] + memory.bid.old_price[0]
    context.spread = stood + (context.spread - stood) * fading(seconds * (1 / 3))
    row[Context.QUOTE_MOVES] = 0.7 * (context.ask.outwards - context.bid.outwards)
    row[Context.AGE_IMBALANCE] = 0.3 * ages
    row[Context.SPREAD] = 1.5 * rough_log(max(spread * per_unit, 0.0) + 0.1) - 0.3
    row[Context.SPREAD_CHANGE_3S] = 2 * (spread - context.spread) * per_unit


@inlined
def _describe_trades(context: Record, per_unit: float, row: Row) -> None:
    if context.trade_flow == FLOWING:
        row[Context.TRADE_DISTANCE] = (context.trade_price - context.mid) * per_unit
        row[Context.TRADE_RECENCY] = max(1.2 - 0.2 * rough_log(context.silent_seconds + 0.01), 0.1)
        return
    for column in range(Context.CANCELLED_1S, Context.MICRO_PRICE):
        row[column] = 0
    row[Context.TRADE_RECENCY] = 0
