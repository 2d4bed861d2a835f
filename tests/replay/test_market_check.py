"""The summary that ends a reading, and the stop where books cannot be a market."""

from dataclasses import replace

import numpy as np
import pytest

from replay.errors import DataError
from replay.files.market_check import MarketCheck
from replay.market.books import Books
from tests.replay.recordings import market

BOOKS = market(("A", "B"), 100)


def summary(batches):
    check = MarketCheck("input", stops=True)
    assert sum(map(len, check.watch(batches))) == sum(map(len, batches))
    return check.summary()


@pytest.mark.parametrize("size", [1, 3, 100])
def test_the_summary_is_exact_however_the_rows_are_cut(size):
    levels = np.full((11, 40), np.nan)
    levels[:10, :8] = [100.01, 1, 99.99, 1, 100.02, 1, 99.98, 1]
    levels[:10, 1] = [1, 1, 2, 3, 4, 5, 6, 7, 8, 8]
    levels[4, 2] = 100.5
    levels[6, 2] = 100.01
    seconds = np.array([0, 2, 4, 6, 8, 7, 9, 11, 13, 13, 15])
    trade = np.full((11, 3), np.nan)
    trade[10] = 1
    symbol_id = np.int32([0] * 10 + [1])
    rows = Books(("A", "Z"), symbol_id, (1_710_421_200 + seconds) * 10**9, levels, trade=trade)
    assert summary([rows[start : start + size] for start in range(0, 11, size)]) == [
        "read 10 books and 1 trade of A, from 2024-03-14 13:00:00 to 2024-03-14 13:00:15 UTC",
        "median depth 2 levels, spread 2 bps, interval 2 s",
        "crossed 10.0% (1), locked 10.0% (1), one-sided 0%, unchanged 10.0% (1), "
        "duplicates 10.0% (1), out of order 10.0% (1)",
        "found trades but no books of Z; give the books and the trades the same symbol",
    ]


def with_columns(columns):
    levels = BOOKS.levels.copy()
    for column, values in columns.items():
        levels[:, column] = values
    return replace(BOOKS, levels=levels)


@pytest.mark.parametrize(
    ("books", "cause"),
    [
        (with_columns({0: BOOKS.levels[:, 2], 2: BOOKS.levels[:, 0]}), "are crossed"),
        (with_columns({0: np.nan}), "only bids or only asks"),
        (replace(BOOKS, symbol_id=0 * BOOKS.symbol_id), "over 5% from the book before"),
        (BOOKS[np.random.default_rng(0).permutation(200)], "over a second earlier"),
        (replace(BOOKS, ts_ns=np.full(200, 10**18)), "all the books have the same time"),
    ],
    ids=range(5),
)
def test_what_cannot_be_a_market_is_refused_before_any_row_is_given_out(books, cause):
    with pytest.raises(DataError, match=f"input: .*{cause}.*--no-check-market"):
        next(MarketCheck("input", stops=True).watch([books[:50], books[50:]]))
    assert sum(map(len, MarketCheck("input", stops=False).watch([books]))) == 200


@pytest.mark.parametrize("column", [1, 2])
def test_no_flag_is_advised_for_books_that_could_never_be_served(column):
    with pytest.raises(DataError, match=r"prices must be above zero$"):
        summary([with_columns({column: -BOOKS.levels[:, column]})])


@pytest.mark.parametrize("typed", ["ab", "AB.", "ＡＢ"])
def test_symbols_that_may_be_one_are_pointed_out(typed):
    lines = summary([replace(BOOKS, symbols=("AB", typed))])
    assert lines[-1] == f"'AB' and '{typed}' were read as different symbols"
