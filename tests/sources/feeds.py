"""An invented market, and its messages in every form that captures and Kafka are read in."""

import random
from datetime import UTC, datetime
from typing import NamedTuple

from tests.replay.recordings import best_ten

MS = 1_710_421_200_000


class Moment(NamedTuple):
    """The market after its `number`th change. Levels are lists of [price, size], as text."""

    number: int
    ms: int
    bids: list
    asks: list
    changed_bids: list
    changed_asks: list
    price: str  # of the trade that came with the change
    size: str
    side: str  # the aggressor's

    @property
    def iso(self):
        return datetime.fromtimestamp(self.ms / 1000, UTC).isoformat().replace("+00:00", "Z")

    @property
    def makers_side(self):
        return "sell" if self.side == "buy" else "buy"

    def row(self, depth=10):
        """The book as a row of Books."""
        sides = (self.asks[:depth], self.bids[:depth])
        return best_ten(*({float(price): float(size) for price, size in side} for side in sides))

    def trade(self):
        """The trade as a row of Books."""
        return [float(self.price), float(self.size), 1 if self.side == "buy" else -1]

    def levels(self, whole):
        return (self.bids, self.asks) if whole else (self.changed_bids, self.changed_asks)


def moments(count, start_ms=MS, step_ms=100, seed=0):
    """Each changes one of the best bids and asks, so that no lost change goes unseen."""
    draw = random.Random(seed)
    books = [dict.fromkeys(range(99, 69, -1), 1), dict.fromkeys(range(101, 131), 1)]
    made = []
    for number in range(1, count + 1):
        changes = []
        for book, best, away in zip(books, (99, 101), (-1, 1), strict=True):
            price = best + away * draw.randrange(8)
            book[price] = 0 if book[price] and draw.random() < 0.3 else number + 1
            changes.append([[f"{price}.0", f"{book[price]}.0"]])
        bids, asks = ([[f"{at}.0", f"{book[at]}.0"] for at in book if book[at]] for book in books)
        side = draw.choice(["buy", "sell"])
        trade = ((asks if side == "buy" else bids)[0][0], f"{number}.0", side)
        made.append(Moment(number, start_ms + step_ms * number, bids, asks, *changes, *trade))
    return made


def ours(at, whole=False):
    bids, asks = at.levels(whole)
    kind = {"type": "snapshot" if whole else "update", "sequence": at.number}
    return {"symbol": "AB", "ts": at.ms, "bids": bids, "asks": asks} | kind


def our_book(at):
    return {"symbol": "AB", "ts": at.ms, "bids": at.bids, "asks": at.asks}


def our_trade(at):
    trade = {"type": "trade", "price": at.price, "size": at.size, "side": at.side}
    return {"symbol": "AB", "ts": at.ms} | trade


def binance(at, whole=False, symbol="AB"):
    if whole:
        return {"lastUpdateId": at.number, "bids": at.bids, "asks": at.asks}
    numbers = {"U": at.number, "u": at.number, "b": at.changed_bids, "a": at.changed_asks}
    return {"e": "depthUpdate", "E": at.ms, "s": symbol} | numbers


def binance_poll(at):
    return binance(at, whole=True) | {"symbol": "AB", "ts": at.ms}


def binance_depth(at):
    book = {"e": "depthUpdate", "E": at.ms, "s": "AB", "b": at.bids[:20], "a": at.asks[:20]}
    return {"stream": "ab@depth20@100ms", "data": book}


def binance_ticker(at):
    best = dict(zip("bBaA", at.bids[0] + at.asks[0], strict=True))
    return {"e": "bookTicker", "u": at.number, "E": at.ms, "s": "AB"} | best


def binance_trade(at, kind="trade", symbol="AB"):
    trade = {"t": at.number, "p": at.price, "q": at.size, "m": at.side == "sell"}
    return {"e": kind, "E": at.ms, "T": at.ms, "s": symbol} | trade


def bybit(at, whole=False, depth=50, symbol="AB"):
    bids, asks = (side[:depth] for side in at.levels(whole))
    data = {"s": symbol, "b": bids, "a": asks, "u": at.number + depth}
    kind = "snapshot" if whole else "delta"
    return {"topic": f"orderbook.{depth}.{symbol}", "type": kind, "ts": at.ms, "data": data}


def bybit_trade(at, symbol="AB"):
    trade = {"i": str(at.number), "T": at.ms, "p": at.price, "v": at.size, "S": at.side.title()}
    topic = f"publicTrade.{symbol}"
    return {"topic": topic, "type": "snapshot", "ts": at.ms, "data": [trade | {"s": symbol}]}


def okx(at, whole=False, symbol="AB"):
    bids, asks = ([[*level, "0", "1"] for level in side] for side in at.levels(whole))
    numbers = {"seqId": at.number, "prevSeqId": -1 if whole else at.number - 1}
    return {
        "arg": {"channel": "books", "instId": symbol},
        "action": "snapshot" if whole else "update",
        "data": [{"bids": bids, "asks": asks, "ts": str(at.ms)} | numbers],
    }


def okx_best(at):
    book = {"bids": at.bids[:1], "asks": at.asks[:1], "ts": str(at.ms), "seqId": at.number}
    return {"arg": {"channel": "bbo-tbt", "instId": "AB"}, "data": [book]}


def okx_trade(at, channel="trades", symbol="AB"):
    trade = {"instId": symbol, "tradeId": str(at.number), "px": at.price, "sz": at.size}
    data = [trade | {"side": at.side, "ts": str(at.ms)}]
    return {"arg": {"channel": channel, "instId": symbol}, "data": data}


def coinbase_exchange(at, whole=False):
    if whole:
        return {"type": "snapshot", "product_id": "AB", "bids": at.bids, "asks": at.asks}
    changes = [["buy", *at.changed_bids[0]], ["sell", *at.changed_asks[0]]]
    return {"type": "l2update", "product_id": "AB", "time": at.iso, "changes": changes}


def coinbase_match(at):
    trade = {"price": at.price, "size": at.size, "side": at.makers_side}
    return {"type": "match", "product_id": "AB", "time": at.iso} | trade


def coinbase(at, whole=False, symbol="AB"):
    updates = [
        {"side": side, "event_time": at.iso, "price_level": price, "new_quantity": size}
        for side, levels in zip(("bid", "offer"), at.levels(whole), strict=True)
        for price, size in levels
    ]
    event = {"type": "snapshot" if whole else "update", "product_id": symbol, "updates": updates}
    return {"channel": "l2_data", "timestamp": at.iso, "events": [event]}


def coinbase_trade(at, kind="update", symbol="AB"):
    trade = {"trade_id": str(at.number), "product_id": symbol, "price": at.price, "size": at.size}
    trades = [trade | {"side": at.makers_side.upper(), "time": at.iso}]
    events = [{"type": kind, "trades": trades}]
    return {"channel": "market_trades", "timestamp": at.iso, "events": events}


def hyperliquid(at, symbol="AB"):
    sides = (at.bids[:20], at.asks[:20])
    levels = [[{"px": price, "sz": size, "n": 1} for price, size in side] for side in sides]
    return {"channel": "l2Book", "data": {"coin": symbol, "time": at.ms, "levels": levels}}


def hyperliquid_trade(at, symbol="AB"):
    trade = {"coin": symbol, "side": "B" if at.side == "buy" else "A", "px": at.price}
    trade |= {"sz": at.size, "time": at.ms, "hash": "0x1", "tid": at.number}
    return {"channel": "trades", "data": [trade]}


def cryptofeed(at, whole=False):
    bids, asks = at.levels(whole)
    book = {"book": {"bid": dict(bids), "ask": dict(asks)}}
    return _cryptofeed(at) | (book if whole else {"delta": {"bid": bids, "ask": asks}})


def cryptofeed_trade(at):
    return _cryptofeed(at) | {"side": at.side, "amount": at.size, "price": at.price}


def _cryptofeed(at):
    times = {"timestamp": at.ms / 1000, "receipt_timestamp": at.ms / 1000 + 1}
    return {"exchange": "X", "symbol": "AB"} | times
