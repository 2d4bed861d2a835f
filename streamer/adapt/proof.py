"""Proves that a base can serve, before a store comes to depend on it."""

import numpy as np

from adapters.errors import ModelError
from adapters.model import Model
from adapters.spec import CLASSES, LONGEST_HORIZON_MS, MAX_HORIZONS, WIDTH, Spec
from adapters.training import initial_model
from replay.market.books import PUBLISHED_HORIZONS, Books
from replay.market.sequencer import Sampling
from streamer.engine import Engine, records

_MOST_LABEL_EVENTS = 1_000
_EVENTS = 60


def prove(base: Model) -> None:
    """Raise ModelError unless the model is a base that gives sound predictions.

    The kernel trusts shapes, so they are checked before anything runs.
    """
    if base.card.base:
        raise ModelError(f"{base.id} is an adapter of {base.card.base}, not a base")
    if fault := _fault_in_spec(base.spec) or _fault_in_weights(base) or _fault_in_serving(base):
        raise ModelError(f"{base.id} cannot serve: {fault}")


def _fault_in_spec(spec: Spec) -> str | None:
    label = spec.label
    horizons = PUBLISHED_HORIZONS if label.given else range(1, _MOST_LABEL_EVENTS + 1)
    if label.horizon not in horizons or label.threshold_bps < 0:
        return (
            f"its labels have a horizon of {label.horizon} and a threshold of {label.threshold_bps}"
        )
    lengths = [horizon.ms for horizon in spec.horizons]
    is_in_range = all(0 < ms <= LONGEST_HORIZON_MS for ms in lengths)
    if len(lengths) > MAX_HORIZONS or lengths != sorted(set(lengths)) or not is_in_range:
        return "its horizons are too many, out of range or out of order"
    kinds = {layer.kind == "conv" for layer in spec.layers}
    fits = (0 < layer.features < 1_000 and 0 < layer.steps < 100 for layer in spec.layers)
    if len(kinds) != 1 or not all(fits):
        return "its layers do not make a network"
    return None


def _fault_in_weights(base: Model) -> str | None:
    """Its tensors must be like those of an untrained base with the same spec."""
    try:
        right = initial_model(base.spec, seed=0).weights
    except ModelError as error:
        return str(error)
    if missing := sorted(right.keys() - base.weights.keys()):
        return f"it lacks the tensor {missing[0]}"
    for name, weight in base.weights.items():
        if name not in right:
            return f"its network has no place for the tensor {name[:100]}"
        has, needs = (f"{each.shape} {each.dtype}" for each in (weight, right[name]))
        if has != needs:
            return f"{name} is {has}, and must be {needs}"
        if not np.isfinite(weight).all():
            return f"{name} has weights that are not finite"
        if name in ("call", "input.scale") and not (weight > 0).all():
            return f"{name} has values that are not above zero"
    return None


def _fault_in_serving(base: Model) -> str | None:
    engine = Engine(base, 10**10, Sampling())
    predictions = records.predictions(engine.process(_trial_books(base))[0])
    fields = [f"p_{name}" for name in CLASSES] + [horizon.field for horizon in base.spec.horizons]
    values = np.array([predictions[name].to_numpy() for name in fields])
    if not np.isfinite(values).all():
        return "on trial books, it predicts values that are not finite"
    return None


def _trial_books(base: Model) -> Books:
    """A random walk with ten levels a side."""
    random = np.random.default_rng(0)
    mids = 100 + 0.01 * random.integers(-1, 2, (_EVENTS, 1)).cumsum(axis=0)
    distances = 0.01 * np.arange(1, 11)
    levels = random.integers(1, 500, (_EVENTS, WIDTH)).astype(np.float64)
    levels[:, 0::4] = mids + distances
    levels[:, 2::4] = mids - distances
    return Books(
        ("trial",),
        np.zeros(_EVENTS, np.int32),
        1_700_000_000 * 10**9 + 10**8 * np.arange(_EVENTS),
        levels,
        published=np.ones((_EVENTS, len(PUBLISHED_HORIZONS)), np.int8),
        priced=base.spec.priced,
    )
