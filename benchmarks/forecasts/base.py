"""Train the packaged base: python -m benchmarks.forecasts.base adapters/base.safetensors

The data sets that a base may learn from are few, and each has one pace. So each stretch of them is
shown at a pace of its own, some in bursts and some thinned out. The base then knows what a horizon
means on fast and slow feeds alike. Some stretches lose their deeper levels, as on a feed of quotes.
"""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from adapters.history import History, Trades
from adapters.model import PACKAGED, Model, Span
from adapters.recipe import BASE, DEFAULT_SPEC
from adapters.training import train_base
from benchmarks.forecasts import markets

RECIPE = replace(BASE, min_steps=10_000, max_steps=10_000, weight_decay=0.25, noise=1.6)
STRETCH = 4_000  # events
SECONDS_APART = (0.03, 4.0)  # the range of a stretch's mean gap between events
IN_BURSTS = 0.4  # the share of stretches whose gaps are drawn anew
WITH_MADE_TRADES = 0.35  # the share of stretches without trades that are given some
SHALLOW = 0.2  # the share of stretches that are cut to one level or to five
FI2010_DAY_8_NS = np.datetime64("2010-06-10", "ns").astype(np.int64)


def fi2010():
    whole = markets.histories([markets.FI2010])
    return [history[: np.searchsorted(history.ts_ns, FI2010_DAY_8_NS)] for history in whole]


def binance():
    """Four tables of books, two captures that also hold trades, and three more perpetuals."""
    folder = markets.DATA / "binance"
    inputs = [[path] for path in sorted((folder / "books").iterdir())]
    inputs += [sorted((folder / "raw").glob(f"{name}_2*")) for name in ("ethusd_perp", "ethusdt")]
    inputs += map(markets.files_of, markets.BINANCE_PERPETUALS)
    return [history for paths in inputs for history in markets.histories(paths)]


def named(*names):
    return [markets.histories(markets.files_of(name))[0] for name in names]


class DataSet(NamedTuple):
    """Data whose licence lets a packaged base learn from it."""

    read: Callable
    events: int  # to draw from it
    thinnings: tuple
    credit: str
    markets: tuple = ()  # those of the benchmark that it holds


DATA_SETS = {
    "fi2010": DataSet(
        fi2010,
        300_000,
        (1,),
        "FI-2010, days 1-7, by Ntakaris, Magris, Kanniainen, Gabbouj and Iosifidis (CC BY 4.0)",
    ),
    "binance": DataSet(
        binance,
        400_000,
        (1, 1, 3, 8),
        "Binance BTC and ETH, half an hour of 2023 and 2024, from nkaz001/hftbacktest (MIT)",
        markets.BINANCE_PERPETUALS,
    ),
    "ashares": DataSet(
        partial(named, *markets.ASHARES),
        300_000,
        (1, 1, 1, 3),
        "Four Chinese A-shares, from tyouraku/THU_FBDQA_MMPchallenge (MIT)",
        markets.ASHARES,
    ),
    "nexo": DataSet(
        partial(named, "binance_NEXOUSDT"),
        200_000,
        (1, 1, 3),
        "NEXO on Binance, 34 hours, from jeffrey82221/hftbacktest_playground (MIT)",
        ("binance_NEXOUSDT",),
    ),
    "gemini": DataSet(
        partial(named, "gemini_ETHUSD"),
        200_000,
        (1, 1, 3),
        "Gemini ETH, 48 hours, from crypto-chassis/ccapi (MIT)",
        ("gemini_ETHUSD",),
    ),
}


def stretches(histories, events, thinnings, random):
    """Stretches drawn from the histories, of about `events` in all, each at a pace of its own."""
    lengths = np.array([len(history) for history in histories])
    while events > 0:
        history = histories[random.choice(len(histories), p=lengths / lengths.sum())]
        every = int(random.choice(thinnings))
        start = random.integers(max(len(history) - every * STRETCH, 1))
        stretch = thinned(history[start : start + every * STRETCH], every)
        events -= len(stretch)
        if not stretch.trades and random.random() < WITH_MADE_TRADES:
            stretch = with_made_trades(stretch, random)
        if random.random() < SHALLOW:
            stretch.levels[:, 4 * random.choice([1, 1, 5]) :] = np.nan
        yield paced(stretch, random)


def thinned(history, every):
    """One book in `every`, with all the trades."""
    run = np.cumsum(history.fresh)[::every]
    trades = history.trades
    if trades:
        trades = Trades(-(-trades.before // every), trades.ts_ns, trades.values)
    return History(
        history.symbol,
        history.ts_ns[::every].copy(),
        np.diff(run, prepend=0) > 0,
        history.levels[::every].copy(),
        trades=trades,
    )


def with_made_trades(history, random):
    """A share of the size that leaves a best queue is called a trade.

    Only crypto markets come with real trades. Without made ones, the base would take any feed of
    trades for a sign that the market is one of those.
    """
    old, new = history.levels[:-1], history.levels[1:]
    share = random.uniform(0.1, 0.8)
    parts = []
    for side, price, size in ((1, 0, 1), (-1, 2, 3)):
        outwards = side * (new[:, price] - old[:, price])
        gone = (outwards >= 0) * old[:, size] - (outwards == 0) * new[:, size]
        rows = np.flatnonzero((gone > 0) & (random.random(len(gone)) < share))
        parts.append(np.c_[rows + 1, old[rows, price], gone[rows], np.full(len(rows), side)])
    made = random.permutation(np.concatenate(parts))
    made = made[np.argsort(made[:, 0], kind="stable")]
    before = made[:, 0].astype(np.int64)
    trades = Trades(before, history.ts_ns[before], made[:, 1:].copy())
    return dataclasses.replace(history, trades=trades)


def paced(history, random):
    gaps = np.diff(history.ts_ns, prepend=history.ts_ns[0]) * ~history.fresh
    if random.random() < IN_BURSTS:
        gaps = random.lognormal(0, random.uniform(1, 2.5), len(gaps))
    mean_ns = 1e9 * np.exp(random.uniform(*np.log(SECONDS_APART)))
    ts_ns = history.ts_ns[0] + np.cumsum(gaps * (mean_ns / gaps.mean())).astype(np.int64)
    return dataclasses.replace(history, ts_ns=ts_ns)


def train(without=(), seed=0, recipe=RECIPE):
    """A base from every data set but those named. Its card claims all of their events."""
    random = np.random.default_rng(seed)
    shown = []
    spans = []
    credits = []
    for name, (read, events, thinnings, credit, _) in DATA_SETS.items():
        if name not in without:
            histories = read()
            shown += stretches(histories, events, thinnings, random)
            spans += [Span(h.symbol, int(h.ts_ns[0]), int(h.ts_ns[-1])) for h in histories]
            credits.append(credit)
    base = train_base(shown, DEFAULT_SPEC, recipe, seed)
    return Model(replace(base.card, trained_on=tuple(spans), data=tuple(credits)), base.weights)


def unseen_by(market, cache):
    """The file of a base that never saw this market. One trained for that is kept in `cache`."""
    holders = [name for name, data_set in DATA_SETS.items() if market in data_set.markets]
    if not holders:
        return PACKAGED
    path = cache / f"without-{holders[0]}.safetensors"
    if not path.exists():
        path.write_bytes(train(without=holders).to_bytes())
    return path


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--without", choices=DATA_SETS, action="append", default=[])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    base = train(arguments.without, arguments.seed)
    arguments.out.write_bytes(base.to_bytes())
    print(f"{arguments.out}: {base.id}, trained on {base.card.events:,} windows")


if __name__ == "__main__":
    main()
