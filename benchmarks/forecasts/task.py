"""One market as every forecaster is asked about it, and the scores of their answers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from adapters import scores, targets
from adapters.conditions import marks_of
from adapters.history import History
from adapters.model import Card, Model
from adapters.recipe import DEFAULT_SPEC
from adapters.training.samples import Samples, full_windows

LEARNT = 0.65  # the share of a market's events that comes before the scored ones
SLOW_GAP_NS = 10**9  # a feed with longer gaps is compared at the longer horizons
BLOCKS = 20
DRAWS = 400


@dataclass
class Answer:
    """A forecaster's answer for every event; NaN and -1 where it gave none."""

    expected_bps: np.ndarray  # (events, horizons)
    sigma_bps: np.ndarray  # (events, horizons)
    calls: np.ndarray  # (events,)
    is_adapted: np.ndarray  # (events,) an adapter gave it

    @staticmethod
    def blank(events):
        unknown = np.full((events, len(DEFAULT_SPEC.horizons)), np.nan, np.float32)
        return Answer(unknown, unknown.copy(), np.full(events, -1, np.int8), np.zeros(events, bool))


@dataclass
class Task:
    history: History
    cut: int  # the first scored event

    @staticmethod
    def of(history):
        return Task(history, int(LEARNT * len(history)))

    @property
    def market(self):
        return self.history.symbol

    @cached_property
    def samples(self):
        return Samples.of(Model(Card(DEFAULT_SPEC), {}), [self.history])

    @cached_property
    def moves(self):
        """(events, horizons) in basis points."""
        return targets.moves_bps(
            self.history.ts_ns, self.history.fresh, self.history.mids, DEFAULT_SPEC.horizons_ns
        )

    @cached_property
    def scales(self):
        """(events, horizons) the running sizes in which `samples` has its moves."""
        marks = marks_of(self.history, DEFAULT_SPEC)
        return targets.targets_of(self.history, DEFAULT_SPEC, marks, np.zeros(len(marks))).sizes

    @cached_property
    def compared(self):
        """The indices of the horizons on which peers are compared: 1 and 5 s, or 5 and 30 s."""
        is_slow = np.median(np.diff(self.history.ts_ns)) > SLOW_GAP_NS
        return (2, 3) if is_slow else (1, 2)

    @cached_property
    def answerable(self):
        """The events that have a full window and are the last of their timestamp."""
        is_last = np.diff(self.history.ts_ns, append=-1) != 0
        return np.flatnonzero(is_last & full_windows(self.history))

    @cached_property
    def scored(self):
        return self.answerable[self.answerable >= self.cut]

    def learnable(self, stop, horizon=None):
        """The windows whose label, or move at that horizon, was known before the event `stop`."""
        ends = self.samples.ends
        ends = ends[ends < stop - DEFAULT_SPEC.label.delay]
        if horizon is None:
            return ends
        ts_ns = self.history.ts_ns
        is_known = ts_ns[ends] + DEFAULT_SPEC.horizons[horizon].ns < ts_ns[stop - 1]
        return ends[is_known & np.isfinite(self.samples.moves[ends, horizon])]

    def move_scores(self, answer, horizon, events):
        """R² and slope, each as (value, low, high) with a 95% interval from resampled blocks."""
        events = events[np.isfinite(self.moves[events, horizon])]
        f = answer.expected_bps[events, horizon].astype(np.float64)
        y = self.moves[events, horizon]
        columns = np.column_stack([np.ones(len(y)), f, y, f * f, f * y, y * y])
        blocks = np.array([block.sum(0) for block in np.array_split(columns, BLOCKS)])
        drawn = blocks[np.random.default_rng(0).integers(BLOCKS, size=(DRAWS, BLOCKS))].sum(1)
        r2, _, slope = scores.move_scores(np.vstack([blocks.sum(0), drawn]))
        return _with_interval(r2), _with_interval(slope)

    def confusion(self, answer):
        return scores.confusion(self.samples.labels[self.scored], answer.calls[self.scored])


def _with_interval(values):
    drawn = values[1:][np.isfinite(values[1:])]
    low, high = np.percentile(drawn, [2.5, 97.5]) if len(drawn) else (np.nan, np.nan)
    return float(values[0]), float(low), float(high)
