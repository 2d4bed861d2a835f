"""The 40 features that describe each event of the window, from its book and those before it.

The features do not depend on a market's currency or lot: prices are measured in a running `unit`
or in basis points, and sizes against running means. A `rate` is the weight of the newest event in
a running mean. Gains and offsets only bring each feature near -1 to 1.

Stored models depend on every number here, so a new input belongs in `adapters.context`.
"""

from typing import NamedTuple

import numpy as np

from adapters.compiling import inlined
from adapters.numerics import (
    HUGE,
    Floats,
    Record,
    Row,
    bounded,
    log,
    soft,
    squared,
    squash,
    warming,
)
from adapters.spec import WIDTH


class _Features(NamedTuple):
    """The column of each feature. Swapping bids and asks negates those before STILLNESS."""

    MOVE: int = 0
    FAST_DRIFT: int = 1
    SLOW_DRIFT: int = 2
    LAST_MOVE: int = 3
    LAST_MOVES: int = 4
    RANGE_IN: int = 5
    RANGE_OUT: int = 6
    BEST_IMBALANCE: int = 7
    CLOSE_IMBALANCE: int = 8
    DEPTH_IMBALANCE: int = 9
    MEAN_IMBALANCE: int = 10
    SLOPE_IMBALANCE: int = 11
    COST_IMBALANCE: int = 12
    FAIR_DISTANCE: int = 13
    ADDED_IMBALANCE: int = 14
    REMOVED_IMBALANCE: int = 15
    DEEP_REMOVED_IMBALANCE: int = 16
    GROWN_IMBALANCE: int = 17
    MEAN_ADDED_BEST: int = 18
    MEAN_ADDED_NEAR: int = 19
    MEAN_REMOVED_BEST: int = 20
    MEAN_REMOVED_NEAR: int = 21
    DEEP_FLOW: int = 22
    NET_FLOW: int = 23
    # From here on, swapping bids and asks changes nothing.
    STILLNESS: int = 24
    FAST_MOVE_RATE: int = 25
    SLOW_MOVE_RATE: int = 26
    VOLATILITY: int = 27
    RANGE_WIDTH: int = 28
    SPREAD_CHANGE: int = 29
    BEST_SIZE: int = 30
    CLOSE_SIZE: int = 31
    DEPTH: int = 32
    LARGE_COST: int = 33
    ADDED_BEST: int = 34
    REMOVED_BEST: int = 35
    REMOVED_NEAR: int = 36
    REMOVED_DEEP: int = 37
    ADDED_NEAR: int = 38
    ADDED_DEEP: int = 39


Feature = _Features()  # an enum cannot index an array before numba 0.68
DEPTH = 10
BEST, NEAR, DEEP = range(3)  # bands of levels: 1, 2-3 and 4-10
SMALL, MEDIUM, LARGE = range(3)  # orders
_BAND = np.array([BEST, NEAR, NEAR, *[DEEP] * 7], np.uint64)
_WEIGHT = 0.7 ** np.arange(DEPTH)  # of each level in the net flow

_SIDE = np.dtype(
    [
        # A bid is negated, so that on both sides a higher price is further away.
        ("price", np.float64, DEPTH),
        ("size", np.float64, DEPTH),
        ("old_price", np.float64, DEPTH),
        ("old_size", np.float64, DEPTH),
        ("cost", np.float64, 3),  # by the size of an order
        ("added", np.float64, 3),  # by band, since the event before, from 0 to 1
        ("removed", np.float64, 3),
        ("mean_added", np.float64, 3),
        ("mean_removed", np.float64, 3),
        ("grown", np.float64),  # the number of levels behind the best that gained size
        ("furthest", np.float64),  # the best price's recent extremes, which fade towards it
        ("nearest", np.float64),
    ]
)
_SCALES = ("events", "mid", "unit", "size", "best_size", "adrift")
_MOVES = (
    "fast_drift",
    "slow_drift",
    "last_move",
    "last_moves",
    "still",
    "fast_rate",
    "slow_rate",
    "volatility",
)
_MEANS = ("fair", "spread", "imbalance", "deep_flow", "net_flow")
FEATURE_MEMORY = np.dtype(
    [("ask", _SIDE), ("bid", _SIDE), *[(name, np.float64) for name in _SCALES + _MOVES + _MEANS]]
)


@inlined
def on_book(memory: Record, book: Floats, fresh: bool, row: Row) -> None:
    """Move a symbol's FEATURE_MEMORY on by one book (40,), and write its features to `row[:40]`."""
    mid = (book[0] + book[2]) / 2
    # Nothing from before a halving or doubling of the price still applies.
    if fresh or not mid / 2 < memory.mid < 2 * mid:
        _start(memory, book)
    _read(memory, book)
    _follow_scales(memory)
    _describe_moves(memory, mid, row)
    _describe_quotes(memory, row)
    _describe_depth(memory, row)
    _describe_flow(memory, row)
    squash(row, 0, WIDTH)


@inlined
def _start(memory: Record, book: Floats) -> None:
    """Forget the past, as if this book had also been the one before."""
    _read(memory, book)
    memory.mid = (book[0] + book[2]) / 2
    memory.events = memory.unit = memory.size = memory.best_size = memory.adrift = 0.0
    memory.fast_drift = memory.slow_drift = memory.last_move = memory.last_moves = 0.0
    memory.still = memory.fast_rate = memory.slow_rate = memory.volatility = 0.0
    memory.fair = memory.spread = memory.imbalance = memory.deep_flow = memory.net_flow = 0.0
    for side in (memory.ask, memory.bid):
        side.furthest = side.nearest = side.price[0]
        for band in range(3):
            side.mean_added[band] = side.mean_removed[band] = 0.0


@inlined
def _read(memory: Record, book: Floats) -> None:
    _read_side(memory.ask, book, 0, 1.0)
    _read_side(memory.bid, book, 2, -1.0)


@inlined
def _read_side(side: Record, book: Floats, column: int, sign: float) -> None:
    """Copy one side of a book. An absent level gets the price of the one before, and no size."""
    last = book[column]
    for level in range(DEPTH):
        side.old_price[level] = side.price[level]
        side.old_size[level] = side.size[level]
        price = book[4 * level + column]
        size = book[4 * level + column + 1]
        present = abs(price) < HUGE
        last = price if present else last
        side.price[level] = sign * last
        side.size[level] = size if present & (size > 0) & (size < HUGE) else 0.0


@inlined
def _follow_scales(memory: Record) -> None:
    """Follow the typical size, and the unit of price.

    The unit is the mean of the spread, the gap between levels and the cost of a medium order.
    """
    ask, bid = memory.ask, memory.bid
    memory.events += 1
    rate = warming(memory.events, 0.002)
    size = (_depth(ask, 3) + _depth(bid, 3)) / 6
    memory.size = _scale(memory.size, size, rate)
    memory.best_size = _scale(memory.best_size, (ask.size[0] + bid.size[0]) / 2, rate)
    for side in (ask, bid):
        _price_orders(side, max(memory.size, 1 / HUGE))
    spread = ask.price[0] + bid.price[0]
    gap = (ask.price[4] + bid.price[4] - spread) / 8
    cost = (ask.cost[MEDIUM] + bid.cost[MEDIUM]) / 2
    unit = (abs(spread) + abs(gap) + abs(cost)) / 3
    memory.unit = _scale(memory.unit, unit, rate)
    memory.adrift = memory.adrift + 1 if memory.size > 500 * size or memory.unit > 500 * unit else 0
    # Scales that began with a freak book would take thousands of events to come down.
    if memory.adrift > 20:
        memory.events = 0


@inlined
def _describe_moves(memory: Record, mid: float, row: Row) -> None:
    """Which way the mid has gone, and how often and how far it moves."""
    moved = abs(mid - memory.mid) > 1e-12 * mid
    move = mid - memory.mid if moved else 0.0
    bps = bounded(1e4 * move / mid, 1e3)
    direction = np.sign(move)
    memory.mid = mid
    memory.fast_drift = 0.75 * (memory.fast_drift + bps)  # the mid less its own running mean
    memory.slow_drift = 0.992 * (memory.slow_drift + bps)
    memory.last_move += moved * (direction - memory.last_move)
    memory.last_moves += moved * 0.4 * (direction - memory.last_moves)
    memory.still = 0.0 if moved else memory.still + 1
    memory.fast_rate += warming(memory.events, 0.12) * (moved - memory.fast_rate)
    memory.slow_rate += warming(memory.events, 0.004) * (moved - memory.slow_rate)
    memory.volatility += warming(memory.events, 0.003) * (abs(bps) - memory.volatility)
    row[Feature.MOVE] = bps
    row[Feature.FAST_DRIFT] = 1.5 * soft(memory.fast_drift, 0.5)
    row[Feature.SLOW_DRIFT] = (
        0.08 * memory.slow_drift / (memory.volatility / np.sqrt(memory.slow_rate + 0.001) + 0.01)
    )
    row[Feature.LAST_MOVE] = memory.last_move
    row[Feature.LAST_MOVES] = 2 * memory.last_moves
    row[Feature.STILLNESS] = log(memory.still + 1) - 1
    row[Feature.FAST_MOVE_RATE] = log(memory.fast_rate + 0.02) + 1.5
    row[Feature.SLOW_MOVE_RATE] = log(memory.slow_rate + 0.02) + 1.5
    row[Feature.VOLATILITY] = log(memory.volatility + 0.005) / 2 + 0.5


@inlined
def _describe_quotes(memory: Record, row: Row) -> None:
    """Where the best prices are within their recent range, and the spread against its mean."""
    ask, bid = memory.ask, memory.bid
    per_unit = 1 / memory.unit
    ask_in, ask_out = _follow_range(ask)
    bid_in, bid_out = _follow_range(bid)
    spread = ask.price[0] + bid.price[0]
    memory.spread += warming(memory.events, 0.05) * (spread - memory.spread)
    row[Feature.RANGE_IN] = 1.5 * (bid_in - ask_in) * per_unit
    row[Feature.RANGE_OUT] = 1.5 * (bid_out - ask_out) * per_unit
    row[Feature.RANGE_WIDTH] = 0.75 * (bid_out + ask_out) * per_unit - 0.7
    row[Feature.SPREAD_CHANGE] = 2 * (spread - memory.spread) * per_unit


@inlined
def _follow_range(side: Record) -> tuple[float, float]:
    """How far the best price has come in from its furthest, and gone out from its nearest."""
    best = side.price[0]
    side.furthest = max(best, side.furthest + 0.1 * (best - side.furthest))
    side.nearest = min(best, side.nearest + 0.1 * (best - side.nearest))
    return side.furthest - best, best - side.nearest


@inlined
def _describe_depth(memory: Record, row: Row) -> None:
    """How much rests on each side, and what it would cost to trade through it."""
    ask, bid = memory.ask, memory.bid
    per_unit = 1 / memory.unit
    size = max(memory.size, 1 / HUGE)
    best_size = max(memory.best_size, 1 / HUGE)
    row[Feature.BEST_IMBALANCE], row[Feature.BEST_SIZE] = _compare(
        bid.size[0] / best_size + 0.1, ask.size[0] / best_size + 0.1
    )
    bids = _close_size(bid, -memory.mid, per_unit)
    asks = _close_size(ask, memory.mid, per_unit)
    row[Feature.CLOSE_IMBALANCE], row[Feature.CLOSE_SIZE] = _compare(
        1.6 * bids / size + 0.03, 1.6 * asks / size + 0.03
    )
    imbalance, depth = _compare(
        _depth(bid, 5) / (5 * size) + 0.02, _depth(ask, 5) / (5 * size) + 0.02
    )
    memory.imbalance += 0.02 * (imbalance - memory.imbalance)
    row[Feature.DEPTH_IMBALANCE] = 1.5 * imbalance
    row[Feature.MEAN_IMBALANCE] = 3 * memory.imbalance
    row[Feature.DEPTH] = 1.5 * depth
    row[Feature.SLOPE_IMBALANCE] = (
        0.5 * (bid.price[4] - bid.price[0] - ask.price[4] + ask.price[0]) * per_unit
    )
    memory.fair += warming(memory.events, 0.1) * (
        memory.mid + (ask.cost[MEDIUM] - bid.cost[MEDIUM]) / 2 - memory.fair
    )
    row[Feature.COST_IMBALANCE] = 2 * (bid.cost[SMALL] - ask.cost[SMALL]) * per_unit
    row[Feature.FAIR_DISTANCE] = 3 * (memory.mid - memory.fair) * per_unit
    row[Feature.LARGE_COST] = (bid.cost[LARGE] + ask.cost[LARGE]) * per_unit - 3


@inlined
def _depth(side: Record, levels: int) -> float:
    total = 0.0
    for level in range(levels):
        total += side.size[level]
    return total


@inlined
def _close_size(side: Record, mid: float, per_unit: float) -> float:
    """Sizes, weighted by their closeness to the mid."""
    total = 0.0
    for level in range(DEPTH):
        distance = (side.price[level] - mid) * per_unit
        total += side.size[level] / squared(1 + squared(distance))
    return total


@inlined
def _price_orders(side: Record, size: float) -> None:
    """How far from the best price an order of 1, 3 and 8 times `size` would fill on average."""
    small = medium = large = filled = 0.0
    per_size = 1 / size
    for level in range(DEPTH - 1):
        filled += side.size[level] * per_size
        gap = side.price[level + 1] - side.price[level]
        small += gap * max(1 - filled, 0.0)
        medium += gap * max(3 - filled, 0.0)
        large += gap * max(8 - filled, 0.0)
    side.cost[SMALL] = small
    side.cost[MEDIUM] = medium / 3
    side.cost[LARGE] = large / 8


@inlined
def _describe_flow(memory: Record, row: Row) -> None:
    """The size that came and went since the event before, and its running means."""
    ask, bid = memory.ask, memory.bid
    size = max(memory.size, 1 / HUGE)
    net = _follow_flow(bid, size) - _follow_flow(ask, size)
    memory.net_flow += 0.02 * (soft(net, size / 2) - memory.net_flow)
    memory.deep_flow += 0.02 * (bid.added[DEEP] - ask.added[DEEP] - memory.deep_flow)
    row[Feature.ADDED_IMBALANCE] = 3 * (bid.added[BEST] - ask.added[BEST])
    row[Feature.REMOVED_IMBALANCE] = 3 * (bid.removed[BEST] - ask.removed[BEST])
    row[Feature.DEEP_REMOVED_IMBALANCE] = 3 * (bid.removed[DEEP] - ask.removed[DEEP])
    row[Feature.GROWN_IMBALANCE] = bid.grown - ask.grown
    row[Feature.MEAN_ADDED_BEST] = 7 * (bid.mean_added[BEST] - ask.mean_added[BEST])
    row[Feature.MEAN_ADDED_NEAR] = 7 * (bid.mean_added[NEAR] - ask.mean_added[NEAR])
    row[Feature.MEAN_REMOVED_BEST] = 7 * (bid.mean_removed[BEST] - ask.mean_removed[BEST])
    row[Feature.MEAN_REMOVED_NEAR] = 7 * (bid.mean_removed[NEAR] - ask.mean_removed[NEAR])
    row[Feature.DEEP_FLOW] = 14 * memory.deep_flow
    row[Feature.NET_FLOW] = 18 * memory.net_flow
    row[Feature.ADDED_BEST] = 1.5 * (bid.added[BEST] + ask.added[BEST]) - 0.6
    row[Feature.REMOVED_BEST] = 1.5 * (bid.removed[BEST] + ask.removed[BEST]) - 0.6
    row[Feature.REMOVED_NEAR] = 1.5 * (bid.removed[NEAR] + ask.removed[NEAR]) - 0.6
    row[Feature.REMOVED_DEEP] = 1.5 * (bid.removed[DEEP] + ask.removed[DEEP]) - 0.6
    row[Feature.ADDED_NEAR] = 3.5 * (bid.mean_added[NEAR] + ask.mean_added[NEAR]) - 1
    row[Feature.ADDED_DEEP] = 3.5 * (bid.mean_added[DEEP] + ask.mean_added[DEEP]) - 1


@inlined
def _follow_flow(side: Record, size: float) -> float:
    """Follow the size added and removed on one side, and return the net flow.

    The two books are matched by price, so that levels which only changed rank show no flow.
    """
    for band in range(3):
        side.added[band] = side.removed[band] = 0.0
    new = old = np.uint64(0)
    grown = 0
    net = 0.0
    while new < DEPTH and old < DEPTH:  # without branches, since no processor could guess them
        price, size_now = side.price[new], side.size[new]
        old_price, old_size = side.old_price[old], side.old_size[old]
        in_new = price <= old_price
        in_old = price >= old_price
        change = in_new * size_now - in_old * old_size
        gained = max(change, 0.0)
        lost = gained - change
        side.added[_BAND[new]] += gained
        side.removed[_BAND[old]] += lost
        net += gained * _WEIGHT[new] - lost * _WEIGHT[old]
        grown += (change > 0) & (new > 0)
        new += np.uint64(in_new)
        old += np.uint64(in_old)
    side.grown = grown
    for band in range(3):
        side.added[band] = soft(side.added[band], size / 3)
        side.removed[band] = soft(side.removed[band], size / 3)
        side.mean_added[band] += 0.12 * (side.added[band] - side.mean_added[band])
        side.mean_removed[band] += 0.12 * (side.removed[band] - side.mean_removed[band])
    return net


@inlined
def _scale(mean: float, value: float, rate: float) -> float:
    """A running mean that one outlier cannot carry off."""
    return mean + rate * (min(value, 20 * mean) - mean) if mean > 0 else value


@inlined
def _compare(bids: float, asks: float) -> tuple[float, float]:
    """The difference and the mean of their logarithms."""
    log_bids = log(bids)
    log_asks = log(asks)
    return log_bids - log_asks, (log_bids + log_asks) / 2
