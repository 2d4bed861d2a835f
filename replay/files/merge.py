"""Streams of books merged by time, each in its own order."""

import heapq
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from replay.market.books import NO_TIME, OPTIONAL, Books, concat

BATCH = 65_536
_WITNESSES = 8  # the events after one that say whether its time is wild
_LONE_JUMP_NS = (
    30 * 86_400 * 10**9
)  # a stream's last event has no witness, and is wild if it jumps this far
_OPEN_AT_ONCE = 8


@dataclass(frozen=True)
class Stream:
    name: str
    open: Callable[[], Iterator[Books]]
    start: Callable[[], int] | None = (
        None  # a time no later than its first, where that is cheaper than opening it
    )


def merge(streams: Sequence[Stream]) -> Iterator[Books]:
    """Ties go to the earlier stream. Of many streams, each is open only while its time lasts."""
    if len(streams) == 1:
        yield from streams[0].open()
        return
    readers = [_keyed(stream) for stream in streams]
    due = [
        (_start(stream) if len(streams) > _OPEN_AT_ONCE else NO_TIME, i)
        for i, stream in enumerate(streams)
    ]
    heapq.heapify(due)
    pool = _Pool()
    while due:
        number = due[0][1]
        if piece := next(readers[number], None):
            pool.add(*piece, number)
            heapq.heapreplace(due, (int(piece[1][-1]), number))
        else:
            heapq.heappop(due)
        if pool.ripe or not due:
            yield from pool.release(*due[0] if due else (np.iinfo(np.int64).max, len(streams)))


def by_time(batches: Iterable[Books], newest_first: bool = False) -> Iterator[Books]:
    """Books that come symbol after symbol, or backwards, in the order of time. They pass through a temporary file."""
    with tempfile.SpooledTemporaryFile(2**24) as file:
        spill = _Spill(file)
        for books in filter(len, batches):
            spill.add(books)
        symbols = list(spill.pieces)[:: -1 if newest_first else 1]
        rows = max(128, BATCH // (2 * len(symbols) + 1))
        yield from merge(
            [
                Stream(symbol, partial(spill.read, symbol, rows, newest_first), lambda: NO_TIME)
                for symbol in symbols
            ]
        )


class _Pool:
    """Books that are read but may yet be overtaken. It is sorted only when it has doubled, so work stays linear."""

    def __init__(self) -> None:
        self._pieces: list[tuple[Books, NDArray[np.int64], NDArray[np.int64]]] = []
        self._wanted = BATCH // 2

    @property
    def ripe(self) -> bool:
        return self._wanted <= 0

    def add(self, books: Books, keys: NDArray[np.int64], stream: int) -> None:
        self._pieces.append((books, keys, np.full(len(keys), stream)))
        self._wanted -= len(keys)

    def release(self, key: int, stream: int) -> Iterator[Books]:
        """What comes no later than this key of this stream."""
        if not self._pieces:
            return
        batches, all_keys, all_streams = zip(*self._pieces, strict=True)
        books, keys, streams = (
            concat(batches),
            np.concatenate(all_keys),
            np.concatenate(all_streams),
        )
        del batches
        order = np.lexsort((streams, keys))
        ready = int(np.count_nonzero((keys < key) | ((keys == key) & (streams <= stream))))
        rest = order[ready:]
        self._pieces = [(books[rest], keys[rest], streams[rest])]
        self._wanted = max(BATCH // 2, len(rest) // 2)
        for start in range(0, ready, BATCH):
            yield books[order[start : min(start + BATCH, ready)]]


class _Spill:
    """Books in a file, where each symbol's can be read apart."""

    def __init__(self, file: IO[bytes]) -> None:
        self.pieces: dict[str, list[tuple[int, int, np.dtype[Any]]]] = defaultdict(
            list
        )  # offset, rows, record
        self._file = file
        self._priced = True

    def add(self, books: Books) -> None:
        names = [
            name for name in ("ts_ns", "levels", *OPTIONAL) if getattr(books, name) is not None
        ]
        record = np.dtype(
            [(name, getattr(books, name).dtype, getattr(books, name).shape[1:]) for name in names]
        )
        records = np.empty(len(books), record)
        for name in names:
            records[name] = getattr(books, name)
        offset = self._file.tell()
        for symbol, count in zip(
            books.symbols, np.bincount(books.symbol_id).tolist(), strict=False
        ):
            if count:
                self.pieces[symbol].append((offset, count, record))
                offset += count * record.itemsize
        self._file.write(
            records.view(f"V{record.itemsize}")[np.argsort(books.symbol_id, kind="stable")].data
        )
        self._priced = books.priced

    def read(self, symbol: str, rows: int, backwards: bool) -> Iterator[Books]:
        step = -1 if backwards else 1
        for offset, count, record in self.pieces[symbol][::step]:
            for start in range(0, count, rows)[::step]:
                self._file.seek(offset + start * record.itemsize)
                records = np.frombuffer(
                    self._file.read(min(rows, count - start) * record.itemsize), record
                )[::step]
                columns: dict[str, Any] = {
                    name: records[name].copy() for name in record.names or ()
                }
                yield Books(
                    (symbol,), np.zeros(len(records), np.int32), priced=self._priced, **columns
                )


def _start(stream: Stream) -> int:
    return (
        stream.start()
        if stream.start
        else next((int(keys[0]) for _, keys in _keyed(stream)), NO_TIME)
    )


def _keyed(stream: Stream) -> Iterator[tuple[Books, NDArray[np.int64]]]:
    """The stream's books, each with the time at which it takes its turn."""
    held, key = Books.empty(), NO_TIME
    for batch in stream.open():
        books = concat([held, batch])
        del batch
        ready = max(len(books) - _WITNESSES, 0)
        held = books[np.arange(ready, len(books))]
        if ready:
            keys = _keys(books.ts_ns, ready, key)
            key = int(keys[-1])
            yield books[:ready], keys
    if len(held):
        yield held, _keys(held.ts_ns, len(held), key)


@njit(cache=True)
def _keys(ts_ns: NDArray[np.int64], count: int, key: int) -> NDArray[np.int64]:
    """Keys never fall. One rises to its event's time unless most of the next events are earlier."""
    keys = np.empty(count, np.int64)
    for row in range(count):
        witnesses = ts_ns[row + 1 : row + 1 + _WITNESSES]
        floor = min(key, ts_ns[max(row - 1, 0)])  # a witness from before this is wild itself
        earlier, earliest = 0, ts_ns[row]
        for witness in witnesses:
            if floor <= witness < ts_ns[row]:
                earlier, earliest = earlier + 1, min(earliest, witness)
        if 2 * earlier > len(witnesses):
            key = max(key, earliest)
        elif len(witnesses) or key == NO_TIME or ts_ns[row] - key < _LONE_JUMP_NS:
            key = max(key, ts_ns[row])
        keys[row] = key
    return keys
