"""The state that format 1 kept in bare arrays, as today's records."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.model import Model
from adapters.serving.kernel import KEPT
from replay.market.books import OPTIONAL
from streamer.engine.states import States, copy_fields, empty_tables

Arrays = Mapping[str, NDArray[Any]]

_SIDE = np.dtype(
    [
        *((name, np.float64, 10) for name in ("price", "size", "old_price", "old_size")),
        *((name, np.float64, 3) for name in ("cost", "added", "removed")),
        *((name, np.float64, 3) for name in ("mean_added", "mean_removed")),
        *((name, np.float64) for name in ("grown", "furthest", "nearest")),
    ]
)
_SCALARS = (
    *("events", "mid", "unit", "size", "best_size", "adrift", "fast_drift", "slow_drift"),
    *("last_move", "last_moves", "still", "fast_rate", "slow_rate", "volatility"),
    *("fair", "spread", "imbalance", "deep_flow", "net_flow"),
)
_FEATURES = np.dtype([("ask", _SIDE), ("bid", _SIDE), *((name, np.float64) for name in _SCALARS)])
_CLOCK = np.dtype(
    [
        (name, np.int64)
        for name in ("next_seq", "run", "last_ns", "has_lost", "had_lost", "held_row", "skipped")
    ]
)
_TALLY = np.dtype(
    [
        ("all_confusion", np.float64, (3, 9)),
        ("confusion", np.float64, (3, 3, 3)),
        ("loss", np.float64, 2),
        ("block_labels", np.float64, 3),
        ("block_loss", np.float64, 2),
        ("delay_ns", np.float64),
    ]
)
_PENDING = np.dtype(
    [
        ("probabilities", np.float32, (2, 3)),
        ("calls", np.float32, 3),
        ("is_scorable", np.float32),
        ("published", np.float32),
    ]
)


def from_format_1(
    symbols: Sequence[str],
    arrays: Arrays,
    base: Model,
    models: Sequence[str],
    predicted_by: Sequence[str] | None = None,
) -> States:
    """The states in a snapshot of format 1, from which predictions go on bit for bit.

    `arrays` are its tensors. `models` names the model that serves each symbol, and `predicted_by`
    the one that made its latest prediction, where that was another.
    """
    tables = empty_tables(len(symbols), base.spec)
    tables["models"]["serving"] = models
    tables["models"]["earlier"] = models if predicted_by is None else predicted_by
    if symbols:
        clock = _records(arrays["clock"], _CLOCK)
        _convert_sequencer(arrays, clock, tables)
        _convert_inputs(arrays, clock, tables)
        _convert_scores(arrays, tables)
        _convert_latest(arrays, clock, tables)
    return States(tuple(symbols), base.id, base.spec, tables)


def _convert_sequencer(arrays: Arrays, clock: NDArray[Any], tables: Arrays) -> None:
    admission = tables["admission"]
    for table in (admission, tables["numbering"]):
        copy_fields(table, clock)
        table["book"] = arrays["last_book"]
    admission["has_started"] = clock["next_seq"] > 0
    holders = arrays["held.symbol_id"]
    admission["is_holding"][holders] = True
    for name in admission["held"].dtype.names or ():
        admission["held"][name][holders] = arrays.get(f"held.{name}", OPTIONAL.get(name))


def _convert_inputs(arrays: Arrays, clock: NDArray[Any], tables: Arrays) -> None:
    copy_fields(tables["features"], _records(arrays["inputs"], _FEATURES))
    window = tables["window"]
    window["events"] = clock["next_seq"] - clock["run"]
    window["rows"] = arrays["window"]
    window["moments"] = arrays["moments"]
    window["followed"] = clock["next_seq"]
    tables["mids"][:] = arrays["mids"]
    tables["last_mids"][:] = arrays["last_mid"]


def _convert_scores(arrays: Arrays, tables: Arrays) -> None:
    pending = tables["pending"]
    copy_fields(pending, _records(arrays["pending"], _PENDING))
    pending["ts_ns"] = arrays["pending_ns"]
    pending["is_current"] = True
    tally = _records(arrays["tally"], _TALLY)
    board = tables["scoreboard"]
    copy_fields(board, tally)
    board["scored"] = tally["all_confusion"][:, 0].sum(axis=1)
    board["recent_labels"] = tally["confusion"][:, 0].sum(axis=(1, 2))
    watch = tables["watch"][:, 0]
    watch["gains"], watch["skills"] = np.moveaxis(arrays["blocks"], 2, 0)
    watch["gain_blocks"], watch["skill_blocks"] = arrays["block_counts"].T
    watch["block_events"] = max(200, 20 * pending.shape[1])


def _convert_latest(arrays: Arrays, clock: NDArray[Any], tables: Arrays) -> None:
    """Format 1 kept the latest prediction only among the calls that wait for a label."""
    age = tables["window"]["events"] - 1
    pending = tables["pending"]
    newest = pending[np.arange(len(age)), age % pending.shape[1]]
    latest = tables["latest"]
    latest["ts_ns"] = newest["ts_ns"]
    latest["seq"] = clock["next_seq"] - 1
    latest["bid"], latest["ask"] = arrays["quote"].T
    latest["forecasts"][:, :3] = newest["probabilities"][:, 0]
    latest["call"] = newest["calls"][:, 0]
    latest["is_set"] = age >= KEPT
    latest["was_ever_set"] = (pending["ts_ns"] != 0).any(axis=1)
    earlier = tables["models"]["earlier"]
    latest["is_current"] = (earlier == b"") | (earlier == tables["models"]["serving"])


def _records(rows: NDArray[Any], record: np.dtype[Any]) -> NDArray[Any]:
    """The last axis of an array as the fields of a record."""
    return np.ascontiguousarray(rows).view(record)[..., 0]
