"""One connection to Kafka after another, until the daemon is asked to stop."""

import gc
import time
from collections.abc import Callable
from contextlib import closing
from fnmatch import fnmatchcase

from msgspec.structs import replace

from streamer.daemon.daemon import Daemon
from streamer.errors import BrokerError, StreamerError
from streamer.settings import Settings
from streamer.sources.kafka.client import RETRY_SECONDS, Library
from streamer.sources.kafka.feed import Feed
from streamer.sources.kafka.health import Health
from streamer.sources.kafka.output import Output
from streamer.store.store import Store, topic_of


def reads(settings: Settings) -> Callable[[str], bool]:
    """Whether a partition of the store belongs to one of the topics."""
    if any(fnmatchcase(settings.output_topic, topic) for topic in settings.topic):
        raise StreamerError(
            f"wrong setting topic: it takes in the output topic, {settings.output_topic}"
        )
    return lambda name: (
        (place := topic_of(name)) is not None
        and any(fnmatchcase(place[0], t) for t in settings.topic)
    )


def join_group(store: Store, group: str) -> None:
    """Two groups on one store would take each other's partitions for ever."""
    if (
        fixed := store.amend(lambda policy: replace(policy, group=policy.group or group)).group
    ) != group:
        raise StreamerError(
            f"the setting group is {group}, but the store belongs to the consumer group {fixed}"
        )


def serve(daemon: Daemon, library: Library, stopping: Callable[[], bool]) -> None:
    """After trouble with the broker, each partition goes on from its last commit."""
    settings, health = daemon.settings, Health(daemon.meter, daemon.settings, stopping)
    while not stopping():
        try:
            with (
                closing(library.producer(settings, settings.output_topic)) as producer,
                closing(library.consumer(settings)) as consumer,
            ):
                health.begin()
                output = Output(producer, settings.format == "arrow", health.waited)
                Feed(daemon, consumer, output, health).run(stopping)
        except BrokerError as error:
            health.end(error)
            for name in list(daemon.partitions):
                daemon.drop(name)
            daemon.tick()
            gc.collect()  # a client that failed to connect keeps its sockets in a cycle of references
            time.sleep(RETRY_SECONDS)
