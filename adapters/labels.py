"""The one definition of the three classes. A label matures `horizon` events after its own."""

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined
from adapters.errors import ModelError
from adapters.history import History
from adapters.numerics import Floats
from adapters.spec import DOWN, FLAT, NO_LABEL, UP, LabelRule


def new_state(slots: int, horizon: int) -> Floats:
    """(slots, horizon + 2) a ring of the latest mids, then the number of events in the run."""
    return np.zeros((slots, horizon + 2))


@inlined
def on_mid(mids: Floats, fresh: bool, mid: float, threshold_bps: float) -> tuple[int, float]:
    """Take an event's mid, and return the label and move (bps) of the event `horizon` before it.

    `mids` is one row of `new_state`. Early in a run the result is NO_LABEL and NaN.
    """
    ring = len(mids) - 1
    count = 0 if fresh else int(mids[ring])
    mids[count % ring] = mid
    mids[ring] = count + 1
    if count + 1 < ring:
        return NO_LABEL, np.nan
    then = mids[(count + 1) % ring]
    total = 0.0
    for place in range(ring):
        total += mids[place] - then
    move = 1e4 * total / ((ring - 1) * abs(then)) if then != 0 else 0.0
    return (UP if move > threshold_bps else DOWN if move < -threshold_bps else FLAT), move


def labels_of(history: History, rule: LabelRule) -> NDArray[np.int8]:
    """(events,) each event's own label, or NO_LABEL where its run ends too soon."""
    if rule.given:
        if history.published is None:
            raise ModelError(
                "this model needs FI-2010's published labels, and these books have none"
            )
        return history.published
    matured = _matured(history, rule.horizon, rule.threshold_bps)
    labels = np.full(len(history), NO_LABEL, np.int8)
    labels[: max(len(history) - rule.horizon, 0)] = matured[rule.horizon :]
    return labels


def last_moves(history: History) -> NDArray[np.int8]:
    """(events,) the direction of each event's own move: the rule to set beside published labels."""
    moves = _matured(history, 1, 0.0)
    return np.where(moves == NO_LABEL, FLAT, moves).astype(np.int8)


def _matured(history: History, horizon: int, threshold_bps: float) -> NDArray[np.int8]:
    """(events,) the label that each event brings for the event `horizon` before it."""
    return _follow(new_state(1, horizon)[0], history.fresh, history.mids, float(threshold_bps))


@compiled(nogil=True)
def _follow(
    ring: Floats, fresh: NDArray[np.bool_], mids: Floats, threshold_bps: float
) -> NDArray[np.int8]:
    labels = np.empty(len(mids), np.int8)
    for event in range(len(mids)):
        labels[event] = on_mid(ring, fresh[event], mids[event], threshold_bps)[0]
    return labels
