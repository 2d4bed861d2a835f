"""The command and the examples in docs/data-formats.md work, and the form in CONTRIBUTING.md."""

import shlex
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import structlog
from typer.testing import CliRunner

from replay.feeds import exchanges
from streamer.cli import app
from tests.manual import blocks
from tests.replay.recordings import read_all, summarised, tops, write_lines

PAGE = "docs/data-formats.md"


def block(language, page=PAGE):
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


def test_the_first_table_gives_the_layout_and_the_summary_that_are_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(Path("data/ABC.csv"), blocks(PAGE, "csv")[0].splitlines())
    assert summarised("data")[1] == "".join(blocks(PAGE, "text")).splitlines()


def test_every_table_opens_with_the_same_book(tmp_path):
    for table in blocks(PAGE, "csv"):
        books = read_all(write_lines(tmp_path / "ABC.csv", table.splitlines()))
        assert books.levels[0, :8].tolist() == [50.01, 4, 50, 5, 50.02, 7, 49.99, 9]
    assert tops(books) == ["50x5 / 50.01x4", "49.99x9 / 50.01x4"]
