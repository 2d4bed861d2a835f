"""Which columns of a table tell the time, and what time they tell."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, bad_cell, blank, first_failure, text
from replay.files.containers.table import TableFile
from replay.files.inference.columns import leaf, letters, listed, named_columns, rank_among
from replay.files.inference.dates import day_of
from replay.files.inference.time_columns import Kind, TimeColumn, time_column
from replay.files.options import ReadOptions
from replay.market.epochs import datetime_ns
from replay.market.hours import DAY_NS

_SOURCE = "(event|exch|exchange|origin|action|source|server|venue|transact|transaction)"
_RECEIPT = r".*(local|recv|receive|receipt|arriv|capture|system|insert|ingest|record|creat|sent).*"
_RECEIVED = re.compile(r"local|recv|receiv|receipt|arriv")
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
_HOUR_NS = 3600 * 10**9
_NIGHT_END_NS, _NIGHT_START_NS = 6 * _HOUR_NS, 18 * _HOUR_NS


@dataclass(frozen=True)
class Clock:
    """The time of a row is the sum of these parts, such as a date and a time of day."""

    parts: Sequence[TimeColumn]
    zone: str = "UTC"
    day: datetime | None = None
    # Whether a night session bears the date of the next trading day, as on China's exchanges.
    nights_are_ahead: bool = False

    @property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    def __str__(self) -> str:
        day = f" on {self.day:%Y-%m-%d}" if self.day else ""
        nights = " (a night starts on the weekday before)" if self.nights_are_ahead else ""
        return listed(self.names) + day + nights

    def __call__(self, table: pa.Table) -> NDArray[np.int64]:
        ns = np.full(table.num_rows, datetime_ns(self.day) if self.day else 0)
        zoned: Any = self.zone == "UTC"
        for part in self.parts:
            times = part.read(table)
            ns += times.ns
            zoned = zoned | times.zoned
        if self.nights_are_ahead:
            ns = _with_nights_before(ns)
        if np.all(zoned):
            return ns
        wall = pa.array(np.where(zoned, 0, ns), pa.timestamp("ns"))
        place = partial(pc.assume_timezone, timezone=self.zone)
        try:
            return np.where(zoned, ns, place(wall).view(pa.int64()).to_numpy())
        except pa.ArrowInvalid:
            cause = f"this time comes twice or never in {self.zone}, as the clocks change"
            raise BadCell(first_failure(wall, place), f"{cause}; write its offset") from None


def find_clock(table: TableFile, candidates: Sequence[str], options: ReadOptions) -> Clock:
    """The clock that the options name, or else the best that the candidate columns make."""
    sample = table.sample
    if options.time_column:
        names = named_columns(options.time_column, sample, table.file, "--time-column")
        parts = [_named_part(name, sample, options) for name in names]
    else:
        parts = _best_parts(table, candidates, options)
    kinds = {part.kind for part in parts}
    if (number := next((p for p in parts if p.kind is Kind.NUMBER), None)) and not number.unit:
        value = text(sample[number.name]).drop_null()[0].as_py()
        start = "midnight" if len(parts) > 1 or options.date else "midnight of --date, or excel"
        raise table.file.error(
            f"`{number.name}` is {value}, which is no time since 1970; set --time-unit (s, ms, us "
            f"or ns after {start}) or --time-format (such as %H%M%S%f)"
        )
    if kinds & {Kind.MOMENT, Kind.DATE}:
        return Clock(parts, options.timezone, None, _are_nights_ahead(Clock(parts), table))
    places = [options.date or "", *reversed(table.file.location.parts[-3:])]
    day = next(filter(None, map(day_of, places)), None)
    if day is None and kinds != {Kind.NUMBER}:
        cause = f"`{parts[0].name}` has times of day, and nothing gives their date; set --date"
        raise table.file.error(cause)
    return Clock(parts, options.timezone, day)


def receipt_lags(sample: pa.Table, clock: Clock, options: ReadOptions) -> list[int]:
    """Each row's time of receipt less its own time in ns, if the table has both."""
    for name in filter(is_receipt, sample.column_names):
        part = time_column(name, sample[name], options)
        if part and part.kind is Kind.MOMENT and name not in clock.names:
            with suppress(BadCell):  # a column that is not read may hold anything
                return list(map(int, Clock([part], clock.zone)(sample) - clock(sample)))
    return []


def is_receipt(name: str) -> bool:
    return bool(_RECEIVED.search(letters(leaf(name)))) and is_timely(name)


def is_timely(name: str) -> bool:
    return 0 <= rank_among(letters(leaf(name)), _RANKS) < _ANY_NAME


def names_a_period(name: str) -> bool:
    """Whether a heading names a period of the recording, such as `session`, and no expiry."""
    word = letters(name)
    is_timely = re.search("time|date|day|stamp|bucket|session|hour|minute|second", word)
    return bool(is_timely and not re.search("expir|matur|settle|deliver|contract", word))


def _rank(name: str, column: pa.ChunkedArray) -> float:
    """How likely a column is to be the time: 0 is likeliest, and -1 means that it cannot be."""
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


def _best_parts(table: TableFile, names: Sequence[str], options: ReadOptions) -> list[TimeColumn]:
    """The likeliest columns that give a whole time, alone or as a date and a time of day."""
    sample = table.sample
    ranks = {name: _rank(name, sample[name]) for name in names}
    ranked = sorted(names, key=ranks.__getitem__)
    found = [part for name in ranked if (part := time_column(name, sample[name], options))]
    timely = [part for part in found if 0 <= ranks[part.name] < _ANY_NAME]
    if all(part.kind is Kind.NUMBER for part in timely):
        # Only now does a column count whose name tells nothing.
        timely += [part for part in found if part.kind is not Kind.NUMBER and ranks[part.name] >= 0]
    moment, date, time_of_day, number = (
        next((part for part in timely if part.kind is kind), None) for kind in Kind
    )
    if moment and time_of_day and not date:
        given = sample.filter(~blank(sample[moment.name]))
        if not (moment.read(given).ns % DAY_NS).any():  # it is always midnight
            date, moment = moment, None
    if moment and not (date and time_of_day and timely.index(time_of_day) < timely.index(moment)):
        return [moment]
    dates = [date] if date else []
    if time_of_day:
        finer = [part.name for part in found if _MILLISECONDS.fullmatch(letters(part.name))]
        return [
            *dates,
            time_of_day,
            *(TimeColumn(name, Kind.TIME_OF_DAY, "ms") for name in finer[:1]),
        ]
    if number:
        return [*dates, number]
    for name in names:
        if _OWN_TIME <= ranks[name] < _PLAIN_TIME + 1 and not (date and name == date.name):
            return [_named_part(name, sample, options)]
    if date:
        cause = f"`{date.name}` has dates, and no column has the time of day"
        raise table.file.error(f"{cause}; if a day has one book, set --time-column {date.name}")
    rivals = [part.name for part in found if part.kind is Kind.MOMENT]
    advice = f"; if {listed(rivals[:1])} does, set --time-column" if rivals else ""
    raise table.file.error(f"no column holds the time{advice}")


def _named_part(name: str, sample: pa.Table, options: ReadOptions) -> TimeColumn:
    """The reader of a column that must hold the time, or an error that shows its first cell."""
    if part := time_column(name, sample[name], options):
        return part
    advice = "; if it is one, set --time-format" * (not blank(sample[name])[0])
    raise bad_cell(sample[name], 0, name, f"a time{advice}")


def _are_nights_ahead(clock: Clock, table: TableFile) -> bool:
    """Whether the table dates a night session by the next trading day, as China's futures do.

    It does if an evening is followed by a morning with the same date.
    """
    word = letters(clock.names[0])
    if len(clock.parts) < 2 or not _TRADING_DAY.fullmatch(word):
        return False
    times = np.empty(0, np.int64)
    for more in table.read(clock, clock.names):
        times = np.append(times[-1:], more)
        day, hour_ns = np.divmod(times, DAY_NS)
        is_evening = hour_ns >= _NIGHT_START_NS
        is_morning = hour_ns < _NIGHT_START_NS - 2 * _HOUR_NS
        if len(mornings := np.flatnonzero(is_evening[:-1] & is_morning[1:])):
            return bool(day[mornings[0]] == day[mornings[0] + 1])
    # With no morning to tell, CTP's own columns go by CTP's rule.
    return word == "tradingday" and len(clock.parts) == 3


def _with_nights_before(ns: NDArray[np.int64]) -> NDArray[np.int64]:
    """Move each night session to the weekday before its date. None is held before a holiday."""
    day, hour_ns = np.divmod(ns, DAY_NS)
    eve = np.busday_offset(day.astype("M8[D]"), -1, roll="forward").astype(np.int64)
    day = np.select([hour_ns >= _NIGHT_START_NS, hour_ns < _NIGHT_END_NS], [eve, eve + 1], day)
    return np.asarray(day * DAY_NS + hour_ns)
