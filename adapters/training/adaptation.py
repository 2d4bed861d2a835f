"""One adaptation of one symbol: train a candidate, then put it to the gate."""

import numpy as np
from msgspec.structs import replace

from adapters import gate, scores
from adapters.gate import Forecast, Judgement, Truth
from adapters.history import History
from adapters.labels import last_moves
from adapters.model import Model, merge
from adapters.recipe import MIN_EVENTS, Recipe
from adapters.spec import CLASSES, Spec
from adapters.training.learn import MIN_WINDOWS, fit_adapter, outputs_at
from adapters.training.network import Network
from adapters.training.samples import Samples


def adapt(
    base: Model, serving: Model | None, history: History, gate_from: int, recipe: Recipe, seed: int
) -> tuple[Judgement, Model | None]:
    """The verdict and, if it is "swapped", the new adapter, unmerged.

    `serving` is the served adapter, unmerged, or None while the base serves. `gate_from` is the
    first event of `history` that follows everything that either of them trained on.
    """
    if len(history) < MIN_EVENTS:
        return _skipped(f"It has {len(history):,} events, and an adaptation needs {MIN_EVENTS:,}.")
    rule = base.spec.label
    cut = gate.slice_start(len(history), gate_from, rule)
    samples = Samples.of(base, [history])
    judged = samples[samples.ends >= cut + gate.gap(rule)]
    needed = gate.MIN_BLOCKS * gate.label_block(rule)
    if len(judged) < needed:
        return _skipped(
            f"It has {len(judged):,} new labelled events, and the gate needs {needed:,}."
        )
    learnt = _before(cut, samples, history, base.spec)
    if len(learnt) < MIN_WINDOWS:
        return _skipped(
            f"Only {len(learnt)} labelled events come before the gate's, "
            f"and training needs {MIN_WINDOWS}."
        )
    adapter = fit_adapter(base, [history[:cut]], learnt, recipe, seed)

    def forecast(model: Model) -> Forecast:
        outputs = outputs_at(Network(model), judged.inputs, judged.ends)
        outputs[:, len(CLASSES) :] *= judged.worths[judged.ends]
        return Forecast(outputs, model.weights["call"])

    moves = judged.moves[judged.ends]
    truth = Truth.of(judged.truth, moves, history.ts_ns[judged.ends], base.spec)
    served = forecast(merge(base, serving)) if serving else None
    candidate = forecast(merge(base, adapter))
    judgement = gate.judge(truth, candidate, served, forecast(base), len(learnt))
    if rule.given:
        judgement = replace(judgement, reason=f"{judgement.reason} {_naive(history, judged)}")
    return judgement, adapter if judgement.outcome == "swapped" else None


def _before(cut: int, samples: Samples, history: History, spec: Spec) -> Samples:
    """The samples before a cut, with no target that an event from the cut on has a part in."""
    if not cut:
        return samples[:0]
    run_start = np.flatnonzero(history.fresh[:cut]).max(initial=0)
    unripe = history.ts_ns[run_start:cut, None] + spec.horizons_ns >= history.ts_ns[cut - 1]
    samples.moves[run_start:cut][unripe] = np.nan
    return samples[samples.ends < cut - spec.label.delay]


def _naive(history: History, judged: Samples) -> str:
    counts = scores.confusion(judged.truth, last_moves(history)[judged.ends])
    macro_f1 = 100 * scores.macro_f1(counts)
    return f"Repeating the last move has a macro-F1 of {macro_f1:.1f} on these labels."


def _skipped(reason: str) -> tuple[Judgement, None]:
    return Judgement("skipped", reason), None
