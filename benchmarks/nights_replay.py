"""`replay --no-adapt` against an earlier commit: python -m benchmarks nights_replay

Both read the same Parquet files with their own packaged base, in turns. The time of a tiny file is
taken off, so the figure is what one more event costs, scores included.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workload import compare, events
from replay.market.book_table import write_parquet

ROOT = Path(__file__).parents[1]
SMALL, LARGE = 1_000, 3_000_000


def replay_seconds(tree, file):
    with tempfile.TemporaryDirectory() as store:
        command = [sys.executable, "-m", "streamer", "replay", file, "--store", store, "--no-adapt"]
        environment = os.environ | {"PYTHONPATH": str(tree)}
        started = time.perf_counter()
        subprocess.run(command, cwd=tree, env=environment, check=True, capture_output=True)
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="c21ff42", help="a commit, or a folder that holds one")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        earlier = Path(arguments.against)
        if not earlier.is_dir():
            earlier = Path(scratch, "earlier")
            earlier.mkdir()
            archive = subprocess.check_output(["git", "archive", arguments.against], cwd=ROOT)
            subprocess.run(["tar", "x"], input=archive, cwd=earlier, check=True)
        small, large = (Path(scratch, f"{count}.parquet") for count in (SMALL, LARGE))
        write_parquet(events(SMALL), small)
        write_parquet(events(LARGE), large)
        microseconds = {ROOT: [], earlier: []}
        for tree in microseconds:
            replay_seconds(tree, small)  # which compiles
        for _ in range(arguments.rounds):
            for tree, taken in microseconds.items():
                seconds = replay_seconds(tree, large) - replay_seconds(tree, small)
                taken.append(1e6 * seconds / (LARGE - SMALL))
    what = f"replay --no-adapt, against {arguments.against}"
    compare(what, *microseconds.values(), "µs an event", "1.5x")


if __name__ == "__main__":
    main()
