"""Dates and times of day, as people write them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple, Self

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
NO_YEAR = 1900  # as strptime gives it


class Times(NamedTuple):
    ns: NDArray[np.int64]
    zoned: NDArray[np.bool_] | bool  # where the time is UTC, and not that of a wall clock


@dataclass(frozen=True)
class WrittenTimes:
    """Reads one column of written times. The order of day and month is never guessed."""

    name: str
    dated: bool
    formats: Sequence[str] = _FORMATS  # those that a date may have
    whole_format: str | None = None  # of the whole time, where its clock is not H:M:S

    @classmethod
    def of(cls, name: str, time_format: str | None, dated: bool) -> Self:
        given = time_format or ""
        if re.search("%[HIMS]", given) and not re.search("%[HI]:%M", given):
            return cls(name, dated, whole_format=given)
        if date := re.split("%[HI]", given)[0].rstrip(" TD_,-"):
            return cls(name, dated, [date] if date == "%Y-%d-%m" else [date, "%Y-%m-%d"])
        return cls(name, dated)

    def fitted_to(self, column: pa.Array) -> Self:
        """With only the formats that these times leave possible."""
        formats = self.formats
        written = pc.struct_field(pc.extract_regex(_with_clocks(column), CLOCK), "date")
        for date in written.drop_null().unique().to_pylist():
            formats = [form for form in formats if parsed(date, form)] or formats
        return replace(self, formats=formats)

    def __call__(self, column: pa.Array) -> Times:
        if self.whole_format:
            return Times(_each(column, self._formatted), "%z" in self.whole_format)
        for kind in _ISO if self.dated and "%Y-%m-%d" in self.formats else ():
            with suppress(pa.ArrowInvalid):
                column.slice(0, 1).cast(kind)  # a failure costs time for every row
                return Times(column.cast(kind).view(pa.int64()).to_numpy(), kind.tz is not None)
        column = pc.utf8_trim_whitespace(column)
        return (self.fitted_to(column) if len(self.formats) == 2 else self)._by_parts(column)

    def _by_parts(self, column: pa.Array) -> Times:
        parts = pc.extract_regex(column, CLOCK)
        if parts.null_count:
            parts = pc.extract_regex(_with_clocks(column), CLOCK)
        hour, minute, second = (_integers(parts.field(at)) for at in ("hour", "minute", "second"))
        half = _each(parts.field("half"), lambda half: {"": -1, "am": 0, "pm": 12}[half.lower()])
        wrong = (hour > 23) | (minute > 59) | (second > 60) | ((half >= 0) & (hour > 12))
        if (wrong := wrong | parts.is_null().to_numpy(zero_copy_only=False)).any():
            raise bad_cell(column, int(wrong.argmax()), self.name, "a time")
        hour = np.where(half < 0, hour, hour % 12 + half)
        seconds = 3600 * hour + 60 * minute + second - _each(parts.field("zone"), _offset_seconds)
        fraction = pc.utf8_rpad(pc.utf8_slice_codeunits(parts.field("fraction"), 0, 9), 9, "0")
        ns = _each(parts.field("date"), self._date) + seconds * 10**9 + _integers(fraction)
        return Times(ns, pc.not_equal(parts.field("zone"), "").to_numpy(zero_copy_only=False))

    def _date(self, date: str) -> int:
        if (date in NO_DATE) == self.dated:
            has = "no" if self.dated else "a"
            raise ValueError(f"`{self.name}` has {has} date, unlike the other rows")
        if not self.dated:
            return 0
        days = {day: form for form in self.formats if (day := parsed(date, form))}
        if not days:
            advice = "; if it is one, set --time-format" * (len(self.formats) > 2)
            raise ValueError(f"`{self.name}` has {date[:40]!r}, which is not a date{advice}")
        if len(days) > 1:
            examples = " or ".join(f"'{form}'" for form in days.values())
            cause = f"{date!r} may have the day or the month first"
            raise ValueError(f"{cause}; set --time-format to {examples}")
        return _ns(*days)

    def _formatted(self, value: str) -> int:
        assert self.whole_format
        if not (moment := parsed(value.strip(), self.whole_format)):
            raise ValueError(f"`{self.name}` is {value[:40]!r}, which does not fit --time-format")
        return _ns(moment.replace(1970) if moment.year == NO_YEAR else moment)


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
    return len(value) >= 6 and any(parsed(value, form) for form in _FORMATS)


def day_of(name: str) -> datetime | None:
    """The midnight, in UTC, of the date in a file's or a folder's name."""
    match = DATE_IN_NAME.search(name)
    day = parsed("".join(match.groups()), "%Y%m%d") if match else None
    return day.replace(tzinfo=UTC) if day else None


def _with_clocks(column: pa.Array) -> pa.Array:
    """Spells out a time that is all digits, and the midnight of a date that stands alone."""
    column = pc.replace_substring_regex(column, COMPACT, r"\1 \2:\3:\4.\50\6")
    return pc.replace_substring_regex(column, r"^([^:]{6,})$", r"\1 0:00")


@lru_cache(4096)
def parsed(value: str, time_format: str) -> datetime | None:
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
