"""The signals among our own messages, where a file of those is read as a table."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, blank, floats, is_text
from replay.market.book_table import symbol_ids
from replay.market.books import Books
from replay.market.signals import put_signals

SIGNAL_COLUMNS = ("type", "name", "value")


def may_have_signals(sample: pa.Table) -> bool:
    """True if the table has their columns, and no other row has a `name` for another purpose."""
    if not {"bids", *SIGNAL_COLUMNS} <= set(sample.column_names):
        return False
    return is_text(sample["type"].type) and bool((blank(sample["name"]) | _is_signal(sample)).all())


def with_signal_rows(table: pa.Table, rows: Books) -> Books:
    """What has been read of each row, but a signal where its `type` says so."""
    is_signal = _is_signal(table)
    if not is_signal.any():
        return rows
    signals = table.filter(is_signal)
    try:
        put_signals(rows, is_signal, *symbol_ids(signals["name"]), floats(signals, "value"))
    except BadCell as error:
        raise BadCell(int(np.flatnonzero(is_signal)[error.row]), error.cause) from None
    except ValueError as error:
        raise BadCell(int(is_signal.argmax()), f"here or soon after, {error}") from None
    return rows


def _is_signal(table: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(table["type"], "signal").fill_null(False).to_numpy())
