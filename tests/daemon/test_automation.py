"""What changes a model by itself, and what the operator can do about it."""

import numpy as np
import pytest
from msgspec.structs import replace

from adapters.gate import Judgement
from adapters.model import Model, Span
from streamer import load_model
from streamer.adapt.swaps import KEPT_MODELS
from streamer.evaluation.scores import daily_scores
from streamer.store.requests import Requests
from streamer.store.store import Store
from tests.local import InlineTrainer, ask, local, swapping
from tests.markets import made_up_adapter, market

HOUR = 3600 * 10**9


def keeping():
    return InlineTrainer(lambda job: (Judgement("kept", "Made up."), None))


def history(replay):
    return [
        (each.trigger, each.outcome) for each in reversed(Requests(replay.daemon.store).verdicts())
    ]


def test_a_new_symbol_adapts_as_soon_as_it_can_and_again_as_its_events_double(tmp_path):
    with local(tmp_path, trainer := keeping()) as replay:
        replay.serve(market(("A",), 34_000))
        assert history(replay) == [("first", "kept")] + [("follow_up", "kept")] * 3
    assert [job.reach.seqs.stop for job in trainer.jobs] == [4096, 8192, 16_384, 32_768]


def test_a_change_of_regime_triggers_an_adaptation_on_the_new_regime(tmp_path):
    with local(tmp_path) as replay:
        replay.serve(market(("A",), 29_000, regime_change_at=22_000))
        (verdict,) = [
            each
            for each in Requests(replay.daemon.store).verdicts()
            if each.trigger in ("drift", "live_score")
        ][-1:]
    assert 22_000 < verdict.from_seq < 22_000 + 4096 and verdict.outcome in (
        "swapped",
        "withdrawn",
        "reverted",
    )


def test_an_adapter_that_is_clearly_worse_on_live_labels_is_withdrawn(tmp_path):
    with local(tmp_path, swapping(scale=0.6)) as replay:
        replay.serve(market(("A",), 8192))
        assert history(replay)[:2] == [("first", "swapped"), ("live_score", "withdrawn")]
        assert "above the base's" in Requests(replay.daemon.store).verdicts()[-2].reason


def test_no_automation_undoes_a_rollback_until_its_hold_is_over(tmp_path):
    books = market(("A",), 9000, rate=0.1)  # 25 hours
    with local(tmp_path, swapping(), schedule="0 */4 * * *", rollback_hold_hours=6) as replay:
        replay.serve(books[:4200])
        assert ask(replay, "rollback").model == load_model().id
        asked_ns = replay.daemon.clock()
        replay.serve(books[4200:])
        later = [
            each for each in Requests(replay.daemon.store).verdicts() if each.clock_ns > asked_ns
        ]
    assert {(each.outcome, each.clock_ns > asked_ns + 6 * HOUR) for each in later} == {
        ("skipped", False),
        ("swapped", True),
    }


@pytest.mark.parametrize(
    ("policy", "operators"), [({"paused": True}, "swapped"), ({"pinned": ("A",)}, "skipped")]
)
def test_a_pause_stops_automation_and_a_pin_everyone(policy, operators, tmp_path):
    with local(tmp_path, swapping(), schedule="0 */6 * * *") as replay:
        replay.daemon.store.amend(lambda old: replace(old, **policy))
        replay.serve(market(("A",), 5000, rate=0.1))
        assert set(history(replay)) == {("schedule", "skipped")}
        assert ask(replay, "adapt").outcome == operators


def test_without_new_events_there_is_no_new_attempt_and_old_adapters_are_pruned(tmp_path):
    books = market(("A",), 3100)
    with local(tmp_path, swapping(), adapt=False) as replay:
        replay.serve(books[:3000])
        served = []
        for start in range(3000, 3100, 10):
            replay.serve(books[start : start + 10])
            served.append(ask(replay, "adapt").model)
        assert "no new events" in ask(replay, "adapt").reason
        assert {path.stem for path in tmp_path.glob("models/adapter*")} == set(
            served[-KEPT_MODELS:]
        )
        assert [ask(replay, "rollback").model for _ in range(5)] == served[-2:-7:-1]
        assert ask(replay, "rollback").outcome == "failed"


def test_training_that_gives_nan_leaves_serving_as_it_was(tmp_path):
    def answer(job):
        store = Store(job.store)
        adapter = made_up_adapter(store.load(job.base), "A")
        store.save(
            adapter := Model(
                adapter.card, {name: np.nan * each for name, each in adapter.weights.items()}
            )
        )
        return Judgement("swapped", "Made up."), adapter.id

    with local(tmp_path, InlineTrainer(answer), adapt=False) as replay:
        replay.serve(market(("A",), 3000))
        verdict = ask(replay, "adapt")
    assert (verdict.outcome, verdict.model) == (
        "failed",
        load_model().id,
    ) and "not finite" in verdict.reason


def test_the_base_serves_again_when_it_beats_a_stale_adapter(tmp_path):
    answers = iter([swapping()._answer, lambda job: (Judgement("reverted", "Made up."), None)])
    with local(tmp_path, InlineTrainer(lambda job: next(answers)(job))) as replay:
        replay.serve(market(("A",), 8192))
        assert history(replay) == [("first", "swapped"), ("follow_up", "reverted")]
        assert replay.partition.engine.model_ids() == (load_model().id,)


def test_an_exclusion_takes_past_events_out_of_the_scores(tmp_path):
    books = market(("A",), 1000)
    with local(tmp_path) as replay:
        replay.serve(books)
        frozen = Span("A", int(books.ts_ns[100]), int(books.ts_ns[399]))
        replay.daemon.store.amend(lambda policy: replace(policy, excluded=(frozen,)))
        assert daily_scores(replay.daemon.store)[0].confusion[0].sum() == 981 - 300
