"""From producer to prediction at a fixed rate, against a pipeline that is tuned for latency.

The daemon trains, commits and swaps meanwhile. The pipeline does none of those.
"""

import gc
import json
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle
from pathlib import Path

import confluent_kafka as kafka
import numpy as np

from benchmarks.throughput import ROUNDS, peer_command, show, take_turns
from benchmarks.workload import START_NS, benchmark_broker, events, store_with_adapters, whole
from replay.wire.encoder import encode_json
from tests.daemons import Daemons
from tests.topics import Topics

SECONDS = 7  # of a round, which so holds a commit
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

    def offer(self, rate, count):
        """Each event's delay in ms from when it was due, so that a stall counts for all in it."""
        first = self._sent
        began_ns = time.time_ns()
        while self._sent < first + count:
            due = min(first + (time.time_ns() - began_ns) * rate // 10**9 + 1, first + count)
            for message in self._messages[self._sent : due]:
                self._producer.produce(self.topics.name, message)
            self._sent = due
            self._producer.poll(0)
            time.sleep(max((due - first) / rate - (time.time_ns() - began_ns) / 1e9, 0.0002))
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
    """Have the daemon train without a break, and roll back what it swaps in."""
    over = threading.Event()

    def finish(path, body):
        request = daemon.ask(path, body)[1]["id"]
        while True:
            progress = daemon.get(f"/v1/adaptations/{request}")
            if progress["state"] in ("done", "failed"):
                break
            time.sleep(0.5)
        outcomes.extend(verdict["outcome"] for verdict in progress["verdicts"])

    def operate():
        for symbol in cycle(daemon.symbols()):
            if daemon.symbols()[symbol]["model"].startswith("adapter"):
                finish("/v1/rollbacks", {"symbol": symbol})
            finish("/v1/adaptations", {"symbols": [symbol]})
            if over.is_set():
                return

    with ThreadPoolExecutor(1) as thread:
        operator = thread.submit(operate)
        try:
            yield
        finally:
            over.set()
            operator.result()  # so that the peer's turn is not disturbed


def main(rate=1000):
    rounds = int(sys.argv[1]) if sys.argv[1:] else ROUNDS
    messages = encode_json(whole(events(_WARM_UP_EVENTS + rounds * rate * SECONDS)))
    gc.disable()
    outcomes = []
    with (
        benchmark_broker() as brokers,
        tempfile.TemporaryDirectory() as folder,
        Daemons(folder) as daemons,
    ):
        ours, theirs = Load(brokers, messages), Load(brokers, messages)
        store_with_adapters(daemons.store)
        daemon = daemons.start(*ours.topics.default_flags(), "--no-adapt").ready()
        names = (theirs.topics.name, theirs.topics.output)

        def our_round():
            with operating(daemon, outcomes):
                return ours.offer(rate, rate * SECONDS)

        with subprocess.Popen(peer_command(Path(folder), brokers, *names, "latency")) as peer:
            try:
                for load in (ours, theirs):  # a new broker is slow until Java has compiled it
                    load.offer(20_000, _WARM_UP_EVENTS)
                taken = take_turns(
                    {"ours": our_round, "peer": lambda: theirs.offer(rate, rate * SECONDS)}
                )
            finally:
                peer.kill()
    for percent, target in ((50, "none"), (99, "1x")):
        sides = ([np.percentile(each, percent) for each in side] for side in taken.values())
        show(f"p{percent} at {rate:,} events a second", *sides, "ms", target)
    print(f"  the daemon's verdicts meanwhile: {', '.join(outcomes)}")


if __name__ == "__main__":
    main()
