"""A bounded sample of a stream of events, in long unbroken stretches."""

import heapq
import zlib

import numpy as np
from numpy.typing import NDArray

from adapters.history import History
from adapters.spec import LabelRule
from replay.market.books import Books, concat
from streamer.engine.engine import published_labels

STRETCH = 8_192  # events
Key = tuple[int, str, int]  # a stretch's lot, symbol and number


class Sample:
    """Each stretch draws a lot from its name, and the lowest lots that fit stay. So neither the order in which
    events are added nor their batching matters. Stretches from `kept_from` on stay before all others."""

    def __init__(self, most_events: int, kept_from: int | None = None) -> None:
        self._most, self._kept_from = most_events, kept_from
        self._stretches: dict[Key, list[Books]] = {}
        self._highest: list[tuple[int, Key]] = []  # a heap
        self._events, self._lost_from = 0, 1 << 32

    def wants(self, symbol: str, seq: NDArray[np.int64]) -> bool:
        return any(
            self._key(symbol, int(number))[0] < self._lost_from
            for number in np.unique(seq // STRETCH)
        )

    def add(self, events: Books) -> None:
        assert events.seq is not None
        number = events.seq // STRETCH
        order = np.lexsort((events.seq, events.symbol_id))
        edges = np.flatnonzero(np.diff(number[order]) | np.diff(events.symbol_id[order])) + 1
        for rows in filter(len, np.split(order, edges)):
            key = self._key(events.symbols[events.symbol_id[rows[0]]], int(number[rows[0]]))
            if key[0] < self._lost_from:
                self._keep(key, events[rows])

    def histories(self, rule: LabelRule) -> list[History]:
        """One per symbol, in order of name. The sample is empty afterwards."""
        by_symbol: dict[str, list[Books]] = {}
        while self._stretches:
            (_, symbol, _), pieces = self._stretches.popitem()
            by_symbol.setdefault(symbol, []).extend(pieces)
        return [_history(symbol, by_symbol.pop(symbol), rule) for symbol in sorted(by_symbol)]

    def _key(self, symbol: str, number: int) -> Key:
        newest = self._kept_from is not None and number >= self._kept_from // STRETCH
        return (
            -1 if newest else zlib.crc32(f"{symbol} {number}".encode()) * 2654435761 % (1 << 32),
            symbol,
            number,
        )

    def _keep(self, key: Key, piece: Books) -> None:
        if key not in self._stretches:
            heapq.heappush(self._highest, (-key[0], key))
        piece.symbols, piece.symbol_id = (key[1],), np.zeros(len(piece), np.int32)
        self._stretches.setdefault(key, []).append(piece)
        self._events += len(piece)
        while self._events > self._most:
            _, lost = heapq.heappop(self._highest)
            self._events -= sum(map(len, self._stretches.pop(lost)))
            self._lost_from = lost[0]


def _history(symbol: str, pieces: list[Books], rule: LabelRule) -> History:
    events = concat(sorted(pieces, key=lambda piece: 0 if piece.seq is None else int(piece.seq[0])))
    assert events.seq is not None
    fresh = (events.seq == events.run) | (np.diff(events.seq, prepend=-2) != 1)
    published = published_labels(events, rule.horizon) if rule.kind == "published" else None
    return History(symbol, events.source_ns, fresh, events.levels, published)
