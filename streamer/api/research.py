"""Models and stored predictions, from Python."""

import os
from datetime import datetime
from pathlib import Path

import pyarrow as pa

from adapters.model import Model, merge
from replay.market.book_table import TIME, from_arrow
from replay.market.books import COLUMNS
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from streamer.adapt.bases import PACKAGED
from streamer.engine import Engine
from streamer.engine import records as tables
from streamer.errors import StreamerError
from streamer.evaluation import outcomes
from streamer.settings.model import DEFAULT_PAUSE_MINUTES
from streamer.store.store import Store, read_model

_BATCH = 16_384


def load_model(path: str | os.PathLike[str] | None = None) -> Model:
    """The packaged base, or the model in a file. An adapter comes merged with its base, which must lie beside it."""
    path = Path(path or PACKAGED)
    model = read_model(path)
    if model.card.base is None:
        return model
    merged = merge(read_model(path.with_stem(model.card.base)), model)
    vars(merged)["id"] = model.id  # as the daemon's predictions name it
    return merged


def predict(
    model: Model, books: object, pause_minutes: float = DEFAULT_PAUSE_MINUTES, sample: str = "all"
) -> pa.Table:
    """The predictions that the daemon would make of a book table: Arrow, pandas, Polars or a dict of columns."""
    table = pa.table(books)
    if missing := [name for name in ("symbol", "ts", *COLUMNS) if name not in table.column_names]:
        raise StreamerError(
            f"the table has no column {missing[0]}; `streamer convert` makes a book table of a file"
        )
    engine, parts = Engine(model, int(pause_minutes * MINUTE_NS), Sampling.parse(sample)), []
    for start in range(0, len(table) or 1, _BATCH):
        step, _ = engine.process(from_arrow(table.slice(start, _BATCH)))
        parts.append(tables.predictions(step))
    return pa.concat_tables(parts)


def joined_outcomes(
    store: str | os.PathLike[str],
    symbol: str | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
) -> pa.Table:
    """A store's predictions from `start` until before `end`, by symbol and `seq`, each with its outcome.

    That adds `label`, `move_bps`, the calls `base` and `naive` (all null until the label has arrived) and `scored`,
    which is false also where a model had trained on the event or the operator has excluded it.
    """
    start_ns, end_ns = (pa.scalar(time, TIME).value for time in (start, end))
    return outcomes.joined_outcomes(Store.existing(Path(store)), symbol, start_ns, end_ns)
