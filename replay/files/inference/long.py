"""Tables with one row for each level: of whole books, or of snapshots and changes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import distinct_words, floats
from replay.files.file import File
from replay.files.inference.columns import (
    FIELD_WORDS,
    PRICE,
    SIDE_WORDS,
    SIZE,
    Slot,
    find,
    letters,
    listed,
)
from replay.files.inference.message_kinds import DELETE, TRUTH, UNKNOWN, RowFlags, coded, plain
from replay.files.inference.shape import Shape
from replay.files.inference.trades import NO_SIDE, TradeColumns
from replay.files.inference.wide import Wide
from replay.files.merge import MAX_TIED_ROWS
from replay.market.books import Books
from replay.market.levels import ASK, BID, tidy
from replay.market.messages import SNAPSHOT, TRADE, UPDATE, WHOLE, Messages, concat_messages

_LEVEL = ["level|lvl|(book|price|depth)level|level(no|num|number|index|idx)", "position|rank"]
_SIDE = ["side|bidask|bidorask|bookside", "(side)?is(bid|buy)", "type|direction"]
_ORDER = ["order(id|ref|no|number|reference)|oid"]
_ACTION = [".*action|operation|op|event|(event|msg|message|update)?type"]
_ORDER_WORDS = re.compile("add(ed)?|cancel(l?ed)?|fill(ed)?|execut.*|created|open|done|[acmf]")
_TARDIS = {"exchange", "local_timestamp", "is_snapshot"}
_NEITHER = 2


@dataclass(frozen=True)
class OneLevel:
    """The Levels of a table whose every row has a side, a price and a size."""

    side: str
    numeric: Sequence[str]
    words: Mapping[int, Sequence[str]]  # those of each side

    @property
    def names(self) -> list[str]:
        return [self.side, *self.numeric]

    def __str__(self) -> str:
        bid = f", where {self.words[BID][0]} is the bid" if self.words[BID][0].isdigit() else ""
        return f"a level in each row, from {listed(self.names)}{bid}"

    def books(self, table: pa.Table) -> NDArray[np.float64]:
        best = np.full((table.num_rows, 2, 2), np.nan)  # by side and field
        _, changes = self.changes(table)
        best[np.arange(len(best)), changes[:, 0].astype(np.intp)] = changes[:, 1:]
        return tidy(best.reshape(-1, 4))

    def changes(self, table: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        sides = coded(table, self.side, {**self.words, _NEITHER: [NO_SIDE]}, "bid or ask")
        changes = np.stack([sides, *(floats(table, name) for name in self.numeric)], axis=1)
        changes[sides == _NEITHER, :2] = ASK, np.nan  # only a trade may lack its side
        return np.arange(1, len(sides) + 1), changes


@dataclass(frozen=True)
class Long(Shape):
    """The shape of a table in which several rows, one for each level, make one message."""

    level: str | None = None  # numbers the levels, or the orders, of a whole book
    receipt: str | None = None  # equal in the rows of one message

    @property
    def names(self) -> list[str]:
        return [*filter(None, [self.level, self.receipt]), *super().names]

    def read(self, table: pa.Table, rows: Books) -> Messages:
        """A message for each row, with two marks by which `grouped` joins them.

        `origin` is equal in the rows of one message. `levels` holds the row's side, and its price
        or the number of its level.
        """
        kinds = self.flags.kinds(table)
        messages = self.read_messages(table, rows, kinds)
        messages.origin = self._receipts(table, rows.ts_ns)
        sides, places = messages.changes[messages.header["start"], :2].T
        if self.level and self.flags.default != UPDATE:
            words, ids = distinct_words(table[self.level])
            places = np.array([hash(word) % 2**52 for word in words], np.float64)[ids]
        messages.levels = np.stack([sides, places], axis=1)
        return messages

    def as_whole_books(self, table: pa.Table, rows: Books) -> Messages:
        return self._joined(replace(self, flags=RowFlags(), trades=None).read(table, rows))

    def grouped(self, batches: Iterator[Books], file: File) -> Iterator[Books]:
        """Join the rows that `read` gave to whole messages, which may span two batches."""
        held = concat_messages([])
        for batch in batches:
            rows = concat_messages([held, batch])
            assert rows.origin is not None
            ready = np.flatnonzero(rows.origin != rows.origin[-1]).max(initial=-1) + 1
            held = rows[ready:]
            if len(held) > MAX_TIED_ROWS:
                raise file.error(f"over {MAX_TIED_ROWS} rows on end have the same time")
            if ready:
                yield self._joined(rows[:ready])
        yield self._joined(held)

    def _joined(self, batch: Messages) -> Messages:
        """The messages that these rows make, in the order of their last rows."""
        order = np.argsort(batch.symbol_id, kind="stable")
        rows = batch.taken(order)
        changes, ends = rows.packed()
        lasts = np.append(self._starts(rows)[1:], len(rows)) - 1
        messages = replace(rows[lasts], changes=changes, origin=None)
        messages.header["end"] = ends[lasts]
        messages.header["start"] = np.append(0, ends[lasts[:-1]])
        if not self.is_tardis:
            messages.summed()
        return messages.taken(np.argsort(order[lasts], kind="stable"))

    def _receipts(self, table: pa.Table, ts_ns: NDArray[np.int64]) -> Any:
        """(rows,) each row's time of receipt if the table has it as a number, or its time."""
        try:
            return table[self.receipt].cast(pa.int64()).to_numpy() if self.receipt else ts_ns
        except pa.ArrowException:
            return ts_ns

    def _starts(self, rows: Messages) -> NDArray[np.intp]:
        """Where each message starts, among rows that come symbol after symbol."""
        assert rows.origin is not None
        new = np.append(True, (rows.kind[1:] == TRADE))
        for column in (rows.symbol_id, rows.origin, rows.kind, rows.header["sequence"]):
            new[1:] |= column[1:] != column[:-1]
        if (rows.kind == UPDATE).any() or self.is_tardis:
            return np.flatnonzero(new)
        # Two whole books of one time show in that the first row's place comes again.
        first = np.flatnonzero(new)[new.cumsum() - 1]
        again = (rows.levels == rows.levels[first]).all(axis=1)
        if isinstance(self.levels, OneLevel):  # and not as one more order at the best price
            again &= ~np.roll(again, 1)
        if self.level is None:  # a price may come again by chance, but hardly two in a row
            following = np.roll(rows.levels, -1, axis=0)
            again &= (following == following[first]).all(axis=1)
            sides = rows.levels[:, 0]
            turns = np.flatnonzero(new | (sides != np.roll(sides, 1)))
            if (np.diff(turns, append=len(sides)) > 1).all():  # each side is listed in one piece
                again[turns] = sides[turns] == sides[first[turns]]
        return np.flatnonzero(new | again)


def find_long(
    slots: dict[Slot, str], flags: RowFlags, sample: pa.Table, file: File, layout: str | None
) -> Long | None:
    """The shape of a table whose rows are single levels, if they are."""
    if any(slot.level is not None for slot in slots):
        return None
    names = [name for name in sample.column_names if name not in flags.columns]
    level, side, order = (find(names, patterns) for patterns in (_LEVEL, _SIDE, _ORDER))
    price, size = (find(names, FIELD_WORDS[field]) for field in (PRICE, SIZE))
    kinds = flags.kinds(sample) if side and price else np.empty(0)
    has_updates = UPDATE in kinds or DELETE in kinds
    both = [slots.get(Slot(side, field, None)) for side in (ASK, BID) for field in (PRICE, SIZE)]
    if all(both) and not (side and price and (level or has_updates)):
        return Long(Wide(both), None, flags, level) if level else None
    if not (side and price and size):
        return None
    _refuse_orders(sample, flags, level, file, has_updates or layout == "updates")
    if not (words := _side_words(sample, side, price)):
        return None
    if not (level or layout or "snap" in file.stem.lower()) and (kinds == WHOLE).all():
        cause = (
            f"its rows of {listed([side, price, size])} may be whole books, changed levels or "
            "trades; set --layout to snapshots or updates, or put `trades` in the file's name"
        )
        says_book = coded(sample, side, {0: ["bids?|asks?|offers?"]}) == 0
        is_book = says_book.any() or (floats(sample, size) == 0).any()
        raise file.error(cause) if is_book else file.no_books(cause)
    return Long(
        OneLevel(side, [price, size], words),
        TradeColumns(price, size, side) if flags.columns else None,
        flags,
        level if has_updates else order or level,
        find(names, ["localtimestamp"]),
        is_tardis={name.lower() for name in sample.column_names} >= _TARDIS,
    )


def _side_words(sample: pa.Table, side: str, price: str) -> Mapping[int, Sequence[str]] | None:
    """The words for ask and bid. Of two unknown ones, such as 0 and 1, the prices tell which."""
    known = {BID: TRUTH[1], ASK: TRUTH[0]} if "isb" in letters(side) else SIDE_WORDS
    if (coded(sample, side, known) != UNKNOWN).any():
        return known
    words, ids = distinct_words(sample[side])
    if len(words) != 2:
        return None
    # Near neighbours count most, since a far one may be of another symbol.
    rises = np.diff(floats(sample, price)) * np.diff(ids)
    bid = int(np.nansum(1 / rises[rises != 0]) < 0)
    return {BID: [plain(words[bid])], ASK: [plain(words[1 - bid])]}


def _refuse_orders(
    sample: pa.Table, flags: RowFlags, level: str | None, file: File, has_updates: bool
) -> None:
    """What happens to single orders, or to places in a list, is no new size of a price level."""
    names = sample.column_names
    order = find(names, _ORDER)
    sign = order if has_updates else None
    for action in [name for name in names if find([name], _ACTION) and name != find(names, _SIDE)]:
        words = set(map(letters, distinct_words(sample[action])[0]))
        is_whole = action in flags.columns and (flags.kinds(sample) <= SNAPSHOT).all()
        if level and find([action], [".*action|operation"]) and not is_whole:
            raise file.no_books(
                f"`{action}` inserts and deletes by `{level}`, as Interactive Brokers' depth "
                "does, which cannot be read; save the whole book after each change"
            )
        if (order and len(words) > 1) or any(map(_ORDER_WORDS.fullmatch, words)):
            sign = action
    if sign:
        raise file.no_books(
            f"`{sign}` shows that its rows are events of single orders, which are read only from "
            "Databento's MBO and LOBSTER; save each level's total size"
        )
