"""A user's table of signals: a symbol, a time, and a column for each signal."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from replay.errors import DataError, first_few
from replay.files.file import File
from replay.files.merge import BATCH, by_time
from replay.files.naming import symbol_of
from replay.files.placing import with_trades
from replay.market.book_table import matrix, symbol_ids
from replay.market.books import Books
from replay.market.signals import MOST_SIGNALS, signal_rows


def with_signals(
    rows: Iterator[Books], pieces: Iterable[pa.Table], name: str, warn: Callable[[str], None]
) -> Iterator[Books]:
    """The rows with the signals among them, each before its symbol's last book of that time.

    `pieces` are as `read_signals` gives them, and `name` is that of their file.
    """
    spans: dict[bool, dict[str, tuple[int, int]]] = {False: {}, True: {}}  # of books, of signals

    def noted(batches: Iterable[Books], is_signal: bool) -> Iterator[Books]:
        for batch in filter(len, batches):
            span = (int(batch.ts_ns.min()), int(batch.ts_ns.max()))
            for number in np.unique(batch.symbol_id).tolist():
                known = spans[is_signal].get(batch.symbols[number], span)
                spans[is_signal][batch.symbols[number]] = min(known + span), max(known + span)
            yield batch

    signals = filter(len, _signals(pieces, name))
    first = next(signals, Books.empty())
    unsorted: Iterable[Books] = chain([first], signals)
    if "" in first.symbols:
        owner, rows = _owner(rows, name)
        unsorted = (replace(batch, symbols=(owner,)) for batch in unsorted)
    yield from with_trades(lambda: noted(rows, False), lambda: by_time(noted(unsorted, True)), None)
    _check_spans(spans[False], spans[True], name, warn)


def _owner(rows: Iterator[Books], name: str) -> tuple[str, Iterator[Books]]:
    """The symbol of signals that name none, and the same rows again.

    It is the symbol in the name of their file if the books have that, and else the books' only one.
    """
    first = next(filter(len, rows), Books.empty())
    rows = chain([first], rows)
    if (named := symbol_of(File(Path(name)))) in first.symbols or not len(first):
        return named, rows
    only = first.symbols[first.symbol_id[0]]

    def checked(batch: Books) -> Books:
        if any(batch.symbols[number] != only for number in np.unique(batch.symbol_id)):
            cause = "it names no symbol, and the books have several; give it a column `symbol`"
            raise DataError(f"{name}: {cause}")
        return batch

    return only, map(checked, rows)


def _signals(pieces: Iterable[pa.Table], name: str) -> Iterator[Books]:
    """A row for each cell that has a value."""
    for whole in pieces:
        names = whole.column_names[2:]
        if not names:
            raise DataError(f"{name}: it has no column for a signal beside the symbol and the time")
        for piece in whole.to_batches(max(BATCH // min(len(names), MOST_SIGNALS), 1)):
            values = matrix(piece.select(names))
            row, column = np.nonzero(~np.isnan(values))
            symbols, symbol_id = symbol_ids(piece["symbol"])
            ts_ns = piece["ts"].to_numpy()[row]
            try:
                yield signal_rows(
                    symbols, symbol_id[row], ts_ns, names, column, values[row, column]
                )
            except ValueError as error:
                raise DataError(f"{name}: {error}") from None


def _check_spans(
    books: dict[str, tuple[int, int]],
    signals: dict[str, tuple[int, int]],
    name: str,
    warn: Callable[[str], None],
) -> None:
    """Warn of signals that meet no book, as they would pass for signals that are worth nothing."""
    idle = [
        symbol
        for symbol, (first_ns, last_ns) in sorted(signals.items())
        if symbol not in books or first_ns > books[symbol][1] or last_ns < books[symbol][0]
    ]
    if not signals:
        warn(f"{name}: it holds no value of a signal")
    elif idle:
        warn(
            f"{name}: the signals of {first_few(idle)} met no book of that symbol and time; "
            f"the books are of {first_few(sorted(books))}"
        )
