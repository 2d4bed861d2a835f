"""How far ahead a swap is placed, so that its commit is durable before it serves."""

import math
import time
from collections import deque
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

_LEAST_SECONDS = 0.15
_MOST_SECONDS = 10.0
_MARGIN = 3  # times the duration of the last commit


class Pace:
    """Each symbol's rate of events over the last few seconds, and the time that a commit takes."""

    def __init__(self) -> None:
        self.commit_seconds = 0.0
        self._counts: deque[tuple[float, NDArray[np.int64]]] = deque(maxlen=4)

    @property
    def lead_seconds(self) -> float:
        return min(max(_MARGIN * self.commit_seconds, _LEAST_SECONDS), _MOST_SECONDS)

    def note(self, next_seq: NDArray[np.int64]) -> None:
        """Note how many events each slot has had. Called about once a second."""
        self._counts.append((time.monotonic(), next_seq.copy()))

    def lead_events(self, slot: int) -> int:
        """The events that the slot can be expected to have during a commit.

        The lowest recent rate counts, or a burst would put a swap off until long after it.
        """
        if any(slot >= len(counts) for _, counts in self._counts):
            return 0
        rates = [
            (later[slot] - earlier[slot]) / (end - start)
            for (start, earlier), (end, later) in pairwise(self._counts)
        ]
        return max(math.ceil(min(rates, default=0) * self.lead_seconds), 0)
