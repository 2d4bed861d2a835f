"""The compiled forward pass of any network of BL and TABL layers (Eqs. 1-5).

Windows that overlap go through the layers as a group. Activations are (windows, steps, features padded to LANES), so
that a product along the features is one tall matrix product for the group, and one along time a small one per window.
Every sum is taken in the same order whatever the group, so the result does not depend on it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined
from adapters.serving.legacy.vectors import (
    FLOAT,
    LANES,
    ROWS,
    VECTORS,
    narrow,
    pointer,
    softmax,
    wide,
)
from adapters.spec import WIDTH, WINDOW

# The columns of a plan, which has a row per layer: its shapes, then where its weights lie in a packed model, in bytes.
ATTENDS, D_IN, T_IN, D_OUT, T_OUT, PADDED, W1, W, W2, BIAS, LAMBDA = range(11)

_GROUP = 63  # windows; with the events before them they make a whole number of tiles
_NO_FLOOR = np.float32(-np.inf)
_address: Any = np.intp
# Not plain ints, for each of which numba would compile the callee once more.
_NO_BIAS, _ONE, _WIDTH = _address(0), _address(1), _address(WIDTH)
Shape = tuple[
    int, int, int, int
]  # rows, inner size and columns of a product, and the period of its bias
Floats = NDArray[np.float32]
# Nothing here allocates, so nothing needs to count references.


@inlined
def _products(
    out: int,
    a: int,
    a_stride: int,
    b: int,
    shape: Shape,
    bias: int,
    floor: np.float32,
    count: int,
    apart: int,
) -> None:
    """max(a @ b + bias, floor) for `count` matrices b, which start `apart` rows from each other.

    The bias repeats after the number of rows that ends the shape, and is packed with ROWS rows to spare.
    """
    rows, inner, columns, period = shape
    column, row_bytes = 0, FLOAT * columns
    while column < columns:
        is_wide = column + VECTORS * LANES <= columns
        for row in range(0, rows, ROWS):
            height, left = min(rows - row, ROWS), a + FLOAT * row * a_stride
            shift = bias + row % period * row_bytes + FLOAT * column if bias else 0
            place, right = out + row * row_bytes + FLOAT * column, b + FLOAT * column
            for _ in range(count):
                if is_wide:
                    wide(height, place, left, right, shift, inner, a_stride, columns, floor)
                else:
                    narrow(height, place, left, right, shift, inner, a_stride, columns, floor)
                place, right = place + rows * row_bytes, right + apart * row_bytes
        column += LANES * (VECTORS if is_wide else 1)


@inlined
def _attend(
    x: int, apart: int, energies: int, windows: int, steps: int, padded: int, share: np.float32
) -> None:
    """Eqs. 3-4, leaving the attended features in place of `energies`."""
    cells = steps * padded
    for window in range(windows):
        for column in range(0, padded, LANES):
            softmax(energies + FLOAT * (window * cells + column), steps, padded)
    for window in range(windows):
        x_bar, a = (
            pointer(x + FLOAT * window * apart * padded),
            pointer(energies + FLOAT * window * cells),
        )
        for cell in range(cells):
            a[cell] = x_bar[cell] * (share * a[cell] + (np.float32(1) - share))


@inlined
def _layer(
    plan: Any,
    model: int,
    windows: int,
    x: int,
    stride: int,
    apart: int,
    room: Any,
    floor: np.float32,
) -> None:
    """One layer, from `x` into the first of `room`. A BL layer that shortens time does so first, if that is cheaper."""
    out, one, two = room
    features, steps, fewer, padded = plan[D_IN], plan[T_IN], plan[T_OUT], plan[PADDED]
    w1, w2, bias = model + plan[W1], model + plan[W2], model + plan[BIAS]
    if fewer < steps == apart and not plan[ATTENDS]:
        _products(
            one, w2, steps, x, (fewer, steps, stride, fewer), _NO_BIAS, _NO_FLOOR, windows, apart
        )
        _products(
            out,
            one,
            stride,
            w1,
            (windows * fewer, features, padded, fewer),
            bias,
            floor,
            _ONE,
            _ONE,
        )
        return
    rows = (windows - 1) * apart + steps
    _products(
        one, x, stride, w1, (rows, features, padded, rows), _NO_BIAS, _NO_FLOOR, _ONE, _ONE
    )  # Eq. 1
    if plan[ATTENDS]:
        w = model + plan[W]
        _products(
            two, w, steps, one, (steps, steps, padded, steps), _NO_BIAS, _NO_FLOOR, windows, apart
        )  # Eq. 2
        _attend(one, apart, two, windows, steps, padded, pointer(model + plan[LAMBDA])[0])
        one, apart = two, steps
    _products(
        out, w2, steps, one, (fewer, steps, padded, fewer), bias, floor, windows, apart
    )  # Eq. 5


@inlined
def _finish(
    logits: int, spare: int, windows: NDArray[np.int64], first: int, count: int, out: Floats
) -> None:
    """The softmax over the classes, with a window to a lane."""
    given, by_class = pointer(logits), pointer(spare)
    for start in range(0, count, LANES):
        lanes = min(count - start, LANES)
        for lane in range(lanes):
            for kind in range(3):
                by_class[kind * LANES + lane] = given[(start + lane) * LANES + kind]
        softmax(spare, 3, LANES)
        for lane in range(lanes):
            for kind in range(3):
                out[windows[first + start + lane, 1], kind] = by_class[kind * LANES + lane]


@inlined
def _overlapping(windows: NDArray[np.int64], first: int) -> int:
    """How many windows from this one on follow each other one event apart, and so belong to one slot."""
    count = 1
    while (
        count < _GROUP
        and first + count < len(windows)
        and windows[first + count, 0] == windows[first, 0] + count
    ):
        count += 1
    return count


@compiled(_nrt=False)
def forward(
    plan: NDArray[np.int64],
    bank: Floats,
    model_of: NDArray[np.int32],
    tape: Floats,
    windows: NDArray[np.int64],
    shadow: bool,
    scratch: Floats,
    probabilities: Floats,
) -> None:
    """Fill `probabilities` (events, 3) for each row (first row on the tape, event, slot) of `windows`.

    `bank` is (models, floats) and `model_of` (slots,) picks from it. Windows that overlap on the tape (rows, 40)
    share their first projection. A `shadow` pass runs model 0 for the slots that have another.
    """
    start, size = _address(scratch.ctypes.data), scratch.strides[0]
    room, first = (start, start + size, start + 2 * size), 0
    while first < len(windows):
        count, own = _overlapping(windows, first), model_of[windows[first, 2]]
        if own or not shadow:
            model = _address(bank.ctypes.data) + (0 if shadow else own) * bank.strides[0]
            x, stride, apart = (
                _address(tape.ctypes.data) + FLOAT * WIDTH * windows[first, 0],
                _WIDTH,
                _ONE,
            )
            for layer in range(len(plan)):
                floor = np.float32(0) if layer < len(plan) - 1 else _NO_FLOOR
                _layer(plan[layer], model, count, x, stride, apart, room, floor)
                x, stride, apart = start, plan[layer, PADDED], plan[layer, T_OUT]
            _finish(x, room[1], windows, first, count, probabilities)
        first += count


def scratch_shape(plan: NDArray[np.int64]) -> tuple[int, int]:
    return 3, int(_GROUP * max(plan[:, T_OUT].max(), WINDOW) * plan[:, PADDED].max())
