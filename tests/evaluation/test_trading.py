"""The paper's long-only rule."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamer.evaluation.trading import Trader


def test_a_trade_buys_at_the_ask_and_sells_at_the_bid():
    call = np.array([0, 2, 1, 2, 0, 0, 2], np.int8)
    bid = np.arange(100.0, 107.0)
    assert [each.tolist() for each in Trader().trade(call, bid, bid + 1)] == [[4], [104 / 102 - 1]]
    exits, returns = Trader(delay=1, fee_bps=100).trade(call, bid, bid + 1)
    assert exits.tolist() == [5]
    assert returns.tolist() == [pytest.approx(105 * 0.99 / (103 * 1.01) - 1)]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(-1, 2), max_size=60),
    st.integers(0, 8),
    st.lists(st.integers(0, 60), max_size=6),
)
def test_trades_do_not_depend_on_the_chunks(calls, delay, cuts):
    call = np.array(calls, np.int8)
    bid = 100.0 + np.arange(len(calls))
    trader = Trader(delay)
    parts = [
        trader.trade(call[start:end], bid[start:end], bid[start:end] + 1)[1]
        for start, end in pairwise([0, *sorted(cuts), 60])
    ]
    assert np.concatenate(parts).tolist() == Trader(delay).trade(call, bid, bid + 1)[1].tolist()
