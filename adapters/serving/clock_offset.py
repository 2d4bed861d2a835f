"""Measures how far the stamps of a symbol's books lie from those of its trades.

When books are stamped late, a trade seems to foretell the very book that it caused, and that
looks like skill.

Both feeds show when a price level runs out. In the books the best price moves away from it. In
the trades, the last one at that price is followed by one beyond it. Pairing the two gives a lag.
A level can also end by cancellations after its last trade, which only ever makes a lag longer, so
the offset is a low quantile of the latest lags.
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
_QUANTILE = 0.2
_TOLERANCE_MS = 5.0

# A level's end took place after `after_ns` and no later than `by_ns`. A bid's price is negated, so
# that on both sides a higher price is further away.
_END = np.dtype([("price", np.float64), ("after_ns", np.int64), ("by_ns", np.int64)])
CLOCK_OFFSET = np.dtype(
    [
        ("trades", np.int64),  # ever
        ("book_ns", np.int64),
        ("best", np.float64, 2),  # by side
        ("trade_ns", np.int64, 2),  # of each side's last trade
        ("traded", np.float64, 2),  # its price
        ("ends", _END, 4 * _ENDS),  # a ring for each feed and side
        ("ends_seen", np.int64, 4),
        ("pairs", np.int64),
        ("lags_ms", np.float32, (2, _LAGS)),  # the least and the most that each lag can be
    ]
)


@inlined
def on_book(record: Record, ts_ns: int, bid: float, ask: float) -> None:
    for side in range(2):
        best = ask if side == _ASKS else -bid
        if record.trades and best > record.best[side]:
            _note_end(record, _BOOKS, side, record.best[side], record.book_ns, ts_ns)
        record.best[side] = best
    record.book_ns = ts_ns


@inlined
def on_trade(record: Record, ts_ns: int, price: float, aggressor: float) -> None:
    """`aggressor` is 1 for a buyer, -1 for a seller, and 0 if unknown."""
    record.trades += 1
    lean = aggressor if aggressor else 2 * price - record.best[_ASKS] + record.best[_BIDS]
    side = _ASKS if lean > 0 else _BIDS
    price = price if side == _ASKS else -price
    if price > record.traded[side]:
        ended_ns = record.trade_ns[side]
        _note_end(record, _TRADES, side, record.traded[side], ended_ns, ended_ns)
    record.traded[side] = price
    record.trade_ns[side] = ts_ns


def offsets_ms(pairs: NDArray[np.int64], lags_ms: NDArray[np.float32]) -> NDArray[np.float64]:
    """(slots,) by how much books are stamped later than trades; NaN until enough pairs are seen.

    It is 0 if the gaps between books can explain the lags.
    """
    offset = np.full(len(pairs), np.nan)
    known = pairs >= _LAGS
    least, most = np.sort(lags_ms[known])[:, :, int(_QUANTILE * _LAGS)].T
    offset[known] = np.where((least <= 0) & (most >= 0), 0, most)
    return offset


def is_off(offset_ms: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.abs(offset_ms) > _TOLERANCE_MS


@inlined
def _note_end(
    record: Record, feed: int, side: int, price: float, after_ns: int, by_ns: int
) -> None:
    """Pair a level's end with the other feed's nearest, or keep it until that feed shows it."""
    others = (2 * (1 - feed) + side) * _ENDS
    nearest = -1
    distance = _LONGEST_LAG_NS
    for place in range(others, others + _ENDS):
        other = record.ends[place]
        if price and other.price == price and 0 <= abs(other.by_ns - by_ns) < distance:
            nearest = place
            distance = abs(other.by_ns - by_ns)
    if nearest < 0:
        ring = 2 * feed + side
        end = record.ends[ring * _ENDS + record.ends_seen[ring] % _ENDS]
        end.price = price
        end.after_ns = after_ns
        end.by_ns = by_ns
        record.ends_seen[ring] += 1
        return
    other = record.ends[nearest]
    other.price = 0
    least_ns = after_ns - other.by_ns if feed == _BOOKS else other.after_ns - by_ns
    most_ns = by_ns - other.by_ns if feed == _BOOKS else other.by_ns - by_ns
    record.lags_ms[0, record.pairs % _LAGS] = 1e-6 * least_ns
    record.lags_ms[1, record.pairs % _LAGS] = 1e-6 * most_ns
    record.pairs += 1
