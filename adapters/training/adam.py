"""The optimiser."""

import numpy as np

from adapters.compiling import compiled
from adapters.training.products import Array

_MEAN_RATE = np.float32(0.1)
_SQUARE_RATE = np.float32(0.001)
_EPSILON = np.float32(1e-8)


class Adam:
    """AdamW on one vector of weights, with an L2 penalty for each.

    Our steps are so short that `torch.optim.AdamW`, which works tensor by tensor, would take a
    large part of each.
    """

    def __init__(self, weights: Array, decay: float, penalties: Array) -> None:
        self._weights = weights
        self._decay = decay
        self._penalties = penalties
        self._means = np.zeros_like(weights)
        self._squares = np.zeros_like(weights)
        self._steps = 0

    def step(self, gradient: Array, rate: float) -> None:
        """Move the weights against `gradient`, in place."""
        self._steps += 1
        kept = np.float32(1 - rate * self._decay)
        # Both running means start at zero, which these make up for.
        stride = np.float32(rate / (1 - (1 - float(_MEAN_RATE)) ** self._steps))
        boost = np.float32(1 / (1 - (1 - float(_SQUARE_RATE)) ** self._steps))
        moments = (self._means, self._squares)
        _step(self._weights, gradient, self._penalties, *moments, kept, stride, boost)


@compiled(_nrt=False)
def _step(
    weights: Array,
    gradient: Array,
    penalties: Array,
    means: Array,
    squares: Array,
    kept: np.float32,
    stride: np.float32,
    boost: np.float32,
) -> None:
    for at in range(len(weights)):
        slope = gradient[at] + penalties[at] * weights[at]
        mean = means[at] + _MEAN_RATE * (slope - means[at])
        square = squares[at] + _SQUARE_RATE * (slope * slope - squares[at])
        means[at] = mean
        squares[at] = square
        weights[at] = kept * weights[at] - stride * mean / (np.sqrt(boost * square) + _EPSILON)
