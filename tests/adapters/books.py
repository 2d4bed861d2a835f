"""Small seeded markets in which the heavier side pushes the price away, or draws it near."""

import dataclasses
from functools import cache

import numpy as np
from msgspec.structs import replace

from adapters import scores
from adapters.history import History, Trades
from adapters.recipe import BASE
from adapters.spec import Layer, Spec
from adapters.training import train_base

SMALL = Spec((Layer("bl", 12, 4), Layer("tabl", 8, 3), Layer("tabl", 3, 1)))


def market(events, seed=0, push=1.0, symbol="ABC", trades=False):
    random = np.random.default_rng(seed)
    lean = np.convolve(random.normal(size=events + 29), np.ones(30) / 30**0.5, "valid")
    moves = (random.random(events) < 0.15) * np.sign(push * lean + 0.5 * random.normal(size=events))
    bid = 3_000 + moves.cumsum()
    ask = bid + 1 + (random.random(events) < 0.2)
    levels = np.empty((events, 10, 4))
    levels[..., 0] = (ask[:, None] + np.arange(10)) / 100
    levels[..., 2] = (bid[:, None] - np.arange(10)) / 100
    levels[..., 1::2] = np.ceil(
        100 * np.exp(0.3 * random.normal(size=(events, 10, 2)) + lean[:, None, None] * [-0.4, 0.4])
    )
    ts_ns = 10**9 * np.arange(events)
    history = History(symbol, ts_ns, np.arange(events) == 0, levels.reshape(events, 40))
    return dataclasses.replace(history, trades=_trades(history, random)) if trades else history


def _trades(history, random):
    """Before one event in three, mostly on the side to which the mid moves after that event."""
    before = np.flatnonzero(random.random(len(history) - 2) < 1 / 3) + 1
    coming = np.sign(history.mids[before + 1] - history.mids[before])
    side = np.sign(coming + 0.5 * random.normal(size=len(before)))
    price = np.where(side > 0, history.levels[before - 1, 0], history.levels[before - 1, 2])
    size = random.integers(1, 100, len(before))
    return Trades(before, history.ts_ns[before] - 1, np.column_stack([price, size, side]))


def quick(recipe, steps=100):
    return replace(recipe, min_steps=steps, max_steps=steps, batch=128, learning_rate=0.01)


@cache
def small_base(spec=SMALL):
    return train_base([market(12_000)], spec, quick(BASE, 200), 0)


def calibration_error(truth, probabilities):
    """The mean distance between a probability and how often it came true."""
    events, expected, seen = scores.calibration(truth, probabilities, 10).T
    return (events * abs(expected - seen)).sum() / events.sum()
