"""When things are due: by cron, on whichever clock asks."""

import re
from datetime import UTC, datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from apscheduler.triggers.cron import CronTrigger

NEVER = 2**63 - 1
_WEEK = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_RANGE = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/([1-9]\d{0,3}))?", re.ASCII)


class _Field(NamedTuple):
    """One column of a cron line."""

    name: str
    first: int
    last: int
    words: tuple[str, ...] = ()  # names of the values from `first` on

    def values(self, text: str) -> list[int]:
        """Every value that a list of ranges, such as `1-5,10-20/2`, stands for."""
        return sorted({value for part in text.split(",") for value in self._range(part)})

    def listed(self, text: str) -> str:
        return ",".join(map(str, self.values(text)))

    def _range(self, part: str) -> list[int]:
        match = _RANGE.fullmatch(part)
        if match is None:
            raise self._wrong(part)
        start, end, step = match.groups()
        first = self._value(start) if start else self.first
        open_ended = step or not start
        last = self._value(end) if end else self.last if open_ended else first
        if last >= first:
            return list(range(first, last + 1, int(step or 1)))
        if not self.words:
            raise ValueError(f"the range {part!r} does not rise")
        # Weeks and years go round, as in fri-mon or nov-feb.
        cycle = len(self.words)
        around = range(first, last + cycle + 1, int(step or 1))
        return [(value - self.first) % cycle + self.first for value in around]

    def _value(self, word: str) -> int:
        if word in self.words:
            return self.first + self.words.index(word)
        if not word.isdecimal() or not self.first <= int(word) <= self.last:
            raise self._wrong(word)
        return int(word)

    def _wrong(self, text: str) -> ValueError:
        names = f", a name such as {self.words[1]}" if self.words else ""
        return ValueError(
            f"{text!r} is not {self.name} from {self.first} to {self.last}{names}, or a range"
        )


_SECOND = _Field("a second", 0, 59)
_MINUTE = _Field("a minute", 0, 59)
_HOUR = _Field("an hour", 0, 23)
_DAY = _Field("a day", 1, 31)
_MONTH = _Field("a month", 1, 12, _MONTHS)
_WEEKDAY = _Field("a weekday", 0, 7, _WEEK)  # both 0 and 7 are Sunday


class Schedule:
    """Cron as in crontab(5), with an optional first field of seconds.

    APScheduler finds the firings, but is given only plain lists of values, because it reads ranges,
    steps and weekdays differently from cron. It also wants both the day of the month and the
    weekday to match, and fires twice in the hour that the end of summer time repeats. Both are
    undone here.
    """

    def __init__(self, cron: str, zone: str) -> None:
        text = cron.strip().lower()
        fields = _NICKNAMES.get(text, text).split()
        if len(fields) not in (5, 6):
            raise ValueError(
                f"{cron!r} is not cron, such as '0 0 * * *' (minute, hour, day, month, weekday) "
                "or @daily"
            )
        second, minute, hour, day, month, weekday = ["0", *fields][-6:]
        either = not day.startswith("*") and not weekday.startswith("*")
        days = [(day, "*"), ("*", weekday)] if either else [(day, weekday)]
        self._zone = ZoneInfo(zone)
        self._every_hour = hour.startswith("*")
        self._triggers = [
            CronTrigger(
                month=_MONTH.listed(month),
                day=day if day == "last" else _DAY.listed(day),
                day_of_week=",".join(_WEEK[value % 7] for value in _WEEKDAY.values(weekday)),
                hour=_HOUR.listed(hour),
                minute=_MINUTE.listed(minute),
                second=_SECOND.listed(second),
                end_date=datetime(2262, 1, 1, tzinfo=UTC),  # where nanoseconds overflow
                timezone=self._zone,
            )
            for day, weekday in days
        ]

    def after(self, ts_ns: int) -> int:
        """The time of the first firing that is later than `ts_ns`, or NEVER."""
        start = datetime.fromtimestamp(ts_ns // 10**9 + 1, UTC)
        firings = [trigger.get_next_fire_time(None, start) for trigger in self._triggers]
        seconds = [int(firing.timestamp()) for firing in firings if firing]
        if not seconds:
            return NEVER
        firing_ns = min(seconds) * 10**9
        is_repeated_hour = datetime.fromtimestamp(min(seconds), self._zone).fold
        return self.after(firing_ns) if is_repeated_hour and not self._every_hour else firing_ns
