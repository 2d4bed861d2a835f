"""Predictions of whole tables, and a store's predictions with their outcomes."""

import os
from datetime import datetime

import pyarrow as pa

from adapters.model import Model
from replay.files.inputs import read_tables
from replay.market.book_table import TIME
from streamer.api.models import engine_for
from streamer.engine import records
from streamer.evaluation import outcomes
from streamer.settings.model import DEFAULT_PAUSE_MINUTES
from streamer.store.store import Store


def predict(
    model: Model,
    books: object,
    pause_minutes: float = DEFAULT_PAUSE_MINUTES,
    sample: str | None = None,
    *,
    trades: object = None,
) -> pa.Table:
    """The predictions that a replay of these tables would make with this model.

    Each table is Arrow, pandas, Polars or a dict of columns, and is read as its file would be.
    """
    engine, adapter = engine_for(model, pause_minutes, sample)
    tables = [pa.table(table) for table in (books, trades) if table is not None]
    parts = [records.prediction_schema(model.spec).empty_table()]
    for batch in read_tables(tables):
        for symbol in batch.symbols if adapter else ():
            if symbol not in engine.slot_of:
                engine.swap(symbol, adapter)
        for rows in engine.sequencer.portions(batch):
            step, _ = engine.process(rows)
            parts.append(records.predictions(step))
    return pa.concat_tables(parts)


def joined_outcomes(
    store: str | os.PathLike[str],
    symbol: str | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
) -> pa.Table:
    """A store's predictions from `start` until before `end`, each with its outcomes.

    That adds `label`, `move_bps` and the calls `base` and `naive`, which are null until the label
    has arrived, and a `move_bps_*` for each horizon. `scored` is false where there is no label,
    where a model had trained on the event, and where the operator has excluded it.
    """
    start_ns = pa.scalar(start, TIME).value
    end_ns = pa.scalar(end, TIME).value
    return outcomes.joined_outcomes(Store.existing(os.fspath(store)), symbol, start_ns, end_ns)
