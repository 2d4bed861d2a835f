"""`replay` and the engine against those of version 0.1.0, which forecast the classes alone.

That version is taken from the repository's history. Each side uses its own packaged base.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.workload import compare, events, in_turns, timed_command
from replay.market.book_table import write_parquet
from tests.shared_data import DATA

RELEASE = "c21ff42"
ROOT = Path(__file__).parents[1]
REPLAYED = 3_000_000
# Both versions have these helpers. It prints the least time of an event in µs.
ENGINE_TIMER = """
from benchmarks.workload import events, seconds
from tests.markets import engine, made_up_adapter

batches = list(events(200_000, batch=4096))

def timer():
    served = engine()
    for symbol in batches[0].symbols:
        served.swap(symbol, made_up_adapter(served.base, symbol))
    return seconds(lambda: [None for books in batches if served.process(books) is None])

print(1e6 * min(timer() for _ in range(5)) / 200_000)
"""


def python(version):
    """The command and the environment that run the code in this folder, whatever is installed."""
    places = {"PYTHONPATH": str(version), "LOB_TEST_DATA": str(DATA)}
    return [sys.executable, "-P"], os.environ | places


def time_replay(version, folder):
    shutil.rmtree(folder / "store", ignore_errors=True)
    command, environment = python(version)
    command += ["-m", "streamer", "replay", folder / "books.parquet", "--no-adapt"]
    taken, _ = timed_command([*command, "--store", folder / "store"], environment)
    return 1e6 * taken / REPLAYED


def time_engine(version):
    command, environment = python(version)
    return float(subprocess.check_output([*command, "-c", ENGINE_TIMER], env=environment))


def main(folder):
    release = folder / "release"
    subprocess.run(["git", "archive", "-o", folder / "release.zip", RELEASE], cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "release.zip", release)
    write_parquet(events(REPLAYED), folder / "books.parquet")
    replays = [partial(time_replay, version, folder) for version in (ROOT, release)]
    in_turns(*replays, rounds=1)  # which compiles
    compare(
        "replay of 3 million events, start included", *in_turns(*replays, rounds=3), "µs", "1.5x"
    )
    engines = [partial(time_engine, version) for version in (ROOT, release)]
    compare("the engine, with adapters", *in_turns(*engines, rounds=2), "µs", "0.77x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
