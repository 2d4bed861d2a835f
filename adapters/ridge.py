"""A ridge regression that learns one outcome at a time, at the same small cost for each.

It starts from a prior: the weights that other markets had, and how far from them a new market's
are expected to lie. The blend and the width each keep the FIELDS in a record of their own.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from adapters.compiling import inlined
from adapters.numerics import Record, Row, squared

TERMS = 8
FIELDS = [
    ("weights", np.float32, TERMS),
    ("turn", np.int64),  # the weight that is refined next
    ("cross", np.float32, TERMS),  # the faded sums of terms × outcome
    ("gram", np.float32, (TERMS, TERMS)),  # and of terms × terms
]
MEAN, DEVIATION = range(2)  # the rows of a prior, which is (2, TERMS) float32
REMEMBERED = 3_000.0  # independent outcomes
_TINY = 1e-9  # keeps the sums of an idle term from fading into slow denormal numbers


@inlined
def is_new(fit: Record) -> bool:
    """True until the regression has learnt from an outcome."""
    return bool(fit.gram[0, 0] == 0)


@inlined
def start(fit: Record, prior: Row) -> None:
    """Forget every outcome, and take the prior's weights."""
    for one in range(TERMS):
        fit.weights[one] = prior[MEAN, one]
        fit.cross[one] = 0
        for other in range(TERMS):
            fit.gram[one, other] = 0


@inlined
def fitted(fit: Record, terms: Row) -> np.float32:
    """What the regression makes of these terms.

    They have just been written one by one, so reading them as a vector would stall the processor.
    """
    even = odd = np.float32(0)
    for term in range(TERMS - 2, -1, -2):
        even += fit.weights[term] * terms[term]
        odd += fit.weights[term + 1] * terms[term + 1]
    return even + odd


@inlined
def add(fit: Record, terms: Row, outcome: float, weight: float, left: float) -> None:
    """Fade the sums to the share `left`, and add an outcome."""
    _fade_and_add(fit.cross, left, terms, weight * outcome)
    for term in range(TERMS):
        _fade_and_add(fit.gram[term], left, terms, weight * (terms[term] + _TINY))


@inlined
def refine(fit: Record, prior: Row, noise: float, lowest: float) -> None:
    """Move one weight to its best value given the others, but not below `lowest`.

    That is a step of Gauss-Seidel, and one for each outcome keeps up with the solution. `noise` is
    the variance of an outcome of weight 1.
    """
    turn = fit.turn
    fit.turn = (turn + 1) % TERMS
    penalty = noise / squared(prior[DEVIATION, turn])
    residual = fit.cross[turn] - penalty * (fit.weights[turn] - prior[MEAN, turn])
    residual -= dot(fit.weights, fit.gram[turn])
    step = residual / (fit.gram[turn, turn] + penalty)
    fit.weights[turn] = max(fit.weights[turn] + step, lowest)


# A row of terms fits one vector register. numba's own vectoriser does not put it there, as it can
# neither reorder a sum nor tell that two fields of one record lie apart.
_VECTOR = ir.VectorType(ir.FloatType(), TERMS)


def _place_of(context: Any, builder: Any, kind: Any, row: Any) -> Any:
    data = context.make_array(kind)(context, builder, row).data
    return builder.bitcast(data, _VECTOR.as_pointer())


def _shuffled(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), TERMS)(lanes))


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
    return _shuffled(builder, first, [0] * TERMS)


def _dot(_: Any, one: Any, other: Any) -> Any:
    """The sum of the products of two rows of TERMS floats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(signature.args, arguments, strict=True)
        rows = [builder.load(_place_of(context, builder, *pair), align=4) for pair in pairs]
        total = builder.fmul(*rows)
        for apart in (4, 2, 1):
            lanes = [lane ^ apart for lane in range(TERMS)]
            total = builder.fadd(total, _shuffled(builder, total, lanes))
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(one, other), generate


def _faded_sum(_: Any, sums: Any, left: Any, terms: Any, factor: Any) -> Any:
    """`sums = left * sums + factor * (terms + _TINY)` for rows of TERMS floats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target = _place_of(context, builder, sums, arguments[0])
        source = builder.load(_place_of(context, builder, terms, arguments[2]), align=4)
        source = builder.fadd(source, _VECTOR([_TINY] * TERMS))
        faded = builder.fmul(builder.load(target, align=4), _spread(builder, arguments[1]))
        added = builder.fmul(source, _spread(builder, arguments[3]))
        builder.store(builder.fadd(faded, added), target, align=4)

    return types.void(sums, types.float32, terms, types.float32), generate


dot: Any = intrinsic(_dot)
_fade_and_add: Any = intrinsic(_faded_sum)
