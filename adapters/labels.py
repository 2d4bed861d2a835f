"""The one definition of labels: a label arrives `horizon` events after the event that it belongs to."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from adapters.history import History
from adapters.spec import DOWN, FLAT, NO_LABEL, UP, LabelRule


def new_state(slots: int, horizon: int) -> NDArray[np.float64]:
    """(slots, horizon + 2): a ring of the latest mids, then the number of events in the run."""
    return np.zeros((slots, horizon + 2))


@njit(cache=True)
def arrive(
    state: NDArray[np.float64],
    slot: NDArray[np.int32],
    fresh: NDArray[np.bool_],
    levels: NDArray[np.float64],
    threshold_bps: float,
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """For each event, the label and the move in basis points of the event `horizon` before it in its run."""
    ring = state.shape[1] - 1
    label = np.full(len(slot), NO_LABEL, np.int8)
    move_bps = np.full(len(slot), np.nan, np.float32)
    for event in range(len(slot)):
        mids = state[slot[event]]
        count = 0 if fresh[event] else int(mids[ring])
        mids[count % ring] = (levels[event, 0] + levels[event, 2]) / 2
        mids[ring] = count + 1
        if count + 1 >= ring:
            then = mids[(count + 1) % ring]
            total = 0.0
            for place in range(ring):
                total += mids[place] - then
            move = 1e4 * total / ((ring - 1) * abs(then)) if then != 0 else 0.0
            label[event] = UP if move > threshold_bps else DOWN if move < -threshold_bps else FLAT
            move_bps[event] = move
    return label, move_bps


def labels_of(history: History, rule: LabelRule) -> NDArray[np.int8]:
    """(events,) each event's own label, or NO_LABEL where its run ends too soon."""
    if rule.kind == "published":
        assert history.published is not None
        return history.published
    slot = np.zeros(len(history), np.int32)
    arrived, _ = arrive(
        new_state(1, rule.horizon), slot, history.fresh, history.levels, rule.threshold_bps
    )
    labels = np.full(len(history), NO_LABEL, np.int8)
    labels[: max(len(history) - rule.horizon, 0)] = arrived[rule.horizon :]
    return labels


def last_moves(history: History) -> NDArray[np.int8]:
    """(events,) the direction of each event's change of mid: the rule to set beside published labels."""
    moves, _ = arrive(
        new_state(1, 1), np.zeros(len(history), np.int32), history.fresh, history.levels, 0.0
    )
    return np.where(moves == NO_LABEL, FLAT, moves).astype(np.int8)
