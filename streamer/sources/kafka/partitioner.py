"""Kafka's usual choice of a partition for a key, which both of our clients and Java's make."""

from functools import lru_cache

from confluent_kafka import murmur2


@lru_cache(1 << 16)
def partition_of(key: bytes, partition_count: int) -> int:
    return int(murmur2(key, partition_count))
