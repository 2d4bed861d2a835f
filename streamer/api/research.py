"""Models and stored predictions, from Python."""

import os
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from adapters.model import Model, merge
from replay.market.book_table import TIME, from_arrow, symbol_ids
from replay.market.books import COLUMNS
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from streamer.adapt.bases import PACKAGED
from streamer.engine import records as tables
from streamer.engine.engine import Engine, outside
from streamer.errors import StreamerError
from streamer.evaluation.scores import table_files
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
        parts.append(tables.predictions(step, engine.model_ids()))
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
    opened, wanted = Store.existing(Path(store)), pc.scalar(True)
    if symbol is not None:
        wanted &= pc.field("symbol") == symbol
    if start is not None:
        wanted &= pc.field("ts") >= pa.scalar(start, TIME)
    if end is not None:
        wanted &= pc.field("ts") < pa.scalar(end, TIME)
    predictions, outcomes = (
        ds.dataset(list(map(str, table_files(opened, kind))), schema).to_table(filter=wanted)
        for kind, schema in (("predictions", tables.PREDICTIONS), ("outcomes", tables.OUTCOMES))
    )
    table = predictions.join(outcomes.drop_columns(["ts", "served"]), ["symbol", "seq"])
    table = table.sort_by([("symbol", "ascending"), ("seq", "ascending")])
    symbols, symbol_id = symbol_ids(table["symbol"])
    number, ts_ns = (
        {name: place for place, name in enumerate(symbols)},
        table["ts"].cast(pa.int64()).to_numpy(),
    )
    scored = pc.fill_null(table["scored"], False).to_numpy() & outside(
        opened.policy().excluded, number, symbol_id, ts_ns
    )
    return table.drop_columns("scored").append_column("scored", pa.array(scored, pa.bool_()))
