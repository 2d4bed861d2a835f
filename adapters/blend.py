"""From a network's raw outputs to an expected move that is honest in size.

A raw head is dangerous on a market that it does not know. So each symbol and horizon has a ridge
regression of matured outcomes on the outputs and a few inputs, which starts at zero. A running
slope of outcomes on that regression's own forecasts then scales it down wherever it has stopped
working.

Beside an adapter, the base has a regression of its own, so that the two can be compared. It
forecasts only the events that `adapters.maturing` draws, as no others are scored.
"""

import numpy as np

from adapters import maturing
from adapters.compiling import inlined
from adapters.context import Context
from adapters.features import Feature
from adapters.maturing import MATURING, NOT_DRAWN, RING
from adapters.numerics import Floats, Record, Row, bounded
from adapters.spec import CLASSES, DOWN, UP, WIDTH
from adapters.targets import CLIP, SCALE, follow_scale, head_worth

# The columns of `sums`. F is a forecast and Y its outcome, in bps. GAIN and SKILL are in squared
# running sizes: the base head's squared error less the served head's, and Y² less the blend's.
WEIGHT, F, Y, FF, FY, YY, GAIN, SKILL = range(8)
SUMS = 8
_SERVED, _BASE = range(2)

# The terms of the regression, and how far from zero each one's weight is expected to lie.
_HEAD, _BASE_HEAD, _SHORTER_HEAD, _LEAN, _IMBALANCE, _RETURN, _FLOW, _TRADED = range(8)
_PRIOR_DEVIATIONS = np.array([0.4, 0.15, 0.2, 0.5, 0.05, 0.05, 0.05, 0.05])
_PENALTIES = _PRIOR_DEVIATIONS**-2
_TERMS = len(_PENALTIES)

# The regression remembers a share of its outcomes, since a young symbol's models soon improve.
_MEMORY_SHARE = 0.3
_SHORTEST_MEMORY = 1_000.0  # independent outcomes
_LONGEST_MEMORY = 4_000.0
_RECENT_MEMORY = 220.0
_FIRST_SLOPE = 0.6
_STEEPEST_SLOPE = 1.1
_LONG_PRECISION = 3.0  # of the long slope's prior, _FIRST_SLOPE
_RECENT_PRECISION = 10.0  # of the recent slope's prior, the long slope
_LONG, _RECENT = range(2)
_FIRST_HEAD = len(CLASSES)  # among a network's outputs

_FORECAST = np.dtype(  # all in running sizes
    [
        ("terms", np.float32, _TERMS),
        ("fitted", np.float32),  # what the regression makes of them
        ("expected", np.float32),  # and the slope of that
    ]
)
_FIT = np.dtype(
    [
        ("slope", np.float64),
        ("weights", np.float32, _TERMS),
        ("fitted_squares", np.float64, 2),  # _LONG and _RECENT sums of fitted²
        ("fitted_products", np.float64, 2),  # and of fitted × outcome
        ("turn", np.int64),  # the weight that is refined next
        ("cross", np.float32, _TERMS),  # the sums of terms × outcome
        ("gram", np.float32, (_TERMS, _TERMS)),  # and of terms × terms
        ("forecasts", _FORECAST, RING + 1),  # of the drawn events, and last of one that is not
    ]
)
BLEND = np.dtype(
    [
        ("scale", SCALE),
        ("noise", np.float64),  # the mean square of an outcome, in running sizes
        ("sample", MATURING),
        ("fits", _FIT, 2),  # _SERVED and _BASE
    ]
)


def start_base(blends: Record) -> None:
    """When an adapter takes over from the base, the base goes on from the fit that it served."""
    blends["fits"][..., _BASE] = blends["fits"][..., _SERVED]


@inlined
def on_event(
    blend: Record,
    horizon_ns: int,
    head: int,
    fresh: bool,
    ready: bool,
    ts_ns: int,
    close_ns: int,
    mid: float,
    unit_bps: float,
    row: Row,
    served: Row,
    base: Row,
    is_adapted: bool,
    scorable: bool,
    sums: Floats,
) -> float:
    """Learn from the outcomes that an event matures, and return its expected move in bps.

    `blend` is the BLEND of the symbol and of the horizon with index `head`. `row` holds the event's
    inputs, and `served` and `base` the two networks' outputs. An event without a full window is not
    `ready`, and gives NaN. Matured forecasts that were `scorable` are added to `sums` (2, SUMS).
    """
    if fresh:
        maturing.clear(blend.sample)
    while maturing.is_due(blend.sample, horizon_ns, ts_ns):
        _mature(blend, is_adapted, sums)
    size = follow_scale(blend.scale, horizon_ns, fresh, ts_ns, mid)
    if not ready:
        return np.nan
    if not size > 0:
        return 0.0

    place = NOT_DRAWN
    if ts_ns <= close_ns - horizon_ns:
        place = maturing.draw(blend.sample, blend.scale, horizon_ns, size, scorable)
    # Terms other than heads foresee about one step of the mid, however wild the market becomes.
    step = np.float32(blend.scale.step)
    damping = step / np.sqrt(step * step + np.float32(size * size))
    event = (head, np.float32(head_worth(unit_bps, size)), damping, row)
    if place == NOT_DRAWN:
        return size * _forecast(blend.fits[_SERVED], RING, *event, served, base)
    if is_adapted:
        _forecast(blend.fits[_BASE], place, *event, base, base)
    return size * _forecast(blend.fits[_SERVED], place, *event, served, base)


@inlined
def _forecast(
    fit: Record,
    place: int,
    head: int,
    worth: np.float32,
    damping: np.float32,
    row: Row,
    own: Row,
    base: Row,
) -> float:
    """Keep the forecast from a model's `own` outputs at this place, and return it."""
    forecast = fit.forecasts[place]
    terms = forecast.terms
    terms[_HEAD] = bounded(worth * own[_FIRST_HEAD + head], CLIP)
    terms[_BASE_HEAD] = bounded(worth * base[_FIRST_HEAD + head], CLIP)
    terms[_SHORTER_HEAD] = bounded(worth * own[_FIRST_HEAD + max(head - 1, 0)], CLIP)
    terms[_LEAN] = damping * bounded(own[UP] - own[DOWN], 1.0)
    if len(row) > WIDTH:
        terms[_IMBALANCE] = damping * row[Feature.BEST_IMBALANCE]
        terms[_RETURN] = damping * row[Context.RETURN_3S]
        terms[_FLOW] = damping * row[Context.FLOW_3S]
        terms[_TRADED] = damping * row[Context.TRADED_3S]
    fitted = np.float32(0)
    for term in range(_TERMS):
        fitted += fit.weights[term] * terms[term]
    forecast.fitted = fitted
    forecast.expected = fit.slope * fitted
    return float(forecast.expected)


@inlined
def _mature(blend: Record, is_adapted: bool, sums: Floats) -> None:
    """Score the oldest forecast against the mid that stood before this event, and learn from it."""
    place = blend.sample.oldest
    drawn = blend.sample.drawn[place]
    weight = maturing.release(blend.sample)
    outcomes = blend.sample.outcomes
    move_bps = 1e4 * (blend.scale.mid - drawn.mid) / drawn.mid
    outcome = bounded(move_bps / drawn.size, CLIP)

    rate = min(weight / min(outcomes, 1_000.0), 1.0)
    blend.noise += rate * (outcome * outcome + 1e-3 - blend.noise)
    noise = blend.noise + 5 / (outcomes + 5)  # a few calm outcomes prove no calm market
    memory = min(max(_MEMORY_SHARE * outcomes, _SHORTEST_MEMORY), _LONGEST_MEMORY)
    lesson = (outcome, weight, memory / (memory + weight), noise)
    for model in range(1 + is_adapted):
        fit = blend.fits[model]
        forecast = fit.forecasts[place]
        if drawn.scored:
            _score(drawn, forecast, move_bps, outcome, sums[model])
        _refit(fit, forecast.terms, *lesson)
        _follow_slope(fit, forecast.fitted, *lesson)


@inlined
def _score(drawn: Record, forecast: Record, move_bps: float, outcome: float, sums: Floats) -> None:
    events = drawn.events * drawn.scored
    expected_bps = float(forecast.expected) * drawn.size
    sums[WEIGHT] += events
    sums[F] += events * expected_bps
    sums[Y] += events * move_bps
    sums[FF] += events * expected_bps * expected_bps
    sums[FY] += events * expected_bps * move_bps
    sums[YY] += events * move_bps * move_bps
    base_miss = outcome - forecast.terms[_BASE_HEAD]
    served_miss = outcome - forecast.terms[_HEAD]
    blend_miss = outcome - forecast.expected
    sums[GAIN] += events * (base_miss * base_miss - served_miss * served_miss)
    sums[SKILL] += events * (outcome * outcome - blend_miss * blend_miss)


@inlined
def _refit(
    fit: Record, terms: Row, outcome: float, weight: float, left: float, noise: float
) -> None:
    """Add an outcome to the ridge regression, and refine one weight by a step of Gauss-Seidel.

    One step for each outcome keeps up with the solution, and costs every outcome the same.
    """
    kept = np.float32(left)
    # The tiny number keeps the sums of an idle term from fading into slow denormal ones.
    tiny = np.float32(1e-9)
    for one in range(_TERMS):
        weighted = (terms[one] + tiny) * np.float32(weight)
        fit.cross[one] = kept * fit.cross[one] + weighted * np.float32(outcome)
        for other in range(_TERMS):
            fit.gram[one, other] = kept * fit.gram[one, other] + weighted * (terms[other] + tiny)
    turn = fit.turn
    fit.turn = (turn + 1) % _TERMS
    penalty = noise * _PENALTIES[turn]
    residual = fit.cross[turn] - penalty * fit.weights[turn]
    for other in range(_TERMS):
        residual -= fit.gram[turn, other] * fit.weights[other]
    fit.weights[turn] += residual / (fit.gram[turn, turn] + penalty)


@inlined
def _follow_slope(
    fit: Record, fitted: float, outcome: float, weight: float, left: float, noise: float
) -> None:
    """The recent slope of outcomes on what was fitted before they were known, near the long one."""
    for span, kept in ((_LONG, left), (_RECENT, max(1 - weight / _RECENT_MEMORY, 0.0))):
        fit.fitted_squares[span] = kept * fit.fitted_squares[span] + weight * fitted * fitted
        fit.fitted_products[span] = kept * fit.fitted_products[span] + weight * fitted * outcome
    long_slope = _shrunk(fit, _LONG, _FIRST_SLOPE, _LONG_PRECISION * noise)
    slope = _shrunk(fit, _RECENT, long_slope, _RECENT_PRECISION * noise)
    fit.slope = min(max(slope, 0.0), _STEEPEST_SLOPE)


@inlined
def _shrunk(fit: Record, span: int, prior: float, precision: float) -> float:
    products = fit.fitted_products[span] + prior * precision
    return float(products / (fit.fitted_squares[span] + precision))
