"""What the engine gives for a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from adapters.serving.pipeline import CALLS, LABEL, SCORED
from adapters.spec import Spec
from replay.market.books import Books, concat, concat_names


@dataclass(slots=True)
class Step:
    """A batch's events with their predictions and outcomes. Every array has a row per event."""

    spec: Spec
    events: Books
    trades: Books  # and signals
    models: Sequence[str]  # the ids that `model_id` counts in
    model_id: NDArray[np.int32]
    forecasts: NDArray[np.float32]  # see `pipeline.Batch`; meaningless where there is no call
    classes: NDArray[np.int8]  # see `pipeline.CALL`
    labelled_ns: NDArray[np.int64]  # the time of the earlier event that this one labels
    move_bps: NDArray[np.float32]  # that event's move

    def __len__(self) -> int:
        return len(self.model_id)

    @classmethod
    def join(cls, steps: Sequence[Self]) -> Self:
        """Consecutive steps of one spec as one."""
        if len(steps) == 1:
            return steps[0]
        with_events = [step for step in steps if len(step)] or steps[:1]
        return cls(
            steps[0].spec,
            concat([step.events for step in with_events]),
            concat([step.trades for step in steps]),
            *concat_names([(step.models, step.model_id) for step in with_events]),
            np.concatenate([step.forecasts for step in with_events]),
            np.concatenate([step.classes for step in with_events]),
            np.concatenate([step.labelled_ns for step in with_events]),
            np.concatenate([step.move_bps for step in with_events]),
        )


def confusion_of(steps: Sequence[Step]) -> tuple[Sequence[str], NDArray[np.int64]]:
    """The steps' symbols, and (symbols, forecaster, label, call) the counts of scored outcomes."""
    symbols, symbol_id = concat_names(
        [(step.events.symbols, step.events.symbol_id) for step in steps]
    )
    classes = np.concatenate([step.classes for step in steps])
    is_scored = classes[:, SCORED] > 0
    classes = classes[is_scored]
    shape = (len(symbols), 3, 3, 3)
    cells = (
        symbol_id[is_scored, None],
        np.arange(3),
        classes[:, LABEL, None],
        classes[:, CALLS:SCORED],
    )
    counts = np.bincount(np.ravel_multi_index(cells, shape).ravel(), minlength=27 * shape[0])
    return symbols, counts.reshape(shape)
