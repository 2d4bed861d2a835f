"""Kafka as the daemon's source: one connection after another, until it is asked to stop."""

import gc
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing

from streamer import clock
from streamer.daemon.daemon import Daemon
from streamer.daemon.source import Checkpoint
from streamer.engine import Step
from streamer.errors import BrokerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka import topics
from streamer.sources.kafka.cursor import Clients
from streamer.sources.kafka.health import Health
from streamer.sources.kafka.libraries import library
from streamer.sources.kafka.loop import RETRY_SECONDS, ServingLoop
from streamer.sources.kafka.output import Output
from streamer.sources.kafka.ownership import Ownership, join_group
from streamer.sources.kafka.watcher import Watcher
from streamer.store.partitions import topic_of


class KafkaSource:
    """Serves the partitions that the consumer group assigns, and publishes their predictions.

    The store, not the group, says where reading goes on. After any trouble with Kafka, everything
    is closed, and each partition goes on from its last commit over a new connection.
    """

    def __init__(self, settings: FeedSettings) -> None:
        topics.check_feed(settings)
        self._settings = settings
        self._library = library(settings)
        self._loop: ServingLoop
        self._watcher: Watcher | None = None

    def now_ns(self) -> int:
        return clock.now_ns()

    def reads(self, partition: str) -> bool:
        source = topic_of(partition)
        if source is None or not topics.matches(source[0], self._settings.topic):
            return False
        return not (self._watcher and self._watcher.is_gone(source))

    def send(self, partition: str, step: Step) -> None:
        feed = self._loop.feeds[partition]
        number = feed.books.partition[1]
        self._loop.output.send_predictions(step, feed.partition.symbols.streams, number)

    def checkpoint(self, partition: str) -> Checkpoint:
        decoder = self._loop.feeds[partition].decoder
        confirm = self._loop.output.confirmation()
        return Checkpoint(decoder.dump(), sorted(decoder.waiting), confirm)

    def set_books(self, partition: str, symbols: Collection[str], state: bytes) -> None:
        self._loop.feeds[partition].decoder.adopt(state, symbols)

    def run(self, daemon: Daemon, stopping: Callable[[], bool]) -> None:
        settings = self._settings
        join_group(daemon, settings.group)
        ownership = Ownership(daemon, settings)
        health = Health(daemon, settings, stopping)
        while not stopping():
            with ExitStack() as stack:
                try:
                    self._loop = self._connect(stack, daemon, ownership, health, stopping)
                    self._loop.run(stopping)
                except BrokerError as error:  # reported before the closing, which may take seconds
                    health.disconnected(error)
            if not stopping():
                daemon.tick()
                gc.collect()  # a client that failed to connect keeps its sockets in a cycle
                time.sleep(RETRY_SECONDS)

    def _connect(
        self,
        stack: ExitStack,
        daemon: Daemon,
        ownership: Ownership,
        health: Health,
        stopping: Callable[[], bool],
    ) -> ServingLoop:
        settings = self._settings
        admin = stack.enter_context(closing(self._library.admin(settings)))
        ownership.admit(admin, stopping)
        producer = self._library.producer(settings, settings.output_topic)
        stack.callback(producer.close)
        reader = stack.enter_context(closing(self._library.reader(settings)))
        member = stack.enter_context(closing(self._library.member(settings, ownership.client_id)))
        watcher = stack.enter_context(closing(Watcher(admin, settings, ownership, health)))
        self._watcher = watcher
        output = Output(producer, settings.format, health.waited)
        clients = Clients(member, reader, watcher.is_compacted)
        loop = ServingLoop(daemon, settings, clients, output, watcher)
        stack.callback(loop.abandon)
        health.connected()
        return loop
