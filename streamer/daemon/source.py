"""What the daemon asks of a source of books and trades: Kafka, files or an exchange.

A source owns the serving loop. For each partition that it is to read, it calls `Daemon.claim`, goes
on from `Partition.position`, hands every batch to `Partition.serve`, and calls `Daemon.tick`
between batches. The daemon calls back to send predictions and to checkpoint the source.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from replay.market.books import Books
from streamer import clock
from streamer.engine import Step
from streamer.store.state import Provenance

_NUMBERED_ROW = partial(Provenance, None, None)  # of a source without topics


class Rejected(NamedTuple):
    """A message that was refused, and why."""

    reason: str
    detail: str
    message: Provenance
    symbol: str | None = None
    messages: int = 1  # more for a loss, which is reported once for all the messages in it


@dataclass(slots=True)
class SourceBatch:
    """What a source has read of one partition."""

    books: Books  # books and trades in order of arrival, each with an `origin`
    rejects: Sequence[Rejected] = ()  # messages that could not be decoded
    message_at: Callable[[int], Provenance] = _NUMBERED_ROW  # by `origin`
    lost: bool = False  # messages of unknown symbols are missing before this batch
    arrived: float = field(default_factory=clock.monotonic)  # latency is measured from here


class Checkpoint(NamedTuple):
    """What a source adds to a commit, apart from its position."""

    state: bytes = b""  # comes back as `Partition.source_state`: books being built from updates
    waiting: Sequence[str] = ()  # symbols that have updates but no book yet
    # Returns once every prediction sent before the checkpoint is safe. The writer thread calls it.
    confirm: Callable[[], None] = lambda: None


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

    def set_books(self, partition: str, symbols: Collection[str], state: bytes) -> None:
        """Replace these symbols' built books by those in a `Checkpoint.state`, or by none."""
