"""When the live scores of a target call for action.

Both rules work on blocks of events, because single outcomes are far from independent. They are
applied again after every block, so their limits lie far beyond those of a single test.

A block has two figures. Its gain is the served model's loss below the base's, and its skill is the
served model's loss below that of knowing nothing. For the classes they are in nats an event. For a
horizon they are in squared running sizes of its moves, which is about a share of their variance.
"""

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import inlined
from adapters.numerics import Record

BLOCKS = 48
RECENT_BLOCKS = 8
FEWEST_EARLIER_BLOCKS = 16
_FEWEST_GAIN_BLOCKS = 12
# An alarm needs this many standard errors, and at least this size.
_FALL_ERRORS = 5.0
_LEAST_FALL = 0.08
_SHORTFALL_ERRORS = 4.0
_LEAST_SHORTFALL = 0.01

WATCH = np.dtype(
    [
        ("gains", np.float32, BLOCKS),  # newest last
        ("skills", np.float32, BLOCKS),
        ("gain_blocks", np.int64),  # how many of them count
        ("skill_blocks", np.int64),
        ("block_events", np.float64),  # the mean size of the recent blocks
        ("shortfall", np.float64),  # how far the served model trails the base, if that is clear
        ("fall", np.float64),  # how far the newest blocks trail those before, if that is clear
    ]
)


@inlined
def add_block(watch: Record, gain: float, skill: float, events: float) -> None:
    """Enter a finished block, and apply both rules."""
    for block in range(BLOCKS - 1):
        watch.gains[block] = watch.gains[block + 1]
        watch.skills[block] = watch.skills[block + 1]
    watch.gains[BLOCKS - 1] = gain
    watch.skills[BLOCKS - 1] = skill
    watch.gain_blocks = min(watch.gain_blocks + 1, BLOCKS)
    watch.skill_blocks = min(watch.skill_blocks + 1, BLOCKS)
    watch.block_events += (events - watch.block_events) / min(watch.skill_blocks, RECENT_BLOCKS)
    watch.shortfall = _shortfall(watch.gains, watch.gain_blocks)
    watch.fall = _fall(watch.skills, watch.skill_blocks)


def forget_gains(watches: NDArray[np.void]) -> None:
    """Judge another model against the base from now on."""
    watches["gain_blocks"] = 0
    watches["shortfall"] = 0


def forget_skills(watches: NDArray[np.void]) -> None:
    """Take the market as it is now for the one to compare with."""
    watches["skill_blocks"] = 0
    watches["fall"] = 0


@inlined
def _shortfall(gains: NDArray[np.float32], blocks: int) -> float:
    if blocks < _FEWEST_GAIN_BLOCKS:
        return 0.0
    gain, variance = _moments(gains, BLOCKS - blocks, BLOCKS)
    error = np.sqrt(variance / blocks)
    return -gain if -gain > max(_SHORTFALL_ERRORS * error, _LEAST_SHORTFALL) else 0.0


@inlined
def _fall(skills: NDArray[np.float32], blocks: int) -> float:
    earlier = blocks - RECENT_BLOCKS
    if earlier < FEWEST_EARLIER_BLOCKS:
        return 0.0
    before, variance = _moments(skills, BLOCKS - blocks, BLOCKS - RECENT_BLOCKS)
    recent, recent_variance = _moments(skills, BLOCKS - RECENT_BLOCKS, BLOCKS)
    # A calm stretch does not make the newest blocks surer than the earlier ones, and one wild
    # block is not a fall.
    error = np.sqrt(variance / earlier + max(variance, recent_variance) / RECENT_BLOCKS)
    fall = before - recent
    return fall if fall > max(_FALL_ERRORS * error, _LEAST_FALL) else 0.0


@inlined
def _moments(values: NDArray[np.float32], first: int, end: int) -> tuple[float, float]:
    """The mean and the sample variance of `values[first:end]`."""
    mean = 0.0
    for place in range(first, end):
        mean += values[place] / (end - first)
    squares = 0.0
    for place in range(first, end):
        squares += (values[place] - mean) * (values[place] - mean)
    return mean, squares / (end - first - 1)
