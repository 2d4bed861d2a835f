"""A store given as input: its books, trades and signals, as they were served."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.merge import BATCH, Origins, RowSource, by_time, merge
from replay.market.book_table import from_arrow
from replay.market.books import NO_TIME, Books, concat
from replay.market.signals import signals_from_arrow
from replay.market.trade_table import trades_from_arrow
from streamer.store.locations import is_remote
from streamer.store.manifest import DataFile
from streamer.store.marker import MARKER
from streamer.store.parquet import Selection
from streamer.store.partitions import REPLAY
from streamer.store.store import Store, naming_the_store

_BATCH_ROWS = BATCH // 4


def store_at(path: Path) -> Store | None:
    """Open the store that a path names: itself, its `journal` or one partition of that."""
    found = _locate(path)
    return found and Store.existing(found[0])


def streams_at(path: Path) -> list[RowSource] | None:
    """Give the streams of the journal at the path, or None if it is no journal.

    The live partitions are merged into one stream, since symbols move among them. What was replayed
    stays a stream of its own, so that the reader can notice if it covers the same hours again.
    """
    found = _locate(path)
    if found is None:
        return None
    store = Store.existing(found[0])
    streams = {
        partition: RowSource(
            store.blobs.where(f"journal/{partition}"), partial(_read, store, partition)
        )
        for partition in store.partitions()
        if found[1] in (None, partition)
    }
    replayed = [streams.pop(REPLAY)] if REPLAY in streams else []
    live = list(streams.values())
    if len(live) > 1:
        live = [RowSource(store.blobs.where("journal"), partial(merge, live, _in_order_served))]
    if store.policy().sample != "all":
        return replayed + live  # the books that moved the clock may be missing
    return [replace(each, open=partial(_as_stamped, each)) for each in replayed + live]


def _as_stamped(stream: RowSource) -> Iterator[Books]:
    """The rows with the times that they came with, so that a replay meets the same jitter."""
    for books in stream.open():
        if books.own_ns is not None:
            own_ns = np.where(books.own_ns == NO_TIME, books.source_ns, books.own_ns)
            books = replace(books.at_source_times(own_ns), own_ns=None)
        yield books


def _in_order_served(books: Books, order: NDArray[np.intp], origins: Origins) -> NDArray[np.intp]:
    """Put a symbol's rows of one stamp in order of `seq`, where it has moved between partitions."""
    assert books.seq is not None
    stream = origins.stream[order]
    symbol_id = books.symbol_id[order]
    some_stream = np.zeros(len(books.symbols), np.int64)
    some_stream[symbol_id] = stream
    places = np.flatnonzero(np.isin(symbol_id, symbol_id[some_stream[symbol_id] != stream]))
    rows = order[places]
    stamp = (books.ts_ns[rows], books.symbol_id[rows])
    # A trade has the `seq` of the book that it precedes. Among equals, the older partition leads.
    served = (origins.first_ns[stream[places]], ~books.is_trade[rows], books.seq[rows])
    ordered = order.copy()
    ordered[places[np.lexsort(stamp)]] = rows[np.lexsort((*served, *stamp))]
    return ordered


def _locate(path: Path) -> tuple[Path, str | None] | None:
    """Give the store's location, and the partition if the path names one."""
    if is_remote(path) or (path / MARKER).is_file():
        return path, None
    folder = path.resolve()
    if folder.name == "journal" and (folder.parent / MARKER).is_file():
        return folder.parent, None
    if folder.parent.name == "journal" and (folder.parent.parent / MARKER).is_file():
        return folder.parent.parent, folder.name
    return None


def _read(store: Store, partition: str) -> Iterator[Books]:
    """Yield a partition's books, trades and signals in order of time.

    On disk a segment holds one symbol after another, so each segment is sorted by time as a whole.
    """
    with naming_the_store(store.location):
        kinds = [
            _Waiting(store.scan_partition(table, partition, Selection()), decode)
            for table, decode in (("trades", trades_from_arrow), ("signals", signals_from_arrow))
        ]
        for last_commit, segment in groupby(_books(store, partition), lambda pair: pair[0]):
            yield from by_time(_with_waiting((books for _, books in segment), kinds, last_commit))
        yield from by_time(_with_waiting((), kinds, None))


def _books(store: Store, partition: str) -> Iterator[tuple[int, Books]]:
    """Yield batches with their segment's last commit. Books that opened a run do so again."""
    for file, rows in store.scan_partition("journal", partition, Selection()):
        for batch in rows.to_batches(_BATCH_ROWS):
            books = from_arrow(batch)
            assert books.seq is not None
            books.after_loss = (books.seq == books.run) & (books.seq > 0)
            yield file.last_commit, books


def _with_waiting(
    batches: Iterable[Books], kinds: list["_Waiting"], last_commit: int | None
) -> Iterator[Books]:
    """Put the trades and signals back among one segment's books, each before the book it preceded.

    `last_commit` is the segment's. With None, all that still wait are yielded.
    """
    for waiting in kinds:
        waiting.read_through(last_commit)
    for books in batches:
        if preceding := [rows for waiting in kinds if len(rows := waiting.take_before(books))]:
            books = concat([*preceding, books])
            assert books.seq is not None
            books = books[np.lexsort((books.seq, books.symbol_id))]  # stable: books come last
        yield books
    for waiting in kinds:
        yield from waiting.take_committed()


class _Waiting:
    """A table of trades or of signals, which hands its rows out as their books are read.

    Tables are compacted apart from each other, so one file's rows can belong to many segments of
    the journal. They wait here meanwhile.
    """

    def __init__(
        self, pieces: Iterator[tuple[DataFile, pa.Table]], decode: Callable[[pa.Table], Books]
    ) -> None:
        self._decode = decode
        self._pieces = pieces
        self._next = next(pieces, None)
        self._through: int | None = 0
        # By symbol: rows in order, each piece with the last commit that it may be from.
        self._waiting: dict[str, list[tuple[int, pa.Table]]] = {}

    def read_through(self, commit: int | None) -> None:
        """Read all rows of the commits up to this one, or with None of all."""
        self._through = commit
        while self._next and (commit is None or self._next[0].first_commit <= commit):
            file, rows = self._next
            start = 0
            for counted in rows["symbol"].value_counts().to_pylist():
                own = rows.slice(start, counted["counts"])
                self._waiting.setdefault(counted["values"], []).append((file.last_commit, own))
                start += len(own)
            self._next = next(self._pieces, None)

    def take_before(self, books: Books) -> Books:
        """Take the rows that came before any of these books."""
        assert books.seq is not None
        last_seqs = np.full(len(books.symbols), -1)
        last_seqs[books.symbol_id] = books.seq
        taken = []
        for symbol, last_seq in zip(books.symbols, last_seqs, strict=True):
            pieces = self._waiting.get(symbol, [])
            while pieces:
                commit, piece = pieces.pop(0)
                count = piece["seq"].to_numpy().searchsorted(last_seq, "right")
                taken.append(piece.slice(0, count))
                if count < len(piece):
                    pieces.insert(0, (commit, piece.slice(count)))
                    break
        if not taken:
            return Books.empty()
        rows = self._decode(pa.concat_tables(taken, promote_options="default"))
        return replace(rows, priced=books.priced)

    def take_committed(self) -> Iterator[Books]:
        """Take the rows that followed their symbol's last book of the commits read so far."""
        for pieces in self._waiting.values():
            while pieces and (self._through is None or pieces[0][0] <= self._through):
                yield self._decode(pieces.pop(0)[1])
