"""Training a base, an adapter or a fine-tuned copy, and predicting a history."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from adapters import scores
from adapters.errors import ModelError
from adapters.history import History
from adapters.inputs import inputs_of
from adapters.model import Card, Model, Span
from adapters.recipe import Recipe
from adapters.spec import WIDTH, Spec
from adapters.training.descent import Descent, Progress, passes_of
from adapters.training.network import AdaptedNetwork, Network, initial_model, with_probabilities
from adapters.training.samples import Rows, Samples, full_windows

MIN_WINDOWS = 200
CALL_WINDOWS = 5_000  # the most on which the `call` weights are chosen


def train_base(
    histories: Sequence[History],
    spec: Spec,
    recipe: Recipe,
    seed: int,
    progress: Progress | None = None,
) -> Model:
    """A new base from any number of symbols. `progress` is told the steps done and in all."""
    return _train_all(_untrained_base(histories, spec, seed), histories, recipe, seed, progress)


def fine_tune(base: Model, histories: Sequence[History], recipe: Recipe, seed: int) -> Model:
    """A new base that starts from `base`, with every weight trained but any z-scoring kept."""
    return _train_all(base, histories, recipe, seed, None)


def train_adapter(base: Model, histories: Sequence[History], recipe: Recipe, seed: int) -> Model:
    """A fresh adapter on all of `histories`, not gated. `adapters.model.merge` makes it predict.

    Its factors (`name:0`, `name:1`, ...) are the paper's auxiliary parameters. Beside them it
    holds three numbers for the call and, if `recipe.biases`, a shift of each bias.
    """
    return fit_adapter(base, histories, _samples(base, histories), recipe, seed)


def fit_adapter(
    base: Model, histories: Sequence[History], samples: Samples, recipe: Recipe, seed: int
) -> Model:
    """`train_adapter` for a caller that already has the samples of those histories."""
    network = AdaptedNetwork(base, recipe, seed)
    call = fit(network, samples, recipe, seed)
    weights = network.arrays() | {"call:delta": call - base.weights["call"]}
    card = Card(base.spec, _spans(histories), base.id, len(samples), recipe.rank)
    return Model(replace(card, sample=_sampling(histories)), weights)


def predict(model: Model, history: History) -> NDArray[np.float32]:
    """(events, 3) probabilities from a base or a merged model; NaN without a full window.

    `scores.calls` turns them into calls, and `labels.labels_of` gives the truth.
    """
    result = np.full((len(history), 3), np.nan, np.float32)
    ends = np.flatnonzero(full_windows(history))
    result[ends] = outputs_at(Network(model), inputs_of(model, history), ends)[:, :3]
    return result


def outputs_at(network: Network, inputs: NDArray[np.float32], ends: Rows) -> NDArray[np.float32]:
    """(windows, outputs) the probabilities and raw heads of the windows that end at `ends`."""
    return with_probabilities(passes_of(network).forward(inputs, ends))


def _untrained_base(histories: Sequence[History], spec: Spec, seed: int) -> Model:
    """Random weights and, for a "book" input, the z-scoring of these histories."""
    start = initial_model(spec, seed)
    if spec.input == "features":
        return start
    return Model(start.card, {**start.weights, **_z_score(histories)})


def fit(
    network: Network, samples: Samples, recipe: Recipe, seed: int, progress: Progress | None = None
) -> NDArray[np.float32]:
    """Train, and return the `call` weights. With a balanced recipe they give the paper's argmax."""
    descent = Descent(network, samples, recipe, seed)
    descent.run(progress)
    if descent.class_weights is not None:
        return descent.class_weights
    ends = samples.ends[:: -(-len(samples) // CALL_WINDOWS)]
    return scores.best_call(outputs_at(network, samples.inputs, ends)[:, :3])


def _train_all(
    start: Model, histories: Sequence[History], recipe: Recipe, seed: int, progress: Progress | None
) -> Model:
    samples = _samples(start, histories)
    network = Network(start)
    call = fit(network, samples, recipe, seed, progress)
    weights = {**start.weights, **network.arrays(), "call": call}
    card = replace(
        start.card,
        trained_on=start.card.trained_on + _spans(histories),
        events=start.card.events + len(samples),
        sample=_sampling(histories),
    )
    return Model(card, weights)


def _samples(model: Model, histories: Sequence[History]) -> Samples:
    samples = Samples.of(model, histories) if histories else None
    if samples is None or len(samples) < MIN_WINDOWS:
        found = len(samples or ())
        raise ModelError(
            f"too little data: {found} labelled windows, and training needs {MIN_WINDOWS}"
        )
    return samples


def _sampling(histories: Sequence[History]) -> str | None:
    """The sampling that all the histories share, if there is one."""
    samplings = {history.sample for history in histories}
    return samplings.pop() if len(samplings) == 1 else None


def _z_score(histories: Sequence[History]) -> dict[str, NDArray[np.float64]]:
    """Each column's mean and deviation over the levels that are present."""
    zero = np.zeros(WIDTH)
    count = sum((np.isfinite(history.levels).sum(0) for history in histories), zero).clip(1)
    mean = sum((np.nansum(history.levels, 0) for history in histories), zero) / count
    scale = np.sqrt(
        sum((np.nansum((history.levels - mean) ** 2, 0) for history in histories), zero) / count
    )
    return {"input.mean": mean, "input.scale": np.where(scale > 1e-9 * abs(mean), scale, 1.0)}


def _spans(histories: Sequence[History]) -> tuple[Span, ...]:
    return tuple(
        Span(h.symbol, int(h.ts_ns.min()), int(h.ts_ns.max())) for h in histories if len(h)
    )
