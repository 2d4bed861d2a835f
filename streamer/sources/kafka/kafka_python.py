"""The seam over kafka-python."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from logging.handlers import BufferingHandler
from typing import Any

import msgspec
from kafka import (
    ConsumerRebalanceListener,
    KafkaConsumer,
    KafkaProducer,
    OffsetAndMetadata,
    TopicPartition,
    errors,
)
from kafka.partitioner.default import murmur2

from streamer.errors import BrokerError, StreamerError
from streamer.settings import Settings
from streamer.sources.kafka import client, mends
from streamer.sources.kafka.client import Assignment, Fetched, Place, Polled, broker_errors

_TIMEOUT_MS = int(client.TIMEOUT_SECONDS * 1000)
_BOTH = {
    "bootstrap.timeout.ms": _TIMEOUT_MS,
    "metrics.enabled": False,
    "metadata.max.age.ms": 5_000,
}
_CONSUMER = {
    "auto.offset.reset": "none",
    "max.poll.records": client.BATCH,
    "max.partition.fetch.bytes": 4 << 20,
}
_PRODUCER = {"max.block.ms": _TIMEOUT_MS, "batch.size": 256 << 10}
_ERRORS = Exception  # it raises the likes of ValueError too, when a topic changes under it


class _Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def on_partitions_assigned(self, assigned: Sequence[Place]) -> None:
        self._assignment.assign([(topic, number) for topic, number in assigned])

    def on_partitions_revoked(self, revoked: Sequence[Place]) -> None:
        self._assignment.revoke(revoked)


class Consumer:
    def __init__(self, settings: Settings) -> None:
        self.assignment = Assignment()
        defaults = client.CONSUMER | _CONSUMER | {"group.id": settings.group}
        self._kafka = _connect(KafkaConsumer, settings, "consumer", defaults)
        mends.obey_topic_creation(self._kafka)
        mends.stay_awake(self._kafka)
        mends.read_any_header()
        regex = client.pattern(settings.topic)
        self._kafka.subscribe(() if regex else settings.topic, regex, _Listener(self.assignment))

    def poll(self, seconds: float) -> Polled:
        mends.finish_rejoining(self._kafka)
        try:
            records = self._kafka.poll(int(seconds * 1000))
        except errors.NoOffsetForPartitionError:
            return Polled([], [])  # newly assigned, and about to be given its offset
        except errors.OffsetOutOfRangeError as error:
            return Polled([], list(error.args[0]))
        except _ERRORS as error:
            raise BrokerError(f"reading: {error}") from None
        return Polled([_fetched(place, messages) for place, messages in records.items()], [])

    def topics(self) -> set[str]:
        with broker_errors("asking for topics", _ERRORS):
            return mends.topics_in_time(self._kafka, _TIMEOUT_MS)

    def seek(self, place: Place, offset: int) -> None:
        with broker_errors("seeking", _ERRORS), suppress(ValueError, KeyError):  # revoked meanwhile
            self._kafka.seek(TopicPartition(*place), offset)

    def lag(self, place: Place) -> int | None:
        with suppress(_ERRORS):
            end = self._kafka.highwater(TopicPartition(*place))
            position = (
                None if end is None else self._kafka.position(TopicPartition(*place), timeout_ms=0)
            )
            return None if position is None else max(int(end - position), 0)
        return None

    def bounds(self, place: Place) -> tuple[int, int]:
        asked = TopicPartition(*place)
        with broker_errors("asking for offsets", _ERRORS):
            first = self._kafka.beginning_offsets([asked], _TIMEOUT_MS)
            return first[asked], self._kafka.end_offsets([asked], _TIMEOUT_MS)[asked]

    def first_after(self, place: Place, record_ms: int) -> int | None:
        with broker_errors("asking for offsets", _ERRORS):
            (found,) = self._kafka.offsets_for_times(
                {TopicPartition(*place): record_ms + 1}, _TIMEOUT_MS
            ).values()
        return found.offset if found else None

    def commit(self, offsets: Mapping[Place, int], wait: bool) -> None:
        marks = {
            TopicPartition(*place): OffsetAndMetadata(offset, "", -1)
            for place, offset in offsets.items()
        }
        with suppress(_ERRORS):
            if wait:
                self._kafka.commit(marks, _TIMEOUT_MS)
            else:
                self._kafka.commit_async(marks)

    def close(self) -> None:
        with suppress(_ERRORS):
            self._kafka.close(autocommit=False, timeout_ms=2_000)


class Producer:
    def __init__(self, settings: Settings, topic: str) -> None:
        self._kafka, self._topic = (
            _connect(KafkaProducer, settings, "producer", client.PRODUCER | _PRODUCER),
            topic,
        )
        self._unconfirmed: list[Any] = []
        try:
            self._partitions = len(self._kafka.partitions_for(topic))
        except _ERRORS as error:
            self.close()
            raise BrokerError(
                f"the topic {topic} does not exist, or cannot be written: {error}"
            ) from None

    def send(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        send, topic = self._kafka.send, self._topic
        with broker_errors(f"writing to {topic}", _ERRORS):
            count = self._count_partitions()
            self._unconfirmed += [
                send(topic, value, key, None, _hash(key) % count)
                for key, value in zip(keys, values, strict=True)
            ]

    def flush(self, seconds: float) -> bool:
        """The client's own flush returns alike whether messages arrived or were given up."""
        with broker_errors(f"writing to {self._topic}", _ERRORS):
            try:
                self._kafka.flush(seconds)
            except errors.KafkaTimeoutError:
                self._count_partitions()
                return False
        self._unconfirmed = [sent for sent in self._unconfirmed if not sent.succeeded()]
        if failed := next((sent for sent in self._unconfirmed if sent.failed()), None):
            raise BrokerError(f"writing to {self._topic}: {failed.exception}")
        return not self._unconfirmed

    def _count_partitions(self) -> int:
        """The client would wait minutes for a partition that is gone."""
        before, self._partitions = self._partitions, len(self._kafka.partitions_for(self._topic))
        if self._partitions < before:
            raise BrokerError("it was made anew, with fewer partitions")
        return self._partitions

    def close(self) -> None:
        mends.stop_sending(self._kafka, client.TIMEOUT_SECONDS)
        with suppress(_ERRORS):
            self._kafka.close(0)


@lru_cache(1 << 16)
def _hash(key: bytes) -> int:
    """Kafka's usual choice of partition, which the client would work out in Python for every message."""
    return int(murmur2(key)) & 0x7FFFFFFF


def _fetched(place: Place, messages: list[Any]) -> Fetched:
    offsets, keys = [message.offset for message in messages], [message.key for message in messages]
    values, record_ms = (
        [message.value for message in messages],
        [message.timestamp for message in messages],
    )
    return Fetched(place, offsets, keys, values, record_ms)


def _connect(kind: Any, settings: Settings, role: str, defaults: Mapping[str, object]) -> Any:
    known = KafkaConsumer.DEFAULT_CONFIG | KafkaProducer.DEFAULT_CONFIG
    config = {name.replace(".", "_"): value for name, value in (_BOTH | dict(defaults)).items()}
    for dotted, value in client.passed_on(settings, role).items():
        if (name := dotted.replace(".", "_")) not in known:
            raise StreamerError(f"wrong setting kafka: kafka-python has no setting {name}")
        if name in kind.DEFAULT_CONFIG:
            config[name] = _typed(name, value, known[name])
    mends.hear_last_words()
    with _logged_errors() as causes:
        try:
            return kind(bootstrap_servers=settings.brokers, **config)
        except (errors.KafkaConfigurationError, ValueError, TypeError, RuntimeError) as error:
            raise StreamerError(f"wrong setting kafka: {error}") from None
        except _ERRORS as error:
            cause = min((each.getMessage() for each in causes), key=_says_little, default=error)
            raise BrokerError(
                f"cannot reach Kafka at {','.join(settings.brokers)}: {cause}"
            ) from None


def _says_little(logged: str) -> bool:
    return "socket disconnected" in logged or logged.startswith("Bootstrap failed")


@contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    """The client raises only a time-out. What it ran into, such as a wrong password, it logs."""
    logger, handler = logging.getLogger("kafka.net"), BufferingHandler(sys.maxsize)
    logger.setLevel(logging.ERROR)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def _typed(name: str, value: Any, default: Any) -> Any:
    """Flags and variables give text, where the client wants what its default is."""
    if (
        not isinstance(value, str)
        or value == "all"
        or not (isinstance(default, int | float) or name.endswith("_bytes"))
    ):
        return value
    try:
        return msgspec.convert(value, bool if isinstance(default, bool) else int, strict=False)
    except msgspec.ValidationError:
        raise StreamerError(
            f"wrong setting kafka: {name} takes a value such as {default}"
        ) from None
