"""The one definition of a move in clock time, and of the running size that it is measured in.

The move at horizon h goes from an event's mid to the mid of the last event at most h later. It is
known once a still later event of the same run has come, so it never reaches across a pause.

Errors are measured in the running size of such moves, so a few violent minutes do not decide what
a network learns. A head forecasts in the book's own unit of price, though: what can be foreseen,
such as a queue giving way, is a share of the spread however calm or wild the market is.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined
from adapters.conditions import ODD, RESCALED, USUAL, Marks
from adapters.history import History
from adapters.numerics import Floats, Record, bounded, fading, squared, warming
from adapters.spec import Spec

CLIP = 4.0  # running sizes; a larger move is learnt as one of this size
_REMEMBERED_EVENTS = 2_000  # the running size goes by at least this many events,
_REMEMBERED_HORIZONS = 40  # and by at least this many horizons
_SMALLEST_SIZE = 0.3  # steps of the mid; where moves are rare, one step must not be clipped
_MOST_WORTH = 30.0  # running sizes in a unit

SCALE = np.dtype(
    [
        ("last_ns", np.int64),
        ("mid", np.float64),
        ("events", np.float64),
        ("gap", np.float64),  # the mean time between events, in horizons
        ("drift", np.float64),  # bps; the mid less its mean over about one horizon
        ("square", np.float64),  # the running mean of the drift's square
        ("step", np.float64),  # bps; the running size of one move of the mid
        ("steps", np.float64),  # how many there have been
    ]
)


@inlined
def restart_scale(scale: Record) -> None:
    """Make a SCALE forget the market so far."""
    scale.events = scale.square = scale.step = scale.steps = 0.0


@inlined
def follow_scale(scale: Record, horizon_ns: int, fresh: bool, ts_ns: int, mid: float) -> float:
    """Move a SCALE on by one event, and return the running size of moves at this horizon in bps.

    It goes by past moves, which unlike outcomes need not be waited for. It is 0 until the mid
    first moves.
    """
    if fresh or not scale.events:
        scale.last_ns = ts_ns
        scale.mid = mid
        scale.drift = 0.0
    gap = max(ts_ns - scale.last_ns, 0) / horizon_ns
    move = bounded(1e4 * (mid - scale.mid) / scale.mid, 1e4)
    scale.last_ns = ts_ns
    scale.mid = mid
    scale.events += 1
    young = 1 / scale.events
    scale.gap += max(young, 1 / _REMEMBERED_EVENTS) * (min(gap, 1.0) - scale.gap)
    rate = max(young, min(1 / _REMEMBERED_EVENTS, scale.gap / _REMEMBERED_HORIZONS))
    scale.drift = (scale.drift * fading(gap) if abs(scale.drift) > 1e-9 else 0.0) + move
    square = squared(scale.drift)
    # One jump must not inflate the forecasts that follow it. While a mean is young its limit is
    # looser, since the first moves may all have been tiny ones.
    if scale.square > 0:
        square = min(square, max(100.0, 30_000 * young) * scale.square)
    scale.square += rate * (square - scale.square)
    if abs(move) > 1e-7:  # less is the rounding of an unchanged mid
        scale.steps += 1
        limit = max(5.0, 300 / scale.steps) * scale.step if scale.step else 1e4
        capped = min(abs(move), limit)
        scale.step += warming(scale.steps, 0.005) * (capped - scale.step)
    return float(max(np.sqrt(2 * scale.square), _SMALLEST_SIZE * scale.step))


@inlined
def ripeness(scale: Record) -> float:
    """From 0 to 1, how far a SCALE's size is to be trusted. It is too small for a few horizons."""
    return float(min(max((scale.events * scale.gap - 3) / 5, 0.0), 1.0))


@inlined
def head_worth(scale: Record, unit_bps: float, least_unit: float, size_bps: float) -> float:
    """The running sizes that a head's output of 1 stands for. Without a unit, that is one."""
    if not (unit_bps > 0 and size_bps > 0):
        return 1.0
    return float(min(max(unit_bps, least_unit * scale.step) / size_bps, _MOST_WORTH))


@compiled(nogil=True)
def moves_bps(
    ts_ns: NDArray[np.int64], fresh: NDArray[np.bool_], mids: Floats, horizons_ns: NDArray[np.int64]
) -> Floats:
    """(events, horizons) each event's move in basis points; NaN where its run ends too soon."""
    moves = np.full((len(ts_ns), len(horizons_ns)), np.nan)
    for column, horizon_ns in enumerate(horizons_ns):
        waiting = 0  # the oldest event whose move is not yet known
        for event in range(len(ts_ns)):
            if fresh[event]:
                waiting = event
            while ts_ns[event] - ts_ns[waiting] > horizon_ns:
                moves[waiting, column] = 1e4 * (mids[event - 1] / mids[waiting] - 1)
                waiting += 1
    return moves


@compiled(nogil=True)
def follow_scales(
    scales: NDArray[Any],
    ts_ns: NDArray[np.int64],
    fresh: NDArray[np.bool_],
    mids: Floats,
    horizons_ns: NDArray[np.int64],
) -> Floats:
    """(events, horizons) the running size of such moves in basis points, as known at each event.

    `scales` has a SCALE for each horizon, and moves on, so that a stream can come in pieces.
    """
    sizes = np.empty((len(ts_ns), len(horizons_ns)))
    for event in range(len(ts_ns)):
        for column, horizon_ns in enumerate(horizons_ns):
            sizes[event, column] = follow_scale(
                scales[column], horizon_ns, fresh[event], ts_ns[event], mids[event]
            )
    return sizes


class Targets(NamedTuple):
    """What heads learn from. Each is (events, horizons)."""

    moves: NDArray[np.float32]  # in running sizes, within ±CLIP; NaN where there is none
    worths: NDArray[np.float32]  # see `head_worth`
    sizes: NDArray[np.float32]  # the running size in bps


def targets_of(history: History, spec: Spec, marks: Marks, units_bps: Floats) -> Targets:
    """The targets of a history, as if its odd books had never come. No move spans a gap."""
    shape = (len(history), len(spec.horizons))
    targets = Targets(*(np.full(shape, blank, np.float32) for blank in (np.nan, 1, 0)))
    events = np.flatnonzero(marks != ODD)
    mids = history.mids
    moves = moves_bps(history.ts_ns[events], marks[events] != USUAL, mids[events], spec.horizons_ns)
    scales = np.zeros(len(spec.horizons), SCALE)
    books = (history.ts_ns, marks, mids, units_bps)
    _scale_moves(scales, spec.horizons_ns, spec.least_unit, *books, events, moves, (*targets,))
    return targets


@compiled(nogil=True)
def _scale_moves(
    scales: NDArray[Any],
    horizons_ns: NDArray[np.int64],
    least_unit: float,
    ts_ns: NDArray[np.int64],
    marks: Marks,
    mids: Floats,
    units_bps: Floats,
    events: NDArray[np.intp],
    moves: Floats,
    targets: Any,
) -> None:
    """Fill the Targets of these `events`, whose `moves` are in bps."""
    scaled, worths, sizes = targets
    for row, event in enumerate(events):
        for column, scale in enumerate(scales):
            if marks[event] == RESCALED:
                restart_scale(scale)
            fresh = marks[event] != USUAL
            size = follow_scale(scale, horizons_ns[column], fresh, ts_ns[event], mids[event])
            sizes[event, column] = size
            worths[event, column] = head_worth(scale, units_bps[event], least_unit, size)
            if size > 0 and not np.isnan(moves[row, column]):
                scaled[event, column] = bounded(moves[row, column] / size, CLIP)
