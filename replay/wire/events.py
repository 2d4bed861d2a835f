"""JSON messages: our own events, and those of the exchanges that `replay.feeds` describes."""

import re
from typing import Any

import msgspec

from replay.feeds.exchanges import FORMS
from replay.feeds.forms import Int64, Level, Message, parse
from replay.market import signals
from replay.market.books import BUY, NO_TIME, SELL, UNKNOWN_SIDE
from replay.market.messages import FETCHED, SNAPSHOT, TRADE, UPDATE, WHOLE
from replay.wire.rejects import Refused

NOT_FINITE = "a price, a size or a signal is NaN or infinite"
SIDES = {"buy": BUY, "sell": SELL, None: UNKNOWN_SIDE}
_KINDS = {None: WHOLE, "snapshot": SNAPSHOT, "update": UPDATE, "trade": TRADE, "signal": TRADE}
_RIDERS = ("trade", "signal")  # the types without levels
_CRYPTOFEED_KEY = b"book"
_RIDER_TYPE = re.compile(rb'"type"\s*:\s*"(trade|signal)"')
# How exchanges mark a heartbeat, and their answer to a subscription or a ping.
_NOTICE = re.compile(
    rb'"(type|channel|event|op)"\s*:\s*"(heartbeats?|p[io]ng|subscri\w+)"|"result"\s*:\s*null'
)
_LITERAL = re.compile(rb"[\[,:]\s*-?(NaN|nan|Infinity|inf)\s*[\],}]")


class Event(msgspec.Struct, gc=False):
    """Our own message: a whole book or, by its `type`, a snapshot, update, trade or signal."""

    symbol: str | int | None = None
    ts: int | float | str | None = None
    timestamp: int | float | str | None = None  # another name for `ts`
    bids: list[Level] | None = None
    asks: list[Level] | None = None
    type: str | None = None
    sequence: Int64 | None = None
    previous: Int64 | None = None
    recorded_ts: Int64 = NO_TIME
    after_loss: bool = False  # the sender knows that earlier books of the symbol are missing
    sequence_num: Any = None  # of Coinbase's messages
    lastUpdateId: Any = None  # of Binance's snapshot, to which a recorder has added symbol and time

    @property
    def has_levels(self) -> bool:
        return self.bids is not None or self.asks is not None

    @property
    def may_be_update(self) -> bool:
        """False for a whole book, a trade, and the likes of a heartbeat."""
        return self.type == "update" or (self.has_levels and self.type not in (None, *_RIDERS))


class _Trade(msgspec.Struct, gc=False):
    """Apart from Event, since a book may use the same names for fields that are not read."""

    price: float
    size: float
    side: str | None = None


class _Signal(msgspec.Struct, gc=False):
    name: str
    value: float


class _Names(msgspec.Struct):
    symbol: Any = None
    exchange: Any = None
    receipt_timestamp: Any = None


# Lax decoding takes numbers that are written as strings.
_decode_event = msgspec.json.Decoder(Event, strict=False).decode
_decode_trade = msgspec.json.Decoder(_Trade, strict=False).decode
_decode_signal = msgspec.json.Decoder(_Signal, strict=False).decode


def as_event(value: bytes) -> Event | None:
    """The message read as our own, as far as its fields have the types for that."""
    try:
        return _decode_event(value)
    except (ValueError, RecursionError):
        return None


def messages_of(value: bytes, event: Event | None) -> list[Message]:
    """What a JSON text holds. An exchange's forms are tried unless `event` is plainly our own."""
    try:
        is_named = event and event.symbol is not None and (event.ts or event.timestamp)
        if event and is_named and (event.has_levels or event.type in _RIDERS):
            return [_own_message(event, value)]
        messages = parse(FORMS, value)
        if messages or _is_notice(value, event):
            return messages
        return [_own_message(event or _decode_event(value), value)]
    except (ValueError, RecursionError) as error:
        raise _refusal(error, value) from None


def may_be_update(value: bytes, event: Event | None) -> bool:
    """Whether a rejected message may have been one. A signal with a NaN is not even JSON."""
    return event.may_be_update if event else not _RIDER_TYPE.search(value)


def side_of(name: str | None) -> float:
    side = SIDES.get(name.lower() if name else None)
    if side is None:
        raise Refused("bad_field", f"`side` is {str(name)[:40]!r}, not 'buy', 'sell' or null")
    return side


def symbol_of(value: bytes | None, key: bytes | None) -> str | None:
    """The symbol that a rejected message was meant for, if its fields or its key tell."""
    try:
        names = msgspec.json.decode(value or b"", type=_Names)
    except (ValueError, RecursionError):
        names = _Names()
    if not isinstance(names.symbol, str | int):
        return key.decode(errors="replace") if key and key != _CRYPTOFEED_KEY else None
    if names.exchange and names.receipt_timestamp:
        return f"{names.exchange}:{names.symbol}"
    return str(names.symbol)


def _is_notice(value: bytes, event: Event | None) -> bool:
    """Whether the message is only about the connection, which every sound feed has some of."""
    if event is None:
        return value in (b"ping", b"pong")
    return not event.has_levels and event.type not in _RIDERS and bool(_NOTICE.search(value))


def _own_message(event: Event, value: bytes) -> Message:
    message = Message(
        None if event.symbol is None else str(event.symbol),
        event.timestamp if event.ts is None else event.ts,
        _KINDS.get(event.type, WHOLE),
        event.bids or [],
        event.asks or [],
        event.sequence,
        event.previous,
        event.recorded_ts,
        event.after_loss,
    )
    if event.type == "signal":
        signal = _decode_signal(value)
        message.signal = signals.checked_name(signal.name)
        message.price, message.size = signal.value, signals.NO_NUMBER
        message.side = signals.kind_of(signal.name)
    elif message.type == TRADE:
        trade = _decode_trade(value)
        message.price, message.size, message.side = trade.price, trade.size, side_of(trade.side)
    elif event.bids is None and event.asks is None:
        raise Refused("bad_field", '`bids` and `asks` are missing; a trade needs `"type": "trade"`')
    elif event.type is None and (event.bids is None or event.asks is None):
        raise Refused("bad_field", f"`{'bids' if event.bids is None else 'asks'}` is missing")
    elif event.type not in _KINDS:
        given = str(event.type)[:40]
        raise Refused("bad_field", f"`type` is {given!r}, not snapshot, update, trade or signal")
    if message.ts is None:
        raise Refused("bad_time", "`ts` is missing")
    if event.previous is None and event.sequence is not None:
        message.previous = max(event.sequence, 0) - 1
    number = event.lastUpdateId
    if type(number) is int and message.type == WHOLE and 0 <= number < 2**63:
        message.type, message.sequence, message.venue = FETCHED, number, "binance"
    return message


def _refusal(error: Exception, value: bytes) -> Refused:
    """The reason for an error of the JSON parser, or of an exchange's form."""
    detail = str(error)[:200]
    is_syntax = type(error) in (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
    if is_syntax and _LITERAL.search(value):
        return Refused("not_finite", NOT_FINITE)
    if is_syntax:
        return Refused("bad_json", detail)
    if re.search(r"`\$\.(ts|timestamp|recorded_ts)`", detail):
        return Refused("bad_time", detail)
    if "`$.symbol`" in detail:
        return Refused("bad_symbol", detail)
    if detail.startswith("Number out of range"):
        return Refused("not_finite", detail)
    return Refused("bad_field", detail)
