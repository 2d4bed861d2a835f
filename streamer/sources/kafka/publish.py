"""Sending books and trades to Kafka, from a recording or from an exchange."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise

import numpy as np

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
    topics.check_names("trade_topic", settings.trade_topic)
    for setting, names in (("topic", settings.topic), ("trade_topic", settings.trade_topic)):
        if len(names) > 1 or any(map(topics.is_pattern, names)):
            cause = "publish writes to one topic, given by its name"
            raise StreamerError(f"wrong setting {setting}: {cause}")
    if settings.trade_topic == settings.topic:
        raise StreamerError("wrong setting trade_topic: it is the topic of the books; leave it out")
    library(settings)


def publish(
    batches: Iterable[Books], settings: KafkaSettings, in_real_time: bool
) -> tuple[int, int, int]:
    """Returns how many books, trades and signals there were, once Kafka has confirmed them all."""
    splits = bool(settings.trade_topic)
    if splits and not in_real_time:
        batches = _in_turns(_cut(batches))
    elif settings.format != "json" and not in_real_time:
        batches = _gathered(batches)
    else:
        batches = _cut(batches)
    rows = 0
    trades = 0
    signals = 0
    with _outputs(settings) as outputs, logs.progress("publishing") as progress:
        for books in filter(len, batches):
            if not books.priced:
                raise StreamerError(
                    "these books are normalised and hold no prices, so they can only be replayed"
                )
            # Books go first, so that no trade is written before a book that it followed.
            is_trade = books.is_trade & ~books.is_signal  # signals stay among the books
            parts = [books[~is_trade], books[is_trade]] if splits else [books]
            for output, part in zip(outputs, parts, strict=True):
                if len(part):
                    output.wait_for_room()
                    output.send_books(part)
                    output.push()
            rows += len(books)
            trades += int(is_trade.sum())
            signals += int(books.is_signal.sum())
            progress(rows, None)
        for output in outputs:
            output.confirmation()()
    return rows - trades - signals, trades, signals


@contextmanager
def _outputs(settings: KafkaSettings) -> Iterator[list[Output]]:
    """The output of the books, and then that of the trades if they have a topic of their own.

    A symbol's key picks the same partition of both only if they have equally many.
    """
    names = [*settings.topic, *settings.trade_topic]
    with ExitStack() as stack:
        producers = [
            stack.enter_context(closing(library(settings).producer(settings, name)))
            for name in names
        ]
        counts = [producer.partition_count() for producer in producers]
        if counts[0] != counts[-1]:
            raise StreamerError(
                f"the topics differ in their number of partitions: {names[0]} has {counts[0]} and"
                f" {names[1]} has {counts[1]}; give them the same, so that a symbol's trades are"
                " read with its books"
            )
        yield [Output(producer, settings.format) for producer in producers]


def _cut(batches: Iterable[Books]) -> Iterator[Books]:
    for books in batches:
        for start in range(0, len(books), _BATCH_ROWS):
            yield books[start : start + _BATCH_ROWS]


def _in_turns(batches: Iterable[Books]) -> Iterator[Books]:
    """Parts in which no book follows a trade, a millisecond apart.

    The daemon orders two topics by Kafka's timestamps, and within a millisecond takes books first.
    """
    for books in batches:
        is_trade = books.is_trade & ~books.is_signal
        starts = np.flatnonzero(is_trade[:-1] & ~is_trade[1:]) + 1
        for start, end in pairwise([0, *starts.tolist(), len(books)]):
            yield books[start:end]
            time.sleep(0.001)


def _gathered(batches: Iterable[Books]) -> Iterator[Books]:
    waiting: list[Books] = []
    for books in batches:
        waiting.append(books)
        if sum(map(len, waiting)) >= _ARROW_BATCH_ROWS:
            yield concat(waiting)
            waiting = []
    yield concat(waiting)
