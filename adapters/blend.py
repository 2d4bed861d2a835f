"""From a network's raw outputs to an expected move that is honest in size, and its width.

A raw head is dangerous on a market that it does not know. So each symbol and horizon has a ridge
regression of matured outcomes on the base's outputs and a few inputs, which starts from what other
markets taught. A running slope of outcomes on that regression's own forecasts then scales it down
wherever it has stopped working.

An adapter gets a second regression, on its own outputs and on the first one's forecast. The first
goes on beside it, so that the two can be compared, and the base can take over again at any time.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters import maturing, priors, ridge, stacking, width
from adapters.compiling import inlined, spliced
from adapters.conditions import ODD, RESCALED, USUAL
from adapters.context import Context
from adapters.maturing import MATURING, NOT_DRAWN, RING
from adapters.numerics import Floats, Record, Row, bounded, bounded_32, copy_record, squared
from adapters.ridge import TERMS
from adapters.signals import DESCRIBED
from adapters.spec import CLASSES, DOWN, MAX_HORIZONS, UP, WIDTH
from adapters.targets import CLIP, SCALE, follow_scale, head_worth, restart_scale, ripeness

# The columns of `sums`. F is a forecast and Y its outcome, in bps. GAIN and SKILL are in squared
# running sizes: the base head's squared error less the served head's, and Y² less the blend's.
WEIGHT, F, Y, FF, FY, YY, GAIN, SKILL = range(8)
SUMS = 8
_SERVED, _BASE = range(2)

# The terms of a regression.
_HEAD = 0
_FROM_BASE = 1  # beside an adapter, the base's expected move; otherwise the head again
# The next shorter horizon's expected move, less what its head alone would say. Outcomes come sooner
# there, so this hands on what has been learnt.
_FROM_SHORTER = 2
_LEAN, _MICRO_PRICE, _RETURN, _FLOW, _TRADED = range(3, TERMS)
_USUAL_HEAD_WEIGHT = np.float32(0.75)

_LEVERAGE = 0.15  # an outcome weighs less the larger its terms are, so that freaks teach little
_LEFT_BY_A_SWAP = 0.3
_RECENT_MEMORY = 170.0  # independent outcomes
_STEEPEST_SLOPE = 1.05
# The long slope's prior is 1, but less below a second, where a base is most often too sure.
_SHORT_NS = 10**9
_SHORT_SLOPE = 0.6
_LONG_PRECISION = 6.0
_RECENT_PRECISION = 2.0  # of the recent slope's prior, the long slope
_LONG, _RECENT = range(2)
_FIRST_HEAD = len(CLASSES)  # among a network's outputs
_UNKNOWN, _ON_BASE, _ON_ADAPTER = range(3)

_AT_HORIZON = np.dtype(  # what is known of the event in hand at one horizon
    [
        ("place", np.int64),  # of its forecast, among those that wait for their outcome
        ("size", np.float32),  # bps; the running size of moves, or 0 if no move can be expected
        ("step", np.float32),  # bps; the usual size of one move of the mid
        ("worth", np.float32),  # see `head_worth`
        ("damping", np.float32),  # of the terms other than heads
    ]
)
EVENT = np.dtype(  # the event in hand
    [
        ("ts_ns", np.int64),  # when it took place
        ("close_ns", np.int64),  # the end of its session
        ("mid", np.float64),
        ("spread_bps", np.float64),  # as `adapters.conditions` counts it
        ("unit_bps", np.float64),  # of its heads; 0 for a "book" input
        ("least_unit", np.float64),  # see `Spec`
        ("mark", np.int64),  # of `adapters.conditions`
        ("is_ready", np.bool_),  # its window is full, and holds no odd book and no gap
        ("is_scorable", np.bool_),
        ("is_upheaval", np.bool_),  # so outcomes are scored, but not learnt from
        ("is_adapted", np.bool_),  # an adapter serves it
        ("model_number", np.int64),  # tells that adapter from others
        ("inputs", np.float32, TERMS),  # from _MICRO_PRICE on, the terms before their damping
        ("from_shorter_bps", np.float32, 2),  # of _SERVED and _BASE, from one horizon to the next
        ("signals", DESCRIBED),
        ("at", _AT_HORIZON, MAX_HORIZONS),
    ],
    align=True,
)
_FORECAST = np.dtype(  # all in running sizes
    [
        ("terms", np.float32, TERMS),
        ("fitted", np.float32),  # what the regression makes of them
        ("expected", np.float32),  # the slope of that, and what any signals add
    ]
)
_FIT = np.dtype(
    [
        *ridge.FIELDS,
        ("slope", np.float64),
        ("first_slope", np.float64),
        ("fitted_squares", np.float64, 2),  # _LONG and _RECENT sums of fitted²
        ("fitted_products", np.float64, 2),  # and of fitted × outcome
        ("forecasts", _FORECAST, RING + 1),  # of the drawn events, and last of one that is not
    ]
)
BLEND = np.dtype(
    [
        ("scale", SCALE),
        ("noise", np.float64),  # the mean square of an outcome, in running sizes
        ("served_by", np.int64),  # what kind of model the _SERVED fit is for
        ("model_number", np.int64),  # and which one, or 0 if that is not known
        ("sample", MATURING),
        ("fits", _FIT, 2),  # _SERVED, and beside an adapter _BASE
        ("width", width.WIDTH_FIT),
    ]
)


@inlined
def forecast(
    event: Record,
    horizons_ns: NDArray[np.int64],
    state: tuple[Any, ...],
    row: Row,
    served: Row,
    base: Row,
    out: Row,
) -> None:
    """Learn from the outcomes that an event matures, and write its expected moves and their widths.

    `state` is the symbol's VARIANCES, then its BLEND, MOVE_SCORES and STACK by horizon. Scorable
    forecasts that mature are added to those scores, and the stacks are touched only if the event
    has signals. `row` has the event's inputs, and `served` and `base` the two networks' outputs.
    `out` is (2 × horizons,).
    """
    variances, blends, scores, stacks = state
    horizons = len(blends)
    if event.mark == ODD:  # the price lies somewhere between the quotes
        for head in range(horizons):
            usual = variances.usual * (1e-9 * horizons_ns[head])
            out[head] = 0
            out[horizons + head] = np.sqrt(usual + squared(event.spread_bps) / 4)
        return
    # Each step waits long for the one before. Step by step, the processor overlaps the horizons.
    for head in range(horizons):
        _advance(blends[head], horizons_ns[head], event, event.at[head], scores[head], stacks[head])
    width.on_event(variances, event, row, served)
    _share_inputs(event, row)
    for head in range(horizons):
        out[head] = _expected_bps(blends[head], head, event, served, base, stacks[head])
    for head in range(horizons):
        at = event.at[head]
        out[horizons + head] = width.forecast(
            blends[head].width, at.place, variances, horizons_ns[head], out[head], at.step
        )


@inlined
def _share_inputs(event: Record, row: Row) -> None:
    """Fill in the terms that all horizons share.

    Inputs that tell much the same are added into one term, since each term costs time and evidence.
    """
    event.from_shorter_bps[_SERVED] = event.from_shorter_bps[_BASE] = 0
    if len(row) > WIDTH:
        inputs = event.inputs
        inputs[_MICRO_PRICE] = row[Context.MICRO_PRICE]
        inputs[_RETURN] = 0.6 * (row[Context.RETURN_3S] + row[Context.RETURN_300MS])
        inputs[_FLOW] = 0.6 * (row[Context.FLOW_3S] + row[Context.CANCELLED_1S])
        inputs[_TRADED] = 0.6 * (row[Context.TRADED_3S] + row[Context.TRADED_300MS])


@spliced
def _advance(
    blend: Record, horizon_ns: int, event: Record, at: Record, scores: Record, stack: Record
) -> None:
    """Move one horizon on to the event: learn from what has matured, and fill `at`."""
    _follow_adapter(blend, event)
    _follow_model(blend, horizon_ns, event.is_adapted)
    if event.mark != USUAL:
        maturing.clear(blend.sample)
    while maturing.is_due(blend.sample, horizon_ns, event.ts_ns):
        _mature(blend, event, scores, stack)
    scale = blend.scale
    if event.mark == RESCALED:
        restart_scale(scale)
    size = follow_scale(scale, horizon_ns, event.mark != USUAL, event.ts_ns, event.mid)
    step = scale.step
    place = NOT_DRAWN
    if not size > 0:  # the mid has yet to move, so there is nothing to measure outcomes in
        size = step = event.unit_bps
    elif event.is_ready and event.ts_ns <= event.close_ns - horizon_ns:
        place = maturing.draw(blend.sample, scale, horizon_ns, size, event.is_scorable)
    at.place = RING if place == NOT_DRAWN else place
    at.size = size if event.is_ready else 0.0
    at.step = step
    at.worth = head_worth(scale, event.unit_bps, event.least_unit, size)
    # Terms other than heads foresee about one step of the mid, however wild the market becomes.
    at.damping = at.step / np.sqrt(np.float32(step * step + size * size))


@inlined
def _follow_adapter(blend: Record, event: Record) -> None:
    """Forget most of the adapter's regression when another adapter takes its place.

    A swap often follows a change of regime, in which the old adapter's head was of no use. That
    must not be held against the new one.
    """
    if blend.model_number == event.model_number:
        return
    if blend.model_number and blend.served_by == _ON_ADAPTER and event.is_adapted:
        fit = blend.fits[_SERVED]
        for term in range(TERMS):
            fit.cross[term] *= np.float32(_LEFT_BY_A_SWAP)
            for other in range(TERMS):
                fit.gram[term, other] *= np.float32(_LEFT_BY_A_SWAP)
        for span in (_LONG, _RECENT):
            fit.fitted_squares[span] *= _LEFT_BY_A_SWAP
            fit.fitted_products[span] *= _LEFT_BY_A_SWAP
    blend.model_number = event.model_number


@inlined
def _follow_model(blend: Record, horizon_ns: int, is_adapted: bool) -> None:
    """Start the fits from their priors, and move them as a first adapter comes or the last goes."""
    served_by = _ON_ADAPTER if is_adapted else _ON_BASE
    if blend.served_by == served_by:
        return
    if blend.served_by == _UNKNOWN:
        for model in range(2):
            blend.fits[model].first_slope = _SHORT_SLOPE if horizon_ns < _SHORT_NS else 1.0
            if ridge.is_new(blend.fits[model]):
                _start(blend.fits[model], is_adapted and model == _SERVED)
    elif is_adapted:
        copy_record(blend.fits[_BASE], blend.fits[_SERVED])
        _start(blend.fits[_SERVED], True)
    else:
        copy_record(blend.fits[_SERVED], blend.fits[_BASE])
    blend.served_by = served_by


@inlined
def _start(fit: Record, of_adapter: bool) -> None:
    ridge.start(fit, priors.ADAPTER_BLEND if of_adapter else priors.BASE_BLEND)
    fit.slope = fit.first_slope
    for span in (_LONG, _RECENT):
        fit.fitted_squares[span] = fit.fitted_products[span] = 0.0


@inlined
def _expected_bps(
    blend: Record, head: int, event: Record, served: Row, base: Row, stack: Record
) -> np.float32:
    """Keep each model's forecast for when it matures, and return the served one."""
    at = event.at[head]
    if not at.size > 0:
        return np.float32(0)
    per_size = np.float32(1) / at.size
    expected = bounded_32(at.worth * base[_FIRST_HEAD + head], CLIP)
    for model in range(_BASE if event.is_adapted else _SERVED, -1, -1):
        outputs = served if model == _SERVED else base
        fit = blend.fits[model]
        kept = fit.forecasts[at.place]
        terms = kept.terms
        terms[_HEAD] = bounded_32(at.worth * outputs[_FIRST_HEAD + head], CLIP)
        terms[_FROM_BASE] = expected
        terms[_FROM_SHORTER] = bounded_32(event.from_shorter_bps[model] * per_size, CLIP)
        terms[_LEAN] = at.damping * bounded_32(outputs[UP] - outputs[DOWN], 1.0)
        for term in range(_MICRO_PRICE, TERMS):
            terms[term] = at.damping * event.inputs[term]
        kept.fitted = ridge.fitted(fit, terms)
        kept.expected = expected = np.float32(fit.slope) * kept.fitted
        event.from_shorter_bps[model] = at.size * (expected - _USUAL_HEAD_WEIGHT * terms[_HEAD])
    if event.signals.count:
        added = np.float32(stacking.added(stack, at.place, event.signals, float(expected), at.size))
        expected += added
        for fit in blend.fits:  # to both alike, so that their scores still compare the models
            fit.forecasts[at.place].expected += added
    return np.float32(expected * at.size)


@spliced
def _mature(blend: Record, event: Record, scores: Record, stack: Record) -> None:
    """Score the oldest forecast against the mid that stood before this event, and learn from it."""
    place = blend.sample.oldest
    drawn = blend.sample.drawn[place]
    weight = maturing.release(blend.sample)
    move_bps = 1e4 * (blend.scale.mid - drawn.mid) / drawn.mid
    outcome = bounded(move_bps / drawn.size, CLIP)
    expected_bps = float(blend.fits[_SERVED].forecasts[place].expected) * drawn.size
    models = 1 + event.is_adapted
    if drawn.scored:
        events = drawn.events * drawn.scored
        width.score(blend.width, place, expected_bps, move_bps, events, scores.width_block)
        base_head = blend.fits[models - 1].forecasts[place].terms[_HEAD]
        for model in range(models):
            kept = blend.fits[model].forecasts[place]
            _score(drawn, kept, base_head, move_bps, outcome, scores.block[model])
    if event.is_upheaval:
        return

    if event.signals.count:
        stacking.learn(stack, place, event.signals.count, move_bps, weight)
    width.learn(blend.width, place, move_bps - expected_bps, weight)
    outcomes = blend.sample.outcomes
    rate = min(weight / min(outcomes, 1_000.0), 1.0)
    blend.noise += rate * (outcome * outcome + 1e-3 - blend.noise)
    # A few calm outcomes prove no calm market, and where moves are rare they come in clusters.
    noise = blend.noise + 5 / (outcomes + 5) + 0.15
    weight *= ripeness(blend.scale)
    for model in range(models):
        prior = priors.BASE_BLEND if model == models - 1 else priors.ADAPTER_BLEND
        _learn(blend.fits[model], prior, place, outcome, weight, noise)


@inlined
def _score(
    drawn: Record, kept: Record, base_head: float, move_bps: float, outcome: float, sums: Floats
) -> None:
    events = drawn.events * drawn.scored
    expected_bps = float(kept.expected) * drawn.size
    sums[WEIGHT] += events
    sums[F] += events * expected_bps
    sums[Y] += events * move_bps
    sums[FF] += events * expected_bps * expected_bps
    sums[FY] += events * expected_bps * move_bps
    sums[YY] += events * move_bps * move_bps
    base_miss = outcome - base_head
    served_miss = outcome - kept.terms[_HEAD]
    blend_miss = outcome - kept.expected
    sums[GAIN] += events * (base_miss * base_miss - served_miss * served_miss)
    sums[SKILL] += events * (outcome * outcome - blend_miss * blend_miss)


@inlined
def _learn(
    fit: Record, prior: Row, place: int, outcome: float, weight: float, noise: float
) -> None:
    kept = fit.forecasts[place]
    left = ridge.REMEMBERED / (ridge.REMEMBERED + weight)
    recent_left = max(1 - weight / _RECENT_MEMORY, 0.0)
    weight /= 1 + _LEVERAGE * ridge.dot(kept.terms, kept.terms)
    ridge.add(fit, kept.terms, outcome, weight, left)
    ridge.refine(fit, prior, noise, -np.inf)

    # The slope is that of outcomes on what was fitted before they were known. The recent one is
    # noisy, so it counts only where it lies well below the long one.
    fitted = kept.fitted
    for span, kept in ((_LONG, left), (_RECENT, recent_left)):
        fit.fitted_squares[span] = kept * fit.fitted_squares[span] + weight * fitted * fitted
        fit.fitted_products[span] = kept * fit.fitted_products[span] + weight * fitted * outcome
    long_slope = _shrunk(fit, _LONG, fit.first_slope, _LONG_PRECISION * noise)
    recent_slope = _shrunk(fit, _RECENT, long_slope, _RECENT_PRECISION * noise)
    error = np.sqrt(noise / (fit.fitted_squares[_RECENT] + _RECENT_PRECISION * noise))
    fit.slope = max(min(long_slope, recent_slope + error / 4, _STEEPEST_SLOPE), 0.0)


@inlined
def _shrunk(fit: Record, span: int, prior: float, precision: float) -> float:
    products = fit.fitted_products[span] + prior * precision
    return float(products / (fit.fitted_squares[span] + precision))
