"""The order in which a file's numbered snapshots and updates apply."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.files.read_state import Reading
from replay.files.series import rows_by_symbol
from replay.market.books import NO_TIME
from replay.market.builder import Fit, fit_of
from replay.market.messages import FETCHED, SNAPSHOT, UPDATE, Messages, concat_messages

# A fetched snapshot arrives later than the updates that follow it, so these are kept a while.
_RECENT_UPDATES = 2000
_RECENT_NS = 60 * 10**9


class _Numbered(msgspec.Struct, gc=False):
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


class NumberOrder:
    """Puts numbered messages in the order in which they apply, and leaves out those that cannot."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.passed_over = 0
        self._name = name
        self._reading = reading
        self._symbols: dict[str, _Progress] = defaultdict(_Progress)
        self._taken: list[tuple[_Numbered, bool, bool]] = []  # gives a book; comes after a loss

    def arrange(self, batch: Messages) -> Messages:
        arranged = self._in_sequence(batch) or self._one_by_one(batch)
        self._forget_before(int(np.median(batch.ts_ns[batch.ts_ns > 0][-9:].tolist() or [0])))
        return arranged

    def _in_sequence(self, batch: Messages) -> Messages | None:
        """The usual batch, in which each update follows the one before it exactly."""
        if np.any((batch.kind == SNAPSHOT) | (batch.kind == FETCHED)):
            return None
        updates = np.flatnonzero(batch.kind == UPDATE)
        chains = {symbol: updates[rows] for symbol, rows in rows_by_symbol(batch[updates])}
        for symbol, rows in chains.items():
            progress = self._symbols[symbol]
            if not progress.has_book or progress.lost or progress.early or not progress.sequence:
                return None
            before = np.append(progress.sequence, batch.header["sequence"][rows])
            if (before < 0).any() or (batch.header["previous"][rows] != before[:-1]).any():
                return None
        for symbol, rows in chains.items():
            progress = self._symbols[symbol]
            progress.recent.extend(_numbered(batch, rows[-_RECENT_UPDATES:]))
            progress.sequence = progress.recent[-1].sequence
        return _with_losses(batch, np.zeros(len(batch), np.bool_))

    def _one_by_one(self, batch: Messages) -> Messages:
        messages = _numbered(batch, np.arange(len(batch)))
        each = zip(batch.symbol_id.tolist(), batch.kind.tolist(), messages, strict=True)
        for symbol_id, kind, message in each:
            symbol = batch.symbols[symbol_id]
            if kind == UPDATE:
                self._add_update(symbol, message)
            elif kind == FETCHED and message.sequence is not None:
                self._add_fetched(symbol, message)
            elif kind in (SNAPSHOT, FETCHED):
                self._take(self._symbols[symbol], message)
            else:
                self._taken.append((message, True, False))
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
        return _with_losses(replace(arranged, ts_ns=ts_ns), after_loss)


def _with_losses(batch: Messages, lost: NDArray[np.bool_]) -> Messages:
    return replace(batch, after_loss=lost if batch.after_loss is None else lost | batch.after_loss)


def _numbered(batch: Messages, rows: NDArray[np.intp]) -> Iterator[_Numbered]:
    previous, sequence = (
        [None if number < 0 else number for number in batch.header[name][rows].tolist()]
        for name in ("previous", "sequence")
    )
    ts_ns = batch.ts_ns[rows].tolist()
    return map(_Numbered, repeat(batch), rows.tolist(), ts_ns, previous, sequence)


def _fit(progress: _Progress, update: _Numbered) -> Fit:
    if not progress.has_book:
        return Fit.NO_SNAPSHOT
    return fit_of(progress.sequence, update.previous, update.sequence)


def _is_later(update: _Numbered, snapshot: _Numbered) -> bool:
    return update.sequence is None or update.sequence > (snapshot.sequence or 0)
