"""Small made-up markets and models, and the check that a store holds what an unbroken run gives."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds

from adapters.model import Card, Model, Span
from adapters.recipe import DEFAULT_SPEC
from adapters.targets import SCALE, follow_scales
from replay.market.book_table import to_arrow, write_parquet
from replay.market.books import Books, concat
from replay.market.sequencer import Sampling
from replay.simulator import simulate
from streamer import load_model
from streamer.engine import Engine
from streamer.engine import records as tables
from streamer.store.store import Store

SECOND = 10**9
PAUSE = 1800 * SECOND
START = 1_700_000_000 * SECOND
PROBABILITIES = ("p_down", "p_flat", "p_up")
ORDER = [("symbol", "ascending"), ("seq", "ascending")]


def market(symbols=("A", "B"), events=500, **options):
    books = concat(list(simulate(symbols, events, **options)))
    books.origin = np.arange(len(books))
    return books


def saved(books, path):
    write_parquet([books], path)
    return path


def ladder(mids, seconds=None, symbol="A"):
    """Books of one symbol with these mids, a second apart unless `seconds` says when."""
    mids, steps = np.asarray(mids, float), 0.01 * np.arange(1, 11)
    levels = np.ones((len(mids), 40))
    levels[:, 0::4], levels[:, 2::4] = mids[:, None] + steps, mids[:, None] - steps
    seconds = np.arange(len(mids)) if seconds is None else np.asarray(seconds)
    ts_ns = START + (seconds * SECOND).astype(np.int64)
    return Books(
        (symbol,), np.zeros(len(mids), np.int32), ts_ns, levels, origin=np.arange(len(mids))
    )


def made_up_adapter(base, symbol, seed=0, last_ns=0, scale=0.1):
    random = np.random.default_rng(seed)
    shape = base.weights["0.w1"].shape
    factors = {
        f"0.w1:{axis}": random.normal(0, scale, (shape[axis], 2)).astype(np.float32)
        for axis in (0, 1)
    }
    return Model(Card(base.spec, (Span(symbol, 0, last_ns),), base.id, rank=2), factors)


def random_model(spec=DEFAULT_SPEC, seed=0):
    """An untrained base of any spec, in which every weight matters."""
    from adapters.training import initial_model

    model = initial_model(spec, seed)
    random = np.random.default_rng(seed)
    weights = dict(model.weights)
    for name, weight in model.weights.items():
        if name.endswith("lam"):
            weights[name] = random.uniform(0, 1, 1).astype(np.float32)
        elif name[0].isdigit():
            weights[name] = (weight + random.normal(0, 0.05, weight.shape)).astype(np.float32)
        if name.endswith(".w"):
            np.fill_diagonal(weights[name], 1 / len(weight))
    return Model(model.card, weights)


def engine(base=None, sample="all", serves_once=False):
    return Engine(base or load_model(), PAUSE, Sampling.parse(sample), serves_once)


def cut(books, seed, most=50):
    """The books in batches of random sizes."""
    edges = np.cumsum(np.random.default_rng(seed).integers(1, most + 1, len(books)))
    edges = [0, *edges[edges < len(books)], len(books)]
    return [books[start:end] for start, end in pairwise(edges)]


def stored(store, kind):
    table = ds.dataset(store / kind).to_table()
    return table if kind == "rejects" else table.sort_by(ORDER)


def assert_same_predictions(got, wanted, tolerance=1e-5):
    expected = [name for name in wanted.column_names if "_bps_" in name]
    inexact = [*PROBABILITIES, *expected]
    assert got.drop_columns(inexact).equals(wanted.drop_columns(inexact))
    for name in inexact:
        allowed = 10 * tolerance if name in expected else tolerance
        np.testing.assert_allclose(got[name], wanted[name], atol=allowed, rtol=0)


def unbroken(rows, predictions, load):
    """What one engine predicts of sound rows if it swaps models where `predictions` do."""
    first = load(predictions["model"][0].as_py())
    base = load(first.card.base) if first.card.base else first
    served = engine(base)
    parts = []
    for number, symbol in enumerate(rows.symbols):
        own = rows[rows.symbol_id == number]
        named = predictions.filter(ds.field("symbol") == symbol)
        models = named["model"].to_numpy()
        changes = np.flatnonzero(np.append(True, models[1:] != models[:-1]))
        cuts = np.flatnonzero(~own.is_trade)[named["seq"].to_numpy()[changes[1:]]]
        for model, (start, end) in zip(models[changes], pairwise([0, *cuts, None]), strict=True):
            served.swap(symbol, None if model == base.id else load(model))
            parts.append(tables.predictions(served.process(own[start:end])[0]))
    return pa.concat_tables(parts).sort_by(ORDER)


def assert_store_is_whole(store, rows, load=None):
    """Every book, trade, prediction and outcome is there once, as an unbroken run gives them."""
    journal = stored(store, "journal").drop_columns(["run", "seq"])
    assert journal.equals(to_arrow(rows[~rows.is_trade]).sort_by("symbol"))
    if rows.is_trade.any():
        wanted = tables.trades(engine().process(rows)[0])
        order = [(name, "ascending") for name in wanted.column_names]
        assert stored(store, "trades").sort_by(order).equals(wanted.sort_by(order))
    predictions = stored(store, "predictions")
    assert_same_predictions(predictions, unbroken(rows, predictions, load or Store(store).load))
    outcomes = stored(store, "outcomes")
    assert len(outcomes) == len(predictions) - 10 * len(rows.symbols)
    assert len(outcomes.group_by(["symbol", "seq"]).aggregate([])) == len(outcomes)
    return predictions


def move_scales(ts_ns, fresh, mids, horizons_ns):
    """The running sizes of a whole stream's moves."""
    return follow_scales(np.zeros(len(horizons_ns), SCALE), ts_ns, fresh, mids, horizons_ns)
