"""The book builder: full books kept up to date from snapshots and changed levels."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.errors import DataError
from replay.market.books import DEPTH
from replay.market.levels import ASK, BID, WIDTH

MAX_SYMBOLS = 10_000
MAX_LEVELS = 20_000  # a side; past this the builder forgets the level furthest from the best
_PROVING_MESSAGES = 10  # a symbol with fewer has not filled a window, and may be junk
_MAX_STRANGERS = 256  # waiting symbols that never proved themselves; the oldest is forgotten


class Fit(Enum):
    """How an update stands to the book that it is meant for."""

    FOLLOWS = "follows"
    NO_SNAPSHOT = "no_snapshot"
    GAP = "sequence_gap"
    STALE = "stale_update"


def fit_of(held: int | None, previous: int | None, sequence: int | None) -> Fit:
    """How the update from `previous` to `sequence` stands to a book that is at number `held`."""
    if held is None or previous is None or sequence is None or previous == held:
        return Fit.FOLLOWS
    if sequence <= held:
        return Fit.STALE
    # Sizes are absolute, so the part of an update that the book already holds does no harm.
    return Fit.FOLLOWS if previous < held else Fit.GAP


@dataclass(slots=True)
class _Book:
    # (2, capacity, 2): each side's rank and size. The rank is a bid's price or an ask's negated.
    # It rises, so that the best level comes last and the common change near it moves little.
    ladder: NDArray[np.float64] = field(default_factory=lambda: np.empty((2, 0, 2)))
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(2, np.int64))
    sequence: int | None = None


class _SavedBuilder(msgspec.Struct, array_like=True):
    books: dict[str, tuple[int | None, bytes, bytes]]  # sequence, asks, bids
    waiting: list[str]
    unproven: dict[str, int] = {}
    strangers: list[str] = []


class Builder:
    """Keeps each symbol's book while it is known to be right. Otherwise the symbol is `waiting`.

    Junk symbols cannot lock real ones out: an update alone takes no room, and when the builder is
    full, the oldest book that has had only a few messages gives way.
    """

    def __init__(self, state: bytes = b"", *, uncross: bool = False) -> None:
        """With `uncross`, an old level goes when an update crosses it: its delete was missed."""
        self.waiting: set[str] = set()
        self.uncrossed = 0  # how many levels went that way
        self._uncross = uncross
        self._books: dict[str, _Book] = {}
        self._unproven: dict[str, int] = {}  # each young book's count of messages, oldest first
        self._strangers: dict[str, None] = {}  # oldest first
        if state:
            self._restore(state)

    def has_room(self, symbol: str) -> bool:
        """Whether a snapshot of this symbol may be applied."""
        return symbol in self._books or len(self._books) < MAX_SYMBOLS or bool(self._unproven)

    def check(self, symbol: str, previous: int | None = None, sequence: int | None = None) -> Fit:
        """How the update from `previous` to `sequence` fits. One after a gap loses the book."""
        book = self._books.get(symbol)
        if book is None:
            if symbol not in self.waiting:
                self._add_stranger(symbol)
            return Fit.NO_SNAPSHOT
        fit = fit_of(book.sequence, previous, sequence)
        if fit is Fit.GAP:
            self.lose(symbol)
        return fit

    def apply(
        self,
        symbol: str,
        changes: NDArray[np.float64],
        ends: NDArray[np.int64],
        snapshots: NDArray[np.bool_],
        sequence: int | None = None,
    ) -> NDArray[np.float64]:
        """The (messages, 40) books after each of a symbol's messages.

        `changes` is (levels, 3): side, price, size. Message i holds those up to `ends[i]`. The
        first message is a snapshot, or follows the book.
        """
        book = self._books.get(symbol) or self._add_book(symbol)
        if symbol in self._unproven:
            self._unproven[symbol] += len(ends)
            if self._unproven[symbol] >= _PROVING_MESSAGES:
                del self._unproven[symbol]
        out = np.empty((len(ends), WIDTH))
        while (
            dropped := _apply(
                book.ladder, book.counts, changes, ends, snapshots, self._uncross, out
            )
        ) < 0:
            book.ladder = np.pad(book.ladder, ((0, 0), (0, book.ladder.shape[1] + 64), (0, 0)))
        self.uncrossed += dropped
        book.sequence = sequence
        return out

    def apply_one(
        self, symbol: str, changes: NDArray[np.float64], snapshot: bool, sequence: int | None
    ) -> NDArray[np.float64]:
        """The (1, 40) book after one message."""
        return self.apply(symbol, changes, np.array([len(changes)]), np.array([snapshot]), sequence)

    def lose(self, symbol: str) -> None:
        """Forget the symbol's book, so that it waits for a snapshot."""
        if self._books.pop(symbol, None) is None:
            return
        if self._unproven.pop(symbol, None) is None:
            self.waiting.add(symbol)
        else:
            self._add_stranger(symbol)

    def lose_all(self) -> None:
        for symbol in list(self._books):
            self.lose(symbol)

    def forget(self, symbols: Iterable[str]) -> None:
        """Drop all that is known of these symbols."""
        for symbol in symbols:
            self._books.pop(symbol, None)
            self._unproven.pop(symbol, None)
            self._strangers.pop(symbol, None)
            self.waiting.discard(symbol)

    def adopt(self, other: "Builder", symbols: Iterable[str]) -> None:
        """Replace all that is known of these symbols with the books that another builder has."""
        for symbol in symbols:
            self.forget([symbol])
            if symbol in other._books and self.has_room(symbol):
                self.waiting.add(symbol)  # so that it counts as proven
                self._add_book(symbol)
                self._books[symbol] = other._books[symbol]

    def doubt(self, symbol: str | None) -> None:
        """An update of this symbol (None: of any) may be lost.

        A numbered book stays, as its next update will tell.
        """
        for name in list(self._books) if symbol is None else [symbol]:
            if name in self._books and self._books[name].sequence is None:
                self.lose(name)

    def dump(self) -> bytes:
        """The whole state, which is empty as long as no incremental message has come."""
        if not self._books and not self.waiting:
            return b""
        books = {
            symbol: (book.sequence, _side_bytes(book, ASK), _side_bytes(book, BID))
            for symbol, book in self._books.items()
        }
        saved = _SavedBuilder(books, sorted(self.waiting), self._unproven, list(self._strangers))
        return msgspec.msgpack.encode(saved)

    def _add_book(self, symbol: str) -> _Book:
        if len(self._books) >= MAX_SYMBOLS and self._unproven:
            self.lose(next(iter(self._unproven)))
        if symbol not in self.waiting or symbol in self._strangers:
            self._unproven[symbol] = 0
        self.waiting.discard(symbol)
        self._strangers.pop(symbol, None)
        return self._books.setdefault(symbol, _Book())

    def _add_stranger(self, symbol: str) -> None:
        self.waiting.add(symbol)
        self._strangers[symbol] = None
        if len(self._strangers) > _MAX_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            self.waiting.discard(oldest)

    def _restore(self, state: bytes) -> None:
        try:
            saved = msgspec.msgpack.decode(state, type=_SavedBuilder)
            for symbol, (sequence, asks, bids) in saved.books.items():
                sides = [np.frombuffer(side).reshape(-1, 2) for side in (asks, bids)]
                counts = np.array([len(side) for side in sides])
                ladder = np.zeros((2, counts.max(), 2))
                for side, levels in enumerate(sides):
                    ladder[side, : len(levels)] = levels
                self._books[symbol] = _Book(ladder, counts, sequence)
        except ValueError as error:
            raise DataError(f"the book builder's saved state is damaged: {error}") from error
        self.waiting.update(saved.waiting)
        self._unproven = saved.unproven
        self._strangers = dict.fromkeys(saved.strangers)


def _side_bytes(book: _Book, side: int) -> bytes:
    return book.ladder[side, : book.counts[side]].tobytes()


@compiled(nogil=True)
def _apply(
    ladder: NDArray[np.float64],
    counts: NDArray[np.int64],
    changes: NDArray[np.float64],
    ends: NDArray[np.int64],
    snapshots: NDArray[np.bool_],
    uncross: bool,
    out: NDArray[np.float64],
) -> int:
    """Returns how many crossed levels went; or -1, with nothing changed, for a longer ladder."""
    if ladder.shape[1] < min(max(counts[ASK], counts[BID]) + len(changes), MAX_LEVELS):
        return -1
    start = dropped = 0
    for message, end in enumerate(ends):
        if snapshots[message]:
            counts[ASK] = counts[BID] = 0
        # Feeds list the best level first. In that order each would move all those before it.
        backwards = snapshots[message] and _is_best_first(changes, start, end)
        for step in range(end - start):
            row = end - 1 - step if backwards else start + step
            side = int(changes[row, 0])
            rank = (2 * side - 1) * changes[row, 1]
            counts[side] = _set_level(ladder, side, counts[side], rank, changes[row, 2])
        if uncross and not snapshots[message]:
            dropped += _drop_crossed(ladder, counts, changes, start, end)
        _copy_best(ladder, counts, out, message)
        start = end
    return dropped


@inlined
def _is_best_first(changes: NDArray[np.float64], start: int, end: int) -> bool:
    """Whether each side runs strictly away from the best, so that no price comes twice."""
    ask = -np.inf
    bid = np.inf
    for row in range(start, end):
        price = changes[row, 1]
        if changes[row, 0] == ASK and price > ask:
            ask = price
        elif changes[row, 0] == BID and price < bid:
            bid = price
        else:
            return False
    return True


@inlined
def _set_level(ladder: NDArray[np.float64], side: int, count: int, rank: float, size: float) -> int:
    """Set or delete one level, and return the side's new count."""
    at = _find_rank(ladder, side, count, rank)
    if at < count and ladder[side, at, 0] == rank:
        ladder[side, at, 1] = size
        return _remove_level(ladder, side, count, at) if size == 0 else count
    if size == 0 or (count == MAX_LEVELS and at == 0):
        return count
    if count == MAX_LEVELS:
        count = _remove_level(ladder, side, count, 0)
        at -= 1
    for level in range(count, at, -1):
        ladder[side, level, 0] = ladder[side, level - 1, 0]
        ladder[side, level, 1] = ladder[side, level - 1, 1]
    ladder[side, at, 0] = rank
    ladder[side, at, 1] = size
    return count + 1


@inlined
def _find_rank(ladder: NDArray[np.float64], side: int, count: int, rank: float) -> int:
    """The first level whose rank is no lower."""
    low = 0
    high = count
    while low < high:
        middle = (low + high) // 2
        if ladder[side, middle, 0] < rank:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _remove_level(ladder: NDArray[np.float64], side: int, count: int, at: int) -> int:
    for level in range(at, count - 1):
        ladder[side, level, 0] = ladder[side, level + 1, 0]
        ladder[side, level, 1] = ladder[side, level + 1, 1]
    return count - 1


@inlined
def _drop_crossed(
    ladder: NDArray[np.float64],
    counts: NDArray[np.int64],
    changes: NDArray[np.float64],
    start: int,
    end: int,
) -> int:
    """While the best levels meet, drop the one that this update did not set, and count those."""
    dropped = 0
    while counts[ASK] and counts[BID]:
        ask = -ladder[ASK, counts[ASK] - 1, 0]
        bid = ladder[BID, counts[BID] - 1, 0]
        if bid < ask:
            break
        new_ask = new_bid = False
        for row in range(start, end):
            new_ask |= changes[row, 0] == ASK and changes[row, 1] == ask
            new_bid |= changes[row, 0] == BID and changes[row, 1] == bid
        if new_ask == new_bid:  # nothing tells which of them is out of date
            break
        counts[BID if new_ask else ASK] -= 1
        dropped += 1
    return dropped


@inlined
def _copy_best(
    ladder: NDArray[np.float64], counts: NDArray[np.int64], out: NDArray[np.float64], book: int
) -> None:
    for side in range(2):
        for level in range(DEPTH):
            at = counts[side] - 1 - level
            column = 4 * level + 2 * side
            out[book, column] = (2 * side - 1) * ladder[side, at, 0] if at >= 0 else np.nan
            out[book, column + 1] = ladder[side, at, 1] if at >= 0 else np.nan
