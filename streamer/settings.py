"""Every setting. Flags beat STREAMER_* variables, which beat the TOML file."""

import difflib
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from streamer.errors import StreamerError
from streamer.markets import Market, check_zone

PREFIX = "STREAMER_"
DEFAULT_LISTEN = "127.0.0.1:8470"
DEFAULT_PAUSE_MINUTES = 30.0
MAX_DAYS = 30
MAX_RANK = 64


def _listed(value: Any) -> Any:
    texts = [value] if isinstance(value, str) else value
    is_text = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
    return [part.strip() for text in texts for part in text.split(",")] if is_text else value


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    """Client settings, from a table, a JSON object, or flags such as KEY=VALUE."""
    if isinstance(value, list):
        if not all("=" in pair for pair in value):
            raise ValueError("each must be KEY=VALUE")
        return dict(pair.split("=", 1) for pair in value)
    return _parsed(value)


def _address(value: str) -> str:
    host, _, port = value.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65_535:
        raise ValueError(f"must be HOST:PORT, not {value!r}")
    return value


def _cron(value: str) -> str:
    from streamer.daemon.schedule import Schedule

    Schedule(value, "UTC")
    return value


def _sampling(value: str) -> str:
    from replay.sequencer import Sampling

    Sampling.parse(value)
    return value


def about(text: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=text, **limits)


Address = Annotated[str, AfterValidator(_address)]
Zone = Annotated[str, AfterValidator(check_zone)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        validate_default=False,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    store: Path = about("The folder for the journal, predictions and models.", Path("store"))
    listen: Address | None = about(f"HOST:PORT for HTTP. {DEFAULT_LISTEN}, but none in an unpaced replay.")
    url: str | None = about("Where the daemon to talk to answers. By default, at `listen`.")
    token: SecretStr | None = about("The bearer token. Off loopback, only metrics and health answer without one.")

    symbol: str | None = about("Read only this symbol, or name that of a file which has none.")
    timezone: Zone = about("The zone of times in files and messages that give none.", "UTC")
    time_column: str | None = about("The column that holds the time, where a table has several.")
    time_unit: str | None = about("The unit of numeric times (s, ms, us, ns or excel), where their size does not tell.")
    time_format: str | None = about("The strptime pattern of written times, where day and month could be swapped.")
    date: str | None = about("The day, as YYYY-MM-DD, of a table that has only times of day.")
    symbol_column: str | None = about("The column that holds the symbol, or several, such as exchange,symbol.")
    level_columns: str | None = about("Ask price, ask size, bid price and bid size columns, with * for the level.")
    layout: str | None = about("What a table with a row per level holds: snapshots or updates.")
    decimal: str | None = about("The decimal mark of a table, where its numbers do not tell.")

    brokers: Annotated[list[Address], NoDecode, BeforeValidator(_listed)] = about("Kafka's HOST:PORT.", [])
    topic: Annotated[list[str], NoDecode, BeforeValidator(_listed)] = about(
        "The topic of the books. `run` takes several, and patterns such as 'book-*'.", []
    )
    group: str = about("The consumer group of the store's replicas.", "lob-streamer", min_length=1)
    output_topic: str = about("The topic of the predictions.", "lob.predictions")
    format: Literal["json", "arrow"] = about("How to write messages: json or arrow. Both are always read.", "json")
    client: Literal["kafka-python", "librdkafka"] = about(
        "The Kafka client: kafka-python, or librdkafka, which is faster and an extra.", "kafka-python"
    )
    kafka: Annotated[dict[str, Any], NoDecode, BeforeValidator(_pairs)] = about(
        "KEY=VALUE passed to the Kafka client, such as security_protocol=SASL_SSL.", {}, repr=False
    )

    base: Path | None = about("The base model's file. By default the store's, or the one in the package.")
    preset: Literal["default", "paper"] | None = about("paper: its network, input, published labels and training.")
    network: Literal["tabl", "cnn"] | None = about("The architecture of a new base: tabl or cnn.")
    layers: Annotated[str, Field(pattern=r"^((tabl:)?[1-9]\d{0,2}x[1-9]\d?,?){1,8}$")] | None = about(
        "The hidden layers of a new TABL base, as features x steps, such as 60x10,tabl:120x5."
    )
    input: Literal["features", "book"] | None = about("The input of a new base: features, or the z-scored book.")
    horizon: int | None = about("The number of later mids whose mean makes a label. 10 in a new base.", ge=1, le=1000)
    threshold_bps: float | None = about("The move that is no longer flat. 0.2 in a new base.", ge=0)
    seed: int = about("Varies all that training draws at random.", 0, ge=0, lt=2**31)

    sample: Annotated[str, AfterValidator(_sampling)] | None = about(
        "Which books are events: all, changed, one in N (10), or one per period (100ms). A new store takes all."
    )
    pause_minutes: float | None = about("A longer pause ends a run. A new store takes 30.", gt=0, le=10**6)
    markets: Annotated[list[Market], NoDecode, BeforeValidator(_parsed)] = about(
        "Time zones and trading hours by symbol pattern.", []
    )
    max_symbols: int = about("The most symbols that one process serves.", 10_000, ge=1, le=50_000)

    adapt: bool = about("Whether models change by themselves.", True)
    schedule: Annotated[str, AfterValidator(_cron)] = about("When to adapt, as cron.", "0 0 * * *")
    schedule_timezone: Zone = about("The zone of the schedule.", "UTC")
    adapt_days: int = about("How many of a symbol's latest days an adapter learns from.", 2, ge=1, le=MAX_DAYS)
    rank: int | None = about("The rank of adapters. By default the recipe's.", ge=1, le=MAX_RANK)
    deadline_seconds: float = about("Training of one symbol is stopped after this long.", 600, gt=0)
    cooldown_minutes: float = about("The least time between a symbol's adaptations for drift.", 30, ge=0, le=10**6)
    rollback_hold_hours: float = about("How long automation leaves a rolled-back symbol alone.", 24, ge=0, le=10**5)

    commit_seconds: float = about("The longest time between commits while events arrive.", 5, gt=0)
    keep_days: float = about("Files written longer ago expire, unless adaptation needs them.", 30, gt=0)
    keep_gb: float = about("Past this size the oldest files expire, unless adaptation needs them.", 50, gt=0)
    silent_seconds: float = about("A symbol without an event for this long, in trading hours, is silent.", 60, gt=0)
    dormant_hours: float = about("After this long in trading hours it is dormant, and raises no alert.", 168, gt=0)
    metric_symbols: int = about("How many symbols of a process get series of their own.", 100, ge=0)


def load(config: Path | None, flags: Mapping[str, Any]) -> Settings:
    variables = {name.upper().removeprefix(PREFIX).lower() for name in os.environ if name.upper().startswith(PREFIX)}
    for name in variables - {"config"}:
        _check_known(name.partition("__")[0], f"{PREFIX}{name.upper()}")
    values: dict[str, Any] = {}
    for source in (_read(config) if config else {}, EnvSettingsSource(Settings)(), flags):
        try:
            kafka = {**values.get("kafka", {}), **_pairs(source.get("kafka", {}))}
        except (ValueError, TypeError):
            raise StreamerError("wrong setting kafka: give KEY=VALUE pairs, a table or a JSON object") from None
        values |= {**source, "kafka": kafka}
    try:
        return Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        raise StreamerError(f"wrong setting {'.'.join(map(str, first['loc']))}: {cause}") from None


def _read(config: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(config.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StreamerError(f"{config} cannot be read: {getattr(error, 'strerror', error)}") from None
    for name in values:
        _check_known(name, f"{name} in {config}")
    return values


def _check_known(name: str, where: str) -> None:
    if name not in Settings.model_fields:
        close = difflib.get_close_matches(name, Settings.model_fields, 1)
        raise StreamerError(f"unknown setting {where}" + (f"; did you mean {close[0]}?" if close else ""))
