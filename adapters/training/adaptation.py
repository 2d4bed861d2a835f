"""One adaptation of one symbol: train a candidate, then put it to the gate."""

from msgspec.structs import replace

from adapters import gate, scores
from adapters.gate import Forecast, Judgement
from adapters.history import History
from adapters.labels import last_moves
from adapters.model import Model, merge
from adapters.recipe import MIN_EVENTS, Recipe
from adapters.spec import WINDOW
from adapters.training.learn import MIN_WINDOWS, probabilities_at, train_adapter
from adapters.training.network import Network
from adapters.training.samples import Samples

MIN_JUDGED = 300  # labelled windows


def adapt(
    base: Model, serving: Model | None, history: History, gate_from: int, recipe: Recipe, seed: int
) -> tuple[Judgement, Model | None]:
    """The verdict and, if it is "swapped", the new adapter, unmerged.

    `serving` is the served adapter, unmerged, or None while the base serves. `gate_from` is the first event of
    `history` that follows everything that either of them trained on.
    """
    if len(history) < MIN_EVENTS:
        return _skipped(f"It has {len(history):,} events, and an adaptation needs {MIN_EVENTS:,}.")
    cut = gate.slice_start(len(history), gate_from)
    samples, horizon = Samples.of(base, [history]), base.spec.label.horizon
    judged = samples[samples.ends >= cut + max(WINDOW, horizon)]
    if len(judged) < MIN_JUDGED:
        return _skipped(
            f"It has {len(judged):,} new labelled events, and the gate needs {MIN_JUDGED}."
        )
    if (usable := int((samples.ends < cut - horizon).sum())) < MIN_WINDOWS:
        return _skipped(f"Its runs are so short that only {usable} events can be learnt from.")
    adapter = train_adapter(base, [history[:cut]], recipe, seed)

    def forecast(model: Model) -> Forecast:
        return Forecast(
            probabilities_at(Network(model), judged.inputs, judged.ends), model.weights["call"]
        )

    served = forecast(merge(base, serving)) if serving else None
    judgement = gate.judge(
        judged.truth, forecast(merge(base, adapter)), served, forecast(base), adapter.card.events
    )
    if base.spec.label.kind == "published":
        last_move = 100 * scores.macro_f1(
            scores.confusion(judged.truth, last_moves(history)[judged.ends])
        )
        reason = f"{judgement.reason} Repeating the last move has a macro-F1 of {last_move:.1f} on these labels."
        judgement = replace(judgement, reason=reason)
    return judgement, adapter if judgement.outcome == "swapped" else None


def _skipped(reason: str) -> tuple[Judgement, None]:
    return Judgement("skipped", reason), None
