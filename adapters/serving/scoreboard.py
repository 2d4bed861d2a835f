"""Live scores of the three classes: calls wait in a ring until their labels arrive.

Recent scores belong to the model that serves now. A swap starts them anew, and the calls that the
earlier model left waiting are labelled but not counted.
"""

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import inlined
from adapters.numerics import Record
from adapters.serving.watch import add_block
from adapters.spec import CLASSES

FORECASTERS = ("served", "base", "naive")
SERVED, BASE, NAIVE = range(3)
_CLASSES = len(CLASSES)
_FADE = 0.95  # what each finished block leaves of the recent sums

PENDING_CALL = np.dtype(
    [
        ("ts_ns", np.int64),
        ("probabilities", np.float32, (2, _CLASSES)),  # of SERVED and BASE
        ("calls", np.int8, len(FORECASTERS)),
        ("published", np.int8),  # its label, where labels come with the data
        ("is_scorable", np.bool_),
        ("is_spoilt", np.bool_),  # an odd book is among the mids of its label
        ("is_current", np.bool_),  # it was made since the recent scores began
    ],
    align=True,
)
SCOREBOARD = np.dtype(
    [
        ("scored", np.int64),  # labels, ever
        ("learnt_ns", np.int64),  # the latest time at which an event has brought a label
        ("recent_labels", np.int64),  # since the recent scores began
        ("delay_ns", np.float64),  # the running mean time from a call to its label
        ("confusion", np.float64, (len(FORECASTERS), _CLASSES, _CLASSES)),  # recent; label, call
        ("loss", np.float64, 2),  # the recent sum of log-losses, of SERVED and BASE
        ("block_labels", np.float64, _CLASSES),
        ("block_loss", np.float64, 2),
    ]
)


@inlined
def count_label(board: Record, watch: Record, pending: Record, label: int, delay: int) -> None:
    """Score a call whose label has arrived, `delay` events after it."""
    board.scored += pending.is_scorable
    if not (pending.is_scorable and pending.is_current):
        return
    board.recent_labels += 1
    for forecaster in range(len(FORECASTERS)):
        board.confusion[forecaster, label, pending.calls[forecaster]] += 1
    for model in range(2):
        loss = -np.log(max(pending.probabilities[model, label], np.float32(1e-7)))
        board.loss[model] += loss
        board.block_loss[model] += loss
    board.block_labels[label] += 1
    events = board.block_labels[0] + board.block_labels[1] + board.block_labels[2]
    # Labels of neighbouring events overlap. Those of blocks this long hardly do.
    if events >= max(200, 20 * delay):
        _close_block(board, watch, events)


def restart(boards: NDArray[np.void], pending: NDArray[np.void]) -> None:
    """Start the recent scores anew."""
    for field in ("recent_labels", "confusion", "loss", "block_labels", "block_loss"):
        boards[field] = 0
    pending["is_current"] = False


@inlined
def _close_block(board: Record, watch: Record, events: float) -> None:
    entropy = 0.0
    for label in range(_CLASSES):
        count = board.block_labels[label]
        entropy -= count * np.log(max(count, 1.0) / events)
        board.block_labels[label] = 0
        for forecaster in range(len(FORECASTERS)):
            for call in range(_CLASSES):
                board.confusion[forecaster, label, call] *= _FADE
    gain = board.block_loss[BASE] - board.block_loss[SERVED]
    skill = entropy - board.block_loss[SERVED]
    add_block(watch, gain / events, skill / events, events)
    for model in range(2):
        board.loss[model] *= _FADE
        board.block_loss[model] = 0
