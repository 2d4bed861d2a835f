"""A partition's predictions joined with their outcomes, a file at a time, while the daemon may be writing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES
from replay.files.journal import live_files
from replay.market.book_table import symbol_ids
from streamer.engine.records import reading
from streamer.store.store import Store

Rows = NDArray[Any]  # records of PREDICTION or OUTCOME
_SEQ_BITS = 43  # `key` holds the symbol's number above these, and `seq` in them
PROBABILITIES = [f"p_{name}" for name in CLASSES]
_EVENT = [("key", "i8"), ("symbol", "i4"), ("seq", "i8")]
PREDICTION = np.dtype(
    [
        *_EVENT,
        ("ts", "i8"),
        ("bid", "f8"),
        ("ask", "f8"),
        ("model", "i4"),
        *((name, "f4") for name in PROBABILITIES),
    ]
)
OUTCOME = np.dtype(
    [
        *_EVENT,
        ("move_bps", "f4"),
        ("scored", "?"),
        *((name, "i1") for name in ("label", *FORECASTERS)),
    ]
)


class Reader:
    """`symbols` and `models` number the names that it has met."""

    def __init__(self, store: Store, delay: int, symbol: str | None) -> None:
        self.symbols: dict[str, int] = {}
        self.models: dict[str, int] = {}
        self._store, self._delay, self._symbol = store, delay, symbol

    def joined(self, partition: str) -> Iterator[tuple[Rows, Rows]]:
        """Each prediction once, by symbol and `seq`, beside its outcome. One without an outcome is not `scored`."""
        predicted, labelled = (
            _Files(self._store.path / kind / partition) for kind in ("predictions", "outcomes")
        )
        labelled.reached = predicted.first - 1
        waiting, outcomes, newest = (
            np.empty(0, PREDICTION),
            np.empty(0, OUTCOME),
            np.empty(0, np.int64),
        )
        for table in predicted.up_to(predicted.last):
            new = self._rows(table, PREDICTION)
            outcomes = _sorted(
                [
                    outcomes,
                    *(self._rows(each, OUTCOME) for each in labelled.up_to(predicted.reached)),
                ]
            )
            newest = np.pad(newest, (0, len(self.symbols) - len(newest)), constant_values=-1)
            waiting = _sorted([waiting, new.compress(new["seq"] > newest[new["symbol"]])])
            np.maximum.at(newest, waiting["symbol"], waiting["seq"])
            # A label is committed with the event `delay` later, so only the newest predictions can still get one.
            settled = waiting["seq"] <= newest[waiting["symbol"]] - self._delay
            yield _beside(waiting.compress(settled), outcomes)
            waiting = waiting.compress(~settled)
            outcomes = outcomes.compress(outcomes["seq"] > newest[outcomes["symbol"]] - self._delay)
        yield _beside(waiting, outcomes)

    def _rows(self, table: pa.Table, kind: np.dtype[np.void]) -> Rows:
        if self._symbol is not None:
            table = table.filter(pc.field("symbol") == self._symbol)
        rows, numbers = np.empty(len(table), kind), {"symbol": self.symbols, "model": self.models}
        for name in (kind.names or ())[1:]:
            if pa.types.is_dictionary(table[name].type):
                number = numbers.get(name, {each: place for place, each in enumerate(CLASSES)})
                texts, codes = symbol_ids(table[name])
                rows[name] = np.array(
                    [number.setdefault(text, len(number)) for text in texts], np.int32
                )[codes]
            else:
                rows[name] = table[name].to_numpy()
        rows["key"] = rows["symbol"].astype(np.int64) << _SEQ_BITS | rows["seq"]
        return rows


class _Files:
    """A table's files in the order of their commits. One that has replaced its parts may repeat rows."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.reached = folder, -1
        self._unread = self._list()
        self.first, self.last = (
            (self._unread[-1][0], self._unread[0][1]) if self._unread else (0, -1)
        )

    def up_to(self, commit: int) -> Iterator[pa.Table]:
        if commit > self.last:
            self._unread = self._list()
        while self._unread and self._unread[-1][0] <= commit:
            _, last, path = self._unread.pop()
            if last <= self.reached:
                continue
            try:
                table = _read(path)
            except FileNotFoundError:  # compacted or expired since it was listed
                self._unread = [each for each in self._list() if each[2] != path]
                continue
            self.reached = last
            yield table

    def _list(self) -> list[tuple[int, int, Path]]:
        """Newest first, each with its first and last commit."""
        spans = ((*path.stem.partition("-"), path) for path in reversed(live_files(self._folder)))
        return [(int(first), int(last), path) for first, _, last, path in spans]


def _read(path: Path) -> pa.Table:
    with reading(path), path.open("rb") as file:
        texts = [field.name for field in pq.read_schema(file) if field.type == pa.string()]
        return (
            pq.ParquetFile(file, read_dictionary=texts)
            .read(use_threads=False)
            .unify_dictionaries()
            .combine_chunks()
        )


def _sorted(parts: list[Rows]) -> Rows:
    rows = np.concatenate(parts)
    return rows.take(np.argsort(rows["key"], kind="stable"))


def _beside(predictions: Rows, outcomes: Rows) -> tuple[Rows, Rows]:
    if not len(outcomes):
        return predictions, np.zeros(len(predictions), OUTCOME)
    found = outcomes.take(outcomes["key"].searchsorted(predictions["key"]), mode="clip")
    found["scored"] &= found["key"] == predictions["key"]
    return predictions, found
