from itertools import islice

import numpy as np
import pytest

from replay.market.books import concat
from replay.simulator import START_NS, simulate
from tests.replay.recordings import assert_same


def simulated(*args, **settings):
    return concat(list(simulate(*args, **settings)))


def moves(levels):
    """The mean of the next ten mids against the current one, in basis points."""
    mid = (levels[:, 0] + levels[:, 2]) / 2
    return (np.convolve(mid, np.ones(10) / 10, "valid")[1:] / mid[:-10] - 1) * 1e4


def test_the_seed_sets_the_books_and_the_batch_does_not():
    books = simulated("ABC", 200, regime_change_at=90)
    assert_same(simulated("ABC", 200, regime_change_at=90, batch=7), books)
    assert_same(
        concat(list(islice(simulate("ABC", None, regime_change_at=90, batch=100), 6))), books
    )
    assert not np.array_equal(
        simulated("ABC", 200, regime_change_at=90, seed=1).levels, books.levels
    )
    assert_same(simulated("ABC", 90), books[:270])


def test_a_thousand_symbols_have_valid_books_in_time_order_at_the_rate():
    books = simulated([f"S{number}" for number in range(1000)], 50, rate=10, regime_change_at=25)
    assert (np.bincount(books.symbol_id) == 50).all()
    assert (np.diff(books.ts_ns) >= 0).all()
    assert (books.ts_ns[-1] - START_NS) / 1e9 == pytest.approx(5, abs=0.01)
    assert (books.levels > 0).all()
    assert (np.diff(np.hstack([books.levels[:, 2::4][:, ::-1], books.levels[:, 0::4]])) > 0).all()


@pytest.mark.parametrize(
    ("change", "sign"), [(None, 1), (0, -1)], ids=["first regime", "second regime"]
)
def test_each_regime_is_stationary_has_all_labels_and_its_own_signal(change, sign):
    shares = []
    for levels in np.split(simulated("A", 120_000, regime_change_at=change).levels, 2):
        move = moves(levels)
        shares.append(np.bincount(np.digitize(move, [-0.2, 0.2])) / len(move))
        imbalance = np.log(levels[:-10, 3:12:4].sum(axis=1) / levels[:-10, 1:12:4].sum(axis=1))
        assert sign * np.corrcoef(imbalance, move)[0, 1] > 0.2
    assert np.min(shares) > 0.15
    np.testing.assert_allclose(*shares, atol=0.04)


@pytest.mark.parametrize("change", [None, 0], ids=["first regime", "second regime"])
def test_trades_lie_at_the_touch_and_change_no_book(change):
    rows = simulated("A", 2000, regime_change_at=change, trades=True, batch=300)
    books = simulated("A", 2000, regime_change_at=change)
    np.testing.assert_array_equal(rows.levels[~rows.is_trade], books.levels)
    first = np.flatnonzero(rows.is_trade[1:] & ~rows.is_trade[:-1]) + 1
    price, _, side = rows.trade[first].T
    touch = np.where(side > 0, rows.levels[first - 1, 0], rows.levels[first - 1, 2])
    assert len(first) > 200
    assert np.mean(price == touch) > 0.8  # the rest hit a queue that opened within the event
    assert (np.diff(rows.ts_ns) >= 0).all()
