"""What every group of settings is built from."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from replay.market.hours import check_zone


def listed(value: Any) -> Any:
    texts = [value] if isinstance(value, str) else value
    is_text = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
    return [part.strip() for text in texts for part in text.split(",")] if is_text else value


def from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def pairs(value: Any) -> Any:
    """Client settings, from a table, a JSON object, or flags such as KEY=VALUE."""
    if isinstance(value, list):
        if not all("=" in pair for pair in value):
            raise ValueError("each must be KEY=VALUE")
        return dict(pair.split("=", 1) for pair in value)
    return from_json(value)


def location(value: Any) -> Any:
    """A path as text. No shell expands the `~` of a TOML file, of a variable or of `--flag=~/x`."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str) and text.startswith("~/") and not Path(text).exists():
        return str(Path(text).expanduser())
    return text


def _address(value: str) -> str:
    host, _, port = value.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65_535:
        raise ValueError(f"must be HOST:PORT, not {value!r}")
    return value


def about(text: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=text, **limits)


Address = Annotated[str, AfterValidator(_address)]
Zone = Annotated[str, AfterValidator(check_zone)]


class SettingsGroup(BaseModel):
    """Settings that belong together. A command inherits the groups that it needs."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )
