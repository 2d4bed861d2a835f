"""Streams of books merged by time, each in its own order."""

import heapq
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled
from replay.files.series import rows_by_symbol
from replay.market.books import NO_TIME, OPTIONAL, Books, concat
from replay.market.messages import Messages, concat_messages

BATCH = 65_536
MAX_TIED_ROWS = 2**20  # rows of one time are held together, up to this many
_WITNESSES = 8  # the rows after one that say whether its time is wild
_LONE_JUMP_NS = 30 * 86_400 * 10**9  # a last row has no witness, and is wild if it jumps this far
_OPEN_AT_ONCE = 8
_NEVER = int(np.iinfo(np.int64).max)

Keys = NDArray[np.int64]  # (rows,) the time at which each row takes its turn; it never falls


class Origins(NamedTuple):
    """The streams that merged rows come from."""

    stream: NDArray[np.int64]  # (rows,)
    key: Keys
    first_ns: NDArray[np.int64]  # (streams,) when each begins
    last_ns: NDArray[np.int64]  # (streams,) how far each has been read


# Given rows of a batch in their merged order, gives those that stay, in their final order.
Screen = Callable[[Books, NDArray[np.intp], Origins], NDArray[np.intp]]


@dataclass(frozen=True)
class RowSource:
    """Rows in their own order, from one file or from several that continue each other."""

    name: str
    open: Callable[[], Iterator[Books]]
    # A time no later than the first row's, where that is cheaper than opening the stream.
    start: Callable[[], int] | None = None
    only_trades: bool = False  # then each trade has yet to be placed among the books


def merge(streams: Sequence[RowSource], screen: Screen | None = None) -> Iterator[Books]:
    """The rows of all streams by time. Ties go to the earlier stream.

    Of many streams, each is open only while its time lasts. `screen` sees all the rows of a
    time together.
    """
    if len(streams) == 1:
        yield from streams[0].open()
        return
    readers = list(map(_keyed, streams))
    many = len(streams) > _OPEN_AT_ONCE
    due = [(_start(stream) if many else NO_TIME, i) for i, stream in enumerate(streams)]
    heapq.heapify(due)
    first_keys = np.full(len(streams), _NEVER)
    last_keys = np.full(len(streams), NO_TIME)
    pool: list[tuple[Books, Keys, NDArray[np.int64]]] = []  # rows that may yet be overtaken
    wanted = BATCH // 2  # sorting only when the pool has doubled keeps the work linear
    while due:
        number = due[0][1]
        if piece := next(readers[number], None):
            books, keys = piece
            pool.append((books, keys, np.full(len(keys), number)))
            wanted -= len(keys)
            first_keys[number] = min(first_keys[number], keys[0])
            last_keys[number] = keys[-1]
            heapq.heapreplace(due, (int(keys[-1]), number))
        else:
            heapq.heappop(due)
        if pool and (wanted <= 0 or not due):
            books = _joined([piece[0] for piece in pool])
            keys, numbers = (np.concatenate([piece[at] for piece in pool]) for at in (1, 2))
            ready, rest = _split(keys, numbers, due[0][0] if due else _NEVER)
            pool = [(books[rest], keys[rest], numbers[rest])] if len(rest) else []
            wanted = max(BATCH // 2, len(rest) // 2)
            if screen and len(ready):
                ready = screen(books, ready, Origins(numbers, keys, first_keys, last_keys))
            yield from (books[ready[at : at + BATCH]] for at in range(0, len(ready), BATCH))


def _split(keys: Keys, streams: NDArray[np.int64], next_key: int) -> list[NDArray[np.intp]]:
    """Order the rows by key, and split them into those that are ready and those that must wait.

    Rows of `next_key` wait, because a stream may have more of that time, and a screen must see them
    all together.
    """
    tied = np.count_nonzero(keys == next_key)
    ready = np.count_nonzero(keys < next_key) + (tied if tied > MAX_TIED_ROWS else 0)
    return np.split(np.lexsort((streams, keys)), [ready])


def by_time(batches: Iterable[Books], newest_first: bool = False) -> Iterator[Books]:
    """Rows that come symbol after symbol, or backwards, in the order of time.

    Each symbol's rows keep their order. They pass through a temporary file, as plain records.
    """
    step = -1 if newest_first else 1
    # Each symbol's pieces: the offset, the count of rows and the type of their records.
    pieces: dict[str, list[tuple[int, int, np.dtype[Any]]]] = defaultdict(list)

    def read(symbol: str) -> Iterator[Books]:
        """A symbol's rows, so few at a time that those of all symbols fit in memory together."""
        rows = max(128, BATCH // (2 * len(pieces) + 1))
        for offset, count, record in pieces[symbol][::step]:
            for start in range(0, count, rows)[::step]:
                file.seek(offset + start * record.itemsize)
                size = min(rows, count - start) * record.itemsize
                records = np.frombuffer(file.read(size), record)[::step]
                columns: Any = {name: records[name].copy() for name in record.names or ()}
                yield Books((symbol,), np.zeros(len(records), np.int32), priced=priced, **columns)

    def write(books: Books) -> bool:
        """Returns whether the batch has prices."""
        columns = {name: getattr(books, name) for name in ("ts_ns", "levels", *OPTIONAL)}
        columns = {name: column for name, column in columns.items() if column is not None}
        record = np.dtype([(name, each.dtype, each.shape[1:]) for name, each in columns.items()])
        records = np.asarray(np.rec.fromarrays(list(columns.values()), record))
        for symbol, rows in rows_by_symbol(books):
            pieces[symbol].append((file.tell(), len(rows), record))
            file.write(records.view(f"V{record.itemsize}")[rows].data)
        return books.priced

    with tempfile.SpooledTemporaryFile(2**24) as file:
        priced = False not in set(map(write, filter(len, batches)))
        symbols = list(pieces)[::step]
        yield from merge([RowSource("", partial(read, name), lambda: NO_TIME) for name in symbols])


def _joined(batches: Sequence[Books]) -> Books:
    return concat_messages(batches) if isinstance(batches[-1], Messages) else concat(batches)


def _keyed(stream: RowSource) -> Iterator[tuple[Books, Keys]]:
    """Yield a stream's rows with their keys. The last few wait for their witnesses."""
    held = Books.empty()
    key = NO_TIME
    for batch in stream.open():
        books = _joined([held, batch])
        del batch
        ready = max(len(books) - _WITNESSES, 0)
        held = books[np.arange(ready, len(books))]
        if ready:
            keys = _keys(books.ts_ns, ready, key)
            key = int(keys[-1])
            yield books[:ready], keys
    if len(held):
        yield held, _keys(held.ts_ns, len(held), key)


def _start(stream: RowSource) -> int:
    if stream.start:
        return stream.start()
    return next((int(keys[0]) for _, keys in _keyed(stream)), NO_TIME)


@compiled
def _keys(ts_ns: NDArray[np.int64], count: int, key: int) -> Keys:
    """The keys of the first `count` rows, going on from `key`.

    A row's key is its time, but keys never fall. If most of the next rows are earlier, the row's
    time is wild and is not taken, since all later rows would otherwise wait for that time.
    """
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
