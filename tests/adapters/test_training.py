import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from adapters import scores
from adapters.errors import ModelError
from adapters.labels import labels_of
from adapters.model import PACKAGED, Model, Span, merge
from adapters.recipe import ADAPTER, BASE, CNN, DEFAULT_SPEC, PAPER_ADAPTER, PAPER_BASE
from adapters.spec import NO_LABEL, LabelRule, Spec
from adapters.training import fine_tune, predict, train_adapter, train_base
from adapters.training.learn import outputs_at
from adapters.training.network import Network
from adapters.training.samples import Samples
from tests.adapters.books import SMALL, calibration_error, market, quick, small_base


def scored(model, history):
    truth, given = labels_of(history, model.spec.label), predict(model, history)
    known = (truth != NO_LABEL) & ~np.isnan(given[:, 0])
    return truth[known], given[known]


def loss(model, history):
    return scores.log_loss(*scored(model, history))


def test_a_base_learns_and_is_calibrated():
    truth, given = scored(small_base(), market(8_000, seed=1))
    shares = np.bincount(truth) / len(truth)
    assert scores.log_loss(truth, given) < -(shares * np.log(shares)).sum() - 0.1
    assert calibration_error(truth, given) < 0.04


def test_a_base_records_what_it_trained_on_and_reports_progress():
    seen = []
    histories = [market(300, symbol="A"), market(400, symbol="B")]
    base = train_base(histories, SMALL, quick(BASE, 5), 0, lambda *steps: seen.append(steps))
    assert base.card.trained_on == (Span("A", 0, 299 * 10**9), Span("B", 0, 399 * 10**9))
    assert base.card.events == 700 - 2 * (9 + 10)
    assert (seen[0], seen[-1]) == ((0, 5), (5, 5))


def test_the_seed_alone_decides_the_bits():
    first, again, other = (
        train_base([market(500)], SMALL, quick(BASE, 10), seed).id for seed in (1, 1, 2)
    )
    assert first == again != other


def test_lambda_and_the_diagonal_keep_their_bounds():
    base = train_base([market(500)], SMALL, replace(quick(BASE, 30), learning_rate=0.3), 0)
    merged = merge(base, train_adapter(base, [market(500)], quick(ADAPTER, 10), 0))
    for index, steps in ((1, 4), (2, 3)):
        assert 0 <= base.weights[f"{index}.lam"][0] <= 1
        assert (merged.weights[f"{index}.w"].diagonal() == np.float32(1 / steps)).all()


@pytest.mark.slow
@pytest.mark.parametrize("spec", [SMALL, Spec(CNN)], ids=["tabl", "cnn"])
def test_adapting_and_fine_tuning_learn_a_new_market_and_leave_the_base_alone(spec):
    base = small_base(spec)
    before, seen, unseen = base.to_bytes(), market(4_000, 1, push=-1), market(3_000, 2, push=-1)
    adapter, tuned = (
        train_adapter(base, [seen], quick(ADAPTER), 0),
        fine_tune(base, [seen], quick(BASE), 0),
    )
    assert max(loss(merge(base, adapter), unseen), loss(tuned, unseen)) < loss(base, unseen) - 0.2
    assert base.to_bytes() == before
    assert (adapter.card.base, adapter.card.rank, len(tuned.card.trained_on)) == (
        base.id,
        ADAPTER.rank,
        2,
    )


def test_the_papers_recipe_calls_by_class_weights_and_stays_calibrated():
    spec = replace(SMALL, input="book", label=LabelRule("published"))
    history = market(4_000)
    published = np.random.default_rng(0).choice(3, 4_000, p=[0.1, 0.8, 0.1]).astype(np.int8)
    history = dataclasses.replace(history, published=published)
    base = train_base([history], spec, PAPER_BASE, 0)
    adapter = train_adapter(base, [history], quick(PAPER_ADAPTER, 30), 0)
    np.testing.assert_allclose(base.weights["input.mean"], history.levels.mean(0))
    for model in (base, merge(base, adapter)):
        np.testing.assert_allclose(
            np.nanmean(predict(model, history), 0), [0.1, 0.8, 0.1], atol=0.05
        )
        np.testing.assert_allclose(model.weights["call"], [10 / 3, 10 / 24, 10 / 3], rtol=0.15)
    assert [name for name in adapter.weights if name.endswith(":delta")] == ["call:delta"]


def test_no_window_crosses_a_run():
    history = dataclasses.replace(market(60), fresh=np.isin(np.arange(60), [0, 30, 35]))
    missing = np.flatnonzero(np.isnan(predict(small_base(), history)[:, 0]))
    assert missing.tolist() == [*range(9), *range(30, 44)]


@pytest.mark.parametrize(
    "histories", [[], [market(100)], [market(100)[:0]]], ids=["none", "short", "empty"]
)
def test_too_little_data_is_an_error(histories):
    with pytest.raises(ModelError, match="too little data"):
        train_base(histories, SMALL, BASE, 0)


def test_published_labels_must_be_there():
    with pytest.raises(ModelError, match="published labels"):
        train_base([market(500)], replace(SMALL, label=LabelRule("published")), BASE, 0)


def test_divergence_is_an_error():
    with pytest.raises(ModelError, match="NaN"):
        train_base([market(500)], SMALL, replace(quick(BASE), learning_rate=1e20), 0)


def test_the_packaged_base_is_of_the_default_kind_and_forecasts_an_unseen_market():
    base = Model.from_bytes(PACKAGED.read_bytes())
    truth, given = scored(base, market(5_000))
    assert base.spec == DEFAULT_SPEC
    assert scores.mcc(scores.confusion(truth, scores.calls(given, base.weights["call"]))) > 0.1


def test_the_packaged_base_names_its_data_and_has_not_seen_day_10():
    card = Model.from_bytes(PACKAGED.read_bytes()).card
    names = [name.split(",")[0].split()[0] for name in card.data]
    assert names == ["FI-2010", "Binance", "Four", "NEXO", "Gemini"]
    stocks = [span for span in card.trained_on if span.symbol.startswith("stock")]
    assert len(stocks) == 5
    assert max(span.last_ns for span in stocks) < np.datetime64("2010-06-10", "ns").astype(int)


@pytest.mark.parametrize(
    ("samplings", "recorded"), [(["100ms", "100ms"], "100ms"), (["100ms", "all"], None)]
)
def test_a_model_records_the_sampling_that_all_its_histories_share(samplings, recorded):
    histories = [dataclasses.replace(market(300), sample=sampling) for sampling in samplings]
    base = train_base(histories, SMALL, quick(BASE, 2), 0)
    adapter = train_adapter(base, histories, quick(ADAPTER, 2), 0)
    assert Model.from_bytes(base.to_bytes()).card.sample == adapter.card.sample == recorded


def head_r2(model, history):
    """That of the raw head for 1 s."""
    samples = Samples.of(model, [history])
    heads = outputs_at(Network(model), samples.inputs, samples.ends)[:, 4]
    moves = samples.moves[samples.ends, 1]
    return 1 - np.nansum((moves - heads) ** 2) / np.nansum(moves**2)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [DEFAULT_SPEC.layers, SMALL.layers], ids=["compiled", "torch"])
def test_heads_learn_from_trades_and_still_work_without_them(layers):
    spec = replace(DEFAULT_SPEC, layers=layers)
    base = train_base([market(12_000, trades=True)], spec, quick(BASE, 400), 0)
    without = head_r2(base, market(6_000, seed=1))
    assert without > 0.05
    assert head_r2(base, market(6_000, seed=1, trades=True)) > without + 0.05


@pytest.mark.slow
def test_the_default_network_adapts_without_torch():
    code = (
        "import sys, adapters.gate, adapters.recipe;"
        "assert not {'torch', 'numba'} & set(sys.modules);"
        "import streamer, streamer.adapt.jobs, tests.adapters.books as books;"
        "history = books.market(4_000, trades=True);"
        "job = (streamer.load_model(), None, history, 0, adapters.recipe.ADAPTER, 0);"
        "assert adapters.training.adapt(*job)[0].outcome != 'skipped';"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
