"""A market with everything that evidence must cope with, and its outcomes in plain Python."""

from bisect import bisect_right
from datetime import UTC, datetime
from itertools import groupby

import numpy as np
import pyarrow.dataset as ds
from msgspec.structs import replace

from adapters import baselines, targets
from adapters.model import Model, Span
from adapters.spec import DEFAULT_HORIZONS
from replay.market.books import ASK_PX, BID_PX, BUY, COLUMNS, SELL, UNKNOWN_SIDE, Books, concat
from replay.market.hours import DAY_NS, MINUTE_NS
from replay.simulator import START_NS, simulate
from streamer import load_model
from streamer.evaluation.fitting import PastFits
from streamer.evaluation.peers import PEERS
from streamer.store.store import Store
from tests.evaluation.stores import stored
from tests.local import ask, local, swapping
from tests.markets import move_scales

CALL = "BTC-27DEC24-100000-STRIKE-EUROPEAN-C"
PUT = CALL[:-1] + "P"
HORIZONS = {"100ms": 10**8, "1s": 10**9, "5s": 5 * 10**9, "30s": 30 * 10**9}
FIRST_NS = START_NS // DAY_NS * DAY_NS + DAY_NS - 20 * MINUTE_NS  # 23:40
# A close of one minute, too short to be a pause, and the end of the first trading day.
MARKETS = [{"hours": "00:00-23:50,23:51-24:00"}]
CLOSES_NS = (FIRST_NS + 10 * MINUTE_NS,)
TRAINED = Span(CALL, FIRST_NS, FIRST_NS + MINUTE_NS)
EXCLUDED = Span(PUT, FIRST_NS + 14 * MINUTE_NS, FIRST_NS + 15 * MINUTE_NS)


def market(events=7_000):
    """Books and trades. Some books share a timestamp, and the second day follows a pause."""
    books = concat(list(simulate((CALL, PUT), events, start_ns=FIRST_NS, rate=4)))
    books = books[~books.is_trade]
    books.ts_ns -= books.ts_ns % (3 * 10**8)
    books.ts_ns[books.ts_ns >= CLOSES_NS[0]] += MINUTE_NS + 1
    books.ts_ns[books.ts_ns >= FIRST_NS + 19 * MINUTE_NS] += 60 * MINUTE_NS

    random = np.random.default_rng(0)
    before = np.sort(random.integers(100, len(books), len(books) // 3))
    trades = books[before]
    side = random.choice([BUY, SELL], len(trades))
    price = np.where(side == BUY, trades.levels[:, ASK_PX], trades.levels[:, BID_PX])
    side[::7] = UNKNOWN_SIDE
    trades.trade = np.stack([price, random.integers(1, 500, len(trades)), side], axis=1)
    trades.levels[:] = np.nan
    trades.ts_ns -= random.choice([0, 2 * 10**7], len(trades))
    rows = concat([trades, books])
    return rows[np.argsort(np.append(before, np.arange(len(books))), kind="stable")]


def served(path, rows: Books, swaps_at=(), scale=0.1, **settings):
    """A store of these rows, whose symbols get a made-up adapter at each of some rows."""
    base = load_model()
    base = Model(replace(base.card, trained_on=(TRAINED,), sample=None), base.weights)
    base_path = path.with_suffix(".safetensors")
    base_path.write_bytes(base.to_bytes())
    given = {"base": base_path, "adapt": False, "markets": MARKETS} | settings
    with local(path, swapping(scale), **given) as replay:
        start = 0
        for end in swaps_at:
            replay.serve(rows[start:end])
            assert ask(replay, "adapt", *rows.symbols).outcome == "swapped"
            start = end
        replay.serve(rows[start:])
    store = Store.existing(path)
    store.amend(lambda policy: replace(policy, excluded=(EXCLUDED,)))
    return path


def by_symbol(rows):
    return {name: list(own) for name, own in groupby(rows, lambda row: row["symbol"])}


def table_rows(store, table):
    """A table's rows as dicts, by symbol and seq, with times as numbers."""
    rows = (
        ds.dataset(store / table)
        .to_table()
        .sort_by([("symbol", "ascending"), ("seq", "ascending")])
    )
    return rows.drop_columns("ts").append_column("ts", rows["ts"].cast("int64")).to_pylist()


def outcome_rows(store):
    """Each prediction with its book, its `stretch` of unbroken events, and its `moves`."""
    books = {(row["symbol"], row["seq"]): row for row in table_rows(store, "journal")}
    rows = stored(store)
    for row in rows:
        row["book"] = books[row["symbol"], row["seq"]]
        row["excluded"] = (
            row["symbol"] == PUT and EXCLUDED.first_ns <= row["ts"] <= EXCLUDED.last_ns
        )
        row["scored"] &= not row["excluded"]
        row["mid"] = (row["bid"] + row["ask"]) / 2
        row["spread_bps"] = 1e4 * (row["ask"] - row["bid"]) / row["mid"]
        row["day"] = f"{datetime.fromtimestamp(row['ts'] // 10**9, UTC):%F}"

    def unbroken(row):
        return row["symbol"], row["book"]["run"], row["excluded"], row["ts"] > CLOSES_NS[0]

    for _, stretch in groupby(rows, unbroken):
        stretch = list(stretch)
        times = [row["ts"] for row in stretch]
        for place, row in enumerate(stretch):
            row |= {"stretch": stretch, "times": times, "place": place, "moves": {}}
            row["final"] = bisect_right(times, row["ts"]) == place + 1
            for name, horizon_ns in HORIZONS.items():
                if times[-1] > row["ts"] + horizon_ns and row["scored"]:
                    later = stretch[bisect_right(times, row["ts"] + horizon_ns) - 1]
                    row["moves"][name] = 1e4 * (later["mid"] / row["mid"] - 1)
    return rows


def matured(rows, horizon):
    return [row for row in rows if row["final"] and horizon in row["moves"]]


def r2_of(rows, horizon, key="expected_bps"):
    moves = np.array([row["moves"][horizon] for row in rows])
    forecasts = np.array([row[f"{key}_{horizon}"] for row in rows])
    return 1 - ((moves - forecasts) ** 2).sum() / (moves**2).sum()


def mean_over_symbols(rows, score):
    return float(np.mean([score(own) for own in by_symbol(rows).values()]))


def with_peers(rows):
    """One symbol's rows, with the forecasts of the desks' signals on the last book of each time."""
    ts_ns = np.array([row["ts"] for row in rows])
    fresh = np.array([row["place"] == 0 for row in rows])
    final = np.array([row["final"] for row in rows])
    levels = np.array([[row["book"][name] for name in COLUMNS] for row in rows], float)
    stream = (ts_ns, fresh, np.array([row["mid"] for row in rows]), np.array([*HORIZONS.values()]))
    moved = targets.moves_bps(*stream)
    moved[[row["excluded"] for row in rows]] = np.nan
    inputs = baselines.desk_inputs(baselines.new_state(), fresh, levels)
    # Every outcome before a break has matured when the next stretch opens.
    elapsed_ns = ts_ns + fresh.cumsum() * MINUTE_NS
    groups = np.array([np.arange(20) == 0, np.arange(20) >= 5, np.arange(20) >= 0])
    known = (each[final] for each in (elapsed_ns, inputs, moved, move_scales(*stream)))
    forecasts = PastFits(DEFAULT_HORIZONS, groups).forecast(*known)
    for row, own in zip((row for row in rows if row["final"]), forecasts.T, strict=True):
        for peer, by_horizon in zip(PEERS, own, strict=True):
            row |= {f"{peer}_{name}": each for name, each in zip(HORIZONS, by_horizon, strict=True)}
    return rows
