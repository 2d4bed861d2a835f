"""The gradient of the default network from compiled passes, in place of torch's autograd.

torch trains every other network, and the tests hold this gradient to torch's.
"""

import math

import numpy as np

from adapters.serving.packing import aligned
from adapters.serving.vectors import LANES
from adapters.spec import CONTEXT, Spec
from adapters.training.network import AdaptedNetwork, Network
from adapters.training.passes import CHUNK, ROW, Activations, Weights, learn, predict
from adapters.training.products import Array
from adapters.training.samples import Rows, Samples, Variants

# A model's names for the fields of Weights.
_NAMES = (
    *("0.w1", "0.w2", "0.bias", "0.context"),
    *("1.w1", "1.w2", "1.bias"),
    *("2.w1", "2.w", "2.w2", "2.bias", "2.lam"),
)


class Backprop:
    """Runs a network's weights as they are at each call. Make it after the optimiser."""

    def __init__(self, network: Network) -> None:
        first, second, _ = network.spec.layers
        self._outputs = network.spec.outputs
        self._own = network.own
        self._trained = network.trained
        self._is_adapter = isinstance(network, AdaptedNetwork)
        shapes = {name: np.atleast_2d(self._own[name]).T.shape for name in _NAMES}
        shapes |= {"2.w1": (second.features, LANES), "2.bias": (1, LANES)}
        self._weights = Weights(*(_aligned(*shapes[name]) for name in _NAMES))
        self._gradients = Weights(*(_aligned(*shapes[name]) for name in _NAMES))
        sizes = (
            (CONTEXT,),
            (first.steps, ROW),
            (first.steps, first.features),
            (second.steps, first.features),
            (second.steps, second.features),
            *[(second.steps, LANES)] * 2,
            (1, LANES),
        )
        self._values = Activations(*(_aligned(CHUNK, *size) for size in sizes))
        self._errors = Activations(*(_aligned(CHUNK, *size) for size in sizes))
        self._spare = _aligned(max(array.size for array in self._values))
        # The products of the backward pass need W1 as the paper has it.
        self._w1 = (
            _aligned(first.features, ROW),
            _aligned(second.features, first.features),
            _aligned(self._outputs, second.features),
        )

    @staticmethod
    def suits(spec: Spec) -> bool:
        """True for the default network, at any sizes that fill whole vectors."""
        kinds = tuple(layer.kind for layer in spec.layers)
        whole = all(layer.features % LANES == 0 for layer in spec.layers[:-1])
        return spec.has_context and kinds == ("bl", "bl", "tabl") and whole

    def forward(self, inputs: Array, ends: Rows) -> Array:
        """(windows, outputs) three logits and the heads, for the windows that end at `ends`."""
        self._load_weights()
        outputs = np.empty((len(ends), self._outputs), np.float32)
        predict(self._weights, self._values, inputs, np.ascontiguousarray(ends), outputs)
        return outputs

    def gradient(
        self, samples: Samples, ends: Rows, variants: Variants, kept: Array, move_weight: float
    ) -> Array:
        """The gradient of a batch's mean loss, as one vector in the order of the trained weights.

        `kept` (windows, D2) holds the factors of dropout.
        """
        self._load_weights()
        labels, moves, trust = samples.targets(ends, variants)
        targets = (labels, moves, np.float32(move_weight) * trust)
        state = (self._weights, self._w1, self._values, self._errors, self._spare, self._gradients)
        learn(*state, samples.inputs, ends, variants.factors, kept, *targets)
        merged = {
            name: gradient.T[: len(self._own[name])]
            for name, gradient in zip(_NAMES, self._gradients, strict=True)
        }
        if self._is_adapter:
            np.fill_diagonal(merged["2.w"], 0)
        return np.concatenate([self._chained(name, merged) for name in self._trained], axis=None)

    def _load_weights(self) -> None:
        for name, transposed in zip(_NAMES, self._weights, strict=True):
            weight = self._merged(name)
            transposed.T[: len(weight)] = weight
            if name.endswith(".w1"):
                self._w1[int(name[0])][:, : weight.shape[1]] = weight

    def _merged(self, name: str) -> Array:
        """Eq. 15. The diagonal of W stays as it is."""
        if f"{name}:0" in self._trained:
            term = self._trained[f"{name}:0"] @ self._trained[f"{name}:1"].T
            if name.endswith(".w"):
                np.fill_diagonal(term, 0)
            return self._own[name] + term
        if f"{name}:delta" in self._trained:
            return self._own[name] + self._trained[f"{name}:delta"]
        return self._own[name]

    def _chained(self, name: str, merged: dict[str, Array]) -> Array:
        """The gradient of a trained array from that of its merged weight (Eqs. 16-18)."""
        weight, _, part = name.partition(":")
        if part == "0":
            return merged[weight] @ self._trained[f"{weight}:1"]
        if part == "1":
            return merged[weight].T @ self._trained[f"{weight}:0"]
        return merged[weight]


def _aligned(*shape: int) -> Array:
    return aligned(1, math.prod(shape)).reshape(shape)
