"""The commands and snippets of docs/python.md and docs/signals.md run."""

import os
import re
import shlex
import subprocess
from dataclasses import replace

import pytest

from replay.market.book_table import write_parquet
from tests.daemons import streamer
from tests.engine.runs import base
from tests.manual import ROOT, blocks, commands, text_of
from tests.markets import market
from tests.shared_data import data, lacking

PAGE = "docs/python.md"
pytestmark = pytest.mark.slow


def test_the_snippets(tmp_path, monkeypatch, capsys):
    for command in commands(PAGE):
        streamer(*command, cwd=tmp_path)
    monkeypatch.chdir(tmp_path)
    ticks, tables, study = blocks(PAGE, "python")
    names = {}
    exec(ticks, names)
    names["forecaster"].close()
    printed = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in printed[:9]] == ["warming_up"] * 9
    assert len(printed) == 12
    assert re.fullmatch(r"\(-?\d\.\S+, '(base|adapter)-\w{16}'\)", printed[-1])
    assert not printed[-1].startswith("(0.0,")
    exec(tables, names)
    printed = capsys.readouterr().out
    assert "expected_bps_30s: float" in printed and "move_bps_1s_mean" in printed
    exec(study, names)
    assert "best queues" in capsys.readouterr().out and (tmp_path / "study.html").is_file()


def test_the_market_maker(tmp_path):
    """An untrained base stands in for the page's, which takes most of a minute to train."""
    python = os.environ.get("LOB_TEST_HFTBACKTEST")
    if not python:
        lacking("needs hftbacktest; set LOB_TEST_HFTBACKTEST to the python of its environment")
    captures = sorted(data("binance/raw").glob("ethusd_perp_*.gz"))
    (tmp_path / "unseen.safetensors").write_bytes(base().to_bytes())

    def words(line):
        given = shlex.split(line)[1:]
        at = given.index("ethusd_perp_*.gz")
        return [*given[:at], *map(str, captures), *given[at + 1 :]]

    _, replay, _, backtest = blocks(PAGE, "sh")[1].splitlines()
    streamer(*words(replay), cwd=tmp_path)
    script, *arguments = words(backtest)
    printed = subprocess.check_output([python, ROOT / script, *arguments], cwd=tmp_path, text=True)
    without, with_skew = re.findall(r"the forecast: (\d+) fills, (\S+) bps a fill", printed)
    assert without == ("553", "-1.03")  # which depends on no forecast but for its times
    assert with_skew != without
    assert f"{without[0]} fills" in text_of(PAGE)


def test_the_page_on_signals_finds_a_venue_that_leads(tmp_path, monkeypatch):
    """The leader has the very books of BTC, a second before it."""
    books = market(("BTC",), 20_000)
    leading = replace(books, ts_ns=books.ts_ns - 10**9)
    for folder, rows in [("my-data", books), ("binance", leading)]:
        (tmp_path / folder).mkdir()
        write_parquet([rows], tmp_path / folder / "books.parquet")
    monkeypatch.chdir(tmp_path)
    exec(*blocks("docs/signals.md", "python"), {})
    replay, explain = commands("docs/signals.md")
    streamer(*replay, "--no-adapt", cwd=tmp_path)
    printed = streamer(*explain, cwd=tmp_path).stdout
    for row in re.findall(r"^\| `(signal .*?)`", text_of("docs/signals.md"), re.MULTILINE):
        assert f"{row}  " in printed
    gains = re.search(r"signal binance_price  (.*)", printed)[1]
    _, at_one_second, *_ = re.findall(r"(\S+) \(", gains)
    assert float(at_one_second) > 20
