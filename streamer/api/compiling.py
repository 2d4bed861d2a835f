"""Fills the cache of compiled code, so that no later start waits for the compiler.

Run it as `python -m streamer.api.compiling`. numba compiles a function for the types that it is
called with, so this does a little of each kind of work, through the code that users run.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from adapters.history import History
from adapters.recipe import ADAPTER, MIN_EVENTS
from adapters.training import adapt
from replay.files.inputs import read
from replay.market.book_table import to_arrow
from replay.market.books import Books, concat
from replay.market.trade_table import trades_to_arrow
from replay.simulator import simulate
from streamer.api.forecaster import Forecaster
from streamer.api.models import load_model
from streamer.daemon.warmup import warm_up
from streamer.store.store import Store

_EVENTS = 2 * MIN_EVENTS


def compile_all() -> None:
    """Compile, on two cores, all that serving, reading, training and reporting need."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(2, get_context("spawn")) as pool,
    ):
        rows = concat(list(simulate(["A"], _EVENTS, trades=True)))
        jobs = [pool.submit(work, rows, Path(folder)) for work in (_serve, _read_and_learn)]
        for job in jobs:
            job.result()


def _serve(rows: Books, folder: Path) -> None:
    Forecaster()
    Forecaster(sample="1s")
    files = [folder / "books.parquet", folder / "trades.parquet"]
    pq.write_table(to_arrow(rows[~rows.is_trade]), files[0])
    pq.write_table(trades_to_arrow(rows[rows.is_trade]), files[1])
    store = folder / "store"
    _command("replay", *files, "--no-adapt", "--store", store)
    _command("report", store, "--out", folder / "report.html")
    warm_up(Store.existing(store), load_model())


def _read_and_learn(rows: Books, folder: Path) -> None:
    books = rows[~rows.is_trade]
    wide = to_arrow(books[:100])
    levels = books.levels[:100].reshape(-1, 10, 4)
    sides = {"bids": levels[:, :, 2:].tolist(), "asks": levels[:, :, :2].tolist()}
    listed = wide.select(["symbol", "ts"])
    for name, side in sides.items():
        listed = listed.append_column(name, pa.array(map(json.dumps, side)))
    for name, table in (("wide.csv", wide), ("listed.csv", listed)):
        pyarrow.csv.write_csv(table, folder / name)
    message = {"symbol": "B", "ts": int(books.ts_ns[0]), "bids": [[1, 1]], "asks": [[2, 1]]}
    lines = [message | {"type": kind} for kind in ("snapshot", "update")] + [
        message | {"symbol": "C"}
    ]
    (folder / "messages.jsonl").write_text("\n".join(map(json.dumps, lines)))
    list(read([folder / name for name in ("wide.csv", "listed.csv", "messages.jsonl")]))
    history = History("A", books.ts_ns, np.arange(len(books)) == 0, books.levels)
    adapt(load_model(), None, history, 0, ADAPTER, 0)


def _command(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "streamer", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"`streamer {arguments[0]}` failed: {done.stderr}")


if __name__ == "__main__":
    compile_all()
