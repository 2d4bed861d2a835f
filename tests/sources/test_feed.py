"""The order in which a book topic and a trade topic are served, whatever the order of fetching."""

import json
import random
import time
from datetime import UTC
from types import SimpleNamespace

import pytest

from streamer.daemon.meter import Meter
from streamer.sources.kafka import cursor
from streamer.sources.kafka.client import Fetched
from streamer.sources.kafka.cursor import Clients
from streamer.sources.kafka.feed import Feed
from streamer.store.state import Position

BOOKS, TRADES = ("books", 0), ("trades", 0)
FIELDS = {
    BOOKS: {"bids": [[1, 1]], "asks": [[2, 1]]},
    TRADES: {"type": "trade", "price": 1, "size": 1},
}


class Logs:
    """Two partitions in memory, as a member and a reader. A message's time is its timestamp."""

    def __init__(self, times):
        self.times = times
        self.next_offsets = {}

    def bounds(self, partition):
        return 0, len(self.times[partition])

    def first_since(self, partition, record_ms):
        return next((at for at, ms in enumerate(self.times[partition]) if ms >= record_ms), None)

    def read_from(self, partition, offset):
        self.next_offsets[partition] = offset

    def stop_reading(self, partition):
        del self.next_offsets[partition]

    def lag(self, partition, known_end=0):
        return len(self.times[partition]) - self.next_offsets[partition]

    def fetch(self, reading, most):
        """Give the cursor some messages, unless it has paused or has them all."""
        partition = reading.partition
        if partition not in self.next_offsets or not self.lag(partition):
            return
        start = self.next_offsets[partition]
        times = self.times[partition][start : start + most]
        self.next_offsets[partition] += len(times)
        values = [json.dumps({"ts": ms} | FIELDS[partition]).encode() for ms in times]
        reading.add(Fetched(range(start, start + len(times)), [b"A"] * len(times), values, times))


def start(logs, served, position):
    """A feed whose partition only notes each row's time, and whether it is a trade."""
    newcomers = SimpleNamespace(is_waiting=False, knows=lambda rows: True)
    partition = SimpleNamespace(
        position=position, source_state=b"", undecoded=(), newcomers=newcomers
    )

    def serve(batch, position):
        partition.position = position
        times = (batch.books.ts_ns // 10**6).tolist()
        served.extend(zip(times, batch.books.is_trade.tolist(), strict=True))

    partition.serve = serve
    feed = Feed(partition, BOOKS, Clients(logs, logs, lambda topic: False), Meter(1), UTC)
    feed.read_trades("trades")
    return feed


@pytest.mark.parametrize("seed", range(10))
def test_a_backlog_is_served_in_kafkas_order_across_restarts(seed, monkeypatch):
    monkeypatch.setattr(cursor, "_MAX_QUEUED_BYTES", 8_000)
    draw = random.Random(seed)
    times = draw.sample(range(1_700_000_000_000, 1_700_000_009_000), 500)
    logs = Logs({BOOKS: sorted(times[: 400 - 30 * seed]), TRADES: sorted(times[400 - 30 * seed :])})
    served = []
    feed = start(logs, served, Position())
    for _ in range(600):
        logs.fetch(draw.choice(feed.cursors), draw.randint(1, 40))
        feed.serve_next()
        if draw.random() < 0.02:
            feed = start(logs, served, feed.partition.position)
    assert served == sorted((ms, ms in logs.times[TRADES]) for ms in times)


def test_live_books_do_not_wait_for_trades():
    now_ms = int(time.time() * 1000) + 60_000
    logs = Logs({BOOKS: [now_ms, now_ms + 2], TRADES: [now_ms + 1]})
    served = []
    feed = start(logs, served, Position())
    for reading in feed.cursors:
        logs.fetch(reading, 2)
        assert feed.serve_next()
    assert served == [(now_ms, False), (now_ms + 2, False), (now_ms + 1, True)]


def test_a_trade_topic_that_is_added_later_is_read_from_the_time_of_the_books():
    logs = Logs({BOOKS: [1_700_000_000_005], TRADES: [1_700_000_000_001, 1_700_000_000_009]})
    served = []
    feed = start(logs, served, Position(1, 0, 1_700_000_000_005))
    for reading in feed.cursors:
        logs.fetch(reading, 9)
    feed.serve_next()
    assert served == [(1_700_000_000_009, True)]
