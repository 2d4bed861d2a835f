"""The real markets, read as `replay` reads them."""

import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from adapters.spec import LabelRule
from replay.files.inputs import read
from replay.market.book_table import to_arrow
from replay.market.books import Books, concat
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling, Sequencer
from replay.market.trade_table import trades_to_arrow
from replay.simulator import simulate
from streamer.adapt.reservoir import Reservoir
from streamer.engine import Engine
from streamer.settings.model import DEFAULT_PAUSE_MINUTES

DATA = Path(os.environ.get("LOB_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
FI2010 = DATA / "fi2010" / "books.parquet"
ASHARES = tuple(f"ashare_sym{number}" for number in range(4))
BINANCE_PERPETUALS = ("binanceum_BTCUSDT_2023", "binanceum_BTCUSDT_2024", "binanceum_ETHUSDT_2024")
# Settings were chosen on these, and the others confirm them.
TUNED_ON = (
    *("nasdaq2014_FB", "nasdaq2014_INTC", "nasdaq2014_PCAR", "lobster_AMZN", "shfe_rb2510"),
    *("bitstamp_BTCUSD", "cme_ESH4", "btcperp_hyperliquid", "btcperp_binance"),
    *("ashare_sym0", "ashare_sym1", "simulated_plain", "simulated_lure"),
)
SIMULATED = {"simulated_plain": None, "simulated_lure": 0}  # the event at which the regime changes


def files_of(market):
    """The books of a market under `markets/`, and its trades if it has any."""
    paths = [DATA / "markets" / table / f"{market}.parquet" for table in ("books", "trades")]
    return [path for path in paths if path.exists()]


def simulated_files(market, folder):
    """Forty minutes of the simulator, as the demo runs it."""
    options = {"rate": 10, "trades": True, "regime_change_at": SIMULATED[market]}
    rows = concat(list(simulate([market], 24_000, **options)))
    paths = [folder / f"{market}-{table}.parquet" for table in ("books", "trades")]
    pq.write_table(to_arrow(rows[~rows.is_trade]), paths[0])
    pq.write_table(trades_to_arrow(rows[rows.is_trade]), paths[1])
    return paths


def rows_of(history):
    """A history's books and trades as the rows of a feed."""
    books = Books(
        (history.symbol,), np.zeros(len(history), np.int32), history.ts_ns, history.levels
    )
    trades = history.trades
    if not trades:
        return books
    return Books(
        books.symbols,
        np.zeros(len(books) + len(trades), np.int32),
        np.insert(books.ts_ns, trades.before, books.ts_ns[trades.before]),
        np.insert(books.levels, trades.before, np.nan, axis=0),
        trade=np.insert(np.full((len(books), 3), np.nan), trades.before, trades.values, axis=0),
    )


def new_engine(base):
    return Engine(base, int(DEFAULT_PAUSE_MINUTES * MINUTE_NS), Sampling())


def histories(paths):
    """One history for each symbol of the files, with default settings."""
    return histories_of(read(paths))


def histories_of(batches):
    sequencer = Sequencer(int(DEFAULT_PAUSE_MINUTES * MINUTE_NS), Sampling())
    sample = Reservoir(most_events=10**9)
    for books in batches:
        sequenced = sequencer.process(books)
        sample.add(sequenced.events)
        sample.add(sequenced.trades)
    return sample.histories(LabelRule())


def grouped(results):
    """Results by market, apart for those that settings were chosen on and those that confirm."""
    for group, is_tuned in (("tuning", True), ("confirming", False)):
        own = {name: each for name, each in results.items() if (name in TUNED_ON) == is_tuned}
        if own:
            yield group, own


def is_typical(market):
    """False for what means leave out: the simulator, odds for prices, and eight minutes of data."""
    return not market.startswith(("simulated", "betfair", "binanceum"))
