"""Captures of Binance's depth streams: each line is a message, which may follow the local time in ns."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.files.formats.files import File, sequels
from replay.files.formats.reading import Reading
from replay.files.merge import Stream
from replay.market.books import Books
from replay.market.builder import Builder, Fit
from replay.market.epochs import parse_time
from replay.wire.events import Level, changes_of
from replay.wire.rejects import Refused

_START = re.compile(
    rb'(\xef\xbb\xbf)?\s*(\d+ )?\{[^\n]*("stream"\s*:\s*"\w+@|"depthUpdate"|"lastUpdateId"|"result"\s*:\s*null)'
)
_PARTIAL = re.compile(r"@depth\d")  # a stream of the best levels, whole each time
_EARLY_UPDATES = (
    2000  # kept for each symbol, as a snapshot arrives later than the updates that follow it
)


class _Message(msgspec.Struct, gc=False):
    stream: str = ""
    data: "_Message | None" = None
    time: int | None = msgspec.field(default=None, name="E")
    s: str | None = None
    first: int | None = msgspec.field(default=None, name="U")
    last: int | None = msgspec.field(default=None, name="u")
    pu: int | None = None  # futures only: `last` of the update before
    a: list[Level] = []
    b: list[Level] = []
    snapshot_id: int | None = msgspec.field(default=None, name="lastUpdateId")
    symbol: str | None = None
    asks: list[Level] = []
    bids: list[Level] = []


_decode = msgspec.json.Decoder(_Message, strict=False).decode


def recognises(file: File, head: bytes) -> bool:
    return _START.match(head) is not None


def streams(files: Sequence[File], reading: Reading) -> list[Stream]:
    """A capture goes on from one day's file to the next, with no new snapshot."""
    return [Stream(str(series[0]), partial(_read, series, reading)) for series in sequels(files)]


def _read(files: Sequence[File], reading: Reading) -> Iterator[Books]:
    capture = _Capture()
    for file in files:
        for lines in file.lines(reading.block_bytes):
            for number, line in lines:
                try:
                    capture.add(line)
                except (ValueError, Refused) as error:
                    raise file.error(
                        error.detail if isinstance(error, Refused) else error, f"line {number}"
                    ) from None
            yield capture.books()
        for symbol in sorted(capture.gaps):
            reading.note(
                file, f"{symbol} lacks updates, and is passed over until its next snapshot"
            )
    if not capture.symbols:
        raise files[0].error("it has no depth snapshot (`lastUpdateId`) that its updates follow")


class _Capture:
    """Each update gives a book. A snapshot only sets the start, as it may have no time and comes late."""

    def __init__(self) -> None:
        self.symbols: dict[str, int] = {}
        self.gaps: set[str] = set()
        self._builder = Builder()
        self._early: dict[str, deque[_Message]] = defaultdict(partial(deque, maxlen=_EARLY_UPDATES))
        self._nameless: _Message | None = None
        self._lost: set[str] = set()
        self._rows: list[tuple[int, int, bool]] = []
        self._levels: list[NDArray[np.float64]] = []

    def add(self, line: bytes) -> None:
        if b"depthUpdate" not in line and b"lastUpdateId" not in line:
            if not line.rstrip().endswith((b"}", b"]")):
                raise ValueError("the message is cut off")
            return
        local, brace, rest = line.partition(b"{")
        outer = _decode(brace + rest)
        message = outer.data or outer
        if _PARTIAL.search(outer.stream):
            changes = changes_of(message.asks or message.a, message.bids or message.b)
            symbol = message.s or outer.stream.partition("@")[0].upper()
            self._emit(
                symbol,
                message.time or local.decode().strip(),
                self._builder.apply_one(f"{symbol}@", changes, True, None),
            )
        elif message.snapshot_id is not None:
            self._snapshot(message)
        else:
            self._update(message)

    def books(self) -> Books:
        if not self._rows:
            return Books.empty()
        symbol_id, ts_ns, lost = zip(*self._rows, strict=True)
        books = Books(
            tuple(self.symbols),
            np.array(symbol_id, np.int32),
            np.array(ts_ns),
            np.concatenate(self._levels),
            after_loss=np.array(lost),
        )
        self._rows, self._levels = [], []
        return books

    def _snapshot(self, message: _Message) -> None:
        """Spot snapshots name no symbol."""
        candidates = [message.symbol] if message.symbol else list(self._early)
        if len(candidates) > 1:
            raise ValueError(
                "the snapshot names no symbol, and the capture has several; keep one symbol to a file"
            )
        if not candidates:
            self._nameless = message
        elif self._builder.check(symbol := candidates[0]) is Fit.NO_SNAPSHOT:
            self._builder.apply_one(
                symbol, changes_of(message.asks, message.bids), True, message.snapshot_id
            )
            for update in self._early.pop(symbol, ()):
                self._update(update)
            self._early.setdefault(symbol, deque(maxlen=_EARLY_UPDATES))

    def _update(self, message: _Message) -> None:
        if (
            message.s is None
            or message.first is None
            or message.last is None
            or message.time is None
        ):
            raise ValueError("a depthUpdate needs `s`, `E`, `U` and `u`")
        early = self._early[message.s]
        if self._nameless:
            snapshot, self._nameless = self._nameless, None
            self._snapshot(snapshot)
            early = self._early[message.s]
        fit = self._builder.check(
            message.s, message.first - 1 if message.pu is None else message.pu, message.last
        )
        if fit is Fit.FOLLOWS:
            self._emit(
                message.s,
                message.time,
                self._builder.apply_one(
                    message.s, changes_of(message.a, message.b), False, message.last
                ),
            )
        elif fit is not Fit.STALE:
            early.append(message)
        if fit is Fit.GAP:
            self.gaps.add(message.s)
            self._lost.add(message.s)

    def _emit(self, symbol: str, time: int | str, levels: NDArray[np.float64]) -> None:
        self._rows.append(
            (
                self.symbols.setdefault(symbol, len(self.symbols)),
                parse_time(time),
                symbol in self._lost,
            )
        )
        self._levels.append(levels)
        self._lost.discard(symbol)
