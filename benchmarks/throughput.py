"""Kafka to Kafka, against Quix Streams and a hand-batched pipeline, on one broker and the same events."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import confluent_kafka as kafka
import pyarrow as pa

from benchmarks.peers import onnx_network
from benchmarks.workload import benchmark_broker, compare, events, store_with_adapters
from replay.market.book_table import write_parquet
from streamer import load_model
from tests.daemons import STREAMER, streamer
from tests.topics import Topics

ROUNDS = 3
EVENTS = {"small": 150_000, "json": 600_000, "arrow": 2_000_000}
PEERS = Path(__file__).parent / "peers"
QUIX = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lob-streamer" / "quix"


def quix_python():
    """Quix Streams pins an older confluent-kafka, so it has an environment of its own."""
    if not (QUIX / "complete").exists():
        subprocess.run([sys.executable, "-m", "venv", QUIX], check=True)
        subprocess.run(
            [QUIX / "bin" / "pip", "install", "-q", "quixstreams", "onnxruntime"], check=True
        )
        (QUIX / "complete").touch()
    return QUIX / "bin" / "python"


class Race:
    """Each runner reads a topic that is already full. Its time runs from its first prediction to its last."""

    def __init__(self, brokers, folder):
        self.brokers, self.folder, self.topics = brokers, folder, {}
        for name, count in EVENTS.items():
            self.topics[name] = Topics(brokers)
            write_parquet(events(count), folder / "books.parquet")
            how = ("--format", "arrow" if name == "arrow" else "json", "--client", "librdkafka")
            streamer(
                "publish",
                folder / "books.parquet",
                "--brokers",
                brokers,
                "--topic",
                self.topics[name].name,
                *how,
            )
        store_with_adapters(folder / "start")
        for layout in onnx_network.LAYOUTS:
            graph = onnx_network.graph(load_model(), layout, 1 if layout == "batch first" else None)
            (folder / layout).write_bytes(graph.SerializeToString())

    def ours(self, name, client):
        shutil.rmtree(self.folder / "store", ignore_errors=True)
        shutil.copytree(self.folder / "start", self.folder / "store")
        flags = ["--brokers", self.brokers, "--topic", self.topics[name].name, "--client", client]
        flags += [
            "--store",
            self.folder / "store",
            "--listen",
            "127.0.0.1:0",
            "--format",
            "arrow" if name == "arrow" else "json",
        ]
        return self._run(
            name,
            lambda output: [*STREAMER, "run", *flags, "--output-topic", output, "--group", output],
        )

    def peer(self, name, python, script, layout):
        topic = self.topics[name].name
        return self._run(
            name,
            lambda output: [
                python,
                "-P",
                PEERS / script,
                self.brokers,
                topic,
                output,
                self.folder / layout,
            ],
        )

    def _run(self, name, command):
        """Microseconds an event."""
        self.topics[name].create(output := f"out-{secrets.token_hex(4)}")
        reader = kafka.Consumer(
            {"bootstrap.servers": self.brokers, "group.id": "reader", "log_level": 0}
        )
        place, end, still = kafka.TopicPartition(output, 0), 0, 0
        with subprocess.Popen(
            command(output), stderr=subprocess.DEVNULL, cwd=self.folder
        ) as process:
            while still < 3:
                time.sleep(0.5)
                assert process.poll() is None
                before, end = end, reader.get_watermark_offsets(place, 30)[1]
                still = (still + 1) * (0 < end == before)
            process.kill()
        if name == "arrow":
            tables = [
                pa.ipc.open_stream(each.value()).read_all()
                for each in self.topics[name].read(output)
            ]
            count, first, last = (
                sum(map(len, tables)),
                *(tables[at]["emitted_ts"][0].value for at in (0, -1)),
            )
            skipped = sum(len(table) for table in tables if table["emitted_ts"][0].value == first)
        else:
            count, skipped = end, 8192
            first, last = (self._emitted(reader, output, offset) for offset in (skipped, end - 1))
        reader.close()
        self.topics[name].admin.delete_topics([output])[output].result()
        assert count >= EVENTS[name] - 50, count
        return (last - first) / 1e3 / (count - skipped)

    @staticmethod
    def _emitted(reader, topic, offset):
        reader.assign([kafka.TopicPartition(topic, 0, offset)])
        return json.loads(reader.poll(30).value())["emitted_ts"]


def main():
    python = quix_python()
    with benchmark_broker() as brokers, tempfile.TemporaryDirectory() as folder:
        race = Race(brokers, Path(folder))
        runners = {
            "kafka-python": lambda: race.ours("small", "kafka-python"),
            "quix": lambda: race.peer("small", python, "quix.py", "batch first"),
            "librdkafka": lambda: race.ours("json", "librdkafka"),
            "hand": lambda: race.peer("json", sys.executable, "hand_batched.py", "time first"),
            "arrow": lambda: race.ours("arrow", "kafka-python"),
        }
        taken = {name: [] for name in runners}
        for _ in range(int(sys.argv[1]) if sys.argv[1:] else ROUNDS):
            for name, runner in runners.items():
                taken[name].append(runner())
    compare(
        "JSON, kafka-python, against Quix Streams", taken["kafka-python"], taken["quix"], "µs", "3x"
    )
    compare(
        "JSON, librdkafka, against hand-batched confluent-kafka",
        taken["librdkafka"],
        taken["hand"],
        "µs",
        "2x",
    )
    compare(
        "JSON, librdkafka, against Quix Streams", taken["librdkafka"], taken["quix"], "µs", "none"
    )
    compare(
        "Arrow, kafka-python, against hand-batched confluent-kafka",
        taken["arrow"],
        taken["hand"],
        "µs",
        "3x",
    )


if __name__ == "__main__":
    main()
