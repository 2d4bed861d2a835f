"""Predictions and books on their way to a topic, keyed by symbol."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adapters.spec import CLASSES
from replay.market.book_table import TIME, to_arrow
from replay.market.books import Books
from replay.wire.encoder import encode_json, encode_slices

from streamer.engine.engine import Step
from streamer.engine.records import prediction_columns, prediction_table
from streamer.sources.kafka.client import TIMEOUT_SECONDS, Producer

_MOST_UNCONFIRMED = 50_000  # events; then sending waits, so a slow broker holds up reading instead of filling memory
_ARROW_ROWS = 2_048  # books to a message, which then stays under Kafka's default limit of 1 MB
_encoder = msgspec.json.Encoder()


class Prediction(msgspec.Struct, gc=False):
    symbol: str
    ts: int
    seq: int
    bid: float
    ask: float
    p_down: float
    p_flat: float
    p_up: float
    direction: str
    model: str
    offset: int
    partition: int
    emitted_ts: int


class Output:
    def __init__(
        self, producer: Producer, arrow: bool, waited: Callable[[bool], None] = lambda _: None
    ) -> None:
        """`waited` hears after each short wait whether Kafka has confirmed all that was sent. It may raise."""
        self._producer, self._arrow, self._waited = producer, arrow, waited
        self._unconfirmed = 0

    def send_predictions(self, step: Step, models: Sequence[str], partition: int) -> None:
        columns, symbols = prediction_columns(step, offsets=True), step.events.symbols
        if events := len(columns["seq"]):
            encode = _arrow_predictions if self._arrow else _json_predictions
            self._send(*encode(columns, symbols, models, partition), events)

    def send_books(self, books: Books) -> None:
        if self._arrow:
            self._send(
                *_by_symbol(partial(to_arrow, books), books.symbols, books.symbol_id), len(books)
            )
        else:
            self._send(_picked(books.symbols, books.symbol_id), encode_json(books), len(books))

    def flush(self) -> None:
        """Wait until all that was sent is safe, for as long as the client keeps trying."""
        while self._unconfirmed:
            if self._producer.flush(TIMEOUT_SECONDS):
                self._unconfirmed = 0
            self._waited(not self._unconfirmed)

    def _send(self, symbols: Sequence[str], values: Sequence[bytes], events: int) -> None:
        self._unconfirmed += events
        self._producer.send(list(map(str.encode, symbols)), values)
        if self._unconfirmed >= _MOST_UNCONFIRMED:
            self.flush()


def _json_predictions(
    columns: dict[str, NDArray[Any]], symbols: Sequence[str], models: Sequence[str], partition: int
) -> tuple[list[str], list[bytes]]:
    texts = {"symbol": symbols, "direction": CLASSES, "model": models}
    fields = [
        _picked(texts[name], column) if name in texts else _listed(column)
        for name, column in columns.items()
    ]
    return fields[0], list(
        map(_encoder.encode, map(Prediction, *fields, repeat(partition), repeat(time.time_ns())))
    )


def _arrow_predictions(
    columns: dict[str, NDArray[Any]], symbols: Sequence[str], models: Sequence[str], partition: int
) -> tuple[list[str], list[bytes]]:
    events = len(columns["seq"])
    table = prediction_table(
        columns | {"partition": np.full(events, partition, np.int32)}, symbols, models
    )
    table = table.append_column("emitted_ts", pa.array(np.full(events, time.time_ns())).view(TIME))
    return _by_symbol(table.take, symbols, columns["symbol"])


def _by_symbol(
    take: Callable[[NDArray[np.intp]], pa.Table],
    symbols: Sequence[str],
    symbol_id: NDArray[np.int32],
) -> tuple[list[str], list[bytes]]:
    """Arrow messages of one symbol each, and their symbols. `take` gives the table with its rows in an order."""
    order = np.argsort(symbol_id, kind="stable")
    table, owners = take(order), symbol_id[order]
    edges = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(order)]
    parts = [
        (at, min(end - at, _ARROW_ROWS))
        for start, end in pairwise(edges)
        for at in range(start, end, _ARROW_ROWS)
    ]
    return [symbols[owners[start]] for start, _ in parts], [
        next(encode_slices(table, [part[0], sum(part)])) for part in parts
    ]


def _picked(texts: Sequence[str], numbers: NDArray[np.integer]) -> list[str]:
    return list(map(texts.__getitem__, numbers.tolist()))


def _listed(column: NDArray[Any]) -> list[Any]:
    """A float32 has seven digits; written as a float64 it would show seventeen."""
    values: list[Any] = (
        column.astype(np.float64).round(7) if column.dtype == np.float32 else column
    ).tolist()
    return values
