"""Streams of books merged by time, each in its own order."""

import heapq
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled
from replay.market.books import NO_TIME, OPTIONAL, Books, concat

BATCH = 65_536
MAX_TIED_ROWS = 2**20  # rows of one time are held together, up to this many
_WITNESSES = 8  # the rows after one that say whether its time is wild
_LONE_JUMP_NS = 30 * 86_400 * 10**9  # a last row has no witness, and is wild if it jumps this far
_OPEN_AT_ONCE = 8
_NEVER = int(np.iinfo(np.int64).max)

Keys = NDArray[np.int64]  # (rows,) the time at which each row takes its turn; it never falls
_Join = Callable[[Sequence[Books]], Books]  # concatenates batches, which may be of a subclass


class Origins(NamedTuple):
    """The streams that merged rows come from."""

    stream: NDArray[np.int64]  # (rows,)
    key: Keys
    first_ns: NDArray[np.int64]  # (streams,) when each begins
    last_ns: NDArray[np.int64]  # (streams,) how far each has been read


# Given rows of a batch in their merged order, gives those that stay, in their final order.
Screen = Callable[[Books, NDArray[np.intp], Origins], NDArray[np.intp]]


@dataclass(frozen=True)
class Stream:
    """Rows in their own order, from one file or from several that continue each other."""

    name: str
    open: Callable[[], Iterator[Books]]
    # A time no later than the first row's, where that is cheaper than opening the stream.
    start: Callable[[], int] | None = None
    only_trades: bool = False  # then each trade has yet to be placed among the books


def merge(
    streams: Sequence[Stream], screen: Screen | None = None, join: _Join = concat
) -> Iterator[Books]:
    """The rows of all streams by time. Ties go to the earlier stream.

    Of many streams, each is open only while its time lasts. `screen` sees all the rows of a
    time together.
    """
    if len(streams) == 1:
        yield from streams[0].open()
        return
    readers = [_keyed(stream, join) for stream in streams]
    many = len(streams) > _OPEN_AT_ONCE
    due = [(_start(stream, join) if many else NO_TIME, i) for i, stream in enumerate(streams)]
    heapq.heapify(due)
    pool = _Pool(len(streams), screen, join)
    while due:
        number = due[0][1]
        if piece := next(readers[number], None):
            books, keys = piece
            pool.add(books, keys, number)
            heapq.heapreplace(due, (int(keys[-1]), number))
        else:
            heapq.heappop(due)
        if pool.has_doubled or not due:
            yield from pool.release(due[0][0] if due else _NEVER)


def by_time(batches: Iterable[Books], newest_first: bool = False) -> Iterator[Books]:
    """Rows that come symbol after symbol, or backwards, in the order of time.

    Each symbol's rows keep their order. They pass through a temporary file.
    """
    with tempfile.SpooledTemporaryFile(2**24) as file:
        spill = _Spill(file)
        for books in filter(len, batches):
            spill.add(books)
        symbols = list(spill.pieces)[:: -1 if newest_first else 1]
        rows = max(128, BATCH // (2 * len(symbols) + 1))
        streams = [
            Stream(symbol, partial(spill.read, symbol, rows, newest_first), lambda: NO_TIME)
            for symbol in symbols
        ]
        yield from merge(streams)


def _keyed(stream: Stream, join: _Join) -> Iterator[tuple[Books, Keys]]:
    """A stream's rows with their keys, so that one wild time holds nothing up."""
    held = Books.empty()
    key = NO_TIME
    for batch in stream.open():
        books = join([held, batch])
        del batch
        ready = max(len(books) - _WITNESSES, 0)
        held = books[np.arange(ready, len(books))]
        if ready:
            keys = _keys(books.ts_ns, ready, key)
            key = int(keys[-1])
            yield books[:ready], keys
    if len(held):
        yield held, _keys(held.ts_ns, len(held), key)


class _Pool:
    """Rows that may yet be overtaken. Sorting only when the pool has doubled keeps work linear."""

    def __init__(self, streams: int, screen: Screen | None, join: _Join) -> None:
        self._join = join
        self._pieces: list[tuple[Books, Keys, NDArray[np.int64]]] = []
        self._wanted = BATCH // 2
        self._screen = screen
        self._first_keys = np.full(streams, _NEVER)
        self._last_keys = np.full(streams, NO_TIME)

    @property
    def has_doubled(self) -> bool:
        return self._wanted <= 0

    def add(self, books: Books, keys: Keys, stream: int) -> None:
        self._pieces.append((books, keys, np.full(len(keys), stream)))
        self._wanted -= len(keys)
        self._first_keys[stream] = min(self._first_keys[stream], keys[0])
        self._last_keys[stream] = keys[-1]

    def release(self, key: int) -> Iterator[Books]:
        """The rows before this key. Those of one key leave together."""
        if not any(len(piece[0]) for piece in self._pieces):
            return
        books = self._join([piece[0] for piece in self._pieces])
        keys = np.concatenate([piece[1] for piece in self._pieces])
        streams = np.concatenate([piece[2] for piece in self._pieces])
        order = np.lexsort((streams, keys))
        ready = np.count_nonzero(keys < key)
        if (tied := np.count_nonzero(keys == key)) > MAX_TIED_ROWS:
            ready += tied
        rest = order[ready:]
        self._pieces = [(books[rest], keys[rest], streams[rest])]
        self._wanted = max(BATCH // 2, len(rest) // 2)
        order = order[:ready]
        if self._screen:
            origins = Origins(streams, keys, self._first_keys, self._last_keys)
            order = self._screen(books, order, origins)
        for start in range(0, len(order), BATCH):
            yield books[order[start : start + BATCH]]


class _Spill:
    """Rows in a file, where each symbol's can be read apart."""

    def __init__(self, file: IO[bytes]) -> None:
        # Each symbol's pieces: the offset, the count of rows and the type of their records.
        self.pieces: dict[str, list[tuple[int, int, np.dtype[Any]]]] = defaultdict(list)
        self._file = file
        self._priced = True

    def add(self, books: Books) -> None:
        columns = {name: getattr(books, name) for name in ("ts_ns", "levels", *OPTIONAL)}
        columns = {name: column for name, column in columns.items() if column is not None}
        record = np.dtype([(name, each.dtype, each.shape[1:]) for name, each in columns.items()])
        records = np.empty(len(books), record)
        for name, column in columns.items():
            records[name] = column
        offset = self._file.tell()
        counts = np.bincount(books.symbol_id).tolist()
        for symbol, count in zip(books.symbols, counts, strict=False):
            if count:
                self.pieces[symbol].append((offset, count, record))
                offset += count * record.itemsize
        by_symbol = np.argsort(books.symbol_id, kind="stable")
        self._file.write(records.view(f"V{record.itemsize}")[by_symbol].data)
        self._priced = books.priced

    def read(self, symbol: str, rows: int, backwards: bool) -> Iterator[Books]:
        step = -1 if backwards else 1
        for offset, count, record in self.pieces[symbol][::step]:
            for start in range(0, count, rows)[::step]:
                self._file.seek(offset + start * record.itemsize)
                data = self._file.read(min(rows, count - start) * record.itemsize)
                records = np.frombuffer(data, record)[::step]
                columns: dict[str, Any] = {
                    name: records[name].copy() for name in record.names or ()
                }
                symbol_id = np.zeros(len(records), np.int32)
                yield Books((symbol,), symbol_id, priced=self._priced, **columns)


def _start(stream: Stream, join: _Join) -> int:
    if stream.start:
        return stream.start()
    return next((int(keys[0]) for _, keys in _keyed(stream, join)), NO_TIME)


@compiled
def _keys(ts_ns: NDArray[np.int64], count: int, key: int) -> Keys:
    """The first `count` keys. A key rises to its row's time unless most next rows are earlier."""
    keys = np.empty(count, np.int64)
    for row in range(count):
        end = min(row + 1 + _WITNESSES, len(ts_ns))
        witnesses = end - row - 1
        floor = min(key, ts_ns[max(row - 1, 0)])  # a witness from before this is wild itself
        earlier = 0
        earliest = ts_ns[row]
        for witness in range(row + 1, end):
            if floor <= ts_ns[witness] < ts_ns[row]:
                earlier += 1
                earliest = min(earliest, ts_ns[witness])
        if 2 * earlier > witnesses:
            key = max(key, earliest)
        elif witnesses or key == NO_TIME or ts_ns[row] - key < _LONE_JUMP_NS:
            key = max(key, ts_ns[row])
        keys[row] = key
    return keys
