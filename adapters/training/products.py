"""Matrix products for the compiled backward pass, on the serving kernel's tiles.

Every matrix is float32 with contiguous rows. The columns of a result are a multiple of LANES.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import inlined, subroutine
from adapters.serving import kernel
from adapters.serving.vectors import FLOAT, pointer

Array = NDArray[np.float32]
NO_FLOOR: Any = np.float32(-np.inf)
RELU: Any = np.float32(0)
# numba compiles a callee once more for each plain int that it is passed, but not for these.
_address: Any = np.intp
NO_START = _address(0)


@inlined
def address(array: Array) -> int:
    return _address(array.ctypes.data)  # type: ignore[no-any-return]


@inlined
def multiply(out: Array, a: Array, b: Array, start: int, floor: float) -> None:
    """out = max(a @ b + start, floor), where `start` is the address of a matrix like `out`.

    The arrays are read as matrices: `b` is (inner, columns), and `a` has as many rows as `out` then
    has, of which only the first `inner` columns count.
    """
    inner, columns = b.shape
    rows = out.size // columns
    addresses = (address(out), address(a), address(b), start)
    kernel.multiply(addresses, rows, inner, a.size // rows, columns, rows, floor)


@inlined
def mix_steps(out: Array, weights: Array, x: int) -> None:
    """out = weights @ x along one window's time. `x` is the address of (steps, features)."""
    steps_out, steps = weights.shape
    addresses = (address(out), address(weights), x, NO_START)
    kernel.multiply(addresses, steps_out, steps, steps, out.shape[1], steps_out, NO_FLOOR)


@inlined
def add_outer(total: Array, a: int, a_stride: int, b: Array, spare: Array) -> None:
    """total += aᵀ @ b, the gradient of a weight. `a` is an address, and `spare` has room for aᵀ."""
    height, columns = total.shape
    rows = b.size // columns
    _transpose(address(spare), a, rows, height, _address(a_stride))
    addresses = (address(total), address(spare), address(b), address(total))
    kernel.multiply(addresses, height, rows, rows, columns, height, NO_FLOOR)


@subroutine
def _transpose(out: int, a: int, rows: int, columns: int, a_stride: int) -> None:
    """`rows` is a multiple of 4."""
    for row in range(0, rows, 4):
        source = pointer(a + FLOAT * row * a_stride)
        for column in range(columns):
            target = pointer(out + FLOAT * (column * rows + row))
            for step in range(4):
                target[step] = source[step * a_stride + column]
