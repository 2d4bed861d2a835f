"""Databento's records, as DBN or as any export of it: books by price, single orders, trades."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import distinct_words, floats, is_text, numbers, text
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

_Change = tuple[int, float, float]  # side, price and the level's new size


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

    def read(self, table: pa.Table, rows: Books) -> Books:
        """A row for each record, with its flags as `origin`."""
        assert self.trades
        actions = coded(table, self.action, _ACTIONS, "one of Databento's actions")
        flags = _flags(table, self.record_flags) | (0 if self.has_last else F_LAST)
        trade = self.trades.values_at(table, actions == _TRADE)
        levels = self.levels.books(table) if self.levels else actions[:, None]
        return replace(rows, levels=levels, origin=flags, trade=trade)

    def grouped(self, batches: Iterator[Books], file: File, reading: Reading) -> Iterator[Books]:
        for records, flags in _with_flags(batches, reading):
            if self.book_is_before:
                parted = after_trades(records[np.arange(len(records))[::-1]])
                yield parted[np.arange(len(parted))[::-1]]
            else:
                yield after_trades(records, flags & F_LAST != 0)


@dataclass(frozen=True, kw_only=True)
class ByOrder(ByPrice):
    """MBO, whose records of single orders become the changes of levels."""

    order: str

    @property
    def names(self) -> list[str]:
        return [self.order, *super().names]

    def __str__(self) -> str:
        return f"books from Databento's single orders; {self.trades}"

    def read(self, table: pa.Table, rows: Books) -> Books:
        """Records with action, side, price and size as `levels`, and the order as `seq`."""
        assert self.trades and self.trades.side
        records = super().read(table, rows)
        price, size = (floats(table, name) for name in self.trades.numeric)
        sides = coded(table, self.trades.side, _SIDES, "A, B or N")
        levels = np.column_stack([records.levels, sides, price / self.trades.price_scale, size])
        words, ids = distinct_words(table[self.order])
        return replace(records, levels=levels, seq=np.array(list(map(hash, words)), np.int64)[ids])

    def grouped(self, batches: Iterator[Books], file: File, reading: Reading) -> Iterator[Books]:
        """A message at the end of each event, and one for each trade."""
        books: dict[str, _Orders] = defaultdict(_Orders)
        unknown = 0
        for number, (records, flags) in enumerate(_with_flags(batches, reading)):
            messages = _events(records, flags, books)
            unknown = sum(book.unknown_cancels for book in books.values())
            cancels = np.count_nonzero(records.levels[:, 0] == _CANCEL)
            if not number and unknown > 10 + cancels / 100 and reading.options.check_market:
                raise file.error(
                    f"it cancels {unknown:,} orders that it never added, so its books lack levels; "
                    "download it from midnight UTC, where a snapshot opens it. To read it as it "
                    "is, set --no-check-market"
                )
            yield messages
        reading.count(_UNKNOWN_ORDERS, unknown)


@dataclass(slots=True)
class _Orders:
    """One instrument's resting orders, and how the event under way has changed its levels."""

    orders: dict[int, tuple[int, float, float]] = field(default_factory=dict)  # side, price, size
    sizes: dict[tuple[int, float], float] = field(default_factory=dict)  # by side and price
    changes: list[_Change] = field(default_factory=list)
    cleared: bool = True
    unknown_cancels: int = 0

    def apply(self, action: int, order: int, side: int, price: float, size: float) -> None:
        if action == _CLEAR:
            self.orders.clear()
            self.sizes.clear()
            self.changes.clear()
            self.cleared = True
            return
        resting = self.orders.pop(order, None)
        if resting:
            self._resize(resting[0], resting[1], -resting[2])
        if action == _CANCEL:
            if resting is None:
                self.unknown_cancels += 1
                return
            side, price, before = resting
            size = before - size
        if size > 0 and side != _NO_SIDE and price < _UNDEFINED_PRICE:
            self.orders[order] = (side, price, size)
            self._resize(side, price, size)

    def _resize(self, side: int, price: float, more: float) -> None:
        size = self.sizes.pop((side, price), 0.0) + more
        if size > 0:
            self.sizes[side, price] = size
        self.changes.append((side, price, max(size, 0.0)))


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
    """Without the books whose ten levels are those of the symbol's book before."""
    last: dict[str, np.uint64] = {}
    for books in filter(len, batches):
        sums = checksums(books)
        kept = books.is_trade
        for symbol, all_rows in rows_by_symbol(books):
            if len(rows := all_rows[~kept[all_rows]]):
                kept[rows] = np.diff(sums[rows], prepend=last.get(symbol, np.uint64(0))) != 0
                last[symbol] = sums[rows[-1]]
        yield books[kept]


def _with_flags(
    batches: Iterable[Books], reading: Reading
) -> Iterator[tuple[Books, NDArray[np.int64]]]:
    for records in batches:
        assert records.origin is not None
        reading.count(_BAD_BOOKS, int(np.count_nonzero(records.origin & F_MAYBE_BAD_BOOK)))
        yield replace(records, origin=None), records.origin


def _events(records: Books, flags: NDArray[np.int64], books: dict[str, _Orders]) -> Messages:
    assert records.seq is not None
    of_symbol = [books[symbol] for symbol in records.symbols]
    rows: list[tuple[int, int, int]] = []  # the record, the kind of message, the end of its changes
    changes: list[_Change] = []
    actions, sides = records.levels[:, :2].astype(np.int64).T
    orders = np.where(flags & F_TOB, sides, records.seq)  # such a record replaces its side
    columns = (records.symbol_id, actions, orders, sides, *records.levels[:, 2:].T, flags & F_LAST)
    each = zip(*(column.tolist() for column in columns), strict=True)
    for row, (symbol_id, action, order, side, price, size, is_last) in enumerate(each):
        book = of_symbol[symbol_id]
        if action <= _CLEAR:
            book.apply(action, order, side, price, size)
        elif action == _TRADE:
            rows.append((row, TRADE, len(changes)))
        if is_last and book.changes:
            changes += book.changes
            rows.append((row, SNAPSHOT if book.cleared else UPDATE, len(changes)))
            book.changes = []
            book.cleared = False
    record, kinds, ends = np.array(rows, np.int64).reshape(-1, 3).T
    taken = replace(records[record], seq=None)
    if taken.trade is not None:
        taken.trade[kinds != TRADE] = np.nan
    return Messages.of(taken, kinds, ends, np.array(changes, np.float64).reshape(-1, 3))


def _flags(table: pa.Table, name: str) -> NDArray[np.int64]:
    return np.nan_to_num(floats(table, name)).astype(np.int64)


def _price_scale(prices: pa.ChunkedArray) -> float:
    """Unless asked otherwise, Databento writes prices as whole numbers of 1e-9."""
    is_whole = pa.types.is_integer(prices.type)
    if is_text(prices.type):
        is_whole = pc.all(pc.match_substring_regex(text(prices), r"^-?\d+$")).as_py()
    largest = pc.max(pc.abs(numbers(prices, ""))).as_py() if is_whole else None
    return 1e9 if (largest or 0) >= 1e6 else 1.0
