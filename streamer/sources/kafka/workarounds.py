"""Workarounds for the faults of kafka-python 3.0.13. No other module uses its private names."""

import gzip
import io
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any

import lz4.frame
import zstandard
from kafka import KafkaConsumer, KafkaProducer
from kafka.net.transport import KafkaSSLTransport, KafkaTCPTransport
from kafka.record.default_records import DefaultRecordBatch

from streamer.sources.kafka.client import FETCH_BYTES, MAX_BATCH_BYTES, TopicPartition

_read_record = DefaultRecordBatch._read_msg
_unpack_batch = DefaultRecordBatch._maybe_uncompress
_Receive = Callable[[Any], tuple[bytes, Exception | None]]
_RECEIVERS: dict[Any, _Receive] = {
    kind: kind._sock_recv for kind in (KafkaTCPTransport, KafkaSSLTransport)
}
# Snappy is left out, since it unpacks to no more than 22 times its size.
_UNPACKERS: dict[int, Callable[[IO[bytes]], Any]] = {
    DefaultRecordBatch.CODEC_GZIP: gzip.open,
    DefaultRecordBatch.CODEC_LZ4: lz4.frame.open,
    DefaultRecordBatch.CODEC_ZSTD: lambda packed: zstandard.ZstdDecompressor().stream_reader(
        packed, read_across_frames=True
    ),
}


def obey_topic_creation(consumer: KafkaConsumer) -> None:
    """It takes this setting but does not pass it on, and so would create a misspelt topic."""
    name = "allow_auto_create_topics"
    consumer._cluster.config[name] = consumer.config[name]


def keep_membership(consumer: KafkaConsumer) -> bool:
    """Join the group if that is due, however long it takes. False if Kafka's own limit passed.

    Its `poll` throws away a join that ends after the poll's time limit, and starts another. That
    rebalances the whole group, and can do so for ever.
    """
    return bool(consumer._coordinator.poll(consumer.config["max_poll_interval_ms"]))


def stay_awake(consumer: KafkaConsumer) -> None:
    """If records arrive just after it has looked for them, it sleeps for 100 ms as if idle."""
    fetcher = consumer._fetcher
    fetch = fetcher.fetch_records

    def fetch_records(*arguments: Any, **options: Any) -> tuple[Any, bool]:
        records, idle = fetch(*arguments, **options)
        return records, idle and not fetcher._completed_fetches

    fetcher.fetch_records = fetch_records


def bound_unpacking(consumer: KafkaConsumer) -> dict[TopicPartition, int]:
    """It limits neither what a batch unpacks to, nor the bytes that one poll returns.

    Each batch that is too large is entered in the returned dict, with the offset that follows it.
    """
    fetcher = consumer._fetcher
    append = fetcher._append
    too_large: dict[TopicPartition, int] = {}

    def append_some(drained: Any, part: Any, most: int, update_offsets: bool) -> int:
        """Claims to have taken all that was asked for once it has enough bytes."""
        enough = part.bytes_read + FETCH_BYTES
        part.take = lambda count: list(islice(records_until(part, enough), count))
        taken = append(drained, part, most, update_offsets)
        del part.take
        return most if part.bytes_read >= enough else int(taken)

    def records_until(part: Any, enough: int) -> Iterator[Any]:
        try:
            for record in part.record_iterator:
                yield record
                if part.bytes_read >= enough:
                    return
        except _TooLarge as batch:
            too_large[tuple(part.topic_partition)] = batch.next_offset
            part.drain()

    DefaultRecordBatch._maybe_uncompress = _unpack_within_limit
    fetcher._append = append_some
    return too_large


class _TooLarge(Exception):
    def __init__(self, next_offset: int) -> None:
        self.next_offset = next_offset


def _unpack_within_limit(batch: DefaultRecordBatch) -> None:
    if batch._decompressed or batch.compression_type not in _UNPACKERS:
        _unpack_batch(batch)
        return
    with _UNPACKERS[batch.compression_type](io.BytesIO(batch._buffer[batch._pos :])) as packed:
        content = bytearray()
        while len(content) <= MAX_BATCH_BYTES and (more := packed.read(1 << 20)):
            content += more
    if len(content) > MAX_BATCH_BYTES:
        raise _TooLarge(batch.next_offset)
    batch._buffer = content
    batch._pos = 0
    batch._decompressed = True


def stop_sending(producer: KafkaProducer, seconds: float) -> None:
    """With messages unconfirmed, its `close` raises early, and it goes on sending them."""
    producer._sender.force_close()
    producer._sender.join(seconds)


def hear_last_words() -> None:
    """It drops an answer that comes with the hang-up, as the refusal of a password does."""
    for kind, receive in _RECEIVERS.items():
        kind._sock_recv = _bytes_first(receive)


def _bytes_first(receive: _Receive) -> _Receive:
    def received(transport: Any) -> tuple[bytes, Exception | None]:
        content, error = receive(transport)
        return content, None if content else error  # the next read meets the hang-up again

    return received


def read_any_header() -> None:
    """It never gets past a message with a header whose name is not UTF-8."""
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
