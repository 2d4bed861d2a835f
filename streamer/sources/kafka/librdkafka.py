"""The default client: librdkafka, through confluent-kafka. `client` describes each method."""

import re
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import confluent_kafka as kafka
from confluent_kafka import KafkaError, KafkaException, Message

from streamer.errors import BrokerError
from streamer.settings.sources import FeedSettings, KafkaSettings
from streamer.sources.kafka import client, topics
from streamer.sources.kafka.client import (
    FETCH_BYTES,
    TIMEOUT_SECONDS,
    Assignment,
    Blobs,
    Fetched,
    Polled,
    TopicPartition,
)
from streamer.sources.kafka.librdkafka_messages import by_partition
from streamer.sources.kafka.librdkafka_setup import broker_errors, close_client, connect, translated

_SMALL_FETCH_BYTES = 256 << 10  # gzip can unpack it to a thousand times as much
_READER = {
    "fetch.max.bytes": _SMALL_FETCH_BYTES,
    "auto.offset.reset": "error",
    "enable.auto.offset.store": False,
    "check.crcs": True,
    "fetch.queue.backoff.ms": 10,  # once the queue is full, which takes longer than this to serve
    "queued.max.messages.kbytes": 16 << 10,
    "fetch.wait.max.ms": 100,  # a partition that is added waits for the fetch under way
}
_USUAL_FETCHES = {"receive.message.max.bytes": 2 * FETCH_BYTES}  # limits an unpacked zstd batch too
_SINGLE_BATCHES = {"max.partition.fetch.bytes": 1}  # a broker always returns one whole batch
_SINGLE_BATCH_SECONDS = 5.0
_PRODUCER = {
    # Without it, a backlog leaves in so many requests that they cost more than its forecasts did.
    "linger.ms": 10,
    "enable.idempotence": True,
    "delivery.report.only.error": True,
    "partitioner": "murmur2_random",  # as Java's client and kafka-python choose
    "queue.buffering.max.messages": 0,  # the caller bounds it
}
_PUSH_SECONDS = 0.001
_UNKNOWN_PARTITION = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_PARTITION)
_NOT_LED_YET = (
    *_UNKNOWN_PARTITION,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
)
_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION)


class Member:
    def __init__(self, settings: FeedSettings, client_id: str) -> None:
        self.assignment = Assignment()
        own = {"group.id": settings.group, "client.id": client_id}
        self._kafka = connect(kafka.Consumer, settings, "consumer", client.MEMBER, own)
        regex = topics.subscription(settings.topic)
        self._kafka.subscribe(
            [regex] if regex else settings.topic, on_assign=self._assigned, on_revoke=self._revoked
        )

    def _assigned(self, _: Any, partitions: list[kafka.TopicPartition]) -> None:
        """Tell the client to fetch none of them, as it otherwise would."""
        assigned = [(each.topic, each.partition) for each in partitions]
        try:
            self._kafka.assign([])
        except KafkaException:  # the user has chosen a cooperative protocol
            self._kafka.incremental_assign([])
            self.assignment.add(assigned)
        else:
            self.assignment.replace(assigned)

    def _revoked(self, _: Any, partitions: list[kafka.TopicPartition]) -> None:
        try:
            self._kafka.unassign()
        except KafkaException:
            self._kafka.incremental_unassign([])
        self.assignment.revoke([(each.topic, each.partition) for each in partitions])

    def poll(self) -> None:
        with broker_errors("joining the group"):
            message = self._kafka.poll(0)
        error = None if message is None else message.error()
        if error and error.code() not in _UNKNOWN_PARTITION:
            raise BrokerError(f"joining the group: {error.str()}")

    def bounds(self, partition: TopicPartition) -> tuple[int, int]:
        """The group's leader may have heard of an added partition before this client has.

        A broker also names itself as a new partition's leader before it has made the log.
        """
        deadline = time.monotonic() + TIMEOUT_SECONDS
        asked = kafka.TopicPartition(*partition)
        with broker_errors("asking for offsets"):
            while True:
                try:
                    found = self._kafka.get_watermark_offsets(asked, TIMEOUT_SECONDS)
                    break
                except KafkaException as error:
                    if error.args[0].code() not in _NOT_LED_YET or time.monotonic() > deadline:
                        raise
                time.sleep(0.1)
                self._kafka.list_topics(asked.topic, TIMEOUT_SECONDS)
        if not found:
            raise BrokerError("asking for offsets: no answer in time")
        return found[0], found[1]

    def first_since(self, partition: TopicPartition, record_ms: int) -> int | None:
        asked = kafka.TopicPartition(*partition, record_ms)
        with broker_errors("asking for offsets"):
            (found,) = self._kafka.offsets_for_times([asked], TIMEOUT_SECONDS)
        return found.offset if found.offset >= 0 else None

    def commit(self, offsets: Mapping[TopicPartition, int]) -> None:
        with suppress(KafkaException):
            self._kafka.commit(offsets=_at_offsets(offsets))

    def close(self) -> None:
        close_client(self._kafka)


class Reader:
    """Fetches little at a time, since librdkafka unpacks a whole fetch at once.

    For gzip, lz4 and snappy, the size of a fetch is the only bound on what it unpacks to. zstd
    packs so tightly that a small fetch can hold gigabytes, so each of its batches gets a low limit
    too. When a batch passes that, the client is replaced for a while by one that has the full
    limit and fetches one batch at a time.
    """

    def __init__(self, settings: FeedSettings) -> None:
        self._settings = settings
        self._next_offsets: dict[TopicPartition, int] = {}
        self._errors: deque[KafkaError] = deque(maxlen=8)
        self._single_until: float | None = None  # set while batches are fetched one at a time
        self._kafka = self._connect(_USUAL_FETCHES)

    def read_from(self, partition: TopicPartition, offset: int) -> None:
        self.stop_reading(partition)
        with broker_errors("reading"):
            self._kafka.incremental_assign(_at_offsets({partition: offset}))
        self._next_offsets[partition] = offset

    def stop_reading(self, partition: TopicPartition) -> None:
        if self._next_offsets.pop(partition, None) is not None:
            with broker_errors("reading"):
                self._kafka.incremental_unassign([kafka.TopicPartition(*partition)])

    def poll(self, seconds: float, most_messages: int = client.POLL_MESSAGES) -> Polled:
        with broker_errors("reading"):
            first = self._kafka.poll(seconds)  # `consume` alone would wait for a full batch
            messages = [] if first is None else [first, *self._kafka.consume(most_messages - 1, 0)]
        faults: dict[TopicPartition, Any] = {}
        if any(map(Message.error, messages)):
            messages = list(_before_faults(messages, faults))
        fetched = by_partition(messages)
        for partition, own in fetched.items():
            self._next_offsets[partition] = own.offsets[-1] + 1
        return self._handle(fetched, faults)

    def lag(self, partition: TopicPartition, known_end: int) -> int:
        asked = kafka.TopicPartition(*partition)
        with broker_errors("reading"):
            _, end = self._kafka.get_watermark_offsets(asked, cached=True)
            # Only the client's position passes the markers that end transactions.
            position = max(self._kafka.position([asked])[0].offset, self._next_offsets[partition])
        return max(int(max(end, known_end) - position), 0)

    def close(self) -> None:
        close_client(self._kafka)

    def _handle(
        self, fetched: dict[TopicPartition, Fetched], faults: dict[TopicPartition, KafkaError]
    ) -> Polled:
        """Report the faults, and change between usual fetches and single batches."""
        out_of_range = [each for each, error in faults.items() if error.code() in _OUT_OF_RANGE]
        unreadable = {
            partition: max(_offset_after(error), self._next_offsets[partition] + 1)
            for partition, error in faults.items()
            if error.code() == KafkaError._BAD_COMPRESSION
        }
        too_large = any("receive.message.max.bytes" in error.str() for error in self._errors)
        self._errors.clear()
        now = time.monotonic()
        if self._single_until is None and (unreadable or too_large):
            self._reconnect(now + _SINGLE_BATCH_SECONDS)
            return Polled(fetched, out_of_range)
        if self._single_until is not None:
            size = sum(sum(map(len, filter(None, own.values))) for own in fetched.values())
            if unreadable or size > FETCH_BYTES:
                self._single_until = now + _SINGLE_BATCH_SECONDS
            elif fetched and now > self._single_until:
                self._reconnect(None)
        return Polled(fetched, out_of_range, unreadable)

    def _reconnect(self, single_until: float | None) -> None:
        replaced = self._kafka
        self._kafka = self._connect(_SINGLE_BATCHES if single_until else _USUAL_FETCHES)
        close_client(replaced)
        self._single_until = single_until
        with broker_errors("reading"):
            self._kafka.incremental_assign(_at_offsets(self._next_offsets))

    def _connect(self, sizes: Mapping[str, object]) -> Any:
        defaults = client.READER | _READER | dict(sizes)
        own = {
            # The library insists on a group, but the reader neither joins it nor commits to it.
            "group.id": self._settings.group,
            # This limits only what a producer sends, but the library refuses a fetch below it.
            "message.max.bytes": _SMALL_FETCH_BYTES,
            "error_cb": self._errors.append,
        }
        return connect(kafka.Consumer, self._settings, "consumer", defaults, own)


class Producer:
    def __init__(self, settings: KafkaSettings, topic: str) -> None:
        self._topic = topic
        self._failures: deque[KafkaError] = deque(maxlen=1)
        self._is_told_to_linger = "linger.ms" in translated(settings, "producer")
        own = {"on_delivery": lambda error, _: self._failures.append(error)}
        defaults = client.COMMON | _PRODUCER
        self._kafka = connect(kafka.Producer, settings, "producer", defaults, own)
        try:
            self._partition_count = self._count_partitions()
        except BrokerError:
            self.close()
            raise

    def send(self, keys: Blobs, values: Blobs, partitions: Sequence[int] = ()) -> None:
        chosen = [partitions] if partitions else []
        with broker_errors(f"writing to {self._topic}"):
            deque(map(self._kafka.produce, repeat(self._topic), values, keys, *chosen), 0)
            self._kafka.poll(0)  # or a flush would go through all the delivery reports at once
        self._check_deliveries()

    def push(self) -> None:
        """The client does not linger during a flush. One of no time may end before it has sent."""
        if not self._is_told_to_linger:
            self.flush(_PUSH_SECONDS)

    def partition_count(self) -> int:
        return self._partition_count

    def unconfirmed(self) -> int:
        return len(self._kafka)

    def flush(self, seconds: float) -> bool:
        with broker_errors(f"writing to {self._topic}"):
            waiting = self._kafka.flush(seconds)
        self._check_deliveries()
        return not waiting

    def close(self) -> None:
        with suppress(KafkaException):
            self._kafka.purge(blocking=False)
        close_client(self._kafka)

    def _check_deliveries(self) -> None:
        if self._failures:
            raise BrokerError(f"writing to {self._topic}: {self._failures[0].str()}")

    def _count_partitions(self) -> int:
        """A broker that creates topics on demand first answers that this one is unknown."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            with broker_errors(f"asking about {self._topic}"):
                found = self._kafka.list_topics(self._topic, TIMEOUT_SECONDS).topics[self._topic]
            if found.partitions:
                return len(found.partitions)
            if time.monotonic() > deadline:
                cause = f"does not exist, or cannot be written: {found.error and found.error.str()}"
                raise BrokerError(f"the topic {self._topic} {cause}")
            time.sleep(0.1)


def _at_offsets(offsets: Mapping[TopicPartition, int]) -> list[kafka.TopicPartition]:
    return [kafka.TopicPartition(*partition, offset) for partition, offset in offsets.items()]


def _before_faults(messages: list[Any], faults: dict[TopicPartition, Any]) -> Iterator[Any]:
    """The messages up to each partition's first fault, which is added to `faults`."""
    for message in messages:
        partition = (message.topic(), message.partition())
        error = message.error()
        if partition in faults or (error and error.code() in _UNKNOWN_PARTITION):
            continue
        if not error:
            yield message
        elif error.code() in (*_OUT_OF_RANGE, KafkaError._BAD_COMPRESSION):
            faults[partition] = error
        elif error.code() == KafkaError._BAD_MSG and message.topic() is None:
            # A reply past the size limit ends the connection, which also fails a search for the
            # group's coordinator that was under way. The client searches again by itself.
            continue
        else:
            raise BrokerError(f"reading: {error.str()}")


def _offset_after(error: KafkaError) -> int:
    """The offset that follows a batch that could not be unpacked, if the error tells."""
    found = re.search(r"at offsets \d+-(\d+)", error.str())
    return int(found[1]) + 1 if found else 0
