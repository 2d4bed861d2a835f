"""What becomes of the forecasts after odd books, a storm or a gap, beside an undisturbed run.

Each upheaval begins at three times of a market's longest run. The base serves, without adapters.
"""

import numpy as np
from rich.table import Table

from benchmarks.forecasts import markets
from tests import upheavals
from tests.upheavals import MINUTE, SECOND

CASES = {
    "stub bid, 30 s": (upheavals.stub_bid, 30 * SECOND),
    "bids 8% away, 30 s": (upheavals.distant_bids, 30 * SECOND),
    "stub bid, 15 min": (upheavals.stub_bid, 15 * MINUTE),
    "price near zero, 15 min": (upheavals.price_near_zero, 15 * MINUTE),
    "100 × volatility, 5 min": (upheavals.storm, 5 * MINUTE),
    "no data, 20 min": (upheavals.gap, 20 * MINUTE),
}
STARTS = (0.2, 0.45, 0.7)  # shares of the run
SHORTEST_RUN = 120 * MINUTE
LONGEST_RUN = 7 * 60 * MINUTE
MOST_EVENTS = 200_000  # with those before the run


def measure(task, base):
    """For each case, (starts, 4, horizons) the figures of `upheavals.recovery`."""
    if not markets.is_typical(task.market):
        return {}
    history = task.history[:MOST_EVENTS]
    runs = np.split(history.ts_ns, np.flatnonzero(np.diff(history.ts_ns) > 2 * MINUTE) + 1)
    run = max(runs, key=lambda ts_ns: min(ts_ns[-1] - ts_ns[0], LONGEST_RUN))
    length = min(run[-1] - run[0], LONGEST_RUN)
    if length < SHORTEST_RUN:
        return {}
    rows = markets.rows_of(history[: history.ts_ns.searchsorted(run[0] + length)])
    clean = upheavals.forecasts_of(markets.new_engine(base), rows)
    horizons = list(task.compared)

    def recovery(upheaval, start_ns, end_ns):
        disturbed = upheavals.disturbed(rows, upheaval, start_ns, end_ns)
        got = upheavals.forecasts_of(markets.new_engine(base), disturbed)
        return np.array(upheavals.recovery(clean, got, end_ns, horizons))

    starts = [run[0] + int(share * length) for share in STARTS]
    return {
        name: np.array([recovery(upheaval, start, start + lasting) for start in starts])
        for name, (upheaval, lasting) in CASES.items()
    }


def table(results):
    """The worst and the median over markets, starts and the two compared horizons."""
    later = ("Correlation", "Size", "Width")
    headings = ("Largest, from 10 s on", *(f"{name}, from 5 min on" for name in later))
    table = Table("Markets", "Upheaval", *headings, title="Against an undisturbed run")
    for group, own in markets.grouped(results):
        for name in CASES:
            figures = np.concatenate([each[name] for each in own.values() if each] or [[]])
            if not len(figures):
                continue
            largest, correlation, size, width = np.moveaxis(figures, 1, 0)
            share = np.mean(correlation >= 0.9)
            table.add_row(
                group,
                name,
                f"{largest.max():.2f}",
                f"{np.median(correlation):.2f}, least {correlation.min():.2f}, {share:.0%} over 0.9",
                *(f"{np.median(x):.2f} ({x.min():.2f} to {x.max():.2f})" for x in (size, width)),
            )
    return table
