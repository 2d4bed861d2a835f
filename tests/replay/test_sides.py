"""Trades' sides, checked against the last book before each."""

from dataclasses import replace

import numpy as np
import pyarrow.csv
import pytest

from replay.files.inputs import ReadOptions, read_tables
from replay.files.read_state import Reading
from replay.files.turning import with_sides_turned
from replay.market.books import BUY, SELL, Books, concat
from replay.market.sides import AGGRESSOR, MAKER, SideCheck
from tests.replay.recordings import names, summarised, table_of, tops, write_lines, write_table

S = 1_710_421_200
RIGHT = ["buy 2 at 10", "sell 2 at 9"] * 20


def rows_of(*rows):
    """Books from (second, bid, ask), and trades from (second, price, "buy" or "sell")."""
    levels = np.full((len(rows), 40), np.nan)
    trade = np.full((len(rows), 3), np.nan)
    for row, (_, first, second) in enumerate(rows):
        if isinstance(second, str):
            trade[row] = first, 1, {"buy": BUY, "sell": SELL}[second]
        else:
            levels[row, :4] = second, 1, first, 1
    ts_ns = np.array([10**18 + row[0] * 10**9 for row in rows])
    return Books(("A",), np.zeros(len(rows), np.int32), ts_ns, levels, trade=trade)


def test_a_trade_is_judged_by_the_last_book_that_is_strictly_earlier():
    voting = [
        ((0, 10, "buy"), 0),  # there is no book yet
        ((1, 9, 10), 0),
        ((2, 10, 11), 0),
        ((2, 10, 12), 0),
        ((2, 10, "buy"), AGGRESSOR),  # at the ask of second 1, though at the bid of second 2
        ((2, 10, "buy"), 0),  # its time has voted
        ((3, 11, "sell"), 0),  # within the spread
        ((4, 12, "sell"), MAKER),
    ]
    rows, votes = zip(*voting, strict=True)
    assert SideCheck().votes(rows_of(*rows)).tolist() == list(votes)


@pytest.mark.parametrize("size", [1, 7, 200])
@pytest.mark.parametrize(("wrong_in_ten", "warnings"), [(1, 0), (5, 0), (9, 1)])
def test_a_stream_of_makers_sides_is_warned_of_once(size, wrong_in_ten, warnings):
    trades = [(1 + step, 10, "sell" if step % 10 < wrong_in_ten else "buy") for step in range(99)]
    rows = rows_of((0, 9, 10), *trades)
    check = SideCheck()
    said = [line for at in range(0, 100, size) for line in check.warnings(rows[at : at + size])]
    assert len(said) == warnings
    assert all(line.startswith("the trades of A name the maker's side") for line in said)


def write_market(folder, heading, buy, sell, symbol="A"):
    """Books of 9 / 10, and trades at the ask and the bid by turns, with these words for them."""
    books = [(symbol, S + second, 9, 1, 10, 1 + second) for second in range(41)]
    write_table(folder / "books.csv", table_of(books, "symbol ts bid bid_size ask ask_size"))
    trades = [
        (symbol, S + 0.5 + step, 10 - step % 2, 2, (buy, sell)[step % 2]) for step in range(40)
    ]
    for day, part in enumerate((trades[:38], trades[38:])):
        write_table(folder / f"trades-{day}.csv", table_of(part, f"symbol ts price size {heading}"))


def said(notes, words):
    return sum(words in note for note in notes)


@pytest.mark.parametrize(
    ("heading", "buy", "sell", "is_turned"),
    [
        ("side", "buy", "sell", False),
        ("side", "sell", "buy", True),
        ("side", "ask", "bid", True),
        ("maker_side", "sell", "buy", False),
        ("is_buy", "true", "false", False),
        ("BSFlag", "B", "S", False),
        ("type", "Sell", "Buy", True),
    ],
)
def test_a_table_gives_the_aggressor_whichever_side_it_names(
    tmp_path, heading, buy, sell, is_turned
):
    write_market(tmp_path, heading, buy, sell)
    rows, notes = summarised(tmp_path)
    assert tops(rows[rows.is_trade]) == RIGHT
    assert (said(notes, "turned the trades' sides"), said(notes, "maker's side")) == (is_turned, 0)


def test_each_table_is_judged_apart(tmp_path):
    write_market(tmp_path / "one", "side", "buy", "sell", "A")
    write_market(tmp_path / "two", "side", "sell", "buy", "B")
    rows, _ = summarised(tmp_path)
    for symbol in "AB":
        assert tops(rows[rows.is_trade & (np.array(names(rows)) == symbol)]) == RIGHT


@pytest.mark.parametrize(
    ("heading", "buy", "sell"), [("side", 0, 1), ("side", 1, 2), ("foo", "x", "y")]
)
def test_a_column_that_may_hold_the_side_in_a_code_of_its_own_is_named(
    tmp_path, heading, buy, sell
):
    write_market(tmp_path, heading, buy, sell)
    rows, notes = summarised(tmp_path)
    assert set(rows.trade[rows.is_trade, 2]) == {0}
    assert said(notes, f"with no side (`{heading}` may hold it") == 1


def test_messages_keep_their_sides_as_they_do_in_kafka_and_draw_a_warning(tmp_path):
    book = {"symbol": "A", "ts": S, "bids": [[9, 1]], "asks": [[10, 1]]}
    trade = {"type": "trade", "symbol": "A", "price": 10, "size": 2, "side": "sell"}
    trades = [trade | {"ts": S + 1 + step} for step in range(40)]
    rows, notes = summarised(write_lines(tmp_path / "feed.jsonl", [book, *trades]))
    assert tops(rows[1:]) == ["sell 2 at 10"] * 40
    assert notes[-1].startswith("the trades of A name the maker's side")


def test_tables_in_memory_are_turned_with_a_warning(tmp_path):
    write_market(tmp_path, "side", "sell", "buy")
    tables = [pyarrow.csv.read_csv(tmp_path / name) for name in ("books.csv", "trades-0.csv")]
    with pytest.warns(UserWarning, match="trades: turned the trades' sides"):
        rows = concat(list(read_tables(*tables)))
    assert tops(rows[rows.is_trade]) == RIGHT[:38]


@pytest.mark.parametrize("files", [1, 2])
def test_a_users_table_of_changes_and_trades_is_turned_too(tmp_path, files):
    rows = [(S, "snapshot", "bid", 9, 1), (S, "snapshot", "ask", 10, 1)]
    rows += [(S + 1, "update", "bid", 8, 0)]
    rows += [(S + 2 + at, "trade", ("sell", "buy")[at % 2], 10 - at % 2, 2) for at in range(40)]
    for number, part in enumerate([rows] if files == 1 else [rows[:2], rows[2:]]):
        write_table(tmp_path / "A" / f"{number}.csv", table_of(part, "ts type side price size"))
    got, notes = summarised(tmp_path)
    assert tops(got[got.is_trade]) == RIGHT
    assert said(notes, "turned the trades' sides") == 1


def test_trades_in_a_batch_before_the_first_book_wait_for_the_verdict():
    later = [(3 + step, 10, "sell") for step in range(9)]
    batches = [rows_of((1, 10, "sell")), rows_of((2, 9, 10), *later)]
    batches = [replace(rows, origin=np.full(len(rows), 7)) for rows in batches]
    reading = Reading(ReadOptions(), print, trade_tables={7: "trades.csv"})
    rows = concat(list(with_sides_turned(iter(batches), reading)))
    assert tops(rows[rows.is_trade]) == ["buy 1 at 10"] * 10
