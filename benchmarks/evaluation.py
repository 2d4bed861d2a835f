"""`report` and `compare` on a large store: `python -m benchmarks.evaluation [EVENTS [SYMBOLS]]`.

The target is a minute and 2 GB each for 30 million events. Serving that many takes minutes, so the
default is a tenth of them. The store has trades, and each symbol has had two adapters.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.workload import timed_command
from replay.simulator import simulate
from streamer import logs
from streamer.store.copying import copy_store
from streamer.store.store import Store
from tests.daemons import STREAMER
from tests.local import ask, local, swapping

BATCH = 250_000


def build(path, events, symbols):
    names = [f"S{number:04}" for number in range(symbols)]
    swaps_at = [max(events // 5, 3_500 * symbols), max(events // 3, 5_000 * symbols)]
    served = 0
    with local(path, swapping(), adapt=False) as replay:
        for rows in simulate(names, events // symbols, rate=20, batch=BATCH, trades=True):
            replay.serve(rows)
            served += BATCH
            if swaps_at and served >= swaps_at[0]:
                ask(replay, "adapt", *names)
                del swaps_at[0]


def measure(name, *arguments):
    took, peak = timed_command([*STREAMER, name, *arguments])
    print(f"{name:<8} {took:6.1f} s  {peak:6.0f} MB", flush=True)


def main(events=3_000_000, symbols=20):
    logs.configure(quiet=True)
    with tempfile.TemporaryDirectory() as name:
        store, other = Path(name, "store"), Path(name, "other")
        build(store, events, symbols)
        copy_store(Store.existing(store), str(other), True, lambda *_: None)
        print(f"{events:,} events of {symbols:,} symbols")
        measure("report", store, "--out", Path(name, "report.html"))
        measure("compare", store, other)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
