"""From any table to its books: its layout is settled first, and then all rows are read by it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from replay.files.building import build
from replay.files.containers.table import TableFile
from replay.files.inference.clock import is_receipt, receipt_lags
from replay.files.inference.databento import ByOrder, ByPrice, changed_only
from replay.files.inference.infer import infer, is_book_table
from replay.files.inference.layout import LabelColumns, Layout
from replay.files.inference.long import Long
from replay.files.inference.separation import constants_in
from replay.files.merge import RowSource, by_time
from replay.files.read_state import Reading
from replay.files.reader import FileReader, Label, Role, Stamps
from replay.files.series import previous_rows, with_losses
from replay.market.books import NO_TIME, Books
from replay.market.messages import NO_NUMBER, SNAPSHOT, TRADE, UPDATE, WHOLE, Messages

_VENDOR_ROWS = 10_000  # a vendor's venues are all busy, and its files are too large to read twice


class _Survey(NamedTuple):
    """What the labels and times of a file show."""

    labels: list[Label]
    start_ns: int
    end_ns: int
    restarts: bool  # whether time ever goes back where the label changes


class TableReader(FileReader):
    """Reads a table of any container, so that the same table gives the same books in each."""

    def __init__(self, table: TableFile, reading: Reading) -> None:
        super().__init__(table.file, reading)
        self._table = table
        self._is_ours = is_book_table(table.sample.schema)
        with table.placing_faults():
            self._draft = draft = infer(table, reading.options)
            self._settle_role(draft.shape.read(table.sample, draft.unnamed(table.sample)))
        reading.separators.update(draft.labels.details)
        self.constants = constants_in(table.sample, draft.spare)
        # There may be thousands of files, so each keeps only what may yet name its rows.
        kept = [*draft.stamp_names, *draft.spare, *filter(is_receipt, table.sample.column_names)]
        table.sample = table.sample.select(list(dict.fromkeys(kept)))

    @cached_property
    def layout(self) -> Layout:
        """The final layout, with the order of the rows.

        Ask for it only once all files are known: a column that tells books apart in one of them
        does so in all.
        """
        first = self.first_rows
        before = previous_rows(first.label_id)
        steps = (first.ts_ns - first.ts_ns[before])[before >= 0]
        if np.sum(steps < 0) > 2 * np.sum(steps > 0) and steps.sum() < 0:
            return replace(self._labelled, is_newest_first=True, needs_sorting=True)
        takes_turns = np.count_nonzero(np.diff(first.label_id)) >= 2 * len(first.labels)
        is_moot = self._draft.is_vendors or self.reading.options.symbol
        if takes_turns or is_moot or len(self.labels) < 2:
            return self._labelled
        return replace(self._labelled, needs_sorting=self._ends.restarts or self._whole.restarts)

    @cached_property
    def first_rows(self) -> Stamps:  # type: ignore[override]
        with self._table.placing_faults():
            return self._labelled.stamps(self._table.sample)

    def venues(self) -> set[str]:
        """Only the venue's column is read for this, and only until a second venue shows."""
        column = self._labelled.labels.venue
        if column is None:
            return super().venues()
        if self._labelled.is_vendors:
            return set(map(self.venue_of, self.labels))
        venues: set[str] = set()
        for labels, _ in self._table.read(LabelColumns(venue=column).read, [column]):
            venues.update(map(self.venue_of, labels))
            if len(venues - {""}) > 1:
                break
        return venues

    @cached_property
    def labels(self) -> list[Label]:
        """A symbol on two venues changes all names, so where that may be, every row is searched."""
        layout = self._labelled
        if layout.labels.venue and layout.is_vendors:
            chunks = self._table.read(layout.stamps, layout.stamp_names, only_start=True)
            return _survey(chunks, _VENDOR_ROWS).labels
        has_venue = layout.labels.venue or (self.venue and layout.labels.names)
        if has_venue and self.reading.has_several_venues and not layout.is_vendors:
            return self._whole.labels
        labels = list(self.first_rows.labels)
        is_known = len(labels) > 1 or not layout.labels.names
        return labels if is_known else list(dict.fromkeys(labels + self._ends.labels))

    def start_ns(self) -> int:
        return self._whole.start_ns if self.layout.needs_sorting else super().start_ns()

    def end_ns(self) -> int:
        return max(super().end_ns(), self._ends.end_ns)

    def stream(self) -> RowSource:
        self._say_layout()
        return RowSource(str(self.file), self._read, self.start_ns, self.role is Role.TRADES)

    def messages(self) -> Iterator[Books]:
        self._say_layout()
        if self.layout.needs_sorting:
            raise self.file.error("its rows go with another file's, so sort it by time")
        shape = self.layout.shape
        default = SNAPSHOT if shape.flags.default == WHOLE else shape.flags.default
        flags = replace(shape.flags, default=default, only_snapshots=False)
        return self._rows(replace(self.layout, shape=replace(shape, flags=flags)))

    def _read(self) -> Iterator[Books]:
        layout = self.layout
        if self._has_updates and layout.is_newest_first:
            raise self.file.error("its changes run from newest to oldest; sort it by time")
        rows = self._rows(layout)
        uncross = layout.shape.is_tardis
        books = build(rows, str(self.file), self.reading, uncross, self.first_is_snapshot)
        if isinstance(layout.shape, ByOrder):
            books = changed_only(books)
        if layout.needs_sorting:
            books = by_time(books, layout.is_newest_first)
        return with_losses(books) if "run" in layout.own else books

    def _rows(self, layout: Layout) -> Iterator[Books]:
        """The table's books, or the messages that will make them."""
        shape = layout.shape
        read = partial(layout.read, self.named, shape.reader(self.file, self.reading))
        rows = self._table.read(read, layout.names, shape.numeric)
        return shape.grouped(rows, self.file) if isinstance(shape, Long) else rows

    def _say_layout(self) -> None:
        if not self._is_ours or self.layout.labels.names != ["symbol"]:
            self.reading.note(self.file, str(self.layout))
            lags_ns = receipt_lags(self._table.sample, self.layout.clock, self.reading.options)
            self.reading.note_lateness(self.file, lags_ns)

    def _settle_role(self, rows: Books) -> None:
        """Learn from the first rows what the file holds, and how it goes with other files."""
        shape = self._draft.shape
        self.role = Role.BOOKS if shape.levels or isinstance(shape, ByOrder) else Role.TRADES
        # Each of these vendors' files has its own snapshot.
        self.can_join = bool(shape.levels) and not (shape.is_tardis or isinstance(shape, ByPrice))
        # Our own messages mean in a file what they do in Kafka, where no side is turned.
        is_message = "type" in shape.flags.columns and "bids" in shape.names
        has_sides = shape.trades and (shape.trades.side or shape.trades.is_signed)
        self.may_name_maker = bool(has_sides and not (self._draft.is_vendors or is_message))
        self._has_updates = isinstance(rows, Messages) and UPDATE in rows.kind
        if not (isinstance(rows, Messages) and self._has_updates):
            return
        rows = rows[rows.kind != TRADE]
        if self.can_join and UPDATE in rows.kind[previous_rows(rows.symbol_id) < 0]:
            self.role = Role.UPDATES
        is_unmarked = ((rows.kind == UPDATE) & (rows.header["sequence"] == NO_NUMBER)).all()
        self.first_is_snapshot = bool(is_unmarked and self.reading.options.layout == "updates")
        if self.first_is_snapshot:
            opening = rows[rows.ts_ns == rows.ts_ns[0]].packed()[0]
            opening = opening[opening[:, 1] != 0]
            self.may_open_with_book = len(set(opening[:, 0])) == 2 and bool(opening[:, 2].all())

    @cached_property
    def _labelled(self) -> Layout:
        details = tuple(name for name in self._draft.spare if name in self.reading.separators)
        return replace(self._draft, labels=replace(self._draft.labels, details=details))

    @cached_property
    def _ends(self) -> _Survey:
        """A quick survey, which may see only the end of each block."""
        layout = self._labelled
        return _survey(self._table.read(layout.stamps, layout.stamp_names, thinned=True))

    @cached_property
    def _whole(self) -> _Survey:
        layout = self._labelled
        return _survey(self._table.read(layout.stamps, layout.stamp_names))


def _survey(chunks: Iterable[Stamps], most_rows: float = np.inf) -> _Survey:
    labels: dict[Label, None] = {}
    times = []
    restarts = False
    last = None
    for rows in chunks:
        labels |= dict.fromkeys(rows.labels)
        times += [int(rows.ts_ns.min()), int(rows.ts_ns.max())]
        restarts |= bool(np.any((np.diff(rows.label_id) != 0) & (np.diff(rows.ts_ns) < 0)))
        if last and last[0] != rows.labels[rows.label_id[0]]:
            restarts |= bool(rows.ts_ns[0] < last[1])
        last = rows.labels[rows.label_id[-1]], rows.ts_ns[-1]
        most_rows -= len(rows.ts_ns)
        if most_rows <= 0:
            break
    return _Survey(list(labels), min(times, default=NO_TIME), max(times, default=NO_TIME), restarts)
