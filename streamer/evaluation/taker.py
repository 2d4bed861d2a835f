"""A taker who crosses the spread only when the expected move exceeds the cost of a round trip.

It holds one position at a time, long or short, and closes it one horizon later. Each order
arrives after the delay and walks the book that stands then. An entry is never filled on the book
that caused it: if no other has come by then, it waits for the next. That lengthens
the delay and shortens the holding time, so both are measured.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from adapters.spec import Horizon
from replay.compiling import compiled, inlined
from replay.market.books import ASK_PX, BID_PX, DEPTH
from streamer.errors import StreamerError
from streamer.evaluation.intervals import BlockSums, Named, Sums
from streamer.evaluation.outcomes import EventChunk

BLOCK_TRADES = 5


@dataclass(frozen=True)
class Terms:
    """The conditions under which orders are simulated."""

    delay_ms: float = 10.0  # from an event until an order or a cancellation reaches the exchange
    size: float = 10_000.0  # of a taker's order, as price times quantity
    fee_bps: float = 0.0  # of each buy and each sale that crosses the spread
    delay_events: int = 1  # for the paper's rule
    maker_fee_bps: float = 0.0  # of each fill of a resting order; a rebate is negative

    def __post_init__(self) -> None:
        limits = {
            "--delay-ms": (self.delay_ms, 0, 60_000),
            "--size": (self.size, 1e-9, 1e15),
            "--fee-bps": (self.fee_bps, -1_000, 9_999),
            "--maker-fee-bps": (self.maker_fee_bps, -1_000, 9_999),
            "--delay": (self.delay_events, 0, 100_000),
        }
        for flag, (value, low, high) in limits.items():
            if not low <= value <= high:  # which also refuses NaN
                raise StreamerError(f"{flag} must lie between {low:g} and {high:g}, not {value:g}")

    @property
    def delay_ns(self) -> int:
        return round(self.delay_ms * 1e6)

    @property
    def taker_fees(self) -> str:
        """The words that follow a taker's figure, to say whether fees are in it."""
        return _fees(self.fee_bps, "each way")

    @property
    def maker_fees(self) -> str:
        """The same for a maker's figure."""
        return _fees(self.maker_fee_bps, "a fill")


def _fees(bps: float, how_often: str) -> str:
    kind = "fee" if bps > 0 else "rebate"
    return f"after a {kind} of {abs(bps):g} bps {how_often}" if bps else "before fees"


class Taker:
    """One symbol's round trips.

    `sums` has for each horizon: trades, their gains in bps, those that gained, those with an
    order larger than the visible book, their delays in ms, and their holding times in ms.
    """

    def __init__(self, horizons: Sequence[Horizon], terms: Terms) -> None:
        self._horizons = horizons
        self._terms = terms
        self._busy_until_ns = [0] * len(horizons)
        self.sums = [BlockSums(6, horizon.ns, BLOCK_TRADES) for horizon in horizons]

    def add(self, chunk: EventChunk, expected_bps: NDArray[np.float32]) -> None:
        """Trade on the chunk's events, whose expected moves are (events, horizons)."""
        events = chunk.events
        least_cost_bps = events.spread_bps + 2 * self._terms.fee_bps
        for place, horizon in enumerate(self._horizons):
            expected = expected_bps[:, place]
            tempting = np.flatnonzero(abs(expected) > np.maximum(least_cost_bps, 0))
            tempting = tempting[events.matured(place)[tempting]]
            gain_bps, too_large, times_ms, self._busy_until_ns[place] = _round_trips(
                chunk.context.elapsed_ns,
                chunk.context.levels,
                chunk.own.start + tempting,
                expected[tempting],
                (horizon.ns, self._terms.delay_ns, self._busy_until_ns[place]),
                float(self._terms.size),
                float(self._terms.fee_bps),
            )
            made = np.isfinite(gain_bps)
            rows = tempting[made]
            columns = [gain_bps[made], gain_bps[made] > 1e-8, too_large[made], *times_ms[:, made]]
            self.sums[place].add(events.source_ns[rows], events.day[rows], columns)


def mean_gain(sums: Sums) -> Named:
    """The `gain` of a trade in bps, from sums that open with the trades and their gains."""
    return {"gain": sums[..., 1] / sums[..., 0]}


@compiled(nogil=True)
def _round_trips(
    elapsed_ns: NDArray[np.int64],
    levels: NDArray[np.float64],
    signals: NDArray[np.intp],
    expected_bps: NDArray[np.float32],
    times_ns: tuple[int, int, int],
    size: float,
    fee_bps: float,
) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.float64], int]:
    """Each signal's gain in bps, or NaN for no trade, and whether it exceeded the visible book.

    `signals` are rows of the books. The third result is (2, signals), the delay until the entry and
    the holding time in ms. The last is when the last position is closed.
    """
    horizon_ns, delay_ns, busy_until_ns = times_ns
    gain_bps = np.full(len(signals), np.nan)
    too_large = np.zeros(len(signals), np.bool_)
    times_ms = np.zeros((2, len(signals)))
    for signal, event in enumerate(signals):
        if elapsed_ns[event] < busy_until_ns:
            continue
        mid = (levels[event, ASK_PX] + levels[event, BID_PX]) / 2
        quantity = size / mid
        ask, ask_short = _walk(levels, event, ASK_PX, quantity)
        bid, bid_short = _walk(levels, event, BID_PX, quantity)
        cost_bps = 1e4 * (ask - bid) / mid + 2 * fee_bps
        if ask_short or bid_short or abs(expected_bps[signal]) <= cost_bps:
            continue
        arrival_ns = elapsed_ns[event] + delay_ns
        opening = max(np.searchsorted(elapsed_ns, arrival_ns, "right") - 1, event + 1)
        closing = max(np.searchsorted(elapsed_ns, arrival_ns + horizon_ns, "right") - 1, opening)
        buys = expected_bps[signal] > 0
        entry, entry_short = _walk(levels, opening, ASK_PX if buys else BID_PX, quantity)
        close, close_short = _walk(levels, closing, BID_PX if buys else ASK_PX, quantity)
        gain_bps[signal] = (1e4 if buys else -1e4) * (close / entry - 1) - 2 * fee_bps
        too_large[signal] = entry_short or close_short
        busy_until_ns = max(arrival_ns + horizon_ns, elapsed_ns[closing])
        entry_ns = max(arrival_ns, elapsed_ns[opening])
        times_ms[0, signal] = (entry_ns - elapsed_ns[event]) / 1e6
        times_ms[1, signal] = (busy_until_ns - entry_ns) / 1e6
    return gain_bps, too_large, times_ms, busy_until_ns


@inlined
def _walk(
    levels: NDArray[np.float64], event: int, side: int, quantity: float
) -> tuple[float, bool]:
    """The mean price of an order against one side, and whether the side was too thin for it.

    What the visible levels cannot fill is priced at the last of them.
    """
    left = quantity
    paid = 0.0
    price = np.nan
    for level in range(DEPTH):
        if left == 0 or np.isnan(levels[event, 4 * level + side]):
            break
        price = levels[event, 4 * level + side]
        taken = min(left, levels[event, 4 * level + side + 1])
        paid += taken * price
        left -= taken
    return (paid + left * price) / quantity, left > 0
