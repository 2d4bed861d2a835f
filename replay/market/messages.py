"""Snapshots and changed levels in columns: what files hold before their books are built."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replay.market.books import Books, concat

# The kinds of message. A WHOLE book stands alone, and a SNAPSHOT starts the book that each UPDATE
# changes. A FETCHED snapshot was asked for apart from the updates, so only its number places it.
WHOLE, SNAPSHOT, FETCHED, UPDATE, TRADE = range(5)
NO_NUMBER = -1
_HEADER = np.dtype(
    [("kind", "i8"), ("previous", "i8"), ("sequence", "i8"), ("start", "i8"), ("end", "i8")]
)


@dataclass(slots=True, kw_only=True)
class Messages(Books):
    """Rows that each hold any number of levels. `levels` has no part in the books that they make.

    A message whose time is NO_TIME changes the book, and gives no row of its own.
    """

    header: NDArray[Any]  # (messages,) kind, previous, sequence, and start and end in `changes`
    changes: NDArray[np.float64]  # (levels, 3) side, price and size

    @classmethod
    def of(
        cls, rows: Books, kind: ArrayLike, ends: ArrayLike, changes: NDArray[np.float64]
    ) -> Self:
        """Messages with the symbols and times of `rows`. Each holds the changes up to its end."""
        header = np.empty(len(rows), _HEADER)
        header["kind"] = kind
        header["previous"] = header["sequence"] = NO_NUMBER
        header["end"] = ends
        header["start"] = np.append(0, header["end"])[:-1]
        return cls(**_book_fields(rows), header=header, changes=changes)

    @property
    def kind(self) -> NDArray[np.int64]:
        return self.header["kind"]

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        header = self.header.view(f"V{_HEADER.itemsize}")[rows]  # as bytes, it copies far quicker
        return replace(Books.__getitem__(self, rows), header=header.view(_HEADER))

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

    def with_levels(self, levels: NDArray[np.float64]) -> Books:
        return replace(Books(**_book_fields(self)), levels=levels)


def concat_messages(batches: Sequence[Any]) -> Messages:
    """The batches one after another. Any empty batch may be among them."""
    filled = [batch for batch in batches if len(batch)]
    if len(filled) < 2:
        return filled[0] if filled else Messages.of(Books.empty(), WHOLE, 0, np.empty((0, 3)))
    as_bytes = [batch.header.view(f"V{_HEADER.itemsize}") for batch in filled]
    header = np.concatenate(as_bytes).view(_HEADER)
    changes = np.concatenate([batch.packed()[0] for batch in filled])
    ends = (header["end"] - header["start"]).cumsum()
    joined = Messages.of(concat(filled), header["kind"], ends, changes)
    joined.header["previous"] = header["previous"]
    joined.header["sequence"] = header["sequence"]
    return joined


def _book_fields(books: Books) -> dict[str, Any]:
    return {each.name: getattr(books, each.name) for each in fields(Books)}
