"""The settings of reading. None is needed unless a message asks for it."""

import datetime
from dataclasses import dataclass
from zoneinfo import ZoneInfo

from replay.errors import DataError
from replay.market.epochs import NS_PER

_CHOICES = {
    "time_unit": (*NS_PER, "excel"),
    "layout": ("snapshots", "updates"),
    "decimal": (".", ","),
}


@dataclass(frozen=True)
class ReadOptions:
    symbol: str | None = None  # names a file that has no symbols; selects from one that has
    timezone: str = "UTC"  # of times written without a zone
    time_column: str | None = None  # or two, as "date,time"
    time_unit: str | None = None  # s, ms, us, ns or excel: of times that are numbers
    time_format: str | None = None  # as for strptime
    date: str | None = None  # YYYY-MM-DD: of a table that has only times of day
    symbol_column: str | None = None  # or several, as "exchange,symbol"
    level_columns: str | None = (
        None  # "ask price,ask size,bid price,bid size", with * for the level's number
    )
    layout: str | None = None  # snapshots or updates: of a table with one row for each level
    decimal: str | None = None  # the decimal mark, . or ,

    def check(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise DataError(
                    f"--{name.replace('_', '-')} is {value!r}, not {' or '.join(map(repr, choices))}"
                )
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise DataError(
                f"--timezone is {self.timezone!r}, not a zone such as America/New_York"
            ) from None
        try:
            datetime.date.fromisoformat(self.date or "2000-01-01")
        except ValueError:
            raise DataError(f"--date is {self.date!r}, not a date such as 2024-01-31") from None
        if self.level_columns and self.level_columns.count(",") != 3:
            raise DataError(
                "--level-columns takes four patterns: ask price, ask size, bid price and bid size"
            )
