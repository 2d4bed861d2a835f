"""Tables with one row for each book, whose levels lie in lists, or in text that spells lists."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.inference.cells import (
    BadCell,
    bad_cell,
    first_true,
    is_text,
    letters,
    numbers,
    text,
)
from replay.files.inference.columns import FIELDS, PRICE, SIZE, Slot, find
from replay.market.book_table import new_levels
from replay.market.levels import ASK, BID, WIDTH, fill_side, unpack_books
from replay.wire.events import Level, packer

_Side = tuple[
    NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]
]  # each row's end, then prices and sizes
_WRAPPER = re.compile(r"(?:Decimal|np\.\w+|array)\(([^()]*?)(?:,\s*dtype=[^()]*)?\)")
_NO_COMMA = re.compile(r"(?<=[\d.\]}])\s+(?=[-\d\[{])")  # as NumPy prints
_AS_JSON = str.maketrans("'()", '"[]')
_decode_pairs = msgspec.json.Decoder(list[Level], strict=False).decode


@dataclass(frozen=True)
class Lists:
    sides: Sequence[
        Sequence[str]
    ]  # for asks and bids: one column of levels, or one of prices and one of sizes
    numeric: Sequence[str] = ()

    @property
    def other(self) -> list[str]:
        return [name for side in self.sides for name in side]

    def __str__(self) -> str:
        return "levels from the lists in " + ", ".join(f"`{name}`" for name in self.other)

    def levels(self, table: pa.Table) -> NDArray[np.float64]:
        out = new_levels(table.num_rows, WIDTH)
        if len(self.other) == 2 and all(is_text(table[name].type) for name in self.other):
            packed = bytearray()
            for book in zip(
                *(_written_levels(table[name], name) for name in self.other), strict=True
            ):
                packed += packer.encode(book)
            unpack_books(packed, out)
            return out
        for side, names in enumerate(self.sides):
            columns = [table[name].combine_chunks() for name in names]
            fill_side(
                out,
                side,
                *(_parallel(columns, names) if len(names) == 2 else _nested(columns[0], names[0])),
            )
        return out


def find_lists(slots: dict[Slot, str], sample: pa.Table) -> Lists | None:
    held = {
        slot: name
        for slot, name in slots.items()
        if slot.level is None and _holds_lists(sample[name])
    }
    sides = [
        [held[slot] for field in (PRICE, SIZE) if (slot := Slot(side, field, None)) in held]
        for side in (ASK, BID)
    ]
    return (
        Lists(sides) if Slot(ASK, PRICE, None) in held and Slot(BID, PRICE, None) in held else None
    )


def sign_of_changes(sample: pa.Table) -> str | None:
    """A column which shows that rows hold changed levels, not whole books."""
    for name in sample.column_names:
        word, kind = letters(name.rpartition(".")[2]), sample[name].type
        if word in ("firstupdateid", "pu") or name.rpartition(".")[2] == "U":
            return str(name)
        if re.fullmatch(
            "(update|event|msg|message)?type|action|e|issnapshot", word
        ) and not pa.types.is_nested(kind):
            changes = pc.match_substring_regex(
                text(sample[name]),
                "^(delta|diff|change|(depth|l2)?update|false)$",
                ignore_case=True,
            )
            if pc.any(changes).as_py():
                return str(name)
    return None


def _holds_lists(column: pa.ChunkedArray) -> bool:
    if is_text(column.type):
        return bool(pc.any(pc.match_substring_regex(text(column), r"^[\[{(]")).as_py())
    return bool(pa.types.is_nested(column.type))


def _flat(column: pa.Array, name: str) -> tuple[NDArray[np.int64], pa.Array]:
    """Where each row's list ends, and the items."""
    if is_text(
        column.type
    ):  # JSON, Python, NumPy, Postgres and ClickHouse all differ only in brackets and commas
        words = pc.utf8_trim_whitespace(
            pc.replace_substring_regex(text(column), r"""Decimal|np\.\w+|[\[\]{}(),;'"]""", " ")
        )
        column = pc.utf8_split_whitespace(pc.if_else(pc.equal(words, ""), None, words))
    elif pa.types.is_map(column.type):
        column = column.cast(
            pa.list_(pa.struct([("key", column.type.key_type), ("value", column.type.item_type)]))
        )
    elif not hasattr(column.type, "value_type"):
        raise BadCell(0, f"`{name}` holds {column.type}, not lists of levels; set --level-columns")
    return pc.fill_null(pc.list_value_length(column), 0).to_numpy().cumsum(
        dtype=np.int64
    ), pc.list_flatten(column)


def _floats(items: pa.Array, ends: NDArray[np.int64], name: str) -> Any:
    try:
        return numbers(items, name).to_numpy(zero_copy_only=False)
    except BadCell as bad:
        raise BadCell(int(np.searchsorted(ends, bad.row, "right")), bad.cause) from None


def _parallel(columns: Sequence[pa.Array], names: Sequence[str]) -> _Side:
    (ends, prices), (size_ends, sizes) = map(_flat, columns, names)
    if (ends != size_ends).any():
        raise BadCell(
            int((ends != size_ends).argmax()), f"`{names[0]}` and `{names[1]}` differ in length"
        )
    return ends, _floats(prices, ends, names[0]), _floats(sizes, ends, names[1])


def _nested(column: pa.Array, name: str) -> _Side:
    ends, levels = _flat(column, name)
    if not len(levels):
        return ends, np.empty(0), np.empty(0)
    if pa.types.is_struct(levels.type):
        keys = _keys(tuple(field.name for field in levels.type), name)
        prices, sizes = (pc.struct_field(levels, [key]) for key in keys)
    elif (pairs := _as_pairs(levels)) is not None:
        return ends, pairs[:, PRICE], pairs[:, SIZE]
    else:
        level_ends, items = _flat(levels, name)
        lengths = np.diff(level_ends, prepend=0)
        if (lengths < 2).any():
            row = np.searchsorted(ends, first_true(pa.array(lengths < 2)), "right")
            raise BadCell(int(row), f"a level in `{name}` is not a price and a size")
        prices, sizes = (items.take(level_ends - lengths + at) for at in (PRICE, SIZE))
    return ends, _floats(prices, ends, name), _floats(sizes, ends, name)


def _as_pairs(levels: pa.Array) -> NDArray[np.float64] | None:
    """A view of the commonest form, two floats for each level."""
    if (
        not (pa.types.is_list(levels.type) or pa.types.is_large_list(levels.type))
        or levels.null_count
    ):
        return None
    offsets = levels.offsets.to_numpy()
    if levels.type.value_type != pa.float64() or (offsets[1:] - offsets[:-1] != 2).any():
        return None
    pairs: NDArray[np.float64] = levels.flatten().to_numpy(zero_copy_only=False).reshape(-1, 2)
    return pairs


@cache
def _keys(keys: tuple[str, ...], name: str) -> tuple[str, str]:
    price = find(keys, [*FIELDS[PRICE], "key|0|field0|f0"])
    size = find(keys, [*FIELDS[SIZE], "value|1|field1|f1"])
    if price is None or size is None:
        raise BadCell(
            0, f"the levels in `{name}` have {', '.join(keys)[:80]}, not a price and a size"
        )
    return price, size


def _written_levels(column: pa.ChunkedArray, name: str) -> list[list[Level]]:
    cells = text(column)
    rows: list[list[Level]] = []
    try:
        for cell in pc.fill_null(cells, "[]").to_pylist():
            rows.append(_levels_in(cell, name))
    except (
        ValueError,
        TypeError,
        SyntaxError,
        LookupError,
        RecursionError,
        MemoryError,
        OverflowError,
    ):
        raise bad_cell(cells, len(rows), name, "a list of prices and sizes") from None
    return rows


def _levels_in(cell: str, name: str) -> list[Level]:
    try:
        return _decode_pairs(cell.translate(_AS_JSON) if "'" in cell or "(" in cell else cell)
    except msgspec.DecodeError:
        cell = _NO_COMMA.sub(",", _WRAPPER.sub(r"\1", cell))
    try:
        levels = msgspec.json.decode(cell.translate(_AS_JSON))
    except msgspec.DecodeError:
        levels = ast.literal_eval(cell)
    return [
        _level(level, name) for level in (levels.items() if isinstance(levels, dict) else levels)
    ]


def _level(level: Any, name: str) -> Level:
    if isinstance(level, str):
        raise ValueError
    price, size = _keys(tuple(level), name) if isinstance(level, dict) else (0, 1)
    return Level(float(level[price]), float(level[size]))
