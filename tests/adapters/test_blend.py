"""The blend, fed with made-up heads of a known worth."""

import numba
import numpy as np
import pytest

from adapters import blend, scores, targets

pytestmark = pytest.mark.slow

SECOND = 10**9
EVENTS = 40_000


@numba.njit
def _follow(record, ts_ns, mids, heads, sums):
    expected = np.empty(len(mids))
    row = np.zeros(40, np.float32)
    outputs = np.zeros(4, np.float32)
    for event in range(len(mids)):
        outputs[3] = heads[event]
        moment = (event == 0, True, ts_ns[event], 2**62, mids[event], 0.0, row)
        expected[event] = blend.on_event(
            record[0], SECOND, 0, *moment, outputs, outputs, False, True, sums
        )
    return expected


def walk(seed, gaps=None):
    """Times, mids, and a signal that tells a part of the next step."""
    signal, noise = np.random.default_rng(seed).normal(size=(2, EVENTS))
    gaps = np.full(EVENTS, 0.3) if gaps is None else gaps
    steps = np.append(0, (signal + noise)[:-1])
    return (SECOND * gaps).cumsum().astype(np.int64), 100 * np.exp(1e-4 * steps.cumsum()), signal


def follow(ts_ns, mids, heads):
    """The expected moves, the real ones, and the sums of the live scores."""
    sums = np.zeros((2, blend.SUMS))
    expected = _follow(np.zeros(1, blend.BLEND), ts_ns, mids, heads, sums)
    moves = targets.moves_bps(ts_ns, np.arange(len(mids)) == 0, mids, np.array([SECOND]))
    return expected, np.nan_to_num(moves[:, 0]), sums[0]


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
def test_a_loud_head_without_skill_costs_under_a_percent_from_the_first_event(seed, lasting):
    ts_ns, mids, _ = walk(seed)
    heads = np.random.default_rng(seed + 100).normal(size=EVENTS // lasting).repeat(lasting)
    expected, moves, _ = follow(ts_ns, mids, heads)
    assert expected[:4].tolist() == [0] * 4
    assert r2(expected[:1_000], moves[:1_000]) > -0.01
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
