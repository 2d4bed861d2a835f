"""Counts what a partition drops, and keeps what it rejects with the message that brought it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import structlog
from numpy.typing import ArrayLike

from replay.market.books import Books
from replay.market.checks import EXPLANATIONS
from replay.market.sequencer import REASONS, REJECTED, REPEAT, Sequenced
from replay.wire.encoder import encode_json
from streamer import clock
from streamer.daemon.meter import Meter
from streamer.daemon.source import Rejected, SourceBatch
from streamer.store.partitions import topic_of
from streamer.store.rejects import RejectRow
from streamer.store.state import Provenance, Snapshot

log = structlog.get_logger(__name__)
DROP_REASONS = REASONS[REPEAT:REJECTED]  # rows that are only counted
REJECT_REASONS = (*REASONS[REJECTED:], "other_partition", "too_many_symbols")
_MOST_BYTES = 64 << 10  # of a rejected message


class Rejecter:
    """Counts a partition's rows by what became of them, and hands its rejects to the next commit.

    A held book may be rejected batches after it came, so its message is kept until then.
    """

    def __init__(
        self, partition: str, last: Snapshot, meter: Meter, store: Callable[[RejectRow], None]
    ) -> None:
        self.counts = Counter(last.header.counts)
        self.rejected_ns = last.header.rejected_ns
        self._messages = dict(last.messages)  # by origin
        self._place = topic_of(partition) or (None, None)
        self._meter = meter
        self._store = store

    def count(self, reason: str, rows: int) -> None:
        if rows:
            self.counts[reason] += rows
            self._meter.books[reason] += rows

    def reject(self, rejected: Rejected) -> None:
        reason, detail, (topic, partition, offset, value), symbol, messages = rejected
        self.count(reason, messages)
        if self.counts[reason].bit_count() == 1:  # the 1st, 2nd, 4th, ... of its kind
            where = {"topic": topic, "partition": partition, "offset": offset}
            log.warning("rejected", reason=reason, detail=detail, **where)
        value = value and value[:_MOST_BYTES]
        self.rejected_ns = clock.now_ns()
        self._store(
            RejectRow(self.rejected_ns, reason, detail, topic, partition, offset, value, symbol)
        )

    def reject_rows(
        self, rows: Books, reasons: Iterable[str], batch: SourceBatch, detail: str = ""
    ) -> None:
        """Reject each row for its reason. `detail` explains one that is not the engine's."""
        assert rows.origin is not None
        topic, number = self._place
        origins = rows.origin.tolist()
        messages = self._messages | _messages_of(batch, rows.origin)
        names = [rows.symbols[each] for each in rows.symbol_id.tolist()]
        for origin, name, event, reason in zip(
            origins, names, encode_json(rows), reasons, strict=False
        ):
            message = messages.get(origin) or Provenance(topic, number, origin)
            message = message._replace(value=message.value or event)
            self.reject(
                Rejected(reason, f"{name}: {detail or EXPLANATIONS[reason]}", message, name)
            )

    def account(self, sequenced: Sequenced, batch: SourceBatch) -> None:
        """Count the events and the rows that the engine dropped, and reject the faulty ones."""
        self.count("served", len(sequenced.events))
        reasons = sequenced.reasons
        if not len(reasons):
            return
        for number, rows in enumerate(np.bincount(reasons)[:REJECTED].tolist()):
            self.count(REASONS[number], rows)
        if (faulty := reasons >= REJECTED).any():
            names = [REASONS[number] for number in reasons[faulty].tolist()]
            self.reject_rows(sequenced.dropped[faulty], names, batch)

    def remember(self, origins: Sequence[int], batch: SourceBatch) -> None:
        """Keep the messages of those held books that came with this batch."""
        for origin, message in _messages_of(batch, origins).items():
            if len(message.value or b"") <= _MOST_BYTES:
                self._messages[origin] = message

    def keep(self, origins: Sequence[int]) -> dict[int, Provenance]:
        """Drop the messages of all books but those with these origins, and return the rest."""
        self._messages = {at: self._messages[at] for at in origins if at in self._messages}
        return dict(self._messages)


def _messages_of(batch: SourceBatch, origins: ArrayLike) -> dict[int, Provenance]:
    """The messages of those of these rows that came with the batch."""
    if batch.books.origin is None:
        return {}
    common = np.intersect1d(np.asarray(origins, np.int64), batch.books.origin)
    return {origin: batch.message_at(origin) for origin in common.tolist()}
