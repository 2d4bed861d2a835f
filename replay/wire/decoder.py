"""Messages as Books. Each message gives its books or trades, or one reject that says why not."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo

import numpy as np
from numpy.typing import NDArray

from replay.market.books import COLUMNS, NO_TIME, Books, concat
from replay.market.builder import MAX_SYMBOLS, Builder, Fit
from replay.market.epochs import EARLIEST_NS, LATEST_NS, parse_time
from replay.market.levels import unpack_books
from replay.wire import events
from replay.wire.encoder import encode_arrow, encode_json
from replay.wire.events import SNAPSHOT, TRADE, UPDATE, Event, decode_event
from replay.wire.ipc import ARROW_MAGIC, decode_arrow
from replay.wire.rejects import (
    MAX_DEPTH,
    MAX_MESSAGE_BYTES,
    REASONS,
    Refused,
    Reject,
    checked_symbol,
)
from replay.wire.scanner import scan_books

__all__ = ["REASONS", "Decoded", "Decoder", "encode_arrow", "encode_json"]

_NO_LEVELS = events.packer.encode(((), ()))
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
    """Decodes the messages of one partition, and keeps the books that updates apply to.

    The result does not depend on how the stream is cut into calls.
    """

    def __init__(self, state: bytes = b"", *, zone: tzinfo = UTC) -> None:
        """`state` is what another decoder dumped. `zone` is that of times that give none."""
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

    def forget(self, symbols: Collection[str]) -> None:
        self._builder.forget(symbols)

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
                    self._add_event(rows, index, value, keys[index] if keys else None)
            except Refused as refused:
                rejects.append(Reject(index, refused.reason, refused.detail))
        books, not_finite = rows.books()
        return Decoded(_in_message_order([*batches, books]), sorted(rejects + not_finite))

    def _add_event(self, rows: "_Rows", index: int, value: bytes, key: bytes | None) -> None:
        event = None
        try:
            event = decode_event(value)
            if event.bids is None or event.asks is None:
                events.complete(event, value)
            if len(event.bids or ()) > MAX_DEPTH or len(event.asks or ()) > MAX_DEPTH:
                raise Refused("too_deep", f"a side has over {MAX_DEPTH} levels")
            symbol = event.symbol
            if type(symbol) is not str or symbol not in rows.symbols:
                symbol = _symbol(event, key)
            ts_ns = self._time(event)
            if event.type is None:
                rows.packed += events.packer.encode((event.asks, event.bids))
            elif event.type == TRADE:
                rows.add_trade(events.trade_of(value))
            else:
                self._build(rows, symbol, event)
        except (Refused, ValueError, RecursionError) as error:
            if _may_be_update(event):
                self._builder.doubt(events.symbol_of(value, key))
            raise error if isinstance(error, Refused) else events.refusal(error, value) from None
        if event.after_loss:
            rows.after_loss.append(len(rows))
        symbol_id = rows.symbols.setdefault(symbol, len(rows.symbols))
        rows.numbers += (symbol_id, ts_ns, index, event.recorded_ts)

    def _time(self, event: Event) -> int:
        value = event.timestamp if event.ts is None else event.ts
        if type(value) is int and EARLIEST_NS <= value <= LATEST_NS:
            return value
        if value is None:
            raise Refused("bad_time", "`ts` is missing")
        try:
            return parse_time(value, self._zone)
        except ValueError as error:
            raise Refused("bad_time", f"`ts` is {str(value)[:40]!r}: {error}") from None

    def _build(self, rows: "_Rows", symbol: str, event: Event) -> None:
        """Apply a snapshot or an update, and add the book that results."""
        if event.type not in (SNAPSHOT, UPDATE):
            given = str(event.type)[:40]
            raise Refused("bad_field", f"`type` is {given!r}, not 'snapshot', 'update' or 'trade'")
        if not self._builder.has_room(symbol):
            detail = f"the partition already has {MAX_SYMBOLS} incremental symbols"
            raise Refused("too_many_symbols", detail)
        changes = events.changes_of(event.asks or (), event.bids or ())
        if event.type == UPDATE:
            previous = event.previous
            if previous is None and event.sequence is not None:
                previous = event.sequence - 1
            fit = self._builder.check(symbol, previous, event.sequence)
            if fit is not Fit.FOLLOWS:
                raise Refused(fit.value, f"{symbol} {_UNFIT[fit]}")
        after_loss = symbol in self.waiting
        levels = self._builder.apply_one(symbol, changes, event.type == SNAPSHOT, event.sequence)
        rows.add_built(levels, after_loss)


class _Rows:
    """The JSON events of one call, gathered so that their arrays are made once."""

    def __init__(self) -> None:
        self.symbols: dict[str, int] = {}
        self.numbers: list[int] = []  # four to a row: symbol, time, origin and recorded time
        self.packed = bytearray()  # each row's `[asks, bids]` in MessagePack
        self._built: dict[int, NDArray[np.float64]] = {}  # (1, 40) by row
        self._trades: dict[int, tuple[float, float, float]] = {}  # by row
        self.after_loss: list[int] = []  # rows

    def __len__(self) -> int:
        return len(self.numbers) // 4

    def add_built(self, levels: NDArray[np.float64], after_loss: bool) -> None:
        self.packed += _NO_LEVELS
        self._built[len(self)] = levels
        if after_loss:
            self.after_loss.append(len(self))

    def add_trade(self, trade: tuple[float, float, float]) -> None:
        self.packed += _NO_LEVELS
        self._trades[len(self)] = trade

    def books(self) -> tuple[Books, list[Reject]]:
        """The rows, and in place of those whose levels prove not to be finite, their rejects."""
        if not self:
            return replace(Books.empty(), origin=np.empty(0, np.int64)), []
        levels = np.empty((len(self), len(COLUMNS)))
        not_finite = unpack_books(self.packed, levels)
        symbol_id, ts_ns, origin, recorded_ns = np.reshape(self.numbers, (-1, 4)).T.copy()
        books = Books(tuple(self.symbols), symbol_id.astype(np.int32), ts_ns, levels, origin=origin)
        if (recorded_ns != NO_TIME).any():
            books.recorded_ns = recorded_ns
        if self._built:
            levels[list(self._built)] = np.concatenate(list(self._built.values()))
        if self._built or self.after_loss:
            books.after_loss = np.zeros(len(self), np.bool_)
            books.after_loss[self.after_loss] = True
        if self._trades:
            books.trade = np.full((len(self), 3), np.nan)
            books.trade[list(self._trades)] = list(self._trades.values())
        if not not_finite:
            return books, []
        rejects = [Reject(int(origin[row]), "not_finite", events.NOT_FINITE) for row in not_finite]
        return books[np.delete(np.arange(len(self)), not_finite)], rejects


def _may_be_update(event: Event | None) -> bool:
    """Whether a refused message may have been an update, without which its book is wrong."""
    if event is None:
        return True
    if event.type is None:
        return event.bids is None and event.asks is None
    return event.type != TRADE


def _symbol(event: Event, key: bytes | None) -> str:
    if event.symbol is not None:
        return checked_symbol(str(event.symbol))
    if key is None:
        raise Refused("bad_symbol", "the message has neither `symbol` nor a key")
    return checked_symbol(key.decode(errors="surrogateescape"))  # bad bytes become unprintable


def _in_message_order(batches: list[Books]) -> Books:
    if not any(map(len, batches)):
        return batches[-1]
    books = concat(batches)
    assert books.origin is not None
    if (np.diff(books.origin) >= 0).all():
        return books
    return books[np.argsort(books.origin, kind="stable")]
