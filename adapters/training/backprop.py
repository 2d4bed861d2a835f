"""The gradient of the default network from compiled passes, in place of torch's autograd.

torch trains every other network, and the tests hold this gradient to torch's.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.serving.packing import aligned
from adapters.serving.vectors import LANES, ROWS
from adapters.spec import CONTEXT, Spec
from adapters.training import passes
from adapters.training.network import AdaptedNetwork, Array, Network, views
from adapters.training.passes import CHUNK, ROW, Activations, Weights
from adapters.training.samples import Augmentation, Rows, Samples


class Backprop:
    """Runs a network's weights as they are at each call."""

    def __init__(self, network: Network) -> None:
        self._spec = network.spec
        self._own = network.own_vector
        self._gradient = np.zeros_like(self._own)
        self._adapter = None
        if isinstance(network, AdaptedNetwork):
            self._adapter = _Adapter(network, self._gradient)

        # Laying out the numbers 0, 1, 2 ... shows from which place each weight must be taken.
        places = _laid_out(views(np.arange(len(self._own), dtype=np.uint32), network.own))
        padded = [np.resize(each, -(-each.size // LANES) * LANES) for each in places]
        self._places: NDArray[Any] = np.concatenate(padded)
        starts = np.cumsum([0, *map(len, padded)])

        def as_weights(vector: Array) -> Weights:
            parts = zip(starts, places, strict=False)
            return Weights(*(vector[at : at + each.size].reshape(each.shape) for at, each in parts))

        self._weight_vector, self._gradient_vector = aligned(2, len(self._places))
        self._weights = as_weights(self._weight_vector)
        self._gradients = as_weights(self._gradient_vector)
        self._values = _activations(network.spec)
        self._errors = _activations(network.spec)

    @staticmethod
    def suits(spec: Spec) -> bool:
        """True for the default network, at any sizes that fill whole vectors."""
        kinds = tuple(layer.kind for layer in spec.layers)
        whole = all(layer.features % LANES == 0 for layer in spec.layers[:-1])
        return spec.has_context and kinds == ("bl", "bl", "tabl") and whole

    def forward(self, inputs: Array, ends: Rows) -> Array:
        """(windows, outputs) three logits and the heads, for the windows that end at `ends`."""
        self._load_weights()
        outputs = np.empty((len(ends), self._spec.outputs), np.float32)
        passes.predict(self._weights, self._values, inputs, np.ascontiguousarray(ends), outputs)
        return outputs

    def gradient(self, samples: Samples, ends: Rows, augmentation: Augmentation) -> Array:
        """The gradient of a batch's mean loss, like the network's `vector`, until the next call."""
        self._load_weights()
        state = (self._weights, self._values, self._errors, self._gradients)
        targets = samples.targets(ends, augmentation)
        passes.learn(*state, samples.inputs, ends, augmentation.factors, *targets)
        passes.collect(self._gradient, self._gradient_vector, self._places)
        return self._adapter.gradient() if self._adapter else self._gradient

    def _load_weights(self) -> None:
        weights = self._own + self._adapter.terms() if self._adapter else self._own
        passes.lay_out(self._weight_vector, weights, self._places)


class _Adapter:
    """Turns an adapter's factors into terms for the weights, and gradients back the other way.

    A step is so short that looking arrays up by name would show, so all views are made once.
    """

    def __init__(self, network: AdaptedNetwork, merged_gradient: Array) -> None:
        self._terms = np.zeros_like(merged_gradient)
        self._gradient = np.zeros_like(network.vector)
        terms = views(self._terms, network.own)
        of_merged = views(merged_gradient, network.own)
        of_trained = views(self._gradient, network.trained)
        self._diagonals = [np.einsum("ii->i", each["2.w"]) for each in (terms, of_merged)]
        # Each of these holds the arguments of `np.matmul` or of `np.copyto`.
        self._products: list[tuple[Array, Array, Array]] = []
        self._products_back: list[tuple[Array, Array, Array]] = []
        self._shifts: list[tuple[Array, Array]] = []
        self._shifts_back: list[tuple[Array, Array]] = []
        for name in network.own:
            if f"{name}:0" in network.trained:
                left = network.trained[f"{name}:0"]
                right = network.trained[f"{name}:1"]
                self._products.append((left, right.T, terms[name]))
                self._products_back.append((of_merged[name], right, of_trained[f"{name}:0"]))
                self._products_back.append((of_merged[name].T, left, of_trained[f"{name}:1"]))
            elif f"{name}:delta" in network.trained:
                self._shifts.append((terms[name], network.trained[f"{name}:delta"]))
                self._shifts_back.append((of_trained[f"{name}:delta"], of_merged[name]))

    def terms(self) -> Array:
        """What Eq. 15 adds to the base's weights. The diagonal of W stays as it is."""
        for product in self._products:
            np.matmul(*product)
        for shift in self._shifts:
            np.copyto(*shift)
        self._diagonals[0].fill(0)
        return self._terms

    def gradient(self) -> Array:
        """The gradient of the factors and shifts, from that of the merged weights (Eqs. 16-18)."""
        self._diagonals[1].fill(0)
        for product in self._products_back:
            np.matmul(*product)
        for shift in self._shifts_back:
            np.copyto(*shift)
        return self._gradient


def _laid_out(own: Mapping[str, NDArray[Any]]) -> Weights:
    """A model's weights, which have the paper's shapes, in those of the passes."""
    features, steps = own["0.bias"].shape
    w1_of_steps = np.tile(own["0.w1"].T, (steps, 1, 1))
    context = own["0.context"].reshape(steps, features, CONTEXT).swapaxes(1, 2)
    return Weights(
        first_w2=own["0.w2"].T,
        first_w1=np.concatenate([w1_of_steps, context], axis=1),
        first_bias=own["0.bias"].T[:, None].repeat(ROWS, axis=1),
        second_w2=own["1.w2"].T,
        second_w1=own["1.w1"].T,
        second_bias=own["1.bias"].T[:, None].repeat(ROWS, axis=1),
        last_w1=_widened(own["2.w1"].T, LANES),
        last_w=own["2.w"].T,
        last_w2=own["2.w2"].T,
        last_bias=_widened(own["2.bias"].T, LANES)[:, None].repeat(CHUNK, axis=1),
        last_lam=own["2.lam"],
        first_w1_back=_widened(own["0.w1"], ROW),
        second_w2_back=own["1.w2"],
        second_w1_back=own["1.w1"],
        last_w1_back=own["2.w1"],
        last_w_back=own["2.w"],
        last_w2_back=own["2.w2"],
    )


def _widened(matrix: NDArray[Any], columns: int) -> NDArray[Any]:
    return matrix.take(np.arange(columns), axis=1, mode="wrap")


def _activations(spec: Spec) -> Activations:
    first, second, _ = spec.layers
    shapes = [
        (first.steps, CHUNK, ROW),
        (first.steps, CHUNK, first.features),
        (second.steps, CHUNK, first.features),
        (second.steps, CHUNK, second.features),
        *[(second.steps, CHUNK, LANES)] * 3,
        (1, CHUNK, LANES),
    ]
    spare = (max(map(math.prod, shapes)),)
    return Activations(*(aligned(1, math.prod(each)).reshape(each) for each in (*shapes, spare)))
