"""How a table lays its books out."""

from collections.abc import Sequence
from typing import Protocol

import pyarrow as pa

from replay.files.file import File, NotBooks
from replay.files.inference import wide
from replay.files.inference.changes import with_changes
from replay.files.inference.columns import (
    find,
    is_level_column,
    leaf,
    letters,
    level_columns,
    listed,
)
from replay.files.inference.databento import find_databento, is_databento
from replay.files.inference.lists import find_lists, holds_lists
from replay.files.inference.long import find_long
from replay.files.inference.message_kinds import FLAG_NAME, Flags, find_flags
from replay.files.inference.trades import find_trades, with_any_trades
from replay.files.options import ReadOptions
from replay.market.book_table import optional_columns
from replay.market.books import COLUMNS, Books
from replay.market.messages import TRADE, WHOLE


class Shape(Protocol):
    """The columns that hold a table's levels or trades, and the way to read them."""

    @property
    def numeric(self) -> Sequence[str]: ...

    @property
    def other(self) -> Sequence[str]: ...

    def read(self, table: pa.Table, rows: Books) -> Books:
        """`rows`, which have only their symbols and times, with what these columns hold."""


def find_shape(sample: pa.Table, file: File, options: ReadOptions) -> tuple[Shape, Flags]:
    """The shape that a table's first rows show, and the columns that flag and number them."""
    names = sample.column_names
    if is_book_table(sample.schema) and not options.level_columns:
        ours = wide.Wide(COLUMNS, priced=optional_columns(sample.select([]))["priced"])
        return with_any_trades(ours, sample, is_ours="side" in names), Flags()
    _refuse_known(sample, file, options)
    patterns = options.level_columns
    sided = names if patterns else list(filter(is_level_column, names))
    flags = find_flags(sample, [name for name in names if name not in sided or patterns])
    # Lists hold all the levels, and so win over columns such as `best_bid`.
    in_lists = [name for name in sided if holds_lists(sample[name])]
    slots = level_columns(names if patterns else in_lists, file, patterns)
    if lists := find_lists({slot: name for slot, name in slots.items() if name in in_lists}):
        return with_changes(lists, flags, sample, file, options.layout), flags
    slots = level_columns([name for name in sided if name not in in_lists], file, patterns)
    if is_databento(names) and (shape := find_databento(slots, sample, file)):
        return shape, Flags()
    may_be_trades = len(slots) < 4 and set(flags.kinds(sample).tolist()) <= {WHOLE, TRADE}
    if may_be_trades and (trades := find_trades(sample, file, options.layout)):
        return trades, Flags()
    if long := find_long(slots, flags, sample, file, options.layout):
        return long, long.flags
    if levels := wide.by_names(slots, sample, file) or (None if slots else wide.by_values(sample)):
        changes = with_changes(levels, flags, sample, file, options.layout)
        return with_any_trades(levels, sample, False) if changes is levels else changes, flags
    if "\ufffd" in "".join(names):
        raise file.error("its header is not UTF-8 text; set --encoding, such as gbk or cp1252")
    advice = "set --level-columns"
    if any(holds_lists(sample[name]) for name in names):
        advice = f"if it is a capture, its exchange is not supported; otherwise {advice}"
    raise NotBooks(f"{file}: found no bids and asks among {listed(names)}; {advice}")


def is_book_table(schema: pa.Schema) -> bool:
    """Whether this is our own table, as `convert` and the store write it."""
    own = {"symbol", "ts", *COLUMNS}
    return own <= set(schema.names) and pa.types.is_timestamp(schema.field("ts").type)


def changes_the_books(name: str) -> bool:
    """Whether a column of this name could not be left out without harm."""
    return (
        is_level_column(name) or name == "changes" or bool(FLAG_NAME.fullmatch(letters(leaf(name))))
    )


def _refuse_known(sample: pa.Table, file: File, options: ReadOptions) -> None:
    """Layouts for which the usual advice would give wrong books."""
    names = sample.column_names
    yes = find(names, ["yes(prices|dollars|bids|levels)?"])
    no = find(names, ["no(prices|dollars|bids|levels)?"])
    if yes and no and holds_lists(sample[yes]) and not options.level_columns:
        raise file.error(
            f"`{yes}` and `{no}` are both bids, as Kalshi gives them; save `{no}` as asks, at the "
            "contract's payout less each price"
        )
    is_packed = any(map(pa.types.is_fixed_size_binary, sample.schema.types))
    if is_packed and {"ts_init", "ts_event"} & set(names):
        raise file.error(
            "it is from NautilusTrader's catalog, which packs its numbers as bytes; export the "
            "quotes with their prices and sizes as decimals"
        )
