"""Every command and endpoint, on a small input and on one ten times the usual."""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import streamer as package
from benchmarks.workload import (
    benchmark_broker,
    events,
    seconds,
    store_with_adapters,
    timed_command,
)
from replay.market.book_table import write_parquet
from tests.daemons import STREAMER, Daemons
from tests.local import local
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


def show(what, *arguments):
    took, peak = timed_command([*STREAMER, *arguments])
    print(f"  {what:<28} {took:7.2f} s {peak:6.0f} MB", flush=True)


def quick(what, function):
    print(
        f"  {what:<28} {1000 * statistics.median(seconds(function) for _ in range(5)):7.0f} ms",
        flush=True,
    )


def on_files(folder, brokers, count, symbols):
    books, store = folder / "books.parquet", store_with_adapters(folder / "store", symbols)
    write_parquet(events(count, symbols), books)
    show("convert", "convert", books, "--out", folder / "copy.parquet")
    show("replay --no-adapt", "replay", books, "--no-adapt", "--store", store)
    show("report", "report", "--store", store, "--out", folder / "report.html")
    show("rejects", "rejects", "--store", store)
    show("train", "train", books, "--out", folder / "base.safetensors")
    for how in (("--format", "arrow"), ("--client", "librdkafka")):
        show(
            f"publish {' '.join(how)}",
            "publish",
            books,
            "--brokers",
            brokers,
            "--topic",
            Topics(brokers).name,
            *how,
        )


def on_a_daemon(folder, brokers, symbols):
    topics = Topics(brokers)
    with Daemons(folder) as daemons:
        daemon = daemons.start(*topics.flags(commit_seconds=5), "--no-adapt")
        for books in events(20 * symbols, symbols, time.time_ns()):
            topics.send(books)
        daemon.wait_for(
            lambda: [each["state"] for each in daemon.symbols().values()] == ["live"] * symbols
        )
        for path in ENDPOINTS:
            quick(f"GET {path.partition('?')[0]}", lambda path=path: daemon.get(path))
        for name in ("status", "models"):
            quick(name, lambda name=name: daemon.command(name))
        for what, command in (
            ("adapt, trainer cold", "adapt stock1"),
            ("adapt, trainer warm", "adapt stock2"),
            ("rollback", "rollback stock3"),
        ):
            show(what, *command.split(), "--url", daemon.url)
        daemon.stop()
        started, daemon = time.perf_counter(), daemons.start(*topics.flags(), "--no-adapt")
        daemon.wait_for(lambda: '"claimed"' in daemon.output())
        print(f"  {'restart, until it serves':<28} {time.perf_counter() - started:7.2f} s")


def start_up(folder, brokers):
    """The read-only install is a copy in which no cache can be made, even by root, run with no home."""
    for name in ("adapters", "replay", "streamer"):
        shutil.copytree(
            Path(package.__file__).parents[1] / name,
            folder / name,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for module in folder.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    cached = {"NUMBA_CACHE_DIR": str(folder / "cache")}
    read_only = {
        "PYTHONPATH": str(folder),
        "PYTHONSAFEPATH": "1",
        "HOME": os.devnull,
        "XDG_CACHE_HOME": os.devnull,
    }
    for what, env in (
        ("cold compile cache", cached),
        ("warm compile cache", cached),
        ("read-only install", read_only),
    ):
        with Daemons(tempfile.mkdtemp(dir=folder)) as daemons:
            started = time.perf_counter()
            daemons.start(*Topics(brokers).flags(), env=env).ready()
            print(f"  {what:<28} {time.perf_counter() - started:7.2f} s", flush=True)


def main():
    print("start-up")
    quick("--help", lambda: os.system(f"{' '.join(STREAMER)} --help > {os.devnull}"))
    with benchmark_broker() as brokers:
        with tempfile.TemporaryDirectory() as folder:
            start_up(Path(folder), brokers)
        for name, (count, symbols) in SIZES.items():
            print(f"{name}: {count:,} events of {symbols:,} symbols")
            with tempfile.TemporaryDirectory() as folder:
                on_files(Path(folder), brokers, count, symbols)
                on_a_daemon(Path(folder), brokers, symbols)
    with tempfile.TemporaryDirectory() as folder:
        long_day(Path(folder))


def long_day(folder):
    print("one symbol's day of 10,000,000 events")
    with local(folder, adapt=False) as replay:
        replay.run(events(10_000_000, 1, 1_700_006_400 * 10**9), None, lambda rows: None)
    write_parquet(events(20, 1, 1_700_100_000 * 10**9), folder / ".next-day.parquet")
    show("the night's adaptation", "replay", folder / ".next-day.parquet", "--store", folder)


if __name__ == "__main__":
    main()
