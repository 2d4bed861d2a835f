"""Kafka's messages as Books. A message that cannot be used gives one reject, which says why."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, tzinfo

import msgspec
import numpy as np

from replay.feeds.forms import Message
from replay.feeds.gathering import Gathered
from replay.market.books import NO_TIME, Books, concat
from replay.market.builder import MAX_SYMBOLS, Builder
from replay.market.epochs import EARLIEST_NS, LATEST_NS, parse_time
from replay.market.messages import FETCHED, LOST, LOST_ANY, SNAPSHOT, TRADE, WHOLE, Messages
from replay.wire import events
from replay.wire.ipc import ARROW_MAGIC, decode_arrow
from replay.wire.rejects import MAX_DEPTH, MAX_MESSAGE_BYTES, BadMessage, Refused, checked_symbol
from replay.wire.scanner import scan_books

_DETAILS = {
    "no_snapshot": "waits for a snapshot",
    "sequence_gap": "lacks updates before this one, and now waits for a snapshot",
    "stale_update": "already holds this update",
    "bad_time": "has snapshots without a time, and no updates that follow them; add `ts`",
    "second_channel": "is read from another channel",
    "too_many_symbols": f"has no room beside the partition's {MAX_SYMBOLS} other built books",
}


class Parsed(msgspec.Struct, gc=False):
    """One call's messages before any book is built. Each `origin` is the index of a message."""

    ready: list[Books] = []  # plain books, and Arrow's rows
    messages: Messages | None = None  # all other JSON
    rejects: list[BadMessage] = []

    @property
    def symbols(self) -> list[str]:
        return [name for part in (*self.ready, self.messages) if part for name in part.symbols]

    @property
    def rows(self) -> Books:
        """A row for each book, trade, snapshot and update. Only its levels may be missing."""
        if not self.messages:
            return _in_message_order(self.ready)
        unbuilt = self.messages.with_levels(self.messages.own_books())
        return _in_message_order([*self.ready, unbuilt[self.messages.kind < LOST]])


class Decoded(msgspec.Struct, gc=False):
    books: Books  # in message order; `origin` is the message's index
    rejects: list[BadMessage]  # in message order


class Decoder(Builder):
    """Decodes the messages of one partition, and keeps the books that updates apply to.

    The result does not depend on how the stream is cut into calls.
    """

    def __init__(self, state: bytes = b"", *, zone: tzinfo = UTC) -> None:
        """`state` is what another decoder dumped. `zone` is that of times that give none."""
        super().__init__(state)
        self._zone = zone

    def decode(
        self, values: Sequence[bytes | None], keys: Sequence[bytes | None] | None = None
    ) -> Decoded:
        """Parse the messages and apply them. A key names the symbol of one that has none."""
        return self.apply(self.parse(values, keys))

    def parse(
        self, values: Sequence[bytes | None], keys: Sequence[bytes | None] | None = None
    ) -> Parsed:
        """Read the messages, and change no book. So a caller can first see whose they are."""
        is_arrow = not values or (values[0] or b"").startswith(ARROW_MAGIC)
        plain = Books.empty() if is_arrow else scan_books(values)
        if len(plain) == len(values) > 0:
            return Parsed([plain])
        parsed = Parsed()
        others: Sequence[int] = range(len(values))
        if len(plain) and plain.origin is not None:
            parsed.ready.append(plain)
            others = (np.bincount(plain.origin, minlength=len(values)) == 0).nonzero()[0].tolist()
        gathered = Gathered()
        for index in others:
            key = keys[index] if keys else None
            try:
                self._parse_one(parsed, gathered, index, values[index], key)
            except Refused as refused:
                parsed.rejects.append(BadMessage(index, refused.reason, refused.detail))
        if gathered:
            parsed.messages, spoilt = gathered.messages()
            for row in spoilt:
                _spoil(parsed, parsed.messages, row)
        return parsed

    def apply(self, parsed: Parsed) -> Decoded:
        """Build the books of what has been parsed."""
        if not (messages := parsed.messages):
            return Decoded(_in_message_order(parsed.ready), parsed.rejects)
        books, unused = self.make(messages)
        assert messages.origin is not None and books.origin is not None
        rejects = {reject.index: reject for reject in parsed.rejects}
        used = set(books.origin.tolist()) if unused else set()
        for row, reason in unused.items():
            if (index := messages.origin.item(row)) not in used:
                detail = f"{messages.symbols[messages.symbol_id.item(row)]} {_DETAILS[reason]}"
                rejects.setdefault(index, BadMessage(index, reason, detail))
        return Decoded(_in_message_order([*parsed.ready, books]), sorted(rejects.values()))

    def _parse_one(
        self, parsed: Parsed, gathered: Gathered, index: int, value: bytes | None, key: bytes | None
    ) -> None:
        if not value:
            raise Refused("tombstone", "the message has no value")
        if len(value) > MAX_MESSAGE_BYTES:
            detail = f"the message has {len(value)} bytes; the limit is {MAX_MESSAGE_BYTES}"
            raise Refused("too_large", detail)
        if value.startswith(ARROW_MAGIC):
            batch = decode_arrow(value)
            parsed.ready.append(replace(batch, origin=np.full(len(batch), index)))
            return
        event = events.as_event(value)
        if event and event.sequence_num is not None:
            gathered.add_count(value, NO_TIME, index)
        try:
            for message in events.messages_of(value, event):
                if len(message.bids) > MAX_DEPTH or len(message.asks) > MAX_DEPTH:
                    raise Refused("too_deep", f"a side has over {MAX_DEPTH} levels")
                symbol = message.symbol
                if symbol is None or symbol not in gathered.symbols:
                    symbol = _symbol(message, key)
                gathered.add(symbol, message, self._time(message), index)
        except Refused:
            if events.may_be_update(value, event):  # without which its book would be wrong
                symbol = events.symbol_of(value, key)
                lost = Message(type=LOST if symbol else LOST_ANY)
                with suppress(Refused):  # a bad symbol has no book
                    gathered.add(checked_symbol(symbol) if symbol else None, lost, NO_TIME, index)
            raise

    def _time(self, message: Message) -> int:
        """An exchange's snapshot may have none, and then only starts the book."""
        value = message.ts
        if type(value) is int and EARLIEST_NS <= value <= LATEST_NS:
            return value
        if value is None and message.type in (SNAPSHOT, FETCHED):
            return NO_TIME
        if value is None:
            raise Refused("bad_time", "`ts` is missing")
        try:
            return parse_time(value, self._zone)
        except ValueError as error:
            raise Refused("bad_time", f"`ts` is {str(value)[:40]!r}: {error}") from None


def _symbol(message: Message, key: bytes | None) -> str:
    if message.symbol is not None:
        return checked_symbol(message.symbol)
    if key is None:
        raise Refused("bad_symbol", "the message has neither `symbol` nor a key")
    return checked_symbol(key.decode(errors="surrogateescape"))  # bad bytes become unprintable


def _spoil(parsed: Parsed, messages: Messages, row: int) -> None:
    """Reject a row that is not finite, and leave in its place only what it costs its book."""
    assert messages.origin is not None
    parsed.rejects.append(BadMessage(messages.origin.item(row), "not_finite", events.NOT_FINITE))
    messages.ts_ns[row] = NO_TIME
    if messages.kind[row] not in (WHOLE, TRADE):
        messages.kind[row] = LOST


def _in_message_order(batches: list[Books]) -> Books:
    if len(batches) < 2:
        return batches[0] if batches else replace(Books.empty(), origin=np.empty(0, np.int64))
    books = concat(batches)
    assert books.origin is not None
    if (books.origin[1:] >= books.origin[:-1]).all():
        return books
    return books[books.origin.argsort(kind="stable")]
