"""Models as torch sees them: new weights, what is trained and what is frozen, and prediction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adapters.errors import ModelError
from adapters.model import Card, Model
from adapters.recipe import Recipe
from adapters.spec import WIDTH, WINDOW, Spec
from adapters.training.layers import Weight, Weights, apply_layer, output

Array = NDArray[np.float32]
CHUNK = 512  # windows per forward pass; their activations fit the processor's cache


def initial_model(spec: Spec, seed: int) -> Model:
    """A random, untrained base."""
    random = np.random.default_rng(seed)
    weights: dict[str, NDArray[np.floating]] = {"call": np.ones(3, np.float32)}
    features, steps = WIDTH, WINDOW
    for index, layer in enumerate(spec.layers):
        if layer.kind == "conv":
            filters = random.normal(
                0, (2 / (features * layer.steps)) ** 0.5, (layer.features, features, layer.steps)
            )
            drawn = {"filters": filters, "bias": np.zeros((layer.features, 1))}
            steps -= layer.steps - 1
        else:
            drawn = {
                "w1": random.normal(0, features**-0.5, (layer.features, features)),
                "w2": random.normal(0, steps**-0.5, (steps, layer.steps)),
                "bias": np.zeros((layer.features, layer.steps)),
            }
            if spec.input == "features":
                drawn["w2"] = _recent(steps, layer.steps, first=index == 0) + 0.3 * drawn["w2"] * (
                    index > 0
                )
            if layer.kind == "tabl":
                drawn |= {"w": np.full((steps, steps), 1 / steps), "lam": np.array([0.5])}
            steps = layer.steps
        features = layer.features
        weights |= {f"{index}.{name}": weight.astype(np.float32) for name, weight in drawn.items()}
    if (features, steps) != (3, 1):
        raise ModelError(f"a network must end in 3 features and 1 step, not {features} and {steps}")
    if spec.input == "book":
        weights |= {"input.mean": np.zeros(WIDTH), "input.scale": np.ones(WIDTH)}
    return Model(Card(spec), weights)


def _recent(steps: int, steps_out: int, *, first: bool) -> NDArray[np.float64]:
    """A start for W2: the first layer takes the newest event and ever longer means, and later layers pass them on."""
    if not first:
        return np.eye(steps, steps_out)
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
        """(windows, 3) logits from (10, windows, 40)."""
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
    """A frozen base and a fresh adapter on every weight matrix (Eq. 14). It starts out equal to the base."""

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
    """`probabilities` for one base or merged model, with the network built once."""
    network = Network(model)

    def forward(windows: Array) -> Array:
        result = np.empty((len(windows), 3), np.float32)
        with one_thread(), torch.inference_mode():
            for start in range(0, len(windows), CHUNK):
                x = torch.from_numpy(
                    np.array(windows[start : start + CHUNK].swapaxes(0, 1), np.float32, order="C")
                )
                result[start : start + CHUNK] = network(x).softmax(1).numpy()
        return result

    return forward


def probabilities(model: Model, windows: Array) -> Array:
    """(n, 3) from (n, 10, 40) windows, oldest event first, for a base or a merged model."""
    return torch_forward(model)(windows)


@contextmanager
def one_thread() -> Iterator[None]:
    """Products this small gain nothing from threads, and the number of threads would change the last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
