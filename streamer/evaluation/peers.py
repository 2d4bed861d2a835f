"""The signals that desks already use, each turned into an expected move by a fit to the past."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters import baselines
from adapters.spec import DOWN, UP, Horizon
from adapters.targets import SCALE, follow_scales
from streamer.evaluation.fitting import PastFits
from streamer.evaluation.outcomes import Events

PEERS = {
    "micro_price": "micro-price",
    "order_flow": "order-flow imbalance",
    "desk_regression": "desk regression",
}
_INPUTS = ("micro_price", "flow_", "")  # how the names of each peer's inputs begin


class Peers:
    """The PEERS of one symbol.

    `with_classes` adds a fit of `p_up - p_down`, which stands in for the expected move of a base
    that has no horizons.
    """

    def __init__(self, horizons: Sequence[Horizon], with_classes: bool = False) -> None:
        self._state = baselines.new_state()
        self._with_classes = with_classes
        self._horizons_ns = np.array([horizon.ns for horizon in horizons], np.int64)
        self._scales = np.zeros(len(horizons), SCALE)
        groups = [[name.startswith(prefix) for name in baselines.NAMES] for prefix in _INPUTS]
        if with_classes:
            groups = [[False] * len(baselines.NAMES) + [True], *([*row, False] for row in groups)]
        self._fits = PastFits(horizons, np.array(groups))

    def forecasts(self, events: Events) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The model's expected moves (events, horizons), and the peers' (horizons, PEERS, events).

        Peers forecast the last book of each timestamp, where the journal still holds it.
        """
        has_book = ~np.isnan(events.levels[:, 0])
        inputs = baselines.desk_inputs(
            self._state, _where(has_book, events.fresh), _where(has_book, events.levels)
        )
        if self._with_classes:
            lean = events.probabilities[:, UP] - events.probabilities[:, DOWN]
            inputs = np.column_stack([inputs, lean[has_book]])
        scales = follow_scales(
            self._scales, events.elapsed_ns, events.fresh, events.mid, self._horizons_ns
        )
        used = has_book & events.final
        forecasts = self._fits.forecast(
            _where(used, events.elapsed_ns),
            _where(used[has_book], inputs),
            _where(used, events.moved_bps),
            _where(used, scales),
        )
        if not used.all():
            forecasts = np.append(
                forecasts, np.full((*forecasts.shape[:2], 1), np.nan, np.float32), -1
            )
            forecasts = forecasts.take(np.where(used, used.cumsum() - 1, -1), axis=-1)
        if self._with_classes:
            return forecasts[:, 0].T, forecasts[:, 1:]
        return events.expected_bps, forecasts


def _where(kept: NDArray[np.bool_], rows: NDArray[Any]) -> NDArray[Any]:
    """Some rows of an array, which is not copied if they are all."""
    return rows if kept.all() else rows.compress(kept, axis=0)
