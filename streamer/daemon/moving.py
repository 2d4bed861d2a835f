"""The rows of symbols that live on another partition, while it is open whether they move here."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.market.books import Books, concat

_MOST_ROWS = 50_000  # then the partition is read no further until some are settled


class Wait(NamedTuple):
    """One symbol's waiting rows."""

    books: int
    first_ns: int  # the time of its first book, or of its first trade if it has no book
    last_ns: int
    record_ms: int  # the broker's timestamp of the batch that brought the first row
    since_ns: int  # the wall clock then


class MovingRows:
    """Holds rows back, so that the partition's other symbols are served meanwhile."""

    def __init__(self) -> None:
        self.symbols: dict[str, tuple[int, int]] = {}  # each with its `record_ms` and `since_ns`
        self._pieces: list[Books] = []
        self._rows = 0

    @property
    def is_full(self) -> bool:
        return self._rows >= _MOST_ROWS

    def rows(self) -> Books:
        self._pieces = [concat(self._pieces)]
        return self._pieces[0]

    def add(self, books: Books, record_ms: int) -> None:
        used, symbol_id = np.unique(books.symbol_id, return_inverse=True)
        names = tuple(books.symbols[number] for number in used)
        for name in names:
            self.symbols.setdefault(name, (record_ms, time.time_ns()))
        self._pieces.append(replace(books, symbols=names, symbol_id=symbol_id.astype(np.int32)))
        self._rows += len(books)

    def take(self, symbols: Collection[str], last_ns: int | None = None) -> Books:
        """Remove and return the symbols' rows, or those up to a time."""
        rows = self.rows()
        taken = rows_of(rows, symbols)
        if last_ns is not None:
            taken &= rows.source_ns <= last_ns
        left = rows[~taken]
        self._pieces = [left]
        self._rows = len(left)
        staying = {left.symbols[number] for number in np.unique(left.symbol_id)}
        self.symbols = {name: since for name, since in self.symbols.items() if name in staying}
        return rows[taken]

    def waits(self) -> dict[str, Wait]:
        rows = self.rows()
        source_ns = rows.source_ns
        is_book = ~rows.is_trade
        order = np.argsort(rows.symbol_id, kind="stable")
        waits = {}
        for own in filter(len, np.split(order, np.flatnonzero(np.diff(rows.symbol_id[order])) + 1)):
            name = rows.symbols[rows.symbol_id[own[0]]]
            books = own[is_book[own]]
            times = source_ns[books if len(books) else own]
            waits[name] = Wait(len(books), int(times[0]), int(times.max()), *self.symbols[name])
        return waits


def rows_of(books: Books, symbols: Collection[str]) -> NDArray[np.bool_]:
    """(rows,) whether each row belongs to one of the symbols."""
    wanted = np.array([symbol in symbols for symbol in books.symbols], np.bool_)
    return wanted[books.symbol_id]
