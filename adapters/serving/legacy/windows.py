"""Each symbol's rolling 10×40 window."""

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined
from adapters.spec import WIDTH, WINDOW

KEPT = WINDOW - 1
_FAST, _SLOW = 1 / 2_000, 1 / 50_000  # per event
_EVERY = 8  # neighbouring inputs are much alike, so drift is followed on one event in eight


def new_state(slots: int) -> NDArray[np.float32]:
    """(slots, 9, 40) the latest inputs, oldest first."""
    return np.zeros((slots, KEPT, WIDTH), np.float32)


def new_moments(slots: int) -> NDArray[np.float32]:
    """(slots, 3, 40) each input's recent mean, long mean and long variance."""
    return np.zeros((slots, 3, WIDTH), np.float32)


@inlined
def _copy(
    target: NDArray[np.float32], to: int, source: NDArray[np.float32], start: int, rows: int
) -> None:
    for row in range(rows):
        for column in range(WIDTH):
            target[to + row, column] = source[start + row, column]


@inlined
def _follow(
    moments: NDArray[np.float32], inputs: NDArray[np.float32], event: int, seq: int
) -> None:
    young = 1 / (1 + seq // _EVERY)
    fast, slow = np.float32(max(young, _FAST * _EVERY)), np.float32(max(young, _SLOW * _EVERY))
    for column in range(WIDTH):
        value = inputs[event, column]
        moments[0, column] += fast * (value - moments[0, column])
        moments[1, column] += slow * (value - moments[1, column])
        moments[2, column] += slow * ((value - moments[1, column]) ** 2 - moments[2, column])


@compiled
def _grouped(slot: NDArray[np.int32], slots: int) -> tuple[NDArray[np.int64], int]:
    """The events in a stable order by slot, and the number of slots among them."""
    if len(slot) == 1:
        return np.zeros(1, np.int64), 1
    starts = np.zeros(slots + 1, np.int64)
    for owner in slot:
        starts[owner + 1] += 1
    present = 0
    for owner in range(slots):
        present += starts[owner + 1] > 0
        starts[owner + 1] += starts[owner]
    order = np.empty(len(slot), np.int64)
    for event, owner in enumerate(slot):
        order[starts[owner]] = event
        starts[owner] += 1
    return order, present


@compiled
def advance(
    state: NDArray[np.float32],
    moments: NDArray[np.float32],
    slot: NDArray[np.int32],
    seq: NDArray[np.int64],
    run: NDArray[np.int64],
    inputs: NDArray[np.float32],
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Move the windows on, and return a tape (rows, 40) with the windows on it as (first row, event, slot).

    The tape has, symbol after symbol, the nine inputs kept and then the new ones. So one model's weights are
    fetched once per batch, and no window is copied.
    """
    order, present = _grouped(slot, len(state))
    tape = np.empty((len(slot) + KEPT * present, WIDTH), np.float32)
    windows = np.empty((len(slot), 3), np.int64)
    rows = full = 0
    for place, event in enumerate(order):
        owner = slot[event]
        if place == 0 or slot[order[place - 1]] != owner:
            _copy(tape, rows, state[owner], 0, KEPT)
            rows += KEPT
        _copy(tape, rows, inputs, event, 1)
        rows += 1
        if seq[event] % _EVERY == 0:
            _follow(moments[owner], inputs, event, seq[event])
        if seq[event] - run[event] >= KEPT:
            windows[full, 0], windows[full, 1], windows[full, 2] = rows - WINDOW, event, owner
            full += 1
        if place + 1 == len(order) or slot[order[place + 1]] != owner:
            _copy(state[owner], 0, tape, rows - KEPT, KEPT)
    return tape, windows[:full]


def input_drift(moments: NDArray[np.float32]) -> NDArray[np.float32]:
    """(slots,) how far the inputs' recent means lie from their long means: root mean square, in deviations."""
    drift: NDArray[np.float32] = np.sqrt(
        ((moments[:, 0] - moments[:, 1]) ** 2 / (moments[:, 2] + 1e-6)).mean(axis=1)
    )
    return drift
