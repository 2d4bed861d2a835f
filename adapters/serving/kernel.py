"""The compiled forward pass of any network of BL and TABL layers (Eqs. 1-5).

The windows of a strip go through the layers as a group. Activations are (windows, steps, features
padded to LANES). A product along the features is then one tall matrix product for the group, and
one along time is a small product for each window. Every sum is taken in the same order whatever
the group, so the result does not depend on it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import inlined, spliced, subroutine
from adapters.numerics import Floats32, Record
from adapters.serving.vectors import FLOAT, LANES, ROWS, band, copy, mix, pointer, softmax
from adapters.spec import CLASSES, CONTEXT, WIDTH, WINDOW

GROUP = 10 * ROWS  # windows, which so make a whole number of tiles
KEPT = WINDOW - 1  # rows of a strip before its first window's newest
STRIDE = WIDTH + CONTEXT  # floats in a row of the strip
_CLASSES = len(CLASSES)
_address: Any = np.intp
_RELU: Any = np.float32(0)
_NO_FLOOR: Any = np.float32(-np.inf)
_NO_BIAS = 0


LAYER = np.dtype(
    [
        ("attends", np.int64),
        ("shortens_first", np.int64),  # it takes the product along time first, which is cheaper
        ("has_context", np.int64),
        ("features_in", np.int64),
        ("stride_in", np.int64),  # floats in a row of its input
        ("apart_in", np.int64),  # rows from one window of its input to the next
        ("steps_in", np.int64),
        ("steps", np.int64),
        ("padded", np.int64),  # features of its output
        # Where its weights lie in a packed model, in bytes.
        ("w1", np.int64),
        ("w", np.int64),
        ("w2", np.int64),
        ("bias", np.int64),
        ("lam", np.int64),
        ("context", np.int64),
    ]
)


@spliced
def forward(
    plan: NDArray[Any],
    weights: int,
    strip: Floats32,
    windows: int,
    projected: Floats32,
    is_projected: bool,
    scratch: Floats32,
    out: Floats32,
) -> None:
    """Fill `out` (GROUP, LANES) with the probabilities and the heads of a strip's first windows.

    `plan` has a LAYER for each layer, and `weights` is the address of a packed model. `projected`
    gets the first layer's Eq. 1 for the strip's last KEPT rows. `is_projected` says that it has
    that of the first KEPT rows from the call before, which spares a single window half its work.
    """
    x = _address(strip.ctypes.data)
    hidden = _address(scratch.ctypes.data)
    one = hidden + scratch.strides[0]
    two = one + scratch.strides[0]
    for number in range(len(plan)):
        layer = plan[number]
        is_last = number == len(plan) - 1
        y = _address(out.ctypes.data) if is_last else hidden
        floor = _NO_FLOOR if is_last else _RELU
        if layer.shortens_first:
            _time_first(layer, weights, windows, x, y, floor, one)
        else:
            if number:
                _project(layer, weights, x, one, 0, windows * layer.steps_in)
            else:
                _project_strip(layer, weights, x, one, windows, projected, is_projected)
            _features_first(layer, weights, windows, x, y, floor, one, two)
        x = y
    _classify(x, windows, hidden)


@spliced
def _project(layer: Record, weights: int, x: int, x_bar: int, first: int, end: int) -> None:
    """Eq. 1 for these rows of x."""
    x += FLOAT * first * layer.stride_in
    x_bar += FLOAT * first * layer.padded
    eq_1 = (x_bar, x, weights + layer.w1, _NO_BIAS)
    multiply(eq_1, end - first, layer.features_in, layer.stride_in, layer.padded, end, _NO_FLOOR)


@spliced
def _project_strip(
    layer: Record, weights: int, x: int, x_bar: int, windows: int, kept: Floats32, is_known: bool
) -> None:
    """Eq. 1 for a strip. Its windows overlap, and so share their rows."""
    if is_known:
        copy(x_bar, _address(kept.ctypes.data), len(kept))
    _project(layer, weights, x, x_bar, KEPT if is_known else 0, KEPT + windows)
    copy(_address(kept.ctypes.data), x_bar + FLOAT * windows * layer.padded, len(kept))


@spliced
def _features_first(
    layer: Record, weights: int, windows: int, x: int, y: int, floor: float, x_bar: int, spare: int
) -> None:
    """The rest of a layer as the paper writes it, once Eq. 1 has filled `x_bar`."""
    steps_in = layer.steps_in
    padded = layer.padded
    apart = layer.apart_in
    if layer.attends:
        eq_2 = (spare, weights + layer.w, x_bar, _NO_BIAS)
        _along_time(eq_2, windows, steps_in, steps_in, apart, padded, 0, _NO_FLOOR)
        _attend(layer, windows, x_bar, spare, pointer(weights + layer.lam)[0])
        x_bar = spare
        apart = steps_in
    bias = weights + layer.bias
    bias_apart = 0
    if layer.has_context:
        # Each window gets a bias of its own: the layer's plus a projection of its context.
        newest = x + FLOAT * (KEPT * STRIDE + WIDTH)
        projection = (y, newest, weights + layer.context, bias)
        multiply(projection, windows, CONTEXT, STRIDE, layer.steps * padded, 1, _NO_FLOOR)
        bias = y
        bias_apart = layer.steps
    eq_5 = (y, weights + layer.w2, x_bar, bias)
    _along_time(eq_5, windows, layer.steps, steps_in, apart, padded, bias_apart, floor)


@spliced
def _time_first(
    layer: Record, weights: int, windows: int, x: int, y: int, floor: float, shortened: int
) -> None:
    """A BL layer that shortens time, with its two products in the cheaper order."""
    steps = layer.steps
    stride = layer.stride_in
    by_w2 = (shortened, weights + layer.w2, x, _NO_BIAS)
    _along_time(by_w2, windows, steps, layer.steps_in, layer.apart_in, stride, 0, _NO_FLOOR)
    by_w1 = (y, shortened, weights + layer.w1, weights + layer.bias)
    multiply(by_w1, windows * steps, layer.features_in, stride, layer.padded, steps, floor)


@inlined
def _attend(layer: Record, windows: int, x_bar: int, energies: int, share: float) -> None:
    """Eqs. 3-4, leaving the attended features in place of the energies."""
    row_bytes = FLOAT * layer.padded
    window_bytes = layer.steps_in * row_bytes
    for window in range(windows):
        for offset in range(0, row_bytes, FLOAT * LANES):
            softmax(energies + window * window_bytes + offset, layer.steps_in, layer.padded)
    for window in range(windows):
        features = x_bar + window * layer.apart_in * row_bytes
        for offset in range(0, window_bytes, FLOAT * LANES):
            mix(energies + window * window_bytes + offset, features + offset, share)


@inlined
def _classify(outputs: int, windows: int, spare: int) -> None:
    """The softmax over each window's first three outputs, in place, with a window to a lane."""
    by_class = pointer(spare)
    for first in range(0, windows, LANES):
        by_window = pointer(outputs + FLOAT * LANES * first)
        lanes = min(windows - first, LANES)
        for lane in range(lanes):
            for label in range(_CLASSES):
                by_class[label * LANES + lane] = by_window[lane * LANES + label]
        softmax(spare, _CLASSES, LANES)
        for lane in range(lanes):
            for label in range(_CLASSES):
                by_window[lane * LANES + label] = by_class[label * LANES + lane]


@subroutine
def multiply(
    addresses: tuple[int, int, int, int],
    rows: int,
    inner: int,
    x_stride: int,
    columns: int,
    period: int,
    floor: float,
) -> None:
    """`out = max(x @ w + bias, floor)` for the addresses (out, x, w, bias).

    The bias repeats every `period` rows, and so is packed with ROWS rows to spare.
    """
    out, x, w, bias = addresses
    phase = 0
    for row in range(0, rows, ROWS):
        own = (out + FLOAT * row * columns, x + FLOAT * row * x_stride, w)
        own_bias = bias + FLOAT * phase * columns if bias else _NO_BIAS
        band(min(rows - row, ROWS), *own, own_bias, inner, x_stride, columns, floor)
        phase += ROWS
        while phase >= period:
            phase -= period


@subroutine
def _along_time(
    addresses: tuple[int, int, int, int],
    windows: int,
    rows: int,
    inner: int,
    apart: int,
    columns: int,
    bias_apart: int,
    floor: float,
) -> None:
    """`out = max(w @ x + bias, floor)` for each window, for the addresses (out, w, x, bias).

    The windows start `apart` rows from each other in x, and `bias_apart` rows in the bias.
    """
    out, w, x, bias = addresses
    row_bytes = FLOAT * columns
    for row in range(0, rows, ROWS):
        for window in range(windows):
            own_out = out + (window * rows + row) * row_bytes
            own = (own_out, w + FLOAT * row * inner, x + window * apart * row_bytes)
            own_bias = bias + (window * bias_apart + row) * row_bytes if bias else _NO_BIAS
            band(min(rows - row, ROWS), *own, own_bias, inner, inner, columns, floor)
