"""From producer to prediction at a fixed rate, against a pipeline that is tuned for latency.

The daemon trains, commits, swaps and is scraped meanwhile. The pipeline does none of those.
"""

import gc
import json
import multiprocessing
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from unittest import mock

import confluent_kafka as kafka
import numpy as np

from benchmarks.throughput import Round, figures, peer_command, rounds, show, take_turns
from benchmarks.throughput_cpu import Accounts, show_parts, timed_streamer
from benchmarks.workload import START_NS, benchmark_broker, events, store_with_adapters, whole
from replay.wire.encoder import encode_json
from tests.daemons import Daemons
from tests.topics import Topics

RATES = (1_000, 5_000)  # events a second
SCRAPE_SECONDS = 5  # as in the Prometheus configuration that we ship
SECONDS = 7  # of a round, which so holds a commit and a scrape
_WARM_UP_EVENTS = 60_000
_EVENT_NS = 10**6  # between the stamps of the workload's events


class Load:
    """Offers one runner the workload's messages, round after round."""

    def __init__(self, brokers, messages):
        self.topics = Topics(brokers)
        self._messages = messages
        self._sent = 0
        self._config = {"bootstrap.servers": brokers, "socket.nagle.disable": True, "log_level": 0}
        self._producer = kafka.Producer(self._config | {"linger.ms": 0})
        self._next_offset = 0

    def measure(self, rate, pid, totals=None):
        accounts = Accounts(pid, self.topics.brokers, totals)
        began_ns = accounts.sample()
        first = self._sent
        due_ns = self.offer(rate, rate * SECONDS)
        cpu = accounts.between(began_ns, accounts.sample(), rate * SECONDS)
        return Round(self.delays(first, due_ns, rate), cpu)

    def offer(self, rate, count):
        """Send the next messages, and return the time at which the first was due."""
        first = self._sent
        began_ns = time.time_ns()
        while self._sent < first + count:
            due = min(first + (time.time_ns() - began_ns) * rate // 10**9 + 1, first + count)
            for message in self._messages[self._sent : due]:
                self._producer.produce(self.topics.name, message)
            self._sent = due
            self._producer.poll(0)
            time.sleep(max((due - first) / rate - (time.time_ns() - began_ns) / 1e9, 0.0002))
        return began_ns

    def delays(self, first, began_ns, rate):
        """Each event's delay in ms from when it was due, so that a stall counts for all in it."""
        numbers, emitted_ns = self._predictions().T
        return (emitted_ns - began_ns - (numbers - first) * 10**9 // rate) / 1e6

    def _predictions(self):
        """(predictions, 2) the number of each new one's event, and when it was sent."""
        found = []
        last = -1
        config = self._config | {"group.id": "reader", "fetch.wait.max.ms": 10}
        with closing(kafka.Consumer(config)) as reader:
            reader.assign([kafka.TopicPartition(self.topics.output, 0, self._next_offset)])
            while messages := reader.consume(10_000, 0.3 if last == self._sent - 1 else 5):
                for prediction in (json.loads(each.value()) for each in messages):
                    number = (prediction["ts"] - START_NS) // _EVENT_NS
                    found.append((number, prediction["emitted_ts"]))
                    last = max(last, number)
                self._next_offset = messages[-1].offset() + 1
        assert last == self._sent - 1
        return np.array(found)


@contextmanager
def operating(daemon, outcomes):
    """Have the daemon train without a break, roll back what it swaps in, and scrape it.

    Other processes ask, since threads of this one would hold up the load.
    """
    forking = multiprocessing.get_context("fork")
    over = forking.Event()
    verdicts = forking.SimpleQueue()

    def finish(path, body):
        request = daemon.ask(path, body)[1]["id"]
        while True:
            progress = daemon.get(f"/v1/adaptations/{request}")
            if progress["state"] in ("done", "failed"):
                break
            time.sleep(0.5)
        for verdict in progress["verdicts"]:
            verdicts.put(verdict["outcome"])

    def operate():
        for symbol in cycle(daemon.symbols()):
            if daemon.symbols()[symbol]["model"].startswith("adapter"):
                finish("/v1/rollbacks", {"symbol": symbol})
            finish("/v1/adaptations", {"symbols": [symbol]})
            if over.is_set():
                return

    def scrape():
        over.wait(1)
        while not over.is_set():
            daemon.get("/metrics")
            over.wait(SCRAPE_SECONDS)

    clients = [forking.Process(target=each) for each in (operate, scrape)]
    for client in clients:
        client.start()
    try:
        yield
    finally:
        over.set()
        for client in clients:
            client.join()  # so that the peer's turn is not disturbed
    assert not any(client.exitcode for client in clients)
    while not verdicts.empty():
        outcomes.append(verdicts.get())


def main():
    messages = encode_json(whole(events(_WARM_UP_EVENTS + rounds() * sum(RATES) * SECONDS)))
    gc.disable()
    outcomes = []
    with (
        benchmark_broker() as brokers,
        tempfile.TemporaryDirectory() as folder,
        Daemons(folder) as daemons,
    ):
        ours, theirs = Load(brokers, messages), Load(brokers, messages)
        store_with_adapters(daemons.store)
        totals = Path(folder) / "totals"
        with mock.patch("tests.daemons.STREAMER", timed_streamer(totals)):
            daemon = daemons.start(*ours.topics.default_flags(), "--no-adapt").ready()
        names = (theirs.topics.name, theirs.topics.output)

        def our_round(rate):
            with operating(daemon, outcomes):
                return ours.measure(rate, daemon.process.pid, totals)

        with subprocess.Popen(peer_command(Path(folder), brokers, *names, "latency")) as peer:
            try:
                for load in (ours, theirs):  # a new broker is slow until Java has compiled it
                    load.delays(0, load.offer(20_000, _WARM_UP_EVENTS), 20_000)
                runners = {}
                for rate in RATES:
                    runners[f"ours {rate}"] = partial(our_round, rate)
                    runners[f"peer {rate}"] = partial(theirs.measure, rate, peer.pid)
                taken = take_turns(runners)
            finally:
                peer.kill()
    for rate in RATES:
        delays = [figures(taken[f"{side} {rate}"]) for side in ("ours", "peer")]
        for percent, target in ((50, "none"), (99, "1x")):
            sides = ([np.percentile(each, percent) for each in side] for side in delays)
            show(f"p{percent} at {rate:,} events a second", *sides, "ms", target)
    show_parts(taken)
    print(f"  the daemon's verdicts meanwhile: {dict(Counter(outcomes))}")


if __name__ == "__main__":
    main()
