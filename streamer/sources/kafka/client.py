"""What the daemon needs of a Kafka client library. Whatever goes wrong in one is a BrokerError.

The daemon joins its consumer group with one client and fetches with another. A question about
offsets therefore never queues behind a large fetch on a slow link, and a replica can fetch trade
partitions that the group has not assigned to it.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeVar

from confluent_kafka import murmur2

from streamer.errors import BrokerError
from streamer.settings.sources import FeedSettings, KafkaSettings

TopicPartition = tuple[str, int]
Blobs = Iterable[bytes]
Result = TypeVar("Result")

POLL_MESSAGES = 32_768  # at most
FETCH_BYTES = 2 << 20  # a link of 100 kB/s carries this within the clients' request timeouts
MAX_BATCH_BYTES = 100_000_000  # of one record batch once unpacked; librdkafka's own limit
TIMEOUT_SECONDS = 5.0
SESSION_TIMEOUT_MS = 10_000  # how long the partitions of a killed replica wait

# Our defaults for both libraries, in librdkafka's spelling. kafka-python's has underscores.
COMMON = {"reconnect.backoff.max.ms": 1_000}
_CONSUMER = COMMON | {
    "enable.auto.commit": False,
    "isolation.level": "read_committed",
    "allow.auto.create.topics": False,
}
MEMBER = _CONSUMER | {
    "session.timeout.ms": SESSION_TIMEOUT_MS,
    "heartbeat.interval.ms": 1_000,
    # Kafka's default, range, gives the first partition of every topic to the same member.
    "partition.assignment.strategy": "roundrobin",
}
READER = _CONSUMER | {"fetch.max.bytes": FETCH_BYTES, "max.partition.fetch.bytes": FETCH_BYTES}


class Fetched(NamedTuple):
    """Consecutive messages of one partition."""

    offsets: Sequence[int]
    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    record_ms: Sequence[int]  # Kafka's timestamps

    def part(self, start: int, end: int | None = None) -> "Fetched":
        rows = slice(start, end)
        return Fetched(self.offsets[rows], self.keys[rows], self.values[rows], self.record_ms[rows])


class Polled(NamedTuple):
    """The result of one poll. The reader has stopped at each fault, after the messages fetched."""

    fetched: Mapping[TopicPartition, Fetched] = {}
    out_of_range: Sequence[TopicPartition] = ()
    # Record batches that cannot be unpacked, each with the offset that follows it.
    unreadable: Mapping[TopicPartition, int] = {}


class Assignment:
    """The partitions that the group has given to a member.

    Rebalance callbacks may run on the client's own thread, so they only replace `current`. Each
    assignment of a partition has a token of its own, which shows that it was revoked in between.
    """

    def __init__(self) -> None:
        self.current: dict[TopicPartition, object] = {}

    def replace(self, partitions: Sequence[TopicPartition]) -> None:
        """Take a whole assignment. When rebalances overlap, the last may not have been revoked."""
        self.current = {partition: object() for partition in partitions}

    def add(self, partitions: Sequence[TopicPartition]) -> None:
        self.current = self.current | {partition: object() for partition in partitions}

    def revoke(self, partitions: Sequence[TopicPartition]) -> None:
        self.current = {
            partition: token
            for partition, token in self.current.items()
            if partition not in partitions
        }


class Member(Protocol):
    """A member of the consumer group, subscribed to the book topics. It fetches nothing."""

    assignment: Assignment

    def poll(self) -> None:
        """Take part in a rebalance, if there is one."""

    def bounds(self, partition: TopicPartition) -> tuple[int, int]:
        """The partition's first offset, and the one after its last."""

    def first_since(self, partition: TopicPartition, record_ms: int) -> int | None:
        """The offset of the first message with this timestamp or a later one."""

    def commit(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Start a commit of the group's offsets, which `close` waits for. A failure is ignored."""

    def close(self) -> None: ...


class Reader(Protocol):
    """Fetches the partitions that it is told to, outside any group."""

    def read_from(self, partition: TopicPartition, offset: int) -> None: ...

    def stop_reading(self, partition: TopicPartition) -> None: ...

    def poll(self, seconds: float, most_messages: int = POLL_MESSAGES) -> Polled: ...

    def lag(self, partition: TopicPartition, known_end: int) -> int:
        """How many messages are left to poll, up to this offset or the end at the last fetch."""

    def close(self) -> None: ...


class Producer(Protocol):
    """Writes to one topic. One thread may flush while another sends."""

    def send(self, keys: Blobs, values: Blobs, partitions: Sequence[int] = ()) -> None:
        """Queue the messages, for these partitions or else for those of their keys."""

    def push(self) -> None:
        """Have what is queued sent now, as no more is about to follow."""

    def partition_count(self) -> int: ...

    def unconfirmed(self) -> int:
        """How many messages Kafka has yet to confirm."""

    def flush(self, seconds: float) -> bool:
        """Whether Kafka has confirmed, in this time, all that was sent before the call."""

    def close(self) -> None: ...


class Admin(Protocol):
    """Asks about the cluster. Several threads may ask at once."""

    def cluster_id(self) -> str: ...

    def topics(self) -> dict[str, int]:
        """The number of partitions of each topic that may be seen."""

    def cleanup_policy(self, topic: str) -> str | None:
        """None if the topic's configuration may not be read."""

    def groups(self) -> list[str]:
        """The consumer groups that may be seen, leaving out those known to be empty."""

    def client_ids(self, groups: Sequence[str]) -> dict[str, list[str]]:
        """The client ids of each group's members."""

    def close(self) -> None: ...


class Library(NamedTuple):
    member: Callable[[FeedSettings, str], Member]  # with this client id
    reader: Callable[[FeedSettings], Reader]
    producer: Callable[[KafkaSettings, str], Producer]  # for this topic
    admin: Callable[[KafkaSettings], Admin]


@lru_cache(1 << 16)
def partition_of(key: bytes, partition_count: int) -> int:
    """Kafka's usual choice of a partition for a key, which both of our clients and Java's make."""
    return int(murmur2(key, partition_count))


def in_time(call: Callable[[], Result]) -> Result:
    """Make a call that has no time limit of its own. If it is late, it is left to end by itself."""
    result: Future[Result] = Future()

    def work() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, name="kafka call", daemon=True).start()
    try:
        return result.result(TIMEOUT_SECONDS)
    except TimeoutError:
        raise BrokerError("no answer in time") from None
