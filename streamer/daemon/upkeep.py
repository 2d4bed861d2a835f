"""Compaction and expiry, in a thread beside the serving loop."""

import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from replay.market.hours import DAY_NS
from replay.market.sequencer import LAST_NS
from streamer.daemon.activity import needed_from
from streamer.daemon.partition import Partition
from streamer.daemon.state import Snapshots, current_homes
from streamer.settings import Settings
from streamer.store.commits import Commit
from streamer.store.compaction import compact
from streamer.store.expiry import expire, remove_strays
from streamer.store.requests import Requests
from streamer.store.store import Store

_COMMITS_A_ROUND = 4
_ROUNDS_AN_EXPIRY = 3
_DORMANT_NS = (
    30 * DAY_NS
)  # a symbol this far behind the others has stopped trading, and needs no history


class Upkeep:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._thread = ThreadPoolExecutor(1, "upkeep")
        self._round: Future[dict[Partition, Commit]] | None = None
        self._damaged: set[Path] = set()
        self._rounds, self._started = 0, time.monotonic()

    def work(self, partitions: Collection[Partition]) -> None:
        if self._round and self._round.done():
            for partition, housework in self._round.result().items():
                partition.add_housework(housework)
            self._round = None
        if (
            not self._round
            and time.monotonic() >= self._started + _COMMITS_A_ROUND * self._settings.commit_seconds
        ):
            self._rounds, self._started = self._rounds + 1, time.monotonic()
            tidy = [partition for partition in partitions if not partition.has_housework()]
            self._round = self._thread.submit(
                self._run, tidy, self._rounds % _ROUNDS_AN_EXPIRY == 0
            )

    def close(self) -> None:
        self._thread.shutdown()

    def _run(self, partitions: list[Partition], expiring: bool) -> dict[Partition, Commit]:
        if expiring:
            seconds = self._settings.keep_days * 86_400
            expire(self._store, seconds, self._settings.keep_gb * 1e9, self.needed)
            remove_strays(self._store, self.kept_models)
            Requests(self._store).prune(seconds)
        return {
            each: compact(self._store, each.name, each.commits, self._damaged)
            for each in partitions
        }

    def kept_models(self) -> set[str]:
        """Those that serve, or that a rollback can return to."""
        symbols = (
            symbol
            for snapshot in Snapshots(self._store).all().values()
            for symbol in snapshot.state.symbols
        )
        return {served.model for symbol in symbols for served in symbol.models}

    def needed(self) -> dict[str, int]:
        """For each symbol, the `seq` from which its journal must stay."""
        snapshots, needed, last_ns = Snapshots(self._store).all(), {}, {}
        for symbol, (partition, slot) in current_homes(snapshots).items():
            arrays = snapshots[partition].arrays
            needed[symbol] = needed_from(arrays["day_ends"][slot], self._settings.adapt_days)
            last_ns[symbol] = int(arrays["clock"][slot, LAST_NS])
        newest_ns = min(max(last_ns.values(), default=0), time.time_ns())
        return {
            symbol: seq
            for symbol, seq in needed.items()
            if last_ns[symbol] > newest_ns - _DORMANT_NS
        }
