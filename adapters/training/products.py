"""Matrix products for the compiled passes of training, made by the serving kernel's `multiply`.

Every array is float32 and contiguous. The columns of a result are a multiple of LANES.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined, subroutine
from adapters.serving import kernel
from adapters.serving.vectors import FLOAT, pointer

Array = NDArray[np.float32]
_NO_FLOOR: Any = np.float32(-np.inf)
_RELU: Any = np.float32(0)
# numba compiles a callee once more for each plain int that it is passed, but not for these.
_intp: Any = np.intp
NOTHING = _intp(0)  # in place of the address of something to add
_EVERY_ROW = _intp(1)


@inlined
def address(array: Array) -> int:
    return _intp(array.ctypes.data)  # type: ignore[no-any-return]


@inlined
def cells(array: Array) -> Any:
    """The array's floats in one row, so that one loop that can be vectorised covers them all."""
    return pointer(address(array))


@inlined
def multiply(out: Array, x: Array, weights: Array) -> None:
    """out = x @ weights along the features. Features of `x` beyond the weights' rows are unused."""
    inner, columns = weights.shape
    rows = out.size // columns
    addresses = (address(out), address(x), address(weights), NOTHING)
    kernel.multiply(addresses, rows, inner, x.shape[-1], columns, rows, _NO_FLOOR)


@inlined
def relu_layer(out: Array, x: Array, weights: Array, bias: Array) -> None:
    """out = max(x @ weights + bias, 0). `bias` holds its one row ROWS times, to fill a tile."""
    inner, columns = weights.shape
    addresses = (address(out), address(x), address(weights), address(bias))
    kernel.multiply(addresses, len(out), inner, inner, columns, _EVERY_ROW, _RELU)


@inlined
def mix_steps(out: Array, weights: Array, x: Array, added: int) -> None:
    """out = weights @ x + added along time, which is the first axis. `added` is an address."""
    steps_out, steps = weights.shape
    addresses = (address(out), address(weights), address(x), added)
    kernel.multiply(addresses, steps_out, steps, steps, x.size // steps, steps_out, _NO_FLOOR)


@inlined
def add_outer(total: Array, a: Array, b: Array, spare: Array) -> None:
    """total += aᵀ @ b, the gradient of a weight along the features. `spare` has room for aᵀ."""
    height, columns = total.shape
    rows = b.size // columns
    _transpose(address(spare), address(a), rows, height, a.shape[-1])
    addresses = (address(total), address(spare), address(b), address(total))
    kernel.multiply(addresses, height, rows, rows, columns, height, _NO_FLOOR)


@compiled(_nrt=False, fastmath=True)
def add_dots(total: Array, a: Array, b: Array) -> None:
    """total += a @ bᵀ for (steps, windows, features), the gradient of a weight along time."""
    for one in range(len(a)):
        for other in range(len(b)):
            left = cells(a[one])
            right = cells(b[other])
            product = np.float32(0)
            for cell in range(a[one].size):
                product += left[cell] * right[cell]
            total[one, other] += product


@subroutine
def _transpose(out: int, a: int, rows: int, columns: int, a_stride: int) -> None:
    """`rows` is a multiple of 4."""
    for row in range(0, rows, 4):
        source = pointer(a + FLOAT * row * a_stride)
        for column in range(columns):
            target = pointer(out + FLOAT * (column * rows + row))
            for step in range(4):
                target[step] = source[step * a_stride + column]
