"""What the daemon needs of a Kafka client. Whatever goes wrong in one is a BrokerError."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from streamer.errors import BrokerError, StreamerError
from streamer.settings import Settings

Place = tuple[str, int]  # topic and partition
BATCH = 4_096  # messages to a poll
TIMEOUT_SECONDS = 5.0
RETRY_SECONDS = 1.0
# In librdkafka's spelling, which kafka-python's matches but for its underscores.
CONSUMER = {
    "enable.auto.commit": False,
    "isolation.level": "read_committed",
    "allow.auto.create.topics": False,
    "session.timeout.ms": 10_000,  # how long the partitions of a killed replica wait
    "heartbeat.interval.ms": 1_000,
    "reconnect.backoff.max.ms": 1_000,
}
PRODUCER = {"reconnect.backoff.max.ms": 1_000, "linger.ms": 0}
_RESERVED = (
    "enable.auto.commit",
    "auto.offset.reset",
    "group.id",
    "bootstrap.servers",
    "transactional.id",
)


class Fetched(NamedTuple):
    """One partition's messages from one poll."""

    place: Place
    offsets: Sequence[int]
    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    record_ms: Sequence[int]  # Kafka's timestamps

    def part(self, rows: slice) -> "Fetched":
        return Fetched(
            self.place, self.offsets[rows], self.keys[rows], self.values[rows], self.record_ms[rows]
        )


class Polled(NamedTuple):
    fetched: list[Fetched]
    out_of_range: list[Place]


class Assignment:
    """Kept by the client's rebalance callbacks, which may run on its own thread and so do nothing else."""

    def __init__(self) -> None:
        self.current: dict[
            Place, object
        ] = {}  # each assignment of a partition has a token of its own

    def assign(self, places: Sequence[Place]) -> None:
        self.current = self.current | {place: object() for place in places}

    def revoke(self, places: Sequence[Place]) -> None:
        self.current = {
            place: token for place, token in self.current.items() if place not in places
        }


class Consumer(Protocol):
    assignment: Assignment

    def poll(self, seconds: float) -> Polled: ...
    def topics(self) -> set[str]: ...  # that exist; at least those among them that it subscribes to
    def seek(self, place: Place, offset: int) -> None: ...
    def lag(self, place: Place) -> int | None: ...
    def bounds(self, place: Place) -> tuple[int, int]: ...
    def first_after(self, place: Place, record_ms: int) -> int | None: ...
    def commit(self, offsets: Mapping[Place, int], wait: bool) -> None: ...
    def close(self) -> None: ...


class Producer(Protocol):
    def send(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None: ...
    def flush(self, seconds: float) -> bool: ...
    def close(self) -> None: ...


class Library(NamedTuple):
    consumer: Callable[[Settings], Consumer]
    producer: Callable[[Settings, str], Producer]  # for one topic


def library(settings: Settings) -> Library:
    if not settings.brokers or not settings.topic:
        raise StreamerError(f"the setting {'topic' if settings.brokers else 'brokers'} is missing")
    for topic in (*settings.topic, settings.output_topic):
        if not re.fullmatch(r"[\w.*?-]{1,200}", topic, re.ASCII):
            raise StreamerError(
                f"wrong setting topic: {topic!r} is not up to 200 letters, digits, '.', '_' or '-'"
            )
    passed = passed_on(settings, "")
    if reserved := next(
        (
            name
            for name in passed
            if name.removeprefix("consumer.").removeprefix("producer.") in _RESERVED
        ),
        None,
    ):
        raise StreamerError(f"wrong setting kafka: {reserved} is the daemon's own to set")
    if str(passed.get("producer.acks", passed.get("acks"))) == "0":
        raise StreamerError("wrong setting kafka: with acks=0 predictions could be lost unnoticed")
    if settings.client == "kafka-python":
        from streamer.sources.kafka import kafka_python

        return Library(kafka_python.Consumer, kafka_python.Producer)
    try:
        from streamer.sources.kafka import librdkafka
    except ModuleNotFoundError:
        raise StreamerError(
            "the client librdkafka needs the extra: pip install '.[librdkafka]'"
        ) from None
    return Library(librdkafka.Consumer, librdkafka.Producer)


def passed_on(settings: Settings, role: str) -> dict[str, Any]:
    """The user's client settings, with dots. One that opens with `consumer.` or `producer.` is for that role only."""
    named = {name.lower().replace("_", "."): value for name, value in settings.kafka.items()}
    other = {"consumer": "producer.", "producer": "consumer."}.get(role)
    return {
        name.removeprefix(f"{role}."): value
        for name, value in named.items()
        if not (other and name.startswith(other))
    }


def pattern(topics: Sequence[str]) -> str | None:
    """The topics as one regular expression that both clients read, if any is a pattern."""
    if not any("*" in topic or "?" in topic for topic in topics):
        return None
    return f"^({'|'.join(topic.replace('.', '[.]').replace('*', '.*').replace('?', '.') for topic in topics)})$"


@contextmanager
def broker_errors(doing: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise BrokerError(
            f"{doing}: {str(error).splitlines()[0] if str(error) else type(error).__name__}"
        ) from None
