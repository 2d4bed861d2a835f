"""The `streamer` command, which also adds up the CPU time of each part of its serving thread.

Run it as `python -m benchmarks.timed_daemon TOTALS run ...`. TOTALS is a file with an int64 of ns
for each of TIMED. The parts are timed once a batch, which costs a batch about 10 µs.
"""

import pkgutil
import runpy
import sys
import threading
import time
from pathlib import Path

import numpy as np

_KAFKA = "streamer.sources.kafka"
TIMED = {
    "client library: calls": [
        f"{_KAFKA}.librdkafka:Reader.poll",
        f"{_KAFKA}.librdkafka:Producer.send",
        f"{_KAFKA}.librdkafka:Producer.push",
    ],
    "decoding": ["replay.wire.decoder:Decoder.parse", "replay.wire.decoder:Decoder.apply"],
    "engine": ["streamer.engine:Engine.process"],
    "encoding": [f"{_KAFKA}.output:Output.send_predictions"],
}


def _timed(function, part, totals, open_parts):
    """A call within another timed one counts only for the inner part."""
    serving = threading.get_ident()

    def call(*arguments):
        if threading.get_ident() != serving:
            return function(*arguments)
        open_parts.append(part)
        began = time.thread_time_ns()
        try:
            return function(*arguments)
        finally:
            spent = time.thread_time_ns() - began
            totals[open_parts.pop()] += spent
            if open_parts:
                totals[open_parts[-1]] -= spent

    return call


def _name_threads():
    """Tell Linux each thread's name, by which the engine's other threads are known from outside."""
    run = threading.Thread.run

    def run_named(thread):
        Path("/proc/thread-self/comm").write_text(thread.name[:15])
        run(thread)

    threading.Thread.run = run_named


def main():
    totals = memoryview(np.memmap(sys.argv.pop(1), np.int64, "r+"))
    open_parts = []
    for part, names in enumerate(TIMED.values()):
        for name in names:
            owner, _, method = name.rpartition(".")
            timed = _timed(pkgutil.resolve_name(name), part, totals, open_parts)
            setattr(pkgutil.resolve_name(owner), method, timed)
    _name_threads()
    runpy.run_module("streamer", run_name="__main__")


if __name__ == "__main__":
    main()
