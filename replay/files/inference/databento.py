"""Databento's records, as DBN or as any export of it: books by price, single orders, trades."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import distinct_words, floats, is_text, text
from replay.files.file import File
from replay.files.inference.columns import Slot, leaf
from replay.files.inference.message_kinds import coded
from replay.files.inference.trades import TradeRows, after_trades
from replay.files.inference.wide import Wide, by_names
from replay.files.overlap import checksums
from replay.files.read_state import Reading
from replay.files.series import rows_by_symbol
from replay.market.books import Books
from replay.market.levels import ASK, BID
from replay.market.messages import SNAPSHOT, TRADE, UPDATE, Messages

F_LAST = 128  # the last record of an event; only there is the book consistent
F_TOB = 64  # the record is a whole side, of a venue that gives only its best level
_ADD, _CANCEL, _MODIFY, _CLEAR, _TRADE, _NO_CHANGE = range(6)
_ACTIONS = {_ADD: "a", _CANCEL: "c", _MODIFY: "m", _CLEAR: "r", _TRADE: "t", _NO_CHANGE: "f|n"}
_NO_SIDE = 2
_UNDEFINED_PRICE = 9e9  # the greatest int64, in units of 1e-9, is just above this
_UNKNOWN_ORDERS = "passed over {} cancels of orders that were placed before their file begins"

_Change = tuple[int, float, float]  # side, price and the level's new size


@dataclass(frozen=True)
class ByPrice:
    """A Shape for MBP-1, MBP-10 and TBBO: a book at the end of each event, and the trades."""

    levels: Wide
    trades: TradeRows
    waits_for_last: bool
    book_is_before: bool  # in TBBO, a trade comes with the book that it met

    @property
    def numeric(self) -> list[str]:
        return [*self.levels.numeric, *self.trades.numeric, "flags"]

    @property
    def other(self) -> list[str]:
        return ["action", *self.trades.other]

    def __str__(self) -> str:
        return f"Databento's books of {len(self.levels.names) // 4} levels, with their trades"

    def read(self, table: pa.Table, rows: Books) -> Books:
        books = self.levels.read(table, rows)
        books.trade = self.trades.values_at(table, _actions(table) == _TRADE)
        if not self.book_is_before:
            return after_trades(books, _has_flag(table, F_LAST) if self.waits_for_last else None)
        backwards = np.arange(len(books))[::-1]
        parted = after_trades(books[backwards])
        return parted[np.arange(len(parted))[::-1]]


@dataclass(frozen=True)
class ByOrder:
    """A Shape for MBO, whose rows `group` turns into the changes of levels."""

    trades: TradeRows
    has_last: bool

    @property
    def numeric(self) -> list[str]:
        return [*self.trades.numeric, "flags"]

    @property
    def other(self) -> list[str]:
        return ["action", "order_id", *self.trades.other]

    def __str__(self) -> str:
        return "books from Databento's single orders, with their trades"

    def read(self, table: pa.Table, rows: Books) -> Books:
        """Rows with action, side, price, size and flags as `levels` and the order as `origin`."""
        actions = _actions(table)
        price, size = (floats(table, name) for name in self.trades.numeric)
        price = price / self.trades.price_scale
        sides = coded(table, "side", {ASK: ["a"], BID: ["b"], _NO_SIDE: ["n|"]}, "A, B or N")
        flags = np.nan_to_num(floats(table, "flags")) if self.has_last else F_LAST
        columns = np.broadcast_arrays(actions, sides, price, size, flags)
        words, ids = distinct_words(table["order_id"])
        orders = np.array(list(map(hash, words)), np.int64)[ids]
        trade = self.trades.values_at(table, actions == _TRADE)
        levels = np.stack(columns, axis=1, dtype=np.float64)
        return replace(rows, levels=levels, origin=orders, trade=trade)

    def group(self, batches: Iterable[Books], file: File, reading: Reading) -> Iterator[Books]:
        """A message at the end of each event, and one for each trade."""
        books: dict[str, _Orders] = defaultdict(_Orders)
        for number, records in enumerate(batches):
            messages = _events(records, books)
            unknown = sum(book.unknown_cancels for book in books.values())
            cancels = np.count_nonzero(records.levels[:, 0] == _CANCEL)
            if not number and unknown > 10 + cancels / 100 and reading.options.check_market:
                raise file.error(
                    f"it cancels {unknown:,} orders that it never added, so it likely begins "
                    "within a session and its books lack levels; download it from midnight UTC, "
                    "where a snapshot opens it. To read it as it is, set --no-check-market"
                )
            yield messages
        reading.count(_UNKNOWN_ORDERS, sum(book.unknown_cancels for book in books.values()))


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
    return {"ts_event", "rtype"} <= set(map(leaf, names))


def find_databento(
    slots: dict[Slot, str], sample: pa.Table, file: File
) -> Wide | ByPrice | ByOrder | TradeRows | None:
    """The shape of Databento's records, given the columns of their levels if they have any."""
    levels = by_names(slots, sample, file)
    names = set(sample.column_names)
    prices = levels.names[2] if levels else "price"
    if prices not in names:
        return None
    scale = _price_scale(sample[prices])
    levels = replace(levels, price_scale=scale) if levels else None
    if not names >= {"action", "side", "price", "size", "flags"}:
        return levels
    trades = TradeRows(["price", "size"], "side", price_scale=scale)
    has_last = bool(_has_flag(sample, F_LAST).any())
    if levels:
        only_trades = sample.num_rows > 0 and bool((_actions(sample) == _TRADE).all())
        return ByPrice(levels, trades, has_last, only_trades and len(levels.names) == 4)
    # A file of orders may open with a snapshot that is longer than the sample.
    flagged = has_last or bool(floats(sample, "flags").any())
    return ByOrder(trades, flagged) if "order_id" in names else trades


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


def _events(records: Books, books: dict[str, _Orders]) -> Messages:
    assert records.origin is not None
    of_symbol = [books[symbol] for symbol in records.symbols]
    rows: list[tuple[int, int, int]] = []  # the record, the kind of message, the end of its changes
    changes: list[_Change] = []
    actions, sides, flags = records.levels[:, [0, 1, 4]].astype(np.int64).T
    orders = np.where(flags & F_TOB, sides, records.origin)  # such a record replaces its side
    columns = (records.symbol_id, actions, orders, sides, *records.levels[:, 2:4].T, flags & F_LAST)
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
    taken = replace(records[record], origin=None)
    if taken.trade is not None:
        taken.trade[kinds != TRADE] = np.nan
    return Messages.of(taken, kinds, ends, np.array(changes, np.float64).reshape(-1, 3))


def _actions(table: pa.Table) -> NDArray[np.int64]:
    words = {code: [letter] for code, letter in _ACTIONS.items()}
    return coded(table, "action", words, "one of Databento's actions")


def _has_flag(table: pa.Table, flag: int) -> NDArray[np.bool_]:
    return np.asarray(np.nan_to_num(floats(table, "flags")).astype(np.int64) & flag != 0)


def _price_scale(prices: pa.ChunkedArray) -> float:
    """Unless asked otherwise, Databento writes prices as whole numbers of 1e-9."""
    if is_text(prices.type):
        prices = text(prices)
        is_whole = pc.all(pc.match_substring_regex(prices, r"^-?\d+$")).as_py()
    else:
        is_whole = pa.types.is_integer(prices.type)
    if not is_whole:
        return 1.0
    largest = pc.max(pc.abs(prices.cast(pa.float64(), safe=False))).as_py()
    return 1e9 if (largest or 0) >= 1e6 else 1.0
