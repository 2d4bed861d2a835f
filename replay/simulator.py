"""A seeded market of queues, which limit orders fill and cancels and market orders drain.

Each symbol has a hidden buying pressure that changes slowly and steers its market orders. In the
first regime the resting orders side with that pressure, so the price moves away from the heavier
side of the book. In the second they are a lure: they gather on the side that is about to be hit,
and are pulled as the price comes near.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.compiling import compiled, inlined
from replay.market.books import BUY, COLUMNS, DEPTH, SELL, Books
from replay.market.levels import ASK, BID

START_NS = 1_704_186_000 * 10**9  # 2024-01-02 09:00 UTC
_ORDERS_PER_EVENT = 3
_MOST_LOTS = 5  # of a market order, which so makes at most as many trades
_MOST_TRADES = _ORDERS_PER_EVENT * _MOST_LOTS  # before one book
_WARM_UP = 200  # events, in which the queues reach their steady state
_LOT = 100.0
_MARKET = np.dtype(
    [
        ("random", np.uint64),
        ("pressure", np.float64),  # positive when buyers prevail
        # Cents. The price is drawn back here, which keeps the tick near one basis point.
        ("anchor", np.int64),
        ("best", np.int64, 2),  # cents
        ("lots", np.int64, (2, DEPTH)),  # on consecutive ticks from the best
        ("traded", np.int64),  # trades since the last book
        ("trades", np.float64, (_MOST_TRADES, 3)),  # their price, size and side
    ]
)


def simulate(
    symbols: Sequence[str],
    events: int | None,
    *,
    seed: int = 0,
    start_ns: int = START_NS,
    rate: float = 100.0,
    regime_change_at: int | None = None,
    batch: int = 4096,
    trades: bool = False,
) -> Iterator[Books]:
    """`events` books of each symbol (None: without end), `rate` a second of each, merged by time.

    With `trades`, each book follows the trades that led to it, which bear its time.
    """
    if not symbols or not rate > 0 or batch < 1:
        raise ValueError("a simulation needs a symbol, a rate above 0 and a batch of at least 1")
    symbols = tuple(symbols)
    markets = np.zeros(len(symbols), _MARKET)
    markets["random"] = np.random.SeedSequence(seed).generate_state(len(symbols), np.uint64)
    _open(markets)
    endless = np.iinfo(np.int64).max
    total = endless if events is None else events * len(symbols)
    change = endless if regime_change_at is None else regime_change_at
    for first in range(0, total, batch):
        count = min(batch, total - first)
        symbol_id = np.empty(count, np.int32)
        turn = np.empty(count)
        levels = np.empty((count, len(COLUMNS)))
        fills = np.empty((count * _MOST_TRADES * trades, 4))
        traded = _run(markets, first, change, symbol_id, turn, levels, fills)
        ts_ns = start_ns + (turn * (1e9 / rate / len(symbols))).astype(np.int64)
        books = Books(symbols, symbol_id, ts_ns, levels)
        yield _with_trades(books, fills[:traded]) if trades else books


def _with_trades(books: Books, fills: NDArray[np.float64]) -> Books:
    """`fills` is (trades, 4): price, size, side, and the row of the book that each precedes."""
    before = fills[:, 3].astype(np.intp)
    return Books(
        books.symbols,
        np.insert(books.symbol_id, before, books.symbol_id[before]),
        np.insert(books.ts_ns, before, books.ts_ns[before]),
        np.insert(books.levels, before, np.nan, axis=0),
        trade=np.insert(np.full((len(books), 3), np.nan), before, fills[:, :3], axis=0),
    )


@compiled
def _open(markets: NDArray[Any]) -> None:
    """Give each market a price of its own and a book that has settled."""
    for market in markets:
        market.anchor = 8_000 + int(4_000 * _uniform(market))
        market.best[ASK] = market.anchor + 1
        market.best[BID] = market.anchor
        for level in range(DEPTH):
            market.lots[ASK, level] = market.lots[BID, level] = 10
        for _ in range(_WARM_UP):
            _advance(market, False)


@compiled(nogil=True)
def _run(
    markets: NDArray[Any],
    first: int,
    change: int,
    symbol_id: NDArray[np.int32],
    turn: NDArray[np.float64],
    levels: NDArray[np.float64],
    fills: NDArray[np.float64],
) -> int:
    """Fill a batch, and `fills` if it has room. Returns the number of trades written there.

    The symbols take turns, each at a random moment of its own, so the output is in time order.
    """
    traded = 0
    for row in range(len(levels)):
        event, symbol = divmod(first + row, len(markets))
        market = markets[symbol]
        _advance(market, event >= change)
        symbol_id[row] = symbol
        turn[row] = first + row + _uniform(market)
        for level in range(DEPTH):
            levels[row, 4 * level] = (market.best[ASK] + level) / 100
            levels[row, 4 * level + 1] = market.lots[ASK, level] * _LOT
            levels[row, 4 * level + 2] = (market.best[BID] - level) / 100
            levels[row, 4 * level + 3] = market.lots[BID, level] * _LOT
        for trade in range(market.traded if len(fills) else 0):
            for column in range(3):
                fills[traded, column] = market.trades[trade, column]
            fills[traded, 3] = row
            traded += 1
    return traded


@inlined
def _advance(market: Any, lure: bool) -> None:
    """Let the pressure drift, and send the orders of one event. `lure` is the second regime."""
    market.traded = 0
    market.pressure = 0.985 * market.pressure + 0.9 * (_uniform(market) - 0.5)
    lean = market.pressure - (market.best[BID] - market.anchor) / 300
    buying = 0.5 + 0.5 * lean / (0.5 + abs(lean))
    for _ in range(_ORDERS_PER_EVENT):
        pressed = ASK if _uniform(market) < buying else BID
        kind = _uniform(market)
        if market.best[ASK] - market.best[BID] > 1 and kind < 0.4:
            _improve(market, 1 - pressed, 1 if lure else _lots(market, 8))
        elif kind < 0.5:
            market.lots[pressed if lure else 1 - pressed, _level(market)] += _lots(market, 5)
        elif kind < 0.9:
            _cancel(market, ASK if _uniform(market) < 0.5 else BID, _level(market))
        elif not lure:
            _take(market, pressed, _lots(market, _MOST_LOTS))
        elif kind < 0.95:
            _take(market, pressed, market.lots[pressed, 0])


@inlined
def _improve(market: Any, side: int, lots: int) -> None:
    """A limit order inside the spread opens a new best queue."""
    for level in range(DEPTH - 1, 0, -1):
        market.lots[side, level] = market.lots[side, level - 1]
    market.lots[side, 0] = lots
    market.best[side] += 1 if side == BID else -1


@inlined
def _cancel(market: Any, side: int, level: int) -> None:
    """Longer queues lose more, which keeps them stationary. The last lot leaves only by a trade."""
    market.lots[side, level] -= int(market.lots[side, level] * 0.5 * _uniform(market))


@inlined
def _take(market: Any, side: int, lots: int) -> None:
    """A market order walks the book, and each queue that it empties moves the price."""
    while lots >= market.lots[side, 0]:
        _trade(market, side, market.lots[side, 0])
        lots -= market.lots[side, 0]
        for level in range(DEPTH - 1):
            market.lots[side, level] = market.lots[side, level + 1]
        market.lots[side, DEPTH - 1] = 3 + _lots(market, 10)
        market.best[side] += 1 if side == ASK else -1
    if lots:
        _trade(market, side, lots)
        market.lots[side, 0] -= lots


@inlined
def _trade(market: Any, side: int, lots: int) -> None:
    market.trades[market.traded, 0] = market.best[side] / 100
    market.trades[market.traded, 1] = lots * _LOT
    market.trades[market.traded, 2] = BUY if side == ASK else SELL
    market.traded += 1


@inlined
def _level(market: Any) -> int:
    """Most orders come near the best."""
    return int(DEPTH * _uniform(market) ** 3)


@inlined
def _lots(market: Any, most: int) -> int:
    return 1 + int(most * _uniform(market))


@inlined
def _uniform(market: Any) -> float:
    """SplitMix64. With a generator of its own, a symbol is independent of others and of batches."""
    market.random += np.uint64(0x9E3779B97F4A7C15)
    bits = market.random
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
