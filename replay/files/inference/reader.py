"""From any table to its books: a look at the first rows settles how all are read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.formats.files import NotBooks
from replay.files.formats.reading import Reading
from replay.files.inference import wide
from replay.files.inference.cells import BadCell, Chunk, Table, blank, blank_rows, is_text, located
from replay.files.inference.clock import find_clock
from replay.files.inference.columns import SYMBOL, VENUE, find, level_columns, listed, named_columns
from replay.files.inference.lists import Lists, find_lists, sign_of_changes
from replay.files.inference.long import Long, find_long
from replay.files.inference.wide import Wide
from replay.files.journal import with_losses
from replay.files.merge import Stream, by_time
from replay.market.book_table import optional_columns, own_columns, symbol_ids
from replay.market.books import COLUMNS, NO_TIME, Books

_Shape = Wide | Lists | Long
_DATABENTO = {"ts_recv", "rtype", "bid_px_00"}


class TableReader:
    def __init__(self, table: Table, reading: Reading) -> None:
        self._table, self._file, self._reading = table, table.file, reading
        options, chunk = reading.options, table.sample()
        sample, names = chunk.table, chunk.table.column_names
        if len(set(names)) < len(names):
            raise self._file.error(f"two columns are called `{max(names, key=names.count)}`")
        with located(self._file, chunk):
            self._shape = self._find_shape(sample)
            rest = [
                name for name in names if name not in {*self._shape.numeric, *self._shape.other}
            ]
            self._symbol, self._venue = self._find_symbol(sample, rest)
            self._clock = find_clock(
                sample, [name for name in rest if name not in self._symbol], self._file, options
            )
        self._own = own_columns(sample.schema)
        self._labels = [*self._clock.columns, *self._symbol, *filter(None, [self._venue])]
        self._first = self._times(chunk, planning=True)
        self._in_order = set(names) >= _DATABENTO or {"exchange", "local_timestamp"} <= set(names)
        named_by = " and ".join(f"`{name}`" for name in self._symbol) or (
            "--symbol" if options.symbol else "its name"
        )
        if (
            self._clock.columns != ["ts"]
            or self._shape.numeric != list(COLUMNS)
            or self._symbol != ["symbol"]
        ):
            reading.note(
                self._file,
                f"took the time from {self._clock}, the symbol from {named_by}, and {self._shape}",
            )

    def stream(self) -> Stream:
        return Stream(str(self._file), self._read, self._start)

    def _find_shape(self, sample: pa.Table) -> _Shape:
        names, options = sample.column_names, self._reading.options
        slots = level_columns(names, self._file, options.level_columns)
        shape = (
            find_lists(slots, sample)
            or find_long(slots, names, self._file, options.layout)
            or wide.by_names(slots, sample, self._file)
            or (None if slots else wide.by_values(sample))
        )
        if shape is None:
            raise NotBooks(
                f"{self._file}: found no bids and asks among {listed(names)}; set --level-columns"
            )
        if (
            isinstance(shape, Lists)
            and options.layout != "snapshots"
            and (sign := sign_of_changes(sample))
        ):
            raise self._file.error(
                f"`{sign}` shows that its lists hold changed levels, which are read only from JSON Lines of events; "
                "if each row is a whole book, set --layout snapshots"
            )
        if isinstance(shape, Wide):
            return replace(
                shape,
                price_scale=_price_scale(sample),
                priced=optional_columns(sample.select([]))["priced"],
            )
        return shape

    def _find_symbol(self, sample: pa.Table, names: Sequence[str]) -> tuple[list[str], str | None]:
        if setting := self._reading.options.symbol_column:
            return named_columns(setting, sample, self._file, "--symbol-column"), None
        filled = [
            name
            for name in names
            if not pa.types.is_nested(sample[name].type) and not blank(sample[name]).all()
        ]
        symbol = find(filled, SYMBOL)
        return ([symbol], find(filled, VENUE)) if symbol else ([], None)

    def _read(self) -> Iterator[Books]:
        books = self._rows()
        if isinstance(self._shape, Long):
            if self._shape.updates and self._newest_first():
                raise self._file.error(
                    "its changes run from the newest to the oldest; sort it by time"
                )
            books = self._shape.build(books, self._file, self._reading)
        if self._needs_sorting():
            books = by_time(books, self._newest_first())
        return with_losses(books) if "run" in self._own else books

    def _rows(self) -> Iterator[Books]:
        chunks = self._table.chunks(
            [*self._labels, *self._shape.other, *self._own], self._shape.numeric
        )
        for chunk in self._reading.ahead(chunks):
            chunk = _filtered(chunk, ~blank_rows(chunk.table))
            if chunk.table.num_rows:
                yield self._books(chunk)

    def _books(self, chunk: Chunk) -> Books:
        table = chunk.table
        with located(self._file, chunk):
            books = Books(*self._symbols(table), self._clock(table), self._shape.levels(table))
            if isinstance(self._shape, Long):
                receipt = self._shape.receipt
                books.origin = _receipts(table[receipt], books.ts_ns) if receipt else books.ts_ns
        return replace(books, **optional_columns(table.select(self._own)))

    def _times(self, chunk: Chunk, planning: bool = False) -> Books:
        """Symbols and times alone."""
        chunk = _filtered(chunk, ~blank(chunk.table[self._clock.columns[0]]))
        with located(self._file, chunk):
            ts_ns = self._clock(chunk.table)
            return Books(*self._symbols(chunk.table, planning), ts_ns, np.empty((len(ts_ns), 0)))

    def _symbols(
        self, table: pa.Table, planning: bool = False
    ) -> tuple[Sequence[str], NDArray[np.int32]]:
        if not self._symbol:
            return (self._reading.symbol_of(self._file),), np.zeros(table.num_rows, np.int32)
        if not self._venue:
            words, ids = _combinations(table, self._symbol)
            return tuple(map(":".join, words)), ids
        words, ids = _combinations(table, [self._venue, *self._symbol])
        for row, (venue, symbol) in enumerate(words):
            venues = self._reading.venues.setdefault(symbol, set())
            venues.add(venue)
            self._reading.name_venues |= planning and len(venues) > 1
            if len(venues) > 1 and not self._reading.name_venues:
                setting = f"--symbol-column {self._venue},{self._symbol[0]}"
                raise BadCell(
                    int(np.argmax(ids == row)),
                    f"{symbol} is on {' and '.join(sorted(venues))}; set {setting}",
                )
        return tuple(
            ":".join(pair) if self._reading.name_venues else pair[1] for pair in words
        ), ids

    def _newest_first(self) -> bool:
        order = np.argsort(self._first.symbol_id, kind="stable")
        steps = np.diff(self._first.ts_ns[order])[np.diff(self._first.symbol_id[order]) == 0]
        return bool(np.sum(steps < 0) > 2 * np.sum(steps > 0))

    def _needs_sorting(self) -> bool:
        """Whether the file runs backwards, or symbol after symbol."""
        first = self._first
        if self._newest_first():
            return True
        turns = np.count_nonzero(np.diff(first.symbol_id))
        if (
            not self._symbol
            or self._in_order
            or self._reading.options.symbol
            or turns >= 2 * len(first.symbols)
        ):
            return False
        last = self._table.last_rows(self._symbol)
        if last is None:
            return _restarts(map(self._times, self._table.chunks(self._labels)))
        return len(first.symbols) > 1 or _last_symbols(last) != {first.symbols[0].split(":")[-1]}

    def _start(self) -> int:
        scanned = (
            map(self._times, self._table.chunks(self._labels))
            if self._needs_sorting()
            else [self._first]
        )
        return min((int(books.ts_ns.min()) for books in scanned if len(books)), default=NO_TIME)


def _price_scale(sample: pa.Table) -> float:
    """Unless asked otherwise, Databento writes prices as whole numbers of 1e-9."""
    if not set(sample.column_names) >= _DATABENTO:
        return 1.0
    prices = sample["bid_px_00"]
    whole = (
        pc.all(pc.match_substring_regex(prices, r"^-?\d+$")).as_py()
        if is_text(prices.type)
        else pa.types.is_integer(prices.type)
    )
    return (
        1e9
        if whole and pc.max(pc.abs(prices.cast(pa.float64(), safe=False))).as_py() >= 1e6
        else 1.0
    )


def _filtered(chunk: Chunk, kept: NDArray[np.bool_]) -> Chunk:
    if kept.all():
        return chunk
    return Chunk(chunk.table.filter(kept), lambda row: chunk.place(int(np.flatnonzero(kept)[row])))


def _combinations(
    table: pa.Table, names: Sequence[str]
) -> tuple[list[tuple[str, ...]], NDArray[np.int32]]:
    """The distinct rows of these columns, and each row's place among them."""
    words: list[tuple[str, ...]] = [()]
    ids: NDArray[Any] = np.zeros(table.num_rows, np.int32)
    for name in names:
        values, places = symbol_ids(table[name].cast(pa.string()))
        trimmed: dict[str, int] = {}
        places = np.array(
            [trimmed.setdefault(value.strip(), len(trimmed)) for value in values], np.int32
        )[places]
        values = list(trimmed)
        if "" in values:
            raise BadCell(int(np.argmax(places == values.index(""))), f"`{name}` is empty")
        if len(words) == 1:
            words, ids = [(*words[0], value) for value in values], places
        else:
            used, ids = np.unique(ids.astype(np.int64) * len(values) + places, return_inverse=True)
            words = [
                (*words[code // len(values)], values[code % len(values)]) for code in used.tolist()
            ]
    return words, ids.astype(np.int32, copy=False)


def _receipts(column: pa.ChunkedArray, ts_ns: NDArray[np.int64]) -> Any:
    try:
        return column.cast(pa.int64()).to_numpy()
    except pa.ArrowException:
        return ts_ns


def _last_symbols(rows: pa.Table) -> set[str]:
    return {name.strip().split(":")[-1] for name in rows.columns[-1].unique().to_pylist()} - {""}


def _restarts(batches: Iterable[Books]) -> bool:
    """Whether time ever goes back where the symbol changes."""
    symbol, ts_ns = None, NO_TIME
    for books in filter(len, batches):
        if books.symbols[books.symbol_id[0]] != symbol and books.ts_ns[0] < ts_ns:
            return True
        if np.any((np.diff(books.symbol_id) != 0) & (books.ts_ns[1:] < books.ts_ns[:-1])):
            return True
        symbol, ts_ns = books.symbols[books.symbol_id[-1]], books.ts_ns[-1]
    return False
