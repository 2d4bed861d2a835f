"""Kafka to Kafka, against a hand-batched pipeline, on one broker and the same events."""

import json
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import confluent_kafka as kafka
import psutil
import pyarrow as pa

from benchmarks.peers import onnx_network
from benchmarks.throughput_cpu import Accounts, show_limits, show_parts, timed_streamer
from benchmarks.workload import START_NS, benchmark_broker, events
from streamer import load_model, logs
from streamer.settings.sources import KafkaSettings
from streamer.sources.kafka.publish import publish
from tests.local import ask, local, swapping
from tests.topics import Topics

ROUNDS = 3
PEER = Path(__file__).parent / "peers" / "hand_batched.py"
_DISTURBED_CORES = 0.15
_STILL_LOOKS = 12


class Round(NamedTuple):
    figure: float  # µs an event by the wall clock, or the delays of the latency benchmark
    cpu: dict[str, float]  # µs an event, by part


def peer_command(folder, brokers, topic, output, goal):
    model = folder / "peer.onnx"
    if not model.exists():
        model.write_bytes(onnx_network.graph(load_model(), "time first", None).SerializeToString())
    return [sys.executable, "-P", PEER, brokers, topic, output, model, goal]


class Backlog:
    """A topic that is already full. A runner's time runs from a tenth of the way to the end."""

    def __init__(self, brokers, folder, message_format, count, symbols=5):
        self._folder = folder
        self._format = message_format
        self._predictions = count - 9 * symbols
        self._topics = Topics(brokers)
        settings = KafkaSettings(brokers=brokers, topic=self._topics.name, format=message_format)
        publish(events(count, symbols), settings, in_real_time=False)
        self._start = folder / f"start-{symbols}"
        if not self._start.exists():
            _store_with_adapters(self._start, symbols)

    def ours(self, *more_flags):
        store = self._folder / "store"
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(self._start, store)
        flags = [*self._topics.default_flags(), "--format", self._format, *more_flags]
        flags += ["--store", store, "--listen", "127.0.0.1:0"]
        totals = self._folder / "totals"
        command = [*timed_streamer(totals), *flags]
        return self._run(lambda name: [*command, "--output-topic", name, "--group", name], totals)

    def peer(self):
        where = (self._folder, self._topics.brokers, self._topics.name)
        return self._run(lambda output: peer_command(*where, output, "throughput"))

    def _run(self, command, totals=None):
        self._topics.create(output := f"out-{secrets.token_hex(4)}")
        config = {"bootstrap.servers": self._topics.brokers, "group.id": "reader", "log_level": 0}
        with closing(kafka.Consumer(config | {"fetch.wait.max.ms": 10})) as reader:
            with subprocess.Popen(command(output), stderr=subprocess.DEVNULL) as process:
                try:
                    accounts = Accounts(process.pid, self._topics.brokers, totals)
                    end = self._wait_for_end(reader, output, process, accounts)
                finally:
                    process.kill()
            if self._format == "json":
                count = end
                first, last = (_emitted(reader, output, offset) for offset in (end // 10, end - 1))
                timed = end - end // 10
            else:
                messages = self._topics.read(output)
                tables = [pa.ipc.open_stream(each.value()).read_all() for each in messages]
                times = [(table["emitted_ts"][0].value, len(table)) for table in tables]
                count = sum(rows for _, rows in times)
                first, last = times[len(times) // 10][0], times[-1][0]
                timed = sum(rows for emitted, rows in times if emitted > first)
        self._topics.admin.delete_topics([output])[output].result()
        assert count >= self._predictions, count
        return Round((last - first) / 1e3 / timed, accounts.between(first, last, timed))

    def _wait_for_end(self, reader, topic, process, accounts):
        """The end of the output. Arrow's messages cannot be counted, so it waits for a pause."""
        ends = []
        while True:
            time.sleep(0.2)
            assert process.poll() is None
            accounts.sample()
            ends.append(reader.get_watermark_offsets(kafka.TopicPartition(topic, 0), 30)[1])
            is_still = len(ends) > _STILL_LOOKS and 0 < ends[-1] == ends[-_STILL_LOOKS]
            if ends[-1] >= self._predictions if self._format == "json" else is_still:
                accounts.sample()
                return ends[-1]


def _store_with_adapters(path, symbols):
    """Made-up adapters cost what real ones do, and need no history but a window."""
    logs.configure(quiet=True)
    short_history = mock.patch("streamer.adapt.answers.MIN_EVENTS", 1)
    with short_history, local(path, swapping(), adapt=False) as replay:
        for books in events(30 * symbols, symbols, START_NS - 10**13):
            replay.serve(books)
        assert ask(replay, "adapt", *books.symbols).outcome == "swapped"


def _emitted(reader, topic, offset):
    reader.assign([kafka.TopicPartition(topic, 0, offset)])
    return json.loads(reader.poll(30).value())["emitted_ts"]


@contextmanager
def watched(name):
    """Say so if other programs took the processor meanwhile, which spoils the round."""

    def others_seconds():
        machine = psutil.cpu_times()
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        ours = sum(sum(each.cpu_times()[:4]) for each in family)
        return machine.user + machine.nice + machine.system + machine.steal - ours

    began = time.monotonic()
    before = others_seconds()
    yield
    cores = (others_seconds() - before) / (time.monotonic() - began)
    if cores > _DISTURBED_CORES:
        print(f"  {name}: other programs took {cores:.2f} cores during this round", flush=True)


def rounds():
    return int(sys.argv[1]) if sys.argv[1:] else ROUNDS


def warm_up(runners):
    """An untimed round of each, since a new broker is slow until Java has compiled it."""
    for runner in runners.values():
        runner()


def take_turns(runners):
    """The results of each runner, by round."""
    taken = {name: [] for name in runners}
    for _ in range(rounds()):
        for name, runner in runners.items():
            with watched(name):
                taken[name].append(runner())
    return taken


def show(what, ours, theirs, unit, target):
    """Our median round against their best."""
    each_round = [" ".join(f"{each:.2f}" for each in side) for side in (ours, theirs)]
    ratio = min(theirs) / statistics.median(ours)
    print(f"{what:<52} {ratio:5.2f}x  target {target}  ({' against '.join(each_round)} {unit})")


def figures(taken):
    return [each.figure for each in taken]


def main():
    with benchmark_broker() as brokers, tempfile.TemporaryDirectory() as folder:
        # Long enough for several commits, so that the journal's cost is in the time.
        plain = Backlog(brokers, Path(folder), "json", 850_000)
        arrow = Backlog(brokers, Path(folder), "arrow", 1_650_000)
        runners = {"json": plain.ours, "peer": plain.peer, "arrow": arrow.ours}
        warm_up(runners)
        taken = take_turns(runners)
        python = Backlog(brokers, Path(folder), "json", 60_000).ours("--client", "kafka-python")
    peer = figures(taken["peer"])
    show("JSON, against hand-batched confluent-kafka", figures(taken["json"]), peer, "µs", "2x")
    show("Arrow, against the same", figures(taken["arrow"]), peer, "µs", "5x")
    show("JSON with kafka-python, against the same", [python.figure], peer, "µs", "none")
    show_parts(taken)
    show_limits("JSON", taken["json"], min(peer))
    show_limits("Arrow", taken["arrow"], min(peer))


if __name__ == "__main__":
    main()
