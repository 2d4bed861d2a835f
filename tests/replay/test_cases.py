"""Small inputs modelled on files that people have published, read in place."""

import re

import numpy as np
import pytest

from replay.errors import DataError
from tests.replay.recordings import names, summarised, tops
from tests.shared_data import data

pytestmark = pytest.mark.slow

PLAIN = "100x5 / 100.5x6"
OKX = {"ABC-USDT": ["50x5 / 50.1x4", "50x5 / 50.1x4", "50x5 / 50.2x6"]}
CHINESE = {"zz2405": ["3000x5 / 3001x6", "3000x7 / 3001x6"]}
ORDERS = {"ABC": ["20x100 / -", "20x100 / 20.02x200", "20x150 / 20.02x200", "20x150 / -"]}


def case(name, **options):
    return summarised(data(f"../cases/{name}"), **options)


@pytest.mark.parametrize(
    ("name", "options", "wanted"),
    [
        ("okx_download.data", {}, OKX),
        ("okx_download.data", {"layout": "updates"}, OKX),
        ("okx_download.tar.gz", {}, OKX),
        ("bybit_download.data", {}, {"ABCUSDT": ["50x5 / 50.1x4"] * 2 + ["50x5 / 50.9x2"]}),
        ("binance_t_depth", {}, {"ABCUSDT": ["50x5 / 50.1x4", "50x3 / 50.1x4", "50x3 / 50.1x9"]}),
        ("binance_book_ticker", {}, {"ABCUSDT": [f"50x{size} / 50.1x4" for size in (5, 6, 7)]}),
        ("hyperliquid.jsonl", {}, {"ABC": ["50x5 / 50.1x4"] * 3}),
        ("coinbase_level2.jsonl", {}, {"ABC-USD": ["50x5 / 50.1x4", "50x3 / 50.1x4"]}),
        ("mbo.csv", {}, ORDERS),
        ("mbo.csv", {"layout": "updates"}, ORDERS),
        ("mbp1.dbn", {}, {"7": ["20x5 / 21x6", "20x6 / 21x6"]}),
        ("array.json", {}, {"ABC": [PLAIN] * 2}),
        ("jsonl_comment.jsonl", {}, {"ABC": [PLAIN] * 2}),
        ("jsonl_one_nan.jsonl", {}, {"ABC": [PLAIN] * 3}),
        ("jsonl_symbol_spaces.jsonl", {}, {"ABC": [PLAIN] * 3}),
        ("jsonl_level_objects.jsonl", {}, {"ABC": ["0.41x5 / 0.43x6"] * 3}),
        ("kite_depth.csv", {}, {"ABC": [PLAIN] * 3}),
        ("cn_headers_utf8.csv", {}, CHINESE),
        ("cn_headers_gbk.csv", {"encoding": "gbk"}, CHINESE),
        (
            "ccxt_null_timestamp.jsonl",
            {"time_column": "local_time"},
            {"ABC/USD": [PLAIN, "100x5 / 100.5x7", "100x5 / 100.5x8"]},
        ),
        (
            "jsonl_ticker_key.jsonl",
            {},
            {
                "AAA": ["100x5 / 100.25x6", "100.5x5 / 100.75x6"],
                "BBB": ["7x5 / 7.25x6", "7.5x5 / 7.75x6"],
            },
        ),
        (
            "dbn_two_publishers.csv",
            {},
            {
                "40:ABC": ["20x100 / 20.02x200", "20x100 / 20.02x300"],
                "41:ABC": ["19.5x5 / 20.1x5", "19.5x5 / 20.1x9"],
            },
        ),
        (
            "kite_instrument_token.csv",
            {},
            {
                "1001": ["2500x50 / 2500.5x60", "2500.05x40 / 2500.5x60"],
                "2002": ["140.1x700 / 140.15x300", "140.1x650 / 140.15x300"],
            },
        ),
    ],
)
def test_a_case_gives_its_books(name, options, wanted):
    books, _ = case(name, **options)
    symbols = np.array(names(books))
    assert {symbol: tops(books[symbols == symbol]) for symbol in set(symbols)} == wanted


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("wide_diffs.csv", {}, "diffs.*size of 0 at the best level or between filled ones"),
        ("optiver", {"time_unit": "s", "date": "2024-03-11"}, "starts anew with each `time_id`"),
        ("prefixed_capture.txt", {}, "raw capture of an unsupported feed"),
        ("cn_headers_gbk.csv", {}, "not UTF-8 text; set --encoding"),
        ("kalshi_yes_no.csv", {}, "both bids, as Kalshi gives them"),
        ("ib_depth.csv", {"layout": "updates"}, "inserts and deletes by `position`"),
        ("nautilus_quotes.parquet", {}, "NautilusTrader"),
        ("no_sizes.csv", {}, "no column holds the ask size$"),
        ("json_array_rows", {}, "its rows are JSON lists, which have no column names"),
        ("numeric_side", {}, "set --layout to snapshots"),
        ("tick_prints", {}, "found no books, only trades"),
        ("negative_spread_prices", {}, "prices must be above zero$"),
        ("time_between_blocks.csv", {}, "line 2: it has 2 fields, and the other rows have 4$"),
    ],
)
def test_a_case_is_refused_with_its_cause(name, options, cause):
    with pytest.raises(DataError, match=cause):
        case(name, **options)


@pytest.mark.parametrize(
    ("name", "symbol", "books", "trades"),
    [
        ("maker_side_table", "ABC", 6, ["buy 2 at 50.1", "sell 2 at 50"] * 20),
        ("signed_trade_sizes", "ABC", 6, ["sell 2 at 50", "buy 3 at 50.1"] * 3),
        ("trade_partition", "abc", 4, ["unknown 2 at 50.1"] * 3),
        ("slash_symbol", "ABC/USD", 4, ["buy 2 at 50.1"] * 3),
    ],
)
def test_a_case_gives_its_trades_among_its_books(name, symbol, books, trades):
    rows, notes = case(name)
    assert names(rows) == [symbol] * (books + len(trades))
    assert tops(rows[rows.is_trade]) == trades
    assert any("turned the trades' sides" in note for note in notes) == ("maker" in name)


def test_the_advice_for_sides_in_numbers_gives_each_book_of_a_minute():
    books, _ = case("numeric_side", layout="snapshots")
    assert len(books) == 6
    assert books.levels[0, :8].tolist() == [505, 4, 500, 5, 506, 6, 499, 3]


def test_a_column_of_codes_in_two_blocks_names_two_symbols():
    assert names(case("unknown_symbol_column")[0]) == ["0011"] * 20 + ["7722"] * 20


def test_lists_win_over_the_best_quotes():
    books, _ = case("best_and_lists.csv")
    assert books.levels[0, 2:12:4].tolist() == [100, 99.5, 99]


@pytest.mark.parametrize(
    ("name", "first"),
    [("ctp_night.csv", "2024-03-11T21:00:00.5"), ("cn_headers_utf8.csv", "2024-03-12T09:00:00.5")],
)
def test_chinese_futures_have_their_dates_and_milliseconds(name, first):
    books, _ = case(name)
    assert books.ts_ns[0].astype("M8[ns]") == np.datetime64(first)
    assert (np.diff(books.ts_ns) > 0).all()


def test_a_missed_delete_is_made_up_for_and_counted():
    books, notes = case("stale_level.csv")
    assert tops(books) == ["100x5 / 101x4", "98x5 / 99x3", "98x6 / 99x3", "98x6 / 99x7"]
    assert any(re.match("dropped 1 old level", note) for note in notes)
