"""The seam over confluent-kafka."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby, repeat
from typing import Any

import confluent_kafka as kafka
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from streamer.errors import BrokerError, StreamerError
from streamer.settings import Settings
from streamer.sources.kafka import client
from streamer.sources.kafka.client import (
    TIMEOUT_SECONDS,
    Assignment,
    Fetched,
    Place,
    Polled,
    broker_errors,
)

_BOTH = {"socket.nagle.disable": True, "topic.metadata.refresh.interval.ms": 5_000}
_CONSUMER = {"auto.offset.reset": "error", "fetch.queue.backoff.ms": 1, "check.crcs": True}
_PRODUCER = {
    "enable.idempotence": True,
    "delivery.report.only.error": True,
    "partitioner": "murmur2_random",  # as Java's client and kafka-python choose
    "queue.buffering.max.messages": 0,  # the caller bounds it
}
_RULES_OUT = {  # defaults of ours that the client refuses beside a setting of the user's
    "group.protocol=consumer": ("session.timeout.ms", "heartbeat.interval.ms"),
    "acks=1": ("enable.idempotence",),
}


class Consumer:
    def __init__(self, settings: Settings) -> None:
        self.assignment = Assignment()
        defaults = client.CONSUMER | _CONSUMER | {"group.id": settings.group}
        self._kafka = _connect(kafka.Consumer, settings, "consumer", defaults, None)
        self._sought: dict[Place, int] = {}
        self._closing = False
        regex = client.pattern(settings.topic)
        self._kafka.subscribe(
            [regex] if regex else settings.topic, on_assign=self._assigned, on_revoke=self._revoked
        )

    def _assigned(self, _: Any, partitions: list[TopicPartition]) -> None:
        """Each starts at a plain number. The client would look up the group's offset, or OFFSET_END, in its own time,
        and if a seek overtook that, look it up again half a second later and jump there."""
        if self._closing:
            return  # nothing more is read, and a closing client may answer no question
        places = [(each.topic, each.partition) for each in partitions]
        at_end = [TopicPartition(*place, self.bounds(place)[1]) for place in places]
        try:
            self._kafka.assign(at_end)
        except KafkaException:  # the user has chosen a cooperative protocol
            self._kafka.incremental_assign(at_end)
        self.assignment.assign(places)

    def _revoked(self, _: Any, partitions: list[TopicPartition]) -> None:
        self.assignment.revoke([(each.topic, each.partition) for each in partitions])

    def poll(self, seconds: float) -> Polled:
        """`consume` alone would wait for a full batch."""
        with broker_errors("reading", KafkaException):
            first = self._kafka.poll(seconds)
            messages = (
                [first, *self._kafka.consume(client.BATCH - 1, 0)] if first is not None else []
            )
        out_of_range = []
        if any(map(Message.error, messages)):
            out_of_range = [
                _place(message) for message in messages if _is_out_of_range(message.error())
            ]
            messages = [message for message in messages if not message.error()]
        by_place: dict[Place, list[Message]] = {}
        for _, neighbours in groupby(messages, Message.topic):
            for _, run in groupby(neighbours, Message.partition):
                own = list(run)
                by_place.setdefault(_place(own[0]), []).extend(own)
        return Polled([_fetched(place, own) for place, own in by_place.items()], out_of_range)

    def topics(self) -> set[str]:
        with broker_errors("asking for topics", KafkaException):
            return set(self._kafka.list_topics(timeout=TIMEOUT_SECONDS).topics)

    def seek(self, place: Place, offset: int) -> None:
        """The client refuses until it has started on a newly assigned partition, which takes it a moment."""
        self._sought[place], deadline = offset, time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                self._kafka.seek(TopicPartition(*place, offset))
                return
            except KafkaException as error:
                if time.monotonic() > deadline:
                    raise BrokerError(f"seeking: {error.args[0].str()}") from None
                time.sleep(0.01)

    def lag(self, place: Place) -> int | None:
        with suppress(KafkaException):
            _, end = self._kafka.get_watermark_offsets(TopicPartition(*place), cached=True)
            position = max(
                self._kafka.position([TopicPartition(*place)])[0].offset, self._sought.get(place, 0)
            )
            return None if end < 0 else max(int(end - position), 0)
        return None

    def bounds(self, place: Place) -> tuple[int, int]:
        with broker_errors("asking for offsets", KafkaException):
            if not (
                found := self._kafka.get_watermark_offsets(TopicPartition(*place), TIMEOUT_SECONDS)
            ):
                raise BrokerError("asking for offsets: no answer in time")
        return found[0], found[1]

    def first_after(self, place: Place, record_ms: int) -> int | None:
        with broker_errors("asking for offsets", KafkaException):
            (found,) = self._kafka.offsets_for_times(
                [TopicPartition(*place, record_ms + 1)], TIMEOUT_SECONDS
            )
        return found.offset if found.offset >= 0 else None

    def commit(self, offsets: Mapping[Place, int], wait: bool) -> None:
        """Closing the consumer waits for commits under way."""
        with suppress(KafkaException):
            self._kafka.commit(
                offsets=[TopicPartition(*place, offset) for place, offset in offsets.items()]
            )

    def close(self) -> None:
        self._closing = True
        _close(self._kafka)


class Producer:
    def __init__(self, settings: Settings, topic: str) -> None:
        self._topic = topic
        self._failures: deque[KafkaError] = deque(maxlen=1)
        defaults = (
            client.PRODUCER
            | _PRODUCER
            | {"on_delivery": lambda error, _: self._failures.append(error)}
        )
        self._kafka = _connect(kafka.Producer, settings, "producer", defaults, topic)

    def send(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        with broker_errors(f"writing to {self._topic}", KafkaException, BufferError):
            deque(map(self._kafka.produce, repeat(self._topic), values, keys), 0)
            self._kafka.poll(0)  # or a flush would go through all the delivery reports at once

    def flush(self, seconds: float) -> bool:
        with broker_errors(f"writing to {self._topic}", KafkaException):
            waiting = self._kafka.flush(seconds)
        if self._failures:
            raise BrokerError(f"writing to {self._topic}: {self._failures[0].str()}")
        return not waiting

    def close(self) -> None:
        with suppress(KafkaException):
            self._kafka.purge(blocking=False)
        _close(self._kafka)


def _close(made: Any) -> None:
    """The client's `close` has no time limit, and waits for answers that a broker may never give.

    Nothing that we promise rests on it, so one that is slow is left to finish by itself.
    """

    def close() -> None:
        with suppress(KafkaException):
            made.close()

    thread = threading.Thread(target=close, name="closing", daemon=True)
    thread.start()
    thread.join(TIMEOUT_SECONDS)


def _place(message: Any) -> Place:
    return message.topic(), message.partition()


def _fetched(place: Place, messages: list[Any]) -> Fetched:
    first, last = messages[0].offset(), messages[-1].offset()
    unbroken = last - first + 1 == len(messages)
    offsets: Sequence[Any] = (
        range(first, last + 1) if unbroken else list(map(Message.offset, messages))
    )
    keys, values = list(map(Message.key, messages)), list(map(Message.value, messages))
    return Fetched(place, offsets, keys, values, [ms for _, ms in map(Message.timestamp, messages)])


def _is_out_of_range(error: KafkaError | None) -> bool:
    """Raises for errors that the client does not get over by itself."""
    if error is None or error.code() in (
        KafkaError.UNKNOWN_TOPIC_OR_PART,
        KafkaError._UNKNOWN_PARTITION,
    ):
        return False
    if error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION):
        return True
    raise BrokerError(f"reading: {error.str()}")


def _connect(
    kind: Any, settings: Settings, role: str, defaults: Mapping[str, object], topic: str | None
) -> Any:
    causes: deque[KafkaError] = deque(maxlen=8)
    own = {"bootstrap.servers": ",".join(settings.brokers), "error_cb": causes.append}
    given = client.passed_on(settings, role)
    ruled_out = {
        name for key, value in given.items() for name in _RULES_OUT.get(f"{key}={value}", ())
    }
    kept = {name: value for name, value in defaults.items() if name not in ruled_out}
    try:
        made = kind(_BOTH | kept | given | own, logger=logging.getLogger("kafka"))
    except KafkaException as error:
        raise StreamerError(f"wrong setting kafka: {error.args[0].str()}") from None
    try:
        found = made.list_topics(topic, TIMEOUT_SECONDS).topics
    except KafkaException as error:
        made.poll(0)
        _close(made)
        cause = next(
            (cause for cause in causes if cause.code() != KafkaError._ALL_BROKERS_DOWN),
            error.args[0],
        )
        raise BrokerError(
            f"cannot reach Kafka at {own['bootstrap.servers']}: {cause.str()}"
        ) from None
    if (
        topic
        and (refusal := found[topic].error)
        and refusal.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
    ):
        _close(made)
        raise BrokerError(f"the topic {topic} cannot be written: {refusal.str()}")
    return made
