"""Scores from the stored outcomes, without what was trained on or has been excluded."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from adapters import scores
from adapters.serving.scoreboard import CALLS, FORECASTERS, LABEL, SCORED, confusion_by_slot
from adapters.spec import CLASSES
from replay.files.journal import live_files
from replay.market.book_table import symbol_ids
from replay.market.hours import calendars
from streamer.engine.engine import outside
from streamer.engine.records import reading
from streamer.store.store import Policy, Store

_POINT_EVENTS = 1_000
_MOST_POINTS = 120
_MOST_FILES = 64


class Outcomes(NamedTuple):
    symbols: tuple[str, ...]
    symbol_id: NDArray[np.int32]
    ts_ns: NDArray[np.int64]
    marks: NDArray[np.int8]  # as the scoreboard gives them


class DayScores(NamedTuple):
    symbol: str
    day: date
    confusion: NDArray[np.int64]  # (forecaster, label, call)


class Point(msgspec.Struct):
    """Macro-F1, from 0 to 1, of a stretch of events that ends at `ts`."""

    ts: int
    events: int
    served: float
    base: float
    naive: float


def table_files(store: Store, kind: str) -> list[Path]:
    return [
        path
        for partition in store.partitions()
        for path in live_files(store.path / kind / partition)
    ]


def daily_scores(store: Store) -> list[DayScores]:
    """By symbol and trading day."""
    while True:
        with suppress(FileNotFoundError):  # compacted or expired since it was listed
            return _by_day(_read(table_files(store, "outcomes"), store.policy()), store.policy())


def _by_day(batches: Iterable[Outcomes], policy: Policy) -> list[DayScores]:
    totals: dict[tuple[str, int], NDArray[np.int64]] = {}
    for symbols, symbol_id, ts_ns, marks in batches:
        days, _ = calendars(policy.markets, symbols, symbol_id, ts_ns)
        for day in pc.unique(days).to_pylist():
            counts = confusion_by_slot(symbol_id[days == day], marks[days == day], len(symbols))
            for number in np.flatnonzero(counts.any(axis=(1, 2, 3))):
                totals[symbols[number], day] = (
                    totals.get((symbols[number], day), 0) + counts[number]
                )
    by_day = sorted(totals, key=lambda key: key[::-1])
    return [
        DayScores(symbol, date(1970, 1, 1) + timedelta(day), totals[symbol, day])
        for symbol, day in by_day
    ]


def recent_scores(store: Store, partition: str, symbol: str) -> list[Point]:
    """The symbol's newest scored events, in stretches of a thousand, oldest first."""
    times, marks = [np.empty(0, np.int64)], [np.empty((0, SCORED + 1), np.int8)]
    with suppress(FileNotFoundError):
        files = live_files(store.path / "outcomes" / partition)[: -_MOST_FILES - 1 : -1]
        for batch in _read(files, store.policy(), symbol):
            scored = batch.marks[:, SCORED] > 0
            times.insert(0, batch.ts_ns[scored])
            marks.insert(0, batch.marks[scored])
            if sum(map(len, times)) >= _MOST_POINTS * _POINT_EVENTS:
                break
    ts_ns = np.concatenate(times)
    points = min(len(ts_ns) // _POINT_EVENTS, _MOST_POINTS)
    rows = np.arange(len(ts_ns) - points * _POINT_EVENTS, len(ts_ns)).reshape(points, _POINT_EVENTS)
    point = np.arange(points, dtype=np.int32).repeat(_POINT_EVENTS)
    f1 = scores.macro_f1(confusion_by_slot(point, np.concatenate(marks)[rows.ravel()], points))
    return [
        Point(int(ts_ns[last]), _POINT_EVENTS, *each)
        for last, each in zip(rows[:, -1], f1.tolist(), strict=True)
    ]


def _read(files: Iterable[Path], policy: Policy, symbol: str | None = None) -> Iterator[Outcomes]:
    classes = ("label", *FORECASTERS)
    for path in files:
        with reading(path):
            file = pq.ParquetFile(path, read_dictionary=["symbol", *classes])
            table = file.read(["symbol", "ts", "scored", *classes], use_threads=False)
        table = table.unify_dictionaries().combine_chunks()
        symbols, symbol_id = symbol_ids(table["symbol"])
        ts_ns, marks = (
            table["ts"].cast(pa.int64()).to_numpy(),
            np.empty((len(table), SCORED + 1), np.int8),
        )
        for column, name in zip((LABEL, *range(CALLS, SCORED)), classes, strict=True):
            names, codes = symbol_ids(table[name])
            marks[:, column] = np.array([CLASSES.index(each) for each in names], np.int8)[codes]
        number = {name: place for place, name in enumerate(symbols)}
        marks[:, SCORED] = table["scored"].to_numpy() & outside(
            policy.excluded, number, symbol_id, ts_ns
        )
        rows = slice(None) if symbol is None else symbol_id == number.get(symbol)
        yield Outcomes(tuple(symbols), symbol_id[rows], ts_ns[rows], marks[rows])
