"""Finds what a symbol has already been served, in uncommitted buffers and in the store."""

import time
from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.market.book_table import from_arrow
from replay.market.books import NO_TIME, TRADE_SIDE, Books
from replay.market.trade_table import trades_from_arrow
from streamer.engine import Step
from streamer.store.blobs import Unavailable
from streamer.store.store import Store

BOOKS, TRADES = range(2)
_MOST_ROWS = 200_000  # read from the store at a time
_RETRY_SECONDS = 30.0
_MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=40, dtype=np.uint64) | np.uint64(1)
_ROW = np.dtype([("ts_ns", np.int64), ("print", np.int64), ("seq", np.int64)])
Rows = NDArray[np.void]


@dataclass
class Stored:
    """A symbol's stored books, or trades, from some time on, in order of time."""

    times: "array[int]"
    prints: "array[int]"
    goes_on_ns: int | None = None  # the store has more from this time on
    expired_ns: int = NO_TIME  # earlier ones were served or trained on, but are not in the journal

    def next_after(self, ts_ns: int) -> int | None:
        """The first stored stamp that is later than this one."""
        at = bisect_right(self.times, ts_ns)
        return self.times[at] if at < len(self.times) else self.goes_on_ns


def fingerprints(rows: Books, kind: int) -> NDArray[np.int64]:
    """(rows,) a hash of each book's levels, or of each trade's price and size."""
    values = (
        rows.trade[:, :TRADE_SIDE] if kind == TRADES and rows.trade is not None else rows.levels
    )
    bits = (np.nan_to_num(values) + 0.0).view(np.uint64)  # an absent level may be NaN or zero
    mixed = (bits ^ (bits >> np.uint64(32))) * _MULTIPLIERS[: bits.shape[1]]
    return np.asarray((mixed ^ (mixed >> np.uint64(29))).sum(axis=1)).view(np.int64)


class Lookup:
    """Reads a symbol's past for `Overlaps`, from memory where that reaches back far enough."""

    def __init__(
        self,
        store: Store,
        recent_steps: Callable[[], Sequence[Step]],
        is_store_stalled: Callable[[], bool],
    ) -> None:
        self._store = store
        self._recent_steps = recent_steps
        self._is_store_stalled = is_store_stalled
        self._retry_at = 0.0

    def may_read(self) -> bool:
        """False while a read of the store would probably hang, and serving with it."""
        return time.monotonic() >= self._retry_at and not self._is_store_stalled()

    def in_memory(self, symbol: str, kind: int, from_ns: int) -> Stored | None:
        """The rows from this time on, or None if some may lie only in the store."""
        rows = self._recent(symbol, kind, from_ns)
        return _stored(rows) if len(rows) and rows["ts_ns"][0] < from_ns else None

    def anywhere(self, symbol: str, kind: int, from_ns: int) -> Stored | None:
        """The first rows from this time on, or None while the store cannot be reached."""
        if not self.may_read():
            return None
        try:
            return self._read(symbol, kind, from_ns)
        except Unavailable:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return None

    def _read(self, symbol: str, kind: int, from_ns: int) -> Stored:
        recent = self._recent(symbol, kind, NO_TIME)
        table, decode = ("trades", trades_from_arrow) if kind == TRADES else ("journal", from_arrow)
        end_ns = self._end_of_read(table, symbol, from_ns)
        pieces = self._store.scan(table, symbol=symbol, start_ns=from_ns, end_ns=end_ns)
        rows = np.concatenate([recent[:0], *(_rows(decode(piece), kind) for piece in pieces)])
        if len(recent):  # some of which may have been committed
            first = recent[0]
            is_earlier = (rows["seq"] == first["seq"]) & (rows["ts_ns"] < first["ts_ns"])
            rows = np.concatenate([rows[(rows["seq"] < first["seq"]) | is_earlier], recent])
        rows = rows[rows["ts_ns"] >= from_ns]
        stored = _stored(rows if end_ns is None else rows[rows["ts_ns"] < end_ns])
        stored.goes_on_ns = end_ns
        if not stored.times or stored.times[0] > from_ns:
            stored.expired_ns = self._expired_ns(symbol)
        return stored

    def _end_of_read(self, table: str, symbol: str, from_ns: int) -> int | None:
        """The first stamp too far on for one read. After a backfill, stamps are unsorted."""
        earliest = np.empty(0, np.int64)
        for piece in self._store.scan(table, symbol=symbol, columns=["ts"], start_ns=from_ns):
            times = np.concatenate([earliest, piece["ts"].cast(pa.int64()).to_numpy()])
            earliest = np.sort(times, kind="stable")[: _MOST_ROWS + 1]
        return max(int(earliest[-1]), from_ns + 1) if len(earliest) > _MOST_ROWS else None

    def _expired_ns(self, symbol: str) -> int:
        """The time of the symbol's oldest event in the journal, if it had earlier ones."""
        for table in self._store.scan("journal", symbol=symbol, columns=["ts", "seq"]):
            had_earlier = table["seq"][0].as_py() > 0 or self._store.policy().base_rows
            return int(table["ts"][0].value) if had_earlier else NO_TIME
        return NO_TIME

    def _recent(self, symbol: str, kind: int, from_ns: int) -> Rows:
        """The symbol's rows in memory, back to the first step that has one before `from_ns`."""
        pieces = [np.empty(0, _ROW)]
        for step in reversed(self._recent_steps()):
            books = step.trades if kind == TRADES else step.events
            if not len(books) or symbol not in books.symbols:
                continue
            own = np.flatnonzero(books.symbol_id == books.symbols.index(symbol))
            if len(own):
                pieces.append(_rows(books[own], kind))
                if books.ts_ns[own[0]] < from_ns:
                    break
        return np.concatenate(pieces[::-1])


def _rows(books: Books, kind: int) -> Rows:
    rows = np.empty(len(books), _ROW)
    rows["ts_ns"] = books.ts_ns
    rows["print"] = fingerprints(books, kind)
    rows["seq"] = books.seq
    return rows


def _stored(rows: Rows) -> Stored:
    rows = rows[np.argsort(rows["ts_ns"], kind="stable")]
    return Stored(array("q", rows["ts_ns"].tobytes()), array("q", rows["print"].tobytes()))
