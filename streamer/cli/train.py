"""The command that trains a base."""

from typing import Annotated

import typer

from streamer.cli.flags import Out, Paths
from streamer.settings.model import TrainSettings


def train(
    settings: TrainSettings,
    paths: Paths,
    out: Out,
    days: Annotated[
        int | None, typer.Option(min=1, help="Learn from the first N days only.", metavar="N")
    ] = None,
) -> None:
    """Train a base on files of books and trades, or on a store's journal."""
    from streamer import launch, logs

    logs.configure()
    base = launch.train(paths, settings, days, out)
    symbols = len({span.symbol for span in base.card.trained_on})
    print(f"{out}: {base.id}, trained on {base.card.events:,} windows of {symbols:,} symbols")


COMMANDS = (train,)
