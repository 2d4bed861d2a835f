"""What the daemon asks of a source of books and trades: Kafka, files or an exchange.

A source owns the serving loop. For each partition that it is to read, it calls `Daemon.claim`, goes
on from `Partition.position`, hands every batch to `Partition.serve`, and calls `Daemon.tick`
between batches. The daemon calls back to send predictions and to checkpoint the source.
"""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec

from replay.market.books import Books
from streamer.engine import Step


class Position(msgspec.Struct, frozen=True):
    """How far a partition's source has been read. It is committed with what was served of it."""

    next_offset: int = -1  # the next message, or row of a replay; -1 for the log's first
    record_offset: int | None = None  # the last message, unless the log is known to have lost it
    record_ms: int = 0  # the broker's timestamp of that message
    extra: bytes = b""  # the source's own, such as the offsets of a trade topic
    input: str = ""  # the fingerprint of the files that are being replayed


class Message(NamedTuple):
    """Where a book or a trade came from, for the table of rejects."""

    topic: str | None
    partition: int | None
    offset: int  # of the message, or the row of a replay
    value: bytes | None = None  # None where the row had no message to itself


class Rejected(NamedTuple):
    """A message that was refused, and why."""

    reason: str
    detail: str
    message: Message
    symbol: str | None = None


class Update(NamedTuple):
    """A snapshot or an update that waits, since its symbol's book may lie on another partition."""

    symbol: str | None  # None if a lost message may have been any symbol's
    message: Message  # without a value if it was lost
    key: bytes | None = None


def _row(origin: int) -> Message:
    return Message(None, None, origin)


@dataclass(slots=True)
class Batch:
    """What a source has read of one partition."""

    books: Books  # books and trades in order of arrival, each with an `origin`
    rejects: Sequence[Rejected] = ()  # messages that could not be decoded
    message_at: Callable[[int], Message] = _row  # for an `origin` of this batch
    lost: bool = False  # messages of unknown symbols are missing before this batch
    arrived: float = field(default_factory=time.perf_counter)  # latency is measured from here
    updates: Sequence[Update] = ()  # each but a lost one has a row in `books` that stands in for it


class BookBuilding(Protocol):
    """The part of a source that builds one partition's books from updates."""

    def adopt(self, state: bytes, symbols: Collection[str]) -> None:
        """Take the symbols' books from the `Checkpoint.state` of their old partition."""

    def build(self, symbol: str, updates: Sequence[Update]) -> Batch:
        """Apply the updates that have waited."""


def _nothing() -> None:
    """Confirms at once, for a source that sends nothing."""


class Checkpoint(NamedTuple):
    """What a source adds to a commit, apart from its position."""

    state: bytes = b""  # comes back as `Partition.source_state`: books being built from updates
    waiting: Sequence[str] = ()  # symbols that have updates but no book yet
    # Returns once every prediction sent before the checkpoint is safe. The writer thread calls it.
    confirm: Callable[[], None] = _nothing


class Source(Protocol):
    """The calls that the daemon makes to its source."""

    def now_ns(self) -> int:
        """The clock of schedules and holds: the wall clock, or event time in a replay."""

    def reads(self, partition: str) -> bool:
        """Whether this process or one of its replicas is to serve the partition."""

    def send(self, partition: str, step: Step) -> None:
        """Publish the step's predictions."""

    def checkpoint(self, partition: str) -> Checkpoint:
        """The source's state as of the last batch that it served. Called between batches."""

    def forget(self, partition: str, symbols: Collection[str]) -> None:
        """Drop what the source keeps of these symbols, such as books being built."""
