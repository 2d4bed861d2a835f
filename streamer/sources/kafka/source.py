"""The serving loop on Kafka: fetch messages, serve them, and send their predictions.

From message to prediction, an event passes through three files: `feed.py` decodes it,
`daemon/partition.py` admits and keeps it, and `engine/engine.py` predicts.
"""

import gc
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing

import pyarrow as pa

from streamer import clock
from streamer.daemon.daemon import Daemon
from streamer.daemon.source import Checkpoint
from streamer.engine import Step
from streamer.errors import BrokerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka import topics
from streamer.sources.kafka.assigned import RETRY_SECONDS, AssignedFeeds
from streamer.sources.kafka.cursor import Clients
from streamer.sources.kafka.health import Health
from streamer.sources.kafka.libraries import library
from streamer.sources.kafka.output import Output
from streamer.sources.kafka.ownership import Ownership, tie_to_group
from streamer.sources.kafka.watcher import Watcher
from streamer.store.partitions import topic_of

_POLL_SECONDS = 0.05
_COMMIT_WAIT_SECONDS = 0.002  # between looks at a partition that waits for its commit
_REVIEW_SECONDS = 0.2


class KafkaSource:
    """Serves the partitions that the consumer group assigns, and publishes their predictions.

    The store, not the group, says where reading goes on. After any trouble with Kafka, everything
    is closed, and each partition goes on from its last commit over a new connection.
    """

    def __init__(self, settings: FeedSettings) -> None:
        topics.check_feed(settings)
        self._settings = settings
        self._library = library(settings)
        self._watcher: Watcher | None = None

    def run(self, daemon: Daemon, stopping: Callable[[], bool]) -> None:
        """Serve on one connection after another, until asked to stop."""
        tie_to_group(daemon, self._settings.group)
        # The engine shares a large batch among so many cores. The client and the writer need one.
        pa.set_cpu_count(max(pa.cpu_count() - 1, 1))
        self._daemon = daemon
        self._stopping = stopping
        self._ownership = Ownership(daemon, self._settings)
        self._health = Health(daemon, self._settings, stopping)
        while not stopping():
            with ExitStack() as connection:
                try:
                    self._connect(connection)
                    self._serve_until_stopped()
                except BrokerError as error:  # reported before the closing, which may take seconds
                    self._health.disconnected(error)
            if not stopping():
                daemon.tick()
                gc.collect()  # a client that failed to connect keeps its sockets in a cycle
                time.sleep(RETRY_SECONDS)

    def _serve_until_stopped(self) -> None:
        reviews = clock.Periodic(_REVIEW_SECONDS, at_once=True)
        while not self._stopping():
            if not self._serve():
                self._fetch()
                self._serve()
            self._output.push()
            self._daemon.tick()
            if reviews.elapsed():
                self._assigned.review()
        self._daemon.release_all()
        self._assigned.show_offsets()

    def _fetch(self) -> None:
        """Poll Kafka once, and queue the messages with the cursors of their partitions."""
        assigned = self._assigned
        full = sum(feed.partition.is_full for feed in assigned.ready)
        if full and full == len(assigned.feeds):
            time.sleep(_COMMIT_WAIT_SECONDS)
            return
        # Predictions that a swap holds back must leave as soon as its commit is durable.
        is_holding = any(feed.partition.swaps.withheld for feed in assigned.feeds.values())
        seconds = _COMMIT_WAIT_SECONDS if full or is_holding else _POLL_SECONDS
        polled = self._reader.poll(seconds, assigned.poll_messages)
        for partition, fetched in polled.fetched.items():
            assigned.wake(partition).add(fetched)
        for partition, next_offset in polled.unreadable.items():
            assigned.wake(partition).skip(next_offset)
        for partition in polled.out_of_range:
            assigned.wake(partition).seek()
        if polled.fetched and self._watcher:
            self._watcher.heard_at = clock.monotonic()

    def _serve(self) -> bool:
        """Serve a batch of each partition that has one. Returns whether any had."""
        served = False
        for feed in list(self._assigned.ready):
            if self._daemon.serves(feed.partition) and not feed.partition.is_full:
                self._output.wait_for_room()
                served |= feed.serve_next()
            if feed.is_drained:
                del self._assigned.ready[feed]
        return served

    # What the daemon calls: see `Source`.

    def send(self, partition: str, step: Step) -> None:
        feed = self._assigned.feeds[partition]
        _, number = feed.books.partition
        self._output.send_predictions(step, feed.partition.symbols.streams, number)

    def checkpoint(self, partition: str) -> Checkpoint:
        decoder = self._assigned.feeds[partition].decoder
        return Checkpoint(decoder.dump(), sorted(decoder.waiting), self._output.confirmation())

    def set_books(self, partition: str, symbols: Collection[str], state: bytes) -> None:
        self._assigned.feeds[partition].decoder.adopt(state, symbols)

    def now_ns(self) -> int:
        return clock.now_ns()

    def reads(self, partition: str) -> bool:
        source = topic_of(partition)
        if source is None or not topics.matches(source[0], self._settings.topic):
            return False
        return not (self._watcher and self._watcher.is_gone(source))

    def _connect(self, connection: ExitStack) -> None:
        settings = self._settings
        opened = connection.enter_context
        admin = opened(closing(self._library.admin(settings)))
        self._ownership.admit(admin, self._stopping)
        producer = opened(closing(self._library.producer(settings, settings.output_topic)))
        self._reader = opened(closing(self._library.reader(settings)))
        member = opened(closing(self._library.member(settings, self._ownership.client_id)))
        self._watcher = opened(closing(Watcher(admin, settings, self._ownership, self._health)))
        clients = Clients(member, self._reader, self._watcher.is_compacted)
        self._assigned = AssignedFeeds(self._daemon, settings, clients, self._watcher)
        connection.callback(self._assigned.abandon)
        self._output = Output(producer, settings.format, self._health.waited)
        connection.callback(self._output.abandon)
        self._health.connected()
