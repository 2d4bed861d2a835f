"""`replay` and the engine against those of version 0.2.0, on 20 symbols.

That version is taken from the repository's history. Each side uses its own packaged base. The
last lines give the CPU time of each part of our replay, and so the limit of a faster engine.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow as pa

from benchmarks.workload import START_NS, compare, events, in_turns, timed_command
from replay.files.inputs import read
from replay.market.book_table import write_parquet
from streamer.evaluation.daily import score_rows
from streamer.store.store import Store
from tests.markets import engine
from tests.shared_data import DATA

RELEASE = "775da0d"
ROOT = Path(__file__).parents[1]
REPLAYED = 3_000_000
SYMBOLS = 20
# Both versions have these helpers. It prints the least time of an event in µs.
ENGINE_TIMER = """
import sys
from benchmarks.workload import events, seconds
from tests.markets import engine, made_up_adapter

batches = list(events(260_000, 20, batch=int(sys.argv[1])))

def timer():
    served = engine()
    for symbol in batches[0].symbols:
        served.swap(symbol, made_up_adapter(served.base, symbol))
    return seconds(lambda: [None for books in batches if served.process(books) is None])

print(1e6 * min(timer() for _ in range(5)) / 260_000)
"""


def python(version):
    """The command and the environment that run the code in this folder, whatever is installed."""
    places = {"PYTHONPATH": str(version), "LOB_TEST_DATA": str(DATA)}
    return [sys.executable, "-P"], os.environ | places


def replay(version, books):
    """Its wall time in seconds."""
    store = books.with_name("store")
    shutil.rmtree(store, ignore_errors=True)
    command, environment = python(version)
    command += ["-m", "streamer", "replay", books, "--no-adapt", "--store", store]
    return timed_command(command, environment)[0]


def time_engine(version, batch, threads=None):
    command, environment = python(version)
    environment |= {"OMP_NUM_THREADS": threads} if threads else {}
    command += ["-c", ENGINE_TIMER, str(batch)]
    return float(subprocess.check_output(command, env=environment))


def cpu_seconds(work):
    """Of this process and its children."""
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def show_parts(books, few_books, release_seconds):
    """The parts are timed one by one. The store's is what they leave of a whole replay."""
    start_up = cpu_seconds(partial(replay, ROOT, few_books))
    alone = replay(ROOT, few_books)
    whole = cpu_seconds(partial(replay, ROOT, books))
    store = Store.existing(books.with_name("store"))
    served = engine()
    served.process(next(read([few_books])))
    batches = list(events(REPLAYED, SYMBOLS, START_NS + 10**12))
    parts = {
        "start-up": start_up,
        "reading": cpu_seconds(lambda: sum(map(len, read([books])))),
        "the engine": cpu_seconds(lambda: sum(len(served.process(each)[0]) for each in batches)),
        "the final scores": cpu_seconds(partial(score_rows, store)),
    }
    parts["the store and the rest"] = whole - sum(parts.values())
    print("CPU seconds:", ", ".join(f"{name} {taken:.1f}" for name, taken in parts.items()))
    least = alone + (whole - start_up - parts["the engine"]) / pa.cpu_count()
    print(
        f"with an engine that cost nothing and {pa.cpu_count()} cores never idle: "
        f"{least:.1f} s, or {release_seconds / least:.2f}x"
    )


def main(folder):
    release = folder / "release"
    archive = folder / "release.tar"  # a zip would lose a link
    subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, release)
    books, few_books = folder / "books.parquet", folder / "few.parquet"
    write_parquet(events(REPLAYED, SYMBOLS), books)
    write_parquet(events(3000, SYMBOLS), few_books)
    versions = (ROOT, release)
    for version in versions:
        replay(version, few_books)  # which compiles
    for what, batch, threads in (
        ("batches of 65,536", 65_536, None),
        ("batches of 4,096", 4096, None),
        ("batches of 4,096, one thread", 4096, "1"),
    ):
        engines = [partial(time_engine, version, batch, threads) for version in versions]
        compare(f"the engine with adapters, {what}", *in_turns(*engines, rounds=3), "µs", "2x")
    taken = in_turns(*(partial(replay, version, books) for version in versions), rounds=3)
    compare("replay of 3 million events, start included", *taken, "s", "2x")
    show_parts(books, few_books, statistics.median(taken[1]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
