"""When adaptation is due, by whichever clock is asking."""

import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from apscheduler.triggers.cron import CronTrigger

NEVER = 2**63 - 1
_WEEK = ("sun", "mon", "tue", "wed", "thu", "fri", "sat", "sun")


class Schedule:
    """Cron as in crontab(5), with an optional first field of seconds.

    APScheduler differs in three ways, which are undone here: its day 0 is Monday, it wants both the day of the month
    and of the week to match, and it fires twice in the hour that the end of summer time repeats.
    """

    def __init__(self, cron: str, zone: str) -> None:
        fields = cron.split()
        if len(fields) not in (5, 6):
            raise ValueError(
                f"{cron!r} is not cron, such as '0 0 * * *' (minute, hour, day, month, weekday)"
            )
        second, minute, hour, day, month, weekday = ["0", *fields][-6:]
        either = not day.startswith("*") and not weekday.startswith("*")
        days = [(day, "*"), ("*", weekday)] if either else [(day, weekday)]
        self._zone, self._every_hour = ZoneInfo(zone), hour.startswith("*")
        self._triggers = [
            CronTrigger(
                None, month, day, None, _named(weekday), hour, minute, second, timezone=self._zone
            )
            for day, weekday in days
        ]

    def after(self, ts_ns: int) -> int:
        """The first firing later than this time."""
        start = datetime.fromtimestamp(ts_ns // 10**9 + 1, UTC)
        firings = [
            firing
            for trigger in self._triggers
            if (firing := trigger.get_next_fire_time(None, start))
        ]
        if not firings:
            return NEVER
        second = int(min(firing.timestamp() for firing in firings))
        if datetime.fromtimestamp(second, self._zone).fold and not self._every_hour:
            return self.after(second * 10**9)
        return min(second * 10**9, NEVER)


def _named(weekdays: str) -> str:
    names = []
    for part in weekdays.lower().split(","):
        numbered = re.sub(
            "[a-z]+", lambda name: str(_WEEK.index(name[0])) if name[0] in _WEEK else "?", part
        )
        if not (
            match := re.fullmatch(
                r"([0-7])(?:-([0-7]))?(?:/([1-7]))?", numbered.replace("*", "0-6")
            )
        ):
            raise ValueError(
                f"{part!r} is not a weekday from 0 (Sunday) to 7, a name such as mon, or a range of them"
            )
        first, last = int(match[1]), int(match[2] or (6 if match[3] else match[1]))
        names += [
            _WEEK[day % 7]
            for day in range(first, last + 1 + 7 * (last < first), int(match[3] or 1))
        ]
    return ",".join(names)
