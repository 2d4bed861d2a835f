"""What a partition commits, and its form in the store.

Every field has a name and a default, so a commit from before a field existed still loads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import safetensors.numpy
from numpy.typing import NDArray

from adapters.model import Span
from replay.market.books import OPTIONAL, Books
from streamer import clock
from streamer.engine import States
from streamer.engine.states import copy_fields
from streamer.errors import StreamerError
from streamer.settings.daemon import MAX_DAYS
from streamer.store.marker import FORMAT
from streamer.store.requests import Verdict

HEARTBEAT_SECONDS = 20.0  # an idle partition commits this often, to show that its owner lives
AMENDED = "amended"  # the attachment with records that are newer than the commit's state
_CODEC = "lz4"
_PIECE = 100  # symbols encoded at a time, which bounds memory and how long serving waits its turn

ACTIVITY = np.dtype(  # a table of the engine's state; see `streamer.daemon.activity`
    [
        ("arrived_ns", np.int64),  # the daemon's clock at the symbol's last row
        ("has_arrived", np.bool_),  # it has had a row since the last commit
        ("heard_seq", np.int64),  # its next `seq` when it was last heard
        ("heard_ns", np.int64),  # the time of its last book then
        ("market", np.int64),  # its place in the policy's markets, from 1; 0 if it has none
        ("listened_seconds", np.float64),  # what its market's counter showed then
        ("dropped", np.int64),  # how many of its books have been dropped
        ("drop_reason", np.int64),  # why the last was, unless it has been heard since
        ("first_drop_seconds", np.float64),  # its market's counter at the first of those drops
        ("last_drop_seconds", np.float64),
        ("timed_seq", np.int64),  # its next `seq` when its delay was last measured
        ("delay_seconds", np.float64),  # from the stamp of its newest event then, to its arrival
        ("late_readings", np.int64),  # how many such measurements in a row were late
        ("day", np.int64),
        ("day_ends", np.int64, MAX_DAYS + 2),  # the `seq` that each day reached, newest last
    ],
    align=True,
)


class Position(msgspec.Struct, frozen=True):
    """How far a partition's source has been read. It is committed with what was served of it."""

    next_offset: int = -1  # the next message, or row of a replay; -1 for the log's first
    record_offset: int | None = None  # the last message, unless the log is known to have lost it
    record_ms: int = 0  # the broker's timestamp of that message
    extra: bytes = b""  # the source's own, such as the offsets of a trade topic
    input: str = ""  # the fingerprint of the files that are being replayed


class Provenance(NamedTuple):
    """Where a book or a trade came from, for the table of rejects."""

    topic: str | None
    partition: int | None
    offset: int  # of the message, or the row of a replay
    value: bytes | None = None  # None where the row had no message to itself


class Undecoded(NamedTuple):
    """A message that lies before the partition's position, and has yet to be served."""

    offset: int
    key: bytes | None
    value: bytes | None


class Unserved(NamedTuple):
    """The first rows of a symbol that a blocked partition holds back until its move is settled."""

    first_ms: int  # Kafka's timestamp of the first
    earliest_ns: int
    latest_ns: int  # of the books, if there are any
    books: int


class Blocked(msgspec.Struct, frozen=True):
    """What a partition has in hand while it waits for a decision on some symbol."""

    symbol: str  # the first that must wait
    symbols: dict[str, Unserved]  # its own too
    until_ms: int  # Kafka's timestamp of the last message in hand
    is_newest: bool  # no backlog lies behind them


class ServedModel(msgspec.Struct, frozen=True):
    """A model that serves a symbol, or did."""

    model: str
    since_seq: int
    since_ns: int  # by the daemon's clock
    outcome: str = ""  # of the verdict that put it there, if one did
    decided_ns: int = 0
    previous: str = ""  # the model that serves until `since_seq`


class Attempts(msgspec.Struct, frozen=True):
    """When a symbol was last adapted, and when automation may try again."""

    attempted_seq: int = 0  # its number of events at the last adaptation
    regime_seq: int = 0  # where the latest drift began
    retry_seq: int = 0  # with this many events it adapts ahead of the schedule; 0 for never
    drifted_ns: int = 0
    held_until_ns: int = 0  # after a rollback, automation leaves it alone until then


class SymbolRecord(msgspec.Struct, frozen=True):
    """What the daemon knows of a symbol, beside its state in the engine."""

    name: str
    models: tuple[ServedModel, ...]  # the last serves, and a rollback returns to the one before
    attempts: Attempts = Attempts()
    epoch: str = ""  # with the store's id, this makes the `stream` of its predictions
    first_seq: int = 0  # earlier events are those of a symbol of this name that was forgotten
    moves: int = 0  # how often it had changed partition when it came here
    arrived_seq: int = 0  # its first event on this partition
    first_adapter: ServedModel | None = None  # on the present base; kept for the report
    retired: dict[str, str] = {}  # by earlier base: the adapter that served until it was replaced
    excluded: tuple[Span, ...] = ()  # the exclusions that its recent scores are free of
    verdict: Verdict | None = None
    forgotten: bool = False  # only its next `seq` is left
    departed: bool = False  # it has moved away, so this is its last state here

    @property
    def model(self) -> str:
        return self.models[-1].model

    @property
    def held_until_ns(self) -> int:
        return self.attempts.held_until_ns


class PartitionHeader(msgspec.Struct):
    """The part of a partition's state that belongs to no symbol."""

    base: str
    position: Position = Position()
    epoch: str = ""  # changes whenever messages are lost
    clock_ns: int = 0  # the daemon's clock, from which a replay goes on
    fired_ns: int | None = None  # the schedule has been served up to here
    counts: dict[str, int] = {}  # of rows that were served or dropped, and of rejects, by reason
    listened_seconds: dict[int, float] = {}  # by market; see `Activity`
    waiting: Sequence[str] = ()  # symbols that have updates but no book yet
    lag: int | None = None  # messages not yet read
    behind_seconds: float = 0.0
    caught_up_ns: int = 0  # when the lag was last seen to be zero
    blocked: Blocked | None = None
    rejected_ns: int = 0  # when the newest reject came
    connected: bool = False
    owner: str = ""  # host and process id; empty after a clean release
    taken_from: tuple[str, int] | None = None  # an owner that did not let go, and its last commit
    written_ns: int = 0
    heartbeat_seconds: float = HEARTBEAT_SECONDS

    def taken_over(self, owner: str, commit_seconds: float) -> "PartitionHeader":
        """The header with which a new owner begins."""
        is_taken = self.owner not in ("", owner)
        return msgspec.structs.replace(
            self,
            owner=owner,
            taken_from=(self.owner, self.written_ns) if is_taken else None,
            lag=None,
            heartbeat_seconds=max(HEARTBEAT_SECONDS, commit_seconds),
        )

    def is_live(self) -> bool:
        """True if the partition has an owner that has committed lately."""
        age_seconds = (clock.now_ns() - self.written_ns) / 1e9
        return bool(self.owner) and age_seconds < 3 * self.heartbeat_seconds

    def has_caught_up(self) -> bool:
        """True if the partition has lately been read to its end."""
        return (clock.now_ns() - self.caught_up_ns) / 1e9 < 3 * self.heartbeat_seconds


@dataclass(frozen=True)
class Symbols:
    """The records and engine states of some symbols, in the same order."""

    records: Sequence[SymbolRecord]
    states: States

    def activity(self) -> NDArray[np.void]:
        """(symbols,) ACTIVITY. A field that was not saved is zero."""
        rows = np.zeros(len(self.records), ACTIVITY)
        copy_fields(rows, self.states["activity"])
        return rows

    def select(self, names: Sequence[str]) -> "Symbols":
        by_name = {record.name: record for record in self.records}
        return Symbols([by_name[name] for name in names], self.states.select(names))

    @staticmethod
    def join(groups: Sequence["Symbols"]) -> "Symbols":
        if len(groups) == 1:
            return groups[0]  # the states of thousands of symbols are too large to copy needlessly
        records = [record for group in groups for record in group.records]
        return Symbols(records, States.join([group.states for group in groups]))

    def to_bytes(self) -> bytes:
        pieces = []
        for start in range(0, len(self.records), _PIECE):
            content = self.states.select(self.states.symbols[start : start + _PIECE]).to_bytes()
            pieces.append((pa.compress(content, _CODEC, asbytes=True), len(content)))
        return msgspec.msgpack.encode(_StoredSymbols(self.records, pieces))

    @staticmethod
    def from_bytes(content: bytes) -> "Symbols":
        stored = msgspec.msgpack.decode(content, type=_StoredSymbols)
        pieces = (pa.decompress(*piece, _CODEC, asbytes=True) for piece in stored.states)
        return Symbols(stored.records, States.join([States.from_bytes(each) for each in pieces]))


@dataclass(frozen=True)
class Snapshot:
    """All that the next owner needs to go on with a partition.

    Only the symbols that changed lately are in the commit itself. The others lie in attachments,
    which are written once and cost later commits nothing.
    """

    header: PartitionHeader
    recent: Symbols | None = None
    quiet: Mapping[str, Symbols] = field(default_factory=dict)  # by attachment, oldest first
    amended: Mapping[str, SymbolRecord] = field(default_factory=dict)  # these override the rest
    source_state: bytes = b""
    undecoded: Sequence[Undecoded] = ()
    deferred: Books = field(default_factory=Books.empty)  # the unserved rest of the last batch
    messages: Mapping[int, Provenance] = field(default_factory=dict)  # of held books, by origin

    def symbols(self) -> Symbols | None:
        """The newest state of every symbol, wherever it lies."""
        groups = [*self.quiet.values(), *([self.recent] if self.recent else [])]
        seen: set[str] = set()
        newest = []
        for group in reversed(groups):
            names = [record.name for record in group.records if record.name not in seen]
            seen.update(names)
            if names:
                newest.append(group if len(names) == len(group.records) else group.select(names))
        if not newest:
            return None
        symbols = Symbols.join(newest[::-1])
        records = [self.amended.get(record.name, record) for record in symbols.records]
        return Symbols(records, symbols.states)

    def to_bytes(self, attachments: Sequence[str]) -> bytes:
        """The commit's own state. `attachments` names those that hold the rest, oldest first."""
        stored = _StoredSnapshot(
            version=FORMAT,
            header=self.header,
            recent=self.recent.to_bytes() if self.recent else b"",
            attachments=attachments,
            source_state=self.source_state,
            undecoded=self.undecoded,
            deferred=StoredRows.of(self.deferred),
            messages=dict(self.messages),
        )
        return msgspec.msgpack.encode(stored)

    @staticmethod
    def from_bytes(content: bytes, attachments: Mapping[str, bytes]) -> "Snapshot":
        stored = msgspec.msgpack.decode(content, type=_StoredSnapshot)
        if stored.version > FORMAT:
            raise StreamerError(
                f"a commit has format {stored.version}, which needs a newer lob-streamer"
            )
        return Snapshot(
            header=stored.header,
            recent=Symbols.from_bytes(stored.recent) if stored.recent else None,
            quiet={name: Symbols.from_bytes(attachments[name]) for name in stored.attachments},
            amended=_amended(attachments),
            source_state=stored.source_state,
            undecoded=stored.undecoded,
            deferred=stored.deferred.books() if stored.deferred else Books.empty(),
            messages=stored.messages,
        )


def stored_records(content: bytes, attachments: Mapping[str, bytes]) -> dict[str, SymbolRecord]:
    """The newest record of each symbol in a commit, without the cost of their engine states."""
    stored = msgspec.msgpack.decode(content, type=_StoredSnapshot)
    groups = filter(None, [*(attachments[name] for name in stored.attachments), stored.recent])
    return {
        record.name: record
        for group in groups
        for record in msgspec.msgpack.decode(group, type=_StoredRecords).records
    } | _amended(attachments)


def _amended(attachments: Mapping[str, bytes]) -> dict[str, SymbolRecord]:
    if AMENDED not in attachments:
        return {}
    return msgspec.msgpack.decode(attachments[AMENDED], type=dict[str, SymbolRecord])


class _StoredRecords(msgspec.Struct):
    records: Sequence[SymbolRecord]


class _StoredSymbols(_StoredRecords):
    states: list[tuple[bytes, int]]  # compressed pieces, each with its size before


class StoredRows(msgspec.Struct):
    """A batch of rows within a commit."""

    symbols: list[str]
    priced: bool
    columns: bytes  # safetensors

    @staticmethod
    def of(books: Books) -> "StoredRows | None":
        if not len(books):
            return None
        used, symbol_id = np.unique(books.symbol_id, return_inverse=True)
        columns = {"symbol_id": symbol_id.astype(np.int32)}
        for name in ("ts_ns", "levels", *OPTIONAL):
            if (column := getattr(books, name)) is not None:
                columns[name] = np.ascontiguousarray(column)
        symbols = [books.symbols[number] for number in used]
        return StoredRows(symbols, books.priced, safetensors.numpy.save(columns))

    def books(self) -> Books:
        columns = safetensors.numpy.load(self.columns)
        writable = {name: column.copy() for name, column in columns.items()}
        return Books(self.symbols, priced=self.priced, **writable)


class _StoredSnapshot(msgspec.Struct, kw_only=True):
    version: int
    header: PartitionHeader
    recent: bytes = b""
    attachments: Sequence[str] = ()
    source_state: bytes = b""
    undecoded: Sequence[Undecoded] = ()
    deferred: StoredRows | None = None
    messages: dict[int, Provenance] = {}
