"""Copies of ccxt's books and trades, on their way from its threads to the one that serves them."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replay.market.books import DEPTH, UNKNOWN_SIDE, Books
from replay.wire.events import SIDES

Json = dict[str, Any]
MAX_WAITING = 100_000  # rows; an exchange cannot be asked to wait, so further ones are dropped
_REMEMBERED_TRADES = 2_000  # of a symbol; twice what ccxt keeps
_OLD_TRADE_NS = 10**9  # before a subscription's first book
_ABSENT = (np.nan, np.nan)
_NO_LEVELS = _ABSENT * 2 * DEPTH
_NO_TRADE = (np.nan, np.nan, np.nan)


class _Row(NamedTuple):
    symbol_id: int
    ts_ns: int
    levels: tuple[float, ...]  # in the order of COLUMNS
    trade: tuple[float, float, float]
    after_loss: bool


@dataclass
class _Symbol:
    """What is remembered of a symbol. Only the thread of its connection changes it."""

    number: int
    is_lost: bool = True  # whether its next book opens a run
    levels: tuple[float, ...] = ()  # of its last book
    stamp: tuple[Any, ...] = ()  # that book's number and time
    first_ns: int | None = None  # of the subscription's first book, once that has come
    early: deque[_Row] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_TRADES))
    seen: OrderedDict[Any, Json] = field(default_factory=OrderedDict)  # trades, by identity


class Updates:
    """A bounded queue of rows, in their order of arrival."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self._symbols = {name: _Symbol(number) for number, name in enumerate(symbols)}
        self._names = tuple(symbols)
        self._rows: list[_Row] = []
        self._dropped = 0
        self._has_rows = threading.Condition()

    def interrupt(self, name: str, is_lost: bool) -> None:
        """The symbol's subscription has ended, with or without a known loss of updates."""
        symbol = self._symbols[name]
        symbol.is_lost |= is_lost
        symbol.first_ns = None

    def begin(self, name: str, book: Json) -> bool:
        """Take a subscription's first book. Returns whether it is the last one's, unchanged.

        If it is, the run goes on. A first book without a time gives no row, since the time of its
        receipt is not on the clock of the updates that follow.
        """
        symbol = self._symbols[name]
        levels = _levels(book)
        is_unchanged = levels == symbol.levels
        symbol.is_lost |= not is_unchanged
        if book.get("timestamp"):
            symbol.stamp = () if symbol.is_lost else symbol.stamp
            self.add_book(name, book)
        else:
            symbol.levels, symbol.stamp = levels, _stamp(book)
        return is_unchanged

    def add_book(self, name: str, book: Json) -> None:
        symbol = self._symbols[name]
        described = (_levels(book), _stamp(book))
        if described == (symbol.levels, symbol.stamp):
            return  # some of ccxt's classes announce one update under two names
        symbol.levels, symbol.stamp = described
        row = _Row(symbol.number, _time(book), symbol.levels, _NO_TRADE, symbol.is_lost)
        if symbol.first_ns is None:
            symbol.first_ns = row.ts_ns
            while symbol.early:
                self._add_trade(symbol, symbol.early.popleft())
        symbol.is_lost = not self._add(row)

    def add_trades(
        self, name: str, recent: Sequence[Json], aggressor: Callable[[Json], str | None]
    ) -> None:
        """Add those of ccxt's recent trades that are new, oldest first."""
        symbol = self._symbols[name]
        new = []
        for trade in reversed(recent):
            if symbol.seen.get(_identity(trade)) is trade:
                break
            new.append(trade)
        # Some exchanges list a message's trades from the newest back.
        if new and (new[0].get("timestamp") or 0) >= (new[-1].get("timestamp") or 0):
            new.reverse()
        for trade in new:
            if _identity(trade) not in symbol.seen and trade.get("price") and trade.get("amount"):
                side = SIDES.get(aggressor(trade), UNKNOWN_SIDE)
                values = (trade["price"], trade["amount"], side)
                self._add_trade(
                    symbol, _Row(symbol.number, _time(trade), _NO_LEVELS, values, False)
                )
            symbol.seen[_identity(trade)] = trade
            if len(symbol.seen) > _REMEMBERED_TRADES:
                symbol.seen.popitem(last=False)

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
            self._names,
            np.array(symbol_id, np.int32),
            np.array(ts_ns, np.int64),
            np.array(levels, np.float64),
            after_loss=np.array(after_loss),
            trade=np.array(trade, np.float64),
        )
        return books, dropped

    def _add_trade(self, symbol: _Symbol, row: _Row) -> None:
        """Add a trade, unless it is older than the first book. Until that comes, trades wait."""
        if symbol.first_ns is None:
            symbol.early.append(row)
        elif row.ts_ns >= symbol.first_ns - _OLD_TRADE_NS:
            self._add(row)

    def _add(self, row: _Row) -> bool:
        with self._has_rows:
            if len(self._rows) >= MAX_WAITING:
                self._dropped += 1
                return False
            self._rows.append(row)
            self._has_rows.notify()
            return True


def _levels(book: Json) -> tuple[float, ...]:
    asks = [*book["asks"][:DEPTH], *[_ABSENT] * DEPTH]
    bids = [*book["bids"][:DEPTH], *[_ABSENT] * DEPTH]
    return tuple(number for at in range(DEPTH) for number in (*asks[at][:2], *bids[at][:2]))


def _stamp(book: Json) -> tuple[Any, ...]:
    return book.get("nonce"), book.get("timestamp")


def _time(update: Json) -> int:
    """The exchange's time, or else that of receipt."""
    return int(update["timestamp"]) * 10**6 if update.get("timestamp") else time.time_ns()


def _identity(trade: Json) -> Any:
    """Trades without an id are told apart as objects, since equal ones can both be real."""
    if trade.get("id") is None:
        return id(trade)
    return trade["id"], trade.get("timestamp"), trade.get("price"), trade.get("amount")
