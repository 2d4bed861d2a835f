"""Reservoir sampling of a stream of events, so that a training's memory is bounded.

Whole stretches of events stay or go, because inputs and targets need their neighbours.
"""

import heapq
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from adapters.history import History, Trades
from adapters.spec import LabelRule
from replay.market.books import Books, concat
from replay.market.hours import Market, market_of

STRETCH = 8_192  # events
_Key = tuple[int, str, int]  # a stretch's priority (the lowest stay), symbol and number
_TradePiece = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]  # seq, time, values
_TRADES_PER_EVENT = 8  # so many take about as much memory as one book
_PRIORITIES = 1 << 32
_MIXER = 2_654_435_761  # Knuth's multiplier; the checksums of neighbouring names are too alike


class Reservoir:
    """Keeps at most `most_events` events, and at most eight times as many trades between them.

    Each stretch gets a priority from a hash of its symbol and number, and when room runs out the
    highest goes. So it does not matter in which order or batches events are added. The stretches
    from the `seq` `kept_from` on go only after all others, and the very last one never goes.
    """

    def __init__(self, most_events: int, kept_from: int | None = None) -> None:
        self._most_events = most_events
        self._kept_from = kept_from
        self._books: dict[_Key, list[Books]] = {}
        self._trades: dict[_Key, list[_TradePiece]] = {}
        self._next_to_go: list[tuple[int, _Key]] = []  # a heap
        self._event_count = 0
        self._trade_count = 0
        self._dropped_from = _PRIORITIES  # a stretch of this priority or above has no place

    def wants(self, symbol: str, seq: NDArray[np.int64]) -> bool:
        """Tell whether any of these events could stay, and so is worth reading."""
        numbers = np.unique(seq // STRETCH).tolist()
        return any(self._key(symbol, number)[0] < self._dropped_from for number in numbers)

    def add(self, rows: Books) -> None:
        """Offer events, trades or both. A trade has the `seq` of the event that it precedes."""
        if not len(rows):
            return
        assert rows.seq is not None
        number = rows.seq // STRETCH
        is_trade = rows.is_trade
        order = np.lexsort((rows.seq, rows.symbol_id, is_trade))
        changes = np.diff(number[order]) | np.diff(rows.symbol_id[order]) | np.diff(is_trade[order])
        for stretch in np.split(order, np.flatnonzero(changes) + 1):
            first = stretch[0]
            key = self._key(rows.symbols[rows.symbol_id[first]], int(number[first]))
            if key[0] >= self._dropped_from:
                continue
            if key not in self._books and key not in self._trades:
                heapq.heappush(self._next_to_go, (-key[0], key))
            if rows.trade is not None and is_trade[first]:
                piece = (rows.seq[stretch], rows.source_ns[stretch], rows.trade[stretch])
                self._trades.setdefault(key, []).append(piece)
                self._trade_count += len(stretch)
            else:
                self._keep(key, rows[stretch])
            self._drop_excess()

    def histories(
        self, rule: LabelRule, markets: Sequence[Market] = (), sampling: str | None = None
    ) -> list[History]:
        """Give one history per symbol, in order of name. It is empty afterwards."""
        books: dict[str, list[Books]] = {}
        trades: dict[str, list[_TradePiece]] = {}
        for key in list(self._books):
            books.setdefault(key[1], []).extend(self._books.pop(key))
            trades.setdefault(key[1], []).extend(self._trades.pop(key, []))
        return [
            _history(books.pop(symbol), trades[symbol], rule, market_of(symbol, markets), sampling)
            for symbol in sorted(books)
        ]

    def _key(self, symbol: str, number: int) -> _Key:
        if self._kept_from is not None and number >= self._kept_from // STRETCH:
            return -1 - number, symbol, number
        priority = zlib.crc32(f"{symbol} {number}".encode()) * _MIXER % _PRIORITIES
        return priority, symbol, number

    def _keep(self, key: _Key, piece: Books) -> None:
        piece.symbols = (key[1],)
        piece.symbol_id = np.zeros(len(piece), np.int32)
        piece.trade = None
        self._books.setdefault(key, []).append(piece)
        self._event_count += len(piece)

    def _drop_excess(self) -> None:
        while len(self._next_to_go) > 1 and (
            self._event_count > self._most_events
            or self._trade_count > _TRADES_PER_EVENT * self._most_events
        ):
            _, dropped = heapq.heappop(self._next_to_go)
            self._event_count -= sum(map(len, self._books.pop(dropped, [])))
            self._trade_count -= sum(len(seq) for seq, _, _ in self._trades.pop(dropped, []))
            self._dropped_from = dropped[0]


def _history(
    pieces: list[Books],
    trades: list[_TradePiece],
    rule: LabelRule,
    market: Market,
    sampling: str | None,
) -> History:
    events = concat(sorted(pieces, key=lambda piece: 0 if piece.seq is None else piece.seq[0]))
    events = _in_order_of_time(events)
    assert events.seq is not None
    ts_ns = events.source_ns
    fresh = (events.seq == events.run) | (np.diff(events.seq, prepend=-2) != 1)
    fresh[1:] |= ts_ns[1:] > market.closes(ts_ns[:-1])
    published = events.published_labels(rule.horizon) if rule.given else None
    among_events = _trades_among(events.seq, trades) if trades else None
    return History(
        events.symbols[0], ts_ns, fresh, events.levels, published, among_events, sampling
    )


def _in_order_of_time(events: Books) -> Books:
    """The runs in the order of their first times, since a backfill is served after later days.

    Where two runs cover the same time, only the first is kept. Otherwise the gate could judge an
    adapter on a copy of what it has learnt from.
    """
    ts_ns = events.source_ns
    if (np.diff(ts_ns) >= 0).all():
        return events
    assert events.run is not None
    _, first_rows, run_number = np.unique(events.run, return_index=True, return_inverse=True)
    order = np.argsort(ts_ns[first_rows][run_number], kind="stable")
    return events[order[ts_ns[order] == np.maximum.accumulate(ts_ns[order])]]


def _trades_among(event_seq: NDArray[np.int64], pieces: list[_TradePiece]) -> Trades:
    """Keep the trades that precede one of the events, in their order of arrival."""
    seq, ts_ns, values = (np.concatenate(column) for column in zip(*pieces, strict=True))
    kept = np.flatnonzero(np.isin(seq, event_seq))
    by_seq = np.argsort(event_seq)
    before = by_seq[event_seq.searchsorted(seq[kept], sorter=by_seq)]
    order = np.argsort(before, kind="stable")
    return Trades(before[order], ts_ns[kept[order]], values[kept[order]])
