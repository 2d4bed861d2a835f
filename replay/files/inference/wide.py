"""Tables with one row for each book and a column for each price and size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, numbers
from replay.files.file import File
from replay.files.inference.columns import DISTANCE, NOTIONAL, PRICE, SIZE, Slot, find
from replay.files.inference.lists import Side
from replay.market.book_table import matrix
from replay.market.books import Books
from replay.market.levels import ASK, BID, tidy

MAX_DEPTH = 5000
_SIDE_NAMES = {ASK: "ask", BID: "bid"}


@dataclass(frozen=True)
class Wide:
    """A Shape whose every row is a whole book."""

    # Ask price, ask size, bid price and bid size for each level; None where a side has ended.
    names: Sequence[str | None]
    # Given this column, prices are distances as shares of it, and sizes are worth in money.
    mid: str | None = None
    price_scale: float = 1.0
    priced: bool = True
    other: Sequence[str] = ()

    @property
    def numeric(self) -> list[str]:
        return [name for name in (*self.names, self.mid) if name is not None]

    def __str__(self) -> str:
        first = ", ".join(f"`{name}`" for name in self.names[:4])
        order = "ask price and size, bid price and size"
        return f"{len(self.names) // 4} levels, the first from {first} ({order})"

    def read(self, table: pa.Table, rows: Books) -> Books:
        return replace(rows, levels=self.levels(table), priced=self.priced)

    def levels(self, table: pa.Table) -> NDArray[np.float64]:
        values = self._scaled(table)
        return tidy(values) if self.priced else values

    def sides(self, table: pa.Table) -> list[Side]:
        """Every level as it stands in the table, absent or not."""
        values = self._scaled(table)
        ends = np.arange(1, len(values) + 1) * (len(self.names) // 4)
        return [
            Side(ends, values[:, 2 * side :: 4].ravel(), values[:, 2 * side + 1 :: 4].ravel())
            for side in (ASK, BID)
        ]

    def _scaled(self, table: pa.Table) -> NDArray[np.float64]:
        values = _values(table, self.names)
        if self.mid:
            values[:, 0::2] = (1 + values[:, 0::2]) * _values(table, [self.mid])
            values[:, 1::2] /= values[:, 0::2]
        if self.price_scale != 1:
            values[:, 0::2] /= self.price_scale
        return values


def by_names(slots: dict[Slot, str], sample: pa.Table, file: File) -> Wide | None:
    """The shape that these columns make, or None unless both sides have a price."""
    numbered = {slot[:2] for slot in slots if slot.level is not None}
    mid = find(sample.column_names, ["mid(point|price|px)?"])
    has_distances = numbered >= set(product(_SIDE_NAMES, (DISTANCE, NOTIONAL)))
    if mid and has_distances and (ASK, PRICE) not in numbered:
        sides = [_side(slots, side, (DISTANCE, NOTIONAL), sample, file) for side in _SIDE_NAMES]
        return Wide(_interleaved(sides), mid)
    if not {slot[:2] for slot in slots} >= {(ASK, PRICE), (BID, PRICE)}:
        return None
    sides = [_side(slots, side, (PRICE, SIZE), sample, file) for side in _SIDE_NAMES]
    return Wide(_interleaved(sides))


def by_values(sample: pa.Table) -> Wide | None:
    """For columns with no names: the arrangement that makes books of them, if just one does."""
    names = [name for name in sample.column_names if _is_numeric(sample[name])]
    values = _values(sample.slice(0, 200), names)
    for depth in range(len(names) // 4, 1, -1):
        starts = range(len(names) - 4 * depth + 1)
        fits = [
            order + start
            for start in starts
            for order in _orders(depth)
            if _are_books(values[:, order + start])
        ]
        if fits or len(starts) > 12:
            return Wide([names[i] for i in fits[0]]) if len(fits) == 1 else None
    return None


def _orders(depth: int) -> list[NDArray[Any]]:
    """Each way to nest level, side and field, with either side first, as our columns' places."""
    shape = (depth, 2, 2)
    nested = [
        np.arange(4 * depth).reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
        for axes in permutations(range(3))
    ]
    return [places[:, ::step].ravel() for places in nested for step in (1, -1)]


def _are_books(values: NDArray[np.float64]) -> bool:
    ladder = np.hstack([values[:, 2::4][:, ::-1], values[:, 0::4]])  # worst bid to worst ask
    steps = np.diff(ladder)
    ordered = (
        (steps >= 0).all(axis=1)
        & ((steps == 0).sum(axis=1) <= 1)
        & (ladder[:, -1] < 2 * ladder[:, 0])
    )
    return bool(len(values) and np.mean(ordered & (values > 0).all(axis=1)) > 0.9)


def _is_numeric(column: pa.ChunkedArray) -> bool:
    try:
        is_time = pa.types.is_temporal(column.type)
        return not is_time and numbers(column, "").null_count < len(column)
    except BadCell:
        return False


def _values(table: pa.Table, names: Sequence[str | None]) -> NDArray[np.float64]:
    absent = pa.nulls(table.num_rows, pa.float64()) if None in names else None
    columns = [absent if name is None else numbers(table[name], name) for name in names]
    return matrix(pa.Table.from_arrays(columns, [""] * len(columns)))


def _side(
    slots: dict[Slot, str], side: int, fields: tuple[int, int], sample: pa.Table, file: File
) -> list[list[str]]:
    """Each level's two columns."""
    numbered = sorted(
        {
            slot.level
            for slot in slots
            if slot.side == side and slot.field in fields and slot.level is not None
        }
    )
    if numbered and numbered[-1] - numbered[0] >= MAX_DEPTH:
        raise file.error(f"it has over {MAX_DEPTH} levels")
    levels: list[int | None] = [*range(numbered[0], numbered[-1] + 1)] if numbered else [None]
    if numbered and _has_bare_best(slots, side, numbered[0], sample):
        levels.insert(0, None)
    elif numbered and numbered[0] > 1:
        levels.insert(0, 1)
    for level, field in product(levels, fields):
        if Slot(side, field, level) not in slots:
            what = f"{_SIDE_NAMES[side]} {'price' if field == fields[0] else 'size'}"
            what += "" if level is None else f" of level {level}"
            raise file.error(f"no column holds the {what}; if one does, set --level-columns")
    return [[slots[Slot(side, field, level)] for field in fields] for level in levels]


def _has_bare_best(slots: dict[Slot, str], side: int, first: int, sample: pa.Table) -> bool:
    """Whether a column such as `bid` is a level of its own before `bid_1`, and no copy of it."""
    bare = slots.get(Slot(side, PRICE, None))
    numbered = slots.get(Slot(side, PRICE, first))
    if (
        bare is None
        or numbered is None
        or Slot(side, SIZE, None) not in slots
        or not _is_numeric(sample[bare])
    ):
        return False
    prices = _values(sample, [bare, numbered] if side == ASK else [numbered, bare])
    return bool(2 * np.sum(prices[:, 0] < prices[:, 1]) > len(prices))


def _interleaved(sides: list[list[list[str]]]) -> list[str | None]:
    depth = max(map(len, sides))
    return [
        name
        for level in range(depth)
        for side in sides
        for name in (side[level] if level < len(side) else (None, None))
    ]
