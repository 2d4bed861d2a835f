"""Batches as the calls that a user of Forecaster makes."""

import pyarrow as pa
from msgspec import structs

SIDES = {1: "buy", -1: "sell", 0: None}


def sides(book):
    """The bids and the asks of a row of levels."""
    levels = book.reshape(10, 4)
    return levels[:, 2:], levels[:, :2]


def feed(forecaster, rows):
    """The predictions, as dicts, for these books and trades."""
    predictions = []
    for row, is_trade in enumerate(rows.is_trade):
        event = (rows.symbols[rows.symbol_id[row]], int(rows.ts_ns[row]))
        if is_trade:
            price, size, side = rows.trade[row]
            forecaster.trade(*event, price, size, SIDES[side])
        elif prediction := forecaster.update(*event, *sides(rows.levels[row])):
            predictions.append(structs.asdict(prediction))
    return predictions


def as_dicts(predictions):
    return predictions.set_column(1, "ts", predictions["ts"].cast(pa.int64())).to_pylist()
