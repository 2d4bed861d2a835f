"""A ridge regression that learns one outcome at a time, at the same small cost for each.

It starts from a prior: the weights that other markets had, and how far from them a new market's
are expected to lie. The blend and the width each keep the FIELDS in a record of their own.
"""

import numpy as np

from adapters.compiling import inlined
from adapters.numerics import Record, Row

TERMS = 8
FIELDS = [
    ("weights", np.float32, TERMS),
    ("turn", np.int64),  # the weight that is refined next
    ("cross", np.float32, TERMS),  # the faded sums of terms × outcome
    ("gram", np.float32, (TERMS, TERMS)),  # and of terms × terms
]
MEAN, DEVIATION = range(2)  # the rows of a prior, which is (2, TERMS) float32
MEMORY = 3_000.0  # independent outcomes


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
    """What the regression makes of these terms."""
    total = np.float32(0)
    for term in range(TERMS):
        total += fit.weights[term] * terms[term]
    return total


@inlined
def add(fit: Record, terms: Row, outcome: float, weight: float, left: float) -> None:
    """Fade the sums to the share `left`, and add an outcome."""
    kept = np.float32(left)
    # The tiny number keeps the sums of an idle term from fading into slow denormal ones.
    tiny = np.float32(1e-9)
    for one in range(TERMS):
        weighted = (terms[one] + tiny) * np.float32(weight)
        fit.cross[one] = kept * fit.cross[one] + weighted * np.float32(outcome)
        for other in range(TERMS):
            fit.gram[one, other] = kept * fit.gram[one, other] + weighted * (terms[other] + tiny)


@inlined
def refine(fit: Record, prior: Row, noise: float, lowest: float) -> None:
    """Move one weight to its best value given the others, but not below `lowest`.

    That is a step of Gauss-Seidel, and one for each outcome keeps up with the solution. `noise` is
    the variance of an outcome of weight 1.
    """
    turn = fit.turn
    fit.turn = (turn + 1) % TERMS
    penalty = noise / prior[DEVIATION, turn] ** 2
    residual = fit.cross[turn] - penalty * (fit.weights[turn] - prior[MEAN, turn])
    residual -= fitted(fit, fit.gram[turn])
    step = residual / (fit.gram[turn, turn] + penalty)
    fit.weights[turn] = max(fit.weights[turn] + step, lowest)
