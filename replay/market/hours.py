"""Time zones and trading hours by symbol pattern.

NumPy and Arrow are imported where they are used: the command line imports this module, and must
start quickly.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MINUTE_NS = 60 * 10**9
DAY_NS = 24 * 60 * MINUTE_NS
NEVER_NS = 2**63 - 1
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_THURSDAY = 3  # the weekday of day 0
_TIME = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"
DAYS_AHEAD = 9  # a market that stays open for longer never closes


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
        self._sessions()
        self._weekdays()

    def calendar(self, ts_ns: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Each time's trading day, counted from 1970, and whether the market is open then."""
        import numpy as np
        import pyarrow as pa
        import pyarrow.compute as pc

        if self.timezone != "UTC":
            local = pc.local_timestamp(pa.array(ts_ns, pa.timestamp("ns", self.timezone)))
            ts_ns = local.view(pa.int64()).to_numpy()
        day = ts_ns // DAY_NS
        minute = (ts_ns - day * DAY_NS) // MINUTE_NS
        is_open = np.zeros(len(ts_ns), np.bool_)
        for start, end in self._sessions():
            if start < end:
                is_open |= (start <= minute) & (minute < end)
            else:
                is_open |= (start <= minute) | (minute < end)
                day = day + (start <= minute)
        trades_on = np.isin(np.arange(7), self._weekdays())
        return day, is_open & trades_on[(day + _THURSDAY) % 7]

    def closes(self, ts_ns: NDArray[np.int64]) -> NDArray[np.int64]:
        """The end of the session that each time lies in. A time outside the hours is its own."""
        import numpy as np

        close_ns = np.empty_like(ts_ns)
        day = ts_ns // DAY_NS
        for each in np.unique(day).tolist():
            rows = day == each
            edges = np.append(self.edges(each, each + DAYS_AHEAD), NEVER_NS)
            passed = np.searchsorted(edges[:-1], ts_ns[rows], "right")
            close_ns[rows] = np.where(passed % 2, ts_ns[rows], edges[passed])
        return close_ns

    def edges(self, first_day: int, end_day: int) -> NDArray[np.int64]:
        """The times at which the market closes and opens in turn, over these days since 1970.

        Before and after those days it counts as open.
        """
        return _edges(self, first_day, end_day)

    def _sessions(self) -> list[tuple[int, int]]:
        """The start and the end of each session, in minutes after midnight."""
        sessions = []
        for part in self.hours.split(","):
            match = re.fullmatch(f"{_TIME}-{_TIME}", part.replace(" ", ""))
            if not match:
                raise ValueError(f"hours must look like 09:30-16:00, not {self.hours!r}")
            start = 60 * int(match[1]) + int(match[2])
            end = 60 * int(match[3]) + int(match[4])
            sessions.append((start, end or 24 * 60))  # to end at 00:00 is not to pass midnight
        return sessions

    def _weekdays(self) -> list[int]:
        weekdays = []
        for part in self.days.lower().replace(" ", "").split(","):
            ends = part.split("-")
            if len(ends) > 2 or not set(ends) <= set(_WEEKDAYS):
                raise ValueError(f"days must look like mon-fri or mon,wed, not {self.days!r}")
            first = _WEEKDAYS.index(ends[0])
            last = _WEEKDAYS.index(ends[-1])
            weekdays += [(first + step) % 7 for step in range((last - first) % 7 + 1)]
        return weekdays


@lru_cache(maxsize=256)
def _edges(market: Market, first_day: int, end_day: int) -> NDArray[np.int64]:
    import numpy as np

    edges = []
    was_open = True
    for day in range(first_day, end_day, 365):
        minutes_ns = np.arange(day * DAY_NS, min(day + 365, end_day) * DAY_NS, MINUTE_NS)
        _, is_open = market.calendar(minutes_ns)
        edges += minutes_ns[np.diff(is_open, prepend=was_open)].tolist()
        was_open = is_open[-1]
    return np.array(edges if was_open else [*edges, end_day * DAY_NS], np.int64)


def check_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone such as UTC or America/New_York") from None
    return name


ALWAYS_OPEN = Market()


def market_of(symbol: str, markets: Sequence[Market]) -> Market:
    """The first market whose pattern matches the symbol."""
    return next((market for market in markets if fnmatchcase(symbol, market.symbols)), ALWAYS_OPEN)


def calendars(
    markets: Sequence[Market],
    symbols: Sequence[str],
    symbol_id: NDArray[np.integer],
    ts_ns: NDArray[np.int64],
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """`Market.calendar` for a mix of symbols."""
    day, is_open = ALWAYS_OPEN.calendar(ts_ns)
    for market, rows in _by_market(markets, symbols, symbol_id):
        day[rows], is_open[rows] = market.calendar(ts_ns[rows])
    return day, is_open


def closes(
    markets: Sequence[Market],
    symbols: Sequence[str],
    symbol_id: NDArray[np.integer],
    ts_ns: NDArray[np.int64],
) -> NDArray[np.int64]:
    """`Market.closes` for a mix of symbols; NEVER_NS for a symbol without trading hours."""
    import numpy as np

    close_ns = np.full(len(ts_ns), NEVER_NS)
    for market, rows in _by_market(markets, symbols, symbol_id):
        close_ns[rows] = market.closes(ts_ns[rows])
    return close_ns


def _by_market(
    markets: Sequence[Market], symbols: Sequence[str], symbol_id: NDArray[np.integer]
) -> Iterator[tuple[Market, NDArray[np.bool_]]]:
    """Each market with the rows of its symbols."""
    import numpy as np

    if not markets:
        return
    present, place = np.unique(symbol_id, return_inverse=True)
    own = [market_of(symbols[number], markets) for number in present.tolist()]
    for market in markets:
        yield market, np.array([each is market for each in own], np.bool_)[place]
