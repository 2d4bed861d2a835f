"""Copies of ccxt's books and trades, on their way from its thread to the one that serves them."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replay.market.books import DEPTH, UNKNOWN_SIDE, Books
from replay.wire.events import SIDES

MAX_WAITING = 100_000  # rows; an exchange cannot be asked to wait, so further ones are dropped
_REMEMBERED_TRADES = 2_000  # of a symbol; twice what ccxt keeps
_ABSENT = (np.nan, np.nan)
_NO_LEVELS = _ABSENT * 2 * DEPTH
_NO_TRADE = (np.nan, np.nan, np.nan)


class _Row(NamedTuple):
    symbol_id: int
    ts_ns: int
    levels: tuple[float, ...]  # in the order of COLUMNS
    trade: tuple[float, float, float]
    after_loss: bool


class Updates:
    """A bounded queue of rows, in their order of arrival."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = tuple(symbols)
        self._ids = {symbol: number for number, symbol in enumerate(symbols)}
        self._rows: list[_Row] = []
        self._dropped = 0
        self._lost: set[str] = set()
        self._last_books: dict[str, tuple[Any, ...]] = {}
        self._seen_trades: dict[str, OrderedDict[Any, Any]] = {
            symbol: OrderedDict() for symbol in symbols
        }
        self._has_rows = threading.Condition()

    def lose(self, symbol: str) -> None:
        """Updates are missing, so the symbol's next book opens a new run."""
        self._lost.add(symbol)

    def add_book(self, symbol: str, book: dict[str, Any]) -> None:
        asks = [*book["asks"][:DEPTH], *[_ABSENT] * DEPTH]
        bids = [*book["bids"][:DEPTH], *[_ABSENT] * DEPTH]
        levels = tuple(
            number for level in range(DEPTH) for number in (*asks[level][:2], *bids[level][:2])
        )
        # Some of ccxt's classes announce one update under two names.
        described = (book.get("nonce"), book.get("timestamp"), levels)
        if described == self._last_books.get(symbol) and symbol not in self._lost:
            return
        self._last_books[symbol] = described
        if self._add(_Row(self._ids[symbol], _time(book), levels, _NO_TRADE, symbol in self._lost)):
            self._lost.discard(symbol)
        else:
            self._lost.add(symbol)

    def add_trades(self, symbol: str, recent: Sequence[dict[str, Any]]) -> None:
        """Add those of ccxt's recent trades that are new. A new connection may bring old ones."""
        seen = self._seen_trades[symbol]
        new = []
        for trade in reversed(recent):
            if seen.get(_identity(trade)) is trade:
                break
            new.append(trade)
        for trade in reversed(new):
            if _identity(trade) not in seen and trade.get("price") and trade.get("amount"):
                numbers = (trade["price"], trade["amount"], SIDES.get(trade["side"], UNKNOWN_SIDE))
                self._add(_Row(self._ids[symbol], _time(trade), _NO_LEVELS, numbers, False))
            seen[_identity(trade)] = trade
            if len(seen) > _REMEMBERED_TRADES:
                seen.popitem(last=False)

    def take(self, seconds: float) -> tuple[Books, int]:
        """The rows that wait, and how many were dropped since the last call."""
        with self._has_rows:
            self._has_rows.wait_for(lambda: self._rows, seconds)
            rows = self._rows
            dropped = self._dropped
            self._rows = []
            self._dropped = 0
        if not rows:
            return Books.empty(), dropped
        symbol_id, ts_ns, levels, trade, after_loss = zip(*rows, strict=True)
        books = Books(
            self.symbols,
            np.array(symbol_id, np.int32),
            np.array(ts_ns, np.int64),
            np.array(levels, np.float64),
            after_loss=np.array(after_loss),
            trade=np.array(trade, np.float64),
        )
        return books, dropped

    def _add(self, row: _Row) -> bool:
        with self._has_rows:
            if len(self._rows) >= MAX_WAITING:
                self._dropped += 1
                return False
            self._rows.append(row)
            self._has_rows.notify()
            return True


def _time(update: dict[str, Any]) -> int:
    """The exchange's time, or else that of receipt."""
    return int(update["timestamp"]) * 10**6 if update.get("timestamp") else time.time_ns()


def _identity(trade: dict[str, Any]) -> Any:
    """Trades without an id are told apart as objects, since equal ones can both be real."""
    if trade.get("id") is None:
        return id(trade)
    return trade["id"], trade.get("timestamp"), trade.get("price"), trade.get("amount")
