"""Small arithmetic that the compiled inputs, targets and blend share."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from adapters.compiling import inlined

Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Row = NDArray[np.float32]  # the inputs or the outputs of one event
Record = Any  # one element of a structured array; compiled code reads its fields as attributes

LIMIT = 50.0  # of a z-score, and of an input before it is squashed
HUGE = 1e30  # no real price or size; sums and products below it cannot overflow
_BITS_OF_ONE = 127 << 23  # a float32 has 23 bits below its exponent, which is offset by 127
_LOG_PER_BIT = float(np.log(2)) / (1 << 23)


@inlined
def squash(row: Row, start: int, stop: int) -> None:
    """Keep inputs within ±2.5, linear near zero, so that no market looks wholly strange."""
    for column in range(start, stop):
        value = bounded_32(row[column], LIMIT)
        row[column] = value / np.sqrt(np.float32(1) + np.float32(0.16) * value * value)


@inlined
def squared(value: float) -> float:
    """numba makes `value**2` a call with a loop in it, which takes ten times as long."""
    return value * value


@inlined
def warming(count: float, rate: float) -> float:
    """The rate of a running mean of `count` values, which is the plain mean while they are few."""
    return rate if count * rate >= 1 else float(1 / max(count, 1.0))


@inlined
def fading(ratio: float) -> float:
    """What is left after `ratio` time constants: close to exp(-ratio), and far cheaper."""
    return 1 / (1 + ratio * (1 + ratio * (0.5 + 0.25 * ratio)))


@inlined
def log(value: float) -> float:
    """The logarithm in single precision, which is quicker."""
    return float(np.log(np.float32(value)))


@inlined
def rough_log(value: float) -> float:
    """Within 0.06 of the logarithm, and far cheaper: it is read off the bits of a float32."""
    bits = np.float32(value).view(np.int32)
    return float(bits - _BITS_OF_ONE) * _LOG_PER_BIT


@inlined
def soft(value: float, half: float) -> float:
    """A value brought within -1 to 1, so that `half` gives 0.5."""
    return value / (half + abs(value))


@inlined
def bounded(value: float, limit: float) -> float:
    """A value cut to ±limit. NaN gives 0."""
    return min(max(value, -limit), limit) if value == value else 0.0


@inlined
def bounded_32(value: np.float32, limit: float) -> np.float32:
    """`bounded` in single precision, which spares two conversions and fits a vector twice."""
    most = np.float32(limit)
    return min(max(value, -most), most) if value == value else np.float32(0)


def _copy_record(_: Any, target: Any, source: Any) -> Any:
    """`target = source`. numba's own assignment is slow to compile, as it moves each byte alone."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, start = arguments
        size = context.get_constant(types.intp, target.size)
        cgutils.raw_memcpy(builder, to, start, size, 1)

    return (types.void(target, source), generate) if target == source else None


copy_record: Any = intrinsic(_copy_record)
