"""The daemon on a real broker, when all goes well."""

import json

import pyarrow as pa
import pytest

from replay.wire.decoder import encode_json
from streamer import load_model, predict
from streamer.store.store import Store
from tests.broker import PASSWORD, USER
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


@pytest.mark.parametrize("client", CLIENTS)
def test_published_books_give_the_predictions_of_a_file(client, brokers, daemons, tmp_path):
    books, topics = market(("BTC/USD", "../x", "Ä€"), 700), Topics(brokers, 2)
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


def test_arrow_batches_in_and_out_with_restamped_times(brokers, daemons, tmp_path):
    books, topics = market(events=2500), Topics(brokers)
    daemon = daemons.start(*topics.flags(), "--format", "arrow")
    streamer(
        "publish",
        saved(books, tmp_path / "b.parquet"),
        *topics.flags()[1:5],
        "--format",
        "arrow",
        "--restamp",
    )
    daemon.wait_for_events(len(books))
    daemon.stop()
    sent = pa.concat_tables(
        pa.ipc.open_stream(each.value()).read_all() for each in topics.read()
    ).sort_by(ORDER)
    assert sent.drop_columns(["offset", "partition", "emitted_ts"]) == stored(
        daemons.store, "predictions"
    )
    wanted = predict(load_model(), pa.parquet.read_table(tmp_path / "b.parquet")).sort_by(ORDER)
    assert_same_predictions(
        stored(daemons.store, "predictions").drop_columns("ts"), wanted.drop_columns("ts")
    )
    assert sent["ts"][0].value > books.ts_ns[-1]


def test_an_operator_adapts_and_rolls_back_under_load(brokers, daemons):
    books, topics = market(events=9000), Topics(brokers)
    daemon = daemons.start(*topics.flags(), "--no-adapt")
    topics.send(books[:10_000])
    daemon.wait_for_events(10_000)
    base = Store(daemons.store).model_path(load_model().id).read_bytes()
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
    kept = {model.stem: load_model(model) for model in (daemons.store / "models").iterdir()}
    adapters = {name: Store(daemons.store).load(name) for name in kept}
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
    predictions = assert_store_is_whole(daemons.store, books, adapters.__getitem__)
    assert len(predictions["model"].unique()) == 3
    assert Store(daemons.store).model_path(load_model().id).read_bytes() == base


def test_it_starts_warm_from_a_replay(brokers, daemons, tmp_path):
    books, topics = market(("A",), 9000), Topics(brokers)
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
def test_a_pattern_takes_in_new_topics_and_one_symbol_on_two_exchanges_is_two_books(
    client, brokers, daemons
):
    topics = Topics(brokers)
    flags = topics.flags(client)
    flags[flags.index(topics.name)] = f"{topics.name}-*"
    daemon = daemons.start(
        *flags,
        "--kafka",
        "metadata.max.age.ms=500",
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
    daemon.stop()


@pytest.mark.parametrize("client", CLIENTS)
def test_sasl_ssl_with_scram_and_no_secret_shows(client, own_broker, daemons, tmp_path):
    topics, books = Topics(own_broker.address), market(events=20)
    names = {
        "kafka-python": ("sasl_plain_username", "sasl_plain_password", "ssl_cafile"),
        "librdkafka": ("sasl.username", "sasl.password", "ssl.ca.location"),
    }[client]
    config = tmp_path / "streamer.toml"
    config.write_text(
        '[kafka]\nsecurity_protocol = "SASL_SSL"\nsasl_mechanism = "SCRAM-SHA-256"\n'
        f'"{names[0]}" = "{USER}"\n"{names[2]}" = "{own_broker.certificate}"\n'
    )
    flags = [*topics.flags(client), "--brokers", own_broker.secure_address, "--config", config]
    variable = f"STREAMER_KAFKA__{names[1].replace('.', '_').upper()}"
    wrong = daemons.start(*flags, env={variable: "wrong-horse"})
    wrong.wait_for(lambda: "trying again" in wrong.output())
    assert "authentication" in wrong.output().lower() and wrong.ask("/readyz")[0] == 503
    wrong.stop()
    daemon = daemons.start(*flags, env={variable: PASSWORD})
    topics.send_raw(encode_json(books))
    daemon.wait_for_events(len(books))
    shown = [json.dumps(daemon.get(path)) for path in ("/v1/status", "/v1/policy", "/metrics")]
    daemon.stop()
    assert wait_for(lambda: len(topics.read()) == 22)
    assert "horse" not in "".join([*shown, daemon.output(), wrong.output()])
