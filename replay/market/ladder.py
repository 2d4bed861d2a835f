"""The levels of one full book, and the compiled loop that changes them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replay.compiling import compiled, inlined
from replay.market.books import DEPTH
from replay.market.levels import ASK, BID
from replay.market.messages import UPDATE, Messages

MAX_LEVELS = 20_000  # a side; past this the level furthest from the best is forgotten


class Ladder:
    """All the known levels of one book, of which each row of Books shows the best ten."""

    def __init__(self, asks: bytes = b"", bids: bytes = b"") -> None:
        """The sides are as `saved` gives them."""
        sides = [np.frombuffer(side).reshape(-1, 2) for side in (asks, bids)]
        self._counts = np.array([len(side) for side in sides])
        # (2, capacity, 2): each side's rank and size. The rank is a bid's price or an ask's
        # negated. It rises, so the best level comes last and a change near it moves little.
        self._levels = np.empty((2, max(map(len, sides)) + 32, 2))
        for side, levels in enumerate(sides):
            self._levels[side, : len(levels)] = levels

    def __len__(self) -> int:
        return int(self._counts.sum())

    def saved(self) -> tuple[bytes, bytes]:
        asks, bids = (self._levels[side, : self._counts[side]] for side in (ASK, BID))
        return asks.tobytes(), bids.tobytes()

    def apply(
        self, messages: Messages, rows: ArrayLike, uncross: bool, out: NDArray[np.float64]
    ) -> int:
        """Apply these snapshots and updates, and write the book after each to its row of `out`.

        With `uncross`, an old level goes when an update crosses it, since its delete was missed.
        Returns how many went that way.
        """
        given = (messages.header, messages.changes, np.asarray(rows), uncross, out)
        while (dropped := _apply(self._levels, self._counts, *given)) < 0:
            self._levels = np.concatenate([self._levels, self._levels], axis=1)
        return dropped


@compiled(nogil=True)
def _apply(
    ladder: NDArray[np.float64],
    counts: NDArray[np.int64],
    header: NDArray[Any],
    changes: NDArray[np.float64],
    rows: NDArray[np.intp],
    uncross: bool,
    out: NDArray[np.float64],
) -> int:
    """Returns how many crossed levels went; or -1, with nothing changed, for a longer ladder."""
    most = max(counts[ASK], counts[BID])
    for row in rows:
        most += header[row]["end"] - header[row]["start"]
    if ladder.shape[1] < min(most, MAX_LEVELS):
        return -1
    dropped = 0
    for row in rows:
        start = header[row]["start"]
        end = header[row]["end"]
        is_update = header[row]["kind"] == UPDATE
        if not is_update:
            counts[ASK] = counts[BID] = 0
        # Feeds list the best level first. In that order each would move all those before it.
        backwards = not is_update and _is_best_first(changes, start, end)
        for step in range(end - start):
            at = end - 1 - step if backwards else start + step
            side = int(changes[at, 0])
            rank = (2 * side - 1) * changes[at, 1]
            counts[side] = _set_level(ladder, side, counts[side], rank, changes[at, 2])
        if uncross and is_update:
            dropped += _drop_crossed(ladder, counts, changes, start, end)
        _copy_best(ladder, counts, out, row)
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
    at = int(np.searchsorted(ladder[side, :count, 0], rank))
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
