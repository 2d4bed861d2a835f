"""Calls wait here for their labels, and are scored when those arrive."""

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined
from adapters.spec import FLAT, NO_LABEL, WINDOW

FORECASTERS = ("served", "base", "naive")
SERVED, BASE, NAIVE = range(3)
# An event's row of `marks`: its own call, then the outcome of the earlier event whose label it brought.
CALL, LABEL, CALLS, SCORED = 0, 1, 2, 5
# A slot's row of `tally`: confusion since its first event, recent confusion and log-loss, then the open block.
CONFUSION, RECENT, LOSS, BLOCK_CLASSES, BLOCK_LOSS, BLOCK_BASE_LOSS, HORIZON_NS, TALLY = (
    0,
    27,
    54,
    56,
    59,
    60,
    61,
    62,
)
# A block's figures, in nats an event: the served model's log-loss below the base's, and below that of the class mix.
GAIN, SKILL = range(2)
BLOCKS = 48
_FIRST_AGE = WINDOW - 1  # of the first event of a run to have a full window
_FADE = 0.95  # what each finished block leaves of the recent sums
PENDING_CALLS, _SCORED, _PUBLISHED, _PENDING = (
    6,
    9,
    10,
    11,
)  # a pending row opens with both models' probabilities


def new_state(slots: int, delay: int) -> dict[str, NDArray[np.generic]]:
    return {
        "pending": np.zeros((slots, delay, _PENDING), np.float32),
        "pending_ns": np.zeros((slots, delay), np.int64),
        "tally": np.zeros((slots, TALLY)),
        "blocks": np.zeros((slots, BLOCKS, 2), np.float32),  # newest last
        "block_counts": np.zeros(
            (slots, 2), np.int64
        ),  # how many of them count, for GAIN and for SKILL
    }


@compiled
def block_events(delay: int) -> int:
    """Labels of neighbouring events overlap; those of blocks this long hardly do."""
    return max(200, 20 * delay)


@compiled
def scorable(
    learnt: NDArray[np.int64],
    slot: NDArray[np.int32],
    ts_ns: NDArray[np.int64],
    excluded: NDArray[np.bool_],
) -> NDArray[np.bool_]:
    """(events,) whether neither model has seen the event. An adapter has seen the outcome of all before its last.

    `learnt` is (slots, 3): the times of the base's first and last event, and of the adapter's last. `excluded` marks
    further events to leave out, or is empty.
    """
    result = np.empty(len(slot), np.bool_)
    for event, owner in enumerate(slot):
        unseen = (
            ts_ns[event] > learnt[owner, 2]
            and not learnt[owner, 0] <= ts_ns[event] <= learnt[owner, 1]
        )
        result[event] = unseen and not (len(excluded) and excluded[event])
    return result


@inlined
def _call(
    probabilities: NDArray[np.float32], event: int, weights: NDArray[np.float32], row: int
) -> int:
    best = 0
    for label in (1, 2):
        if (
            probabilities[event, label] * weights[row, label]
            > probabilities[event, best] * weights[row, best]
        ):
            best = label
    return best


@compiled
def _close_block(
    tally: NDArray[np.float64], blocks: NDArray[np.float32], counts: NDArray[np.int64], size: int
) -> None:
    entropy = 0.0
    for count in tally[BLOCK_CLASSES:BLOCK_LOSS]:
        entropy -= count * np.log(max(count, 1) / size)
    for figure in (GAIN, SKILL):
        for block in range(BLOCKS - 1):
            blocks[block, figure] = blocks[block + 1, figure]
        counts[figure] = min(counts[figure] + 1, BLOCKS)
    blocks[-1, GAIN] = (tally[BLOCK_BASE_LOSS] - tally[BLOCK_LOSS]) / size
    blocks[-1, SKILL] = (entropy - tally[BLOCK_LOSS]) / size
    tally[BLOCK_CLASSES:HORIZON_NS] = 0
    for cell in range(RECENT, BLOCK_CLASSES):
        tally[cell] *= _FADE


@inlined
def _count(
    tally: NDArray[np.float64], slot: int, pending: NDArray[np.float32], place: int, label: int
) -> float:
    """Score one pending prediction, and return the number of events in the open block."""
    for forecaster in range(3):
        cell = 9 * forecaster + 3 * label + int(pending[slot, place, PENDING_CALLS + forecaster])
        tally[slot, CONFUSION + cell] += 1
        tally[slot, RECENT + cell] += 1
    for model in (SERVED, BASE):
        loss = -np.log(max(pending[slot, place, 3 * model + label], np.float32(1e-7)))
        tally[slot, LOSS + model] += loss
        tally[slot, BLOCK_LOSS + model] += loss
    tally[slot, BLOCK_CLASSES + label] += 1
    return float(
        tally[slot, BLOCK_CLASSES] + tally[slot, BLOCK_CLASSES + 1] + tally[slot, BLOCK_CLASSES + 2]
    )


@compiled
def score(
    pending: NDArray[np.float32],
    pending_ns: NDArray[np.int64],
    tally: NDArray[np.float64],
    blocks: NDArray[np.float32],
    block_counts: NDArray[np.int64],
    call_weights: NDArray[np.float32],
    row_of: NDArray[np.int32],
    slot: NDArray[np.int32],
    age: NDArray[np.int64],
    ts_ns: NDArray[np.int64],
    served: NDArray[np.float32],
    base: NDArray[np.float32],
    scorable: NDArray[np.bool_],
    arrived: NDArray[np.int8],
    naive: NDArray[np.int8],
    published: NDArray[np.int8],
) -> tuple[NDArray[np.int8], NDArray[np.int64]]:
    """Make each event's calls, and score those made `delay` events before it.

    `age` is an event's place in its run. `base` is read only for slots with
    an adapter. `published`, unless empty, replaces the labels that arrive. Returns `marks` (events, 6) and the
    time of each event that was labelled.
    """
    delay = pending.shape[1]
    block_size = block_events(delay)
    marks = np.full((len(slot), SCORED + 1), NO_LABEL, np.int8)
    labelled_ns = np.zeros(len(slot), np.int64)
    for event, owner in enumerate(slot):
        place = age[event] % delay
        if age[event] - delay >= _FIRST_AGE:
            label = int(pending[owner, place, _PUBLISHED]) if len(published) else arrived[event]
            marks[event, LABEL] = label
            for column in range(4):
                marks[event, CALLS + column] = pending[owner, place, PENDING_CALLS + column]
            labelled_ns[event] = pending_ns[owner, place]
            pace = max(0.001, 1 / (age[event] - delay - _FIRST_AGE + 1))
            tally[owner, HORIZON_NS] += pace * (
                ts_ns[event] - labelled_ns[event] - tally[owner, HORIZON_NS]
            )
            if (
                pending[owner, place, _SCORED]
                and _count(tally, owner, pending, place, label) >= block_size
            ):
                _close_block(tally[owner], blocks[owner], block_counts[owner], block_size)
        if age[event] < _FIRST_AGE:
            continue
        row = row_of[owner]
        for label in range(3):
            pending[owner, place, label] = served[event, label]
            pending[owner, place, 3 + label] = base[event, label] if row else served[event, label]
        marks[event, CALL] = call = _call(served, event, call_weights, row)
        pending[owner, place, PENDING_CALLS + SERVED] = call
        pending[owner, place, PENDING_CALLS + BASE] = (
            _call(base, event, call_weights, 0) if row else call
        )
        pending[owner, place, PENDING_CALLS + NAIVE] = (
            FLAT if naive[event] == NO_LABEL else naive[event]
        )
        pending[owner, place, _SCORED] = scorable[event] and not (
            len(published) and published[event] == NO_LABEL
        )
        pending[owner, place, _PUBLISHED] = published[event] if len(published) else NO_LABEL
        pending_ns[owner, place] = ts_ns[event]
    return marks, labelled_ns


def confusion_by_slot(
    slot: NDArray[np.int32], marks: NDArray[np.int8], slots: int
) -> NDArray[np.int64]:
    """(slots, forecaster, label, call) the counts of the scored outcomes among `marks`."""
    scored = marks[:, SCORED] > 0
    marks, first = marks[scored], 27 * slot[scored, None] + 9 * np.arange(3)
    cells = first + 3 * marks[:, LABEL, None] + marks[:, CALLS:SCORED]
    return np.bincount(cells.ravel(), minlength=27 * slots).reshape(slots, 3, 3, 3)


def restart_recent(state: dict[str, NDArray[np.generic]], slot: int) -> None:
    """Forget the slot's recent scores and its blocks. The sums since its first event stay."""
    state["tally"][slot, RECENT:HORIZON_NS] = 0
    state["block_counts"][slot] = 0
