"""Rows as a book table and a trade table in Parquet."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

from replay.market.book_table import parquet_writer, write_parquet
from replay.market.books import Books
from replay.market.trade_table import TRADE_TABLE, trades_to_arrow


def write_tables(
    batches: Iterable[Books], books_path: Path, trades_path: Path | None
) -> tuple[int, int]:
    """Write the books, and the trades if they have a path. Returns the count of each."""
    trade_count = 0

    def books_alone() -> Iterator[Books]:
        nonlocal trade_count
        for rows in batches:
            trades = rows[rows.is_trade & ~rows.is_signal]  # a store's signals are left out
            trade_count += len(trades)
            if write_trades and len(trades):
                trades.seq = None
                write_trades(trades_to_arrow(trades))
            yield rows if rows.trade is None else rows[~rows.is_trade]

    with parquet_writer(trades_path, TRADE_TABLE) if trades_path else nullcontext() as write_trades:
        book_count = write_parquet(books_alone(), books_path)
    return book_count, trade_count
