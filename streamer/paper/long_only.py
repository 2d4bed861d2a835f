"""Section 4.5: buy at the ask on "up", sell at the bid on "down", with the models of Setup 1."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from replay.files.formats.fi2010 import SYMBOLS
from replay.market.books import ASK_PX, BID_PX
from streamer.evaluation.trading import trade_returns
from streamer.paper.result_table import Figure, ResultTable, Row
from streamer.paper.results import Results


@dataclass(frozen=True)
class RoundTrips:
    """What the paper's trading rule earned on one stock with one method's calls."""

    stock: str
    method: str
    returns: list[NDArray[np.float64]]  # for each seed, (trades,) by Eq. 26
    curve: NDArray[np.float64]  # (events,) the sum of the returns so far, as a mean over the seeds


def simulate(results: Results) -> list[RoundTrips]:
    """Trade each stock's test days with each method, and with the naive rule."""
    found = []
    cache = results.cache
    for stock in SYMBOLS:
        levels = cache.dataset.test(stock).levels
        for method in results.plan.methods:
            calls = [
                cache.test_calls(evaluation.training, stock)
                for evaluation in results.alone(stock, method)
            ]
            found.append(_trades(stock, method.name, calls, levels))
        found.append(_trades(stock, results.naive_name, [results.naive_calls(stock)], levels))
    return found


def table(simulated: list[RoundTrips]) -> ResultTable:
    rows: list[Row] = [
        {
            "stock": trades.stock,
            "method": trades.method,
            "trades": Figure.of([len(each) for each in trades.returns]),
            "profitable": Figure.percent(
                [(each > 0).sum() / max(len(each), 1) for each in trades.returns]
            ),
            "bps a trade": Figure.of(
                [1e4 * each.sum() / max(len(each), 1) for each in trades.returns]
            ),
            "return": Figure.percent([each.sum() for each in trades.returns]),
        }
        for trades in simulated
    ]
    note = (
        "One share at a time, at the quotes of the event of the call, without fees. "
        "The return is the trades' sum."
    )
    return ResultTable("Long-only trading at the bid and ask (Eq. 26, Figure 7)", note, rows)


def _trades(
    stock: str, method: str, calls: list[NDArray[np.int8]], levels: NDArray[np.float64]
) -> RoundTrips:
    by_seed = [trade_returns(call, levels[:, BID_PX], levels[:, ASK_PX]) for call in calls]
    curves = [np.bincount(exits, returns, len(levels)).cumsum() for exits, returns in by_seed]
    return RoundTrips(stock, method, [returns for _, returns in by_seed], np.mean(curves, 0))
