"""A symbol's latest days of books and trades, read from the store for the trainer."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adapters.history import History
from adapters.recipe import MAX_EVENTS, MIN_EVENTS
from adapters.spec import Spec
from replay.market.book_table import from_arrow
from replay.market.hours import Market, market_of
from replay.market.trade_table import trades_from_arrow
from streamer.adapt.sample import Sample
from streamer.engine.spans import outside
from streamer.store.parquet import Fragment, Selection
from streamer.store.policy import Policy
from streamer.store.store import Store
from streamer.store.tables import retrying

_TIMES = ("recorded_ts", "ts")  # the first that a row has is when the event took place


@dataclass(frozen=True)
class Lookback:
    """The events to learn from.

    Those are the ones in `seqs`, from the start of the last `days` days before `due_ns`. Where
    those days have fewer than `min_events`, earlier days are taken too.
    """

    symbol: str
    seqs: range
    days: int
    due_ns: int
    min_events: int = MIN_EVENTS


def latest_days(store: Store, lookback: Lookback, spec: Spec) -> History | None:
    """Read the events in trading hours that are not excluded, or a sample if they are too many."""
    policy = store.policy()
    sample = retrying(lambda: _sample(store, lookback, policy, spec.has_context))
    return next(iter(sample.histories(spec.label, policy.markets, policy.sample)), None)


def _sample(store: Store, lookback: Lookback, policy: Policy, with_trades: bool) -> Sample:
    """Walk back through the times, and decode the books only where the sample has room for them."""
    symbol = lookback.symbol
    partitions = store.placements.read().get(symbol) or tuple(store.partitions())
    sample = Sample(MAX_EVENTS, kept_from=lookback.seqs.stop - MAX_EVENTS // 2)
    days = _Days(market_of(symbol, policy.markets), lookback)
    first_seq = lookback.seqs.stop
    for fragment, times, rows in _newest_first(store, lookback, partitions):
        seq = times["seq"].to_numpy()
        ts_ns = times["ts"].cast(pa.int64()).to_numpy()
        rows = rows[outside(policy.excluded, {symbol: 0}, np.zeros_like(rows), ts_ns[rows])]
        source = pc.coalesce(*(times[name] for name in _TIMES if name in times.column_names))
        rows = rows[days.takes(source.cast(pa.int64()).to_numpy()[rows])]
        if sample.wants(symbol, seq[rows]):
            books = from_arrow(fragment.read())
            sample.add(books if len(rows) == len(books) else books[rows])
            first_seq = seq[rows[0]]
        if days.are_enough:
            break
    if with_trades:
        for partition in dict.fromkeys(partitions):
            _add_trades(store, sample, symbol, partition, first_seq)
    return sample


def _newest_first(
    store: Store, lookback: Lookback, partitions: tuple[str, ...]
) -> Iterator[tuple[Fragment, pa.Table, NDArray[np.intp]]]:
    """Yield each file's part of the symbol, with its times and those rows that lie in `seqs`."""
    start = lookback.seqs.start
    stop = lookback.seqs.stop
    for place, partition in reversed(list(enumerate(partitions))):
        for fragment in store.newest_first("journal", partition, Selection([lookback.symbol])):
            times = fragment.read([*_TIMES, "seq"])
            seq = times["seq"].to_numpy()
            rows = np.flatnonzero((seq >= start) & (seq < stop))
            in_range = len(rows)
            if partition in partitions[:place]:
                # The symbol came back to this partition. Its earlier stay has to wait its turn.
                rows = rows[seq[rows] == np.arange(stop - len(rows), stop)]
            if len(rows):
                yield fragment, times, rows
                stop = seq[rows[0]]
            if stop <= start:
                return
            if len(rows) < in_range:
                break


def _add_trades(store: Store, sample: Sample, symbol: str, partition: str, first_seq: int) -> None:
    """Add the trades from `first_seq` on, oldest first, since several can share a `seq`."""
    wanted = []
    for fragment in store.newest_first("trades", partition, Selection([symbol])):
        trades = fragment.read()
        seq = trades["seq"].to_numpy()
        if sample.wants(symbol, seq[seq >= first_seq]):
            wanted.append(trades.filter(seq >= first_seq))
        if (seq < first_seq).any():
            break
    for trades in reversed(wanted):
        sample.add(trades_from_arrow(trades))


class _Days:
    """Counts days and events backwards, until there are enough of both."""

    def __init__(self, market: Market, lookback: Lookback) -> None:
        self.are_enough = False
        self._market = market
        self._lookback = lookback
        self._earliest_ns = np.iinfo(np.int64).max
        self._days: set[int] = set()
        self._events = 0

    def takes(self, ts_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Tell which of the next older events count.

        Where the feed's time went back, only the later pass over that time does.
        """
        earliest_after = np.minimum.accumulate(np.append(ts_ns, self._earliest_ns)[::-1])[::-1]
        self._earliest_ns = int(earliest_after[0])
        day, taken = self._market.calendar(ts_ns)
        taken &= ts_ns == earliest_after[:-1]
        before_due = taken & (ts_ns < self._lookback.due_ns)
        self._events += int((taken & ~before_due).sum())
        numbers, counts = np.unique(day[before_due], return_counts=True)
        for number, events in zip(numbers[::-1].tolist(), counts[::-1].tolist(), strict=True):
            has_days = number not in self._days and len(self._days) >= self._lookback.days
            if has_days and self._events >= self._lookback.min_events:
                self.are_enough = True
                taken &= ~before_due | (day > number)
                break
            self._days.add(number)
            self._events += events
        return taken
