"""Trades, or signals, from files of their own, placed among the books.

Separate files do not say which of two rows with one stamp came first. A trade goes before its
symbol's last book of that stamp, which is the first book that is sure to show its effect.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from replay.files.merge import Keys, Origins, RowSource, merge
from replay.files.series import rows_by_symbol
from replay.market.books import Books


def with_trades(
    open_books: Callable[[], Iterator[Books]],
    open_trades: Callable[[], Iterator[Books]],
    drop: Callable[[int], None] | None,
) -> Iterator[Books]:
    """Both streams as one, each in its own order.

    Where the books' own file has trades too, those stand, and `drop` hears how many others went.
    Without `drop`, which is for signals, none goes.
    """

    def place(rows: Books, order: NDArray[np.intp], origins: Origins) -> NDArray[np.intp]:
        books, trades = (order[origins.stream[order] == stream] for stream in range(2))
        bare = replace(rows, levels=rows.levels[:, :0])  # so that no levels are copied
        keyed = (bare[books], origins.key[books], bare[trades], origins.key[trades])
        places, is_doubled = _places(*keyed)
        if drop is None:
            return np.insert(books, places, trades)
        drop(int(is_doubled.sum()))
        return np.insert(books, places[~is_doubled], trades[~is_doubled])

    return merge([RowSource("books", open_books), RowSource("trades", open_trades)], place)


def _places(
    books: Books, keys: Keys, trades: Books, trade_keys: Keys
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """(trades,) the row of `books` that each goes before, and whether `books` has it already."""
    places = np.searchsorted(keys, trade_keys)
    is_doubled = np.zeros(len(trades), np.bool_)
    is_trade = books.is_trade
    is_signal = books.is_signal
    rows_of = dict(rows_by_symbol(books))
    for symbol, these in rows_by_symbol(trades):
        if (rows := rows_of.get(symbol)) is None:
            continue
        own_trades_ns = books.ts_ns[rows[is_trade[rows] & ~is_signal[rows]]]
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
            is_doubled[these] = covered
    return places, is_doubled
