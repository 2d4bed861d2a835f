"""The daemon on a real broker, when things go wrong. Each test is named after the failure."""

import json
import resource
import signal
import time
from collections import Counter
from datetime import UTC, datetime

import confluent_kafka as kafka
import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from replay.wire.encoder import encode_json
from streamer.store.snapshots import Snapshots
from streamer.store.store import Store
from tests.daemons import streamer, wait_for
from tests.markets import assert_store_is_whole, market, stored
from tests.topics import CLIENTS, Topics

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("client", CLIENTS)
def test_kill_9(client, brokers, daemons):
    books = market(("A", "B", "C"), 4000)
    topics = Topics(brokers, 2)
    for part in range(3):
        daemon = daemons.start(*topics.flags(client, session_ms=1500), "--no-adapt")
        for start in range(4000 * part, 4000 * (part + 1), 1000):
            topics.send(books[start : start + 1000])
            daemon.wait_for_events(start + 1)
        daemon.kill()
    daemon = daemons.start(*topics.flags(client), "--no-adapt")
    daemon.wait_for_events(len(books))
    daemon.wait_for(
        lambda: all(
            each["scored"] == 4000 - 19 and each["state"] == "live"
            for each in daemon.symbols().values()
        )
    )
    daemon.stop()
    assert topics.assert_output_has(assert_store_is_whole(daemons.store, books))[1] == 0


def test_the_broker_is_late_and_then_restarts(own_broker, daemons, tmp_path):
    books, runs = (
        market(events=1500),
        {client: Topics(own_broker.address, create=False) for client in CLIENTS},
    )
    own_broker.stop(signal.SIGTERM)
    for client in CLIENTS:
        daemons.store = tmp_path / client
        daemons.start(*runs[client].flags(client))
    try:
        for daemon in daemons.started:
            daemon.wait_for(lambda daemon=daemon: "cannot reach Kafka" in daemon.output())
            assert (daemon.ask("/healthz")[0], daemon.ask("/readyz")[0]) == (200, 503)
    finally:
        own_broker.start()
    for daemon, topics in zip(daemons.started, runs.values(), strict=True):
        daemon.ready()
        daemon.wait_for(
            lambda daemon=daemon: "does not exist, or may not be read" in daemon.output()
        )
        time.sleep(1)  # in which it must not create the topic itself
        topics.create(topics.name)
        topics.send(books[:1000])
    for daemon, topics in zip(daemons.started, runs.values(), strict=True):
        daemon.wait_for_events(1000)
        topics.send(books[1000:2000])
    own_broker.stop()
    own_broker.start()
    for daemon, (client, topics) in zip(daemons.started, runs.items(), strict=True):
        topics.send(books[2000:])
        daemon.wait_for(lambda topics=topics: topics.committed() == len(books), 120)
        daemon.stop()
        topics.assert_output_has(assert_store_is_whole(tmp_path / client, books))


def test_the_broker_freezes_with_predictions_unconfirmed(own_broker, daemons, tmp_path):
    books = market(events=300)
    runs = {}
    for client in CLIENTS:
        daemons.store, topics = tmp_path / client, Topics(own_broker.address)
        flags = topics.flags(client, commit_seconds=600)
        runs[daemons.start(*flags, "--kafka", "producer.linger.ms=60000")] = (
            daemons.store,
            topics,
            client,
        )

    def serve(start, stop):
        for daemon, (_, topics, _) in runs.items():
            topics.send(books[start:stop])
            daemon.wait_for_events(stop)

    serve(0, 200)
    with own_broker.frozen():
        requests = {
            daemon: daemon.ask("/v1/adaptations", {})[1]["id"] for daemon in runs
        }  # a verdict is a commit
        for daemon in runs:
            daemon.wait_for(lambda daemon=daemon: daemon.ask("/readyz")[0] == 503, 20)
            # The writer and the watcher both wait 5 s, so either may be the first to tell.
            assert "does not confirm" in daemon.output() or "cannot reach" in daemon.output()
            assert daemon.ask("/healthz")[0] == 200
            assert "streamer_connected 0.0" in daemon.get("/metrics")
    for daemon, request in requests.items():
        assert daemon.ready().finished(request)["state"] == "done"
    serve(200, 400)
    with own_broker.frozen():
        for daemon in runs:
            daemon.process.terminate()
        assert [daemon.process.wait(25) for daemon in runs] == [0, 0]
    assert not [daemon.output() for daemon in runs if "Traceback" in daemon.output()]
    for daemons.store, topics, client in runs.values():
        daemons.start(*topics.flags(client))
        topics.send(books[400:])
    for daemon, (store, topics, _) in zip(daemons.started[2:], runs.values(), strict=True):
        daemon.wait_for_events(len(books))
        daemon.stop()
        topics.assert_output_has(assert_store_is_whole(store, books))


@pytest.mark.parametrize("client", CLIENTS)
def test_offsets_lost_to_retention(client, brokers, daemons):
    books = market(("A",), 300)
    topics = Topics(brokers)
    topics.send(books[:100])
    daemon = daemons.start(*topics.flags(client))
    daemon.wait_for_events(100)
    daemon.stop()
    topics.send(books[100:])
    for deleted in topics.admin.delete_records(
        [kafka.TopicPartition(topics.name, 0, 200)]
    ).values():
        deleted.result()
    daemon = daemons.start(*topics.flags(client))
    daemon.wait_for_events(200)
    assert "streamer_lost_messages_total 100.0" in daemon.get("/metrics")
    daemon.stop()
    assert "offsets lost" in daemon.output()
    assert stored(daemons.store, "journal")["run"].to_pylist() == [0] * 100 + [100] * 100


@pytest.mark.parametrize("client", CLIENTS)
def test_the_topics_are_made_anew(client, brokers, daemons):
    """The input is first longer than the stored offset, then shorter. The output shrinks."""
    books = market(("A",), 500)
    topics = Topics(brokers, create=False)
    topics.create(topics.name)
    Topics(brokers, 64, create=False).create(topics.output)
    for start, stop in ((0, 100), (100, 350), (350, 400)):
        if start:
            daemons.started[-1].stop()
            topics.make_anew(topics.name, 1)
        topics.send(books[start:stop])
        daemon = daemons.start(*topics.flags(client))
        daemon.wait_for_events(stop)
        assert ("made anew" in daemon.output()) == bool(start)
    daemon.wait_for(lambda: topics.committed() == 50)
    topics.make_anew(topics.output, 1)
    topics.send(books[400:])
    daemon.wait_for(lambda: topics.committed() == 150)
    daemon.stop()
    assert (
        stored(daemons.store, "journal")["run"].to_pylist() == [0] * 100 + [100] * 250 + [350] * 150
    )
    assert {json.loads(message.value())["seq"] for message in topics.read()} == set(range(400, 500))


@pytest.mark.parametrize("client", CLIENTS)
def test_the_output_topic_refuses_predictions(client, brokers, daemons):
    books = market(events=200)
    topics = Topics(brokers)
    topics.configure(topics.output, "max.message.bytes", 70)
    topics.send(books)
    daemon = daemons.start(*topics.flags(client))
    daemon.wait_for(lambda: f"writing to {topics.output}" in daemon.output())
    daemon.wait_for(lambda: daemon.ask("/readyz")[0] == 503)
    daemon.wait_for(
        lambda: daemon.ask("/readyz")[0] == 200 or daemon.output().count('"claimed"') > 2
    )
    assert daemon.ask("/readyz")[0] == 503 and daemon.output().count('"connected"') == 1
    assert topics.committed() == 0 and not (daemons.store / "journal").exists()
    topics.configure(topics.output, "max.message.bytes", 1_000_000)
    daemon.wait_for(lambda: topics.committed() == len(books))
    daemon.ready().stop()
    topics.assert_output_has(assert_store_is_whole(daemons.store, books))


def test_bad_events(brokers, daemons):
    books = market(("A",), 400)
    topics = Topics(brokers, 2)
    messages = encode_json(books)
    event = json.loads(messages[199])
    bad = {
        "bad_json": b"\xff{",
        "tombstone": None,
        "not_finite": messages[199].replace(b"]]", b"],[NaN,1]]", 1),
        "negative_size": json.dumps(event | {"bids": [[1, -1]]}).encode(),
        "crossed": json.dumps(event | {"bids": [[10**6, 1]]}).encode(),
        "time_backwards": json.dumps(event | {"ts": event["ts"] - 10**10}).encode(),
    }
    future = json.dumps(event | {"ts": "2100-01-01T00:00:00Z"}).encode()
    topics.send_raw([*messages[:200], *bad.values(), *messages[200:300], future], partition=0)
    daemon = daemons.start(*topics.flags())
    daemon.wait_for(lambda: topics.committed() == 307)
    daemon.stop()
    daemon = daemons.start(*topics.flags())
    topics.send_raw(messages[300:], partition=0)
    topics.send_raw(messages[-2:-1], partition=1)
    daemon.wait_for(lambda: topics.committed() == 408)
    counted = 'streamer_rejects_total{reason="other_partition"} 1.0'
    daemon.wait_for(lambda: counted in daemon.get("/metrics"))
    daemon.stop()
    assert_store_is_whole(daemons.store, books)
    kept = (
        stored(daemons.store, "rejects")
        .select(["reason", "value", "topic", "partition", "offset"])
        .to_pylist()
    )
    wanted = [
        (reason, value, topics.name, 0, offset)
        for offset, (reason, value) in enumerate(bad.items(), 200)
    ]
    wanted += [
        ("time_jump", future, topics.name, 0, 306),
        ("other_partition", messages[-2], topics.name, 1, 0),
    ]
    assert Counter(tuple(each.values()) for each in kept) == Counter(wanted)
    assert (
        "time_jump" in streamer("rejects", "--store", daemons.store, "--reason", "time_jump").stdout
    )


@pytest.mark.parametrize("client", CLIENTS)
def test_stray_books_from_the_future_do_not_take_a_quiet_symbol(client, brokers, daemons):
    books = market(("A",), 200)
    strays = books[:2]
    strays.ts_ns = time.time_ns() + np.array([10**15, 10**15 + 1])
    topics = Topics(brokers, 2)
    daemon = daemons.start(*topics.flags(client), "--silent-seconds", 1)
    topics.send(books[:100], partition=0)
    daemon.wait_for(lambda: daemon.symbols().get("A", {}).get("state") == "silent")
    topics.send(strays, partition=1)
    daemon.wait_for(lambda: topics.committed() == 102)
    assert 'reason="other_partition"} 2.0' in daemon.get("/metrics")
    topics.send(books[100:], partition=0)
    daemon.wait_for_events(len(books))
    daemon.stop()
    assert_store_is_whole(daemons.store, books)


def test_the_disk_is_full(brokers, daemons):
    """A limit on the size of files fails writes as a full disk does."""
    books = market(events=3000)
    topics = Topics(brokers)
    daemon = daemons.start(*topics.flags(), "--no-adapt")
    topics.send(books[:100])
    daemon.wait_for(lambda: topics.committed() == 100)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))
    topics.send(books[100:])
    assert daemon.process.wait(60) == 1
    assert (
        daemon.output()
        .splitlines()[-1]
        .startswith(f"error: the store {daemons.store} cannot be used: File too large")
    )
    daemon = daemons.start(*topics.flags(), "--no-adapt")
    daemon.wait_for_events(len(books))
    daemon.stop()
    topics.assert_output_has(assert_store_is_whole(daemons.store, books))


def test_the_trainer_crashes_hangs_or_is_orphaned(brokers, daemons):
    books = market(("A",), 4000)
    topics = Topics(brokers)
    daemon = daemons.start(*topics.flags(), "--no-adapt", "--deadline-seconds", 3)
    topics.send(books[:3500])
    daemon.wait_for_events(3500)

    def trainers():
        """Those that have begun. A child that is stopped before its exec stops its parent too."""
        children = psutil.Process(daemon.process.pid).children()
        return [
            child
            for child in children
            if "streamer.adapt.worker" in child.cmdline() and child.nice() > 0
        ]

    def training():
        request = daemon.ask("/v1/adaptations", {})[1]["id"]
        return request, wait_for(trainers)[0]

    for number, cause in ((signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "deadline")):
        request, trainer = training()
        trainer.send_signal(number)
        progress = daemon.finished(request)
        assert progress["state"] == "failed" and cause in progress["verdicts"][0]["reason"]
    topics.send(books[3500:])
    daemon.wait_for_events(4000)
    assert daemon.symbols()["A"]["model"].startswith("base")
    _, trainer = training()
    trainer.suspend()
    daemon.kill()
    assert wait_for(
        lambda: not trainer.is_running() or trainer.status() == psutil.STATUS_ZOMBIE, 10
    )


def test_the_schedule_fires_while_it_is_down_and_then_the_adapter_is_damaged(brokers, daemons):
    books = market(("A",), 4000)
    topics = Topics(brokers)
    daemon = daemons.start(*topics.flags(), "--schedule", "0 0 29 2 *")
    daemon.ready().ask("/v1/pause", {})

    def served_until_ns():
        """Firings count as missed from this time on. It is stored with the next books."""
        partitions = Snapshots(Store(daemons.store)).all().values()
        return next((each.header.fired_ns for each in partitions), None)

    topics.trickle(books[:3500], served_until_ns)
    daemon.wait_for_events(3500)
    daemon.stop()
    Store(daemons.store).amend(lambda policy: replace(policy, paused=False))
    first = served_until_ns() // 10**9 + 1
    if first % 60 == 59:  # the two firings must share a minute
        first += 1
    missed = datetime.fromtimestamp(first, UTC)
    cron = f"{missed.second},{missed.second + 1} {missed:%-M %-H %-d} * *"
    wait_for(lambda: time.time() > first)  # a daemon first looks a second after its start
    daemon = daemons.start(*topics.flags(), "--schedule", cron)
    daemon.wait_for(lambda: daemon.symbols().get("A", {}).get("model", "").startswith("adapter"))
    verdicts = daemon.wait_for(lambda: daemon.get("/v1/verdicts"))  # once the swap is committed
    assert [each["trigger"] for each in verdicts].count("schedule") == 1
    adapter = daemons.store / "models" / f"{daemon.symbols()['A']['model']}.safetensors"
    daemon.stop()
    adapter.write_bytes(adapter.read_bytes()[:-4] + b"\0\0\x80?")
    topics.send(books[3500:])
    daemon = daemons.start(*topics.flags(), "--no-adapt")
    daemon.wait_for_events(4000)
    assert "checksum" in daemon.symbols()["A"]["verdict"]["reason"]
    daemon.stop()
    assert [
        name[:4]
        for name in assert_store_is_whole(daemons.store, books)["model"].unique().to_pylist()
    ] == ["base"]
