"""Changed levels and single orders are never taken for whole books, and no update is dropped."""

import json

import numpy as np
import pytest

from replay.errors import DataError
from replay.feeds.exchanges import FORMS
from replay.feeds.forms import parse
from replay.market.books import BUY, SELL
from replay.market.messages import TRADE
from tests.replay.recordings import names, read_all, table_of, tops, write_lines, write_table

MS = 1_710_421_200_000
DIFFS = [(MS, [[9, 1], [8, 2]], [[10, 1]]), (MS + 1, [[9, 0]], []), (MS + 2, [], [[10, 5]])]
AFTER_DIFFS = ["9x1 / 10x1", "8x2 / 10x1", "8x2 / 10x5"]
DATABENTO = "ts_recv ts_event rtype publisher_id action side price size flags symbol"


@pytest.mark.parametrize("container", ["csv", "jsonl", "parquet"])
def test_diffs_with_no_flag_are_refused_and_the_advice_gives_their_books(tmp_path, container):
    path = write_table(tmp_path / f"A.{container}", table_of(DIFFS, "ts bids asks"))
    with pytest.raises(DataError, match=r"diffs.*--layout updates"):
        read_all(path)
    assert tops(read_all(path, layout="updates")) == AFTER_DIFFS


def test_a_size_of_0_beyond_the_filled_levels_is_an_absent_level(tmp_path):
    rows = [(MS + step, 9, 1, 8, 0, 10, 1, 11, 0) for step in range(3)]
    header = "ts bid_px_1 bid_sz_1 bid_px_2 bid_sz_2 ask_px_1 ask_sz_1 ask_px_2 ask_sz_2"
    books = read_all(write_table(tmp_path / "A.csv", table_of(rows, header)))
    assert tops(books) == ["9x1 / 10x1"] * 3
    assert np.isnan(books.levels[:, 4:]).all()


def test_numbered_rows_of_diffs_are_refused(tmp_path):
    rows = [(MS, "bid", 1, 9, 1), (MS, "ask", 1, 10, 1), (MS + 1, "bid", 1, 9, 0)]
    with pytest.raises(DataError, match="diffs"):
        read_all(write_table(tmp_path / "A.csv", table_of(rows, "ts side level price size")))


@pytest.mark.parametrize("layout", [None, "updates", "snapshots"])
@pytest.mark.parametrize("words", [("add", "cancel"), ("created", "deleted"), (1, 3)])
def test_events_of_single_orders_are_refused_whatever_the_layout(tmp_path, layout, words):
    rows = [(MS, 7, words[0], "buy", 9, 1), (MS + 1, 7, words[1], "buy", 9, 1)]
    path = write_table(tmp_path / "A.csv", table_of(rows, "ts order_id type side price size"))
    with pytest.raises(DataError, match="`type` shows that its rows are events of single orders"):
        read_all(path, layout=layout)


def test_whole_books_of_single_orders_are_summed(tmp_path):
    rows = [
        (MS, 1, "bid", 9, 1),
        (MS, 2, "ask", 10, 2),
        (MS, 3, "bid", 9, 4),
        (MS, 4, "ask", 10, 1),
    ]
    path = write_table(tmp_path / "A.csv", table_of(rows, "ts order_id side price size"))
    assert tops(read_all(path, layout="snapshots")) == ["9x5 / 10x3"]


def test_unmarked_updates_follow_the_snapshot_file_beside_them(tmp_path):
    header = "ts side price size"
    snapshot = [(MS, "bid", 9, 1), (MS, "bid", 8, 2), (MS, "ask", 10, 1)]
    write_table(tmp_path / "A_snapshot.csv", table_of(snapshot, header))
    updates = [(MS + 1, "bid", 9, 0), (MS + 2, "ask", 10, 5)]
    write_table(tmp_path / "A_updates.csv", table_of(updates, header))
    with pytest.raises(DataError, match=r"A_updates\.csv.*--layout"):
        read_all(tmp_path)
    assert tops(read_all(tmp_path, layout="updates")) == AFTER_DIFFS


def test_a_gap_in_our_sequence_waits_for_a_snapshot_which_opens_a_run(tmp_path):
    def message(kind, sequence, size):
        sides = {"bids": [[9, size]], "asks": [[10, 1]]}
        return {"symbol": "A", "ts": MS + sequence, "type": kind, "sequence": sequence} | sides

    steps = [("snapshot", 1), ("update", 2), ("update", 4), ("update", 5), ("snapshot", 6)]
    notes = []
    path = write_lines(tmp_path / "feed.jsonl", [message(*step, step[1]) for step in steps])
    books = read_all(path, notes=notes)
    assert tops(books) == ["9x1 / 10x1", "9x2 / 10x1", "9x6 / 10x1"]
    assert books.after_loss.tolist() == [False, False, True]
    assert notes[-1] == "passed over 2 updates that had no snapshot to follow"


def depth_update(number, bids):
    fields = {"E": MS + number, "s": "AB", "U": number, "u": number, "b": bids, "a": []}
    return {"e": "depthUpdate"} | fields


def rest_snapshot(number, bids):
    return {"lastUpdateId": number, "bids": bids, "asks": [["10", "1"]]}


@pytest.mark.parametrize("place", [1, 2, 3, 4])
def test_a_later_binance_snapshot_adds_its_deeper_levels_whenever_it_arrives(tmp_path, place):
    lines = [
        rest_snapshot(1, [["9", "1"]]),
        depth_update(2, [["9", "2"]]),
        depth_update(3, [["9", "3"]]),
        depth_update(4, [["9", "4"]]),
        depth_update(5, [["9", "0"]]),
    ]
    lines.insert(place, rest_snapshot(3, [["9", "3"], ["7", "6"]]))
    books = read_all(write_lines(tmp_path / "capture", lines))
    assert tops(books) == ["9x2 / 10x1", "9x3 / 10x1", "9x4 / 10x1", "7x6 / 10x1"]


def test_a_binance_snapshot_in_a_file_of_its_own(tmp_path):
    (tmp_path / "snapshot.json").write_text(json.dumps(rest_snapshot(2, [["9", "1"]]), indent=2))
    updates = [depth_update(number, [["9", str(number)]]) for number in (2, 3, 4)]
    write_lines(tmp_path / "diffs.jsonl", updates)
    books = read_all(tmp_path)
    assert (names(books), tops(books)) == (["AB"] * 2, ["9x3 / 10x1", "9x4 / 10x1"])
    with pytest.raises(DataError, match="no snapshot to follow; give the file that has"):
        read_all(tmp_path / "diffs.jsonl")


def test_updates_without_a_snapshot_are_called_whole_books_only_if_they_can_be(tmp_path):
    lines = [depth_update(number, [["9", str(number)]]) | {"a": [["10", "1"]]} for number in (1, 2)]
    path = write_lines(tmp_path / "capture", lines)
    with pytest.raises(DataError, match="--layout snapshots"):
        read_all(path)
    assert tops(read_all(path, layout="snapshots")) == ["9x1 / 10x1", "9x2 / 10x1"]
    with pytest.raises(DataError, match=r"has the snapshot too$"):
        read_all(write_lines(path, [*lines, depth_update(3, [["9", "0"]])]))


def test_binance_polls_take_their_time_from_the_line_or_the_name(tmp_path):
    polls = [rest_snapshot(number, [["9", str(number)]]) for number in (1, 2)]
    for number, poll in enumerate(polls):
        write_lines(tmp_path / "AB" / f"{MS + number}.json", [poll])
    lines = [f"{MS + number} {json.dumps(poll)}" for number, poll in enumerate(polls)]
    for path in (tmp_path / "AB", write_lines(tmp_path / "AB.log", lines)):
        books = read_all(path)
        assert (names(books), tops(books)) == (["AB"] * 2, ["9x1 / 10x1", "9x2 / 10x1"])
        assert books.ts_ns.tolist() == [MS * 10**6, (MS + 1) * 10**6]
    with pytest.raises(DataError, match="no time"):
        read_all(write_lines(tmp_path / "timeless.jsonl", polls))


def test_databento_gives_a_book_only_at_the_end_of_an_event_and_its_trades(tmp_path):
    records = [
        ("A", "B", 0, 128, 5),
        ("T", "A", 2, 0, 5),
        ("C", "B", 2, 0, 3),
        ("C", "B", 1, 130, 2),
    ]
    rows = [
        (MS * 10**6 + i, MS * 10**6, 1, 2, action, side, 9.5, size, flags, "A", 9.5, bid, 10.5, 1)
        for i, (action, side, size, flags, bid) in enumerate(records)
    ]
    header = f"{DATABENTO} bid_px_00 bid_sz_00 ask_px_00 ask_sz_00"
    books = read_all(write_table(tmp_path / "mbp.csv", table_of(rows, header)))
    assert tops(books) == ["9.5x5 / 10.5x1", "sell 2 at 9.5", "9.5x2 / 10.5x1"]


def test_databento_orders_from_within_a_session_are_refused(tmp_path):
    rows = [
        (MS * 10**6 + order, MS * 10**6, 160, 2, "CA"[order % 2], "B", 9.5, 1, 128, "A", order)
        for order in range(40)
    ]
    path = write_table(tmp_path / "mbo.csv", table_of(rows, f"{DATABENTO} order_id"))
    with pytest.raises(DataError, match="cancels 20 orders that it never added"):
        read_all(path)
    assert tops(read_all(path, check_market=False))[-1] == "9.5x20 / -"


TRADES = {
    "binance": {"e": "aggTrade", "E": MS, "s": "AB", "p": "9.5", "q": "2", "m": False},
    "bybit": {
        "topic": "publicTrade.AB",
        "type": "snapshot",
        "data": [{"T": MS, "s": "AB", "S": "Buy", "v": "2", "p": "9.5"}],
    },
    "okx": {
        "arg": {"channel": "trades", "instId": "AB"},
        "data": [{"tradeId": "1", "px": "9.5", "sz": "2", "side": "buy", "ts": MS}],
    },
    "coinbase": {
        "type": "match",
        "product_id": "AB",
        "time": MS,
        "side": "sell",
        "price": "9.5",
        "size": "2",
    },
    "hyperliquid": {
        "channel": "trades",
        "data": [{"coin": "AB", "side": "B", "px": "9.5", "sz": "2", "time": MS, "hash": "0x1"}],
    },
}


@pytest.mark.parametrize("venue", TRADES)
def test_each_exchange_gives_the_aggressor_of_a_trade(venue):
    [trade] = parse(FORMS, json.dumps(TRADES[venue]).encode())
    assert (trade.venue, trade.type, trade.symbol, trade.ts) == (venue, TRADE, "AB", MS)
    assert (trade.price, trade.size, trade.side) == (9.5, 2, BUY)


def test_a_trade_of_cryptofeed():
    message = {"exchange": "X", "symbol": "AB", "side": "sell", "amount": 2, "price": 9.5}
    [trade] = parse(
        FORMS, json.dumps(message | {"timestamp": None, "receipt_timestamp": 5.5}).encode()
    )
    assert (trade.symbol, trade.ts, trade.side) == ("X:AB", 5.5, SELL)


def test_a_message_of_no_known_form_gives_none_and_a_broken_one_names_its_fault():
    assert parse(FORMS, b'{"event": "subscribe", "arg": {"instId": "AB"}}') == []
    with pytest.raises(ValueError, match=r"\$\.bids\[0\]"):
        parse(FORMS, json.dumps(depth_update(1, [["9"]])).encode())


@pytest.mark.parametrize(("kind", "size"), [("delta", 2), ("set", -2)])
def test_differences_of_size_are_not_taken_for_sizes(tmp_path, kind, size):
    rows = [(MS, 1, 1, "b", "snap", 9, 5), (MS + 1, 2, 2, "b", kind, 9, size)]
    header = "timestamp first_update_id last_update_id side update_type price qty"
    with pytest.raises(DataError, match=r"line 3: .*only a level's new size can be read"):
        read_all(write_table(tmp_path / "A.csv", table_of(rows, header)))


def test_binance_futures_skip_numbers_so_without_pu_no_skip_is_a_gap(tmp_path):
    header = "timestamp first_update_id last_update_id side update_type price qty"
    snapshot = [(MS, 20, 20, "b", "snap", 9, 5), (MS, 20, 20, "a", "snap", 10, 1)]
    updates = [(MS + n, n - 3, n, "b", "set", 9, n) for n in (12, 22, 32)]
    write_table(tmp_path / "A_depth_snap.csv", table_of(snapshot, header))
    write_table(tmp_path / "A_depth_update.csv", table_of(updates, header))
    assert tops(read_all(tmp_path)) == ["9x5 / 10x1", "9x22 / 10x1", "9x32 / 10x1"]


def test_a_bad_value_in_a_file_of_snapshots_alone_is_left_for_the_sequencer(tmp_path):
    rows = [(MS + size, "snapshot", [[9, size or np.nan]], [[10, 1]]) for size in (0, 1)]
    books = read_all(write_table(tmp_path / "A.jsonl", table_of(rows, "ts type bids asks")))
    assert tops(books) == ["9xnan / 10x1", "9x1 / 10x1"]


def test_diffs_that_delete_nothing_are_known_by_their_few_levels(tmp_path):
    whole = (MS, [[90 - level, 1] for level in range(9)], [[91 + level, 1] for level in range(9)])
    rows = [whole, *((MS + step, [[85, step]], [[91, step]]) for step in range(1, 4))]
    path = write_table(tmp_path / "A.jsonl", table_of(rows, "ts bids asks"))
    with pytest.raises(DataError, match=r"diffs.*few levels"):
        read_all(path)
    assert tops(read_all(path, layout="updates"))[-1] == "90x1 / 91x3"


def test_updates_of_numbered_orders_are_refused(tmp_path):
    rows = [(MS, 1, "bid", 9, 1), (MS + 1, 2, "bid", 9, 4)]
    path = write_table(tmp_path / "A.csv", table_of(rows, "ts order_id side price size"))
    with pytest.raises(DataError, match="`order_id` shows that its rows are events of single"):
        read_all(path, layout="updates")


def test_the_advice_for_columns_that_differ_only_in_case_gives_their_books(tmp_path):
    path = write_lines(tmp_path / "A.jsonl", [{"E": MS, "b": 9, "B": 1, "a": 10, "A": 2}] * 2)
    with pytest.raises(DataError, match="--level-columns"):
        read_all(path)
    assert tops(read_all(path, level_columns="a,A,b,B")) == ["9x1 / 10x2"] * 2


@pytest.mark.parametrize(
    ("second_day", "wanted"),
    [([("bid", 7, 1), ("ask", 8, 1)], "7x1 / 8x1"), ([("bid", 9, 4)], "9x4 / 10x1")],
    ids=["a new book", "an update"],
)
def test_a_second_file_of_unmarked_updates(tmp_path, second_day, wanted):
    for day, changes in enumerate(([("bid", 9, 1), ("ask", 10, 1)], second_day)):
        rows = [(MS + day, *change) for change in changes]
        write_table(tmp_path / f"A_part{day}.csv", table_of(rows, "ts side price size"))
    assert tops(read_all(tmp_path, layout="updates")) == ["9x1 / 10x1", wanted]


@pytest.mark.parametrize("container", ["csv", "jsonl", "parquet"])
def test_databento_in_capitals_keeps_its_scale_its_events_and_its_trades(tmp_path, container):
    header = f"{DATABENTO} bid_px_00 bid_sz_00 ask_px_00 ask_sz_00".upper()
    rows = [
        (MS * 10**6, MS * 10**6, 1, 1, action, "A", 9 * 10**9, 2, flags, "A", *book)
        for action, flags, book in (
            ("T", 0, (9 * 10**9, 3, 10**10, 1)),
            ("C", 128, (9 * 10**9, 1, 10**10, 1)),
        )
    ]
    path = write_table(tmp_path / f"export.{container}", table_of(rows, header))
    assert tops(read_all(path)) == ["sell 2 at 9", "9x1 / 10x1"]
