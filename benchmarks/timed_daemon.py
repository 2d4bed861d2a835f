"""The `streamer` command, which also adds up the CPU time of each part of its serving thread.

Run it as `python -m benchmarks.timed_daemon TOTALS run ...`. TOTALS is a file with an int64 of ns
for each of TIMED, and one more for the threads that the engine starts for a large batch.
"""

import pkgutil
import runpy
import sys
import threading
import time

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


def _time_engine_threads(totals, open_parts):
    """They end with their batch, so nobody could sample them from outside."""
    start = threading.Thread.start

    def run_timed(run):
        run()
        totals[-1] += time.thread_time_ns()

    def start_timed(thread):
        if open_parts and threading.current_thread() is threading.main_thread():
            run = thread.run
            thread.run = lambda: run_timed(run)
        start(thread)

    threading.Thread.start = start_timed


def main():
    totals = memoryview(np.memmap(sys.argv.pop(1), np.int64, "r+"))
    open_parts = []
    for part, names in enumerate(TIMED.values()):
        for name in names:
            owner, _, method = name.rpartition(".")
            timed = _timed(pkgutil.resolve_name(name), part, totals, open_parts)
            setattr(pkgutil.resolve_name(owner), method, timed)
    _time_engine_threads(totals, open_parts)
    runpy.run_module("streamer", run_name="__main__")


if __name__ == "__main__":
    main()
