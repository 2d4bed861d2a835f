"""Small record batches that unpack to a great deal, on a real broker."""

import random
from contextlib import closing

import confluent_kafka as kafka
import pytest

from streamer.sources.kafka.libraries import library
from tests.daemons import wait_for
from tests.sources.test_clients import settings_of
from tests.topics import CLIENTS, Topics

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("codec", ["gzip", "lz4"])
def test_batches_of_400_kb_are_unpacked_one_at_a_time(client, codec, brokers):
    """Such a batch can unpack to 400 MB. These have 20 MB, which is quicker to test."""
    topics = Topics(brokers, partitions=3)
    value = random.Random(0).randbytes(350_000) + bytes(20 * 10**6)
    config = {"bootstrap.servers": brokers, "compression.type": codec, "message.max.bytes": 10**8}
    with closing(kafka.Producer(config)) as producer:
        for partition in (0, 0, 0, 1, 2):
            producer.produce(topics.name, value, partition=partition)
            producer.flush()

    settings = settings_of(topics, client)
    counts = []
    with closing(library(settings).reader(settings)) as reader:
        for partition in range(3):
            reader.read_from((topics.name, partition), 0)

        def has_all():
            counts.append(sum(len(each.values) for each in reader.poll(0.1).fetched.values()))
            return sum(counts) == 5

        wait_for(has_all)
    assert max(counts) <= 2  # the next one may be fetched while one is handed over
