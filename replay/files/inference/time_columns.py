"""Columns of typed, counted or written times, as nanoseconds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, bad_cell, cast, is_text, numbers, text
from replay.files.inference.dates import Times, WrittenTimes
from replay.market.epochs import epoch_ns


def typed(column: pa.Array) -> Times:
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    counts = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64()).to_numpy()
    return Times(
        epoch_ns(counts.astype(np.int64, copy=False), column.type.unit),
        getattr(column.type, "tz", None) is not None,
    )


def written(read: WrittenTimes, column: pa.Array) -> Times:
    return read(column.cast(pa.string()))


def serial(name: str, column: pa.Array) -> Times:
    """A spreadsheet counts days from the end of 1899, to about a millisecond."""
    milliseconds = pc.round(pc.multiply(pc.subtract(numbers(column, name), 25_569), 86_400_000))
    return Times(_from_floats(name, "ms", milliseconds), False)


def elapsed(name: str, unit: str, column: pa.Array) -> Times:
    return Times(since_epoch(name, unit, column).ns, False)


def since_epoch(name: str, unit: str | None, column: pa.Array) -> Times:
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
        cause = "a spreadsheet has rounded the times away; export them in full"
        raise BadCell(0, f"`{name}` is {column[0]}: {cause}")
    parts = pc.extract_regex(
        column, r"^(?P<whole>\d{1,18}|[1-8]\d{18})(?:\.(?P<fraction>\d{0,9})\d*)?$"
    )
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
