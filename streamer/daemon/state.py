"""All that a partition needs to go on, as it lies in a commit."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from adapters.model import Span
from replay.market.books import OPTIONAL, Books
from replay.market.sequencer import NEXT_SEQ
from streamer.store.commits import Commits
from streamer.store.requests import Verdict
from streamer.store.store import Store

_HELD = "held."


class Served(msgspec.Struct, frozen=True):
    model: str
    since_seq: int
    since_ns: int  # by the daemon's clock
    outcome: str = ""  # of the verdict that put it there, if one did
    decided_ns: int = 0


class Symbol(msgspec.Struct, frozen=True):
    name: str
    homes: tuple[
        tuple[str, int], ...
    ]  # each partition that it has lived on, with its first `seq` there
    models: tuple[Served, ...]  # the last serves, and a rollback returns to the one before
    predicted_by: str = ""  # the model of the latest prediction, if that was before the latest swap
    attempted_seq: int = 0  # its number of events at the last adaptation
    regime_seq: int = 0  # where the latest drift began
    retry_seq: int = (
        0  # with this many events it adapts without waiting for the schedule; 0 for never
    )
    drifted_ns: int = 0
    held_until_ns: int = 0  # after a rollback, automation leaves it alone until then
    excluded: tuple[Span, ...] = ()  # what its recent scores are free of
    verdict: Verdict | None = None


class State(msgspec.Struct):
    base: str
    fired_ns: int | None = None  # the schedule has been served up to here
    next_offset: int = -1  # the next message, or row of the replay; -1 for the topic's first
    symbols: list[Symbol] = []  # by slot
    counts: dict[str, int] = {}  # of books by fate, and of messages by the reason for refusing them
    held_messages: dict[int, bytes] = {}  # by offset
    builder: bytes = b""
    waiting: list[str] = []  # symbols without a book
    input: str = ""  # what is being replayed
    floors: dict[str, int] = {}  # each symbol's last time in the store when that replay began
    record_ms: int = 0  # Kafka's timestamp of the last message
    record_offset: int | None = (
        None  # that message's offset, unless the log has been found to have lost it
    )
    clock_ns: int = 0  # a replay's clock
    lag: int | None = None  # messages not yet read
    behind_seconds: float = 0.0
    owner: str = ""  # the process that serves it, as host and process id
    written_ns: int = 0


@dataclass(frozen=True)
class Snapshot:
    state: State
    arrays: dict[str, NDArray[Any]]  # (slots, ...)
    held: Books = field(default_factory=Books.empty)

    @cached_property
    def slots(self) -> dict[str, int]:
        return {symbol.name: slot for slot, symbol in enumerate(self.state.symbols)}

    def next_seq(self, slot: int) -> int:
        return int(self.arrays["clock"][slot, NEXT_SEQ])

    def to_bytes(self) -> bytes:
        columns = {
            name: getattr(self.held, name) for name in ("symbol_id", "ts_ns", "levels", *OPTIONAL)
        }
        held = {
            _HELD + name: np.ascontiguousarray(column)
            for name, column in columns.items()
            if column is not None
        }
        return msgspec.msgpack.encode(
            (self.state, self.held.priced, safetensors.numpy.save(self.arrays | held))
        )

    @staticmethod
    def from_bytes(content: bytes) -> "Snapshot":
        state, priced, tensors = msgspec.msgpack.decode(content, type=tuple[State, bool, bytes])
        arrays = safetensors.numpy.load(tensors)
        held = {
            name.removeprefix(_HELD): arrays.pop(name).copy()
            for name in list(arrays)
            if name.startswith(_HELD)
        }
        return Snapshot(
            state, arrays, Books([symbol.name for symbol in state.symbols], priced=priced, **held)
        )


class Snapshots:
    """The latest commits of any partitions, each read once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._read: dict[str, tuple[int, Snapshot | None]] = {}

    def of(self, partition: str) -> Snapshot | None:
        commits = Commits(self._store, partition)
        number, snapshot = self._read.get(partition, (0, None))
        if number != commits.latest_number():
            number, commit = commits.latest()
            snapshot = Snapshot.from_bytes(commit.state) if commit.state else None
            self._read[partition] = number, snapshot
        return snapshot

    def all(self, own: dict[str, Snapshot] | None = None) -> dict[str, Snapshot]:
        """Every partition of the store. Those in `own` are taken from there."""
        own = own or {}
        stored = {name: self.of(name) for name in self._store.partitions() if name not in own}
        return {name: snapshot for name, snapshot in stored.items() if snapshot} | own


def current_homes(snapshots: dict[str, Snapshot]) -> dict[str, tuple[str, int]]:
    """Each symbol's partition and slot. A partition that a symbol has left keeps its state as it was then."""
    places = [
        (len(symbol.homes), symbol.name, partition, slot)
        for partition, snapshot in snapshots.items()
        for slot, symbol in enumerate(snapshot.state.symbols)
    ]
    return {name: (partition, slot) for _, name, partition, slot in sorted(places)}
