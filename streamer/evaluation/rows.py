"""A store's rows, symbol by symbol and in pieces of bounded size, while a daemon may be writing."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.market.book_table import symbol_ids
from streamer.store.store import Store

Result = TypeVar("Result")

TEXT = pa.dictionary(pa.int32(), pa.string())  # spares decoding the same few words in every row
PIECE_ROWS = 32_768  # fewer would waste calls, and more the processor's cache
GROUP_ROWS = 300_000
_GROUP_SYMBOLS = 200
_MOST_SLICES = 32  # the journal has a few more rows at the start of each run; slices copy nothing
_MOST_THREADS = 3  # each holds a group's rows


class SymbolRows:
    """The rows of a few symbols. `window` holds further arguments of `Store.scan`.

    One symbol is streamed. Several are small ones that share the cost of opening each file, so
    they are read at once.
    """

    def __init__(self, store: Store, symbols: Sequence[str], **window: Any) -> None:
        self.store = store
        self.symbols = symbols
        self._window = window
        self._read: dict[tuple[str, ...], dict[str, pa.Table]] = {}

    def pieces(self, table: str, schema: pa.Schema, symbol: str) -> Iterator[pa.Table]:
        """The symbol's rows in the order of `seq`, which the schema must hold."""
        if len(self.symbols) == 1:
            pieces = self.store.scan(table, symbol=symbol, columns=schema, **self._window)
            yield from in_pieces(pieces, PIECE_ROWS)
            return
        key = (table, *schema.names)
        if key not in self._read:
            named = schema.append(pa.field("symbol", TEXT))
            rows = self.store.read(table, named, symbols=self.symbols, **self._window)
            self._read[key] = by_symbol(rows, "seq")
        if symbol in self._read[key]:
            yield self._read[key][symbol]


class RowStream:
    """Hands out the rows of a stream of tables, in which the column `key` never falls."""

    def __init__(self, pieces: Iterable[pa.Table], schema: pa.Schema, key: str) -> None:
        self._pieces = iter(pieces)
        self._key = key
        self._held = pa.Table.from_batches([], schema)

    def between(self, first: int, last: int) -> pa.Table:
        """The rows whose key lies from `first` to `last`. They and earlier ones are used up."""
        self._held = self._held.slice(self._count_below(first))
        while not len(self._held) or self._held[self._key][-1].as_py() <= last:
            piece = next(self._pieces, None)
            if piece is None:
                break
            self._held = pa.concat_tables([self._held, piece]) if len(self._held) else piece
            self._held = self._held.slice(self._count_below(first))
        rows = self._held.slice(0, self._count_below(last + 1))
        self._held = self._held.slice(len(rows))
        return rows

    def at(self, keys: NDArray[np.int64]) -> pa.Table:
        """A row for each of these rising keys, which is null where the stream has none."""
        rows = self.between(keys[0], keys[-1])
        own = rows[self._key].to_numpy()
        if np.array_equal(own, keys):
            return rows
        place = np.searchsorted(own, keys)
        found = np.append(own, keys[-1] + 1)[place] == keys
        ends = np.flatnonzero(np.diff(place, append=-1) != 1) + 1
        if not found.all() or len(ends) > _MOST_SLICES:
            return rows.take(pa.array(place, mask=~found))
        stretches = pairwise([0, *ends.tolist()])
        return pa.concat_tables(rows.slice(place[start], end - start) for start, end in stretches)

    def _count_below(self, key: int) -> int:
        keys = self._held[self._key]
        if not len(keys) or key <= keys[0].as_py():
            return 0
        if key > keys[-1].as_py():
            return len(keys)
        return int(keys.to_numpy().searchsorted(key))


def by_symbol(rows: pa.Table, order: str) -> dict[str, pa.Table]:
    """Each symbol's rows without the column `symbol`, stably sorted by the column `order`."""
    symbols, symbol_id = symbol_ids(rows["symbol"])
    rows = rows.drop_columns("symbol").take(np.lexsort((rows[order].to_numpy(), symbol_id)))
    counts = np.bincount(symbol_id, minlength=len(symbols))
    starts = counts.cumsum() - counts
    return {
        symbol: rows.slice(start, count)
        for symbol, start, count in zip(symbols, starts, counts, strict=True)
        if count
    }


def in_groups(counts: Mapping[str, int], work: Callable[[list[str]], Result]) -> Iterator[Result]:
    """Apply `work` to groups of symbols on a few threads. `counts` holds each symbol's rows."""
    groups: list[list[str]] = []
    rows = 0
    for symbol in sorted(counts):
        rows += counts[symbol]
        if not groups or rows > GROUP_ROWS or len(groups[-1]) == _GROUP_SYMBOLS:
            groups.append([])
            rows = counts[symbol]
        groups[-1].append(symbol)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        yield from threads.map(work, groups)


def in_pieces(pieces: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """The same rows in pieces of this size, but for the last."""
    held: list[pa.Table] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        while count >= size:
            rows = pa.concat_tables(held)
            yield rows.slice(0, size)
            held = [rows.slice(size)]
            count -= size
    if count:
        yield pa.concat_tables(held)
