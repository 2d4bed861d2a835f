"""Time zones and trading hours by symbol pattern."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DAY_NS, MINUTE_NS = 86_400 * 10**9, 60 * 10**9
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_THURSDAY = 3  # the weekday of day 0
_TIME = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"


@dataclass(frozen=True)
class Market:
    """Hours such as "09:30-16:00" or "09:00-11:30,12:30-15:00", on days such as "mon-fri".

    Hours that run past midnight ("18:00-17:00") belong to the day on which they end.
    """

    symbols: str = "*"
    timezone: str = "UTC"
    hours: str = "00:00-24:00"
    days: str = "mon-sun"

    def __post_init__(self) -> None:
        check_zone(self.timezone)
        self._sessions(), self._weekdays()

    def calendar(self, ts_ns: "NDArray[np.int64]") -> "tuple[NDArray[np.int64], NDArray[np.bool_]]":
        """Each time's trading day, counted from 1970, and whether the market is open then."""
        import numpy as np  # the command line imports this module, and must start quickly
        import pyarrow as pa
        import pyarrow.compute as pc

        if self.timezone != "UTC":
            ts_ns = (
                pc.local_timestamp(pa.array(ts_ns, pa.timestamp("ns", self.timezone)))
                .view(pa.int64())
                .to_numpy()
            )
        day = ts_ns // DAY_NS
        minute, is_open = (ts_ns - day * DAY_NS) // MINUTE_NS, np.zeros(len(ts_ns), np.bool_)
        for start, end in self._sessions():
            is_open |= (
                (start <= minute) & (minute < end)
                if start < end
                else (start <= minute) | (minute < end)
            )
            if start >= end:
                day = day + (start <= minute)
        return day, is_open & np.isin(np.arange(7), self._weekdays())[(day + _THURSDAY) % 7]

    def _sessions(self) -> list[tuple[int, int]]:
        sessions = []
        for part in self.hours.split(","):
            if not (match := re.fullmatch(f"{_TIME}-{_TIME}", part.replace(" ", ""))):
                raise ValueError(f"hours must look like 09:30-16:00, not {self.hours!r}")
            sessions.append(
                (60 * int(match[1]) + int(match[2]), 60 * int(match[3]) + int(match[4]))
            )
        return sessions

    def _weekdays(self) -> list[int]:
        weekdays = []
        for part in self.days.lower().replace(" ", "").split(","):
            ends = part.split("-")
            if len(ends) > 2 or not set(ends) <= set(_WEEKDAYS):
                raise ValueError(f"days must look like mon-fri or mon,wed, not {self.days!r}")
            first, last = _WEEKDAYS.index(ends[0]), _WEEKDAYS.index(ends[-1])
            weekdays += [(first + step) % 7 for step in range((last - first) % 7 + 1)]
        return weekdays


def check_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone such as UTC or America/New_York") from None
    return name


ALWAYS_OPEN = Market()


def market_of(symbol: str, markets: Sequence[Market]) -> Market:
    """The first whose pattern matches."""
    return next((market for market in markets if fnmatchcase(symbol, market.symbols)), ALWAYS_OPEN)


def calendars(
    markets: Sequence[Market],
    symbols: Sequence[str],
    symbol_id: "NDArray[np.integer]",
    ts_ns: "NDArray[np.int64]",
) -> "tuple[NDArray[np.int64], NDArray[np.bool_]]":
    """`Market.calendar` for a mix of symbols."""
    day, is_open = ALWAYS_OPEN.calendar(ts_ns)
    if markets:
        import numpy as np

        own = [market_of(symbol, markets) for symbol in symbols]
        for market in markets:
            rows = np.array([each is market for each in own], np.bool_)[symbol_id]
            day[rows], is_open[rows] = market.calendar(ts_ns[rows])
    return day, is_open
