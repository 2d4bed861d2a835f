"""The one way from snapshots and updates to books, for files and for Kafka.

1. A whole book or a trade stands alone.
2. A snapshot starts its symbol's book, and each update changes it. After a gap, the symbol waits
   for a snapshot.
3. A fetched snapshot comes apart from the updates, early or late, and only its number places it.
   Once an update has passed that number, the book starts anew from the snapshot, and the updates
   since are applied again.
4. Where a symbol comes over several channels, only one of them gives rows.

Each batch is first judged message by message, and then each book's levels are changed in one call.
"""

from collections.abc import Collection

import msgspec
import numpy as np

from replay.errors import DataError
from replay.market.books import NO_TIME, Books
from replay.market.exchange_rules import Channel, ConnectionCount
from replay.market.following import BuildPlan, FullBook, MessageRow, Recent
from replay.market.ladder import Ladder
from replay.market.messages import (
    COUNT,
    FETCHED,
    LOST,
    NO_NUMBER,
    SNAPSHOT,
    TRADE,
    UPDATE,
    WHOLE,
    Messages,
    concat_messages,
)

MAX_SYMBOLS = 10_000
_PROVING_MESSAGES = 10  # a symbol with fewer has not filled a window, and may be junk
_MAX_STRANGERS = 256  # waiting symbols that are listed though they never had a snapshot
_FEW_MESSAGES = 64  # which a loop judges sooner than NumPy does
_MARK = "\0"  # a book's name is its symbol, or its symbol, this mark and its channel


class _Saved(msgspec.Struct, array_like=True):
    books: dict[str, tuple[int | None, bytes, bytes]] = {}  # sequence, asks, bids
    waiting: list[str] = []
    unproven: dict[str, int] = {}  # how many messages each has had
    strangers: list[str] = []  # unused, but older stores have it
    channels: dict[str, Channel] = {}
    count: ConnectionCount = msgspec.field(default_factory=ConnectionCount)


class Builder:
    """Keeps each symbol's book while it is known to be right. Otherwise the symbol is `waiting`.

    Junk symbols cannot lock real ones out: when the builder is full, the oldest book that is lost
    or has had only a few messages gives way.
    """

    def __init__(self, state: bytes = b"", uncross: bool = False, opens: bool = False) -> None:
        """With `opens`, a symbol's first update stands for a snapshot. For `uncross` see Ladder."""
        self.uncrossed = 0  # levels
        self.recovered = 0  # updates that gave their books late
        self._uncross = uncross
        self._opens = opens
        self._books: dict[str, FullBook] = {}
        self._unproven: dict[str, None] = {}  # the books that may give way, oldest first
        self._channels: dict[str, Channel] = {}  # by symbol, and with _MARK after it for trades
        self._count = ConnectionCount()
        self._recent = Recent()
        self.adopt(state)

    @property
    def book_count(self) -> int:
        return len(self._books)

    @property
    def waiting(self) -> set[str]:
        return set(map(_symbol_of, self._waiting()))

    def make(self, messages: Messages) -> tuple[Books, dict[int, str]]:
        """The books and trades that the messages give, and why each other row could not be used.

        An update that lacked a snapshot may yet give its book, when a fetched snapshot comes late.
        """
        plan = BuildPlan(messages)
        if not (is_plain := self._plan_at_once(plan, messages)):
            self._recent.advance(len(messages.changes) + len(messages))
            self._plan_each(plan, messages)
        if len(plan.parts) > 1:
            self.recovered += sum(row >= len(messages) for row in plan.given)
            messages = concat_messages(plan.parts)
        books = messages.with_levels(messages.own_books(is_building=True))
        for book, rows in plan.applied.items():
            self.uncrossed += book.ladder.apply(messages, rows, self._uncross, books.levels)
        if plan.after_loss:
            lost = np.zeros(len(books), np.bool_)
            lost[plan.after_loss] = True
            books.after_loss = lost if books.after_loss is None else lost | books.after_loss
        if not is_plain and plan.given != list(range(len(books))):
            books = books[np.array(plan.given, np.intp)]
        return books, plan.unused

    def lose(self) -> None:
        """Messages were lost, so every symbol waits for a snapshot."""
        for name, book in self._books.items():
            book.lose()
            self._unproven[name] = None

    def forget(self, symbols: Collection[str]) -> None:
        """Drop all that is known of these symbols."""
        for known in (self._books, self._unproven, self._channels):
            for name in [name for name in known if _symbol_of(name) in symbols]:
                del known[name]

    def dump(self) -> bytes:
        """The state from which another builder goes on. It lacks what is kept for step 3."""
        saved = _Saved(waiting=self._waiting(), channels=self._channels, count=self._count)
        for name, book in self._books.items():
            if book.is_known:
                saved.books[name] = (book.sequence, *book.ladder.saved())
        for name in (*saved.books, *saved.waiting):
            if name in self._unproven:
                saved.unproven[name] = self._books[name].applied
        return b"" if saved == _Saved() else msgspec.msgpack.encode(saved)

    def adopt(self, state: bytes, symbols: Collection[str] | None = None) -> None:
        """Take these symbols, or all, from what a builder dumped, in place of what is known."""
        try:
            saved = msgspec.msgpack.decode(state, type=_Saved) if state else _Saved()
            books = {
                name: FullBook(Ladder(asks, bids), True, NO_NUMBER if number is None else number)
                for name, (number, asks, bids) in saved.books.items()
            }
        except ValueError as error:
            raise DataError(f"the book builder's saved state is damaged: {error}") from error
        for name in saved.waiting:
            books.setdefault(name, FullBook()).has_lost = True
        self.forget(symbols or ())
        for name, book in books.items():
            book.depth = len(book.ladder)
            book.applied = saved.unproven.get(name, _PROVING_MESSAGES)
            if symbols is None or _symbol_of(name) in symbols:
                self._admit(name, book)
        for name, channel in saved.channels.items():
            if symbols is None or _symbol_of(name) in symbols:
                self._channels[name] = channel
        self._count = saved.count if symbols is None else self._count

    def _waiting(self) -> list[str]:
        lost = [name for name, book in self._books.items() if book.has_lost]
        strangers = [name for name in lost if not self._books[name].applied]
        return sorted(set(lost) - set(strangers[:-_MAX_STRANGERS]))

    def _plan_at_once(self, plan: BuildPlan, messages: Messages) -> bool:
        """Plan a batch that needs no judging, if this is one: it has no numbers or new books."""
        if len(messages) < _FEW_MESSAGES or messages.header["channel"].any():
            return False
        if (messages.header["sequence"] != NO_NUMBER).any() or NO_TIME in messages.ts_ns:
            return False
        rows = np.flatnonzero((messages.kind != WHOLE) & (messages.kind != TRADE))
        if not len(rows):
            return True
        rows = rows[messages.symbol_id[rows].argsort(kind="stable")]
        groups = np.split(rows, np.flatnonzero(np.diff(messages.symbol_id[rows])) + 1)
        by_name = {messages.symbols[messages.symbol_id[own[0]]]: own for own in groups}
        if any(name not in self._books or name in self._unproven for name in by_name):
            return False
        for name, own in by_name.items():
            plan.applied[self._books[name]] = own.tolist()
            self._books[name].sequence = NO_NUMBER
        return True

    def _plan_each(self, plan: BuildPlan, messages: Messages) -> None:
        columns = (messages.symbol_id.tolist(), messages.ts_ns.tolist(), messages.header.tolist())
        for row, (symbol_id, ts_ns, header) in enumerate(zip(*columns, strict=True)):
            symbol = messages.symbols[symbol_id]
            kind, previous, sequence, start, end, channel = header
            if kind >= LOST:
                if kind != COUNT or self._count.skips(sequence, flags=previous):
                    self._doubt([symbol] if kind == LOST else list(self._books))
                continue
            message = MessageRow(kind, previous, sequence, end - start, ts_ns, messages, row)
            if kind in (WHOLE, TRADE):
                is_chosen = not channel or self._is_chosen(plan, symbol, channel, message, None)
                if is_chosen and ts_ns != NO_TIME:
                    plan.given.append(row)
                continue
            name = f"{symbol}{_MARK}{channel}" if channel > 0 else symbol
            if not (book := self._books.get(name) or self._new_book(name, message)):
                plan.unused[row] = "too_many_symbols"
                continue
            if channel and not self._is_chosen(plan, symbol, channel, message, book):
                message.ts_ns = NO_TIME  # so it only keeps its own book up to date
            book.follow(message, plan, self._recent)
            if not book.is_known or name in self._unproven:
                self._note_proof(name, book)

    def _doubt(self, names: list[str]) -> None:
        """An update of these books may be lost. Those with numbers go on, as a gap would show."""
        for name in names:
            if (book := self._books.get(name)) and book.is_known and book.sequence == NO_NUMBER:
                book.lose()
                self._note_proof(name, book)

    def _is_chosen(
        self, plan: BuildPlan, symbol: str, number: int, message: MessageRow, book: FullBook | None
    ) -> bool:
        """Whether this channel gives the rows (step 4). A change of channel opens a run."""
        subject = symbol + _MARK if message.kind == TRADE else symbol
        chosen = self._channels.get(subject)
        if message.ts_ns == NO_TIME:
            return True
        if chosen and chosen.number == number:
            chosen.last_ns = message.ts_ns
            return True
        depth = book.depth if book and message.kind == UPDATE else message.levels
        channel = Channel(number, (message.kind in (SNAPSHOT, UPDATE), depth), message.ts_ns)
        if chosen and not chosen.yields_to(channel):
            if message.kind != FETCHED:  # which still serves the updates
                plan.unused[message.row] = "second_channel"
            return False
        if chosen and message.kind != TRADE:
            plan.after_loss.append(message.row)
        self._channels[subject] = channel
        if len(self._channels) > 2 * MAX_SYMBOLS:
            del self._channels[next(iter(self._channels))]
        return True

    def _new_book(self, name: str, message: MessageRow) -> FullBook | None:
        book = FullBook(is_known=self._opens and message.kind == UPDATE)
        if (symbol := _symbol_of(name)) not in self._channels:
            book = self._books.pop(symbol, book)  # an older store holds it without its channel
            self._unproven.pop(symbol, None)
        return self._admit(name, book)

    def _admit(self, name: str, book: FullBook) -> FullBook | None:
        """Add a book, if need be in place of the oldest unproven one. None if there is no room."""
        if len(self._books) >= MAX_SYMBOLS:
            if not self._unproven:
                return None
            oldest = next(iter(self._unproven))
            del self._unproven[oldest], self._books[oldest]
        self._books[name] = book
        self._note_proof(name, book)
        return book

    def _note_proof(self, name: str, book: FullBook) -> None:
        """List the book among those that may give way to new ones, or take it off that list."""
        if book.is_known and book.applied >= _PROVING_MESSAGES and not book.has_lost:
            self._unproven.pop(name, None)
        else:
            self._unproven[name] = None


def _symbol_of(name: str) -> str:
    return name.partition(_MARK)[0]
