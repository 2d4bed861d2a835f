"""What a model learns from: one symbol's books and trades."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Trades:
    """One symbol's trades, in their order of arrival."""

    before: NDArray[np.int64]  # (trades,) the index of the event that each precedes; ascending
    ts_ns: NDArray[np.int64]  # (trades,)
    values: NDArray[np.float64]  # (trades, 3) price, size, side: 1 buy, -1 sell, 0 unknown

    def __len__(self) -> int:
        return len(self.before)

    def among(self, start: int, stop: int) -> "Trades":
        """The trades that precede the events from `start` up to `stop`, counted from `start`."""
        rows = slice(*np.searchsorted(self.before, [start, stop]))
        return Trades(self.before[rows] - start, self.ts_ns[rows], self.values[rows])


NO_TRADES = Trades(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, 3)))


@dataclass(frozen=True)
class History:
    """One symbol's valid books, oldest first, with the trades between them."""

    symbol: str
    ts_ns: NDArray[np.int64]  # (events,)
    fresh: NDArray[np.bool_]  # (events,) opens a run; no window or target reaches across it
    # (events, 40) ask price, ask size, bid price and bid size for each level; NaN where absent
    levels: NDArray[np.float64]
    published: NDArray[np.int8] | None = None  # (events,) the labels that came with the data
    trades: Trades | None = None
    sample: str | None = None  # the setting that chose these events from the feed's books

    def __len__(self) -> int:
        return len(self.ts_ns)

    def __getitem__(self, rows: slice) -> "History":
        """Consecutive events, of which the first opens a run."""
        start, stop, _ = rows.indices(len(self))
        fresh = self.fresh[rows].copy()
        fresh[:1] = True
        return History(
            self.symbol,
            self.ts_ns[rows],
            fresh,
            self.levels[rows],
            None if self.published is None else self.published[rows],
            None if self.trades is None else self.trades.among(start, stop),
            self.sample,
        )

    @property
    def mids(self) -> NDArray[np.float64]:
        """(events,)"""
        return (self.levels[:, 0] + self.levels[:, 2]) / 2
