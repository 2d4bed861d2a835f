"""The command that feeds a Kafka topic."""

from typing import Annotated

import typer

from streamer.cli.flags import FILES, KAFKA, Paths, Speed, takes
from streamer.settings import Settings


@takes(*KAFKA, *FILES)
def publish(
    settings: Settings,
    paths: Paths,
    speed: Speed = None,
    restamp: Annotated[
        bool, typer.Option("--restamp", help="Stamp each book with the time it is sent.")
    ] = False,
) -> None:
    """Send recorded books to a Kafka topic."""
    from streamer import logs
    from streamer.sources.kafka.publish import publish
    from streamer.sources.recording import Recording

    logs.configure()
    recording = Recording.of(paths, settings)
    print(
        f"published {publish(recording.books(), settings, speed, restamp, recording.pause_ns):,} books"
    )


COMMANDS = (publish,)
