"""A user's signals as rows of a batch, as a table, and by their numbers within a symbol.

A signal rides as a trade does, so that it is ordered, served and stored by the same code. Its row
of `Books.trade` holds its value, its number and its kind, and `Books.signal` holds its name.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.market.book_table import TIME, filled, optional_columns, symbol_ids
from replay.market.books import BOOK_SIZE, NO_TIME, PLAIN_SIGNAL, REFERENCE_PRICE, Books
from replay.market.checks import signal_fault
from replay.market.trade_table import stamped_table

MOST_SIGNALS = 8  # of one symbol
NAME_BYTES = 64
NAME = np.dtype(f"S{NAME_BYTES}")  # in UTF-8
SIGNAL_NAMES = np.dtype([("names", NAME, MOST_SIGNALS)])  # a symbol's, in order of first arrival
SIGNAL_TABLE = pa.schema(
    {"symbol": pa.string(), "ts": TIME, "name": pa.string(), "value": pa.float64()}
)
VALUE, NUMBER, KIND = range(3)  # the columns of `Books.trade` in a signal's row
NO_NUMBER = -1.0
REFERENCE_ENDING = "_price"
NAME_WORDS = NAME_BYTES // 8


def checked_name(name: str) -> bytes:
    """The name as `Books.signal` holds it, or a ValueError."""
    if not (name.strip() and name.isprintable() and len(name.encode()) <= NAME_BYTES):
        raise ValueError(
            f"a signal's name must be printable and take 1 to {NAME_BYTES} bytes, not {name[:80]!r}"
        )
    return name.encode()


def kind_of(name: str) -> float:
    return REFERENCE_PRICE if name.lower().endswith(REFERENCE_ENDING) else PLAIN_SIGNAL


def signal_rows(
    symbols: Sequence[str],
    symbol_id: NDArray[np.int32],
    ts_ns: NDArray[np.int64],
    names: Sequence[str],
    name_id: NDArray[np.integer],
    values: NDArray[np.float64],
) -> Books:
    """A batch of signals. `name_id` counts in `names`, as `symbol_id` does in `symbols`."""
    rows = Books(symbols, symbol_id, ts_ns, np.full((len(values), BOOK_SIZE), np.nan))
    put_signals(rows, np.ones(len(values), np.bool_), names, name_id, values)
    return rows


def put_signals(
    rows: Books,
    chosen: NDArray[np.bool_],
    names: Sequence[str],
    name_id: NDArray[np.integer],
    values: NDArray[np.float64],
) -> None:
    """Make signals of the chosen rows of a batch that is being read."""
    if rows.trade is None:
        rows.trade = np.full((len(rows), 3), np.nan)
    kinds = np.array(list(map(kind_of, names)))[name_id]
    rows.trade[chosen] = np.column_stack([values, np.full(len(values), NO_NUMBER), kinds])
    rows.signal = np.zeros(len(rows), NAME)
    rows.signal[chosen] = np.array(list(map(checked_name, names)), NAME)[name_id]


def with_numbers(rows: Books, known: NDArray[np.bytes_]) -> NDArray[np.float64]:
    """The rows' `trade` with each signal's number. `known` are the (slots, 8) names so far."""
    assert rows.trade is not None and rows.signal is not None
    trade = rows.trade.copy()
    _number_rows(as_words(known), rows.symbol_id, as_words(rows.signal), trade)
    return trade


def as_words(names: NDArray[np.bytes_]) -> NDArray[np.int64]:
    """The same memory with one more axis, of NAME_WORDS integers, as compiled code compares it."""
    return names.view(np.int64).reshape(*names.shape, NAME_WORDS)


@inlined
def number_of(
    known: NDArray[np.int64], name: NDArray[np.int64], value: float, kind: float
) -> float:
    """A name's place among a symbol's, or NO_NUMBER. A name joins with its first sound value."""
    if signal_fault(value, kind):
        return NO_NUMBER
    for number in range(MOST_SIGNALS):
        is_free = known[number, 0] == 0
        is_same = True
        for word in range(NAME_WORDS):
            if is_free:
                known[number, word] = name[word]
            is_same &= known[number, word] == name[word]
        if is_same:
            return float(number)
    return NO_NUMBER


def signals_to_arrow(signals: Books) -> pa.Table:
    """A batch of signals as a table, with `seq` and `recorded_ts` if it has them."""
    assert signals.trade is not None and signals.signal is not None
    names = pa.array(signals.signal.tolist(), pa.string())
    return stamped_table(signals, {"name": names, "value": signals.trade[:, VALUE]})


def signals_from_arrow(table: pa.Table | pa.RecordBatch) -> Books:
    """The inverse of `signals_to_arrow`."""
    values = table["value"].to_numpy(zero_copy_only=False)
    stamps = (*symbol_ids(table["symbol"]), filled(table["ts"], NO_TIME))
    signals = signal_rows(*stamps, *symbol_ids(table["name"]), values)
    return replace(signals, **optional_columns(table))


@compiled
def _number_rows(
    known: NDArray[np.int64],
    slot: NDArray[np.int32],
    names: NDArray[np.int64],
    trade: NDArray[np.float64],
) -> None:
    for row, own in enumerate(trade):
        if own[KIND] >= PLAIN_SIGNAL:
            own[NUMBER] = number_of(known[slot[row]], names[row], own[VALUE], own[KIND])
