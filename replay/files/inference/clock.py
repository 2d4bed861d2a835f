"""Which columns of a table tell the time, and what time they tell."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.formats.files import File
from replay.files.inference.cells import (
    BadCell,
    bad_cell,
    cast,
    first_failure,
    first_true,
    is_text,
    letters,
    numbers,
    text,
)
from replay.files.inference.columns import named_columns
from replay.files.inference.dates import CLOCK, COMPACT, NO_DATE, Times, WrittenTimes, is_date
from replay.files.options import ReadOptions
from replay.market.epochs import datetime_ns, epoch_ns

# The best first: the event's own time, then any time but that of its receipt. Databento orders by `ts_recv`.
_RECEIPT = r".*(local|recv|receive|receipt|arriv|capture|system|insert|ingest|record|creat|sent).*"
_TIMELY = r".*(time|date|stamp|epoch|unix|second|day).*|ts.*|.*(ts|ms|us|ns)|t|e|dt"
_RANKS = (
    r"tsrecv",
    r"ts|timestamp|datetime|time",
    r"(ts)?(event|exch|exchange|origin|action)(time|timestamp|ts|date|day)?(ms|us|ns)?|e",
    rf"(?!{_RECEIPT})({_TIMELY})",
    _TIMELY,
    r"(?!.*(id|seq|sequence|nonce|no|num|checksum|volume|qty|size|amount|turnover)$).*",
)
_NOT_NOW = re.compile(r"expir|matur|settle|funding|listing|delivery|delta|latency")
_MILLISECONDS = re.compile(r"(update)?(milli(sec(ond)?)?s?|msec|ms)")
_PLAUSIBLE_NS = (631_152_000 * 10**9, 4_102_444_800 * 10**9)  # 1990 to 2100
_DATE_IN_NAME = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(0[1-9]|1[0-2])[-_.]?([0-2]\d|3[01])(?!\d)"
)


class _Kind(Enum):
    MOMENT = auto()
    DATE = auto()
    TIME_OF_DAY = auto()
    NUMBER = auto()  # of an unknown unit, from an unknown start


@dataclass(frozen=True)
class _Part:
    name: str
    kind: _Kind
    read: Callable[[pa.Array], Times]


@dataclass(frozen=True)
class Clock:
    """The time of a row is the sum of these parts, such as a date and a time of day."""

    parts: Sequence[_Part]
    zone: str
    day: datetime | None = None

    @property
    def columns(self) -> list[str]:
        return [part.name for part in self.parts]

    def __str__(self) -> str:
        return " and ".join(f"`{name}`" for name in self.columns) + (
            f" on {self.day:%Y-%m-%d}" if self.day else ""
        )

    def __call__(self, table: pa.Table) -> NDArray[np.int64]:
        ns = np.full(table.num_rows, datetime_ns(self.day) if self.day else 0)
        zoned: Any = False
        for part in self.parts if table.num_rows else ():
            column = table[part.name].combine_chunks()
            if column.null_count:
                raise BadCell(first_true(column.is_null()), f"`{part.name}` is empty")
            times = part.read(column)
            ns += times.ns
            zoned = zoned | times.zoned
        return (
            ns
            if self.zone == "UTC" or np.all(zoned)
            else np.where(zoned, ns, self._from_wall_clock(ns, zoned))
        )

    def _from_wall_clock(self, ns: NDArray[np.int64], zoned: Any) -> Any:
        wall = pa.array(np.where(zoned, 0, ns), pa.timestamp("ns"))
        place = partial(pc.assume_timezone, timezone=self.zone)
        try:
            return place(wall).view(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            cause = f"this time comes twice or never in {self.zone}, as the clocks change; write it with its offset"
            raise BadCell(first_failure(wall, place), cause) from None


def find_clock(
    sample: pa.Table, candidates: Sequence[str], file: File, options: ReadOptions
) -> Clock:
    if options.time_column:
        names = named_columns(options.time_column, sample, file, "--time-column")
        parts = [_part(name, sample[name], options) or _unreadable(name, options) for name in names]
    else:
        ranked = sorted(
            (rank, i, name)
            for i, name in enumerate(candidates)
            if (rank := _rank(name)) is not None
        )
        found = [
            (rank, part) for rank, _, name in ranked if (part := _part(name, sample[name], options))
        ]
        parts = _choose(found, sample, file, options)
    kinds = {part.kind for part in parts}
    if _Kind.NUMBER in kinds:
        parts = [
            _counted(part, sample, file, options, dated=len(parts) > 1 or bool(options.date))
            for part in parts
        ]
    if kinds & {_Kind.MOMENT, _Kind.DATE} or (
        kinds == {_Kind.NUMBER} and not (options.date or _day_in_name(file))
    ):
        return Clock(parts, options.timezone)
    day = datetime.fromisoformat(options.date) if options.date else _day_in_name(file)
    if day is None:
        raise file.error(
            f"`{parts[0].name}` has times of day, and nothing gives their date; set --date"
        )
    return Clock(parts, options.timezone, day.replace(tzinfo=UTC))


def _rank(name: str) -> int | None:
    if _NOT_NOW.search(letters(name)):
        return None
    return next(
        (rank for rank, pattern in enumerate(_RANKS) if re.fullmatch(pattern, letters(name))), None
    )


def _choose(
    found: list[tuple[int, _Part]], sample: pa.Table, file: File, options: ReadOptions
) -> list[_Part]:
    timely = [part for rank, part in found if rank < len(_RANKS) - 1]
    if all(
        part.kind is _Kind.NUMBER for part in timely
    ):  # only then does a column count whose name tells nothing
        timely = [part for _, part in found if part.kind is not _Kind.NUMBER] + timely
    moment, date, time_of_day, number = (
        next((part for part in timely if part.kind is kind), None) for kind in _Kind
    )
    if (
        moment
        and time_of_day
        and not date
        and not (Clock([moment], "UTC")(_filled(sample, moment)) % (86_400 * 10**9)).any()
    ):
        moment, date = None, moment
    if moment and not (date and time_of_day and timely.index(time_of_day) < timely.index(moment)):
        return [moment]
    if time_of_day:
        finer = [
            _Part(part.name, _Kind.TIME_OF_DAY, partial(_elapsed, part.name, "ms"))
            for _, part in found
            if _MILLISECONDS.fullmatch(letters(part.name))
        ]
        return [*([date] if date else []), time_of_day, *finer[:1]]
    if number:
        return [*([date] if date else []), number]
    named = next((name for name in sample.column_names if (_rank(name) or 0) in (1, 2)), None)
    if named and (not date or named != date.name):
        return [_unreadable(named, options)]
    if date:
        raise file.error(
            f"`{date.name}` has dates, and no column has the time of day; set --time-column"
        )
    raise file.error("no column holds the time; set --time-column")


def _filled(sample: pa.Table, part: _Part) -> pa.Table:
    column = sample[part.name]
    return sample.filter((text(column) if is_text(column.type) else column).is_valid())


def _unreadable(name: str, options: ReadOptions) -> _Part:
    """Reading it will name the row and the value."""
    return _Part(name, _Kind.MOMENT, partial(_written, WrittenTimes(name, options.time_format)))


def _part(name: str, column: pa.ChunkedArray, options: ReadOptions) -> _Part | None:
    kind = column.type
    if pa.types.is_timestamp(kind):
        return _Part(name, _Kind.MOMENT, _typed)
    if pa.types.is_temporal(kind):
        return _Part(name, _Kind.DATE if pa.types.is_date(kind) else _Kind.TIME_OF_DAY, _typed)
    if not (is_text(kind) or _is_number(kind)) or not len(values := text(column).drop_null()):
        return None
    value = values.sort()[len(values) // 2].as_py()  # a typical one, as the first may be wild
    written = partial(_written, WrittenTimes(name, options.time_format))
    if clock := re.match(CLOCK, value):
        if (clock["date"] or "") in NO_DATE:
            return _Part(
                name,
                _Kind.TIME_OF_DAY,
                partial(_written, WrittenTimes(name, options.time_format, False)),
            )
        return _Part(name, _Kind.MOMENT, written)
    dated = is_date(value) and not (
        value.isdigit() and (len(value) != 8 or value[:2] not in ("19", "20"))
    )
    if dated and re.search("date|day", letters(name)):
        return _Part(
            name, _Kind.DATE, partial(_written, WrittenTimes(name, _if_dated(options.time_format)))
        )
    if options.time_format and (fit := _formatted_kind(value, options.time_format)):
        return _Part(name, fit, written)
    if dated:
        return _Part(name, _Kind.DATE, written)
    if (
        re.match(COMPACT, value) and value.startswith("20") and not options.time_unit
    ):  # as an epoch time, after 2030
        return _Part(name, _Kind.MOMENT, written)
    if not re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d\d?)?", value):
        return None
    if options.time_unit == "excel":
        return _Part(name, _Kind.MOMENT, partial(_serial, name))
    plausible = (
        _PLAUSIBLE_NS[0]
        <= epoch_ns(np.array([float(value)]), options.time_unit)[0]
        <= _PLAUSIBLE_NS[1]
    )
    return _Part(
        name, _Kind.MOMENT if plausible else _Kind.NUMBER, partial(_epoch, name, options.time_unit)
    )


def _if_dated(time_format: str | None) -> str | None:
    return time_format if time_format and "%d" in time_format else None


def _is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def _formatted_kind(value: str, time_format: str) -> _Kind | None:
    try:
        dated = datetime.strptime(value, time_format).year != 1900
    except (ValueError, re.error):
        return None
    return (
        _Kind.TIME_OF_DAY
        if not dated
        else _Kind.MOMENT
        if re.search("%[HI]", time_format)
        else _Kind.DATE
    )


def _counted(part: _Part, sample: pa.Table, file: File, options: ReadOptions, dated: bool) -> _Part:
    if part.kind is not _Kind.NUMBER:
        return part
    if not options.time_unit:
        value = text(sample[part.name]).drop_null()[0].as_py()
        raise file.error(
            f"`{part.name}` is {value}, which is no time since 1970; set --time-unit (s, ms, us or ns after midnight"
            f"{'' if dated else ' of --date, or excel'}), --time-format (such as %H%M%S%f) or --time-column"
        )
    return _Part(part.name, _Kind.TIME_OF_DAY, partial(_elapsed, part.name, options.time_unit))


def _day_in_name(file: File) -> datetime | None:
    for part in reversed(file.location.parts[-3:]):
        if (match := _DATE_IN_NAME.search(part)) and is_date("".join(match.groups())):
            return datetime(*map(int, match.groups()))  # type: ignore[arg-type]
    return None


def _typed(column: pa.Array) -> Times:
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    counts = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64()).to_numpy()
    return Times(
        epoch_ns(counts.astype(np.int64, copy=False), column.type.unit),
        getattr(column.type, "tz", None) is not None,
    )


def _written(read: WrittenTimes, column: pa.Array) -> Times:
    return read(column.cast(pa.string()))


def _serial(name: str, column: pa.Array) -> Times:
    """A spreadsheet counts days from the end of 1899, to about a millisecond."""
    milliseconds = pc.round(pc.multiply(pc.subtract(numbers(column, name), 25_569), 86_400_000))
    return Times(_from_floats(name, "ms", milliseconds), False)


def _elapsed(name: str, unit: str, column: pa.Array) -> Times:
    return Times(_epoch(name, unit, column).ns, False)


def _epoch(name: str, unit: str | None, column: pa.Array) -> Times:
    try:
        return Times(epoch_ns(column.cast(pa.int64()).to_numpy(), unit), True)
    except pa.ArrowInvalid:
        pass
    if is_text(column.type):
        return Times(_from_digits(name, unit, _plain_digits(text(column))), True)
    if pa.types.is_decimal(column.type):
        return Times(_from_digits(name, unit, column.cast(pa.string())), True)
    return Times(_from_floats(name, unit, numbers(column, name)), True)


def _plain_digits(column: pa.Array) -> pa.Array:
    grouped = pc.match_substring_regex(column, r"^\d{1,3}(\D\d{3}){3,}$")
    return pc.if_else(
        grouped,
        pc.replace_substring_regex(column, r"\D", ""),
        pc.replace_substring(column, ",", "."),
    )


def _from_digits(name: str, unit: str | None, column: pa.Array) -> NDArray[np.int64]:
    """Exact, where a float would lose the nanoseconds."""
    floats = cast(column, pa.float64(), name, "a time")
    rounded = pc.match_substring_regex(column, r"^\d(\.\d{1,5})?E\+\d\d$")
    if pc.all(rounded).as_py():
        raise BadCell(
            0,
            f"`{name}` is {column[0]}: a spreadsheet has rounded the times away; export them in full",
        )
    parts = pc.extract_regex(
        column, r"^(?P<whole>\d{1,18}|[1-8]\d{18})(?:\.(?P<fraction>\d{0,9})\d*)?$"
    )
    if parts.null_count:
        return _from_floats(name, unit, floats)
    whole = parts.field("whole").cast(pa.int64()).to_numpy()
    billionths = pc.utf8_rpad(parts.field("fraction"), 9, "0").cast(pa.int64()).to_numpy()
    ts_ns = epoch_ns(whole, unit)
    return ts_ns + billionths * (epoch_ns(whole + 1, unit) - ts_ns).clip(0, 10**9) // 10**9  # type: ignore[no-any-return]


def _from_floats(name: str, unit: str | None, column: pa.Array) -> NDArray[np.int64]:
    values = column.to_numpy(zero_copy_only=False)
    if not np.isfinite(values).all():
        raise bad_cell(column, int(np.isfinite(values).argmin()), name, "a time")
    return epoch_ns(values, unit)
