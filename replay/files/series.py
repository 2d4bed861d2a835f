"""Each symbol's rows within a batch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from replay.market.books import Books


def rows_by_symbol(books: Books) -> Iterator[tuple[str, NDArray[np.intp]]]:
    """Each symbol that has rows, with those rows in order."""
    order = np.argsort(books.symbol_id, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(books.symbol_id[order])) + 1):
        if len(rows):
            yield books.symbols[books.symbol_id[rows[0]]], rows


def previous_rows(groups: NDArray[np.integer]) -> NDArray[np.intp]:
    """(rows,) the last earlier row of the same group, or -1."""
    order = np.argsort(groups, kind="stable")
    previous = np.full(len(groups), -1)
    previous[order[1:]] = np.where(np.diff(groups[order]) == 0, order[:-1], -1)
    return previous


def with_losses(batches: Iterable[Books]) -> Iterator[Books]:
    """A journal's events, with `after_loss` set wherever their recorded run changes."""
    last_runs: dict[str, int] = {}
    for books in filter(len, batches):
        assert books.run is not None and books.seq is not None
        lost = (books.seq == books.run) & (books.seq > 0)  # which shows even in a file's first row
        for symbol, rows in rows_by_symbol(books):
            run = books.run[rows]
            lost[rows] |= np.diff(run, prepend=last_runs.get(symbol, run[0])) != 0
            last_runs[symbol] = run[-1]
        if books.after_loss is not None:
            lost |= books.after_loss
        yield replace(books, after_loss=lost)
