"""What both Kafka clients must do behind their common interface, on a real broker."""

import base64
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from types import SimpleNamespace

import confluent_kafka as kafka
import pytest
from kafka import KafkaProducer, TopicPartition
from kafka.net.transport import KafkaSSLTransport

from streamer.errors import BrokerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka import librdkafka, librdkafka_admin, workarounds
from streamer.sources.kafka.client import TIMEOUT_SECONDS
from streamer.sources.kafka.libraries import library
from streamer.sources.kafka.output import Output
from tests.broker import PASSWORD, USER
from tests.daemons import wait_for
from tests.markets import market
from tests.topics import CLIENTS, Topics

pytestmark = pytest.mark.slow


def settings_of(topics, client, **more):
    where = {"brokers": topics.brokers, "topic": topics.name, "group": topics.group}
    return FeedSettings(client=client, **where | more)


def joined(settings):
    member = library(settings).member(settings, "test")
    wait_for(lambda: member.poll() or member.assignment.current, 30)
    return member


def values_of(settings, known_end=0):
    """All that the client reads of the first partition."""
    partition = (settings.topic[0], 0)
    values = []
    with closing(library(settings).reader(settings)) as reader:
        reader.read_from(partition, 0)
        deadline = time.monotonic() + 30
        while not values or reader.lag(partition, known_end):
            assert time.monotonic() < deadline
            for fetched in reader.poll(0.05).fetched.values():
                values += fetched.values
    return values


def round_trip(settings):
    with closing(library(settings).producer(settings, settings.topic[0])) as producer:
        producer.send([b"A"], [b"x"])
        assert producer.flush(60)
    assert values_of(settings)[-1] == b"x"


@pytest.mark.parametrize("client", CLIENTS)
def test_messages_are_compressed(client, brokers):
    topics = Topics(brokers)
    sent = []
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        values = [codec.encode() * 1000] * 20
        config = {"bootstrap.servers": brokers, "compression.type": codec}
        with closing(kafka.Producer(config)) as producer:
            for value in values:
                producer.produce(topics.name, value)
        # This one writes snappy in Java's frames.
        with KafkaProducer(bootstrap_servers=brokers, compression_type=codec) as producer:
            for value in values:
                producer.send(topics.name, value)
        sent += values * 2
    assert values_of(settings_of(topics, client)) == sent


@pytest.mark.parametrize("client", CLIENTS)
def test_a_batch_is_larger_than_a_fetch(client, brokers):
    topics = Topics(brokers, create=False)
    topics.create(topics.name, settings={"max.message.bytes": 10**7})
    values = [b"before", bytes(6 << 20), b"after"]
    config = {"bootstrap.servers": brokers, "message.max.bytes": 10**7, "batch.num.messages": 1}
    with closing(kafka.Producer(config)) as producer:
        for value in values:
            producer.produce(topics.name, value)
    assert values_of(settings_of(topics, client), 3) == values


def test_a_bad_reply_stops_reading_only_if_it_held_a_partitions_messages():
    def failed(topic):
        error = kafka.KafkaError(kafka.KafkaError._BAD_MSG)
        return SimpleNamespace(topic=lambda: topic, partition=lambda: 0, error=lambda: error)

    assert list(librdkafka._before_faults([failed(None)], {})) == []
    with pytest.raises(BrokerError, match="Bad message"):
        list(librdkafka._before_faults([failed("books")], {}))


@pytest.mark.parametrize(
    ("client", "given"),
    [
        *product(CLIENTS, ["acks=1", "compression.type=zstd", "consumer.group.instance.id=one"]),
        *product(CLIENTS, ["fetch.max.bytes=50000000", "partition.assignment.strategy=range"]),
        ("librdkafka", "group.protocol=consumer"),
        ("librdkafka", "partition.assignment.strategy=cooperative-sticky"),
        ("librdkafka", "message.max.bytes=10000000"),
    ],
)
def test_our_defaults_give_way_to_the_users_settings(client, given, brokers):
    topics = Topics(brokers)
    settings = settings_of(topics, client, kafka=[given])
    round_trip(settings)
    with closing(joined(settings)) as member, closing(library(settings).admin(settings)) as admin:
        assert admin.client_ids([topics.group, "unknown"]) == {
            topics.group: ["test"],
            "unknown": [],
        }
        member.commit({(topics.name, 0): 1})
    assert topics.committed() == 1


def test_log_level_reaches_librdkafka(brokers, caplog):
    round_trip(settings_of(Topics(brokers), "librdkafka", kafka=["LOG_LEVEL=7", "debug=broker"]))
    assert any(record.name == "librdkafka" for record in caplog.records)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    "names",
    [
        ("sasl_plain_username", "sasl_plain_password", "ssl_cafile"),
        ("sasl.username", "sasl.password", "ssl.ca.location"),
    ],
)
def test_tls_and_sasl_take_the_names_of_either_client(client, names, own_broker):
    given = dict(zip(names, (USER, PASSWORD, str(own_broker.certificate)), strict=True))
    given |= {"security_protocol": "sasl_ssl", "sasl_mechanism": "SCRAM-SHA-256"}
    given |= {"ssl_check_hostname": "true"}
    topics = Topics(own_broker.address)
    round_trip(settings_of(topics, client, brokers=own_broker.secure_address, kafka=given))


def unsigned_token():
    now = int(time.time())
    parts = [{"alg": "none"}, {"sub": USER, "iat": now - 5, "exp": now + 600}]
    encoded = [base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in parts]
    return b".".join([*encoded, b""]).decode()


class TokenEndpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"]))
        credentials = base64.b64decode(self.headers["Authorization"].split()[1])
        is_known = (credentials, form) == (b"desk:secret", b"grant_type=client_credentials&scope=k")
        body = json.dumps({"access_token": unsigned_token()}).encode()
        self.send_response(200 if is_known else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize("client", CLIENTS)
def test_oauthbearer_takes_tokens_from_an_endpoint_or_a_function(client, own_broker, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    topics = Topics(own_broker.address)
    secure = {"security_protocol": "SASL_SSL", "sasl_mechanism": "OAUTHBEARER"}
    secure["ssl_cafile"] = str(own_broker.certificate)
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenEndpoint) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        endpoint = {
            "sasl_oauthbearer_token_endpoint_url": f"http://127.0.0.1:{server.server_port}/",
            "sasl_oauthbearer_client_id": "desk",
            "sasl_oauthbearer_client_secret": "secret",
            "sasl_oauthbearer_scope": "k",
        }
        for given in (endpoint, {"sasl_oauth_token_provider": f"{__name__}:unsigned_token"}):
            where = {"brokers": own_broker.secure_address, "kafka": secure | given}
            round_trip(settings_of(topics, client, **where))
        server.shutdown()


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
    assert values_of(settings_of(topics, client)) == [b"kept", b"kept"]


@pytest.mark.parametrize("client", CLIENTS)
def test_the_name_of_a_header_is_not_text(client, brokers):
    class NoText(str):
        def encode(self, *_):
            return b"\xff\xfe"

    topics = Topics(brokers)
    values = [b"before", b"\xff\xfe", b"after"]
    for codec in (None, "gzip"):
        config = {"bootstrap_servers": brokers, "compression_type": codec, "linger_ms": 1000}
        with KafkaProducer(**config) as producer:
            for value, name in zip(values, ["ab", NoText("ab"), "ab"], strict=True):
                producer.send(topics.name, value, headers=[(name, b"x")])
    assert values_of(settings_of(topics, client)) == values * 2


def test_records_arrive_just_after_kafka_python_has_looked_for_them(brokers, monkeypatch):
    topics = Topics(brokers)
    settings = settings_of(topics, "kafka-python")
    slept = []
    with closing(library(settings).reader(settings)) as reader:
        reader.read_from((topics.name, 0), 0)
        wait_for(
            lambda: (
                reader.poll(0.1) and reader._kafka.highwater(TopicPartition(topics.name, 0)) == 0
            )
        )
        fetcher = reader._kafka._fetcher
        send_fetches = fetcher.send_fetches

        def late():
            del fetcher.send_fetches
            topics.send_raw([b"x"])
            send_fetches()
            wait_for(lambda: fetcher._completed_fetches and not fetcher.in_flight_fetches())
            return send_fetches()

        fetcher.send_fetches = late
        sleepless = SimpleNamespace(**vars(time) | {"sleep": slept.append})
        monkeypatch.setattr("kafka.consumer.group.time", sleepless)
        assert reader.poll(30).fetched[topics.name, 0].values == [b"x"]
        assert not slept


def test_a_wrong_password_reaches_kafka_python_together_with_the_hang_up(own_broker, monkeypatch):
    receive = workarounds._RECEIVERS[KafkaSSLTransport]

    def late(transport):
        time.sleep(0.2)
        return receive(transport)

    monkeypatch.setitem(workarounds._RECEIVERS, KafkaSSLTransport, late)
    given = {
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": "SCRAM-SHA-256",
        "ssl_cafile": str(own_broker.certificate),
        "sasl_plain_username": USER,
        "sasl_plain_password": "wrong-horse",
    }
    settings = FeedSettings(brokers=own_broker.secure_address, client="kafka-python", kafka=given)
    with pytest.raises(BrokerError, match="invalid credentials"):
        library(settings).producer(settings, "any")


def test_a_groups_coordinator_is_found_after_librdkafka_was_too_late(own_broker, monkeypatch):
    """If the library gives the request up itself, it aborts the whole process here."""
    topics = Topics(own_broker.address, create=False)
    with closing(librdkafka_admin.Admin(settings_of(topics, "librdkafka"))) as admin:
        with own_broker.frozen(), monkeypatch.context() as patch:
            patch.setattr(librdkafka_admin, "TIMEOUT_SECONDS", 0.2)
            with pytest.raises(BrokerError, match="no answer in time"):
                admin.client_ids([topics.group])
        time.sleep(0.5)
        assert admin.client_ids([topics.group]) == {topics.group: []}


def test_the_broker_is_silent_while_they_close(own_broker):
    topics = Topics(own_broker.address)
    all_settings = [settings_of(topics, client, group=topics.group + client) for client in CLIENTS]
    members = list(map(joined, all_settings))
    others = [library(each).reader(each) for each in all_settings]
    others += [library(each).admin(each) for each in all_settings]
    other_threads = set(threading.enumerate())
    producers = [library(each).producer(each, topics.output) for each in all_settings]
    producers_threads = set(threading.enumerate()) - other_threads
    with ThreadPoolExecutor(8) as threads, own_broker.frozen():
        for member, producer in zip(members, producers, strict=True):
            member.commit({(topics.name, 0): 0})
            producer.send([b"A"], [b"never confirmed"])
        for closed in [threads.submit(each.close) for each in (*members, *others, *producers)]:
            closed.result(2 * TIMEOUT_SECONDS)
        assert not [each for each in producers_threads if each.is_alive()]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_partition_is_read_again_from_where_it_is_told(client, brokers):
    """Nothing that was fetched ahead may be returned after a stop, or before a new offset."""
    topics = Topics(brokers, 2)
    settings = settings_of(topics, client)
    for number in range(2):
        topics.send_raw([b"x"] * 10_000, partition=number)
    first, second = (topics.name, 0), (topics.name, 1)
    offsets = []
    with closing(library(settings).reader(settings)) as reader:
        reader.read_from(first, 0)
        reader.read_from(second, 0)
        wait_for(lambda: reader.poll(0.1).fetched)
        reader.stop_reading(second)
        reader.read_from(first, 7)
        while offsets[-1:] != [9_999]:
            for partition, fetched in reader.poll(0.1).fetched.items():
                assert partition == first
                offsets += fetched.offsets
    assert offsets == list(range(7, 10_000))


@pytest.mark.parametrize("client", CLIENTS)
def test_a_join_that_ends_between_two_polls_is_not_begun_again(client, brokers):
    """The other member answers a rebalance only while the leader is not being polled."""
    settings = settings_of(Topics(brokers, 6), client, kafka=["heartbeat.interval.ms=100"])
    other = settings.model_copy(update={"client": "librdkafka"})
    with closing(joined(settings)) as leader, closing(library(other).member(other, "")) as member:
        wait_for(lambda: leader.poll() or member.poll() or member.assignment.current)
        with closing(library(other).member(other, "")) as third:
            before = leader.assignment.current

            def has_rejoined():
                leader.poll()
                for _ in range(3):
                    time.sleep(0.1)
                    member.poll()
                    third.poll()
                shares = [each.assignment.current for each in (leader, member, third)]
                return shares[0] is not before and sum(map(len, shares)) == 6

            wait_for(has_rejoined, 15)


def test_an_assignment_that_librdkafka_never_revokes_is_given_up(brokers):
    """It hears of an added partition while its last assignment still waits to be polled."""
    topics = Topics(brokers, 5)
    given = ["heartbeat.interval.ms=100", "topic.metadata.refresh.interval.ms=100"]
    settings = settings_of(topics, "librdkafka", kafka=given)
    with closing(library(settings).member(settings, "")) as first:
        time.sleep(1.5)
        with closing(library(settings).member(settings, "")) as second:
            topics.add_partitions(6)
            time.sleep(1.5)

            def shares():
                return [each.poll() or len(each.assignment.current) for each in (first, second)]

            wait_for(lambda: shares() == [3, 3], 15, shares)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_partition_that_was_just_added_has_bounds(client, brokers):
    topics = Topics(brokers)
    with closing(joined(settings_of(topics, client))) as member:
        assert member.bounds((topics.name, 0)) == (0, 0)
        topics.add_partitions(2)
        assert member.bounds((topics.name, 1)) == (0, 0)


def test_a_new_partitions_leader_has_yet_to_make_its_log(brokers, monkeypatch):
    topics = Topics(brokers)
    refusals = ["NOT_LEADER_FOR_PARTITION", "UNKNOWN_LEADER_EPOCH", "LEADER_NOT_AVAILABLE"]

    class Early(kafka.Consumer):
        def get_watermark_offsets(self, *arguments):
            if refusals:
                code = getattr(kafka.KafkaError, refusals.pop())
                raise kafka.KafkaException(kafka.KafkaError(code))
            return super().get_watermark_offsets(*arguments)

    monkeypatch.setattr(kafka, "Consumer", Early)
    with closing(librdkafka.Member(settings_of(topics, "librdkafka"), "test")) as member:
        assert member.bounds((topics.name, 0)) == (0, 0)
    assert not refusals


def test_topics_of_one_partition_are_spread_over_members_of_both_clients(brokers):
    topics = Topics(brokers, create=False)
    topics.create(*(f"{topics.name}-{number}" for number in range(6)))
    members = []
    for client in [*CLIENTS, "librdkafka"]:
        given = ["heartbeat.interval.ms=100"]
        settings = settings_of(topics, client, topic=f"{topics.name}-*", kafka=given)
        members.append(library(settings).member(settings, client))

    def shares():
        return [member.poll() or len(member.assignment.current) for member in members]

    wait_for(lambda: shares() == [2, 2, 2], 30, shares)
    for member in members:
        member.close()


@pytest.mark.parametrize("client", CLIENTS)
def test_the_output_is_slow(client, own_broker):
    """With the broker frozen, sending blocks instead of piling messages up."""
    topics = Topics(own_broker.address)
    books = market(events=5000)
    settings = settings_of(topics, client, format="arrow")
    sent = []
    with (
        closing(library(settings).producer(settings, topics.name)) as producer,
        ThreadPoolExecutor(1) as thread,
    ):
        output = Output(producer, "arrow")

        def send():
            for _ in range(8):
                output.wait_for_room()
                sent.append(output.send_books(books))

        with own_broker.frozen():
            sending = thread.submit(send)
            wait_for(lambda: len(sent) >= 5)
            time.sleep(0.5)
            assert len(sent) <= 6
        sending.result()
        output.confirmation()()
    assert len(topics.read(topics.name)) == 8 * 6


def test_a_few_rows_are_pushed_out_unless_the_user_asks_them_to_linger(brokers, monkeypatch):
    monkeypatch.setitem(librdkafka._PRODUCER, "linger.ms", 60_000)
    topics = Topics(brokers)
    usual = settings_of(topics, "librdkafka")
    patient = settings_of(topics, "librdkafka", kafka=["linger_ms=60000"])
    with (
        closing(librdkafka.Producer(usual, topics.name)) as pushing,
        closing(librdkafka.Producer(patient, topics.name)) as lingering,
    ):
        outputs = [Output(producer, "json") for producer in (lingering, pushing)]

        def is_sent():
            for output in outputs:
                output.send_books(market(("A",), 1))
                output.push()
            return pushing.unconfirmed() < outputs[1].sent

        wait_for(is_sent, 20)
        assert lingering.unconfirmed() == outputs[0].sent
