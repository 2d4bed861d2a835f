"""Keeps a new model from being heard of before its swap is durable, without a pause.

A swap is placed some events ahead, and committed while the old model serves those. Only if they
come faster than the commit are the predictions after them held back. A repeat after a crash
therefore gives the same answers.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from streamer import clock
from streamer.engine import Engine, Step
from streamer.store.requests import Verdict

_LEAST_LEAD_SECONDS = 0.15
_MOST_LEAD_SECONDS = 10.0
_MARGIN = 3  # times the duration of the last commit


class Swaps:
    """The swaps of one partition that are not durable yet, and each symbol's recent rate."""

    def __init__(self, engine: Engine, send: Callable[[Step], None]) -> None:
        self.withheld: list[Step] = []
        self._engine = engine
        self._send = send
        self._from_seqs: dict[str, int] = {}
        self._counts: deque[tuple[float, NDArray[np.int64]]] = deque(maxlen=4)

    def note_rates(self) -> None:
        """Note how many events each slot has had. Called about once a second."""
        self._counts.append((clock.monotonic(), self._engine.readings().next_seq.copy()))

    def lead_events(self, slot: int, quiet_seconds: float, commit_seconds: float) -> int:
        """The events that the slot can be expected to have during a commit.

        The lowest recent rate counts, or a burst would put a swap off until long after it.
        """
        seconds = min(max(_MARGIN * commit_seconds, _LEAST_LEAD_SECONDS), _MOST_LEAD_SECONDS)
        if quiet_seconds > seconds or any(slot >= len(counts) for _, counts in self._counts):
            return 0
        rates = [
            (later[slot] - earlier[slot]) / (end - start)
            for (start, earlier), (end, later) in pairwise(self._counts)
        ]
        return max(math.ceil(min(rates, default=0) * seconds), 0)

    def expect(self, verdicts: Iterable[Verdict]) -> None:
        """Note the swaps among these verdicts, which the next commit makes durable."""
        for verdict in verdicts:
            if verdict.model != verdict.previous:
                self._from_seqs[verdict.symbol] = verdict.from_seq

    def send(self, step: Step) -> None:
        """Send the step's predictions, unless a model that is not durable has had a part."""
        if self.withheld or (self._from_seqs and self._has_begun()):
            self.withheld.append(step)
        else:
            self._send(step)

    def release(self) -> None:
        """Send what was held back, now that the swaps' commit is durable."""
        self._from_seqs.clear()
        while self.withheld:
            self._send(self.withheld.pop(0))

    def _has_begun(self) -> bool:
        engine = self._engine
        return any(
            symbol in engine.slot_of and engine.next_seq(symbol) > from_seq
            for symbol, from_seq in self._from_seqs.items()
        )
