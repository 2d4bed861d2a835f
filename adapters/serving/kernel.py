"""The compiled forward pass of any network of BL and TABL layers (Eqs. 1-5).

Activations are time-major, (steps, features padded to LANES), so that every product is `out = a @ b` with `b`'s rows
in vector registers. Matrices are passed as addresses, which spares the inner loops all reference counting.
"""

import os
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from adapters.spec import WIDTH, WINDOW

LANES = 16
FLOAT = 4  # bytes
# The columns of a plan, which has a row per layer: its shapes, then where its weights lie in a packed model, in bytes.
ATTENDS, D_IN, T_IN, D_OUT, T_OUT, PADDED, W1, W, W2, BIAS, LAMBDA = range(11)

_ROWS = 5
# A tile's sums must stay in registers: AVX-512 has 32 of 16 floats, others at most a quarter of that room.
_VECTORS = 4 if "+avx512f" in os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten()) else 1
_STRETCH = 60  # events projected at a time, which stay in the first-level cache


def _tile(rows: int, vectors: int) -> Any:
    """`out = max(a @ b + bias, floor)` for `rows` rows and `vectors` × LANES columns. A bias at address 0 is none.

    numba's vectoriser does not keep a block of sums in registers, so this one loop is spelt in LLVM's vector types.
    """
    vector = ir.VectorType(ir.FloatType(), LANES)
    cells = [(row, column) for row in range(rows) for column in range(vectors)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, a, b, bias, inner, a_stride, stride, floor = arguments
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{LANES}f32"
        )

        def at(start: Any, row: Any, row_stride: Any, offset: Any, kind: Any = vector) -> Any:
            row, offset = (start.type(value) if isinstance(value, int) else value for value in (row, offset))
            floats = builder.add(builder.mul(row, row_stride), offset)
            return builder.inttoptr(builder.add(start, builder.mul(floats, start.type(FLOAT))), kind.as_pointer())

        def spread(value: Any) -> Any:
            first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

        sums = {cell: cgutils.alloca_once_value(builder, vector(None)) for cell in cells}
        with builder.if_then(cgutils.is_not_null(builder, bias)):
            for (row, column), total in sums.items():
                builder.store(builder.load(at(bias, row, stride, column * LANES), align=FLOAT), total)
        with cgutils.for_range(builder, inner) as loop:
            right = [builder.load(at(b, loop.index, stride, v * LANES), align=FLOAT) for v in range(vectors)]
            left = [spread(builder.load(at(a, row, a_stride, loop.index, ir.FloatType()))) for row in range(rows)]
            for (row, column), total in sums.items():
                builder.store(builder.call(fused, [left[row], right[column], builder.load(total)]), total)
        for (row, column), total in sums.items():
            value, least = builder.load(total), spread(floor)
            value = builder.select(builder.fcmp_ordered("<", value, least), least, value)
            builder.store(value, at(out, row, stride, column * LANES), align=FLOAT)

    @intrinsic
    def tile(_: Any, out: Any, a: Any, b: Any, bias: Any, inner: Any, a_stride: Any, stride: Any, floor: Any) -> Any:
        return types.void(*[types.intp] * 7, types.float32), generate

    return tile


_block, _strip, _row, _cell = _tile(_ROWS, _VECTORS), _tile(_ROWS, 1), _tile(1, _VECTORS), _tile(1, 1)
_NO_FLOOR = np.float32(-np.inf)


def _as_pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.intp), generate


_pointer: Any = intrinsic(_as_pointer)
_address: Any = np.intp


@njit(cache=True)
def _product(
    out: int, a: int, b: int, bias: int, rows: int, inner: int, a_stride: int, columns: int, floor: np.float32
) -> None:
    """(rows, columns) = max(a @ b + bias, floor), with a: (rows, inner) and b: (inner, columns)."""
    column = 0
    while column < columns:
        wide = column + _VECTORS * LANES <= columns
        row = 0
        while row < rows:
            tall = row + _ROWS <= rows
            place = FLOAT * (row * columns + column)
            left, right = a + FLOAT * row * a_stride, b + FLOAT * column
            tile = (out + place, left, right, bias + place if bias else 0, inner, a_stride, columns, floor)
            if tall and wide:
                _block(*tile)
            elif tall:
                _strip(*tile)
            elif wide:
                _row(*tile)
            else:
                _cell(*tile)
            row += _ROWS if tall else 1
        column += LANES * (_VECTORS if wide else 1)


@njit(cache=True, error_model="numpy")
def _attend(x: int, energies: int, steps: int, features: int, padded: int, share: np.float32) -> None:
    """Eqs. 3-4, leaving the attended features in place of `energies`."""
    x_bar, e = _pointer(x), _pointer(energies)
    for feature in range(features):
        over_time, top, total = range(feature, steps * padded, padded), e[feature], np.float32(0)
        for cell in over_time:
            top = max(top, e[cell])
        for cell in over_time:
            e[cell] = np.exp(e[cell] - top)
            total += e[cell]
        for cell in over_time:
            e[cell] = x_bar[cell] * (share * e[cell] / total + (np.float32(1) - share))


@njit(cache=True, inline="always")
def _after_projection(
    plan: NDArray[np.int64], layer: int, model: int, x_bar: int, spare: int, out: int, floor: np.float32
) -> None:
    """Eqs. 2-5."""
    steps, padded = plan[layer, T_IN], plan[layer, PADDED]
    if plan[layer, ATTENDS]:
        _product(spare, model + plan[layer, W], x_bar, 0, steps, steps, steps, padded, _NO_FLOOR)
        _attend(x_bar, spare, steps, plan[layer, D_OUT], padded, _pointer(model + plan[layer, LAMBDA])[0])
        x_bar = spare
    w2, bias = model + plan[layer, W2], model + plan[layer, BIAS]
    _product(out, w2, x_bar, bias, plan[layer, T_OUT], steps, steps, padded, floor)


@njit(cache=True, inline="always")
def _layer(plan: NDArray[np.int64], layer: int, model: int, x: int, one: int, two: int, floor: np.float32) -> None:
    """A layer after the first, in place. A BL layer that shortens time does so first, which makes Eq. 1 cheaper."""
    features, steps, stride = plan[layer, D_IN], plan[layer, T_IN], plan[layer - 1, PADDED]
    w1, fewer, padded = model + plan[layer, W1], plan[layer, T_OUT], plan[layer, PADDED]
    if fewer < steps and not plan[layer, ATTENDS]:
        _product(one, model + plan[layer, W2], x, 0, fewer, steps, steps, stride, _NO_FLOOR)
        _product(x, one, w1, model + plan[layer, BIAS], fewer, features, stride, padded, floor)
    else:
        _product(one, x, w1, 0, steps, features, stride, padded, _NO_FLOOR)
        _after_projection(plan, layer, model, one, two, x, floor)


@njit(cache=True, inline="always", error_model="numpy")
def _softmax(logits: Any, probabilities: NDArray[np.float32], event: int) -> None:
    top = max(logits[0], logits[1], logits[2])
    down, flat, up = np.exp(logits[0] - top), np.exp(logits[1] - top), np.exp(logits[2] - top)
    total = down + flat + up
    probabilities[event, 0], probabilities[event, 1], probabilities[event, 2] = down / total, flat / total, up / total


@njit(cache=True, inline="always")
def _shared_rows(windows: NDArray[np.int64], first: int) -> int:
    """How many rows of the tape this window and those that overlap it, one event apart, cover."""
    count = 1
    while count < _STRETCH - WINDOW + 1 and first + count < len(windows):
        if windows[first + count, 0] != windows[first, 0] + count:
            break
        count += 1
    return count + WINDOW - 1


@njit(cache=True, error_model="numpy")
def forward(
    plan: NDArray[np.int64],
    bank: NDArray[np.float32],
    model_of: NDArray[np.int32],
    tape: NDArray[np.float32],
    windows: NDArray[np.int64],
    shadow: bool,
    scratch: NDArray[np.float32],
    probabilities: NDArray[np.float32],
) -> None:
    """Fill `probabilities` (events, 3) for each row (first row on the tape, event, slot) of `windows`.

    `bank` is (models, floats) and `model_of` (slots,) picks from it. Windows that overlap on the tape (rows, 40)
    belong to one slot and share their first projection. A `shadow` pass runs model 0 for the slots that have another.
    """
    start, room = _address(scratch.ctypes.data), scratch.strides[0]
    projected, x, one, two = start, start + room, start + 2 * room, start + 3 * room
    low = high = 0
    for window in range(len(windows)):
        row, event, slot = windows[window, 0], windows[window, 1], windows[window, 2]
        if shadow and not model_of[slot]:
            continue
        model = _address(bank.ctypes.data) + (0 if shadow else model_of[slot]) * bank.strides[0]
        if row + WINDOW > high:
            low, high = row, row + _shared_rows(windows, window)
            inputs = _address(tape.ctypes.data) + FLOAT * WIDTH * low
            _product(projected, inputs, model + plan[0, W1], 0, high - low, WIDTH, WIDTH, plan[0, PADDED], _NO_FLOOR)
        for layer in range(len(plan)):
            floor = np.float32(0) if layer < len(plan) - 1 else _NO_FLOOR
            if layer:
                _layer(plan, layer, model, x, one, two, floor)
            else:
                _after_projection(plan, 0, model, projected + FLOAT * (row - low) * plan[0, PADDED], one, x, floor)
        _softmax(_pointer(x), probabilities, event)


def scratch_shape(plan: NDArray[np.int64]) -> tuple[int, int]:
    return 4, int(max(_STRETCH * plan[0, PADDED], plan[:, [T_IN, T_OUT]].max() * plan[:, PADDED].max()))
