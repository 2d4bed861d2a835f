"""A made-up market whose moves a signal foretells, and batches with signals in them."""

import numpy as np
import pyarrow as pa

from replay.files.signal_tables import with_signals
from replay.market.books import concat
from tests.markets import ladder

PACE = 0.25  # seconds between books


def foretold(events=6000, seed=0, symbol="A"):
    """Books, and for each a signal that knows part of the steps of the next two seconds."""
    random = np.random.default_rng(seed)
    news, noise = random.normal(size=(2, events))
    steps = np.convolve(news, np.r_[0, np.full(8, 0.15)])[:events] + noise
    known = np.convolve(news, np.linspace(1, 0.125, 8))[:events]
    return ladder(1000 + 0.02 * steps.cumsum(), PACE * np.arange(events), symbol), known


def table_of(books, **columns):
    """A table of signals with a row for each book."""
    symbols = [books.symbols[number] for number in books.symbol_id]
    return pa.table({"symbol": symbols, "ts": books.ts_ns, **columns})


def among(books, **columns):
    """The books with each one's signals before it. NaN is no value."""
    pieces = [table_of(books, **{name: 1.0 * each for name, each in columns.items()})]
    rows = concat(list(with_signals(iter([books]), pieces, "signals", print)))
    rows.origin = np.arange(len(rows))
    return rows


def r2(books, predictions, start=0, end=None):
    """In percent, at 1 s, over these books."""
    mids = (books.levels[:, 0] + books.levels[:, 2]) / 2
    seq = predictions["seq"].to_numpy()
    kept = (seq >= start) & (seq < min(end or len(mids), len(mids) - 4))
    moves = 1e4 * (mids[seq[kept] + 4] / mids[seq[kept]] - 1)
    errors = moves - predictions["expected_bps_1s"].to_numpy()[kept]
    return 100 * (1 - (errors**2).sum() / (moves**2).sum())
