"""Symbols get numbers, called slots, and each part keeps a table of records by slot."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.market.books import OPTIONAL, Books

FREE = ""  # the name of a slot whose symbol has been dropped


@dataclass
class Table:
    """One part's state: a record, or an array of records, for each slot. Zeros are a new symbol."""

    allocated: NDArray[Any]  # (capacity, ...); replaced when it grows
    slots: "Slots"

    @property
    def rows(self) -> NDArray[Any]:
        """(slots, ...) the live records. The view is good until a symbol is added."""
        return self.allocated[: len(self.slots)]


class Slots:
    """Gives each symbol a slot, and reuses the slots of symbols that have been dropped."""

    def __init__(self) -> None:
        # Batches keep this list, so it is only appended to. Any other change makes a new one.
        self.names: list[str] = []
        self.number: dict[str, int] = {}
        self.tables: dict[str, Table] = {}
        self.capacity = 1
        self._free: list[int] = []
        self._seen: Sequence[str] = ()  # the symbols of the last batch
        self._lookup = np.empty(0, np.int32)  # their slots, or -1
        self._is_complete = True

    def __len__(self) -> int:
        return len(self.names)

    def declare(self, name: str, record: np.dtype[Any], shape: tuple[int, ...] = ()) -> Table:
        """Add a table of zeros, in place of any that has this name."""
        self.tables[name] = Table(np.zeros((self.capacity, *shape), record), self)
        return self.tables[name]

    def add(self, symbols: Iterable[str]) -> list[str]:
        """Give a slot to each symbol that has none, and return those symbols."""
        new = [symbol for symbol in dict.fromkeys(symbols) if symbol not in self.number]
        if not new:
            return new
        if self._free:
            self.names = self.names.copy()
        for symbol in new:
            if self._free:
                self.number[symbol] = self._free.pop()
                self.names[self.number[symbol]] = symbol
            else:
                self.number[symbol] = len(self.names)
                self.names.append(symbol)
        if len(self) > self.capacity:
            self._grow(max(len(self), 2 * self.capacity))
        self._look_up(())
        return new

    def drop(self, symbols: Iterable[str]) -> list[int]:
        """Clear the symbols' records, and return the slots that this frees."""
        freed = [self.number.pop(symbol) for symbol in symbols if symbol in self.number]
        self.names = self.names.copy()
        for slot in freed:
            self.names[slot] = FREE
        for table in self.tables.values():
            table.allocated[freed] = np.zeros((), table.allocated.dtype)
        self._free += freed
        self._look_up(())
        return freed

    def missing(self, books: Books) -> list[str]:
        """The symbols that have a row in the batch but no slot, in order of arrival."""
        if books.symbols is self.names:  # a look at each of thousands would cost more than a book
            return []
        if books.symbols != self._seen:
            self._look_up(books.symbols)
        if self._is_complete:
            return []
        unknown = books.symbol_id[self._lookup.take(books.symbol_id) < 0]
        return [books.symbols[number] for number in dict.fromkeys(unknown.tolist())]

    def numbered(self, books: Books) -> Books:
        """The same rows with slots for symbol ids. A symbol gets a slot with its first row."""
        if self.add(self.missing(books)):
            self._look_up(books.symbols)
        optional = {name: getattr(books, name) for name in OPTIONAL}
        is_numbered = books.symbols is self.names
        slot = books.symbol_id if is_numbered else self._lookup.take(books.symbol_id)
        return Books(self.names, slot, books.ts_ns, books.levels, priced=books.priced, **optional)

    def _look_up(self, symbols: Sequence[str]) -> None:
        self._seen = symbols[:]
        self._lookup = np.array([self.number.get(symbol, -1) for symbol in symbols], np.int32)
        self._is_complete = bool((self._lookup >= 0).all())

    def _grow(self, capacity: int) -> None:
        for table in self.tables.values():
            old = table.allocated
            table.allocated = np.zeros((capacity, *old.shape[1:]), old.dtype)
            table.allocated[: len(old)] = old
        self.capacity = capacity
