"""A symbol's latest days, read from the journal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from adapters.history import History
from adapters.recipe import MAX_EVENTS, MIN_EVENTS
from adapters.spec import LabelRule
from replay.files.journal import live_files
from replay.market.book_table import from_arrow
from replay.market.hours import Market, market_of
from streamer.adapt.sample import Sample
from streamer.engine.engine import outside
from streamer.store.parquet import reading
from streamer.store.store import Store

_Read = Callable[[list[str] | None], pa.Table]  # columns of one row group
_TIMES = ("recorded_ts", "ts")


@dataclass(frozen=True)
class Reach:
    """The events to learn from: those in `seqs`, from the start of the last `days` days before `due_ns`."""

    symbol: str
    homes: Sequence[tuple[str, int]]
    seqs: range
    days: int
    due_ns: int


def latest_days(store: Store, reach: Reach, rule: LabelRule) -> History | None:
    while True:
        with suppress(FileNotFoundError):  # compacted or expired since it was listed
            return next(iter(_sample(store, reach).histories(rule)), None)


def _sample(store: Store, reach: Reach) -> Sample:
    """Newest first, and the books themselves only where the sample has room for them."""
    policy, sample = store.policy(), Sample(MAX_EVENTS, kept_from=reach.seqs.stop - MAX_EVENTS // 2)
    days = _Days(market_of(reach.symbol, policy.markets), reach)
    for read, seqs in _row_groups(store, reach):
        times = read([*_TIMES, "seq", "symbol"])
        seq, ts_ns = times["seq"].to_numpy(), times["ts"].cast(pa.int64()).to_numpy()
        own = (
            pc.equal(times["symbol"], reach.symbol).to_numpy()
            & (seq >= seqs.start)
            & (seq < seqs.stop)
        )
        rows = np.flatnonzero(
            own & outside(policy.excluded, {reach.symbol: 0}, np.zeros_like(seq), ts_ns)
        )
        source = pc.coalesce(*(times[name] for name in _TIMES if name in times.column_names))
        rows = rows[days.takes(source.cast(pa.int64()).to_numpy()[rows])]
        if sample.wants(reach.symbol, seq[rows]):
            sample.add(from_arrow(read(None).take(rows)))
        if days.complete or (seq[own] == reach.seqs.start).any():
            break
    return sample


def _row_groups(store: Store, reach: Reach) -> Iterator[tuple[_Read, range]]:
    """Those that may hold the symbol, newest first, each with the `seq`s that the symbol had on that partition."""
    stop = reach.seqs.stop
    for partition, first_seq in reversed(reach.homes):
        for path in reversed(live_files(store.path / "journal" / partition)):
            yield from (
                (read, range(max(first_seq, reach.seqs.start), stop))
                for read in _holding(path, reach.symbol)
            )
        stop = min(stop, first_seq)


def _holding(path: Path, symbol: str) -> Iterator[_Read]:
    def read(group: int, columns: list[str] | None) -> pa.Table:
        """Columns that the file lacks are left out."""
        with reading(path):
            return file.read_row_group(group, columns, use_threads=False)

    with reading(path), pq.ParquetFile(path) as file:
        for group in reversed(range(file.num_row_groups)):
            symbols = file.metadata.row_group(group).column(0).statistics
            if symbols.min <= symbol <= symbols.max:
                yield partial(read, group)


class _Days:
    """Walks back through a symbol's events until it has enough days, and enough events."""

    def __init__(self, market: Market, reach: Reach) -> None:
        self._market, self._reach = market, reach
        self._earliest_ns = np.iinfo(np.int64).max
        self._days: set[int] = set()
        self._events = 0
        self.complete = False

    def takes(self, ts_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of the next older events count. Where time went back, only the later pass over that time does."""
        floor = np.minimum.accumulate(np.append(ts_ns, self._earliest_ns)[::-1])[::-1]
        self._earliest_ns = int(floor[0])
        day, taken = self._market.calendar(ts_ns)
        taken &= ts_ns == floor[:-1]
        before_due = taken & (ts_ns < self._reach.due_ns)
        self._events += int((taken & ~before_due).sum())
        for number, events in reversed(
            list(zip(*np.unique(day[before_due], return_counts=True), strict=True))
        ):
            if (
                number not in self._days
                and len(self._days) >= self._reach.days
                and self._events >= MIN_EVENTS
            ):
                self.complete = True
                taken &= ~before_due | (day > number)
                break
            self._days.add(int(number))
            self._events += int(events)
        return taken
