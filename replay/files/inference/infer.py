"""From a table's first rows to its layout: first the levels, then the symbol and the time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from replay.files.containers.cells import BadCell, blank
from replay.files.containers.table import TableFile
from replay.files.file import File
from replay.files.inference import columns, wide
from replay.files.inference.clock import find_clock
from replay.files.inference.columns import SYMBOL, VENUE, find, is_level_column, letters, listed
from replay.files.inference.databento import find_databento, is_consolidated, is_databento
from replay.files.inference.diffs import settled_flags
from replay.files.inference.layout import LabelColumns, Layout
from replay.files.inference.lists import find_lists, holds_lists
from replay.files.inference.long import Long, find_long
from replay.files.inference.message_kinds import FLAG_NAME, find_flags
from replay.files.inference.separation import separators_in
from replay.files.inference.shape import Shape
from replay.files.inference.trades import find_trades, trade_columns
from replay.files.options import ReadOptions
from replay.market.book_table import optional_columns
from replay.market.books import COLUMNS
from replay.market.messages import TRADE, WHOLE

# Headings by which Tardis and OKX are known.
_VENDORS = ({"exchange", "localtimestamp"}, {"instid", "action", "ts"})


def infer(table: TableFile, options: ReadOptions) -> Layout:
    """A table's layout, from its first rows. The order of the rows is left to TableReader."""
    sample = table.sample
    names = sample.column_names
    is_ours = is_book_table(sample.schema) and not options.level_columns
    priced = optional_columns(sample.select([]))["priced"]
    levels = wide.Wide(COLUMNS, priced=priced)
    shape = Shape(levels) if is_ours else _find_shape(sample, table.file, options)
    layout = find_stamps(table, shape, options)
    is_vendors = is_databento(names) or any(map(set(map(letters, names)).issuperset, _VENDORS))
    layout = replace(layout, priced=priced, is_vendors=is_vendors).with_own_columns(sample)
    if not shape.levels or is_databento(names):
        return layout
    if not (is_ours or options.symbol_column):
        details = tuple(separators_in(table, layout))
        layout = replace(layout, labels=replace(layout.labels, details=details))
    if not is_ours:
        flags = settled_flags(shape, layout.unnamed(sample), table, options.layout)
        layout = replace(layout, shape=replace(shape, flags=flags))
    return _with_trades(layout, sample, is_ours)


def find_stamps(
    table: TableFile, shape: Shape, options: ReadOptions, taken: Sequence[str] = ()
) -> Layout:
    """A layout with this shape, and the symbol and time that the other columns give."""
    sample = table.sample
    used = {*shape.names, *taken}
    rest = [name for name in sample.column_names if name not in used]
    if options.symbol_column:
        named = columns.named_columns(options.symbol_column, sample, table.file, "--symbol-column")
        labels = LabelColumns(tuple(named))
    else:
        flat = [name for name in rest if not pa.types.is_nested(sample[name].type)]
        filled = [name for name in flat if not blank(sample[name]).all()]
        venue = None if is_consolidated(sample.column_names) else find(filled, VENUE)
        labels = LabelColumns(tuple(filter(None, [find(filled, SYMBOL)])), venue)
    rest = [name for name in rest if name not in labels.names]
    clock = find_clock(table, rest, options)
    return Layout(clock, labels, shape, spare=[name for name in rest if name not in clock.names])


def is_book_table(schema: pa.Schema) -> bool:
    """Whether this is our own table, as `convert` and the store write it."""
    own = {"symbol", "ts", *COLUMNS}
    return own <= set(schema.names) and pa.types.is_timestamp(schema.field("ts").type)


def changes_the_books(name: str) -> bool:
    """Whether a column of this name could not be left out without harm."""
    is_flag = FLAG_NAME.fullmatch(letters(columns.leaf(name)))
    return is_level_column(name) or name == "changes" or bool(is_flag)


def _find_shape(sample: pa.Table, file: File, options: ReadOptions) -> Shape:
    """The columns of the levels or the trades, with the flags that the table seems to have."""
    _refuse_known(sample, file, options)
    names = sample.column_names
    patterns = options.level_columns
    sided = names if patterns else list(filter(is_level_column, names))
    flags = find_flags(sample, [name for name in names if patterns or not is_level_column(name)])
    # Lists hold all the levels, and so win over columns such as `best_bid`.
    in_lists = [name for name in sided if holds_lists(sample[name])]
    slots = columns.level_columns(names if patterns else in_lists, file, patterns)
    if lists := find_lists({slot: name for slot, name in slots.items() if name in in_lists}):
        return Shape(lists, flags=flags)
    slots = columns.level_columns([name for name in sided if name not in in_lists], file, patterns)
    if is_databento(names) and (shape := find_databento(slots, sample, file)):
        return shape
    may_be_trades = len(slots) < 4 and set(flags.kinds(sample).tolist()) <= {WHOLE, TRADE}
    if may_be_trades and (trades := find_trades(sample, file, options.layout)):
        return Shape(None, trades)
    if long := find_long(slots, flags, sample, file, options.layout):
        return long
    if levels := wide.by_names(slots, sample, file) or (None if slots else wide.by_values(sample)):
        return Shape(levels, flags=flags)
    if "\ufffd" in "".join(names):
        raise file.error("its header is not UTF-8 text; set --encoding, such as gbk or cp1252")
    cause = f"found no bids and asks among {listed(names)}"
    if wide.may_hold_levels(sample):
        cause += "; if they are there under other names, set --level-columns"
    raise file.no_books(cause)


def _with_trades(layout: Layout, sample: pa.Table, is_ours: bool) -> Layout:
    """The layout of a table of books, with the columns of the trades among them if it has any."""
    if isinstance(layout.shape, Long):
        return layout
    shape = replace(layout.shape, trades=trade_columns(sample, layout.spare))
    with suppress(BadCell):  # the columns only look like a trade's
        is_sure = shape.flags.columns or (is_ours and "side" in layout.spare)
        if is_sure or (shape.trades and shape.read(sample, layout.unnamed(sample)).is_trade.any()):
            return replace(layout, shape=shape)
    return layout


def _refuse_known(sample: pa.Table, file: File, options: ReadOptions) -> None:
    """Refuse the tables for which the usual advice, --level-columns, would give wrong books."""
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
