"""Messages as Books. A message that cannot be used gives one reject, which says why."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.feeds.forms import SNAPSHOT, TRADE, UPDATE, Message
from replay.market.books import COLUMNS, NO_TIME, Books, concat
from replay.market.builder import MAX_SYMBOLS, Builder, Fit
from replay.market.epochs import EARLIEST_NS, LATEST_NS, parse_time
from replay.market.levels import pack_levels, unpack_books, unpack_changes
from replay.wire import events
from replay.wire.events import Event
from replay.wire.ipc import ARROW_MAGIC, decode_arrow
from replay.wire.rejects import (
    MAX_DEPTH,
    MAX_MESSAGE_BYTES,
    Refused,
    Reject,
    checked_symbol,
)
from replay.wire.scanner import scan_books

_NO_LEVELS = pack_levels(((), ()))
_NO_EVENT = Event()
_MOST_KEPT_UPDATES = 1_000
_MOST_KEPT_LEVELS = 1_000  # of one of those
_UNFIT = {
    Fit.NO_SNAPSHOT: 'waits for a message of `"type": "snapshot"`',
    Fit.GAP: "lacks updates before this one, and now waits for a snapshot",
    Fit.STALE: "already holds this update",
}


class Held(NamedTuple):
    """A snapshot or an update that was not applied, because its symbol's book lies elsewhere."""

    origin: int  # the message's index
    symbol: str | None  # None if a lost message may have been any symbol's
    is_lost: bool = False  # it was rejected, so the book may be wrong from here on


@dataclass(slots=True)
class Decoded:
    books: Books  # in message order; `origin` is the message's index
    rejects: list[Reject]  # in message order
    held: list[Held] = field(default_factory=list)  # in message order


class Decoder:
    """Decodes the messages of one partition, and keeps the books that updates apply to.

    The result does not depend on how the stream is cut into calls.
    """

    def __init__(
        self,
        state: bytes = b"",
        *,
        zone: tzinfo = UTC,
        must_hold: Callable[[str], bool] = lambda symbol: False,
    ) -> None:
        """`state` is what another decoder dumped. `zone` is that of times that give none.

        `must_hold` tells the symbols whose books another decoder may have. Their snapshots and
        updates are left for `build`, and each gives a row without levels to stand in for it.
        """
        self._must_hold = must_hold
        self._builder = Builder(state)
        self._zone = zone
        # Exchanges' latest updates that lacked a snapshot. They do not outlive the process.
        self._unfit: deque[tuple[str, Message]] = deque(maxlen=_MOST_KEPT_UPDATES)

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

    def forget(self, symbols: Collection[str]) -> None:
        self._builder.forget(symbols)

    def adopt(self, state: bytes, symbols: Collection[str]) -> None:
        """Take these symbols' books from what another decoder dumped, in place of any own."""
        other = Builder(state)
        self._builder.adopt(other, symbols)
        for symbol in other.waiting.intersection(symbols):
            self._builder.check(symbol)  # so it waits here too

    def build(
        self, symbol: str, values: Sequence[bytes | None], keys: Sequence[bytes | None]
    ) -> Decoded:
        """Apply the messages that were held for a symbol. None stands for one that was lost."""
        rows = _Rows(only=symbol)
        rejects = []
        for index, value in enumerate(values):
            try:
                if value is None:
                    self._builder.doubt(symbol)
                else:
                    self._add_json(rows, index, value, keys[index])
            except Refused as refused:
                rejects.append(Reject(index, refused.reason, refused.detail))
        return Decoded(rows.books()[0], rejects)

    def decode(
        self, values: Sequence[bytes | None], keys: Sequence[bytes | None] | None = None
    ) -> Decoded:
        """A key names the symbol of a message that has none."""
        if not values or (values[0] or b"").startswith(ARROW_MAGIC):
            return self._decode_each(values, keys, range(len(values)), [])
        plain = scan_books(values)
        if len(plain) == len(values):
            return Decoded(plain, [])
        assert plain.origin is not None
        others = np.delete(np.arange(len(values)), plain.origin).tolist()
        return self._decode_each(values, keys, others, [plain])

    def _decode_each(
        self,
        values: Sequence[bytes | None],
        keys: Sequence[bytes | None] | None,
        indexes: Iterable[int],
        batches: list[Books],
    ) -> Decoded:
        """Decode these messages one by one, and put them in their places among `batches`."""
        rows = _Rows()
        rejects = []
        for index in indexes:
            value = values[index]
            try:
                if not value:
                    raise Refused("tombstone", "the message has no value")
                if len(value) > MAX_MESSAGE_BYTES:
                    detail = f"the message has {len(value)} bytes; the limit is {MAX_MESSAGE_BYTES}"
                    raise Refused("too_large", detail)
                if value.startswith(ARROW_MAGIC):
                    batch = decode_arrow(value)
                    batches.append(replace(batch, origin=np.full(len(batch), index)))
                else:
                    self._add_json(rows, index, value, keys[index] if keys else None)
            except Refused as refused:
                rejects.append(Reject(index, refused.reason, refused.detail))
        books, not_finite = rows.books()
        books = _in_message_order([*batches, books])
        return Decoded(books, sorted(rejects + not_finite), list(rows.held))

    def _add_json(self, rows: "_Rows", index: int, value: bytes, key: bytes | None) -> None:
        event = events.as_event(value)
        try:
            for message in events.messages_of(value, event):
                self._add_message(rows, index, message, key, event or _NO_EVENT)
        except Refused:
            if event is None or event.may_be_update:  # without which its book would be wrong
                symbol = events.symbol_of(value, key)
                self._builder.doubt(symbol)
                if symbol is None or self._must_hold(symbol):
                    rows.held[Held(index, symbol, is_lost=True)] = None
            raise

    def _add_message(
        self, rows: "_Rows", index: int, message: Message, key: bytes | None, event: Event
    ) -> None:
        if len(message.bids) > MAX_DEPTH or len(message.asks) > MAX_DEPTH:
            raise Refused("too_deep", f"a side has over {MAX_DEPTH} levels")
        symbol = message.symbol
        if symbol is None or symbol not in rows.symbols:
            symbol = _symbol(message, key)
        if rows.only not in (None, symbol):
            return
        gives_no_book = message.type == SNAPSHOT and (message.ts is None or message.fetched)
        if message.type in (SNAPSHOT, UPDATE) and rows.only is None and self._must_hold(symbol):
            rows.add_stand_in(symbol, None if gives_no_book else self._time(message.ts), index)
            return
        if gives_no_book:
            self._start_book(symbol, message)
            return
        ts_ns = self._time(message.ts)
        after_loss = event.after_loss
        if message.type is None:
            rows.add_whole(message)
        elif message.type == TRADE:
            rows.add_trade(message)
        else:
            after_loss |= symbol in self.waiting
            rows.add_built(self._build(symbol, message))
        rows.end_row(symbol, ts_ns, index, event.recorded_ts, after_loss)

    def _time(self, value: float | str | None) -> int:
        if type(value) is int and EARLIEST_NS <= value <= LATEST_NS:
            return value
        if value is None:
            raise Refused("bad_time", "`ts` is missing")
        try:
            return parse_time(value, self._zone)
        except ValueError as error:
            raise Refused("bad_time", f"`ts` is {str(value)[:40]!r}: {error}") from None

    def _build(self, symbol: str, message: Message) -> NDArray[np.float64]:
        """The (1, 40) book after a snapshot or an update."""
        changes = np.empty((len(message.asks) + len(message.bids), 3))
        if not unpack_changes(pack_levels((message.asks, message.bids)), changes):
            raise Refused("not_finite", events.NOT_FINITE)
        if message.type == UPDATE:
            fit = self._builder.check(symbol, message.previous, message.sequence)
            if fit is not Fit.FOLLOWS:
                if message.venue and len(changes) <= _MOST_KEPT_LEVELS:
                    self._unfit.append((symbol, message))
                raise Refused(fit.value, f"{symbol} {_UNFIT[fit]}")
        elif not self._builder.has_room(symbol):
            detail = f"the partition already has {MAX_SYMBOLS} incremental symbols"
            raise Refused("too_many_symbols", detail)
        levels = self._builder.apply_one(symbol, changes, message.type != UPDATE, message.sequence)
        self.waiting.discard(symbol)
        return levels

    def _start_book(self, symbol: str, snapshot: Message) -> None:
        """Apply an exchange's snapshot that is not on the clock of its updates, so gives no book.

        One that was fetched apart from the updates comes late. It is passed over if the book is
        newer, and otherwise followed by the updates that had come before it.
        """
        was_waiting = symbol in self.waiting
        if snapshot.fetched and self._builder.check(symbol, -1, snapshot.sequence) is Fit.STALE:
            return
        self._build(symbol, snapshot)
        for update in [update for name, update in self._unfit if name == symbol]:
            if snapshot.fetched and (update.sequence or 0) > (snapshot.sequence or 0):
                self._build(symbol, update)
        if was_waiting:
            self.waiting.add(symbol)  # until its next update, which then opens a run


class _Rows:
    """The JSON events of one call, gathered so that their arrays are made once."""

    def __init__(self, only: str | None = None) -> None:
        self.only = only  # the one symbol whose events are wanted
        self.held: dict[Held, None] = {}  # in order, and each once
        self.symbols: dict[str, int] = {}
        self._numbers: list[int] = []  # five to a row, as `end_row` takes them
        self._packed = bytearray()  # each row's levels, from `pack_levels`
        self._built: dict[int, NDArray[np.float64]] = {}  # (1, 40) by row
        self._trades: dict[int, tuple[float, float, float]] = {}  # by row

    def __len__(self) -> int:
        return len(self._numbers) // 5

    def add_whole(self, book: Message) -> None:
        self._packed += pack_levels((book.asks, book.bids))

    def add_built(self, levels: NDArray[np.float64]) -> None:
        self._packed += _NO_LEVELS
        self._built[len(self)] = levels

    def add_trade(self, trade: Message) -> None:
        assert trade.price is not None and trade.size is not None
        if not (math.isfinite(trade.price) and math.isfinite(trade.size)):
            raise Refused("not_finite", events.NOT_FINITE)
        self._packed += _NO_LEVELS
        self._trades[len(self)] = (trade.price, trade.size, trade.side)

    def add_stand_in(self, symbol: str, ts_ns: int | None, origin: int) -> None:
        """Hold a message. A trade stands in for one without a time, since that gives no book."""
        self.held[Held(origin, symbol)] = None
        self._packed += _NO_LEVELS
        if ts_ns is None:
            self._trades[len(self)] = (0.0, 0.0, 0.0)
        self.end_row(symbol, ts_ns or time.time_ns(), origin, NO_TIME, False)

    def end_row(
        self, symbol: str, ts_ns: int, origin: int, recorded_ns: int, after_loss: bool
    ) -> None:
        symbol_id = self.symbols.setdefault(symbol, len(self.symbols))
        self._numbers += (symbol_id, ts_ns, origin, recorded_ns, after_loss)

    def books(self) -> tuple[Books, list[Reject]]:
        """The rows, and in place of those whose levels prove not to be finite, their rejects."""
        if not self:
            return replace(Books.empty(), origin=np.empty(0, np.int64)), []
        levels = np.empty((len(self), len(COLUMNS)))
        not_finite = unpack_books(self._packed, levels)
        columns = np.array(self._numbers, np.int64).reshape(-1, 5).T.copy()
        symbol_id, ts_ns, origin, recorded_ns, after_loss = columns
        books = Books(tuple(self.symbols), symbol_id.astype(np.int32), ts_ns, levels, origin=origin)
        if (recorded_ns != NO_TIME).any():
            books.recorded_ns = recorded_ns
        if self._built:
            levels[list(self._built)] = np.concatenate(list(self._built.values()))
        if self._built or after_loss.any():
            books.after_loss = after_loss != 0
        if self._trades:
            books.trade = np.full((len(self), 3), np.nan)
            books.trade[list(self._trades)] = list(self._trades.values())
        if not not_finite:
            return books, []
        rejects = [Reject(int(origin[row]), "not_finite", events.NOT_FINITE) for row in not_finite]
        return books[np.delete(np.arange(len(self)), not_finite)], rejects


def _symbol(message: Message, key: bytes | None) -> str:
    if message.symbol is not None:
        return checked_symbol(message.symbol)
    if key is None:
        raise Refused("bad_symbol", "the message has neither `symbol` nor a key")
    return checked_symbol(key.decode(errors="surrogateescape"))  # bad bytes become unprintable


def _in_message_order(batches: list[Books]) -> Books:
    books = concat(batches)
    assert books.origin is not None
    if (np.diff(books.origin) >= 0).all():
        return books
    return books[np.argsort(books.origin, kind="stable")]
