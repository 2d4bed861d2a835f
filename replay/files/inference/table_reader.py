"""From any table to its books: a look at the first rows settles how all are read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from replay.files.building import build
from replay.files.containers.cells import (
    SAMPLE_ROWS,
    Chunk,
    FileTable,
    blank,
    blank_rows,
    cast,
    distinct_words,
    is_text,
    located,
    text,
)
from replay.files.containers.nested import expanded
from replay.files.inference import separation
from replay.files.inference.changes import Changes
from replay.files.inference.clock import find_clock, names_a_period
from replay.files.inference.databento import ByOrder, changed_only, is_databento
from replay.files.inference.label_columns import LabelColumns, find_label_columns
from replay.files.inference.letter_case import in_vendors_case
from replay.files.inference.lists import Lists
from replay.files.inference.long import Long, as_snapshots
from replay.files.inference.shapes import Shape, find_shape, is_book_table
from replay.files.inference.trades import TradeRows
from replay.files.inference.wide import Wide
from replay.files.merge import Stream, by_time
from replay.files.read_state import Reading
from replay.files.reader import FileReader, FirstRows, Role
from replay.files.series import previous_rows, with_losses
from replay.market.book_table import optional_columns, own_columns
from replay.market.books import NO_TIME, Books, concat
from replay.market.levels import whole_books
from replay.market.messages import NO_NUMBER, TRADE, UPDATE, Messages

_MESSAGE_TYPES = {"recorded_ts": pa.int64(), "after_loss": pa.bool_()}
_VENDORS = ({"exchange", "local_timestamp"}, {"instId", "action", "ts"})  # Tardis, OKX


class TableReader(FileReader):
    """Reads a table of any container, so that the same table gives the same books in each."""

    def __init__(self, table: FileTable, reading: Reading) -> None:
        super().__init__(table.file, reading)
        self._table, chunk = in_vendors_case(*expanded(table))
        names = chunk.table.column_names
        if len(set(names)) < len(names):
            raise self.file.error(f"two columns are called `{max(names, key=names.count)}`")
        chunk = chunk.filtered(~blank_rows(chunk.table))
        sample = chunk.table
        with located(self.file, chunk):
            self._shape, self._flags = find_shape(sample, self.file, reading.options)
            taken = {*self._shape.numeric, *self._shape.other}
            rest = [name for name in names if name not in taken]
            self._known = find_label_columns(sample, rest, self.file, reading.options)
            rest = [name for name in rest if name not in self._known.names]
            self._clock = find_clock(self._table, sample, rest, reading.options)
        self._own = own_columns(sample.schema) or self._message_fields(names)
        self._is_ours = is_book_table(sample.schema)
        # Vendors write in the order of receipt, so their files need no sorting.
        self._is_vendors = is_databento(names) or any(map(set(names).issuperset, _VENDORS))
        # The columns that nothing reads yet, one of which may still tell books apart.
        self._spare = [name for name in rest if name not in {*self._clock.columns, *self._own}]
        chunk = chunk.filtered(~blank(sample[self._clock.columns[0]]))
        if isinstance(self._shape, TradeRows):
            self.role = Role.TRADES
        elif not (self._is_ours or is_databento(names) or reading.options.symbol_column):
            reading.separators.update(self._find_separators(chunk))
        self._settle_role(chunk)
        kept = [*self._known.names, *self._clock.columns, *self._spare]
        self._head = Chunk(chunk.table.select(list(dict.fromkeys(kept))), chunk.place)

    def first_rows(self) -> FirstRows:
        return self._first_rows

    def stream(self) -> Stream:
        self._say_columns()
        return Stream(str(self.file), self._read, self.start_ns, self.role is Role.TRADES)

    def start_ns(self) -> int:
        if not self._needs_sorting:
            return super().start_ns()
        return min((int(rows.ts_ns.min()) for rows in self._stamps() if len(rows)), default=NO_TIME)

    def messages(self) -> Iterator[Books]:
        self._say_columns()
        if self._is_newest_first() or (self._needs_sorting and _restarts(self._stamps())):
            raise self.file.error("its rows go with another file's, so sort it by time")
        shape = self._shape
        if isinstance(shape, Wide | Lists):
            shape = Changes(shape, replace(self._flags, columns=()))
        elif isinstance(shape, Changes):
            shape = replace(shape, has_updates=True)
        assert isinstance(shape, Changes | Long)
        return self._rows(replace(shape, flags=as_snapshots(shape.flags)))

    @cached_property
    def _labels(self) -> LabelColumns:
        """A column that tells books apart in one file does so in all, once all have been seen."""
        details = [name for name in self._spare if name in self.reading.separators]
        return replace(self._known, details=details)

    @cached_property
    def _first_rows(self) -> FirstRows:
        with located(self.file, self._head):
            return FirstRows(*self._labels.read(self._head.table), self._clock(self._head.table))

    def _read(self) -> Iterator[Books]:
        shape = self._shape
        books = self._rows(shape)
        if isinstance(shape, Changes | Long | ByOrder):
            if self._has_updates and self._is_newest_first():
                raise self.file.error("its changes run from newest to oldest; sort it by time")
            books = build(
                books,
                str(self.file),
                self.reading,
                uncross=isinstance(shape, Long) and shape.is_tardis,
                first_is_snapshot=self.first_is_snapshot,
            )
        if isinstance(shape, ByOrder):
            books = changed_only(books)
        if self._needs_sorting:
            books = by_time(books, self._is_newest_first())
        return with_losses(books) if "run" in self._own else books

    def _rows(self, shape: Shape) -> Iterator[Books]:
        """The table's books, or the messages that will make them."""
        others = [*self._clock.columns, *self._labels.names, *shape.other, *self._own]
        chunks = self.reading.ahead(self._table.chunks(list(dict.fromkeys(others)), shape.numeric))
        filled = (chunk.filtered(~blank_rows(chunk.table)) for chunk in chunks)
        rows = (self._read_chunk(chunk, shape) for chunk in filled if chunk.table.num_rows)
        if isinstance(shape, ByOrder):
            return shape.group(rows, self.file, self.reading)
        return shape.group(rows, self.file) if isinstance(shape, Long) else rows

    def _read_chunk(self, chunk: Chunk, shape: Shape) -> Books:
        table = chunk.table
        with located(self.file, chunk):
            rows = self.named(*self._labels.read(table), self._clock(table))
            own = table.select(self._own)
            rows = replace(rows, **optional_columns(own if self._is_ours else _typed(own)))
            return shape.read(table, rows)

    def _message_fields(self, names: Sequence[str]) -> list[str]:
        """The optional columns that our messages and trades share with the book table."""
        is_ours = "bids" in names or isinstance(self._shape, TradeRows)
        if not is_ours or self._clock.columns != ["ts"]:
            return []
        return [name for name in _MESSAGE_TYPES if name in names]

    def _settle_role(self, chunk: Chunk) -> None:
        """Learn from the first rows whether the file needs, or can give, another's snapshot."""
        shape = self._shape
        is_tardis = isinstance(shape, Long) and shape.is_tardis  # each day has its own snapshot
        self.can_join = isinstance(shape, Wide | Lists | Changes | Long) and not is_tardis
        self._has_updates = False
        if not isinstance(shape, Changes | Long):
            return
        rows = self._sample_rows(chunk)
        if not isinstance(rows, Messages):
            return
        rows = rows[rows.kind != TRADE]
        self._has_updates = bool((rows.kind == UPDATE).any())
        opens_with_update = (rows.kind[previous_rows(rows.symbol_id) < 0] == UPDATE).any()
        is_unmarked = ((rows.kind == UPDATE) & (rows.header["sequence"] == NO_NUMBER)).all()
        self.first_is_snapshot = bool(is_unmarked and self.reading.options.layout == "updates")
        if self.first_is_snapshot and len(rows):
            opening = rows[rows.ts_ns == rows.ts_ns[0]].packed()[0]
            opening = opening[opening[:, 1] != 0]
            self.may_open_with_book = len(set(opening[:, 0])) == 2 and bool(opening[:, 2].all())
        if opens_with_update and self.can_join:
            self.role = Role.UPDATES

    def _sample_rows(self, chunk: Chunk) -> Books:
        """One row for each of the chunk's, under the labels that the headings alone give."""
        with located(self.file, chunk):
            labels, label_id = self._known.read(chunk.table)
            ts_ns = self._clock(chunk.table)
            rows = Books(tuple(map(str, labels)), label_id, ts_ns, np.empty((len(ts_ns), 0)))
            return self._shape.read(chunk.table, rows)

    def _find_separators(self, sample: Chunk) -> list[str]:
        names = separation.candidates(sample.table, self._spare)
        if not names:
            return []
        chunks = [sample, *self._where_constants_change(sample.table, names)]
        books = concat([_as_books(self._sample_rows(chunk)) for chunk in chunks])
        columns = {
            name: pa.chunked_array(
                [chunk.table[name].cast(pa.string()).combine_chunks() for chunk in chunks]
            )
            for name in names
        }
        found = separation.find_separators(books, pa.table(columns))
        if period := next(filter(names_a_period, found), None):
            cause = f"its time, {self._clock}, starts anew with each `{period}`"
            raise self.file.error(f"{cause}; save the whole time in one column")
        return found

    def _where_constants_change(self, sample: pa.Table, names: Sequence[str]) -> Iterator[Chunk]:
        """The rows around the first change of a column that has one value in the sample.

        A file may hold one instrument after another. Columns of 0 or 1 are not worth the search.
        """
        words = {
            name: distinct_words(sample[name])[0] for name in names if not names_a_period(name)
        }
        constants = {
            name: values[0]
            for name, values in words.items()
            if len(values) == 1 and (values[0] not in ("", "0", "1") or name.lower().endswith("id"))
        }
        if not constants:
            return
        last = self._table.last_rows(list(constants))
        rest = (chunk.table for chunk in self._table.chunks(list(constants)))
        if all(_first_change(table, constants) < 0 for table in (rest if last is None else [last])):
            return
        others = [*self._clock.columns, *self._known.names, *self._shape.other, *names]
        for whole in self._table.chunks(list(dict.fromkeys(others)), self._shape.numeric):
            chunk = whole.filtered(~blank_rows(whole.table))
            if (row := _first_change(chunk.table, constants)) >= 0:
                distance = np.abs(np.arange(chunk.table.num_rows) - row)
                yield chunk.filtered(distance < SAMPLE_ROWS // 2)
                return

    def _say_columns(self) -> None:
        if self._is_ours and self._labels.names == ["symbol"]:
            return
        columns = [*self._labels.symbol, *self._labels.details]
        named_by = " and ".join(f"`{name}`" for name in columns)
        symbol = named_by or (
            "--symbol" if self.symbol == self.reading.options.symbol else "its name"
        )
        note = f"took the time from {self._clock}, the symbol from {symbol}, and {self._shape}"
        self.reading.note(self.file, note)

    def _stamps(self) -> Iterator[Books]:
        """The symbols and times of all rows."""
        columns = list(dict.fromkeys([*self._clock.columns, *self._labels.names]))
        for whole in self._table.chunks(columns):
            chunk = whole.filtered(~blank(whole.table[columns[0]]))
            with located(self.file, chunk):
                rows = self.named(*self._labels.read(chunk.table), self._clock(chunk.table))
            yield rows

    def _is_newest_first(self) -> bool:
        first = self._first_rows
        before = previous_rows(first.label_id)
        steps = (first.ts_ns - first.ts_ns[before])[before >= 0]
        return bool(np.sum(steps < 0) > 2 * np.sum(steps > 0))

    @cached_property
    def _needs_sorting(self) -> bool:
        """Whether the file runs backwards, or symbol after symbol."""
        if self._is_newest_first():
            return True
        first = self._first_rows
        names = self._labels.names
        takes_turns = np.count_nonzero(np.diff(first.label_id)) >= 2 * len(first.labels)
        if not names or self._is_vendors or takes_turns or self.reading.options.symbol:
            return False
        last = self._table.last_rows(names)
        if last is None:
            return _restarts(self._stamps())
        if len(first.labels) > 1:
            return True
        firsts = {name: distinct_words(self._head.table[name])[0][0] for name in names}
        return _first_change(last, firsts) >= 0


def _typed(columns: pa.Table) -> pa.Table:
    """Those of these fields of our messages that any row gives, each in its own type."""
    typed = {}
    for name, column in zip(columns.column_names, columns.columns, strict=True):
        if column.null_count < len(column):
            kind = _MESSAGE_TYPES[name]
            is_written = is_text(column.type)
            typed[name] = cast(text(column), kind, name, str(kind)) if is_written else column
    return pa.table(typed)


def _as_books(rows: Books) -> Books:
    """Each message's own levels as if they were a book, which is enough to compare prices."""
    if not isinstance(rows, Messages):
        return rows
    return replace(rows.with_levels(whole_books(*rows.packed())), origin=None)


def _first_change(table: pa.Table, values: dict[str, str]) -> int:
    """The first row in which one of these columns is filled with another value, or -1."""
    changed = np.zeros(table.num_rows, np.bool_)
    for name, value in values.items():
        words, ids = distinct_words(table[name])
        changed |= np.array([word not in ("", value) for word in words], np.bool_)[ids]
    return int(changed.argmax()) if changed.any() else -1


def _restarts(batches: Iterable[Books]) -> bool:
    """Whether time ever goes back where the symbol changes."""
    last = Books.empty()
    for batch in filter(len, batches):
        rows = concat([last, batch])
        if np.any((np.diff(rows.symbol_id) != 0) & (np.diff(rows.ts_ns) < 0)):
            return True
        last = rows[-1:]
    return False
