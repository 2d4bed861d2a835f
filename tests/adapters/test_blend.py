"""The blend and its width, fed with made-up heads of a known worth."""

import numba
import numpy as np
import pytest

from adapters import blend, conditions, scores, stacking, targets, width
from adapters.serving.move_scores import MOVE_SCORES

pytestmark = pytest.mark.slow

SECOND = 10**9
EVENTS = 40_000


@numba.njit
def _follow(records, ts_ns, mids, heads, adapter_heads):
    event = records[1][0]
    state = (records[2][0], records[0], records[3], records[4])
    horizons_ns = np.array([SECOND])
    forecasts = np.empty((len(mids), 2), np.float32)
    row = np.zeros(40, np.float32)
    served, base = np.zeros(4, np.float32), np.zeros(4, np.float32)
    event.close_ns = 2**62
    event.spread_bps = 1.0
    event.is_ready = event.is_scorable = True
    for number in range(len(mids)):
        event.ts_ns, event.mid = ts_ns[number], mids[number]
        event.mark = conditions.USUAL if number else conditions.RESUMED
        event.is_adapted = not np.isnan(adapter_heads[number])
        base[3] = heads[number]
        served[3] = adapter_heads[number] if event.is_adapted else heads[number]
        blend.forecast(event, horizons_ns, state, row, served, base, forecasts[number])
    return forecasts.T.astype(np.float64)


def walk(seed, gaps=None):
    """Times, mids, and a signal that tells a part of the next step."""
    signal, noise = np.random.default_rng(seed).normal(size=(2, EVENTS))
    gaps = np.full(EVENTS, 0.3) if gaps is None else gaps
    steps = np.append(0, (signal + noise)[:-1])
    return (SECOND * gaps).cumsum().astype(np.int64), 100 * np.exp(1e-4 * steps.cumsum()), signal


def follow_with_widths(ts_ns, mids, heads, adapter_heads=None):
    """The expected moves, their widths, the real moves, and the live scores."""
    kinds = (blend.BLEND, blend.EVENT, width.VARIANCES, MOVE_SCORES, stacking.STACK)
    records = tuple(np.zeros(1, kind) for kind in kinds)
    adapter_heads = np.full(len(mids), np.nan) if adapter_heads is None else adapter_heads
    expected, sigmas = _follow(records, ts_ns, mids, heads, adapter_heads)
    moves = targets.moves_bps(ts_ns, np.arange(len(mids)) == 0, mids, np.array([SECOND]))
    return expected, sigmas, np.nan_to_num(moves[:, 0]), records[3][0]


def follow(*stream):
    """The expected moves, the real ones, and the sums of their live scores."""
    expected, _, moves, sums = follow_with_widths(*stream)
    return expected, moves, sums["block"][0]


def r2(expected, moves):
    return 1 - ((moves - expected) ** 2).sum() / (moves**2).sum()


def slope(expected, moves):
    return expected @ moves / (expected @ expected)


@pytest.mark.parametrize("gain", [0.2, 1.0, -1.0])
def test_a_head_of_any_size_or_sign_gives_an_honest_forecast(gain):
    ts_ns, mids, signal = walk(0)
    expected, moves, _ = follow(ts_ns, mids, gain * signal)
    later = slice(EVENTS // 2, None)
    assert slope(expected[later], moves[later]) == pytest.approx(1, abs=0.1)
    assert r2(expected[later], moves[later]) == pytest.approx(1 / 6, abs=0.015)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("lasting", [1, 200])
def test_a_loud_head_without_skill_is_found_out_within_a_few_hundred_outcomes(seed, lasting):
    """The prior trusts a head. This one claims to foresee a sixth of the variance."""
    ts_ns, mids, _ = walk(seed)
    heads = 0.4 * np.random.default_rng(seed + 100).normal(size=EVENTS // lasting).repeat(lasting)
    expected, moves, _ = follow(ts_ns, mids, heads)
    assert r2(expected[:1_000], moves[:1_000]) > -0.04
    assert r2(expected[1_000:3_000], moves[1_000:3_000]) > -0.01
    assert r2(expected, moves) > -0.002


def test_a_head_that_loses_its_skill_is_soon_silenced():
    ts_ns, mids, signal = walk(0)
    heads = np.where(np.arange(EVENTS) < 30_000, signal, signal[::-1])
    expected, moves, _ = follow(ts_ns, mids, heads)
    assert r2(expected[33_000:36_000], moves[33_000:36_000]) > -0.01
    assert expected[33_000:].std() < 0.25 * expected[25_000:30_000].std()


def test_the_sample_of_a_bursty_feed_gives_the_scores_of_all_its_events():
    ts_ns, mids, signal = walk(0, np.random.default_rng(1).lognormal(-3, 2, EVENTS))
    expected, moves, sums = follow(ts_ns, mids, signal)
    assert sums[blend.WEIGHT] == pytest.approx(EVENTS, rel=0.03)
    assert scores.move_scores(sums)[0] == pytest.approx(r2(expected, moves), abs=0.02)
    assert slope(expected, moves) == pytest.approx(1, abs=0.2)


def test_no_later_mid_or_head_changes_a_forecast():
    ts_ns, mids, signal = walk(0)
    other = (np.r_[mids[:9_000], mids[9_000:][::-1]], np.r_[signal[:9_000], -signal[9_000:]])
    assert np.array_equal(follow(ts_ns, mids, signal)[0][:9_000], follow(ts_ns, *other)[0][:9_000])


@pytest.mark.parametrize("wild", [np.nan, np.inf, 1e30])
def test_a_wild_head_or_jump_does_no_lasting_harm(wild):
    ts_ns, mids, signal = walk(0)
    signal[5_000:5_010] = wild
    mids[6_000:] *= 1e6
    expected, moves, _ = follow(ts_ns, mids, signal)
    assert abs(expected).max() < 10
    assert r2(expected[20_000:], moves[20_000:]) == pytest.approx(1 / 6, abs=0.015)


def test_a_first_adapter_is_trusted_at_once_where_the_base_was_on_the_wrong_side():
    ts_ns, mids, signal = walk(0)
    adapter_heads = np.where(np.arange(EVENTS) // 10_000 == 1, 0.4 * signal, np.nan)
    expected, _, moves, _ = follow_with_widths(ts_ns, mids, -0.4 * signal, adapter_heads)
    for start in (10_000, 20_000):  # when it comes, and when it has gone
        assert r2(expected[start : start + 300], moves[start : start + 300]) > 0.1


@pytest.mark.parametrize("step_bps", [0.03, 1, 50])
def test_widths_are_honest_in_calm_and_in_wild_stretches_alike(step_bps):
    random = np.random.default_rng(0)
    wildness = np.exp(0.7 * np.sin(np.arange(EVENTS) / 500))
    mids = 100 * np.exp(1e-4 * (step_bps * wildness * random.normal(size=EVENTS)).cumsum())
    ts_ns = SECOND * 3 // 10 * np.arange(EVENTS)
    expected, sigmas, moves, live = follow_with_widths(ts_ns, mids, np.zeros(EVENTS))
    errors = ((moves - expected) / sigmas)[5_000:]
    for fifth in np.array_split(errors[sigmas[5_000:].argsort()], 5):
        assert 0.8 < np.sqrt(np.mean(fifth**2)) < 1.25
    assert scores.width_scores(live["width_block"])[1] > 0.05
