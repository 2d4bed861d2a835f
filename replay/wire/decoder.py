"""Kafka messages as Books, and Books as messages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo

import numpy as np
from numpy.typing import NDArray

from replay.market.books import NO_TIME, Books, concat
from replay.market.builder import MAX_SYMBOLS, Builder, Fit
from replay.market.epochs import EARLIEST_NS, LATEST_NS, parse_time
from replay.market.levels import WIDTH, unpack_books
from replay.wire import events
from replay.wire.events import SNAPSHOT, UPDATE, Event, decode_event, encode_json
from replay.wire.ipc import ARROW_MAGIC, decode_arrow, encode_arrow
from replay.wire.rejects import (
    MAX_DEPTH,
    MAX_MESSAGE_BYTES,
    REASONS,
    Refused,
    Reject,
    checked_symbol,
)

__all__ = [
    "MAX_MESSAGE_BYTES",
    "REASONS",
    "Decoded",
    "Decoder",
    "Reject",
    "encode_arrow",
    "encode_json",
]

_NO_LEVELS = events.packer.encode(((), ()))
_pack = events.packer.encode
_UNFIT = {
    Fit.NO_SNAPSHOT: 'waits for a message of `"type": "snapshot"`',
    Fit.GAP: "lacks updates before this one, and now waits for a snapshot",
    Fit.STALE: "already holds this update",
}


@dataclass(slots=True)
class Decoded:
    books: Books  # in message order; `origin` is the message's index
    rejects: list[Reject]  # in message order


class Decoder:
    """The messages of one partition. Each gives books or a reject, however the stream is cut into calls."""

    def __init__(self, state: bytes = b"", *, zone: tzinfo = UTC) -> None:
        self._builder = Builder(state)
        self._zone = zone

    @property
    def waiting(self) -> set[str]:
        """The symbols that wait for a snapshot."""
        return self._builder.waiting

    def dump(self) -> bytes:
        """The `state` from which another decoder goes on."""
        return self._builder.dump()

    def lose(self) -> None:
        """Messages were lost, so every incremental symbol waits for a snapshot."""
        self._builder.lose_all()

    def decode(
        self, values: Sequence[bytes | None], keys: Sequence[bytes | None] | None = None
    ) -> Decoded:
        rows, batches, rejects = _Rows(), [], []
        for index, value in enumerate(values):
            key = keys[index] if keys else None
            try:
                if not value or len(value) > MAX_MESSAGE_BYTES:
                    raise _misfit(value)
                if value[0] != 0x7B and value.startswith(ARROW_MAGIC):  # 0x7B is "{"
                    batch = decode_arrow(value)
                    batches.append(replace(batch, origin=np.full(len(batch), index)))
                else:
                    self._add_event(rows, index, value, key)
            except Refused as refused:
                rejects.append(Reject(index, refused.reason, refused.detail))
        books = rows.books(rejects)
        return Decoded(_in_message_order([books, *batches]) if batches else books, rejects)

    def _add_event(self, rows: "_Rows", index: int, value: bytes, key: bytes | None) -> None:
        """The hottest path of the daemon: an ordinary event passes through with few calls."""
        event = None
        try:
            event = decode_event(value)
            if event.bids is None or event.asks is None:
                events.complete(event, value)
            if len(event.bids or ()) > MAX_DEPTH or len(event.asks or ()) > MAX_DEPTH:
                raise events.too_deep()
            symbol, ts = event.symbol, event.ts
            if type(symbol) is not str or symbol not in rows.symbols:
                symbol = _symbol(event, key)
            if type(ts) is not int or not EARLIEST_NS <= ts <= LATEST_NS:
                ts = self._time(event)
            if event.type is None:
                rows.packed += _pack((event.asks, event.bids))
            else:
                self._build(rows, symbol, event)
        except (Refused, ValueError, RecursionError) as error:
            self._doubt(event, value, key)
            raise error if isinstance(error, Refused) else events.refusal(error, value) from None
        rows.numbers += (
            rows.symbols.setdefault(symbol, len(rows.symbols)),
            ts,
            index,
            event.recorded_ts,
        )

    def _time(self, event: Event) -> int:
        value = event.timestamp if event.ts is None else event.ts
        if value is None:
            raise Refused("bad_time", "`ts` is missing")
        try:
            return parse_time(value, self._zone)
        except ValueError as error:
            raise Refused("bad_time", f"`ts` is {str(value)[:40]!r}: {error}") from None

    def _build(self, rows: "_Rows", symbol: str, event: Event) -> None:
        if event.type not in (SNAPSHOT, UPDATE):
            raise Refused(
                "bad_field", f"`type` is {str(event.type)[:40]!r}, not 'snapshot' or 'update'"
            )
        if not self._builder.has_room(symbol):
            raise Refused(
                "too_many_symbols", f"the partition already has {MAX_SYMBOLS} incremental symbols"
            )
        changes = events.changes_of(event.asks or (), event.bids or ())
        if event.type == UPDATE:
            previous = (
                event.sequence - 1
                if event.previous is None and event.sequence is not None
                else event.previous
            )
            if (fit := self._builder.check(symbol, previous, event.sequence)) is not Fit.FOLLOWS:
                raise Refused(fit.value, f"{symbol} {_UNFIT[fit]}")
        after_loss = symbol in self.waiting
        rows.add_built(
            self._builder.apply_one(symbol, changes, event.type == SNAPSHOT, event.sequence),
            after_loss,
        )

    def _doubt(self, event: Event | None, value: bytes, key: bytes | None) -> None:
        """A refused message may have been an update, without which its book is wrong."""
        if (
            event is not None
            and event.type is None
            and (event.bids is not None or event.asks is not None)
        ):
            return
        symbol = events.named_symbol(value)
        if symbol is None and key and key != events.CRYPTOFEED_KEY:
            symbol = key.decode(errors="replace")
        self._builder.doubt(symbol)


class _Rows:
    """The JSON events of one call, gathered so that arrays are made once."""

    __slots__ = ("built", "losses", "numbers", "packed", "symbols")

    def __init__(self) -> None:
        self.symbols: dict[str, int] = {}
        self.numbers: list[int] = []  # for each event its symbol, time, origin and recorded time
        self.packed = bytearray()
        self.built: dict[int, NDArray[np.float64]] = {}
        self.losses: list[int] = []

    def add_built(self, levels: NDArray[np.float64], after_loss: bool) -> None:
        row = len(self.numbers) // 4
        self.packed += _NO_LEVELS
        self.built[row] = levels
        if after_loss:
            self.losses.append(row)

    def books(self, rejects: list[Reject]) -> Books:
        """Also adds the rejects that only now come to light."""
        numbers = self.numbers
        levels = np.empty((len(numbers) // 4, WIDTH))
        spoilt = unpack_books(self.packed, levels)
        books = Books(
            tuple(self.symbols),
            np.array(numbers[::4], np.int32),
            np.array(numbers[1::4], np.int64),
            levels,
        )
        books.origin = np.array(numbers[2::4], np.int64)
        if (recorded := numbers[3::4]).count(NO_TIME) < len(levels):
            books.recorded_ns = np.array(recorded, np.int64)
        if self.built:
            levels[list(self.built)] = np.concatenate(list(self.built.values()))
            books.after_loss = np.zeros(len(levels), np.bool_)
            books.after_loss[self.losses] = True
        if not spoilt:
            return books
        rejects += (Reject(numbers[4 * row + 2], "not_finite", events.NOT_FINITE) for row in spoilt)
        rejects.sort()
        return books[np.delete(np.arange(len(levels)), spoilt)]


def _misfit(value: bytes | None) -> Refused:
    if not value:
        return Refused("tombstone", "the message has no value")
    return Refused(
        "too_large", f"the message has {len(value)} bytes, over the limit of {MAX_MESSAGE_BYTES}"
    )


def _symbol(event: Event, key: bytes | None) -> str:
    if event.symbol is not None:
        return checked_symbol(str(event.symbol))
    if key is None:
        raise Refused("bad_symbol", "the message has neither `symbol` nor a key")
    return checked_symbol(
        key.decode(errors="surrogateescape")
    )  # which leaves bad bytes unprintable


def _in_message_order(batches: list[Books]) -> Books:
    books = concat(batches)
    assert books.origin is not None
    return books[np.argsort(books.origin, kind="stable")] if len(batches[0]) else books
