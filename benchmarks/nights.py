"""A night's adaptation of many symbols, and the pause of a swap: python -m benchmarks nights

The night's trainers are real, and it is compared by the symbol. The swaps' adapters are made up.
"""

import argparse
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import structlog.testing

from adapters.recipe import MIN_EVENTS
from benchmarks.workload import START_NS, events, whole
from streamer import launch, logs
from streamer.daemon.warmup import tune_interpreter
from streamer.settings.daemon import DaemonSettings
from tests.local import live, local, submit, swapping

FEW = 100
MANY = 1_000
WARMING = 4
RATE = 20_000  # events a second while swapping
SWAPS = 30


def fill(path, symbols):
    """A journal of one partition, committed in pieces as a day's trading would be."""
    with local(path, adapt=False) as replay:
        replay.run(events((MIN_EVENTS + 1000) * symbols, symbols), None, lambda rows: None)


def timed_night(replay, symbols):
    started = time.perf_counter()
    name = submit(replay.daemon, "adapt", *symbols)
    replay.run([], None, lambda rows: None)
    seconds = time.perf_counter() - started
    verdicts = replay.daemon.store.requests.progress(name).verdicts
    assert len(verdicts) == len(symbols) and all(each.trained_events for each in verdicts)
    return seconds


def seconds_a_symbol(path, symbols):
    fill(path, symbols)
    settings = DaemonSettings(store=str(path), adapt=False)
    with launch.launched(settings, alone=True, in_real_time=False) as opened:
        replay = opened.replay("test", paced=False)
        names = sorted(replay.partition.served)
        timed_night(replay, names[:WARMING])  # which starts the trainers
        timed = names[WARMING:]
        return timed_night(replay, timed) / len(timed)


def nights(folder):
    few, many = (seconds_a_symbol(folder / str(count), count) for count in (FEW, MANY))
    print(
        f"a night's adaptation: {many:.3f} s a symbol of {MANY:,}, {few:.3f} s a symbol of {FEW}; "
        f"{many / few:.2f}x, target within 1.2x"
    )


def swap_pauses(folder):
    """How long serving stands still for each swap, while events flow at RATE."""
    books = whole(events(RATE * 30, SWAPS, START_NS))
    first = (MIN_EVENTS + 100) * SWAPS
    size = RATE // 1000
    symbols = itertools.cycle(books.symbols)
    with live(folder / "swaps", swapping(), adapt=False) as run, ThreadPoolExecutor(1) as asking:
        run.send = lambda partition, step: None
        run.serve(books[:first])
        run.settle()
        tune_interpreter()
        run.daemon.start_background()
        started = time.perf_counter()
        with structlog.testing.capture_logs() as logged:
            for number, start in enumerate(range(first, len(books), size)):
                time.sleep(max(started + number / 1000 - time.perf_counter(), 0))
                run.serve(books[start : start + size])
                run.daemon.tick()
                if number >= 4000 and number % 300 == 0:
                    asking.submit(submit, run.daemon, "adapt", next(symbols))
                if run.daemon.meter.verdicts["operator", "swapped"] >= SWAPS:
                    break
    pauses = [entry["pause_ms"] for entry in logged if entry.get("outcome") == "swapped"]
    print(
        f"the pause of a swap at {RATE:,} events a second: median {np.median(pauses):.2f} ms, "
        f"longest of {len(pauses)} {max(pauses):.2f} ms, target under 1 ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("night", "swap"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "night":
            swap_pauses(Path(folder))
        logs.configure(quiet=True)
        if arguments.only != "swap":
            nights(Path(folder))


if __name__ == "__main__":
    main()
