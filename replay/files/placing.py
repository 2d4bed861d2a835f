"""Trades from files of their own, placed among the books.

Separate files do not say which of two rows with one stamp came first. A trade goes before its
symbol's last book of that stamp, which is the first book that is sure to show its effect.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from replay.files.merge import MAX_TIED_ROWS, Keys, keyed
from replay.files.series import rows_by_symbol
from replay.market.books import Books, concat


def with_trades(
    open_books: Callable[[], Iterator[Books]],
    open_trades: Callable[[], Iterator[Books]],
    drop: Callable[[int], None],
) -> Iterator[Books]:
    """Both streams as one, each in its own order.

    Where the books' own file has trades too, those stand, and `drop` hears how many others went.
    """
    coming = keyed(open_trades)
    trades = Books.empty()
    trade_keys: Keys = np.empty(0, np.int64)
    for books, keys in _cut_between_times(keyed(open_books)):
        while (not len(trades) or trade_keys[-1] <= keys[-1]) and (piece := next(coming, None)):
            if len(trades) and trade_keys[-1] < keys[0]:
                yield trades
                trades = trades[:0]
                trade_keys = trade_keys[:0]
            trades = concat([trades, piece[0]])
            trade_keys = np.append(trade_keys, piece[1])
        due = np.searchsorted(trade_keys, keys[-1], "right")
        places = _places(books, keys, trades[:due], trade_keys[:due])
        drop(int(np.count_nonzero(places < 0)))
        yield _inserted(books, trades[:due][places >= 0], places[places >= 0])
        trades = trades[due:]
        trade_keys = trade_keys[due:]
    yield trades
    yield from (rest for rest, _ in coming)


def _cut_between_times(pieces: Iterator[tuple[Books, Keys]]) -> Iterator[tuple[Books, Keys]]:
    """The same rows, with those of one key in one piece."""
    books = Books.empty()
    keys: Keys = np.empty(0, np.int64)
    for more_books, more_keys in pieces:
        books = concat([books, more_books])
        keys = np.append(keys, more_keys)
        ready = int(np.searchsorted(keys, keys[-1]))
        if len(keys) - ready > MAX_TIED_ROWS:
            ready = len(keys)
        if ready:
            yield books[:ready], keys[:ready]
        books = books[ready:]
        keys = keys[ready:]
    if len(books):
        yield books, keys


def _places(books: Books, keys: Keys, trades: Books, trade_keys: Keys) -> NDArray[np.intp]:
    """(trades,) the row of `books` that each goes before, or -1 if `books` has it already."""
    places = np.searchsorted(keys, trade_keys)
    is_trade = books.is_trade
    rows_of = dict(rows_by_symbol(books))
    for symbol, these in rows_by_symbol(trades):
        if (rows := rows_of.get(symbol)) is None:
            continue
        own_trades_ns = books.ts_ns[rows[is_trade[rows]]]
        rows = rows[~is_trade[rows]]
        # A symbol's own stamps decide, as they may lag those of other symbols in the same file.
        book_ns = np.maximum.accumulate(np.minimum(books.ts_ns[rows], keys[rows]))
        trade_ns = np.minimum(trades.ts_ns[these], trade_keys[these])
        passed = np.searchsorted(book_ns, trade_ns, "right")
        tied = passed > np.searchsorted(book_ns, trade_ns, "left")
        bounds = np.concatenate([[-1], rows, [len(books)]])
        between = places[these].clip(bounds[passed] + 1, bounds[passed + 1])
        places[these] = np.maximum.accumulate(np.where(tied, bounds[passed], between))
        if len(own_trades_ns):
            covered = (own_trades_ns.min() <= trade_ns) & (trade_ns <= own_trades_ns.max())
            places[these[covered]] = -1
    return places


def _inserted(books: Books, trades: Books, places: NDArray[np.intp]) -> Books:
    if not len(trades):
        return books
    turns = np.append(2 * np.arange(len(books)) + 1, 2 * places)
    return concat([books, trades])[np.argsort(turns, kind="stable")]
