"""Tables with one row for each level: whole books, or a snapshot and then changes, as in Tardis's incremental files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.formats.files import File, NotBooks
from replay.files.formats.reading import Reading
from replay.files.inference.cells import BadCell, letters, numbers
from replay.files.inference.columns import FIELDS, PRICE, SIDES, SIZE, Slot, find, rank_among
from replay.market.book_table import symbol_ids
from replay.market.books import Books, concat
from replay.market.builder import Builder, Fit
from replay.market.levels import ASK, BID

MAX_MESSAGE_ROWS = 2**20
_SNAPSHOT = {
    0: ("false|f|0|no|update|set|delta|diff|change|l2update",),
    1: ("true|t|1|yes|snap|snapshot|partial",),
}
# In between, rows travel as Books whose `levels` are these: (rows, 5) or, with both sides in a row, (rows, 8).
_IS_SNAPSHOT, _LEVEL, _CHANGES = 0, 1, slice(2, None)


@dataclass(frozen=True)
class Long:
    numeric: Sequence[
        str
    ]  # a price and a size; or, with no `side`, those of the ask and of the bid
    side: str | None
    level: str | None
    flag: str | None  # tells the rows of a snapshot from those of an update
    receipt: str | None  # equal in the rows of one message
    updates: bool

    @property
    def other(self) -> list[str]:
        return [name for name in (self.side, self.level, self.flag, self.receipt) if name]

    def __str__(self) -> str:
        names = ", ".join(f"`{name}`" for name in (*self.other, *self.numeric))
        return (
            f"{'changed levels' if self.updates else 'books'} from {names}, one row for each level"
        )

    def levels(self, table: pa.Table) -> NDArray[np.float64]:
        values = [
            numbers(table[name], name).to_numpy(zero_copy_only=False) for name in self.numeric
        ]
        for price, size in zip(
            values[::2], values[1::2], strict=True
        ):  # one such change would spoil all later books
            if (wrong := ~np.isfinite(price + size) & ~(np.isnan(price) & ~(size > 0))).any():
                raise BadCell(int(wrong.argmax()), "a price or size is missing or not finite")
        if self.side:
            changes = [_coded(table, self.side, SIDES, "bid or ask"), *values]
        else:
            changes = [ASK, *values[:2], BID, *values[2:]]
        snapshot = (
            _coded(table, self.flag, _SNAPSHOT, "a snapshot or an update")
            if self.flag
            else not self.updates
        )
        level = (
            numbers(table[self.level], self.level).to_numpy(zero_copy_only=False)
            if self.level and not self.updates
            else np.nan
        )
        return np.stack(np.broadcast_arrays(snapshot, level, *changes), axis=1, dtype=np.float64)

    def build(self, rows: Iterable[Books], file: File, reading: Reading) -> Iterator[Books]:
        """The books that the rows make. Those of one message have the same `origin`."""
        builder = Builder()
        for batch in _whole_messages(rows, file):
            order = np.argsort(batch.symbol_id, kind="stable")
            groups = np.split(order, np.flatnonzero(np.diff(batch.symbol_id[order])) + 1)
            built = concat(
                [self._built(builder, batch[group], group, file, reading) for group in groups]
            )
            if built.origin is not None:
                yield replace(built[np.argsort(built.origin)], origin=None)

    def _built(
        self, builder: Builder, rows: Books, places: NDArray[Any], file: File, reading: Reading
    ) -> Books:
        symbol = rows.symbols[rows.symbol_id[0]]
        if not builder.has_room(symbol):
            raise file.error("it has more symbols than the book builder holds")
        starts = _message_starts(rows)
        snapshots = rows.levels[starts, _IS_SNAPSHOT] == 1
        if builder.check(symbol) is Fit.NO_SNAPSHOT and not snapshots[0]:
            if self.flag:
                reading.note(file, "changes before a symbol's first snapshot are passed over")
                if not snapshots.any():
                    return Books.empty()
                starts, snapshots = starts[snapshots.argmax() :], snapshots[snapshots.argmax() :]
            snapshots[0] = True
        ends = np.append(starts[1:], len(rows))
        changes = np.ascontiguousarray(rows.levels[starts[0] :, _CHANGES]).reshape(-1, 3)
        changes[np.isnan(changes[:, 1]), 1:] = 0  # an empty level deletes nothing
        levels = builder.apply(
            symbol, changes, (ends - starts[0]) * (1 if self.side else 2), snapshots
        )
        return Books(
            rows.symbols,
            rows.symbol_id[starts],
            rows.ts_ns[ends - 1],
            levels,
            origin=places[ends - 1],
        )


def find_long(
    slots: dict[Slot, str], names: Sequence[str], file: File, layout: str | None
) -> Long | None:
    level = find(
        names, ["level|lvl|(book|price|depth)level|level(no|num|number|index|idx)", "position|rank"]
    )
    side = find(names, ["side|bidask|bidorask|bookside", "type|direction"])
    price, size = find(names, FIELDS[PRICE]), find(names, FIELDS[SIZE])
    quotes = [
        slots.get(Slot(side, field, None), "") for side in (ASK, BID) for field in (PRICE, SIZE)
    ]
    if any(slot.level is not None for slot in slots):
        return None
    if all(quotes):
        return Long(quotes, None, level, None, None, updates=False) if level else None
    if not (side and price and size):
        return None
    flag = find(names, ["issnapshot|snapshot|updatetype"])
    if not (flag or layout or (level and not find(names, [".*action|operation"]))):
        raise NotBooks(
            f"{file}: its rows of `{side}`, `{price}` and `{size}` may be trades, whole books or changed levels; "
            "set --layout to snapshots or updates"
        )
    updates = bool(flag) or layout == "updates"
    return Long([price, size], side, level, flag, find(names, ["localtimestamp"]), updates)


def _coded(
    table: pa.Table, name: str, codes: Mapping[int, Sequence[str]], wanted: str
) -> NDArray[Any]:
    words, ids = symbol_ids(table[name])
    meanings = [
        next((code for code in codes if rank_among(letters(word), codes[code]) >= 0), -1)
        for word in words
    ]
    coded: NDArray[Any] = np.array(meanings, np.int8)[ids]
    if (coded < 0).any():
        raise BadCell(
            row := int(coded.argmin()),
            f"`{name}` is {words[ids[row]][:40]!r}, which does not say {wanted}",
        )
    return coded


def _whole_messages(batches: Iterable[Books], file: File) -> Iterator[Books]:
    """The same rows, cut only between messages."""
    held = Books.empty()
    for batch in filter(len, batches):
        rows = concat([held, batch])
        assert rows.origin is not None
        others = np.flatnonzero(rows.origin != rows.origin[-1])
        ready = others[-1] + 1 if len(others) else 0
        held = rows[ready:]
        if len(held) > MAX_MESSAGE_ROWS:
            raise file.error(f"over {MAX_MESSAGE_ROWS} rows on end have the same time")
        if ready:
            yield rows[:ready]
    if len(held):
        yield held


def _message_starts(rows: Books) -> NDArray[np.int64]:
    """A message ends with its time. Two books of the same time show in that the first level comes again."""
    assert rows.origin is not None
    new = np.append(
        True, (np.diff(rows.origin) != 0) | (np.diff(rows.levels[:, _IS_SNAPSHOT]) != 0)
    )
    first = np.flatnonzero(new)[new.cumsum() - 1]
    level_and_side = rows.levels[:, _LEVEL : _LEVEL + 2]
    return np.flatnonzero(new | (level_and_side == level_and_side[first]).all(axis=1))
