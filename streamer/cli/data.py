"""The commands that write a book table."""

import time
from typing import Annotated

import typer

from streamer.cli.flags import FILES, Paths, takes
from streamer.cli.outputs import Out, check_out
from streamer.settings import Settings


@takes(*FILES)
def convert(settings: Settings, paths: Paths, out: Out) -> None:
    """Write any input as a book table in Parquet."""
    from replay.market.book_table import write_parquet
    from streamer import logs
    from streamer.sources.recording import Recording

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
    regime_change_at: Annotated[
        int | None, typer.Option(min=0, help="The book at which the market changes.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Picks the market.")] = 0,
    now: Annotated[
        bool, typer.Option("--now", help="Begin at the present time, not on a fixed day.")
    ] = False,
) -> None:
    """Write a simulated market as a book table in Parquet."""
    from replay import simulator
    from replay.market.book_table import write_parquet

    names = [f"SIM-{number}" for number in range(1, symbols + 1)]
    start_ns = time.time_ns() if now else simulator.START_NS
    market = simulator.simulate(
        names,
        events,
        seed=seed,
        start_ns=start_ns,
        rate=rate,
        regime_change_at=regime_change_at,
        batch=65_536,
    )
    print(f"{out}: {write_parquet(market, out):,} simulated books")


COMMANDS = (
    convert,
    simulate,
)
