"""The command that makes a C library of the forecast."""

from pathlib import Path
from typing import Annotated

import typer

from streamer.settings.fields import SettingsGroup

_Source = Annotated[
    str | None,
    typer.Argument(
        help="A store, a file of Forecaster.save, or a model. [default: the packaged base]",
        metavar="[STORE]",
    ),
]
_Folder = Annotated[Path, typer.Option(help="The folder to write.", metavar="DIR", file_okay=False)]
_Follow = Annotated[
    bool, typer.Option("--follow", help="Write forecaster.lob anew whenever a model changes.")
]
_Cpu = Annotated[
    str | None,
    typer.Option(
        help="A processor such as x86-64-v3 or znver4. [default: this one]", metavar="NAME"
    ),
]
_Symbols = Annotated[
    list[str] | None,
    typer.Option(
        "--symbol", help="Take only this symbol of the store. May be repeated.", metavar="NAME"
    ),
]


def export(
    settings: SettingsGroup,
    out: _Folder,
    source: _Source = None,
    follow: _Follow = False,
    cpu: _Cpu = None,
    symbols: _Symbols = None,
) -> None:
    """Write the forecast as a library for C, C++ and Rust, with its header and models."""
    from streamer import logs
    from streamer.export import exporting

    logs.configure()
    exporting.export(source, out, cpu, symbols or None, follow)


COMMANDS = (export,)
