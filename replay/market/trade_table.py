"""The trade table: the trades of a batch as Arrow."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.market.book_table import TIME, filled, symbol_ids, time_column
from replay.market.books import (
    BUY,
    COLUMNS,
    NO_TIME,
    SELL,
    TRADE_PRICE,
    TRADE_SIDE,
    TRADE_SIZE,
    UNKNOWN_SIDE,
    Books,
)

TRADE_TABLE = pa.schema(
    {
        "symbol": pa.string(),
        "ts": TIME,
        "price": pa.float64(),
        "size": pa.float64(),
        "side": pa.string(),
    }
)
_SIDE_NAMES = pa.array(["sell", None, "buy"])
_SIDES = np.array([SELL, UNKNOWN_SIDE, BUY])


def trades_to_arrow(trades: Books) -> pa.Table:
    """A batch of trade rows as a trade table, with `seq` and `recorded_ts` if it has them."""
    values = np.empty((0, 3)) if trades.trade is None else trades.trade
    columns = {
        "symbol": pa.array(trades.symbols, pa.string()).take(trades.symbol_id),
        "ts": time_column(trades.ts_ns),
        "price": pa.array(values[:, TRADE_PRICE]),
        "size": pa.array(values[:, TRADE_SIZE]),
        "side": _SIDE_NAMES.take(_SIDES.searchsorted(np.sign(values[:, TRADE_SIDE]))),
    }
    if trades.seq is not None:
        columns["seq"] = pa.array(trades.seq)
    if trades.recorded_ns is not None:
        columns["recorded_ts"] = time_column(trades.recorded_ns)
    return pa.table(columns)


def trades_from_arrow(table: pa.Table | pa.RecordBatch) -> Books:
    """The inverse of `trades_to_arrow`."""
    symbols, symbol_id = symbol_ids(table["symbol"])
    side = pc.index_in(table["side"].cast(pa.string()), _SIDE_NAMES)
    values = np.empty((len(symbol_id), 3))
    values[:, TRADE_PRICE] = table["price"].to_numpy(zero_copy_only=False)
    values[:, TRADE_SIZE] = table["size"].to_numpy(zero_copy_only=False)
    values[:, TRADE_SIDE] = _SIDES[filled(side, 1)]
    levels = np.full((len(symbol_id), len(COLUMNS)), np.nan)
    trades = Books(symbols, symbol_id, filled(table["ts"], NO_TIME), levels, trade=values)
    if "seq" in table.schema.names:
        trades.seq = filled(table["seq"], -1)
    if "recorded_ts" in table.schema.names:
        trades.recorded_ns = filled(table["recorded_ts"], NO_TIME)
    return trades
