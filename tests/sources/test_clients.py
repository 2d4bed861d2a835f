"""What both Kafka clients must do behind the seam, on a real broker."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from types import SimpleNamespace

import confluent_kafka as kafka
import pytest
from kafka import KafkaProducer
from kafka.net.transport import KafkaSSLTransport

from streamer.errors import BrokerError
from streamer.settings import Settings
from streamer.sources.kafka import mends
from streamer.sources.kafka.client import TIMEOUT_SECONDS, library
from streamer.sources.kafka.output import Output
from tests.broker import USER
from tests.daemons import wait_for
from tests.markets import market
from tests.topics import CLIENTS, Topics


def joined(topics, client, **more):
    settings = Settings(
        brokers=topics.brokers, topic=topics.name, group=topics.group, client=client, **more
    )
    consumer = library(settings).consumer(settings)
    wait_for(lambda: consumer.poll(0.1) and consumer.assignment.current)
    return consumer


def values_of(topics, client, **more):
    """All that the client reads of the first partition."""
    place, values = (topics.name, 0), []
    with closing(joined(topics, client, **more)) as consumer:
        consumer.seek(place, 0)

        def at_end():
            values.extend(
                value for fetched in consumer.poll(0.05).fetched for value in fetched.values
            )
            return values and consumer.lag(place) == 0

        wait_for(at_end, 30)
    return values


@pytest.mark.parametrize("client", CLIENTS)
def test_messages_are_compressed(client, brokers):
    topics, sent = Topics(brokers), []
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        values = [codec.encode() * 1000] * 20
        with closing(
            kafka.Producer({"bootstrap.servers": brokers, "compression.type": codec})
        ) as producer:
            for value in values:
                producer.produce(topics.name, value)
        with KafkaProducer(
            bootstrap_servers=brokers, compression_type=codec
        ) as producer:  # snappy in Java's frames
            for value in values:
                producer.send(topics.name, value)
        sent += values * 2
    assert values_of(topics, client) == sent


@pytest.mark.parametrize(
    ("client", "given"),
    [
        *product(CLIENTS, ["acks=1", "compression.type=zstd", "consumer.group.instance.id=one"]),
        *product(
            ["librdkafka"],
            ["group.protocol=consumer", "partition.assignment.strategy=cooperative-sticky"],
        ),
    ],
)
def test_our_defaults_give_way_to_the_users_settings(client, given, brokers):
    topics = Topics(brokers)
    settings = Settings(brokers=brokers, topic=topics.name, client=client, kafka=[given])
    with closing(library(settings).producer(settings, topics.name)) as producer:
        producer.send([b"A"], [b"x"])
        assert producer.flush(60)
    assert values_of(topics, client, kafka=[given]) == [b"x"]


@pytest.mark.parametrize("client", CLIENTS)
def test_transactions_are_aborted(client, brokers):
    topics = Topics(brokers)
    producer = kafka.Producer({"bootstrap.servers": brokers, "transactional.id": topics.name})
    producer.init_transactions(60)
    for value in (b"kept", b"aborted", b"kept", b"aborted"):
        producer.begin_transaction()
        producer.produce(topics.name, value)
        producer.flush()
        producer.commit_transaction() if value == b"kept" else producer.abort_transaction()
    assert values_of(topics, client) == [b"kept", b"kept"]


@pytest.mark.parametrize("client", CLIENTS)
def test_the_name_of_a_header_is_not_text(client, brokers):
    class NoText(str):
        def encode(self, *_):
            return b"\xff\xfe"

    topics, values = Topics(brokers), [b"before", b"\xff\xfe", b"after"]
    for codec in (None, "gzip"):
        with KafkaProducer(
            bootstrap_servers=brokers, compression_type=codec, linger_ms=1000
        ) as producer:
            for value, name in zip(values, ["ab", NoText("ab"), "ab"], strict=True):
                producer.send(topics.name, value, headers=[(name, b"x")])
    assert values_of(topics, client) == values * 2


def test_records_arrive_just_after_kafka_python_has_looked_for_them(brokers, monkeypatch):
    topics, slept = Topics(brokers), []
    with closing(joined(topics, "kafka-python")) as consumer:
        fetcher = consumer._kafka._fetcher
        consumer.seek((topics.name, 0), 0)
        send_fetches = fetcher.send_fetches

        def late():
            del fetcher.send_fetches
            topics.send_raw([b"x"])
            send_fetches()
            wait_for(lambda: fetcher._completed_fetches and not fetcher.in_flight_fetches())
            return send_fetches()

        fetcher.send_fetches = late
        monkeypatch.setattr(
            "kafka.consumer.group.time", SimpleNamespace(**vars(time) | {"sleep": slept.append})
        )
        assert consumer.poll(30).fetched[0].values == [b"x"] and not slept


def test_the_refusal_of_a_password_reaches_kafka_python_together_with_the_hang_up(
    own_broker, monkeypatch
):
    receive = mends._RECEIVERS[KafkaSSLTransport]
    monkeypatch.setitem(
        mends._RECEIVERS, KafkaSSLTransport, lambda transport: time.sleep(0.2) or receive(transport)
    )
    secure = {
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": "SCRAM-SHA-256",
        "ssl_cafile": str(own_broker.certificate),
    }
    wrong = {"sasl_plain_username": USER, "sasl_plain_password": "wrong-horse"}
    settings = Settings(brokers=own_broker.secure_address, topic="any", kafka=secure | wrong)
    with pytest.raises(BrokerError, match="invalid credentials"):
        library(settings).producer(settings, "any")


@pytest.mark.parametrize("client", CLIENTS)
def test_the_broker_is_silent_while_they_close(client, own_broker):
    topics = Topics(own_broker.address)
    settings = Settings(brokers=topics.brokers, topic=topics.name, client=client)
    consumer, others = joined(topics, client), set(threading.enumerate())
    producer = library(settings).producer(settings, topics.output)
    its_threads = set(threading.enumerate()) - others
    with ThreadPoolExecutor(1) as thread, own_broker.frozen():
        consumer.commit({(topics.name, 0): 0}, wait=False)
        producer.send([b"A"], [b"never confirmed"])
        for each in (consumer, producer):
            thread.submit(each.close).result(2 * TIMEOUT_SECONDS)
        assert not [each for each in its_threads if each.is_alive()]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("committed", [False, True])
def test_a_seek_overtakes_the_clients_own_search_for_an_offset(client, committed, brokers):
    topics, numbers = Topics(brokers, 8), range(8)
    settings = Settings(brokers=[brokers], topic=[topics.name], group=topics.group, client=client)
    for number in numbers:
        topics.send_raw([b"x"] * 10, partition=number)
    if committed:
        with closing(
            kafka.Consumer({"bootstrap.servers": brokers, "group.id": topics.group})
        ) as other:
            other.commit(
                offsets=[kafka.TopicPartition(topics.name, n, 9) for n in numbers],
                asynchronous=False,
            )
    read = {(topics.name, number): [] for number in numbers}
    with closing(library(settings).consumer(settings)) as consumer:
        deadline = time.monotonic() + 60
        while not consumer.assignment.current and time.monotonic() < deadline:
            consumer.poll(0 if client == "librdkafka" else 0.05)  # kafka-python needs time to join
        for place in read:
            consumer.seek(place, 5)
        for _ in range(10):
            for number in numbers:
                topics.send_raw([b"x"] * 2, partition=number)
            time.sleep(0.1)

        def has_all():
            for fetched in consumer.poll(0.05).fetched:
                read[fetched.place] += fetched.offsets
            return all(offsets[-1:] == [29] for offsets in read.values())

        wait_for(has_all, 10)
    assert list(read.values()) == [list(range(5, 30))] * 8


@pytest.mark.parametrize("client", CLIENTS)
def test_polls_time_out_in_the_middle_of_a_rejoin(client, brokers):
    topics = Topics(brokers)
    for attempt in range(5):
        settings = Settings(
            brokers=[brokers], topic=[topics.name], group=f"{topics.group}-{attempt}", client=client
        )
        with closing(library(settings).consumer(settings)) as consumer:
            deadline = time.monotonic() + 30
            while not consumer.assignment.current and time.monotonic() < deadline:
                consumer.poll(0.01)
            assert list(consumer.assignment.current) == [(topics.name, 0)]


@pytest.mark.parametrize("client", CLIENTS)
def test_the_output_is_slow(client, own_broker):
    """With the broker frozen, sending blocks instead of piling messages up."""
    topics, books, sent = Topics(own_broker.address), market(events=5000), []
    settings = Settings(brokers=own_broker.address, topic=topics.name, client=client)
    with (
        closing(library(settings).producer(settings, topics.name)) as producer,
        ThreadPoolExecutor(1) as thread,
    ):
        output = Output(producer, False)
        with own_broker.frozen():
            sending = thread.submit(
                lambda: [sent.append(output.send_books(books)) for _ in range(7)]
            )
            wait_for(lambda: len(sent) >= 4)
            time.sleep(1)
            assert len(sent) == 4
        sending.result()
        output.flush()
    assert len(topics.read(topics.name)) == 70_000
