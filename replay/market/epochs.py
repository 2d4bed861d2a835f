"""Times as nanoseconds since 1970. From 1973 to 2262 a number's magnitude tells its unit."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

NS_PER = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
EARLIEST_NS = 10**17
LATEST_NS = 9_214_646_400 * 10**9  # 2262-01-01, near the end of int64
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NUMBER = re.compile(r"[0-9]{1,19}(\.[0-9]{0,30})?")
_NANOSECONDS = re.compile(r"[.,][0-9]{6}([0-9]{1,3})")


def parse_time(value: float | str, zone: tzinfo = UTC) -> int:
    """An epoch time in s, ms, µs or ns, or an ISO 8601 time, as ns. Else raises ValueError."""
    if type(value) is int:
        ts_ns = value * _scale(value)
    elif isinstance(value, str) and not _NUMBER.fullmatch(value):
        ts_ns = _iso(value, zone)
    else:
        ts_ns = _epoch(Decimal(value) if isinstance(value, str) else value)
    if not EARLIEST_NS <= ts_ns <= LATEST_NS:
        raise ValueError("it is not between 1973 and 2262")
    return ts_ns


def datetime_ns(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND * 1000


def epoch_ns(numbers: NDArray[Any], unit: str | None = None) -> NDArray[np.int64]:
    """Finite int64 or float64 epoch times as ns. One beyond the range of int64 stays at its end."""
    scale = NS_PER[unit] if unit else _scales(numbers)
    limit = LATEST_NS // scale
    numbers = np.clip(numbers, -limit, limit)
    whole = numbers.astype(np.int64)
    ts_ns: NDArray[np.int64] = whole * scale
    if numbers.dtype.kind == "f":
        # A float64 holds an epoch time only to the microsecond.
        step = np.where(ts_ns < EARLIEST_NS, 1, 1000)
        ts_ns += np.rint((numbers - whole) * scale / step).astype(np.int64) * step
    return ts_ns


def _scale(number: Any) -> int:
    """The nanoseconds in the unit that an epoch time of this magnitude has."""
    if number >= 10**14:
        return 1 if number >= 10**17 else 10**3
    return 10**6 if number >= 10**11 else 10**9


def _scales(numbers: NDArray[Any]) -> Any:
    if len(numbers) and (scale := _scale(numbers.min())) == _scale(numbers.max()):
        return scale
    return np.array([_scale(number) for number in numbers.tolist()], np.int64)


def _epoch(number: float | Decimal) -> int:
    if not 0 <= number <= LATEST_NS:
        return 0
    scale = _scale(number)
    whole = int(number)
    if isinstance(number, float):
        return whole * scale + round((number - whole) * scale / 1000) * 1000
    return int(number * scale)


def _iso(text: str, zone: tzinfo) -> int:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("it is neither an epoch time nor an ISO 8601 time") from None
    finer = _NANOSECONDS.search(text)
    nanoseconds = int(finer[1].ljust(3, "0")) if finer else 0
    return datetime_ns(moment if moment.tzinfo else moment.replace(tzinfo=zone)) + nanoseconds
