"""Tables with one row for each book and a column for each price and size."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations, product, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import is_numeric, numbers
from replay.files.file import File
from replay.files.inference.clock import is_timely
from replay.files.inference.columns import DISTANCE, NOTIONAL, PRICE, SIZE, Slot, find, listed
from replay.files.inference.lists import holds_lists
from replay.market.book_table import matrix
from replay.market.levels import ASK, BID, tidy

_MOST_LEVELS = 5000
_SIDE_NAMES = {ASK: "ask", BID: "bid"}


@dataclass(frozen=True)
class Wide:
    """The Levels of a table with a column for each price and size."""

    # Ask price, ask size, bid price and bid size for each level; None where a side has ended.
    columns: Sequence[str | None]
    # Given this column, prices are distances as shares of it, and sizes are worth in money.
    mid: str | None = None
    price_scale: float = 1.0
    priced: bool = True

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.columns, self.mid) if name is not None]

    numeric = names

    def __str__(self) -> str:
        first = listed(self.names[:4]) + " (ask price and size, bid price and size)"
        return f"levels to a depth of {len(self.columns) // 4}, the first from {first}"

    def books(self, table: pa.Table) -> NDArray[np.float64]:
        values = self._scaled(table)
        return tidy(values) if self.priced else values

    def changes(self, table: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        depth = len(self.columns) // 4
        changes = np.empty((table.num_rows, 2, depth, 3))
        changes[..., 0] = [[ASK], [BID]]
        changes[..., 1:] = self._scaled(table).reshape(-1, depth, 2, 2).swapaxes(1, 2)
        return 2 * depth * np.arange(1, table.num_rows + 1), changes.reshape(-1, 3)

    def _scaled(self, table: pa.Table) -> NDArray[np.float64]:
        values = column_values(table, self.columns)
        if self.mid:
            values[:, 0::2] = (1 + values[:, 0::2]) * column_values(table, [self.mid])
            values[:, 1::2] /= values[:, 0::2]
        if self.price_scale != 1:
            values[:, 0::2] /= self.price_scale
        return values


def by_names(slots: dict[Slot, str], sample: pa.Table, file: File) -> Wide | None:
    """The shape that these columns make, or None unless both sides have a price."""
    numbered = {slot[:2] for slot in slots if slot.level is not None}
    mid = find(sample.column_names, ["mid(point|price|px)?"])
    has_distances = numbered >= set(product(_SIDE_NAMES, (DISTANCE, NOTIONAL)))
    is_relative = mid and has_distances and (ASK, PRICE) not in numbered
    if not (is_relative or {slot[:2] for slot in slots} >= {(ASK, PRICE), (BID, PRICE)}):
        return None
    fields = (DISTANCE, NOTIONAL) if is_relative else (PRICE, SIZE)
    sides = [_side(slots, side, fields, sample, file) for side in _SIDE_NAMES]
    levels: Any = zip_longest(*sides, fillvalue=[None, None])
    names = [name for level in levels for side in level for name in side]
    return Wide(names, mid if is_relative else None)


def may_hold_levels(sample: pa.Table) -> bool:
    """Whether --level-columns could make books: of two lists, or of two prices and two sizes."""
    if sum(map(holds_lists, sample.columns)) >= 2:
        return True
    names = [name for name in sample.column_names[:100] if is_numeric(sample[name])]
    values = column_values(sample.slice(0, 50), names).T
    is_above = (values[:, None] > values) & (values[:, None] < 2 * values)
    is_bars = {"open", "high", "low", "close"} <= set(map(str.lower, names))
    return len(names) >= 4 and not is_bars and bool((is_above.mean(axis=2) > 0.9).any())


def by_values(sample: pa.Table) -> Wide | None:
    """For columns with no names: the arrangement that makes books of them, if just one does."""
    names = [name for name in sample.column_names if is_numeric(sample[name])]
    values = column_values(sample.slice(0, 200), names)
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
    """Every usual order of 4 × `depth` columns, each as the places that our columns have in it."""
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


def column_values(table: pa.Table, names: Sequence[str | None]) -> NDArray[np.float64]:
    """(rows, names) with NaN for an empty cell, and for a name that is None."""
    absent = pa.nulls(table.num_rows, pa.float64()) if None in names else None
    columns = [absent if name is None else numbers(table[name], name) for name in names]
    return matrix(pa.Table.from_arrays(columns, [""] * len(columns)))


def _side(
    slots: dict[Slot, str], side: int, fields: tuple[int, int], sample: pa.Table, file: File
) -> list[list[str]]:
    """The names of the price and the size of each level of one side, the best first."""
    own = [slot for slot in slots if slot.side == side and slot.field in fields]
    numbered = sorted({slot.level for slot in own if slot.level is not None})
    if numbered and numbered[-1] - numbered[0] >= _MOST_LEVELS:
        raise file.error(f"it has over {_MOST_LEVELS} levels")
    levels: list[int | None] = [*range(numbered[0], numbered[-1] + 1)] if numbered else [None]
    if numbered and _has_bare_best(slots, side, numbered[0], sample):
        levels.insert(0, None)
    elif numbered and numbered[0] > 1:
        levels.insert(0, 1)
    for level, field in product(levels, fields):
        if Slot(side, field, level) not in slots:
            what = f"{_SIDE_NAMES[side]} {'price' if field == fields[0] else 'size'}"
            what += "" if level is None else f" of level {level}"
            unused = set(sample.column_names) - set(slots.values())
            fits = [name for name in unused if is_numeric(sample[name]) and not is_timely(name)]
            advice = "; if one does, set --level-columns" if len(fits) >= 2 else ""
            # Quotes with no sizes at all are no books, and often lie beside the books.
            refusal = file.error if any(slot.field == SIZE for slot in slots) else file.no_books
            raise refusal(f"no column holds the {what}{advice}")
    return [[slots[Slot(side, field, level)] for field in fields] for level in levels]


def _has_bare_best(slots: dict[Slot, str], side: int, first: int, sample: pa.Table) -> bool:
    """Whether a column such as `bid` is a level of its own before `bid_1`, and no copy of it."""
    bare = slots.get(Slot(side, PRICE, None))
    numbered = slots.get(Slot(side, PRICE, first))
    if not (bare and numbered and Slot(side, SIZE, None) in slots and is_numeric(sample[bare])):
        return False
    prices = column_values(sample, [bare, numbered] if side == ASK else [numbered, bare])
    return bool(2 * np.sum(prices[:, 0] < prices[:, 1]) > len(prices))
