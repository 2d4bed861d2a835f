"""What other markets taught: the weights from which a new symbol's regressions start.

Each prior has a row of means and a row of deviations, with a column for each term.
"""

import numpy as np

# For the terms in `adapters.blend`, while the base serves.
BASE_BLEND = np.array(
    [
        [0.7, 0.1, 0.9, 0.0, 0.0, 0.0, 0.0, 0.0],
        [0.4, 0.05, 0.2, 0.5, 0.1, 0.1, 0.1, 0.1],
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
WIDTH = np.array(
    [
        [0.4, 0.03, 0.05, 0.15, 0.1, 0.1, 0.6, 0.2],
        [0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2],
    ],
    np.float32,
)
