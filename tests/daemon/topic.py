"""A topic in memory, and daemons in the test's own process that read it through Kafka's feed."""

from contextlib import contextmanager
from datetime import UTC

from replay.market.books import Books
from replay.wire.encoder import encode_json
from streamer import clock
from streamer.daemon.source import Checkpoint
from streamer.sources.kafka.client import Fetched
from streamer.sources.kafka.cursor import Clients
from streamer.sources.kafka.feed import Feed
from streamer.store.partitions import topic_of
from tests.local import live
from tests.markets import stored

ROUND_SECONDS = 0.6  # after which a replica reads the others' commits again


class Topic:
    def __init__(self, partitions, began_ms=None):
        self.logs = [[] for _ in range(partitions)]  # of (value, Kafka's timestamp)
        self.held_at = {}  # by partition: the offset from which nothing can be fetched for now
        self._began_ms = clock.now_ns() // 10**6 - 3_600_000 if began_ms is None else began_ms

    def put(self, number, rows, written=None):
        """Append books or messages now, or as written so many seconds into the last hour."""
        values = encode_json(rows) if isinstance(rows, Books) else rows
        ms = clock.now_ns() // 10**6 if written is None else self._began_ms + int(1000 * written)
        self.logs[number] += [(value, ms) for value in values]


class Replica:
    """A daemon with some of the topic's partitions. It is also the Kafka client of their feeds."""

    def __init__(self, run, topic, numbers):
        self.run = run
        self.daemon = run.daemon
        self._topic = topic
        self._next = {}
        self.daemon.report_topics({"books": len(topic.logs)})
        clients = Clients(self, self, lambda topic: False)
        self.feeds = {
            number: Feed(run.partition(number), ("books", number), clients, self.daemon.meter, UTC)
            for number in numbers
        }
        run.checkpoint = lambda name: Checkpoint(self._feed(name).decoder.dump())
        run.set_books = lambda name, symbols, state: self._feed(name).decoder.adopt(state, symbols)

    def bounds(self, partition):
        return 0, len(self._topic.logs[partition[1]])

    def read_from(self, partition, offset):
        self._next[partition[1]] = offset

    def lag(self, partition, known_end=0):
        return len(self._topic.logs[partition[1]]) - self._next[partition[1]]

    def serve(self):
        """One turn of the serving loop, until nothing more can be served."""
        for number, feed in self.feeds.items():
            start = self._next[number]
            if messages := self._topic.logs[number][start : self._topic.held_at.get(number)]:
                values, times = zip(*messages, strict=True)
                self._next[number] += len(values)
                offsets = range(start, self._next[number])
                feed.books.add(Fetched(offsets, [None] * len(values), values, times))
            while not feed.partition.is_full and feed.serve_next():
                pass
            self.daemon.report_lag(feed.partition.name, feed.lag())

    def newest_seq(self, symbol):
        return max((row["seq"] for row in self.run.sent() if row["symbol"] == symbol), default=None)

    def _feed(self, name):
        return self.feeds[topic_of(name)[1]]


@contextmanager
def replica(path, topic, *numbers, **given):
    """A replica of these partitions, or of all. It ends as a killed one does."""
    with live(path, adapt=False, **given) as run:
        yield Replica(run, topic, numbers or range(len(topic.logs)))


def let_pass(seconds, *replicas):
    """Let the replicas work for so long. The test needs the fixture `advance`."""
    for _ in range(round(seconds / ROUND_SECONDS)):
        for each in replicas:
            each.serve()
            each.run.settle()
            each.serve()
        clock.advance(ROUND_SECONDS)
    for each in replicas:
        each.run.settle()


def rejected(path):
    """The reason and the partition of each stored reject."""
    if not list(path.glob("rejects/*/*")):
        return []
    rows = stored(path, "rejects").select(["reason", "partition"]).to_pylist()
    return [tuple(row.values()) for row in rows]
