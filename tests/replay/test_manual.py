"""The command and the examples in docs/data-formats.md work, and the form in CONTRIBUTING.md."""

import shlex

import pyarrow.parquet as pq
import pytest
import structlog
from typer.testing import CliRunner

from replay.feeds import exchanges
from streamer.cli import app
from tests.manual import blocks
from tests.replay.recordings import read_all, tops, write_lines


def block(language, page="docs/data-formats.md"):
    (text,) = blocks(page, language)
    return text


@pytest.mark.slow
def test_the_messages_convert_to_books_and_trades_with_a_summary(tmp_path, monkeypatch):
    write_lines(tmp_path / "data" / "feed.jsonl", block("json").splitlines())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("streamer.logs.configure", lambda: None)
    with structlog.testing.capture_logs() as logs:
        result = CliRunner().invoke(app, shlex.split(block("sh"))[1:])
    assert result.stdout == "books.parquet: 3 books\ntrades.parquet: 1 trades\n"
    assert logs[-3]["event"].startswith("read 3 books and 1 trade of AAPL")
    assert pq.read_table("books.parquet")["bid_sz_00"].to_pylist() == [300, 200, 80]
    assert pq.read_table("trades.parquet")["side"].to_pylist() == ["sell"]


def test_the_form_of_a_new_exchange_reads_its_capture(tmp_path, monkeypatch):
    described = block("python", "CONTRIBUTING.md")
    assert len(described.splitlines()) < 20
    form = eval(described, vars(exchanges))
    monkeypatch.setattr("replay.files.formats.captures.FORMS", (form,))
    items = [
        {"kind": "full", "id": 5, "buys": [[9, 1], [8, 2]], "sells": [[10, 1]]},
        {"kind": "diff", "id": 8, "last_id": 5, "buys": [[9, 0]]},
    ]
    stamp = {"channel": "depth", "market": "AB", "time": 1710421200}
    path = write_lines(tmp_path / "capture", [stamp | {"data": [item]} for item in items])
    assert tops(read_all(path)) == ["9x1 / 10x1", "8x2 / 10x1"]
