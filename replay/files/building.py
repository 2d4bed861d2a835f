"""From a file's snapshots and updates to its books."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from replay.errors import DataError
from replay.files.numbering import NumberOrder
from replay.files.read_state import Reading
from replay.files.series import rows_by_symbol
from replay.market.books import NO_TIME, Books
from replay.market.builder import MAX_SYMBOLS, Builder
from replay.market.levels import WIDTH, whole_books
from replay.market.messages import (
    NO_NUMBER,
    TRADE,
    UPDATE,
    WHOLE,
    Messages,
)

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
    order = NumberOrder(name, reading)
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
        given = messages.ts_ns != NO_TIME
        whole = np.flatnonzero(messages.kind == WHOLE)
        built = np.flatnonzero((messages.kind != WHOLE) & (messages.kind != TRADE))
        parts = [(whole, whole_books(*messages.taken(whole).packed()))]
        for symbol, places in rows_by_symbol(messages.taken(built)):
            rows = built[places]
            snapshots = messages.kind[rows] != UPDATE
            early = self._early(symbol, snapshots)
            given[rows[:early]] = False
            if early < len(rows):
                changes, ends = messages.taken(rows[early:]).packed()
                books = self.builder.apply(symbol, changes, ends, snapshots[early:])
                parts.append((rows[early:], books))
                self.has_updated |= not snapshots[early:].all()
        levels = _in_rows(len(messages), parts)
        self._books += int(given.sum())
        made = messages.with_levels(levels)
        return made if given.all() else made[given]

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


def _in_rows(
    count: int, parts: Sequence[tuple[NDArray[np.intp], NDArray[np.float64]]]
) -> NDArray[np.float64]:
    """(count, 40) with each part's books in its rows, and NaN in the others."""
    if len(parts[-1][0]) == count:
        return parts[-1][1]
    levels = np.full((count, WIDTH), np.nan)
    for rows, books in parts:
        levels[rows] = books
    return levels
