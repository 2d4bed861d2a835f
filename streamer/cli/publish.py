"""The command that feeds a Kafka topic."""

import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from streamer.cli.flags import Signals, Speed
from streamer.errors import StreamerError
from streamer.settings.fields import about
from streamer.settings.reading import ReadingSettings
from streamer.settings.sources import ExchangeSettings, KafkaSettings

if TYPE_CHECKING:
    from replay.market.books import Books


class PublishSettings(ReadingSettings, ExchangeSettings, KafkaSettings):
    """Where books and trades come from, and the topics that they go to."""

    pause_minutes: float | None = about(
        "With --speed, a longer pause takes no time.", gt=0, le=10**6
    )


def publish(
    settings: PublishSettings,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Files, folders, zips or a store.", metavar="PATH..."),
    ] = None,
    signals: Signals = None,
    speed: Speed = None,
    restamp: Annotated[
        bool, typer.Option("--restamp", help="Stamp each book with the time it is sent.")
    ] = False,
) -> None:
    """Send recorded books and trades to a Kafka topic, or those of an exchange until Ctrl-C."""
    from replay.pacing import restamped
    from streamer import logs
    from streamer.sources.kafka import publish

    logs.configure()
    if bool(paths) == bool(settings.exchange):
        raise StreamerError("give files to publish, or --exchange, but not both")
    if speed and not paths:
        raise StreamerError("--speed is for files; an exchange sets its own pace")
    if signals and not paths:
        raise StreamerError("--signals is for files; send live signals to the topic yourself")
    publish.check_destination(settings)
    batches = _recorded(paths, settings, signals, speed) if paths else _live(settings)
    in_real_time = bool(speed or settings.exchange)
    books, *others = publish.publish(
        restamped(batches) if restamp else batches, settings, in_real_time
    )
    counts = zip(others, ("trades", "signals"), strict=True)
    print(
        " and ".join([f"published {books:,} books", *(f"{n:,} {what}" for n, what in counts if n)])
    )


def _recorded(
    paths: list[Path], settings: PublishSettings, signals: Path | None, speed: float | None
) -> Iterable["Books"]:
    from replay.pacing import paced
    from streamer.sources.recording import Recording

    recording = Recording.of(paths, settings, signals)
    pause_ns = int(settings.pause_minutes * 60e9) if settings.pause_minutes else recording.pause_ns
    return paced(recording.books(), speed, pause_ns) if speed else recording.books()


def _live(settings: ExchangeSettings) -> Iterable["Books"]:
    """An unknown exchange is refused now, before Kafka is waited for."""
    from streamer import logs
    from streamer.sources.exchange.subscription import Subscription

    subscription = Subscription(settings)
    signals: list[int] = []

    def stop(number: int, _: object) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one does not wait for Kafka

    def batches() -> Iterator["Books"]:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        with subscription:
            while not signals:
                books, dropped = subscription.read(0.1)
                if dropped:
                    logs.say(f"{dropped:,} updates were dropped while Kafka was slow")
                yield books
        yield subscription.read(0)[0]

    return batches()


COMMANDS = (publish,)
