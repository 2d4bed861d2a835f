"""librdkafka's message objects as columns, with no Python code run for each message."""

from collections.abc import Iterator, Sequence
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
    keys = list(map(Message.key, messages))
    values = list(map(Message.value, messages))
    return Fetched(offsets, keys, values, _Timestamps(messages))


class _Timestamps(Sequence[int]):
    """The timestamps of messages, each read on demand: it costs ten times what a value does."""

    def __init__(self, messages: list[Any]) -> None:
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return _Timestamps(self._messages[at])
        return self._messages[at].timestamp()[1]

    def __iter__(self) -> Iterator[int]:
        return (record_ms for _, record_ms in map(Message.timestamp, self._messages))
