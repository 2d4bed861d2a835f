"""What a model learns from."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class History:
    """One symbol's valid books, oldest first."""

    symbol: str
    ts_ns: NDArray[np.int64]  # (events,)
    fresh: NDArray[
        np.bool_
    ]  # (events,) the first event of an unbroken stretch; no window or label crosses it
    levels: NDArray[
        np.float64
    ]  # (events, 40) ask price, ask size, bid price, bid size per level; NaN where absent
    published: NDArray[np.int8] | None = (
        None  # (events,) the published label for the rule's horizon
    )

    def __len__(self) -> int:
        return len(self.ts_ns)

    def __getitem__(self, rows: slice) -> "History":
        fresh = self.fresh[rows].copy()
        fresh[:1] = True
        published = None if self.published is None else self.published[rows]
        return History(self.symbol, self.ts_ns[rows], fresh, self.levels[rows], published)
