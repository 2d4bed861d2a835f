"""The signals that desks already use, each turned into an expected move by a fit to the past."""

import numpy as np
from numpy.typing import NDArray

from adapters import baselines
from adapters.spec import DOWN, UP
from adapters.targets import SCALE, follow_scales
from streamer.evaluation.fitting import PastFits
from streamer.evaluation.outcomes import Events, Join

PEERS = {
    "micro_price": "micro-price",
    "order_flow": "order-flow imbalance",
    "desk_regression": "desk regression",
}
_INPUTS = ("micro_price", "flow_", "")  # how the names of each peer's inputs begin


class Peers:
    """The PEERS of one symbol.

    A base that has no horizons gives no expected move. A fit of `p_up - p_down` stands in for it.
    """

    def __init__(self, join: Join) -> None:
        horizons = join.horizons
        self._state = baselines.new_state()
        self._with_classes = not join.spec.horizons
        self._horizons_ns = np.array([horizon.ns for horizon in horizons], np.int64)
        self._scales = np.zeros(len(horizons), SCALE)
        groups = [[name.startswith(prefix) for name in baselines.NAMES] for prefix in _INPUTS]
        if self._with_classes:
            groups = [[False] * len(baselines.NAMES) + [True], *([*row, False] for row in groups)]
        self._fits = PastFits(horizons, np.array(groups))

    def forecasts(self, events: Events) -> NDArray[np.float32]:
        """(horizons, 1 + PEERS, events) the expected moves of the model, then those of the peers.

        Peers forecast the last book of each timestamp, where the journal still holds it.
        """
        has_book = ~np.isnan(events.levels[:, 0])
        inputs = baselines.desk_inputs(self._state, events.fresh[has_book], events.levels[has_book])
        if self._with_classes:
            lean = events.probabilities[:, UP] - events.probabilities[:, DOWN]
            inputs = np.column_stack([inputs, lean[has_book]])
        scales = follow_scales(
            self._scales, events.elapsed_ns, events.fresh, events.mid, self._horizons_ns
        )
        used = has_book & events.final
        fitted = self._fits.forecast(
            events.elapsed_ns[used], inputs[used[has_book]], events.moved_bps[used], scales[used]
        )
        forecasts = np.full((len(fitted), 1 + len(PEERS), len(events)), np.nan, np.float32)
        forecasts[:, 0] = events.expected_bps.T
        forecasts[:, -fitted.shape[1] :, used] = fitted
        return forecasts
