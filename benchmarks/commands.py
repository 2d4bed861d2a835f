"""Every command, endpoint and Python call, on a small input and on one ten times the usual."""

import itertools
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

import streamer
from benchmarks.workload import (
    benchmark_broker,
    events,
    seconds,
    store_with_adapters,
    timed_command,
)
from replay.market.book_table import write_parquet
from tests.daemons import STREAMER, Daemons
from tests.topics import Topics

SIZES = {"small": (30_000, 5), "large": (3_000_000, 1000)}  # events and symbols
ENDPOINTS = (
    "/",
    "/healthz",
    "/metrics",
    "/v1/status",
    "/v1/predictions",
    "/v1/verdicts",
    "/v1/scores?symbol=stock1",
)


def show(what, took, memory=""):
    print(f"  {what:<36} {took:8.3f} s {memory}", flush=True)


def time_command(what, *arguments):
    took, peak = timed_command([*STREAMER, *arguments])
    show(what, took, f"{peak:6.0f} MB")


def time_call(what, function, repeats=5):
    show(what, statistics.median(seconds(function) for _ in range(repeats)))


def on_files(folder, brokers, count, symbols):
    books = folder / "books.parquet"
    store = store_with_adapters(folder / "store", symbols)
    write_parquet(events(count, symbols), books)
    time_command("convert", "convert", books, "--out", folder / "copy.parquet")
    time_command("replay --no-adapt", "replay", books, "--no-adapt", "--store", store)
    time_command("report", "report", store, "--out", folder / "report.html")
    time_command("rejects", "rejects", "--store", store)
    time_command("verify", "verify", store)
    time_command("copy", "copy", store, folder / "fork", "--fork")
    time_command("compare", "compare", store, folder / "fork")
    time_command("explain", "explain", store, "--symbol", "stock1")
    time_command("export", "export", store, "--out", folder / "lob")
    time_command("train", "train", books, "--out", folder / "base.safetensors")
    for form in ("json", "arrow"):
        where = ("--brokers", brokers, "--topic", Topics(brokers).name)
        time_command(f"publish --format {form}", "publish", books, *where, "--format", form)
    from_python(folder, books, store)


def from_python(folder, books, store):
    table = pq.read_table(books)
    model = streamer.load_model()
    signals = table.select(["symbol", "ts"]).append_column("lead_price", table["ask_px_00"])[::10]
    time_call("read()", partial(streamer.read, books), 1)
    time_call("predict()", partial(streamer.predict, model, table), 1)
    time_call("predict(signals=)", partial(streamer.predict, model, table, signals=signals), 1)
    time_call("table()", partial(streamer.table, store, "predictions"), 1)
    time_call("joined_outcomes()", partial(streamer.joined_outcomes, store), 1)
    time_call("Forecaster.follow()", lambda: streamer.Forecaster.follow(store).close(), 1)
    with streamer.Forecaster.follow(store) as forecaster:
        times = itertools.count(time.time_ns(), 10**6)
        for symbol in set(table["symbol"][:10_000].to_pylist()):
            forecaster.update(symbol, next(times), [[1, 1]], [[2, 1]])
        for what, call in {
            "trade": lambda: forecaster.trade("stock1", next(times), 2, 1, "buy"),
            "signal": lambda: forecaster.signal("stock1", next(times), "mine", 1.0),
        }.items():
            show(f"a million of Forecaster.{what}()", 1e6 * seconds(call, 100_000))
        time_call("Forecaster.save()", partial(forecaster.save, folder / "saved"), 1)
    time_call("Forecaster.load()", partial(streamer.Forecaster.load, folder / "saved"), 1)


def on_a_daemon(folder, brokers, symbols):
    topics = Topics(brokers)
    with Daemons(folder) as daemons:
        start = partial(daemons.start, *topics.default_flags(), "--no-adapt")
        daemon = start()
        for books in events(20 * symbols, symbols, time.time_ns()):
            topics.send(books)
        daemon.wait_for(
            lambda: [each["state"] for each in daemon.symbols().values()] == ["live"] * symbols
        )
        for path in ENDPOINTS:
            time_call(f"GET {path.partition('?')[0]}", partial(daemon.get, path))
        for command in ("status", "models", "adapt stock1", "rollback stock3"):
            time_command(command, *command.split(), "--url", daemon.url)
        daemon.stop()
        started = time.perf_counter()
        restarted = start()
        restarted.wait_for(lambda: '"claimed"' in restarted.output())
        show("a restart, until it serves", time.perf_counter() - started)


def start_up(folder, brokers):
    """A first start after a plain `pip install` finds no compiled code."""
    time_command("--help", "--help")
    cache = {"NUMBA_CACHE_DIR": str(folder / "cache")}
    start = [sys.executable, "-c", "import streamer; streamer.Forecaster()"]
    own_cache = os.environ | {"NUMBA_CACHE_DIR": str(folder / "own cache")}
    show("the first Forecaster, compiling", timed_command(start, own_cache)[0])
    for what in ("the first start, compiling", "a later start"):
        with Daemons(tempfile.mkdtemp(dir=folder)) as daemons:
            started = time.perf_counter()
            daemons.start(*Topics(brokers).default_flags(), env=cache).ready()
            show(what, time.perf_counter() - started)


def main():
    print(f"start-up, on {os.cpu_count()} cores")
    with benchmark_broker() as brokers:
        with tempfile.TemporaryDirectory() as folder:
            start_up(Path(folder), brokers)
        for name, (count, symbols) in SIZES.items():
            print(f"{name}: {count:,} events of {symbols:,} symbols")
            with tempfile.TemporaryDirectory() as folder:
                on_files(Path(folder), brokers, count, symbols)
                on_a_daemon(Path(folder), brokers, symbols)


if __name__ == "__main__":
    main()
