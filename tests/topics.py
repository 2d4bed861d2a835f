"""Topics as another program sees them, through librdkafka."""

import json
import secrets
import time
import zlib
from contextlib import closing, suppress
from itertools import pairwise, product

import confluent_kafka as kafka
import numpy as np
import pyarrow as pa
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

from replay.wire.encoder import encode_arrow, encode_json
from tests.daemons import wait_for
from tests.markets import ORDER, assert_same_predictions

CLIENTS = ["kafka-python", "librdkafka"]


class Topics:
    """An input topic, an output topic and a group, all new."""

    def __init__(self, brokers, partitions=1, create=True, codec="none"):
        self.brokers = brokers
        self.partitions = partitions
        self.name = f"books-{secrets.token_hex(4)}"
        self.output = f"out.{self.name}"
        self.trades = f"trades.{self.name}"  # made only on request
        self.group = f"group-{self.name}"
        self._config = {
            "bootstrap.servers": brokers,
            "log_level": 0,
            "reconnect.backoff.max.ms": 500,
        }
        self._codec = codec
        self.sent = 0  # messages
        self.admin = AdminClient(self._config)
        if create:
            self.create()
        self._producer = self._new_producer()

    def create(self, *names, settings=None):
        """Returns once the topics can be used. Unlike `configure`, `settings` hold by then."""
        names = names or (self.name, self.output)
        config = {setting: str(value) for setting, value in (settings or {}).items()}
        topics = [NewTopic(name, self.partitions, config=config) for name in names]

        def are_made():
            """A broker that was frozen is fenced, and gets no topics until its next heartbeat."""
            if self._listed() is None:
                return False
            answers = self.admin.create_topics(topics, request_timeout=120)
            for topic in list(topics):
                error = answers[topic.topic].exception()
                if not error:
                    topics.remove(topic)
                elif error.args[0].code() != kafka.KafkaError.INVALID_REPLICATION_FACTOR:
                    raise error
            return not topics

        wait_for(are_made)
        self._wait_for_leaders(names, self.partitions)

    def configure(self, name, setting, value):
        entry = ConfigEntry(setting, str(value), incremental_operation=AlterConfigOpType.SET)
        topic = ConfigResource("topic", name, incremental_configs=[entry])
        self.admin.incremental_alter_configs([topic])[topic].result()

    def make_anew(self, name, partitions):
        """A running daemon's producer may be the first to ask for the topic, and so make it."""

        def topic_id():
            answer = self.admin.describe_topics(kafka.TopicCollection([name]))[name]
            return None if answer.exception() else str(answer.result().topic_id)

        def is_new():
            self.admin.create_topics([NewTopic(name, partitions)])[name].exception()
            return topic_id() not in (None, old_id)

        old_id = topic_id()
        self.admin.delete_topics([name])[name].result()
        wait_for(is_new)
        self._wait_for_leaders([name], partitions)
        self._producer = self._new_producer()

    def _listed(self):
        """The topics, or None while the broker is fenced.

        A client that is told of no brokers may not ask again for minutes, so it is replaced.
        """
        with suppress(kafka.KafkaException):
            cluster = self.admin.list_topics(timeout=5)
            if cluster.brokers:
                return cluster.topics
        self.admin = AdminClient(self._config)
        return None

    def _wait_for_leaders(self, names, partitions):
        """The controller confirms a partition before the broker lists it, or has made its log."""
        wanted = list(product(names, range(partitions)))

        def are_led():
            led = {
                (name, number)
                for name, topic in (self._listed() or {}).items()
                for number, partition in topic.partitions.items()
                if partition.leader >= 0
            }
            if not led.issuperset(wanted):
                return False
            asked = {kafka.TopicPartition(*each): OffsetSpec.latest() for each in wanted}
            answers = self.admin.list_offsets(asked, request_timeout=5).values()
            return not any(answer.exception() for answer in answers)

        deadline = time.monotonic() + 120
        while not are_led():  # it takes milliseconds, and `wait_for` would add 0.1 s to each test
            assert time.monotonic() < deadline, f"{names} have no leader"
            time.sleep(0.005)

    def _new_producer(self):
        return kafka.Producer(
            self._config | {"enable.idempotence": True, "compression.type": self._codec}
        )

    def add_partitions(self, partitions, *names):
        names = names or [self.name]
        wanted = [NewPartitions(name, partitions) for name in names]
        for added in self.admin.create_partitions(wanted, request_timeout=120).values():
            added.result()
        self._wait_for_leaders(names, partitions)
        self.partitions = partitions
        self._producer = self._new_producer()

    def default_flags(self, client="librdkafka"):
        where = ["--brokers", self.brokers, "--topic", self.name, "--output-topic", self.output]
        return ["run", *where, "--group", self.group, "--client", client]

    def flags(self, client="librdkafka", commit_seconds=0.3, session_ms=3000):
        """With short timers, so that a test need not wait."""
        return [
            *self.default_flags(client),
            *("--commit-seconds", commit_seconds),
            *("--kafka", f"session.timeout.ms={session_ms}"),
            *("--kafka", "heartbeat.interval.ms=300"),
        ]

    def in_place_of_the_manuals(self, command):
        """A command of the manual, with this broker and topic in place of those that it names."""
        own = {"--brokers": self.brokers, "--topic": self.name}
        return [command[0], *(own.get(flag, word) for flag, word in pairwise(command))]

    def partition_of(self, symbol):
        return zlib.crc32(symbol.encode()) % self.partitions

    def send(self, books, partition=None, topic=None, record_ms=None):
        symbols = [books.symbols[number] for number in books.symbol_id]
        self.send_raw(encode_json(books), symbols, partition, topic, record_ms)

    def trickle(self, books, until, partition=None):
        """Send one book at a time until the condition holds, and then the rest at once."""
        sent = 0

        def holds():
            nonlocal sent
            self.send(books[sent : sent + 1], partition)
            sent += 1
            return until()

        wait_for(holds)
        self.send(books[sent:], partition)

    def send_arrow(self, books):
        parts = [books[books.symbol_id == number] for number in np.unique(books.symbol_id)]
        self.send_raw(
            list(map(encode_arrow, parts)), [books.symbols[part.symbol_id[0]] for part in parts]
        )

    def send_raw(self, values, symbols=None, partition=None, topic=None, record_ms=None):
        """`record_ms` are Kafka's timestamps; 0 stands for now."""
        times = [0] * len(values) if record_ms is None else map(int, record_ms)
        for value, symbol, ms in zip(values, symbols or [None] * len(values), times, strict=True):
            number = self.partition_of(symbol or "") if partition is None else partition
            self._producer.produce(topic or self.name, value, symbol, number, timestamp=ms)
            if len(self._producer) > 50_000:
                self._producer.flush()
        assert self._producer.flush(200) == 0
        self.sent += len(values)

    def read(self, topic=None):
        """Every message that the topic holds now."""
        topic = topic or self.output
        messages = []
        consumer = kafka.Consumer(
            self._config
            | {"group.id": "reader", "enable.auto.commit": False, "fetch.wait.max.ms": 10}
        )
        places = [
            kafka.TopicPartition(topic, number, 0)
            for number in consumer.list_topics(topic, 60).topics[topic].partitions
        ]
        count = sum(consumer.get_watermark_offsets(place, 60)[1] for place in places)
        consumer.assign(places)
        wait_for(
            lambda: messages.extend(consumer.consume(100_000, 0.05)) or len(messages) >= count, 300
        )
        consumer.close()
        return messages

    def committed(self, topic=None):
        """How many messages the group shows as read."""
        topic = topic or self.name
        asked = [kafka.TopicPartition(topic, number) for number in range(self.partitions)]

        def answer():
            """A broker that has just started refuses until it has loaded the groups."""
            consumer = kafka.Consumer(self._config | {"group.id": self.group})
            with closing(consumer), suppress(kafka.KafkaException):
                return consumer.committed(asked, 60)

        return sum(max(place.offset, 0) for place in wait_for(answer))

    def predictions(self):
        return [json.loads(message.value()) for message in self.read()]

    def assert_output_has(self, predictions):
        """Check that the topic has each stored prediction at least once, and nothing else.

        Returns the number of repeats, and of those that name another model.
        """
        stored = predictions.select(["symbol", "seq", "model"]).to_pydict().values()
        models = {(symbol, seq): model for symbol, seq, model in zip(*stored, strict=True)}
        messages = self.read()
        rows = {}
        unlike = 0
        for message in messages:
            row = json.loads(message.value())
            event = (row["symbol"], row["seq"])
            assert message.key().decode() == row["symbol"]
            if row["model"] == models[event]:
                rows[event] = tuple(row[name] for name in predictions.column_names)
            else:
                unlike += 1
        columns = dict(zip(predictions.column_names, zip(*rows.values(), strict=True), strict=True))
        sent = pa.table(columns, schema=predictions.schema).sort_by(ORDER)
        assert_same_predictions(sent, predictions)
        return len(messages) - len(rows), unlike
