"""What other markets taught: the weights from which a new symbol's regressions start.

Each prior has a row of means and a row of deviations, with a column for each term. The means of
BASE_BLEND and WIDTH_WEIGHTS are printed by `python -m benchmarks.forecasts.prior`, from the data
that the packaged base may learn from. The other numbers are settings.
"""

import numpy as np

# For the terms in `adapters.blend`, while the base serves.
BASE_BLEND = np.array(
    [
        [0.38, 0.38, 0.81, 0.0, 0.01, 0.01, -0.03, 0.03],
        [0.28, 0.28, 0.2, 0.5, 0.12, 0.12, 0.12, 0.12],
    ],
    np.float32,
)
# A first adapter has beaten the base at the gate, so its head counts for more than the base does.
ADAPTER_BLEND = np.array(
    [
        [0.65, 0.35, 0.1, 0.0, 0.0, 0.0, 0.0, 0.0],
        [0.2, 0.2, 0.2, 0.5, 0.03, 0.03, 0.03, 0.03],
    ],
    np.float32,
)
# For the terms in `adapters.width`.
WIDTH_WEIGHTS = np.array(
    [
        [0.18, 0.0, 0.03, 0.26, 0.13, 0.45, 0.09, 1.22],
        [0.25, 0.2, 0.2, 0.2, 0.2, 0.25, 0.4, 0.6],
    ],
    np.float32,
)
