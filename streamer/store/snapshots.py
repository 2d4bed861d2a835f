"""Partitions' latest commits, for readers that do not own them: replicas, expiry and the report."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from adapters.recipe import MAX_EVENTS, MIN_EVENTS
from streamer import clock
from streamer.store.blobs import at_once
from streamer.store.expiry import SymbolNeeds
from streamer.store.state import AMENDED, PartitionHeader, Snapshot, SymbolRecord, Symbols
from streamer.store.store import Store
from streamer.store.upgrade.commits import read_records, read_snapshot

FRESH_SECONDS = 0.5  # for so long, another replica's commit is not asked for again


@dataclass(frozen=True)
class StoredPartition:
    """A partition's latest commit."""

    content: tuple[bytes, bytes | None]  # tells a new state from a commit of the upkeep
    snapshot: Snapshot

    @property
    def header(self) -> PartitionHeader:
        return self.snapshot.header

    @cached_property
    def symbols(self) -> Symbols | None:
        return self.snapshot.symbols()

    @cached_property
    def departures(self) -> dict[str, int]:
        """The symbols that have departed, each with how often it had moved when it came."""
        records = self.symbols.records if self.symbols else ()
        return {record.name: record.moves for record in records if record.departed}

    @cached_property
    def progress(self) -> dict[str, tuple[int, int]]:
        """Each symbol's next `seq`, and how often it had moved when it came."""
        if self.symbols is None:
            return {}
        next_seqs = self.symbols.states.readings().next_seq.tolist()
        records = zip(self.symbols.records, next_seqs, strict=True)
        return {record.name: (next_seq, record.moves) for record, next_seq in records}


class Snapshots:
    """The latest commits of a store's partitions. Each is parsed once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._parsed: dict[str, StoredPartition] = {}
        self._read_at: dict[str, float] = {}

    def of(self, partition: str, max_age_seconds: float = 0.0) -> StoredPartition | None:
        """Give the partition's latest commit. One read within `max_age_seconds` will do."""
        if clock.monotonic() >= self._read_at.get(partition, -np.inf) + max_age_seconds:
            self._read_at[partition] = clock.monotonic()
            commit = self._store.latest(partition)
            known = self._parsed.get(partition)
            content = (commit.state, commit.attachments.get(AMENDED))
            is_new = known is None or known.content != content
            if is_new and (snapshot := read_snapshot(commit, self._store.load)):
                self._parsed[partition] = StoredPartition(content, snapshot)
        return self._parsed.get(partition)

    def several(
        self, partitions: Collection[str], max_age_seconds: float = 0.0
    ) -> dict[str, StoredPartition]:
        """Read these partitions at the same time. Those that have no commit are left out."""
        found = at_once(partial(self.of, max_age_seconds=max_age_seconds), partitions)
        return {name: stored for name, stored in zip(partitions, found, strict=True) if stored}

    def all(
        self, but: Sequence[str] = (), max_age_seconds: float = 0.0
    ) -> dict[str, StoredPartition]:
        names = [name for name in self._store.partitions() if name not in but]
        return self.several(names, max_age_seconds)

    def known(self) -> dict[str, StoredPartition]:
        """Those that have been read before, without asking the store."""
        return dict(self._parsed)


def newest_holder(
    symbol: str, lived_on: Sequence[str], partitions: Mapping[str, StoredPartition]
) -> str | None:
    """Name the partition that has the symbol's newest state. Those that it left keep older ones.

    The highest `seq` decides. At equal `seq` the partition that it came to later does, because a
    symbol can get trades or another model there without getting an event.
    """
    holders = [
        name for name in lived_on if name in partitions and symbol in partitions[name].progress
    ]
    return max(reversed(holders), key=lambda name: partitions[name].progress[symbol], default=None)


def lookback_of(adapt_days: int | None) -> tuple[int, int]:
    """The whole days that an adaptation reads, and the events for which it reads further days."""
    return (adapt_days, MIN_EVENTS) if adapt_days else (1, MAX_EVENTS)


def stored_symbols(store: Store, adapt_days: int | None = None) -> dict[str, SymbolNeeds]:
    """What each symbol of the store needs kept: the journal to adapt on, and its models."""
    needs = {}
    days, events = lookback_of(adapt_days)
    for symbols in newest_states(store):
        readings = symbols.states.readings()
        day_ends = symbols.activity()["day_ends"]
        for slot, record in enumerate(symbols.records):
            next_seq = int(readings.next_seq[slot])
            needed_seq = _needed_from(day_ends[slot], days, events)
            needed_seq = next_seq if record.forgotten else max(needed_seq, record.first_seq)
            last_ns = int(readings.last_ns[slot])
            needs[record.name] = SymbolNeeds(next_seq, needed_seq, last_ns, _models_of(record))
    return needs


class StoredRecords:
    """Reads the symbols' committed records. A partition is decoded only when it has committed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._decoded: dict[str, tuple[int, dict[str, SymbolRecord]]] = {}  # with commit numbers

    def read(self) -> dict[str, SymbolRecord]:
        """Each symbol's record on the partition that it came to last, unless it is forgotten."""
        for manifest in self._store.manifests():
            name = manifest.partition
            if self._decoded.get(name, (0, {}))[0] != manifest.number:
                commit = self._store.latest(name)
                self._decoded[name] = (commit.number, read_records(commit))
        records = (record for _, found in self._decoded.values() for record in found.values())
        newest = {record.name: record for record in sorted(records, key=lambda each: each.moves)}
        return {name: record for name, record in newest.items() if not record.forgotten}


def first_adapters(store: Store) -> dict[str, tuple[str, int]]:
    """The id of each symbol's first adapter on the present base, and the first `seq` it served."""
    return {
        name: (record.first_adapter.model, record.first_adapter.since_seq)
        for name, record in StoredRecords(store).read().items()
        if record.first_adapter
    }


def newest_states(store: Store) -> Iterator[Symbols]:
    """Every symbol's newest committed state, in a group for each partition."""
    partitions = Snapshots(store).all()
    holders = {
        symbol: newest_holder(symbol, lived_on, partitions)
        for symbol, lived_on in store.placements.read().items()
    }
    for name, stored in partitions.items():
        newest = [symbol for symbol in stored.progress if holders.get(symbol) == name]
        if stored.symbols and newest:
            is_whole = len(newest) == len(stored.progress)
            yield stored.symbols if is_whole else stored.symbols.select(newest)


def _needed_from(day_ends: NDArray[np.int64], days: int, events: int) -> int:
    """Give the first `seq` to keep, so that the whole `days` and at least `events` events stay."""
    latest_start = day_ends[-1] - events
    reached = day_ends[-1 - np.arange(days + 1, len(day_ends))]
    return int(next((seq for seq in reached if seq <= latest_start), max(latest_start, 0)))


def _models_of(record: SymbolRecord) -> tuple[str, ...]:
    models = [served.model for served in record.models]
    models += [record.models[-1].previous, *record.retired.values()]
    if record.first_adapter:
        models.append(record.first_adapter.model)
    return tuple(dict.fromkeys(filter(None, models)))
