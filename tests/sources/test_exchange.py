"""The real ccxt classes, against a server on loopback that plays a capture of Binance."""

import json
import signal
import subprocess
import time

import ccxt.pro
import numpy as np
import pyarrow.parquet as pq
import pytest

from replay.market.book_table import from_arrow
from replay.market.books import BUY, COLUMNS, SELL, concat
from replay.wire.decoder import Decoder
from streamer.errors import StreamerError
from streamer.settings.sources import ExchangeSettings
from streamer.sources.exchange import updates
from streamer.sources.exchange.subscription import Subscription
from streamer.sources.exchange.updates import Updates
from tests.daemons import STREAMER, streamer, wait_for
from tests.manual import commands
from tests.markets import stored
from tests.sources.binance import Binance, capture_lines
from tests.sources.venues import Coinbase
from tests.topics import Topics

pytestmark = pytest.mark.slow
RUN, PUBLISH = commands("docs/exchange.md")


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    """The capture's first lines, and the books that `convert` gives from them."""
    folder = tmp_path_factory.mktemp("capture")
    lines = capture_lines(6000)
    (folder / "ethusdt.txt").write_bytes(b"".join(lines))
    streamer("convert", folder / "ethusdt.txt", "--out", folder / "books.parquet")
    return lines, from_arrow(pq.read_table(folder / "books.parquet"))


@pytest.fixture
def binance(capture):
    with Binance(capture[0]) as server:
        yield server


def subscribed(binance, snapshots):
    wait_for(lambda: binance.is_subscribed() and binance.snapshots == snapshots, 60)


def trades_of(messages):
    return [
        [float(each["p"]), float(each["q"]), SELL if each["m"] else BUY]
        for each in messages
        if each["e"] == "trade"
    ]


def assert_same_books(got, wanted):
    np.testing.assert_array_equal(got.ts_ns, wanted.ts_ns)
    np.testing.assert_array_equal(got.levels, wanted.levels)


def test_run_serves_what_convert_gives_and_publishes_it(binance, capture, brokers, daemons):
    """The snapshot is late, and the rest comes in one burst, which ccxt's `watch` would skip."""
    wanted = capture[1]
    topics = Topics(brokers)
    binance.answers_snapshots.clear()
    kafka = ["--brokers", brokers, "--output-topic", topics.output]
    daemon = daemons.start(*RUN, *binance.flags("ETHUSDT"), *kafka)
    subscribed(binance, 1)
    binance.play(0, 50)
    assert daemon.ask("/readyz")[0] == 503
    binance.answers_snapshots.set()
    binance.play(50)
    daemon.wait_for_events(len(wanted))
    trades = trades_of(binance.messages)  # which come over a socket of their own
    daemon.wait_for(lambda: daemon.symbols()["ETHUSDT"]["trades"] >= len(trades))
    daemon.ready().stop()
    journal = stored(daemons.store, "journal")
    assert_same_books(from_arrow(journal.select(["symbol", "ts", *COLUMNS])), wanted)
    assert set(journal["symbol"].to_pylist()) == {"ETHUSDT"}
    prices = stored(daemons.store, "trades")["price"].to_pylist()
    assert prices == [price for price, _, _ in trades]
    assert topics.assert_output_has(stored(daemons.store, "predictions")) == (0, 0)


def test_a_gap_and_a_disconnect_each_open_a_run_through_publish(binance, capture, brokers):
    topics = Topics(brokers)
    options = ["--exchange-options", json.dumps(binance.options())]
    command = [*STREAMER, *topics.in_place_of_the_manuals(PUBLISH), *options]
    depth = [at for at, each in enumerate(binance.messages) if each["e"] == "depthUpdate"]

    def published():
        return Decoder().decode([each.value() for each in topics.read(topics.name)]).books

    def play_books(start, end):
        binance.play(depth[start] if start else 0, depth[end - 1] + 1)
        last_ns = binance.messages[depth[end - 1]]["E"] * 10**6
        wait_for(lambda: last_ns in (rows := published()).ts_ns[~rows.is_trade])

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            subscribed(binance, 1)
            play_books(0, 100)
            binance.play(depth[100], depth[110], delivered=False)
            binance.play(depth[110], depth[110] + 1)
            subscribed(binance, 2)
            play_books(111, 200)
            binance.play(depth[200], depth[220], delivered=False)  # before it can reconnect
            binance.disconnect()
            subscribed(binance, 3)
            play_books(220, 300)
        finally:
            process.send_signal(signal.SIGINT)
        printed, logged = process.communicate(timeout=60)
    rows = published()
    books = rows[~rows.is_trade]
    assert printed.decode() == f"published {len(books)} books and {rows.is_trade.sum()} trades\n"
    assert b"Traceback" not in logged
    times = [binance.messages[at]["E"] * 10**6 for at in depth]
    kept = [*times[:100], *times[111:200], *times[220:300]]
    assert_same_books(books, capture[1][np.isin(capture[1].ts_ns, kept)])
    assert books.ts_ns[books.after_loss].tolist() == [books.ts_ns[0], times[111], times[220]]
    assert books.symbols == ("ETH/USDT",)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"exchange": "binanse"}, "unknown exchange 'binanse'; the nearest are binance,"),
        ({"symbols": "eth/usd"}, "has no symbol 'eth/usd'; the nearest are ETH/USDT, BTC/USDT"),
        ({"symbols": "ETHUSDT,ETH/USDT"}, "the same market"),
        ({"symbols": []}, "give --symbols"),
        ({"exchange_options": {"apiKey": "key"}}, "only public data"),
    ],
)
def test_what_cannot_be_read_is_refused(given, cause, binance):
    settings = {"exchange": "binance", "symbols": "ETHUSDT"} | given
    settings["exchange_options"] = binance.options() | given.get("exchange_options", {})
    with (
        pytest.raises(StreamerError, match=cause),
        Subscription(ExchangeSettings(**settings)) as subscription,
    ):
        wait_for(lambda: subscription.read(0.1) is None, 30)


def test_with_the_real_timers_an_error_ends_in_a_reconnect_and_readyz_tells(daemons):
    """ccxt's own pacing is on too. After Coinbase's error, ccxt alone would never read again."""
    with Coinbase() as coinbase:
        options = json.dumps({"urls": coinbase.options()["urls"]})
        flags = ["--exchange", "coinbase", "--symbols", "ETH/USD,BTC/USD"]
        coinbase.refused = {"BTC", "ETH"}
        daemon = daemons.start(*RUN, *flags, "--exchange-options", options)
        daemon.wait_for(lambda: "no market" in daemon.output())
        assert daemon.ask("/readyz")[0] == 503
        coinbase.refused = {"BTC"}
        daemon.ready()
        assert daemon.symbols()["BTC/USD"]["state"] == "no_book"
        asked = coinbase.subscribed("ETH")
        coinbase.fall_silent(with_error=True)
        daemon.wait_for(lambda: coinbase.subscribed("ETH") > asked and coinbase.has(["ETH"]))
        coinbase.play(20)
        daemon.wait_for_events(21)
        daemon.ready().stop()
    assert "Traceback" not in daemon.output()


def test_mexcs_class_can_decode_its_messages():
    pytest.importorskip("google.protobuf", reason="needs the extra `exchange` in full")
    channel = b"spot@public.aggre.depth.v3.api.pb@100ms@ETHUSDT"
    message = b"\n" + bytes([len(channel)]) + channel  # the first field, as protobuf writes it
    assert ccxt.pro.mexc().decode_proto_msg(message) == {"channel": channel.decode()}


def test_a_book_without_a_time_takes_that_of_its_receipt_and_a_full_queue_is_a_gap(monkeypatch):
    monkeypatch.setattr(updates, "MAX_WAITING", 2)
    queue = Updates(["A"])
    began_ns = time.time_ns()
    taken = []
    for sizes in ([1, 2, 3], [4]):
        for size in sizes:
            queue.add_book("A", {"bids": [[9, size]], "asks": [[10, 1]], "timestamp": None})
        taken.append(queue.take(0))
    books = concat([books for books, _ in taken])
    assert [dropped for _, dropped in taken] == [1, 0]
    assert books.levels[:, 3].tolist() == [1, 2, 4]
    assert books.after_loss.tolist() == [True, False, True]
    assert began_ns <= books.ts_ns[0] <= books.ts_ns[-1] <= time.time_ns()
