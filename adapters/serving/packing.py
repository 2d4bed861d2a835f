"""A bilinear model in the form that the kernel reads: a plan of its layers, and packed weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.model import Model
from adapters.numerics import Floats32
from adapters.serving.kernel import GROUP, LAYER, STRIDE
from adapters.serving.vectors import FLOAT, LANES, ROWS
from adapters.spec import WIDTH, WINDOW

_WEIGHTS = ("w1", "w", "w2", "bias", "lam", "context")


def pack(model: Model) -> tuple[NDArray[Any], Floats32]:
    """The plan, which depends only on the spec, and the weights, each on a vector's boundary."""
    plan = np.zeros(len(model.spec.layers), LAYER)
    parts: list[NDArray[np.floating]] = []
    features_in = WIDTH
    for number, layer in enumerate(model.spec.network):
        entry = plan[number]
        entry["attends"] = layer.kind == "tabl"
        entry["features_in"] = features_in
        entry["steps"] = layer.steps
        entry["padded"] = layer.features + -layer.features % LANES
        if number:
            before = plan[number - 1]
            entry["stride_in"] = before["padded"]
            entry["steps_in"] = entry["apart_in"] = before["steps"]
            entry["shortens_first"] = layer.kind == "bl" and layer.steps < before["steps"]
        else:
            entry["stride_in"] = STRIDE
            entry["steps_in"] = WINDOW
            entry["apart_in"] = 1
            entry["has_context"] = model.spec.has_context
        for name, weight in zip(_WEIGHTS, _laid_out(model, number), strict=True):
            entry[name] = FLOAT * sum(map(len, parts))
            parts.append(_padded(weight.ravel()))
        features_in = layer.features
    weights = aligned(1, sum(map(len, parts)))[0]
    np.concatenate(parts, out=weights)
    return plan, weights


def scratch_for(plan: NDArray[Any]) -> Floats32:
    """Room for three layers' worth of a group's activations."""
    steps = plan["steps"].max(initial=WINDOW)
    return aligned(3, int(GROUP * steps * plan["padded"].max(initial=LANES)))


def aligned(rows: int, floats: int) -> Floats32:
    """Zeros that start on a cache line: a vector that straddles two costs twice as much to load."""
    room = np.zeros(rows * floats + LANES, np.float32)
    start = -room.ctypes.data % (LANES * FLOAT) // FLOAT
    return room[start : start + rows * floats].reshape(rows, floats)


def _laid_out(model: Model, number: int) -> list[NDArray[np.floating]]:
    """A layer's _WEIGHTS, transposed because the kernel's activations have time first."""
    absent = np.empty((0, 0), np.float32)
    w1, w, w2, bias, lam, context = (
        model.weights.get(f"{number}.{name}", absent).T for name in _WEIGHTS
    )
    steps, features = bias.shape
    repeated_bias = bias[np.arange(steps + ROWS * (steps if context.size else 1)) % steps]
    context = context.reshape(-1, steps, features)
    return [_padded(w1), w, w2, _padded(repeated_bias), lam, _padded(context)]


def _padded(weight: NDArray[np.floating]) -> NDArray[np.floating]:
    zeros = np.zeros((*weight.shape[:-1], -weight.shape[-1] % LANES), weight.dtype)
    return np.concatenate([weight, zeros], axis=-1)
