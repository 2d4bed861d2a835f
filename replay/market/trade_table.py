"""The trade table: the trades of a batch as Arrow."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.market.book_table import TIME, filled, optional_columns, symbol_ids, time_column
from replay.market.books import BOOK_SIZE, BUY, NO_TIME, SELL, UNKNOWN_SIDE, Books

TRADE_TABLE = pa.schema(
    {"symbol": "string", "ts": TIME, "price": "float64", "size": "float64", "side": "string"}
)
_SIDE_NAMES = pa.array(["sell", None, "buy"])
_SIDES = np.array([SELL, UNKNOWN_SIDE, BUY])


def trades_to_arrow(trades: Books) -> pa.Table:
    """A batch of trade rows as a trade table, with `seq` and `recorded_ts` if it has them."""
    price, size, side = (np.empty((0, 3)) if trades.trade is None else trades.trade).T
    sides = _SIDE_NAMES.take(_SIDES.searchsorted(np.sign(side)))
    return stamped_table(trades, {"price": price, "size": size, "side": sides})


def stamped_table(rows: Books, values: dict[str, Any]) -> pa.Table:
    """These columns after the rows' `symbol` and `ts`, and before any `seq` and `recorded_ts`."""
    symbols = pa.array(rows.symbols, pa.string()).take(rows.symbol_id)
    columns = {"symbol": symbols, "ts": time_column(rows.ts_ns), **values}
    if rows.seq is not None:
        columns["seq"] = rows.seq
    if rows.recorded_ns is not None:
        columns["recorded_ts"] = time_column(rows.recorded_ns)
    return pa.table(columns)


def trades_from_arrow(table: pa.Table | pa.RecordBatch) -> Books:
    """The inverse of `trades_to_arrow`."""
    symbols, symbol_id = symbol_ids(table["symbol"])
    price, size = (table[name].to_numpy(zero_copy_only=False) for name in ("price", "size"))
    side = _SIDES[filled(pc.index_in(table["side"].cast(pa.string()), _SIDE_NAMES), 1)]
    trade = np.stack([price, size, side], axis=1)
    levels = np.full((len(trade), BOOK_SIZE), np.nan)
    ts_ns = filled(table["ts"], NO_TIME)
    return Books(symbols, symbol_id, ts_ns, levels, trade=trade, **optional_columns(table))
