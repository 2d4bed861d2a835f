"""A user's table of signals: a symbol, a time, and a column for each signal."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from replay.errors import DataError, first_few
from replay.files.merge import BATCH, by_time
from replay.files.placing import with_trades
from replay.market.book_table import matrix, symbol_ids
from replay.market.books import Books
from replay.market.signals import MOST_SIGNALS, signal_rows


def with_signals(
    rows: Iterator[Books], pieces: Iterable[pa.Table], name: str, warn: Callable[[str], None]
) -> Iterator[Books]:
    """The rows with the signals among them, each before its symbol's last book of that time.

    `pieces` are as `read_columns` gives them, and `name` is that of their file.
    """
    spans: dict[bool, dict[str, tuple[int, int]]] = {False: {}, True: {}}  # of books, of signals

    def noted(batches: Iterable[Books], is_signal: bool) -> Iterator[Books]:
        for batch in filter(len, batches):
            span = (int(batch.ts_ns.min()), int(batch.ts_ns.max()))
            for number in np.unique(batch.symbol_id).tolist():
                known = spans[is_signal].get(batch.symbols[number], span)
                spans[is_signal][batch.symbols[number]] = min(known + span), max(known + span)
            yield batch

    signals = by_time(noted(_signals(pieces, name), True))
    yield from with_trades(lambda: noted(rows, False), lambda: signals, None)
    _check_spans(spans[False], spans[True], name, warn)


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
    """A signal that meets no book does nothing, and would pass for one that is worth nothing."""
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
            f"the books are of {first_few(sorted(books))}. A column `symbol` says whose they are"
        )
