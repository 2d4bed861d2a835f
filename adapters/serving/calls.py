"""From probabilities to a call of down, flat or up.

An adapter has learnt its own market, so fixed weights on its probabilities give good calls. A base
may be served to any market, where it can be too bold, too shy, or even on the wrong side. So its
calls learn from each symbol's labels: a logistic regression chooses the side, and a threshold moves
until as many events are called up or down as turn out so.
"""

import numpy as np

from adapters.compiling import inlined
from adapters.numerics import Record, Row, rough_log
from adapters.serving.scoreboard import BASE, NAIVE, SERVED
from adapters.spec import CLASSES, DOWN, FLAT, UP

_CLASSES = len(CLASSES)
_TINY = 1e-6  # keeps a probability's logarithm finite
_CLARITY = 0.4  # how much a clear side counts towards calling a move at all
# The steps of learning shrink from the first size to the second, and halve by the 100th label.
_SIDE_STEPS = (0.12, 0.01)
_THRESHOLD_STEPS = (0.07, 0.005)

CALLING = np.dtype(
    [
        ("labels", np.float64),  # that have been learnt from
        ("doubt", np.float64),  # 0 takes the base's odds of up over down, and 1 ignores them
        ("momentum", np.float64),  # what the newest label adds to those log odds
        ("threshold", np.float64),  # on the log odds of a move, beside the base's own weights
    ]
)


@inlined
def note(
    pending: Record,
    calling: Record,
    served: Row,
    base: Row,
    serving: Record,
    rules: Record,
    naive: int,
) -> None:
    """Fill a PENDING_CALL from the two models' outputs. An odd book, which is spoilt, is flat."""
    if pending.is_spoilt:
        base_call = served_call = FLAT
    else:
        if rules.is_live:
            base_call = _learnt_call(calling, base, rules.base_call_weights, naive)
        else:
            base_call = _weighted_call(base, rules.base_call_weights)
        served_call = base_call
        if serving.is_adapted:
            served_call = _weighted_call(served, serving.call_weights)
    pending.is_current = True
    pending.calls[SERVED] = served_call
    pending.calls[BASE] = base_call
    pending.calls[NAIVE] = naive
    for label in range(_CLASSES):
        pending.probabilities[SERVED, label] = served[label]
        pending.probabilities[BASE, label] = base[label]


@inlined
def _weighted_call(probabilities: Row, weights: Row) -> int:
    """The class with the largest weighted probability."""
    best = 0
    for label in range(1, _CLASSES):
        if probabilities[label] * weights[label] > probabilities[best] * weights[best]:
            best = label
    return best


@inlined
def _learnt_call(calling: Record, probabilities: Row, weights: Row, newest_label: int) -> int:
    """A base's call on a symbol with this CALLING."""
    side = _side(calling, _lean(probabilities), newest_label)
    likelier = weights[UP] * (1 - probabilities[FLAT]) / 2
    odds = (likelier + _TINY) / (weights[FLAT] * probabilities[FLAT] + _TINY)
    if rough_log(odds) + _CLARITY * abs(side) <= calling.threshold:
        return FLAT
    return UP if side > 0 else DOWN


@inlined
def learn(calling: Record, probabilities: Row, newest_label: int, call: int, label: int) -> None:
    """Learn from the `label` of a `call`, which `_learnt_call` gave for these arguments."""
    calling.labels += 1
    youth = 100 / (100 + calling.labels)
    too_bold = int(call != FLAT) - int(label != FLAT)
    calling.threshold += too_bold * max(youth * _THRESHOLD_STEPS[0], _THRESHOLD_STEPS[1])
    if label == FLAT:
        return
    lean = _lean(probabilities)
    side = _side(calling, lean, newest_label)
    miss = (label - FLAT - side / np.sqrt(4 + side * side)) / 2  # the quotient is near tanh(side/2)
    step = miss * max(youth * _SIDE_STEPS[0], _SIDE_STEPS[1])
    calling.doubt -= step * lean / (1 + lean * lean / 2)
    calling.momentum += step * (newest_label - FLAT)


@inlined
def _lean(probabilities: Row) -> float:
    return rough_log(probabilities[UP] + _TINY) - rough_log(probabilities[DOWN] + _TINY)


@inlined
def _side(calling: Record, lean: float, newest_label: int) -> float:
    """The log odds of up over down."""
    return float((1 - calling.doubt) * lean + calling.momentum * (newest_label - FLAT))
