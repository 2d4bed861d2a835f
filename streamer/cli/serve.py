"""The commands that are the daemon."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from replay.errors import first_few
from streamer.cli.flags import AsJson, Paths, Signals, Speed, option
from streamer.cli.printing import printable, show, show_json
from streamer.settings.daemon import ReplaySettings, RunSettings
from streamer.settings.http import ListenSettings
from streamer.settings.model import SeedSettings
from streamer.settings.store import StoreSettings

_MOST_REASONS = 5  # for failed adaptations, in a replay's summary


class DemoSettings(SeedSettings, ListenSettings, StoreSettings):
    """Unless they are given, the store is a temporary folder and the port any free one."""


def demo(
    settings: DemoSettings,
    keep_running: Annotated[bool, typer.Option("--keep-running", help="Run until Ctrl-C.")] = False,
) -> None:
    """Run the daemon on a simulated market. Needs nothing else."""
    # Said before the imports, which take a moment.
    print("This market is simulated, so its scores say nothing about a real one.", flush=True)

    from streamer.demo import run

    run(settings.model_dump(exclude_unset=True), keep_running)


def run(settings: RunSettings) -> None:
    """Serve the books and trades of Kafka topics, or of an exchange."""
    from streamer import launch

    launch.run(settings)


def replay(
    settings: ReplaySettings,
    paths: Paths,
    base_days: Annotated[int | None, option("Train a base on N days first.", "N", min=1)] = None,
    signals: Signals = None,
    speed: Speed = None,
    as_json: AsJson = False,
) -> None:
    """Serve recorded books and trades, then print the scores."""
    from streamer import launch, logs

    if launch.replay(paths, settings, base_days, speed, signals):
        show_scores(settings.store, as_json)
        for line in _about_adaptations(settings.store):
            (logs.say if as_json else print)(line)  # the JSON must stay alone on standard output
    else:
        logs.say("stopped; the same command goes on from here")


def show_scores(location: str | Path, as_json: bool) -> None:
    """Print a store's scores by day and symbol."""
    from streamer.evaluation.daily import forecasters_of, score_rows
    from streamer.store.store import Store

    store = Store.existing(location)
    spec = store.load(store.policy().bases[-1]).spec
    forecasters = forecasters_of(spec)
    rows = score_rows(store)
    if as_json:
        show_json(rows)
        return

    names = [name.replace("_", " ") for name in forecasters]
    headings = [
        *("day", "symbol", "events>"),
        *(f"R² {horizon.name}>" for horizon in spec.horizons),
        *(f"{score} {name}>" for score in ("F1", "MCC") for name in names),
    ]
    cells = (
        [
            *(row["day"], row["symbol"] or "(mean)", f"{row['events']:,}"),
            *("" if r2 is None else f"{r2:z.1%}" for r2 in row["r2"].values()),
            *(f"{100 * row[name]['macro_f1']:.1f}" for name in forecasters),
            *(f"{row[name]['mcc']:.3f}" for name in forecasters),
        ]
        for row in rows
    )
    note = f"F1 is macro-F1. {spec.label.caveat or 'Naive repeats the newest label.'}"
    if spec.horizons:
        note = f"R² is that of the expected move, against a forecast of none. {note}"
    cause = "the base has trained on these events, or they are too few to get a label."
    if not rows:
        note = f"Nothing was scored: {cause}"
    elif unscored := sorted(set(store.symbols()) - {row["symbol"] for row in rows}):
        note += f"\nNo scores for {printable(first_few(unscored))}: {cause}"
    show(headings, cells, note)


def _about_adaptations(location: str) -> list[str]:
    """How many had each outcome, and why any failed: the scores alone would not show it."""
    from streamer.store.store import Store

    verdicts = [each for each in Store.existing(location).requests.verdicts() if not each.dry_run]
    if not verdicts:
        return []
    outcomes = Counter(sorted(each.outcome.replace("_", " ") for each in verdicts))
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    lines = [f"Adaptations: {counts}."]
    failed = [each for each in verdicts if each.outcome == "failed"]
    reasons = Counter(each.reason for each in failed)
    for reason, count in reasons.most_common(_MOST_REASONS):
        symbols = sorted({each.symbol for each in failed if each.reason == reason})
        lines.append(printable(f"{count:,} failed for {first_few(symbols)}. {reason}"))
    if len(reasons) > _MOST_REASONS:
        lines.append("The others failed for other reasons, which the log gives.")
    return lines
