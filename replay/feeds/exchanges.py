"""The messages of each exchange. To read one more, add its forms to FORMS."""

from dataclasses import replace
from typing import Any

from replay.feeds.forms import (
    SNAPSHOT,
    TRADE,
    UPDATE,
    ChangeList,
    Choice,
    Fields,
    Form,
    Message,
    parse_with,
)
from replay.market.books import BUY, SELL, UNKNOWN_SIDE

# What recorders add to a message that has no time of its own.
_RECEIVED = "ts|timestamp|time|localTimestamp|local_timestamp|local_time|recv_ts|received_at"


def _binance_previous(fields: Fields) -> Any:
    """Futures name the update before. On spot, an update starts right after it."""
    return fields["pu"] if "pu" in fields else fields["U"] - 1


def _cryptofeed_symbol(fields: Fields) -> str:
    return f"{fields['exchange']}:{fields['symbol']}"


_BINANCE_TRADE = Form(
    "binance",
    mark=b'"trade"',
    when={"e": "trade", "X": "MARKET|"},  # futures also report transfers outside the book
    symbol="s",
    ts="E",  # the clock of the depth updates
    type=TRADE,
    price="p",
    size="q",
    side=Choice("m", {True: SELL, False: BUY}),  # whether the buyer was the maker
    channel="e",
)
_BINANCE = (
    Form(
        "binance",
        mark=b'"depthUpdate"',
        when={"e": "depthUpdate", "stream": r"(?!.*@depth\d).*"},
        symbol="s",
        ts="E",
        type=UPDATE,
        bids="b",
        asks="a",
        sequence="u",
        previous=_binance_previous,
    ),
    _BINANCE_TRADE,
    Form(  # the best 5, 10 or 20 levels, whole each time
        "binance",
        mark=b"@depth",
        when={"stream": r"\w+@depth\d.*"},
        symbol=lambda fields: fields["stream"].partition("@")[0].upper(),
        ts=f"E|{_RECEIVED}",
        bids="bids|b",
        asks="asks|a",
        channel="stream",
    ),
    Form(
        "binance",
        mark=b'"lastUpdateId"',
        when={"lastUpdateId": r"\d+"},
        symbol="symbol|s",
        ts=f"E|{_RECEIVED}",
        type=SNAPSHOT,
        bids="bids",
        asks="asks",
        sequence="lastUpdateId",
        fetched=True,
    ),
    replace(_BINANCE_TRADE, mark=b'"aggTrade"', when={"e": "aggTrade"}),
)

_BYBIT = (
    Form(
        "bybit",
        mark=b'"orderbook.',
        when={"topic": r"orderbook\..+"},
        symbol="s",
        ts="ts",
        type=Choice("type", {"snapshot": SNAPSHOT, "delta": UPDATE}),
        bids="b",
        asks="a",
        sequence="u",
        previous=lambda fields: fields["u"] - 1,
        channel="topic",
    ),
    Form(
        "bybit",
        mark=b'"publicTrade.',
        when={"topic": r"publicTrade\..+", "s": ".+"},
        each=["data"],
        symbol="s",
        ts="T",
        type=TRADE,
        price="p",
        size="v",
        side=Choice("S", {"Buy": BUY, "Sell": SELL}),
    ),
)

_OKX = (
    Form(
        "okx",
        mark=b'"instId"',
        when={"instId": ".+", "channel": "(books|bbo).*|", "action": "snapshot|update|"},
        each=["data"],
        symbol="instId",
        ts="ts",
        type=Choice("action", {"snapshot": SNAPSHOT, "update": UPDATE, None: None}),
        bids="bids",
        asks="asks",
        sequence="seqId",
        previous="prevSeqId",
        channel="channel",
    ),
    Form(
        "okx",
        mark=b'"tradeId"',
        when={"channel": "trades(-all)?"},
        each=["data"],
        symbol="instId",
        ts="ts",
        type=TRADE,
        price="px",
        size="sz",
        side=Choice("side", {"buy": BUY, "sell": SELL}),
        channel="channel",
    ),
)

_COINBASE = (
    Form(
        "coinbase",
        mark=b'"l2update"',
        when={"type": "l2update"},
        symbol="product_id",
        ts=f"time|{_RECEIVED}",
        type=UPDATE,
        changes=ChangeList("changes", side=0, price=1, size=2),
    ),
    Form(
        "coinbase",
        mark=b'"snapshot"',
        when={"type": "snapshot", "product_id": ".+"},
        symbol="product_id",
        ts="time",
        type=SNAPSHOT,
        bids="bids",
        asks="asks",
    ),
    Form(
        "coinbase",
        mark=b'"match"',
        when={"type": "match", "product_id": ".+"},
        symbol="product_id",
        ts="time",
        type=TRADE,
        price="price",
        size="size",
        side=Choice("side", {"buy": SELL, "sell": BUY}),  # Coinbase gives the maker's
    ),
    Form(  # Advanced Trade
        "coinbase",
        mark=b'"l2_data"',
        when={"channel": "l2_data", "product_id": ".+"},
        each=["events"],
        symbol="product_id",
        ts="timestamp",
        type=Choice("type", {"snapshot": SNAPSHOT, "update": UPDATE}),
        changes=ChangeList("updates", side="side", price="price_level", size="new_quantity"),
    ),
    Form(
        "coinbase",
        mark=b'"market_trades"',
        # A snapshot lists old trades.
        when={"channel": "market_trades", "type": "update", "price": ".+"},
        each=["events", "trades"],
        symbol="product_id",
        ts="time",
        type=TRADE,
        price="price",
        size="size",
        side=Choice("side", {"BUY": SELL, "SELL": BUY}),
    ),
)

_HYPERLIQUID = (
    Form(
        "hyperliquid",
        mark=b'"levels"',
        when={"coin": ".+"},
        symbol="coin",
        ts="time",
        bids="levels.0",
        asks="levels.1",
        level=("px", "sz"),
    ),
    Form(
        "hyperliquid",
        mark=b'"px"',
        when={"coin": ".+", "hash": ".+", "channel": "trades|"},
        each=["data"],
        symbol="coin",
        ts="time",
        type=TRADE,
        price="px",
        size="sz",
        side=Choice("side", {"B": BUY, "A": SELL}),
    ),
)

_CRYPTOFEED_BOOK = Form(
    "",  # its symbols name their exchange
    mark=b'"book"',
    when={"exchange": ".+", "symbol": ".+"},
    symbol=_cryptofeed_symbol,
    ts="timestamp|receipt_timestamp",
    type=SNAPSHOT,
    bids="book.bid",
    asks="book.ask",
)
_CRYPTOFEED = (
    _CRYPTOFEED_BOOK,
    replace(_CRYPTOFEED_BOOK, mark=b'"delta"', type=UPDATE, bids="delta.bid", asks="delta.ask"),
    Form(
        "",
        mark=b'"receipt_timestamp"',
        when={"exchange": ".+", "amount": ".+", "status": ""},  # a liquidation has a status
        symbol=_cryptofeed_symbol,
        ts="timestamp|receipt_timestamp",
        type=TRADE,
        price="price",
        size="amount",
        side=Choice("side", {"buy": BUY, "sell": SELL, None: UNKNOWN_SIDE}),
    ),
)

FORMS = (*_CRYPTOFEED, *_BINANCE, *_BYBIT, *_OKX, *_COINBASE, *_HYPERLIQUID)


def parse(value: bytes) -> list[Message] | None:
    """The messages in one JSON text, or None if it has no known form. Else raises ValueError."""
    return parse_with(FORMS, value)
