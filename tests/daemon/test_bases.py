"""Which bases a store takes, and what happens when one replaces another."""

import threading

import numpy as np
import pytest
from msgspec.structs import replace

from adapters.errors import ModelError
from adapters.model import Model, Span
from adapters.spec import Layer, Spec
from streamer import Forecaster, load_model
from streamer.adapt import bases
from streamer.daemon import rebasing
from streamer.errors import StreamerError
from streamer.store.snapshots import stored_symbols
from streamer.store.store import Store
from tests.api.ticks import feed
from tests.daemon.test_commits import tick_until
from tests.local import ask, live, local, submit, swapping
from tests.markets import market, random_model, stored


def changed(name, change):
    base = load_model()
    weights = dict(base.weights)
    weights[name] = change(weights.pop(name, None))
    return Model(base.card, {name: each for name, each in weights.items() if each is not None})


def with_card(**fields):
    base = load_model()
    return Model(replace(base.card, **fields), base.weights)


def saved_model(model, path):
    path.write_bytes(model.to_bytes())
    return path


UNSOUND = {
    "lacks the tensor 1.w2": lambda: changed("1.w2", lambda _: None),
    "lacks the tensor call": lambda: changed("call", lambda _: None),
    "no place for the tensor": lambda: changed("9.w1", lambda _: np.ones(3, np.float32)),
    "0.w1 is": lambda: changed("0.w1", lambda weight: weight[:, :20]),
    "float64": lambda: changed("0.w1", lambda weight: weight.astype(np.float64)),
    "0.bias has weights that are not finite": lambda: changed("0.bias", lambda bias: bias * np.nan),
    "not above zero": lambda: changed("call", lambda weight: -weight),
    "predicts values that are not finite": lambda: changed("0.bias", lambda bias: bias * 0 + 3e38),
    "must end in 3 features": lambda: with_card(spec=Spec((Layer("bl", 4, 1),))),
    "do not make a network": lambda: with_card(spec=Spec(())),
    "is an adapter": lambda: with_card(base="base-0"),
}


@pytest.mark.parametrize("cause", UNSOUND)
def test_a_base_that_cannot_serve_is_never_stored(cause, tmp_path):
    model = UNSOUND[cause]()
    path = saved_model(model, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=cause), local(tmp_path / "store", base=path):
        pass
    with local(tmp_path / "store") as replay, pytest.raises(ModelError, match=cause):
        bases.install(replay.daemon.store, model)
    assert Store.existing(tmp_path / "store").model_ids() == [load_model().id]


def test_a_base_serves_only_the_sampling_that_it_was_trained_on(tmp_path):
    sampled = with_card(sample="1s")
    path = saved_model(sampled, tmp_path / "model.safetensors")
    cause = "trained with the setting sample at 1s, so it cannot serve all"
    with pytest.raises(StreamerError, match=cause), local(tmp_path / "a", base=path, sample="all"):
        pass
    with local(tmp_path / "a") as replay, pytest.raises(StreamerError, match=cause):
        bases.install(replay.daemon.store, sampled)
    for name, sample in (("b", None), ("c", "1000ms")):
        with local(tmp_path / name, base=path, sample=sample) as replay:
            assert replay.daemon.policy.sample == "1s"


def test_other_horizons_need_no_training_and_are_then_the_stores(tmp_path):
    with local(tmp_path, horizons="2s,250ms") as replay:
        replay.serve(market(("A",), 50))
    fields = stored(tmp_path, "predictions").column_names[-5:-3]
    assert fields == ["expected_bps_250ms", "expected_bps_2s"]
    with local(tmp_path) as replay:
        assert bases.packaged(replay.daemon.store).id == replay.daemon.base.id
    with pytest.raises(StreamerError, match="horizons asks for 1s"), local(tmp_path, horizons="1s"):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("replayed_first", [False, True])
def test_the_packaged_base_replaces_one_without_horizons_and_adapts_from_the_journal(
    replayed_first, tmp_path
):
    old = saved_model(random_model(Spec()), tmp_path / "old.safetensors")
    path = tmp_path / "store"
    books = market(("A",), 3400)
    with local(path, swapping(), base=old, adapt=False) as replay:
        replay.serve(books[:3100])
        ask(replay, "adapt")
    with live(path, trainer := swapping()) as run:
        store = run.daemon.store
        if not replayed_first:
            run.serve(books[3100:3200])
            run.settle()
            assert {row["expected_bps_1s"] for row in run.sent()} == {None}
        bases.install(store, bases.packaged(store))
        run.serve(books[3100:3200] if replayed_first else books[:0])
        run.settle()
        run.daemon.automation.ask_early(run.partition())
        run.settle()
        run.serve(books[3200:])
        run.release()
    (job,) = trainer.jobs
    assert (job.base, job.lookback.seqs) == (load_model().id, range(3200))
    assert [row["seq"] for row in run.sent()] == list(range(3100, 3400))
    assert store.load(run.sent()[-1]["model"]).card.base == load_model().id
    assert np.isfinite(run.sent()[-1]["expected_bps_1s"])


def twin_of_the_packaged_base(*trained_on):
    """The same weights under another id."""
    return with_card(trained_on=(Span("other", 0, 0), *trained_on))


def expected_at_5s(path, first_seq):
    return stored(path, "predictions")["expected_bps_5s"].to_numpy()[first_seq - 9 :]


@pytest.mark.slow
def test_a_new_base_is_warmed_on_the_journal_but_not_on_what_it_has_trained_on(tmp_path):
    rows = market(("A",), 22_000, trades=True, regime_change_at=0)
    change = np.flatnonzero(~rows.is_trade)[20_000]
    trained = Span("A", 0, int(rows.ts_ns[change]))
    new_bases = {
        "kept": None,
        "warm": twin_of_the_packaged_base(),
        "cold": twin_of_the_packaged_base(trained),
    }
    for name, base in new_bases.items():
        with local(tmp_path / name, adapt=False) as replay:
            replay.serve(rows[:change])
            if base:
                bases.install(replay.daemon.store, base)
                replay.daemon.work()
            replay.serve(rows[change:])
    kept, warm, cold = (expected_at_5s(tmp_path / name, 20_000) for name in new_bases)
    assert np.std(warm - kept) < 0.1 * np.std(kept) < np.std(cold - kept)
    qualities = [
        stored(tmp_path / name, "predictions")["quality"][20_000].as_py() for name in new_bases
    ]
    assert qualities == ["ok", "ok", "warming_up"]


def test_the_old_base_serves_on_while_the_new_one_is_warmed(tmp_path, monkeypatch):
    rows = market(("A",), 300)
    has_begun, may_end = threading.Event(), threading.Event()
    warm = rebasing._warm
    monkeypatch.setattr(
        rebasing, "_warm", lambda *given: (has_begun.set(), may_end.wait(60), warm(*given))
    )
    new = twin_of_the_packaged_base()
    with live(tmp_path, adapt=False) as run:
        run.serve(rows[:100])
        run.daemon.start_background()
        bases.install(run.daemon.store, new)
        tick_until(run, has_begun.is_set)
        run.serve(rows[100:200])
        submit(run.daemon, "rollback")  # requests are answered meanwhile too
        tick_until(run, lambda: run.daemon.meter.verdicts)
        assert (run.sent()[-1]["seq"], run.daemon.base.id) == (199, load_model().id)
        with Forecaster.follow(tmp_path) as forecaster:
            assert feed(forecaster, rows[:10])[0]["model"] == load_model().id
        may_end.set()
        tick_until(
            run, lambda: run.daemon.base.id == new.id and not run.partition().committer.writing
        )
        run.serve(rows[200:])
    assert [row["model"] for row in run.sent()] == [load_model().id] * 191 + [new.id] * 100


@pytest.mark.slow
@pytest.mark.parametrize("is_damaged", [False, True])
def test_going_back_to_an_earlier_base_brings_back_its_adapters(is_damaged, tmp_path):
    rows = market(("A",), 3400)
    with local(tmp_path, swapping(), adapt=False) as replay:
        store = replay.daemon.store
        replay.serve(rows[:3100])
        adapter = ask(replay, "adapt").model
        bases.install(store, twin_of_the_packaged_base())
        replay.serve(rows[3100:3200])
    assert adapter in stored_symbols(store)["A"].models  # so it does not expire
    if is_damaged:
        (tmp_path / "models" / f"{adapter}.safetensors").write_bytes(b"rot")
    for part in (rows[3200:3300], rows[3300:]):
        with local(tmp_path, adapt=False) as replay:
            bases.install(replay.daemon.store, load_model())
            replay.serve(part)
    serving = load_model().id if is_damaged else adapter
    assert stored(tmp_path, "predictions")["model"].to_pylist()[-200:] == [serving] * 200
    with local(tmp_path, adapt=False) as replay:
        assert ask(replay, "rollback").model == load_model().id
