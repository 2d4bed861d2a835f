"""A network's weights in training: how they start, which are trained, and which are frozen."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.errors import ModelError
from adapters.model import Card, Model
from adapters.numerics import Floats
from adapters.recipe import Recipe
from adapters.spec import CLASSES, CONTEXT, WIDTH, WINDOW, Layer, Spec

Array = NDArray[np.float32]


def initial_model(spec: Spec, seed: int) -> Model:
    """A random, untrained base."""
    random = np.random.default_rng(seed)
    weights: dict[str, NDArray[np.floating]] = {"call": np.ones(3, np.float32)}
    features, steps = WIDTH, WINDOW
    for index, layer in enumerate(spec.network):
        if layer.kind == "conv":
            drawn = _new_convolution(layer, features, random)
            steps -= layer.steps - 1
        else:
            drawn = _new_bilinear(layer, features, steps, random)
            if spec.input == "features" and index:
                drawn["w2"] = np.eye(steps, layer.steps) + 0.3 * drawn["w2"]
            elif spec.input == "features":
                drawn["w2"] = _recent_means(steps, layer.steps)
            if spec.has_context and not index:
                shape = (layer.steps * layer.features, CONTEXT)
                drawn["context"] = random.normal(0, 0.5 * CONTEXT**-0.5, shape)
            steps = layer.steps
        features = layer.features
        weights |= {f"{index}.{name}": weight.astype(np.float32) for name, weight in drawn.items()}
    if (features, steps) != (spec.outputs, 1):
        classes = features - len(spec.horizons)
        raise ModelError(f"a network must end in 3 features and 1 step, not {classes} and {steps}")
    if spec.horizons:  # heads start near zero, which is near the truth
        last = len(spec.layers) - 1
        weights[f"{last}.w1" if f"{last}.w1" in weights else f"{last}.filters"][3:] *= 0.1
    if spec.input == "book":
        weights |= {"input.mean": np.zeros(WIDTH), "input.scale": np.ones(WIDTH)}
    return Model(Card(spec), weights)


def _new_convolution(layer: Layer, features: int, random: np.random.Generator) -> dict[str, Floats]:
    deviation = (2 / (features * layer.steps)) ** 0.5
    filters = random.normal(0, deviation, (layer.features, features, layer.steps))
    return {"filters": filters, "bias": np.zeros((layer.features, 1))}


def _new_bilinear(
    layer: Layer, features: int, steps: int, random: np.random.Generator
) -> dict[str, Floats]:
    drawn = {
        "w1": random.normal(0, features**-0.5, (layer.features, features)),
        "w2": random.normal(0, steps**-0.5, (steps, layer.steps)),
        "bias": np.zeros((layer.features, layer.steps)),
    }
    if layer.kind == "tabl":
        drawn |= {"w": np.full((steps, steps), 1 / steps), "lam": np.array([0.5])}
    return drawn


def _recent_means(steps: int, steps_out: int) -> Floats:
    """A start for the first layer's W2: the newest event, then ever longer means."""
    means = np.linspace(0, 0.8, steps_out) ** np.arange(steps)[::-1, None]
    return np.asarray(means / np.linalg.norm(means, axis=0))


class Network:
    """A model's layers, with all of their weights open to training.

    `own` holds the model's weights by name, and `trained` those that training changes. They are
    views of `own_vector` and of `vector`, so that a step can treat all weights at once.
    """

    merges_first = True  # an adapter's terms are added to the weights before a pass: IS1

    def __init__(self, model: Model) -> None:
        self.spec = model.spec
        layers = {name: model.weights[name] for name in sorted(model.weights) if name[0].isdigit()}
        self.own_vector = self.vector = _joined(layers)
        self.own = self.trained = views(self.vector, layers)

    def constrain(self) -> None:
        """After each step: λ within [0, 1], and 1/T on the diagonal of W."""
        for name, weight in self.trained.items():
            if name.endswith(".lam"):
                weight.clip(0, 1, out=weight)
            elif name.endswith(".w"):
                np.fill_diagonal(weight, 1 / len(weight))

    def arrays(self) -> dict[str, NDArray[np.floating]]:
        """A copy of what was trained, named as in a `Model`."""
        return {name: weight.copy() for name, weight in self.trained.items()}


class AdaptedNetwork(Network):
    """A frozen base and a fresh adapter on every weight matrix (Eq. 14), which starts at zero."""

    def __init__(self, base: Model, recipe: Recipe, seed: int) -> None:
        super().__init__(base)
        if recipe.rank < 1:
            raise ModelError(f"an adapter's rank must be at least 1, not {recipe.rank}")
        random = np.random.default_rng(seed)
        self.merges_first = recipe.strategy == "is1"
        trained = {
            f"{name}:{axis}": factor
            for name, weight in self.own.items()
            if not name.endswith((".bias", ".lam"))
            for axis, factor in enumerate(_new_factors(weight.shape, recipe.rank, random))
        }
        for name, bias in self.own.items():
            if recipe.biases and name.endswith(".bias"):
                trained[f"{name}:delta"] = np.zeros_like(bias)
        self.vector = _joined(trained)
        self.trained = views(self.vector, trained)

    def constrain(self) -> None:
        """An adapter leaves λ and the diagonal of W alone."""


def _new_factors(
    shape: tuple[int, ...], rank: int, random: np.random.Generator
) -> list[NDArray[np.floating]]:
    """The first factor is zero, so that their product is."""
    rank = min(rank, *shape) if len(shape) == 2 else rank
    first, *others = shape
    drawn = [random.normal(0, length**-0.5, (length, rank)) for length in others]
    return [np.zeros((first, rank)), *drawn]


def _joined(arrays: Mapping[str, NDArray[np.floating]]) -> Array:
    return np.concatenate(list(arrays.values()), axis=None, dtype=np.float32)


def views(vector: NDArray[Any], like: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The vector cut into arrays with the names and the shapes of those in `like`."""
    parts = np.split(vector, np.cumsum([array.size for array in like.values()])[:-1])
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}


def with_probabilities(outputs: Array) -> Array:
    """Turn the three logits of (windows, outputs) into probabilities, in place."""
    logits = outputs[:, : len(CLASSES)].T.copy()  # NumPy is slow along a short last axis
    powers = np.exp(logits - logits.max(0))
    outputs[:, : len(CLASSES)] = (powers / powers.sum(0)).T
    return outputs
