"""The same lines give the same books from a file and from Kafka, and these are the right books."""

import json
import random
from functools import partial

import msgspec
import numpy as np
import pytest

from replay.feeds.exchanges import FORMS
from replay.feeds.forms import parse
from replay.market.books import concat
from replay.wire.decoder import Decoder
from tests.replay.recordings import names, read_all, write_lines
from tests.sources import feeds

MARKET = feeds.moments(60)
HEARTBEAT = {"type": "heartbeat", "sequence": 7, "product_id": "AB", "time": MARKET[0].iso}


def built(form):
    """A channel that opens with a snapshot, and goes on with updates."""
    return lambda at: form(at, whole=at.number == 1)


# Each feed's channels. The first gives the books, the second the trades, and the rest yield.
FEEDS = {
    "ours": [built(feeds.ours), feeds.our_trade],
    "our whole books": [feeds.our_book, feeds.our_trade],
    "binance": [
        built(feeds.binance),
        feeds.binance_trade,
        partial(feeds.binance_trade, kind="aggTrade"),
        lambda at: feeds.binance_ticker(at) if at.number > 1 else {"result": None, "id": 1},
    ],
    "binance depth": [feeds.binance_depth, partial(feeds.binance_trade, kind="aggTrade")],
    "binance polls": [feeds.binance_poll, feeds.binance_trade, feeds.binance_ticker],
    "bybit": [built(feeds.bybit), feeds.bybit_trade, partial(feeds.bybit, whole=True, depth=1)],
    "okx": [
        built(feeds.okx),
        feeds.okx_trade,
        feeds.okx_best,
        partial(feeds.okx_trade, channel="trades-all"),
    ],
    "coinbase exchange": [
        built(feeds.coinbase_exchange),
        feeds.coinbase_match,
        lambda _: HEARTBEAT,
    ],
    "coinbase": [
        built(feeds.coinbase),
        feeds.coinbase_trade,
        partial(feeds.coinbase_trade, kind="snapshot"),
    ],
    "hyperliquid": [feeds.hyperliquid, feeds.hyperliquid_trade],
    "cryptofeed": [built(feeds.cryptofeed), feeds.cryptofeed_trade],
}
UNTIMED_SNAPSHOTS = ("binance", "coinbase exchange")


def lines_of(feed, market=MARKET):
    return [channel(at) for at in market for channel in FEEDS[feed]]


def counted(lines):
    return [line | {"sequence_num": number} for number, line in enumerate(lines)]


def from_kafka(lines, seed=0, restarts=False):
    """The rows and the reasons of the rejects, with the lines cut into polls at random."""
    draw = random.Random(seed)
    values = [json.dumps(line).encode() for line in lines]
    decoder = Decoder()
    parts = []
    reasons = []
    while values:
        count = draw.choice([1, 2, 7, 40])
        poll, values = values[:count], values[count:]
        decoded = decoder.decode(poll, [b"AB"] * len(poll))
        parts.append(decoded.books)
        reasons += [reject.reason for reject in decoded.rejects]
        decoder = Decoder(decoder.dump()) if restarts else decoder
    return concat(parts), reasons


def described(rows):
    lost = np.zeros(len(rows)) if rows.after_loss is None else rows.after_loss
    trade = np.full((len(rows), 3), np.nan) if rows.trade is None else rows.trade
    return names(rows), rows.ts_ns.tolist(), np.column_stack([lost, rows.levels, trade])


@pytest.fixture
def both(tmp_path):
    """Reads lines in both ways, and gives the rows once they have proved the same."""

    def read(lines, **options):
        rows = read_all(write_lines(tmp_path / "capture.jsonl", lines))
        np.testing.assert_equal(described(from_kafka(lines, **options)[0]), described(rows))
        return rows

    return read


def assert_books(rows, market, opening_runs=()):
    books = rows[~rows.is_trade]
    assert books.ts_ns.tolist() == [at.ms * 10**6 for at in market]
    np.testing.assert_array_equal(books.levels, [at.row() for at in market])
    lost = [] if books.after_loss is None else np.flatnonzero(books.after_loss)
    assert [market[row].number for row in lost] == list(opening_runs)


@pytest.mark.parametrize(
    "notice",
    [
        json.dumps(HEARTBEAT).encode(),
        b'{"channel": "heartbeats", "events": [{"heartbeat_counter": 3}]}',
        b'{"channel": "subscriptionResponse", "data": {"method": "subscribe"}}',
        b'{"event": "subscribe", "arg": {"channel": "books", "instId": "AB"}}',
        b'{"success": true, "ret_msg": "pong", "op": "ping"}',
        b'{"result": null, "id": 1}',
        b"pong",
    ],
)
def test_a_notice_about_the_connection_is_no_reject_and_costs_no_book(notice):
    first, *later = (json.dumps(FEEDS["okx"][0](at)).encode() for at in MARKET[:3])
    decoded = Decoder().decode([first, notice, *later], [b"AB"] * 4)
    assert decoded.rejects == []
    assert_books(decoded.books, MARKET[:3])


def test_the_feeds_here_hold_every_form():
    texts = [json.dumps(line).encode() for feed in FEEDS for line in lines_of(feed, MARKET[:2])]
    assert [form for form in FORMS if not any(parse([form], text) for text in texts)] == []


@pytest.mark.parametrize("feed", FEEDS)
def test_every_form_gives_the_markets_books_and_each_trade_once(both, feed):
    rows = both(lines_of(feed), restarts=True)
    assert_books(rows, MARKET[1:] if feed in UNTIMED_SNAPSHOTS else MARKET)
    assert rows.trade[rows.is_trade].tolist() == [at.trade() for at in MARKET]


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("seed", range(3))
def test_lines_that_are_lost_repeated_or_swapped_still_give_the_same(both, feed, seed):
    draw = random.Random(seed)
    lines = []
    for at in MARKET:
        moment = draw.sample(lines_of(feed, [at]), len(FEEDS[feed]))
        if at.number % 10 == 0:
            moment.append(moment[0])
        lines += moment[at.number > 25 and draw.random() < 0.1 :]
    assert len(both(lines, seed=seed)) > 25


@pytest.mark.parametrize("form", [feeds.ours, feeds.binance, feeds.bybit, feeds.okx])
def test_after_a_gap_in_the_numbers_a_snapshot_opens_a_run(both, form):
    lines = [form(at, whole=at.number in (1, 41)) for at in MARKET if at.number != 30]
    is_untimed = form is feeds.binance
    wanted = MARKET[is_untimed:29] + MARKET[40 + is_untimed :]
    assert_books(both(lines, restarts=True), wanted, opening_runs=[41 + is_untimed])
    assert from_kafka(lines)[1] == ["sequence_gap"] + ["no_snapshot"] * 9


@pytest.mark.parametrize("place", [0, 5, 10, 20])
def test_a_fetched_snapshot_may_come_early_or_late(both, place):
    lines = [feeds.binance(at) for at in MARKET]
    lines.insert(place, feeds.binance(MARKET[9], whole=True))
    assert_books(both(lines), MARKET[10:], opening_runs=[11] if place else [])


def test_a_snapshot_that_is_older_than_a_gap_is_not_used(both):
    lines = [feeds.binance(at, whole=at.number == 1) for at in MARKET if at.number != 30]
    lines.insert(40, feeds.binance(MARKET[20], whole=True))
    assert_books(both(lines), MARKET[1:29])


def test_polls_beside_updates_give_no_books_of_their_own(both):
    lines = [feeds.binance(MARKET[0], whole=True)]
    for at in MARKET[1:]:
        lines += [feeds.binance(at), feeds.binance_poll(at)]
    assert_books(both(lines), MARKET[1:])
    assert from_kafka(lines)[1] == []


def test_polls_without_a_time_are_rejected():
    rows, reasons = from_kafka([feeds.binance(at, whole=True) for at in MARKET])
    assert (len(rows), reasons) == (0, ["bad_time"] * 59)


@pytest.mark.parametrize(
    ("shallow", "deep"),
    [
        (partial(feeds.bybit, whole=True, depth=1), feeds.bybit),
        (feeds.okx_best, feeds.okx),
    ],
)
def test_a_shallow_channel_gives_books_only_while_the_deep_one_is_silent(both, shallow, deep):
    market = [at._replace(ms=at.ms + 61_000 * (at.number > 30)) for at in MARKET]
    lines = [line for at in market for line in (shallow(at), built(deep)(at))]
    rows = both(lines, restarts=True)
    is_shallow = np.isnan(rows.levels[:, 4])
    assert rows.ts_ns[is_shallow].tolist() == [market[0].ms * 10**6, market[30].ms * 10**6]
    assert_books(rows[~is_shallow], market, opening_runs=[1, 31])
    assert set(from_kafka(lines)[1]) == {"second_channel"}


def test_orders_at_one_price_in_a_snapshot_are_one_level(both):
    lines = [built(feeds.ours)(at) for at in MARKET[:5]]
    lines[0]["bids"] = [[99.5, 1], [99.5, 2], *lines[0]["bids"]]
    assert both(lines).levels[:, 2:4].tolist() == [[99.5, 3]] * 5


def test_a_second_exchange_may_first_come_far_into_a_capture(both, monkeypatch):
    monkeypatch.setattr("replay.files.containers.json_rows.SAMPLE_BYTES", 1000)
    later = [feeds.bybit(at, whole=at is MARKET[50], symbol="CD") for at in MARKET[50:]]
    assert names(both(lines_of("hyperliquid") + later))[-10:] == ["CD"] * 10


def test_best_quotes_alone_are_books_of_one_level(both):
    rows = both([feeds.binance_ticker(at) for at in feeds.moments(300)])
    np.testing.assert_array_equal(rows.levels, [at.row(1) for at in feeds.moments(300)])


def test_a_skip_in_coinbases_count_loses_the_book_until_its_snapshot(both):
    lines = counted([feeds.coinbase(at, whole=at.number in (1, 41)) for at in MARKET])
    del lines[29]
    assert_books(both(lines), MARKET[:29] + MARKET[40:], opening_runs=[41])


@pytest.mark.parametrize("left_out", ["market_trades", "heartbeats"])
def test_a_recorder_may_leave_out_coinbases_other_channels(both, left_out):
    lines = [{"channel": "subscriptions", "events": [{"subscriptions": {left_out: ["AB"]}}]}]
    for at in MARKET:
        lines.append(built(feeds.coinbase)(at))
        if left_out == "market_trades" or at.number % 20 == 0:
            lines.append({"channel": left_out})
    assert_books(both([line for line in counted(lines) if line["channel"] != left_out]), MARKET)


def test_a_book_that_an_older_store_holds_without_its_channel_goes_on():
    decoder = Decoder()
    decoder.decode([json.dumps(feeds.ours(MARKET[0], whole=True)).encode()])
    books, waiting, *_ = msgspec.msgpack.decode(decoder.dump())
    decoder = Decoder(msgspec.msgpack.encode([books, waiting]))
    rows = decoder.decode([json.dumps(feeds.okx(at)).encode() for at in MARKET[1:]]).books
    assert_books(rows, MARKET[1:])


def test_a_symbol_moves_with_its_book_and_its_choice_of_channels():
    values = [json.dumps(line).encode() for line in lines_of("okx")]
    old, new = Decoder(), Decoder()
    old.decode(values[:42])
    new.adopt(old.dump(), ["AB"])
    old.forget(["AB"])
    rows = new.decode(values[42:]).books
    assert_books(rows, MARKET[11:])
    assert rows.trade[rows.is_trade].tolist() == [at.trade() for at in MARKET[11:]]
    assert old.dump() == b""
