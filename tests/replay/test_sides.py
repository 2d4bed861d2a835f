"""Trades' sides, checked against the last book before each."""

import numpy as np
import pytest

from replay.market.books import BUY, SELL, Books
from replay.market.sides import AGGRESSOR, MAKER, SideCheck


def rows_of(*rows):
    """Books from (second, bid, ask), and trades from (second, price, "buy" or "sell")."""
    levels = np.full((len(rows), 40), np.nan)
    trade = np.full((len(rows), 3), np.nan)
    for row, (_, first, second) in enumerate(rows):
        if isinstance(second, str):
            trade[row] = first, 1, {"buy": BUY, "sell": SELL}[second]
        else:
            levels[row, :4] = second, 1, first, 1
    ts_ns = np.array([10**18 + row[0] * 10**9 for row in rows])
    return Books(("A",), np.zeros(len(rows), np.int32), ts_ns, levels, trade=trade)


def test_a_trade_is_judged_by_the_last_book_that_is_strictly_earlier():
    voting = [
        ((0, 10, "buy"), 0),  # there is no book yet
        ((1, 9, 10), 0),
        ((2, 10, 11), 0),
        ((2, 10, 12), 0),
        ((2, 10, "buy"), AGGRESSOR),  # at the ask of second 1, though at the bid of second 2
        ((2, 10, "buy"), 0),  # its time has voted
        ((3, 11, "sell"), 0),  # within the spread
        ((4, 12, "sell"), MAKER),
    ]
    rows, votes = zip(*voting, strict=True)
    assert SideCheck().votes(rows_of(*rows)).tolist() == list(votes)


@pytest.mark.parametrize("size", [1, 7, 200])
@pytest.mark.parametrize(("wrong_in_ten", "warnings"), [(1, 0), (5, 0), (9, 1)])
def test_a_stream_of_makers_sides_is_warned_of_once(size, wrong_in_ten, warnings):
    trades = [(1 + step, 10, "sell" if step % 10 < wrong_in_ten else "buy") for step in range(99)]
    rows = rows_of((0, 9, 10), *trades)
    check = SideCheck()
    said = [line for at in range(0, 100, size) for line in check.warnings(rows[at : at + size])]
    assert len(said) == warnings
    assert all(line.startswith("the trades of A name the maker's side") for line in said)
