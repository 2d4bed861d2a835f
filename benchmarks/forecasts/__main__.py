"""Forecasts on markets that the base never saw, beside peers: python -m benchmarks.forecasts

Ours come from `streamer replay` with default settings. A market that the packaged base has learnt
from is served by a base trained without it. The last 35% of each market's events are scored, and
the peers learn from the rest. Further tables show the widths, cold starts, young symbols, and what
follows an upheaval.

Every answer is kept in the cache folder, so a run can be stopped and taken up again. Empty that
folder after a change to the code.
"""

import argparse
import dataclasses
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from rich.console import Console

from adapters import scores
from benchmarks.forecasts import base, markets, ours, peers, starts, tables, upheavals, widths
from benchmarks.forecasts.task import Answer, Task
from streamer import load_model

FORECASTERS = ("ours", "desk", "lightgbm", "nightly")
FI2010_DAY_10_NS = np.datetime64("2010-06-14", "ns").astype(np.int64)
SEVERAL_DAYS = 3  # scored ones, from which LightGBM is also refitted each night


def cached(path, compute):
    if not path.exists():
        np.savez(path, **dataclasses.asdict(compute()))
    return Answer(**np.load(path))


def files_of(market, cache):
    if market in markets.SIMULATED:
        return markets.simulated_files(market, cache)
    return markets.files_of(market)


def replayed(cache, task, seed):
    flags = ("--base", base.unseen_by(task.market, cache), "--seed", seed)
    return ours.answer_for(task.history, ours.replay(files_of(task.market, cache), *flags))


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


def beyond_r2(task, answer, cache):
    """One market's part of each further table, for our answer with the first seed."""
    model = load_model(base.unseen_by(task.market, cache))
    of_peers = [
        cached(cache / f"{peer.__name__}-{task.market}.npz", partial(peer, task, 0))
        for peer in (widths.running_variance, widths.lightgbm_widths)
    ]
    return {
        widths.table: widths.measure(task, [answer, *of_peers]),
        starts.cold_table: starts.cold_starts(task, model, answer),
        starts.youth_table: starts.youth(task, answer),
        upheavals.table: upheavals.measure(task, model),
    }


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
    parser.add_argument("--markets", nargs="+", default=[*known, *markets.SIMULATED, "fi2010"])
    parser.add_argument("--forecasters", nargs="+", choices=FORECASTERS, default=FORECASTERS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    results = []
    further = defaultdict(dict)  # by the function that makes a table, then by market
    for market in (name for name in arguments.markets if name != "fi2010"):
        task = Task.of(*markets.histories(files_of(market, arguments.cache)))
        given = answers(task, arguments)
        results.append(tables.Result.of(task, given))
        if "ours" in given:
            for table, part in beyond_r2(task, given["ours"][0], arguments.cache).items():
                further[table][market] = part
    console = Console(width=160)
    if results:
        console.print(tables.comparison(results))
    if results and "ours" in arguments.forecasters:
        console.print(tables.honesty(results))
    for table, parts in further.items():
        console.print(table(parts))
    if "fi2010" in arguments.markets and "ours" in arguments.forecasters:
        for seed, (macro_f1, mcc) in enumerate(fi2010_day_10(arguments)):
            console.print(f"FI-2010 day 10, seed {seed}: F1 {100 * macro_f1:.1f}, MCC {mcc:.3f}")


if __name__ == "__main__":
    main()
