"""Labelled windows, held as one row for each event and gathered a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters import scores
from adapters.conditions import ODD, marks_of
from adapters.history import History
from adapters.inputs import IS_SLOW, MIRROR, WITHOUT_TRADES, inputs_and_units
from adapters.labels import labels_of
from adapters.model import Model
from adapters.recipe import Recipe
from adapters.spec import DOWN, NO_LABEL, UP, WINDOW, Spec
from adapters.targets import targets_of

Rows = NDArray[np.int64]
LAGS = np.arange(1 - WINDOW, 1)
_MOVE_WEIGHT = 2.0  # of each head's half squared error, beside the classes' log-loss
_HIDE_TRADES_EVERY = 9  # windows; odd, so that half of them are also mirrored
_FAST_NOISE = 0.15  # of the noise on slow inputs
_FEW_OUTCOMES = 1_000  # with more independent outcomes than this, the noise falls


class Augmentation(NamedTuple):
    """How each window of a batch is altered before it is learnt from.

    Every other window has bids and asks swapped, since a market has no favourite direction. A few
    have their trades hidden, so that the network still works when trades stop arriving. Slow
    inputs get a random factor: they tell one hour from another, and so would let the network
    remember an hour's trend in place of learning a rule.
    """

    factors: NDArray[np.float32]  # (windows, width) for the inputs
    mirrored: NDArray[np.bool_]  # (windows,)

    @staticmethod
    def of(spec: Spec, samples: "Samples", recipe: Recipe, seed: int) -> "Augmentation":
        windows = min(recipe.batch, len(samples))
        mirrored = (np.arange(windows) % 2 == 1) & (recipe.mirror and spec.input == "features")
        factors = np.ones((windows, spec.width), np.float32)
        factors[mirrored] = MIRROR[: spec.width]
        factors[::_HIDE_TRADES_EVERY] *= WITHOUT_TRADES[: spec.width]
        if spec.has_context:
            noise = np.random.default_rng([seed, 1]).normal(size=factors.shape)
            deviation = recipe.noise * min(_FEW_OUTCOMES / samples.outcomes, 1) ** 0.3
            factors *= 1 + deviation * np.where(IS_SLOW, 1, _FAST_NOISE) * noise
        return Augmentation(factors, mirrored)


@dataclass(frozen=True)
class Samples:
    """The inputs and targets of some histories, and the windows among them to learn from."""

    inputs: NDArray[np.float32]  # (events, width)
    labels: NDArray[np.int8]  # (events,)
    moves: NDArray[np.float32]  # (events, horizons) in running sizes; NaN where there is none
    worths: NDArray[np.float32]  # (events, horizons) the move that a head's output of 1 stands for
    trust: NDArray[np.float32]  # (events, horizons) the weight of each move in the loss
    ends: Rows  # (windows,) the events that have both a full window and a label
    progress: NDArray[np.float64]  # (windows,) how far into its history each one is, from 0 to 1

    @staticmethod
    def of(model: Model, histories: Sequence[History]) -> "Samples":
        """The histories as `model` sees them."""
        columns = zip(*(_columns(model, history) for history in histories), strict=True)
        inputs, labels, moves, worths, trust = map(_joined, columns)
        full = _joined([full_windows(history) for history in histories])
        ends = np.flatnonzero(full & (labels != NO_LABEL))
        progress = _joined([np.linspace(0, 1, len(history)) for history in histories])
        return Samples(inputs, labels, moves, worths, trust, ends, progress[ends])

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, chosen: NDArray[np.bool_] | slice) -> "Samples":
        return replace(self, ends=self.ends[chosen], progress=self.progress[chosen])

    @property
    def truth(self) -> NDArray[np.int8]:
        """(windows,) their labels."""
        return np.asarray(self.labels[self.ends])

    @property
    def outcomes(self) -> float:
        """About how many independent outcomes the windows have at the longest horizon."""
        return float(np.square(self.trust[self.ends, -1]).sum())

    def targets(
        self, ends: Rows, augmentation: Augmentation
    ) -> tuple[NDArray[np.int8], NDArray[np.float32], NDArray[np.float32]]:
        """A batch's labels (windows,), and its heads' targets and weights (windows, horizons).

        A target is in its head's unit, and its weight turns the error into running sizes.
        """
        labels = self.labels[ends]
        worths = self.worths.take(ends, 0)
        moves = self.moves.take(ends, 0) / worths
        np.subtract(UP + DOWN, labels, out=labels, where=augmentation.mirrored)
        np.negative(moves, out=moves, where=augmentation.mirrored[:, None])
        return labels, moves, _MOVE_WEIGHT * self.trust.take(ends, 0) * worths * worths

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


def windows_at(inputs: NDArray[np.float32], ends: Rows) -> NDArray[np.float32]:
    """(10, windows, width) the windows that end at those events."""
    return inputs.take(LAGS[:, None] + ends, 0)


def _columns(model: Model, history: History) -> tuple[NDArray[Any], ...]:
    """A history's inputs, labels, moves, worths and trust.

    An event with an odd book in its window, or among the mids of its label, gets no label. So
    neither training nor the gate sees it.
    """
    spec = model.spec
    marks = marks_of(history, spec)
    inputs, units_bps = inputs_and_units(model, history, marks)
    moves, worths, _ = targets_of(history, spec, marks, units_bps)
    labels = labels_of(history, spec.label).copy()
    for odd in np.flatnonzero(marks == ODD):
        labels[max(odd - spec.label.delay, 0) : odd + WINDOW] = NO_LABEL
    return inputs, labels, moves, worths, _trust(history, spec)


def _trust(history: History, spec: Spec) -> NDArray[np.float32]:
    """(events, horizons) the weight of each move in the loss, which is one for each horizon."""
    spanned = scores.events_per_horizon(history.ts_ns, spec.horizons_ns)
    return np.tile(scores.trust(spanned).astype(np.float32), (len(history), 1))


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """`np.concatenate`, without its copy of a single part."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
