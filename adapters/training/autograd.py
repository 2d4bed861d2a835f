"""Any network in torch: its outputs, its loss and that loss's gradient.

Importing torch takes seconds and much memory, and the default network trains without it. So other
modules import this one only when they need it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from adapters.model import Model
from adapters.spec import CLASSES
from adapters.training.layers import Weight, apply_layer
from adapters.training.network import Array, Network, with_probabilities
from adapters.training.samples import Augmentation, Rows, Samples, windows_at

CHUNK = 512  # windows per forward pass; their activations fit the processor's cache
_HEADS = len(CLASSES)


class Autograd:
    """Runs a network's weights as they are at each call."""

    def __init__(self, network: Network, class_weights: Array | None = None) -> None:
        self._network = network
        self._own = {name: torch.from_numpy(weight) for name, weight in network.own.items()}
        self.trained = {
            name: torch.from_numpy(weight).requires_grad_()
            for name, weight in network.trained.items()
        }
        self._class_weights = None if class_weights is None else torch.from_numpy(class_weights)

    def __call__(self, x: Tensor) -> Tensor:
        """(windows, outputs) three logits and the heads, from (10, windows, width)."""
        spec = self._network.spec
        weights = {name: self._weight(name, own) for name, own in self._own.items()}
        for index in range(len(spec.layers) - 1):
            x = apply_layer(spec, index, weights, x).relu_()
        return apply_layer(spec, len(spec.layers) - 1, weights, x).squeeze(0)

    def forward(self, inputs: Array, ends: Rows) -> Array:
        """(windows, outputs) three logits and the heads, for the windows that end at `ends`."""
        return self.in_chunks(lambda rows: windows_at(inputs, ends[rows]), len(ends))

    def in_chunks(self, windows: Callable[[slice], Array], count: int) -> Array:
        """(count, outputs) for windows that are asked for a few at a time, as (10, few, width)."""
        outputs = np.empty((count, self._network.spec.outputs), np.float32)
        with one_thread(), torch.no_grad():
            for start in range(0, count, CHUNK):
                rows = slice(start, start + CHUNK)
                outputs[rows] = self(torch.from_numpy(windows(rows))).numpy()
        return outputs

    def gradient(self, samples: Samples, ends: Rows, augmentation: Augmentation) -> Array:
        """The gradient of a batch's mean loss, in the order of the network's `vector`."""
        labels, moves, move_weights = map(torch.from_numpy, samples.targets(ends, augmentation))
        x = windows_at(samples.inputs, ends)
        x *= augmentation.factors
        with one_thread():
            outputs = self(torch.from_numpy(x))
            loss = self._class_loss(outputs, labels)
            if moves.numel():
                errors = (outputs[:, _HEADS:] - moves.nan_to_num()) * moves.isfinite()
                loss = loss + (move_weights * errors.square()).sum() / (2 * len(ends))
            parts = torch.autograd.grad(loss, list(self.trained.values()))
        return np.concatenate([part.numpy() for part in parts], axis=None)

    def class_loss(self, samples: Samples) -> float:
        """The mean loss of the classes on these samples."""
        outputs = torch.from_numpy(self.forward(samples.inputs, samples.ends))
        with one_thread():
            return self._class_loss(outputs, torch.from_numpy(samples.truth)).item()

    def _class_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy, or Eq. 25.

        Class weights multiply the odds that a network learns. Here they multiply its odds from
        outside, so its own probabilities stay calibrated, and the paper's output is those
        probabilities times the weights.
        """
        logits = outputs[:, :_HEADS]
        if self._class_weights is not None:
            logits = logits + self._class_weights.log()
        return cross_entropy(logits, labels.long(), self._class_weights)

    def _weight(self, name: str, own: Tensor) -> Weight:
        """A weight as it is trained, or else frozen, with any part that an adapter has of it."""
        trained = self.trained
        if name in trained:
            return Weight(trained[name])
        if f"{name}:delta" in trained:
            return Weight(own + trained[f"{name}:delta"])
        names = [f"{name}:{axis}" for axis in range(own.ndim)]
        weight = Weight(own, tuple(trained[each] for each in names if each in trained))
        if self._network.merges_first:
            return weight.merged(keep_diagonal=name.endswith(".w"))
        return weight


def torch_forward(model: Model) -> Callable[[Array], Array]:
    """The forward pass of a base or a merged model, in torch.

    It takes (n, 10, width) windows, oldest event first, and gives (n, outputs): three
    probabilities, then the raw heads.
    """
    network = Autograd(Network(model))

    def forward(windows: Array) -> Array:
        def time_first(rows: slice) -> Array:
            return np.array(windows[rows].swapaxes(0, 1), np.float32, order="C")

        return with_probabilities(network.in_chunks(time_first, len(windows)))

    return forward


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread. More gain nothing on small products, and change the last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
