"""One partition of the store, fed from its book topic and, if there is one, its trade topic."""

import time
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from typing import TypeVar

import msgspec
import numpy as np
import structlog
from numpy.typing import NDArray

from replay.market.books import Books, concat
from replay.wire.decoder import Decoded, Decoder, Held
from replay.wire.events import symbol_of
from replay.wire.ipc import ARROW_MAGIC
from replay.wire.rejects import MAX_SYMBOL_LENGTH
from streamer.daemon.meter import Meter
from streamer.daemon.partition import Partition
from streamer.daemon.source import Batch, Message, Position, Rejected, Update
from streamer.sources.kafka.client import TIMEOUT_SECONDS, Fetched, TopicPartition
from streamer.sources.kafka.cursor import Clients, Cursor

log = structlog.get_logger(__name__)
Offset = TypeVar("Offset", int, NDArray[np.int64])
_LIVE_MS = 1_000  # a book that is younger than this never waits for trades


class TradePosition(msgspec.Struct, array_like=True):
    """What a partition's position holds in `extra`, so that both are committed together."""

    topic: str
    position: Position


class Feed:
    """Decodes what has been fetched for a partition, and has the partition serve it.

    Books and trades are served as they arrive. In a backlog of two topics, one would run far ahead
    of the other, so there they are put in the order of Kafka's timestamps.
    """

    def __init__(
        self,
        partition: Partition,
        source: TopicPartition,
        clients: Clients,
        meter: Meter,
        zone: tzinfo,
    ) -> None:
        self.partition = partition
        must_hold = partition.intake.must_hold
        self.decoder = Decoder(partition.source_state, zone=zone, must_hold=must_hold)
        partition.intake.builder = self
        self.books = Cursor(source, msgspec.structs.replace(partition.position, extra=b""), clients)
        self.trades: Cursor | None = None
        self._clients = clients
        self._meter = meter
        self._zone = zone
        self._losses = 0
        self.books.seek()

    def read_trades(self, topic: str) -> Cursor:
        """Also read this topic. One that is new to the partition is read from the books' time."""
        position = Position(record_ms=self.books.position.record_ms)
        stored = stored_trades(self.partition.position)
        if stored and stored.topic == topic:
            position = stored.position
        self.trades = Cursor((topic, self.books.partition[1]), position, self._clients)
        self.trades.seek()
        return self.trades

    @property
    def cursors(self) -> list[Cursor]:
        return [self.books, self.trades] if self.trades else [self.books]

    def lag(self) -> int:
        """How many messages of the book topic have not been served."""
        if self.trades:
            self.trades.lag()  # by which it notes whether it has caught up
        return self.books.lag()

    def serve_next(self) -> bool:
        """Serve one batch. False if there is none, or none until more has been fetched."""
        batch = self._next_loss() or self._next_messages()
        if batch is None:
            return False
        extra = self.partition.position.extra
        if self.trades:
            extra = msgspec.msgpack.encode(
                TradePosition(self.trades.partition[0], self.trades.position)
            )
        self.partition.serve(batch, msgspec.structs.replace(self.books.position, extra=extra))
        return True

    def adopt(self, state: bytes, symbols: Collection[str]) -> None:
        """Take the books of symbols that have moved here."""
        self.decoder.adopt(state, symbols)

    def build(self, symbol: str, updates: Sequence[Update]) -> Batch:
        """Apply the updates that have waited for the symbol's book."""
        messages = [update.message for update in updates]
        values = [message.value for message in messages]
        built = self.decoder.build(symbol, values, [update.key for update in updates])
        rejects = [
            Rejected(reason, detail, messages[index], symbol)
            for index, reason, detail in built.rejects
        ]
        offsets = np.array([message.offset for message in messages])
        return Batch(replace(built.books, origin=offsets[built.books.origin]), rejects)

    def _next_loss(self) -> Batch | None:
        """Lost books end every symbol's run. Lost trades are only counted."""
        for cursor in self.cursors:
            if (loss := cursor.take_loss()) is None:
                continue
            topic, number = cursor.partition
            self._losses += 1
            if self._losses.bit_count() == 1 or self._losses < 10:  # compaction makes thousands
                where = {"topic": topic, "partition": number}
                log.error("offsets lost", **where, messages=loss.messages, detail=loss.detail)
            self._meter.count_lost(loss.messages or 1)
            first = Message(topic, number, loss.offset)
            rejects = [Rejected("offsets_lost", loss.detail, first)]
            if cursor is not self.books:
                return Batch(Books.empty(), rejects)
            self.decoder.lose()
            return Batch(Books.empty(), rejects, lost=True, updates=[Update(None, first)])
        return None

    def _next_messages(self) -> Batch | None:
        books, trades = self._take()
        if books is None and trades is None:
            return None
        parts = []
        rejects: list[Rejected] = []
        updates = []
        if books:
            decoded = _decode(self.decoder, self.books.partition, books, rejects)
            parts.append(decoded.books)
            updates = [_update(self.books.partition, books, held) for held in decoded.held]
        if trades and self.trades:
            decoded = _decode(Decoder(zone=self._zone), self.trades.partition, trades, rejects)
            parts.append(_only_trades(decoded.books, self.trades.partition, trades, rejects))
        rows = _in_order_of_arrival(parts, books, trades)
        arrived = max(cursor.fetched_at for cursor in self.cursors)
        message_at = partial(self._message_at, books, trades)
        return Batch(rows, rejects, message_at, arrived=arrived, updates=updates)

    def _take(self) -> tuple[Fetched | None, Fetched | None]:
        """Books and trades, as far as neither topic can still bring earlier ones."""
        if self.trades is None:
            return self.books.take(), None
        until_ms = self.books.known_until_ms()
        trades_until_ms = self.trades.known_until_ms()
        is_live = self.books.next_ms() > time.time() * 1000 - _LIVE_MS
        is_stuck = time.perf_counter() > self.trades.fetched_at + TIMEOUT_SECONDS
        if self.trades.queue or not (is_live or is_stuck):
            until_ms = min(until_ms, trades_until_ms)
        return self.books.take(until_ms), self.trades.take(until_ms)

    def _message_at(self, books: Fetched | None, trades: Fetched | None, origin: int) -> Message:
        if origin < 0 and self.trades:
            return _message(self.trades.partition, trades, _trade_origin(origin))
        return _message(self.books.partition, books, origin)


def stored_trades(position: Position) -> TradePosition | None:
    return msgspec.msgpack.decode(position.extra, type=TradePosition) if position.extra else None


def _decode(
    decoder: Decoder, source: TopicPartition, fetched: Fetched, rejects: list[Rejected]
) -> Decoded:
    """The rows, whose `origin` is still the index of their message. Adds to `rejects`."""
    decoded = decoder.decode(fetched.values, fetched.keys)
    for index, reason, detail in decoded.rejects:
        value = fetched.values[index]
        symbol = symbol_of(value, fetched.keys[index])
        message = Message(*source, fetched.offsets[index], value)
        rejects.append(Rejected(reason, detail, message, symbol and symbol[:MAX_SYMBOL_LENGTH]))
    return decoded


def _update(source: TopicPartition, fetched: Fetched, held: Held) -> Update:
    value = None if held.is_lost else fetched.values[held.origin]
    message = Message(*source, fetched.offsets[held.origin], value)
    return Update(held.symbol, message, fetched.keys[held.origin])


def _only_trades(
    rows: Books, source: TopicPartition, fetched: Fetched, rejects: list[Rejected]
) -> Books:
    assert rows.origin is not None
    for index in np.unique(rows.origin[~rows.is_trade]).tolist():
        message = _message(source, fetched, fetched.offsets[index])
        rejects.append(Rejected("bad_field", "the trade topic holds a book", message))
    return rows[rows.is_trade]


def _in_order_of_arrival(
    parts: list[Books], books: Fetched | None, trades: Fetched | None
) -> Books:
    """The rows of both topics as one batch, each with its offset as `origin`.

    At equal timestamps books go first, so that no forecast sees a trade from after its book.
    """
    sources = [fetched for fetched in (books, trades) if fetched]
    placed = []
    times = []
    for rows, fetched in zip(parts, sources, strict=True):
        offsets = _array(fetched.offsets)[rows.origin]
        placed.append(
            replace(rows, origin=_trade_origin(offsets) if fetched is trades else offsets)
        )
        if len(sources) > 1:
            times.append(np.maximum.accumulate(list(fetched.record_ms))[rows.origin])
    if len(sources) == 1:
        return placed[0]
    return concat(placed)[np.argsort(np.concatenate(times), kind="stable")]


def _trade_origin(offset: Offset) -> Offset:
    """An offset of the trade topic as an `origin`, and back. Negative, unlike a book's."""
    return -2 - offset


def _message(source: TopicPartition, fetched: Fetched | None, offset: int) -> Message:
    """An Arrow message holds many rows, so its bytes are not given as those of one."""
    value = None
    if fetched and fetched.offsets[0] <= offset <= fetched.offsets[-1]:
        value = fetched.values[bisect_left(fetched.offsets, offset)]
    return Message(*source, offset, None if value and value.startswith(ARROW_MAGIC) else value)


def _array(offsets: Sequence[int]) -> NDArray[np.int64]:
    if isinstance(offsets, range):
        return np.arange(offsets.start, offsets.stop)
    return np.array(offsets, np.int64)
