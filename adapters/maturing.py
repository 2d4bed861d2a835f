"""The sample of a symbol's events that wait for their outcome at one horizon.

Not every forecast can wait, so time is cut into buckets of an eighth of a horizon. One event drawn
from each bucket stands for all of its events, so that bursts weigh as much in what is learnt as
they do in the scores. Evidence is counted in independent outcomes, of which the events of one
horizon make one.
"""

import numpy as np

from adapters.compiling import inlined
from adapters.numerics import Record

_BUCKETS = 8  # to a horizon
RING = _BUCKETS + 2
NOT_DRAWN = -1
# On a slow feed every event has a bucket of its own, which costs more than the network does. Once
# enough outcomes have been seen there, only one event in a few is sampled.
_SLOW_GAP = 1 / 16  # horizons
_ENOUGH_OUTCOMES = 5_000
_THINNING = 4

_DRAWN = np.dtype(
    [
        ("ts_ns", np.int64),
        ("mid", np.float64),
        ("size", np.float32),  # bps; the running size of moves
        ("events", np.float32),  # of its bucket
        ("scored", np.float64),  # how often each of those counts in the scores
    ]
)
MATURING = np.dtype(
    [
        ("bucket_ns", np.int64),  # when the newest bucket began
        ("oldest", np.int32),  # place in `drawn`
        ("waiting", np.int32),  # events in `drawn`
        ("waiting_events", np.float64),  # that they stand for
        ("matured_events", np.float64),
        ("overlap", np.float64),  # the mean number of events that wait together
        ("outcomes", np.float64),  # independent ones, ever
        ("drawn", _DRAWN, RING),
    ]
)


@inlined
def clear(sample: Record) -> None:
    """Drop the events that wait, since no outcome may reach across the start of a run."""
    sample.waiting = 0
    sample.waiting_events = 0.0


@inlined
def is_due(sample: Record, horizon_ns: int, ts_ns: int) -> bool:
    """True if an event at this time matures the oldest one that waits."""
    return bool(sample.waiting and ts_ns - sample.drawn[sample.oldest].ts_ns > horizon_ns)


@inlined
def release(sample: Record) -> float:
    """Let the oldest event go, and return its weight in independent outcomes."""
    events = sample.drawn[sample.oldest].events
    sample.matured_events += events
    rate = min(events / min(sample.matured_events, 5_000.0), 1.0)
    sample.overlap += rate * (sample.waiting_events - sample.overlap)
    weight = events / sample.overlap
    sample.outcomes += weight
    sample.waiting_events -= events
    sample.waiting -= 1
    sample.oldest = sample.oldest + 1 if sample.oldest + 1 < RING else 0
    return float(weight)


@inlined
def draw(sample: Record, scale: Record, horizon_ns: int, size: float, scorable: bool) -> int:
    """Offer the event that a SCALE has just followed. Returns its place in the ring, if drawn."""
    is_thinned = sample.outcomes > _ENOUGH_OUTCOMES and scale.gap > _SLOW_GAP
    if is_thinned and _chance(-scale.events) * _THINNING >= 1:
        return NOT_DRAWN
    place = _join_bucket(sample, horizon_ns, scale.last_ns)
    drawn = sample.drawn[place]
    if _chance(scale.events) * drawn.events >= 1:
        return NOT_DRAWN
    drawn.ts_ns = scale.last_ns
    drawn.mid = scale.mid
    drawn.size = size
    drawn.scored = scorable * (_THINNING if is_thinned else 1)
    return place


@inlined
def _join_bucket(sample: Record, horizon_ns: int, ts_ns: int) -> int:
    """Count an event into the newest bucket, or into a new one, and return its place."""
    is_over = ts_ns - sample.bucket_ns >= horizon_ns // _BUCKETS
    opens = not sample.waiting or (is_over and sample.waiting < RING)
    sample.waiting += opens
    place: int = sample.oldest + sample.waiting - 1
    place -= RING * (place >= RING)
    if opens:
        sample.bucket_ns = ts_ns
        sample.drawn[place].events = 0
    sample.drawn[place].events += 1
    sample.waiting_events += 1
    return place


@inlined
def _chance(count: float) -> float:
    """A number from 0 to 1 that looks random, and depends on the symbol's count of events alone."""
    bits = np.uint64(np.int64(count)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53
