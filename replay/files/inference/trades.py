"""The columns of a trade, and tables with one row for each trade."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import distinct_words, floats, is_numeric, is_plain
from replay.files.containers.delimited import Delimited
from replay.files.file import File
from replay.files.inference.columns import (
    FIELD_WORDS,
    PRICE,
    SIZE,
    SYMBOL,
    VENUE,
    find,
    letters,
    listed,
)
from replay.files.inference.message_kinds import TRUTH, UNKNOWN, coded, plain
from replay.market.books import BUY, SELL, UNKNOWN_SIDE, Books

NO_SIDE = "|unknown|none|null|nan|na|n"
_SIDES = np.array([SELL, BUY, UNKNOWN_SIDE])
_SELL, _BUY = "sell|seller|sold|s", "buy|buyer|bought|b"
_AGGRESSOR = {0: [_SELL, "a|ask|minus1"], 1: [_BUY, "bid|1"], 2: [NO_SIDE, "0"]}
# The headings of a side, the best first, each with its words for sell, buy and unknown.
_SIDE_COLUMNS: dict[str, Mapping[int, Sequence[str]]] = {
    "aggressor(side)?|takerside": _AGGRESSOR,
    "makerside": {0: _AGGRESSOR[1], 1: _AGGRESSOR[0], 2: _AGGRESSOR[2]},
    "side|direction": _AGGRESSOR,
    "(is)?buyer(is)?maker|m": {0: TRUTH[1], 1: TRUTH[0], 2: [""]},
    "isbuy": {0: TRUTH[0], 1: TRUTH[1], 2: [""]},
}
_OURS = {"ts", "price", "size"}
_BESIDE_OURS = re.compile(r"symbol|side|seq|recordedts|index(level0)?|unnamed0|")
_TRADE_COLUMN = [
    "(agg)?tradeid|trdmatchid|tid|tradeprice|(is)?buyermaker|aggressor(side)?|takerside"
]
_TRADE_WORD = re.compile(r"(trades?|time[-_ ]?(and|&)[-_ ]?sales)(?![a-z])", re.I)
# In the file's name, or at the end of a folder's. `liquidation-study/` may hold any trades.
_LIQUIDATIONS = re.compile(r"liquidation(s?/|[^/]*$)", re.I)
# Binance's spot downloads have no header.
_KNOWN_HEADERS = {
    "-trades-20": "trade_id price qty quote_qty time is_buyer_maker is_best_match",
    "-aggTrades-20": "trade_id price qty first_id last_id time is_buyer_maker is_best_match",
}


@dataclass(frozen=True)
class TradeColumns:
    price: str
    size: str
    side: str | None = None
    words: Mapping[int, Sequence[str]] = field(default_factory=lambda: _AGGRESSOR)
    is_signed: bool = False  # whether a sell has a negative size
    unread_sides: Sequence[str] = ()  # columns that may hold the side, in a code that is not known
    price_scale: float = 1.0

    @property
    def numeric(self) -> list[str]:
        return [self.price, self.size]

    @property
    def names(self) -> list[str]:
        return [*filter(None, [self.side]), *self.numeric]

    def __str__(self) -> str:
        side = "the size's sign as the side" if self.is_signed else "no side"
        if self.side:
            side = f"the side from `{self.side}`"
        elif self.unread_sides:
            side += f" ({listed(self.unread_sides)} may hold it: write buy or sell there)"
        return f"trades from {listed(self.numeric)}, with {side}"

    def values(self, table: pa.Table) -> NDArray[np.float64]:
        """(rows, 3) price, size and the aggressor's side."""
        price, size = (floats(table, name) for name in self.numeric)
        side = np.nan_to_num(np.sign(size)) if self.is_signed else np.full(len(size), UNKNOWN_SIDE)
        if self.side:
            side = _SIDES[coded(table, self.side, self.words, "buy or sell")]
        size = np.abs(size) if self.is_signed else size
        return np.stack([price / self.price_scale, size, side], axis=1)

    def values_at(self, table: pa.Table, is_trade: NDArray[np.bool_]) -> NDArray[np.float64] | None:
        """(rows, 3) with NaN in the rows that are no trades, or None if none is one."""
        if not is_trade.any():
            return None
        rows = pa.array(np.arange(len(is_trade)), mask=~is_trade)
        return np.where(is_trade[:, None], self.values(table.select(self.names).take(rows)), np.nan)


def trade_columns(sample: pa.Table, names: Sequence[str]) -> TradeColumns | None:
    """Those of these columns that would hold a trade, if a row were one."""
    price = find(names, [*FIELD_WORDS[PRICE], "tradeprice"])
    size = find(names, [*FIELD_WORDS[SIZE], "trade(size|qty|volume)"])
    if not (price and size):
        return None
    sizes = floats(sample, size) if is_numeric(sample[size]) else np.empty(0)
    trades = TradeColumns(price, size, is_signed=bool(20 * (sizes < 0).sum() > (sizes > 0).sum()))
    others = [name for name in names if name not in (price, size) and is_plain(sample[name].type)]
    words = {name: set(map(plain, distinct_words(sample[name])[0][:9])) - {""} for name in others}
    for heading, meanings in _SIDE_COLUMNS.items():
        if side := find(names, [heading]):
            said = words.get(side, set())
            # 0 and 1, or 1 and 2, mean buy and sell in one feed and the opposite in another.
            if heading != "side|direction" or len(said) < 2 or not all(map(str.isdigit, said)):
                return replace(trades, side=side, words=meanings)
    few = [name for name in others if 2 <= len(words[name]) <= 3]
    for name in few:  # under any other heading, the words must be beyond doubt
        if {0, 1} <= set(coded(sample, name, {0: [_SELL], 1: [_BUY], 2: [NO_SIDE]})) <= {0, 1, 2}:
            return replace(trades, side=name)
    unread = [name for name in few if not find([name], [*SYMBOL, *VENUE, ".*(time|date|id)|ts"])]
    return replace(trades, unread_sides=() if trades.is_signed else unread)


def find_trades(sample: pa.Table, file: File, layout: str | None) -> TradeColumns | None:
    """The columns of a table of trades, or None if this is no such table.

    A side, a price and a size could be levels too. So the path or a further column, such as
    `trade_id`, must show that the rows are trades.
    """
    names = sample.column_names
    trades = trade_columns(sample, names)
    if trades is None or find(names, ["level|lvl|position|issnapshot"]):
        return None
    if find(names, ["orderid"]) and not _TRADE_WORD.search(file.stem):
        return None
    if _LIQUIDATIONS.search(file.location.as_posix()):
        raise file.no_books("it holds liquidations, which are among the trades already")
    words = {letters(name): name for name in names}
    is_tardis = {"localtimestamp", "id"} <= words.keys()
    if is_tardis or find(names, _TRADE_COLUMN) or _TRADE_WORD.search(file.stem):
        return trades
    if (floats(sample, trades.size) == 0).any():
        return None
    if trades.side:
        says_book = coded(sample, trades.side, {0: ["bids?|asks?|offers?"]}) == 0
        if says_book.any() or (coded(sample, trades.side, trades.words) == UNKNOWN).any():
            return None
    parts = file.location.parts
    in_path = any(_TRADE_WORD.search(part) for part in parts if "=" in part or part in parts[-3:])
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
