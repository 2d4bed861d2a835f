"""The command that repeats the paper's experiments."""

from pathlib import Path
from typing import Annotated

import typer

from streamer.cli.flags import AsJson, Paths
from streamer.cli.printing import show, show_json
from streamer.errors import StreamerError
from streamer.paper.choices import (
    PARTS,
    QUICK_BUDGET,
    QUICK_RANKS,
    QUICK_SEEDS,
    RANKS,
    SEEDS,
    Choices,
)
from streamer.settings.model import NetworkSettings

_QUICK = f"A first look: --seeds {QUICK_SEEDS} --ranks {QUICK_RANKS} --budget {QUICK_BUDGET}."
_BUDGET = (
    "The most training steps of a base; what is made from it gets a fifth. "
    "By default, the paper's recipe."
)


def reproduce(
    settings: NetworkSettings,
    paths: Paths,
    out: Annotated[
        Path,
        typer.Option(
            help="The folder for tables, plots and models.", metavar="DIR", file_okay=False
        ),
    ],
    quick: Annotated[bool, typer.Option("--quick", help=_QUICK)] = False,
    labels: Annotated[
        str, typer.Option(help="published (FI-2010's) or forward.", metavar="KIND")
    ] = "published",
    seeds: Annotated[
        int | None,
        typer.Option(
            min=1, max=1000, help=f"Runs of each training. [default: {SEEDS}]", metavar="N"
        ),
    ] = None,
    ranks: Annotated[
        str | None, typer.Option(help=f"Ranks to try. [default: {RANKS}]", metavar="LIST")
    ] = None,
    budget: Annotated[int | None, typer.Option(min=1, help=_BUDGET, metavar="STEPS")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help=f"Any of {', '.join(PARTS)}.", metavar="PARTS")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Repeat the paper's experiments on FI-2010. Run it again to resume."""
    choices = Choices.of(quick, only or [], labels, seeds, ranks, budget)
    if any(out.resolve().is_relative_to(path.resolve()) for path in paths):
        raise StreamerError(f"{out} would be read as input; give --out a folder elsewhere")

    from streamer import logs
    from streamer.paper import run

    logs.configure()
    report = run.reproduce(paths, out, choices, settings)
    if as_json:
        show_json(report)
        return
    for table in report.tables.values():
        print(table.title)
        headings = [name if table.holds_text(name) else f"{name}>" for name in table.columns]
        show(headings, table.texts(), table.note)
        print()
    print(*report.conditions, f"Written to {out}", sep="\n")


COMMANDS = (reproduce,)
