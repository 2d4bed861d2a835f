"""The command that repeats the paper's experiments."""

from typing import Annotated

import typer

from streamer.cli.flags import AsJson, OutFolder, Paths, option
from streamer.cli.printing import show, show_json
from streamer.errors import StreamerError
from streamer.paper import choices
from streamer.settings.model import NetworkSettings

_QUICK = (
    f"A first look: --seeds {choices.QUICK_SEEDS} --ranks {choices.QUICK_RANKS} "
    f"--budget {choices.QUICK_BUDGET}."
)
_SEEDS = f"Runs of each training. [default: {choices.SEEDS}]"
_RANKS = f"Ranks to try. [default: {choices.RANKS}]"
_ONLY = f"Any of {', '.join(choices.PARTS)}."
_BUDGET = (
    "The most training steps of a base; what is made from it gets a fifth. "
    "By default, the paper's recipe."
)


def reproduce(
    settings: NetworkSettings,
    paths: Paths,
    out: OutFolder,
    quick: Annotated[bool, typer.Option("--quick", help=_QUICK)] = False,
    labels: Annotated[str, option("published (FI-2010's) or forward.", "KIND")] = "published",
    seeds: Annotated[int | None, option(_SEEDS, "N", min=1, max=1000)] = None,
    ranks: Annotated[str | None, option(_RANKS, "LIST")] = None,
    budget: Annotated[int | None, option(_BUDGET, "STEPS", min=1)] = None,
    only: Annotated[list[str] | None, option(_ONLY, "PARTS")] = None,
    as_json: AsJson = False,
) -> None:
    """Repeat the paper's experiments on FI-2010. Run it again to resume."""
    chosen = choices.Choices.of(quick, only or [], labels, seeds, ranks, budget)
    if any(out.resolve().is_relative_to(path.resolve()) for path in paths):
        raise StreamerError(f"{out} would be read as input; give --out a folder elsewhere")

    from streamer.paper import run

    report = run.reproduce(paths, out, chosen, settings)
    if as_json:
        show_json(report)
        return
    for table in report.tables.values():
        print(table.title)
        headings = [name if table.holds_text(name) else f"{name}>" for name in table.columns]
        show(headings, table.texts(), table.note)
        print()
    print(*report.conditions, f"Written to {out}", sep="\n")
