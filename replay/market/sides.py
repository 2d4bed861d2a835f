"""Whether trades name the side of the aggressor, as they must, or that of the maker.

A trade at or above the ask of the last book before it was a buy, and one at or below the bid a
sell. A book of the trade's own time is not used, since it may show the trade's effect already.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled
from replay.market.books import ASK_PX, BID_PX, PLAIN_SIGNAL, TRADE_PRICE, TRADE_SIDE, Books
from replay.market.slots import Slots

AGGRESSOR, MAKER = 1, -1  # whose side a trade names
MAKER_SHARE = 0.8  # right sides never come near this, even against books that are seconds old
_LEAST_VOTES = 30
_QUOTE = [("ts_ns", "i8"), ("bid", "f8"), ("ask", "f8")]
_SYMBOL = np.dtype(
    [
        ("quotes", _QUOTE, 2),  # the newest book, and the last one of an earlier time
        ("voted_ns", "i8"),
        ("votes", "i8"),
        ("maker_votes", "i8"),
        ("has_warned", "?"),
    ]
)


class SideCheck:
    """Compares each trade's side with its symbol's book. Give it all rows, in order of arrival."""

    def __init__(self) -> None:
        self._slots = Slots()
        self._symbols = self._slots.declare("sides", _SYMBOL)

    def votes(self, rows: Books) -> NDArray[np.int8]:
        """(rows,) AGGRESSOR or MAKER for each trade that shows whose side it names, and else 0.

        Only one trade of a timestamp votes, so that one large order does not decide alone.
        """
        slots = self._slots.numbered(rows).symbol_id
        trade = np.empty((0, 3)) if rows.trade is None else rows.trade
        return _votes(self._symbols.rows, slots, rows.ts_ns, rows.levels, rows.is_trade, trade)

    def warnings(self, rows: Books) -> list[str]:
        """A sentence for each symbol that these rows show, for the first time, to have it wrong."""
        if not self.votes(rows).any():
            return []
        symbols = self._symbols.rows
        votes = symbols["votes"]
        is_wrong = (votes >= _LEAST_VOTES) & (symbols["maker_votes"] > MAKER_SHARE * votes)
        new = np.flatnonzero(is_wrong & ~symbols["has_warned"])
        symbols["has_warned"][new] = True
        return [
            f"the trades of {self._slots.names[slot]} name the maker's side, not the aggressor's: "
            f"{symbols['maker_votes'][slot]:,} of {votes[slot]:,} are buys at the bid or sells at "
            "the ask"
            for slot in new.tolist()
        ]


@compiled(nogil=True)
def _votes(
    symbols: NDArray[Any],
    slots: NDArray[np.int32],
    ts_ns: NDArray[np.int64],
    levels: NDArray[np.float64],
    is_trade: NDArray[np.bool_],
    trade: NDArray[np.float64],
) -> NDArray[np.int8]:
    votes = np.zeros(len(slots), np.int8)
    for row in range(len(slots)):
        symbol = symbols[slots[row]]
        newest = symbol.quotes[0]
        if not is_trade[row]:
            if ts_ns[row] != newest.ts_ns:
                symbol.quotes[1] = newest
            newest.ts_ns = ts_ns[row]
            newest.bid = levels[row, BID_PX]
            newest.ask = levels[row, ASK_PX]
            continue
        if trade[row, TRADE_SIDE] >= PLAIN_SIGNAL:
            continue
        quote = newest if newest.ts_ns < ts_ns[row] else symbol.quotes[1]
        if quote.ts_ns < ts_ns[row] != symbol.voted_ns and quote.bid < quote.ask:
            price = trade[row, TRADE_PRICE]
            aggressor = int(price >= quote.ask) - int(price <= quote.bid)
            votes[row] = aggressor * np.sign(trade[row, TRADE_SIDE])
        if votes[row]:
            symbol.voted_ns = ts_ns[row]
            symbol.votes += 1
            symbol.maker_votes += votes[row] == MAKER
    return votes
