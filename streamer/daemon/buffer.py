"""What a partition has produced since its last commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from replay.market.books import concat
from streamer.engine import records as tables
from streamer.engine.engine import Step
from streamer.engine.records import Reject

MAX_EVENTS = 200_000
_MAX_REJECTED_BYTES = 32 << 20
_REJECT_BYTES = 500  # beside its message
_FOLDED = 64  # so many small steps are joined into one, which costs less to keep and to write


@dataclass
class Buffer:
    events: int = 0
    rejected_bytes: int = 0
    _steps: list[Step] = field(default_factory=list)
    _small: list[Step] = field(default_factory=list)
    _rejects: list[Reject] = field(default_factory=list)

    @property
    def fullness(self) -> float:
        """From 1 on, it is time to commit."""
        return self.events / MAX_EVENTS + self.rejected_bytes / _MAX_REJECTED_BYTES

    def add(self, step: Step) -> None:
        if events := len(step.marks):
            self.events += events
            self._small.append(step)
            if len(self._small) >= _FOLDED or events >= _FOLDED:
                self._steps.append(joined(self._small))
                self._small = []

    def reject(self, reject: Reject) -> None:
        self.rejected_bytes += _REJECT_BYTES + len(reject.value or b"")
        self._rejects.append(reject)

    def step(self) -> Step | None:
        """All its events as one step."""
        self._steps, self._small = [joined(self._steps + self._small)] if self.events else [], []
        return next(iter(self._steps), None)

    def tables(
        self, symbols: Sequence[str], models: Sequence[str], delay: int
    ) -> dict[str, pa.Table]:
        written = {"rejects": tables.rejects(self._rejects)}
        if step := self.step():
            step.events.symbols = symbols
            written["journal"] = tables.journal(step)
            written["predictions"] = tables.predictions(step, models)
            written["outcomes"] = tables.outcomes(step, delay)
        return written


def joined(steps: Sequence[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    return Step(
        concat([step.events for step in steps]),
        np.concatenate([step.probabilities for step in steps]),
        np.concatenate([step.marks for step in steps]),
        np.concatenate([step.labelled_ns for step in steps]),
        np.concatenate([step.move_bps for step in steps]),
    )
