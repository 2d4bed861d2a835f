"""Keeps a feed open for each partition that the consumer group assigns to this process."""

from concurrent.futures import Future
from zoneinfo import ZoneInfo

from streamer import clock
from streamer.daemon.daemon import Daemon
from streamer.daemon.partition import Partition
from streamer.errors import Fenced
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka import topics
from streamer.sources.kafka.client import POLL_MESSAGES, TopicPartition
from streamer.sources.kafka.cursor import Clients, Cursor
from streamer.sources.kafka.feed import Feed, stored_trades
from streamer.sources.kafka.watcher import Watcher
from streamer.store.partitions import kafka_partition

RETRY_SECONDS = 1.0
_SHOW_AGAIN_SECONDS = 5.0  # as often as Kafka's own consumers commit
_FEWEST_POLLED = 4_096  # messages
_POLLED_PER_FEED = 1_024
_POLLED_PER_SYMBOL = 16


class AssignedFeeds:
    """The feeds of one connection. It claims their partitions in the store, and releases them.

    Other threads do all that needs the store, so a rebalance holds up no other partition.
    """

    def __init__(
        self, daemon: Daemon, settings: FeedSettings, clients: Clients, watcher: Watcher
    ) -> None:
        self.feeds: dict[str, Feed] = {}  # by the store's name for the partition
        self.ready: dict[Feed, None] = {}  # those that have something to serve, in turn
        self.poll_messages = _FEWEST_POLLED  # the most that one poll should return
        self._daemon = daemon
        self._settings = settings
        self._clients = clients
        self._watcher = watcher
        self._cursors: dict[TopicPartition, tuple[Cursor, Feed]] = {}
        # From its start until the feed is closed, each claim with the token of its assignment.
        self._claims: dict[TopicPartition, tuple[object, Future[Partition]]] = {}
        self._not_before: dict[TopicPartition, float] = {}
        self._shown: dict[TopicPartition, int] = {}  # the offsets that the group has been told
        self._repeats = clock.Periodic(_SHOW_AGAIN_SECONDS)

    def wake(self, partition: TopicPartition) -> Cursor:
        """The partition's cursor, whose feed now counts as ready."""
        cursor, feed = self._cursors[partition]
        self.ready[feed] = None
        return cursor

    def review(self) -> None:
        """Do all that need not be done for each batch."""
        self._watcher.check()
        self._daemon.report_topics(self._watcher.partition_counts)
        self._clients.member.poll()
        self._follow_assignment()
        for name, feed in self.feeds.items():
            if self._daemon.serves(feed.partition):
                self._follow_trade_topic(feed)
                self._daemon.report_lag(name, feed.lag())
        self.show_offsets()

        # A small poll of a backlog stays in the processor's cache while it is served. But each
        # partition and each symbol in it has a cost, such as fetching an adapter's weights.
        symbols = sum(len(feed.partition.served) for feed in self.feeds.values())
        wanted = max(_POLLED_PER_FEED * len(self.feeds), _POLLED_PER_SYMBOL * symbols)
        self.poll_messages = min(max(wanted, _FEWEST_POLLED), POLL_MESSAGES)

    def show_offsets(self) -> None:
        """Commit what is durable to the group, only so that Kafka's tools show the lag.

        The group refuses a commit during a rebalance, and nobody tells us. So offsets that stay the
        same are repeated, or a quiet partition would show a lag until its next message.
        """
        durable = {}
        for feed in self.feeds.values():
            position = feed.partition.committer.durable_position
            durable[feed.books.partition] = position.next_offset
            if feed.trades and (trades := stored_trades(position)):
                durable[trades.topic, feed.books.partition[1]] = trades.position.next_offset
        durable = {partition: offset for partition, offset in durable.items() if offset >= 0}
        if durable and (durable != self._shown or self._repeats.elapsed()):
            self._clients.member.commit(durable)
            self._shown = durable

    def abandon(self) -> None:
        """Let go of every partition without a commit. Its next owner goes on from the last."""
        for _, claim in self._claims.values():
            claim.cancel()
        for name in list(self._daemon.partitions):
            self._daemon.drop(name)

    def _follow_assignment(self) -> None:
        assigned = self._clients.member.assignment.current
        for source, (token, claim) in list(self._claims.items()):
            name = kafka_partition(*source)
            is_assigned = assigned.get(source) is token
            if name in self._daemon.partitions:
                if not is_assigned:
                    self._daemon.begin_release(name)
            elif name in self.feeds or not is_assigned:
                # Released, or taken by another. If this one missed a rebalance, Kafka will tell.
                self._close(source, RETRY_SECONDS if is_assigned else 0)
            elif claim.done():
                self._open(source, claim)
        for source, token in assigned.items():
            if source not in self._claims and clock.monotonic() >= self._not_before.get(source, 0):
                self._claims[source] = token, self._daemon.begin_claim(kafka_partition(*source))

    def _open(self, source: TopicPartition, claim: Future[Partition]) -> None:
        self._daemon.meter.beat()  # hundreds in a row take a while
        self._watcher.is_compacted(source[0])  # which it warns of
        try:
            partition = self._daemon.finish_claim(kafka_partition(*source), claim)
        except Fenced:
            self._close(source, RETRY_SECONDS)
            return
        zone = ZoneInfo(self._daemon.settings.timezone)
        feed = Feed(partition, source, self._clients, self._daemon.meter, zone)
        self.feeds[partition.name] = feed
        self._cursors[source] = feed.books, feed
        self.wake(source)

    def _follow_trade_topic(self, feed: Feed) -> None:
        """Read the partition's trades as soon as their topic has that partition."""
        topic, number = feed.books.partition
        trade_topic = None if feed.trades else topics.trade_topic_of(topic, self._settings)
        if trade_topic and number < self._watcher.partition_counts.get(trade_topic, 0):
            self._cursors[trade_topic, number] = feed.read_trades(trade_topic), feed
            self.wake((trade_topic, number))

    def _close(self, source: TopicPartition, retry_seconds: float) -> None:
        """End the claim and its feed, if it has one. The next claim waits for so long."""
        self._not_before[source] = clock.monotonic() + retry_seconds
        self._claims.pop(source)[1].cancel()
        if feed := self.feeds.pop(kafka_partition(*source), None):
            self.ready.pop(feed, None)
            for cursor in feed.cursors:
                del self._cursors[cursor.partition]
                self._clients.reader.stop_reading(cursor.partition)
