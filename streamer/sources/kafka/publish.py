"""Sending books and trades to a topic, from a recording or from an exchange."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from replay.market.books import Books, concat
from streamer import logs
from streamer.errors import StreamerError
from streamer.settings.sources import KafkaSettings
from streamer.sources.kafka import topics
from streamer.sources.kafka.libraries import library
from streamer.sources.kafka.output import Output

_BATCH_ROWS = 16_384
_ARROW_BATCH_ROWS = 200_000  # a message may have one symbol, and costs as much as a hundred books


def check_destination(settings: KafkaSettings) -> None:
    topics.check_topics(settings)
    if len(settings.topic) > 1 or topics.is_pattern(settings.topic[0]):
        raise StreamerError("wrong setting topic: publish writes to one topic, given by its name")
    library(settings)


def publish(
    batches: Iterable[Books], settings: KafkaSettings, in_real_time: bool
) -> tuple[int, int]:
    """Returns how many books and trades there were, once Kafka has confirmed them all."""
    gathers = settings.format != "json" and not in_real_time
    rows = 0
    trades = 0
    with (
        closing(library(settings).producer(settings, settings.topic[0])) as producer,
        logs.progress("publishing") as progress,
    ):
        output = Output(producer, settings.format)
        for books in filter(len, _gathered(batches) if gathers else _cut(batches)):
            if not books.priced:
                raise StreamerError(
                    "these books are normalised and hold no prices, so they can only be replayed"
                )
            output.wait_for_room()
            output.send_books(books)
            output.push()
            rows += len(books)
            trades += int(books.is_trade.sum())
            progress(rows, None)
        output.confirmation()()
    return rows - trades, trades


def _cut(batches: Iterable[Books]) -> Iterator[Books]:
    for books in batches:
        for start in range(0, len(books), _BATCH_ROWS):
            yield books[start : start + _BATCH_ROWS]


def _gathered(batches: Iterable[Books]) -> Iterator[Books]:
    waiting: list[Books] = []
    for books in batches:
        waiting.append(books)
        if sum(map(len, waiting)) >= _ARROW_BATCH_ROWS:
            yield concat(waiting)
            waiting = []
    yield concat(waiting)
