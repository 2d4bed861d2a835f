"""The rows of symbols that live on another partition, while it is open whether they move here."""

import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.market.books import Books, concat
from streamer.daemon.source import Update

_MOST_ROWS = 50_000  # then the partition is read no further until some are settled
_MOST_BYTES = 16 << 20  # of updates, likewise


class Wait(NamedTuple):
    """One symbol's waiting rows."""

    books: int
    first_ns: int  # the time of its first book, or of its first trade if it has no book
    earliest_ns: int
    rows_before_earliest: int
    first_rows: int  # how many there were when the wait began
    record_ms: int  # the broker's timestamp of the batch that began it
    since_ns: int  # the wall clock then


class MovingRows:
    """Holds rows back, so that the partition's other symbols are served meanwhile."""

    def __init__(self) -> None:
        self.symbols: dict[str, tuple[int, int, int]] = {}  # each with the end of its `Wait`
        self.updates: dict[str, list[Update]] = {}  # by symbol; some rows stand in for these
        self._update_bytes = 0
        self._record_ms = 0  # of the newest batch
        self._pieces: list[Books] = []
        self._rows = 0

    @property
    def is_full(self) -> bool:
        return self._rows >= _MOST_ROWS or self._update_bytes >= _MOST_BYTES

    def rows(self) -> Books:
        self._pieces = [concat(self._pieces)]
        return self._pieces[0]

    def add(self, books: Books, record_ms: int) -> None:
        used, symbol_id = np.unique(books.symbol_id, return_inverse=True)
        names = tuple(books.symbols[number] for number in used)
        self._record_ms = record_ms
        for name, rows in zip(names, np.bincount(symbol_id).tolist(), strict=True):
            self.symbols.setdefault(name, (rows, record_ms, time.time_ns()))
        self._pieces.append(replace(books, symbols=names, symbol_id=symbol_id.astype(np.int32)))
        self._rows += len(books)

    def add_updates(self, updates: Iterable[Update]) -> None:
        for update in updates:
            for symbol in list(self.updates) if update.symbol is None else [update.symbol]:
                own = self.updates.setdefault(symbol, [])
                if update.message.value or not own or own[-1].message.value:  # one loss says it all
                    own.append(update._replace(symbol=symbol))
            self._update_bytes += len(update.message.value or b"")

    def take_updates(self, symbol: str) -> list[Update]:
        updates = self.updates.pop(symbol, [])
        self._update_bytes -= sum(len(update.message.value or b"") for update in updates)
        return updates

    def take(self, symbols: Collection[str]) -> Books:
        """Remove and return the symbols' rows."""
        for symbol in symbols:
            self.symbols.pop(symbol, None)
        return self._take(rows_of(self.rows(), symbols))

    def take_some(self, symbol: str, first_rows: int, before_ns: int) -> Books:
        """Remove and return the symbol's first rows and those before a time. The rest wait anew."""
        rows = self.rows()
        own = rows_of(rows, {symbol})
        taken = own & ((own.cumsum() <= first_rows) | (rows.source_ns < before_ns))
        self.symbols.pop(symbol, None)
        if left := int(own.sum() - taken.sum()):
            self.symbols[symbol] = (left, self._record_ms, time.time_ns())
        return self._take(taken)

    def waits(self) -> dict[str, Wait]:
        rows = self.rows()
        source_ns = rows.source_ns
        is_book = ~rows.is_trade
        order = np.argsort(rows.symbol_id, kind="stable")
        waits = {}
        for own in filter(len, np.split(order, np.flatnonzero(np.diff(rows.symbol_id[order])) + 1)):
            name = rows.symbols[rows.symbol_id[own[0]]]
            books = own[is_book[own]]
            timed = books if len(books) else own
            earliest = timed[source_ns[timed].argmin()]
            waits[name] = Wait(
                len(books),
                int(source_ns[timed[0]]),
                int(source_ns[earliest]),
                int(np.searchsorted(own, earliest)),
                *self.symbols[name],
            )
        return waits

    def _take(self, taken: NDArray[np.bool_]) -> Books:
        rows = self.rows()
        self._pieces = [rows[~taken]]
        self._rows = len(self._pieces[0])
        return rows[taken]


def rows_of(books: Books, symbols: Collection[str]) -> NDArray[np.bool_]:
    """(rows,) whether each row belongs to one of the symbols."""
    wanted = np.array([symbol in symbols for symbol in books.symbols], np.bool_)
    return wanted[books.symbol_id]
