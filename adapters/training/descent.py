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
from adapters.training.network import Array, Network, views
from adapters.training.samples import Augmentation, Samples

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
        epochs = recipe.epochs + len(samples) / (recipe.extra_epoch_every or math.inf)
        self.steps = min(max(int(epochs * self.epoch), recipe.min_steps), recipe.max_steps)
        self.batches = self.samples.shuffled(recipe.batch, np.random.default_rng(seed))
        self.augmentation = Augmentation.of(network.spec, self.samples, recipe, seed)
        self.class_weights = _class_weights(self.samples) if recipe.balanced else None
        penalties = np.zeros_like(network.vector)
        for name, penalty in views(penalties, network.trained).items():
            if ".bias" not in name and ".w2" not in name:
                penalty.fill(recipe.prior / len(samples))
        self.optimizer = Adam(network.vector, recipe.weight_decay, penalties)
        self.passes = passes_of(network, self.class_weights)

    def run(self, progress: Progress | None = None) -> None:
        schedule = self._plateau if self.recipe.schedule == "plateau" else self._one_cycle
        report = progress or (lambda done, steps: None)
        schedule(report)
        if not np.isfinite(self.network.vector).all():
            raise ModelError("training diverged: a weight is NaN or infinite")
        report(self.steps, self.steps)

    def step(self, rate: float) -> None:
        gradient = self.passes.gradient(self.samples, next(self.batches), self.augmentation)
        if not math.isfinite(gradient.sum()):
            raise ModelError("training diverged: the gradient is NaN or infinite")
        self.optimizer.step(gradient, rate)
        self.network.constrain()

    def _one_cycle(self, report: Progress) -> None:
        for done in range(self.steps):
            share = (done + 0.5) / self.steps
            self.step(self.recipe.learning_rate * min(share / WARM_UP, (1 - share) / (1 - WARM_UP)))
            if done % 100 == 0:
                report(done, self.steps)

    def _plateau(self, report: Progress) -> None:
        """The paper's schedule (section 4.1), which keeps the epoch of lowest validation loss."""
        lowest = math.inf
        best = self.network.vector.copy()
        stalled = cuts = 0
        for done in range(0, self.steps, self.epoch):
            report(done, self.steps)
            for _ in range(min(self.epoch, self.steps - done)):
                self.step(self.recipe.learning_rate * CUT**cuts)
            loss = _in_torch(self.network, self.class_weights).class_loss(self.validation)
            stalled += 1
            if loss < lowest:
                lowest = loss
                best = self.network.vector.copy()
                stalled = 0
            if stalled == PATIENCE:
                cuts += 1
                stalled = 0
            if cuts > CUTS:
                break
        self.network.vector[:] = best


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
