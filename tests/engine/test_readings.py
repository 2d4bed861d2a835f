import numpy as np
import pytest

from adapters.blend import WEIGHT
from adapters.compiling import compiled
from adapters.model import Model
from adapters.serving.scoreboard import SERVED
from adapters.serving.watch import BLOCKS, RECENT_BLOCKS, WATCH, add_block
from replay.market.books import concat
from replay.market.hours import Market
from streamer.engine import records
from tests.engine.runs import adapted_engine, base, run
from tests.markets import SECOND, engine, ladder, made_up_adapter, market


def scored_moves(readings):
    """(slots, horizons) the events whose moves have been scored since the scores began."""
    moves = readings._fields["move_scores"]
    return np.asarray(moves["matured"] + moves["block"][:, :, SERVED, WEIGHT], np.int64)


def test_a_swap_starts_the_recent_scores_anew_without_the_earlier_models_forecasts():
    books = market(("A",), 2000, rate=10)
    served = engine(base())
    run(served, books[:1000])
    adapter = made_up_adapter(base(), "A")
    served.swap("A", adapter)
    readings = served.readings().copy()
    assert readings.latest([0])[0].model == base().id
    assert np.isnan(readings.log_loss).all() and np.isnan(readings.r2).all()
    run(served, books[1000:1250])  # 25 s
    later = served.readings()
    assert later.latest([0])[0].model == adapter.id
    assert (later.recent_labels[0], later.scored[0]) == (240, 1231)
    assert later.horizons == ["100ms", "1s", "5s", "30s"]
    assert scored_moves(later)[0].tolist() == pytest.approx([248, 240, 200, 0], abs=8)
    assert scored_moves(later)[0, 3] == scored_moves(readings).sum() == 0


@pytest.mark.parametrize(
    ("rate", "seconds", "shown"),
    [
        (200, 15, ["100ms"]),
        (200, 45, ["100ms", "1s"]),
        (20, 500, ["100ms", "1s", "5s"]),
        (20, 700, ["100ms", "1s", "5s", "30s"]),
        (0.2, 700, []),
    ],
)
def test_live_scores_of_moves_wait_for_enough_events_and_enough_horizons(rate, seconds, shown):
    served = engine(base())
    run(served, market(("A",), int(rate * seconds), rate=rate))
    readings = served.readings()
    for figures in (readings.r2[0, :, 0], readings.error_sigmas[0], readings.width_gain[0]):
        assert np.array(readings.horizons)[np.isfinite(figures)].tolist() == shown


def test_live_scores_of_moves_are_those_of_the_predictions_and_of_the_base_alone():
    books = market(("B",), 6000, rate=5, trades=True)
    served = adapted_engine()
    alone = engine(base())
    for each in (served, alone):  # until the blend has found out that these models are random
        run(each, books[:1500])
        each.restart_scores("B")
    table = records.predictions(run(served, books[1500:]))
    run(alone, books[1500:])
    ts_ns = table["ts"].cast("int64").to_numpy()
    mid = (table["bid"].to_numpy() + table["ask"].to_numpy()) / 2
    move = 1e4 * (mid[ts_ns.searchsorted(ts_ns + SECOND, "right") - 1] / mid - 1)
    error = move - table["expected_bps_1s"].to_numpy()
    readings = served.readings()
    faded = 0.98 ** (np.arange(len(move))[::-1] / 200)
    r2 = 1 - (faded @ error**2) / (faded @ move**2)
    assert readings.r2[0, 1, 0] == pytest.approx(r2, abs=0.015)
    assert readings.r2[0, :, 1] == pytest.approx(alone.readings().r2[0, :, 0], abs=0.002)
    assert readings.r2[0, 1, 0] != readings.r2[0, 1, 1]
    sigma = table["sigma_bps_1s"].to_numpy()
    assert readings.error_sigmas[0, 1] == pytest.approx(
        np.sqrt(np.mean((error / sigma) ** 2)), 0.04
    )
    width = np.hypot(sigma, move - error)
    gain = np.log(np.mean(abs(move)) / np.mean(abs(move) / width)) - np.mean(np.log(width))
    assert readings.width_gain[0, 1] == pytest.approx(gain, abs=0.015)


@pytest.mark.parametrize(("break_seconds", "matured"), [(3600, 120), (600, 120), (60, 62 + 69)])
def test_no_outcome_reaches_across_a_pause_a_gap_or_a_close(break_seconds, matured):
    before = 400  # seconds from START to 22:20 UTC
    seconds = np.append(np.arange(before - 100, before), np.arange(100) + before + break_seconds)
    served = engine(base())
    if break_seconds == 60:
        served.markets = [Market(hours="09:00-22:20,22:21-24:00")]
        seconds[99] = before  # so that the break is not long enough for a gap
    run(served, ladder(100 + np.arange(200) % 2 * 0.01, seconds))
    # At 30 s, the events 9 to 68 of a run mature within it. A short close ends no run, so the
    # events 69 and 70 mature after it, and the second session needs no new window.
    assert scored_moves(served.readings())[0, 3] == pytest.approx(matured, abs=4)


def test_an_adapter_that_spoils_only_one_horizon_is_worse_than_its_base():
    last = f"{len(base().spec.layers) - 1}.bias"
    delta = np.zeros_like(base().weights[last])
    delta[4] = 3  # the head for 1 s
    served = engine(base())
    served.swap("A", Model(made_up_adapter(base(), "A").card, {f"{last}:delta": delta}))
    served.swap("B", Model(made_up_adapter(base(), "B").card, {f"{last}:delta": 0 * delta}))
    run(served, market(("A", "B"), 4000, rate=10))
    readings = served.readings()
    assert (readings.worse_than_base > 0).tolist() == [True, False]
    assert "squared error on moves over 1s" in readings.why_worse(0)


def test_trades_that_stop_are_noticed_and_so_is_their_return():
    books = market(("A",), 3000, rate=10, trades=True)
    served = engine(base())
    stopped = []
    for part in (books[:1000], books[1000:3000][~books.is_trade[1000:3000]], books[3000:]):
        run(served, part)
        stopped.append(bool(served.readings().trades_stopped[0]))
    assert stopped == [False, True, False]


@pytest.mark.parametrize(
    ("late_ms", "error"),
    # Within 800 ms, this market often runs out of one price twice.
    [(0, 0), (50, 0.1), (-50, 0.1), (800, 0.5), (-800, 0.1)],
)
def test_the_offset_between_the_clocks_of_books_and_trades_is_measured(late_ms, error):
    books = market(("A",), 20_000, trades=True)
    books.ts_ns[~books.is_trade] += late_ms * 10**6
    served = engine(base())
    run(served, books[books.ts_ns.argsort(kind="stable")])
    readings = served.readings()
    assert readings.clock_offset_ms[0] == pytest.approx(late_ms, rel=error)
    assert readings.clock_is_off[0] == bool(late_ms)


@pytest.mark.parametrize("late_ms", [0, 100])
def test_sampled_books_are_no_offset_but_books_that_lag_by_one_sample_are(late_ms):
    rows = market(("A",), 30_000, trades=True)
    books = rows[~rows.is_trade]
    sample_ns = (books.ts_ns // 10**8 + 1) * 10**8
    books.ts_ns = sample_ns + late_ms * 10**6
    rows = concat([rows[rows.is_trade], books[np.diff(sample_ns, append=0) != 0]])
    served = engine(base())
    run(served, rows[rows.ts_ns.argsort(kind="stable")])
    assert served.readings().clock_offset_ms[0] == pytest.approx(late_ms, rel=0.15)


def test_without_trades_no_offset_is_claimed():
    served = engine(base())
    run(served, market(("A",), 2000))
    readings = served.readings()
    assert np.isnan(readings.clock_offset_ms[0])
    assert not (readings.clock_is_off[0] or readings.trades_stopped[0])


@compiled
def watched(watches, figures):
    for symbol in range(len(figures)):
        for block in figures[symbol]:
            add_block(watches[symbol], block[0], block[1], 200.0)
    return watches


def watch(figures):
    return watched(np.zeros(len(figures), WATCH), np.ascontiguousarray(figures))


def noise(seed):
    """(symbols, blocks, 2) gains and skills."""
    return np.random.default_rng(seed).normal(0, 0.08, (2000, BLOCKS, 2))


def test_noise_is_neither_drift_nor_a_bad_adapter():
    assert np.count_nonzero(watch(noise(0))["fall"]) <= 1
    assert np.count_nonzero(watch(noise(0))["shortfall"]) <= 1


def test_a_lasting_fall_is_drift_but_one_wild_block_is_not():
    lasting = noise(1)
    lasting[:, -RECENT_BLOCKS:, 1] -= 0.5
    wild = noise(1)
    wild[:, -1, 1] -= 4
    assert watch(lasting)["fall"].all()
    assert not watch(wild)["fall"].any()


def test_an_adapter_is_judged_only_on_enough_blocks_of_its_own():
    figures = noise(2)
    figures[:, :, 0] -= 0.2
    assert watch(figures)["shortfall"] == pytest.approx(0.2, abs=0.06)
    assert not watch(figures[:, :6])["shortfall"].any()
