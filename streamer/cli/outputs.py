"""The file that a command writes, and what it may not overwrite."""

from pathlib import Path
from typing import Annotated

import typer

from streamer.errors import StreamerError

Out = Annotated[Path, typer.Option(help="The file to write.", metavar="FILE", dir_okay=False)]


def check_out(out: Path, paths: list[Path]) -> None:
    if not out.absolute().parent.is_dir():
        raise StreamerError(f"{out} cannot be written: the folder {out.parent} does not exist")
    if out.resolve() in [path.resolve() for path in paths]:
        raise StreamerError(f"{out} is both read and written; give --out another name")
