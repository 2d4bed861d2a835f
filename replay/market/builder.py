"""The book builder: full books kept up to date from snapshots and changed levels."""

from dataclasses import dataclass, field
from enum import Enum

import msgspec
import numpy as np
from numba import njit
from numpy.typing import NDArray

from replay.errors import DataError
from replay.market.books import DEPTH

MAX_SYMBOLS = 10_000
MAX_LEVELS = 20_000  # a side; past this the builder forgets the level furthest from the best


class Fit(Enum):
    """How an update stands to the book that it is meant for."""

    FOLLOWS = "follows"
    NO_SNAPSHOT = "no_snapshot"
    GAP = "sequence_gap"
    STALE = "stale_update"


@dataclass(slots=True)
class _Book:
    # (2, capacity, 2): each side's rank and size. The rank is a bid's price or an ask's negated, and rises, so that
    # the best level comes last and the common change near it moves little.
    ladder: NDArray[np.float64] = field(default_factory=lambda: np.empty((2, 0, 2)))
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(2, np.int64))
    sequence: int | None = None


class _State(msgspec.Struct, array_like=True):
    books: dict[str, tuple[int | None, bytes, bytes]]
    waiting: list[str]


class Builder:
    """A symbol has a book that is known to be right, or it is `waiting` for a snapshot."""

    def __init__(self, state: bytes = b"") -> None:
        self._books: dict[str, _Book] = {}
        self.waiting: set[str] = set()
        if state:
            self._restore(state)

    def has_room(self, symbol: str) -> bool:
        return (
            symbol in self._books
            or symbol in self.waiting
            or len(self._books) + len(self.waiting) < MAX_SYMBOLS
        )

    def check(self, symbol: str, previous: int | None = None, sequence: int | None = None) -> Fit:
        """Whether the update from `previous` to `sequence` may be applied. One that is too new loses the book."""
        book = self._books.get(symbol)
        if book is None:
            self.waiting.add(symbol)
            return Fit.NO_SNAPSHOT
        if (
            book.sequence is None
            or previous is None
            or sequence is None
            or previous == book.sequence
        ):
            return Fit.FOLLOWS
        if sequence <= book.sequence:
            return Fit.STALE
        if (
            previous < book.sequence
        ):  # sizes are absolute, so the part that the book already holds does no harm
            return Fit.FOLLOWS
        self.lose(symbol)
        return Fit.GAP

    def apply(
        self,
        symbol: str,
        changes: NDArray[np.float64],
        ends: NDArray[np.int64],
        snapshots: NDArray[np.bool_],
        sequence: int | None = None,
    ) -> NDArray[np.float64]:
        """The (messages, 40) books after each of a symbol's messages, the first of which is a snapshot or follows.

        `changes` is (levels, 3): side, price, size. Message i holds those up to `ends[i]`.
        """
        book = self._books.get(symbol) or self._books.setdefault(symbol, _Book())
        self.waiting.discard(symbol)
        out = np.empty((len(ends), 4 * DEPTH))
        while not _apply(book.ladder, book.counts, changes, ends, snapshots, out):
            book.ladder = np.pad(book.ladder, ((0, 0), (0, book.ladder.shape[1] + 64), (0, 0)))
        book.sequence = sequence
        return out

    def apply_one(
        self, symbol: str, changes: NDArray[np.float64], snapshot: bool, sequence: int | None
    ) -> NDArray[np.float64]:
        """The (1, 40) book after one message."""
        return self.apply(symbol, changes, np.array([len(changes)]), np.array([snapshot]), sequence)

    def lose(self, symbol: str) -> None:
        if self._books.pop(symbol, None):
            self.waiting.add(symbol)

    def lose_all(self) -> None:
        self.waiting.update(self._books)
        self._books.clear()

    def doubt(self, symbol: str | None) -> None:
        """An update of this symbol (None: of any) may be lost. A numbered book stays: its next update will tell."""
        for name in list(self._books) if symbol is None else [symbol]:
            if name in self._books and self._books[name].sequence is None:
                self.lose(name)

    def dump(self) -> bytes:
        """The whole state, which is empty as long as no incremental message has come."""
        books = {
            symbol: (
                book.sequence,
                *(book.ladder[side, : book.counts[side]].tobytes() for side in range(2)),
            )
            for symbol, book in self._books.items()
        }
        return (
            msgspec.msgpack.encode((books, sorted(self.waiting))) if books or self.waiting else b""
        )

    def _restore(self, state: bytes) -> None:
        try:
            saved = msgspec.msgpack.decode(state, type=_State)
            for symbol, (sequence, asks, bids) in saved.books.items():
                sides = [np.frombuffer(side).reshape(-1, 2) for side in (asks, bids)]
                counts = np.array([len(side) for side in sides])
                ladder = np.stack(
                    [np.pad(side, ((0, counts.max() - len(side)), (0, 0))) for side in sides]
                )
                self._books[symbol] = _Book(np.ascontiguousarray(ladder), counts, sequence)
        except ValueError as error:
            raise DataError(f"the book builder's saved state is damaged: {error}") from error
        self.waiting.update(saved.waiting)


@njit(cache=True, nogil=True)
def _apply(
    ladder: NDArray[np.float64],
    counts: NDArray[np.int64],
    changes: NDArray[np.float64],
    ends: NDArray[np.int64],
    snapshots: NDArray[np.bool_],
    out: NDArray[np.float64],
) -> bool:
    """False, with nothing changed, if the ladder may be too short."""
    if ladder.shape[1] < min(max(counts[0], counts[1]) + len(changes), MAX_LEVELS):
        return False
    start = 0
    for message, end in enumerate(ends):
        if snapshots[message]:
            counts[0] = counts[1] = 0
        # Feeds list the best level first. Taken in that order, each level of a snapshot would move all the others.
        backwards = snapshots[message] and _best_first(changes[start:end])
        for row in range(end - 1, start - 1, -1) if backwards else range(start, end, 1):
            side = int(changes[row, 0])
            counts[side] = _set(
                ladder[side], counts[side], (2 * side - 1) * changes[row, 1], changes[row, 2]
            )
        _best(ladder, counts, out[message])
        start = end
    return True


@njit(cache=True)
def _best_first(changes: NDArray[np.float64]) -> bool:
    """Whether each side runs strictly away from the best, so that no price comes twice."""
    ask, bid = -np.inf, np.inf
    for row in range(len(changes)):
        price = changes[row, 1]
        if changes[row, 0] == 0 and price > ask:
            ask = price
        elif changes[row, 0] == 1 and price < bid:
            bid = price
        else:
            return False
    return True


@njit(cache=True)
def _set(side: NDArray[np.float64], count: int, rank: float, size: float) -> int:
    """Set or delete one level, and return the side's new count."""
    at = int(np.searchsorted(side[:count, 0], rank))
    if at < count and side[at, 0] == rank:
        side[at, 1] = size
        if size == 0:
            _remove(side, at, count)
            return count - 1
        return count
    if size == 0 or (count == MAX_LEVELS and at == 0):
        return count
    if count == MAX_LEVELS:
        _remove(side, 0, count)
        at, count = at - 1, count - 1
    for level in range(count, at, -1):
        side[level, 0], side[level, 1] = side[level - 1, 0], side[level - 1, 1]
    side[at, 0], side[at, 1] = rank, size
    return count + 1


@njit(cache=True)
def _remove(side: NDArray[np.float64], at: int, count: int) -> None:
    for level in range(at, count - 1):
        side[level, 0], side[level, 1] = side[level + 1, 0], side[level + 1, 1]


@njit(cache=True)
def _best(ladder: NDArray[np.float64], counts: NDArray[np.int64], out: NDArray[np.float64]) -> None:
    out[:] = np.nan
    for side in range(2):
        for level in range(min(DEPTH, counts[side])):
            out[4 * level + 2 * side] = (2 * side - 1) * ladder[side, counts[side] - 1 - level, 0]
            out[4 * level + 2 * side + 1] = ladder[side, counts[side] - 1 - level, 1]
