"""The commands and snippets of docs/python.md run."""

import os
import re
import shlex
import subprocess

import pytest

from tests.daemons import streamer
from tests.engine.runs import base
from tests.manual import ROOT, blocks, commands, text_of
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
