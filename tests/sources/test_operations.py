"""What a desk does to its topics and stores in a year. Each book must be served once, in order."""

import json
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import confluent_kafka as kafka
import numpy as np
import pytest

from replay.wire.encoder import encode_json
from tests.broker import Broker
from tests.daemons import streamer, wait_for
from tests.markets import assert_store_is_whole, market, saved, stored
from tests.s3 import new_location
from tests.topics import CLIENTS, Topics

pytestmark = pytest.mark.slow
both_clients = pytest.mark.parametrize("client", CLIENTS)


def metric(daemon, name):
    return float(re.search(rf"^{name} (.+)", daemon.get("/metrics"), re.MULTILINE)[1])


def serve_all(daemons, topics, *flags, events=0, **options):
    """Run a daemon until the group shows all that was sent as read, and it has so many events.

    Books count as read while they still wait for their symbol to be admitted or moved.
    """
    daemon = daemons.start(*flags, "--no-adapt", **options)
    daemon.wait_for(lambda: topics.committed() == topics.sent)
    daemon.wait_for_events(events)
    daemon.stop()
    return daemon


@both_clients
def test_partitions_are_added_while_the_daemon_is_stopped_and_behind(client, brokers, daemons):
    books = market(tuple("ABCDEF"), 600)
    topics = Topics(brokers, 2)
    topics.send(books[:600])
    serve_all(daemons, topics, *topics.flags(client))
    topics.send(books[600:1800])
    before = list(map(topics.partition_of, books.symbols))
    topics.add_partitions(3)
    assert before != list(map(topics.partition_of, books.symbols))
    topics.send(books[1800:])
    serve_all(daemons, topics, *topics.flags(client), events=len(books))
    predictions = assert_store_is_whole(daemons.store, books)
    assert topics.assert_output_has(predictions) == (0, 0)
    assert len({(each["symbol"], each["stream"]) for each in topics.predictions()}) == 6


@both_clients
def test_history_overlaps_the_topic_and_a_producer_sends_again(client, brokers, daemons, tmp_path):
    books = market(events=500)
    topics = Topics(brokers)
    history = saved(books[:600], tmp_path / "history.parquet")
    streamer("replay", history, "--store", daemons.store, "--no-adapt")
    for part in (books[400:800], books[700:800], books[800:]):
        topics.send(part)
    serve_all(daemons, topics, *topics.flags(client), events=len(books))
    assert_store_is_whole(daemons.store, books)


def test_on_default_timers_a_resend_while_s3_hangs_and_then_a_move(brokers, s3, daemons):
    books = market(("A",), 400)
    topics = Topics(brokers, 2)
    store = new_location()
    daemon = daemons.start(*topics.default_flags(), store=store)
    topics.send(books[:200], partition=0)
    daemon.wait_for(lambda: topics.committed() == 200)

    answers_again = threading.Event()
    s3.fault = lambda _, forward: answers_again.wait(300) and forward()
    topics.send(books[100:300], partition=0)
    daemon.wait_for_events(300)
    answers_again.set()

    topics.send(books[300:], partition=1)
    daemon.wait_for_events(400)
    daemon.stop()
    streamer("copy", store, daemons.store)
    topics.assert_output_has(assert_store_is_whole(daemons.store, books))


def test_a_topic_is_renamed_with_a_copy_and_then_made_anew_with_fewer_partitions(brokers, daemons):
    """Each time the rest of the old partition may be unread, so a new run opens."""
    books = market(("A",), 400)
    old = Topics(brokers)
    new = Topics(brokers, 2)
    new.group = old.group
    old.send(books[:200])
    serve_all(daemons, old, *old.flags())
    new.send(books[100:300], partition=1)
    serve_all(daemons, new, *new.flags(), events=300)
    new.make_anew(new.name, 1)
    new.send(books[300:], partition=0)
    daemon = daemons.start(*new.flags())
    daemon.wait_for_events(400)
    daemon.stop()
    journal = stored(daemons.store, "journal")
    assert journal["ts"].cast("int64").to_pylist() == books.ts_ns.tolist()
    assert journal["run"].unique().to_pylist() == [0, 200, 300]


@both_clients
def test_a_second_store_neither_disturbs_production_nor_passes_for_it(client, brokers, daemons):
    books = market(("A", "D"), 100)
    topics = Topics(brokers, 2)
    production = daemons.start(*topics.flags(client, session_ms=4000))
    topics.send(books[:100])
    production.wait_for(lambda: topics.committed() == 100)
    streamer("copy", daemons.store, daemons.folder / "backup")
    flags = topics.flags(client, session_ms=1000)  # a daemon waits its own session for a rival
    trials = [
        daemons.start(*flags, store=daemons.folder / "backup"),
        daemons.start(*flags, "--group", "trial", store=daemons.folder / "same-output"),
    ]
    refusals = [trial.refusal() for trial in trials]
    assert f"holds the consumer group {topics.group}" in refusals[0]
    assert f"writes to {topics.output}" in refusals[1]
    assert all("--group and an --output-topic" in refusal for refusal in refusals)
    topics.send(books[100:])
    production.wait_for(lambda: topics.committed() == 200)
    assert production.output().count('"claimed"') == 2
    production.kill()  # so that Kafka still lists it when the store is made anew
    anew = daemons.start(*topics.flags(client, session_ms=30_000), store=daemons.folder / "anew")
    anew.wait_for_events(200)
    anew.stop()
    streams = [each["stream"] for each in topics.predictions() if each["symbol"] == "A"]
    assert [streams.count(stream) for stream in dict.fromkeys(streams)] == [91, 91]


def test_a_store_that_slips_in_while_production_is_frozen_gives_way(brokers, daemons):
    topics = Topics(brokers)
    production = daemons.start(*topics.flags(session_ms=1500))
    production.wait_for(lambda: '"claimed"' in production.output())
    with production.frozen():
        trial = daemons.start(*topics.flags(session_ms=30_000), store=daemons.folder / "trial")
        trial.wait_for(lambda: '"claimed"' in trial.output())
    assert "holds the consumer group" in trial.refusal()
    topics.send(market(events=20))
    production.wait_for_events(40)
    production.stop()


def test_a_store_has_one_cluster_but_may_fail_over(own_broker, daemons, tmp_path):
    """The second cluster holds a mirror: the same messages and timestamps at other offsets."""
    books = market(("A",), 300)
    record_ms = time.time() * 1000 + np.arange(300) // 7
    with Broker(tmp_path, cluster_id="b3RoZXItY2x1c3Rlci0xMg") as other:
        for client in CLIENTS:
            daemons.store = tmp_path / client
            topics = Topics(own_broker.address)
            mirror = Topics(other.address, create=False)
            mirror.name, mirror.output, mirror.group = topics.name, topics.output, topics.group
            mirror.create()
            topics.send(books[:200], record_ms=record_ms[:200])
            mirror.send(books[30:], record_ms=record_ms[30:])
            first = daemons.start(*topics.flags(client))
            first.wait_for(lambda topics=topics: topics.committed() == 200)
            assert "from the Kafka cluster" in daemons.start(*mirror.flags(client)).refusal()
            first.stop()
            serve_all(daemons, mirror, *mirror.flags(client), events=len(books))
            journal = stored(daemons.store, "journal")
            assert journal["ts"].cast("int64").to_pylist() == books.ts_ns.tolist()


@both_clients
def test_a_backlog_is_read_over_a_slow_link(client, own_broker, daemons):
    """Each partition has more than the link carries in the time that an offsets query may take."""
    books = market(("A", "D"), 60)
    topics = Topics(own_broker.address, 2)
    padded = [message + b" " * 30_000 for message in encode_json(books)]
    topics.send_raw(padded, [books.symbols[number] for number in books.symbol_id])
    with own_broker.slow_link(500_000) as address:
        flags = [*topics.default_flags(client), "--brokers", address]
        daemon = serve_all(daemons, topics, *flags, events=len(books))
    assert daemon.output().count('"claimed"') == 2
    assert_store_is_whole(daemons.store, books)


@both_clients
def test_the_documented_consumer_outlives_a_store_that_is_made_anew(client, brokers, daemons):
    page = (Path(__file__).parents[2] / "docs" / "kafka.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    topics = Topics(brokers)
    code = code.replace("127.0.0.1:9092", brokers).replace("lob.predictions", topics.output)
    code = code.replace('"latest"', '"earliest"').replace("500_000_000", "10**19")
    topics.send(market(("A",), 12))
    for store in ("old", "new"):
        daemon = daemons.start(*topics.flags(client), store=daemons.folder / store)
        daemon.wait_for_events(12)
        daemon.stop()
    sent = [message.value() for message in topics.read()]
    last = json.dumps(json.loads(sent[0]) | {"symbol": "last"}).encode()
    topics.send_raw([*sent[3:], last], topic=topics.output)  # repeats, as after a crash
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as consumer:
        symbols = [consumer.stdout.readline().split()[0] for _ in range(7)]
        consumer.kill()
    assert symbols == [b"A"] * 6 + [b"last"]


@both_clients
def test_compaction_is_noticed_and_transactions_are_not_taken_for_it(client, brokers, daemons):
    books = market(("A", "B"), 40)
    compacted, transactional = (encode_json(books[books.symbol_id == each]) for each in range(2))
    topics = Topics(brokers, create=False)
    topics.create(topics.name, settings={"cleanup.policy": "compact", "segment.ms": 100})
    topics.create(topics.output, other := f"{topics.name}-transactional")
    producer = kafka.Producer({"bootstrap.servers": brokers, "transactional.id": topics.name})
    producer.init_transactions(60)
    for part in (transactional[:20], transactional[20:]):
        producer.begin_transaction()
        for message in part:
            producer.produce(other, message)
        producer.commit_transaction()
    keys = [*map(str, range(15)), *["same"] * 11, *map(str, range(26, 40))]
    topics.send_raw(compacted[:30], keys[:30], partition=0)
    time.sleep(0.2)
    topics.send_raw(compacted[30:], keys[30:], partition=0)

    def offsets():
        config = {"bootstrap.servers": brokers, "group.id": "reader", "fetch.wait.max.ms": 10}
        with closing(kafka.Consumer(config)) as consumer:
            consumer.assign([kafka.TopicPartition(topics.name, 0, 15)])
            return consumer.poll(30).offset()

    wait_for(lambda: offsets() == 25, 60)
    daemon = daemons.start(*topics.flags(client), "--topic", other)
    daemon.wait_for_events(70)
    assert metric(daemon, "streamer_lost_messages_total") == 10
    daemon.stop()
    assert f"{topics.name} is compacted" in daemon.output()
    assert stored(daemons.store, "journal")["run"].to_pylist() == [0] * 15 + [15] * 15 + [0] * 40


@both_clients
def test_small_messages_unpack_to_gigabytes(client, brokers, daemons):
    """First 60 zstd messages of 8 MiB each, then one past the limit on a batch."""
    books = market(("A",), 100)
    messages = encode_json(books)
    topics = Topics(brokers)
    config = {"bootstrap.servers": brokers, "compression.type": "zstd", "batch.num.messages": 1}
    with closing(kafka.Producer(config | {"message.max.bytes": 10**9})) as producer:
        for value in (*messages[:20], *[bytes(8 << 20)] * 60, *messages[20:50], bytes(101 * 10**6)):
            producer.produce(topics.name, value)
            producer.flush()
    topics.send(books[50:])
    daemon = daemons.start(*topics.flags(client), "--no-adapt")
    daemon.wait_for(lambda: topics.committed() == 161)
    assert daemon.peak_mb() < 650
    daemon.stop()
    reasons = stored(daemons.store, "rejects")["reason"].to_pylist()
    assert sorted(reasons) == ["bad_json"] * 60 + ["offsets_lost"]
    assert stored(daemons.store, "journal")["run"].to_pylist() == [0] * 50 + [50] * 50


def test_a_backup_is_restored_after_retention_has_deleted_what_followed_it(brokers, daemons):
    """It gives used numbers to other books, which a consumer must not take for repeats."""
    books = market(("A",), 150)
    topics = Topics(brokers)
    topics.send(books[:50])
    serve_all(daemons, topics, *topics.flags())
    shutil.copytree(daemons.store, daemons.folder / "backup")
    topics.send(books[50:100])
    serve_all(daemons, topics, *topics.flags())
    topics.send(books[100:])
    (deleted,) = topics.admin.delete_records([kafka.TopicPartition(topics.name, 0, 100)]).values()
    deleted.result()
    serve_all(daemons, topics, *topics.flags(), store=daemons.folder / "backup")
    sent = topics.predictions()
    assert len({(each["stream"], each["seq"]) for each in sent}) == len(sent) == 91 + 41


def test_on_default_timers_an_idle_daemon_says_since_when_kafka_is_silent(own_broker, daemons):
    for client in CLIENTS:
        flags = Topics(own_broker.address).default_flags(client)
        daemons.start(*flags, store=daemons.folder / client)
    for daemon in daemons.started:
        daemon.wait_for(lambda daemon=daemon: '"claimed"' in daemon.output())
    with own_broker.frozen():
        wait_for(lambda: all(each.ask("/readyz")[0] == 503 for each in daemons.started))
        for daemon in daemons.started:
            assert "Kafka unreachable" in json.dumps(daemon.get("/v1/status"))
    for daemon in daemons.started:
        daemon.ready().stop()
