"""Small seeded markets in which the heavier side of the book pushes the price away, or draws it near."""

from functools import cache

import numpy as np
from msgspec.structs import replace

from adapters.history import History
from adapters.recipe import BASE
from adapters.spec import Layer, Spec
from adapters.training import train_base

SMALL = Spec((Layer("bl", 12, 4), Layer("tabl", 8, 3), Layer("tabl", 3, 1)))


def market(events, seed=0, push=1.0, symbol="ABC"):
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
    return History(
        symbol, 10**9 * np.arange(events), np.arange(events) == 0, levels.reshape(events, 40)
    )


def quick(recipe, steps=100):
    return replace(recipe, min_steps=steps, max_steps=steps, batch=128, learning_rate=0.01)


@cache
def small_base(spec=SMALL):
    return train_base([market(12_000)], spec, quick(BASE, 200), 0)
