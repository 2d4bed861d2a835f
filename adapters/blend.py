"""From a network's raw outputs to an expected move that is honest in size.

A raw head is dangerous on a market that it does not know. So for each symbol and horizon, a ridge
regression of matured outcomes on the outputs makes the forecast, and it starts at zero.

An outcome matures a horizon after its forecast, and only a sample of forecasts waits that long.
Time is cut into buckets of an eighth of a horizon. One event drawn from each bucket stands for
all of its events, so that bursts weigh as much in the regression as they do in the scores.
"""

import numpy as np

from adapters.compiling import inlined
from adapters.numerics import Floats, Record, Row, bounded
from adapters.spec import CLASSES, DOWN, UP
from adapters.targets import CLIP, SCALE, follow_scale

# The columns of `sums`. F is a forecast and Y its outcome, in bps. GAIN and SKILL are in squared
# running sizes: the base head's squared error less the served head's, and Y² less the blend's.
WEIGHT, F, Y, FF, FY, YY, GAIN, SKILL = range(8)
SUMS = 8

_HEADS = len(CLASSES)  # the first head among a network's outputs
_SERVED_HEAD, _BASE_HEAD, _SERVED_LEAN, _BASE_LEAN = range(4)
_TERMS = 4
_BUCKETS = 8  # to a horizon
_RING = _BUCKETS + 2

_PENDING = np.dtype(
    [
        ("ts_ns", np.int64),
        ("mid", np.float64),
        ("events", np.float32),  # of its bucket
        ("scale", np.float32),
        ("expected", np.float32),
        ("scorable", np.float32),
        ("terms", np.float32, _TERMS),
    ]
)
BLEND = np.dtype(
    [
        ("scale", SCALE),
        ("bucket_ns", np.int64),
        ("oldest", np.int32),
        ("waiting", np.int32),
        ("pending", _PENDING, _RING),
        ("terms", np.float32, _TERMS),
        ("weights", np.float32, _TERMS),
        ("gram", np.float64, (_TERMS, _TERMS)),
        ("cross", np.float64, _TERMS),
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
    row: Row,
    served: Row,
    base: Row,
    scorable: bool,
    sums: Floats,
) -> float:
    """Learn from the outcomes that this event matures, and return its expected move in bps."""
    if fresh:
        blend.waiting = 0
    while blend.waiting and ts_ns - blend.pending[blend.oldest].ts_ns > horizon_ns:
        _mature(blend, blend.pending[blend.oldest], sums)
        blend.oldest = (blend.oldest + 1) % _RING
        blend.waiting -= 1
    scale = follow_scale(blend.scale, horizon_ns, fresh, ts_ns, mid)
    if not ready:
        return np.nan
    blend.terms[_SERVED_HEAD] = bounded(served[_HEADS + head], CLIP)
    blend.terms[_BASE_HEAD] = bounded(base[_HEADS + head], CLIP)
    blend.terms[_SERVED_LEAN] = served[UP] - served[DOWN]
    blend.terms[_BASE_LEAN] = base[UP] - base[DOWN]
    expected = 0.0
    for term in range(_TERMS):
        expected += scale * blend.weights[term] * blend.terms[term]
    if scale > 0 and ts_ns <= close_ns - horizon_ns:
        if not blend.waiting or ts_ns - blend.bucket_ns >= horizon_ns // _BUCKETS:
            blend.bucket_ns = ts_ns
            blend.waiting = min(blend.waiting + 1, _RING)
            blend.pending[(blend.oldest + blend.waiting - 1) % _RING].events = 0
        pending = blend.pending[(blend.oldest + blend.waiting - 1) % _RING]
        pending.events += 1
        if blend.scale.events * 0.6180339887498949 % 1 * pending.events < 1:
            pending.ts_ns = ts_ns
            pending.mid = mid
            pending.scale = scale
            pending.expected = expected
            pending.scorable = scorable
            for term in range(_TERMS):
                pending.terms[term] = blend.terms[term]
    return expected


@inlined
def _mature(blend: Record, pending: Record, sums: Floats) -> None:
    move = 1e4 * (blend.scale.mid / pending.mid - 1)
    scaled = bounded(move / pending.scale, CLIP)
    weight = pending.events
    if pending.scorable:
        sums[WEIGHT] += weight
        sums[F] += weight * pending.expected
        sums[Y] += weight * move
        sums[FF] += weight * pending.expected**2
        sums[FY] += weight * pending.expected * move
        sums[YY] += weight * move**2
        base_error = (scaled - pending.terms[_BASE_HEAD]) ** 2
        sums[GAIN] += weight * (base_error - (scaled - pending.terms[_SERVED_HEAD]) ** 2)
        sums[SKILL] += weight * (scaled**2 - (scaled - pending.expected / pending.scale) ** 2)
    for one in range(_TERMS):
        blend.cross[one] += weight * pending.terms[one] * scaled
        rest = blend.cross[one]
        for other in range(_TERMS):
            blend.gram[one, other] += weight * pending.terms[one] * pending.terms[other]
            rest -= blend.gram[one, other] * blend.weights[other]
        blend.weights[one] += (rest - 300 * blend.weights[one]) / (blend.gram[one, one] + 300)
