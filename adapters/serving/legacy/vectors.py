"""The kernel's innermost loops, spelt in LLVM's vector types.

numba's vectoriser neither keeps a block of sums in registers nor has an exponential. Matrices are passed as addresses,
which spares the callers' loops all reference counting.
"""

import math
import os
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
FLOAT = 4  # bytes
ROWS = 6
# A tile's sums must stay in registers: AVX-512 has 32 of 16 floats, others at most a quarter of that room.
VECTORS = (
    4
    if "+avx512f" in os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten())
    else 1
)
_VECTOR, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class _Code:
    """Writes operations on vectors."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, start: Any, row: Any, stride: Any, offset: Any = 0, kind: Any = _VECTOR) -> Any:
        row, offset = (
            start.type(value) if isinstance(value, int) else value for value in (row, offset)
        )
        floats = self.builder.add(self.builder.mul(row, stride), offset)
        address = self.builder.add(start, self.builder.mul(floats, start.type(FLOAT)))
        return self.builder.inttoptr(address, kind.as_pointer())

    def load(self, place: Any) -> Any:
        return self.builder.load(place, align=FLOAT)

    def store(self, value: Any, place: Any) -> None:
        self.builder.store(value, place, align=FLOAT)

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    def spread(self, value: Any) -> Any:
        value = ir.FloatType()(value) if isinstance(value, float) else value
        first = self.builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
        return self.builder.shuffle_vector(first, first, _INTEGERS(None))

    def fused(self, left: Any, right: Any, added: Any) -> Any:
        signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, f"llvm.fmuladd.v{LANES}f32"
        )
        return self.builder.call(function, [left, right, added])

    def larger(self, value: Any, other: Any) -> Any:
        """A NaN in `value` stays."""
        return self.builder.select(self.builder.fcmp_ordered("<", value, other), other, value)

    def exp(self, x: Any) -> Any:
        """For x up to 0, as 2^n times a Taylor series of the rest, good to float32's last digits."""
        x, shift = self.larger(x, self.spread(-80.0)), self.spread(1.5 * 2**23 + 127)
        shifted = self.fused(
            x, self.spread(1 / math.log(2)), shift
        )  # which leaves n + 127 in the lowest bits
        rest = self.fused(self.builder.fsub(shifted, shift), self.spread(-math.log(2)), x)
        series = self.spread(0.0)
        for power in reversed(range(7)):
            series = self.fused(series, rest, self.spread(1 / math.factorial(power)))
        bits = self.builder.shl(self.builder.bitcast(shifted, _INTEGERS), _INTEGERS([23] * LANES))
        return self.builder.fmul(series, self.builder.bitcast(bits, _VECTOR))


def _tile(vectors: int) -> Any:
    """`out = max(a @ b + bias, floor)` for 1 to ROWS rows of `vectors` × LANES columns. A bias at 0 is none."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, *others = arguments
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for height in range(1, ROWS + 1):
            switch.add_case(height, case := builder.append_basic_block())
            builder.position_at_end(case)
            _multiply(_Code(builder), height, vectors, *others)
            builder.branch(done)
        builder.position_at_end(done)

    def tile(
        _: Any,
        rows: Any,
        out: Any,
        a: Any,
        b: Any,
        bias: Any,
        inner: Any,
        a_stride: Any,
        stride: Any,
        floor: Any,
    ) -> Any:
        return types.void(*[types.intp] * 8, types.float32), generate

    return intrinsic(tile)


def _multiply(code: _Code, rows: int, vectors: int, *arguments: Any) -> None:
    out, a, b, bias, inner, a_stride, stride, floor = arguments
    sums = {
        (row, column): code.variable(_VECTOR(None))
        for row in range(rows)
        for column in range(vectors)
    }
    with code.builder.if_then(cgutils.is_not_null(code.builder, bias)):
        for (row, column), total in sums.items():
            code.store(code.load(code.at(bias, row, stride, column * LANES)), total)
    with cgutils.for_range(code.builder, inner) as loop:
        right = [
            code.load(code.at(b, loop.index, stride, column * LANES)) for column in range(vectors)
        ]
        left = [
            code.spread(code.load(code.at(a, row, a_stride, loop.index, ir.FloatType())))
            for row in range(rows)
        ]
        for (row, column), total in sums.items():
            code.store(code.fused(left[row], right[column], code.load(total)), total)
    for (row, column), total in sums.items():
        code.store(
            code.larger(code.load(total), code.spread(floor)),
            code.at(out, row, stride, column * LANES),
        )


def _softmax(_: Any, start: Any, rows: Any, stride: Any) -> Any:
    """In place, down the rows of LANES columns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code, (start, rows, stride) = _Code(builder), arguments
        top, total = code.variable(code.spread(-math.inf)), code.variable(_VECTOR(None))
        with cgutils.for_range(builder, rows) as loop:
            code.store(
                code.larger(code.load(top), code.load(code.at(start, loop.index, stride))), top
            )
        with cgutils.for_range(builder, rows) as loop:
            place = code.at(start, loop.index, stride)
            code.store(power := code.exp(builder.fsub(code.load(place), code.load(top))), place)
            code.store(builder.fadd(code.load(total), power), total)
        share = builder.fdiv(code.spread(1.0), code.load(total))
        with cgutils.for_range(builder, rows) as loop:
            place = code.at(start, loop.index, stride)
            code.store(builder.fmul(code.load(place), share), place)

    return types.void(*[types.intp] * 3), generate


def _as_pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.intp), generate


wide, narrow = _tile(VECTORS), _tile(1)
softmax: Any = intrinsic(_softmax)
pointer: Any = intrinsic(_as_pointer)
