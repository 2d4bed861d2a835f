"""Snapshots, changed levels and trades in columns: what there is before books are built."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replay.compiling import compiled
from replay.market.books import BOOK_SIZE, Books, concat, new_levels
from replay.market.levels import fill_book

# The kinds of message. A WHOLE book stands alone, and a SNAPSHOT starts the book that each UPDATE
# changes. A FETCHED snapshot was asked for apart from the updates, so only its number places it.
WHOLE, SNAPSHOT, FETCHED, UPDATE, TRADE = range(5)
# These only tell of others: an update of this symbol, or of any, could not be read; or the next
# message has this `sequence` in its connection's count, and says the flags in `previous`.
LOST, LOST_ANY, COUNT = range(5, 8)
NO_NUMBER = -1
# An update leads from number `previous` to `sequence`. `start` and `end` are rows of `changes`.
# `channel` tells apart an exchange's streams of one symbol, and is 0 for all other messages. One
# above 0 keeps a book of its own.
HEADER = np.dtype(
    [(name, "i8") for name in ("kind", "previous", "sequence", "start", "end", "channel")]
)
_AS_BYTES = f"V{HEADER.itemsize}"  # as which headers are copied far quicker
_book_fields = attrgetter(*(each.name for each in fields(Books)))


@dataclass(slots=True, kw_only=True)
class Messages(Books):
    """Rows that each hold any number of levels. `levels` has no part in the books that they make.

    A message whose time is NO_TIME changes the book, and gives no row of its own.
    """

    header: NDArray[Any]  # (messages,) of HEADER
    changes: NDArray[np.float64]  # (levels, 3) side, price and size

    @classmethod
    def of(
        cls, rows: Books, kind: ArrayLike, ends: ArrayLike, changes: NDArray[np.float64]
    ) -> Self:
        """Messages with the symbols and times of `rows`. Each holds the changes up to its end."""
        header = np.zeros(len(rows), HEADER)
        header["kind"] = kind
        header["previous"] = header["sequence"] = NO_NUMBER
        header["end"] = ends
        header["start"] = np.append(0, header["end"])[:-1]
        return cls(*_book_fields(rows), header=header, changes=changes)

    @property
    def kind(self) -> NDArray[np.int64]:
        return self.header["kind"]

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        header = self.header.view(_AS_BYTES)[rows].view(HEADER)
        return replace(Books.__getitem__(self, rows), header=header)

    def taken(self, rows: NDArray[np.intp]) -> Self:
        """These rows, with no copy if they are all the rows in order."""
        is_all = len(rows) == len(self) and (rows[1:] > rows[:-1]).all()
        return self if is_all else self[rows]

    def packed(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The changes of these messages alone, end to end, and where each message ends."""
        starts = self.header["start"]
        lengths = self.header["end"] - starts
        ends = lengths.cumsum()
        shifts = starts - (ends - lengths)
        if not len(self) or (shifts == shifts[0]).all():
            return self.changes[starts[0] if len(self) else 0 :][: lengths.sum()], ends
        return self.changes[np.repeat(shifts, lengths) + np.arange(ends[-1])], ends

    def summed(self) -> Self:
        """Where a snapshot lists several orders at one price, give the last their total size."""
        _sum_orders(self.header, self.changes)
        return self

    def own_books(self, is_building: bool = False) -> NDArray[np.float64]:
        """(messages, 40) the book that each whole book or fetched snapshot is, and else NaN.

        With `is_building`, the rows of snapshots and updates are left unset for a Ladder to fill.
        """
        levels = new_levels(len(self), BOOK_SIZE)
        _fill_own_books(self.header, self.changes, is_building, levels)
        return levels

    def with_levels(self, levels: NDArray[np.float64]) -> Books:
        books = Books(*_book_fields(self))
        books.levels = levels
        return books


def concat_messages(batches: Sequence[Any]) -> Messages:
    """The batches one after another. Any empty batch may be among them."""
    filled = [batch for batch in batches if len(batch)]
    if len(filled) < 2:
        return filled[0] if filled else Messages.of(Books.empty(), WHOLE, 0, np.empty((0, 3)))
    header = np.concatenate([batch.header.view(_AS_BYTES) for batch in filled]).view(HEADER)
    changes = np.concatenate([batch.packed()[0] for batch in filled])
    lengths = header["end"] - header["start"]
    header["end"] = lengths.cumsum()
    header["start"] = header["end"] - lengths
    return Messages(*_book_fields(concat(filled)), header=header, changes=changes)


@compiled(nogil=True)
def _fill_own_books(
    header: NDArray[Any], changes: NDArray[np.float64], is_building: bool, out: NDArray[np.float64]
) -> None:
    for row, message in enumerate(header):
        if not (is_building and message["kind"] in (SNAPSHOT, UPDATE)):
            end = message["end"] if message["kind"] in (WHOLE, FETCHED) else 0
            fill_book(out, row, changes, message["start"], end)


@compiled(nogil=True)
def _sum_orders(header: NDArray[Any], changes: NDArray[np.float64]) -> None:
    for message in header:
        for at in range(message["start"] + 1, message["end"] if message["kind"] == SNAPSHOT else 0):
            if changes[at, 0] == changes[at - 1, 0] and changes[at, 1] == changes[at - 1, 1]:
                changes[at, 2] += changes[at - 1, 2]
