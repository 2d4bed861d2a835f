"""The command that trains a base."""

from typing import Annotated

import typer

from streamer.cli.flags import FILES, MODEL, Paths, takes
from streamer.cli.outputs import Out, check_out
from streamer.settings import Settings


@takes(*MODEL, *FILES)
def train(
    settings: Settings,
    paths: Paths,
    out: Out,
    days: Annotated[
        int | None, typer.Option(min=1, help="Learn from the first N days only.", metavar="N")
    ] = None,
) -> None:
    """Train a base on files or on a store's journal."""
    from streamer import logs
    from streamer.adapt import bases
    from streamer.adapt.trainer import Trainer
    from streamer.sources.recording import Recording

    logs.configure()
    check_out(out, paths)
    recording = Recording.of(paths, settings)
    starts = recording.day_starts(days + 1)[0] if days else []
    with Trainer(in_background=False) as trainer:
        base = bases.train(
            recording,
            starts[days] if days and len(starts) > days else None,
            settings,
            trainer,
            lambda: False,
        )
    draft = out.with_name(f".{out.name}.draft")
    draft.write_bytes(base.to_bytes())
    draft.replace(out)
    print(
        f"{out}: {base.id}, trained on {base.card.events:,} windows of {len(base.card.trained_on):,} symbols"
    )


COMMANDS = (train,)
