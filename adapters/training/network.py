"""Models as torch sees them: new weights, what is trained, what is frozen, and prediction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adapters.errors import ModelError
from adapters.model import Card, Model
from adapters.numerics import Floats
from adapters.recipe import Recipe
from adapters.spec import CONTEXT, WIDTH, WINDOW, Layer, Spec
from adapters.training.layers import Weight, Weights, apply_layer, output

Array = NDArray[np.float32]
CHUNK = 512  # windows per forward pass; their activations fit the processor's cache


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
    """A model's layers, with all of their weights open to training."""

    def __init__(self, model: Model) -> None:
        self.spec = model.spec
        self.own = {
            name: torch.tensor(model.weights[name])
            for name in sorted(model.weights)
            if name[0].isdigit()
        }
        self.trained = self.own

    def weights(self) -> Weights:
        return {name: Weight(weight) for name, weight in self.own.items()}

    def __call__(self, x: Tensor) -> Tensor:
        """(windows, outputs) three logits and the heads, from (10, windows, width)."""
        weights = self.weights()
        return output(self.spec, weights, self.hidden(weights, x))

    def hidden(self, weights: Weights, x: Tensor) -> Tensor:
        """What the last layer is given."""
        for index in range(len(self.spec.layers) - 1):
            x = apply_layer(self.spec, index, weights, x).relu_()
        return x

    @torch.no_grad()
    def constrain(self) -> None:
        """After each step: λ within [0, 1], and 1/T on the diagonal of W."""
        for name, weight in self.trained.items():
            if name.endswith(".lam"):
                weight.clamp_(0, 1)
            elif name.endswith(".w"):
                weight.fill_diagonal_(1 / len(weight))

    def arrays(self) -> dict[str, NDArray[np.floating]]:
        """What was trained, named as in a `Model`."""
        return {name: weight.detach().numpy().copy() for name, weight in self.trained.items()}


class AdaptedNetwork(Network):
    """A frozen base and a fresh adapter on every weight matrix (Eq. 14), which starts at zero."""

    def __init__(self, base: Model, recipe: Recipe, seed: int) -> None:
        super().__init__(base)
        if recipe.rank < 1:
            raise ModelError(f"an adapter's rank must be at least 1, not {recipe.rank}")
        random = np.random.default_rng(seed)
        self.merge_first = recipe.strategy == "is1"
        self.factors = {
            name: _new_factors(weight.shape, recipe.rank, random)
            for name, weight in self.own.items()
            if not name.endswith((".bias", ".lam"))
        }
        self.shifts = {
            name: torch.zeros_like(bias)
            for name, bias in self.own.items()
            if recipe.biases and name.endswith(".bias")
        }
        self.trained = {
            f"{name}:{axis}": f
            for name, factors in self.factors.items()
            for axis, f in enumerate(factors)
        }
        self.trained |= {f"{name}:delta": shift for name, shift in self.shifts.items()}

    def weights(self) -> Weights:
        return {name: self._adapted(name, weight) for name, weight in self.own.items()}

    def _adapted(self, name: str, frozen: Tensor) -> Weight:
        if name in self.shifts:
            return Weight(frozen + self.shifts[name])
        weight = Weight(frozen, self.factors.get(name, ()))
        return weight.merged(keep_diagonal=name.endswith(".w")) if self.merge_first else weight


def _new_factors(shape: torch.Size, rank: int, random: np.random.Generator) -> tuple[Tensor, ...]:
    """The first factor is zero, so that their product is."""
    rank = min(rank, *shape) if len(shape) == 2 else rank
    first, *others = shape
    drawn = [
        np.zeros((first, rank)),
        *(random.normal(0, length**-0.5, (length, rank)) for length in others),
    ]
    return tuple(torch.tensor(factor, dtype=torch.float32) for factor in drawn)


def torch_forward(model: Model) -> Callable[[Array], Array]:
    """The forward pass of a base or a merged model, in torch.

    It takes (n, 10, width) windows, oldest event first, and gives (n, outputs): three
    probabilities, then the raw heads.
    """
    network = Network(model)

    def forward(windows: Array) -> Array:
        result = np.empty((len(windows), model.spec.outputs), np.float32)
        with one_thread(), torch.inference_mode():
            for start in range(0, len(windows), CHUNK):
                x = np.array(windows[start : start + CHUNK].swapaxes(0, 1), np.float32, order="C")
                result[start : start + CHUNK] = with_probabilities(network(torch.from_numpy(x)))
        return result

    return forward


def probabilities(model: Model, windows: Array) -> Array:
    """(n, 3) from (n, 10, width) windows, oldest event first, for a base or a merged model."""
    return torch_forward(model)(windows)[:, :3]


def with_probabilities(outputs: Tensor) -> Array:
    """(windows, outputs) with the three logits turned into probabilities."""
    return torch.cat([outputs[:, :3].softmax(1), outputs[:, 3:]], 1).numpy()


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread. More gain nothing on small products, and change the last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
