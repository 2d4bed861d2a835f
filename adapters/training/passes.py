"""The forward and backward passes of the default network, BL → BL → TABL with a context.

A batch goes through both in chunks that stay in the processor's cache. Activations are (steps,
windows, features), as in `layers.py`, so a product along either time or the features is one matrix
product for the whole chunk. This module imports little, since a change to any import compiles it
again.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined, subroutine
from adapters.serving.vectors import LANES, softmax
from adapters.spec import CLASSES, CONTEXT, WIDTH, WINDOW
from adapters.training.products import (
    NOTHING,
    Array,
    add_dots,
    add_outer,
    address,
    cells,
    mix_steps,
    multiply,
    relu_layer,
)

Rows = NDArray[np.int64]
CHUNK = 32  # windows
# The first layer's W2 has few numbers and a costly gradient, so one chunk in so many gives it.
_W2_EVERY = 8
ROW = WIDTH + CONTEXT
_HEADS = len(CLASSES)
_ZERO = np.float32(0)
_ONE = np.float32(1)


class Weights(NamedTuple):
    """The weights as the products need them, or their gradients.

    A weight can stand here several times, and its gradient is then the sum over all its places.
    The O outputs are padded to LANES. The padding gets no error, so its values do not matter.
    """

    first_w2: Array  # (T1, 10)
    first_w1: Array  # (T1, 64, D1) for each step, W1ᵀ and then that step's weights of the context
    first_bias: Array  # (T1, ROWS, D1)
    second_w2: Array  # (T2, T1)
    second_w1: Array  # (D1, D2)
    second_bias: Array  # (T2, ROWS, D2)
    last_w1: Array  # (D2, LANES)
    last_w: Array  # (T2, T2)
    last_w2: Array  # (1, T2)
    last_bias: Array  # (1, CHUNK, LANES)
    last_lam: Array  # (1,)
    # The transposes, by which errors go back.
    first_w1_back: Array  # (D1, 64)
    second_w2_back: Array  # (T1, T2)
    second_w1_back: Array  # (D2, D1)
    last_w1_back: Array  # (O, D2)
    last_w_back: Array  # (T2, T2)
    last_w2_back: Array  # (T2, 1)


class Activations(NamedTuple):
    """What the forward pass of a chunk leaves for the backward pass, or the gradient of that."""

    first_mixed: Array  # (T1, CHUNK, 64) X W2, and then the context
    first: Array  # (T1, CHUNK, D1)
    second_mixed: Array  # (T2, CHUNK, D1)
    second: Array  # (T2, CHUNK, D2)
    x_bar: Array  # (T2, CHUNK, LANES) Eq. 1
    attention: Array  # (T2, CHUNK, LANES) Eq. 3. Its gradient is that of the energies of Eq. 2.
    x_tilde: Array  # (T2, CHUNK, LANES) Eq. 4
    outputs: Array  # (1, CHUNK, LANES)
    spare: Array  # (floats,) room for any of the above


@compiled(_nrt=False)
def lay_out(laid_out: Array, weights: Array, places: NDArray[np.uint32]) -> None:
    """Fill the vector behind `Weights` from the network's own vector."""
    for cell, place in enumerate(places):
        laid_out[cell] = weights[place]


@compiled(_nrt=False)
def collect(gradient: Array, laid_out: Array, places: NDArray[np.uint32]) -> None:
    """The reverse of `lay_out`, for gradients. It leaves `laid_out` at zero for the next batch."""
    for place in range(len(gradient)):
        gradient[place] = 0
    for cell, place in enumerate(places):
        gradient[place] += laid_out[cell]
        laid_out[cell] = 0


@compiled(nogil=True)
def predict(weights: Weights, values: Activations, inputs: Array, ends: Rows, out: Array) -> None:
    """Fill `out` (windows, O) with the logits and heads of the windows that end at `ends`."""
    unchanged = np.ones((CHUNK, ROW), np.float32)
    for start in range(0, len(ends), CHUNK):
        chunk = ends[start : start + CHUNK]
        _forward(weights, values, inputs, chunk, unchanged)
        for window in range(len(chunk)):
            for output in range(out.shape[1]):
                out[start + window, output] = values.outputs[0, window, output]


@compiled(nogil=True)
def learn(
    weights: Weights,
    values: Activations,
    errors: Activations,
    gradients: Weights,
    inputs: Array,
    ends: Rows,
    factors: Array,
    labels: NDArray[np.int8],
    moves: Array,
    move_weights: Array,
) -> None:
    """Fill `gradients`, which start at zero, with those of a batch's mean loss."""
    sampled = 0
    for start in range(0, len(ends), CHUNK):
        rows = slice(start, start + CHUNK)
        _forward(weights, values, inputs, ends[rows], factors[rows])
        _output_errors(values, errors, labels[rows], moves[rows], move_weights[rows], 1 / len(ends))
        _back_attend(weights, values, errors, gradients)
        _back_layers(weights, values, errors, gradients)
        if start % (_W2_EVERY * CHUNK) == 0:
            multiply(errors.first_mixed, errors.first, weights.first_w1_back)
            _back_window(errors.first_mixed, gradients.first_w2, inputs, ends[rows], factors[rows])
            sampled += len(ends[rows])
    for cell in range(gradients.first_w2.size):
        cells(gradients.first_w2)[cell] *= len(ends) / sampled


@subroutine
def _forward(
    weights: Weights, values: Activations, inputs: Array, ends: Rows, factors: Array
) -> None:
    """A short last chunk leaves older windows behind its own, which get no error."""
    for window, end in enumerate(ends):
        mix_steps(values.spare, weights.first_w2, inputs[end + 1 - WINDOW : end + 1], NOTHING)
        for step in range(len(values.first)):
            row = values.first_mixed[step, window]
            for column in range(WIDTH):
                row[column] = values.spare[step * ROW + column] * factors[window, column]
            for column in range(WIDTH, ROW):
                row[column] = inputs[end, column] * factors[window, column]
    for step, out in enumerate(values.first):
        relu_layer(out, values.first_mixed[step], weights.first_w1[step], weights.first_bias[step])
    mix_steps(values.second_mixed, weights.second_w2, values.first, NOTHING)
    for step, out in enumerate(values.second):
        relu_layer(out, values.second_mixed[step], weights.second_w1, weights.second_bias[step])
    multiply(values.x_bar, values.second, weights.last_w1)
    _attend(weights, values)


@inlined
def _attend(weights: Weights, values: Activations) -> None:
    """Eqs. 2-5."""
    mix_steps(values.attention, weights.last_w, values.x_bar, NOTHING)
    for window in range(CHUNK):
        softmax(address(values.attention[0, window]), len(values.attention), CHUNK * LANES)
    share = weights.last_lam[0]
    for cell in range(values.x_bar.size):
        gate = share * cells(values.attention)[cell] + (_ONE - share)
        cells(values.x_tilde)[cell] = cells(values.x_bar)[cell] * gate
    mix_steps(values.outputs, weights.last_w2, values.x_tilde, address(weights.last_bias))


@subroutine
def _output_errors(
    values: Activations,
    errors: Activations,
    labels: NDArray[np.int8],
    moves: Array,
    move_weights: Array,
    weight: float,
) -> None:
    """The gradient of the log-loss, and of half the squared error of each head with a move."""
    for cell in range(errors.outputs.size):
        cells(errors.outputs)[cell] = 0
    for window, label in enumerate(labels):
        given = values.outputs[0, window]
        error = errors.outputs[0, window]
        top = max(given[0], given[1], given[2])
        for kind in range(_HEADS):
            error[kind] = np.exp(given[kind] - top)
        share = weight / (error[0] + error[1] + error[2])
        for kind in range(_HEADS):
            error[kind] *= share
        error[label] -= weight
        for head, move in enumerate(moves[window]):
            if not np.isnan(move):
                miss = given[_HEADS + head] - move
                error[_HEADS + head] = weight * move_weights[window, head] * miss


@compiled(_nrt=False, fastmath=True)
def _back_attend(
    weights: Weights, values: Activations, errors: Activations, gradients: Weights
) -> None:
    """From the errors of the outputs back through Eqs. 5, 4, 3 and 2 to those of Eq. 1."""
    for cell in range(CHUNK * LANES):
        cells(gradients.last_bias)[cell] += cells(errors.outputs)[cell]
    add_dots(gradients.last_w2, errors.outputs, values.x_tilde)
    mix_steps(errors.x_tilde, weights.last_w2_back, errors.outputs, NOTHING)

    share = weights.last_lam[0]
    of_share = _ZERO
    for cell in range(values.x_bar.size):
        attention = cells(values.attention)[cell]
        of_x_tilde = cells(errors.x_tilde)[cell]
        of_gate = of_x_tilde * cells(values.x_bar)[cell]
        of_share += of_gate * (attention - _ONE)
        cells(errors.x_bar)[cell] = of_x_tilde * (share * attention + (_ONE - share))
        cells(errors.attention)[cell] = of_gate * share * attention
    gradients.last_lam[0] += of_share

    # The softmax takes from each step its share of the sum over the steps.
    total = cells(errors.spare)
    for cell in range(CHUNK * LANES):
        total[cell] = 0
    for of_energy in errors.attention:
        for cell in range(CHUNK * LANES):
            total[cell] += cells(of_energy)[cell]
    for step, of_energy in enumerate(errors.attention):
        for cell in range(CHUNK * LANES):
            cells(of_energy)[cell] -= cells(values.attention[step])[cell] * total[cell]

    add_dots(gradients.last_w, errors.attention, values.x_bar)
    mix_steps(errors.x_bar, weights.last_w_back, errors.attention, address(errors.x_bar))


@subroutine
def _back_layers(
    weights: Weights, values: Activations, errors: Activations, gradients: Weights
) -> None:
    """From the errors of the last layer's Eq. 1 to the gradients of the weights before it."""
    add_outer(gradients.last_w1_back, errors.x_bar, values.second, errors.spare)
    multiply(errors.second, errors.x_bar, weights.last_w1_back)
    _back_relu(errors.second, values.second, gradients.second_bias)
    add_outer(gradients.second_w1, values.second_mixed, errors.second, errors.spare)
    multiply(errors.second_mixed, errors.second, weights.second_w1_back)
    add_dots(gradients.second_w2, errors.second_mixed, values.first)
    mix_steps(errors.first, weights.second_w2_back, errors.second_mixed, NOTHING)
    _back_relu(errors.first, values.first, gradients.first_bias)
    for step, gradient in enumerate(gradients.first_w1):
        add_outer(gradient, values.first_mixed[step], errors.first[step], errors.spare)


@subroutine
def _back_relu(errors: Array, values: Array, bias_gradient: Array) -> None:
    """Keep the errors of the values that were above zero, and add them to their bias's gradient."""
    steps, windows, features = errors.shape
    for step in range(steps):
        for window in range(windows):
            for feature in range(features):
                is_on = np.float32(values[step, window, feature] > 0)
                passed = errors[step, window, feature] * is_on
                errors[step, window, feature] = passed
                bias_gradient[step, 0, feature] += passed


@compiled(_nrt=False, fastmath=True)
def _back_window(errors: Array, gradient: Array, inputs: Array, ends: Rows, factors: Array) -> None:
    """Add to the gradient of the first layer's W2, from the errors of X W2."""
    for window, end in enumerate(ends):
        for step in range(len(errors)):
            for lag, row in enumerate(inputs[end + 1 - WINDOW : end + 1]):
                product = _ZERO
                for column in range(WIDTH):
                    product += errors[step, window, column] * factors[window, column] * row[column]
                gradient[step, lag] += product
