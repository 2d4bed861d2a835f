"""Hands many arrays to compiled code as one.

numba takes a tenth of a microsecond for each array that a call passes, and the engine has two
dozen. A bundle is a small table of their addresses and shapes, from which compiled code rebuilds
them for free. Whoever holds a bundle must keep its arrays alive.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

Bundle = NDArray[np.int64]  # (arrays, 1 + _AXES) each array's address, then its shape
_AXES = 3


class Bundler:
    """Makes bundles of tuples whose arrays have the types and dimensions of those in an example."""

    def __init__(self, example: Sequence[NDArray[Any]]) -> None:
        self._kinds = _kinds(example)
        # In compiled code, `arrays(bundle)` gives the tuple back.
        self.arrays: Any = _rebuilder(numba.typeof(example))

    def bundle(self, arrays: Sequence[NDArray[Any]]) -> Bundle:
        if _kinds(arrays) != self._kinds:
            raise TypeError("these arrays are not of the kinds that the compiled code expects")
        bundle = np.zeros((len(arrays), 1 + _AXES), np.int64)
        for row, array in zip(bundle, arrays, strict=True):
            row[: 1 + array.ndim] = (array.ctypes.data, *array.shape)
        return bundle


def viewer(example: NDArray[Any]) -> Any:
    """Gives `view(address, shape)` for compiled code, which makes an array like the example.

    numba's own `carray` needs its runtime, which the code that serves does without.
    """
    kind = numba.typeof(example)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, shape = arguments
        return _array(context, builder, kind, address, cgutils.unpack_tuple(builder, shape))

    def view(_: Any, address: Any, shape: Any) -> Any:
        return kind(types.int64, types.UniTuple(types.int64, example.ndim)), generate

    return intrinsic(view)


def _kinds(arrays: Sequence[NDArray[Any]]) -> list[tuple[Any, ...]]:
    return [(array.dtype, array.ndim, array.flags.c_contiguous) for array in arrays]


def _rebuilder(tuple_type: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        arrays = []
        for row, kind in enumerate(tuple_type):
            cells = range(row * (1 + _AXES), row * (1 + _AXES) + 1 + kind.ndim)
            address, *shape = (builder.load(cgutils.gep(builder, table, cell)) for cell in cells)
            arrays.append(_array(context, builder, kind, address, shape))
        return context.make_tuple(builder, tuple_type, arrays)

    def rebuild(_: Any, bundle: Any) -> Any:
        return tuple_type(bundle), generate

    return intrinsic(rebuild)


def _array(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    """A C-contiguous array that owns nothing, so that no references to it are counted."""
    element = context.get_data_type(kind.dtype)
    itemsize = context.get_constant(types.intp, context.get_abi_sizeof(element))
    strides = [itemsize]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(address, element.as_pointer())
    layout = {"shape": shape, "strides": strides, "itemsize": itemsize}
    context.populate_array(array, data=data, meminfo=None, **layout)
    return array._getvalue()
