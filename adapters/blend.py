"""From a network's raw outputs to an expected move that is honest in size.

A raw head is dangerous on a market that it does not know. So each symbol and horizon has a ridge
regression of matured outcomes on the outputs and a few inputs, which starts at zero. A running
slope of outcomes on that regression's own forecasts then scales it down wherever it has stopped
working. Both count evidence in independent outcomes, of which one horizon's events make one.

An outcome matures a horizon after its forecast, and only a sample of forecasts waits that long.
Time is cut into buckets of an eighth of a horizon. One event drawn from each bucket stands for
all of its events, so that bursts weigh as much in the regression as they do in the scores.
"""

import numpy as np

from adapters.compiling import inlined
from adapters.context import Context
from adapters.features import Feature
from adapters.numerics import Floats, Record, Row, bounded
from adapters.spec import CLASSES, DOWN, UP, WIDTH
from adapters.targets import CLIP, SCALE, follow_scale, head_worth

# The columns of `sums`. F is a forecast and Y its outcome, in bps. GAIN and SKILL are in squared
# running sizes: the base head's squared error less the served head's, and Y² less the blend's.
WEIGHT, F, Y, FF, FY, YY, GAIN, SKILL = range(8)
SUMS = 8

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
_BUCKETS = 8  # to a horizon
_RING = _BUCKETS + 2
# On a slow feed every event has a bucket of its own, which costs more than the network does. Once
# enough outcomes have been seen there, only one event in a few is sampled.
_SLOW_GAP = 1 / 16  # horizons
_ENOUGH_OUTCOMES = 5_000
_THINNING = 4

_PENDING = np.dtype(
    [
        ("ts_ns", np.int64),
        ("mid", np.float64),
        ("events", np.float32),  # of its bucket
        ("scale", np.float32),  # bps; the running size of moves
        ("fitted", np.float32),  # the regression's forecast, in running sizes
        ("expected", np.float32),  # bps
        ("scored", np.float32),  # how often each of its events counts in the scores
        ("terms", np.float32, _TERMS),
    ]
)
BLEND = np.dtype(
    [
        ("scale", SCALE),
        ("slope", np.float64),
        ("terms", np.float32, _TERMS),  # of the newest event
        ("weights", np.float32, _TERMS),
        ("bucket_ns", np.int64),  # when the newest bucket began
        ("oldest", np.int32),  # place in `pending`
        ("waiting", np.int32),  # forecasts in `pending`
        ("waiting_events", np.float64),  # that they stand for
        ("matured_events", np.float64),
        ("overlap", np.float64),  # the mean number of events that wait together
        ("outcomes", np.float64),  # independent ones, ever
        ("noise", np.float64),  # the mean square of an outcome, in running sizes
        ("fitted_squares", np.float64, 2),  # _LONG and _RECENT sums of fitted²
        ("fitted_products", np.float64, 2),  # and of fitted × outcome
        ("turn", np.int64),  # the weight that is refined next
        ("cross", np.float32, _TERMS),  # the sums of terms × outcome
        ("gram", np.float32, (_TERMS, _TERMS)),  # and of terms × terms
        ("pending", _PENDING, _RING),
    ]
)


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
    scorable: bool,
    sums: Floats,
) -> float:
    """Learn from the outcomes that an event matures, and return its expected move in bps.

    `blend` is the BLEND of the symbol and of the horizon with index `head`. `row` holds the event's
    inputs, and `served` and `base` the two networks' outputs. An event without a full window is not
    `ready`, and gives NaN. Matured forecasts that were `scorable` are added to `sums` (SUMS,).
    """
    if fresh:
        blend.waiting = 0
        blend.waiting_events = 0.0
    while blend.waiting and ts_ns - blend.pending[blend.oldest].ts_ns > horizon_ns:
        _mature(blend, sums)
    scale = follow_scale(blend.scale, horizon_ns, fresh, ts_ns, mid)
    if not ready:
        return np.nan
    if not scale > 0:
        return 0.0

    _read_terms(blend, head, scale, unit_bps, row, served, base)
    fitted = np.float32(0)
    for term in range(_TERMS):
        fitted += blend.weights[term] * blend.terms[term]
    expected = blend.slope * fitted * scale

    is_thinned = blend.outcomes > _ENOUGH_OUTCOMES and blend.scale.gap > _SLOW_GAP
    is_sampled = not is_thinned or _draw(-blend.scale.events) * _THINNING < 1
    if is_sampled and ts_ns <= close_ns - horizon_ns:
        pending = blend.pending[_join_bucket(blend, horizon_ns, ts_ns)]
        if _draw(blend.scale.events) * pending.events < 1:
            pending.ts_ns = ts_ns
            pending.mid = mid
            pending.scale = scale
            pending.fitted = fitted
            pending.expected = expected
            pending.scored = scorable * (_THINNING if is_thinned else 1)
            for term in range(_TERMS):
                pending.terms[term] = blend.terms[term]
    return float(expected)


@inlined
def _read_terms(
    blend: Record, head: int, scale: float, unit_bps: float, row: Row, served: Row, base: Row
) -> None:
    """The event's terms, in running sizes."""
    worth = head_worth(unit_bps, scale)
    blend.terms[_HEAD] = bounded(worth * served[_FIRST_HEAD + head], CLIP)
    blend.terms[_BASE_HEAD] = bounded(worth * base[_FIRST_HEAD + head], CLIP)
    blend.terms[_SHORTER_HEAD] = bounded(worth * served[_FIRST_HEAD + max(head - 1, 0)], CLIP)
    # The other terms foresee about one step of the mid at most, however wild the market becomes.
    step = blend.scale.step
    damping = step / np.sqrt(step * step + scale * scale)
    blend.terms[_LEAN] = damping * bounded(served[UP] - served[DOWN], 1.0)
    if len(row) > WIDTH:
        blend.terms[_IMBALANCE] = damping * row[Feature.BEST_IMBALANCE]
        blend.terms[_RETURN] = damping * row[Context.RETURN_3S]
        blend.terms[_FLOW] = damping * row[Context.FLOW_3S]
        blend.terms[_TRADED] = damping * row[Context.TRADED_3S]


@inlined
def _join_bucket(blend: Record, horizon_ns: int, ts_ns: int) -> int:
    """Count an event into the newest bucket, or into a new one, and return its place."""
    is_over = ts_ns - blend.bucket_ns >= horizon_ns // _BUCKETS
    opens = not blend.waiting or (is_over and blend.waiting < _RING)
    blend.waiting += opens
    place: int = blend.oldest + blend.waiting - 1
    place -= _RING * (place >= _RING)
    if opens:
        blend.bucket_ns = ts_ns
        blend.pending[place].events = 0
    blend.pending[place].events += 1
    blend.waiting_events += 1
    return place


@inlined
def _draw(count: float) -> float:
    """A number from 0 to 1 that looks random, and depends on the symbol's count of events alone."""
    bits = np.uint64(np.int64(count)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53


@inlined
def _mature(blend: Record, sums: Floats) -> None:
    """Score the oldest forecast against the mid that stood before this event, and learn from it."""
    pending = blend.pending[blend.oldest]
    move_bps = 1e4 * (blend.scale.mid - pending.mid) / pending.mid
    outcome = bounded(move_bps / pending.scale, CLIP)
    if pending.scored:
        _score(pending, move_bps, outcome, sums)

    events = pending.events
    blend.matured_events += events
    rate = min(events / min(blend.matured_events, 5_000.0), 1.0)
    blend.overlap += rate * (blend.waiting_events - blend.overlap)
    weight = events / blend.overlap  # in independent outcomes
    blend.outcomes += weight
    rate = min(weight / min(blend.outcomes, 1_000.0), 1.0)
    blend.noise += rate * (outcome * outcome + 1e-3 - blend.noise)
    noise = blend.noise + 5 / (blend.outcomes + 5)  # a few calm outcomes prove no calm market
    memory = min(max(_MEMORY_SHARE * blend.outcomes, _SHORTEST_MEMORY), _LONGEST_MEMORY)
    left = memory / (memory + weight)
    _fit(blend, pending, outcome, weight, left, noise)
    _follow_slope(blend, pending.fitted, outcome, weight, left, noise)

    blend.waiting_events -= events
    blend.waiting -= 1
    blend.oldest = blend.oldest + 1 if blend.oldest + 1 < _RING else 0


@inlined
def _score(pending: Record, move_bps: float, outcome: float, sums: Floats) -> None:
    events = float(pending.events * pending.scored)
    expected = float(pending.expected)
    sums[WEIGHT] += events
    sums[F] += events * expected
    sums[Y] += events * move_bps
    sums[FF] += events * expected * expected
    sums[FY] += events * expected * move_bps
    sums[YY] += events * move_bps * move_bps
    base_miss = outcome - pending.terms[_BASE_HEAD]
    served_miss = outcome - pending.terms[_HEAD]
    blend_miss = outcome - expected / pending.scale
    sums[GAIN] += events * (base_miss * base_miss - served_miss * served_miss)
    sums[SKILL] += events * (outcome * outcome - blend_miss * blend_miss)


@inlined
def _fit(
    blend: Record, pending: Record, outcome: float, weight: float, left: float, noise: float
) -> None:
    """Add an outcome to the ridge regression, and refine one weight by a step of Gauss-Seidel.

    One step for each outcome keeps up with the solution, and costs every outcome the same.
    """
    kept = np.float32(left)
    for one in range(_TERMS):
        # The tiny number keeps the sums of an idle term from fading into slow denormal ones.
        term = pending.terms[one] + np.float32(1e-9)
        blend.cross[one] = kept * blend.cross[one] + term * np.float32(weight * outcome)
        weighted = term * np.float32(weight)
        for other in range(_TERMS):
            product = weighted * (pending.terms[other] + np.float32(1e-9))
            blend.gram[one, other] = kept * blend.gram[one, other] + product
    turn = blend.turn
    blend.turn = (turn + 1) % _TERMS
    penalty = noise * _PENALTIES[turn]
    residual = blend.cross[turn] - penalty * blend.weights[turn]
    for other in range(_TERMS):
        residual -= blend.gram[turn, other] * blend.weights[other]
    blend.weights[turn] += residual / (blend.gram[turn, turn] + penalty)


@inlined
def _follow_slope(
    blend: Record, fitted: float, outcome: float, weight: float, left: float, noise: float
) -> None:
    """The recent slope of outcomes on what was fitted before they were known, near the long one."""
    for span, kept in ((_LONG, left), (_RECENT, max(1 - weight / _RECENT_MEMORY, 0.0))):
        blend.fitted_squares[span] = kept * blend.fitted_squares[span] + weight * fitted * fitted
        blend.fitted_products[span] = kept * blend.fitted_products[span] + weight * fitted * outcome
    long_slope = _shrunk(blend, _LONG, _FIRST_SLOPE, _LONG_PRECISION * noise)
    slope = _shrunk(blend, _RECENT, long_slope, _RECENT_PRECISION * noise)
    blend.slope = min(max(slope, 0.0), _STEEPEST_SLOPE)


@inlined
def _shrunk(blend: Record, span: int, prior: float, precision: float) -> float:
    products = blend.fitted_products[span] + prior * precision
    return float(products / (blend.fitted_squares[span] + precision))
