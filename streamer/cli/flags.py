"""Settings as flags. Each is described once, in its group, and means the same in every command."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from streamer.errors import StreamerError
from streamer.settings import load
from streamer.settings.fields import SettingsGroup
from streamer.settings.http import RemoteSettings
from streamer.store.guarding import check_out


def option(text: str, metavar: str, **limits: Any) -> Any:
    """A flag of one command, which takes a value and is no setting."""
    return typer.Option(help=text, metavar=metavar, **limits)


def argument(metavar: str, text: str | None = None) -> Any:
    """A value that is given by its place in the command."""
    return typer.Argument(help=text, metavar=metavar)


PATHS = argument("PATH...", "Files, folders, zips or a store.")
Paths = Annotated[list[Path], PATHS]
Location = Annotated[str | None, argument("[STORE]", "The same as --store.")]
Out = Annotated[Path, option("The file to write.", "FILE", dir_okay=False)]
OutFolder = Annotated[Path, option("The folder to write.", "DIR", file_okay=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Speed = Annotated[float | None, option("Keep the books' own pace, N times faster.", "N", min=1e-6)]
Signals = Annotated[Path | None, option("A table of symbol, ts and one column a signal.", "FILE")]
_CONFIG = Annotated[Path | None, option("A file of settings.", "TOML", envvar="STREAMER_CONFIG")]
_REPEATED = ("topic", "trade_topic", "kafka")  # flags that may be given several times


def time_ns(name: str, text: str) -> int:
    """Read the time that a flag or an argument gives. Without an offset it is in UTC."""
    from replay.market.epochs import parse_time

    try:
        return parse_time(text)
    except ValueError as error:
        raise StreamerError(f"{name} {text}: {error}") from None


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Give the function a flag for each field of the class that its `settings` is annotated with.

    typer reads a command's flags from its signature, so the wrapper is given one that has them.
    """
    own = dict(inspect.signature(function).parameters)
    takes_settings = "settings" in own
    kind = own.pop("settings").annotation if takes_settings else SettingsGroup

    @wraps(function)
    def with_settings(config: Path | None, **given: Any) -> None:
        if given.get("out") and config:
            check_out(given["out"], [config])  # the command itself never sees this input
        flags = {name: given.pop(name) for name in kind.model_fields}
        flags = {name: value for name, value in flags.items() if value not in (None, [])}
        settings = load(kind, config, flags)
        if not isinstance(settings, RemoteSettings):  # those log nothing, and must start quickly
            from streamer import logs

            logs.configure()
        function(**given, **({"settings": settings} if takes_settings else {}))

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
