"""The long runs, or those named: `python -m benchmarks.soak [chaos] [odd] [endurance]`."""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.soak import chaos, endurance, odd

RUNS = {"chaos": chaos, "odd": odd, "endurance": endurance}

for name in sys.argv[1:] or RUNS:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        RUNS[name].run(Path(folder))
    print(f"{name}: passed in {time.monotonic() - started:.0f} s", flush=True)
