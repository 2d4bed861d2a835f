"""Intervals from blocks: their arithmetic, and how often they hold the truth."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapters import scores
from adapters.spec import Horizon, LabelRule
from replay.market.hours import DAY_NS
from streamer.evaluation import class_scores, move_scores
from streamer.evaluation.intervals import BlockSums, mean_over_symbols
from streamer.evaluation.maker import mean_markouts
from streamer.evaluation.taker import BLOCK_TRADES, mean_gain

SECOND = 10**9
TRIALS = 300


def summed(ts_ns, values, **options):
    sums = BlockSums(2, **options)
    sums.add(ts_ns, ts_ns // DAY_NS, [values])
    return sums


def overlapping(noise, span):
    """Sums of `span` neighbours along the last axis, with unit variance."""
    total = noise.cumsum(-1)
    return (total[..., span:] - total[..., :-span]) / np.sqrt(span)


def holds(figures, name, truth):
    return figures.estimates[name].low <= truth <= figures.estimates[name].high


def test_the_interval_of_a_mean_is_students_on_the_means_of_the_blocks():
    length_ns = DAY_NS // 2**6
    values = np.random.default_rng(0).normal(size=(26, 60))
    ts_ns = (np.arange(values.size) * length_ns) // 60
    gain = mean_over_symbols([summed(ts_ns, values.ravel())], mean_gain).estimates["gain"]
    margin = 2.0595 * values.mean(1).std(ddof=1) / np.sqrt(26)
    wanted = (values.mean(), values.mean() - margin, values.mean() + margin)
    assert (gain.value, gain.low, gain.high) == pytest.approx(wanted, rel=1e-3)


def test_each_symbol_counts_once_in_a_mean_and_each_trade_once_in_money():
    symbols = [
        summed(np.arange(events) * SECOND, np.full(events, value))
        for events, value in ((9_000, 1.0), (1_000, 3.0), (4, 100.0))
    ]
    mean = mean_over_symbols(symbols, mean_gain)
    assert (mean.estimates["gain"].value, mean.symbols, mean.events) == (2, 2, 10_000)
    pooled = mean_over_symbols([BlockSums.pooled(symbols)], mean_gain)
    assert pooled.estimates["gain"].value == pytest.approx(12_400 / 10_004)


@pytest.mark.parametrize(
    ("events", "gap_ns", "outcome_ns"),
    [(4, SECOND, 0), (150, SECOND, 0), (10**4, 10**7, 30 * SECOND)],
)
def test_few_events_or_a_few_horizons_are_too_little_data(events, gap_ns, outcome_ns):
    sums = summed(np.arange(events) * gap_ns, np.ones(events), outcome_ns=outcome_ns)
    assert mean_over_symbols([sums], mean_gain) is None


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(0, 10**16), min_size=1, max_size=90), st.integers(0, 90))
def test_sums_do_not_depend_on_how_events_are_cut(times, cut):
    ts_ns = np.array(times)
    whole = summed(ts_ns, ts_ns % 7)
    parts = summed(ts_ns[:cut], ts_ns[:cut] % 7)
    parts.add(ts_ns[cut:], ts_ns[cut:] // DAY_NS, [ts_ns[cut:] % 7])
    assert len(whole.blocks.keys) <= 40
    assert parts.blocks.keys.tolist() == whole.blocks.keys.tolist()
    assert parts.blocks.sums.tolist() == whole.blocks.sums.tolist()
    assert parts.days.sums.tolist() == whole.days.sums.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("symbols", "events"), [(1, 2_500), (1, 20_000), (4, 4_000)])
def test_intervals_of_r2_cover_the_truth(symbols, events):
    """Moves overlap over 20 events, symbols share most of theirs, and volatility clusters."""
    random = np.random.default_rng(symbols + events)
    ts_ns = np.arange(events) * SECOND // 4
    covered = []
    for _ in range(TRIALS):
        noise = random.normal(size=(3, 1 + symbols, events + 20))
        signal, rest, error = overlapping(0.8 * noise[:, :1] + 0.6 * noise[:, 1:], 20)
        size = np.exp(0.3 * overlapping(random.normal(size=events + 100), 100))
        moved = size * (0.3 * signal + np.sqrt(0.91) * rest)
        forecasts = (size * 0.3 * signal, size * (0.3 * signal + 0.2 * error))
        each_symbol = []
        for symbol in range(symbols):
            sums = move_scores.move_sums(Horizon(5_000), 2)
            errors = [(moved[symbol] - forecast[symbol]) ** 2 for forecast in forecasts]
            sums.add(ts_ns, ts_ns // DAY_NS, [moved[symbol] != 0, moved[symbol] ** 2, *errors])
            each_symbol.append(sums)
        if figures := mean_over_symbols(each_symbol, move_scores.r2_figures(["good", "noisy"])):
            covered.append([holds(figures, "good", 0.09), holds(figures, "over_noisy", 0.04)])
    assert len(covered) == TRIALS
    assert all(0.90 <= share <= 0.99 for share in np.mean(covered, 0)), np.mean(covered, 0)


@pytest.mark.slow
@pytest.mark.parametrize("events", [1_000, 10_000])
def test_intervals_of_macro_f1_cover_the_truth(events):
    random = np.random.default_rng(events)

    def labels_and_calls(count):
        signal, rest = overlapping(random.normal(size=(2, count + 10)), 10)
        return [np.digitize(each, [-0.5, 0.5]) for each in (0.6 * signal + 0.8 * rest, signal)]

    truth = scores.macro_f1(scores.confusion(*labels_and_calls(3_000_000)))
    ts_ns = np.arange(events) * SECOND
    covered = []
    for _ in range(TRIALS):
        label, call = labels_and_calls(events)
        sums = class_scores.confusion_sums(LabelRule(), 1)
        sums.add(ts_ns, ts_ns // DAY_NS, [3 * label + call == cell for cell in range(9)])
        covered.append(
            holds(mean_over_symbols([sums], class_scores.f1_figures(["f1"])), "f1", truth)
        )
    assert 0.90 <= np.mean(covered) <= 0.99, np.mean(covered)


@pytest.mark.slow
def test_intervals_of_profit_cover_the_truth_for_trades_that_come_in_bursts():
    random = np.random.default_rng(0)
    covered = []
    for _ in range(TRIALS):
        ts_ns = (random.lognormal(0, 1.5, 300).cumsum() * 10 * SECOND).astype(np.int64)
        gains = 0.1 + overlapping(random.standard_t(4, 303), 3)
        sums = summed(ts_ns, gains, outcome_ns=SECOND, block_events=BLOCK_TRADES)
        covered.append(holds(mean_over_symbols([BlockSums.pooled([sums])], mean_gain), "gain", 0.1))
    assert 0.90 <= np.mean(covered) <= 0.99, np.mean(covered)


def test_the_interval_of_the_volume_kept_stays_between_none_and_all():
    fills = BlockSums(9, block_events=10)
    ts_ns = np.arange(1_000) * 10**9
    ones = np.ones(1_000)
    rarely = (ts_ns == 0).astype(float)
    amounts = [ones, ones, rarely, rarely, 1 - rarely, 1 - rarely, ones, ones]
    fills.add(ts_ns, np.zeros(1_000, np.int64), amounts)
    figures = mean_markouts([fills]).estimates
    assert (figures["any_kept"].value, figures["any_kept"].low) == (0.001, 0)
    assert (figures["quarter_kept"].value, figures["quarter_kept"].high) == (0.999, 1)
