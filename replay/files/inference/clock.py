"""Which columns of a table tell the time, and what time they tell."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import (
    BadCell,
    FileTable,
    blank,
    first_failure,
    first_true,
    is_text,
    located,
    text,
)
from replay.files.file import File
from replay.files.inference.columns import leaf, letters, named_columns, rank_among
from replay.files.inference.dates import (
    CLOCK,
    COMPACT,
    NO_DATE,
    Times,
    WrittenTimes,
    day_of,
    is_date,
)
from replay.files.inference.time_columns import elapsed, serial, since_epoch, typed, written
from replay.files.options import ReadOptions
from replay.market.epochs import datetime_ns, epoch_ns
from replay.market.hours import DAY_NS

_SOURCE = "(event|exch|exchange|origin|action|source|server|venue|transact|transaction)"
_RECEIPT = r".*(local|recv|receive|receipt|arriv|capture|system|insert|ingest|record|creat|sent).*"
_TIMELY = r".*(time|date|stamp|epoch|unix|second|day).*|ts.*|.*(ts|ms|us|ns)|t|e|dt"
# The names of time columns, the best first. Databento orders its records by `ts_recv`.
_RANKS = (
    "tsrecv",
    f"(ts|time|timestamp){_SOURCE}|{_SOURCE}(time|timestamp|ts|date|day|datetime)(ms|us|ns)?|e",
    "ts|timestamp|datetime|time",
    f"(?!{_RECEIPT})({_TIMELY})",
    _TIMELY,
    r"(?!.*(seq|sequence|nonce|no|num|checksum|volume|qty|size|amount|turnover)$).*",
)
_OWN_TIME, _PLAIN_TIME, _ANY_NAME = 1, 2, len(_RANKS) - 1
_NOT_NOW = re.compile(r"expir|matur|settle|funding|listing|delivery|delta|latency|id$")
_MILLISECONDS = re.compile(r"(update)?(milli(sec(ond)?)?s?|msec|ms)")
_TRADING_DAY = re.compile(r"trad(e|ing)da(y|te)|actionday")
_PLAUSIBLE_NS = range(631_152_000 * 10**9, 4_102_444_800 * 10**9)  # 1990 to 2100
_HOUR_NS = 3600 * 10**9
_NIGHT_END_NS, _NIGHT_START_NS = 6 * _HOUR_NS, 18 * _HOUR_NS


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
    # Whether a night session bears the date of the next trading day, as on China's exchanges.
    nights_are_ahead: bool = False

    @property
    def columns(self) -> list[str]:
        return [part.name for part in self.parts]

    def __str__(self) -> str:
        day = f" on {self.day:%Y-%m-%d}" if self.day else ""
        nights = " (a night starts on the weekday before)" if self.nights_are_ahead else ""
        return " and ".join(f"`{name}`" for name in self.columns) + day + nights

    def __call__(self, table: pa.Table) -> NDArray[np.int64]:
        ns, zoned = self.as_written(table)
        if self.nights_are_ahead:
            ns = _with_nights_before(ns)
        if self.zone == "UTC" or np.all(zoned):
            return ns
        return np.where(zoned, ns, self._from_wall_clock(np.where(zoned, 0, ns)))

    def as_written(self, table: pa.Table) -> Times:
        ns = np.full(table.num_rows, datetime_ns(self.day) if self.day else 0)
        zoned: Any = False
        for part in self.parts if table.num_rows else ():
            column = table[part.name].combine_chunks()
            if column.null_count:
                raise BadCell(first_true(column.is_null()), f"`{part.name}` is empty")
            times = part.read(column)
            ns += times.ns
            zoned = zoned | times.zoned
        return Times(ns, zoned)

    def _from_wall_clock(self, ns: NDArray[np.int64]) -> Any:
        wall = pa.array(ns, pa.timestamp("ns"))
        place = partial(pc.assume_timezone, timezone=self.zone)
        try:
            return place(wall).view(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            raise BadCell(
                first_failure(wall, place),
                f"this time comes twice or never in {self.zone}, as the clocks change; "
                "write it with its offset",
            ) from None


def find_clock(
    table: FileTable, sample: pa.Table, candidates: Sequence[str], options: ReadOptions
) -> Clock:
    """The clock that the options name, or else the best that the candidate columns make."""
    file = table.file
    if options.time_column:
        names = named_columns(options.time_column, sample, file, "--time-column")
        parts = [_part(name, sample[name], options) or _unreadable(name, options) for name in names]
    else:
        ranks = {name: _rank(name, sample[name]) for name in candidates}
        ranked = sorted((name for name in candidates if ranks[name] >= 0), key=ranks.__getitem__)
        found = [
            (ranks[name], part) for name in ranked if (part := _part(name, sample[name], options))
        ]
        parts = _choose(found, sample, file, options)
    kinds = {part.kind for part in parts}
    dated = len(parts) > 1 or bool(options.date)
    parts = [_counted(part, sample, file, options, dated) for part in parts]
    clock = Clock(parts, options.timezone)
    if kinds & {_Kind.MOMENT, _Kind.DATE}:
        return replace(clock, nights_are_ahead=_are_nights_ahead(clock, table))
    day = _given_day(file, options)
    if day is None and kinds != {_Kind.NUMBER}:
        cause = f"`{parts[0].name}` has times of day, and nothing gives their date; set --date"
        raise file.error(cause)
    return replace(clock, day=day)


def names_a_period(name: str) -> bool:
    """Whether a heading is that of a stretch of time, and not of a contract's date."""
    word = letters(name)
    is_timely = re.search("time|date|day|stamp|bucket|session|hour|minute|second", word)
    return bool(is_timely and not re.search("expir|matur|settle|deliver|contract", word))


def _rank(name: str, column: pa.ChunkedArray) -> float:
    """The lower the likelier, or -1 for a column that cannot be the time."""
    word = letters(leaf(name))
    if _NOT_NOW.search(word):
        return -1
    rank = rank_among(word, _RANKS)
    if rank == _OWN_TIME and not pa.types.is_nested(column.type):
        values = text(column)
        # An exchange's time that is not always given, or the start of a match that is bet on.
        is_fixed = "event" in word and len(values) > 1 and len(values.unique()) == 1
        if values.null_count or "0" in values.unique().to_pylist() or is_fixed:
            return _PLAIN_TIME + 0.5
    return rank


def _choose(
    found: list[tuple[float, _Part]], sample: pa.Table, file: File, options: ReadOptions
) -> list[_Part]:
    timely = [part for rank, part in found if rank < _ANY_NAME]
    if all(part.kind is _Kind.NUMBER for part in timely):
        # Only now does a column count whose name tells nothing.
        timely = [part for _, part in found if part.kind is not _Kind.NUMBER] + timely
    moment, date, time_of_day, number = (
        next((part for part in timely if part.kind is kind), None) for kind in _Kind
    )
    if moment and time_of_day and not date and _is_always_midnight(moment, sample):
        date = moment
        moment = None
    if moment and not (date and time_of_day and timely.index(time_of_day) < timely.index(moment)):
        return [moment]
    dates = [date] if date else []
    if time_of_day:
        finer = [
            _Part(part.name, _Kind.TIME_OF_DAY, partial(elapsed, part.name, "ms"))
            for _, part in found
            if _MILLISECONDS.fullmatch(letters(part.name))
        ]
        return [*dates, time_of_day, *finer[:1]]
    if number:
        return [*dates, number]
    for name in sample.column_names:
        is_named = rank_among(letters(name), _RANKS) in (_OWN_TIME, _PLAIN_TIME)
        if is_named and (not date or name != date.name):
            return [_unreadable(name, options)]
    if date:
        cause = f"`{date.name}` has dates, and no column has the time of day; set --time-column"
        raise file.error(cause)
    raise file.error("no column holds the time; set --time-column")


def _is_always_midnight(part: _Part, sample: pa.Table) -> bool:
    column = sample[part.name]
    given = sample.filter((text(column) if is_text(column.type) else column).is_valid())
    return not (Clock([part], "UTC")(given) % DAY_NS).any()


def _unreadable(name: str, options: ReadOptions) -> _Part:
    """A part whose reading will name the row and the value that is no time."""
    return _Part(name, _Kind.MOMENT, partial(written, WrittenTimes(name, options.time_format)))


def _part(name: str, column: pa.ChunkedArray, options: ReadOptions) -> _Part | None:
    """How a column tells the time or a part of it, if it does."""
    kind = column.type
    if pa.types.is_timestamp(kind):
        return _Part(name, _Kind.MOMENT, typed)
    if pa.types.is_temporal(kind):
        return _Part(name, _Kind.DATE if pa.types.is_date(kind) else _Kind.TIME_OF_DAY, typed)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if not (is_text(kind) or is_number) or not len(values := text(column).drop_null()):
        return None
    typical = values.sort()[len(values) // 2].as_py()  # the first may be wild
    return _written_part(name, typical, options) or _counted_part(name, typical, options)


def _written_part(name: str, value: str, options: ReadOptions) -> _Part | None:
    time_format = options.time_format

    def part(kind: _Kind, time_format: str | None = time_format, dated: bool = True) -> _Part:
        return _Part(name, kind, partial(written, WrittenTimes(name, time_format, dated)))

    if clock := re.match(CLOCK, value):
        has_date = (clock["date"] or "") not in NO_DATE
        return part(_Kind.MOMENT if has_date else _Kind.TIME_OF_DAY, dated=has_date)
    dated = not re.fullmatch(r"(?!(19|20)\d{6}$)\d+", value) and is_date(value)
    if dated and re.search("date|day", letters(name)):
        return part(_Kind.DATE, time_format if "%d" in (time_format or "") else None)
    if time_format and (kind := _formatted_kind(value, time_format)):
        return part(kind)
    if dated:
        return part(_Kind.DATE)
    # As an epoch time, a number that opens with 20 would be after 2030.
    if re.match(COMPACT, value) and value.startswith("20") and not options.time_unit:
        return part(_Kind.MOMENT)
    return None


def _counted_part(name: str, value: str, options: ReadOptions) -> _Part | None:
    if not re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d\d?)?", value):
        return None
    if options.time_unit == "excel":
        return _Part(name, _Kind.MOMENT, partial(serial, name))
    ts_ns = int(epoch_ns(np.array([float(value)]), options.time_unit)[0])
    kind = _Kind.MOMENT if ts_ns in _PLAUSIBLE_NS else _Kind.NUMBER
    return _Part(name, kind, partial(since_epoch, name, options.time_unit))


def _formatted_kind(value: str, time_format: str) -> _Kind | None:
    try:
        if datetime.strptime(value, time_format).year == 1900:
            return _Kind.TIME_OF_DAY
    except (ValueError, re.error):
        return None
    return _Kind.MOMENT if re.search("%[HI]", time_format) else _Kind.DATE


def _counted(part: _Part, sample: pa.Table, file: File, options: ReadOptions, dated: bool) -> _Part:
    """A bare number as the time after midnight, in the unit that the options must give."""
    if part.kind is not _Kind.NUMBER:
        return part
    if not options.time_unit:
        value = text(sample[part.name]).drop_null()[0].as_py()
        start = "midnight" if dated else "midnight of --date, or excel"
        raise file.error(
            f"`{part.name}` is {value}, which is no time since 1970; set --time-unit (s, ms, us or "
            f"ns after {start}), --time-format (such as %H%M%S%f) or --time-column"
        )
    return _Part(part.name, _Kind.TIME_OF_DAY, partial(elapsed, part.name, options.time_unit))


def _given_day(file: File, options: ReadOptions) -> datetime | None:
    if options.date:
        return datetime.fromisoformat(options.date).replace(tzinfo=UTC)
    return next(filter(None, map(day_of, reversed(file.location.parts[-3:]))), None)


def _are_nights_ahead(clock: Clock, table: FileTable) -> bool:
    """Whether an evening is followed by a morning of the same trading day, and not of the next."""
    word = letters(clock.columns[0])
    if len(clock.parts) < 2 or not _TRADING_DAY.fullmatch(word):
        return False
    times = np.empty(0, np.int64)
    for whole in table.chunks(clock.columns):
        chunk = whole.filtered(~blank(whole.table[clock.columns[0]]))
        with located(table.file, chunk):
            times = np.append(times[-1:], clock.as_written(chunk.table).ns)
        day, hour_ns = np.divmod(times, DAY_NS)
        is_evening = hour_ns >= _NIGHT_START_NS
        is_morning = hour_ns < _NIGHT_START_NS - 2 * _HOUR_NS
        if len(mornings := np.flatnonzero(is_evening[:-1] & is_morning[1:])):
            return bool(day[mornings[0]] == day[mornings[0] + 1])
    # With no morning to tell, CTP's own columns go by CTP's rule.
    return word == "tradingday" and len(clock.parts) == 3


def _with_nights_before(ns: NDArray[np.int64]) -> NDArray[np.int64]:
    """No night session comes before a holiday, so each starts on the weekday before its date."""
    day, hour_ns = np.divmod(ns, DAY_NS)
    eve = np.busday_offset(day.astype("M8[D]"), -1, roll="forward").astype(np.int64)
    day = np.select([hour_ns >= _NIGHT_START_NS, hour_ns < _NIGHT_END_NS], [eve, eve + 1], day)
    return np.asarray(day * DAY_NS + hour_ns)
