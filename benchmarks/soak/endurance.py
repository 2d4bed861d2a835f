"""Many events and swaps through one daemon, with its commits, compaction and expiry.

The adapters are made up. Memory and open files must not grow.
"""

import numpy as np
import psutil

from adapters.recipe import MIN_EVENTS
from replay.simulator import simulate
from streamer import logs
from tests.local import ask, local, swapping

EVENTS = 50_000_000
SWAPS = 2_000
SYMBOLS = 20
KEEP_GB = 0.3


def run(folder):
    logs.configure(quiet=True)
    names = [f"S{number}" for number in range(SYMBOLS)]
    process = psutil.Process()
    trainer = swapping()
    market = simulate(names, EVENTS // SYMBOLS + MIN_EVENTS, rate=1, batch=EVENTS // SWAPS)
    readings = []
    swaps = 0
    with local(folder, trainer, adapt=False, keep_gb=KEEP_GB, commit_seconds=0.5) as replay:
        for number, books in enumerate(market):
            replay.serve(books)
            symbol = names[number % SYMBOLS]
            if replay.partition.stored_events(symbol) > MIN_EVENTS:
                assert ask(replay, "adapt", symbol).outcome == "swapped"
                swaps += 1
            trainer.jobs.clear()
            readings.append((process.memory_info().rss / 1e6, process.num_fds()))
        events = replay.partition.events_served
        models = len(replay.daemon.store.model_ids())

    fifths = np.array([part.max(axis=0) for part in np.array_split(np.array(readings), 5)])
    megabytes, open_files = fifths.T
    gigabytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e9
    print(f"{events:,} events and {swaps:,} swaps")
    print(f"in each fifth at most {megabytes.round()} MB and {open_files} open files")
    print(f"the store, limited to {KEEP_GB} GB, ends with {gigabytes:.2f} GB and {models} models")
    assert events >= EVENTS and swaps >= SWAPS
    assert megabytes[2:].max() < 1.1 * megabytes[:2].max()
    assert open_files[2:].max() <= open_files[:2].max() + 2
