"""What is known of single exchanges, where ccxt passes on a fault or checks nothing.

All that holds for any exchange is in `connection.py`. An exchange that is not here gets `Quirks`.
"""

import zlib
from typing import Any, NamedTuple

import structlog

from replay.market.books import DEPTH

log = structlog.get_logger(__name__)
Json = dict[str, Any]


class Link(NamedTuple):
    """A message's place in a chain of numbers."""

    market_id: str | None  # None if the numbers count all the messages of the connection
    previous: int | None  # None if it starts the chain anew, as a snapshot does
    number: int


class Quirks:
    """The defaults, for an exchange that needs no correction. Subclasses override what does."""

    def book_arguments(self, exchange: Any, market: Json) -> Json:
        """Arguments for `watch_order_book`. None limits the depth, or ccxt forgets levels."""
        return {}

    def link(self, message: Json) -> Link | None:
        """The message's numbers, if ccxt does not check them."""
        return None

    def parts(self, message: Json) -> list[Json]:
        """What ccxt is given in place of the message."""
        return [message]

    def fits_checksum(self, message: Json, book: Json, market: Json) -> bool:
        """Whether the book is as the message that changed it says, if ccxt does not check that."""
        return True

    def aggressor(self, trade: Json) -> str | None:
        side: str | None = trade["side"]
        return side


class _Bybit(Quirks):
    def link(self, message: Json) -> Link | None:
        if not message.get("topic", "").startswith("orderbook."):
            return None
        number = message["data"]["u"]
        return Link(
            message["data"]["s"], number - 1 if message["type"] == "delta" else None, number
        )


class _Coinbase(Quirks):
    def link(self, message: Json) -> Link | None:
        number = message.get("sequence_num")
        return None if number is None else Link(None, number - 1, number)

    def parts(self, message: Json) -> list[Json]:
        """Each new trade alone, oldest first. ccxt would give all to the first one's market."""
        if message.get("channel") != "market_trades":
            return [message]
        updates = [event for event in message["events"] if event["type"] != "snapshot"]
        trades = [trade for event in updates for trade in event["trades"]]
        trades.sort(key=lambda trade: (len(trade["trade_id"]), trade["trade_id"]))
        return [message | {"events": [{"trades": [trade]}]} for trade in trades]

    def aggressor(self, trade: Json) -> str | None:
        """Coinbase names the maker's side."""
        return {"BUY": "sell", "SELL": "buy"}.get(trade["info"].get("side"))


class _Deribit(Quirks):
    def link(self, message: Json) -> Link | None:
        data = message.get("params", {}).get("data")
        if not isinstance(data, dict) or "change_id" not in data:
            return None
        return Link(data["instrument_name"], data.get("prev_change_id"), data["change_id"])


class _Gate(Quirks):
    def link(self, message: Json) -> Link | None:
        """Of spot. ccxt checks the numbers of futures."""
        if message.get("channel") != "spot.obu" or "u" not in (data := message.get("result") or {}):
            return None
        return Link(data["s"].split(".")[1], None if data.get("full") else data["U"] - 1, data["u"])


class _Hyperliquid(Quirks):
    def book_arguments(self, exchange: Any, market: Json) -> Json:
        """`fast` gives 5 levels twice a second, in place of 20 levels every few seconds."""
        coin = market["baseName"] if market["swap"] else market["id"]
        fast = exchange.handle_option("watchOrderBook", "fast", True)
        return {"params": {"subscription": {"type": "l2Book", "coin": coin, "fast": fast}}}


class _Kraken(Quirks):
    def __init__(self) -> None:
        self._can_check: dict[str, bool] = {}  # by symbol

    def fits_checksum(self, message: Json, book: Json, market: Json) -> bool:
        """The sum covers the digits of the best ten levels. ccxt's own check cannot read floats."""
        steps = (market["precision"]["price"], market["precision"]["amount"])
        places = [len(f"{step or 1:.15f}".rstrip("0").partition(".")[2]) for step in steps]
        digits = "".join(
            f"{number:.{count}f}".replace(".", "").lstrip("0")
            for level in book["asks"][:DEPTH] + book["bids"][:DEPTH]
            for number, count in zip(level, places, strict=False)
        )
        fits = zlib.crc32(digits.encode()) == message["data"][0].get("checksum")
        # If even a snapshot does not fit, the market's decimals are not those of the sum.
        if message["type"] == "snapshot":
            self._can_check[market["symbol"]] = fits
            if not fits:
                log.warning("the checksum cannot be checked", symbol=market["symbol"])
        return fits or not self._can_check.get(market["symbol"])


class _Kucoin(Quirks):
    def book_arguments(self, exchange: Any, market: Json) -> Json:
        """Whole books of 50 levels. Its updates need a full snapshot, which takes an API key."""
        return {"limit": 50}


_BY_CLASS: dict[str, type[Quirks]] = {
    "bybit": _Bybit,
    "coinbase": _Coinbase,
    "deribit": _Deribit,
    "gate": _Gate,
    "hyperliquid": _Hyperliquid,
    "kraken": _Kraken,
    "kucoin": _Kucoin,
}


def quirks_of(exchange: Any) -> Quirks:
    """For one connection. A class such as `bybiteu` has the quirks of the one that it extends."""
    names = (kind.__name__ for kind in type(exchange).__mro__)
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), Quirks)()
