"""Each figure of the report, against plain Python over the stored rows."""

import re
from bisect import bisect_left, bisect_right
from functools import partial
from itertools import pairwise
from statistics import fmean

import numpy as np
import pytest

from streamer.evaluation import frozen, serving_again
from streamer.evaluation import rows as reading
from streamer.evaluation.peers import PEERS
from tests.evaluation import desk
from tests.evaluation.desk import HORIZONS, by_symbol, matured, mean_over_symbols, r2_of
from tests.evaluation.pages import assert_shows, report, rows_of, table, words
from tests.evaluation.stores import CLASSES, f1_of

pytestmark = pytest.mark.slow

# The rebate makes the taker trade often, and the size makes it walk the book.
TERMS = {"delay_ms": 400, "size": 150_000, "fee_bps": -0.6, "delay_events": 2}
TERMS["maker_fee_bps"] = MAKER_FEE_BPS = 0.25
DELAY_NS = 4 * 10**8
MOVING = ("1s", "5s", "30s")  # no two books lie within 100 ms


@pytest.fixture(scope="module")
def page(readapted):
    return report(readapted, **TERMS)


@pytest.fixture(scope="module")
def scored(rows):
    return [row for row in rows if row["scored"]]


@pytest.fixture(scope="module")
def contested(rows):
    """By horizon, the matured rows that the peers have forecast too."""
    for own in by_symbol(rows).values():
        desk.with_peers(own)
    return {
        name: [row for row in matured(rows, name) if np.isfinite(row[f"micro_price_{name}"])]
        for name in HORIZONS
    }


def win_rate(rows):
    calls = [row for row in rows if row["direction"] != "flat"]
    return 100 * fmean(row["direction"] == row["label"] for row in calls)


def mcc(rows):
    truth, call = (
        np.eye(3)[[CLASSES.index(row[each]) for row in rows]] for each in ("label", "direction")
    )
    cov = np.cov(truth.T, call.T)
    return cov[:3, 3:].trace() / np.sqrt(cov[:3, :3].trace() * cov[3:, 3:].trace())


def small_moves(rows):
    moves = [row for row in rows if row["label"] != "flat"]
    return sum(abs(row["move_bps"]) < row["spread_bps"] / 2 - 1e-5 for row in moves), len(moves)


def mean_f1(rows, forecaster):
    return 100 * mean_over_symbols(rows, partial(f1_of, forecaster=forecaster))


def mean_r2(rows, horizon, key="expected_bps"):
    return 100 * mean_over_symbols(rows, partial(r2_of, horizon=horizon, key=key))


def paper_trades(rows, call, fee_bps=TERMS["fee_bps"], buy="ask", sell="bid"):
    """Each trade's last row and its return."""
    trades = []
    for own in by_symbol(rows).values():
        entry = None
        for called, filled in zip(own, own[TERMS["delay_events"] :], strict=False):
            if not called["scored"] or filled["excluded"]:
                continue
            if entry is None and called[call] == "up":
                entry = filled[buy] * (1 + fee_bps / 1e4)
            elif entry is not None and called[call] == "down":
                trades.append((filled, filled[sell] * (1 - fee_bps / 1e4) / entry - 1))
                entry = None
    return trades


def test_the_page_does_not_depend_on_how_the_store_is_cut(readapted, page, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_ROWS", 211)
    monkeypatch.setattr(reading, "GROUP_ROWS", 1)
    assert report(readapted, **TERMS) == page


def test_r2_by_horizon_beside_the_peers(page, contested):
    shown = list(table(page, "r2").values())
    for place, name in enumerate(MOVING, 1):
        keys = ("expected_bps", "micro_price", "order_flow", "desk_regression")
        ours, *peers = (mean_r2(contested[name], name, key) for key in keys)
        wanted = [ours, *peers, *(ours - peer for peer in peers), len(contested[name]), 2]
        assert_shows([cells[place] for cells in shown], wanted)
    assert shown[0][0] == "no moves"


def test_deciles(page, contested):
    shown = np.array(
        [[float(cell.replace("−", "-")) for cell in row] for row in table(page, "deciles").values()]
    )
    for place, name in enumerate(MOVING):
        pairs = sorted((row[f"expected_bps_{name}"], row["moves"][name]) for row in contested[name])
        wanted = np.repeat(pairs, 10, axis=0).reshape(10, -1, 2).mean(1)
        assert wanted[-1, 0] > 0.1
        expected, realised = shown[:, 2 * place : 2 * place + 2].T
        np.testing.assert_allclose(expected, wanted[:, 0], atol=0.002, rtol=0.002)
        # The few events of a bin that two deciles share are split in proportion, not by rank.
        np.testing.assert_allclose(realised, wanted[:, 1], atol=0.03 * np.std(pairs, 0)[1])


def test_macro_f1_is_the_mean_over_symbols(page, scored):
    served, base, naive = (mean_f1(scored, name) for name in ("served", "base", "naive"))
    wanted = [served, base, naive, served - base, served - naive]
    assert_shows(table(page, "f1")["Macro-F1 (%)"], wanted)


def test_the_first_adapter_scores_as_in_a_store_that_kept_it(page, rows, rows_once):
    pairs = [
        pair for pair in zip(rows, rows_once, strict=True) if pair[0]["model"] != pair[1]["model"]
    ]
    served, kept = ([row for row in each if row["scored"]] for each in zip(*pairs, strict=True))
    shown = table(page, "frozen")
    both = [mean_f1(served, "served"), mean_f1(kept, "served")]
    assert_shows(shown["Macro-F1 (%)"], [*both, both[0] - both[1], len(served), 2])
    both = [mean_r2(matured(each, "5s"), "5s") for each in (served, kept)]
    assert_shows(shown["R² at 5s (%)"], [*both, both[0] - both[1], len(matured(served, "5s")), 2])
    assert both[0] != both[1]


def test_the_base_scores_as_in_a_store_that_never_adapted(page, rows, arrivals, tmp_path):
    never = desk.outcome_rows(desk.served(tmp_path / "never", arrivals))
    pairs = [pair for pair in zip(rows, never, strict=True) if pair[0]["model"] != pair[1]["model"]]
    served, base = (matured(each, "1s") for each in zip(*pairs, strict=True))
    both = [mean_r2(served, "1s"), mean_r2(base, "1s")]
    assert_shows(table(page, "adapted")["R² at 1s (%)"], [*both, both[0] - both[1], len(served), 2])
    assert both[0] != both[1]


def test_a_large_store_is_served_again_in_part_and_fairly(
    readapted, arrivals, rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(frozen, "SERVED_AGAIN", 3_000)
    monkeypatch.setattr(frozen, "FEWEST_SERVED", 3_000)
    monkeypatch.setattr(serving_again, "WARM_UP", 1_000)
    page = report(readapted)
    assert "on the newest 3,000 events of each of its busiest symbols" in " ".join(page.split())
    newest = [row for row in by_symbol(rows)[desk.CALL][-2_000:] if row["scored"]]
    served, _, _, events, _ = table(page, "frozen")["Macro-F1 (%)"]
    assert float(served) == pytest.approx(mean_f1(newest, "served"), abs=1)
    assert events == f"{len(newest):,}"

    # Adapters that change nothing earn nothing, however cold the start. A swap by itself fades
    # the blend's record, which is a true effect of adapting again and is turned off here.
    monkeypatch.setattr("adapters.serving.prepared.Prepared.number", 1)
    idle = desk.served(tmp_path / "idle", arrivals, (8_500, 11_000), scale=1e-9)
    shown = table(report(idle), "frozen")
    assert [shown[name][2] for name in ("Macro-F1 (%)", "R² at 1s (%)", "R² at 5s (%)")] == [
        "+0.0"
    ] * 3


def fills(store, rows, horizon):
    """Each fill's symbol, value, markout, and how far the signal was against it in spreads."""
    following = {(row["symbol"], row["seq"]): row for row in rows}
    for trade in desk.table_rows(store, "trades"):
        row = following.get((trade["symbol"], trade["seq"]))
        if row is None or row["times"][-1] <= trade["ts"] + HORIZONS[horizon]:
            continue
        stretch, times = row["stretch"], row["times"]
        signalled = bisect_left(times, trade["ts"] - DELAY_NS) - 1
        if signalled < 0 or not stretch[signalled]["scored"] or row is stretch[-1]:
            continue
        quote, signal = stretch[bisect_left(times, trade["ts"]) - 1], stretch[signalled]
        later = stretch[max(bisect_right(times, trade["ts"] + HORIZONS[horizon]) - 1, row["place"])]
        if trade["side"] != "sell" and trade["price"] >= quote["ask"]:
            position, price = -1, quote["ask"]
        elif trade["side"] != "buy" and trade["price"] <= quote["bid"]:
            position, price = 1, quote["bid"]
        else:
            continue
        yield {
            "symbol": trade["symbol"],
            "value": price * trade["size"],
            "markout": position * 1e4 * (later["mid"] - price) / price - MAKER_FEE_BPS,
            "against": -position * signal[f"expected_bps_{horizon}"] / signal["spread_bps"],
        }


@pytest.mark.parametrize("horizon", ["100ms", "5s"])
def test_a_makers_markouts(page, readapted, rows, horizon):
    filled = list(fills(readapted, rows, horizon))

    def markout(own):
        return np.average(
            [each["markout"] for each in own], weights=[each["value"] for each in own]
        )

    def share_kept(own, limit):
        kept = sum(each["value"] for each in own if each["against"] <= limit)
        return 100 * kept / sum(each["value"] for each in own)

    wanted = [len(filled), 2, mean_over_symbols(filled, markout)]
    for limit in (0, 0.25, 0.5):
        remaining = mean_over_symbols(
            [each for each in filled if each["against"] <= limit], markout
        )
        kept = mean_over_symbols(filled, partial(share_kept, limit=limit))
        wanted += [remaining, remaining - wanted[2], kept]
    place = 1 + list(HORIZONS).index(horizon)
    assert_shows([cells[place] for cells in rows_of(page, "markouts")], wanted)
    assert len(filled) > 2_000


def walked(row, side, quantity):
    """The mean price of an order, and whether the visible book was too thin."""
    prices, sizes = (
        np.array([row["book"][f"{side}_{field}_{level:02}"] for level in range(10)])
        for field in ("px", "sz")
    )
    taken = np.diff(np.minimum(sizes.cumsum(), quantity), prepend=0)
    return (
        taken @ prices + (quantity - taken.sum()) * prices[-1]
    ) / quantity, sizes.sum() < quantity


def round_trips(rows, horizon):
    """Each trade's gain in bps, whether it exceeded the visible book, its delay and its length."""
    for own in by_symbol(matured(rows, horizon)).values():
        free = (None, 0)
        for row in own:
            stretch, times, expected = row["stretch"], row["times"], row[f"expected_bps_{horizon}"]
            quantity = TERMS["size"] / row["mid"]
            if (free[0] is stretch and row["ts"] < free[1]) or abs(expected) < row[
                "spread_bps"
            ] - 1.2:
                continue
            (ask, no_asks), (bid, no_bids) = (
                walked(row, side, quantity) for side in ("ask", "bid")
            )
            cost = 1e4 * (ask - bid) / row["mid"] + 2 * TERMS["fee_bps"]
            if no_asks or no_bids or abs(expected) <= max(cost, 0):
                continue
            end_ns = row["ts"] + DELAY_NS + HORIZONS[horizon]
            opening = max(bisect_right(times, row["ts"] + DELAY_NS) - 1, row["place"] + 1)
            closing = max(bisect_right(times, end_ns) - 1, opening)
            sides = ("ask", "bid") if expected > 0 else ("bid", "ask")
            entry, thin_entry = walked(stretch[opening], sides[0], quantity)
            close, thin_close = walked(stretch[closing], sides[1], quantity)
            gain = np.sign(expected) * 1e4 * (close - entry) / entry - 2 * TERMS["fee_bps"]
            free = (stretch, max(end_ns, times[closing]))
            entry_ns = max(row["ts"] + DELAY_NS, times[opening])
            yield gain, thin_entry or thin_close, entry_ns - row["ts"], free[1] - entry_ns


@pytest.mark.parametrize("horizon", ["1s", "5s"])
def test_a_takers_round_trips(page, rows, horizon):
    gains, too_large, delays_ns, held_ns = zip(*round_trips(rows, horizon), strict=True)
    wanted = [len(gains), 100 * fmean(gain > 0 for gain in gains), fmean(gains), sum(too_large)]
    wanted += [fmean(delays_ns) / 1e6, fmean(held_ns) / 1e6]
    assert_shows(table(page, "round-trips")[horizon], wanted)


def test_the_papers_rule(page, rows):
    strategies = [paper_trades(rows, name) for name in ("direction", "base", "naive")]
    strategies.append(paper_trades(rows, "direction", 0, "mid", "mid"))
    for cells, trades in zip(table(page, "paper-rule").values(), strategies, strict=True):
        returns = [gain for _, gain in trades]
        gained = 100 * fmean(gain > 1e-10 for gain in returns)
        assert_shows(cells, [len(returns), gained, 1e4 * fmean(returns), 100 * sum(returns)])


@pytest.mark.parametrize(("name", "key"), [("days", "day"), ("symbols", "symbol")])
def test_scores_by_day_and_by_symbol(page, rows, scored, contested, name, key):
    shown = table(page, name)
    peer = max(PEERS, key=lambda each: mean_r2(contested["1s"], "1s", each))
    trades = paper_trades(rows, "direction")
    swaps = [
        new
        for own in by_symbol(rows).values()
        for old, new in pairwise(own)
        if old["model"] != new["model"]
    ]
    assert list(shown) == sorted({row[key] for row in rows})
    for group, cells in shown.items():
        own = [row for row in scored if row[key] == group]
        timed = [row for row in contested["1s"] if row[key] == group]
        returns = [gain for row, gain in trades if row[key] == group]
        small, moves = small_moves(own)
        wanted = [
            len(own),
            *(mean_r2(timed, "1s", each) for each in ("expected_bps", peer)),
            *(mean_f1(own, each) for each in ("served", "base", "naive")),
            mean_over_symbols(own, mcc),
            mean_over_symbols(own, win_rate),
            sum(row[key] == group for row in swaps),
            100 * small / moves,
            len(returns),
            1e4 * fmean(returns),
        ]
        assert_shows(cells, wanted)


@pytest.mark.parametrize("name", ["served", "base", "naive"])
def test_confusion(page, scored, name):
    for label in CLASSES:
        counts = [
            sum((row["label"], row[name]) == (label, call) for row in scored) for call in CLASSES
        ]
        assert_shows(table(page, f"confusion-{name}")[label], counts)


def test_calls_in_and_above_each_band_beside_the_cost_of_a_round_trip(page, scored):
    calls = [row for row in scored if row["direction"] != "flat"]
    bands = [min(int(10 * row[f"p_{row['direction']}"]), 9) for row in calls]
    shown = table(page, "confidence")
    assert len(shown) == len(set(bands))
    for band in set(bands):
        wanted = []
        for counted in (band.__eq__, band.__le__):
            own = [row for row, each in zip(calls, bands, strict=True) if counted(each)]
            move = fmean(row["move_bps"] * (1 if row["direction"] == "up" else -1) for row in own)
            cost = fmean(row["spread_bps"] for row in own) + 2 * TERMS["fee_bps"]
            wanted += [len(own), win_rate(own), move, cost]
        cells = shown[f"{10 * band}–{10 * band + 10}%"]
        assert_shows(cells, wanted)
        assert ["thin" in cell for cell in cells[::4]] == [count < 100 for count in wanted[::4]]
    assert "cost of a round trip: " in page


def test_calibration(page, scored):
    for name in CLASSES:
        bands = [
            [row for row in scored if min(int(10 * row[f"p_{name}"]), 9) == band]
            for band in range(10)
        ]
        came_true = [
            100 * fmean(row["label"] == name for row in own) for own in bands if len(own) >= 100
        ]
        assert came_true
        assert_shows(re.findall(rf"<title>{name}: ([^<]*)", page), came_true)


def test_the_counts_of_what_is_not_scored_and_of_small_moves(page, rows, scored):
    excluded = sum(row["excluded"] for row in rows)
    unlabelled = sum("label" not in row for row in rows)
    trained = len(rows) - len(scored) - excluded - unlabelled
    assert (
        f"{len(scored):,} of {len(rows):,} predictions are scored. "
        f"Another {trained} had an odd book, or a model had learnt from them or from later events. "
        f"No label has arrived for {unlabelled}. The operator has excluded {excluded}."
    ) in words(page, "extent")
    small, moves = small_moves(scored)
    assert f"{small:,} of the {moves:,} events" in words(page, "spread")


def test_the_opening_answers_repeat_the_tables(page):
    top = page.partition("<svg")[0]
    r2 = {name: cells[1] for name, cells in table(page, "r2").items()}
    best = max(
        ("Micro-price", "Order-flow imbalance", "Desk regression"), key=lambda name: float(r2[name])
    )
    assert f"Over the next 1s, the forecast explains {r2['Served']}% (" in words(top, "forecast")
    assert f"is the {best.lower()}, with {r2[best]}% (" in words(top, "better")
    told = re.findall(r"by (\S+) points", words(top, "adapting"))
    shown = [table(page, name)["R² at 1s (%)"][2] for name in ("adapted", "frozen")]
    assert_shows(shown, [float(each.replace("−", "-")) for each in told])
    assert f"are worth {table(page, 'markouts')['All fills'][1]} bps (" in words(top, "maker")
    for name in ("1s", "5s"):
        trades, _, gain, *_ = table(page, "round-trips")[name]
        assert f"{trades} round trips of {name} made {gain} bps (" in words(top, "taker")


def test_each_quality_is_counted_and_scored_alone(page, rows):
    shown = table(page, "qualities")
    assert set(shown) == {row["quality"] for row in rows} >= {"ok", "warming_up"}
    for name in ("ok", "warming_up"):
        own = [row for row in rows if row["quality"] == name]
        timed = matured(own, "1s")
        errors = [
            (row["moves"]["1s"] - row["expected_bps_1s"]) / row["sigma_bps_1s"] for row in timed
        ]
        scores = [100 * r2_of(timed, "1s"), np.sqrt(np.mean(np.square(errors)))]
        assert_shows(shown[name], [len(own), 100 * len(own) / len(rows), *scores])
        assert f"{name} for {len(own):,}" in words(page, "width")


def test_the_scores_of_the_width(page, rows):
    def error_sigmas(own, name):
        errors = [
            (row["moves"][name] - row[f"expected_bps_{name}"]) / row[f"sigma_bps_{name}"]
            for row in own
        ]
        return np.sqrt(np.mean(np.square(errors)))

    def gain(own, name):
        moves = np.abs([row["moves"][name] for row in own])
        widths = np.array(
            [np.hypot(row[f"sigma_bps_{name}"], row[f"expected_bps_{name}"]) for row in own]
        )
        scaled = widths * np.mean(moves / widths)
        return np.mean(-np.log(scaled) - moves / scaled) - np.mean(
            -np.log(moves.mean()) - moves / moves.mean()
        )

    def sigma(own, name):
        return fmean(row[f"sigma_bps_{name}"] for row in own)

    shown = table(page, "widths")
    for heading, figure in (
        ("Mean sigma_bps", sigma),
        ("Errors, in sigmas", error_sigmas),
        ("Gain (nats)", gain),
    ):
        wanted = [
            mean_over_symbols(matured(rows, name), partial(figure, name=name)) for name in MOVING
        ]
        assert_shows(shown[heading][1:], wanted)
