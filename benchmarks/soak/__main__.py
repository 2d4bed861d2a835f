"""The long runs, or those named: `python -m benchmarks.soak [NAME...]`."""

import multiprocessing
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.soak import chaos, copies, endurance, network, odd, s3_costs

RUNS = {
    "chaos": chaos.run,
    "odd": odd.run,
    "endurance": endurance.run,
    "copies": copies.run,
    "s3_costs": s3_costs.run,
    "network": network.run,
}

for name in sys.argv[1:] or RUNS:
    started = time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix=f"soak-{name}-"))
    print(f"{name}: its logs and store are in {folder}, and stay there if it fails", flush=True)
    # A process of its own, so that the memory that it reports is this run's alone.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(RUNS[name], folder).result()
    shutil.rmtree(folder)
    print(f"{name}: passed in {time.monotonic() - started:.0f} s", flush=True)
