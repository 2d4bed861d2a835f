"""Section 4.5: buy at the ask on "up", sell at the bid on "down", with the models of Setup 1."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.files.formats.fi2010 import SYMBOLS
from replay.market.books import ASK_PX, BID_PX
from streamer.evaluation.trading import Trader
from streamer.paper.result_table import Figure, ResultTable, Row
from streamer.paper.results import Results


class RoundTrips(NamedTuple):
    """What the paper's trading rule did on one stock, with the calls of one model."""

    exits: NDArray[np.int64]  # (trades,) the test event at which each was closed
    returns: NDArray[np.float64]  # (trades,) by Eq. 26


def round_trips(results: Results, stock: str) -> dict[str, list[RoundTrips]]:
    """Trade a stock's test days with each seed of each method, and with the naive rule."""
    levels = results.cache.dataset.test(stock).levels
    quotes = (levels[:, BID_PX], levels[:, ASK_PX])
    calls = {
        method.name: [
            results.cache.test_calls(evaluation.training, stock)
            for evaluation in results.alone(stock, method)
        ]
        for method in results.plan.methods
    }
    calls[results.rule.naive_name] = [results.naive_calls(stock)]
    return {
        method: [RoundTrips(*Trader().trade(each, *quotes)) for each in by_seed]
        for method, by_seed in calls.items()
    }


def table(results: Results) -> ResultTable:
    rows: list[Row] = []
    for stock in SYMBOLS:
        for method, by_seed in round_trips(results, stock).items():
            trades = np.array([len(each.returns) for each in by_seed])
            wins = np.array([(each.returns > 0).sum() for each in by_seed])
            total = np.array([each.returns.sum() for each in by_seed])
            figures = {
                "trades": Figure.of(trades),
                "profitable": Figure.percent(wins / trades.clip(1)),
                "bps a trade": Figure.of(1e4 * total / trades.clip(1)),
                "return": Figure.percent(total),
            }
            rows.append({"stock": stock, "method": method, **figures})
    note = (
        "One share at a time, at the quotes of the event of the call, without fees. "
        "The return is the trades' sum."
    )
    return ResultTable("Long-only trading at the bid and ask (Eq. 26, Figure 7)", note, rows)
