import dataclasses

import numpy as np
import pytest

from adapters import baselines, inputs, numerics, targets
from adapters.conditions import marks_of
from adapters.context import TRADE_COLUMNS, Context
from adapters.history import History, Trades
from adapters.model import Card, Model
from adapters.recipe import DEFAULT_SPEC
from adapters.spec import Spec, parse_horizons
from tests.adapters.books import market
from tests.markets import move_scales

BASE = Model(Card(DEFAULT_SPEC), {})
SECOND = 10**9


def of(history):
    return inputs.inputs_of(BASE, history)


def bursty(events, seed):
    """Its gaps run from none to minutes, and a few events open a run."""
    random = np.random.default_rng(seed)
    gaps = random.lognormal(18, 3, events) * (random.random(events) < 0.9)
    fresh = (random.random(events) < 0.005) | (np.arange(events) == 0)
    history = market(events, seed, trades=True)
    return dataclasses.replace(history, ts_ns=gaps.cumsum().astype(np.int64), fresh=fresh)


def with_trades(history, **changes):
    return dataclasses.replace(history, trades=dataclasses.replace(history.trades, **changes))


def spliced(past, future, cut):
    """The events of `past` before `cut`, then those of `future`, each with its trades."""
    early = past.trades.among(0, cut)
    late = future.trades.among(cut, len(future))
    trades = Trades(
        np.r_[early.before, late.before + cut],
        np.r_[early.ts_ns, late.ts_ns],
        np.r_[early.values, late.values],
    )
    later_ns = future.ts_ns[cut:] - future.ts_ns[cut - 1] + past.ts_ns[cut - 1]
    return History(
        past.symbol,
        np.r_[past.ts_ns[:cut], later_ns],
        np.r_[past.fresh[:cut], future.fresh[cut:]],
        np.r_[past.levels[:cut], future.levels[cut:]],
        trades=trades,
    )


def all_that_is_causal(history):
    stream = (history.ts_ns, history.fresh, history.mids, DEFAULT_SPEC.horizons_ns)
    desk = baselines.desk_inputs(baselines.new_state(), history.fresh, history.levels)
    return np.hstack([of(history), move_scales(*stream), desk])


@pytest.mark.parametrize("seed", range(20))
def test_no_later_book_or_trade_changes_an_input_or_a_running_size(seed):
    history = bursty(400, seed)
    cut = np.random.default_rng(seed).integers(1, 390)
    one = all_that_is_causal(history)
    other = all_that_is_causal(spliced(history, bursty(400, seed + 100), cut))
    assert np.array_equal(one[:cut], other[:cut])
    assert not np.array_equal(one[cut], other[cut])


@pytest.mark.parametrize("seed", range(5))
def test_a_move_goes_to_the_mid_that_stands_a_horizon_later_in_the_same_run(seed):
    history = bursty(300, seed)
    horizons = parse_horizons("100ms,5s")
    run = history.fresh.cumsum()
    wanted = np.full((300, 2), np.nan)
    for event, column in np.ndindex(wanted.shape):
        due = history.ts_ns <= history.ts_ns[event] + horizons[column].ns
        if (~due & (run == run[event])).any():
            wanted[event, column] = 1e4 * (history.mids[due][-1] / history.mids[event] - 1)
    horizons_ns = np.array([horizon.ns for horizon in horizons])
    moves = targets.moves_bps(history.ts_ns, history.fresh, history.mids, horizons_ns)
    np.testing.assert_array_equal(moves, wanted)


def test_a_book_at_the_very_end_of_a_horizon_counts():
    ts_ns = SECOND * np.array([0, 1, 1, 2])
    mids = np.array([100.0, 101, 102, 103])
    moves = targets.moves_bps(ts_ns, np.arange(4) == 0, mids, np.array([SECOND]))
    np.testing.assert_allclose(moves[:, 0], [200, np.nan, np.nan, np.nan])


def targets_at(history, horizons, units_bps):
    spec = Spec(horizons=parse_horizons(horizons))
    return targets.targets_of(history, spec, marks_of(history, spec), units_bps)[:2]


@pytest.mark.parametrize("step_bps", [0.01, 30])
def test_scaled_moves_of_a_random_walk_have_a_size_near_one(step_bps):
    mids = np.exp(1e-4 * step_bps * np.random.default_rng(0).normal(size=20_000).cumsum())
    levels = np.tile(mids[:, None], 40)
    history = History("A", SECOND // 10 * np.arange(20_000), np.arange(20_000) == 0, levels)
    units_bps = np.full(20_000, step_bps)
    scaled, worths = targets_at(history, "1s,5s", units_bps)
    np.testing.assert_allclose(np.nanstd(scaled, 0), 1, atol=0.12)
    np.testing.assert_allclose(np.median(worths, 0), [10**-0.5, 50**-0.5], rtol=0.12)


def test_where_moves_are_rare_one_step_of_the_mid_is_not_clipped():
    mids = 100 + 0.01 * (np.arange(20_000) // 500)
    levels = np.tile(mids[:, None], 40)
    history = History("A", SECOND // 10 * np.arange(20_000), np.arange(20_000) == 0, levels)
    scaled, worths = targets_at(history, "100ms", np.zeros(20_000))
    assert 1 < np.nanmax(scaled) < targets.CLIP
    assert (worths == 1).all()


def test_size_that_leaves_a_best_queue_is_cancelled_unless_a_trade_took_it():
    levels = np.array([[101.0 + level, 5, 100 - level, 5] for level in range(10)]).ravel()
    levels = np.tile(levels, (4, 1))
    levels[3, 1] = 2
    books = ("A", SECOND * np.arange(4), np.arange(4) == 0, levels)

    def cancelled(side):
        trades = Trades(np.array([3]), np.array([0]), np.array([[100.5, 3, side]]))
        return of(History(*books, trades=trades))[3, Context.CANCELLED_1S]

    assert cancelled(side=1) == 0
    assert cancelled(side=-1) > 1


def test_the_rough_logarithm_rises_and_is_near_the_real_one():
    values = np.geomspace(1e-6, 1e6, 1_000)
    rough = np.array([numerics.rough_log(value) for value in values])
    assert (np.diff(rough) > 0).all()
    np.testing.assert_allclose(rough, np.log(values), atol=0.06)


def test_the_window_is_the_same_with_and_without_a_context():
    history = bursty(300, 0)
    assert np.array_equal(of(history)[:, :40], inputs.inputs_of(Model(Card(Spec()), {}), history))


def test_swapping_buyers_and_sellers_mirrors_the_context():
    history = bursty(500, 0)
    levels = history.levels.reshape(-1, 10, 4)[..., [2, 3, 0, 1]].reshape(-1, 40)
    levels[:, ::2] = 60 - levels[:, ::2]
    values = history.trades.values * [-1, 1, -1] + [60, 0, 0]
    mirrored = with_trades(dataclasses.replace(history, levels=levels), values=values)
    np.testing.assert_allclose(
        of(mirrored)[:, 40:], (of(history) * inputs.MIRROR)[:, 40:], atol=1e-4
    )
    assert of(history)[:, 40:].std(0).min() > 0.05


def test_currency_and_lot_do_not_matter():
    history = bursty(500, 0)
    scaled = dataclasses.replace(history, levels=history.levels * np.tile([1e-5, 1e6], 20))
    scaled = with_trades(scaled, values=history.trades.values * [1e-5, 1e6, 1])
    np.testing.assert_allclose(of(scaled), of(history), atol=1e-4)


def test_a_missing_side_is_inferred_from_the_book_and_a_trades_stamp_is_not_read():
    history = market(300, trades=True)
    bare = with_trades(
        history, values=history.trades.values * [1, 1, 0], ts_ns=-history.trades.ts_ns
    )
    assert np.array_equal(of(bare), of(history))


def test_once_trades_have_stopped_the_inputs_are_those_of_a_feed_without_any():
    history = market(600, trades=True)
    stopped = of(dataclasses.replace(history, trades=history.trades.among(0, 300)))
    never = of(dataclasses.replace(history, trades=None))
    assert np.array_equal(never, of(history) * inputs.WITHOUT_TRADES)
    assert np.array_equal(stopped[420:], never[420:])
    assert stopped[310:350, Context.TRADE_RECENCY].min() > 0
    assert len(TRADE_COLUMNS) == 7


@pytest.mark.parametrize("wild", [[1e29, 1e29, 1], [1e-20, 1e-20, -1], [np.nan, np.inf, 1]])
def test_a_wild_trade_leaves_the_inputs_bounded_and_is_soon_forgotten(wild):
    history = market(3_000, trades=True)
    values = history.trades.values.copy()
    values[[0, 2, 100]] = wild
    got = of(with_trades(history, values=values))
    assert abs(got).max() < 2.5
    assert abs(got - of(history))[-300:].mean() < 0.02


def test_the_desk_regressions_flow_is_that_of_cont_kukanov_and_stoikov():
    levels = np.tile([101.0, 5, 99, 5], (4, 10))
    levels[1, 3] = 8  # 3 join the bid
    levels[2, :4] = [102, 9, 99, 8]  # the 5 at the ask are taken
    levels[3, :4] = [100, 2, 99, 8]  # a better ask of 2
    flows = np.array([0, 3, 5, -2])
    deviations = np.sqrt((flows**2).cumsum() / np.arange(1, 5) + 1e-60)
    got = baselines.desk_inputs(baselines.new_state(), np.arange(4) == 0, levels)
    column = baselines.NAMES.index("flow_level_1_over_1")
    np.testing.assert_allclose(got[:, column], flows / deviations, rtol=1e-6)
