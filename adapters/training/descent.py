"""Gradient descent on a network's trained weights, by a recipe."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from adapters.errors import ModelError
from adapters.recipe import Recipe
from adapters.training.adam import Adam
from adapters.training.backprop import Backprop
from adapters.training.layers import output
from adapters.training.network import CHUNK, Network
from adapters.training.samples import Rows, Samples, Variants, windows_at

Progress = Callable[[int, int], None]  # steps done, steps in all

WARM_UP = 0.1  # of a one-cycle schedule
VALIDATION = 0.1  # of each history, under the plateau schedule
PATIENCE = 3  # epochs without a lower validation loss, after which the rate is cut
CUT = 0.2  # what a cut leaves of the rate
CUTS = 3  # training ends at the plateau after the last cut


class Descent:
    """Trains a network to lower the classes' log-loss plus the heads' squared error."""

    def __init__(self, network: Network, samples: Samples, recipe: Recipe, seed: int) -> None:
        self.network = network
        self.recipe = recipe
        held_out = samples.progress > (1 - VALIDATION if recipe.schedule == "plateau" else 1)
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
        self.optimizer = Adam(list(network.trained.values()), recipe.weight_decay, penalties)
        is_plain = recipe.strategy == "is1" and not recipe.balanced
        self.backprop = Backprop(network) if is_plain and Backprop.suits(network.spec) else None

    def run(self, progress: Progress | None = None) -> None:
        schedule = self._plateau if self.recipe.schedule == "plateau" else self._one_cycle
        report = progress or (lambda done, steps: None)
        schedule(report)
        if not all(weight.isfinite().all() for weight in self.network.trained.values()):
            raise ModelError("training diverged: a weight is NaN or infinite")
        report(self.steps, self.steps)

    def step(self, rate: float) -> None:
        gradient = self.gradient(next(self.batches))
        if not math.isfinite(gradient.sum()):
            raise ModelError("training diverged: the gradient is NaN or infinite")
        self.optimizer.step(gradient, rate)
        self.network.constrain()

    def gradient(self, ends: Rows) -> Tensor:
        """The gradient of one batch's loss, as one vector in the order of the trained weights."""
        kept = self._dropout_factors(len(ends))
        if self.backprop:
            arguments = (self.samples, ends, self.variants, kept, self.recipe.move_weight)
            return torch.from_numpy(self.backprop.gradient(*arguments))
        x, labels, moves, trust = self.samples.batch(ends, self.variants)
        weights = self.network.weights()
        last_hidden = self.network.hidden(weights, x)
        if self.recipe.dropout:
            last_hidden = last_hidden * torch.from_numpy(kept)
        outputs = output(self.network.spec, weights, last_hidden)
        loss = self._loss(outputs[:, :3], labels)
        if moves.numel():
            errors = (outputs[:, 3:] - moves.nan_to_num()) * moves.isfinite()
            loss = loss + self.recipe.move_weight * (trust * errors.square()).sum() / (
                2 * len(ends)
            )
        parts = torch.autograd.grad(loss, self.optimizer.weights)
        return torch.cat([part.reshape(-1) for part in parts])

    def _dropout_factors(self, windows: int) -> NDArray[np.float32]:
        """(windows, features) for the last hidden layer: 0 where dropped, 1 on average.

        They come from our own generator, as torch's is shared with the rest of the process.
        """
        shape = (windows, self.network.spec.layers[-2].features)
        if not self.recipe.dropout:
            return np.ones(shape, np.float32)
        words = self.random.bit_generator.random_raw(-(-math.prod(shape) // 8))
        draws = words.view(np.uint8)[: math.prod(shape)].reshape(shape)
        dropped = round(256 * self.recipe.dropout)
        return np.multiply(draws >= dropped, np.float32(256 / (256 - dropped)), dtype=np.float32)

    def _loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Cross-entropy, or Eq. 25.

        Class weights multiply the odds that a network learns. Here they multiply its odds from
        outside, so its own probabilities stay calibrated, and the paper's output is those
        probabilities times the weights.
        """
        if self.class_weights is None:
            return cross_entropy(logits, y)
        return cross_entropy(logits + self.class_weights.log(), y, self.class_weights)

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
            weight.detach().copy_(torch.from_numpy(best[name]))

    def _validation_loss(self) -> float:
        if not len(self.validation):
            raise ModelError("too little data: no labelled window is left for validation")
        logits = logits_at(self.network, self.validation.inputs, self.validation.ends)[:, :3]
        return self._loss(logits, torch.from_numpy(self.validation.truth).long()).item()


@torch.no_grad()
def logits_at(network: Network, inputs: NDArray[np.float32], ends: Rows) -> Tensor:
    """(windows, outputs) the last layer, for the windows that end at those events."""
    chunks = [
        network(windows_at(inputs, ends[start : start + CHUNK]))
        for start in range(0, len(ends), CHUNK)
    ]
    return torch.cat(chunks) if chunks else torch.empty(0, network.spec.outputs)


def _class_weights(samples: Samples) -> Tensor:
    """Eq. 25, with a mean of 1 over the windows. Its β only scales the loss, which Adam ignores."""
    counts = np.bincount(samples.truth, minlength=3).clip(1)
    return torch.tensor(len(samples) / (3 * counts), dtype=torch.float32)
