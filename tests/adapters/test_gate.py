import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from adapters import gate
from adapters.gate import Forecast, Truth
from adapters.labels import last_moves
from adapters.model import Span
from adapters.recipe import ADAPTER, MIN_EVENTS
from adapters.spec import DOWN, UP, LabelRule, Spec, parse_horizons
from adapters.training import adapt, initial_model, train_adapter
from tests.adapters.books import SMALL, market, quick, small_base

TRUTH = np.arange(2_000) % 3
SLICE = Truth(TRUTH, np.empty((2_000, 0), np.float32), np.empty(0), 50)
LEANINGS = ([0.4, 0.1, 0.5], [0.5, 0.1, 0.4])
RECIPE = quick(ADAPTER)
CHANGED = market(4_000, seed=1, push=-1)


def forecast(right):
    """It gives the true class the probability `right`."""
    right = np.broadcast_to(right, len(TRUTH))[:, None]
    return Forecast(np.where(np.eye(3)[TRUTH], right, (1 - right) / 2), np.ones(3))


# A little better than 0.5 on average, by less than its standard error.
UNSTEADY = np.repeat([0.75, 0.35] * 10, 100)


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


def test_a_lower_loss_does_not_excuse_clearly_worse_calls():
    always_flat = forecast(0.6)._replace(call=np.array([1, 100, 1]))
    judgement = gate.judge(SLICE, always_flat, None, forecast(0.5), 0)
    assert judgement.outcome == "kept"
    assert judgement.reason.endswith("but its MCC is clearly worse.")


@pytest.mark.parametrize(
    ("right", "share", "outcome", "reason"),
    [
        (0.5, 0.3, "swapped", "lowers the loss"),
        (0.9, -0.05, "kept", "expected move is clearly worse"),
        (0.45, 1.0, "kept", "log-loss is clearly worse"),
    ],
)
def test_the_heads_count_and_neither_target_may_pay_for_the_other(right, share, outcome, reason):
    moves = np.random.default_rng(0).normal(size=(2_000, 1)).astype(np.float32)
    truth = Truth.of(TRUTH, moves, 10**9 * np.arange(2_000), Spec(horizons=parse_horizons("1s")))
    base = Forecast(np.hstack([forecast(0.5).outputs, 0 * moves]), np.ones(3))
    candidate = Forecast(np.hstack([forecast(right).outputs, share * moves]), np.ones(3))
    judgement = gate.judge(truth, candidate, None, base, 0)
    assert judgement.outcome == outcome
    assert reason in judgement.reason
    assert judgement.candidate.r2 == pytest.approx(1 - (1 - share) ** 2, abs=1e-5)


def test_a_horizon_too_long_for_the_slice_is_not_judged():
    spec = Spec(horizons=parse_horizons("50s,500s"))
    truth = Truth.of(TRUTH, np.ones((2_000, 2), np.float32), 10**9 * np.arange(2_000), spec)
    assert np.isnan(truth.moves).all(0).tolist() == [False, True]
    assert truth.block == 100


def test_an_equal_candidate_seldom_passes_at_a_long_horizon():
    """Each model leans one way for no reason, so neither is better. One error means one in six."""
    rule = LabelRule(horizon=1_000)
    events = 100_000 - gate.slice_start(100_000, 0, rule)
    leanings = [Forecast(np.tile(odds, (events, 1)), np.ones(3)) for odds in LEANINGS]
    random = np.random.default_rng(0)
    passed = 0
    for _ in range(100):
        walk = np.append(0, random.normal(size=events + 999).cumsum())
        labels = np.where(walk[1_000:] > walk[:-1_000], UP, DOWN)
        truth = Truth.of(labels, np.empty((events, 0)), np.arange(events), Spec(label=rule))
        passed += truth.lead(*leanings).is_clear
    assert 8 <= passed <= 24


def test_a_long_label_horizon_needs_a_longer_slice():
    base = initial_model(Spec(SMALL.layers, label=LabelRule(horizon=1_000)), 0)
    judgement, _ = adapt(base, None, market(10_000), 0, RECIPE, 0)
    assert (judgement.outcome, judgement.reason[-22:]) == ("skipped", "the gate needs 30,000.")


@pytest.mark.slow
def test_no_move_of_the_slice_has_a_part_in_the_candidate():
    base = small_base(replace(SMALL, horizons=parse_horizons("1s,60s")))
    cut = gate.slice_start(4_000, 0, SMALL.label)
    levels = np.concatenate([CHANGED.levels[:cut], market(4_000 - cut, seed=5, push=-1).levels])
    histories = (CHANGED, dataclasses.replace(CHANGED, levels=levels))
    one, other = (adapt(base, None, history, 0, RECIPE, 0)[1] for history in histories)
    assert one.id == other.id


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
