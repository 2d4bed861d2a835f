"""The book table: Books as Arrow and as Parquet."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from replay.compiling import compiled
from replay.errors import DataError
from replay.market.books import COLUMNS, NO_TIME, PUBLISHED_HORIZONS, Books, new_levels

TIME = pa.timestamp("ns", "UTC")
PUBLISHED = tuple(f"published_{horizon}" for horizon in PUBLISHED_HORIZONS)
UNPRICED = {b"priced": b"false"}
_TYPES = {
    "symbol": pa.string(),
    "ts": TIME,
    **dict.fromkeys(COLUMNS, pa.float64()),
    **dict.fromkeys(PUBLISHED, pa.int8()),
    "run": pa.int64(),
    "seq": pa.int64(),
    "recorded_ts": TIME,
    "own_ts": TIME,
    "after_loss": pa.bool_(),
}
_RUN_AND_SEQ = ("run", "seq")
_OTHER_TIMES = {"recorded_ts": "recorded_ns", "own_ts": "own_ns"}  # each with its field of Books
_BLOCK_ROWS = 64
_FEW_ROWS = 1024  # so many books fit the second-level cache, where a transposition is cheap


def to_arrow(books: Books) -> pa.Table:
    """The book table, with the optional columns that the batch has."""
    return sorted_table(books, [books.levels], None)


def sorted_table(
    books: Books, level_parts: Sequence[NDArray[np.float64]], order: NDArray[np.intp] | None
) -> pa.Table:
    """The book table with all rows in this order, and with levels that are given in parts.

    Levels are most of a book, so this spares joining the parts first.
    """
    levels = _level_columns(level_parts, np.arange(len(books)) if order is None else order)
    if order is not None:
        books = replace(books, levels=books.levels[:, :0])[order]
    columns = {
        "symbol": pa.array(books.symbols, pa.string()).take(pa.array(books.symbol_id)),
        "ts": pa.array(books.ts_ns).view(TIME),
        **dict(zip(COLUMNS, levels, strict=True)),
    }
    if books.published is not None:
        # FI-2010 writes 1 for up, 2 for flat and 3 for down.
        coded = (3 - books.published.T).astype(np.int8, order="C")
        for name, labels in zip(PUBLISHED, coded, strict=True):
            columns[name] = pa.array(labels, mask=labels > 3)
    for name in _RUN_AND_SEQ:
        if (numbers := getattr(books, name)) is not None:
            columns[name] = pa.array(numbers)
    for name, field in _OTHER_TIMES.items():
        if (times := getattr(books, field)) is not None:
            columns[name] = time_column(times)
    schema = _schema(tuple(columns), books.priced)
    return pa.Table.from_arrays(list(columns.values()), schema=schema)


def from_arrow(table: pa.Table | pa.RecordBatch) -> Books:
    """The inverse of `to_arrow`. A null time becomes NO_TIME and a null symbol the empty one."""
    symbols, symbol_id = symbol_ids(table["symbol"])
    ts_ns = filled(table["ts"], NO_TIME)
    levels = matrix(table.select(COLUMNS))
    return Books(symbols, symbol_id, ts_ns, levels, **optional_columns(table))


def time_column(ts_ns: NDArray[np.int64]) -> pa.Array:
    """Times as a column of UTC timestamps, with null for NO_TIME."""
    return pa.array(ts_ns, mask=ts_ns == NO_TIME).view(TIME)


def optional_columns(table: pa.Table | pa.RecordBatch) -> dict[str, Any]:
    """The fields of Books that a book table may hold beside symbol, time and levels."""
    given = set(table.schema.names)
    metadata = table.schema.metadata or {}
    fields: dict[str, Any] = {"priced": not UNPRICED.items() <= metadata.items()}
    if PUBLISHED[0] in given:
        coded = [filled(table[name], 4, "int8") for name in PUBLISHED]
        fields["published"] = 3 - np.stack(coded, axis=1)
    for name in given.intersection(_RUN_AND_SEQ):
        fields[name] = filled(table[name], -1)
    for name in given.intersection(_OTHER_TIMES):
        fields[_OTHER_TIMES[name]] = filled(table[name], NO_TIME)
    if "after_loss" in given:
        fields["after_loss"] = filled(table["after_loss"], 0) != 0
    return fields


def own_columns(schema: pa.Schema) -> list[str]:
    """The optional columns of a book table. In another table, their names may mean other things."""
    given = {field.name for field in schema if _TYPES.get(field.name) == field.type}
    if not given >= {"ts", *COLUMNS}:
        return []
    groups = (PUBLISHED, _RUN_AND_SEQ, ("recorded_ts",), ("after_loss",))
    return [name for group in groups if given >= set(group) for name in group]


def symbol_ids(column: pa.Array | pa.ChunkedArray) -> tuple[Sequence[str], NDArray[np.int32]]:
    """The distinct names in a column, and each row's place among them."""
    column = _whole(column)
    if column.null_count or not pa.types.is_dictionary(column.type):
        column = column if column.type == pa.string() else column.cast(pa.string())
        column = (pc.fill_null(column, "") if column.null_count else column).dictionary_encode()
    names = tuple(map(str, column.dictionary.to_pylist()))
    return names, column.indices.to_numpy().astype(np.int32)


def matrix(table: pa.Table | pa.RecordBatch) -> NDArray[np.float64]:
    """Numeric columns as (rows, columns) float64, with NaN for null."""
    out = new_levels(table.num_rows, table.num_columns)
    row = 0
    for batch in table.to_batches() if isinstance(table, pa.Table) else [table]:
        part = out[row : row + batch.num_rows]
        row += batch.num_rows
        if len(part) > _FEW_ROWS and batch.schema.types == [pa.float64()] * len(COLUMNS):
            _interleave(tuple(map(_read_only, batch.columns)), part)
            continue
        for start in range(0, len(part), _FEW_ROWS):
            part[start : start + _FEW_ROWS] = (
                batch.slice(start, _FEW_ROWS).to_tensor(null_to_nan=True).to_numpy()
            )
    return out


def write_parquet(batches: Iterable[Books], path: Path) -> int:
    """Write the books as one book table, and return how many they were."""
    rows = 0
    with parquet_writer(path, to_arrow(Books.empty()).schema) as write:
        for books in filter(len, batches):
            table = to_arrow(books)
            if books.after_loss is not None:
                table = table.append_column("after_loss", pa.array(books.after_loss))
            write(table)
            rows += len(books)
    return rows


@contextmanager
def parquet_writer(path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """A function that adds a table's rows to a file, which appears whole or not at all.

    Any table may bring a new column, as the first one after a lost update brings `after_loss`.
    The rows so far are then written again, with nulls in that column.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    writer: pq.ParquetWriter

    def write(table: pa.Table) -> None:
        nonlocal writer
        fields = list(pa.unify_schemas([writer.schema, table.schema]))
        wider = pa.schema(fields, table.schema.metadata)
        if not wider.equals(writer.schema, check_metadata=True):
            writer.close()
            with pq.ParquetFile(draft) as written:
                draft.unlink()  # it stays readable while it is open
                writer = stack.enter_context(pq.ParquetWriter(draft, wider, compression="zstd"))
                for batch in written.iter_batches():
                    writer.write_table(_conformed(batch, wider))
        writer.write_table(_conformed(table, wider))

    try:
        with ExitStack() as stack:
            draft.touch()  # Python tells why it cannot in plainer words than Arrow does
            stack.callback(draft.unlink, missing_ok=True)
            writer = stack.enter_context(pq.ParquetWriter(draft, schema, compression="zstd"))
            yield write
            writer.close()
            draft.replace(path)
    except OSError as error:
        raise DataError(f"{path}: cannot be written: {error.strerror or error}") from error


def _conformed(table: pa.Table | pa.RecordBatch, schema: pa.Schema) -> pa.Table:
    given = set(table.column_names)
    columns = [
        table[field.name] if field.name in given else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


@cache
def _schema(names: tuple[str, ...], priced: bool) -> pa.Schema:
    return pa.schema([(name, _TYPES[name]) for name in names], None if priced else UNPRICED)


def _whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def filled(column: pa.Array | pa.ChunkedArray, absent: int, kind: str = "int64") -> NDArray[Any]:
    """A column as a new array of that type, with `absent` for null. Times become nanoseconds."""
    column = _whole(column)
    if pa.types.is_timestamp(column.type):
        column = (column if column.type == TIME else column.cast(TIME)).view(pa.int64())
    elif column.type != kind:
        column = column.cast(kind)
    return np.array((pc.fill_null(column, int(absent)) if column.null_count else column).to_numpy())


def _level_columns(parts: Sequence[NDArray[np.float64]], order: NDArray[np.intp]) -> list[pa.Array]:
    rows = len(order)
    values = new_levels(len(COLUMNS), rows)
    columns = pa.py_buffer(values)
    gaps = np.zeros(len(COLUMNS), np.bool_)
    places = np.empty(rows, np.intp)
    places[order] = np.arange(rows)
    start = 0
    for part in parts:
        own = places[start : start + len(part)]
        _transpose(part, own.argsort(kind="stable"), own, values, gaps)
        start += len(part)
    size = 8 * rows
    kind = pa.float64()
    return [
        pa.Array.from_buffers(
            kind, rows, [_validity(values[i]) if gap else None, columns.slice(i * size, size)]
        )
        for i, gap in enumerate(gaps.tolist())
    ]


def _read_only(column: pa.Array) -> NDArray[np.float64]:
    """Numba wants the arrays of a tuple all alike."""
    values: NDArray[np.float64] = column.to_numpy(zero_copy_only=False)
    values.flags.writeable = False
    return values


def _validity(values: NDArray[np.float64]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(values == values, bitorder="little"))


@compiled(nogil=True)
def _transpose(
    levels: NDArray[np.float64],
    order: NDArray[np.intp],
    places: NDArray[np.intp],
    columns: NDArray[np.float64],
    gaps: NDArray[np.bool_],
) -> None:
    """Put each row of `levels` at its place in `columns`, and mark the columns that get a NaN.

    `order` has the rows by rising place. Those that end up as neighbours are moved as one block.
    """
    block = np.empty((len(columns), _BLOCK_ROWS))
    done = 0
    while done < len(order):
        first = places[order[done]]
        count = 0
        for row in order[done : done + _BLOCK_ROWS]:
            if places[row] != first + count:
                break
            for column in range(len(columns)):
                block[column, count] = levels[row, column]
            count += 1
        for column in range(len(columns)):
            out = columns[column, first : first + count]
            gap = False
            for place in range(count):
                out[place] = value = block[column, place]
                gap |= value != value
            gaps[column] |= gap
        done += count


@compiled(nogil=True)
def _interleave(columns: tuple[NDArray[np.float64], ...], rows: NDArray[np.float64]) -> None:
    """Fill `rows` from 40 columns, in blocks that fit the first-level cache."""
    for start in range(0, len(rows), 96):
        block = rows[start : start + 96]
        for column in range(0, len(columns), 2):
            prices = columns[column][start:]
            sizes = columns[column + 1][start:]
            for row in range(len(block)):
                block[row, column] = prices[row]
                block[row, column + 1] = sizes[row]
