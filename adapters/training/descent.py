"""Gradient descent on a network's trained weights, by a recipe."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from adapters.errors import ModelError
from adapters.recipe import Recipe
from adapters.spec import NO_LABEL, WIDTH, WINDOW
from adapters.training.layers import hidden, output
from adapters.training.network import CHUNK, Network
from adapters.training.samples import Rows, Samples, windows_at

Progress = Callable[[int, int], None]  # steps done, steps in all

WARM_UP = 0.1  # of a one-cycle schedule
VALIDATION = 0.1  # of each history, under the plateau schedule
PATIENCE = 3  # epochs without a lower validation loss, after which the rate is cut
CUT, CUTS = 0.2, 3  # training ends at the plateau after the last cut


class Adam:
    """AdamW and an L2 penalty, on weights that it moves into one vector.

    The steps are so short that the bookkeeping of `torch.optim.AdamW`, tensor by tensor, would take a quarter of each.
    """

    def __init__(self, weights: list[Tensor], decay: float, penalty: float) -> None:
        self.weights, self.decay, self.penalty = weights, decay, penalty
        self.vector = parameters_to_vector(weights).detach()
        vector_to_parameters(self.vector, weights)
        self.mean, self.square, self.steps = torch.zeros_like(self.vector), torch.zeros_like(self.vector), 0
        for weight in weights:
            weight.requires_grad_()

    def step(self, loss: Tensor, rate: float) -> None:
        gradient = torch.cat([part.reshape(-1) for part in torch.autograd.grad(loss, self.weights)])
        gradient.add_(self.vector, alpha=self.penalty)
        self.steps += 1
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient.square_(), 0.001)
        deviation = (self.square / (1 - 0.999**self.steps)).sqrt_().add_(1e-8)
        self.vector.mul_(1 - rate * self.decay).addcdiv_(self.mean, deviation, value=-rate / (1 - 0.9**self.steps))


class Descent:
    def __init__(self, network: Network, samples: Samples, recipe: Recipe, seed: int) -> None:
        self.network, self.recipe = network, recipe
        held_out = samples.progress > (1 - VALIDATION if recipe.schedule == "plateau" else 1)
        self.samples, self.validation = samples[~held_out], samples[held_out]
        self.epoch = max(len(self.samples) // recipe.batch, 1)
        self.steps = min(max(recipe.epochs * self.epoch, recipe.min_steps), recipe.max_steps)
        self.batches = self.samples.shuffled(recipe.batch, np.random.default_rng(seed))
        self.mirrored = recipe.batch // 2 if recipe.mirror and network.spec.input == "features" else 0
        self.class_weights = _class_weights(self.samples) if recipe.balanced else None
        auxiliary = samples.labels.shape[1] - 1
        self.head = _new_head(network, auxiliary) if auxiliary else []
        self.optimizer = Adam([*network.trained.values(), *self.head], recipe.weight_decay, recipe.prior / len(samples))

    def run(self, progress: Progress | None = None) -> None:
        schedule = self._plateau if self.recipe.schedule == "plateau" else self._one_cycle
        report = progress or (lambda done, steps: None)
        schedule(report)
        if not all(weight.isfinite().all() for weight in self.network.trained.values()):
            raise ModelError("training diverged: a weight is NaN or infinite")
        report(self.steps, self.steps)

    def step(self, rate: float) -> None:
        x, y = self.samples.batch(next(self.batches), self.mirrored)
        spec, weights = self.network.spec, self.network.weights()
        last_hidden = hidden(spec, weights, x)
        loss = self._loss(output(spec, weights, last_hidden), y[:, 0])
        if self.head:
            loss = loss + self._auxiliary_loss(last_hidden, y[:, 1:])
        if not math.isfinite(loss.item()):
            raise ModelError("training diverged: the loss is NaN or infinite")
        self.optimizer.step(loss, rate)
        self.network.constrain()

    def _loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Cross-entropy, or Eq. 25.

        Class weights multiply the odds that a network learns. Here they multiply its odds from outside, so its own
        probabilities stay calibrated, and the paper's output is those probabilities times the weights.
        """
        if self.class_weights is None:
            return cross_entropy(logits, y)
        return cross_entropy(logits + self.class_weights.log(), y, self.class_weights)

    def _auxiliary_loss(self, last_hidden: Tensor, y: Tensor) -> Tensor:
        """A linear head on the last hidden layer learns the other horizons."""
        weight, bias = self.head
        logits = ((last_hidden @ weight).sum(0) + bias).view(len(y), 3, -1)
        return cross_entropy(logits, y, ignore_index=NO_LABEL, reduction="sum") / y.numel()

    def _one_cycle(self, report: Progress) -> None:
        for done in range(self.steps):
            share = (done + 0.5) / self.steps
            self.step(self.recipe.learning_rate * min(share / WARM_UP, (1 - share) / (1 - WARM_UP)))
            if done % 100 == 0:
                report(done, self.steps)

    def _plateau(self, report: Progress) -> None:
        """The paper's schedule (section 4.1). It leaves the weights of the epoch with the lowest validation loss."""
        lowest, best, stalled, cuts = math.inf, self.network.arrays(), 0, 0
        for done in range(0, self.steps, self.epoch):
            report(done, self.steps)
            for _ in range(min(self.epoch, self.steps - done)):
                self.step(self.recipe.learning_rate * CUT**cuts)
            loss, stalled = self._validation_loss(), stalled + 1
            if loss < lowest:
                lowest, best, stalled = loss, self.network.arrays(), 0
            if stalled == PATIENCE:
                cuts, stalled = cuts + 1, 0
            if cuts > CUTS:
                break
        for name, weight in self.network.trained.items():
            weight.detach().copy_(torch.from_numpy(best[name]))

    def _validation_loss(self) -> float:
        if not len(self.validation):
            raise ModelError("too little data: no labelled window is left for validation")
        logits = logits_at(self.network, self.validation.inputs, self.validation.ends)
        return self._loss(logits, torch.from_numpy(self.validation.truth).long()).item()


@torch.no_grad()
def logits_at(network: Network, inputs: NDArray[np.float32], ends: Rows) -> Tensor:
    """(windows, 3) for the windows that end at those events."""
    chunks = [network(windows_at(inputs, ends[start : start + CHUNK])) for start in range(0, len(ends), CHUNK)]
    return torch.cat(chunks) if chunks else torch.empty(0, 3)


def _new_head(network: Network, horizons: int) -> list[Tensor]:
    with torch.no_grad():
        steps, _, features = hidden(network.spec, network.weights(), torch.zeros(WINDOW, 1, WIDTH)).shape
    return [torch.zeros(steps, features, 3 * horizons), torch.zeros(3 * horizons)]


def _class_weights(samples: Samples) -> Tensor:
    """Eq. 25. Its β only scales the loss, which Adam ignores; here the weights have a mean of 1 over the windows."""
    counts = np.bincount(samples.truth, minlength=3).clip(1)
    return torch.tensor(len(samples) / (3 * counts), dtype=torch.float32)
