"""Reading Arrow IPC streams of books and trades, which may come from anyone."""

import struct
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.market.book_table import from_arrow, symbol_ids
from replay.market.books import COLUMNS, TRADE_PRICE, TRADE_SIDE, TRADE_SIZE, UNKNOWN_SIDE, Books
from replay.market.epochs import EARLIEST_NS, LATEST_NS, epoch_ns
from replay.market.levels import tidy
from replay.market.signals import put_signals
from replay.wire.events import side_of
from replay.wire.rejects import (
    MAX_ARROW_BYTES,
    MAX_ARROW_PARTS,
    MAX_ARROW_ROWS,
    MAX_ARROW_SYMBOLS,
    Refused,
    checked_symbol,
)

STREAM_MAGIC = b"\xff\xff\xff\xff"
FILE_MAGIC = b"ARROW1\0\0"
ARROW_MAGIC = (STREAM_MAGIC, FILE_MAGIC)
_BOOK_COLUMNS = ("symbol", "ts", "recorded_ts", "after_loss", *COLUMNS)
_PARSING_ERRORS = (pa.ArrowException, OSError, ValueError, KeyError, IndexError, struct.error)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_NUMBERS = frozenset(
    map(pa.type_for_alias, ["f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1"])
)


def decode_arrow(value: bytes) -> Books:
    """The books and trades of a message from anyone: all of them, or it is refused."""
    try:
        table = _read(value)
        books = from_arrow(_book_table(table))
        books.trade = _trades(table, books)
        _add_signals(table, books)
    except _PARSING_ERRORS as error:
        raise Refused("bad_arrow", " ".join(str(error).split())[:200]) from None
    for symbol in books.symbols:
        checked_symbol(symbol)
    if not books.priced:
        raise Refused("bad_arrow", "the batch holds normalised values, not prices")
    if not EARLIEST_NS <= books.ts_ns.min() <= books.ts_ns.max() <= LATEST_NS:
        raise Refused("bad_time", "a `ts` is not between 1973 and 2262")
    return replace(books, levels=tidy(books.levels))


def declared_rows(value: bytes) -> int:
    """How many rows a message says that it holds, found without unpacking it."""
    rows = 0
    with suppress(*_PARSING_ERRORS):  # `decode_arrow` will refuse it
        for part in _data_messages(_stream(value)):
            header = part.metadata.to_pybytes()
            if part.type == "record batch":
                at = _place(header, _field(header, _word(header, 0), 2), 0)
                rows += max(_word(header, at, "<q"), 0) if at else 0
    return rows


def _read(value: bytes) -> pa.Table:
    """The message's table, unless it would take more memory than the limits allow."""
    stream = _stream(value)
    parts = _data_messages(stream)
    if len(parts) > MAX_ARROW_PARTS:
        raise Refused("too_large", f"the stream has over {MAX_ARROW_PARTS} record batches")
    if sum(map(_inflated_bytes, parts)) > MAX_ARROW_BYTES:
        raise Refused("too_large", f"the batch inflates to over {MAX_ARROW_BYTES} bytes")
    table = pa.ipc.open_stream(stream).read_all()
    if not 0 < table.num_rows <= MAX_ARROW_ROWS:
        reason = "too_large" if table.num_rows else "bad_arrow"
        raise Refused(reason, f"a batch holds 1 to {MAX_ARROW_ROWS} rows")
    return table


def _book_table(table: pa.Table) -> pa.Table:
    """The book table's columns, checked in full. Absent levels are null."""
    given = dict(zip(table.schema.names, table.schema.types, strict=True))
    required: tuple[str, ...] = ("symbol", "ts", *COLUMNS[:4])
    if COLUMNS[0] not in given and ("price" in given or "value" in given):
        required = ("symbol", "ts", "size" if "price" in given else "name")
    if missing := [name for name in required if name not in given]:
        raise Refused("bad_arrow", f"the column `{missing[0]}` is missing")
    table = table.select([name for name in _BOOK_COLUMNS if name in given])
    table.validate(full=True)
    _check_symbols(table["symbol"])
    table = _with_times(table)
    for name in COLUMNS:
        if name not in given:
            table = table.append_column(name, pa.nulls(table.num_rows, pa.float64()))
        elif given[name] not in _NUMBERS:
            place = table.schema.get_field_index(name)
            table = table.set_column(place, name, table[name].cast(pa.float64()))
    return table


def _trades(table: pa.Table, books: Books) -> NDArray[np.float64] | None:
    """(rows, 3) as `Books.trade`. A row is a trade if it has a price and no level."""
    given = [name for name in ("price", "size", "side") if name in table.schema.names]
    if given[:2] != ["price", "size"]:
        return None
    table = table.select(given)
    table.validate(full=True)
    rows = np.isnan(books.levels).all(axis=1) & table["price"].is_valid().to_numpy()
    if not rows.any():
        return None
    table = table.filter(rows)
    trade = np.full((len(books), 3), np.nan)
    trade[rows, TRADE_PRICE] = table["price"].cast(pa.float64()).to_numpy()
    trade[rows, TRADE_SIZE] = table["size"].cast(pa.float64()).to_numpy()
    trade[rows, TRADE_SIDE] = UNKNOWN_SIDE
    if "side" in given and table["side"].null_count < len(table):
        _check_text(table["side"], "bad_field", "`side` is text or null")
        names, numbers = symbol_ids(table["side"])
        trade[rows, TRADE_SIDE] = np.array(list(map(side_of, names)))[numbers]
    return trade


def _add_signals(table: pa.Table, books: Books) -> None:
    """A row is a signal if it has a name and a value, and is neither a book nor a trade."""
    if not {"name", "value"} <= set(table.schema.names):
        return
    table = table.select(["name", "value"])
    table.validate(full=True)
    rows = np.isnan(books.levels).all(axis=1) & ~books.is_trade
    rows &= table["value"].is_valid().to_numpy()
    if not rows.any():
        return
    _check_text(table["name"], "bad_field", "`name` is text")
    table = table.filter(rows)
    values = table["value"].cast(pa.float64()).to_numpy()
    put_signals(books, rows, *symbol_ids(table["name"]), values)


def _check_symbols(column: pa.ChunkedArray) -> None:
    if column.null_count:
        raise Refused("bad_symbol", "`symbol` is text in every row")
    _check_text(column, "bad_symbol", "`symbol` is text in every row")
    names = pa.chunked_array(list(map(_values, column.chunks)))
    if len(names) > MAX_ARROW_SYMBOLS and len(names.unique()) > MAX_ARROW_SYMBOLS:
        raise Refused("too_many_symbols", f"the batch has over {MAX_ARROW_SYMBOLS} symbols")


def _check_text(column: pa.ChunkedArray, reason: str, detail: str) -> None:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind not in _TEXT:
        raise Refused(reason, detail)
    if kind != pa.string_view():
        return
    # Many views can share their bytes, so a cast can be far larger than the message.
    views = (_values(chunk).buffers()[1] for chunk in column.chunks if len(chunk))
    if sum(int(np.frombuffer(part, np.int32)[::4].sum()) for part in views) > MAX_ARROW_BYTES:
        raise Refused("too_large", f"a column of text inflates to over {MAX_ARROW_BYTES} bytes")


def _values(chunk: pa.Array) -> pa.Array:
    return chunk.dictionary if isinstance(chunk, pa.DictionaryArray) else chunk


def _with_times(table: pa.Table) -> pa.Table:
    column = table["ts"]
    if column.null_count or not (pa.types.is_timestamp(column.type) or column.type == pa.int64()):
        raise Refused("bad_time", "`ts` is a timestamp or an int64 epoch time in every row")
    if column.type != pa.int64():
        return table
    return table.set_column(1, "ts", pa.array(epoch_ns(column.to_numpy())))


def _stream(value: bytes) -> pa.Buffer:
    return pa.py_buffer(value.removeprefix(FILE_MAGIC))  # the file format wraps a stream


def _data_messages(stream: pa.Buffer) -> list[pa.ipc.Message]:
    """The record batches and dictionaries, up to one more than the limit."""
    messages = pa.ipc.MessageReader.open_stream(stream)
    return list(islice((each for each in messages if each.type != "schema"), MAX_ARROW_PARTS + 1))


def _inflated_bytes(message: pa.ipc.Message) -> int:
    """What Arrow would allocate for the message. pyarrow does not tell: see Arrow's Message.fbs."""
    header = message.metadata.to_pybytes()
    batch = _field(header, _word(header, 0), 2)
    if message.type == "dictionary":
        batch = _field(header, batch, 1)
    buffers = _field(header, batch, 2)
    compression = _field(header, batch, 3)
    if not (buffers and compression):
        return 0
    spans = np.frombuffer(header, "<i8", 2 * _word(header, buffers), buffers + 4).reshape(-1, 2)
    body = message.body or b""
    starts = [offset for offset, length in spans.tolist() if length]
    return sum(abs(_word(body, start, "<q")) for start in starts)


def _field(header: bytes, table: int, number: int) -> int:
    """Where the table or vector in this field of a FlatBuffers table starts; 0 if it has none."""
    at = _place(header, table, number)
    return at + _word(header, at) if at else 0


def _place(header: bytes, table: int, number: int) -> int:
    """Where this field of a FlatBuffers table lies; 0 if it is left out."""
    layout = table - _word(header, table)
    at = 4 + 2 * number
    offset = _word(header, layout + at, "<H") if at < _word(header, layout, "<H") else 0
    return table + offset if offset else 0


def _word(header: bytes, at: int, kind: str = "<i") -> int:
    return int(struct.unpack_from(kind, header, at)[0])
