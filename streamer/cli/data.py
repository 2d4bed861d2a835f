"""The commands that write a book table."""

import time
from pathlib import Path
from typing import Annotated

import typer

from streamer.cli.flags import Out, Paths
from streamer.errors import StreamerError
from streamer.settings.fields import SettingsGroup
from streamer.settings.reading import ReadingSettings
from streamer.store.guarding import check_out

_TradesOut = Annotated[
    Path | None,
    typer.Option(help="Write the trades too, as a trade table.", metavar="FILE", dir_okay=False),
]


def convert(
    settings: ReadingSettings, paths: Paths, out: Out, trades_out: _TradesOut = None
) -> None:
    """Write any input as a book table in Parquet, and its trades as a trade table."""
    from replay.files.writing import write_tables
    from streamer import logs
    from streamer.sources.recording import Recording

    logs.configure()
    check_out(out, paths)
    if trades_out:
        check_out(trades_out, paths)
        if trades_out.resolve() == out.resolve():
            raise StreamerError("--out and --trades-out name the same file")
    with logs.progress("converting") as progress:
        rows = Recording.of(paths, settings).books(progress=progress)
        books, trades = write_tables(rows, out, trades_out)
    print(f"{out}: {books:,} books")
    if trades_out:
        print(f"{trades_out}: {trades:,} trades")
    elif trades:
        print(f"left out {trades:,} trades; --trades-out FILE writes them")


def simulate(
    settings: SettingsGroup,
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

    check_out(out, [])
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


COMMANDS = (convert, simulate)
