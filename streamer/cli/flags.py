"""Settings as flags. Each is described once, in `Settings`, and means the same in every command."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from streamer.settings import load
from streamer.settings.fields import SettingsGroup

Command = TypeVar("Command", bound=Callable[..., None])

FILES = (
    "symbol", "timezone", "time_column", "time_unit", "time_format", "date", "symbol_column", "level_columns", "layout",
    "decimal",
)  # fmt: skip
KAFKA = ("brokers", "topic", "format", "client", "kafka")
MODEL = (
    "preset",
    "network",
    "layers",
    "input",
    "horizon",
    "threshold_bps",
    "seed",
    "sample",
    "pause_minutes",
    "markets",
)
DAEMON = (
    "store", "listen", "token", "base", "adapt", "schedule", "schedule_timezone", "adapt_days", "rank",
    "deadline_seconds", "cooldown_minutes", "rollback_hold_hours", "max_symbols", "commit_seconds", "keep_days",
    "keep_gb", "silent_seconds", "dormant_hours", "metric_symbols",
)  # fmt: skip
REMOTE = ("url", "token", "listen")

Paths = Annotated[
    list[Path], typer.Argument(help="Files, folders, zips or a store.", metavar="PATH...")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Speed = Annotated[
    float | None,
    typer.Option(min=1e-6, help="Keep the books' own pace, this many times faster.", metavar="N"),
]
_CONFIG = Annotated[
    Path | None,
    typer.Option(envvar="STREAMER_CONFIG", help="A TOML file of settings.", metavar="FILE"),
]
_REPEATED = ("topic", "trade_topic", "kafka")


def takes(*names: str) -> Callable[[Command], Command]:
    """Name the settings that a command has flags for. Its parameter `settings` receives all settings."""

    def mark(function: Command) -> Command:
        vars(function)["flags"] = names
        return function

    return mark


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Give the function a flag for each field of the class that its `settings` is annotated with."""
    kind = inspect.signature(function).parameters["settings"].annotation
    names = vars(function).get("flags", tuple(kind.model_fields))

    @wraps(function)
    def with_settings(config: Path | None, **given: Any) -> None:
        flags = {name: value for name in names if (value := given.pop(name)) not in (None, [])}
        function(settings=load(kind, config, flags), **given)

    own = [
        each for each in inspect.signature(function).parameters.values() if each.name != "settings"
    ]
    parameters = [
        *own,
        _parameter("config", _CONFIG),
        *(_parameter(name, _flag(kind, name)) for name in names),
    ]
    vars(with_settings)["__signature__"] = inspect.Signature(parameters)
    with_settings.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_settings


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _flag(kind: type[SettingsGroup], name: str) -> Any:
    """Text, which `Settings` parses, so that a value is checked alike wherever it comes from."""
    field, flag = kind.model_fields[name], f"--{name.replace('_', '-')}"
    text = f"{field.description}{'' if field.default in (None, [], {}, True) else f' [default: {field.default}]'}"
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=text)]
    option = typer.Option(flag, help=text, metavar=name.rpartition("_")[2].upper())
    return (
        Annotated[list[str] | None, option] if name in _REPEATED else Annotated[str | None, option]
    )
