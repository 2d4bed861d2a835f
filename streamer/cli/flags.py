"""Settings as flags. Each is described once, in its group, and means the same in every command."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from streamer.settings import load
from streamer.store.guarding import check_out

Paths = Annotated[
    list[Path], typer.Argument(help="Files, folders, zips or a store.", metavar="PATH...")
]
Out = Annotated[Path, typer.Option(help="The file to write.", metavar="FILE", dir_okay=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Speed = Annotated[
    float | None,
    typer.Option(min=1e-6, help="Keep the books' own pace, this many times faster.", metavar="N"),
]
Signals = Annotated[
    Path | None,
    typer.Option(help="A table of symbol, ts and a column for each signal.", metavar="FILE"),
]
_CONFIG = Annotated[
    Path | None,
    typer.Option(envvar="STREAMER_CONFIG", help="A TOML file of settings.", metavar="FILE"),
]
_REPEATED = ("topic", "trade_topic", "kafka")  # flags that may be given several times


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Give the function a flag for each field of the class that its `settings` is annotated with.

    typer reads a command's flags from its signature, so the wrapper is given one that has them.
    """
    own = dict(inspect.signature(function).parameters)
    kind = own.pop("settings").annotation

    @wraps(function)
    def with_settings(config: Path | None, **given: Any) -> None:
        if "out" in given and config:
            check_out(given["out"], [config])  # the command itself never sees this input
        flags = {name: given.pop(name) for name in kind.model_fields}
        flags = {name: value for name, value in flags.items() if value not in (None, [])}
        function(settings=load(kind, config, flags), **given)

    parameters = [*own.values(), _parameter("config", _CONFIG)]
    for name, field in kind.model_fields.items():
        parameters.append(_parameter(name, _flag(name, field)))
    vars(with_settings)["__signature__"] = inspect.Signature(parameters)
    with_settings.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_settings


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def _flag(name: str, field: FieldInfo) -> Any:
    """A flag that takes text, so that its group checks it as it does a variable or a file's key."""
    dashed = name.replace("_", "-")
    text = field.description
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(f"--{dashed}/--no-{dashed}", help=text)]
    if field.default not in (None, [], {}):
        text = f"{text} [default: {field.default}]"
    option = typer.Option(f"--{dashed}", help=text, metavar=name.rpartition("_")[2].upper())
    if name in _REPEATED:
        return Annotated[list[str] | None, option]
    return Annotated[str | None, option]
