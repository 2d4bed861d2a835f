"""Kafka to Kafka with 2,000 interleaved symbols, against our own with 5. Each has its adapter."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.throughput import Backlog, show, take_turns
from benchmarks.workload import benchmark_broker

EVENTS = {"json": 300_000, "arrow-mixed": 1_000_000}


def main():
    with benchmark_broker() as brokers, tempfile.TemporaryDirectory() as folder:
        runners = {}
        for name, count in EVENTS.items():
            for symbols in (2000, 5):
                backlog = Backlog(brokers, Path(folder), name, count, symbols)
                # Only the 5 would have enough events to start training.
                runners[f"{name} {symbols}"] = partial(backlog.ours, "--no-adapt")
        taken = take_turns(runners)
    for name in EVENTS:
        many, few = taken[f"{name} 2000"], taken[f"{name} 5"]
        show(f"{name}, 2,000 symbols against 5", many, few, "µs", "0.7x")


if __name__ == "__main__":
    main()
