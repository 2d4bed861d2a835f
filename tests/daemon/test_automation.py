"""What changes a model by itself, and what the operator can do about it."""

import errno
import os
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from adapters.gate import Judgement
from adapters.model import Model, Span
from adapters.recipe import MAX_EVENTS, MIN_EVENTS
from streamer import load_model
from streamer.adapt import retries
from streamer.adapt.trainer import Trainer
from streamer.daemon.symbol_table import KEPT_MODELS
from streamer.evaluation.daily import score_rows
from streamer.store.requests import Verdict
from streamer.store.snapshots import first_adapters, stored_symbols
from streamer.store.state import Attempts
from streamer.store.store import Store
from tests.local import InlineTrainer, ask, keeping, live, local, submit, swapping
from tests.markets import made_up_adapter, market, stored

HOUR = 3600 * 10**9


def verdicts(replay):
    return replay.daemon.store.requests.verdicts()[::-1]


def history(replay):
    return [(verdict.trigger, verdict.outcome) for verdict in verdicts(replay)]


def test_a_new_symbol_adapts_as_soon_as_it_can_and_again_as_its_events_grow(tmp_path):
    with local(tmp_path, trainer := keeping()) as replay:
        replay.serve(market(("A",), 30_000))
        assert history(replay) == [("first", "kept")] + [("follow_up", "kept")] * 4
    assert [job.lookback.seqs for job in trainer.jobs] == [
        range(events) for events in (4096, 8192, 12_288, 20_480, 28_672)
    ]


@pytest.mark.parametrize(
    ("before", "trigger", "outcome", "trained", "changes"),
    [
        (
            {"retry_seq": 3000},
            "first",
            "kept",
            range(4000),
            {"attempted_seq": 4000, "retry_seq": 5600},
        ),
        ({"retry_seq": 3000}, "first", "failed", range(4000), {"retry_seq": 5600}),
        ({"retry_seq": 3000}, "first", "skipped", None, {"retry_seq": 7000}),
        ({"retry_seq": 9000}, "schedule", "skipped", None, {}),
        ({}, "schedule", "swapped", range(5000), {"attempted_seq": 5000}),
        ({"retry_seq": 1}, "follow_up", "failed", range(MAX_EVENTS), {"retry_seq": 0}),
        ({}, "operator", "rolled_back", None, {"held_until_ns": 107}),
        ({"held_until_ns": 500}, "operator", "skipped", None, {}),
        (
            {"held_until_ns": 500},
            *("operator", "swapped", range(5000)),
            {"held_until_ns": 0, "attempted_seq": 5000},
        ),
        (
            {},
            *("drift", "kept", range(2000, 5000)),
            {"drifted_ns": 100, "regime_seq": 2000, "attempted_seq": 5000, "retry_seq": 6200},
        ),
    ],
)
def test_what_an_attempt_means_for_the_next(before, trigger, outcome, trained, changes):
    verdict = Verdict(request="", symbol="A", trigger=trigger, outcome=outcome, reason="")
    after = retries.after(Attempts(**before), verdict, trained, 5000, now_ns=100, hold_ns=7)
    assert after == Attempts(**before | changes)


@pytest.mark.slow
def test_a_change_of_regime_leads_to_a_better_adapter_from_the_new_regime(tmp_path):
    with local(tmp_path, trainer := InlineTrainer()) as replay:
        replay.serve(market(("A",), 29_000, regime_change_at=22_000))
        before, drift, follow_up = verdicts(replay)[-3:]
    assert (before.trigger, before.from_seq) == ("follow_up", 20_480)
    assert (drift.trigger, drift.outcome, drift.from_seq) == ("drift", "swapped", 24_576)
    assert drift.candidate.log_loss < min(drift.serving.log_loss, drift.base.log_loss)
    assert (follow_up.trigger, follow_up.from_seq) == ("follow_up", 28_672)
    regime_seq = 24_576 - MIN_EVENTS
    assert [job.lookback.seqs for job in trainer.jobs[-2:]] == [
        range(regime_seq, 24_576),
        range(regime_seq, 28_672),
    ]


def test_an_adapter_that_is_clearly_worse_on_live_labels_is_withdrawn(tmp_path):
    with local(tmp_path, swapping(scale=0.6)) as replay:
        replay.serve(market(("A",), 8192))
        assert history(replay)[:2] == [("first", "swapped"), ("live_score", "withdrawn")]
        withdrawal = verdicts(replay)[1]
    assert (withdrawal.model, withdrawal.from_seq) == (load_model().id, 8192)
    assert "above the base's" in withdrawal.reason


def test_a_first_adaptation_and_the_schedule_that_fall_together_get_one_verdict(tmp_path):
    with live(tmp_path, trainer := keeping()) as run:
        automation = run.daemon.automation
        run.serve(market(events=MIN_EVENTS)[:-20])
        run.serve(market(("C",), MIN_EVENTS))
        automation.fire_schedule(run.partition())
        trainer.answer, keep = (lambda job: None), trainer.answer
        assert automation.ask_early(run.partition())
        automation.answer()
        run.daemon.now_ns = lambda: automation.due_ns(run.partition())
        assert automation.fire_schedule(run.partition())
        trainer.answer = keep
        run.settle()
        answered = sorted((each.symbol, each.trigger) for each in verdicts(run))
    assert answered == [("A", "schedule"), ("B", "schedule"), ("C", "first")]


def test_no_automation_undoes_a_rollback_until_its_hold_is_over(tmp_path):
    books = market(("A",), 9000, rate=0.1)  # 25 hours
    with local(tmp_path, swapping(), schedule="0 */4 * * *", rollback_hold_hours=6) as replay:
        replay.serve(books[:4200])
        assert ask(replay, "rollback").model == load_model().id
        asked_ns = replay.daemon.now_ns()
        replay.serve(books[4200:])
        later = [verdict for verdict in verdicts(replay) if verdict.clock_ns > asked_ns]
    assert {(each.outcome, each.clock_ns > asked_ns + 6 * HOUR) for each in later} == {
        ("skipped", False),
        ("swapped", True),
    }


def test_a_rollback_that_expects_another_model_changes_nothing(tmp_path):
    books = market(("A",), 3020)
    with local(tmp_path, swapping(), adapt=False) as replay:
        replay.serve(books[:3000])
        seen = ask(replay, "adapt").model
        replay.serve(books[3000:])
        serving = ask(replay, "adapt").model
        refused = ask(replay, "rollback", expected_model=seen)
        assert (refused.outcome, refused.model) == ("failed", serving)
        assert f"{serving} serves now, not {seen}" in refused.reason
        assert ask(replay, "rollback", expected_model=serving).model == seen


@pytest.mark.parametrize(
    ("policy", "automatic", "operators"),
    [({"paused": True}, set(), "swapped"), ({"pinned": ("A",)}, {"skipped"}, "skipped")],
)
def test_a_pause_stops_automation_and_a_pin_everyone(policy, automatic, operators, tmp_path):
    with local(tmp_path, swapping(), schedule="0 */6 * * *") as replay:
        replay.daemon.store.amend(lambda old: replace(old, **policy))
        replay.serve(market(("A",), 5000, rate=0.1))
        assert {outcome for _, outcome in history(replay)} == automatic
        assert ask(replay, "adapt").outcome == operators


def test_a_pin_or_an_unpin_holds_for_the_operators_very_next_request(tmp_path):
    with local(tmp_path, swapping(), adapt=False) as replay:
        daemon = replay.daemon
        replay.serve(market(("A",), 3000))
        ask(replay, "adapt")
        for pinned, outcome in ((("A",), "skipped"), ((), "rolled_back")):
            daemon.work()  # which reads the policy, just too early
            daemon.store.amend(partial(replace, pinned=pinned))
            submit(daemon, "rollback")
            daemon.automation.answer()
            assert history(replay)[-1] == ("operator", outcome)


@pytest.mark.slow
def test_five_models_are_kept_to_roll_back_to_and_the_first_adapter_too(tmp_path):
    books = market(("A",), 3080)
    with local(tmp_path, swapping(), adapt=False) as replay:
        store = replay.daemon.store
        replay.serve(books[:3000])
        served = []
        for start in range(3000, 3080, 10):
            replay.serve(books[start : start + 10])
            served.append(ask(replay, "adapt").model)
        assert "no new events" in ask(replay, "adapt").reason
        assert set(stored_symbols(store)["A"].models) == {served[0], *served[-KEPT_MODELS:]}
        assert first_adapters(store) == {"A": (served[0], 3010)}
        assert set(stored(tmp_path, "predictions")["model"].to_pylist()) <= set(store.model_ids())
        assert [ask(replay, "rollback").model for _ in range(5)] == served[-2:-7:-1]
        assert ask(replay, "rollback").outcome == "failed"


def test_training_that_gives_nan_leaves_serving_as_it_was(tmp_path):
    def answer(job):
        store = Store(job.store)
        sound = made_up_adapter(store.load(job.base), "A")
        adapter = Model(sound.card, {name: np.nan * each for name, each in sound.weights.items()})
        store.save(adapter)
        return Judgement("swapped", "Made up."), adapter.id

    with local(tmp_path, InlineTrainer(answer), adapt=False) as replay:
        replay.serve(market(("A",), 3000))
        verdict = ask(replay, "adapt")
    assert (verdict.outcome, verdict.model) == ("failed", load_model().id)
    assert "not finite" in verdict.reason


def test_a_trainer_that_cannot_be_started_fails_its_request_and_nothing_else(tmp_path, monkeypatch):
    def no_memory(*_, **__):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    books = market(("A",), 3100)
    trainer = Trainer(in_background=True)
    with closing(trainer), local(tmp_path, trainer, adapt=False) as replay:
        replay.serve(books[:3000])
        monkeypatch.setattr("subprocess.Popen", no_memory)
        verdict = ask(replay, "adapt")
        replay.serve(books[3000:])
    assert verdict.outcome == "failed"
    assert "could not be started (Cannot allocate memory)" in verdict.reason
    assert len(stored(tmp_path, "journal")) == 3100


def test_the_base_serves_again_when_it_beats_a_stale_adapter(tmp_path):
    answers = iter([swapping().answer, lambda job: (Judgement("reverted", "Made up."), None)])
    with local(tmp_path, InlineTrainer(lambda job: next(answers)(job))) as replay:
        replay.serve(market(("A",), 8200))
        assert history(replay) == [("first", "swapped"), ("follow_up", "reverted")]
    assert stored(tmp_path, "predictions")["model"][-8:].to_pylist() == [load_model().id] * 8


def test_an_exclusion_takes_past_events_out_of_the_scores(tmp_path):
    books = market(("A",), 1000)
    with local(tmp_path) as replay:
        replay.serve(books)
        frozen = Span("A", int(books.ts_ns[100]), int(books.ts_ns[399]))
        replay.daemon.store.amend(lambda policy: replace(policy, excluded=(frozen,)))
        assert score_rows(replay.daemon.store)[0]["events"] == 981 - 300
