"""A summary of what was read, and a stop where that cannot be a market."""

import unicodedata
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.errors import DataError, first_few
from replay.market.books import ASK_PX, ASK_SZ, BID_PX, BID_SZ, BOOK_SIZE, DEPTH, NO_TIME, Books
from replay.market.checks import JITTER_NS, copy_book, same_book
from replay.market.epochs import LATEST_NS
from replay.market.sides import SideCheck
from replay.market.slots import Slots

# The columns of a symbol's `counts`: its rows, then its books of each kind.
_BOOKS, _TRADES, _CROSSED, _LOCKED, _ONE_SIDED, _NOT_POSITIVE = range(6)
_UNCHANGED, _DUPLICATE, _BACKWARDS, _FAR_BACK, _JUMPS, _FLIPS = range(6, 12)
_SHOWN = {
    "crossed": _CROSSED,
    "locked": _LOCKED,
    "one-sided": _ONE_SIDED,
    "unchanged": _UNCHANGED,
    "duplicates": _DUPLICATE,
    "out of order": _BACKWARDS,
}
_SYMBOL = np.dtype(
    [("counts", "i8", 12), ("last_ns", "i8"), ("last_book", "f8", BOOK_SIZE), ("mids", "f8", 2)]
)
# A median comes from counts of the leading bits of float32, which are exact to one in a thousand.
_DROPPED_BITS = 13
_DEPTH, _SPREAD_BPS, _INTERVAL_NS = range(3)
_BINS = 2 ** (31 - _DROPPED_BITS)
_TRIAL_ROWS = 65_536  # so many rows are judged before the first is given out
_UNITS = (("d", 86_400e9), ("h", 3600e9), ("min", 60e9), ("s", 1e9), ("ms", 1e6), ("µs", 1e3))
_ANYWAY = ". To read them as they are, set --no-check-market"


class _Limit(NamedTuple):
    """A count and a share of odd books of one kind, beyond which the data cannot be a market."""

    column: int
    least: int
    share: float
    early_share: float  # before the end, as a file may open with an auction
    finding: str


_LIMITS = (
    _Limit(_NOT_POSITIVE, 3, 0.5, 0.9, "have a best price of zero or less, or a negative size"),
    _Limit(_CROSSED, 2, 0.5, 0.95, "are crossed, with the best bid above the best ask"),
    _Limit(_ONE_SIDED, 5, 0.98, 1, "have only bids or only asks"),
    _Limit(_JUMPS, 3, 0.25, 0.25, "lie over 5% from the book before"),
    _Limit(_FLIPS, 10, 0.2, 0.2, "jump back to the price before the last"),
    _Limit(_FAR_BACK, 5, 0.2, 0.3, "are over a second earlier than the book before"),
)


class MarketCheck:
    """Counts the odd books that pass through `watch`. It changes and drops none of them."""

    def __init__(self, name: str, stops: bool) -> None:
        self._name = name
        self._stops = stops
        self._slots = Slots()
        self._symbols = self._slots.declare("market", _SYMBOL)
        self._signals = 0
        self._sides = SideCheck()
        self._wrong_sides: list[str] = []
        self._bins = np.zeros((3, _BINS), np.int64)
        self._first_ns = LATEST_NS
        self._last_ns = NO_TIME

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
        counts = self._symbols.rows["counts"].sum(axis=0).tolist()
        kinds = {"book": counts[_BOOKS], "trade": counts[_TRADES], "signal": self._signals}
        rows = " and ".join(_counted(count, kind) for kind, count in kinds.items() if count)
        shares = (f"{word} {_share(counts[at], counts[_BOOKS])}" for word, at in _SHOWN.items())
        depth, spread_bps, interval_ns = map(_median, self._bins)
        spread = f", spread {spread_bps:.3g} bps" if self._bins[_SPREAD_BPS].any() else ""
        interval = f", interval {_duration(interval_ns)}" if self._bins[_INTERVAL_NS].any() else ""
        lines = [
            f"read {rows} of {self._having(_BOOKS)}, "
            f"from {_moment(self._first_ns)} to {_moment(self._last_ns)} UTC",
            f"median depth {depth:.0f} levels{spread}{interval}",
            ", ".join(shares),
        ]
        if counts[_JUMPS]:
            jumps = f"the price jumps by over 5% at {_counted(counts[_JUMPS], 'book')}"
            lines.append(f"{jumps}, in {self._having(_JUMPS)}")
        return lines + self.doubts()

    def doubts(self) -> list[str]:
        """Signs that trades have the wrong side, or that one symbol goes by two names."""
        lines = self._wrong_sides[:5]
        if only_traded := self._having(_TRADES, but_no=_BOOKS):
            advice = "; give the books and the trades the same symbol"
            lines.append(f"found trades but no books of {only_traded}{advice}")
        if alike := _spelt_alike(self._slots.names):
            lines.append(f"{' and '.join(map(repr, alike))} were read as different symbols")
        return lines

    def fault(self, at_end: bool = True) -> str | None:
        """Why the books so far cannot be a market, if so."""
        by_symbol = self._symbols.rows["counts"]
        counts = by_symbol.sum(axis=0)
        for limit in _LIMITS:
            count = counts[limit.column]
            share = limit.share if at_end else limit.early_share
            if count >= limit.least and count > share * counts[_BOOKS]:
                worst = self._slots.names[by_symbol[:, limit.column].argmax()]
                finding = f"{count / counts[_BOOKS]:.0%} of the books {limit.finding}"
                rule = "; prices must be above zero" * (limit.column == _NOT_POSITIVE)
                return f"{finding}, most of them of {worst}{rule}"
        if self._first_ns == self._last_ns and by_symbol[:, _BOOKS].max() >= 100:
            return "all the books have the same time"
        return None

    def _judge(self, at_end: bool) -> None:
        if self._stops and (fault := self.fault(at_end)):
            # A book whose price is not above zero is never served, so reading on would not help.
            raise DataError(f"{self._name}: {fault}{'' if 'above zero' in fault else _ANYWAY}")

    def _add(self, books: Books) -> None:
        if books.signal is not None:
            self._signals += int(books.is_signal.sum())
            books = books[~books.is_signal]
        if not len(books):
            return
        slots = self._slots.numbered(books).symbol_id
        rows = (slots, books.ts_ns, books.levels, books.is_trade)
        _count(self._symbols.rows, *rows, books.priced, self._bins)
        self._wrong_sides += self._sides.warnings(books)
        self._first_ns = min(self._first_ns, int(books.ts_ns.min()))
        self._last_ns = max(self._last_ns, int(books.ts_ns.max()))

    def _having(self, column: int, but_no: int | None = None) -> str:
        """The symbols that have rows of one kind, as a message lists them."""
        counts = self._symbols.rows["counts"]
        has = (counts[:, column] > 0) & (but_no is None or counts[:, but_no] == 0)
        names = [self._slots.names[slot] for slot in np.flatnonzero(has)]
        return f"{len(names):,} symbols ({first_few(names)})" if len(names) > 1 else "".join(names)


def _median(bins: NDArray[np.int64]) -> float:
    middle = np.searchsorted(bins.cumsum(), (bins.sum() + 1) // 2)
    return float(np.int32(middle << _DROPPED_BITS).view(np.float32))


def _duration(ns: float) -> str:
    unit, length = next((unit for unit in _UNITS if ns >= 0.9995 * unit[1]), ("ns", 1))
    return f"{ns / length:.3g} {unit}"


def _moment(ts_ns: int) -> str:
    return f"{datetime.fromtimestamp(ts_ns // 10**9, UTC):%Y-%m-%d %H:%M:%S}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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


@compiled(nogil=True)
def _count(
    symbols: NDArray[Any],
    slots: NDArray[np.int32],
    ts_ns: NDArray[np.int64],
    levels: NDArray[np.float64],
    is_trade: NDArray[np.bool_],
    priced: bool,
    bins: NDArray[np.int64],
) -> None:
    for row in range(len(slots)):
        symbol = symbols[slots[row]]
        if is_trade[row]:
            symbol.counts[_TRADES] += 1
            continue
        book = levels[row]
        if symbol.counts[_BOOKS]:
            step_ns = ts_ns[row] - symbol.last_ns
            if same_book(book, symbol.last_book):
                symbol.counts[_UNCHANGED if step_ns else _DUPLICATE] += 1
            symbol.counts[_BACKWARDS] += step_ns < 0
            symbol.counts[_FAR_BACK] += step_ns < -JITTER_NS
            bins[_INTERVAL_NS, _bin(step_ns)] += 1
        symbol.counts[_BOOKS] += 1
        symbol.last_ns = ts_ns[row]
        copy_book(symbol.last_book, book)
        depth = DEPTH  # of the deeper side
        while depth and np.isnan(book[4 * depth - 4]) and np.isnan(book[4 * depth - 2]):
            depth -= 1
        bins[_DEPTH, _bin(depth)] += 1
        if priced:
            _count_prices(symbol, book, bins)


@inlined
def _count_prices(symbol: Any, book: NDArray[np.float64], bins: NDArray[np.int64]) -> None:
    ask = book[ASK_PX]
    bid = book[BID_PX]
    if ask <= 0 or bid <= 0 or book[ASK_SZ] < 0 or book[BID_SZ] < 0:
        symbol.counts[_NOT_POSITIVE] += 1
    elif not np.isfinite(ask + bid):
        symbol.counts[_ONE_SIDED] += 1
    elif bid > ask:
        symbol.counts[_CROSSED] += 1
    else:
        symbol.counts[_LOCKED] += bid == ask
        mid = (ask + bid) / 2
        bins[_SPREAD_BPS, _bin(1e4 * (ask - bid) / mid)] += 1
        move = abs(mid - symbol.mids[0])
        if symbol.mids[0] and move > 4 * (ask - bid):
            symbol.counts[_JUMPS] += move > 0.05 * mid
            symbol.counts[_FLIPS] += abs(mid - symbol.mids[1]) < move / 5
        symbol.mids[1] = symbol.mids[0]
        symbol.mids[0] = mid


@inlined
def _bin(value: float) -> int:
    bits = np.float32(min(max(value, 0.0), 1e30)).view(np.int32)
    return int(bits + 2 ** (_DROPPED_BITS - 1)) >> _DROPPED_BITS
