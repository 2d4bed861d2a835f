"""The commands that are the daemon."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamer.cli.flags import AsJson, Paths, Speed
from streamer.cli.printing import printable, show, show_json
from streamer.settings.daemon import ReplaySettings, RunSettings

if TYPE_CHECKING:
    from datetime import date

    import numpy as np
    from numpy.typing import NDArray

    from streamer.evaluation.daily import DayScores
    from streamer.store.requests import Verdict

Row = dict[str, Any]
_MOST_REASONS = 5  # for failed adaptations, in a replay's summary


def run(settings: RunSettings) -> None:
    """Serve the books and trades of Kafka topics, or of an exchange."""
    from streamer import launch, logs

    logs.configure()
    launch.run(settings)


def replay(
    settings: ReplaySettings,
    paths: Paths,
    base_days: Annotated[
        int | None, typer.Option(min=1, help="Train a base on the first N days.", metavar="N")
    ] = None,
    speed: Speed = None,
    as_json: AsJson = False,
) -> None:
    """Serve recorded books and trades, then print the scores."""
    from streamer import launch, logs
    from streamer.store.store import Store

    logs.configure()
    if launch.replay(paths, settings, base_days, speed):
        show_scores(settings.store, as_json)
        for line in _about_adaptations(Store.existing(settings.store).requests.verdicts()):
            (logs.say if as_json else print)(line)  # the JSON must stay alone on standard output
    else:
        logs.say("stopped; the same command goes on from here")


def show_scores(location: str | Path, as_json: bool) -> None:
    """Print a store's scores by day and symbol."""
    from replay.errors import first_few
    from streamer.evaluation.daily import daily_scores
    from streamer.evaluation.outcomes import prediction_counts
    from streamer.store.store import Store

    store = Store.existing(location)
    spec = store.load(store.policy().bases[-1]).spec
    forecasters = ("served", "base", "last_move" if spec.label.given else "naive")
    rows = _rows(daily_scores(store), forecasters)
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
    elif unscored := sorted(prediction_counts(store).keys() - {row["symbol"] for row in rows}):
        note += f"\nNo scores for {printable(first_few(unscored))}: {cause}"
    show(headings, cells, note)


def _about_adaptations(verdicts: list["Verdict"]) -> list[str]:
    """How many had each outcome, and why any failed: the scores alone would not show it."""
    from replay.errors import first_few

    verdicts = [each for each in verdicts if not each.dry_run]
    if not verdicts:
        return []
    outcomes = Counter(each.outcome.replace("_", " ") for each in verdicts)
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


def _rows(days: list["DayScores"], forecasters: tuple[str, ...]) -> list[Row]:
    """A row for each day and symbol, and after each day of several symbols their mean."""
    by_day: dict[date, list[Row]] = {}
    for symbol, day, confusion, r2 in days:
        row = {"day": day, "symbol": symbol, "events": int(confusion[0].sum()), "r2": r2}
        by_day.setdefault(day, []).append(row | _class_scores(confusion, forecasters))
    rows = []
    for of_day in by_day.values():
        rows += of_day
        if len(of_day) > 1:
            mean = {name: _mean([row[name] for row in of_day]) for name in ("r2", *forecasters)}
            events = sum(row["events"] for row in of_day)
            rows.append({"day": of_day[0]["day"], "symbol": None, "events": events} | mean)
    return rows


def _class_scores(confusion: "NDArray[np.int64]", forecasters: tuple[str, ...]) -> Row:
    from adapters import scores

    figures = zip(scores.macro_f1(confusion).tolist(), scores.mcc(confusion).tolist(), strict=True)
    return {
        name: {"macro_f1": macro_f1, "mcc": mcc}
        for name, (macro_f1, mcc) in zip(forecasters, figures, strict=True)
    }


def _mean(figures: list[Row]) -> Row:
    """The mean of each figure over the symbols that have it."""
    known = {
        name: [each[name] for each in figures if each[name] is not None] for name in figures[0]
    }
    return {name: sum(values) / len(values) if values else None for name, values in known.items()}


COMMANDS = (run, replay)
