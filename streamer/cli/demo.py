"""The command that shows the product on a simulated market."""

from typing import Annotated

import typer

from streamer.settings.http import ListenSettings
from streamer.settings.model import SeedSettings
from streamer.settings.store import StoreSettings


class DemoSettings(SeedSettings, ListenSettings, StoreSettings):
    """Unless they are given, the store is a temporary folder and the port any free one."""


def demo(
    settings: DemoSettings,
    keep_running: Annotated[
        bool, typer.Option("--keep-running", help="Go on until Ctrl-C.")
    ] = False,
) -> None:
    """Run the daemon on a simulated market. Needs nothing else."""
    # Said before the imports, which take a moment.
    print("This market is simulated, so its scores say nothing about a real one.", flush=True)

    from streamer.demo import run

    run(settings.model_dump(exclude_unset=True), keep_running)


COMMANDS = (demo,)
