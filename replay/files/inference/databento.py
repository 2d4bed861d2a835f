"""Databento's records, as DBN or as any export of it: books by price, single orders, trades."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.files.containers.cells import floats, is_text, numbers, text
from replay.files.file import File
from replay.files.inference.columns import Slot, leaf
from replay.files.inference.message_kinds import coded
from replay.files.inference.shape import Shape
from replay.files.inference.trades import TradeColumns, after_trades
from replay.files.inference.wide import by_names
from replay.files.overlap import checksums
from replay.files.read_state import Reading
from replay.files.series import rows_by_symbol
from replay.market.books import Books
from replay.market.levels import ASK, BID
from replay.market.messages import SNAPSHOT, TRADE, UPDATE, Messages

F_LAST = 128  # the last record of an event; only there is the book consistent
F_TOB = 64  # the record is a whole side, of a venue that gives only its best level
F_MAYBE_BAD_BOOK = 4
_ADD, _CANCEL, _MODIFY, _CLEAR, _TRADE, _NO_CHANGE = range(6)
_ACTIONS = dict(enumerate([["a"], ["c"], ["m"], ["r"], ["t"], ["f|n"]]))
_NO_SIDE = 2
_SIDES = {ASK: ["a"], BID: ["b"], _NO_SIDE: ["n|"]}
_UNDEFINED_PRICE = 9e9  # the greatest int64, in units of 1e-9, is just above this
_UNKNOWN_ORDERS = "passed over {} cancels of orders that were placed before their file begins"
_BAD_BOOKS = "Databento flags {} records as F_MAYBE_BAD_BOOK: its feed had a gap before them"


@dataclass(frozen=True, kw_only=True)
class ByPrice(Shape):
    """MBP-1, MBP-10 and TBBO: a book at the end of each event, and the trades."""

    action: str
    record_flags: str
    has_last: bool  # without F_LAST, every record ends its event
    book_is_before: bool = False  # in TBBO, a trade comes with the book that it met

    @property
    def names(self) -> list[str]:
        return [self.action, self.record_flags, *super().names]

    @property
    def numeric(self) -> list[str]:
        return [self.record_flags, *super().numeric]

    def reader(self, file: File, reading: Reading) -> Callable[[pa.Table, Books], Books]:
        return partial(self._books, reading)

    def _books(self, reading: Reading, table: pa.Table, rows: Books) -> Books:
        assert self.levels
        _, flags, rows.trade = self._records(table, reading)
        rows.levels = self.levels.books(table)
        if not self.book_is_before:
            return after_trades(rows, flags & F_LAST != 0)
        parted = after_trades(rows[np.arange(len(rows))[::-1]])
        return parted[np.arange(len(parted))[::-1]]

    def _records(self, table: pa.Table, reading: Reading) -> tuple[Any, Any, Any]:
        """Each record's action, its flags, and its trade as `Books.trade` holds it."""
        assert self.trades
        actions = coded(table, self.action, _ACTIONS, "one of Databento's actions")
        flags = _flags(table, self.record_flags) | (0 if self.has_last else F_LAST)
        reading.count(_BAD_BOOKS, int(np.count_nonzero(flags & F_MAYBE_BAD_BOOK)))
        return actions, flags, self.trades.values_at(table, actions == _TRADE)


@dataclass(frozen=True, kw_only=True)
class ByOrder(ByPrice):
    """MBO, whose records of single orders become the changes of levels."""

    order: str

    @property
    def names(self) -> list[str]:
        return [self.order, *super().names]

    def __str__(self) -> str:
        return f"books from Databento's single orders; {self.trades}"

    def reader(self, file: File, reading: Reading) -> Callable[[pa.Table, Books], Books]:
        return partial(self._messages, file, reading, defaultdict(_Orders))

    def _messages(
        self,
        file: File,
        reading: Reading,
        books: "dict[str, _Orders]",
        table: pa.Table,
        rows: Books,
    ) -> Messages:
        """A message at the end of each event, and one for each trade."""
        assert self.trades and self.trades.side
        is_first_chunk = not books
        actions, flags, rows.trade = self._records(table, reading)
        sides = coded(table, self.trades.side, _SIDES, "A, B or N")
        price, size = (floats(table, name) for name in self.trades.numeric)
        ids = table[self.order].cast(pa.string()).to_numpy()
        orders = np.where(flags & F_TOB, sides, ids)  # such a record replaces its side
        records = (actions, orders, sides, price / self.trades.price_scale, size, flags & F_LAST)
        messages, unknown = _events(rows, records, books)
        reading.count(_UNKNOWN_ORDERS, unknown)
        is_incomplete = is_first_chunk and unknown > 10 + np.sum(actions == _CANCEL) / 100
        if is_incomplete and reading.options.check_market:
            raise file.error(
                f"it cancels {unknown:,} orders that it never added, so its books lack levels; "
                "download it from midnight UTC, where a snapshot opens it. To read it as it is, "
                "set --no-check-market"
            )
        return messages


class _Orders:
    """One instrument's resting orders, and how the event under way has changed its levels."""

    def __init__(self) -> None:
        self.resting: dict[str, tuple[int, float, float]] = {}  # side, price and size, by id
        self.sizes: list[dict[float, float]] = [{}, {}]  # of each side's levels, by price
        self.changes: list[float] = []  # side, price and new size, level after level
        self.is_snapshot = True  # whether those changes start from an empty book

    def apply(self, action: int, order: str, side: int, price: float, size: float) -> None:
        """Add, cancel or modify an order. A cancel gives the size that goes."""
        if resting := self.resting.pop(order, None):
            self._resize(resting[0], resting[1], -resting[2])
        if resting and action == _CANCEL:
            side, price, before = resting
            size = before - size
        if size > 0 and side != _NO_SIDE and price < _UNDEFINED_PRICE:
            self.resting[order] = (side, price, size)
            self._resize(side, price, size)

    def _resize(self, side: int, price: float, more: float) -> None:
        sizes = self.sizes[side]
        size = sizes[price] = sizes.get(price, 0.0) + more
        if size <= 0:
            del sizes[price]
            size = 0.0
        self.changes += (side, price, size)


def is_databento(names: Sequence[str]) -> bool:
    return {"ts_event", "rtype"} <= {leaf(name).lower() for name in names}


def is_consolidated(names: Sequence[str]) -> bool:
    """Whether the books are of all venues, so that `publisher_id` only says where a trade was."""
    return is_databento(names) and any("bid_pb" in name.lower() for name in names)


def find_databento(slots: dict[Slot, str], sample: pa.Table, file: File) -> Shape | None:
    """The shape of Databento's records, given the columns of their levels if they have any."""
    levels = by_names(slots, sample, file)
    names = {name.lower(): name for name in sample.column_names}
    prices = levels.columns[2] if levels else names.get("price")
    if not prices:
        return None
    scale = _price_scale(sample[prices])
    levels = replace(levels, price_scale=scale) if levels else None
    if not names.keys() >= {"action", "side", "price", "size", "flags"}:
        return Shape(levels) if levels else None
    trades = TradeColumns(names["price"], names["size"], names["side"], price_scale=scale)
    flags = _flags(sample, names["flags"])
    known: dict[str, Any] = {"action": names["action"], "record_flags": names["flags"]}
    if levels:
        only_trades = (coded(sample, names["action"], _ACTIONS) == _TRADE).all()
        is_tbbo = bool(only_trades and len(levels.columns) == 4)
        has_last = bool((flags & F_LAST).any())
        return ByPrice(levels, trades, **known, has_last=has_last, book_is_before=is_tbbo)
    if "order_id" not in names:
        return Shape(None, trades)
    # A file of orders may open with a snapshot that is longer than the sample, so any flag counts.
    return ByOrder(None, trades, **known, has_last=bool(flags.any()), order=names["order_id"])


def changed_only(batches: Iterable[Books]) -> Iterator[Books]:
    """Drop each book whose ten levels are those of its symbol's book before."""
    last: dict[str, np.uint64] = {}
    for books in filter(len, batches):
        sums = checksums(books)
        kept = books.is_trade
        for symbol, all_rows in rows_by_symbol(books):
            if len(rows := all_rows[~kept[all_rows]]):
                kept[rows] = np.diff(sums[rows], prepend=last.get(symbol, np.uint64(0))) != 0
                last[symbol] = sums[rows[-1]]
        yield books[kept]


def _events(rows: Books, records: Sequence[Any], books: dict[str, _Orders]) -> tuple[Messages, int]:
    """Apply the columns of some records. Also counts the cancels of orders that are not known."""
    events: list[int] = []  # the row, the kind and the end of the changes, message after message
    changes: list[float] = []
    unknown = 0
    each = zip(*(column.tolist() for column in (rows.symbol_id, *records)), strict=True)
    for row, (symbol_id, action, order, side, price, size, is_last) in enumerate(each):
        book = books[rows.symbols[symbol_id]]
        if action == _CANCEL and order not in book.resting:
            unknown += 1
        elif action < _CLEAR:
            book.apply(action, order, side, price, size)
        elif action == _CLEAR:
            book = books[rows.symbols[symbol_id]] = _Orders()
        elif action == _TRADE:
            events += (row, TRADE, len(changes) // 3)
        if is_last and book.changes:
            changes += book.changes
            events += (row, SNAPSHOT if book.is_snapshot else UPDATE, len(changes) // 3)
            book.changes.clear()
            book.is_snapshot = False
    at, kinds, ends = np.array(events, np.int64).reshape(-1, 3).T
    taken = rows[at]
    if taken.trade is not None:
        taken.trade[kinds != TRADE] = np.nan
    return Messages.of(taken, kinds, ends, np.array(changes, np.float64).reshape(-1, 3)), unknown


def _flags(table: pa.Table, name: str) -> Any:
    return np.nan_to_num(floats(table, name)).astype(np.int64)


def _price_scale(prices: pa.ChunkedArray) -> float:
    """What the prices must be divided by. By default Databento writes whole numbers of 1e-9."""
    is_whole = pa.types.is_integer(prices.type)
    if is_text(prices.type):
        is_whole = pc.all(pc.match_substring_regex(text(prices), r"^-?\d+$")).as_py()
    largest = pc.max(pc.abs(numbers(prices, ""))).as_py() if is_whole else None
    return 1e9 if (largest or 0) >= 1e6 else 1.0
