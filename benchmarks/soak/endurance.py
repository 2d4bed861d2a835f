"""Many events and swaps through one daemon, with its commits, compaction and expiry. The adapters are made up."""

import numpy as np
import psutil

from replay.simulator import simulate
from streamer import logs
from tests.local import ask, local, swapping

EVENTS, SWAPS, SYMBOLS = 50_000_000, 2_000, 20
KEEP_GB = 0.3


def run(folder):
    logs.configure(quiet=True)
    names, process, readings = [f"S{number}" for number in range(SYMBOLS)], psutil.Process(), []
    with local(
        folder, trainer := swapping(), adapt=False, keep_gb=KEEP_GB, commit_seconds=0.5
    ) as replay:
        for number, books in enumerate(
            simulate(names, EVENTS // SYMBOLS + 3000, rate=1, batch=EVENTS // SWAPS)
        ):
            replay.serve(books)
            if replay.partition.stored_events(names[-1]) > 3000:
                assert ask(replay, "adapt", names[number % SYMBOLS]).outcome == "swapped"
            trainer.jobs.clear()
            readings.append((process.memory_info().rss / 1e6, process.num_fds()))
        swaps, events = (
            len(replay.daemon.store.requests.verdicts()),
            replay.partition.events_served,
        )
    fifths = np.array([part.max(axis=0) for part in np.array_split(np.array(readings), 5)])
    files = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    print(
        f"{events:,} events and {swaps:,} swaps; in each fifth at most {fifths[:, 0].round()} MB and {fifths[:, 1]} open files"
    )
    print(
        f"the store, limited to {KEEP_GB} GB, ends with {sum(files) / 1e9:.2f} GB and {len(list(folder.glob('models/*')))} models"
    )
    assert events >= EVENTS and swaps >= SWAPS
    assert (
        fifths[2:, 0].max() < 1.1 * fifths[:2, 0].max()
        and fifths[2:, 1].max() <= fifths[:2, 1].max() + 2
    )
