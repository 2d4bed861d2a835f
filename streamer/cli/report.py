"""The command that writes a store's report."""

from pathlib import Path
from typing import Annotated

import typer

from streamer.cli.flags import takes
from streamer.cli.outputs import Out, check_out
from streamer.errors import StreamerError
from streamer.settings import Settings


@takes("store", "symbol")
def report(
    settings: Settings,
    folder: Annotated[
        Path | None, typer.Argument(help="The same as --store.", metavar="[STORE]")
    ] = None,
    out: Out = Path("report.html"),
    delay: Annotated[
        int,
        typer.Option(
            min=0,
            max=100_000,
            help="Fill each simulated order N events after its call.",
            metavar="N",
        ),
    ] = 0,
    fee_bps: Annotated[
        float, typer.Option(help="The fee of each buy and each sale.", metavar="BPS")
    ] = 0.0,
) -> None:
    """Write a store's scores and a trading simulation as one HTML file."""
    from streamer import logs
    from streamer.evaluation.page import render
    from streamer.store.store import Store

    if not abs(fee_bps) < 10_000:
        raise StreamerError(f"--fee-bps must lie between -10000 and 10000, not {fee_bps}")
    logs.configure()
    store = Store.existing(folder or settings.store)
    check_out(out, [])
    out.write_text(render(store, settings.symbol, delay, fee_bps), encoding="utf-8")
    print(out)


COMMANDS = (report,)
