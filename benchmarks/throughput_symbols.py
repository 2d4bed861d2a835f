"""Kafka to Kafka with 2,000 interleaved symbols, against our own with 5. Each has its adapter."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.throughput import Backlog, figures, show, take_turns, warm_up
from benchmarks.throughput_cpu import show_limits, show_parts
from benchmarks.workload import benchmark_broker

EVENTS = {"json": 650_000, "arrow-mixed": 1_050_000}
TARGETS = {"json": "0.8x", "arrow-mixed": "none"}


def main():
    with benchmark_broker() as brokers, tempfile.TemporaryDirectory() as folder:
        runners = {}
        for name, count in EVENTS.items():
            for symbols in (2000, 5):
                backlog = Backlog(brokers, Path(folder), name, count, symbols)
                # Only the 5 would have enough events to start training.
                runners[f"{name} {symbols}"] = partial(backlog.ours, "--no-adapt")
        warm_up(runners)
        taken = take_turns(runners)
    for name in EVENTS:
        many, few = figures(taken[f"{name} 2000"]), figures(taken[f"{name} 5"])
        show(f"{name}, 2,000 symbols against 5", many, few, "µs", TARGETS[name])
    show_parts(taken)
    show_limits("JSON with 2,000 symbols", taken["json 2000"], min(figures(taken["json 5"])))


if __name__ == "__main__":
    main()
