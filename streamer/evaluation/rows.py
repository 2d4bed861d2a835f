"""A store's rows, symbol by symbol and in pieces of bounded size, while a daemon may be writing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.market.book_table import symbol_ids
from streamer.store.store import Store

Result = TypeVar("Result")

TEXT = pa.dictionary(pa.int32(), pa.string())  # spares decoding the same few words in every row
PIECE_ROWS = 32_768  # fewer would waste calls, and more the processor's cache
GROUP_ROWS = 300_000
_GROUP_SYMBOLS = 200
_MOST_THREADS = 3  # each holds a group's rows


@dataclass(frozen=True)
class SymbolRows:
    """One symbol's rows in any store. `window` holds further arguments of `Store.scan`.

    A symbol by itself is streamed. Small symbols come in a `group`, whose rows are read at once
    and kept in `shared`, so that each file is opened only once for all of them.
    """

    symbol: str
    window: Mapping[str, Any] = field(default_factory=dict)
    group: Sequence[str] = ()
    shared: dict[object, dict[str, pa.Table]] = field(default_factory=dict)

    def pieces(self, store: Store, table: str, schema: pa.Schema) -> Iterator[pa.Table]:
        """The symbol's rows in the order of `seq`, which the schema must hold."""
        if len(self.group) < 2:
            pieces = store.scan(table, symbol=self.symbol, columns=schema, **self.window)
            yield from in_pieces(pieces, PIECE_ROWS)
            return
        key = (store, table, *schema.names)
        if key not in self.shared:
            named = schema.append(pa.field("symbol", TEXT))
            rows = store.read(table, named, symbols=self.group, **self.window)
            self.shared[key] = by_symbol(rows, "seq")
        if self.symbol in self.shared[key]:
            yield self.shared[key][self.symbol]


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
        return rows.take(pa.array(place, mask=~found))

    def _count_below(self, key: int) -> int:
        return int(self._held[self._key].to_numpy().searchsorted(key))


def source_times(rows: pa.Table) -> NDArray[np.int64]:
    """(rows,) when each event or trade took place: `recorded_ts` where it has one, or else `ts`."""
    times = [rows[name] for name in ("recorded_ts", "ts") if name in rows.column_names]
    return np.asarray(pc.coalesce(*times).cast(pa.int64()).to_numpy())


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


def for_each_symbol(
    counts: Mapping[str, int], work: Callable[[SymbolRows], Result], **window: Any
) -> Iterator[Result]:
    """Apply `work` to each symbol on a few threads, in order of name. `counts` holds their rows."""

    def work_on(group: list[str]) -> list[Result]:
        shared: dict[object, dict[str, pa.Table]] = {}
        return [work(SymbolRows(symbol, window, group, shared)) for symbol in group]

    groups: list[list[str]] = []
    rows = 0
    for symbol in sorted(counts):
        rows += counts[symbol]
        if not groups or rows > GROUP_ROWS or len(groups[-1]) == _GROUP_SYMBOLS:
            groups.append([])
            rows = counts[symbol]
        groups[-1].append(symbol)
    with thread_pool() as threads:
        for results in threads.map(work_on, groups):
            yield from results


def thread_pool() -> ThreadPoolExecutor:
    """A few threads. Arrow's count goes by the cores that this process may use."""
    return ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS))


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
