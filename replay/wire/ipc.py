"""Batches of the book table as Arrow IPC streams."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa

from replay.market.book_table import from_arrow, to_arrow
from replay.market.books import COLUMNS, Books
from replay.market.epochs import EARLIEST_NS, LATEST_NS, epoch_ns
from replay.market.levels import tidy
from replay.wire.rejects import (
    MAX_ARROW_BYTES,
    MAX_ARROW_PARTS,
    MAX_ARROW_ROWS,
    Refused,
    checked_symbol,
)

STREAM_MAGIC, FILE_MAGIC = b"\xff\xff\xff\xff", b"ARROW1\0\0"
ARROW_MAGIC = (STREAM_MAGIC, FILE_MAGIC)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_NUMBERS = frozenset(
    map(pa.type_for_alias, ["f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1"])
)


def encode_arrow(books: Books) -> bytes:
    """One message for the whole batch."""
    return encode_table(to_arrow(books))


def encode_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def decode_arrow(value: bytes) -> Books:
    """The books of a message from anyone, all of them or none."""
    try:
        stream = pa.py_buffer(value.removeprefix(FILE_MAGIC))  # the file format wraps a stream
        parts = list(islice(_data_messages(stream), MAX_ARROW_PARTS + 1))
        if len(parts) > MAX_ARROW_PARTS:
            raise Refused("too_large", f"the stream has over {MAX_ARROW_PARTS} record batches")
        if sum(map(_inflated_bytes, parts)) > MAX_ARROW_BYTES:
            raise Refused("too_large", f"the batch inflates to over {MAX_ARROW_BYTES} bytes")
        books = from_arrow(_book_table(pa.ipc.open_stream(stream).read_all()))
    except (pa.ArrowException, OSError, ValueError, KeyError, IndexError, struct.error) as error:
        raise Refused("bad_arrow", " ".join(str(error).split())[:200]) from None
    for symbol in books.symbols:
        checked_symbol(symbol)
    if not books.priced:
        raise Refused("bad_arrow", "the batch holds normalised values, not prices")
    if not EARLIEST_NS <= books.ts_ns.min() <= books.ts_ns.max() <= LATEST_NS:
        raise Refused("bad_time", "a `ts` is not between 1973 and 2262")
    return replace(books, levels=tidy(books.levels))


def _book_table(table: pa.Table) -> pa.Table:
    """The columns that we read, checked in full. Levels past the first may be left out."""
    given = dict(zip(table.schema.names, table.schema.types, strict=True))
    if missing := [name for name in ("symbol", "ts", *COLUMNS[:4]) if name not in given]:
        raise Refused("bad_arrow", f"the column `{missing[0]}` is missing")
    if not 0 < table.num_rows <= MAX_ARROW_ROWS:
        raise Refused(
            "too_large" if table.num_rows else "bad_arrow",
            f"a batch holds 1 to {MAX_ARROW_ROWS} rows",
        )
    table = table.select(
        [name for name in ("symbol", "ts", "recorded_ts", *COLUMNS) if name in given]
    )
    table.validate(full=True)
    table = _with_times(_with_symbols(table))
    for name in COLUMNS:
        if name not in given:
            table = table.append_column(name, pa.nulls(table.num_rows, pa.float64()))
        elif given[name] not in _NUMBERS:
            table = table.set_column(
                table.schema.get_field_index(name), name, table[name].cast(pa.float64())
            )
    return table


def _with_symbols(table: pa.Table) -> pa.Table:
    column = table["symbol"]
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind not in _TEXT or column.null_count:
        raise Refused("bad_symbol", "`symbol` is text in every row")
    if (
        kind == pa.string_view()
    ):  # many views can share their bytes, so a cast can be far larger than the message
        lengths = (
            np.frombuffer(_values(chunk).buffers()[1], np.int32)[::4]
            for chunk in column.chunks
            if len(chunk)
        )
        if sum(int(part.sum()) for part in lengths) > MAX_ARROW_BYTES:
            raise Refused("too_large", f"the symbols inflate to over {MAX_ARROW_BYTES} bytes")
    return table


def _values(chunk: pa.Array) -> pa.Array:
    return chunk.dictionary if isinstance(chunk, pa.DictionaryArray) else chunk


def _with_times(table: pa.Table) -> pa.Table:
    column = table["ts"]
    if column.null_count or not (pa.types.is_timestamp(column.type) or column.type == pa.int64()):
        raise Refused("bad_time", "`ts` is a timestamp or an int64 epoch time in every row")
    return (
        table.set_column(1, "ts", pa.array(epoch_ns(column.to_numpy())))
        if column.type == pa.int64()
        else table
    )


def _data_messages(stream: pa.Buffer) -> Iterator[pa.ipc.Message]:
    return (
        message for message in pa.ipc.MessageReader.open_stream(stream) if message.type != "schema"
    )


def _inflated_bytes(message: pa.ipc.Message) -> int:
    """What Arrow would allocate for the message. pyarrow does not tell, so this follows Arrow's Message.fbs."""
    header = message.metadata.to_pybytes()
    batch = _field(header, _word(header, 0), 2)
    if message.type == "dictionary":
        batch = _field(header, batch, 1)
    buffers, compression = _field(header, batch, 2), _field(header, batch, 3)
    if not (buffers and compression):
        return 0
    spans = (
        np.frombuffer(header, "<i8", 2 * _word(header, buffers), buffers + 4)
        .reshape(-1, 2)
        .tolist()
    )
    body = message.body or b""
    return sum(abs(struct.unpack_from("<q", body, offset)[0]) for offset, length in spans if length)


def _field(header: bytes, table: int, number: int) -> int:
    """Where the table or vector starts that a FlatBuffers table holds in this field; 0 if it holds none."""
    layout = table - _word(header, table)
    at = 4 + 2 * number
    offset = _word(header, layout + at, "<H") if at < _word(header, layout, "<H") else 0
    return table + offset + _word(header, table + offset) if offset else 0


def _word(header: bytes, at: int, kind: str = "<i") -> int:
    return int(struct.unpack_from(kind, header, at)[0])
