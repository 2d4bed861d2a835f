"""The commands that are the daemon."""

from pathlib import Path
from typing import Annotated, Any

import typer

from streamer.cli.flags import DAEMON, FILES, KAFKA, MODEL, AsJson, Paths, Speed, takes
from streamer.cli.printing import f1, show, show_json
from streamer.settings import Settings


@takes(*KAFKA, "group", "output_topic", "timezone", *DAEMON, *MODEL)
def run(settings: Settings) -> None:
    """Serve the books of a Kafka topic."""
    from streamer import launch, logs

    logs.configure()
    launch.run(settings)


@takes(*DAEMON, *MODEL, *FILES)
def replay(
    settings: Settings,
    paths: Paths,
    base_days: Annotated[
        int | None, typer.Option(min=1, help="Train a base on the first N days.", metavar="N")
    ] = None,
    speed: Speed = None,
    as_json: AsJson = False,
) -> None:
    """Serve recorded books, then print the scores."""
    from streamer import launch, logs

    logs.configure()
    if launch.replay(paths, settings, base_days, speed):
        show_scores(settings.store, as_json)
    else:
        logs.say("stopped; the same command goes on from here")


def show_scores(path: Path, as_json: bool) -> None:
    import numpy as np

    from adapters import scores
    from streamer.evaluation.scores import daily_scores
    from streamer.store.store import Store

    store = Store.existing(path)
    published = store.load(store.policy().bases[-1]).spec.label.kind == "published"
    names, days = ("served", "base", "last_move" if published else "naive"), daily_scores(store)
    rows: list[dict[str, Any]] = []
    for day in sorted({each.day for each in days}):
        confusions = [(each.symbol, each.confusion) for each in days if each.day == day]
        pooled = (
            [(None, np.sum([confusion for _, confusion in confusions], axis=0))]
            if len(confusions) > 1
            else []
        )
        for symbol, confusion in (*confusions, *pooled):
            figures = zip(
                names,
                scores.macro_f1(confusion).tolist(),
                scores.mcc(confusion).tolist(),
                strict=True,
            )
            row = {"day": day, "symbol": symbol, "events": int(confusion[0].sum())}
            rows.append(
                row | {name: {"macro_f1": macro_f1, "mcc": mcc} for name, macro_f1, mcc in figures}
            )
    if as_json:
        return show_json(rows)
    headings = [f"{score} {name.replace('_', ' ')}>" for score in ("F1", "MCC") for name in names]
    cells = (
        [
            row["day"],
            row["symbol"] or "(all)",
            f"{row['events']:,}",
            *(f1(row[name]) for name in names),
        ]
        + [f"{row[name]['mcc']:.3f}" for name in names]
        for row in rows
    )
    naive = (
        "Published labels mostly describe the past: see last move."
        if published
        else "Naive repeats the newest label."
    )
    note = (
        f"F1 is macro-F1. {naive}"
        if rows
        else "Nothing was scored: no label arrived for an event that is new to the model."
    )
    return show(["day", "symbol", "events>", *headings], cells, note)


COMMANDS = (run, replay)
