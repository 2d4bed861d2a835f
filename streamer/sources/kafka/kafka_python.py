"""The client that is written in Python: kafka-python. `client` describes each method."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from logging.handlers import BufferingHandler
from operator import attrgetter
from typing import Any

import kafka
from kafka import errors
from kafka.admin import ConfigResource
from kafka.coordinator.assignors.range import RangePartitionAssignor
from kafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from kafka.net.sasl.oauth import AbstractTokenProvider

from streamer.errors import BrokerError
from streamer.settings.sources import FeedSettings, KafkaSettings
from streamer.sources.kafka import client, options, tokens, topics, workarounds
from streamer.sources.kafka.client import Assignment, Blobs, Fetched, Polled, TopicPartition

_TIMEOUT_MS = int(client.TIMEOUT_SECONDS * 1000)
_COMMON = {
    "bootstrap.timeout.ms": _TIMEOUT_MS,
    "metrics.enabled": False,
    "metadata.max.age.ms": 5_000,
}
_READER = client.READER | {"auto.offset.reset": "none"}
_PRODUCER = {"linger.ms": 0, "max.block.ms": _TIMEOUT_MS, "batch.size": 256 << 10}
_ASSIGNORS = {each.name: each for each in (RangePartitionAssignor, RoundRobinPartitionAssignor)}
_ERRORS = Exception  # it raises the likes of ValueError too, when a topic changes under it


class _Listener(kafka.ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def on_partitions_assigned(self, assigned: Sequence[TopicPartition]) -> None:
        self._assignment.replace([(topic, number) for topic, number in assigned])

    def on_partitions_revoked(self, revoked: Sequence[TopicPartition]) -> None:
        self._assignment.revoke(revoked)


class Member:
    def __init__(self, settings: FeedSettings, client_id: str) -> None:
        self.assignment = Assignment()
        own = {"group_id": settings.group, "client_id": client_id}
        self._kafka = _connect_consumer(settings, client.MEMBER, own)
        regex = topics.subscription(settings.topic)
        listener = _Listener(self.assignment)
        self._kafka.subscribe(() if regex else settings.topic, regex, listener)
        self._uncommitted: dict[Any, Any] = {}
        self._polled = threading.Event()
        self._is_closed = False
        self._fault: BrokerError | None = None
        threading.Thread(target=self._keep_membership, name="kafka group", daemon=True).start()

    def poll(self) -> None:
        """A join must be waited for to its end, so a thread does that while serving goes on."""
        if self._fault:
            raise self._fault
        self._polled.set()

    def bounds(self, partition: TopicPartition) -> tuple[int, int]:
        asked = kafka.TopicPartition(*partition)
        with _broker_errors("asking for offsets"):
            first = self._kafka.beginning_offsets([asked], _TIMEOUT_MS)
            return first[asked], self._kafka.end_offsets([asked], _TIMEOUT_MS)[asked]

    def first_since(self, partition: TopicPartition, record_ms: int) -> int | None:
        asked = kafka.TopicPartition(*partition)
        with _broker_errors("asking for offsets"):
            found = self._kafka.offsets_for_times({asked: record_ms}, _TIMEOUT_MS)[asked]
        return found.offset if found else None

    def commit(self, offsets: Mapping[TopicPartition, int]) -> None:
        self._uncommitted = {
            kafka.TopicPartition(*partition): kafka.OffsetAndMetadata(offset, "", -1)
            for partition, offset in offsets.items()
        }
        with suppress(_ERRORS):
            self._kafka.commit_async(self._uncommitted)

    def close(self) -> None:
        """The client would not wait for the last commit."""
        self._is_closed = True
        self._polled.set()
        with suppress(_ERRORS):
            self._kafka.commit(self._uncommitted, 2_000)
        _close_consumer(self._kafka)

    def _keep_membership(self) -> None:
        try:
            with _broker_errors("joining the group"):
                while self._polled.wait() and not self._is_closed:
                    self._polled.clear()
                    if not workarounds.keep_membership(self._kafka):
                        raise TimeoutError
        except BrokerError as error:
            self._fault = error


class Reader:
    def __init__(self, settings: FeedSettings) -> None:
        self._kafka = _connect_consumer(settings, _READER, {"group_instance_id": None})
        workarounds.stay_awake(self._kafka)
        workarounds.read_any_header()
        self._unreadable = workarounds.bound_unpacking(self._kafka)

    def read_from(self, partition: TopicPartition, offset: int) -> None:
        wanted = kafka.TopicPartition(*partition)
        with _broker_errors("reading"):
            self._kafka.assign([*self._kafka.assignment() | {wanted}])
            self._kafka.seek(wanted, offset)

    def stop_reading(self, partition: TopicPartition) -> None:
        with _broker_errors("reading"):
            self._kafka.assign([*self._kafka.assignment() - {partition}])

    def poll(self, seconds: float, most_messages: int = client.POLL_MESSAGES) -> Polled:
        try:
            records = self._kafka.poll(int(seconds * 1000), most_messages)
        except errors.OffsetOutOfRangeError as error:
            return Polled(out_of_range=list(error.args[0]))
        except _ERRORS as error:
            raise BrokerError(f"reading: {error}") from None
        unreadable = dict(self._unreadable)
        self._unreadable.clear()
        fetched = {(each[0], each[1]): _fetched(own) for each, own in records.items()}
        return Polled(fetched, (), unreadable)

    def lag(self, partition: TopicPartition, known_end: int) -> int:
        asked = kafka.TopicPartition(*partition)
        with _broker_errors("reading"):
            end = max(self._kafka.highwater(asked) or 0, known_end)
            position = self._kafka.position(asked, 0)  # None while it is being checked
        return 1 if position is None else max(int(end - position), 0)

    def close(self) -> None:
        _close_consumer(self._kafka)


class Producer:
    def __init__(self, settings: KafkaSettings, topic: str) -> None:
        defaults = client.COMMON | _PRODUCER
        self._kafka = _connect(kafka.KafkaProducer, settings, "producer", defaults, {})
        self._topic = topic
        self._sent: deque[Any] = deque()  # the futures from the first that is unconfirmed
        self._confirmed = 0  # messages before those
        self._lock = threading.Lock()
        try:
            self._partition_count = len(self._kafka.partitions_for(topic))
        except _ERRORS as error:
            self.close()
            cause = f"does not exist, or cannot be written: {error}"
            raise BrokerError(f"the topic {topic} {cause}") from None

    def send(self, keys: Blobs, values: Blobs, partitions: Sequence[int] = ()) -> None:
        count = self.partition_count()
        with _broker_errors(f"writing to {self._topic}"):
            for key, value, partition in zip_longest(keys, values, partitions):
                chosen = client.partition_of(key, count) if partition is None else partition
                self._sent.append(self._kafka.send(self._topic, value, key, None, chosen))

    def push(self) -> None:
        """This client does not linger."""

    def partition_count(self) -> int:
        """The client would wait minutes for a partition that is gone."""
        with _broker_errors(f"writing to {self._topic}"):
            count = len(self._kafka.partitions_for(self._topic))
        if count < self._partition_count:
            raise BrokerError(f"writing to {self._topic}: it was made anew, with fewer partitions")
        self._partition_count = count
        return count

    def unconfirmed(self) -> int:
        with self._lock:
            while self._sent and self._sent[0].succeeded():
                self._sent.popleft()
                self._confirmed += 1
            if self._sent and self._sent[0].failed():
                raise BrokerError(f"writing to {self._topic}: {self._sent[0].exception}")
            return len(self._sent)

    def flush(self, seconds: float) -> bool:
        """The client's own flush returns alike whether messages arrived or were given up."""
        with self._lock:
            wanted = self._confirmed + len(self._sent)
        with _broker_errors(f"writing to {self._topic}"), suppress(errors.KafkaTimeoutError):
            self._kafka.flush(seconds)
        self.partition_count()
        self.unconfirmed()
        return self._confirmed >= wanted

    def close(self) -> None:
        workarounds.stop_sending(self._kafka, client.TIMEOUT_SECONDS)
        with suppress(_ERRORS):
            self._kafka.close(0)


class Admin:
    def __init__(self, settings: KafkaSettings) -> None:
        defaults = client.COMMON | {"request.timeout.ms": _TIMEOUT_MS}
        self._kafka = _connect(kafka.KafkaAdminClient, settings, "admin", defaults, {})

    def cluster_id(self) -> str:
        return _ask("about the cluster", self._kafka.describe_cluster)["cluster_id"] or ""

    def topics(self) -> dict[str, int]:
        found = _ask("for topics", self._kafka.describe_topics)
        return {topic["name"]: len(topic["partitions"]) for topic in found}

    def cleanup_policy(self, topic: str) -> str | None:
        asked = [ConfigResource("topic", topic, ["cleanup.policy"])]
        found = _ask(f"about {topic}", lambda: self._kafka.describe_configs(asked, False, "all"))
        entry = found["topic"][topic].get("cleanup.policy")
        return None if entry is None else str(entry["value"])

    def groups(self) -> list[str]:
        found = _ask("for groups", self._kafka.list_groups)
        return [
            group["group_id"]
            for group in found
            if group["protocol_type"] == "consumer" and group.get("group_state") != "Empty"
        ]

    def client_ids(self, groups: Sequence[str]) -> dict[str, list[str]]:
        found = _ask("about groups", lambda: self._kafka.describe_groups(groups))
        return {
            group: [member["client_id"] for member in answer["members"]]
            for group, answer in found.items()
        }

    def close(self) -> None:
        with suppress(_ERRORS):
            client.in_time(self._kafka.close)


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, provider: Callable[[], tokens.Token]) -> None:
        self._provider = provider

    def token(self) -> str:
        return self._provider().text


def translated(settings: KafkaSettings, role: options.Role) -> dict[str, Any]:
    """The user's settings as this client takes them."""
    given = options.given(settings, role)
    if tokens.PROVIDER in given:
        given[tokens.PROVIDER] = _TokenProvider(tokens.from_function(given[tokens.PROVIDER]))
    elif tokens.ENDPOINT in given:
        given[tokens.PROVIDER] = _TokenProvider(tokens.from_endpoint(given))
        given = {name: value for name, value in given.items() if name not in tokens.OIDC_SETTINGS}
    options.check_known(list(given), settings)
    known = kafka.KafkaConsumer.DEFAULT_CONFIG | kafka.KafkaProducer.DEFAULT_CONFIG
    given = options.in_kafka_pythons_names(given)
    if given.get("partition_assignment_strategy", "range") not in _ASSIGNORS:
        raise options.wrong("only librdkafka assigns partitions other than by range or roundrobin")
    return {name: options.typed(name, value, known[name]) for name, value in given.items()}


def _connect(
    kind: Any,
    settings: KafkaSettings,
    role: options.Role,
    defaults: Mapping[str, object],
    own: dict[str, Any],
) -> Any:
    """A client that has reached the cluster. The user's settings beat `defaults`, but not `own`."""
    wanted = (
        options.in_kafka_pythons_names(_COMMON | dict(defaults)) | translated(settings, role) | own
    )
    config = {name: value for name, value in wanted.items() if name in kind.DEFAULT_CONFIG}
    if strategy := config.get("partition_assignment_strategy"):
        config["partition_assignment_strategy"] = [_ASSIGNORS[strategy]]
    workarounds.hear_last_words()
    with _logged_errors() as causes:
        try:
            return kind(bootstrap_servers=settings.brokers, **config)
        except (errors.KafkaConfigurationError, ValueError, TypeError, RuntimeError) as error:
            raise options.wrong(error) from None
        except _ERRORS as error:
            cause = min((each.getMessage() for each in causes), key=_says_little, default=error)
            brokers = ",".join(settings.brokers)
            raise BrokerError(f"cannot reach Kafka at {brokers}: {cause}") from None


def _connect_consumer(
    settings: KafkaSettings, defaults: Mapping[str, object], own: dict[str, Any]
) -> Any:
    consumer = _connect(kafka.KafkaConsumer, settings, "consumer", defaults, own)
    workarounds.obey_topic_creation(consumer)
    return consumer


def _close_consumer(consumer: Any) -> None:
    with suppress(_ERRORS):
        consumer.close(autocommit=False, timeout_ms=2_000)


@contextmanager
def _broker_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise BrokerError(f"{doing}: {cause}") from None


def _ask(what: str, call: Callable[[], Any]) -> Any:
    with _broker_errors(f"asking {what}"):
        return client.in_time(call)


def _fetched(messages: list[Any]) -> Fetched:
    columns = zip(*map(attrgetter("offset", "key", "value", "timestamp"), messages), strict=True)
    return Fetched(*map(list, columns))


def _says_little(logged: str) -> bool:
    return "socket disconnected" in logged or logged.startswith("Bootstrap failed")


@contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    """The client raises only a time-out. What it ran into, such as a wrong password, it logs."""
    logger = logging.getLogger("kafka.net")
    handler = BufferingHandler(sys.maxsize)
    logger.setLevel(logging.ERROR)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
