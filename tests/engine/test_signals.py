"""A user's signals earn their weight, whatever their scale, and bad ones spoil nothing."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from adapters import inputs, signals
from adapters.model import with_horizons
from adapters.spec import parse_horizons
from replay.market import books as rows_module
from replay.market import signals as signal_rows
from replay.market.books import concat
from replay.market.checks import REASONS
from streamer import load_model
from streamer.engine import States, records
from tests.markets import SECOND, assert_same_predictions, cut, engine, made_up_adapter, market
from tests.signals import among, foretold, r2

BOOKS, KNOWN = foretold()
HALF = len(BOOKS) // 2


def served(*batches, by=None):
    by = by or engine()
    return pa.concat_tables(records.predictions(by.process(each)[0]) for each in batches)


def gain(start=HALF, end=None, books=BOOKS, **columns):
    ours, alone = served(among(books, **columns)), served(books)
    return r2(books, ours, start, end) - r2(books, alone, start, end)


def changed(values, rows, new):
    values = values.copy()
    values[rows] = new
    return values


def test_both_packages_mean_the_same():
    assert signals.MOST_SIGNALS == signal_rows.MOST_SIGNALS
    assert (signals.PLAIN, signals.REFERENCE) == (
        rows_module.PLAIN_SIGNAL,
        rows_module.REFERENCE_PRICE,
    )


def test_each_input_is_in_one_group():
    columns = sorted(column for group in inputs.GROUPS.values() for column in group)
    assert columns == list(range(len(inputs.NAMES)))


def test_a_signal_earns_nine_tenths_of_what_a_regression_with_hindsight_does():
    alone = served(BOOKS)
    seq = alone["seq"].to_numpy()[HALF:-4]
    mids = BOOKS.levels[:, 0] - 0.01
    moves = 1e4 * (mids[seq + 4] / mids[seq] - 1)
    ours = alone["expected_bps_1s"].to_numpy()[HALF:-4]
    _, (errors,), *_ = np.linalg.lstsq(np.column_stack([ours, KNOWN[seq]]), moves, rcond=None)
    best = 100 * (((moves - ours) ** 2).sum() - errors) / (moves**2).sum()
    assert gain(alpha=KNOWN) > 0.9 * best > 10


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (-3.0, 1e6), (1e15, -1e16)])
def test_any_scale_or_offset_will_do(scale, offset):
    assert gain(alpha=scale * KNOWN + offset) == pytest.approx(gain(alpha=KNOWN), abs=0.2)


def test_it_starts_at_zero_and_no_forecast_sees_a_later_value():
    ours = served(among(BOOKS, alpha=KNOWN))
    assert ours[:100].equals(served(BOOKS)[:100])
    other = served(among(BOOKS, alpha=changed(KNOWN, slice(HALF, None), 1.0)))
    assert other[: HALF - 9].equals(ours[: HALF - 9])
    assert other["expected_bps_1s"][HALF - 9] != ours["expected_bps_1s"][HALF - 9]


@pytest.mark.parametrize("seed", range(5))
def test_noise_costs_next_to_nothing(seed):
    noise = np.random.default_rng(seed + 100).normal(size=(4, len(BOOKS)))
    prices = 50 + 0.001 * noise[3].cumsum()
    assert gain(0, a=noise[0], b=noise[1] > 0, c=noise[2].cumsum(), d_price=prices) > -0.3


def test_eight_copies_of_a_signal_do_not_count_eight_times():
    copies = {f"copy_{place}": (place + 1) * KNOWN for place in range(8)}
    assert gain(**copies) == pytest.approx(gain(alpha=KNOWN), abs=1.5)


def test_a_leading_price_helps_alike_at_a_basis_and_in_another_currency():
    leader = np.roll(BOOKS.levels[:, 0], -2) + np.random.default_rng(1).normal(0, 0.01, len(BOOKS))
    gains = [gain(other_price=prices) for prices in (leader, leader + 25, 150 * leader)]
    assert min(gains) > 30 and np.ptp(gains) < 0.5
    assert gain(other_price=changed(leader, [5, HALF, HALF + 500], [1, 1e-3, 1e9])) > gains[0] - 0.5


def test_wild_values_spoil_nothing_and_a_new_scale_is_taken_up():
    clean = gain(alpha=KNOWN)
    wild = changed(
        KNOWN, [0, 3, 40, HALF, HALF + 1, HALF + 900], [1e20, -1e9, 1e29, 1e6, 1e7, -1e4]
    )
    assert gain(alpha=wild) > clean - 0.3
    assert gain(alpha=changed(KNOWN, slice(HALF, None), 1e4 * KNOWN[HALF:] + 1e6)) > 0.9 * clean


def test_bad_values_and_a_ninth_name_are_refused_and_change_no_forecast():
    good = {f"s{place}": np.roll(KNOWN, 50 * place) for place in range(7)}
    good["x_price"] = BOOKS.levels[:, 0]
    rows = among(BOOKS, **good)
    some = rows[np.flatnonzero(rows.is_signal)[[0, 7, 1, 2]]]
    some.trade[:3, 0] = [np.nan, 0.0, np.inf]
    some.signal[[2, 3]] = [b"never sound", b"ninth"]
    running = engine()
    early = served(some[2:3], rows[:5000], by=running)
    reasons = [REASONS[each] for each in running.process(some)[1].reasons]
    assert reasons == ["not_finite", "bad_price", "not_finite", "too_many_signals"]
    assert pa.concat_tables([early, served(rows[5000:], by=running)]).equals(served(rows))
    assert list(running.readings().signal_states(0)) == list(good)


def test_a_signal_that_stops_fades_out_is_flagged_and_comes_back_with_its_weight():
    outage = slice(HALF, HALF + 1000)
    rows = among(BOOKS, alpha=changed(KNOWN, outage, np.nan))
    running = engine()
    edges = rows.ts_ns.searchsorted(BOOKS.ts_ns[[5, HALF, HALF + 200, HALF + 900, HALF + 1010]])
    states = []
    for part in np.split(np.arange(len(rows)), edges)[:-1]:
        running.process(rows[part])
        states.append(running.readings().signal_states(0)["alpha"])
        assert running.readings().signal_stopped[0] == (states[-1] == "stopped")
    assert states == ["warming_up", "flowing", "flowing", "stopped", "flowing"]
    ours, alone = (served(each)["expected_bps_1s"].to_numpy() for each in (rows, BOOKS))
    apart = abs(ours - alone)
    assert apart[HALF + 40 : HALF + 200].max() < 0.05 * apart[:HALF].std()
    assert not apart[HALF + 300 : HALF + 990].any()
    back = (HALF + 1000, HALF + 1500)
    assert gain(*back, alpha=changed(KNOWN, outage, np.nan)) > 0.8 * gain(*back, alpha=KNOWN)


def test_the_width_and_the_live_score_are_those_of_the_forecast_with_its_signals():
    ours, alone = engine(), engine()
    widths = [
        served(rows, by=each)["sigma_bps_1s"].to_numpy()[HALF:].mean()
        for each, rows in ((ours, among(BOOKS, alpha=KNOWN)), (alone, BOOKS))
    ]
    assert widths[0] < 0.96 * widths[1]
    place = [horizon.name for horizon in ours.base.spec.horizons].index("1s")
    assert ours.readings().r2[0, place, 0] > alone.readings().r2[0, place, 0] + 0.1


def test_other_symbols_get_the_same_forecasts_and_carry_no_state_for_signals():
    others = market(("B",), 500)
    running = engine()
    running.process(among(BOOKS, alpha=KNOWN))
    assert served(others, by=running).equals(served(others))
    assert "stacks" not in running.export(["B"]).tables


@pytest.mark.parametrize("sample", ["all", "3", "1s"])
def test_no_cut_restart_or_swap_back_changes_a_forecast(sample):
    sparse = np.where(np.random.default_rng(0).random(len(BOOKS)) < 0.5, BOOKS.levels[:, 0], np.nan)
    rows = among(BOOKS, alpha=KNOWN, b_price=sparse)
    adapter = made_up_adapter(load_model(), "A")
    whole = engine(sample=sample)
    whole.swap("A", adapter)
    running = engine(sample=sample)
    parts = []
    for batch in cut(rows, 1, most=900):
        running.swap("A", adapter)
        parts.append(served(batch, by=running))
        states = States.from_bytes(running.export().to_bytes())
        running = engine(sample=sample)
        running.restore(states)
    assert_same_predictions(pa.concat_tables(parts), served(rows, by=whole))


@pytest.mark.parametrize(("horizons", "is_kept"), [(None, True), ("1s,2s,3s,4s", False)])
def test_weights_outlast_a_new_base_with_the_same_horizons(horizons, is_kept):
    running = engine()
    running.process(among(BOOKS, alpha=KNOWN))
    base = running.base
    base = replace(base, weights=base.weights | {"call": 2 * base.weights["call"]})
    running.set_base(with_horizons(base, parse_horizons(horizons)) if horizons else base)
    assert running.export()["stacks"]["trust"].any() == is_kept
    running.forget(["A"])
    assert running.readings().signal_states(0) == {}


def test_a_signal_neither_moves_the_clock_nor_is_taken_for_a_repeat():
    rows = among(BOOKS[:200], alpha=KNOWN[:200])
    stray = rows[:1]
    stray.ts_ns = stray.ts_ns + 10**6 * SECOND
    running = engine(serves_once=True)
    _, sequenced = running.process(concat([rows[:200], stray, rows[:1], rows[200:]]))
    assert not len(sequenced.dropped) and not sequenced.events.run.any()
