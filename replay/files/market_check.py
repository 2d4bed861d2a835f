"""A summary of what was read, and a stop where that cannot be a market."""

import unicodedata
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.errors import DataError, first_few
from replay.market.books import ASK_PX, ASK_SZ, BID_PX, BID_SZ, DEPTH, NO_TIME, Books
from replay.market.levels import WIDTH

# The columns of a symbol's `counts`: its rows, then its books with each kind of fault.
_BOOKS, _TRADES = range(2)
_CROSSED, _ONE_SIDED, _NOT_POSITIVE, _REPEATED, _BACKWARDS, _JUMPS, _FLIPS = range(2, 9)
_SYMBOL = np.dtype(
    [
        ("counts", "i8", 9),
        ("last_ns", "i8"),
        ("last_row", "i8"),  # in this batch, plus one; 0 if the last book is in `last_book`
        ("last_book", "f8", WIDTH),
        ("mid", "f8"),
        ("mid_before", "f8"),
    ]
)
# A median comes from counts of the leading bits of float32, which are exact to one in a thousand.
_DROPPED_BITS = 13
_BINS = 2 ** (31 - _DROPPED_BITS)
_TRIAL_ROWS = 65_536  # so many rows are judged before the first is given out
_UNITS = (("d", 86_400e9), ("h", 3600e9), ("min", 60e9), ("s", 1e9), ("ms", 1e6), ("µs", 1e3))
_SEVERAL_BOOKS = "it likely holds several books under one name; set --symbol-column"


class _Limit(NamedTuple):
    """How many books of one kind no market has."""

    column: int
    least: int
    share: float
    early_share: float  # before the end, as a file may open with an auction
    finding: str
    cause: str


_LIMITS = (
    _Limit(
        _NOT_POSITIVE, 3, 0.5, 0.9, "have a best price or size below zero, or a price of zero",
        "the values are likely normalised, or changes and not levels",
    ),
    _Limit(
        _CROSSED, 2, 0.5, 0.95, "are crossed",
        "bids and asks are likely swapped, or deletes are missing, or a snapshot is not marked",
    ),
    _Limit(
        _ONE_SIDED, 5, 0.5, 0.9, "lack a side",
        "the rows are likely changed levels, and not whole books",
    ),
    _Limit(_JUMPS, 3, 0.25, 0.25, "lie far from the book before", _SEVERAL_BOOKS),
    _Limit(_FLIPS, 10, 0.2, 0.2, "jump back to the price before the last", _SEVERAL_BOOKS),
    _Limit(
        _BACKWARDS, 5, 0.2, 0.3, "are earlier than the book before",
        "the rows are likely not sorted by time, or the time is in another column (--time-column)",
    ),
)  # fmt: skip


class MarketCheck:
    """Counts what passes through `watch`. Bad books are only counted here, never changed."""

    def __init__(self, name: str, stops: bool) -> None:
        self._name = name
        self._stops = stops
        self._slots: dict[str, int] = {}
        self._symbols = np.zeros(0, _SYMBOL)
        self._depths = np.zeros(DEPTH + 1, np.int64)
        self._spreads = np.zeros(_BINS, np.int64)  # in basis points
        self._intervals = np.zeros(_BINS, np.int64)  # in ns
        self._first_ns = self._last_ns = NO_TIME

    def watch(self, batches: Iterable[Books]) -> Iterator[Books]:
        """The same batches. A short input that is no market is refused before any is given out."""
        held = []
        rows = 0
        for books in filter(len, batches):
            self._add(books)
            held.append(books)
            rows += len(books)
            if rows >= _TRIAL_ROWS:
                self._judge(at_end=False)
                yield from held
                held = []
        self._judge(at_end=True)
        yield from held

    def summary(self) -> list[str]:
        counts = self._symbols["counts"].sum(axis=0).tolist()
        books = max(counts[_BOOKS], 1)
        trades = f" and {counts[_TRADES]:,} trades" if counts[_TRADES] else ""
        spread = f", spread {_median(self._spreads):.3g} bps" if self._spreads.any() else ""
        interval = f", interval {_duration(_median(self._intervals))}" * bool(self._intervals.any())
        shares = {
            "crossed": _CROSSED,
            "one-sided": _ONE_SIDED,
            "repeated": _REPEATED,
            "out of order": _BACKWARDS,
        }
        has_books = self._symbols["counts"][: len(self._slots), _BOOKS] > 0
        names = np.array(list(self._slots), object)
        lines = [
            f"read {counts[_BOOKS]:,} books{trades} of {_listed(names[has_books])}, "
            f"from {_moment(self._first_ns)} to {_moment(self._last_ns)} UTC",
            f"median depth {_middle(self._depths)} levels{spread}{interval}",
            ", ".join(f"{word} {_share(counts[at], books)}" for word, at in shares.items()),
        ]
        return lines + self.doubts()

    def doubts(self) -> list[str]:
        """Signs that one symbol goes by two names."""
        counts = self._symbols["counts"][: len(self._slots)]
        only_traded = (counts[:, _TRADES] > 0) & (counts[:, _BOOKS] == 0)
        lines = []
        if only_traded.any():
            names = np.array(list(self._slots), object)
            lines.append(f"found trades but no books of {_listed(names[only_traded])}")
        if alike := _spelt_alike(self._slots):
            lines.append(f"{' and '.join(map(repr, alike))} were read as different symbols")
        return lines

    def _add(self, books: Books) -> None:
        slots = [self._slots.setdefault(symbol, len(self._slots)) for symbol in books.symbols]
        if len(self._slots) > len(self._symbols):
            self._symbols = np.append(self._symbols, np.zeros(len(self._slots), _SYMBOL))
        _count(
            self._symbols,
            np.array(slots, np.int32)[books.symbol_id],
            books.ts_ns,
            books.levels,
            books.is_trade,
            books.priced,
            self._depths,
            self._spreads,
            self._intervals,
        )
        first_ns = int(books.ts_ns.min())
        self._first_ns = first_ns if self._first_ns == NO_TIME else min(self._first_ns, first_ns)
        self._last_ns = max(self._last_ns, int(books.ts_ns.max()))

    def _judge(self, at_end: bool) -> None:
        if self._stops and (fault := self.fault(at_end)):
            raise DataError(f"{self._name}: {fault}. If they are right, set --no-check-market")

    def fault(self, at_end: bool = True) -> str | None:
        """Why the books so far cannot be a market, if so."""
        if not self._slots:
            return None
        by_symbol = self._symbols["counts"]
        counts = by_symbol.sum(axis=0)
        for limit in _LIMITS:
            count = counts[limit.column]
            share = limit.share if at_end else limit.early_share
            if count >= limit.least and count > share * counts[_BOOKS]:
                worst = list(self._slots)[by_symbol[:, limit.column].argmax()]
                finding = f"{count / counts[_BOOKS]:.0%} of the books {limit.finding}"
                return f"{finding}, most of them of {worst}: {limit.cause}"
        if self._first_ns == self._last_ns and by_symbol[:, _BOOKS].max() >= 100:
            cause = "the time is likely in another column (--time-column)"
            return f"all the books have the same time: {cause}"
        return None


def _middle(bins: NDArray[np.int64]) -> int:
    return int(np.searchsorted(bins.cumsum(), (bins.sum() + 1) // 2))


def _median(bins: NDArray[np.int64]) -> float:
    return float(np.int32(_middle(bins) << _DROPPED_BITS).view(np.float32))


def _duration(ns: float) -> str:
    unit, length = next((unit for unit in _UNITS if ns >= 0.9995 * unit[1]), ("ns", 1))
    return f"{ns / length:.3g} {unit}"


def _moment(ts_ns: int) -> str:
    return f"{datetime.fromtimestamp(ts_ns // 10**9, UTC):%Y-%m-%d %H:%M:%S}"


def _share(count: int, books: int) -> str:
    return f"{count / books:.1%} ({count:,})" if count else "0%"


def _spelt_alike(symbols: Iterable[str]) -> list[str]:
    """The first two symbols that may be one, typed in two ways. Tickers can differ by case."""
    spellings: dict[str, str] = {}
    for symbol in symbols:
        plain = unicodedata.normalize("NFKC", symbol).casefold().rstrip(".")
        if spellings.setdefault(plain, symbol) != symbol:
            return [spellings[plain], symbol]
    return []


def _listed(symbols: NDArray[Any]) -> str:
    if len(symbols) == 1:
        return str(symbols[0])
    return f"{len(symbols):,} symbols ({first_few(symbols.tolist())})"


@compiled(nogil=True)
def _count(
    symbols: NDArray[Any],
    slots: NDArray[np.int32],
    ts_ns: NDArray[np.int64],
    levels: NDArray[np.float64],
    is_trade: NDArray[np.bool_],
    priced: bool,
    depths: NDArray[np.int64],
    spreads: NDArray[np.int64],
    intervals: NDArray[np.int64],
) -> None:
    for row in range(len(slots)):
        symbol = symbols[slots[row]]
        if is_trade[row]:
            symbol.counts[_TRADES] += 1
            continue
        if symbol.counts[_BOOKS]:
            symbol.counts[_REPEATED] += _is_repeat(symbol, levels, row)
            symbol.counts[_BACKWARDS] += ts_ns[row] < symbol.last_ns
            intervals[_bin(ts_ns[row] - symbol.last_ns)] += 1
        symbol.counts[_BOOKS] += 1
        symbol.last_ns = ts_ns[row]
        symbol.last_row = row + 1
        depths[_depth(levels, row)] += 1
        if priced:
            _count_prices(symbol, levels, row, spreads)
    for row in range(len(slots)):
        symbol = symbols[slots[row]]
        if symbol.last_row == row + 1:
            symbol.last_row = 0
            for column in range(WIDTH):
                symbol.last_book[column] = levels[row, column]


@inlined
def _count_prices(
    symbol: Any, levels: NDArray[np.float64], row: int, spreads: NDArray[np.int64]
) -> None:
    ask = levels[row, ASK_PX]
    bid = levels[row, BID_PX]
    if min(ask, bid) <= 0 or levels[row, ASK_SZ] < 0 or levels[row, BID_SZ] < 0:
        symbol.counts[_NOT_POSITIVE] += 1
    elif not np.isfinite(ask + bid):
        symbol.counts[_ONE_SIDED] += 1
    elif bid > ask:
        symbol.counts[_CROSSED] += 1
    else:
        mid = (ask + bid) / 2
        spreads[_bin(1e4 * (ask - bid) / mid)] += 1
        move = abs(mid - symbol.mid)
        if symbol.mid and move > 4 * (ask - bid):
            symbol.counts[_JUMPS] += move > 0.05 * mid
            symbol.counts[_FLIPS] += abs(mid - symbol.mid_before) < move / 5
        symbol.mid_before = symbol.mid
        symbol.mid = mid


@inlined
def _is_repeat(symbol: Any, levels: NDArray[np.float64], row: int) -> bool:
    for column in range(WIDTH):
        now = levels[row, column]
        before = (
            levels[symbol.last_row - 1, column] if symbol.last_row else symbol.last_book[column]
        )
        if now != before and not (np.isnan(now) and np.isnan(before)):
            return False
    return True


@inlined
def _depth(levels: NDArray[np.float64], row: int) -> int:
    """The levels of the deeper side."""
    depth = DEPTH
    while depth and np.isnan(levels[row, 4 * depth - 4]) and np.isnan(levels[row, 4 * depth - 2]):
        depth -= 1
    return depth


@inlined
def _bin(value: float) -> int:
    bits = np.float32(min(max(value, 0.0), 1e30)).view(np.int32)
    return int(bits + 2 ** (_DROPPED_BITS - 1)) >> _DROPPED_BITS
