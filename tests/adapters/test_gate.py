import dataclasses

import numpy as np
import pytest

from adapters import gate
from adapters.gate import Forecast, Truth
from adapters.labels import last_moves
from adapters.model import Span
from adapters.recipe import ADAPTER, MIN_EVENTS
from adapters.spec import LabelRule, Spec
from adapters.training import adapt, initial_model, train_adapter
from tests.adapters.books import SMALL, market, quick, small_base

TRUTH = np.arange(2_000) % 3
SLICE = Truth(TRUTH, np.empty((2_000, 0), np.float32), 50)
RECIPE = quick(ADAPTER)
CHANGED = market(4_000, seed=1, push=-1)


def forecast(right):
    """It gives the true class the probability `right`."""
    right = np.broadcast_to(right, len(TRUTH))[:, None]
    return Forecast(np.where(np.eye(3)[TRUTH], right, (1 - right) / 2), np.ones(3))


UNSTEADY = np.repeat(
    [0.75, 0.35] * 10, 100
)  # a little better than 0.5 on average, by less than its standard error


@pytest.mark.parametrize(
    ("candidate", "serving", "base", "outcome"),
    [
        (0.6, None, 0.5, "swapped"),
        (0.5, None, 0.5, "kept"),
        (0.4, None, 0.5, "kept"),
        (UNSTEADY, None, 0.5, "kept"),
        (0.7, 0.5, 0.6, "swapped"),
        (0.6, 0.7, 0.5, "kept"),
        (0.6, 0.5, 0.7, "reverted"),
        (0.4, 0.5, 0.6, "reverted"),
        (0.4, 0.5, UNSTEADY, "kept"),
        (0.501, 0.5, UNSTEADY, "kept"),
    ],
)
def test_the_rule(candidate, serving, base, outcome):
    assert (
        gate.judge(
            SLICE, forecast(candidate), serving and forecast(serving), forecast(base), 0
        ).outcome
        == outcome
    )


def test_a_judgement_has_its_figures():
    judgement = gate.judge(SLICE, forecast(UNSTEADY), forecast(0.5), forecast(0.2), 123)
    assert (judgement.trained_events, judgement.gate_events) == (123, 2_000)
    assert (judgement.serving.macro_f1, judgement.base.macro_f1) == (1, 0)
    assert judgement.gain == pytest.approx(
        judgement.serving.log_loss - judgement.candidate.log_loss
    )
    assert 0 < judgement.gain < judgement.standard_error


def test_a_changed_market_is_swapped_and_the_same_arguments_give_the_same_bits():
    (judgement, adapter), (again, twin) = (
        adapt(small_base(), None, CHANGED, 0, RECIPE, 7) for _ in range(2)
    )
    assert judgement.outcome == "swapped"
    assert (judgement, adapter.id) == (again, twin.id)


def test_the_slice_follows_a_gap_and_has_no_part_in_the_candidate():
    cut = gate.slice_start(4_000, 0, SMALL.label)
    judgement, adapter = adapt(small_base(), None, CHANGED, 0, RECIPE, 0)
    assert adapter.card.trained_on == (Span("ABC", 0, int(CHANGED.ts_ns[cut - 1])),)
    assert (judgement.trained_events, judgement.gate_events) == (
        cut - 9 - 10,
        4_000 - cut - 10 - 10,
    )
    levels = np.concatenate([CHANGED.levels[:cut], market(4_000 - cut, seed=5, push=-1).levels])
    other, same = adapt(
        small_base(), None, dataclasses.replace(CHANGED, levels=levels), 0, RECIPE, 0
    )
    assert same.id == adapter.id
    assert other.gain != judgement.gain


def test_the_slice_starts_no_earlier_than_it_is_told():
    assert adapt(small_base(), None, CHANGED, 3_650, RECIPE, 0)[0].gate_events == 350 - 10 - 10


def test_the_base_replaces_a_stale_adapter():
    stale = train_adapter(small_base(), [CHANGED], RECIPE, 0)
    levels = np.concatenate([CHANGED.levels, market(1_000, seed=3).levels])
    history = dataclasses.replace(market(5_000), levels=levels)
    judgement, adapter = adapt(small_base(), stale, history, 4_000, RECIPE, 0)
    assert (judgement.outcome, adapter) == ("reverted", None)


@pytest.mark.parametrize(
    ("history", "gate_from", "reason"),
    [
        (CHANGED[: MIN_EVENTS - 1], 0, "an adaptation needs"),
        (CHANGED, 3_900, "the gate needs"),
        (CHANGED, 4_000, "the gate needs"),
        (
            dataclasses.replace(
                CHANGED, fresh=(np.arange(4_000) % 15 == 0) & (np.arange(4_000) < 3_400)
            ),
            0,
            "training needs",
        ),
    ],
)
def test_too_little_data_is_skipped_with_the_reason(history, gate_from, reason):
    judgement, adapter = adapt(small_base(), None, history, gate_from, RECIPE, 0)
    assert (judgement.outcome, adapter) == ("skipped", None)
    assert reason in judgement.reason


def test_a_verdict_on_published_labels_says_what_the_last_move_scores():
    history = dataclasses.replace(CHANGED, published=last_moves(CHANGED))
    base = initial_model(Spec(SMALL.layers, label=LabelRule("published")), 0)
    assert "last move has a macro-F1 of 100.0" in adapt(base, None, history, 0, RECIPE, 0)[0].reason
