"""A notebook does what the commands do, and gets the same figures."""

import gc
import json
import re
import runpy
import signal
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamer
from replay.market.book_table import to_arrow
from replay.market.trade_table import trades_to_arrow
from streamer.errors import StreamerError
from tests.evaluation.pages import rows_of, run
from tests.manual import ROOT
from tests.markets import market, saved
from tests.signals import foretold, table_of

pytestmark = pytest.mark.slow
BOOKS, KNOWN = foretold(8000)
MIDS = BOOKS.levels[:, 0]
SIGNALS = table_of(
    BOOKS,
    alpha=KNOWN,
    **{"<noise>": np.random.default_rng(5).normal(size=8000)},
    leak=np.append(np.diff(MIDS), 0),  # the next book's move, stamped before anyone had it
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "store"
    streamer.replay(to_arrow(BOOKS), signals=SIGNALS, store=path, adapt=False)
    return path


def test_dir_lists_the_public_names():
    names = {"Forecaster", "read", "train", "replay", "report", "compare", "explain", "table"}
    assert names <= set(dir(streamer))
    assert all(getattr(streamer, name).__doc__ for name in dir(streamer))


def test_read_gives_the_books_or_the_trades_of_paths_and_tables(tmp_path):
    rows = market(trades=True)
    books, trades = to_arrow(rows[~rows.is_trade]), trades_to_arrow(rows[rows.is_trade])
    path = saved(rows[~rows.is_trade], tmp_path / "books.parquet")
    assert streamer.read(path).equals(books) and streamer.read(
        dict(zip(books.column_names, books.columns, strict=True))
    ).equals(books)
    assert len(streamer.read(str(path), trades, rows="trades")) == len(trades)
    assert streamer.read([path], symbol="B")["symbol"].unique().to_pylist() == ["B"]


def test_a_wrong_keyword_is_refused(tmp_path):
    for keywords, cause in [
        ({"sampel": "1s"}, "unknown setting sampel; did you mean sample"),
        ({"brokers": "here"}, "brokers does not apply"),
        ({"rank": -1}, "wrong setting rank"),
    ]:
        with pytest.raises(StreamerError, match=cause):
            streamer.replay(to_arrow(BOOKS), store=tmp_path / "store", **keywords)
    assert not (tmp_path / "store").exists()


def test_replay_gives_the_commands_scores_and_leaves_the_process_as_it_was(tmp_path):
    path = saved(BOOKS, tmp_path / "books.parquet")
    before = (signal.getsignal(signal.SIGINT), gc.get_threshold(), sys.getswitchinterval())
    with ThreadPoolExecutor() as pool:
        work = pool.submit(streamer.replay, path, store=tmp_path / "store", adapt=False)
    assert before == (signal.getsignal(signal.SIGINT), gc.get_threshold(), sys.getswitchinterval())
    (row,) = work.result().to_pylist()
    assert (row["symbol"], row["events"]) == ("A", 8000 - 19)
    assert {"day", "r2_1s", "served_macro_f1", "naive_mcc"} < row.keys()


def test_a_trained_base_serves_a_replay(tmp_path):
    out = tmp_path / "base.safetensors"
    base = streamer.train(to_arrow(BOOKS[:1500]), out=out, layers="8x2", horizons="1s")
    assert streamer.load_model(out).id == base.id
    scores = streamer.replay(to_arrow(BOOKS), base=base, store=tmp_path / "store", adapt=False)
    assert scores["events"][0].as_py() < 6500
    assert streamer.table(tmp_path / "store", "predictions")["model"][0].as_py() == base.id


def test_explain_finds_the_useful_signal_and_the_one_that_is_stamped_too_early(store):
    rows = streamer.explain(store).to_pylist()
    at_1s = {row["name"]: row for row in rows if row["horizon"] == "1s"}
    assert at_1s["alpha"]["gain_low"] > 0.05 and at_1s["alpha"]["a_book_late_low"] > 0.03
    assert at_1s["alpha"]["gain"] > at_1s["alpha"]["a_book_late"] > at_1s["alpha"]["a_second_late"]
    assert at_1s["leak"]["gain_low"] > 0.1 and abs(at_1s["leak"]["a_book_late"]) < 0.02
    assert abs(at_1s["<noise>"]["gain"]) < 0.003 and at_1s["trades"]["gain"] == 0
    assert at_1s["recent price moves"]["gain"] != 0
    assert at_1s["recent price moves"]["a_book_late"] is None

    (served,) = [row for row in streamer.compare(store).to_pylist() if row["score"] == "r2_1s"]
    assert at_1s["alpha"]["r2"] == pytest.approx(served["value"], abs=1e-4)
    printed = run("explain", store)
    assert f"{100 * at_1s['leak']['gain']:+.2f}" in printed and "leak, a second late" in printed
    assert json.loads(run("explain", store, "--events", 5000, "--json"))["events"] == 5000


def test_explain_says_what_it_cannot_do(store):
    with pytest.raises(StreamerError, match="no predictions of a symbol called 'B'"):
        streamer.explain(store, "B")
    assert "too few scored events" in run("explain", store, "--events", 20)


def test_the_reports_json_holds_the_figures_of_its_page(store, tmp_path):
    figures = streamer.report(store, out=tmp_path / "page.html", fee_bps=0.1, maker_fee_bps=-0.2)
    flags = ("--fee-bps", 0.1, "--maker-fee-bps", -0.2)
    assert figures == json.loads(run("report", store, "--json", *flags, cwd=tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]
    page = (tmp_path / "page.html").read_text()
    assert page == figures.html and figures._repr_html_().startswith("<iframe sandbox")

    measured = list(figures["horizons"].values())[1:]  # the mid never moves within 100 ms

    def cells(pick, form):
        return [format(pick(each), form).replace("-", "−") for each in measured]

    served = cells(lambda each: 100 * each["r2"]["estimates"]["served"]["value"], "z.1f")
    assert rows_of(page, "r2")[0][2:] == served
    trades = cells(lambda each: each["taker"]["trades"], ",.0f")
    assert [row[1] for row in rows_of(page, "round-trips")[1:]] == trades
    assert sum(map(sum, figures["confusion"]["served"])) == figures["scored"]
    assert figures["days"][0]["events"] == figures["symbols"][0]["events"] == figures["scored"]
    titles = [row[0] for row in rows_of(page, "worths-1")]
    assert titles[-3:] == ["Signal leak", "a book late", "a second late"]
    assert "Signal &lt;noise&gt;" in page
    told = {each["text"].split()[2]: each["verdict"] for each in figures["answers"]["signals"]}
    assert told["leak"] == "It helps." != told["<noise>"]


def test_compare_takes_a_table_of_forecasts(store):
    mine = streamer.table(store, "predictions").select(["symbol", "ts", "expected_bps_1s"])
    with pytest.warns(UserWarning, match="^table 2 has no forecasts at"):
        result = streamer.compare(store, mine).to_pylist()
    assert [row["name"] for row in result] == [str(store), "table 2"]
    assert result[1]["difference"] == 0 and result[0]["value_low"] < result[1]["value"]


@pytest.mark.parametrize("form", [1, 2])
def test_table_has_every_column_of_an_upgraded_store(form, tmp_path):
    zipfile.ZipFile(ROOT / "tests" / "stores" / f"format-{form}.zip").extractall(tmp_path)
    store = next(tmp_path.rglob("store.json")).parent
    old = len(streamer.table(store, "predictions"))
    streamer.replay(to_arrow(market(("NEW",), 100)), store=store, adapt=False)
    predictions = streamer.table(store, "predictions")
    assert len(predictions) == old + 91 and predictions["quality"].null_count == old > 0
    assert {"expected_bps_1s", "sigma_bps_1s"} < set(predictions.column_names)
    for name in ("journal", "trades", "signals", "outcomes", "rejects", "verdicts"):
        assert "symbol" in streamer.table(store, name).column_names
        assert set(streamer.table(store, name, "NEW")["symbol"].to_pylist()) <= {"NEW"}
    last = pa.compute.max(streamer.table(store, "journal", "NEW")["ts"]).value
    assert len(streamer.table(store, "journal", "NEW", start=last)) == 1


def test_the_example_goes_from_files_to_a_verdict(tmp_path, monkeypatch, capsys):
    pq.write_table(SIGNALS, tmp_path / "signals.parquet")
    books = saved(BOOKS, tmp_path / "books.parquet")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "signals.parquet"), str(books)])
    runpy.run_path(str(ROOT / "examples" / "own_signal.py"), run_name="__main__")
    verdicts = dict(re.findall(r"^A (\S+): .*: (.*)$", capsys.readouterr().out, re.MULTILINE))
    assert verdicts["alpha"] == "it helps" and verdicts["<noise>"] == "no gain can be shown"
    assert "stamps are not early" in verdicts["leak"]
