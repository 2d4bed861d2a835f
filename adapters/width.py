"""The width of a forecast: the standard deviation of the move around the expected one.

The mid's variance in a second is followed over four spans of time. From the two longest comes the
usual variance of a move at any horizon. For each symbol and horizon, a regression then learns by
what factor a forecast's squared error differs from that, given what the market is doing now. Its
terms and weights are never negative, so no single one can take the width to zero.
"""

import numpy as np

from adapters import priors, ridge
from adapters.compiling import inlined
from adapters.conditions import RESCALED, USUAL
from adapters.context import Context
from adapters.maturing import RING
from adapters.numerics import Record, Row, fading, squared
from adapters.ridge import TERMS
from adapters.spec import FLAT, WIDTH

# The terms. The first three variances are against the usual one.
_CONSTANT, _VARIANCE_300MS, _VARIANCE_3S, _VARIANCE_60S = range(4)
_UNREST = 4  # the squared chance that the label is not flat
_BURST = 5  # sudden trades, a sudden move or a spread that has just opened
_EXPECTED_STEPS = 6  # the expected move times a step of the mid, which may or may not come
_EXPECTED_SQUARE = 7

_SPANS_SECONDS = np.array([0.3, 3.0, 60.0])
_LONG_SECONDS = 1_500.0
_FIRST_SPAN_SECONDS = 2.0  # a new symbol's spans grow from this, by half of the time that passes
_RESCALED_SPAN_SECONDS = 120.0
_MOST_RISE = 8.0  # the long variance follows a storm as if it were this many times the usual
_UNSEEN_MOVE_BPS = 1.0  # beside half the spread
_LEAST_VARIANCE = 1e-8  # bps² in a second; it keeps a frozen mid's from becoming denormal
_LARGEST_TERM = np.float32(100)
_LEAST_FACTOR = np.float32(0.07)
_LARGEST_MISS = 20.0  # times the variance that was forecast, in the regression
_LARGEST_LEVEL_MISS = 60.0  # and in the level, which restores what that limit cuts off
_NOISE = 10.0
_LEVEL_MEMORY = 300.0  # independent outcomes
_LEVEL_PRIOR = 30.0  # outcomes that speak for a level of 1

# The columns of the live scores: events, then their sums of (error / sigma)², |move|, |move| / b
# and log b, where b is hypot(sigma, expected).
SUMS = 5
EVENTS, SQUARED_SIGMAS, ABSOLUTE_MOVES, ABSOLUTE_WIDTHS, LOG_WIDTHS = range(SUMS)

VARIANCES = np.dtype(  # of one symbol's mid, in bps² in a second
    [
        ("last_ns", np.int64),
        ("mid", np.float64),
        ("span_seconds", np.float64),  # no variance goes by a longer time than this
        ("short", np.float64, len(_SPANS_SECONDS)),
        ("long", np.float64),
        ("calm", np.float64),  # the long one before an upheaval, which comes back after it
        ("usual", np.float64),
        ("terms", np.float32, TERMS),  # of the newest event, but for those that need a horizon
    ]
)
_FORECAST = np.dtype(
    [
        ("terms", np.float32, TERMS),
        ("usual", np.float32),  # bps²; the usual variance of a move
        ("factor", np.float32),  # what the regression makes of the terms
        ("sigma", np.float32),  # bps
    ]
)
WIDTH_FIT = np.dtype(  # of one symbol and horizon
    [
        *ridge.FIELDS,
        ("errors", np.float64),  # the faded sum of squared errors,
        ("factors", np.float64),  # and that of what the regression had made of them
        ("level", np.float64),  # their ratio
        ("forecasts", _FORECAST, RING + 1),  # of the drawn events, and last of one that is not
    ]
)


@inlined
def on_event(variances: Record, event: Record, row: Row, outputs: Row) -> None:
    """Move a symbol's VARIANCES on by an EVENT of `adapters.blend` whose book is not odd."""
    _follow(variances, event)
    # A short calm proves little, so the span is taken to hold one more move than was seen in it.
    unseen = squared(event.spread_bps / 2 + _UNSEEN_MOVE_BPS) / variances.span_seconds
    variances.usual = (variances.short[-1] + variances.long) / 2 + unseen
    per_usual = 1 / variances.usual
    terms = variances.terms
    terms[_CONSTANT] = 1
    for span in range(len(_SPANS_SECONDS)):
        terms[_VARIANCE_300MS + span] = min(variances.short[span] * per_usual, _LARGEST_TERM)
    terms[_UNREST] = 3 * squared(1 - outputs[FLAT]) if event.is_ready else 1.0
    if len(row) > WIDTH:
        opened = max(row[Context.SPREAD_CHANGE_3S], 0)
        sudden = squared(row[Context.TRADED_3S]) + squared(row[Context.RETURN_300MS])
        terms[_BURST] = (sudden + squared(opened)) / 3


@inlined
def _follow(variances: Record, event: Record) -> None:
    is_new = not variances.span_seconds
    if is_new:  # the guess is a move of half the spread in two seconds
        variances.span_seconds = _FIRST_SPAN_SECONDS
        variances.calm = squared(event.spread_bps) / 8
    if is_new or event.mark == RESCALED:
        variances.span_seconds = min(variances.span_seconds, _RESCALED_SPAN_SECONDS)
        variances.long = variances.calm
        for span in range(len(_SPANS_SECONDS)):
            variances.short[span] = variances.calm
    elif event.mark == USUAL:
        seconds = 1e-9 * max(event.ts_ns - variances.last_ns, 0)
        square = squared(1e4 * (event.mid - variances.mid) / event.mid) + _LEAST_VARIANCE * seconds
        variances.span_seconds = min(variances.span_seconds + seconds / 2, _LONG_SECONDS)
        per_longest = 1 / variances.span_seconds
        for span in range(len(_SPANS_SECONDS)):
            rate = max(1 / _SPANS_SECONDS[span], per_longest)
            variances.short[span] = variances.short[span] * fading(seconds * rate) + square * rate
        recent = min(variances.short[-1], _MOST_RISE * variances.long)
        variances.long += min(seconds * per_longest, 1.0) * (recent - variances.long)
        if not event.is_upheaval:
            variances.calm = variances.long
    variances.last_ns = event.ts_ns
    variances.mid = event.mid


@inlined
def forecast(
    fit: Record, place: int, variances: Record, horizon_ns: int, expected: float, step: float
) -> np.float32:
    """Keep the width of an `expected` move at this place, and return it.

    `step` is the usual size of one move of the mid. All three are in bps.
    """
    if ridge.is_new(fit):
        ridge.start(fit, priors.WIDTH_WEIGHTS)
        fit.level = 1.0
    kept = fit.forecasts[place]
    kept.usual = variances.usual * (1e-9 * horizon_ns)
    share = abs(expected) / kept.usual
    for term in range(_EXPECTED_STEPS):
        kept.terms[term] = variances.terms[term]
    kept.terms[_EXPECTED_STEPS] = min(share * step, _LARGEST_TERM)
    kept.terms[_EXPECTED_SQUARE] = min(share * abs(expected), _LARGEST_TERM)
    kept.factor = _LEAST_FACTOR + ridge.fitted(fit, kept.terms)
    kept.sigma = np.sqrt(kept.usual * np.float32(fit.level) * kept.factor)
    return np.float32(kept.sigma)


@inlined
def learn(fit: Record, place: int, error_bps: float, weight: float) -> None:
    """Learn from the error of the forecast at this place, as so many independent outcomes."""
    kept = fit.forecasts[place]
    if not kept.usual:  # it was made by a release that gave no widths
        return
    square = squared(error_bps) / kept.usual
    ordinary = max(kept.factor, 0.3)
    left = ridge.REMEMBERED / (ridge.REMEMBERED + weight)
    # Where errors are large they also scatter more, so they weigh less.
    ridge.add(fit, kept.terms, min(square, _LARGEST_MISS * ordinary), weight / kept.factor, left)
    ridge.refine(fit, priors.WIDTH_WEIGHTS, _NOISE, 0.0)

    left = _LEVEL_MEMORY / (_LEVEL_MEMORY + weight)
    weight /= np.sqrt(kept.factor)
    largest = _LARGEST_LEVEL_MISS * ordinary * fit.level
    fit.errors = left * fit.errors + weight * min(square + 1e-6, largest)
    fit.factors = left * fit.factors + weight * kept.factor
    fit.level = (fit.errors + _LEVEL_PRIOR) / (fit.factors + _LEVEL_PRIOR)


@inlined
def score(
    fit: Record, place: int, expected_bps: float, move_bps: float, events: float, sums: Record
) -> None:
    """Add the forecast at this place to the (SUMS,) of the live scores."""
    sigma = fit.forecasts[place].sigma
    if not sigma:
        return
    width = np.sqrt(np.float32(squared(sigma) + squared(expected_bps)))
    sums[EVENTS] += events
    sums[SQUARED_SIGMAS] += events * squared((move_bps - expected_bps) / sigma)
    sums[ABSOLUTE_MOVES] += events * abs(move_bps)
    sums[ABSOLUTE_WIDTHS] += events * abs(move_bps) / width
    sums[LOG_WIDTHS] += events * np.log(width)
