"""The real events and the stores that the speed benchmarks share, and how they print."""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pyarrow.parquet as pq

from replay.market.book_table import from_arrow
from replay.market.books import Books, concat
from streamer import logs
from tests.broker import Broker
from tests.local import ask, local, swapping
from tests.shared_data import DATA

START_NS = 1_700_000_000 * 10**9


def events(count, symbols=5, start_ns=START_NS, batch=65_536):
    """FI-2010's books, again and again, dealt out to the symbols in turn, a millisecond apart."""
    table = pq.read_table(DATA / "fi2010" / "books.parquet").sort_by(
        [("symbol", "ascending"), ("ts", "ascending")]
    )
    levels = from_arrow(table).levels
    names = tuple(f"stock{number + 1}" for number in range(symbols))
    for start in range(0, count, batch):
        rows = np.arange(start, min(start + batch, count))
        turn, symbol = np.divmod(rows, symbols)
        source = (symbol * (len(levels) // symbols) + turn) % len(levels)
        yield Books(
            names, symbol.astype(np.int32), start_ns + rows * 10**6, levels[source], origin=rows
        )


def store_with_adapters(path, symbols=5):
    """A store in which each symbol has an adapter. They are made up, which changes no cost."""
    logs.configure(quiet=True)
    with local(path, swapping(), adapt=False) as replay:
        for books in events(3000 * symbols, symbols, START_NS - 10**13, 10**6):
            replay.serve(books)
        ask(replay, "adapt", *books.symbols)
    return path


@contextmanager
def benchmark_broker():
    if address := os.environ.get("LOB_TEST_BROKERS"):
        yield address
        return
    with tempfile.TemporaryDirectory() as folder, Broker(folder, quick_start=False) as broker:
        yield broker.address


def whole(batches):
    return concat(list(batches))


def seconds(function, repeats=1):
    started = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - started) / repeats


def in_turns(*timers, rounds=15):
    """For each timer, what it gave in each round. Taking turns spreads the machine's moods evenly."""
    return list(zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True))


def timed_command(command, env=None):
    """Its wall time, and the peak of its and its children's memory in MB."""
    started = time.perf_counter()
    peak = 0
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env
    )
    while True:
        try:
            assert process.wait(0.1) == 0, command
            return time.perf_counter() - started, peak / 1e6
        except psutil.TimeoutExpired:
            peak = max(peak, memory(process))


def memory(process):
    try:
        return sum(each.memory_info().rss for each in (process, *process.children()))
    except psutil.NoSuchProcess:
        return 0


def compare(what, ours, theirs, unit, target):
    """Rounds in which each side took this long, printed with the median ratio and its range."""
    ratios = sorted(their / our for our, their in zip(ours, theirs, strict=True))
    print(
        f"{what:<58} {statistics.median(ours):8.2f} against {statistics.median(theirs):8.2f} {unit}"
        f"  {statistics.median(ratios):5.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})  target {target}",
        flush=True,
    )
