"""When live scores call for action. Both rules work on blocks of events, as single labels are far from independent.

They are applied again after every block, so their limits lie far beyond those of a single test.
"""

import numpy as np
from numpy.typing import NDArray

from adapters.serving.legacy.scoreboard import BLOCKS, GAIN, SKILL

RECENT_BLOCKS = 8
FEWEST_EARLIER_BLOCKS = 16
_FALL_ERRORS, _FALL_NATS = 5.0, 0.08
_FEWEST_GAIN_BLOCKS = 12
_LOSS_ERRORS, _LOSS_NATS = 4.0, 0.01

Figures = NDArray[np.float64]


def worse_than_base(blocks: NDArray[np.float32], counts: NDArray[np.int64]) -> Figures:
    """(slots,) the nats an event by which the served model trails the base, where that is clear; else 0."""
    count = counts[:, GAIN]
    gain, squares = _moments(blocks[:, :, GAIN], BLOCKS - count, BLOCKS)
    error = np.sqrt(squares / np.maximum(count * (count - 1), 1))
    return np.where(
        (count >= _FEWEST_GAIN_BLOCKS) & (-gain > np.maximum(_LOSS_ERRORS * error, _LOSS_NATS)),
        -gain,
        0,
    )


def fall_in_skill(blocks: NDArray[np.float32], counts: NDArray[np.int64]) -> Figures:
    """(slots,) the nats an event by which the newest blocks trail those before, where that is clear; else 0."""
    skill, cut, earlier = (
        blocks[:, :, SKILL],
        BLOCKS - RECENT_BLOCKS,
        counts[:, SKILL] - RECENT_BLOCKS,
    )
    before, squares = _moments(skill, cut - earlier, cut)
    recent, recent_squares = _moments(skill, np.full(len(skill), cut), BLOCKS)
    size = np.maximum(earlier, 2)
    # A calm stretch does not make the newest blocks surer than the earlier ones, and one wild block is not a fall.
    variance = squares / (size - 1)
    error = np.sqrt(
        variance / size + np.maximum(variance, recent_squares / (RECENT_BLOCKS - 1)) / RECENT_BLOCKS
    )
    fall = before - recent
    return np.where(
        (earlier >= FEWEST_EARLIER_BLOCKS) & (fall > np.maximum(_FALL_ERRORS * error, _FALL_NATS)),
        fall,
        0,
    )


def _moments(
    values: NDArray[np.float32], first: NDArray[np.int64], end: int
) -> tuple[Figures, Figures]:
    """Each row's mean, and its sum of squares about that, over the columns from its `first` up to `end`."""
    taken = (np.arange(BLOCKS) >= first[:, None]) & (np.arange(BLOCKS) < end)
    mean = values.sum(axis=1, where=taken) / np.maximum(taken.sum(axis=1), 1)
    return mean, ((values - mean[:, None]) ** 2).sum(axis=1, where=taken)
