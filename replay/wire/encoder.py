"""Books and trades as the messages that the decoder reads."""

from collections.abc import Iterator
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.market.book_table import to_arrow
from replay.market.books import DEPTH, NO_TIME, TRADE_PRICE, TRADE_SIDE, TRADE_SIZE, Books
from replay.market.signals import VALUE
from replay.wire.events import SIDES

_SIDE_NAMES = {side: name for name, side in SIDES.items()}
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _BookMessage(msgspec.Struct, gc=False, omit_defaults=True):
    symbol: str
    ts: int
    bids: msgspec.Raw
    asks: msgspec.Raw
    recorded_ts: int | None = None
    after_loss: bool = False


class _TradeMessage(msgspec.Struct, gc=False, omit_defaults=True, tag="trade"):
    symbol: str
    ts: int
    price: float
    size: float
    side: str | None
    recorded_ts: int | None = None


class _SignalMessage(msgspec.Struct, gc=False, omit_defaults=True, tag="signal"):
    symbol: str
    ts: int
    name: str
    value: float
    recorded_ts: int | None = None


def encode_json(books: Books) -> list[bytes]:
    """One message for each book, trade and signal."""
    symbols = [books.symbols[number] for number in books.symbol_id.tolist()]
    times = books.ts_ns.tolist()
    recorded: list[int | None] = [None] * len(books)
    if books.recorded_ns is not None:
        recorded = [None if ts == NO_TIME else ts for ts in books.recorded_ns.tolist()]
    sides = books.levels.reshape(-1, DEPTH, 2, 2)
    asks = _level_lists(sides[:, :, 0])
    bids = _level_lists(sides[:, :, 1])
    losses = [False] * len(books) if books.after_loss is None else books.after_loss.tolist()
    messages: list[msgspec.Struct] = list(
        map(_BookMessage, symbols, times, bids, asks, recorded, losses)
    )
    if books.trade is not None:
        for row in np.flatnonzero(books.is_trade).tolist():
            price, size, side = books.trade[row].tolist()
            stamp = (symbols[row], times[row])
            if books.signal is not None and (name := books.signal[row].decode()):
                messages[row] = _SignalMessage(*stamp, name, price, recorded[row])
            else:
                messages[row] = _TradeMessage(*stamp, price, size, _SIDE_NAMES[side], recorded[row])
    return list(map(msgspec.json.encode, messages))


def encode_arrow(books: Books) -> bytes:
    """One message for the whole batch."""
    return next(encode_slices(message_table(books), [0, len(books)]))


def message_table(books: Books) -> pa.Table:
    """The book table. A trade has a `price`, `size` and `side`, a signal a `name` and `value`."""
    table = to_arrow(books)
    if books.after_loss is not None and books.after_loss.any():
        table = table.append_column("after_loss", pa.array(books.after_loss))
    if books.trade is None:
        return table
    is_signal = books.is_signal
    if books.signal is not None:
        table = table.append_column(
            "name", pa.array(books.signal.tolist(), pa.string(), ~is_signal)
        )
        table = table.append_column("value", pa.array(books.trade[:, VALUE], mask=~is_signal))
    is_other = ~books.is_trade | is_signal
    for name, column in (("price", TRADE_PRICE), ("size", TRADE_SIZE)):
        table = table.append_column(name, pa.array(books.trade[:, column], mask=is_other))
    sides = list(map(_SIDE_NAMES.get, books.trade[:, TRADE_SIDE].tolist()))
    return table.append_column("side", pa.array(sides, pa.string()))


def encode_slices(table: pa.Table, edges: list[int]) -> Iterator[bytes]:
    """An Arrow IPC stream of the rows between each two edges. The table has no dictionaries.

    A stream is its schema, a batch and an end mark. A writer would encode the schema for each.
    """
    schema = table.schema.serialize()
    batches = table.combine_chunks().to_batches()
    for start, end in pairwise(edges):
        rows = [batch.slice(start, end - start).serialize() for batch in batches]
        yield b"".join([schema, *rows, _END_OF_STREAM])


def _level_lists(side: NDArray[np.float64]) -> list[msgspec.Raw]:
    """For each book, the JSON list of the levels that are present in (books, DEPTH, 2) numbers.

    Books repeat their numbers, so each distinct one is spelt once.
    """
    present = ~(np.isnan(side[:, :, 0]) & np.isnan(side[:, :, 1]))
    numbers = pa.array(side[present].ravel()).dictionary_encode()
    spellings = msgspec.json.encode(numbers.dictionary.to_numpy().tolist())[1:-1].split(b",")
    texts = pa.array(spellings, pa.binary()).take(numbers.indices)
    levels = _joined(texts, np.full(len(texts) // 2, 2), b",")
    lists = _joined(levels, present.sum(axis=1), b"],[")
    return [msgspec.Raw(b"[[%b]]" % text if text else b"[]") for text in lists.to_pylist()]


def _joined(texts: pa.Array, counts: NDArray[np.int64], separator: bytes) -> pa.Array:
    """The first `counts[0]` texts as one, then the next `counts[1]`, and so on."""
    offsets = np.append(0, counts.cumsum()).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, texts), separator)
