"""Live scores of the expected moves at one horizon, for the served model and for the base alone.

`adapters.blend` adds each matured forecast to the sums of the open block. As with the classes,
the recent scores belong to the model that serves now.
"""

import numpy as np
from numpy.typing import NDArray

from adapters import width
from adapters.blend import GAIN, SKILL, SUMS, WEIGHT
from adapters.compiling import inlined
from adapters.numerics import Record
from adapters.serving.scoreboard import SERVED
from adapters.serving.watch import add_block

# Outcomes of neighbouring events overlap. Those of blocks with this many events, and this many
# horizons long, hardly do.
_BLOCK_EVENTS = 200
_BLOCK_HORIZONS = 20
_FADE = 0.98  # what each finished block leaves of the recent sums
_COUNTING, _RESTARTED, _SKIPPING = range(3)

MOVE_SCORES = np.dtype(
    [
        ("recent", np.float64, (2, SUMS)),  # of the served model and of the base
        ("block", np.float64, (2, SUMS)),
        ("width_recent", np.float64, width.SUMS),  # of the served model's widths
        ("width_block", np.float64, width.SUMS),
        ("matured", np.float64),  # events in the finished blocks since the recent scores began
        ("block_ns", np.int64),  # when the open block began
        ("phase", np.int64),
    ]
)


@inlined
def on_event(scores: Record, watch: Record, horizon_ns: int, ts_ns: int) -> None:
    """Close the block if it is long enough. Call this after the event's outcomes are added."""
    if scores.phase != _COUNTING:
        _skip_earlier_forecasts(scores, horizon_ns, ts_ns)
        return
    events = scores.block[SERVED, WEIGHT]
    if not events or ts_ns < scores.block_ns:
        scores.block_ns = ts_ns
    if events < _BLOCK_EVENTS or ts_ns - scores.block_ns < _BLOCK_HORIZONS * horizon_ns:
        return
    gain = scores.block[SERVED, GAIN] / events
    skill = scores.block[SERVED, SKILL] / events
    add_block(watch, gain, skill, events)
    scores.matured += events
    scores.block_ns = ts_ns
    for model in range(2):
        for column in range(SUMS):
            recent = scores.recent[model, column] + scores.block[model, column]
            scores.recent[model, column] = _FADE * recent
    for column in range(width.SUMS):
        recent = scores.width_recent[column] + scores.width_block[column]
        scores.width_recent[column] = _FADE * recent
    _empty_block(scores)


def restart(scores: NDArray[np.void]) -> None:
    """Start the recent scores anew."""
    scores[...] = np.zeros((), MOVE_SCORES)
    scores["phase"] = _RESTARTED


@inlined
def _skip_earlier_forecasts(scores: Record, horizon_ns: int, ts_ns: int) -> None:
    """Count nothing for one horizon after a restart: what matures then was forecast before it."""
    if scores.phase == _RESTARTED or ts_ns < scores.block_ns:
        scores.phase = _SKIPPING
        scores.block_ns = ts_ns
    if ts_ns - scores.block_ns > horizon_ns:
        scores.phase = _COUNTING
    _empty_block(scores)


@inlined
def _empty_block(scores: Record) -> None:
    for column in range(width.SUMS):
        scores.width_block[column] = 0
    for model in range(2):
        for column in range(SUMS):
            scores.block[model, column] = 0
