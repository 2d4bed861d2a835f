"""librdkafka's message objects as columns, with no Python code run for each message."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from confluent_kafka import Message

from streamer.sources.kafka.client import Fetched, TopicPartition


def by_partition(messages: list[Any]) -> dict[TopicPartition, Fetched]:
    grouped: dict[TopicPartition, list[Any]] = {}
    for topic, neighbours in groupby(messages, Message.topic):
        for number, run in groupby(neighbours, Message.partition):
            grouped.setdefault((topic, number), []).extend(run)  # type: ignore[arg-type]
    return {partition: _fetched(own) for partition, own in grouped.items()}


def _fetched(messages: list[Any]) -> Fetched:
    offsets: Sequence[Any] = range(messages[0].offset(), messages[-1].offset() + 1)
    if len(offsets) != len(messages):
        offsets = list(map(Message.offset, messages))
    values = list(map(Message.value, messages))
    return Fetched(offsets, _OnDemand(Message.key, messages), values, _OnDemand(_ms, messages))


def _ms(message: Any) -> Any:
    return message.timestamp()[1]


class _OnDemand(Sequence[Any]):
    """A field of messages that is read only where it is needed, which is seldom."""

    def __init__(self, read: Callable[[Any], Any], messages: list[Any]) -> None:
        self._read = read
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return _OnDemand(self._read, self._messages[at])
        return self._read(self._messages[at])

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, self._messages)
