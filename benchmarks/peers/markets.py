"""The markets on which forecasts are compared, as histories."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet

from adapters.history import History
from replay.simulator import simulate

DATA = Path(os.environ.get("LOB_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
DAY_NS = 86_400 * 10**9
JUNE_2010 = np.array([1, 2, 3, 4, 7, 8, 9, 10, 11, 14])  # the dates of days 1 to 10
BINANCE = ("cm_btcusd_perp", "cm_ethusd_perp", "spot_btcusdt", "spot_ethusdt")


@cache
def fi2010(first, last):
    """One history per stock, of days `first` to `last`. Each day is a run."""
    table = pyarrow.parquet.read_table(DATA / "fi2010" / "books.parquet")
    symbol, ts_ns, levels = (
        table["symbol"].to_numpy(),
        table["ts"].cast("int64").to_numpy(),
        _levels(table),
    )
    date = ts_ns // DAY_NS - np.datetime64("2010-05-31").astype(int)
    published = (3 - table["published_10"].to_numpy()).astype(np.int8)
    histories = []
    for name in sorted(set(symbol)):
        rows = (symbol == name) & np.isin(date, JUNE_2010[first - 1 : last])
        histories.append(
            History(
                name,
                ts_ns[rows],
                np.diff(date[rows], prepend=0) != 0,
                levels[rows],
                published[rows],
            )
        )
    return histories


@cache
def binance(name):
    table = pyarrow.csv.read_csv(DATA / "binance" / "books" / f"{name}.csv.gz")
    return History(
        name, table["event_ms"].to_numpy() * 10**6, np.arange(len(table)) == 0, _levels(table)
    )


def simulated(events):
    books = next(simulate(["SIM"], events, batch=events))
    return History("SIM", books.ts_ns, np.arange(events) == 0, books.levels)


def _levels(table):
    return np.column_stack([column.to_numpy() for column in table.columns[2:42]]).astype(np.float64)
