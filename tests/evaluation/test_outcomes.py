"""The join of predictions and outcomes, and the scores that `replay` and `status` show."""

import shutil
from itertools import groupby

import numpy as np
import pytest

import streamer
from replay.market.hours import MINUTE_NS
from streamer.errors import Damaged
from streamer.evaluation import rows as reading
from streamer.evaluation.daily import score_rows
from streamer.evaluation.outcomes import joined_outcomes
from streamer.evaluation.recent import recent_peers, recent_scores
from streamer.store.store import Store
from tests import markets
from tests.evaluation import desk
from tests.evaluation.desk import CALL, HORIZONS, PUT, matured, r2_of
from tests.evaluation.pages import report
from tests.evaluation.pages import table as table_of
from tests.evaluation.stores import f1_of
from tests.local import local

pytestmark = pytest.mark.slow


def assert_joined(table, rows):
    assert table["seq"].to_pylist() == [row["seq"] for row in rows]
    assert table["scored"].to_pylist() == [row["scored"] for row in rows]
    for name in ("symbol", "label", "base", "naive", "move_bps", "model", "expected_bps_1s"):
        assert table[name].to_pylist() == [row.get(name) for row in rows]
    for name in HORIZONS:
        wanted = np.array([row["moves"].get(name, np.nan) for row in rows])
        assert table[f"move_bps_{name}"].null_count == np.isnan(wanted).sum()
        np.testing.assert_allclose(table[f"move_bps_{name}"].to_numpy(), wanted, atol=1e-5)


def test_the_market_has_every_kind_of_break(rows):
    assert len({id(row["stretch"]) for row in rows}) == 3 + 5  # a close, a pause, an exclusion
    assert any("label" in row and not row["scored"] and not row["excluded"] for row in rows)
    assert 0.1 < np.mean([not row["final"] for row in rows]) < 0.5


@pytest.mark.parametrize("piece_rows", [None, 97])
def test_no_move_crosses_a_break_or_belongs_to_an_unscored_event(
    readapted, rows, monkeypatch, piece_rows
):
    if piece_rows:
        monkeypatch.setattr(reading, "PIECE_ROWS", piece_rows)
        monkeypatch.setattr(reading, "GROUP_ROWS", 1)
    assert_joined(joined_outcomes(Store.existing(readapted)), rows)


def test_the_last_rows_of_a_range_have_their_outcomes(readapted, rows):
    start_ns = desk.FIRST_NS + 2 * MINUTE_NS
    end_ns = start_ns + MINUTE_NS
    wanted = [row for row in rows if row["symbol"] == PUT and start_ns <= row["ts"] < end_ns]
    assert_joined(joined_outcomes(Store.existing(readapted), PUT, start_ns, end_ns), wanted)
    assert "30s" in wanted[-1]["moves"]


def test_restamped_events_are_judged_by_the_time_at_which_they_took_place(arrivals, tmp_path):
    books = arrivals[:6_000]
    original = joined_outcomes(Store.existing(desk.served(tmp_path / "original", books)))
    books.recorded_ns = books.ts_ns
    books.ts_ns = books.ts_ns[0] + (books.ts_ns - books.ts_ns[0]) // 10
    hurried = joined_outcomes(Store.existing(desk.served(tmp_path / "hurried", books)), PUT)
    assert hurried["move_bps_5s"].equals(original["move_bps_5s"][-len(hurried) :])
    assert hurried["move_bps_5s"].null_count < 50
    one, other = (streamer.report(tmp_path / name) for name in ("original", "hurried"))
    assert one["horizons"]["1s"]["r2"] and one["horizons"] == other["horizons"]
    assert one["days"] == other["days"]


def test_scores_by_day_and_symbol(readapted, rows):
    days = [day for day in score_rows(Store.existing(readapted)) if day["symbol"]]
    scored = [row for row in rows if row["scored"]]
    assert len(days) == 4
    for day in days:
        key = (day["symbol"], str(day["day"]))
        own = [row for row in scored if (row["symbol"], row["day"]) == key]
        assert day["events"] == len(own)
        assert day["r2"] == pytest.approx(
            {name: r2_of(matured(own, name), name) for name in HORIZONS if name != "100ms"}
            | {"100ms": None}
        )
        for name in ("served", "base", "naive"):
            assert day[name]["macro_f1"] == pytest.approx(f1_of(own, name))


def test_a_recent_point_never_spans_two_models(readapted, rows):
    wanted = []
    scored = [row for row in rows if row["scored"] and row["symbol"] == CALL]
    for _, own in groupby(scored, lambda row: row["model"]):
        own = list(own)
        wanted += [own[start : start + 1_000] for start in range(len(own) % 1_000, len(own), 1_000)]
    points = recent_scores(Store.existing(readapted), CALL)
    assert len({point.model for point in points}) == 2
    for point, own in zip(points, wanted, strict=True):
        assert (point.ts, point.model) == (own[-1]["ts"], own[0]["model"])
        assert (point.served, point.base) == pytest.approx(
            (f1_of(own, "served"), f1_of(own, "base"))
        )
        assert point.r2["5s"] == pytest.approx(r2_of(matured(own, "5s"), "5s"))


def test_recent_peers_are_scored_on_the_same_events_as_the_model(readapted, rows):
    found = recent_peers(Store.existing(readapted), PUT)
    own = desk.with_peers([row for row in rows if row["symbol"] == PUT])
    counted = [row for row in matured(own, "1s") if np.isfinite(row["order_flow_1s"])]
    for name, by_horizon in found.r2.items():
        key = "expected_bps" if name == "served" else name
        assert by_horizon["1s"] == pytest.approx(r2_of(counted, "1s", key), abs=1e-6)
    assert recent_peers(Store.existing(readapted), "unknown").r2["served"]["1s"] is None


@pytest.mark.parametrize("table", ["predictions", "outcomes"])
def test_a_damaged_file_is_named(readapted, tmp_path, table):
    copy = shutil.copytree(readapted, tmp_path / "store")
    file = max((copy / table).rglob("*.parquet"), key=lambda path: path.stat().st_size)
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(Damaged, match=f"{table}.*{file.name}"):
        recent_scores(Store.existing(copy), CALL)


@pytest.mark.slow
def test_a_stub_quote_is_no_price_for_any_score(tmp_path):
    clean = markets.market(("A",), 9000, trades=True)
    odd = clean[np.arange(len(clean))]
    stubbed = np.flatnonzero(~odd.is_trade)[6000:6200]
    odd.levels[stubbed, 2::4] = 0.01
    pages = []
    for name, rows in (("clean", clean), ("odd", odd)):
        with local(tmp_path / name, adapt=False) as replay:
            replay.serve(rows)
        pages.append(report(tmp_path / name))
    outcomes = joined_outcomes(Store.existing(tmp_path / "odd"))
    assert outcomes["quality"].to_pylist().count("odd_book") == 200
    assert np.nanmax(np.abs(outcomes["move_bps_1s"].to_numpy())) < 100
    for row in ("Served", "Desk regression"):
        of_clean, of_odd = (float(table_of(page, "r2")[row][1].replace("−", "-")) for page in pages)
        assert abs(of_odd - of_clean) < 3
