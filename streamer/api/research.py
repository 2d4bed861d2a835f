"""Predictions of whole tables, and a store's predictions with their outcomes."""

import os
import warnings
from datetime import date, datetime

import numpy as np
import pyarrow as pa

from adapters.model import Model
from replay.files.inputs import read_tables
from replay.files.market_check import MarketCheck
from replay.market.book_table import TIME
from replay.market.epochs import parse_time
from streamer.api.models import engine_for
from streamer.engine import records
from streamer.evaluation import outcomes
from streamer.settings.model import DEFAULT_PAUSE_MINUTES
from streamer.store.store import Store

Time = date | np.datetime64 | str | float


def predict(
    model: Model,
    books: object,
    pause_minutes: float = DEFAULT_PAUSE_MINUTES,
    sample: str | None = None,
    *,
    trades: object = None,
    signals: object = None,
) -> pa.Table:
    """The predictions that a replay of these tables would make with this model.

    Each table is Arrow, pandas, Polars or a dict of columns, and is read as its file would be.
    Bad books get no prediction. If they cannot be a market at all, a warning says why.
    """
    engine, adapter = engine_for(model, pause_minutes, sample)
    others = {"trades": trades, "signals": signals}
    tables = {name: _table(name, each) for name, each in others.items() if each is not None}
    given = read_tables(_table("books", books), **tables)
    check = MarketCheck("books", stops=False)
    parts = [records.prediction_schema(model.spec).empty_table()]
    for batch in check.watch(given):
        for symbol in batch.symbols if adapter else ():
            if symbol not in engine.slot_of:
                engine.swap(symbol, adapter)
        for rows in engine.sequencer.portions(batch):
            step, _ = engine.process(rows)
            parts.append(records.predictions(step))
    for doubt in filter(None, [check.fault(), *check.doubts()]):
        warnings.warn(doubt, stacklevel=2)
    return pa.concat_tables(parts)


def joined_outcomes(
    store: str | os.PathLike[str],
    symbol: str | None = None,
    start: Time | None = None,
    end: Time | None = None,
) -> pa.Table:
    """A store's predictions from `start` until before `end`, each with its outcomes.

    That adds `label`, `move_bps` and the calls `base` and `naive`, which are null until the label
    has arrived, and a `move_bps_*` for each horizon. `scored` is false where there is no label,
    where a model had trained on the event, and where the operator has excluded it.

    A time is a datetime, a date, ISO text or an epoch number, in UTC unless it has a zone.
    """
    start_ns = time_ns("start", start)
    end_ns = time_ns("end", end)
    return outcomes.joined_outcomes(Store.existing(os.fspath(store)), symbol, start_ns, end_ns)


def _table(name: str, table: object) -> pa.Table:
    if isinstance(table, str | os.PathLike):
        raise TypeError(f"{name} must be a table, not a path; `streamer.read` makes one of a file")
    return pa.table(table)


def time_ns(name: str, time: Time | None) -> int | None:
    """The argument of this name in nanoseconds since 1970."""
    if time is None:
        return None
    if isinstance(time, datetime):
        return int(pa.scalar(time, TIME).value)
    if isinstance(time, np.datetime64):
        return int(time.astype("datetime64[ns]").astype(np.int64))
    try:
        return parse_time(str(time))
    except ValueError as error:
        raise ValueError(f"{name} cannot be {time!r}: {error}") from None
