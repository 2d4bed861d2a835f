"""The one definition of the network's input: 40 causal values per event, the same in serving and in training.

The features do not depend on a market's currency or lot: prices are measured in a running `unit` or in basis points,
and sizes against running means. Swapping bids and asks negates the first 24 and leaves the other 16 as they are.
A `rate` is the weight of the newest event in a running mean. Gains and offsets only bring each feature near -1 to 1.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from adapters.history import History
from adapters.model import Model
from adapters.spec import WIDTH

Floats = NDArray[np.float64]
Inputs = NDArray[np.float32]  # (events, 40)
Record = Any  # of one of the two types below

ODD = 24
MIRROR = np.where(np.arange(WIDTH) < ODD, -1, 1).astype(
    np.float32
)  # what swapping bids and asks does to features

DEPTH = 10
BEST, NEAR, DEEP = range(3)  # bands of levels: 1, 2-3 and 4-10
SMALL, MEDIUM, LARGE = range(3)  # orders
_BAND = np.array([BEST, NEAR, NEAR, *[DEEP] * 7])
_WEIGHT = 0.7 ** np.arange(DEPTH)  # of each level in the net flow
LIMIT = 50.0  # of a z-score, and of a feature before it is squashed
HUGE = 1e30  # no real price or size; sums and products below it cannot overflow

_SIDE = np.dtype(
    [
        (
            "price",
            np.float64,
            DEPTH,
        ),  # a bid is negated, so that on both sides a higher price is further away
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
_MEMORY = np.dtype(
    [("ask", _SIDE), ("bid", _SIDE), *[(name, np.float64) for name in _SCALES + _MOVES + _MEANS]]
)


def new_state(slots: int) -> Floats:
    """(slots, K): what the features remember of each symbol."""
    return np.zeros((slots, _MEMORY.itemsize // 8))


def z_score(base: Model) -> Floats:
    """(2, 40) the mean and the scale of a "book" input. Features have no rows here."""
    names = ("input.mean", "input.scale") if base.spec.input == "book" else ()
    return np.array([base.weights[name] for name in names], np.float64).reshape(-1, WIDTH)


def inputs_of(base: Model, history: History) -> Inputs:
    """The inputs of a whole history."""
    return step(
        z_score(base), new_state(1), np.zeros(len(history), np.int32), history.fresh, history.levels
    )


compiled = njit(cache=True, error_model="numpy", forceinline=True)


@njit(cache=True, error_model="numpy")
def step(
    z_score: Floats,
    state: Floats,
    slot: NDArray[np.int32],
    fresh: NDArray[np.bool_],
    levels: Floats,
) -> Inputs:
    """The inputs of the next events, of any mix of symbols. `state` moves on; a `fresh` event starts its slot anew."""
    out = np.empty((len(slot), WIDTH), np.float32)
    if len(z_score):
        for event in range(len(levels)):
            for column in range(WIDTH):  # an absent level counts as the mean
                out[event, column] = _bounded(
                    (levels[event, column] - z_score[0, column]) / z_score[1, column], LIMIT
                )
        return out
    memories = state.view(_MEMORY)
    for event in range(len(slot)):
        memory, book, row = memories[slot[event], 0], levels[event], out[event]
        mid = (book[0] + book[2]) / 2
        if (
            fresh[event] or not mid / 2 < memory.mid < 2 * mid
        ):  # nothing from before such a jump still applies
            state[slot[event]] = 0
            _start(memory, book)
        _read(memory, book)
        _follow_scales(memory)
        _describe_moves(memory, mid, row)
        _describe_quotes(memory, row)
        _describe_depth(memory, row)
        _describe_flow(memory, row)
    _squash(out.reshape(-1))
    return out


@compiled
def _start(memory: Record, book: Floats) -> None:
    """As if this book had also been the one before."""
    _read(memory, book)
    memory.mid = (book[0] + book[2]) / 2
    for side in (memory.ask, memory.bid):
        side.furthest = side.nearest = side.price[0]


@compiled
def _read(memory: Record, book: Floats) -> None:
    _read_side(memory.ask, book, 0, 1.0)
    _read_side(memory.bid, book, 2, -1.0)


@compiled
def _read_side(side: Record, book: Floats, column: int, sign: float) -> None:
    """An absent level has the price of the one before it, and no size."""
    last = book[column]
    for level in range(DEPTH):
        side.old_price[level], side.old_size[level] = side.price[level], side.size[level]
        price, size = book[4 * level + column], book[4 * level + column + 1]
        present = abs(price) < HUGE
        last = price if present else last
        side.price[level] = sign * last
        side.size[level] = size if present & (size > 0) & (size < HUGE) else 0.0


@compiled
def _follow_scales(memory: Record) -> None:
    """The unit of price is the mean of the spread, the gap between levels and the cost of a medium order."""
    ask, bid = memory.ask, memory.bid
    memory.events += 1
    rate = _warming(memory, 0.002)
    size = (_depth(ask, 3) + _depth(bid, 3)) / 6
    memory.size = _scale(memory.size, size, rate)
    memory.best_size = _scale(memory.best_size, (ask.size[0] + bid.size[0]) / 2, rate)
    for side in (ask, bid):
        _price_orders(side, max(memory.size, 1 / HUGE))
    spread = ask.price[0] + bid.price[0]
    gap, cost = (
        (ask.price[4] + bid.price[4] - spread) / 8,
        (ask.cost[MEDIUM] + bid.cost[MEDIUM]) / 2,
    )
    unit = (abs(spread) + abs(gap) + abs(cost)) / 3
    memory.unit = _scale(memory.unit, unit, rate)
    memory.adrift = memory.adrift + 1 if memory.size > 500 * size or memory.unit > 500 * unit else 0
    if (
        memory.adrift > 20
    ):  # scales that began with a freak book would take thousands of events to come down
        memory.events = 0


@compiled
def _describe_moves(memory: Record, mid: float, row: Inputs) -> None:
    """Which way the mid has gone, and how often and how far it moves."""
    moved = abs(mid - memory.mid) > 1e-12 * mid
    move = mid - memory.mid if moved else 0.0
    bps, direction = _bounded(1e4 * move / mid, 1e3), np.sign(move)
    memory.mid = mid
    memory.fast_drift = 0.75 * (memory.fast_drift + bps)  # the mid less its own running mean
    memory.slow_drift = 0.992 * (memory.slow_drift + bps)
    memory.last_move += moved * (direction - memory.last_move)
    memory.last_moves += moved * 0.4 * (direction - memory.last_moves)
    memory.still = 0.0 if moved else memory.still + 1
    memory.fast_rate += _warming(memory, 0.12) * (moved - memory.fast_rate)
    memory.slow_rate += _warming(memory, 0.004) * (moved - memory.slow_rate)
    memory.volatility += _warming(memory, 0.003) * (abs(bps) - memory.volatility)
    row[0] = bps
    row[1] = 1.5 * _soft(memory.fast_drift, 0.5)
    row[2] = (
        0.08 * memory.slow_drift / (memory.volatility / np.sqrt(memory.slow_rate + 0.001) + 0.01)
    )
    row[3] = memory.last_move
    row[4] = 2 * memory.last_moves
    row[24] = _log(memory.still + 1) - 1
    row[25] = _log(memory.fast_rate + 0.02) + 1.5
    row[26] = _log(memory.slow_rate + 0.02) + 1.5
    row[27] = _log(memory.volatility + 0.005) / 2 + 0.5


@compiled
def _describe_quotes(memory: Record, row: Inputs) -> None:
    """Where the best prices are within their recent range, and the spread against its mean."""
    ask, bid, per_unit = memory.ask, memory.bid, 1 / memory.unit
    (ask_in, ask_out), (bid_in, bid_out) = _follow_range(ask), _follow_range(bid)
    spread = ask.price[0] + bid.price[0]
    memory.spread += _warming(memory, 0.05) * (spread - memory.spread)
    row[5] = 1.5 * (bid_in - ask_in) * per_unit
    row[6] = 1.5 * (bid_out - ask_out) * per_unit
    row[28] = 0.75 * (bid_out + ask_out) * per_unit - 0.7
    row[29] = 2 * (spread - memory.spread) * per_unit


@compiled
def _follow_range(side: Record) -> tuple[float, float]:
    """How far the best price has come in from its furthest, and gone out from its nearest."""
    best = side.price[0]
    side.furthest = max(best, side.furthest + 0.1 * (best - side.furthest))
    side.nearest = min(best, side.nearest + 0.1 * (best - side.nearest))
    return side.furthest - best, best - side.nearest


@compiled
def _describe_depth(memory: Record, row: Inputs) -> None:
    """How much rests on each side, and what it would cost to trade through it."""
    ask, bid, per_unit = memory.ask, memory.bid, 1 / memory.unit
    size, best_size = max(memory.size, 1 / HUGE), max(memory.best_size, 1 / HUGE)
    row[7], row[30] = _compare(bid.size[0] / best_size + 0.1, ask.size[0] / best_size + 0.1)
    bids, asks = _close_size(bid, -memory.mid, per_unit), _close_size(ask, memory.mid, per_unit)
    row[8], row[31] = _compare(1.6 * bids / size + 0.03, 1.6 * asks / size + 0.03)
    imbalance, depth = _compare(
        _depth(bid, 5) / (5 * size) + 0.02, _depth(ask, 5) / (5 * size) + 0.02
    )
    memory.imbalance += 0.02 * (imbalance - memory.imbalance)
    row[9], row[10], row[32] = 1.5 * imbalance, 3 * memory.imbalance, 1.5 * depth
    row[11] = 0.5 * (bid.price[4] - bid.price[0] - ask.price[4] + ask.price[0]) * per_unit
    memory.fair += _warming(memory, 0.1) * (
        memory.mid + (ask.cost[MEDIUM] - bid.cost[MEDIUM]) / 2 - memory.fair
    )
    row[12] = 2 * (bid.cost[SMALL] - ask.cost[SMALL]) * per_unit
    row[13] = 3 * (memory.mid - memory.fair) * per_unit
    row[33] = (bid.cost[LARGE] + ask.cost[LARGE]) * per_unit - 3


@compiled
def _depth(side: Record, levels: int) -> float:
    total = 0.0
    for level in range(levels):
        total += side.size[level]
    return total


@compiled
def _close_size(side: Record, mid: float, per_unit: float) -> float:
    """Sizes, weighted by their closeness to the mid."""
    total = 0.0
    for level in range(DEPTH):
        total += side.size[level] / (1 + ((side.price[level] - mid) * per_unit) ** 2) ** 2
    return total


@compiled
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
    side.cost[SMALL], side.cost[MEDIUM], side.cost[LARGE] = small, medium / 3, large / 8


@compiled
def _describe_flow(memory: Record, row: Inputs) -> None:
    """The size that came and went since the event before, and its running means."""
    ask, bid, size = memory.ask, memory.bid, max(memory.size, 1 / HUGE)
    net = _follow_flow(bid, size) - _follow_flow(ask, size)
    memory.net_flow += 0.02 * (_soft(net, size / 2) - memory.net_flow)
    memory.deep_flow += 0.02 * (bid.added[DEEP] - ask.added[DEEP] - memory.deep_flow)
    row[14] = 3 * (bid.added[BEST] - ask.added[BEST])
    row[15] = 3 * (bid.removed[BEST] - ask.removed[BEST])
    row[16] = 3 * (bid.removed[DEEP] - ask.removed[DEEP])
    row[17] = bid.grown - ask.grown
    for band in (BEST, NEAR):
        row[18 + band] = 7 * (bid.mean_added[band] - ask.mean_added[band])
        row[20 + band] = 7 * (bid.mean_removed[band] - ask.mean_removed[band])
    row[22], row[23] = 14 * memory.deep_flow, 18 * memory.net_flow
    row[34] = 1.5 * (bid.added[BEST] + ask.added[BEST]) - 0.6
    for band in (BEST, NEAR, DEEP):
        row[35 + band] = 1.5 * (bid.removed[band] + ask.removed[band]) - 0.6
    for band in (NEAR, DEEP):
        row[37 + band] = 3.5 * (bid.mean_added[band] + ask.mean_added[band]) - 1


@compiled
def _follow_flow(side: Record, size: float) -> float:
    """Match the two books by price, so that levels which only changed rank show no flow. Returns the net flow."""
    for band in range(3):
        side.added[band] = side.removed[band] = 0.0
    new = old = grown = 0
    net = 0.0
    while new < DEPTH and old < DEPTH:
        in_new, in_old = (
            not side.price[new] > side.old_price[old],
            not side.price[new] < side.old_price[old],
        )
        change = (side.size[new] if in_new else 0.0) - (side.old_size[old] if in_old else 0.0)
        if change > 0:
            side.added[_BAND[new]] += change
            net += change * _WEIGHT[new]
            grown += new > 0
        elif change < 0:
            side.removed[_BAND[old]] -= change
            net += change * _WEIGHT[old]
        new += in_new
        old += in_old
    side.grown = grown
    for band in range(3):
        side.added[band], side.removed[band] = (
            _soft(side.added[band], size / 3),
            _soft(side.removed[band], size / 3),
        )
        side.mean_added[band] += 0.12 * (side.added[band] - side.mean_added[band])
        side.mean_removed[band] += 0.12 * (side.removed[band] - side.mean_removed[band])
    return net


@compiled
def _squash(values: Inputs) -> None:
    """Linear near zero and within ±2.5, so that a strange market cannot take a network far from what it knows."""
    for index in range(len(values)):
        value = np.float32(_bounded(values[index], LIMIT))
        values[index] = value / np.sqrt(np.float32(1) + np.float32(0.16) * value * value)


@compiled
def _warming(memory: Record, rate: float) -> float:
    """Early in a run, a running mean is the plain mean."""
    return rate if memory.events * rate >= 1 else float(1 / max(memory.events, 1.0))


@compiled
def _scale(mean: float, value: float, rate: float) -> float:
    """A running mean that one outlier cannot carry off."""
    return mean + rate * (min(value, 20 * mean) - mean) if mean > 0 else value


@compiled
def _compare(bids: float, asks: float) -> tuple[float, float]:
    """The difference and the mean of their logarithms."""
    bids, asks = _log(bids), _log(asks)
    return bids - asks, (bids + asks) / 2


@compiled
def _log(value: float) -> float:
    return float(np.log(np.float32(value)))


@compiled
def _soft(value: float, half: float) -> float:
    """From -1 to 1; a value of `half` gives 0.5."""
    return value / (half + abs(value))


@compiled
def _bounded(value: float, limit: float) -> float:
    """NaN gives 0."""
    return min(max(value, -limit), limit) if value == value else 0.0
