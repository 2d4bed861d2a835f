"""Forecasts are never wild, and say when not to lean on them."""

from itertools import groupby

import numpy as np
import pytest

from adapters.conditions import NEW_NORMAL_NS, marks_of
from adapters.history import History, Trades
from adapters.training import predict
from adapters.training.samples import Samples
from benchmarks.forecasts import markets
from streamer import load_model
from streamer.engine import records
from tests import upheavals
from tests.engine.runs import run
from tests.markets import cut, engine, made_up_adapter, market
from tests.shared_data import data
from tests.upheavals import MINUTE, SECOND, disturbed, forecasts_of

ODD = (upheavals.stub_bid, upheavals.distant_bids, upheavals.distant_asks)
UPHEAVALS = (*ODD, upheavals.price_near_zero, upheavals.wrong_currency, upheavals.gap)


def minutes_of_market(minutes, rate=5, seed=0):
    return market(("A",), int(60 * minutes * rate), rate=rate, seed=seed, trades=True)


def at(rows, minutes):
    return int(rows.ts_ns[0] + minutes * MINUTE)


@pytest.mark.parametrize("seed", range(42))
def test_after_any_upheaval_forecasts_are_tame_at_once_and_themselves_in_five_minutes(seed):
    random = np.random.default_rng(seed)
    upheaval = (*UPHEAVALS, upheavals.storm)[seed % 7]
    rows = minutes_of_market(70, rate=np.exp(random.uniform(0, 2.5)), seed=seed)
    start_ns = at(rows, random.uniform(20, 30))
    longest = 6 if upheaval is upheavals.storm else 25
    end_ns = start_ns + int(np.exp(random.uniform(np.log(2 * SECOND), np.log(longest * MINUTE))))
    got = forecasts_of(engine(), disturbed(rows, upheaval, start_ns, end_ns))
    assert np.isfinite(got[1]).all() and np.isfinite(got[2]).all() and (got[2] > 0).all()

    clean = forecasts_of(engine(), rows)
    largest, correlation, size, width = upheavals.recovery(clean, got, end_ns, [1, 2])
    # That a storm is over shows only after some calm books.
    assert upheaval is upheavals.storm or largest.max() < 2
    assert correlation.min() > 0.9
    assert (size > 2 / 3).all() and (size < 1.5).all()
    # A storm too brief to count as an upheaval is rightly remembered by the width.
    assert (width > 0.8).all() and (width < (2 if upheaval is upheavals.storm else 1.25)).all()


@pytest.mark.parametrize("seed", range(12))
def test_any_books_at_all_give_finite_forecasts_and_widths_above_zero(seed):
    random = np.random.default_rng(seed)
    rows = minutes_of_market(10, seed=seed)
    for upheaval in random.choice([*UPHEAVALS, upheavals.storm], 6):
        start_ns = rows.ts_ns[random.integers(len(rows) - 50)]
        if upheaval is not upheavals.storm or np.nanmin(rows.levels[:, 2]) > 50:
            rows = disturbed(rows, upheaval, start_ns, start_ns + 20 * SECOND)
    rows.levels[:, ::2] *= 10.0 ** random.integers(-15, 15)
    frozen = slice(*np.sort(random.integers(len(rows), size=2)))
    rows.levels[frozen] = np.where(
        rows.is_trade[frozen, None], np.nan, rows.levels[~rows.is_trade][0]
    )
    _, expected, sigmas = forecasts_of(engine(), rows)
    assert np.isfinite(expected).all() and np.isfinite(sigmas).all() and (sigmas > 0).all()


def history_of(step):
    events = step.events
    trades = Trades(step.trades.seq, step.trades.ts_ns, step.trades.trade)
    return History("A", events.ts_ns, events.seq == events.run, events.levels, trades=trades)


@pytest.mark.parametrize("seconds", [1, 30])
def test_nothing_depends_on_where_the_quotes_of_odd_books_lie(seconds):
    """So neither the scales, the blend, the live scores, training nor the gate learn from them."""
    rows = minutes_of_market(10)
    start_ns = at(rows, 5)
    found = []
    for upheaval in ODD:
        served = engine()
        served.swap("A", made_up_adapter(served.base, "A"))
        step = run(served, disturbed(rows, upheaval, start_ns, start_ns + seconds * SECOND))
        samples = Samples.of(served.base, [history_of(step)])
        is_later = step.events.ts_ns >= start_ns + seconds * SECOND
        readings = served.readings()
        learnt = (samples.inputs, samples.labels, samples.moves, samples.ends)
        found.append((step.forecasts[is_later], readings.r2, readings.log_loss, *learnt))
    np.testing.assert_equal(found[0], found[1])
    np.testing.assert_equal(found[0], found[2])


def test_an_odd_book_forecasts_nothing_and_no_label_that_it_touches_is_scored():
    rows = minutes_of_market(5)
    rows = disturbed(rows, upheavals.distant_bids, at(rows, 3), at(rows, 3.5))
    step = run(engine(), rows)
    predictions = records.predictions(step).drop_columns("ts").to_pylist()
    odd = [each for each in predictions if each["quality"] == "odd_book"]
    assert [each["seq"] for each in odd] == [
        each["seq"] for each in predictions if each["bid"] < 0.95 * each["ask"]
    ]
    assert {(each["expected_bps_5s"], each["direction"]) for each in odd} == {(0, "flat")}
    assert min(each["sigma_bps_100ms"] for each in odd) > 400  # half the spread
    outcomes = records.outcomes(step)
    unscored = outcomes["seq"].to_numpy()[~outcomes["scored"].to_numpy()].tolist()
    assert unscored == [*range(odd[0]["seq"] - 10, odd[-1]["seq"] + 1)]


@pytest.mark.parametrize("upheaval", [*UPHEAVALS, upheavals.storm])
def test_serving_and_training_see_the_same_inputs_however_the_stream_is_cut(upheaval):
    rows = minutes_of_market(12)
    rows = disturbed(rows, upheaval, at(rows, 3), at(rows, 9))
    step = run(engine(), *cut(rows, 0, 200))
    np.testing.assert_array_equal(step.forecasts[9:], run(engine(), rows).forecasts[9:])
    wanted = predict(load_model(), history_of(step))
    np.testing.assert_allclose(step.forecasts[9:, :3], wanted[9:], atol=1e-5)


def qualities(rows):
    """Each quality in turn, with the second at which it began."""
    table = records.predictions(run(engine(), rows))
    seconds = (table["ts"].cast("int64").to_numpy() - rows.ts_ns[0]) // SECOND
    pairs = groupby(zip(table["quality"].to_pylist(), seconds, strict=True), lambda pair: pair[0])
    return [next(group) for _, group in pairs]


@pytest.mark.parametrize(
    ("upheaval", "minutes", "wanted"),
    [
        (upheavals.stub_bid, 0.02, [("odd_book", 600), ("ok", 601)]),
        (upheavals.stub_bid, 0.5, [("odd_book", 600), ("after_gap", 630), ("ok", 640)]),
        (upheavals.gap, 0.5, []),
        (upheavals.gap, 20, [("after_gap", 1800), ("ok", 1810)]),
        (upheavals.gap, 40, [("after_gap", 3001), ("ok", 3010)]),
    ],
)
def test_quality_says_when_not_to_lean_on_a_prediction(upheaval, minutes, wanted):
    rows = minutes_of_market(55)
    got = qualities(disturbed(rows, upheaval, at(rows, 10), at(rows, 10 + minutes)))
    wanted = [("warming_up", 1), ("ok", 202), *wanted]
    assert [name for name, _ in got] == [name for name, _ in wanted]
    assert [second for _, second in got] == pytest.approx([second for _, second in wanted], abs=2)


def test_a_wide_spread_that_lasts_becomes_the_new_normal():
    rows = minutes_of_market(100)
    got = qualities(disturbed(rows, upheavals.distant_asks, at(rows, 10), at(rows, 100)))
    names, seconds = zip(*got[2:], strict=True)
    assert names == ("odd_book", "after_gap", "warming_up", "ok")
    assert seconds[1] - seconds[0] == pytest.approx(NEW_NORMAL_NS / SECOND, abs=1)


def test_trades_that_have_stopped_lower_the_quality():
    rows = minutes_of_market(15)
    rows = rows[~(rows.is_trade & (rows.ts_ns > at(rows, 10)))]
    assert [name for name, _ in qualities(rows)] == ["warming_up", "ok", "trades_stopped"]


def test_a_real_day_with_a_wide_open_is_left_as_it_is():
    """So bases that were trained before books were judged give the probabilities that they did."""
    data("markets")
    (history,) = markets.histories(markets.files_of("lobster_AMZN"))
    assert not marks_of(history, load_model().spec)[1:].any()
