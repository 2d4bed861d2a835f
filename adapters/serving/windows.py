"""Each symbol's rolling 10×40 window, and how far its inputs have drifted.

The windows of a symbol's consecutive events overlap. So they are laid out as one strip of rows:
the nine that were kept, then a row for each new event. No window is ever copied.
"""

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import inlined
from adapters.numerics import Record, Row
from adapters.serving.kernel import KEPT
from adapters.serving.vectors import copy
from adapters.spec import WIDTH

_RECENT_RATE = 1 / 2_000  # per event
_LONG_RATE = 1 / 50_000
_EVERY = 8  # neighbouring inputs are much alike, so drift is followed on one event in eight
_RECENT_MEAN, _LONG_MEAN, _LONG_VARIANCE = range(3)

WINDOW_RECORD = np.dtype(
    [
        ("events", np.int64),  # since the window was last empty
        ("rows", np.float32, (KEPT, WIDTH)),  # the latest inputs, oldest first
        ("moments", np.float32, (3, WIDTH)),
        ("followed", np.int64),  # events since the moments began
    ]
)


@inlined
def copy_rows(target: Row, source: Row) -> None:
    """Copy the kept rows between a record and a strip."""
    for row in range(KEPT):
        copy(np.intp(target[row].ctypes.data), np.intp(source[row].ctypes.data), WIDTH)


@inlined
def follow_moments(window: Record, row: Row) -> None:
    followed = window.followed
    window.followed += 1
    if followed % _EVERY:
        return
    young = 1 / (1 + followed // _EVERY)
    recent_rate = np.float32(max(young, _RECENT_RATE * _EVERY))
    long_rate = np.float32(max(young, _LONG_RATE * _EVERY))
    recent = window.moments[_RECENT_MEAN]
    mean = window.moments[_LONG_MEAN]
    variance = window.moments[_LONG_VARIANCE]
    for column in range(WIDTH):
        recent[column] += recent_rate * (row[column] - recent[column])
        mean[column] += long_rate * (row[column] - mean[column])
        distance = row[column] - mean[column]
        variance[column] += long_rate * (distance * distance - variance[column])


def input_drift(moments: NDArray[np.float32]) -> NDArray[np.float32]:
    """(slots,) the root mean square distance of recent from long means, in deviations."""
    distance = moments[:, _RECENT_MEAN] - moments[:, _LONG_MEAN]
    return np.asarray(np.sqrt((distance**2 / (moments[:, _LONG_VARIANCE] + 1e-6)).mean(axis=1)))
