"""Parsed messages gathered into columns, from a capture's lines or from Kafka's."""

import math
import re
import zlib
from functools import lru_cache

import msgspec
import numpy as np

from replay.feeds.forms import Level, Message
from replay.market.books import NO_TIME
from replay.market.exchange_rules import HEARTBEAT, HEARTBEATS_ASKED
from replay.market.levels import ASK, BID
from replay.market.messages import COUNT, FETCHED, HEADER, NO_NUMBER, TRADE, Messages
from replay.market.signals import NAME

COUNTED = b'"sequence_num"'
_COUNT = re.compile(COUNTED + rb"\s*:\s*(\d{1,18})")
# MessagePack lays levels out at fixed places, where NumPy reads them with no Python for each.
_encode = msgspec.msgpack.Encoder().encode
_PACKED = np.dtype([("", "V2"), ("price", ">f8"), ("", "V1"), ("size", ">f8")])


class Gathered:
    """The messages of one batch, kept in lists so that their arrays are made once."""

    def __init__(self) -> None:
        self.symbols: dict[str, int] = {}
        self._header: list[int] = []  # the fields of HEADER, message after message
        self._columns: list[int] = []  # the symbol, time and origin of each
        self._trades: list[float] = []  # the price, size and side of each trade
        self._signals: dict[int, bytes] = {}  # their names, by row
        self._levels: list[Level] = []  # the latest, which are packed a thousand at a time
        self._packed = bytearray()  # all before those, as _PACKED
        self._end = 0  # how many levels there are in all
        self._counts: list[int] = []  # of asks and of bids, for each message but a trade
        self._own: dict[int, tuple[int, bool]] = {}  # `recorded_ns` and `after_loss`, by row

    def __len__(self) -> int:
        return len(self._columns) // 3

    def add(self, symbol: str | None, message: Message, ts_ns: int, origin: int) -> None:
        """Add one message. `symbol` may be None for the kinds LOST_ANY and COUNT."""
        start = self._end
        if message.type == TRADE:
            self._trades += (message.price, message.size, message.side)
            if message.signal:
                self._signals[len(self)] = message.signal
        else:
            self._levels += message.asks
            self._levels += message.bids
            self._counts += (len(message.asks), len(message.bids))
            self._end += len(message.asks) + len(message.bids)
            if len(self._levels) > 1000:
                self._pack()
        if message.after_loss or message.recorded_ns != NO_TIME:
            self._own[len(self)] = (message.recorded_ns, message.after_loss)
        self._header += (
            message.type,
            NO_NUMBER if message.previous is None else message.previous,
            NO_NUMBER if message.sequence is None else message.sequence,
            start,
            self._end,
            _channel(message.venue, message.channel, message.type) if message.venue else 0,
        )
        symbol_id = 0 if symbol is None else self.symbols.setdefault(symbol, len(self.symbols))
        self._columns += (symbol_id, ts_ns, origin)

    def add_count(self, text: bytes, ts_ns: int, origin: int) -> None:
        """Note a text's place in its connection's count, if it has one."""
        if found := _COUNT.search(text):
            flags = HEARTBEATS_ASKED * (text.find(b"heartbeats") >= 0)
            flags |= HEARTBEAT * (text.find(b"heartbeat_counter") >= 0)
            self.add(
                None, Message(type=COUNT, sequence=int(found[1]), previous=flags), ts_ns, origin
            )

    def messages(self) -> tuple[Messages, list[int]]:
        """The columns, and the rows in which a price or size is not finite."""
        symbol_id, ts_ns, origin = np.array(self._columns, np.int64).reshape(-1, 3).T.copy()
        rows = (tuple(self.symbols) or ("",), symbol_id.astype(np.int32), ts_ns)
        header = np.array(self._header, np.int64).view(HEADER)
        changes = np.empty((self._end, 3))
        messages = Messages(*rows, np.empty((len(self), 0)), header=header, changes=changes)
        messages.origin = origin
        spoilt = []
        if self._end:
            self._pack()
            levels = np.frombuffer(self._packed, _PACKED)
            changes[:, 0] = np.array([ASK, BID] * (len(self._counts) // 2)).repeat(self._counts)
            changes[:, 1] = levels["price"]
            changes[:, 2] = levels["size"]
            if len(bad := (~np.isfinite(changes)).ravel().nonzero()[0]):
                spoilt += header["end"].searchsorted(bad // 3, "right").tolist()
        if self._trades:
            trades = (messages.kind == TRADE).nonzero()[0]
            messages.trade = np.full((len(self), 3), np.nan)
            messages.trade[trades] = np.array(self._trades).reshape(-1, 3)
            if not all(map(math.isfinite, self._trades)):
                spoilt += trades[~np.isfinite(messages.trade[trades]).all(axis=1)].tolist()
        if self._signals:
            messages.signal = np.zeros(len(self), NAME)
            messages.signal[list(self._signals)] = list(self._signals.values())
        if self._own:
            own = np.full((2, len(self)), [[NO_TIME], [False]])
            own.T[list(self._own)] = list(self._own.values())
            messages.recorded_ns = own[0] if (own[0] != NO_TIME).any() else None
            messages.after_loss = own[1] != 0
        return messages.summed() if self._end else messages, sorted(set(spoilt))

    def _pack(self) -> None:
        packed = _encode(self._levels)
        self._packed += packed[len(packed) - _PACKED.itemsize * len(self._levels) :]
        self._levels = []


@lru_cache(4096)
def _channel(venue: str, name: str | None, kind: int) -> int:
    """A channel's number in HEADER: above 0 if it has a name, and so a book of its own."""
    number = 1 + zlib.crc32(f"{venue} {name} {kind == FETCHED}".encode())
    return number if name else -number
