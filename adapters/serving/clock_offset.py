"""Measures how far the stamps of a symbol's books lie from those of its trades.

When books are stamped late, a trade seems to foretell the very book that it caused, and that
looks like skill.

Both feeds show when a price level runs out. In the books the best price moves away from it. In
the trades, the last one at that price is followed by one beyond it. Pairing the two gives a lag.
Waiting for the next sampled book, or for cancellations to finish a level, only makes a lag longer.
So the offset is the edge at which the latest lags begin, found by extending their low end.
Where one price runs out several times within the offset, the estimate is too small.
"""

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import inlined
from adapters.numerics import Record

_ASKS, _BIDS = range(2)
_BOOKS, _TRADES = range(2)
_ENDS = 8  # kept for each feed and side, until the other feed shows them
_LAGS = 64
_LONGEST_LAG_NS = 10 * 10**9
_LOW = 4  # the ranks of the two lags from which the edge is found
_HIGH = 16
_MOST_FALSE_PAIRS = 24
_TOLERANCE_MS = 5.0

# A bid's price is negated, so that on both sides a higher price is further away.
_END = np.dtype([("price", np.float64), ("ts_ns", np.int64)])
CLOCK_OFFSET = np.dtype(
    [
        ("trades", np.int64),  # ever
        ("best", np.float64, 2),  # by side
        ("trade_ns", np.int64, 2),  # of each side's last trade
        ("traded", np.float64, 2),  # its price
        ("ends", _END, 4 * _ENDS),  # a ring for each feed and side
        ("ends_seen", np.int64, 4),
        ("pairs", np.int64),
        ("lags_ms", np.float32, _LAGS),
    ]
)


@inlined
def on_book(record: Record, ts_ns: int, bid: float, ask: float) -> None:
    for side in range(2):
        best = ask if side == _ASKS else -bid
        if record.trades and best > record.best[side]:
            _note_end(record, _BOOKS, side, record.best[side], ts_ns)
        record.best[side] = best


@inlined
def on_trade(record: Record, ts_ns: int, price: float, aggressor: float) -> None:
    """`aggressor` is 1 for a buyer, -1 for a seller, and 0 if unknown."""
    record.trades += 1
    lean = aggressor if aggressor else 2 * price - record.best[_ASKS] + record.best[_BIDS]
    side = _ASKS if lean > 0 else _BIDS
    price = price if side == _ASKS else -price
    if price > record.traded[side]:
        _note_end(record, _TRADES, side, record.traded[side], record.trade_ns[side])
    record.traded[side] = price
    record.trade_ns[side] = ts_ns


def offsets_ms(pairs: NDArray[np.int64], lags_ms: NDArray[np.float32]) -> NDArray[np.float64]:
    """(slots,) by how much books are stamped later than trades; NaN until enough pairs are seen.

    It is 0 unless the lags show it clearly.
    """
    is_known = pairs >= _LAGS
    lags = np.sort(lags_ms[is_known])
    rows = np.arange(len(lags))
    # No book can show a trade before it happens, so a few negative lags are false pairs.
    negative = (lags < -_TOLERANCE_MS).sum(axis=1)
    are_early = negative >= _MOST_FALSE_PAIRS
    first = np.where(are_early, 0, negative)
    low = lags[rows, first + _LOW]
    spread = lags[rows, first + _HIGH] - low
    edge = low - spread * _LOW / (_HIGH - _LOW)
    late = np.where(edge > np.maximum(spread, _TOLERANCE_MS), edge, 0)
    offset = np.full(len(pairs), np.nan)
    offset[is_known] = np.where(are_early, lags[rows, negative // 4], late)
    return offset


@inlined
def _note_end(record: Record, feed: int, side: int, price: float, ts_ns: int) -> None:
    """Pair a level's end with the other feed's nearest, or keep it until that feed shows it."""
    others = (2 * (1 - feed) + side) * _ENDS
    nearest = -1
    distance = _LONGEST_LAG_NS
    for place in range(others, others + _ENDS):
        other = record.ends[place]
        if price and other.price == price and 0 <= abs(other.ts_ns - ts_ns) < distance:
            nearest = place
            distance = abs(other.ts_ns - ts_ns)
    if nearest < 0:
        ring = 2 * feed + side
        end = record.ends[ring * _ENDS + record.ends_seen[ring] % _ENDS]
        end.price = price
        end.ts_ns = ts_ns
        record.ends_seen[ring] += 1
        return
    other = record.ends[nearest]
    other.price = 0
    lag_ns = ts_ns - other.ts_ns if feed == _BOOKS else other.ts_ns - ts_ns
    record.lags_ms[record.pairs % _LAGS] = 1e-6 * lag_ns
    record.pairs += 1
