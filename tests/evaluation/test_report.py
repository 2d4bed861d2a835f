"""The report's numbers, against plain Python over the stored rows."""

import re
import shutil
import tracemalloc
from dataclasses import replace as changed
from datetime import UTC, datetime
from html import unescape
from itertools import groupby, pairwise
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from adapters.model import Span
from adapters.spec import LabelRule
from replay.files.journal import live_files
from replay.simulator import START_NS
from streamer.engine import records as tables
from streamer.evaluation.page import render
from streamer.evaluation.reading import Reader
from streamer.evaluation.totals import Totals
from streamer.evaluation.trading import Trader, trade_returns
from streamer.store.store import Store
from tests.daemons import streamer
from tests.evaluation.stores import CLASSES, DAY_NS, MARKUP, f1_of, stored

DELAY, FEE_BPS = 2, 0.3
EXCLUDED = Span("PLAIN", START_NS + DAY_NS, START_NS + 3 * DAY_NS // 2)


def table(page, name):
    """Each row's cells, by its first."""
    body = re.search(rf'<table[^>]* id="{name}">.*?</thead>(.*?)</table>', page, re.S)[1]
    rows = (
        [unescape(cell) for cell in re.findall(r"<t[dh][^>]*>([^<]*)", row)]
        for row in body.split("<tr>")[1:]
    )
    return {first: rest for first, *rest in rows}


def shows(cell, value):
    """Whether the cell is the value, rounded."""
    text = cell.replace("−", "-").replace(",", "").rstrip("%")
    return abs(float(text) - value) <= 0.5001 * 10 ** -len(text.partition(".")[2])


def assert_shows(cells, values):
    assert all(shows(*pair) for pair in zip(cells, values, strict=True)), (cells, values)


def trades_of(rows, call, fee_bps=FEE_BPS, buy="ask", sell="bid"):
    """Each trade's last row and its return."""
    trades = []
    for _, own in groupby(rows, lambda row: row["symbol"]):
        own, entry = list(own), None
        for called, filled in zip(own, own[DELAY:], strict=False):
            if not called["scored"] or filled["excluded"]:
                continue
            if entry is None and called[call] == "up":
                entry = filled[buy] * (1 + fee_bps / 1e4)
            elif entry is not None and called[call] == "down":
                trades.append((filled, filled[sell] * (1 - fee_bps / 1e4) / entry - 1))
                entry = None
    return trades


def half_spread_bps(row):
    return 1e4 * (row["ask"] - row["mid"]) / row["mid"]


def small_moves(rows):
    moves = [row for row in rows if row["label"] != "flat"]
    return sum(abs(row["move_bps"]) < half_spread_bps(row) - 1e-5 for row in moves), len(moves)


def win_rate(rows):
    return 100 * fmean(
        row["direction"] == row["label"] for row in rows if row["direction"] != "flat"
    )


@pytest.fixture(scope="module")
def rows(store):
    rows = stored(store)
    for row in rows:
        row["excluded"] = (
            row["symbol"] == EXCLUDED.symbol and EXCLUDED.first_ns <= row["ts"] <= EXCLUDED.last_ns
        )
        row["scored"] &= not row["excluded"]
        row["mid"], row["day"] = (
            (row["bid"] + row["ask"]) / 2,
            f"{datetime.fromtimestamp(row['ts'] // 10**9, UTC):%F}",
        )
    assert any(row["excluded"] for row in rows)
    return rows


@pytest.fixture(scope="module")
def scored(rows):
    return [row for row in rows if row["scored"]]


@pytest.fixture(scope="module")
def page(copied, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    copied(folder / "store", excluded=(EXCLUDED,))
    streamer("report", "store", "--delay", DELAY, "--fee-bps", FEE_BPS, cwd=folder)
    return (folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "key"), [("days", "day"), ("symbols", "symbol")])
def test_scores_by_day_and_by_symbol(page, rows, scored, name, key):
    shown, trades = table(page, name), trades_of(rows, "direction")
    swaps = [
        new
        for old, new in pairwise(rows)
        if old["symbol"] == new["symbol"] and old["model"] != new["model"]
    ]
    assert swaps
    assert list(shown) == sorted({row[key] for row in rows})
    for group, cells in shown.items():
        own, returns = (
            [row for row in scored if row[key] == group],
            [gain for row, gain in trades if row[key] == group],
        )
        f1 = [100 * f1_of(own, forecaster) for forecaster in ("served", "base", "naive")]
        truth, call = (
            np.eye(3)[[CLASSES.index(row[each]) for row in own]] for each in ("label", "direction")
        )
        cov = np.cov(truth.T, call.T)
        mcc = cov[:3, 3:].trace() / np.sqrt(cov[:3, :3].trace() * cov[3:, 3:].trace())
        small, moves = small_moves(own)
        expected = [
            len(own),
            *f1,
            f1[0] - f1[1],
            mcc,
            win_rate(own),
            sum(row[key] == group for row in swaps),
        ]
        assert_shows(cells, [*expected, 100 * small / moves, len(returns), 1e4 * fmean(returns)])


def test_the_headline_counts_the_moves_under_half_the_spread_before_any_chart(page, rows, scored):
    top, (small, moves) = page.partition("<svg")[0], small_moves(scored)
    assert f"{len(scored):,} of {len(rows):,} predictions are scored" in top
    assert (
        f"{100 * small / moves:.1f}% of the labelled moves were smaller than half the spread" in top
    )
    assert f"{small:,} of the {moves:,} events" in top
    f1 = [100 * f1_of(scored, name) for name in ("served", "base", "naive")]
    gain = 1e4 * fmean(gain for _, gain in trades_of(rows, "direction"))
    assert_shows(re.findall(r"<div[^>]*><b>([^<]*)</b>", top), [*f1, win_rate(scored), gain])


@pytest.mark.parametrize("name", ["served", "base", "naive"])
def test_confusion(page, scored, name):
    for label in CLASSES:
        counts = [
            sum((row["label"], row[name]) == (label, call) for row in scored) for call in CLASSES
        ]
        assert_shows(table(page, f"confusion-{name}")[label], counts)


def test_moves_by_confidence(page, scored):
    bands = {}
    for row in scored:
        if row["direction"] != "flat":
            bands.setdefault(min(int(10 * row[f"p_{row['direction']}"]), 9), []).append(row)
    assert len(table(page, "confidence")) == len(bands)
    for band, own in bands.items():
        move = fmean(row["move_bps"] * (1 if row["direction"] == "up" else -1) for row in own)
        expected = [len(own), win_rate(own), move, fmean(map(half_spread_bps, own))]
        assert_shows(table(page, "confidence")[f"{10 * band}–{10 * band + 10}%"], expected)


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


def test_trading(page, rows):
    strategies = [*(trades_of(rows, name) for name in ("direction", "base", "naive"))]
    strategies.append(trades_of(rows, "direction", 0, "mid", "mid"))
    for cells, trades in zip(table(page, "trading").values(), strategies, strict=True):
        returns = [gain for _, gain in trades]
        gained = 100 * fmean(gain > 1e-10 for gain in returns)
        assert_shows(cells, [len(returns), gained, 1e4 * fmean(returns), 100 * sum(returns)])


def test_each_swap_has_its_verdict(page, rows):
    swaps = table(page, "swaps").values()
    assert {cells[2] for cells in swaps} == {
        row["model"] for row in rows if row["model"].startswith("adapter")
    }
    assert all(cells[4].startswith("Swapped. ") for cells in swaps)


def test_it_loads_nothing_and_a_name_stays_text(store):
    page = render(Store.existing(store), MARKUP)
    assert list(table(page, "symbols")) == [MARKUP]
    assert not re.search(r"<(img|script|link)|https?:|url\(", page)


def test_a_store_without_predictions_says_so(copied, tmp_path):
    opened = copied(tmp_path / "store")
    for kind in ("predictions", "outcomes", "verdicts"):
        shutil.rmtree(opened.path / kind)
    assert "Nothing has been scored" in render(opened)


@pytest.mark.parametrize("priced", [True, False])
def test_published_labels_carry_a_warning_and_unpriced_books_no_money(copied, tmp_path, priced):
    opened = copied(tmp_path / "store")
    base = opened.load(opened.policy().bases[-1])
    spec = replace(base.spec, label=LabelRule("published", 100), priced=priced)
    opened.save(base := changed(base, card=replace(base.card, spec=spec)))
    opened.amend(lambda policy: replace(policy, bases=(base.id,)))
    page = render(opened)
    assert "mostly describe the past" in page and "F1 last move" in page
    assert [text in page for text in ("bps", "Trading simulation", "half the spread")] == [
        priced
    ] * 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--symbol", "NONE"], "no predictions of"),
        (["--fee-bps", "nan"], "--fee-bps"),
        (["/"], "is not a store"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(store, tmp_path, arguments, cause):
    done = streamer("report", "--store", store, *arguments, check=False, cwd=tmp_path)
    assert done.returncode == 1 and cause in done.stderr
    assert not list(tmp_path.iterdir())


def write_commits(opened, commits, symbols, events):
    """In place of the store's tables: `events` of each symbol a commit, with each label ten events late."""
    for kind, schema, late in (
        ("predictions", tables.PREDICTIONS, 0),
        ("outcomes", tables.OUTCOMES, 10),
    ):
        shutil.rmtree(folder := opened.path / kind / "replay")
        folder.mkdir()
        for commit in range(commits):
            seq = np.arange(max(commit * events - late, 0), (commit + 1) * events - late).repeat(
                symbols
            )
            call = np.array(CLASSES)[seq % 3]
            columns = {
                "symbol": np.arange(len(seq)) % symbols,
                "ts": START_NS + seq * 10**9,
                "seq": seq,
            }
            columns |= dict.fromkeys(("direction", "label", "served", "base", "naive"), call)
            columns |= {"model": np.full(len(seq), "base"), "ask": np.full(len(seq), 2)}
            made = pa.table(
                {name: columns.get(name, np.ones(len(seq))) for name in schema.names}
            ).cast(schema)
            pq.write_table(made, folder / f"{commit + 1}-{commit + 1}.parquet")


def test_a_thousand_symbols(copied, tmp_path):
    write_commits(opened := copied(tmp_path / "store"), 2, 1_000, 20)
    page = render(opened)
    assert [cells[:2] for cells in table(page, "symbols").values()] == [["30", "100.0"]] * 1_000
    assert len(page) < 500_000


def test_memory_does_not_grow_with_the_store(copied, tmp_path):
    opened, peaks = copied(tmp_path / "store"), []
    for commits in (4, 24):
        write_commits(opened, commits, 2, 5_000)
        tracemalloc.start()
        assert Totals(opened, None, 1, 0).by_day.total().events == 2 * (commits * 5_000 - 10)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_files_that_are_compacted_meanwhile_count_once(copied, tmp_path):
    write_commits(opened := copied(tmp_path / "store"), 6, 2, 50)
    reading = Reader(opened, 10, None).joined("replay")
    chunks = [next(reading), next(reading)]
    for kind, last in (("predictions", 4), ("outcomes", 5)):
        parts = live_files(opened.path / kind / "replay")[:last]
        pq.write_table(pa.concat_tables(map(pq.read_table, parts)), parts[0].with_stem(f"1-{last}"))
        for part in parts:
            part.unlink()
    predictions, outcomes = map(np.concatenate, zip(*chunks, *reading, strict=True))
    assert sorted(predictions["seq"]) == sorted([*range(300)] * 2)
    assert (outcomes["scored"] == (predictions["seq"] < 290)).all()


def test_a_trade_buys_at_the_ask_and_sells_at_the_bid():
    call, bid = np.array([0, 2, 1, 2, 0, 0, 2], np.int8), np.arange(100.0, 107.0)
    assert [each.tolist() for each in trade_returns(call, bid, bid + 1)] == [[4], [104 / 102 - 1]]
    exits, returns = trade_returns(call, bid, bid + 1, delay=1, fee_bps=100)
    assert (exits.tolist(), returns.tolist()) == (
        [5],
        [pytest.approx(105 * 0.99 / (103 * 1.01) - 1)],
    )


@given(
    st.lists(st.integers(-1, 2), max_size=60),
    st.integers(0, 8),
    st.lists(st.integers(0, 60), max_size=6),
)
def test_trades_do_not_depend_on_the_chunks(calls, delay, cuts):
    call, bid, trader = np.array(calls, np.int8), 100.0 + np.arange(len(calls)), Trader(delay)
    parts = [
        trader.trade(call[a:b], bid[a:b], bid[a:b] + 1)[1]
        for a, b in pairwise([0, *sorted(cuts), 60])
    ]
    assert np.concatenate(parts).tolist() == trade_returns(call, bid, bid + 1, delay)[1].tolist()
