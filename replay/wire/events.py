"""The JSON events that are read: our own, and cryptofeed's."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.market.books import BUY, NO_TIME, SELL, UNKNOWN_SIDE
from replay.market.levels import unpack_changes
from replay.wire.rejects import Refused

SNAPSHOT, UPDATE, TRADE = "snapshot", "update", "trade"
CRYPTOFEED_KEY = b"book"
NOT_FINITE = "a price or size is NaN or infinite"
SIDES = {"buy": BUY, "sell": SELL, None: UNKNOWN_SIDE}
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_LITERAL = re.compile(rb"[\[,:]\s*-?(NaN|nan|Infinity|inf)\s*[\],}]")


class Level(msgspec.Struct, array_like=True, gc=False):
    """One level of a book. Further items, such as a count of orders, are skipped."""

    price: float
    size: float


class Event(msgspec.Struct, gc=False):
    """A whole book. With a `type` it is a trade, or a message for the book builder."""

    symbol: str | int | None = None
    ts: int | float | str | None = None
    bids: list[Level] | None = None
    asks: list[Level] | None = None
    recorded_ts: Int64 = NO_TIME
    type: str | None = None
    sequence: Int64 | None = None
    previous: Int64 | None = None
    timestamp: int | float | str | None = None
    after_loss: bool = False  # the sender knows that earlier books of the symbol are missing


class _Trade(msgspec.Struct, gc=False):
    """Apart from Event, since a book may use the same names for fields that are not read."""

    price: float
    size: float | None = None
    amount: float | None = None  # cryptofeed's word for the size
    side: str | None = None


class _Sides(msgspec.Struct, gc=False):
    bid: dict[float, float] | list[Level] = []
    ask: dict[float, float] | list[Level] = []


class _Cryptofeed(msgspec.Struct, gc=False):
    exchange: str | None = None
    receipt_timestamp: float | None = None
    book: _Sides | None = None
    delta: _Sides | None = None
    amount: Any = None


class _Names(msgspec.Struct):
    symbol: Any = None
    exchange: Any = None
    receipt_timestamp: Any = None


# Lax decoding takes numbers that are written as strings.
decode_event = msgspec.json.Decoder(Event, strict=False).decode
_decode_trade = msgspec.json.Decoder(_Trade, strict=False).decode
_decode_cryptofeed = msgspec.json.Decoder(_Cryptofeed, strict=False).decode
# MessagePack lays floats out at fixed places, where compiled code reads them without Python.
packer = msgspec.msgpack.Encoder()


def complete(event: Event, value: bytes) -> None:
    """Fill in an event that lacks a side: it is a trade, a one-sided update, or cryptofeed's."""
    if event.bids is None and event.asks is None and event.type != TRADE:
        _from_cryptofeed(event, _decode_cryptofeed(value))
    elif event.type is None:
        raise Refused("bad_field", f"`{'bids' if event.bids is None else 'asks'}` is missing")
    event.bids = event.bids or []
    event.asks = event.asks or []


def trade_of(value: bytes) -> tuple[float, float, float]:
    """The price, size and side of a trade message."""
    trade = _decode_trade(value)
    size = trade.amount if trade.size is None else trade.size
    if size is None:
        raise Refused("bad_field", "`size` is missing")
    if not (math.isfinite(trade.price) and math.isfinite(size)):
        raise Refused("not_finite", NOT_FINITE)
    return trade.price, size, side_of(trade.side)


def side_of(name: str | None) -> float:
    side = SIDES.get(name.lower() if name else None)
    if side is None:
        raise Refused("bad_field", f"`side` is {str(name)[:40]!r}, not 'buy', 'sell' or null")
    return side


def changes_of(asks: Sequence[Level], bids: Sequence[Level]) -> NDArray[np.float64]:
    """(levels, 3) side, price and size, for the book builder."""
    changes = np.empty((len(asks) + len(bids), 3))
    if not unpack_changes(packer.encode((asks, bids)), changes):
        raise Refused("not_finite", NOT_FINITE)
    return changes


def refusal(error: Exception, value: bytes) -> Refused:
    """The reason for an error of the JSON parser."""
    detail = str(error)[:200]
    if not isinstance(error, msgspec.ValidationError):
        if _LITERAL.search(value):
            return Refused("not_finite", NOT_FINITE)
        return Refused("bad_json", detail)
    if re.search(r"`\$\.(ts|timestamp|recorded_ts)`", detail):
        return Refused("bad_time", detail)
    if "`$.symbol`" in detail:
        return Refused("bad_symbol", detail)
    if detail.startswith("Number out of range"):
        return Refused("not_finite", detail)
    return Refused("bad_field", detail)


def symbol_of(value: bytes | None, key: bytes | None) -> str | None:
    """The symbol that a rejected message was meant for, if its fields or its key tell."""
    try:
        names = msgspec.json.decode(value or b"", type=_Names)
    except (ValueError, RecursionError):
        names = _Names()
    if not isinstance(names.symbol, str | int):
        return key.decode(errors="replace") if key and key != CRYPTOFEED_KEY else None
    if names.exchange and names.receipt_timestamp:
        return f"{names.exchange}:{names.symbol}"
    return str(names.symbol)


def _from_cryptofeed(event: Event, message: _Cryptofeed) -> None:
    sides = message.book or message.delta
    if message.exchange is None or (sides is None and message.amount is None):
        raise Refused("bad_field", "`bids` and `asks` are missing")
    if event.symbol is None:
        raise Refused("bad_symbol", "`symbol` is missing")
    event.symbol = f"{message.exchange}:{event.symbol}"
    event.ts = event.timestamp or message.receipt_timestamp
    if sides is None:
        event.type = TRADE
        return
    event.type = SNAPSHOT if message.book else UPDATE
    event.bids = _listed(sides.bid)
    event.asks = _listed(sides.ask)


def _listed(side: dict[float, float] | list[Level]) -> list[Level]:
    return side if isinstance(side, list) else list(map(Level, side, side.values()))
