"""One column of typed, counted or written times, as nanoseconds."""

import re
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, bad_cell, cast, is_text, numbers, text
from replay.files.inference import dates
from replay.files.inference.columns import letters
from replay.files.inference.dates import Times, WrittenTimes
from replay.files.options import ReadOptions
from replay.market.epochs import epoch_ns

_PLAUSIBLE_NS = range(631_152_000 * 10**9, 4_102_444_800 * 10**9)  # 1990 to 2100
_DIGITS = r"^(?P<whole>\d{1,18}|[1-8]\d{18})(?:\.(?P<fraction>\d{0,9})\d*)?$"
_EXCEL_DAYS = 25_569  # a spreadsheet counts days from the end of 1899, to about a millisecond


class Kind(Enum):
    MOMENT = auto()
    DATE = auto()
    TIME_OF_DAY = auto()
    NUMBER = auto()  # of an unknown unit, from an unknown start


@dataclass(frozen=True)
class TimeColumn:
    """A column that tells the time, or a part of it."""

    name: str
    kind: Kind
    unit: str | None = None  # of numbers; None where their magnitude tells it
    written: WrittenTimes | None = None

    def read(self, table: pa.Table) -> Times:
        column = table[self.name].combine_chunks()
        if column.null_count:
            raise BadCell(pc.index(column.is_null(), True).as_py(), f"`{self.name}` is empty")
        if self.written:
            return self.written(column.cast(pa.string()))
        if pa.types.is_temporal(column.type):
            column = column.cast("timestamp[ms]") if pa.types.is_date(column.type) else column
            counts = column.view(f"int{column.type.bit_width}").cast(pa.int64()).to_numpy()
            return Times(epoch_ns(counts, column.type.unit), bool(getattr(column.type, "tz", "")))
        if self.unit == "excel":
            days = pc.subtract(numbers(column, self.name), _EXCEL_DAYS)
            return Times(_from_floats(self.name, "ms", pc.round(pc.multiply(days, 864e5))), False)
        return Times(_counted(self.name, self.unit, column), self.kind is Kind.MOMENT)


def time_column(name: str, column: pa.ChunkedArray, options: ReadOptions) -> TimeColumn | None:
    """How a column tells the time or a part of it, if it does."""
    kind = column.type
    if pa.types.is_timestamp(kind):
        return TimeColumn(name, Kind.MOMENT)
    if pa.types.is_temporal(kind):
        return TimeColumn(name, Kind.DATE if pa.types.is_date(kind) else Kind.TIME_OF_DAY)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if not (is_text(kind) or is_number) or not len(values := text(column).drop_null()):
        return None
    typical = values.sort()[len(values) // 2].as_py()  # the first may be wild
    if written := _written_kind(name, typical, options):
        told, time_format = written
        reader = WrittenTimes.of(name, time_format, dated=told is not Kind.TIME_OF_DAY)
        return TimeColumn(name, told, written=reader.fitted_to(values))
    if not re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d\d?)?", typical):
        return None
    unit = options.time_unit
    is_moment = (
        unit == "excel" or int(epoch_ns(np.array([float(typical)]), unit)[0]) in _PLAUSIBLE_NS
    )
    return TimeColumn(name, Kind.MOMENT if is_moment else Kind.NUMBER, unit)


def _written_kind(name: str, value: str, options: ReadOptions) -> tuple[Kind, str | None] | None:
    """What a written time tells, and the user's format if that is meant for it."""
    given = options.time_format
    if clock := re.match(dates.CLOCK, value):
        return Kind.TIME_OF_DAY if (clock["date"] or "") in dates.NO_DATE else Kind.MOMENT, given
    is_date = not re.fullmatch(r"(?!(19|20)\d{6}$)\d+", value) and dates.is_date(value)
    if is_date and re.search("date|day", letters(name)):
        return Kind.DATE, given if "%d" in (given or "") else None
    if given and (moment := dates.parsed(value, given)):
        kind = Kind.MOMENT if re.search("%[HI]", given) else Kind.DATE
        return Kind.TIME_OF_DAY if moment.year == dates.NO_YEAR else kind, given
    if is_date:
        return Kind.DATE, given
    # As an epoch time, a number that opens with 20 would be after 2030.
    is_compact = re.match(dates.COMPACT, value) and value.startswith("20")
    return (Kind.MOMENT, given) if is_compact and not options.time_unit else None


def _counted(name: str, unit: str | None, column: pa.Array) -> NDArray[np.int64]:
    try:
        return epoch_ns(column.cast(pa.int64()).to_numpy(), unit)
    except pa.ArrowInvalid:
        if pa.types.is_floating(column.type):
            return _from_floats(name, unit, numbers(column, name))
        return _from_digits(name, unit, _plain_digits(text(column)))


def _plain_digits(column: pa.Array) -> pa.Array:
    grouped = pc.match_substring_regex(column, r"^\d{1,3}(\D\d{3}){3,}$")
    ungrouped = pc.replace_substring_regex(column, r"\D", "")
    return pc.if_else(grouped, ungrouped, pc.replace_substring(column, ",", "."))


def _from_digits(name: str, unit: str | None, column: pa.Array) -> NDArray[np.int64]:
    """Epoch times with decimals, read digit by digit since a float would lose the nanoseconds."""
    floats = cast(column, pa.float64(), name, "a time")
    rounded = pc.match_substring_regex(column, r"^\d(\.\d{1,5})?E\+\d\d$")
    if pc.all(rounded).as_py():
        cause = "a spreadsheet has rounded the times away; export them in full"
        raise BadCell(0, f"`{name}` is {column[0]}: {cause}")
    parts = pc.extract_regex(column, _DIGITS)
    if parts.null_count:
        return _from_floats(name, unit, floats)
    whole = parts.field("whole").cast(pa.int64()).to_numpy()
    billionths = pc.utf8_rpad(parts.field("fraction"), 9, "0").cast(pa.int64()).to_numpy()
    ts_ns = epoch_ns(whole, unit)
    unit_ns = (epoch_ns(whole + 1, unit) - ts_ns).clip(0, 10**9)
    return np.asarray(ts_ns + billionths * unit_ns // 10**9)


def _from_floats(name: str, unit: str | None, column: pa.Array) -> NDArray[np.int64]:
    values = column.to_numpy(zero_copy_only=False)
    if not np.isfinite(values).all():
        raise bad_cell(column, int(np.isfinite(values).argmin()), name, "a time")
    return epoch_ns(values, unit)
