"""The commands that work on files and stores, with no daemon."""

import time
from pathlib import Path
from typing import Annotated

import typer

from streamer.cli.flags import FILES, KAFKA, MODEL, AsJson, Paths, Speed, takes
from streamer.cli.tables import moment, show, show_json
from streamer.errors import StreamerError
from streamer.settings import Settings

Out = Annotated[Path, typer.Option(help="The file to write.", metavar="FILE", dir_okay=False)]


@takes(*MODEL, *FILES)
def train(
    settings: Settings,
    paths: Paths,
    out: Out,
    days: Annotated[int | None, typer.Option(min=1, help="Learn from the first N days only.", metavar="N")] = None,
) -> None:
    """Train a base on files or on a store's journal."""
    from streamer import logs
    from streamer.learning import bases
    from streamer.learning.trainer import Trainer
    from streamer.recording import Recording

    logs.configure()
    check_out(out, paths)
    recording = Recording.of(paths, settings)
    starts = recording.day_starts(days + 1)[0] if days else []
    with Trainer(in_background=False) as trainer:
        base = bases.train(
            recording, starts[days] if days and len(starts) > days else None, settings, trainer, lambda: False
        )
    draft = out.with_name(f".{out.name}.draft")
    draft.write_bytes(base.to_bytes())
    draft.replace(out)
    print(f"{out}: {base.id}, trained on {base.card.events:,} windows of {len(base.card.trained_on):,} symbols")


@takes(*KAFKA, *FILES)
def publish(
    settings: Settings,
    paths: Paths,
    speed: Speed = None,
    restamp: Annotated[bool, typer.Option("--restamp", help="Stamp each book with the time it is sent.")] = False,
) -> None:
    """Send recorded books to a Kafka topic."""
    from streamer import logs
    from streamer.kafka.publish import publish
    from streamer.recording import Recording

    logs.configure()
    recording = Recording.of(paths, settings)
    print(f"published {publish(recording.books(), settings, speed, restamp, recording.pause_ns):,} books")


@takes(*FILES)
def convert(settings: Settings, paths: Paths, out: Out) -> None:
    """Write any input as a book table in Parquet."""
    from replay.table import write_parquet
    from streamer import logs
    from streamer.recording import Recording

    logs.configure()
    check_out(out, paths)
    with logs.progress("converting") as progress:
        rows = write_parquet(Recording.of(paths, settings).books(progress=progress), out)
    print(f"{out}: {rows:,} books")


@takes()
def simulate(
    settings: Settings,
    out: Out,
    symbols: Annotated[int, typer.Option(min=1, max=50_000, help="How many symbols.")] = 3,
    events: Annotated[int, typer.Option(min=1, help="Books of each.")] = 100_000,
    rate: Annotated[float, typer.Option(min=1e-3, help="Books a second of each.")] = 100.0,
    regime_change_at: Annotated[int | None, typer.Option(min=0, help="The book at which the market changes.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Picks the market.")] = 0,
    now: Annotated[bool, typer.Option("--now", help="Begin at the present time, not on a fixed day.")] = False,
) -> None:
    """Write a simulated market as a book table in Parquet."""
    from replay import simulator
    from replay.table import write_parquet

    names = [f"SIM-{number}" for number in range(1, symbols + 1)]
    start_ns = time.time_ns() if now else simulator.START_NS
    market = simulator.simulate(
        names, events, seed=seed, start_ns=start_ns, rate=rate, regime_change_at=regime_change_at, batch=65_536
    )
    print(f"{out}: {write_parquet(market, out):,} simulated books")


@takes("store")
def rejects(
    settings: Settings,
    reason: Annotated[str | None, typer.Option(help="Only those refused for this reason.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the newest.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show the messages and books that were refused."""
    from streamer.store.rejects import newest_rejects
    from streamer.store.store import Store

    found = newest_rejects(Store.existing(settings.store), reason, limit)
    if as_json:
        return show_json(
            [each._asdict() | {"value": each.value and each.value.decode(errors="backslashreplace")} for each in found]
        )
    rows = (
        (
            moment(each.ts),
            each.reason,
            each.topic,
            each.partition,
            each.offset,
            repr(each.detail)[1:-1],
            each.value and repr(each.value[:60])[2:-1],
        )
        for each in found
    )
    return show(("refused (UTC)", "reason", "topic", "partition>", "offset>", "detail", "begins"), rows)


def check_out(out: Path, paths: list[Path]) -> None:
    if not out.absolute().parent.is_dir():
        raise StreamerError(f"{out} cannot be written: the folder {out.parent} does not exist")
    if out.resolve() in [path.resolve() for path in paths]:
        raise StreamerError(f"{out} is both read and written; give --out another name")


COMMANDS = (train, publish, convert, simulate, rejects)
