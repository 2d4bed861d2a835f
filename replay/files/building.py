"""From a file's snapshots and updates to its books."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.errors import DataError
from replay.files.messages import (
    FETCHED,
    NO_NUMBER,
    SNAPSHOT,
    TRADE,
    UPDATE,
    WHOLE,
    Messages,
    concat_messages,
)
from replay.files.reading import Reading
from replay.files.series import rows_by_symbol
from replay.market.books import NO_TIME, Books
from replay.market.builder import MAX_SYMBOLS, Builder, Fit, fit_of
from replay.market.levels import WIDTH, whole_books

# A fetched snapshot arrives later than the updates that follow it, so these are kept a while.
_RECENT_UPDATES = 2000
_RECENT_NS = 60 * 10**9
_PASSED_OVER = "passed over {} updates that had no snapshot to follow"
_UNCROSSED = "dropped {} old levels that an update crossed, as their deletes were missing"


def build(
    batches: Iterable[Books],
    name: str,
    reading: Reading,
    *,
    uncross: bool = False,
    first_is_snapshot: bool = False,
) -> Iterator[Books]:
    """The book after each message, and the trades. A batch that is books already passes through."""
    books = _BookMaker(name, Builder(uncross=uncross), first_is_snapshot)
    order = _NumberOrder(name, reading)
    numbered = False
    for batch in filter(len, batches):
        if not isinstance(batch, Messages):
            yield batch
            continue
        numbered = numbered or bool((batch.header["sequence"] != NO_NUMBER).any())
        yield books.make(order.arrange(batch) if numbered else batch)
    reading.count(_PASSED_OVER, books.passed_over + order.passed_over)
    reading.count(_UNCROSSED, books.builder.uncrossed)
    if books.passed_over + order.passed_over and not books.has_updated:
        raise DataError(
            f"{name}: its updates have no snapshot to follow; give the file that has the snapshot "
            "too, or set --layout snapshots if each of them is really a whole book"
        )
    if books.lacks_times:
        raise DataError(f"{name}: its snapshots have no time; record the time with each")


class _BookMaker:
    """Applies messages that are in order, each symbol's at once."""

    def __init__(self, name: str, builder: Builder, first_is_snapshot: bool) -> None:
        self.builder = builder
        self.passed_over = 0
        self.has_updated = False
        self._name = name
        self._first_is_snapshot = first_is_snapshot
        self._started: set[str] = set()
        self._books = 0
        self._calls = 0

    @property
    def lacks_times(self) -> bool:
        return bool(self._calls and not self._books)

    def make(self, messages: Messages) -> Books:
        self._calls += 1
        levels = np.empty((len(messages), WIDTH))
        given = messages.ts_ns != NO_TIME
        levels[messages.kind == TRADE] = np.nan
        if (whole := messages.kind == WHOLE).any():
            levels[whole] = whole_books(*messages[whole].packed())
        built = np.flatnonzero(~whole & (messages.kind != TRADE))
        for symbol, places in rows_by_symbol(messages[built]):
            rows = built[places]
            snapshots = messages.kind[rows] != UPDATE
            early = self._early(symbol, snapshots)
            given[rows[:early]] = False
            if early < len(rows):
                changes, ends = messages[rows[early:]].packed()
                levels[rows[early:]] = self.builder.apply(symbol, changes, ends, snapshots[early:])
                self.has_updated |= not snapshots[early:].all()
        self._books += int(given.sum())
        books = messages.with_levels(levels)
        return books if given.all() else books[given]

    def _early(self, symbol: str, snapshots: NDArray[np.bool_]) -> int:
        """How many of a symbol's next messages come before its first snapshot."""
        if symbol in self._started:
            return 0
        snapshots[0] |= self._first_is_snapshot
        if not snapshots.any():
            self.passed_over += len(snapshots)
            return len(snapshots)
        if len(self._started) == MAX_SYMBOLS:
            raise DataError(f"{self._name}: it has updates of over {MAX_SYMBOLS:,} symbols")
        self._started.add(symbol)
        self.passed_over += int(snapshots.argmax())
        return int(snapshots.argmax())


class _Numbered(NamedTuple):
    """One message, which may be of an earlier batch."""

    batch: Messages
    row: int
    ts_ns: int
    previous: int | None
    sequence: int | None


@dataclass(slots=True)
class _Progress:
    """How far a symbol's book has come."""

    has_book: bool = False
    sequence: int | None = None
    lost: bool = False  # updates are missing since the last book that it gave
    recent: deque[_Numbered] = field(default_factory=lambda: deque(maxlen=_RECENT_UPDATES))
    early: deque[_Numbered] = field(default_factory=deque)  # snapshots ahead of the updates


class _NumberOrder:
    """Puts numbered messages in the order in which they apply, and leaves out those that cannot."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.passed_over = 0
        self._name = name
        self._reading = reading
        self._symbols: dict[str, _Progress] = defaultdict(_Progress)
        self._taken: list[tuple[_Numbered, bool, bool]] = []  # gives a book; comes after a loss

    def arrange(self, batch: Messages) -> Messages:
        columns: list[NDArray[Any]] = [batch.symbol_id, batch.kind, batch.ts_ns]
        for numbers in (batch.header["previous"], batch.header["sequence"]):
            columns.append(np.where(numbers < 0, None, numbers))  # type: ignore[call-overload]
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for row, (symbol_id, kind, ts_ns, previous, sequence) in enumerate(rows):
            message = _Numbered(batch, row, ts_ns, previous, sequence)
            symbol = batch.symbols[symbol_id]
            if kind == UPDATE:
                self._add_update(symbol, message)
            elif kind == FETCHED and sequence is not None:
                self._add_fetched(symbol, message)
            elif kind in (SNAPSHOT, FETCHED):
                self._take(self._symbols[symbol], message)
            else:
                self._taken.append((message, True, False))
        self._forget_before(int(np.median(batch.ts_ns[batch.ts_ns > 0][-9:].tolist() or [0])))
        return self._collect(batch)

    def _add_update(self, symbol: str, update: _Numbered) -> None:
        progress = self._symbols[symbol]
        while progress.early and _is_later(update, progress.early[0]):
            snapshot = progress.early.popleft()
            if progress.has_book and _fit(progress, update) is Fit.GAP:
                progress.lost = True
            self._restart(symbol, snapshot)
        progress.recent.append(update)
        self._follow(symbol, update)

    def _add_fetched(self, symbol: str, snapshot: _Numbered) -> None:
        progress = self._symbols[symbol]
        is_late = progress.recent and _is_later(progress.recent[-1], snapshot)
        if is_late or snapshot.ts_ns != NO_TIME:
            self._restart(symbol, snapshot)
        else:
            progress.early.append(snapshot)

    def _restart(self, symbol: str, snapshot: _Numbered) -> None:
        """Go back to a fetched snapshot and apply the later updates again.

        Even a book that is up to date gains by it: the levels beyond its first snapshot are known
        only where they have changed since.
        """
        progress = self._symbols[symbol]
        later = [update for update in progress.recent if _is_later(update, snapshot)]
        fits = [
            fit_of(before.sequence, update.previous, update.sequence)
            for before, update in zip([snapshot, *later], later, strict=False)
        ]
        if Fit.GAP in fits:
            return
        is_news = not progress.has_book
        self._take(progress, snapshot, gives_book=not later)
        for update in later:
            if _fit(progress, update) is Fit.FOLLOWS:
                self._take(progress, update, gives_book=is_news)
                self.passed_over -= is_news

    def _follow(self, symbol: str, update: _Numbered) -> None:
        progress = self._symbols[symbol]
        fit = _fit(progress, update)
        if fit is Fit.FOLLOWS:
            self._take(progress, update)
        elif fit is Fit.GAP:
            progress.has_book = False
            progress.lost = True
            note = f"{symbol} lacks updates, and is passed over until its next snapshot"
            self._reading.note(self._name, note)
        self.passed_over += not progress.has_book

    def _take(self, progress: _Progress, message: _Numbered, gives_book: bool = True) -> None:
        gives_book = gives_book and message.ts_ns != NO_TIME
        self._taken.append((message, gives_book, progress.lost))
        progress.has_book = True
        progress.sequence = message.sequence
        progress.lost = progress.lost and not gives_book

    def _forget_before(self, now_ns: int) -> None:
        """Each kept update holds on to its whole batch, so a quiet symbol's must go."""
        for progress in self._symbols.values():
            while progress.recent and progress.recent[0].ts_ns < now_ns - _RECENT_NS:
                progress.recent.popleft()

    def _collect(self, batch: Messages) -> Messages:
        taken, self._taken = self._taken, []
        parts = [batch]
        rows = []
        for message, _, _ in taken:
            if message.batch is batch:
                rows.append(message.row)
            else:
                rows.append(len(batch) + len(parts) - 1)
                parts.append(message.batch[message.row : message.row + 1])
        arranged = concat_messages(parts)[np.array(rows, np.intp)]
        gives_book = np.array([gives for _, gives, _ in taken], np.bool_)
        after_loss = np.array([lost for _, _, lost in taken], np.bool_)
        ts_ns = np.where(gives_book, arranged.ts_ns, NO_TIME)
        return replace(arranged, ts_ns=ts_ns, after_loss=after_loss)


def _fit(progress: _Progress, update: _Numbered) -> Fit:
    if not progress.has_book:
        return Fit.NO_SNAPSHOT
    return fit_of(progress.sequence, update.previous, update.sequence)


def _is_later(update: _Numbered, snapshot: _Numbered) -> bool:
    return update.sequence is None or update.sequence > (snapshot.sequence or 0)
