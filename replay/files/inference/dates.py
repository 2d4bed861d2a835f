"""Dates and times of day, as people write them."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, bad_cell
from replay.market.epochs import LATEST_NS, datetime_ns

CLOCK = (
    r"^(?:(?P<date>.*?)[ TD_,-]+)?(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,:](?P<fraction>\d+))?)?"
    r" ?(?P<half>[AaPp][Mm])? ?(?P<zone>Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?)?$"
)
COMPACT = r"^((?:19|20)\d{6})[ T_-]?(\d\d)(\d\d)(\d\d)\.?(\d*)(Z?)$"
NO_DATE = ("", "0", "0 days")  # kdb+ and pandas write a time of day as a span
DATE_IN_NAME = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_.]?(0[1-9]|1[0-2])[-_.]?([0-2]\d|3[01])(?!\d)")
_ISO = (pa.timestamp("ns"), pa.timestamp("ns", "UTC"))
_FORMATS = (
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d.%m.%y",
    "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y",
    "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%d%b%Y",
    "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%a, %d %b %Y",
)  # fmt: skip
_WANTED = "a time; if it is one, set --time-format"


class Times(NamedTuple):
    ns: NDArray[np.int64]
    zoned: NDArray[np.bool_] | bool  # where the time is UTC, and not that of a wall clock


class WrittenTimes:
    """Reads one column of written times.

    The order of day and month is never guessed: it is what the dates so far leave possible.
    """

    def __init__(self, name: str, time_format: str | None, dated: bool = True) -> None:
        self._name = name
        self._dated = dated
        self._formats = list(_FORMATS)
        self._whole_format = None
        if not time_format:
            return
        if _has_clock(time_format) and not re.search("%[HI]:%M", time_format):
            self._whole_format = time_format
        elif date := time_format.replace("%I", "%H").split("%H")[0].rstrip(" TD_,-"):
            self._formats = [date, "%Y-%m-%d"] if date != "%Y-%d-%m" else [date]

    def __call__(self, column: pa.Array) -> Times:
        if self._whole_format:
            return Times(self._each(column, self._formatted), "%z" in self._whole_format)
        for kind in _ISO if self._dated and "%Y-%m-%d" in self._formats else ():
            try:
                column.slice(0, 1).cast(kind)
                return Times(column.cast(kind).view(pa.int64()).to_numpy(), kind.tz is not None)
            except pa.ArrowInvalid:
                continue
        return self._by_parts(pc.utf8_trim_whitespace(column))

    def _by_parts(self, column: pa.Array) -> Times:
        parts = pc.extract_regex(column, CLOCK)
        if parts.null_count:
            parts = pc.extract_regex(_with_clocks(column), CLOCK)
        if parts.null_count:
            raise bad_cell(column, pc.index(parts.is_null(), True).as_py(), self._name, _WANTED)
        hour, minute, second = (
            _integers(parts.field(part)) for part in ("hour", "minute", "second")
        )
        half = self._each(
            parts.field("half"), lambda half: {"": -1, "am": 0, "pm": 12}[half.lower()]
        )
        wrong = (hour > 23) | (minute > 59) | (second > 60) | ((half >= 0) & (hour > 12))
        if wrong.any():
            raise bad_cell(column, int(wrong.argmax()), self._name, _WANTED)
        hour = np.where(half < 0, hour, hour % 12 + half)
        fraction = _integers(
            pc.utf8_rpad(pc.utf8_slice_codeunits(parts.field("fraction"), 0, 9), 9, "0")
        )
        seconds = (
            3600 * hour + 60 * minute + second - self._each(parts.field("zone"), _offset_seconds)
        )
        zoned = pc.not_equal(parts.field("zone"), "").to_numpy(zero_copy_only=False)
        return Times(self._dates(parts.field("date")) + seconds * 10**9 + fraction, zoned)

    def _dates(self, column: pa.Array) -> NDArray[np.int64]:
        self._each(column, self._narrow)
        return self._each(column, self._date)

    def _narrow(self, date: str) -> int:
        if (date in NO_DATE) == self._dated:
            raise ValueError(
                f"`{self._name}` has {'no' if self._dated else 'a'} date, unlike the other rows"
            )
        if self._dated:
            if not (formats := [form for form in self._formats if _parsed(date, form)]):
                raise ValueError(f"`{self._name}` has {date[:40]!r}, which is not {_WANTED}")
            self._formats = formats
        return 0

    def _date(self, date: str) -> int:
        if date in NO_DATE:
            return 0
        days = {_parsed(date, form) for form in self._formats}
        if len(days) > 1:
            examples = " or ".join(f"'{form}'" for form in self._formats)
            raise ValueError(
                f"{date!r} may have the day or the month first; set --time-format to {examples}"
            )
        return _ns(days.pop() or datetime.min)

    def _formatted(self, value: str) -> int:
        assert self._whole_format
        if not (moment := _parsed(value.strip(), self._whole_format)):
            raise ValueError(f"`{self._name}` is {value[:40]!r}, which does not fit --time-format")
        has_date = moment.year != 1900  # strptime's year where there is none
        return _ns(moment if has_date else moment.replace(1970))

    @staticmethod
    def _each(column: pa.Array, convert: Callable[[str], int]) -> NDArray[np.int64]:
        """Converts each distinct value once."""
        coded = column.dictionary_encode()
        values = []
        for value in coded.dictionary.to_pylist():
            try:
                values.append(convert(value))
            except ValueError as error:
                raise BadCell(pc.index(column, value).as_py(), str(error)) from None
        converted: NDArray[np.int64] = np.array(values, np.int64)[coded.indices.to_numpy()]
        return converted


def is_date(value: str) -> bool:
    return len(value) >= 6 and any(_parsed(value, form) for form in _FORMATS)


def day_of(name: str) -> datetime | None:
    """The midnight, in UTC, of the date in a file's or a folder's name."""
    match = DATE_IN_NAME.search(name)
    day = _parsed("".join(match.groups()), "%Y%m%d") if match else None
    return day.replace(tzinfo=UTC) if day else None


def _with_clocks(column: pa.Array) -> pa.Array:
    """Spells out a time that is all digits, and the midnight of a date that stands alone."""
    column = pc.replace_substring_regex(column, COMPACT, r"\1 \2:\3:\4.\50\6")
    return pc.replace_substring_regex(column, r"^([^:]{6,})$", r"\1 0:00")


def _has_clock(time_format: str) -> bool:
    return any(code in time_format for code in ("%H", "%I", "%M", "%S"))


def _parsed(value: str, time_format: str) -> datetime | None:
    try:
        return datetime.strptime(value, time_format)
    except (ValueError, re.error):
        return None


def _ns(moment: datetime) -> int:
    ts_ns = datetime_ns(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    return max(-LATEST_NS, min(ts_ns, LATEST_NS))


def _integers(digits: pa.Array) -> Any:
    return pc.utf8_lpad(digits, 1, "0").cast(pa.int64()).to_numpy()


def _offset_seconds(zone: str) -> int:
    offset = zone.lstrip("ZUTCGM").replace(":", "").ljust(5, "0")
    return (-1 if offset[0] == "-" else 1) * (3600 * int(offset[1:3]) + 60 * int(offset[3:]))
