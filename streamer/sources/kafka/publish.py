"""Recorded books, sent to a topic."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from replay.market.books import Books, concat
from replay.pacing import paced, restamped
from streamer import logs
from streamer.errors import StreamerError
from streamer.settings import Settings
from streamer.sources.kafka import client
from streamer.sources.kafka.output import Output

_BATCH = 16_384
_ARROW_BATCH = 200_000  # an Arrow message has one symbol, and costs as much as a hundred books


def publish(
    batches: Iterable[Books], settings: Settings, speed: float | None, restamp: bool, pause_ns: int
) -> int:
    """The number of books that Kafka has confirmed, which is all of them."""
    library, sent = client.library(settings), 0
    if len(settings.topic) > 1 or client.pattern(settings.topic):
        raise StreamerError("wrong setting topic: publish writes to one topic, given by its name")
    if speed:
        batches = paced(batches, speed, pause_ns)
    batches = _gathered(batches) if settings.format == "arrow" and not speed else _cut(batches)
    with (
        closing(library.producer(settings, settings.topic[0])) as producer,
        logs.progress("publishing") as progress,
    ):
        output = Output(producer, settings.format == "arrow")
        for books in filter(len, restamped(batches) if restamp else batches):
            if not books.priced:
                raise StreamerError(
                    "these books are normalised and hold no prices, so they can only be replayed"
                )
            output.send_books(books)
            progress(sent := sent + len(books), None)
        output.flush()
    return sent


def _cut(batches: Iterable[Books]) -> Iterator[Books]:
    return (
        books[start : start + _BATCH] for books in batches for start in range(0, len(books), _BATCH)
    )


def _gathered(batches: Iterable[Books]) -> Iterator[Books]:
    waiting: list[Books] = []
    for books in batches:
        waiting.append(books)
        if sum(map(len, waiting)) >= _ARROW_BATCH:
            yield concat(waiting)
            waiting = []
    yield concat(waiting)
