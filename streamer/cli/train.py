"""The command that trains a base."""

from typing import Annotated

import typer

from streamer.cli.flags import Paths
from streamer.cli.outputs import Out, check_out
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
    from streamer import logs
    from streamer.adapt import bases
    from streamer.adapt.trainer import Trainer
    from streamer.sources.recording import Recording

    logs.configure()
    check_out(out, paths)
    recording = Recording.of(paths, settings)
    with Trainer(in_background=False) as trainer:
        trainer.warm_up()
        starts = recording.day_starts(days + 1)[0] if days else []
        rows = starts[days] if days and len(starts) > days else None
        base = bases.train(recording, rows, settings, trainer, lambda: False)
    draft = out.with_name(f".{out.name}.draft")
    draft.write_bytes(base.to_bytes())
    draft.replace(out)
    symbols = len({span.symbol for span in base.card.trained_on})
    print(f"{out}: {base.id}, trained on {base.card.events:,} windows of {symbols:,} symbols")


COMMANDS = (train,)
