"""The one definition of the network's input: 40 causal values per event, the same in serving and in training."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from adapters.history import History
from adapters.model import Model
from adapters.spec import WIDTH

Row = NDArray[np.float64]

ODD = 25
MIRROR = np.where(np.arange(WIDTH) < ODD, -1, 1).astype(np.float32)  # what swapping bids and asks does to features
COUNT, UNIT, SIZE, LAST, MEANS, BOOK, STATE = 0, 1, 2, 3, 4, 24, 64


def new_state(slots: int) -> NDArray[np.float64]:
    """(slots, STATE): what each symbol's features remember."""
    return np.zeros((slots, STATE))


def step(
    base: Model, state: NDArray[np.float64], slot: NDArray[np.int32], fresh: NDArray[np.bool_], levels: Row
) -> NDArray[np.float32]:
    """(events, 40) the inputs of the next events, of any mix of symbols. `state` moves on."""
    if base.spec.input == "book":
        scores = (levels - base.weights["input.mean"]) / base.weights["input.scale"]
        return np.nan_to_num(scores).clip(-100, 100).astype(np.float32)
    return features(state, slot, fresh, levels)


def inputs_of(base: Model, history: History) -> NDArray[np.float32]:
    """(events, 40) the inputs of a whole history."""
    return step(base, new_state(1), np.zeros(len(history), np.int32), history.fresh, history.levels)


@njit(cache=True, error_model="numpy")
def features(state: Row, slot: NDArray[np.int32], fresh: NDArray[np.bool_], levels: Row) -> NDArray[np.float32]:
    out = np.empty((len(slot), WIDTH), np.float32)
    book, raw = np.empty(WIDTH), np.empty(WIDTH)
    for event in range(len(slot)):
        memory = state[slot[event]]
        for i in range(0, WIDTH, 2):
            present = i < 4 or np.isfinite(levels[event, i])
            book[i] = levels[event, i] if present else book[i - 4]
            book[i + 1] = levels[event, i + 1] if present and levels[event, i + 1] > 0 else 0.0
        if fresh[event] or not 0.5 * book[0] < memory[BOOK] < 2 * book[0]:
            memory[:] = 0
            memory[BOOK:] = book
        _describe(memory, book, raw)
        memory[BOOK:] = book
        for i in range(WIDTH):
            value = min(max(raw[i], -50.0), 50.0)
            out[event, i] = value / np.sqrt(np.sqrt(1 + value * value))
    return out


@njit(cache=True, error_model="numpy")
def _describe(memory: Row, book: Row, raw: Row) -> None:
    old = memory[BOOK:]
    memory[COUNT] += 1
    rate = max(1 / memory[COUNT], 0.002)
    mid, spread = (book[0] + book[2]) / 2, book[0] - book[2]
    memory[UNIT] += rate * (abs(spread) / 2 + abs(book[16] - book[18] - spread) / 16 - memory[UNIT])
    memory[SIZE] += rate * ((book[1] + book[3] + book[5] + book[7] + book[9] + book[11]) / 6 - memory[SIZE])
    unit, size = max(memory[UNIT], 1e-9 * mid), max(memory[SIZE], 1e-30)
    move = mid - (old[0] + old[2]) / 2
    raw[0], raw[1] = 3 * move / unit, 1e4 * move / mid
    for level in range(3):
        i = 4 * level
        ask = (book[i] <= old[i]) * book[i + 1] - (book[i] >= old[i]) * old[i + 1]
        bid = (book[i + 2] >= old[i + 2]) * book[i + 3] - (book[i + 2] <= old[i + 2]) * old[i + 3]
        raw[2 + level] = 3 * (bid - ask) / size
        asks, bids = np.log(book[i + 1] / size + 0.02), np.log(book[i + 3] / size + 0.02)
        raw[5 + level] = bids - asks
        if level < 2:
            raw[27 + level] = (bids + asks) / 2 + 0.5
        if level == 0:
            raw[29] = 3 * (bid + ask) / size
    asks = bids = 1e-3 * size
    for level in range(10):
        asks += book[4 * level + 1]
        bids += book[4 * level + 3]
        if level % 5 == 4:
            raw[8 + level // 5] = 3 * (bids - asks) / (bids + asks)
    raw[10], raw[11] = (book[4] + book[6] - 2 * mid) / unit, (book[16] + book[18] - 2 * mid) / unit / 2
    for k in range(3):
        volume = size * 0.25 * 3.0**k
        ask, bid = _cost(book, 0, volume), _cost(book, 2, volume)
        raw[12 + k] = 2 * (ask + bid - 2 * mid) / unit
        if k != 1:
            raw[31 + k // 2] = (ask - bid - spread) / unit
    if move != 0:
        memory[LAST] = np.sign(move)
    raw[24], raw[25], raw[26] = memory[LAST], spread / unit - 1, 2 * (spread - old[0] + old[2]) / unit
    raw[30] = (book[4] - book[6] - spread) / unit - 2
    for k in range(4):
        speed = 0.25 ** (k + 1)
        memory[MEANS + k] = (1 - speed) * (memory[MEANS + k] + move)
        raw[20 + k] = 3 * np.sqrt(speed) * memory[MEANS + k] / unit
        if k < 3:
            memory[MEANS + 4 + k] += speed * (raw[2] / (1 + abs(raw[2])) - memory[MEANS + 4 + k])
            raw[15 + k] = 3 * memory[MEANS + 4 + k] / np.sqrt(speed)
            memory[MEANS + 7 + k] += max(speed / 2, rate) * ((move != 0) - memory[MEANS + 7 + k])
            raw[33 + k] = 5 * memory[MEANS + 7 + k] - 1
        if k < 2:
            memory[MEANS + 10 + k] += speed / 2 * (raw[5] - memory[MEANS + 10 + k])
            raw[18 + k] = memory[MEANS + 10 + k]
            memory[MEANS + 12 + k] += max(0.05 * 0.1**k, rate) * (abs(raw[1]) - memory[MEANS + 12 + k])
            raw[37 + k] = np.log(memory[MEANS + 12 + k] + 0.01) / 2
    raw[36] = np.log(1e4 * unit / mid + 0.01) / 2 - 0.5
    memory[MEANS + 14] += 0.1 * (abs(raw[2]) / (1 + abs(raw[2])) - memory[MEANS + 14])
    raw[39] = 6 * memory[MEANS + 14] - 2


@njit(cache=True, error_model="numpy")
def _cost(book: Row, side: int, volume: float) -> float:
    """The mean price of `volume` taken from one side. What the book lacks is priced at its last level."""
    price, left = book[side], volume
    for i in range(side, WIDTH - 4, 4):
        left -= book[i + 1]
        if left <= 0:
            break
        price += (book[i + 4] - book[i]) * left / volume
    return float(price)
