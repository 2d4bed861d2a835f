"""Gradient descent on a network's trained weights, by a recipe."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from adapters.errors import ModelError
from adapters.recipe import Recipe
from adapters.training.adam import Adam
from adapters.training.backprop import Backprop
from adapters.training.network import Array, Network
from adapters.training.samples import Rows, Samples, Variants

if TYPE_CHECKING:
    from adapters.training.autograd import Autograd

Progress = Callable[[int, int], None]  # steps done, steps in all

WARM_UP = 0.1  # of a one-cycle schedule
VALIDATION = 0.1  # of the windows of each history, under the plateau schedule
PATIENCE = 3  # epochs without a lower validation loss, after which the rate is cut
CUT = 0.2  # what a cut leaves of the rate
CUTS = 3  # training ends at the plateau after the last cut


class Descent:
    """Trains a network to lower the classes' log-loss plus the heads' squared error."""

    def __init__(self, network: Network, samples: Samples, recipe: Recipe, seed: int) -> None:
        self.network = network
        self.recipe = recipe
        held_out = _held_out(samples, VALIDATION if recipe.schedule == "plateau" else 0.0)
        self.samples = samples[~held_out]
        self.validation = samples[held_out]
        self.epoch = max(len(self.samples) // recipe.batch, 1)
        self.steps = min(max(recipe.epochs * self.epoch, recipe.min_steps), recipe.max_steps)
        self.random = np.random.default_rng(seed)
        self.batches = self.samples.shuffled(recipe.batch, self.random)
        self.variants = Variants.of(network.spec, self.samples, recipe, seed)
        self.class_weights = _class_weights(self.samples) if recipe.balanced else None
        penalties = [
            0.0 if ".bias" in name or ".w2" in name else recipe.prior / len(samples)
            for name in network.trained
        ]
        self.optimizer = Adam(network.trained, recipe.weight_decay, penalties)
        self.passes = passes_of(network, self.class_weights)

    def run(self, progress: Progress | None = None) -> None:
        schedule = self._plateau if self.recipe.schedule == "plateau" else self._one_cycle
        report = progress or (lambda done, steps: None)
        schedule(report)
        if not np.isfinite(self.optimizer.vector).all():
            raise ModelError("training diverged: a weight is NaN or infinite")
        report(self.steps, self.steps)

    def step(self, rate: float) -> None:
        gradient = self.gradient(next(self.batches))
        if not math.isfinite(gradient.sum()):
            raise ModelError("training diverged: the gradient is NaN or infinite")
        self.optimizer.step(gradient, rate)
        self.network.constrain()

    def gradient(self, ends: Rows) -> Array:
        """The gradient of one batch's loss, as one vector in the order of the trained weights."""
        kept = self._dropout_factors(len(ends))
        return self.passes.gradient(
            self.samples, ends, self.variants, kept, self.recipe.move_weight
        )

    def _dropout_factors(self, windows: int) -> Array:
        """(windows, features) for the last hidden layer: 0 where dropped, 1 on average."""
        shape = (windows, self.network.spec.layers[-2].features)
        if not self.recipe.dropout:
            return np.ones(shape, np.float32)
        words = self.random.bit_generator.random_raw(-(-math.prod(shape) // 8))
        draws = words.view(np.uint8)[: math.prod(shape)].reshape(shape)
        dropped = round(256 * self.recipe.dropout)
        return np.multiply(draws >= dropped, np.float32(256 / (256 - dropped)), dtype=np.float32)

    def _one_cycle(self, report: Progress) -> None:
        for done in range(self.steps):
            share = (done + 0.5) / self.steps
            self.step(self.recipe.learning_rate * min(share / WARM_UP, (1 - share) / (1 - WARM_UP)))
            if done % 100 == 0:
                report(done, self.steps)

    def _plateau(self, report: Progress) -> None:
        """The paper's schedule (section 4.1), which keeps the epoch of lowest validation loss."""
        lowest = math.inf
        best = self.network.arrays()
        stalled = cuts = 0
        for done in range(0, self.steps, self.epoch):
            report(done, self.steps)
            for _ in range(min(self.epoch, self.steps - done)):
                self.step(self.recipe.learning_rate * CUT**cuts)
            loss = self._validation_loss()
            stalled += 1
            if loss < lowest:
                lowest = loss
                best = self.network.arrays()
                stalled = 0
            if stalled == PATIENCE:
                cuts += 1
                stalled = 0
            if cuts > CUTS:
                break
        for name, weight in self.network.trained.items():
            weight[...] = best[name]

    def _validation_loss(self) -> float:
        return _in_torch(self.network, self.class_weights).class_loss(self.validation)


def passes_of(network: Network, class_weights: Array | None = None) -> "Backprop | Autograd":
    """The compiled forward and backward passes where they suit, and otherwise torch's."""
    if network.merges_first and class_weights is None and Backprop.suits(network.spec):
        return Backprop(network)
    return _in_torch(network, class_weights)


def _held_out(samples: Samples, share: float) -> NDArray[np.bool_]:
    """(windows,) whether each lies in the last `share` of the stretch that the windows cover.

    That can be less than their histories: an adaptation keeps the newest events for the gate.
    """
    return np.asarray(samples.progress > samples.progress.max() - share * np.ptp(samples.progress))


def _in_torch(network: Network, class_weights: Array | None) -> "Autograd":
    from adapters.training.autograd import Autograd  # slow to import

    return Autograd(network, class_weights)


def _class_weights(samples: Samples) -> Array:
    """Eq. 25, with a mean of 1 over the windows. Its β only scales the loss, which Adam ignores."""
    counts = np.bincount(samples.truth, minlength=3).clip(1)
    return np.asarray(len(samples) / (3 * counts), np.float32)
