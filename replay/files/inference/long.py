"""Tables with one row for each level: of whole books, or of snapshots and changes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, distinct_words, floats
from replay.files.file import File, NotBooks
from replay.files.inference.changes import DIFF_SHARE, as_messages, diffs_error, sum_orders
from replay.files.inference.columns import FIELDS, PRICE, SIDES, SIZE, Slot, find, letters
from replay.files.inference.message_kinds import DELETE, TRUTH, UNKNOWN, Flags, coded
from replay.files.inference.trades import TradeRows
from replay.files.merge import MAX_TIED_ROWS
from replay.market.books import Books
from replay.market.levels import ASK, BID
from replay.market.messages import SNAPSHOT, TRADE, UPDATE, WHOLE, Messages, concat_messages

_LEVEL = ["level|lvl|(book|price|depth)level|level(no|num|number|index|idx)", "position|rank"]
_SIDE = ["side|bidask|bidorask|bookside", "(side)?is(bid|buy)", "type|direction"]
_ORDER = ["order(id|ref|no|number|reference)|oid"]
_ACTION = [".*action|operation|op|event|(event|msg|message|update)?type"]
_ORDER_WORDS = re.compile("add(ed)?|cancel(l?ed)?|fill(ed)?|execut.*|created|open|done|[acmf]")
_IS_BID = {BID: TRUTH[1], ASK: TRUTH[0]}


@dataclass(frozen=True)
class Long:
    """A Shape whose rows are parts of Messages, which `group` puts together."""

    numeric: Sequence[str]  # a price and a size; or, with no `side`, the ask's and the bid's
    side: str | None
    flags: Flags
    level: str | None = None  # numbers the levels, or the orders, of a whole book
    receipt: str | None = None  # equal in the rows of one message
    is_tardis: bool = False

    @property
    def other(self) -> list[str]:
        return [*filter(None, [self.side, self.level, self.receipt]), *self.flags.names]

    def __str__(self) -> str:
        names = ", ".join(f"`{name}`" for name in (*self.other, *self.numeric))
        is_whole = self.flags.default == WHOLE and not self.flags.columns
        return f"{'books' if is_whole else 'changed levels'} from {names}, one row for each level"

    def read(self, table: pa.Table, rows: Books) -> Books:
        """A message for each row. `origin` tells its message, and `levels` its place in a book."""
        kinds = self.flags.kinds(table)
        values = [floats(table, name) for name in self.numeric]
        columns: list[Any]
        if self.side:
            columns = [self._sides(table, self.side, kinds != TRADE), *values]
        else:
            columns = [ASK, *values[:2], BID, *values[2:]]
        changes = np.stack(np.broadcast_arrays(*columns), axis=1, dtype=np.float64).reshape(-1, 3)
        ends = np.arange(1, len(rows) + 1) * (1 if self.side else 2)
        messages = as_messages(rows, kinds, ends, changes)
        self.flags.number(messages, table)
        messages.origin = self._receipts(table, rows.ts_ns)
        messages.levels = self._places(table, values[0])[:, None]
        messages.trade = TradeRows(self.numeric[:2], self.side).values_at(table, kinds == TRADE)
        return messages

    def group(self, batches: Iterable[Books], file: File) -> Iterator[Books]:
        """The messages that the rows make, in the order of their last rows."""
        for batch in _cut_between_messages(batches, file):
            order = np.argsort(batch.symbol_id, kind="stable")
            rows = batch.taken(order)
            changes, ends = rows.packed()
            lasts = np.append(self._starts(rows, changes)[1:], len(rows)) - 1
            messages = replace(rows[lasts], changes=changes, origin=None)
            messages.header["end"] = ends[lasts]
            messages.header["start"] = np.append(0, ends[lasts[:-1]])
            if not self.is_tardis:
                sum_orders(messages)
            yield messages.taken(np.argsort(order[lasts], kind="stable"))

    def _sides(self, table: pa.Table, name: str, is_level: NDArray[np.bool_]) -> NDArray[Any]:
        sides = coded(table, name, _IS_BID if "isb" in letters(name) else SIDES)
        if (unknown := (sides == UNKNOWN) & is_level).any():
            row = int(unknown.argmax())
            word = str(table[name][row].as_py())[:40]
            raise BadCell(row, f"`{name}` is {word!r}, which does not say bid or ask")
        return sides.clip(ASK, BID)

    def _receipts(self, table: pa.Table, ts_ns: NDArray[np.int64]) -> Any:
        try:
            return table[self.receipt].cast(pa.int64()).to_numpy() if self.receipt else ts_ns
        except pa.ArrowException:
            return ts_ns

    def _places(self, table: pa.Table, prices: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.level is None:
            return prices
        words, ids = distinct_words(table[self.level])
        return np.array([hash(word) % 2**52 for word in words], np.float64)[ids]

    def _starts(self, rows: Messages, changes: NDArray[np.float64]) -> NDArray[np.intp]:
        """Where each message starts, among rows that come symbol after symbol."""
        assert rows.origin is not None
        new = np.append(True, (rows.kind[1:] == TRADE))
        for column in (rows.symbol_id, rows.origin, rows.kind, rows.header["sequence"]):
            new[1:] |= column[1:] != column[:-1]
        if (rows.kind == UPDATE).any() or self.is_tardis:
            return np.flatnonzero(new)
        # Two whole books of one time show in that the first row's place comes again.
        first = np.flatnonzero(new)[new.cumsum() - 1]
        places = rows.levels[:, 0] + 1j * (changes[:, 0] if self.side else 0)
        again = places == places[first]
        if self.side:  # and not as one more order at the best price
            again &= ~np.roll(again, 1)
        if self.level is None:  # a price may come again by chance, but hardly two in a row
            again &= np.roll(places, -1) == np.roll(places, -1)[first]
        return np.flatnonzero(new | again)


def find_long(
    slots: dict[Slot, str], flags: Flags, sample: pa.Table, file: File, layout: str | None
) -> Long | None:
    """The shape of a table whose rows are single levels, if they are."""
    if any(slot.level is not None for slot in slots):
        return None
    names = [name for name in sample.column_names if name not in flags.columns]
    level = find(names, _LEVEL)
    side = find(names, _SIDE)
    price = find(names, FIELDS[PRICE])
    size = find(names, FIELDS[SIZE])
    places = [Slot(side, field, None) for side in (ASK, BID) for field in (PRICE, SIZE)]
    kinds = flags.kinds(sample) if side and price else np.empty(0)
    has_updates = np.isin(kinds, (UPDATE, DELETE)).any()
    if all(place in slots for place in places) and not (side and price and (level or has_updates)):
        return Long([slots[place] for place in places], None, Flags(), level) if level else None
    if not (side and price and size):
        return None
    _refuse_orders(sample, flags, level, file)
    order = find(names, _ORDER)
    if order and (has_updates or layout == "updates"):
        raise _orders_error(file, order)
    receipt = find(names, ["localtimestamp"])
    is_tardis = {"exchange", "local_timestamp", "is_snapshot"} <= set(sample.column_names)
    shape = Long([price, size], side, flags, None, receipt, is_tardis)
    deletes = (floats(sample, size) == 0) & (floats(sample, price) > 0) | (kinds == DELETE)
    if level and has_updates and not deletes.any() and not layout and sample.num_rows > 100:
        raise file.error(
            f"`{flags.names[0]}` says that its rows are changed levels, yet they are numbered and "
            "none deletes a level; set --layout to snapshots or updates"
        )
    if (kinds != WHOLE).any() and (layout != "snapshots" or deletes.any() or is_tardis):
        return shape
    is_snapshot_file = "snap" in file.stem.lower() and not deletes.any()
    if layout == "updates" and not is_snapshot_file:
        return replace(shape, flags=replace(flags, default=UPDATE))
    if not (level or layout or is_snapshot_file) and sample.num_rows:
        sides = coded(sample, side, {0: ["bids?|asks?|offers?"]})
        error = file.error(
            f"its rows of `{side}`, `{price}` and `{size}` may be whole books, changed levels or "
            "trades; set --layout to snapshots or updates, or put `trades` in the file's name"
        )
        raise error if deletes.any() or (sides == 0).any() else NotBooks(str(error))
    if level and not layout and _share_of_holes(sample, side, level, size, deletes) > DIFF_SHARE:
        raise diffs_error(file)
    return replace(shape, flags=replace(flags, columns=(), default=WHOLE), level=order or level)


def as_snapshots(flags: Flags) -> Flags:
    """The same flags, by which a whole book starts the book that later updates change."""
    return replace(flags, default=SNAPSHOT) if flags.default == WHOLE else flags


def _refuse_orders(sample: pa.Table, flags: Flags, level: str | None, file: File) -> None:
    """What happens to single orders, or to places in a list, is no new size of a price level."""
    names = sample.column_names
    actions = [name for name in names if find([name], _ACTION) and name != find(names, _SIDE)]
    order = find(names, _ORDER)
    for action in actions:
        words = set(map(letters, distinct_words(sample[action])[0]))
        is_whole = action in flags.columns and (flags.kinds(sample) <= SNAPSHOT).all()
        if level and find([action], [".*action|operation"]) and not is_whole:
            raise NotBooks(
                f"{file}: `{action}` inserts and deletes by `{level}`, as Interactive Brokers' "
                "depth does, which cannot be read; save the whole book after each change"
            )
        if (order and len(words) > 1) or any(map(_ORDER_WORDS.fullmatch, words)):
            raise _orders_error(file, action)


def _orders_error(file: File, sign: str) -> NotBooks:
    return NotBooks(
        f"{file}: `{sign}` shows that its rows are events of single orders, which are read only "
        "from Databento's MBO and LOBSTER; save each level's total size"
    )


def _share_of_holes(
    sample: pa.Table, side: str, level: str, size: str, empty: NDArray[np.bool_]
) -> float:
    """The rows of size 0 at the best level or before a filled one, for each row of a best level."""
    if not empty.any():
        return 0.0
    order = np.argsort(distinct_words(sample[side])[1], kind="stable")
    levels = floats(sample, level)[order]
    is_best = levels == np.nanmin(levels)
    before_filled = np.append((np.diff(levels) > 0) & (floats(sample, size)[order][1:] > 0), False)
    return float(np.sum(empty[order] & (is_best | before_filled)) / is_best.sum())


def _cut_between_messages(batches: Iterable[Books], file: File) -> Iterator[Messages]:
    held = concat_messages([])
    for batch in filter(len, batches):
        rows = concat_messages([held, batch])
        assert rows.origin is not None
        others = np.flatnonzero(rows.origin != rows.origin[-1])
        ready = others[-1] + 1 if len(others) else 0
        held = rows[ready:]
        if len(held) > MAX_TIED_ROWS:
            raise file.error(f"over {MAX_TIED_ROWS} rows on end have the same time")
        if ready:
            yield rows[:ready]
    if len(held):
        yield held
