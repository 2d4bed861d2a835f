"""Predictions, books and trades on their way to a topic, keyed by symbol."""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.market.book_table import TIME
from replay.market.books import Books
from replay.wire.encoder import encode_json, encode_slices, message_table
from replay.wire.json_rows import Picked, encode_rows
from streamer import clock
from streamer.engine import Step
from streamer.engine.records import prediction_columns, prediction_table, prediction_texts
from streamer.errors import BrokerError
from streamer.sources.kafka.client import TIMEOUT_SECONDS, Producer, partition_of

Numbers = NDArray[np.int32]  # (rows,)
MOST_UNCONFIRMED = 50_000  # rows; a slow broker then holds up reading instead of filling memory
_ARROW_ROWS = 1_800  # to a message, which then stays under Kafka's default limit of 1 MB
_BURST_ROWS = 1_000  # so many come from a backlog, which gains from larger requests
_FLUSH_SECONDS = 0.05


class Output:
    """Encodes and sends. One thread sends, and any may wait for Kafka to confirm what was sent."""

    def __init__(
        self,
        producer: Producer,
        message_format: str,
        waited: Callable[[bool], None] = lambda confirmed: None,
    ) -> None:
        """`waited` hears of each confirmation, and of every 5 s without one. It may raise."""
        self._producer = producer
        self._format = message_format
        self._waited = waited
        self.sent = 0  # messages
        self._unpushed_rows = 0
        self._confirmed = 0
        self._rows_per_message = 1
        self._draining = threading.Lock()  # held to keep the sender back
        self._flushing = threading.Lock()  # so that the producer is not closed under a flush
        self._is_abandoned = False

    def send_predictions(self, step: Step, streams: Sequence[str], partition: int) -> None:
        """`streams` are by slot, and `partition` is the one that the books came from."""
        columns = prediction_columns(step, with_offsets=True)
        symbols = step.events.symbols
        slots = columns["symbol"]
        if not len(slots):
            return
        self._unpushed_rows += len(slots)
        if self._format == "json":
            fields: dict[str, NDArray[Any] | Picked] = dict(columns)
            for name, texts in prediction_texts(step).items():
                fields[name] = Picked(texts, columns[name])
            fields["stream"] = Picked(streams, slots)
            fields["partition"] = np.array([partition])
            fields["emitted_ts"] = np.array([clock.now_ns()])
            self._send_json(encode_rows(fields, len(slots)), symbols, slots)
            return
        table = prediction_table(columns, step)
        now = pa.scalar(clock.now_ns(), TIME)
        table = table.append_column("partition", pa.repeat(np.int32(partition), len(slots)))
        table = table.append_column("emitted_ts", pa.repeat(now, len(slots)))
        table = table.append_column("stream", pa.array(streams, pa.string()).take(slots))
        self._send_arrow(table, symbols, slots)

    def send_books(self, books: Books) -> None:
        """The batch has at least one row."""
        self._unpushed_rows += len(books)
        if self._format == "json":
            self._send_json(encode_json(books), books.symbols, books.symbol_id)
        else:
            self._send_arrow(message_table(books), books.symbols, books.symbol_id)

    def push(self) -> None:
        """Call this before waiting for input, so that a few rows do not wait for company."""
        if 0 < self._unpushed_rows < _BURST_ROWS:
            self._producer.push()
        self._unpushed_rows = 0

    def wait_for_room(self) -> None:
        """Hold the sender back while too much is unconfirmed."""
        with self._draining:
            if self._producer.unconfirmed() * self._rows_per_message >= MOST_UNCONFIRMED:
                self._drain()

    def confirmation(self) -> Callable[[], None]:
        """A function that returns once all that has been sent by now is safe."""
        sent = self.sent

        def confirm() -> None:
            # librdkafka's flush also waits for later messages, so a busy sender could starve it.
            if self._confirmed < sent and not self._flush():
                with self._draining:
                    self._drain()

        return confirm

    def abandon(self) -> None:
        """Make every wait for a confirmation fail, as the connection is about to be closed."""
        self._is_abandoned = True
        with self._flushing:
            pass

    def _drain(self) -> None:
        """Wait for as long as the client keeps trying."""
        report_at = clock.monotonic() + TIMEOUT_SECONDS
        while not self._flush():
            if clock.monotonic() >= report_at:
                report_at += TIMEOUT_SECONDS
                self._waited(False)

    def _flush(self) -> bool:
        with self._flushing:
            if self._is_abandoned:
                raise BrokerError("Kafka has not confirmed the last predictions")
            sent = self.sent
            if not self._producer.flush(_FLUSH_SECONDS):
                return False
            self._confirmed = sent
        self._waited(True)
        return True

    def _send_json(self, values: list[bytes], symbols: Sequence[str], symbol_id: Numbers) -> None:
        self._producer.send(_keys(symbols, symbol_id), values)
        self.sent += len(values)

    def _send_arrow(self, table: pa.Table, symbols: Sequence[str], symbol_id: Numbers) -> None:
        """A message holds rows of one symbol, or in `arrow-mixed` of one partition's symbols."""
        is_mixed = self._format == "arrow-mixed"
        groups = self._partitions(symbols, symbol_id) if is_mixed else symbol_id
        if (np.diff(groups) < 0).any():
            order = np.argsort(groups, kind="stable")
            table = table.take(order)
            groups = groups[order]
            symbol_id = symbol_id[order]
        bounds = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(groups)]
        starts = [at for start, end in pairwise(bounds) for at in range(start, end, _ARROW_ROWS)]
        values = list(encode_slices(table, [*starts, len(groups)]))
        partitions = groups[starts].tolist() if is_mixed else ()
        self._producer.send(_keys(symbols, symbol_id[starts]), values, partitions)
        self.sent += len(values)
        self._rows_per_message = len(groups) // len(values)

    def _partitions(self, symbols: Sequence[str], symbol_id: Numbers) -> Numbers:
        """For each row, the partition that a message keyed by its symbol goes to."""
        count = self._producer.partition_count()
        by_symbol = np.zeros(len(symbols), np.int32)
        for number in np.unique(symbol_id).tolist() if count > 1 else ():
            by_symbol[number] = partition_of(symbols[number].encode(), count)
        return by_symbol[symbol_id]


def _keys(symbols: Sequence[str], symbol_id: Numbers) -> Iterator[bytes]:
    return map(str.encode, map(symbols.__getitem__, symbol_id.tolist()))
