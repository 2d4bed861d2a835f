"""The kernel's innermost loops, written in LLVM's vector types.

numba's vectoriser neither keeps a block of sums in registers nor has an exponential. Matrices are
passed as addresses, and their strides are counted in floats.
"""

import math
import os
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # floats in a vector
FLOAT = 4  # bytes
ROWS = 6  # of a tile
_FEATURES = os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten())
# A tile's sums must stay in registers. AVX-512 has 32 registers of 16 floats, and other processors
# have at most a quarter of that room.
_MOST_SUMS = 24 if "+avx512f" in _FEATURES else 4  # vectors
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)


class _Code:
    """Writes operations on vectors."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, start: Any, row: Any, stride: Any, offset: Any = 0, kind: Any = _VECTOR) -> Any:
        """A pointer to `row * stride + offset` floats after an address."""
        row = start.type(row) if isinstance(row, int) else row
        offset = start.type(offset) if isinstance(offset, int) else offset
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
        """A vector with this float in every lane."""
        value = ir.FloatType()(value) if isinstance(value, float) else value
        first = self.builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
        return self.builder.shuffle_vector(first, first, _INTEGERS(None))

    def fused(self, left: Any, right: Any, added: Any) -> Any:
        """`left * right + added`."""
        signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        name = f"llvm.fmuladd.v{LANES}f32"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, [left, right, added])

    def larger(self, value: Any, other: Any) -> Any:
        """The larger of two in each lane. A NaN in `value` stays."""
        return self.builder.select(self.builder.fcmp_ordered("<", value, other), other, value)

    def exp(self, x: Any) -> Any:
        """e^x for x up to 0, as 2^n times a Taylor series, good to float32's last digits."""
        x = self.larger(x, self.spread(-80.0))
        # Adding this rounds x / ln 2 to a whole n, and leaves n + 127 in the lowest bits.
        shift = self.spread(1.5 * 2**23 + 127)
        shifted = self.fused(x, self.spread(1 / math.log(2)), shift)
        rest = self.fused(self.builder.fsub(shifted, shift), self.spread(-math.log(2)), x)
        series = self.spread(0.0)
        for power in reversed(range(7)):
            series = self.fused(series, rest, self.spread(1 / math.factorial(power)))
        bits = self.builder.shl(self.builder.bitcast(shifted, _INTEGERS), _INTEGERS([23] * LANES))
        return self.builder.fmul(series, self.builder.bitcast(bits, _VECTOR))


def _band(
    _: Any,
    rows: Any,
    out: Any,
    a: Any,
    b: Any,
    bias: Any,
    inner: Any,
    a_stride: Any,
    columns: Any,
    floor: Any,
) -> Any:
    """`out = max(a @ b + bias, floor)` for 1 to ROWS rows. A bias at address 0 is none.

    The columns are cut into the widest tiles that fit the registers, and then into single vectors.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, *others = arguments
        columns = others[-2]
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for height in range(1, ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(height, case)
            builder.position_at_end(case)
            widest = min(max(_MOST_SUMS // height, 1), 4)
            first = columns.type(0)
            for vectors in sorted({widest, 1}, reverse=True):
                width = columns.type(vectors * LANES)
                end = builder.sub(columns, builder.urem(columns, width))
                with cgutils.for_range_slice(builder, first, end, width) as (column, _):
                    _tile(_Code(builder), height, vectors, column, *others)
                first = end
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(*[types.intp] * 8, types.float32), generate


def _tile(code: _Code, rows: int, vectors: int, first: Any, *arguments: Any) -> None:
    """Multiply so many rows, and so many vectors of columns from the `first` on."""
    out, a, b, bias, inner, a_stride, stride, floor = arguments
    columns = [code.builder.add(first, first.type(LANES * vector)) for vector in range(vectors)]
    cells = [(row, vector) for vector in range(vectors) for row in range(rows)]
    sums = {cell: code.variable(_VECTOR(None)) for cell in cells}
    with code.builder.if_then(cgutils.is_not_null(code.builder, bias)):
        for (row, vector), total in sums.items():
            code.store(code.load(code.at(bias, row, stride, columns[vector])), total)
    with cgutils.for_range(code.builder, inner) as loop:
        right = [code.load(code.at(b, loop.index, stride, column)) for column in columns]
        left = [
            code.spread(code.load(code.at(a, row, a_stride, loop.index, ir.FloatType())))
            for row in range(rows)
        ]
        for (row, vector), total in sums.items():
            code.store(code.fused(left[row], right[vector], code.load(total)), total)
    for (row, vector), total in sums.items():
        floored = code.larger(code.load(total), code.spread(floor))
        code.store(floored, code.at(out, row, stride, columns[vector]))


def _copy(_: Any, target: Any, source: Any, floats: Any) -> Any:
    """Copy floats from one address to another. numba's own loops move them one at a time."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], FLOAT)

    return types.void(*[types.intp] * 3), generate


def _softmax(_: Any, start: Any, rows: Any, stride: Any) -> Any:
    """The softmax down the rows of LANES columns, in place."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = _Code(builder)
        start, rows, stride = arguments
        top = code.variable(code.spread(-math.inf))
        total = code.variable(_VECTOR(None))
        with cgutils.for_range(builder, rows) as loop:
            value = code.load(code.at(start, loop.index, stride))
            code.store(code.larger(code.load(top), value), top)
        with cgutils.for_range(builder, rows) as loop:
            place = code.at(start, loop.index, stride)
            power = code.exp(builder.fsub(code.load(place), code.load(top)))
            code.store(power, place)
            code.store(builder.fadd(code.load(total), power), total)
        share = builder.fdiv(code.spread(1.0), code.load(total))
        with cgutils.for_range(builder, rows) as loop:
            place = code.at(start, loop.index, stride)
            code.store(builder.fmul(code.load(place), share), place)

    return types.void(*[types.intp] * 3), generate


def _mix(_: Any, weights: Any, values: Any, share: Any) -> Any:
    """`weights = values * (share * weights + (1 - share))` for one vector at each address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = _Code(builder)
        weights = builder.inttoptr(arguments[0], _VECTOR.as_pointer())
        values = builder.inttoptr(arguments[1], _VECTOR.as_pointer())
        share = code.spread(arguments[2])
        rest = builder.fsub(code.spread(1.0), share)
        factor = builder.fadd(builder.fmul(share, code.load(weights)), rest)
        code.store(builder.fmul(code.load(values), factor), weights)

    return types.void(types.intp, types.intp, types.float32), generate


def _pointer(_: Any, address: Any) -> Any:
    """The floats at an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.intp), generate


band: Any = intrinsic(_band)
copy: Any = intrinsic(_copy)
softmax: Any = intrinsic(_softmax)
mix: Any = intrinsic(_mix)
pointer: Any = intrinsic(_pointer)
