"""The store's Parquet tables: journal, predictions, outcomes and rejects."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from adapters.serving.legacy.scoreboard import CALL, CALLS, FORECASTERS, LABEL, SCORED
from adapters.spec import CLASSES, DEFAULT_HORIZONS, Spec
from replay.market.book_table import TIME, to_arrow
from replay.market.books import ASK_PX, BID_PX
from streamer.engine.engine import Step
from streamer.errors import Damaged

ROW_GROUP = 16_384  # the journal is sorted by symbol, so a reader of one symbol skips most groups


class Reject(NamedTuple):
    ts: int  # when it was refused
    reason: str
    detail: str
    topic: str | None
    partition: int | None
    offset: int  # of the message, or the row of the replay
    value: bytes | None


_EVENT = {"symbol": pa.string(), "ts": TIME, "seq": pa.int64()}
_PREDICTED = pa.schema(
    _EVENT
    | dict.fromkeys(("bid", "ask"), pa.float64())
    | {f"p_{name}": pa.float32() for name in CLASSES}
    | dict.fromkeys(("direction", "model"), pa.string())
)
OUTCOMES = pa.schema(
    _EVENT
    | {"label": pa.string(), "move_bps": pa.float32()}
    | dict.fromkeys(FORECASTERS, pa.string())
    | {"scored": pa.bool_()}
)
_REJECT_TYPES = (TIME, pa.string(), pa.string(), pa.string(), pa.int32(), pa.int64(), pa.binary())
_CLASSES = pa.array(CLASSES)


def journal(step: Step) -> pa.Table:
    """The events as a book table, symbol after symbol."""
    events = step.events
    by_name = np.argsort(np.argsort(np.array(events.symbols, object))).astype(np.uint16)
    return to_arrow(events, np.argsort(by_name[events.symbol_id], kind="stable"))


def prediction_columns(
    step: Step, offsets: bool = False, with_offsets: bool = False
) -> dict[str, NDArray[Any]]:
    """A prediction per event with a full window. `symbol` and `model` hold slots, and `direction` a class."""
    events, rows = step.events, np.flatnonzero(step.marks[:, CALL] >= 0)
    assert events.seq is not None
    slot, probabilities = events.symbol_id[rows], step.probabilities[rows]
    columns: dict[str, NDArray[Any]] = {
        "symbol": slot,
        "ts": events.ts_ns[rows],
        "seq": events.seq[rows],
        "bid": events.levels[:, BID_PX][rows],
        "ask": events.levels[:, ASK_PX][rows],
        **{f"p_{name}": probabilities[:, label] for label, name in enumerate(CLASSES)},
        "direction": step.marks[:, CALL][rows],
        "model": slot if step.model_id is None else step.model_id[rows],
    }
    if not offsets:
        columns |= dict.fromkeys(expected_fields(step.spec), np.full(len(rows), np.nan, np.float32))
    offsets |= with_offsets
    return columns | (
        {"offset": events.origin[rows]} if offsets and events.origin is not None else {}
    )


def prediction_table(
    columns: dict[str, NDArray[Any]], symbols: Any, models: Sequence[str] = ()
) -> pa.Table:
    if isinstance(symbols, Step):
        symbols, models = symbols.events.symbols, symbols.models
    texts = {
        "symbol": pa.array(symbols, pa.string()),
        "direction": _CLASSES,
        "model": pa.array(models, pa.string()),
    }
    arrays = {
        name: texts[name].take(column) if name in texts else pa.array(column, from_pandas=True)
        for name, column in columns.items()
    }
    return pa.table(arrays | {"ts": arrays["ts"].view(TIME)})


def predictions(step: Step, models: Sequence[str] = ()) -> pa.Table:
    return prediction_table(prediction_columns(step), step.events.symbols, models or step.models)


def trades(step: Step) -> pa.Table:
    return TRADES.empty_table()


def expected_fields(spec: Spec) -> list[str]:
    return [horizon.field for horizon in spec.horizons or DEFAULT_HORIZONS]


def prediction_schema(spec: Spec) -> pa.Schema:
    return pa.schema([*_PREDICTED, *((name, pa.float32()) for name in expected_fields(spec))])


@cache
def prediction_type(spec: Spec, *extra: tuple[str, type]) -> Any:
    kinds = {pa.string(): str, pa.float32(): float, pa.float64(): float}
    fields = [(field.name, kinds.get(field.type, int)) for field in _PREDICTED]
    expected = [(name, float | None) for name in expected_fields(spec)]
    return msgspec.defstruct("Prediction", [*fields, *expected, *extra], gc=False)


PREDICTIONS = prediction_schema(Spec())
TRADES = pa.schema(
    {
        "symbol": pa.string(),
        "ts": TIME,
        "price": pa.float64(),
        "size": pa.float64(),
        "side": pa.string(),
        "seq": pa.int64(),
    }
)


def outcomes(step: Step, delay: int = 0) -> pa.Table:
    """A row per prediction whose label has arrived, with what each forecaster had called."""
    events, rows = step.events, np.flatnonzero(step.marks[:, LABEL] >= 0)
    assert events.seq is not None
    marks = step.marks[rows]
    return pa.table(
        {
            "symbol": pa.array(events.symbols, pa.string()).take(events.symbol_id[rows]),
            "ts": pa.array(step.labelled_ns[rows]).view(TIME),
            "seq": events.seq[rows] - (delay or step.spec.label.delay),
            "label": _CLASSES.take(marks[:, LABEL]),
            "move_bps": step.move_bps[rows],
            **{
                name: _CLASSES.take(marks[:, CALLS + place])
                for place, name in enumerate(FORECASTERS)
            },
            "scored": marks[:, SCORED] > 0,
        },
        schema=OUTCOMES,
    )


def rejects(rows: Sequence[Reject]) -> pa.Table:
    columns = zip(*rows, strict=True) if rows else [()] * len(Reject._fields)
    return pa.table(
        [pa.array(*pair) for pair in zip(columns, _REJECT_TYPES, strict=True)], Reject._fields
    )


def write_table(table: pa.Table, path: Path) -> None:
    """Dictionaries and statistics only where they pay: over a book's forty columns they double the cost."""
    texts = [field.name for field in table.schema if field.type == pa.string()]
    counters = [
        field.name for field in table.schema if field.name in ("ts", "seq", "run", "recorded_ts")
    ]
    pq.write_table(
        table,
        path,
        row_group_size=ROW_GROUP,
        compression="zstd",
        use_dictionary=texts,
        column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
        write_statistics=["symbol", "ts", "seq"],
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file if it has rotted. Arrow's errors about content carry no error number."""
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        if isinstance(error, FileNotFoundError) or getattr(error, "errno", None):
            raise
        raise Damaged(path, str(error).partition("\n")[0]) from None
