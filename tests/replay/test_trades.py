"""Trades from files, their places among the books, and files that overlap."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replay.errors import DataError
from replay.files.inputs import ReadOptions, read, read_columns, read_signals, read_tables
from replay.files.merge import RowSource, merge
from replay.files.overlap import without_overlap
from replay.files.placing import with_trades
from replay.files.signal_tables import with_signals
from replay.files.writing import write_tables
from replay.market.books import COLUMNS, Books, concat
from tests.replay.recordings import (
    market,
    names,
    read_all,
    table_of,
    tops,
    write_lines,
    write_table,
)

S = 1_710_421_200
BOOK = "symbol ts bid bid_size ask ask_size"
TRADE = "symbol ts price size side"


def books(*stamped, symbol="A"):
    """A table of books from (second, bid size) pairs."""
    return table_of([(symbol, S + second, 9, size, 10, 1) for second, size in stamped], BOOK)


def trades(*stamped, symbol="A"):
    return table_of([(symbol, S + second, 10, size, "buy") for second, size in stamped], TRADE)


def sizes(rows):
    """Each book's bid size, and each trade's size negated."""
    trade_sizes = np.zeros(len(rows)) if rows.trade is None else rows.trade[:, 1]
    return np.where(rows.is_trade, -trade_sizes, rows.levels[:, 3]).astype(int).tolist()


@pytest.mark.parametrize("container", ["csv", "jsonl", "parquet"])
def test_a_trade_goes_before_the_last_book_of_its_timestamp(tmp_path, container):
    write_table(tmp_path / "books" / "A.parquet", books((1, 1), (1, 2), (1, 3), (3, 4)))
    write_table(tmp_path / f"A.{container}", trades((0, 5), (1, 6), (1, 7), (2, 8), (4, 9)))
    assert sizes(read_all(tmp_path)) == [-5, 1, 2, -6, -7, 3, -8, 4, -9]


def random_rows(random, count, is_trade):
    """Rows of three symbols with many equal stamps. The first level numbers each row."""
    levels = np.full((count, len(COLUMNS)), np.nan)
    levels[:, 0] = np.arange(count)
    ts_ns = 10**18 + np.sort(random.integers(count // 3, size=count))
    trade = np.ones((count, 3)) if is_trade else None
    return Books("ABC", random.integers(3, size=count).astype(np.int32), ts_ns, levels, trade=trade)


def in_pieces(rows, size):
    return lambda: (rows[start : start + size] for start in range(0, len(rows), size))


@pytest.mark.parametrize("seed", range(6))
def test_the_rule_holds_for_each_symbol_however_the_files_are_cut(seed):
    random = np.random.default_rng(seed)
    plain = random_rows(random, 300, False)
    traded = random_rows(random, 330, True)
    pieces = [in_pieces(rows, random.integers(1, 60)) for rows in (plain, traded)]
    got = concat(list(with_trades(*pieces, lambda count: None)))
    assert got.levels[~got.is_trade, 0].tolist() == list(range(300))
    assert (np.diff(got.ts_ns) >= 0).all()
    for number, symbol in enumerate("ABC"):
        own = plain[plain.symbol_id == number]
        is_last = np.append(np.diff(own.ts_ns) > 0, True)
        turns = [(*row,) for row in zip(own.ts_ns, 2 * is_last, own.levels[:, 0], strict=True)]
        own = traded[traded.symbol_id == number]
        turns += [(ts_ns, 1, row) for ts_ns, row in zip(own.ts_ns, own.levels[:, 0], strict=True)]
        rows = got[np.array(names(got)) == symbol]
        wanted = [(turn == 1, row) for _, turn, row in sorted(turns)]
        assert list(zip(rows.is_trade, rows.levels[:, 0], strict=True)) == wanted


def test_no_trade_comes_before_an_earlier_book_of_a_symbol_whose_clock_lags(tmp_path):
    rows = [row for step in range(20) for row in (("A", S + 5 + step), ("B", S + step))]
    write_table(tmp_path / "books.csv", table_of([(*row, 9, 1, 10, 1) for row in rows], BOOK))
    write_table(tmp_path / "trades.csv", trades((7, 1), (12, 1), symbol="B"))
    got = read_all(tmp_path, symbol="B")
    assert (np.diff(got.ts_ns) >= 0).all()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "deribit_trades_2024-03-14_A.csv",
            "exchange,symbol,timestamp,local_timestamp,id,side,price,amount\n"
            f"deribit,A,{S}500000,{S}900000,x1,sell,9,2",
        ),
        (
            "A-trades-2024-03-14.csv",
            f"id,price,qty,quote_qty,time,is_buyer_maker\n1,9,2,18,{S}500,true",
        ),
        ("A-trades-2024-03-14.csv", f"1,9.0,2.0,18.0,{S}500000,True,True"),
        ("A-aggTrades-2024-03.csv", f"1,9.0,2.0,5,6,{S}500,True,True"),
        (
            "A2024-03-14.csv",
            "timestamp,symbol,side,size,price,tickDirection,trdMatchID,grossValue\n"
            f"{S}.5,A,Sell,2,9,MinusTick,ab-1,18",
        ),
        ("A_2024-03-14.csv", f"id,timestamp,price,volume,side\n1,{S}500,9,2,sell"),
        ("day.csv", f"instrument_name,trade_id,side,price,size,created_time\nA,1,sell,9,2,{S}500"),
        (
            "A-trades-2024-03-14.csv",
            "trade_id/交易id,side/交易方向,size/数量,price/价格,created_time/成交时间\n"
            f"1,sell,2,9,{S}500",
        ),
        (
            "day.csv",
            "ts_recv,ts_event,rtype,publisher_id,action,side,price,size,flags,symbol\n"
            f"{S}500000000,{S}000000000,0,1,T,A,9000000000,2,0,A",
        ),
        ("trades.csv", f"time,px,qty,aggressor\n{S}500,9,2,-1"),
        ("capture.jsonl", f'{{"e":"trade","E":{S}500,"s":"A","p":"9","q":"2","m":true}}'),
    ],
    ids=range(11),
)
def test_the_vendors_trade_files(tmp_path, name, text):
    (tmp_path / name).write_text(f"{text}\n", encoding="utf-8")
    write_table(tmp_path / "books.csv", books((0, 1), (1, 2)))
    got = read_all(tmp_path)
    assert tops(got) == ["9x1 / 10x1", "sell 2 at 9", "9x2 / 10x1"]
    assert (names(got), got.ts_ns[1]) == (["A"] * 3, S * 10**9 + 5 * 10**8)


@pytest.mark.parametrize(
    ("name", "above", "before"),
    [
        ("prints.csv", "Symbol,TS,Price,Size,Side", ""),
        ("prints.csv", ",symbol,ts,price,size,side", "0,"),
        ("prints.csv", "Trades of A, Nasdaq, March 14, 2024\nsymbol,ts,price,size,side", ""),
        ("prints.csv", "From,2024-03-14,To,2024-03-15,\n\nsymbol,ts,price,size,side", ""),
        ("liquidation-study/prints.csv", "symbol,ts,price,size,side", ""),
    ],
)
def test_the_trade_table_as_people_save_it(tmp_path, name, above, before):
    write_lines(tmp_path / name, [above, f"{before}A,{S + 1},9,2,sell"])
    write_table(tmp_path / "books.csv", books((0, 1), (2, 2)))
    assert tops(read_all(tmp_path)) == ["9x1 / 10x1", "sell 2 at 9", "9x2 / 10x1"]


@pytest.mark.parametrize("name", ["x_liquidations_A.csv", "x_liquidations/2024/A.csv"])
def test_liquidations_are_not_counted_as_more_trades(tmp_path, name):
    write_table(tmp_path / name, trades((1, 2)))
    write_table(tmp_path / "books.csv", books((0, 1)))
    assert sizes(read_all(tmp_path)) == [1]


def write_nameless(path, table):
    del table["symbol"]
    write_table(path, table)


@pytest.mark.parametrize(
    ("of_books", "of_trades"),
    [
        ("{}_books", "{}_trades"),
        ("{}_orderbook_2024-03-14", "{}_trades_2024-03-14"),
        ("quotes-{}", "trades-{}"),
        ("{} Quotes", "{} Time and Sales"),
        ("{}_L2_data", "{}_trades"),
        ("books/{}", "trades/{}"),
    ],
)
def test_files_with_no_symbols_find_each_other_by_name(tmp_path, of_books, of_trades):
    symbols = ["AB", "CD.L"]
    for symbol in symbols:
        write_nameless(tmp_path / f"{of_books.format(symbol)}.csv", books((0, 1)))
        write_nameless(tmp_path / f"{of_trades.format(symbol)}.csv", trades((1, 2)))
    got = read_all(tmp_path)
    assert names(got[got.is_trade]) == names(got[~got.is_trade]) == symbols
    assert names(read_all(tmp_path, symbol="AB")) == ["AB", "AB"]


@pytest.mark.parametrize(
    ("stems", "symbols"),
    [
        (["SNAP_book"], ["SNAP"]),
        (["DATA-USDT", "ETH-DATA"], ["DATA-USDT", "ETH-DATA"]),
        (["AB_book", "AB_quotes"], ["AB_book", "AB_quotes"]),
        (["book_data"], ["book_data"]),
    ],
)
def test_a_files_name_keeps_what_its_symbol_needs(tmp_path, stems, symbols):
    for stem in stems:
        write_nameless(tmp_path / f"{stem}.csv", books((0, 1)))
    assert names(read_all(tmp_path)) == symbols


def test_the_symbol_snap_is_no_word_for_a_snapshot(tmp_path):
    write_table(tmp_path / "books.csv", books((0, 1), symbol="SNAP"))
    write_table(tmp_path / "trades.csv", trades((1, 2), symbol="SNAP"))
    got = read_all(tmp_path)
    assert (names(got), sizes(got)) == (["SNAP"] * 2, [1, -2])


def test_trades_that_name_their_symbol_find_a_file_of_books_that_does_not(tmp_path):
    write_nameless(tmp_path / "A_book.csv", books((0, 1)))
    write_table(tmp_path / "trades.csv", trades((1, 2)))
    assert names(read_all(tmp_path)) == ["A", "A"]


def test_trades_among_our_messages_keep_their_order_of_arrival(tmp_path, monkeypatch):
    monkeypatch.setattr("replay.files.containers.json_rows.SAMPLE_BYTES", 100)
    book = {"symbol": "A", "ts": S, "bids": [[9, 1]], "asks": [[10, 1]]}
    trade = {"type": "trade", "symbol": "A", "ts": S - 1, "price": 9, "size": 2, "side": None}
    got = read_all(write_lines(tmp_path / "feed.jsonl", [book] * 60 + [trade, book]))
    assert tops(got[59:]) == ["9x1 / 10x1", "unknown 2 at 9", "9x1 / 10x1"]


def test_trades_that_the_file_of_books_has_too_come_once(tmp_path):
    book = {"symbol": "A", "ts": S, "bids": [[9, 1]], "asks": [[10, 1]]}
    trade = {"type": "trade", "symbol": "A", "ts": S + 1, "price": 10, "size": 2, "side": "buy"}
    write_lines(tmp_path / "feed.jsonl", [book, trade, book | {"ts": S + 2}])
    write_table(tmp_path / "trades.csv", trades((1, 2)))
    assert sizes(read_all(tmp_path)) == [1, -2, 1]


def test_trades_alone_are_refused(tmp_path):
    with pytest.raises(DataError, match="no books, only trades"):
        read_all(write_table(tmp_path / "A.csv", trades((0, 1))))


def test_converted_books_and_trades_read_back_the_same(tmp_path):
    tables = [books((1, 1), (1, 2), (2, 3)), trades((1, 6), (3, 7))]
    paths = [write_table(tmp_path / f"{i}.csv", table) for i, table in enumerate(tables)]
    out = [tmp_path / "b.parquet", tmp_path / "t.parquet"]
    assert write_tables(read(paths), *out) == (3, 2)
    assert pq.read_schema(out[0]).names == ["symbol", "ts", *COLUMNS]
    assert pq.read_schema(out[1]).names == TRADE.split()
    in_memory = concat(list(read_tables(*map(pa.table, tables))))
    assert sizes(read_all(*out)) == sizes(in_memory) == [1, -6, 2, 3, -7]


def test_the_columns_of_any_table(tmp_path):
    (tmp_path / "A.csv").write_text(
        "Time;note;x\n2024-03-14 13:00:00;a;1,5\n2024-03-14 13:00:01;b;\n"
    )
    [table] = read_columns(tmp_path / "A.csv", lambda name: name == "x")
    wanted = {"symbol": ["A", "A"], "ts": [S * 10**9, (S + 1) * 10**9], "x": [1.5, None]}
    assert table.to_pydict() == wanted


@pytest.mark.parametrize("names_in_order", [True, False])
@pytest.mark.parametrize(
    ("earlier", "later", "wanted"),
    [
        ("a1 b1 b2 b3", "b2 b3 b4 c5", [1, 1, 2, 3, 4, 5]),
        ("a1 b1 b2 b3 c4", "b2 b3 c4 c5", [1, 1, 2, 3, 4, 5]),
        ("a1 b1 b2 b3 b4", "b2 b3", [1, 1, 2, 3, 4]),
        ("a1 b1 b2", "b1 b3 c4", [1, 1, 2, 1, 3, 4]),  # the book returns to an earlier state
        ("a1 b1 b2", "b3 b1 c4", [1, 1, 2, 3, 1, 4]),
    ],
)
def test_files_that_overlap_in_whole_seconds(tmp_path, earlier, later, wanted, names_in_order):
    for name, words in zip("12" if names_in_order else "21", (earlier, later), strict=True):
        stamped = [(ord(word[0]) - ord("a"), int(word[1])) for word in words.split()]
        write_table(tmp_path / f"{name}.csv", books(*stamped))
    notes = []
    assert sizes(read_all(tmp_path, notes=notes)) == wanted
    dropped = len(f"{earlier} {later}".split()) - len(wanted)
    assert (f"left out {dropped} rows that another file has too" in notes) == (dropped > 0)


def test_equal_trades_where_one_file_ends_and_the_next_begins_are_both_real(tmp_path):
    write_table(tmp_path / "books.csv", books((0, 9)))
    write_table(tmp_path / "trades-1.csv", trades((1, 1), (2, 2)))
    write_table(tmp_path / "trades-2.csv", trades((2, 2), (3, 3), (3, 3), (4, 4)))
    write_table(tmp_path / "trades-3.csv", trades((3, 3), (3, 3), (4, 4), (5, 5)))
    assert sizes(read_all(tmp_path)) == [9, -1, -2, -2, -3, -3, -4, -5]


@pytest.mark.parametrize("seed", range(6))
def test_any_overlapping_stretches_of_a_stream_give_each_symbol_its_rows_once(seed):
    random = np.random.default_rng(seed)
    whole = random_rows(random, 400, False)
    cuts = np.sort(random.choice(np.arange(40, 400, 40), 4, replace=False)).tolist()
    parts = [
        whole[a - random.integers(30) * bool(a) : b]
        for a, b in zip([0, *cuts], [*cuts, 400], strict=True)
    ]
    streams = [RowSource("", in_pieces(parts[i], 17)) for i in random.permutation(5)]
    got = concat(list(merge(streams, without_overlap)))
    for number, symbol in enumerate("ABC"):
        rows = got.levels[np.array(names(got)) == symbol, 0]
        assert rows.tolist() == np.flatnonzero(whole.symbol_id == number).tolist()


@pytest.mark.parametrize("container", ["csv", "parquet"])
def test_a_row_with_a_price_and_no_levels_is_a_trade(tmp_path, container):
    rows = [("A", S, 9, 1, 10, 1, None, None, None), ("A", S, None, None, None, None, 10, 2, "buy")]
    path = write_table(tmp_path / f"A.{container}", table_of(rows, f"{BOOK} price size side"))
    assert tops(read_all(path)) == ["9x1 / 10x1", "buy 2 at 10"]


def test_our_messages_keep_their_losses_and_their_recorded_times(tmp_path):
    book = {"symbol": "A", "ts": S, "bids": [[9, 1]], "asks": [[10, 1]]}
    lines = [book, book | {"after_loss": True, "recorded_ts": 10**18 + 1}]
    got = read_all(write_lines(tmp_path / "feed.jsonl", lines))
    assert got.after_loss.tolist() == [False, True]
    assert got.source_ns.tolist() == [S * 10**9, 10**18 + 1]


def test_converted_trades_keep_their_recorded_times_as_the_books_do(tmp_path):
    book = {"symbol": "A", "ts": S, "bids": [[9, 1]], "asks": [[10, 1]], "recorded_ts": 10**18}
    trade = {"type": "trade", "symbol": "A", "ts": S + 1, "price": 9, "size": 2}
    path = write_lines(tmp_path / "feed.jsonl", [book, trade | {"recorded_ts": 10**18 + 5}])
    out = [tmp_path / "b.parquet", tmp_path / "t.parquet"]
    write_tables(read([path]), *out)
    assert read_all(*out).source_ns.tolist() == [10**18, 10**18 + 5]


def test_tables_in_memory_tell_of_the_rows_that_are_left_out():
    rows = [(S, "update", [[8, 1]], []), (S + 1, "snapshot", [[9, 1]], [[10, 1]])]
    rows.append((S + 2, "update", [[9, 2]], []))
    with pytest.warns(UserWarning, match="passed over 1 updates"):
        list(read_tables(pa.table(table_of(rows, "ts type bids asks"))))


@pytest.mark.parametrize("text", ["ts,x\n{},1.5\n", "Ts;x\n{};1,5\n", "A title\nts\tx\n{}\t1.5\n"])
def test_a_table_of_one_signal_needs_only_two_columns(tmp_path, text):
    (tmp_path / "alpha.csv").write_text(text.format("2024-03-14 13:00:00"))
    [table] = read_signals(tmp_path / "alpha.csv", ReadOptions(symbol="A"))
    assert table.to_pydict() == {"symbol": ["A"], "ts": [S * 10**9], "x": [1.5]}


def with_signal(tmp_path, symbols, name):
    """The symbols that get a signal from a file of two columns."""
    books = market(symbols)
    (tmp_path / name).write_text(f"ts,x\n{books.ts_ns[5]},1.5\n")
    pieces = read_signals(tmp_path / name, ReadOptions())
    rows = concat(list(with_signals(iter([books]), pieces, name, pytest.fail)))
    return names(rows[rows.is_signal])


def test_signals_without_a_symbol_are_of_their_files_name_or_of_the_only_symbol(tmp_path):
    assert with_signal(tmp_path, ["A", "B"], "B.csv") == ["B"]
    assert with_signal(tmp_path, ["A"], "alpha.csv") == ["A"]
    with pytest.raises(DataError, match=r"alpha\.csv: it names no symbol, and the books have sev"):
        with_signal(tmp_path, ["A", "B"], "alpha.csv")
