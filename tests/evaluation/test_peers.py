"""The desks' signals are fitted only on the past, and fitted well."""

from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest

from adapters import baselines, targets
from adapters.spec import Horizon
from replay.market.book_table import from_arrow
from streamer.evaluation.fitting import FIRST_FIT, PastFits
from tests.markets import move_scales
from tests.shared_data import data

HORIZONS = (Horizon(1_000), Horizon(5_000))
GROUPS = np.array([[True, False, False], [True, True, True]])


def problem(events=2_000, seed=0):
    """Times, inputs, moves and their sizes."""
    random = np.random.default_rng(seed)
    elapsed_ns = random.integers(1, 4 * 10**8, events).cumsum()
    inputs = random.normal(size=(events, 3)).astype(np.float32)
    scales = random.uniform(1, 2, (events, 2))
    moved = scales * ((inputs @ [0.5, -0.3, 0])[:, None] + random.standard_t(3, (events, 2)))
    moved[random.random(moved.shape) < 0.05] = np.nan
    return elapsed_ns, inputs, moved, scales


def plain_fit(elapsed_ns, inputs, moved, scales, horizon_ns):
    """One regression's forecasts, each refit made from nothing with NumPy's solver."""
    inputs = inputs.astype(float)
    raw, robust, plain = np.zeros((3, len(inputs)))
    overlapping = elapsed_ns.searchsorted(elapsed_ns + horizon_ns, "right") - np.arange(len(inputs))
    forecasts = np.full(len(inputs), np.nan)
    fades = np.zeros(len(inputs))  # the fits made since each outcome matured
    weights = np.zeros((inputs.shape[1], 2))
    next_fit = 200
    for now in range(len(inputs)):
        past = (elapsed_ns + horizon_ns < elapsed_ns[now]) & ~np.isnan(moved)
        scaled = moved[past] / scales[past]
        if past.sum() >= next_fit:
            next_fit = past.sum() + past.sum() / 10
            number = 1 + np.arange(past.sum())
            stride = 1 + number // 2_000
            gram = inputs[past].T * np.where(number % stride, 0, stride) @ inputs[past]
            penalty = np.diag(gram.diagonal() * 500 / past.sum())
            wanted = np.column_stack([scaled.clip(-4, 4), moved[past]])
            weights = np.linalg.solve(gram + penalty, inputs[past].T @ wanted)
            fades[past] += 1
        raw[now], plain[now] = inputs[now] @ weights
        if raw[past].any():
            weighed = 0.8 ** fades[past] * scales[past] * raw[past]
            slope = weighed @ scaled.clip(-20, 20) / (weighed @ raw[past])
            robust[now] = np.clip(slope, 0, 2) * raw[now] * scales[now]
        if past.sum() >= FIRST_FIT:
            apart, errors = (plain - robust)[past], (moved - robust)[past]
            share = apart @ errors / (apart @ apart + np.mean(errors**2 * overlapping[past]))
            forecasts[now] = robust[now] + np.clip(share, 0, 1) * (plain[now] - robust[now])
    return forecasts


def test_forecasts_equal_a_plain_calculation():
    elapsed_ns, inputs, moved, scales = problem(2_800)
    forecasts = PastFits(HORIZONS, GROUPS).forecast(elapsed_ns, inputs, moved, scales)
    for place, fit in ((0, 1), (1, 0)):
        own = (inputs[:, GROUPS[fit]], moved[:, place], scales[:, place])
        wanted = plain_fit(elapsed_ns, *own, HORIZONS[place].ns)
        assert np.isfinite(wanted).sum() > 300
        np.testing.assert_allclose(forecasts[place, fit], wanted, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_a_forecast_ignores_every_outcome_that_has_not_matured(seed):
    elapsed_ns, inputs, moved, scales = problem(seed=seed)
    now = 1_200 + 150 * seed
    before = PastFits(HORIZONS, GROUPS).forecast(elapsed_ns, inputs, moved, scales)
    for place, horizon in enumerate(HORIZONS):
        moved[elapsed_ns + horizon.ns >= elapsed_ns[now], place] = 50
    inputs[now + 1 :] = 3
    after = PastFits(HORIZONS, GROUPS).forecast(elapsed_ns, inputs, moved, scales)
    np.testing.assert_array_equal(after[..., : now + 1], before[..., : now + 1])
    assert np.isfinite(before[..., now]).all()


@pytest.mark.parametrize("seed", range(5))
def test_forecasts_do_not_depend_on_how_events_are_cut(seed):
    arrays = problem(seed=seed)
    cuts = [0, 0, *np.sort(np.random.default_rng(seed).integers(0, 2_000, 30)), 2_000]
    fits = PastFits(HORIZONS, GROUPS)
    parts = [fits.forecast(*(each[start:end] for each in arrays)) for start, end in pairwise(cuts)]
    whole = PastFits(HORIZONS, GROUPS).forecast(*arrays)
    np.testing.assert_array_equal(np.concatenate(parts, axis=-1), whole)


def real_problem(market):
    """Like `problem`, at one second on a real market."""
    books = from_arrow(pq.read_table(data(f"markets/books/{market}.parquet")))
    fresh = np.diff(books.ts_ns, prepend=0) > 1_800 * 10**9
    stream = (books.ts_ns, fresh, books.levels[:, [0, 2]].mean(1), np.array([10**9]))
    inputs = baselines.desk_inputs(baselines.new_state(), fresh, books.levels)
    moved = targets.moves_bps(*stream)
    scales = move_scales(*stream)
    usable = (np.diff(books.ts_ns, append=0) > 0) & np.isfinite(moved[:, 0]) & (scales[:, 0] > 0)
    return [each[usable] for each in (books.ts_ns, inputs, moved, scales)]


@pytest.mark.slow
@pytest.mark.parametrize("market", ["bitstamp_BTCUSD", "shfe_rb2510", "cme_ESH4"])
def test_the_desk_regression_is_as_good_as_a_plain_ridge_on_the_past(market):
    ts_ns, inputs, moved, scales = real_problem(market)
    ours = PastFits(HORIZONS[:1], np.ones((1, 20), bool)).forecast(ts_ns, inputs, moved, scales)
    ridge = np.full(len(ts_ns), np.nan)
    for start in range(1_000, len(ts_ns), len(ts_ns) // 40):
        past = inputs[: ts_ns.searchsorted(ts_ns[start] - 10**9)].astype(float)
        weights = np.linalg.solve(past.T @ past + 500 * np.eye(20), past.T @ moved[: len(past), 0])
        ridge[start:] = inputs[start:] @ weights
    both = np.isfinite(ridge + ours[0, 0])
    ours, ridge = (
        1 - np.sum((moved[both, 0] - each[both]) ** 2) / np.sum(moved[both] ** 2)
        for each in (ours[0, 0], ridge)
    )
    assert ours > max(ridge - 0.01, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("market", ["lobster_AMZN", "nasdaq2014_FB", "shfe_rb2510", "cme_ESH4"])
def test_the_desk_regression_is_as_good_as_one_fitted_on_most_of_the_market(market):
    ts_ns, inputs, moved, scales = real_problem(market)
    split = len(ts_ns) * 65 // 100
    weights = np.linalg.lstsq(inputs[:split], (moved / scales).clip(-4, 4)[:split])[0]
    ours = PastFits(HORIZONS[:1], np.ones((1, 20), bool)).forecast(ts_ns, inputs, moved, scales)

    def r2(forecast):
        return 1 - ((moved[:, 0] - forecast)[split:] ** 2).sum() / (moved[split:] ** 2).sum()

    assert r2(ours[0, 0]) > 0.95 * r2((inputs @ weights * scales)[:, 0]) > 0.04
