"""Whether a column, whatever its heading, tells different books apart.

One book changes little from row to row. So where a column's value changes, and the row is like
the last with the same value but unlike the one just before, the values name different books.
Prices that jump with no such column split nothing, as real markets jump too.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.files.containers.cells import distinct_words, is_text
from replay.files.inference.columns import is_level_column, leaf, letters
from replay.files.series import previous_rows
from replay.market.books import ASK_PX, BID_PX, DEPTH, Books

# Headings that name an instrument, so that it is enough if their values take turns.
_IDENTIFIER = re.compile(
    r"(instrument|security|asset|token|contract|stock|product|market|symbol|selection|runner)id"
    r"|(instrument)?token|outcome|isin|ticker|strike(price)?|expir(y|ation)(date)?"
)
# Headings of what follows from a book or an event, and so may go together with its price.
_DERIVED = re.compile(
    r".*(spread|mid|imbalance|price|px|volume|qty|size|amount|turnover|count|orders|depth|level"
    r"|label|target|return|signal|flag|seq|checksum|latency).*|side|action|.*ct\d*"
)
_MAX_COLUMNS = 3
_COMPARED_ROWS = 200


def candidates(sample: pa.Table, names: Sequence[str]) -> list[str]:
    """The columns that could name books: those whose values come again."""
    return [
        name
        for name in names
        if _may_name_books(name)
        and not pa.types.is_nested(kind := sample[name].type)
        and (is_text(kind) or pa.types.is_primitive(kind))
        and 2 * len(sample[name].unique()) <= sample.num_rows + 1
    ]


def find_separators(books: Books, table: pa.Table) -> list[str]:
    """The columns of `table` that split the symbols of its `books` into different books."""
    found: list[str] = []
    values = {name: distinct_words(table[name])[1] for name in table.column_names}
    while len(found) < _MAX_COLUMNS:
        fits = [
            (_roughness(books, value), not _is_identifier(name), value.max(), name)
            for name, value in values.items()
            if len(value) and value.max() > 0 and _separates(books, value, name)
        ]
        if not fits:
            break
        found.append(min(fits)[-1])
        groups = _groups(books, values.pop(found[-1]))
        books = replace(books, symbol_id=np.unique(groups, return_inverse=True)[1].astype(np.int32))
    return found


def are_interleaved_books(books: Books, value: NDArray[Any]) -> bool:
    """Whether rows that take turns with different values of (rows,) are of different books."""
    rows, before, own = _turns(books, value)
    if len(rows) < 2:
        return False
    mid = _mids(books)
    quotes = books.levels[:, [ASK_PX, BID_PX]]
    spread = np.nan_to_num(np.abs(quotes[:, 0] - quotes[:, 1]))
    gap = np.abs(mid[rows] - mid[before])
    is_far = gap > 3 * np.abs(mid[rows] - mid[own]) + 2 * np.maximum(spread[rows], spread[before])
    is_enough = len(rows) >= min(8, len(books) / 4)
    if is_far.mean() >= 0.9 and (is_enough or (gap > 0.2 * mid[rows]).all()):
        return True
    # Two venues of one instrument have much the same prices, but not the same sizes.
    shared = _shared_levels(books.levels[rows], books.levels[before])
    if not is_enough or shared > 0.25 or np.isnan(quotes[rows]).any(axis=1).mean() > 0.5:
        return False
    gap = np.abs(quotes[rows] - quotes[before]).sum(axis=1)
    move = np.abs(quotes[rows] - quotes[own]).sum(axis=1)
    is_far = gap > 3 * move + 4 * np.minimum(spread[rows], spread[before])
    shared_with_own = _shared_levels(books.levels[rows], books.levels[own])
    return bool(is_far.mean() >= 0.9 or shared_with_own > shared + 0.3)


def _separates(books: Books, value: NDArray[Any], name: str) -> bool:
    if _is_identifier(name) and len(_turns(books, value)[0]) >= 2:
        return True
    return _restarts(books, value) or (
        _has_both_sides(books, value) and are_interleaved_books(books, value)
    )


def _restarts(books: Books, value: NDArray[Any]) -> bool:
    """Whether the values come one after another, each going over the same times again."""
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
    return bool(same_symbol.any() and overlaps[same_symbol].mean() >= 0.5)


def _turns(books: Books, value: NDArray[Any]) -> tuple[NDArray[np.intp], ...]:
    """Rows at which a symbol returns to a value; the row before each; the last with that value."""
    before = previous_rows(books.symbol_id)
    own = previous_rows(_groups(books, value))
    rows = np.flatnonzero((own >= 0) & (own != before) & ~np.isnan(_mids(books)))
    rows = rows[:: len(rows) // _COMPARED_ROWS + 1]
    return rows, before[rows], own[rows]


def _roughness(books: Books, value: NDArray[Any]) -> float:
    """How far prices move in all, once the rows are split. A value's first row pays in full."""
    own = previous_rows(_groups(books, value))
    before = np.where(own >= 0, own, previous_rows(books.symbol_id))
    mid = _mids(books)
    return float(f"{np.nansum(np.abs(mid - mid[before])[before >= 0]):.6g}")


def _has_both_sides(books: Books, value: NDArray[Any]) -> bool:
    """Where a row is one level, a column that only repeats its side must not split the book."""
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
    is_derived = is_level_column(name) or _DERIVED.fullmatch(letters(leaf(name)))
    return _is_identifier(name) or not is_derived
