"""Tables with one row for each trade."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, floats
from replay.files.containers.delimited import Delimited
from replay.files.file import File, NotBooks
from replay.files.inference.columns import FIELDS, PRICE, SIZE, find, letters
from replay.files.inference.message_kinds import TRUTH, UNKNOWN, coded
from replay.files.inference.wide import Wide
from replay.market.books import BUY, SELL, UNKNOWN_SIDE, Books
from replay.market.levels import WIDTH

_SIDES = np.array([SELL, BUY, UNKNOWN_SIDE])
_AGGRESSOR = {
    0: ["sell|seller|sold|s|a|ask|minus1"],
    1: ["buy|buyer|bought|b|bid|1"],
    2: ["|unknown|none|null|nan|na|n|0"],
}
_BUYER_IS_MAKER = {0: TRUTH[1], 1: TRUTH[0], 2: [""]}
_OURS = {"ts", "price", "size"}
_BESIDE_OURS = re.compile(r"symbol|side|seq|recordedts|index(level0)?|unnamed0|")
_TRADE_COLUMN = ["(agg)?tradeid|trdmatchid|tid|(is)?buyermaker|aggressor(side)?|takerside"]
_TRADE_WORD = re.compile(r"(trades?|time[-_ ]?(and|&)[-_ ]?sales)(?![a-z])", re.I)
# In the file's name, or at the end of a folder's. `liquidation-study/` may hold any trades.
_LIQUIDATIONS = re.compile(r"liquidation(s?/|[^/]*$)", re.I)
# Binance's spot downloads have no header.
_KNOWN_HEADERS = {
    "-trades-20": "trade_id price qty quote_qty time is_buyer_maker is_best_match",
    "-aggTrades-20": "trade_id price qty first_id last_id time is_buyer_maker is_best_match",
}


@dataclass(frozen=True)
class TradeRows:
    """A Shape whose every row is a trade."""

    numeric: Sequence[str]  # the price and the size
    side: str | None
    side_is_maker_flag: bool = False  # whether `side` says if the buyer was the maker
    price_scale: float = 1.0

    @property
    def other(self) -> list[str]:
        return [self.side] if self.side else []

    def __str__(self) -> str:
        return "trades from " + ", ".join(f"`{name}`" for name in (*self.numeric, *self.other))

    def read(self, table: pa.Table, rows: Books) -> Books:
        return replace(rows, levels=np.full((len(rows), WIDTH), np.nan), trade=self.values(table))

    def values(self, table: pa.Table) -> NDArray[np.float64]:
        """(rows, 3) price, size and the aggressor's side."""
        price, size = (floats(table, name) for name in self.numeric)
        side = np.full(len(price), UNKNOWN_SIDE)
        if self.side:
            words = _BUYER_IS_MAKER if self.side_is_maker_flag else _AGGRESSOR
            side = _SIDES[coded(table, self.side, words, "buy or sell")]
        return np.stack([price / self.price_scale, size, side], axis=1)

    def values_at(self, table: pa.Table, is_trade: NDArray[np.bool_]) -> NDArray[np.float64] | None:
        """(rows, 3) with NaN in the rows that are no trades, or None if none is one."""
        if not is_trade.any():
            return None
        columns = table.select([*self.numeric, *self.other])
        only_trades = columns.take(pa.array(np.arange(len(is_trade)), mask=~is_trade))
        return np.where(is_trade[:, None], self.values(only_trades), np.nan)


@dataclass(frozen=True)
class BooksAndTrades:
    """A Shape whose every row is a book or, if it has a price and no levels, a trade."""

    levels: Wide
    trades: TradeRows

    @property
    def numeric(self) -> list[str]:
        return [*self.levels.numeric, *self.trades.numeric]

    @property
    def other(self) -> list[str]:
        return self.trades.other

    def __str__(self) -> str:
        return f"{self.levels}, and {self.trades}"

    def read(self, table: pa.Table, rows: Books) -> Books:
        books = self.levels.read(table, rows)
        books.trade = self.trades.values_at(table, self.is_trade(table, books.levels))
        return books

    def is_trade(self, table: pa.Table, levels: NDArray[np.float64]) -> NDArray[np.bool_]:
        has_price = ~np.isnan(floats(table, self.trades.numeric[0]))
        return np.asarray(has_price & np.isnan(levels[:, :4]).all(axis=1))


def with_any_trades(levels: Wide, sample: pa.Table, is_ours: bool) -> Wide | BooksAndTrades:
    """The shape of a table of books, given whether it is the book table."""
    trades = trade_columns(sorted(set(sample.column_names) - set(levels.numeric)))
    if trades is None:
        return levels
    mixed = BooksAndTrades(levels, trades)
    with suppress(BadCell):  # the columns only look like a trade's
        if is_ours or mixed.is_trade(sample, levels.levels(sample)).any():
            return mixed
    return levels


def trade_columns(names: Sequence[str]) -> TradeRows | None:
    """The columns that would hold a trade, if a row were one."""
    price = find(names, [*FIELDS[PRICE], "tradeprice"])
    size = find(names, [*FIELDS[SIZE], "trade(size|qty|volume)"])
    if not (price and size):
        return None
    if side := find(names, ["aggressor(side)?|takerside", "side|direction"]):
        return TradeRows([price, size], side)
    maker = find(names, ["(is)?buyer(is)?maker|m"])
    return TradeRows([price, size], maker, side_is_maker_flag=True)


def find_trades(sample: pa.Table, file: File, layout: str | None) -> TradeRows | None:
    """Side, price and size could be levels too, so something else must show them to be trades."""
    names = sample.column_names
    trades = trade_columns(names)
    if trades is None or find(names, ["level|lvl|position|issnapshot|orderid"]):
        return None
    if _LIQUIDATIONS.search(file.location.as_posix()):
        raise NotBooks(f"{file}: it holds liquidations, which are among the trades already")
    is_tardis = {"local_timestamp", "id"} <= set(names)
    in_path = any(map(_TRADE_WORD.search, file.location.parts[-3:]))
    if is_tardis or find(names, _TRADE_COLUMN) or _TRADE_WORD.search(file.stem):
        return trades
    if (floats(sample, trades.numeric[1]) == 0).any():
        return None
    if trades.side and not trades.side_is_maker_flag:
        book_sides = coded(sample, trades.side, {0: ["bids?|asks?|offers?"], 1: [".*"]}) == 0
        if book_sides.any() or (coded(sample, trades.side, _AGGRESSOR) == UNKNOWN).any():
            return None
    words = {letters(name): name for name in names}
    is_ours = {word for word in words if not _BESIDE_OURS.fullmatch(word)} == _OURS
    has_ids = "id" in words and len(sample[words["id"]].unique()) == sample.num_rows
    return trades if in_path or ((is_ours or has_ids) and not layout) else None


def with_known_header(table: Delimited) -> Delimited:
    """The table, with the names of its columns if it has none and its file's name tells them."""
    for mark, header in _KNOWN_HEADERS.items():
        names = tuple(header.split())
        if mark in table.file.stem and table.names[0] == "0" and len(table.names) <= len(names):
            return replace(table, names=names[: len(table.names)])
    return table


def after_trades(rows: Books, is_book: NDArray[np.bool_] | None = None) -> Books:
    """Rows that each hold a book and perhaps a trade, as the trade and then the book.

    Where `is_book` is false, a row gives no book.
    """
    is_trade = rows.is_trade
    if not is_trade.any():
        return replace(rows if is_book is None else rows[is_book], trade=None)
    counts = is_trade + (1 if is_book is None else is_book.astype(np.intp))
    parted = rows[np.repeat(np.arange(len(rows)), counts)]
    trade_rows = (counts.cumsum() - counts)[is_trade]
    assert parted.trade is not None
    parted.levels[trade_rows] = np.nan
    parted.trade[trade_rows[counts[is_trade] == 2] + 1] = np.nan
    return parted
