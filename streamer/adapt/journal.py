"""A symbol's latest days of books and trades, read from the store for the trainer."""

from collections import Counter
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
from streamer.adapt.reservoir import Reservoir
from streamer.engine.spans import outside
from streamer.evaluation.rows import source_times
from streamer.store.manifest import DataFile
from streamer.store.parquet import Selection
from streamer.store.policy import Policy
from streamer.store.store import Store
from streamer.store.tables import retrying


@dataclass(frozen=True)
class Lookback:
    """Which of a symbol's events an adaptation learns from.

    They are those in `seqs`, from the start of the last `days` trading days before `due_ns`. If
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
    reservoir = retrying(lambda: _gathered(store, lookback, policy, spec.has_context))
    return next(iter(reservoir.histories(spec.label, policy.markets, policy.sample)), None)


def _gathered(store: Store, lookback: Lookback, policy: Policy, with_trades: bool) -> Reservoir:
    """Walk back through the times, and decode the books only where there is room for them."""
    symbol = lookback.symbol
    seqs = lookback.seqs
    selection = Selection([symbol])
    partitions = dict.fromkeys(store.placements.read().get(symbol) or store.partitions())
    files = [file for name in partitions for file in store.manifest(name).files_of("journal")]
    reservoir = Reservoir(MAX_EVENTS, kept_from=seqs.stop - MAX_EVENTS // 2)
    days = _Days(market_of(symbol, policy.markets), lookback)
    first_seq = seqs.stop
    unseen = len(seqs)
    for latest_ns, file in _latest_first(list(filter(selection.overlaps, files))):
        if not unseen or days.are_after(latest_ns):
            break
        fragment = store.fragment(file, selection)
        times = fragment.read(["recorded_ts", "ts", "seq"], ["symbol"])
        seq = times["seq"].to_numpy()
        ts_ns = times["ts"].cast(pa.int64()).to_numpy()
        rows = np.flatnonzero((seq >= seqs.start) & (seq < seqs.stop))
        unseen -= len(rows)
        rows = rows[outside(policy.excluded, {symbol: 0}, np.zeros_like(rows), ts_ns[rows])]
        rows = rows[days.takes(source_times(times)[rows])]
        if reservoir.wants(symbol, seq[rows]):
            books = from_arrow(fragment.read(dictionaries=["symbol"]))
            reservoir.add(books if len(rows) == len(books) else books[rows])
            first_seq = min(first_seq, seq[rows[0]])
    if with_trades:
        for partition in partitions:
            _add_trades(store, reservoir, symbol, partition, first_seq)
    return reservoir


def _latest_first(files: list[DataFile]) -> list[tuple[int, DataFile]]:
    """The files by the latest time in their segment, with that time.

    That is not the order of their commits where a backfill has been served after later days.
    """
    latest_ns: dict[tuple[str, int], int] = {}
    for file in files:
        segment = (file.partition, file.last_commit)
        latest_ns[segment] = max(file.max_ns, latest_ns.get(segment, file.max_ns))
    timed = [(latest_ns[file.partition, file.last_commit], file) for file in files]
    return sorted(timed, key=lambda pair: pair[0])[::-1]


def _add_trades(
    store: Store, reservoir: Reservoir, symbol: str, partition: str, first_seq: int
) -> None:
    """Add the trades from `first_seq` on, oldest first, since several can share a `seq`."""
    wanted = []
    for fragment in store.newest_first("trades", partition, Selection([symbol])):
        seq = fragment.read(["seq"])["seq"].to_numpy()
        if reservoir.wants(symbol, seq[seq >= first_seq]):
            wanted.append(fragment)
        if (seq < first_seq).any():
            break
    for fragment in reversed(wanted):  # one at a time, since the reservoir may not keep them all
        reservoir.add(trades_from_arrow(fragment.read().filter(pc.field("seq") >= first_seq)))


class _Days:
    """Counts events by day, to find the first of the latest days that are enough.

    A file with both a backfill and the latest events is counted early, so some of that backfill
    may be taken although the days after it would have been enough.
    """

    def __init__(self, market: Market, lookback: Lookback) -> None:
        self._market = market
        self._lookback = lookback
        self._first_day = np.iinfo(np.int64).min  # until there are enough
        self._before_due: Counter[int] = Counter()  # by day
        self._after_due = 0

    def are_after(self, ts_ns: int) -> bool:
        """Tell whether there are enough days, all later than this time."""
        day, _ = self._market.calendar(np.array([ts_ns]))
        return bool(day[0] < self._first_day)

    def takes(self, ts_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Count these events, and tell which of them lie in the days that are needed."""
        lookback = self._lookback
        day, is_open = self._market.calendar(ts_ns)
        is_before_due = ts_ns < lookback.due_ns
        numbers, counts = np.unique(day[is_open & is_before_due], return_counts=True)
        self._before_due.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
        self._after_due += int((is_open & ~is_before_due).sum())
        events = self._after_due
        for days, number in enumerate(sorted(self._before_due, reverse=True), 1):
            events += self._before_due[number]
            if days >= lookback.days and events >= lookback.min_events:
                self._first_day = number
                break
        return np.asarray(is_open & (day >= self._first_day))
