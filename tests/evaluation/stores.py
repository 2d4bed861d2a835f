"""Markets, programs and an independent F1 for the tests of this folder."""

from pathlib import Path

import numpy as np
import pyarrow.dataset as ds

from replay.market.book_table import write_parquet
from replay.market.books import BID_PX, concat
from replay.simulator import START_NS, simulate

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
MARKUP = """<img src=x onerror="window.ran=1">&'\\#$"""
SYMBOLS = (MARKUP, "PLAIN")
CLASSES = ("down", "flat", "up")
DAY_NS = 86_400 * 10**9
LATER_NS = START_NS + 10 * DAY_NS  # than all of the fixture `store`


def market(symbols, events, **options):
    """In the second regime, where the packaged base is poor and an adapter is sure to win."""
    return concat(list(simulate(symbols, events, regime_change_at=0, **options)))


def held_open(path, symbols, events, lead_seconds=0, crossed=0):
    """At --speed 1: a few books, `lead_seconds` of quiet, the rest in a rush, then a long wait."""
    books = market(symbols, events, seed=1, start_ns=LATER_NS, rate=4000)
    books.ts_ns[6 * len(symbols) :] += lead_seconds * 10**9
    books.ts_ns[-1] += 25 * 60 * 10**9
    books.levels[100 : 100 + crossed, BID_PX] += 1
    write_parquet([books], path)
    return path


def stored(store):
    """Every prediction as a dict, with its outcome if it has one, by symbol and seq."""
    rows = {}
    for kind in ("predictions", "outcomes"):
        table = ds.dataset(store / kind).to_table()
        for row in (
            table.drop_columns("ts").append_column("ts", table["ts"].cast("int64")).to_pylist()
        ):
            rows.setdefault((row["symbol"], row["seq"]), {"scored": False}).update(row)
    return [rows[key] for key in sorted(rows)]


def f1_of(rows, forecaster):
    call = "direction" if forecaster == "served" else forecaster
    each_class = []
    for name in CLASSES:
        hits = sum(row["label"] == name == row[call] for row in rows)
        each_class.append(
            2 * hits / sum((row["label"] == name) + (row[call] == name) for row in rows)
        )
    return float(np.mean(each_class))
