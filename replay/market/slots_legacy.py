"""Symbols numbered in order of arrival, with their state in arrays indexed by that number."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.market.books import Books


class Slots:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.number: dict[str, int] = {}
        self.arrays: dict[str, NDArray[Any]] = {}  # (at least the number of slots, ...)
        self._symbols: Sequence[str] = ()
        self._lookup = np.empty(0, np.int32)  # the slots of `_symbols`, if they all have one

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.arrays[name][: len(self)]

    def declare(self, **arrays: NDArray[Any]) -> None:
        """Add state, as arrays of zeros for one slot, before any symbol is added."""
        self.arrays |= arrays

    def add(self, symbol: str, state: Mapping[str, NDArray[Any]] | None = None) -> int:
        """The symbol's slot, new if it has none, and set to `state` if that is given."""
        slot = self.number.setdefault(symbol, len(self))
        if slot == len(self):
            self.names.append(symbol)
        for name, array in self.arrays.items():
            if slot == len(array):
                self.arrays[name] = np.concatenate([array, np.zeros_like(array)])
            if state is not None:
                self.arrays[name][slot] = state[name]
        return slot

    def numbered(self, books: Books) -> Books:
        """The same books with slots for symbol ids. A symbol gets a slot with its first book."""
        slot = (
            self._lookup.take(books.symbol_id)
            if books.symbols == self._symbols
            else self._look_up(books)
        )
        return Books(
            self.names, slot, books.ts_ns, books.levels,
            books.published, books.after_loss, books.recorded_ns, books.origin, None, None, books.priced,
        )  # fmt: skip

    def _look_up(self, books: Books) -> NDArray[np.int32]:
        for symbol in present(
            books, among={symbol for symbol in books.symbols if symbol not in self.number}
        ):
            self.add(symbol)
        numbers = [self.number.get(symbol, -1) for symbol in books.symbols]
        lookup = np.array(numbers, np.int32)
        if -1 not in numbers:
            self._symbols, self._lookup = books.symbols[:], lookup
        return lookup.take(books.symbol_id)


def present(books: Books, among: set[str]) -> list[str]:
    """Those of the symbols that have a book here, in order of arrival."""
    if not among:
        return []
    ids, first = np.unique(books.symbol_id, return_index=True)
    return [symbol for number in ids[first.argsort()] if (symbol := books.symbols[number]) in among]
