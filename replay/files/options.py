"""The options of reading. Settings, variables and flags are all derived from these classes."""

import codecs
import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from replay.market.hours import check_zone


def _option(description: str, default: Any = None) -> Any:
    return Field(default, description=description)


def _check_date(text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise ValueError(f"{text!r} is not a date such as 2024-01-31") from None


def _check_patterns(text: str) -> str:
    if text.count(",") != 3:
        raise ValueError("give four patterns: ask price, ask size, bid price and bid size")
    return text


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding such as utf-16, gbk or cp1252") from None
    return codecs.lookup(name).name


class SymbolOption(BaseModel):
    """The one symbol that a command is limited to."""

    symbol: str | None = _option("Read only this symbol, or name that of a file which has none.")


class ZoneOption(BaseModel):
    """The zone of times that are written without one."""

    timezone: Annotated[str, AfterValidator(check_zone)] = _option(
        "The zone of times in files and messages that give none.", "UTC"
    )


class ReadOptions(ZoneOption, SymbolOption):
    """Hints for files that do not explain themselves. None is needed until a message asks."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    time_column: str | None = _option("The column that holds the time, or two, such as date,time.")
    time_unit: Literal["s", "ms", "us", "ns", "excel"] | None = _option(
        "The unit of numeric times: s, ms, us or ns since 1970 or midnight, or excel for days."
    )
    time_format: str | None = _option(
        "The strptime pattern of written times, such as '%d/%m/%Y %H:%M'."
    )
    date: Annotated[str, AfterValidator(_check_date)] | None = _option(
        "The day, as YYYY-MM-DD, of a table that has only times of day."
    )
    symbol_column: str | None = _option(
        "The symbol's column, or several to be joined by a colon, such as exchange,ticker."
    )
    level_columns: Annotated[str, AfterValidator(_check_patterns)] | None = _option(
        "Columns of ask price and size, bid price and size, with * for the level: ap*,aq*,bp*,bq*."
    )
    layout: Literal["snapshots", "updates"] | None = _option(
        "Whether a table holds whole books (snapshots) or changes to its first book (updates)."
    )
    decimal: Literal[".", ","] | None = _option(
        "The decimal mark of a table, where its numbers do not tell."
    )
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = _option(
        "The encoding of text files that are not UTF-8, such as gbk or utf-16."
    )
    check_market: bool = _option("Stop where the books that were read cannot be a market.", True)
