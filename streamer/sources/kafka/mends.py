"""The faults of kafka-python 3.0.13, mended from within. Nothing else of ours touches its private names."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kafka import KafkaConsumer, KafkaProducer, errors
from kafka.net.transport import KafkaSSLTransport, KafkaTCPTransport
from kafka.record.default_records import DefaultRecordBatch

_read_record = DefaultRecordBatch._read_msg
_Receive = Callable[[Any], tuple[bytes, Exception | None]]
_RECEIVERS: dict[Any, _Receive] = {
    kind: kind._sock_recv for kind in (KafkaTCPTransport, KafkaSSLTransport)
}


def obey_topic_creation(consumer: KafkaConsumer) -> None:
    """It takes this setting but does not pass it on, and so would create a misspelt or missing topic."""
    consumer._cluster.config["allow_auto_create_topics"] = consumer.config[
        "allow_auto_create_topics"
    ]


def finish_rejoining(consumer: KafkaConsumer) -> None:
    """If a poll times out in the middle of a rejoin, it never takes up the assignment that then comes."""
    if (group := consumer._coordinator).rejoining and not group.need_rejoin():
        group.request_rejoin()


def stay_awake(consumer: KafkaConsumer) -> None:
    """If records arrive just after it has looked for them, it takes itself for idle and sleeps for 100 ms."""
    fetcher, fetch = consumer._fetcher, consumer._fetcher.fetch_records

    def fetch_records(*arguments: Any, **options: Any) -> tuple[Any, bool]:
        records, idle = fetch(*arguments, **options)
        return records, idle and not fetcher._completed_fetches

    fetcher.fetch_records = fetch_records


def topics_in_time(consumer: KafkaConsumer, timeout_ms: int) -> set[str]:
    """Its `topics` has no time limit."""
    with suppress(errors.UnknownTopicOrPartitionError):
        consumer._net.run(
            consumer._manager.wait_for, consumer._cluster.request_update(), timeout_ms
        )
    return set(consumer._cluster.topics())


def stop_sending(producer: KafkaProducer, seconds: float) -> None:
    """With messages unconfirmed, its `close` raises before it closes anything, and it goes on sending them."""
    producer._sender.force_close()
    producer._sender.join(seconds)


def hear_last_words() -> None:
    """It drops an answer that comes together with the hang-up, as the refusal of a password does."""
    for kind, receive in _RECEIVERS.items():
        kind._sock_recv = _bytes_first(receive)


def _bytes_first(receive: _Receive) -> _Receive:
    def received(transport: Any) -> tuple[bytes, Exception | None]:
        content, error = receive(transport)
        return content, None if content else error  # the next read meets the hang-up again

    return received


def read_any_header() -> None:
    """The broker takes a header whose name is not UTF-8, and the client would never get past that message."""
    DefaultRecordBatch._read_msg = _read_leniently


def _read_leniently(batch: DefaultRecordBatch) -> Any:
    try:
        return _read_record(batch)
    except UnicodeDecodeError:
        batch._buffer = _Lenient(batch._buffer)
        return _read_record(batch)


class _Lenient(bytearray):
    """Bytes of which any slice decodes."""

    def __getitem__(self, at: Any) -> Any:
        part = super().__getitem__(at)
        return _Lenient(part) if isinstance(at, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
