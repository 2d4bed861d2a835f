"""Scores of calls, probabilities and expected moves.

A confusion matrix is (..., 3, 3) counts, indexed [truth, call].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from adapters.spec import DOWN, FLAT, UP

Counts = NDArray[Any]
Classes = NDArray[np.integer]
Probabilities = NDArray[np.floating]  # (events, 3)
Score = NDArray[np.float64]  # one per matrix; a NumPy scalar for a single one

BLOCK = 50  # events; several label horizons, so that neighbouring blocks are nearly independent
MAX_BLOCKS = 40  # a long series gets longer blocks, which also span slow changes of the market
_FAINT = 0.02  # of the outcomes' size; a smaller forecast has no slope worth showing


def confusion(truth: Classes, call: Classes) -> NDArray[np.int64]:
    """(3, 3) counts. Events that lack a label or a call (a negative class) are left out."""
    both = (truth >= 0) & (call >= 0)
    return np.bincount(3 * truth[both].astype(np.int64) + call[both], minlength=9).reshape(3, 3)


def calls(probabilities: Probabilities, weights: ArrayLike) -> NDArray[np.int8]:
    """(events,) the class-balanced call by a model's `call` weights; -1 for NaN probabilities."""
    call = (probabilities * np.asarray(weights)).argmax(-1)
    return np.where(np.isnan(probabilities[..., 0]), -1, call).astype(np.int8)


def best_call(probabilities: Probabilities) -> NDArray[np.float32]:
    """(3,) the `call` weights with the highest macro-F1 that calibrated probabilities expect.

    That expectation is far less noisy than the score on a few thousand labels. Up and down get the
    same weight.
    """
    options = np.geomspace(1 / 8, 32, 65).astype(np.float32)
    down, flat, up = probabilities.T
    # Each event is called flat by the options below its own, and to its likelier side from there.
    first = np.searchsorted(options, flat / np.maximum(np.maximum(down, up), 1e-30))
    expected = np.zeros((len(options), 3, 3))
    for side, events in ((DOWN, down >= up), (UP, down < up)):
        for kind, given in enumerate(probabilities[events].T):
            expected[:, kind, side] = np.bincount(first[events], given, 66).cumsum()[:-1]
    expected[..., FLAT] = probabilities.sum(0, dtype=np.float64) - expected.sum(-1)
    weight = options[macro_f1(expected).argmax()]
    return np.array([weight, 1, weight], np.float32)


def accuracy(counts: Counts) -> Score:
    return _ratio(_hits(counts).sum(-1), counts.sum((-2, -1)))


def precision(counts: Counts) -> Score:
    """The mean over the three classes."""
    return _class_mean(_hits(counts), counts.sum(-2))


def recall(counts: Counts) -> Score:
    """The mean over the three classes."""
    return _class_mean(_hits(counts), counts.sum(-1))


def macro_f1(counts: Counts) -> Score:
    """From 0 to 1. A class with no truth and no call counts as 0."""
    return _class_mean(2 * _hits(counts), counts.sum(-1) + counts.sum(-2))


def mcc(counts: Counts) -> Score:
    """Matthews' correlation for several classes; 0 where truth or call never varies."""
    counts = counts.astype(np.float64)
    total = counts.sum((-2, -1))
    truths = counts.sum(-1)
    called = counts.sum(-2)
    covariance = _hits(counts).sum(-1) * total - (truths * called).sum(-1)
    variances = (total**2 - (truths**2).sum(-1)) * (total**2 - (called**2).sum(-1))
    return _ratio(covariance, np.sqrt(np.maximum(variances, 0)))


def win_rate(counts: Counts) -> Score:
    """The share of the calls of up or down that were right."""
    return _ratio(
        counts[..., DOWN, DOWN] + counts[..., UP, UP], counts[..., [DOWN, UP]].sum((-2, -1))
    )


def losses(truth: Classes, probabilities: Probabilities) -> NDArray[np.float64]:
    """(events,) each event's log-loss, in nats."""
    given = probabilities[np.arange(len(truth)), truth].astype(np.float64)
    return -np.log(np.maximum(given, 1e-12))


def log_loss(truth: Classes, probabilities: Probabilities) -> float:
    return float(losses(truth, probabilities).mean())


def calibration(
    truth: Classes, probabilities: Probabilities, bins: int = 10
) -> NDArray[np.float64]:
    """(3, bins, 3) by class and band of probability: events, mean probability, share come true."""
    table = np.zeros((3, bins, 3))
    for kind, given in enumerate(probabilities.T):
        band = np.minimum((given * bins).astype(np.int64), bins - 1)
        events, expected, seen = (
            np.bincount(band, weights, bins) for weights in (None, given, truth == kind)
        )
        table[kind] = np.stack([events, _ratio(expected, events), _ratio(seen, events)], -1)
    return table


def move_scores(sums: NDArray[np.float64]) -> tuple[Score, Score, Score]:
    """R² against no move, correlation, and the slope of outcome on forecast; NaN where unknown.

    `sums` is (..., 6 or more): the weight, then the weighted sums of f, y, f², fy and y², for
    forecasts f and outcomes y. The slope is through zero, as a forecast has no intercept. It is
    unknown for a forecast that has shrunk to almost nothing, where it would be noise.
    """
    weight, f, y, ff, fy, yy = np.moveaxis(sums[..., :6], -1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        spreads = np.sqrt((weight * ff - f * f) * (weight * yy - y * y))
        slopes = np.where(ff >= _FAINT**2 * yy, fy / ff, np.nan)
        figures = np.array([(2 * fy - ff) / yy, (weight * fy - f * y) / spreads, slopes])
    r2, correlation, slope = np.where(np.isfinite(figures), figures, np.nan)
    return r2, correlation, slope


def width_scores(sums: NDArray[np.float64]) -> tuple[Score, Score]:
    """The root mean square of error / sigma, and the widths' gain in nats; NaN where unknown.

    `sums` is (..., 5): the weight, then the weighted sums of (error / sigma)², |y|, |y| / b and
    log b, for outcomes y and b = hypot(sigma, expected). The gain is the mean of -log b - |y| / b
    less that of a constant width, with each at its best scale.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        squares, moves, widths, logs = np.moveaxis(sums[..., 1:] / sums[..., :1], -1, 0)
        figures = np.array([np.sqrt(squares), np.log(moves / widths) - logs])
    ratio, gain = np.where(np.isfinite(figures), figures, np.nan)
    return ratio, gain


def block_error(differences: NDArray[np.floating], block: int = BLOCK) -> float:
    """The standard error of a series' mean, from blocks of it; infinite with fewer than two."""
    blocks = min(len(differences) // block, MAX_BLOCKS)
    if blocks < 2:
        return float("inf")
    means = [part.mean() for part in np.array_split(differences, blocks)]
    return float(np.std(means, ddof=1) / np.sqrt(blocks))


def events_per_horizon(ts_ns: NDArray[np.int64], horizons_ns: NDArray[np.int64]) -> Score:
    """(horizons,) how many events an event's horizon holds on average, with the event itself."""
    if not len(ts_ns):
        return np.ones(len(horizons_ns))
    rising_ns = np.maximum.accumulate(ts_ns)
    events = np.arange(0, len(ts_ns), len(ts_ns) // 4_096 + 1)
    beyond = np.searchsorted(rising_ns, rising_ns[events] + horizons_ns[:, None], "right")
    return np.asarray((beyond - events).mean(1))


def trust(spanned: Score) -> Score:
    """The weight in a loss of a head whose horizon holds so many events.

    A long horizon on a fast feed has few independent outcomes, which a network learns by heart.
    """
    return np.asarray(spanned**-0.5)


def block_confusions(truth: Classes, call: Classes, block: int) -> NDArray[np.int64]:
    """(blocks, 3, 3) the counts of consecutive blocks of at least `block` events."""
    blocks = min(max(len(truth) // block, 1), MAX_BLOCKS)
    parts = zip(np.array_split(truth, blocks), np.array_split(call, blocks), strict=True)
    return np.array([confusion(*part) for part in parts])


def difference(score: Callable[[Counts], Score], one: Counts, other: Counts) -> tuple[float, float]:
    """One forecaster's score less another's, and its standard error, from (blocks, 3, 3) counts.

    The error is the jackknife's, since such a score is no mean of its blocks' scores.
    """
    whole = score(one.sum(0)) - score(other.sum(0))
    without_each = score(one.sum(0) - one) - score(other.sum(0) - other)
    return float(whole), float(np.sqrt((len(one) - 1) * without_each.var()))


def _hits(counts: Counts) -> Counts:
    return np.diagonal(counts, axis1=-2, axis2=-1)


def _ratio(above: Counts, below: Counts) -> Score:
    return np.asarray(above / np.where(below == 0, 1, below), np.float64)[()]


def _class_mean(above: Counts, below: Counts) -> Score:
    return np.asarray(_ratio(above, below).mean(-1))[()]
