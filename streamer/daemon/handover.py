"""Takes a symbol's state from the partition that it leaves to the one that it has moved to."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from streamer import clock
from streamer.daemon.loading import load_adapters
from streamer.daemon.partition import Partition
from streamer.daemon.rebasing import rebase
from streamer.daemon.shared import Shared
from streamer.daemon.symbol_table import on_new_base
from streamer.store.commits import CommitLog
from streamer.store.snapshots import FRESH_SECONDS, Snapshots, StoredPartition, newest_holder
from streamer.store.state import Symbols
from streamer.store.tables import Placements
from streamer.store.upgrade.pasts import with_pasts

_HANDOVER_SECONDS = 15.0  # for another replica to let a symbol go; then it is fenced


class Decide(Protocol):
    """`Daemon.decide`."""

    def __call__(
        self, partition: Partition, change: Callable[[], None], *, commit: bool
    ) -> None: ...


class Handover:
    """Both ends of a move. They meet only in the store, so they may be different replicas."""

    def __init__(
        self,
        shared: Shared,
        partitions: Mapping[str, Partition],
        snapshots: Snapshots,
        decide: Decide,
    ) -> None:
        self._lock = shared.lock
        self._source = shared.source
        self._store = shared.store
        self._partitions = partitions
        self._snapshots = snapshots
        self._decide = decide
        self._obeyed: dict[Partition, Placements] = {}  # those that it has been checked against
        self._asked_at: dict[tuple[str, int], float] = {}  # by symbol and number of its move

    def let_go(self, partitions: Sequence[Partition]) -> None:
        """Commit the last state of symbols that another partition has asked for."""
        placements = self._store.announced_placements()
        for partition in partitions:
            if self._obeyed.get(partition) is not placements:
                with self._lock:
                    symbols = partition.symbols.displaced(partition.name, placements)
                if symbols:
                    self._decide(partition, partial(partition.symbols.depart, symbols), commit=True)
        self._obeyed = dict.fromkeys(partitions, placements)

    def bring(self, partition: Partition, symbols: Sequence[str], home: str) -> None:
        """Move the symbols here. After a wait or a crash at any step, the next call goes on."""
        # 1. Name the new partition, unless another one has just done so.
        if home != partition.name:
            if own := self._partitions.get(home):
                self._decide(own, lambda: None, commit=True)  # which places those new there
            self._store.placements.amend(partial(_moved, symbols, home, partition.name))
            self._store.announce()
        placements = self._store.placements.cached
        placed = [name for name in symbols if placements.get(name, ("",))[-1] == partition.name]

        # 2. Wait until their old partitions have committed their last state.
        held_back: set[str] = set()
        left = {old for name in placed for old in placements[name]} - {partition.name}
        stored = self._snapshots.several(left, FRESH_SECONDS)
        for old in left:
            held_back.update(self._held_back(old, stored.get(old), placed, placements))
        placed = [name for name in placed if name not in held_back]

        # 3. Take that state.
        stored = self._snapshots.several({old for name in placed for old in placements[name]})
        by_holder: dict[str | None, list[str]] = {}
        for name in placed:
            by_holder.setdefault(newest_holder(name, placements[name], stored), []).append(name)
            self._asked_at.pop((name, len(placements[name])), None)
        for holder, names in by_holder.items():
            if holder:
                self._take(partition, names, holder, stored[holder], placements)
            else:
                self._decide(partition, partial(partition.newcomers.let_in, names), commit=False)

    def _held_back(
        self,
        old: str,
        stored: StoredPartition | None,
        symbols: Sequence[str],
        placements: Placements,
    ) -> list[str]:
        """Those of the symbols that the old partition may still serve.

        Its owner is given time to let them go, since a fence would interrupt its other symbols.
        """
        if not self._source.reads(old):
            return []
        departures = stored.departures if stored else {}
        staying = []
        for symbol in symbols:
            stays = [moves for moves, name in enumerate(placements[symbol]) if name == old]
            if stays and departures.get(symbol) != stays[-1]:
                staying.append(symbol)
        if not staying:
            return []
        now = clock.monotonic()
        since = min(
            self._asked_at.setdefault((name, len(placements[name])), now) for name in staying
        )
        if own := self._partitions.get(old):
            self._decide(own, partial(own.symbols.depart, staying), commit=True)
        elif now < since + _HANDOVER_SECONDS:
            return staying
        else:
            CommitLog(self._store, old).claim()  # its owner starts again, without them
        return []

    def _take(
        self,
        partition: Partition,
        names: list[str],
        holder: str,
        stored: StoredPartition,
        placements: Placements,
    ) -> None:
        assert stored.symbols is not None
        symbols, _ = with_pasts(self._store, stored.symbols.select(names))
        states = symbols.states
        rebased = None
        if states.base != partition.base.id:
            rebased = rebase(self._store, partition.base, symbols.records)
        records = []
        for record, seq in zip(symbols.records, states.readings().next_seq.tolist(), strict=True):
            moves = len(placements[record.name]) - 1
            arrived = replace(record, moves=moves, arrived_seq=seq, departed=False)
            if rebased:
                arrived = on_new_base(arrived, states.base, rebased, seq, self._source.now_ns())
            records.append(arrived)
        adapters, damaged = load_adapters(self._store, partition.base, records)

        def arrive() -> None:
            partition.arrive(
                Symbols(records, states), adapters, holder, stored.snapshot.source_state
            )
            if rebased:
                partition.symbols.take_warmed(rebased.warmed)

        self._decide(partition, arrive, commit=False)
        if damaged:
            self._decide(partition, partial(partition.answer, damaged), commit=True)


def _moved(symbols: Sequence[str], home: str, target: str, placements: Placements) -> Placements:
    still_there = (symbol for symbol in symbols if placements.get(symbol, ("",))[-1] == home)
    return placements | {symbol: (*placements[symbol], target) for symbol in still_there}
