"""Tables whose levels lie in lists, or in text that spells lists."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.compiling import compiled
from replay.files.containers import cells
from replay.files.containers.cells import BadCell, is_text, text
from replay.files.containers.table import parse_literal
from replay.files.inference.columns import FIELD_WORDS, PRICE, SIZE, Slot, find, listed
from replay.market.books import BOOK_SIZE, new_levels
from replay.market.levels import ASK, BID, fill_side

# JSON, Python, NumPy, Postgres and ClickHouse differ only in brackets and commas.
_PUNCTUATION = r"""Decimal|np\.\w+|[\[\]{}(),;'"]"""
# What each byte is to a list of pairs.
_PART_OF_NUMBER, _BETWEEN, _OPENING, _CLOSING, _FOREIGN = range(5)
_BYTES = np.full(256, _PART_OF_NUMBER, np.uint8)
_BYTES[list(b", \t\r\n\"'")] = _BETWEEN
_BYTES[list(b"[(")] = _OPENING
_BYTES[list(b"])")] = _CLOSING
_BYTES[list(b"{}")] = _FOREIGN


class Side(NamedTuple):
    """The levels of one side of many rows, end to end."""

    ends: NDArray[np.int64]  # (rows,)
    prices: NDArray[np.float64]  # (levels,)
    sizes: NDArray[np.float64]  # (levels,)


@dataclass(frozen=True)
class Lists:
    """The Levels of a table that has each side of a book in one cell, or in two."""

    # For asks and for bids: one column of levels, or one of prices and one of sizes.
    columns: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [name for side in self.columns for name in side]

    def __str__(self) -> str:
        return f"levels from the lists in {listed(self.names)}"

    def books(self, table: pa.Table) -> NDArray[np.float64]:
        levels = new_levels(table.num_rows, BOOK_SIZE)
        for side, names in enumerate(self.columns):
            fill_side(levels, side, *_side(table, names))
        return levels

    def changes(self, table: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        asks, bids = (_side(table, names) for names in self.columns)
        changes = np.empty((len(asks.prices) + len(bids.prices), 3))
        bids_before = np.append(0, bids.ends[:-1])
        for side, own, others_before in ((ASK, asks, bids_before), (BID, bids, asks.ends)):
            shifts = np.repeat(others_before, np.diff(own.ends, prepend=0))
            places = np.arange(len(shifts)) + shifts
            changes[places, 0] = side
            changes[places, 1] = own.prices
            changes[places, 2] = own.sizes
        return asks.ends + bids.ends, changes


def find_lists(slots: dict[Slot, str]) -> Lists | None:
    """The levels that these columns of lists make, if both sides are among them."""
    wanted = [[Slot(side, field, None) for field in (PRICE, SIZE)] for side in (ASK, BID)]
    columns = [[slots[slot] for slot in side if slot in slots] for side in wanted]
    return Lists([list(dict.fromkeys(side)) for side in columns]) if all(columns) else None


def holds_lists(column: pa.ChunkedArray) -> bool:
    if is_text(column.type):
        return cells.any_cell_matches(column, r"^\s*[\[{(]", b"[", b"{", b"(")
    return bool(pa.types.is_nested(column.type))


def _side(table: pa.Table, names: Sequence[str]) -> Side:
    name = names[0]
    column = table[name].combine_chunks()
    if len(names) == 1 and is_text(column.type):
        return _written_pairs(column) or _written_levels(column, name)
    ends, levels = _flat(column, name)
    if len(names) == 2:
        prices = levels
        size_ends, sizes = _flat(table[names[1]].combine_chunks(), names[1])
        if (unequal := ends != size_ends).any():
            raise BadCell(int(unequal.argmax()), f"`{name}` and `{names[1]}` differ in length")
    elif not len(levels):
        prices = sizes = pa.array([], pa.float64())
    elif pa.types.is_struct(levels.type):
        keys = _keys(tuple(field.name for field in levels.type), name)
        prices, sizes = (pc.struct_field(levels, [key]) for key in keys)
    elif levels.type == pa.list_(pa.float64()) and (np.diff(levels.offsets) == 2).all():
        return Side(ends, *levels.flatten().to_numpy(zero_copy_only=False).reshape(-1, 2).T)
    else:
        level_ends, items = _flat(levels, name)
        lengths = np.diff(level_ends, prepend=0)
        if (lengths < 2).any():
            row = np.searchsorted(ends, (lengths < 2).argmax(), "right")
            raise BadCell(int(row), f"a level in `{name}` is not a price and a size")
        prices, sizes = (items.take(level_ends - lengths + at) for at in (PRICE, SIZE))
    return Side(ends, _floats(prices, ends, name), _floats(sizes, ends, names[-1]))


def _flat(column: pa.Array, name: str) -> tuple[NDArray[np.int64], pa.Array]:
    """Where each row's list ends, and the items."""
    if is_text(column.type):
        spaced = pc.replace_substring_regex(text(column), _PUNCTUATION, " ")
        words = pc.utf8_trim_whitespace(spaced)
        column = pc.utf8_split_whitespace(pc.if_else(pc.equal(words, ""), None, words))
    elif pa.types.is_map(column.type):
        pair = pa.struct([("key", column.type.key_type), ("value", column.type.item_type)])
        column = column.cast(pa.list_(pair))
    elif not hasattr(column.type, "value_type"):
        raise BadCell(0, f"`{name}` holds {column.type}, not lists of levels")
    lengths = pc.fill_null(pc.list_value_length(column), 0).to_numpy()
    return lengths.cumsum(dtype=np.int64), pc.list_flatten(column)


def _floats(items: pa.Array, ends: NDArray[np.int64], name: str) -> Any:
    try:
        return cells.numbers(items, name).to_numpy(zero_copy_only=False)
    except BadCell as bad:
        raise BadCell(int(np.searchsorted(ends, bad.row, "right")), bad.cause) from None


@cache
def _keys(keys: tuple[str, ...], name: str) -> tuple[str, str]:
    price = find(keys, [*FIELD_WORDS[PRICE], "key|0|field0|f0"])
    size = find(keys, [*FIELD_WORDS[SIZE], "value|1|field1|f1"])
    if price is None or size is None:
        shown = ", ".join(keys)[:80]
        raise BadCell(0, f"the levels in `{name}` have {shown}, not a price and a size")
    return price, size


def _written_pairs(column: pa.Array) -> Side | None:
    """The commonest text, such as `[[100.5, 3], ["100.25", "7", 2]]`, with no Python for a cell."""
    written = pc.fill_null(column.cast(pa.large_string()), "")
    offsets = np.frombuffer(written.buffers()[1], np.int64)[written.offset :][: len(written) + 1]
    data = np.frombuffer(written.buffers()[2] or b"", np.uint8)
    digits = np.empty(len(data), np.uint8)
    bounds = np.empty(len(data) // 2 + 2, np.int64)
    ends = np.empty(len(written), np.int64)
    if (count := _split_pairs(data, offsets, digits, bounds, ends)) >= 0:
        items = pa.LargeStringArray.from_buffers(count, pa.py_buffer(bounds), pa.py_buffer(digits))
        with suppress(pa.ArrowInvalid):
            return Side(ends, *items.cast(pa.float64()).to_numpy().reshape(-1, 2).T)
    return None


@compiled(nogil=True)
def _split_pairs(data: Any, offsets: Any, digits: Any, bounds: Any, ends: Any) -> int:
    """Copy the first two items of each inner list to `digits`, and count them.

    Item i lies between `bounds[i]` and `bounds[i + 1]`. Returns -1 for text of any other form.
    """
    count = filled = bounds[0] = depth = items = 0
    for cell in range(len(ends)):
        for byte in data[offsets[cell] : offsets[cell + 1]]:
            meaning = _BYTES[byte]
            if meaning == _PART_OF_NUMBER and depth == 2:
                digits[filled] = byte
                filled += items < 2
                continue
            if filled > bounds[count]:  # an item has ended
                items += 1
                count += 1
                bounds[count] = filled
            if meaning == _OPENING and depth < 2:
                depth += 1
                items = 0
            elif meaning == _CLOSING and (depth == 1 or (depth == 2 and items == 2)):
                depth -= 1
            elif meaning != _BETWEEN:
                return -1
        if depth:
            return -1
        ends[cell] = count // 2
    return count


def _written_levels(column: pa.Array, name: str) -> Side:
    """Any other text: objects, maps of price to size, or what Python and NumPy print."""
    pairs: list[tuple[float, float]] = []
    ends: list[int] = []
    try:
        for cell in pc.fill_null(text(column), "[]").to_pylist():
            levels = parse_literal(cell) or []
            levels = list(levels.items()) if isinstance(levels, dict) else levels
            if any(isinstance(level, str) for level in levels):
                raise ValueError
            has_keys = levels and isinstance(levels[0], dict)
            price, size = _keys(tuple(levels[0]), name) if has_keys else (PRICE, SIZE)
            pairs += [(_number(level[price]), _number(level[size])) for level in levels]
            ends.append(len(pairs))
    except (ValueError, TypeError, LookupError, OverflowError):
        raise cells.bad_cell(column, len(ends), name, "a list of prices and sizes") from None
    return Side(np.array(ends, np.int64), *np.array(pairs).reshape(-1, 2).T)


def _number(value: Any) -> float:
    return np.nan if value is None else float(value)
