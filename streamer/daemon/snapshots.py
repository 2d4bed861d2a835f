"""Partitions as others see them: the status page, other replicas, expiry and the report."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from adapters.model import Model
from streamer.daemon import activity, format_1
from streamer.daemon.activity import lookback_of
from streamer.daemon.state import (
    AMENDED,
    PartitionHeader,
    Snapshot,
    SymbolRecord,
    Symbols,
    stored_records,
)
from streamer.engine import Readings
from streamer.engine.states import empty_tables
from streamer.store.expiry import SymbolNeeds
from streamer.store.manifest import Commit
from streamer.store.store import Store

Placements = Mapping[str, Sequence[str]]  # the partitions that each symbol has lived on
FRESH_SECONDS = 0.5  # for so long, another replica's commit is not asked for again


@dataclass(frozen=True)
class PartitionView:
    """A copy of what a partition knows of the symbols that live on it, safe in any thread."""

    header: PartitionHeader
    is_own: bool  # this process serves it, so the view is current
    records: Mapping[str, SymbolRecord]
    readings: Readings
    quiet_seconds: NDArray[np.float64]  # (slots,)

    @cached_property
    def slot_of(self) -> dict[str, int]:
        return {symbol: slot for slot, symbol in enumerate(self.readings.symbols)}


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


def read_snapshot(store: Store, partition: str, commit: Commit) -> Snapshot | None:
    """The commit's snapshot, or None if the partition has committed nothing yet."""
    if not commit.state:
        return None
    if format_1.is_format_1(commit.state):
        return format_1.convert(commit.state, partition, store.load)
    return Snapshot.from_bytes(commit.state, commit.attachments)


class Snapshots:
    """The latest commits of a store's partitions. Each is parsed once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._parsed: dict[str, StoredPartition] = {}
        self._read_at: dict[str, float] = {}

    def of(self, partition: str, max_age_seconds: float = 0.0) -> StoredPartition | None:
        """The partition's latest commit, or one that was the latest that long ago."""
        if time.monotonic() >= self._read_at.get(partition, -np.inf) + max_age_seconds:
            self._read_at[partition] = time.monotonic()
            commit = self._store.latest(partition)
            known = self._parsed.get(partition)
            content = (commit.state, commit.attachments.get(AMENDED))
            is_new = known is None or known.content != content
            if is_new and (snapshot := read_snapshot(self._store, partition, commit)):
                self._parsed[partition] = StoredPartition(content, snapshot)
        return self._parsed.get(partition)

    def all(
        self, but: Sequence[str] = (), max_age_seconds: float = 0.0
    ) -> dict[str, StoredPartition]:
        names = [name for name in self._store.partitions() if name not in but]
        return {name: stored for name in names if (stored := self.of(name, max_age_seconds))}

    def known(self) -> dict[str, StoredPartition]:
        """Those that have been read before, without asking the store."""
        return dict(self._parsed)


def stored_view(
    partition: str, stored: StoredPartition, placements: Placements, base: Model
) -> PartitionView:
    """The view of a partition that this process does not serve."""
    if stored.symbols is None:
        no_symbols = Readings.of((), base.spec, empty_tables(0, base.spec))
        return PartitionView(stored.header, False, {}, no_symbols, np.zeros(0))
    records = {
        record.name: record
        for record in stored.symbols.records
        if not record.forgotten and placements.get(record.name, ("",))[-1] == partition
    }
    readings = stored.symbols.states.readings()
    quiet_seconds = activity.quiet_seconds(
        stored.symbols.states[activity.TABLE],
        readings.next_seq,
        readings.last_ns,
        stored.header.listened_seconds,
    )
    return PartitionView(stored.header, False, records, readings, quiet_seconds)


def newest_holder(
    symbol: str, lived_on: Sequence[str], partitions: Mapping[str, StoredPartition]
) -> str | None:
    """The partition with the symbol's newest state. One that it has left keeps an older state.

    A stay may bring no event, yet a held book, trades or another model. Then the later stay counts.
    """
    holders = [
        name for name in lived_on if name in partitions and symbol in partitions[name].progress
    ]
    return max(reversed(holders), key=lambda name: partitions[name].progress[symbol], default=None)


def stored_symbols(store: Store, adapt_days: int | None = None) -> dict[str, SymbolNeeds]:
    """What each symbol of the store needs kept: the journal to adapt on, and its models."""
    needs = {}
    for symbols in newest_states(store):
        readings = symbols.states.readings()
        day_ends = symbols.states[activity.TABLE]["day_ends"]
        for slot, record in enumerate(symbols.records):
            next_seq = int(readings.next_seq[slot])
            days, events = lookback_of(adapt_days)
            needed_seq = activity.needed_from(day_ends[slot], days, events)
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
                self._decoded[name] = (commit.number, _records_in(commit))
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


def _records_in(commit: Commit) -> dict[str, SymbolRecord]:
    if not commit.state:
        return {}
    if format_1.is_format_1(commit.state):
        return format_1.stored_records(commit.state)
    return stored_records(commit.state, commit.attachments)


def newest_states(store: Store) -> Iterator[Symbols]:
    """Every symbol's newest committed state, in a group for each partition."""
    partitions = Snapshots(store).all()
    by_holder: dict[str, list[str]] = {}
    for symbol, lived_on in store.placements.read().items():
        if holder := newest_holder(symbol, lived_on, partitions):
            by_holder.setdefault(holder, []).append(symbol)
    for holder, names in by_holder.items():
        symbols = partitions[holder].symbols
        assert symbols is not None
        yield symbols.select(names)


def _models_of(record: SymbolRecord) -> tuple[str, ...]:
    models = [served.model for served in record.models]
    models.append(record.models[-1].previous)
    if record.first_adapter:
        models.append(record.first_adapter.model)
    return tuple(dict.fromkeys(filter(None, models)))
