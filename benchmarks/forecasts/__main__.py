"""Forecasts on markets that the base never saw, beside peers: python -m benchmarks.forecasts

Ours come from `streamer replay` with default settings. The A-shares are served by a base trained
without them. The last 35% of each market's events are scored, and the peers learn from the rest.
Every answer is kept in the cache folder, so a run can be stopped and taken up again. Empty that
folder after a change to the code.
"""

import argparse
import dataclasses
from functools import partial
from pathlib import Path

import numpy as np
from rich.console import Console

from adapters import scores
from adapters.model import PACKAGED
from benchmarks.forecasts import base, markets, ours, peers, tables
from benchmarks.forecasts.task import Answer, Task

FORECASTERS = ("ours", "desk", "lightgbm", "nightly")
FI2010_DAY_10_NS = np.datetime64("2010-06-14", "ns").astype(np.int64)
SEVERAL_DAYS = 3  # scored ones, from which LightGBM is also refitted each night


def cached(path, compute):
    if not path.exists():
        np.savez(path, **dataclasses.asdict(compute()))
    return Answer(**np.load(path))


def base_for(market, cache):
    holders = [name for name, data_set in base.DATA_SETS.items() if market in data_set.markets]
    if not holders:
        return PACKAGED
    path = cache / f"without-{holders[0]}.safetensors"
    if not path.exists():
        path.write_bytes(base.train(without=holders).to_bytes())
    return path


def replayed(cache, task, seed):
    market = task.history.symbol
    flags = ("--base", base_for(market, cache), "--seed", seed)
    return ours.answer_for(task.history, ours.replay(markets.files_of(market), *flags))


def answers(task, arguments):
    """For each forecaster asked for, its answer with each seed."""
    forecasters = {
        "ours": (partial(replayed, arguments.cache), arguments.seeds),
        "desk": (peers.desk_regression, 1),
        "lightgbm": (peers.lightgbm, arguments.peer_seeds),
    }
    if len(peers.midnights(task.history, task.cut)) >= SEVERAL_DAYS:
        forecasters["nightly"] = (peers.lightgbm_nightly, arguments.peer_seeds)
    result = {}
    for name, (forecast, seeds) in forecasters.items():
        for seed in range(seeds if name in arguments.forecasters else 0):
            path = arguments.cache / f"{name}-{task.history.symbol}-{seed}.npz"
            result.setdefault(name, []).append(cached(path, partial(forecast, task, seed)))
    return result


def fi2010_day_10(arguments):
    """Macro-F1 and MCC of the five stocks pooled, for each seed. The replay trains its own base."""
    histories = markets.histories([markets.FI2010])
    tasks = [Task(h, int(np.searchsorted(h.ts_ns, FI2010_DAY_10_NS))) for h in histories]
    for seed in range(arguments.seeds):
        path = arguments.cache / f"ours-fi2010-{seed}.npy"
        if not path.exists():
            predictions = ours.replay([markets.FI2010], "--seed", seed)
            found = [task.confusion(ours.answer_for(task.history, predictions)) for task in tasks]
            np.save(path, sum(found))
        yield scores.macro_f1(np.load(path)), scores.mcc(np.load(path))


def main():
    known = sorted(path.stem for path in (markets.DATA / "markets" / "books").iterdir())
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cache", type=Path, default=Path(".cache/forecasts"))
    parser.add_argument("--markets", nargs="+", default=[*known, "fi2010"])
    parser.add_argument("--forecasters", nargs="+", choices=FORECASTERS, default=FORECASTERS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    results = []
    for market in (name for name in arguments.markets if name != "fi2010"):
        task = Task.of(*markets.histories(markets.files_of(market)))
        results.append(tables.Result.of(task, answers(task, arguments)))
    console = Console(width=160)
    if results:
        console.print(tables.comparison(results))
    if results and "ours" in arguments.forecasters:
        console.print(tables.honesty(results))
    if "fi2010" in arguments.markets and "ours" in arguments.forecasters:
        for seed, (macro_f1, mcc) in enumerate(fi2010_day_10(arguments)):
            console.print(f"FI-2010 day 10, seed {seed}: F1 {100 * macro_f1:.1f}, MCC {mcc:.3f}")


if __name__ == "__main__":
    main()
