"""The serving loop on one connection to Kafka."""

import time
from collections.abc import Callable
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
from streamer.sources.kafka.output import Output
from streamer.sources.kafka.watcher import Watcher
from streamer.store.partitions import kafka_partition

RETRY_SECONDS = 1.0
_POLL_SECONDS = 0.05
_FULL_SECONDS = 0.002  # between looks at a partition that can take no more for now
_REVIEW_SECONDS = 0.2
_SHOW_AGAIN_SECONDS = 5.0  # as often as Kafka's own consumers commit
_FEWEST_POLLED = 4_096  # messages
_POLLED_PER_FEED = 1_024
_POLLED_PER_SYMBOL = 16


class ServingLoop:
    """Fetches and serves the partitions that the consumer group assigns to this process."""

    def __init__(
        self,
        daemon: Daemon,
        settings: FeedSettings,
        clients: Clients,
        output: Output,
        watcher: Watcher,
    ) -> None:
        self.feeds: dict[str, Feed] = {}  # by the store's name for the partition
        self.output = output
        self._daemon = daemon
        self._settings = settings
        self._clients = clients
        self._watcher = watcher
        self._cursors: dict[TopicPartition, tuple[Cursor, Feed]] = {}
        self._queued: dict[Feed, None] = {}  # the feeds that have something to serve, in turn
        self._tokens: dict[TopicPartition, object] = {}  # of the assignments that are served
        self._claims: dict[TopicPartition, tuple[object, Future[Partition]]] = {}  # under way
        self._not_before: dict[TopicPartition, float] = {}
        self._shown: dict[TopicPartition, int] = {}  # the offsets that the group has been told
        self._repeats = clock.Periodic(_SHOW_AGAIN_SECONDS)
        self._review_at = 0.0
        self._poll_messages = _FEWEST_POLLED

    def run(self, stopping: Callable[[], bool]) -> None:
        while not stopping():
            if not self._serve():
                self._fetch()
                self._serve()
            self.output.push()
            self._daemon.tick()
            if clock.monotonic() >= self._review_at:
                self._review()
                self._review_at = clock.monotonic() + _REVIEW_SECONDS
        self._daemon.release_all()
        self._show_offsets()

    def abandon(self) -> None:
        """Let go of every partition without a commit. Its next owner goes on from the last."""
        self.output.abandon()
        for _, claim in self._claims.values():
            claim.cancel()
        for name in list(self._daemon.partitions):
            self._daemon.drop(name)

    def _fetch(self) -> None:
        full = sum(feed.partition.is_full for feed in self._queued)
        if full and full == len(self.feeds):
            time.sleep(_FULL_SECONDS)
            return
        # Predictions that a swap holds back leave as soon as its commit is durable.
        awaits_commit = full or any(feed.partition.swaps.withheld for feed in self.feeds.values())
        seconds = _FULL_SECONDS if awaits_commit else _POLL_SECONDS
        polled = self._clients.reader.poll(seconds, self._poll_messages)
        for partition, fetched in polled.fetched.items():
            self._watcher.heard_at = clock.monotonic()
            self._cursor(partition).add(fetched)
        for partition, next_offset in polled.unreadable.items():
            self._cursor(partition).skip(next_offset)
        for partition in polled.out_of_range:
            self._cursor(partition).seek()

    def _cursor(self, partition: TopicPartition) -> Cursor:
        cursor, feed = self._cursors[partition]
        self._queued[feed] = None
        return cursor

    def _serve(self) -> bool:
        """Serve a batch of each partition that has one. Returns whether any had."""
        served = False
        for feed in list(self._queued):
            if self._is_owned(feed) and not feed.partition.is_full:
                self.output.wait_for_room()
                served |= feed.serve_next()
            if not (feed.partition.undecoded or any(cursor.queue for cursor in feed.cursors)):
                del self._queued[feed]
        return served

    def _review(self) -> None:
        """All that need not be done for each batch."""
        self._watcher.check()
        self._daemon.report_topics(self._watcher.partition_counts)
        self._clients.member.poll()
        self._follow_assignment()
        for name, feed in self.feeds.items():
            if self._is_owned(feed):
                self._follow_trade_topic(feed)
                self._daemon.report_lag(name, feed.lag())
        self._show_offsets()
        self._size_polls()

    def _size_polls(self) -> None:
        """A small poll of a backlog stays in the processor's cache while it is served.

        But each partition and each symbol in it has a cost, such as fetching an adapter's weights.
        """
        symbols = sum(len(feed.partition.served) for feed in self.feeds.values())
        wanted = max(_POLLED_PER_FEED * len(self.feeds), _POLLED_PER_SYMBOL * symbols)
        self._poll_messages = min(max(wanted, _FEWEST_POLLED), POLL_MESSAGES)

    def _follow_assignment(self) -> None:
        """Release and claim partitions. Other threads do the part that needs the store."""
        assigned = self._clients.member.assignment.current
        for name, feed in list(self.feeds.items()):
            source = feed.books.partition
            is_assigned = assigned.get(source) is self._tokens[source]
            if name not in self._daemon.partitions:
                # Released, or taken by another. If this one missed a rebalance, Kafka will tell.
                self._not_before[source] = clock.monotonic() + RETRY_SECONDS * is_assigned
                self._close(name)
            elif not is_assigned:
                self._daemon.begin_release(name)
        for source, (token, claim) in list(self._claims.items()):
            if assigned.get(source) is not token:
                claim.cancel()
                del self._claims[source]
            elif claim.done():
                del self._claims[source]
                self._open(source, token, claim)
        for source, token in assigned.items():
            is_due = clock.monotonic() >= self._not_before.get(source, 0)
            if is_due and source not in self._tokens and source not in self._claims:
                self._claims[source] = token, self._daemon.begin_claim(kafka_partition(*source))

    def _open(self, source: TopicPartition, token: object, claim: Future[Partition]) -> None:
        self._daemon.meter.beat()  # hundreds in a row take a while
        self._watcher.is_compacted(source[0])  # which it warns of
        try:
            partition = self._daemon.finish_claim(kafka_partition(*source), claim)
        except Fenced:
            self._not_before[source] = clock.monotonic() + RETRY_SECONDS
            return
        zone = ZoneInfo(self._daemon.settings.timezone)
        feed = Feed(partition, source, self._clients, self._daemon.meter, zone)
        self.feeds[partition.name] = feed
        self._tokens[source] = token
        self._cursors[source] = feed.books, feed
        self._queued[feed] = None

    def _follow_trade_topic(self, feed: Feed) -> None:
        """Read the partition's trades as soon as their topic has that partition."""
        if feed.trades or not self._settings.trade_topic:
            return
        topic, number = feed.books.partition
        trade_topic = topics.trade_topic_of(topic, self._settings)
        if trade_topic and number < self._watcher.partition_counts.get(trade_topic, 0):
            self._cursors[trade_topic, number] = feed.read_trades(trade_topic), feed
            self._queued[feed] = None

    def _close(self, name: str) -> None:
        feed = self.feeds.pop(name)
        self._queued.pop(feed, None)
        del self._tokens[feed.books.partition]
        for cursor in feed.cursors:
            del self._cursors[cursor.partition]
            cursor.close()

    def _is_owned(self, feed: Feed) -> bool:
        return self._daemon.serves(feed.partition)

    def _show_offsets(self) -> None:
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
