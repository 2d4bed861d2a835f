"""The messages of each exchange. To read one more, add its forms to FORMS."""

from functools import partial
from typing import Any

from replay.feeds.forms import Choice, Fields, Form
from replay.market.books import BUY, SELL, UNKNOWN_SIDE
from replay.market.messages import FETCHED, SNAPSHOT, UPDATE, WHOLE

# What recorders add to a message that has no time of its own.
_RECEIVED = "ts|timestamp|time|localTimestamp|local_timestamp|local_time|recv_ts|received_at"
_IS_BID = {"bid": True, "buy": True, "ask": False, "offer": False, "sell": False}


def _binance_previous(fields: Fields) -> Any:
    """Futures name the update before. On spot, an update starts right after it."""
    return fields["pu"] if "pu" in fields else fields["U"] - 1


# Each of these makes forms with what all of an exchange's messages have in common.
_binance = partial(Form, "binance", symbol="s", ts=f"E|{_RECEIVED}")
_bybit = partial(Form, "bybit", symbol="s")
_okx = partial(Form, "okx", each=["data"], symbol="instId", ts="ts", channel="channel")
_coinbase = partial(Form, "coinbase", symbol="product_id", ts="time")
_hyperliquid = partial(Form, "hyperliquid", symbol="coin", ts="time")
_cryptofeed = partial(
    Form,
    "",  # its symbols name their exchange
    when={"exchange": ".+", "symbol": ".+"},
    symbol=lambda fields: f"{fields['exchange']}:{fields['symbol']}",
    ts="timestamp|receipt_timestamp",
)

BOOK_TICKER = _binance(  # only the best bid and ask
    mark=b'"A"',
    when={"e": "bookTicker|", "u": r"\d+", "A": ".+"},
    bids=lambda fields: [(fields["b"], fields["B"])],
    asks=lambda fields: [(fields["a"], fields["A"])],
    channel=lambda _: "bookTicker",
)

# They are tried in this order. Long messages come first, as a search for a mark costs them most.
FORMS = (
    _hyperliquid(
        mark=b"levels", when={"coin": ".+"}, bids="levels.0", asks="levels.1", level=("px", "sz")
    ),
    _hyperliquid(
        mark=b"hash",
        when={"coin": ".+", "hash": ".+", "px": ".+", "channel": "trades|"},
        each=["data"],
        price="px",
        size="sz",
        side=Choice("side", {"B": BUY, "A": SELL}),
    ),
    _cryptofeed(mark=b'"book"', type=SNAPSHOT, bids="book.bid", asks="book.ask"),
    _cryptofeed(mark=b"delta", type=UPDATE, bids="delta.bid", asks="delta.ask"),
    _cryptofeed(
        mark=b"receipt_timestamp",
        when={"exchange": ".+", "amount": ".+", "status": ""},  # a liquidation has a status
        size="amount",
        side=Choice("side", {"buy": BUY, "sell": SELL, None: UNKNOWN_SIDE}),
    ),
    _binance(
        mark=b"depthUpdate",
        when={"e": "depthUpdate", "stream": r"(?!.*@depth\d).*"},
        ts="E",
        type=UPDATE,
        bids="b",
        asks="a",
        sequence="u",
        previous=_binance_previous,
    ),
    _binance(
        mark=b'rade"',
        when={"e": "trade|aggTrade", "X": "MARKET|"},  # futures report transfers outside the book
        ts="E",  # the clock of the depth updates
        price="p",
        size="q",
        side=Choice("m", {True: SELL, False: BUY}),  # whether the buyer was the maker
        channel="e",
    ),
    _binance(  # the best 5, 10 or 20 levels, whole each time
        mark=b"@depth",
        when={"stream": r"\w+@depth\d.*"},
        symbol=lambda fields: fields["stream"].partition("@")[0].upper(),
        bids="bids|b",
        asks="asks|a",
        channel="stream",
    ),
    _binance(
        mark=b"lastUpdateId",
        when={"lastUpdateId": r"\d+"},
        symbol="symbol|s",
        type=FETCHED,
        sequence="lastUpdateId",
    ),
    BOOK_TICKER,
    _bybit(
        mark=b"orderbook",
        when={"topic": r"orderbook\..+"},
        ts="ts",
        type=Choice("type", {"snapshot": SNAPSHOT, "delta": UPDATE}),
        bids="b",
        asks="a",
        sequence="u",
        previous=lambda fields: fields["u"] - 1,
        channel="topic",
    ),
    _bybit(
        mark=b"publicTrade",
        when={"topic": r"publicTrade\..+", "s": ".+"},
        each=["data"],
        ts="T",
        price="p",
        size="v",
        side=Choice("S", {"Buy": BUY, "Sell": SELL}),
    ),
    _okx(
        mark=b"instId",
        when={"instId": ".+", "channel": "(books|bbo).*|", "action": "snapshot|update|"},
        type=Choice("action", {"snapshot": SNAPSHOT, "update": UPDATE, None: WHOLE}),
        sequence="seqId",
        previous="prevSeqId",
    ),
    _okx(
        mark=b"tradeId",
        when={"channel": "trades(-all)?"},
        price="px",
        size="sz",
        side=Choice("side", {"buy": BUY, "sell": SELL}),
    ),
    _coinbase(
        mark=b"l2update",
        when={"type": "l2update"},
        ts=f"time|{_RECEIVED}",
        type=UPDATE,
        bids=lambda fields: [change[1:] for change in fields["changes"] if _IS_BID[change[0]]],
        asks=lambda fields: [change[1:] for change in fields["changes"] if not _IS_BID[change[0]]],
    ),
    _coinbase(mark=b"snapshot", when={"type": "snapshot", "product_id": ".+"}, type=SNAPSHOT),
    _coinbase(
        mark=b"match",
        when={"type": "match", "product_id": ".+"},
        side=Choice("side", {"buy": SELL, "sell": BUY}),  # Coinbase gives the maker's
    ),
    _coinbase(  # Advanced Trade
        mark=b"l2_data",
        when={"channel": "l2_data", "product_id": ".+"},
        each=["events"],
        ts="timestamp",
        type=Choice("type", {"snapshot": SNAPSHOT, "update": UPDATE}),
        bids=lambda fields: [each for each in fields["updates"] if _IS_BID[each["side"]]],
        asks=lambda fields: [each for each in fields["updates"] if not _IS_BID[each["side"]]],
        level=("price_level", "new_quantity"),
    ),
    _coinbase(
        mark=b"market_trades",
        # A snapshot lists old trades.
        when={"channel": "market_trades", "type": "update", "price": ".+"},
        each=["events", "trades"],
        side=Choice("side", {"BUY": SELL, "SELL": BUY}),
    ),
)
