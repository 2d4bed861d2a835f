"""The real markets, read as `replay` reads them."""

import os
from pathlib import Path

from adapters.spec import LabelRule
from replay.files.inputs import read
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling, Sequencer
from streamer.adapt.sample import Sample
from streamer.settings.model import DEFAULT_PAUSE_MINUTES

DATA = Path(os.environ.get("LOB_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
FI2010 = DATA / "fi2010" / "books.parquet"
ASHARES = tuple(f"ashare_sym{number}" for number in range(4))
BINANCE_PERPETUALS = ("binanceum_BTCUSDT_2023", "binanceum_BTCUSDT_2024", "binanceum_ETHUSDT_2024")


def files_of(market):
    """The books of a market under `markets/`, and its trades if it has any."""
    paths = [DATA / "markets" / table / f"{market}.parquet" for table in ("books", "trades")]
    return [path for path in paths if path.exists()]


def histories(paths):
    """One history for each symbol of the files, with default settings."""
    return histories_of(read(paths))


def histories_of(batches):
    sequencer = Sequencer(int(DEFAULT_PAUSE_MINUTES * MINUTE_NS), Sampling())
    sample = Sample(most_events=10**9)
    for books in batches:
        sequenced = sequencer.process(books)
        sample.add(sequenced.events)
        sample.add(sequenced.trades)
    return sample.histories(LabelRule())
