"""Labelled windows, held as one row per event and gathered a batch at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adapters.errors import ModelError
from adapters.history import History
from adapters.inputs import MIRROR, inputs_of
from adapters.labels import labels_of
from adapters.model import Model
from adapters.spec import DOWN, FLAT, NO_LABEL, UP, WINDOW, LabelRule

Rows = NDArray[np.int64]
LAGS = np.arange(1 - WINDOW, 1)
MIRRORED_LABEL = np.array([UP, FLAT, DOWN, NO_LABEL])


@dataclass(frozen=True)
class Samples:
    inputs: NDArray[np.float32]  # (events, 40)
    labels: NDArray[np.int8]  # (events, horizons) the model's own label, then any auxiliary ones
    ends: Rows  # (windows,) the events that have both a full window and a label
    progress: NDArray[np.float64]  # (windows,) how far into its history each one is, from 0 to 1

    @staticmethod
    def of(model: Model, histories: Sequence[History], horizons: Sequence[float] = ()) -> "Samples":
        """The histories as `model` sees them. Forward labels are also made at those multiples of its horizon."""
        rule = model.spec.label
        if rule.kind == "published" and any(history.published is None for history in histories):
            raise ModelError(
                "this model needs FI-2010's published labels, and these books have none"
            )
        others = [
            LabelRule(rule.kind, math.ceil(times * rule.horizon), rule.threshold_bps)
            for times in horizons
        ]
        rules = [rule, *others] if rule.kind == "forward" else [rule]
        labels = np.concatenate(
            [np.stack([labels_of(history, each) for each in rules], 1) for history in histories]
        )
        full = np.concatenate([full_windows(history) for history in histories])
        ends = np.flatnonzero(full & (labels[:, 0] != NO_LABEL))
        progress = np.concatenate([np.linspace(0, 1, len(history)) for history in histories])
        inputs = np.concatenate([inputs_of(model, history) for history in histories])
        return Samples(inputs, labels, ends, progress[ends])

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, chosen: NDArray[np.bool_] | slice) -> "Samples":
        return replace(self, ends=self.ends[chosen], progress=self.progress[chosen])

    @property
    def truth(self) -> NDArray[np.int8]:
        return np.asarray(self.labels[self.ends, 0])

    def batch(self, ends: Rows, mirrored: int = 0) -> tuple[Tensor, Tensor]:
        """(10, windows, 40) and (windows, horizons) labels. The first `mirrored` have bids and asks swapped."""
        x, y = windows_at(self.inputs, ends), self.labels[ends].astype(np.int64)
        x[:, :mirrored].mul_(torch.from_numpy(MIRROR))
        y[:mirrored] = MIRRORED_LABEL[y[:mirrored]]
        return x, torch.from_numpy(y)

    def shuffled(self, size: int, random: np.random.Generator) -> Iterator[Rows]:
        """The ends of one batch after another, epoch after epoch."""
        while True:
            order = random.permutation(self.ends)
            for start in range(0, max(len(order) - size, 0) + 1, size):
                yield order[start : start + size]


def full_windows(history: History) -> NDArray[np.bool_]:
    """(events,) whether an event has nine before it in its run."""
    index = np.arange(len(history))
    return index - np.maximum.accumulate(np.where(history.fresh, index, 0)) >= WINDOW - 1


def windows_at(inputs: NDArray[np.float32], ends: Rows) -> Tensor:
    """(10, windows, 40)"""
    return torch.from_numpy(inputs.take(LAGS[:, None] + ends, 0))
