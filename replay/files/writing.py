"""Rows as a book table and a trade table in Parquet."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq

from replay.errors import DataError
from replay.market.book_table import write_parquet
from replay.market.books import Books
from replay.market.trade_table import TRADE_TABLE, trades_to_arrow


def write_tables(
    batches: Iterable[Books], books_path: Path, trades_path: Path | None
) -> tuple[int, int]:
    """Write the books, and the trades if they have a path. Returns the count of each."""
    trades = 0

    def books_alone(write_trades: Callable[[Books], None]) -> Iterator[Books]:
        nonlocal trades
        for rows in batches:
            rows = rows if rows.signal is None else rows[~rows.is_signal]  # of a store
            if (is_trade := rows.is_trade).any():
                trades += int(is_trade.sum())
                write_trades(rows[is_trade])
                rows = rows[~is_trade]
            yield replace(rows, trade=None)

    with _trade_writer(trades_path) as write_trades:
        books = write_parquet(books_alone(write_trades), books_path)
    return books, trades


@contextmanager
def _trade_writer(path: Path | None) -> Iterator[Callable[[Books], None]]:
    """The file appears whole or not at all."""
    if path is None:
        yield lambda trades: None
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with pq.ParquetWriter(draft, TRADE_TABLE, compression="zstd") as writer:
            yield lambda trades: writer.write(trades_to_arrow(trades).select(TRADE_TABLE.names))
        draft.replace(path)
    except OSError as error:
        raise DataError(f"{path}: cannot be written: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)
