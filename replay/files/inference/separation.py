"""Whether a column, whatever its heading, tells different books apart.

One book changes little from row to row. So where a column's value changes, and the row is like
the last with the same value but unlike the one just before, the values name different books.
Values that come in blocks do so if each block goes over the same times again, or if the price
leaps between them. Prices that jump with no such column split nothing, as real markets jump too.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import SAMPLE_ROWS, distinct_words, is_plain
from replay.files.containers.table import TableFile
from replay.files.inference.clock import names_a_period
from replay.files.inference.columns import is_level_column, leaf, letters
from replay.files.inference.layout import Layout
from replay.files.series import previous_rows
from replay.market.books import ASK_PX, BID_PX, DEPTH, Books, concat
from replay.market.hours import DAY_NS

# Headings that name an instrument, so that it is enough if their values take turns.
_IDENTIFIER = re.compile(
    r"(instrument|security|asset|token|contract|stock|product|market|symbol|selection|runner)id"
    r"|(securit(y|ies)|instrument|issue|stock|product|contract)(code|name)"
    r"|(instrument)?token|outcome|isin|ticker|strike(price)?|expir(y|ation)(date)?"
)
# Headings that name a kind of instrument, so that it is enough if they have two values.
_KIND = re.compile(r"(market|inst|instrument|contract|product|security|option)type")
# Headings that may name a venue, so that it is enough if their rows have little in common.
_ORIGIN = re.compile(r"(src|source|feed|publisher|provider|broker|dealer|lp|book|market)(id|name)?")
# Words in the headings of what follows from a book or an event, and so may go with its price.
_DERIVED = re.compile(
    r"(spread|mid|imbalance|price|px|volume|qty|size|amount|turnover|count|ct|orders|depth|level"
    r"|label|target|return|signal|flag|seq|sequence|checksum|latency|side|action)s?"
)
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*(e.*)?")
_LEAST_LEAP = {False: 0.2, True: 0.02}  # of the price, by whether the heading names an instrument
_MAX_COLUMNS = 3
_MAX_VENUES = 16
_COMPARED_ROWS = 200


def separators_in(table: TableFile, layout: Layout) -> list[str]:
    """The spare columns that split a table's symbols into different books."""
    names = _candidates(table.sample, layout.spare)
    if not names:
        return []

    def rows_of(chunk: pa.Table) -> tuple[Books, pa.Table]:
        assert layout.shape.levels
        books = replace(layout.unnamed(chunk), levels=layout.shape.levels.books(chunk))
        return books, pa.table({name: chunk[name].cast(pa.string()) for name in names})

    # A file may hold one instrument after another, so look where a constant first changes too.
    parts = [rows_of(table.sample)]
    constants = constants_in(table.sample, names)
    change = partial(_first_change, constants)
    if constants and any(row >= 0 for row in table.read(change, list(constants), thinned=True)):

        def near_change(chunk: pa.Table) -> tuple[Books, pa.Table] | None:
            start = max((row := change(chunk)) - SAMPLE_ROWS // 2, 0)
            return rows_of(chunk.slice(start, SAMPLE_ROWS)) if row >= 0 else None

        later = table.read(near_change, [*names, *layout.names], layout.shape.numeric)
        parts += islice(filter(None, later), 1)
    books, columns = zip(*parts, strict=True)
    found = find_separators(concat(books), pa.concat_tables(columns))
    if period := next(filter(names_a_period, found), None):
        cause = f"its time, {layout.clock}, starts anew with each `{period}`"
        raise table.file.error(f"{cause}; save the whole time in one column")
    return found


def constants_in(sample: pa.Table, names: Sequence[str]) -> dict[str, str]:
    """The columns that have one value in the sample, and could name books if that changes.

    A constant 0 or 1 is mostly a flag, so it counts only under a heading that ends in `id`.
    """
    words = {name: distinct_words(sample[name])[0] for name in _candidates(sample, names)}
    return {
        name: values[0]
        for name, values in words.items()
        if len(values) == 1 and not names_a_period(name)
        if values[0] not in ("", "0", "1") or name.lower().endswith("id")
    }


def find_separators(books: Books, table: pa.Table) -> list[str]:
    """The columns of `table` that split the symbols of its `books` into different books."""
    found: list[str] = []
    coded = {name: distinct_words(table[name]) for name in table.column_names}
    values = {name: value for name, (_, value) in coded.items()}
    while len(found) < _MAX_COLUMNS:
        fits = [
            (_roughness(books, value), not _is_identifier(name), value.max(), name)
            for name, value in values.items()
            if len(value) and value.max() > 0 and _separates(books, value, name, coded[name][0])
        ]
        if not fits:
            break
        found.append(min(fits)[-1])
        groups = _groups(books, values.pop(found[-1]))
        books = replace(books, symbol_id=np.unique(groups, return_inverse=True)[1].astype(np.int32))
    return found


def are_interleaved_books(books: Books, value: NDArray[Any], is_likely: bool = False) -> bool:
    """Whether rows that take turns with different values of (rows,) are of different books.

    If something else makes that likely, it is enough that neighbours have few levels in common.
    """
    rows, before, own = _turns(books, value)
    if len(rows) < 2:
        return False
    mid = _mids(books)
    spread = np.abs(books.levels[:, ASK_PX] - books.levels[:, BID_PX])
    gap = np.abs(mid[rows] - mid[before])
    move = np.abs(mid[rows] - mid[own])
    counts = np.unique(value, return_counts=True)[1]
    if len(counts) > 3 and not move.any() and np.ptp(counts) > 1:
        # The values may only restate the price, which is never this far from row to row.
        return bool(np.median(gap / mid[rows]) > 0.1)
    is_far = gap > 3 * move + 2 * np.nan_to_num(np.maximum(spread[rows], spread[before]))
    is_enough = len(rows) >= min(8, len(books) / 4)
    if is_far.mean() >= 0.9 and (is_enough or (gap > 0.2 * mid[rows]).all()):
        return True
    has_both_sides = np.isnan(spread[rows]).mean() <= 0.5
    if not (is_enough and has_both_sides and len(counts) <= _MAX_VENUES):
        return False
    # Two venues of one instrument have much the same prices, but not the same sizes.
    shared = _shared_levels(books.levels[rows], books.levels[before])
    if shared > 0.25:
        return False
    if is_likely or _shared_levels(books.levels[rows], books.levels[own]) > shared + 0.3:
        return True
    quotes = books.levels[:, [ASK_PX, BID_PX]]
    gap = np.abs(quotes[rows] - quotes[before]).sum(axis=1)
    move = np.abs(quotes[rows] - quotes[own]).sum(axis=1)
    changes_often = np.mean(value != value[previous_rows(books.symbol_id)]) >= 0.3
    return bool(changes_often and np.mean(gap > 3 * move) >= 0.85)


def _candidates(sample: pa.Table, names: Sequence[str]) -> list[str]:
    """The columns that could name books: those whose values come again."""
    plain = [name for name in names if _may_name_books(name) and is_plain(sample[name].type)]
    return [name for name in plain if len(sample[name].unique()) <= 0.9 * sample.num_rows]


def _first_change(constants: dict[str, str], table: pa.Table) -> int:
    """The first row in which one of these columns is filled with another value, or -1."""
    changed = np.zeros(table.num_rows, np.bool_)
    for name, value in constants.items():
        words, ids = distinct_words(table[name])
        changed |= np.array([word not in ("", value) for word in words], np.bool_)[ids]
    return int(changed.argmax()) if changed.any() else -1


def _separates(books: Books, value: NDArray[Any], name: str, words: Sequence[str]) -> bool:
    """Whether one column splits the books. (rows,) `value` numbers each row's word in it."""
    if _KIND.fullmatch(letters(leaf(name))) and all(words):
        return len(np.unique(_groups(books, value))) > len(np.unique(books.symbol_id))
    if _is_identifier(name) and len(_turns(books, value)[0]) >= 2:
        return True
    if any(map(_FRACTION.fullmatch, words)):  # a measure, not a name
        return False
    # A number that comes once at each time may just count the rows of that time.
    is_word = not any(word.lstrip("-").isdigit() for word in words)
    is_likely = bool(_ORIGIN.fullmatch(letters(name))) or (is_word and _once_a_time(books, value))
    if _are_blocks(books, value, name):
        return True
    return _has_both_sides(books, value) and are_interleaved_books(books, value, is_likely)


def _once_a_time(books: Books, value: NDArray[Any]) -> bool:
    """Whether each value has one row at each time, as when several books are polled together."""
    own = previous_rows(_groups(books, value))
    is_later = (books.ts_ns > books.ts_ns[own])[own >= 0]
    times = len(np.unique(books.ts_ns))
    return bool(is_later.all() and len(books) >= 0.9 * times * len(np.unique(value)))


def _are_blocks(books: Books, value: NDArray[Any], name: str) -> bool:
    """Whether the values come one after another, each at the same times or at another price."""
    order = np.argsort(books.symbol_id, kind="stable")
    groups = _groups(books, value)[order]
    ts_ns = books.ts_ns[order]
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    if len(starts) > len(np.unique(groups)) or len(starts) * 2 > len(groups):
        return False
    earliest = np.minimum.reduceat(ts_ns, starts)
    latest = np.maximum.reduceat(ts_ns, starts)
    same_symbol = np.diff(books.symbol_id[order][starts]) == 0
    goes_back = earliest[1:] < earliest[:-1] + (latest[:-1] - earliest[:-1]) // 2
    overlaps = goes_back & (latest[1:] > earliest[:-1])
    mid = np.abs(_mids(books)[order]) + 1e-30
    steps = np.abs(np.diff(np.log(mid), prepend=np.nan))
    spreads = (books.levels[order, ASK_PX] - books.levels[order, BID_PX]) / mid
    usual = np.fmax.reduce([*np.delete(steps, starts), *spreads[starts], *spreads[starts - 1]])
    least = max(_LEAST_LEAP[_is_identifier(name)], 4 * usual)
    is_soon = earliest[1:] - latest[:-1] < DAY_NS  # given longer, any price may have gone far
    leaps = (steps[starts[1:]] > least) & (is_soon | _is_identifier(name))
    leaps &= not names_a_period(name)
    return bool(same_symbol.any() and (overlaps | leaps)[same_symbol].mean() >= 0.5)


def _turns(books: Books, value: NDArray[Any]) -> tuple[NDArray[np.intp], ...]:
    """Find the rows at which a symbol returns to an earlier value of the column.

    Returns those rows, the symbol's row before each, and its last row with the same value.
    """
    before = previous_rows(books.symbol_id)
    own = previous_rows(_groups(books, value))
    rows = np.flatnonzero((own >= 0) & (own != before) & ~np.isnan(_mids(books)))
    rows = rows[:: len(rows) // _COMPARED_ROWS + 1]
    return rows, before[rows], own[rows]


def _roughness(books: Books, value: NDArray[Any]) -> float:
    """How far the mid moves in all once the rows are split by `value`. The best split has least."""
    own = previous_rows(_groups(books, value))
    before = np.where(own >= 0, own, previous_rows(books.symbol_id))
    mid = _mids(books)
    return float(f"{np.nansum(np.abs(mid - mid[before])[before >= 0]):.6g}")


def _has_both_sides(books: Books, value: NDArray[Any]) -> bool:
    """Whether most values occur with both bids and asks, as a column of sides does not."""
    sides = [set(value[np.isfinite(books.levels[:, side])].tolist()) for side in (ASK_PX, BID_PX)]
    return 2 * len(sides[0] & sides[1]) > len(sides[0] | sides[1])


def _shared_levels(these: NDArray[np.float64], those: NDArray[np.float64]) -> float:
    """The share of levels that pairs of (books, 40) have in common, in side, price and size."""
    ours = these.reshape(-1, DEPTH, 1, 2, 2)
    theirs = those.reshape(-1, 1, DEPTH, 2, 2)
    shared = (ours == theirs).all(axis=4).any(axis=2).sum()
    depths = [np.isfinite(levels[:, 0::2]).sum(axis=1) for levels in (these, those)]
    return float(shared / max(np.minimum(*depths).sum(), 1))


def _groups(books: Books, value: NDArray[Any]) -> NDArray[np.int64]:
    return np.asarray(books.symbol_id.astype(np.int64) * (value.max() + 1) + value)


def _mids(books: Books) -> NDArray[np.float64]:
    """(rows,) the mid, or the best price of the one side that a row has."""
    asks = books.levels[:, ASK_PX]
    bids = books.levels[:, BID_PX]
    return np.asarray((np.fmin(asks, bids) + np.fmax(asks, bids)) / 2)


def _is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(letters(leaf(name))))


def _may_name_books(name: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", leaf(name))
    is_derived = is_level_column(name) or any(_DERIVED.fullmatch(word.lower()) for word in words)
    return _is_identifier(name) or not is_derived
