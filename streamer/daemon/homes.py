"""A symbol lives on one partition at a time, and takes its state along when it moves."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from replay.market.sequencer import LAST_NS
from streamer.daemon.state import Snapshots, Symbol
from streamer.store.commits import Commits
from streamer.store.store import REPLAY, Home, Store

_RECHECK_SECONDS = 2.0


class Arrival(NamedTuple):
    """What a symbol brings. A new one brings nothing."""

    record: Symbol | None = None
    arrays: dict[str, NDArray[Any]] | None = None
    base: str = ""


class Homes:
    def __init__(self, store: Store, is_read: Callable[[str], bool], silent_seconds: float) -> None:
        """`is_read` tells whether any replica is to serve a partition."""
        self._store, self._is_read, self._silent_seconds = store, is_read, silent_seconds
        self._snapshots = Snapshots(store)
        self._refused: dict[tuple[str, str], tuple[float, str]] = {}

    def lives_on(self, symbol: str, partition: str) -> bool:
        return self._store.home(symbol)[1].partitions[-1:] == (partition,)

    def settle(self, symbol: str, partition: str, ts_ns: int) -> Arrival | str:
        """Make the partition the symbol's home, or name the partition that still is."""
        until, other = self._refused.get((symbol, partition), (0.0, ""))
        if time.monotonic() < until:
            return other
        while True:
            number, home = self._store.home(symbol)
            if home.partitions[-1:] == (partition,):
                return self._belongings(symbol, home)
            if home.partitions and not self._has_left(symbol, home.partitions[-1], ts_ns):
                self._refused[symbol, partition] = (
                    time.monotonic() + _RECHECK_SECONDS,
                    home.partitions[-1],
                )
                return home.partitions[-1]
            self._store.move_home(symbol, number, Home((*home.partitions, partition)))

    def _has_left(self, symbol: str, partition: str, ts_ns: int) -> bool:
        """Whether the symbol's stream there has ended, and this event comes after it."""
        if partition == REPLAY:
            return True
        snapshot = self._snapshots.of(partition)
        if snapshot is None or (slot := snapshot.slots.get(symbol)) is None:
            return not self._is_read(partition)
        ended = (
            not self._is_read(partition)
            or snapshot.arrays["quiet_seconds"][slot] >= self._silent_seconds
        )
        return bool(ended and ts_ns > snapshot.arrays["clock"][slot, LAST_NS])

    def _belongings(self, symbol: str, home: Home) -> Arrival:
        earlier = home.partitions[:-1]
        if earlier and self._is_read(earlier[-1]):
            Commits(
                self._store, earlier[-1]
            ).claim()  # its owner must start again, and then finds the symbol gone
        snapshots = {name: snapshot for name in earlier if (snapshot := self._snapshots.of(name))}
        holding = [
            (snapshot, snapshot.slots[symbol])
            for snapshot in snapshots.values()
            if symbol in snapshot.slots
        ]
        if not holding:
            return Arrival()
        snapshot, slot = max(holding, key=lambda place: len(place[0].state.symbols[place[1]].homes))
        arrays = {name: array[slot] for name, array in snapshot.arrays.items()}
        return Arrival(snapshot.state.symbols[slot], arrays, snapshot.state.base)
