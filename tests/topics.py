"""Topics as another program sees them, through librdkafka."""

import json
import secrets
import zlib
from contextlib import closing, suppress

import confluent_kafka as kafka
import numpy as np
import pyarrow as pa
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
)

from replay.wire.decoder import encode_arrow, encode_json
from tests.daemons import wait_for
from tests.markets import ORDER, assert_same_predictions

CLIENTS = ["kafka-python", "librdkafka"]


class Topics:
    """An input topic, an output topic and a group, all new."""

    def __init__(self, brokers, partitions=1, create=True, codec="none"):
        self.brokers, self.partitions, self.name = (
            brokers,
            partitions,
            f"books-{secrets.token_hex(4)}",
        )
        self.output, self.group = f"out.{self.name}", f"group-{self.name}"
        self._config = {
            "bootstrap.servers": brokers,
            "log_level": 0,
            "reconnect.backoff.max.ms": 500,
        }
        self._codec, self.sent = codec, 0  # messages
        self.admin = AdminClient(self._config)
        self._producer = self._new_producer()
        if create:
            self.create()

    def create(self, *names):
        topics = [NewTopic(name, self.partitions) for name in names or (self.name, self.output)]
        for made in self.admin.create_topics(topics, request_timeout=120).values():
            made.result()

    def configure(self, name, setting, value):
        entry = ConfigEntry(setting, str(value), incremental_operation=AlterConfigOpType.SET)
        topic = ConfigResource("topic", name, incremental_configs=[entry])
        self.admin.incremental_alter_configs([topic])[topic].result()

    def make_anew(self, name, partitions):
        self.admin.delete_topics([name])[name].result()
        wait_for(
            lambda: not self.admin.create_topics([NewTopic(name, partitions)])[name].exception()
        )
        self._producer = self._new_producer()

    def _new_producer(self):
        return kafka.Producer(
            self._config | {"enable.idempotence": True, "compression.type": self._codec}
        )

    def flags(self, client="kafka-python", commit_seconds=0.3, session_ms=3000):
        return [
            *(
                "run",
                "--brokers",
                self.brokers,
                "--topic",
                self.name,
                "--output-topic",
                self.output,
            ),
            *("--group", self.group, "--client", client, "--commit-seconds", commit_seconds),
            *(
                "--kafka",
                f"session.timeout.ms={session_ms}",
                "--kafka",
                "heartbeat.interval.ms=300",
            ),
        ]

    def partition_of(self, symbol):
        return zlib.crc32(symbol.encode()) % self.partitions

    def send(self, books, partition=None):
        symbols = [books.symbols[number] for number in books.symbol_id]
        self.send_raw(encode_json(books), symbols, partition)

    def send_arrow(self, books):
        parts = [books[books.symbol_id == number] for number in np.unique(books.symbol_id)]
        self.send_raw(
            list(map(encode_arrow, parts)), [books.symbols[part.symbol_id[0]] for part in parts]
        )

    def send_raw(self, values, symbols=None, partition=None, topic=None):
        for value, symbol in zip(values, symbols or [None] * len(values), strict=True):
            place = self.partition_of(symbol or "") if partition is None else partition
            self._producer.produce(topic or self.name, value, symbol, partition=place)
            if len(self._producer) > 50_000:
                self._producer.flush()
        assert self._producer.flush(200) == 0
        self.sent += len(values)

    def read(self, topic=None):
        """Every message that the topic holds now."""
        topic, messages = topic or self.output, []
        consumer = kafka.Consumer(
            self._config | {"group.id": "reader", "enable.auto.commit": False}
        )
        places = [
            kafka.TopicPartition(topic, number, 0)
            for number in consumer.list_topics(topic, 60).topics[topic].partitions
        ]
        count = sum(consumer.get_watermark_offsets(place, 60)[1] for place in places)
        consumer.assign(places)
        wait_for(
            lambda: messages.extend(consumer.consume(100_000, 0.2)) or len(messages) >= count, 300
        )
        consumer.close()
        return messages

    def committed(self):
        asked = [kafka.TopicPartition(self.name, number) for number in range(self.partitions)]

        def answer():
            """A broker that has just started refuses until it has loaded the groups."""
            consumer = kafka.Consumer(self._config | {"group.id": self.group})
            with closing(consumer), suppress(kafka.KafkaException):
                return consumer.committed(asked, 60)

        return sum(max(place.offset, 0) for place in wait_for(answer))

    def assert_output_has(self, predictions):
        """Each stored prediction at least once, and nothing else. Returns the number of repeats, and of unlike ones."""
        messages, rows, unlike = self.read(), {}, 0
        wanted = dict(
            zip(
                zip(*predictions.select(["symbol", "seq"]).to_pydict().values(), strict=True),
                predictions["model"].to_pylist(),
                strict=True,
            )
        )
        for message in messages:
            row = json.loads(message.value())
            assert message.key().decode() == row["symbol"]
            if row["model"] == wanted[row["symbol"], row["seq"]]:
                rows[row["symbol"], row["seq"]] = tuple(
                    row[name] for name in predictions.column_names
                )
            else:
                unlike += 1
        columns = dict(zip(predictions.column_names, zip(*rows.values(), strict=True), strict=True))
        assert_same_predictions(
            pa.table(columns, schema=predictions.schema).sort_by(ORDER), predictions
        )
        return len(messages) - len(rows), unlike
