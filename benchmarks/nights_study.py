"""A walk-forward study of the four A-shares: python -m benchmarks nights_study

Ours is the real `replay` with default settings. The peer is LightGBM, refitted each night on all of
a stock's past with our inputs: once for the classes, and once for each horizon that is longer than
a snapshot. Its size is chosen beforehand by held-out loss, and that is not timed. Nor is reading
and computing its inputs. It fits one stock on each core. The default is the first 15 days; all of
them (`--days 0`) take the peer most of an hour.

It also prints the processor's time in each part of ours, summed over all processes and threads.
Both sides start with their code compiled, as it is after an installation.
"""

import argparse
import compileall
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import lightgbm
import numpy as np

from adapters.recipe import MIN_EVENTS
from adapters.training.samples import Samples
from benchmarks import nights_parts
from benchmarks.forecasts.markets import ASHARES, files_of, histories
from benchmarks.workload import compare
from replay.files.inputs import read
from replay.market.book_table import write_parquet
from replay.market.books import concat
from replay.market.hours import DAY_NS
from streamer import load_model

SNAPSHOT_MS = 3_000
LEAVES = (4, 12, 32)
TREES = {
    "learning_rate": 0.1,
    "feature_fraction": 0.3,
    "lambda_l2": 30,
    "min_data_in_leaf": 100,
    "max_bin": 63,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


def first_days(market, days, folder):
    """The market's first days under another name, since the packaged base knows its own."""
    books = concat(list(read(files_of(market))))
    day = books.ts_ns // DAY_NS
    books = books[np.isin(day, np.unique(day)[: days or None])]
    books.symbols = (f"{market}_study",)
    write_parquet([books], folder / f"{market}.parquet")
    return folder / f"{market}.parquet"


class Stock:
    """One stock's inputs, and each target with LightGBM's objective for it."""

    def __init__(self, path, base):
        (history,) = histories([path])
        samples = Samples.of(base, [history])
        self.inputs = samples.inputs[samples.ends]
        self.day = history.ts_ns[samples.ends] // DAY_NS
        self.targets = [(samples.truth, {"objective": "multiclass", "num_class": 3})]
        for number, horizon in enumerate(base.spec.horizons):
            if horizon.ms > SNAPSHOT_MS:
                moves = np.nan_to_num(samples.moves[samples.ends, number])
                self.targets.append((moves, {"objective": "l2"}))

    def best_sizes(self):
        """For each target, the leaves and trees that are best halfway through the study."""
        half = len(self.inputs) // 2
        learnt = slice(0, half)
        held_out = slice(half, half + half // 2)
        sizes = []
        for truth, objective in self.targets:
            trials = []
            for leaves in LEAVES:
                trees = lightgbm.train(
                    TREES | objective | {"num_leaves": leaves},
                    lightgbm.Dataset(self.inputs[learnt], truth[learnt]),
                    500,
                    [lightgbm.Dataset(self.inputs[held_out], truth[held_out])],
                    callbacks=[lightgbm.early_stopping(10, verbose=False)],
                )
                (loss,) = trees.best_score["valid_0"].values()
                trials.append((loss, leaves, trees.best_iteration))
            sizes.append(min(trials)[1:])
        return sizes

    def walk_forward(self, sizes):
        starts = [*(np.flatnonzero(np.diff(self.day)) + 1), len(self.day)]
        for start, end in pairwise(starts):
            if start < MIN_EVENTS:
                continue
            past = lightgbm.Dataset(self.inputs[:start], params=TREES, free_raw_data=False)
            for (truth, objective), (leaves, rounds) in zip(self.targets, sizes, strict=True):
                settings = TREES | objective | {"num_leaves": leaves}
                trees = lightgbm.train(settings, past.set_label(truth[:start]), rounds)
                trees.predict(self.inputs[start:end], num_threads=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    ours = []
    theirs = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as cores:
        for package in ("adapters", "replay", "streamer"):
            compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
        nights_parts.replay([first_days(ASHARES[0], 3, Path(folder))], Path(folder, "warm"))
        paths = [first_days(market, arguments.days, Path(folder)) for market in ASHARES]
        stocks = [Stock(path, load_model()) for path in paths]
        sizes = list(cores.map(Stock.best_sizes, stocks))
        print(f"LightGBM's leaves and trees, by stock and target: {sizes}", flush=True)
        for number in range(arguments.rounds):
            seconds, parts = nights_parts.replay(paths, Path(folder, f"round-{number}"))
            ours.append(seconds)
            started = time.perf_counter()
            started_cpu = time.process_time()
            list(cores.map(Stock.walk_forward, stocks, sizes))
            theirs.append(time.perf_counter() - started)
            nights_parts.show(seconds, parts)
            print(f"{'LightGBM, in all':<44}{time.process_time() - started_cpu:6.2f}", flush=True)
    compare(f"walk-forward study, {arguments.days or 'all'} days", ours, theirs, "s", "3x")


if __name__ == "__main__":
    main()
