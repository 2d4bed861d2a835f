"""The names of a store's partitions."""

REPLAY = "replay"  # the one partition of all replays
_KAFKA = "kafka-"


def kafka_partition(topic: str, number: int) -> str:
    """Name a topic's partition.

    The prefix keeps the name from opening with a dot or an underscore, as a topic may:
    `pyarrow.dataset` skips such folders.
    """
    return f"{_KAFKA}{topic}-{number}"


def topic_of(partition: str) -> tuple[str, int] | None:
    """Give the topic and number of a partition, or None if it is not one of Kafka's."""
    if not partition.startswith(_KAFKA):
        return None
    topic, _, number = partition.removeprefix(_KAFKA).rpartition("-")
    return topic, int(number)


def reading_order(partition: str) -> tuple[bool, str]:
    """Sort the replay first: a store's history is usually replayed before it goes live."""
    return partition != REPLAY, partition


def is_same_topic(partition: str, other: str) -> bool:
    """Tell whether both are partitions of one Kafka topic."""
    place = topic_of(partition)
    other_place = topic_of(other)
    return place is not None and other_place is not None and place[0] == other_place[0]
