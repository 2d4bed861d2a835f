"""JSON events: ours and cryptofeed's."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.market.books import DEPTH, NO_TIME, Books
from replay.market.levels import unpack_changes
from replay.wire.rejects import MAX_DEPTH, Refused

SNAPSHOT, UPDATE = "snapshot", "update"
CRYPTOFEED_KEY = b"book"
NOT_FINITE = "a price or size is NaN or infinite"
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_LITERAL = re.compile(rb"[\[,:]\s*-?(NaN|nan|Infinity|inf)\s*[\],}]")


class Level(msgspec.Struct, array_like=True, gc=False):
    """Further items, such as a count of orders, are skipped."""

    price: float
    size: float


class Event(msgspec.Struct, gc=False):
    """A whole book, or with a `type` a message for the book builder."""

    symbol: str | int | None = None
    ts: int | float | str | None = None
    bids: list[Level] | None = None
    asks: list[Level] | None = None
    recorded_ts: Int64 = NO_TIME
    type: str | None = None
    sequence: Int64 | None = None
    previous: Int64 | None = None
    timestamp: int | float | str | None = None


class _Sides(msgspec.Struct, gc=False):
    bid: dict[float, float] | list[Level] = []
    ask: dict[float, float] | list[Level] = []


class _Cryptofeed(msgspec.Struct, gc=False):
    exchange: str | None = None
    receipt_timestamp: float | None = None
    book: _Sides | None = None
    delta: _Sides | None = None


class _Names(msgspec.Struct):
    symbol: Any = None
    exchange: Any = None
    receipt_timestamp: Any = None


# Lax decoding takes numbers that are written as strings.
decode_event = msgspec.json.Decoder(Event, strict=False).decode
_decode_cryptofeed = msgspec.json.Decoder(_Cryptofeed, strict=False).decode
# MessagePack lays the floats out at fixed places, where compiled code reads them with no Python for each level.
packer = msgspec.msgpack.Encoder()


def complete(event: Event, value: bytes) -> None:
    """Give both sides to an event that lacks one: it is an update of the other, or cryptofeed's."""
    if event.bids is None and event.asks is None:
        _from_cryptofeed(event, _decode_cryptofeed(value))
    elif event.type is None:
        raise Refused("bad_field", f"`{'bids' if event.bids is None else 'asks'}` is missing")
    event.bids, event.asks = event.bids or [], event.asks or []


def changes_of(asks: Sequence[Level], bids: Sequence[Level]) -> NDArray[np.float64]:
    """(levels, 3) side, price and size, for the book builder."""
    changes = np.empty((len(asks) + len(bids), 3))
    if not unpack_changes(packer.encode((asks, bids)), changes):
        raise Refused("not_finite", NOT_FINITE)
    return changes


def too_deep() -> Refused:
    return Refused("too_deep", f"a side has over {MAX_DEPTH} levels")


def refusal(error: Exception, value: bytes) -> Refused:
    """The reason for an error of the JSON parser."""
    detail = str(error)[:200]
    if isinstance(error, msgspec.ValidationError):
        if re.search(r"`\$\.(ts|timestamp|recorded_ts)`", detail):
            return Refused("bad_time", detail)
        if "`$.symbol`" in detail:
            return Refused("bad_symbol", detail)
        return Refused(
            "not_finite" if detail.startswith("Number out of range") else "bad_field", detail
        )
    return (
        Refused("not_finite", NOT_FINITE) if _LITERAL.search(value) else Refused("bad_json", detail)
    )


def named_symbol(value: bytes) -> str | None:
    """The symbol of a message that is JSON but no event."""
    try:
        names = msgspec.json.decode(value, type=_Names)
    except (ValueError, RecursionError):
        return None
    if not isinstance(names.symbol, str | int):
        return None
    return (
        f"{names.exchange}:{names.symbol}"
        if names.exchange and names.receipt_timestamp
        else str(names.symbol)
    )


def encode_json(books: Books) -> list[bytes]:
    """One message for each event."""
    sides = books.levels.reshape(-1, DEPTH, 2, 2)
    asks, bids = _lists(sides[:, :, 0]), _lists(sides[:, :, 1])
    recorded = [NO_TIME] * len(books) if books.recorded_ns is None else books.recorded_ns.tolist()
    symbols = [books.symbols[number] for number in books.symbol_id.tolist()]
    return list(map(_encode, map(_Written, symbols, books.ts_ns.tolist(), bids, asks, recorded)))


class _Written(msgspec.Struct, gc=False, omit_defaults=True):
    symbol: str
    ts: int
    bids: list[Level]
    asks: list[Level]
    recorded_ts: int = NO_TIME


def _encode(event: _Written) -> bytes:
    if event.recorded_ts == NO_TIME:
        event.recorded_ts = NO_TIME  # msgspec tells a default by identity
    return msgspec.json.encode(event)


def _lists(side: NDArray[np.float64]) -> list[list[Level]]:
    present = ~(np.isnan(side[:, :, 0]) & np.isnan(side[:, :, 1]))
    levels = list(map(Level, side[:, :, 0][present].tolist(), side[:, :, 1][present].tolist()))
    ends = present.sum(axis=1).cumsum().tolist()
    return [levels[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _from_cryptofeed(event: Event, message: _Cryptofeed) -> None:
    sides = message.book or message.delta
    if sides is None or message.exchange is None:
        raise Refused("bad_field", "`bids` and `asks` are missing")
    if event.symbol is None:
        raise Refused("bad_symbol", "`symbol` is missing")
    event.symbol = f"{message.exchange}:{event.symbol}"
    event.ts = event.timestamp or message.receipt_timestamp
    event.type = SNAPSHOT if message.book else UPDATE
    event.bids, event.asks = (
        side if isinstance(side, list) else list(map(Level, side, side.values()))
        for side in (sides.bid, sides.ask)
    )
