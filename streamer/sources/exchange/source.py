"""The daemon on an exchange's live feed, with no broker in between."""

import secrets
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress

import numpy as np
import structlog

from replay.market.books import Books
from streamer.daemon.daemon import Daemon
from streamer.daemon.partition import Partition
from streamer.daemon.source import Checkpoint, SourceBatch
from streamer.engine import Step
from streamer.errors import Fenced, StreamerError
from streamer.settings.sources import FeedSettings
from streamer.sources.exchange.publisher import Publisher
from streamer.sources.exchange.subscription import Subscription
from streamer.store.state import Position

log = structlog.get_logger(__name__)
PARTITION = "exchange"
_WAIT_SECONDS = 0.05


class ExchangeSource:
    """Serves all symbols as one partition. With brokers, it also publishes the predictions.

    An exchange cannot be read again, so each start opens new runs and a new `stream`.
    """

    def __init__(self, settings: FeedSettings) -> None:
        if settings.topic:
            raise StreamerError("give --topic or --exchange, not both")
        self._name = settings.exchange
        self._subscription = Subscription(settings)
        self._publisher = Publisher(settings) if settings.brokers else None
        self._partition: Partition

    def now_ns(self) -> int:
        return time.time_ns()

    def reads(self, partition: str) -> bool:
        return partition == PARTITION

    def send(self, partition: str, step: Step) -> None:
        if self._publisher:
            self._publisher.send(step, self._partition.symbols.streams)

    def checkpoint(self, partition: str) -> Checkpoint:
        return Checkpoint(waiting=sorted(self._subscription.missing))

    def set_books(self, partition: str, symbols: Collection[str], state: bytes) -> None:
        """ccxt keeps the books, and only of the symbols that the settings name."""

    def run(self, daemon: Daemon, stopping: Callable[[], bool]) -> None:
        with ExitStack() as stack:
            if self._publisher:
                stack.enter_context(closing(self._publisher)).start(daemon.store.identity())
            stack.enter_context(self._subscription)
            while not stopping():
                if PARTITION in daemon.partitions:
                    self._serve(daemon)
                else:
                    self._claim(daemon)
                self._report(daemon)
                daemon.tick()
            if PARTITION in daemon.partitions:
                self._serve(daemon)
                daemon.release_all()

    def _claim(self, daemon: Daemon) -> None:
        """Take the partition with a new stream, as a crash may leave a `seq` used twice."""
        time.sleep(_WAIT_SECONDS)
        with suppress(Fenced):  # the store cannot be reached
            self._partition = daemon.claim(PARTITION)
            rows = max(self._partition.position.next_offset, 0)
            position = Position(rows, extra=secrets.token_bytes(8))
            self._partition.serve(SourceBatch(Books.empty(), lost=True), position)

    def _serve(self, daemon: Daemon) -> None:
        if self._partition.is_full:
            time.sleep(_WAIT_SECONDS)
            return
        books, dropped = self._subscription.read(_WAIT_SECONDS)
        daemon.report_lag(PARTITION, 0)
        if dropped:
            log.error("updates were dropped while serving waited", updates=dropped)
            daemon.meter.lost_messages += dropped
        if len(books):
            last = self._partition.position
            books.origin = last.next_offset + np.arange(len(books))
            position = Position(
                last.next_offset + len(books), None, time.time_ns() // 10**6, last.extra
            )
            self._partition.serve(SourceBatch(books), position)

    def _report(self, daemon: Daemon) -> None:
        if outage := self._subscription.outage:
            daemon.meter.feed_down(f"Exchange {self._name} unreachable", *outage)
        elif self._publisher and (outage := self._publisher.outage):
            daemon.meter.feed_down("Kafka unreachable", *outage)
        else:
            daemon.meter.feed_up()
