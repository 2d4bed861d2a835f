"""Loading settings. Flags beat STREAMER_* variables, which beat the TOML file.

One file or set of variables serves every command, and each command takes only its own settings.
"""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from streamer.errors import StreamerError
from streamer.settings.daemon import DaemonSettings
from streamer.settings.fields import SettingsGroup, pairs
from streamer.settings.http import RemoteSettings
from streamer.settings.reading import ReadingSettings
from streamer.settings.sources import FeedSettings

PREFIX = "STREAMER_"
Wanted = TypeVar("Wanted", bound=SettingsGroup)


class Settings(FeedSettings, ReadingSettings, DaemonSettings, RemoteSettings):
    """Every setting that any command knows. A name that is not among these is a mistake."""


def load(kind: type[Wanted], config: Path | None, flags: Mapping[str, Any]) -> Wanted:
    """The settings of this kind, from the file `config`, the variables and the flags."""
    values: dict[str, Any] = {}
    for source in (_from_file(config) if config else {}, _from_variables(), flags):
        # Client settings add up, so that a password can come from a variable.
        kafka = _joined("kafka", values.get("kafka", {}), source.get("kafka", {}))
        values |= {**source, "kafka": kafka}
    own = {name: value for name, value in values.items() if name in kind.model_fields}
    try:
        return kind(**own)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise StreamerError(f"wrong setting {name}: {cause}") from None


def from_keywords(kind: type[Wanted], keywords: Mapping[str, Any]) -> Wanted:
    """Like `load`, with a function's keywords for the flags, and `config` among them."""
    flags = {name: value for name, value in keywords.items() if value is not None}
    config = flags.pop("config", os.environ.get(f"{PREFIX}CONFIG"))
    for name in flags:
        _check_known(name, name)
        if name not in kind.model_fields:
            raise StreamerError(f"the setting {name} does not apply here")
    return load(kind, Path(config) if config else None, flags)


def _from_variables() -> dict[str, Any]:
    """STREAMER_RANK gives the setting `rank`, and STREAMER_KAFKA__ACKS one key of `kafka`."""
    values: dict[str, Any] = {}
    for variable, text in sorted(os.environ.items()):  # a whole setting comes before its keys
        name, _, key = variable.lower().removeprefix(PREFIX.lower()).partition("__")
        if variable.upper().startswith(PREFIX) and name != "config":
            _check_known(name, variable)
            if text:
                values[name] = _joined(name, values.get(name, {}), {key: text}) if key else text
    return values


def _joined(name: str, earlier: Any, later: Any) -> dict[str, Any]:
    try:
        return {**pairs(earlier), **pairs(later)}
    except (ValueError, TypeError):
        advice = "give KEY=VALUE pairs, a table or a JSON object"
        raise StreamerError(f"wrong setting {name}: {advice}") from None


def _from_file(config: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(config.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StreamerError(
            f"{config} cannot be read: {getattr(error, 'strerror', error)}"
        ) from None
    for name in values:
        _check_known(name, f"{name} in {config}")
    return values


def _check_known(name: str, where: str) -> None:
    if name not in Settings.model_fields:
        close = difflib.get_close_matches(name, Settings.model_fields, 1)
        raise StreamerError(
            f"unknown setting {where}" + (f"; did you mean {close[0]}?" if close else "")
        )
