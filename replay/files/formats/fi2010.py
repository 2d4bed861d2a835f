"""FI-2010: 149 values an event, stock after stock, in files that overlap and have no times."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import filterfalse
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.files.containers.cells import BadCell, numbers
from replay.files.containers.delimited import Delimited
from replay.files.containers.table import TableFile
from replay.files.file import BOM, MAX_LINE_BYTES, File
from replay.files.inference.wide import column_values
from replay.files.merge import RowSource
from replay.files.read_state import Reading
from replay.market.books import Books
from replay.market.epochs import datetime_ns

SYMBOLS = ("stock1", "stock2", "stock3", "stock4", "stock5")
_DATES = (1, 2, 3, 4, 7, 8, 9, 10, 11, 14)  # of June 2010
# The events of each day and stock in the NoAuction files, in which nothing marks a boundary.
EVENTS = np.array(
    [
        [3454, 6318, 4922, 10719, 14099],
        [5079, 6122, 5965, 6712, 14519],
        [3903, 5411, 4027, 5186, 10008],
        [2806, 6992, 5342, 10819, 11064],
        [3030, 6728, 5946, 6378, 12703],
        [2263, 6243, 5607, 7007, 18032],
        [2801, 7060, 6740, 7854, 12891],
        [2647, 8662, 8591, 13229, 22349],
        [1873, 9271, 10036, 12880, 18112],
        [1888, 5128, 5722, 5821, 13378],
    ]
)
_FOLDS = [range(last) for last in range(1, 10)] + [range(day, day + 1) for day in range(1, 10)]
_SESSION_NS = 27_000 * 10**9  # 07:30 to 15:00 UTC
_VALUES = 149
_KEPT = (*range(40), *range(144, _VALUES))  # the book and the labels
_NORMALISED = "its values are normalised, not prices; the DecPre files have the prices"
_SCALINGS = ("decpre", "zscore", "minmax")
_NAME = re.compile(
    r"(train|test)_dst_(noauction|auction)_(decpre|zscore|minmax)_cf_([1-9])(?!\d)", re.I
)
_CSV_NAME = re.compile(r"fi-?2010_(train|test)", re.I)
_MATRIX = re.compile(rb"(\xef\xbb\xbf)?\s*(-?\d\.\d+e[+-]\d\d+[ \t]+){150}")
_CSV_HEADER = re.compile(rb"[^\n]{0,16}?0([,;\t])1\1(\d+\1){146}148\r?\n")


@dataclass(frozen=True)
class _Fold:
    file: File
    days: range | None  # from 0; None where the name does not tell
    variant: tuple[bool, int]  # with auctions or not, and the scaling: the least is the best


def recognises(file: File, head: bytes) -> bool:
    named = _NAME.search(file.stem) and re.match(rb"(\xef\xbb\xbf)?\s*-?\d", head)
    return bool(named or _MATRIX.match(head) or _CSV_HEADER.match(head))


def streams(files: Sequence[File], reading: Reading) -> list[RowSource]:
    """One stream, which has each day once, from the best variant that is given."""
    folds = [_fold(file) for file in files]
    best = min(fold.variant for fold in folds)
    chosen: list[_Fold] = []
    taken: set[int] = set()
    # The longest first, as each file has its own scale.
    for fold in sorted(folds, key=lambda fold: -len(fold.days or ())):
        if fold.variant != best:
            reading.note(fold.file, "passed over, with its like, for a better variant of FI-2010")
        elif fold.days is None or set(fold.days) - taken:
            chosen.append(fold)
            taken.update(fold.days or ())
    chosen.sort(key=lambda fold: (fold.days or range(0)).start)
    return [RowSource(str(chosen[0].file), partial(_read, chosen, reading))]


def _fold(file: File) -> _Fold:
    if match := _NAME.search(file.stem):
        kind, auction, scaling, last = map(str.lower, match.groups())
    elif match := _CSV_NAME.search(file.stem):
        return _Fold(file, _days(match[1].lower(), 9), (False, _SCALINGS.index("zscore")))
    else:
        return _Fold(file, None, (False, len(_SCALINGS)))
    return _Fold(file, _days(kind, int(last)), (auction == "auction", _SCALINGS.index(scaling)))


def _days(kind: str, fold: int) -> range:
    """Fold k trains on the first k days, and tests on the next."""
    return range(fold) if kind == "train" else range(fold, fold + 1)


def _read(folds: Sequence[_Fold], reading: Reading) -> Iterator[Books]:
    done: set[int] = set()
    for fold in folds:
        # A day's events lie all over the file, so it is held whole: 130 MB for the largest.
        is_csv = _CSV_HEADER.match(fold.file.head())
        values = _csv_values(fold.file, reading) if is_csv else _matrix_values(fold.file)
        priced = _is_priced(values[:1000])
        if not priced:
            reading.note(fold.file, _NORMALISED)
        days, counts = _layout(fold, values, priced, reading)
        parts = np.split(values, counts.T.cumsum()[:-1])  # stock after stock, and day after day
        for number, day in enumerate(days):
            if day not in done:
                done.add(day)
                yield _day(fold.file, day, parts[number :: len(days)], priced)


def _matrix_values(file: File) -> NDArray[np.float64]:
    """(events, 45) the book and the labels, from a file with a line for each of the 149 values."""
    values = np.empty((len(_KEPT), 0))
    number = 0
    for number, line in enumerate(_lines(file), 1):
        if number > _VALUES:
            raise file.error(f"FI-2010 has {_VALUES} lines, and this has more")
        if number - 1 not in _KEPT:
            continue
        text = pa.array([line.removeprefix(BOM).strip()]).view(pa.string())
        words = pc.ascii_split_whitespace(text).values
        if number == 1:
            values = np.empty((len(_KEPT), len(words)))
        if len(words) != values.shape[1]:
            cause = f"it has {len(words)} values, and line 1 has {values.shape[1]}: is it cut off?"
            raise file.error(cause, f"line {number}")
        try:
            values[_KEPT.index(number - 1)] = numbers(words, "").to_numpy(zero_copy_only=False)
        except BadCell as bad:
            raise file.error(bad.cause, f"line {number}, value {bad.row + 1}") from None
    if number < _VALUES:
        raise file.error(f"it is cut off: FI-2010 has {_VALUES} lines", f"line {number}")
    return values.T


def _lines(file: File) -> Iterator[bytes]:
    with file.open() as stream:
        buffered = io.BufferedReader(cast(io.RawIOBase, stream), 2**20)
        yield from filterfalse(bytes.isspace, iter(partial(buffered.readline, MAX_LINE_BYTES), b""))


def _csv_values(file: File, reading: Reading) -> NDArray[np.float64]:
    names = [str(number) for number in _KEPT]
    table = TableFile(Delimited.sniff(file, reading), reading)
    return np.concatenate(list(table.read(partial(column_values, names=names), names, names)))


def _is_priced(values: NDArray[np.float64]) -> bool:
    """Only DecPre keeps the asks above the bids, and in whole cents."""
    cents = values[:, 0:40:2] * 1e4
    return bool(
        np.all(np.abs(cents - cents.round()) < 1e-3) and np.all(cents[:, 0::2] > cents[:, 1::2])
    )


def _layout(
    fold: _Fold, values: NDArray[np.float64], priced: bool, reading: Reading
) -> tuple[range, NDArray[np.int64]]:
    """The file's days, and its (days, stocks) counts of events.

    The counts of the NoAuction files are known. Any other file must be of one day, and is split
    where the price jumps by a euro, which it does only from one stock to the next.
    """
    for days in _FOLDS if fold.days is None else [fold.days]:
        if EVENTS[days].sum() == len(values):
            return days, EVENTS[days]
    days = fold.days or range(1)
    if len(days) > 1 or len(values) > 2 * EVENTS.sum(axis=1).max():
        raise fold.file.error(
            f"its {len(values)} events are not those of a whole NoAuction file, so its days "
            "cannot be told apart; give the NoAuction files, or files of one day each"
        )
    euro = 0.01 if priced else 0.1
    cuts = np.flatnonzero(np.abs(np.diff(values[:, 0])) > euro) + 1
    if len(cuts) >= len(SYMBOLS):
        cause = f"its price jumps {len(cuts)} times, so its five stocks cannot be told apart"
        raise fold.file.error(cause)
    taken = f"taken as day {days[0] + 1} of {len(cuts) + 1} stocks, split where the price jumps"
    reading.note(fold.file, f"no whole NoAuction file; {taken}")
    return days, np.diff([0, *cuts, len(values)])[None]


def _day(file: File, day: int, stocks: Sequence[NDArray[np.float64]], priced: bool) -> Books:
    """A day's books, from each stock's (events, 45) values."""
    opening = datetime_ns(datetime(2010, 6, _DATES[day], 7, 30, tzinfo=UTC))
    counts = list(map(len, stocks))
    ts_ns = opening + np.concatenate([np.arange(n) * (_SESSION_NS // n) for n in counts])
    order = np.argsort(ts_ns, kind="stable")
    rows = np.concatenate(stocks)
    levels = np.ascontiguousarray(rows[order, :40])
    labels = rows[order, 40:]
    if not np.isin(labels, (1, 2, 3)).all():
        raise file.error("a label is not 1, 2 or 3", "values 145 to 149")
    if priced:  # cents / 1e4 and shares / 1e5
        levels *= np.tile([1e4, 1e5], 20)
        np.rint(levels, out=levels)
        levels /= np.tile([100.0, 1.0], 20)
    symbol_id = np.repeat(np.arange(len(counts), dtype=np.int32), counts)[order]
    published = (3 - labels).astype(np.int8, order="C")
    return Books(SYMBOLS, symbol_id, ts_ns[order], levels, published, priced=priced)
