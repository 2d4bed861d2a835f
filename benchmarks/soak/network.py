"""Three replicas, three Kafka nodes and an S3 server on a faulty network, with default settings.

`python -m benchmarks.soak.network [--faults N] [--events N] [--minutes N]` runs it alone, as root.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from itertools import cycle, islice
from pathlib import Path

import confluent_kafka as kafka

from benchmarks.soak.chaos import check_outcome
from benchmarks.soak.hosts import PROGRAMS, Network
from tests import s3
from tests.broker import Cluster
from tests.daemons import Daemons, streamer, wait_for
from tests.markets import market
from tests.topics import Topics

FAULTS = 100
EVENTS = 1_000_000
MINUTES = 60  # after which no further fault begins
SYMBOLS = 12
RECOVERY_SECONDS = 30  # within which predictions must have caught up with the end of a fault
_USUAL_SECONDS = 18  # of a fault and its recovery, by which the events are spread over the run
_MOST_SECONDS = 180  # of a fault and its recovery; then the run is given up
_SPARE = 1.3  # so many times the events are made, for a run that takes longer than usual
_START_SECONDS = 300  # a first start compiles
_TRAINING_SECONDS = 90  # for which the faults rest if a whole round of them has seen no swap
_MOST_PARTITIONS = 12
_CLIENTS = ("kafka-python", "librdkafka", "librdkafka")
_KINDS = (
    "cut from Kafka",
    "cut from the store",
    "kill",
    "delay",
    "added partition",
    "cut from both",
    "loss",
    "clock jump",
    "slow link",
    "rolling restart",
    "broker restart",
    "broker cut off",
    "broker freeze",
)
_FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
# libfaketime 0.9.10 fails the call behind time.sleep if it leaves the monotonic clock alone.
_SLEEP_BY_SELECT = """
import select, time
time.sleep = lambda seconds: select.select([], [], [], seconds) and None
"""


class Traffic:
    """Sends books and trades at a steady rate, and follows the predictions that come back."""

    def __init__(self, topics, rows, rate):
        self.topics = topics
        self.rows = rows
        self.sent = 0  # rows
        self.books_sent = Counter()  # by symbol
        self.models = set()  # each symbol with each model that has served it
        self.sending = threading.Lock()
        self._rate = rate
        self._predicted = Counter()  # how many of each symbol's books
        self._over = threading.Event()
        self._threads = [threading.Thread(target=work) for work in (self._send, self._follow)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        for thread in self._threads:
            thread.join()

    def send(self, count):
        with self.sending:
            part = self.rows[self.sent : self.sent + count]
            self.topics.send(part)
            self.sent += len(part)
            self.books_sent.update(part.symbols[each] for each in part.symbol_id[~part.is_trade])

    def seconds_to_catch_up(self):
        """Until every book that has been sent by now, and one more, has its prediction."""
        wanted = Counter(dict(self.books_sent)) + Counter(self.rows.symbols)
        began = time.monotonic()
        wait_for(
            lambda: all(self._predicted[symbol] >= books for symbol, books in wanted.items()),
            _MOST_SECONDS,
            lambda: f"Still without a prediction: {wanted - Counter(dict(self._predicted))}",
        )
        return time.monotonic() - began

    def wait_for_swap(self, known_models):
        """A rebalance ends a training, so on a small machine the faults can outpace all of them."""
        deadline = time.monotonic() + _TRAINING_SECONDS
        while len(self.models) <= known_models and time.monotonic() < deadline:
            time.sleep(0.1)

    def _send(self):
        while not self._over.wait(0.1):
            left = len(self.rows) - self.sent  # a run that takes long is slowed, so that they last
            self.send(max(int(min(self._rate, left / 100) / 10), 1))

    def _follow(self):
        config = {"bootstrap.servers": self.topics.brokers, "group.id": "follower", "log_level": 0}
        config |= {"socket.timeout.ms": 3000, "topic.metadata.refresh.interval.ms": 2000}
        with closing(kafka.Consumer(config | {"enable.auto.commit": False})) as consumer:
            numbers = consumer.list_topics(self.topics.output, 60).topics[self.topics.output]
            consumer.assign(
                [kafka.TopicPartition(self.topics.output, n, 0) for n in numbers.partitions]
            )
            while not self._over.is_set():
                for message in consumer.consume(10_000, 0.1):
                    if not message.error():
                        prediction = json.loads(message.value())
                        symbol = prediction["symbol"]
                        self.models.add((symbol, prediction["model"]))
                        self._predicted[symbol] = max(
                            self._predicted[symbol], prediction["seq"] + 1
                        )


class Site:
    """The hosts and what runs on them."""

    def __init__(self, network, folder):
        self.random = random.Random(0)
        self.kafka_hosts = [network.add_host() for _ in range(3)]
        self.store_host = network.add_host()
        self.replica_hosts = [network.add_host() for _ in _CLIENTS]
        hosts = [(host.address, host.prefix) for host in self.kafka_hosts]
        self.cluster = network.enter_context(Cluster(folder, hosts))
        server = s3.Server(folder / "s3", self.store_host.address, self.store_host.prefix)
        os.environ.update(network.enter_context(server).environment)
        self.location = s3.new_location()
        self.daemons = network.enter_context(Daemons(folder))
        self.topics = Topics(self.cluster.address, 4)
        self._clock = folder / "faketime" / "clock"
        self._clock.parent.mkdir()
        self._clock.with_name("sitecustomize.py").write_text(_SLEEP_BY_SELECT)
        self._set_clock("+0")
        self.replicas = [self._start(number) for number in range(len(_CLIENTS))]

    def strike(self, kind, traffic):
        """Returns when the fault has ended."""
        number = self.random.randrange(len(self.replicas))
        host = self.replica_hosts[number]
        broker_host = self.random.choice(self.kafka_hosts)
        lasting = {
            "cut from Kafka": lambda: host.cut_off(*self.kafka_hosts),
            "cut from the store": lambda: host.cut_off(self.store_host),
            "cut from both": lambda: host.cut_off(*self.kafka_hosts, self.store_host),
            "delay": self.random.choice([host, host, self.store_host, broker_host]).delayed,
            "loss": lambda: self.random.choice([host, self.store_host, broker_host]).lossy(2),
            "slow link": lambda: host.slow(500),
            "broker cut off": lambda: broker_host.cut_off(*self.kafka_hosts, *self.replica_hosts),
            "broker freeze": self.cluster.frozen,
        }
        seconds = self.random.uniform(4, 22)  # either side of the session timeout
        if kind in lasting:
            with lasting[kind]():
                time.sleep(seconds)
        elif kind == "clock jump":
            self._set_clock(self.random.choice(["+90", "-90", "+40d", "-2d"]))
            time.sleep(seconds)
            self._set_clock("+0")
        elif kind == "kill":
            self.replicas[number].kill()
            self.replicas[number] = self._start(number)
        elif kind == "rolling restart":
            for number, replica in enumerate(self.replicas):
                replica.ready().stop()
                self.replicas[number] = self._start(number).ready(_START_SECONDS)
        elif kind == "broker restart":
            self.cluster.stop(self.random.choice([signal.SIGKILL, signal.SIGTERM]))
            self.cluster.start()
        else:
            with traffic.sending:
                self.topics.add_partitions(self.topics.partitions + 1)

    def _start(self, number):
        """Only the first replica's wall clock can jump.

        It runs kafka-python, since libfaketime does not reach the timed waits of librdkafka.
        """
        host = self.replica_hosts[number]
        faked = {
            "LD_PRELOAD": str(_FAKETIME),
            "FAKETIME_TIMESTAMP_FILE": str(self._clock),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
            "PYTHONPATH": os.pathsep.join([str(self._clock.parent), *sys.path]),
        }
        return self.daemons.start(
            *self.topics.default_flags(_CLIENTS[number]),
            store=self.location,
            token="soak-token",
            host=host.address,
            prefix=host.prefix,
            env=faked if number == 0 else None,
        )

    def _set_clock(self, offset):
        draft = self._clock.with_suffix(".new")
        draft.write_text(f"{offset}\n")
        draft.replace(self._clock)


def soak(folder, faults, events, minutes):
    deadline = time.monotonic() + 60 * minutes
    names = [f"S{number}" for number in range(SYMBOLS)]
    rows = market(names, int(_SPARE * events / SYMBOLS), trades=True)
    recoveries = defaultdict(list)
    with Network(folder) as network:
        site = Site(network, folder)
        for replica in site.replicas:
            replica.ready(_START_SECONDS)
        rate = len(rows) / _SPARE / (min(faults * _USUAL_SECONDS, 60 * minutes) + 60)
        with Traffic(site.topics, rows, rate) as traffic:
            traffic.seconds_to_catch_up()
            kinds = cycle(_KINDS)
            possible = (
                kind
                for kind in kinds
                if kind != "added partition" or site.topics.partitions < _MOST_PARTITIONS
            )
            known_models = SYMBOLS
            for number, kind in enumerate(islice(possible, faults), 1):
                if number % len(_KINDS) == 0:
                    traffic.wait_for_swap(known_models)
                    known_models = len(traffic.models)
                if number % 4 == 0:  # so that swaps fall among the faults
                    symbol = site.random.choice(names)
                    site.random.choice(site.replicas).ask("/v1/adaptations", {"symbols": [symbol]})
                site.strike(kind, traffic)
                recoveries[kind].append(seconds := traffic.seconds_to_catch_up())
                print(
                    f"{time.strftime('%H:%M:%S')} {number:3} {kind}: caught up {seconds:.1f} s"
                    f" after; {len(traffic.models) - SYMBOLS} swaps so far",
                    flush=True,
                )
                ended = [each.log for each in site.replicas if each.process.poll() is not None]
                assert not ended, ended
                if time.monotonic() > deadline:
                    break
            while traffic.books_sent.total() < events:
                traffic.send(10_000)
        print(f"{sum(map(len, recoveries.values()))} of {faults} faults")
        for kind, times in recoveries.items():
            print(f"{kind}: {len(times)} times, caught up within {max(times):.1f} s", flush=True)
        wait_for(lambda: site.topics.committed() == site.topics.sent, 600)
        for replica in site.replicas:
            replica.ready().stop()
        streamer("verify", site.location)
        streamer("copy", site.location, site.daemons.store)
        check_outcome(site.daemons, site.topics, rows[: traffic.sent])
    assert sum(map(len, recoveries.values())) == faults, f"{minutes} minutes were too few"
    assert max(map(max, recoveries.values())) <= RECOVERY_SECONDS


def run(folder, faults=FAULTS, events=EVENTS, minutes=MINUTES):
    """Run the soak in a new network namespace, and end whatever it leaves running."""
    missing = [name for name in (*PROGRAMS, "weed") if not shutil.which(name)]
    missing += [] if _FAKETIME else ["libfaketime"]
    if missing or os.geteuid():
        sys.exit(f"error: the network soak needs {', '.join(missing) or 'root'}")
    sizes = ["--faults", str(faults), "--events", str(events), "--minutes", str(minutes)]
    command = ["unshare", "--net", sys.executable, "-m", __spec__.name, *sizes, "--inside", folder]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        assert process.wait(60 * minutes + 1200) == 0
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=FAULTS)
    parser.add_argument("--events", type=int, default=EVENTS)
    parser.add_argument("--minutes", type=float, default=MINUTES)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        soak(given.inside, given.faults, given.events, given.minutes)
        return
    folder = Path(tempfile.mkdtemp(prefix="soak-network-"))
    print(f"its logs and stores are in {folder}, and stay there if it fails", flush=True)
    run(folder, given.faults, given.events, given.minutes)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
