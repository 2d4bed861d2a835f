"""Markouts for a maker: how the mid moved after fills at the touch, with and without the signal.

The queue is not simulated. Every trade at or through the best quote fills our order there, in
proportion to the trade's value, and a quote that was pulled returns with no loss of priority.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.market.book_table import TIME
from streamer.evaluation.intervals import (
    BlockSums,
    Estimate,
    Estimates,
    Named,
    Sums,
    mean_over_symbols,
)
from streamer.evaluation.outcomes import EventChunk, Join
from streamer.evaluation.rows import RowStream, SymbolRows, source_times
from streamer.evaluation.taker import Terms

# A quote is pulled while the expected move is against it by more than this share of the spread.
PULLS = {"any": 0.0, "quarter": 0.25, "half": 0.5}
_TRADES = pa.schema(
    {"seq": pa.int64(), "ts": TIME, "recorded_ts": TIME}
    | {"price": pa.float64(), "size": pa.float64(), "side": pa.string()}
)
_BLOCK_FILLS = 10


class Maker:
    """One symbol's fills. `sums` has, for each horizon, what `markout_figures` needs."""

    def __init__(self, join: Join, rows: SymbolRows, terms: Terms) -> None:
        self._trades = RowStream(rows.pieces(join.store, "trades", _TRADES), _TRADES, "seq")
        self._horizons = horizons = join.horizons
        self._terms = terms
        self._expected_bps = np.empty((0, len(horizons)), np.float32)  # by row of the context
        columns = 1 + 2 * (1 + len(PULLS))
        self.sums = [BlockSums(columns, horizon.ns, _BLOCK_FILLS) for horizon in horizons]

    def add(self, chunk: EventChunk, expected_bps: NDArray[np.float32]) -> None:
        """Take in the trades that precede the chunk's events, which expected (events, horizons)."""
        events = chunk.context
        earlier = self._expected_bps[len(self._expected_bps) - chunk.own.start :]
        self._expected_bps = np.concatenate([earlier, expected_bps])
        trades = self._trades.between(chunk.events.seq[0], chunk.events.seq[-1])
        if not len(trades):
            return
        clock = events.elapsed_ns
        following = events.seq.searchsorted(trades["seq"].to_numpy())
        trade_ns = clock[following] - np.maximum(
            events.source_ns[following] - source_times(trades), 0
        )
        # A book with the trade's own timestamp may already show the trade, so it does not count.
        quoted = clock.searchsorted(trade_ns) - 1
        signalled = clock.searchsorted(trade_ns - self._terms.delay_ns) - 1

        price = trades["price"].to_numpy()
        at_ask = (price >= events.ask[quoted]) & _may_be(trades, "buy")
        at_bid = (price <= events.bid[quoted]) & _may_be(trades, "sell")
        position = at_bid.astype(np.int8) - at_ask  # ours: +1 bought, -1 sold, 0 no fill
        fill_price = np.where(at_ask, events.ask[quoted], events.bid[quoted])
        value = fill_price * trades["size"].to_numpy()
        filled = (position != 0) & (signalled >= 0) & events.scored[signalled]

        run = np.append(events.fresh, True).cumsum()
        spread_bps = events.spread_bps[signalled]
        for place, horizon in enumerate(self._horizons):
            beyond = np.maximum(clock.searchsorted(trade_ns + horizon.ns, "right"), following + 1)
            matured = run[beyond] == run[signalled]
            against_bps = -position * self._expected_bps[signalled, place]
            counted = filled & matured & np.isfinite(against_bps)
            markout_bps = 1e4 * position * (events.mid[beyond - 1] / fill_price - 1)
            markout_bps -= self._terms.maker_fee_bps
            stays = [against_bps <= share * spread_bps for share in PULLS.values()]
            amounts = np.array([value, value * markout_bps]).compress(counted, axis=1)
            columns = [*amounts]
            for each in stays:
                columns += [*(amounts * each[counted])]
            rows = following[counted]
            self.sums[place].add(events.source_ns[rows], events.day[rows], columns)


def markout_figures(sums: Sums) -> Named:
    """The markout of `all` fills in bps, and three figures for each name in PULLS.

    NAME is the markout of the fills that remain, or zero if none does. NAME_gain is its lead over
    all fills, and NAME_kept the share of the volume that remains.
    """
    values = sums[..., 1::2]
    markouts = sums[..., 2::2] / np.maximum(values, 1e-9 * values[..., :1])
    figures = {"all": markouts[..., 0]}
    for place, name in enumerate(PULLS, 1):
        figures[name] = markouts[..., place]
        figures[f"{name}_gain"] = markouts[..., place] - markouts[..., 0]
        figures[f"{name}_kept"] = values[..., place] / values[..., 0]
    return figures


def mean_markouts(symbols: Sequence[BlockSums]) -> Estimates | None:
    """`markout_figures` as means over the symbols. A share's interval ends at 0 and at 1."""
    figures = mean_over_symbols(symbols, markout_figures)
    if figures:
        for name in (f"{pull}_kept" for pull in PULLS):
            kept = figures[name]
            figures.estimates[name] = Estimate(kept.value, max(kept.low, 0.0), min(kept.high, 1.0))
    return figures


def _may_be(trades: pa.Table, side: str) -> NDArray[np.bool_]:
    """(trades,) true where the aggressor is this side, or is unknown."""
    return np.asarray(pc.equal(trades["side"], side).fill_null(True).to_numpy())
