"""Turns one partition's fetched messages into batches of rows, and has the partition serve them.

`Feed.serve_next` takes a batch the whole way. Most of the rest is for two rare cases: trades on a
topic of their own, and a symbol that must wait because it has lived on another partition.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
import structlog
from numpy.typing import NDArray

from replay.market.books import Books, concat
from replay.market.sides import SideCheck
from replay.wire.decoder import Decoder, Parsed
from replay.wire.events import symbol_of
from replay.wire.ipc import ARROW_MAGIC
from replay.wire.rejects import MAX_SYMBOL_LENGTH
from streamer import clock
from streamer.daemon.meter import Meter
from streamer.daemon.partition import BEHIND_SECONDS, Partition
from streamer.daemon.source import Rejected, SourceBatch
from streamer.sources.kafka.client import TIMEOUT_SECONDS, Fetched, TopicPartition
from streamer.sources.kafka.cursor import Clients, Cursor
from streamer.store.state import Position, Provenance

log = structlog.get_logger(__name__)
Offset = TypeVar("Offset", int, NDArray[np.int64])
_LIVE_MS = 1_000  # a book that is younger than this never waits for trades
_LOOK_SECONDS = 1.0  # between looks at what a blocked partition has fetched meanwhile
_LOOKED_ROWS = 65_536  # of each topic; the symbols among them are decided on together


class TradePosition(msgspec.Struct, array_like=True):
    """What a partition's position holds in `extra`, so that both are committed together."""

    topic: str
    position: Position


class _Read(NamedTuple):
    """Consecutive messages of one topic, parsed. That has changed no book yet."""

    cursor: Cursor
    fetched: Fetched
    parsed: Parsed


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
        self.decoder = Decoder(partition.source_state, zone=zone)
        self.books = Cursor(source, msgspec.structs.replace(partition.position, extra=b""), clients)
        self.trades: Cursor | None = None
        self._clients = clients
        self._meter = meter
        self._zone = zone
        self._losses = 0
        self._sides: SideCheck | None = None  # from the first trade on
        self._looked_at = -np.inf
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

    @property
    def is_drained(self) -> bool:
        return not (self.partition.undecoded or any(cursor.queue for cursor in self.cursors))

    def serve_next(self) -> bool:
        """Serve one batch. False if there is none, or none until more has been fetched."""
        batch = self._next_loss() or self._next_messages()
        if batch is None:
            return False
        extra = self.partition.position.extra
        if self.trades:
            trades = TradePosition(self.trades.partition[0], self.trades.position)
            extra = msgspec.msgpack.encode(trades)
        self.partition.serve(batch, msgspec.structs.replace(self.books.position, extra=extra))
        self._check_sides(batch.books)
        return True

    def _next_messages(self) -> SourceBatch | None:
        newcomers = self.partition.newcomers
        if newcomers.is_waiting and clock.monotonic() < self._looked_at + _LOOK_SECONDS:
            return None

        # 1. Parse the next messages, as far as none of them has to wait.
        reads = self._read(self._peek())
        if not all(newcomers.knows(read.parsed.symbols) for read in reads):
            reads = self._before_first_to_wait(reads)
        if not reads:
            return None

        # 2. Move past them, and build their books.
        rejects: list[Rejected] = []
        parts = [self._take(read, rejects) for read in reads]
        if len(reads) == 1:
            rows = self._with_offsets(reads[0], parts[0])
        else:
            rows, _, _ = self._in_order_of_arrival(reads, parts)
        arrived = max(cursor.fetched_at for cursor in self.cursors)
        return SourceBatch(rows, rejects, partial(self._message_at, reads), arrived=arrived)

    def _check_sides(self, rows: Books) -> None:
        """Warn of a symbol whose trades bear the maker's side. Only served symbols take room."""
        if self._sides is None and rows.trade is not None:
            self._sides = SideCheck()
        if self._sides and self.partition.newcomers.knows(rows.symbols):
            for sentence in self._sides.warnings(rows):
                log.warning(sentence)

    def _next_loss(self) -> SourceBatch | None:
        """Lost books end every symbol's run. Lost trades are only counted."""
        for cursor in () if self.partition.undecoded else self.cursors:
            if (loss := cursor.take_loss()) is None:
                continue
            topic, number = cursor.partition
            self._losses += 1
            if self._losses.bit_count() == 1 or self._losses < 10:  # compaction makes thousands
                where = {"topic": topic, "partition": number}
                log.error("offsets lost", **where, messages=loss.messages, detail=loss.detail)
            self._meter.lost_messages += loss.messages or 1
            first = Provenance(topic, number, loss.offset)
            rejects = [Rejected("offsets_lost", loss.detail, first, messages=loss.messages or 1)]
            if cursor is not self.books:
                return SourceBatch(Books.empty(), rejects)
            self.decoder.lose()
            return SourceBatch(Books.empty(), rejects, lost=True)
        return None

    def _peek(self) -> list[tuple[Cursor, Fetched]]:
        """The next messages of each topic, up to a time before which neither has any more."""
        if undecoded := self.partition.undecoded:
            offsets, keys, values = zip(*undecoded, strict=True)
            record_ms = [self.books.position.record_ms] * len(offsets)
            return [(self.books, Fetched(offsets, keys, values, record_ms))]
        if self.trades is None:
            return [(self.books, self.books.peek())]
        until_ms = self.books.known_until_ms()
        is_live = self.books.next_ms() > clock.now_ns() // 10**6 - _LIVE_MS
        is_stuck = clock.monotonic() > self.trades.fetched_at + TIMEOUT_SECONDS
        if self.trades.queue or not (is_live or is_stuck):
            until_ms = min(until_ms, self.trades.known_until_ms())
        return [(cursor, cursor.peek(until_ms)) for cursor in self.cursors]

    def _read(self, messages: Sequence[tuple[Cursor, Fetched]]) -> list[_Read]:
        return [
            _Read(cursor, fetched, self.decoder.parse(fetched.values, fetched.keys))
            for cursor, fetched in messages
            if fetched.offsets
        ]

    def _before_first_to_wait(self, reads: list[_Read]) -> list[_Read]:
        """The messages before the first that must wait. If there are none, block the partition."""
        newcomers = self.partition.newcomers
        if not any(newcomers.must_wait(name) for read in reads for name in read.parsed.symbols):
            return reads
        rows, written_ms, places = self._in_order_of_arrival(reads)
        first = newcomers.first_to_wait(rows, written_ms)
        if first is None:
            return reads
        earlier = []
        for number, (cursor, fetched, _) in enumerate(reads):
            later = places[first:, 1][places[first:, 0] == number]
            earlier.append((cursor, fetched.part(0, int(later.min(initial=len(fetched.offsets))))))
        if ready := self._read(earlier):
            return ready
        self._block(reads)
        return []

    def _block(self, reads: list[_Read]) -> None:
        """Show the partition all that has been fetched, so that its symbols wait only once."""
        if not self.partition.undecoded:
            reads = [read for cursor in self.cursors for read in self._look_ahead(cursor)]
        rows, written_ms, _ = self._in_order_of_arrival(reads)
        is_recent = written_ms.max() > clock.now_ns() // 10**6 - 1000 * BEHIND_SECONDS
        self.partition.block(rows, written_ms, bool(is_recent or self.books.has_fetched_all()))
        self._looked_at = clock.monotonic()

    def _look_ahead(self, cursor: Cursor) -> list[_Read]:
        reads = []
        rows = 0
        for fetched in cursor.queue:
            if isinstance(fetched, Fetched) and rows < _LOOKED_ROWS:
                reads += self._read([(cursor, fetched)])
                rows += len(reads[-1].parsed.rows)
        return reads

    def _take(self, read: _Read, rejects: list[Rejected]) -> Books:
        """Move past the messages, and build their books. Adds to `rejects`."""
        cursor, fetched, parsed = read
        if self.partition.undecoded:
            self.partition.undecoded = self.partition.undecoded[len(fetched.offsets) :]
        else:
            cursor.take(fetched)
        is_trades = cursor is self.trades
        decoded = (Decoder(zone=self._zone) if is_trades else self.decoder).apply(parsed)
        rows = decoded.books
        for index, reason, detail in decoded.rejects:
            value = fetched.values[index]
            symbol = symbol_of(value, fetched.keys[index])
            message = Provenance(*cursor.partition, fetched.offsets[index], value)
            rejects.append(Rejected(reason, detail, message, symbol and symbol[:MAX_SYMBOL_LENGTH]))
        if not is_trades:
            return rows
        assert rows.origin is not None
        for index in np.unique(rows.origin[~rows.is_trade]).tolist():
            message = self._message_at([read], _trade_origin(fetched.offsets[index]))
            rejects.append(Rejected("bad_field", "the trade topic holds a book", message))
        return rows[rows.is_trade]

    def _with_offsets(self, read: _Read, rows: Books) -> Books:
        """The rows with their offset as `origin`, in place of the index of their message."""
        assert rows.origin is not None
        offsets = read.fetched.offsets
        own = offsets[0] + rows.origin if type(offsets) is range else np.array(offsets)[rows.origin]
        return replace(rows, origin=_trade_origin(own) if read.cursor is self.trades else own)

    def _in_order_of_arrival(
        self, reads: Sequence[_Read], parts: Sequence[Books] = ()
    ) -> tuple[Books, NDArray[np.int64], NDArray[np.int64]]:
        """The rows of all reads, or these `parts` of them, in the order of Kafka's timestamps.

        With them come those timestamps, and (rows, 2) the number of each row's read and message.
        At equal timestamps books go first, so that no forecast sees a trade from after its book.
        """
        parts = parts or [read.parsed.rows for read in reads]
        times = []
        places = []
        for number, (read, rows) in enumerate(zip(reads, parts, strict=True)):
            assert rows.origin is not None
            times.append(np.maximum.accumulate(list(read.fetched.record_ms))[rows.origin])
            places.append(np.column_stack([np.full(len(rows), number), rows.origin]))
        written_ms = np.concatenate(times)
        order = np.argsort(written_ms, kind="stable")
        rows = concat(list(map(self._with_offsets, reads, parts)))
        return rows[order], written_ms[order], np.concatenate(places)[order]

    def _message_at(self, reads: Sequence[_Read], origin: int) -> Provenance:
        """The message of a row. An Arrow message holds many rows, so its bytes are left out."""
        cursor = self.trades if origin < 0 and self.trades else self.books
        offset = origin if origin >= 0 else _trade_origin(origin)
        value = None
        for fetched in (read.fetched for read in reads if read.cursor is cursor):
            if fetched.offsets[0] <= offset <= fetched.offsets[-1]:
                value = fetched.values[bisect_left(fetched.offsets, offset)]
        is_arrow = value and value.startswith(ARROW_MAGIC)
        return Provenance(*cursor.partition, offset, None if is_arrow else value)


def stored_trades(position: Position) -> TradePosition | None:
    return msgspec.msgpack.decode(position.extra, type=TradePosition) if position.extra else None


def _trade_origin(offset: Offset) -> Offset:
    """An offset of the trade topic as an `origin`, and back. Negative, unlike a book's."""
    return -2 - offset
