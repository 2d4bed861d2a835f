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
from adapters.spec import NO_LABEL, WIDTH, WINDOW
from adapters.training.adam import Adam
from adapters.training.layers import output
from adapters.training.network import CHUNK, Network
from adapters.training.samples import Rows, Samples, windows_at

Progress = Callable[[int, int], None]  # steps done, steps in all

WARM_UP = 0.1  # of a one-cycle schedule
VALIDATION = 0.1  # of each history, under the plateau schedule
PATIENCE = 3  # epochs without a lower validation loss, after which the rate is cut
CUT, CUTS = 0.2, 3  # training ends at the plateau after the last cut


class Descent:
    def __init__(self, network: Network, samples: Samples, recipe: Recipe, seed: int) -> None:
        self.network, self.recipe = network, recipe
        held_out = samples.progress > (1 - VALIDATION if recipe.schedule == "plateau" else 1)
        self.samples, self.validation = samples[~held_out], samples[held_out]
        self.epoch = max(len(self.samples) // recipe.batch, 1)
        self.steps = min(max(recipe.epochs * self.epoch, recipe.min_steps), recipe.max_steps)
        self.random = np.random.default_rng(seed)
        self.batches = self.samples.shuffled(recipe.batch, self.random)
        self.mirrored = (
            recipe.batch // 2 if recipe.mirror and network.spec.input == "features" else 0
        )
        self.class_weights = _class_weights(self.samples) if recipe.balanced else None
        auxiliary = samples.labels.shape[1] - 1
        self.head = _new_head(network, auxiliary) if auxiliary else {}
        trained = network.trained | self.head
        penalties = [
            0.0 if ".bias" in name or ".w2" in name else recipe.prior / len(samples)
            for name in trained
        ]
        self.optimizer = Adam(list(trained.values()), recipe.weight_decay, penalties)

    def run(self, progress: Progress | None = None) -> None:
        schedule = self._plateau if self.recipe.schedule == "plateau" else self._one_cycle
        report = progress or (lambda done, steps: None)
        schedule(report)
        if not all(weight.isfinite().all() for weight in self.network.trained.values()):
            raise ModelError("training diverged: a weight is NaN or infinite")
        report(self.steps, self.steps)

    def step(self, rate: float) -> None:
        x, y = self.samples.batch(next(self.batches), self.mirrored)
        weights = self.network.weights()
        last_hidden = self._dropped(self.network.hidden(weights, x))
        loss = self._loss(output(self.network.spec, weights, last_hidden), y[:, 0])
        if self.head:
            loss = loss + self._auxiliary_loss(last_hidden, y[:, 1:])
        if not math.isfinite(loss.item()):
            raise ModelError("training diverged: the loss is NaN or infinite")
        self.optimizer.step(loss, rate)
        self.network.constrain()

    def _dropped(self, x: Tensor) -> Tensor:
        """The masks come from our own generator: torch's is shared with the rest of the process."""
        if not self.recipe.dropout:
            return x
        kept = self.random.random(x.shape[1:], np.float32) >= self.recipe.dropout
        return x * torch.from_numpy(kept * np.float32(1 / (1 - self.recipe.dropout)))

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
        weight, bias = self.head.values()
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
    chunks = [
        network(windows_at(inputs, ends[start : start + CHUNK]))
        for start in range(0, len(ends), CHUNK)
    ]
    return torch.cat(chunks) if chunks else torch.empty(0, 3)


def _new_head(network: Network, horizons: int) -> dict[str, Tensor]:
    with torch.no_grad():
        steps, _, features = network.hidden(network.weights(), torch.zeros(WINDOW, 1, WIDTH)).shape
    return {
        "head.weight": torch.zeros(steps, features, 3 * horizons),
        "head.bias": torch.zeros(3 * horizons),
    }


def _class_weights(samples: Samples) -> Tensor:
    """Eq. 25. Its β only scales the loss, which Adam ignores; here the weights have a mean of 1 over the windows."""
    counts = np.bincount(samples.truth, minlength=3).clip(1)
    return torch.tensor(len(samples) / (3 * counts), dtype=torch.float32)
