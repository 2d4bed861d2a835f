"""The forward and backward passes of the default network, BL → BL → TABL with a context.

A batch goes through both in chunks that stay in the processor's cache. Activations are (windows,
steps, features). This module imports little, since a change to any import compiles it again.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters.compiling import compiled, inlined, subroutine
from adapters.serving.vectors import FLOAT, LANES, pointer, softmax
from adapters.spec import CLASSES, CONTEXT, WIDTH, WINDOW
from adapters.training.products import (
    NO_FLOOR,
    NO_START,
    RELU,
    Array,
    add_outer,
    address,
    mix_steps,
    multiply,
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
    """The weights, or their gradients, each the transpose of the paper's. O is padded to LANES."""

    first_w1: Array  # (40, D1)
    first_w2: Array  # (T1, 10)
    first_bias: Array  # (T1, D1)
    context: Array  # (24, T1 * D1)
    second_w1: Array  # (D1, D2)
    second_w2: Array  # (T2, T1)
    second_bias: Array  # (T2, D2)
    last_w1: Array  # (D2, O)
    last_w: Array  # (T2, T2)
    last_w2: Array  # (1, T2)
    last_bias: Array  # (1, O)
    last_lam: Array  # (1, 1)


class Activations(NamedTuple):
    """What the forward pass of a chunk leaves for the backward pass, or the gradient of that."""

    context: Array  # (CHUNK, 24)
    first_mixed: Array  # (CHUNK, T1, 64) X W2, of which the first 40 features count
    first: Array  # (CHUNK, T1, D1)
    second_mixed: Array  # (CHUNK, T2, D1)
    second: Array  # (CHUNK, T2, D2)
    x_bar: Array  # (CHUNK, T2, O) Eq. 1
    attention: Array  # (CHUNK, T2, O) Eq. 3
    outputs: Array  # (CHUNK, 1, O)


@compiled(nogil=True)
def predict(weights: Weights, values: Activations, inputs: Array, ends: Rows, out: Array) -> None:
    unchanged = np.ones((CHUNK, ROW), np.float32)
    all_kept = np.ones((CHUNK, values.second.shape[2]), np.float32)
    for start in range(0, len(ends), CHUNK):
        chunk = ends[start : start + CHUNK]
        _forward(weights, values, inputs, chunk, unchanged, all_kept)
        for window in range(len(chunk)):
            for output in range(out.shape[1]):
                out[start + window, output] = values.outputs[window, 0, output]


@compiled(nogil=True)
def learn(
    weights: Weights,
    w1: tuple[Array, Array, Array],
    values: Activations,
    errors: Activations,
    spare: Array,
    gradients: Weights,
    inputs: Array,
    ends: Rows,
    factors: Array,
    kept: Array,
    labels: NDArray[np.int8],
    moves: Array,
    move_weights: Array,
) -> None:
    for gradient in gradients:
        for cell in range(gradient.size):
            pointer(address(gradient))[cell] = 0
    sampled = 0
    for start in range(0, len(ends), CHUNK):
        rows = slice(start, start + CHUNK)
        _forward(weights, values, inputs, ends[rows], factors[rows], kept[rows])
        _output_errors(values, errors, labels[rows], moves[rows], move_weights[rows], 1 / len(ends))
        _back_attend(weights, values, errors, gradients)
        _back_layers(weights, w1, values, errors, spare, gradients, kept[rows])
        if start % (_W2_EVERY * CHUNK) == 0:
            multiply(errors.first_mixed, errors.first, w1[0], NO_START, NO_FLOOR)
            _back_window(errors, gradients.first_w2, inputs, ends[rows], factors[rows])
            sampled += len(ends[rows])
    for cell in range(gradients.first_w2.size):
        pointer(address(gradients.first_w2))[cell] *= len(ends) / sampled


@subroutine
def _forward(
    weights: Weights, values: Activations, inputs: Array, ends: Rows, factors: Array, kept: Array
) -> None:
    """A short last chunk leaves older windows behind its own, which get no error."""
    for window, end in enumerate(ends):
        oldest = address(inputs) + FLOAT * ROW * (end + 1 - WINDOW)
        mix_steps(values.first_mixed[window], weights.first_w2, oldest)
        _scale_rows(values.first_mixed[window], factors[window])
        for column in range(CONTEXT):
            value = inputs[end, WIDTH + column]
            values.context[window, column] = value * factors[window, WIDTH + column]
    _repeat(values.first, weights.first_bias)
    multiply(values.first, values.context, weights.context, address(values.first), NO_FLOOR)
    multiply(values.first, values.first_mixed, weights.first_w1, address(values.first), RELU)
    for window in range(len(values.first)):
        mix_steps(values.second_mixed[window], weights.second_w2, address(values.first[window]))
    _repeat(values.second, weights.second_bias)
    multiply(values.second, values.second_mixed, weights.second_w1, address(values.second), RELU)
    for window in range(len(ends)):
        _scale_rows(values.second[window], kept[window])
    multiply(values.x_bar, values.second, weights.last_w1, NO_START, NO_FLOOR)
    _attend(weights, values)


@subroutine
def _scale_rows(matrix: Array, factors: Array) -> None:
    for row in range(len(matrix)):
        for column in range(len(factors)):
            matrix[row, column] *= factors[column]


@subroutine
def _repeat(out: Array, bias: Array) -> None:
    source = pointer(address(bias))
    for window in range(len(out)):
        target = pointer(address(out[window]))
        for cell in range(bias.size):
            target[cell] = source[cell]


@inlined
def _attend(weights: Weights, values: Activations) -> None:
    """Eqs. 2-5."""
    x_bar, attention = values.x_bar, values.attention
    steps = x_bar.shape[1]
    share = weights.last_lam[0, 0]
    _repeat(values.outputs, weights.last_bias)
    for window in range(len(x_bar)):
        mix_steps(attention[window], weights.last_w, address(x_bar[window]))
        softmax(address(attention[window]), steps, LANES)
        for step in range(steps):
            w2 = weights.last_w2[0, step]
            for lane in range(LANES):
                gate = share * attention[window, step, lane] + (_ONE - share)
                values.outputs[window, 0, lane] += w2 * x_bar[window, step, lane] * gate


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
        pointer(address(errors.outputs))[cell] = 0
    for window, label in enumerate(labels):
        given, error = values.outputs[window, 0], errors.outputs[window, 0]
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
    """From the errors of the outputs to those of Eq. 1, by way of Eq. 2's in `attention`."""
    steps = values.x_bar.shape[1]
    share = weights.last_lam[0, 0]
    for window in range(len(values.x_bar)):
        x_bar, attention = values.x_bar[window], values.attention[window]
        of_x_bar, of_energy = errors.x_bar[window], errors.attention[window]
        of_output = errors.outputs[window, 0]
        for lane in range(LANES):
            gradients.last_bias[0, lane] += of_output[lane]
        for step in range(steps):
            w2 = weights.last_w2[0, step]
            plain = attended = _ZERO
            for lane in range(LANES):
                through = of_output[lane] * x_bar[step, lane]
                weight = attention[step, lane]
                plain += through
                attended += through * weight
                of_x_bar[step, lane] = of_output[lane] * w2 * (share * weight + (_ONE - share))
                of_energy[step, lane] = through * w2 * share * weight
            gradients.last_w2[0, step] += share * attended + (_ONE - share) * plain
            gradients.last_lam[0, 0] += w2 * (attended - plain)
        # The softmax takes from each step its share of the sum over the steps.
        total = of_output
        for lane in range(LANES):
            total[lane] = 0
        for step in range(steps):
            for lane in range(LANES):
                total[lane] += of_energy[step, lane]
        for step in range(steps):
            for lane in range(LANES):
                of_energy[step, lane] -= attention[step, lane] * total[lane]
            for source in range(steps):
                w = weights.last_w[step, source]
                for lane in range(LANES):
                    of_x_bar[source, lane] += w * of_energy[step, lane]
        _add_products(gradients.last_w, of_energy, x_bar)


@subroutine
def _back_layers(
    weights: Weights,
    w1: tuple[Array, Array, Array],
    values: Activations,
    errors: Activations,
    spare: Array,
    gradients: Weights,
    kept: Array,
) -> None:
    """From the errors of the last layer's Eq. 1 to the gradients of the weights before it."""
    first_steps, first_features = values.first.shape[1:]
    second_steps, second_features = values.second.shape[1:]
    add_outer(gradients.last_w1, address(values.second), second_features, errors.x_bar, spare)
    multiply(errors.second, errors.x_bar, w1[2], NO_START, NO_FLOOR)
    for window in range(len(kept)):
        _scale_rows(errors.second[window], kept[window])
    _back_relu(errors.second, values.second, gradients.second_bias)
    mixed = address(values.second_mixed)
    add_outer(gradients.second_w1, mixed, first_features, errors.second, spare)
    multiply(errors.second_mixed, errors.second, w1[1], NO_START, NO_FLOOR)
    w2 = spare[: first_steps * second_steps]
    for step in range(first_steps):
        for mixed_step in range(second_steps):
            w2[step * second_steps + mixed_step] = weights.second_w2[mixed_step, step]
    for window in range(len(values.first)):
        _add_products(gradients.second_w2, errors.second_mixed[window], values.first[window])
        multiply(errors.first[window], w2, errors.second_mixed[window], NO_START, NO_FLOOR)
    _back_relu(errors.first, values.first, gradients.first_bias)
    add_outer(gradients.first_w1, address(values.first_mixed), ROW, errors.first, spare)
    add_outer(gradients.context, address(values.context), CONTEXT, errors.first, spare)


@subroutine
def _back_relu(errors: Array, values: Array, bias_gradient: Array) -> None:
    total = pointer(address(bias_gradient))
    for window in range(len(errors)):
        error, value = pointer(address(errors[window])), pointer(address(values[window]))
        for cell in range(bias_gradient.size):
            passed = error[cell] * np.float32(value[cell] > 0)
            error[cell] = passed
            total[cell] += passed


@compiled(_nrt=False, fastmath=True)
def _add_products(total: Array, a: Array, b: Array) -> None:
    """total += a @ bᵀ for a few rows of each, which is the gradient of a weight along time."""
    for one in range(len(a)):
        for other in range(len(b)):
            product = _ZERO
            for start in range(0, a.shape[1], LANES):
                left = pointer(address(a[one]) + FLOAT * start)
                right = pointer(address(b[other]) + FLOAT * start)
                for lane in range(LANES):
                    product += left[lane] * right[lane]
            total[one, other] += product


@subroutine
def _back_window(
    errors: Activations, w2_gradient: Array, inputs: Array, ends: Rows, factors: Array
) -> None:
    for window, end in enumerate(ends):
        _scale_rows(errors.first_mixed[window], factors[window])
        _add_products(w2_gradient, errors.first_mixed[window], inputs[end + 1 - WINDOW : end + 1])
