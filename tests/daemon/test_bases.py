"""Which bases a store takes, and what happens when one replaces another."""

import numpy as np
import pytest
from msgspec.structs import replace

from adapters.errors import ModelError
from adapters.model import Model
from adapters.spec import Layer, Spec
from streamer import load_model
from streamer.adapt import bases
from streamer.errors import StreamerError
from streamer.store.store import Store
from tests.local import ask, live, local, swapping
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
    "does not end in 3 features": lambda: with_card(spec=Spec((Layer("bl", 4, 1),))),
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
