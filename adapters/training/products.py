"""Matrix products for the compiled backward pass, on the serving kernel's tiles.

Every matrix is float32 with contiguous rows. The columns of a result are a multiple of LANES.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import inlined, subroutine
from adapters.serving.vectors import FLOAT, LANES, ROWS, VECTORS, narrow, pointer, wide

Array = NDArray[np.float32]
NO_FLOOR = np.float32(-np.inf)
RELU = np.float32(0)
# numba compiles a callee once more for each plain int that it is passed, but not for these.
_address: Any = np.intp
NO_START = _address(0)


@inlined
def address(array: Array) -> int:
    return _address(array.ctypes.data)  # type: ignore[no-any-return]


@subroutine
def _tiles(
    out: int,
    a: int,
    b: int,
    start: int,
    shape: tuple[int, int, int],
    a_stride: int,
    floor: np.float32,
) -> None:
    """out = max(a @ b + start, floor), by address, for (rows, inner, columns)."""
    rows, inner, columns = shape
    column = 0
    while column < columns:
        is_wide = column + VECTORS * LANES <= columns
        for row in range(0, rows, ROWS):
            offset = FLOAT * (row * columns + column)
            height = min(rows - row, ROWS)
            left = a + FLOAT * row * a_stride
            right = b + FLOAT * column
            added = start + offset if start else 0
            if is_wide:
                wide(height, out + offset, left, right, added, inner, a_stride, columns, floor)
            else:
                narrow(height, out + offset, left, right, added, inner, a_stride, columns, floor)
        column += LANES * (VECTORS if is_wide else 1)


@inlined
def multiply(out: Array, a: Array, b: Array, start: int, floor: np.float32) -> None:
    """out = max(a @ b + start, floor), where `start` is the address of a matrix like `out`.

    The arrays are read as matrices: `b` is (inner, columns), and `a` has as many rows as `out` then
    has, of which only the first `inner` columns count.
    """
    inner, columns = b.shape
    rows = out.size // columns
    _tiles(
        address(out), address(a), address(b), start, (rows, inner, columns), a.size // rows, floor
    )


@inlined
def mix_steps(out: Array, weights: Array, x: int) -> None:
    """out = weights @ x along one window's time. `x` is the address of (steps, features)."""
    steps_out, steps = weights.shape
    shape = (steps_out, steps, out.shape[1])
    _tiles(address(out), address(weights), x, NO_START, shape, steps, NO_FLOOR)


@inlined
def add_outer(total: Array, a: int, a_stride: int, b: Array, spare: Array) -> None:
    """total += aᵀ @ b, the gradient of a weight. `a` is an address, and `spare` has room for aᵀ."""
    height, columns = total.shape
    rows = b.size // columns
    _transpose(address(spare), a, rows, height, _address(a_stride))
    shape = (height, rows, columns)
    _tiles(address(total), address(spare), address(b), address(total), shape, rows, NO_FLOOR)


@subroutine
def _transpose(out: int, a: int, rows: int, columns: int, a_stride: int) -> None:
    """`rows` is a multiple of 4."""
    for row in range(0, rows, 4):
        source = pointer(a + FLOAT * row * a_stride)
        for column in range(columns):
            target = pointer(out + FLOAT * (column * rows + row))
            for step in range(4):
                target[step] = source[step * a_stride + column]
