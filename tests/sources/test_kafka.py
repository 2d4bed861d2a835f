"""The daemon on a real broker, when all goes well."""

import json
import re
import time
from operator import itemgetter
from pathlib import Path

import confluent_kafka as kafka
import numpy as np
import pyarrow as pa
import pytest

from replay.market.trade_table import trades_to_arrow
from replay.wire.encoder import encode_json
from streamer import load_model, predict
from tests.broker import PASSWORD
from tests.daemons import streamer, wait_for
from tests.markets import (
    ORDER,
    assert_same_predictions,
    assert_store_is_whole,
    market,
    saved,
    stored,
)
from tests.topics import CLIENTS, Topics

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("client", CLIENTS)
def test_published_books_give_the_predictions_of_a_file(client, brokers, daemons, tmp_path):
    books = market(("BTC/USD", "../x", "Ä€"), 700)
    topics = Topics(brokers, 2)
    daemon = daemons.start(*topics.flags(client))
    streamer(
        "publish",
        saved(books, tmp_path / "books.parquet"),
        *topics.flags(client)[1:5],
        "--client",
        client,
    )
    daemon.wait_for_events(len(books))
    latest = daemon.get("/v1/predictions")
    daemon.stop()
    predictions = assert_store_is_whole(daemons.store, books)
    assert topics.assert_output_has(predictions) == (0, 0)
    assert topics.committed() == len(books)
    last = predictions.filter(pa.compute.field("seq") == 699).drop_columns("ts").to_pylist()
    assert [{name: each[name] for name in last[0]} for each in latest] == last
    sent = {
        (each.partition(), each.offset()): json.loads(each.value())
        for each in topics.read(topics.name)
    }
    for prediction in map(json.loads, (message.value() for message in topics.read())):
        assert (
            sent[prediction["partition"], prediction["offset"]]["ts"]
            == prediction["ts"]
            < prediction["emitted_ts"]
        )


@pytest.mark.parametrize("message_format", ["arrow", "arrow-mixed"])
def test_arrow_batches_in_and_out_with_restamped_times(message_format, brokers, daemons, tmp_path):
    books = market(tuple("ABCDE"), 2000)
    topics = Topics(brokers, 2)
    daemon = daemons.start(*topics.flags(), "--format", message_format, "--no-adapt")
    file = saved(books, tmp_path / "books.parquet")
    streamer("publish", file, *topics.flags()[1:5], "--format", message_format, "--restamp")
    daemon.wait_for_events(len(books))
    daemon.stop()
    tables = {}
    for topic in (topics.name, topics.output):
        messages = topics.read(topic)
        tables[topic] = [pa.ipc.open_stream(each.value()).read_all() for each in messages]
        symbols = [set(table["symbol"].to_pylist()) for table in tables[topic]]
        assert (max(map(len, symbols)) > 1) == (message_format == "arrow-mixed")
        for message, own in zip(messages, symbols, strict=True):
            assert {kafka.murmur2(symbol.encode(), 2) for symbol in own} == {message.partition()}
    sent = pa.concat_tables(tables[topics.output]).sort_by(ORDER)
    predictions = stored(daemons.store, "predictions")
    assert sent.drop_columns(["offset", "partition", "emitted_ts", "stream"]) == predictions
    wanted = predict(load_model(), pa.parquet.read_table(file)).sort_by(ORDER)
    assert_same_predictions(predictions.drop_columns("ts"), wanted.drop_columns("ts"))
    assert sent["ts"][0].value > books.ts_ns[-1]


@pytest.mark.parametrize("message_format", ["json", "arrow"])
def test_published_trades_travel_with_their_books(message_format, brokers, daemons, tmp_path):
    rows = market(events=400, trades=True)
    topics = Topics(brokers, 2)
    files = [saved(rows[~rows.is_trade], tmp_path / "books.parquet"), tmp_path / "trades.parquet"]
    pa.parquet.write_table(trades_to_arrow(rows[rows.is_trade]), files[1])
    daemon = daemons.start(*topics.flags(), "--no-adapt")
    printed = streamer("publish", *files, *topics.flags()[1:5], "--format", message_format).stdout
    assert printed == f"published 800 books and {rows.is_trade.sum():,} trades\n"
    streamer("replay", *files, "--store", tmp_path / "replayed", "--no-adapt")
    daemon.wait_for_events(800)
    trades = rows.is_trade.sum()  # some may follow the last book
    daemon.wait_for(lambda: sum(each["trades"] for each in daemon.symbols().values()) >= trades)
    daemon.stop()
    assert stored(daemons.store, "trades") == stored(tmp_path / "replayed", "trades")
    predictions = [stored(store, "predictions") for store in (daemons.store, tmp_path / "replayed")]
    assert_same_predictions(*predictions)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_trade_topic_is_read_by_the_owner_of_the_books(client, brokers, daemons):
    """Two backlogs, with a kill between them, must give what one topic in this order would."""
    rows = market(("A", "D"), 1000, trades=True)
    record_ms = int(time.time() * 1000) - 10**6 + np.arange(len(rows))
    topics = Topics(brokers, 2)
    topics.create(topics.trades)
    flags = [*topics.flags(client, session_ms=1500), "--trade-topic", topics.trades, "--no-adapt"]
    first_half = np.arange(len(rows)) < len(rows) // 2
    topics.send_raw(
        [b"junk", *encode_json(rows[~rows.is_trade][:1])],
        topic=topics.trades,
        partition=0,
        record_ms=[record_ms[0]] * 2,
    )
    for half, end in ((first_half, "kill"), (~first_half, "stop")):
        for own, topic in ((rows.is_trade, topics.trades), (~rows.is_trade, topics.name)):
            topics.send(rows[half & own], topic=topic, record_ms=record_ms[half & own])
        daemon = daemons.start(*flags)
        daemon.wait_for(lambda: topics.committed() + topics.committed(topics.trades) == topics.sent)
        getattr(daemon, end)()
    topics.assert_output_has(assert_store_is_whole(daemons.store, rows))
    rejects = stored(daemons.store, "rejects").select(["reason", "topic", "offset"]).to_pylist()
    assert [tuple(each.values()) for each in sorted(rejects, key=itemgetter("offset"))] == [
        ("bad_json", topics.trades, 0),
        ("bad_field", topics.trades, 1),
    ]


def test_an_operator_adapts_and_rolls_back_under_load(brokers, daemons):
    books = market(events=9000)
    topics = Topics(brokers)
    daemon = daemons.start(*topics.flags(), "--no-adapt")
    topics.send(books[:10_000])
    daemon.wait_for_events(10_000)
    trial = json.loads(
        daemon.command("adapt", "A", "--dry-run", "--rank", 2, "--days", 1, "--json").stdout
    )
    assert [(each["outcome"], each["model"]) for each in trial["verdicts"]] == [
        ("swapped", load_model().id)
    ]
    request, sent = daemon.ask("/v1/adaptations", {"symbols": ["B"]})[1]["id"], 10_000
    while daemon.get(f"/v1/adaptations/{request}")["state"] != "done" or sent % 100:
        topics.send(books[sent : min(sent + 5, 16_000)])
        sent += 5
    printed = daemon.command("adapt", "A").stdout
    assert "A: swapped" in printed and "log-loss" in printed and "macro-F1" in printed
    topics.send(books[min(sent, 16_000) : 17_000])
    daemon.wait_for_events(17_000)
    assert "rolled back" in daemon.command("rollback", "A").stdout
    assert daemon.command("rollback", "A", check=False).returncode == 1
    topics.send(books[17_000:])
    daemon.wait_for_events(len(books))
    listed = json.loads(daemon.command("models", "--json").stdout)
    assert [(each["symbol"], each["model"][:4]) for each in listed] == [
        ("A", "base"),
        ("B", "adap"),
        ("B", "base"),
    ]
    assert "live" in daemon.command("status").stdout
    daemon.stop()
    predictions = assert_store_is_whole(daemons.store, books)
    assert len(predictions["model"].unique()) == 3


def test_it_starts_warm_from_a_replay(brokers, daemons, tmp_path):
    books = market(("A",), 9000)
    topics = Topics(brokers)
    streamer("replay", saved(books[:8500], tmp_path / "history.parquet"), "--store", daemons.store)
    daemon = daemons.start(*topics.flags())
    topics.send(books[8500:])
    daemon.wait_for_events(9000)
    assert daemon.symbols()["A"]["model"].startswith("adapter")
    (verdict,) = json.loads(daemon.command("adapt", "--json").stdout)["verdicts"]
    assert verdict["trained_events"] > 7000
    daemon.stop()
    assert_store_is_whole(daemons.store, books)


@pytest.mark.parametrize("client", CLIENTS)
def test_patterns_take_in_cryptofeeds_topics_as_they_appear(client, brokers, daemons):
    topics = Topics(brokers)
    flags = topics.flags(client)
    flags[flags.index(topics.name)] = f"{topics.name}-*"
    daemon = daemons.start(
        *flags,
        *("--trade-topic", f"{topics.trades}-*"),
        *("--kafka", "metadata.max.age.ms=500"),
        *["--kafka", "topic.metadata.refresh.interval.ms=500"] * (client == "librdkafka"),
    ).ready()

    def message(exchange, number):
        levels = (
            {"book": {"bid": {"99": 1}, "ask": {"101": 1}}}
            if number == 1
            else {"delta": {"bid": [[99, number + 1]], "ask": []}}
        )
        return json.dumps(
            {"exchange": exchange, "symbol": "BTC-USD", "timestamp": 1.7e9 + number, **levels}
        ).encode()

    for exchange, messages in (("ONE", 21), ("TWO", 1)):
        topics.create(topic := f"{topics.name}-{exchange}-BTC-USD")
        topics.send_raw(
            [message(exchange, number) for number in range(messages)],
            ["book"] * messages,
            topic=topic,
        )
    wanted = {"ONE:BTC-USD": ("live", 20), "TWO:BTC-USD": ("no_book", 0)}
    daemon.wait_for(
        lambda: (
            {name: (each["state"], each["events"]) for name, each in daemon.symbols().items()}
            == wanted
        )
    )
    topics.create(trades := f"{topics.trades}-ONE-BTC-USD")
    trade = {"exchange": "ONE", "symbol": "BTC-USD", "side": "buy", "amount": 2, "price": 101}
    times = {"timestamp": 1.7e9 + 21, "receipt_timestamp": 1.7e9 + 21.01}
    topics.send_raw([json.dumps(trade | times).encode()], ["trades"], topic=trades)
    daemon.wait_for(lambda: topics.committed(trades) == 1)
    daemon.stop()
    (row,) = stored(daemons.store, "trades").select(["symbol", "size", "side", "seq"]).to_pylist()
    assert row == {"symbol": "ONE:BTC-USD", "size": 2, "side": "buy", "seq": 20}


@pytest.mark.parametrize("client", CLIENTS)
def test_sasl_ssl_with_scram_and_no_secret_shows(client, own_broker, daemons, tmp_path):
    topics = Topics(own_broker.address)
    books = market(events=20)
    config = tmp_path / "streamer.toml"
    page = (Path(__file__).parents[2] / "docs" / "kafka.md").read_text()
    documented = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    config.write_text(documented.replace("ca.pem", str(own_broker.certificate)))
    flags = [*topics.flags(client), "--brokers", own_broker.secure_address, "--config", config]
    variable = "STREAMER_KAFKA__SASL_PLAIN_PASSWORD"
    wrong = daemons.start(*flags, env={variable: "wrong-horse"})
    wrong.wait_for(lambda: re.search("authentication.*trying again", wrong.output().lower()))
    assert wrong.ask("/readyz")[0] == 503
    wrong.stop()
    daemon = daemons.start(*flags, env={variable: PASSWORD})
    topics.send_raw(encode_json(books))
    daemon.wait_for_events(len(books))
    shown = [json.dumps(daemon.get(path)) for path in ("/v1/status", "/v1/policy", "/metrics")]
    daemon.stop()
    assert wait_for(lambda: len(topics.read()) == 22)
    assert "horse" not in "".join([*shown, daemon.output(), wrong.output()])
