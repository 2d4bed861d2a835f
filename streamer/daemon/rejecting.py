"""Counts what a partition drops, and keeps what it rejects with the message that brought it."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import structlog
from numpy.typing import ArrayLike, NDArray

from replay.market.books import Books
from replay.market.checks import EXPLANATIONS
from replay.market.sequencer import REASONS, REJECTED, REPEAT, Sequenced
from replay.wire.encoder import encode_json
from streamer.daemon.meter import Meter
from streamer.daemon.source import Batch, Message, Rejected
from streamer.daemon.state import Snapshot
from streamer.store.partitions import topic_of
from streamer.store.rejects import Reject

log = structlog.get_logger(__name__)
DROP_REASONS = (*REASONS[REPEAT:REJECTED], "already_stored")  # rows that are only counted
REJECT_REASONS = (*REASONS[REJECTED:], "other_partition", "too_many_symbols")
_MOST_BYTES = 64 << 10  # of a rejected message
_MOST_MESSAGES = 64  # of rows that wait; a row without one is kept as a JSON event


class Rejecter:
    """A row may be rejected batches after it came, so the messages of waiting rows are kept."""

    def __init__(
        self, partition: str, last: Snapshot, meter: Meter, store: Callable[[Reject], None]
    ) -> None:
        self.counts = Counter(last.header.counts)
        self.rejected_ns = last.header.rejected_ns
        self._messages = dict(last.messages)  # by origin
        self.batch: Batch | None = None  # while it is being served
        self._place = topic_of(partition) or (None, None)
        self._meter = meter
        self._store = store

    def count(self, reason: str, rows: int) -> None:
        if rows:
            self.counts[reason] += rows
            self._meter.count_books(reason, rows)

    def reject(self, rejected: Rejected) -> None:
        reason, detail, (topic, partition, offset, value), symbol = rejected
        self.count(reason, 1)
        if self.counts[reason].bit_count() == 1:  # the 1st, 2nd, 4th, ... of its kind
            where = {"topic": topic, "partition": partition, "offset": offset}
            log.warning("rejected", reason=reason, detail=detail, **where)
        value = value and value[:_MOST_BYTES]
        self.rejected_ns = time.time_ns()
        self._store(
            Reject(self.rejected_ns, reason, detail, topic, partition, offset, value, symbol)
        )

    def reject_rows(self, rows: Books, reasons: Iterable[str], detail: str = "") -> None:
        """Reject each row for its reason. `detail` explains one that is not the engine's."""
        assert rows.origin is not None
        topic, number = self._place
        origins = rows.origin.tolist()
        messages = self._messages | self._in_hand(rows.origin)
        names = [rows.symbols[each] for each in rows.symbol_id.tolist()]
        for origin, name, event, reason in zip(
            origins, names, encode_json(rows), reasons, strict=False
        ):
            message = messages.get(origin) or Message(topic, number, origin)
            message = message._replace(value=message.value or event)
            self.reject(
                Rejected(reason, f"{name}: {detail or EXPLANATIONS[reason]}", message, name)
            )

    def account(self, sequenced: Sequenced) -> None:
        """Count the rows that the engine dropped, and reject the faulty ones."""
        reasons = sequenced.reasons
        for number, rows in enumerate(np.bincount(reasons)[:REJECTED].tolist()):
            self.count(REASONS[number], rows)
        if (faulty := reasons >= REJECTED).any():
            names = [REASONS[number] for number in reasons[faulty].tolist()]
            self.reject_rows(sequenced.dropped[faulty], names)

    def remember(self, origins: ArrayLike) -> None:
        """Keep the messages of those of these rows that came with the batch in hand."""
        new = self._in_hand(origins, _MOST_MESSAGES)
        small = {at: each for at, each in new.items() if len(each.value or b"") <= _MOST_BYTES}
        self._messages = dict(list((self._messages | small).items())[-_MOST_MESSAGES:])

    def keep(self, *waiting: Sequence[int] | NDArray[np.int64] | None) -> dict[int, Message]:
        """Drop the messages of all rows but those with these origins, and return the rest."""
        if self._messages:
            origins = {int(at) for each in waiting if each is not None for at in each}
            self._messages = {at: each for at, each in self._messages.items() if at in origins}
        return dict(self._messages)

    def _in_hand(self, origins: ArrayLike, most: int | None = None) -> dict[int, Message]:
        if self.batch is None or self.batch.books.origin is None:
            return {}
        common = np.intersect1d(np.asarray(origins, np.int64), self.batch.books.origin)
        return {origin: self.batch.message_at(origin) for origin in common[:most].tolist()}
