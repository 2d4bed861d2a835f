"""From producer to prediction at a fixed offered rate, with and without training and scraping."""

import gc
import json
import multiprocessing
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import confluent_kafka as kafka
import numpy as np

from benchmarks.workload import benchmark_broker, events, store_with_adapters, whole
from replay.wire.decoder import encode_json
from tests.daemons import Daemons
from tests.topics import CLIENTS, Topics

RATE, SECONDS, WARM_UP_SECONDS, SCRAPE_SECONDS = 1000, 32, 8, 15
ROUNDS = 3


def offer(brokers, topic, output, results):
    """Each event is stamped with the time that it is due, so that a stall anywhere counts against all that waited."""
    common = {"bootstrap.servers": brokers, "socket.nagle.disable": True, "log_level": 0}
    producer, consumer = (
        kafka.Producer(common | {"linger.ms": 0}),
        kafka.Consumer(common | {"group.id": "reader"}),
    )
    consumer.assign([kafka.TopicPartition(output, 0, 0)])
    books = whole(events(RATE * (WARM_UP_SECONDS + SECONDS)))
    due_ns = time.time_ns() + 10**9 + np.arange(len(books)) * (10**9 // RATE)
    received = []
    gc.disable()
    for due, message in zip(
        due_ns.tolist(), encode_json(replace(books, ts_ns=due_ns)), strict=True
    ):
        while (wait := (due - time.time_ns()) / 1e9) > 0:
            if (prediction := consumer.poll(wait if wait > 0.001 else 0)) is not None:
                received.append((time.time_ns(), prediction.value()))
            elif wait <= 0.001:
                time.sleep(min(wait, 0.0001))
        producer.produce(topic, message)
    while (prediction := consumer.poll(1)) is not None:
        received.append((time.time_ns(), prediction.value()))
    times = np.array(
        [
            (each["ts"], each["emitted_ts"], at)
            for at, value in received
            for each in [json.loads(value)]
        ]
    )
    times = times[times[:, 0] >= due_ns[RATE * WARM_UP_SECONDS]]
    assert len(times) == RATE * SECONDS
    results.put(np.percentile((times[:, 1:] - times[:, :1]) / 1e6, [50, 99, 99.9], axis=0).T)


def measure(brokers, start, client, disturbed):
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        shutil.copytree(start, daemons.store)
        topics, context = Topics(brokers), multiprocessing.get_context("spawn")
        where = (
            "--brokers",
            brokers,
            "--topic",
            topics.name,
            "--output-topic",
            topics.output,
            "--group",
            topics.group,
        )
        daemon = daemons.start("run", *where, "--client", client, "--no-adapt").ready()
        results = context.Queue()
        load = context.Process(target=offer, args=(brokers, topics.name, topics.output, results))
        load.start()
        daemon.wait_for_events(15_100)
        scraped, request = time.monotonic(), None
        while results.empty():
            assert load.is_alive() or not results.empty()
            time.sleep(1)
            if disturbed and (
                request is None or daemon.get(f"/v1/adaptations/{request}")["state"] == "done"
            ):
                request = daemon.ask("/v1/adaptations", {})[1]["id"]
            if disturbed and time.monotonic() > scraped + SCRAPE_SECONDS:
                scraped = time.monotonic()
                daemon.get("/metrics")
        verdicts = [
            json.loads(line)
            for line in daemon.output().splitlines()
            if '"event": "verdict"' in line
        ]
        assert len(verdicts) > 1 or not disturbed
        return results.get(), [
            each["pause_ms"] for each in verdicts if each["outcome"] in ("swapped", "reverted")
        ]


def report(brokers, start, client):
    """Rounds take turns, and each figure is their median."""
    figures, pauses = (
        np.empty((ROUNDS, 2, 2, 3)),
        [],
    )  # by round, disturbance, destination and percentile
    for number, disturbed in np.ndindex(ROUNDS, 2):
        figures[number, disturbed], paused = measure(brokers, start, client, disturbed)
        pauses += paused
    for name, rounds in zip(
        ("undisturbed", "training and scraped"), figures.swapaxes(0, 1).round(1), strict=True
    ):
        emitted, received = np.median(rounds, axis=0)
        print(
            f"{client:<13} {name:<21} to the prediction {emitted}  to a consumer {received}  p99s {rounds[:, 0, 1]}"
        )
    ratios = figures[:, 1, 0, 1] / figures[:, 0, 0, 1]
    spread = f"{np.median(ratios):.2f}x ({ratios.min():.2f}-{ratios.max():.2f})"
    print(f"  p99 with against without: {spread}  target within 2x, or under 2 ms")
    print(f"  swaps paused serving for {sorted(pauses)} ms", flush=True)


def main():
    with benchmark_broker() as brokers, tempfile.TemporaryDirectory() as folder:
        start = store_with_adapters(Path(folder) / "start")
        measure(
            brokers, start, "kafka-python", False
        )  # a new broker is slow until Java has compiled it
        print(
            f"{RATE:,} events a second for {SECONDS} s; ms from when each was due: p50, p99, p99.9"
        )
        for client in sys.argv[1:] or CLIENTS:
            report(brokers, start, client)


if __name__ == "__main__":
    main()
