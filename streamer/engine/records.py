"""The tables that a step gives: journal, trades, signals, predictions and outcomes.

The prediction's fields are declared here alone. Kafka, the store, HTTP and Python derive theirs.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adapters.conditions import QUALITIES
from adapters.serving.memory import LATEST
from adapters.serving.pipeline import CALL, CALLS, LABEL, QUALITY, SCORED
from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES, DEFAULT_HORIZONS, Spec
from replay.market.book_table import TIME, sorted_table
from replay.market.books import ASK_PX, BID_PX, Books
from replay.market.signals import SIGNAL_TABLE, signals_to_arrow
from replay.market.trade_table import TRADE_TABLE, trades_to_arrow
from streamer.engine.step import Step

Rows = NDArray[np.intp]
Columns = dict[str, NDArray[Any]]

_EVENT = {"symbol": pa.string(), "ts": TIME, "seq": pa.int64()}
_PROBABILITIES = tuple(f"p_{name}" for name in CLASSES)
_PREDICTION = {  # and then the `move_fields` and `quality`
    **_EVENT,
    "bid": pa.float64(),
    "ask": pa.float64(),
    **dict.fromkeys(_PROBABILITIES, pa.float32()),
    "direction": pa.string(),
    "model": pa.string(),
}
OUTCOMES = pa.schema(
    {
        **_EVENT,
        "label": pa.string(),
        "move_bps": pa.float32(),
        **dict.fromkeys(FORECASTERS, pa.string()),
        "scored": pa.bool_(),
    }
)
TRADES = TRADE_TABLE.append(pa.field("seq", pa.int64()))
SIGNALS = SIGNAL_TABLE.append(pa.field("seq", pa.int64()))
_PYTHON_TYPES = {
    pa.string(): str,
    TIME: int,
    pa.int64(): int,
    pa.float32(): float,
    pa.float64(): float,
}
_CLASS_NAMES = pa.array(CLASSES)


def move_fields(spec: Spec) -> list[str]:
    """The names of the expected moves, then those of their widths.

    A base without horizons has the default ones, all null.
    """
    horizons = spec.horizons or DEFAULT_HORIZONS
    return [each.field for each in horizons] + [each.sigma_field for each in horizons]


def prediction_schema(spec: Spec) -> pa.Schema:
    moves = dict.fromkeys(move_fields(spec), pa.float32())
    return pa.schema(_PREDICTION | moves | {"quality": pa.string()})


@cache
def prediction_type(spec: Spec) -> Any:
    """A class with the fields of `prediction_schema`. `ts` is in nanoseconds."""
    fields = [(name, _PYTHON_TYPES[kind]) for name, kind in _PREDICTION.items()]
    moves = [(name, float | None) for name in move_fields(spec)]
    return msgspec.defstruct("Prediction", [*fields, *moves, ("quality", str)], gc=False)


def latest_reader(spec: Spec) -> Callable[[memoryview, int], tuple[Any, ...]]:
    """Gives `read(bytes, offset)`, which turns a LATEST record into the fields of a prediction.

    One call into `struct` is the quickest way there. It leaves `symbol`, `direction` and `model`
    empty, and `quality` as its number.
    """
    assert LATEST.fields is not None
    layout = f"0s qq dd {len(CLASSES)}f 0s 0s {len(spec.horizons)}f"
    for field, code in (("sigmas", f"{len(spec.horizons)}f"), ("quality", "b")):
        layout += f" {LATEST.fields[field][1] - struct.calcsize(layout)}x {code}"
    read = struct.Struct(layout).unpack_from
    if spec.horizons:
        return read

    def read_with_nulls(content: memoryview, offset: int) -> tuple[Any, ...]:
        *fields, quality = read(content, offset)
        return (*fields, *[None] * len(move_fields(spec)), quality)

    return read_with_nulls


def prediction_columns(
    step: Step, with_offsets: bool = False, order: Rows | None = None
) -> Columns:
    """A prediction for each event with a full window, as numbers. NaN stands for null.

    The columns in `prediction_texts` are indices into those. `offset` is the event's origin.
    """
    events = step.events
    assert events.seq is not None
    rows = _rows_with(step.classes[:, CALL], order)
    forecasts = step.forecasts.take(rows, axis=0).T
    moves = forecasts[len(CLASSES) :]
    if not step.spec.horizons:
        moves = np.full((2 * len(DEFAULT_HORIZONS), len(rows)), np.nan, np.float32)
    columns: Columns = {
        "symbol": events.symbol_id[rows],
        "ts": events.ts_ns[rows],
        "seq": events.seq[rows],
        "bid": events.levels[:, BID_PX][rows],
        "ask": events.levels[:, ASK_PX][rows],
        **dict(zip(_PROBABILITIES, forecasts, strict=False)),
        "direction": step.classes[:, CALL][rows],
        "model": step.model_id[rows],
        **dict(zip(move_fields(step.spec), moves, strict=True)),
        "quality": step.classes[:, QUALITY][rows],
    }
    if with_offsets and events.origin is not None:
        columns["offset"] = events.origin[rows]
    return columns


def prediction_texts(step: Step) -> dict[str, Sequence[str]]:
    """For each field of a prediction that is text, the values that its column counts in."""
    symbols = step.events.symbols
    return {"symbol": symbols, "direction": CLASSES, "model": step.models, "quality": QUALITIES}


def prediction_table(columns: Columns, step: Step) -> pa.Table:
    """The `prediction_columns` of a step, and any more, as Arrow."""
    texts = prediction_texts(step)
    nulls = () if step.spec.horizons else move_fields(step.spec)
    arrays = {}
    for name, column in columns.items():
        if name in texts:
            arrays[name] = pa.array(texts[name], pa.string()).take(column)
        elif name in nulls:
            arrays[name] = pa.nulls(len(column), pa.float32())
        else:
            arrays[name] = pa.array(column)
    return pa.table(arrays | {"ts": arrays["ts"].view(TIME)})


def predictions(step: Step) -> pa.Table:
    return prediction_table(prediction_columns(step), step)


def outcomes(step: Step, order: Rows | None = None) -> pa.Table:
    """A row for each prediction whose label has arrived, with what each forecaster had called."""
    events = step.events
    assert events.seq is not None
    rows = _rows_with(step.classes[:, LABEL], order)
    classes = step.classes.take(rows, axis=0)
    columns = {
        "symbol": pa.array(events.symbols, pa.string()).take(events.symbol_id[rows]),
        "ts": pa.array(step.labelled_ns[rows]).view(TIME),
        "seq": events.seq[rows] - step.spec.label.delay,
        "label": _CLASS_NAMES.take(classes[:, LABEL]),
        "move_bps": step.move_bps[rows],
        **{
            name: _CLASS_NAMES.take(classes[:, CALLS + place])
            for place, name in enumerate(FORECASTERS)
        },
        "scored": classes[:, SCORED] > 0,
    }
    return pa.table(columns, schema=OUTCOMES)


def trades(step: Step) -> pa.Table:
    """The trades in order of arrival, each with the `seq` of the event that it precedes."""
    rows = step.trades if step.trades.signal is None else step.trades[~step.trades.is_signal]
    return trades_to_arrow(rows) if len(rows) else TRADES.empty_table()


def signals(step: Step) -> pa.Table:
    """The signals, in the way of the trades."""
    rows = step.trades[step.trades.is_signal]
    return signals_to_arrow(rows) if len(rows) else SIGNALS.empty_table()


def stored_tables(steps: Sequence[Step]) -> dict[str, pa.Table]:
    """All five tables by name. Events come sorted by symbol, which the store would else do."""
    step = Step.join([_with_best_level(each) for each in steps])
    order = _by_symbol(step.events)
    return {
        "journal": sorted_table(step.events, [each.events.levels for each in steps], order),
        "trades": trades(step),
        "signals": signals(step),
        "predictions": prediction_table(prediction_columns(step, order=order), step),
        "outcomes": outcomes(step, order),
    }


def _with_best_level(step: Step) -> Step:
    return replace(step, events=replace(step.events, levels=step.events.levels[:, : BID_PX + 1]))


def _by_symbol(events: Books) -> Rows:
    """The rows in a stable order by the symbol's name. NumPy sorts narrow keys in linear time."""
    rank = np.argsort(np.argsort(np.array(events.symbols, object)))
    keys = rank.astype(np.min_scalar_type(len(rank)))[events.symbol_id]
    return keys.argsort(kind="stable")


def _rows_with(classes: NDArray[np.int8], order: Rows | None) -> Rows:
    """The rows that have a class, in this order or else in their own."""
    return np.flatnonzero(classes >= 0) if order is None else order[classes[order] >= 0]
