import numpy as np
import pytest

from adapters.history import History
from adapters.labels import labels_of, last_moves
from adapters.spec import DOWN, FLAT, NO_LABEL, UP, LabelRule
from tests.markets import ladder


def history(mids, starts=(0,)):
    books = ladder(mids)
    return History("A", books.ts_ns, np.isin(np.arange(len(mids)), starts), books.levels)


@pytest.mark.parametrize("horizon", [1, 10, 37])
def test_a_label_is_the_mean_of_the_next_mids_within_its_run(horizon):
    mids = 100 + np.random.default_rng(horizon).choice([-0.0071, 0, 0, 0, 0.0071], 400).cumsum()
    wanted = np.full(400, NO_LABEL)
    for event in [*range(150 - horizon), *range(150, 400 - horizon)]:
        move = 1e4 * (mids[event + 1 : event + 1 + horizon].mean() / mids[event] - 1)
        wanted[event] = UP if move > 0.2 else DOWN if move < -0.2 else FLAT
    assert (
        labels_of(history(mids, (0, 150)), LabelRule(horizon=horizon)).tolist() == wanted.tolist()
    )


def test_an_unchanged_mid_is_flat_even_with_no_threshold():
    assert set(labels_of(history([0.1 + 0.2] * 30), LabelRule(threshold_bps=0))[:20]) == {FLAT}


def test_the_last_move_looks_back_only():
    assert last_moves(history([5, 6, 6, 4, 9], (0, 4))).tolist() == [FLAT, UP, FLAT, DOWN, FLAT]
