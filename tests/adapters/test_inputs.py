import numpy as np
import pytest

from adapters import inputs
from adapters.history import History
from adapters.model import Card, Model
from adapters.spec import Spec
from tests.adapters.books import market

FEATURES = Model(Card(Spec()), {})
BOOK = Model(
    Card(Spec(input="book")), {"input.mean": np.full(40, 30.0), "input.scale": np.full(40, 2.0)}
)
BOUND = 2.5


def of(levels, base=FEATURES):
    events = np.arange(len(levels))
    return inputs.inputs_of(base, History("ABC", events, events == 0, levels))


def test_later_books_change_no_earlier_input():
    levels = market(300).levels
    other = np.concatenate([levels[:200], market(100, seed=1).levels])
    assert np.array_equal(of(levels)[:200], of(other)[:200])
    assert not np.array_equal(of(levels)[200], of(other)[200])


def test_a_fresh_event_forgets_the_run_before():
    first, second = market(200, seed=1), market(200, seed=2)
    both = History(
        "ABC",
        np.arange(400),
        np.arange(400) % 200 == 0,
        np.concatenate([first.levels, second.levels]),
    )
    assert np.array_equal(inputs.inputs_of(FEATURES, both)[200:], of(second.levels))


@pytest.mark.parametrize(("currency", "lot"), [(1e-6, 1e7), (3e3, 1e-5)])
def test_currency_and_lot_do_not_matter(currency, lot):
    levels = market(500).levels
    np.testing.assert_allclose(of(levels * np.tile([currency, lot], 20)), of(levels), atol=1e-4)


def test_swapping_bids_and_asks_negates_the_odd_features_only():
    levels = market(500).levels
    mirrored = levels.reshape(-1, 10, 4)[..., [2, 3, 0, 1]].reshape(-1, 40)
    mirrored[:, ::2] = 60 - mirrored[:, ::2]
    np.testing.assert_allclose(
        of(mirrored), of(levels) * inputs.MIRROR[:40], atol=0.05
    )  # a basis point differs a little
    assert (
        of(levels).std(0) > 0.01
    ).sum() >= 39  # all but the gaps between levels, which never vary here


def test_levels_that_only_change_rank_show_no_flow_behind_the_best():
    before = market(1).levels.reshape(10, 4)
    after = before.copy()
    after[:-1, :2], after[-1, 0] = before[1:, :2], before[-1, 0] + 0.01  # the best ask is taken
    row = of(np.stack([before, after]).reshape(2, 40))[1]
    assert row[15] < -1  # removed at the best
    assert not row[[14, 16, 17, 19, 21]].any()


def _lock(levels):
    levels[:, 0] = levels[:, 2]


def _one_locked_level(levels):
    _lock(levels)
    levels[:, 4:] = np.nan


FAULTS = {
    "locked": _lock,
    "one level": lambda levels: levels[:, 4:].fill(np.nan),
    "one locked level": _one_locked_level,
    "no size": lambda levels: levels[:, 1::2].fill(0),
    "vast size": lambda levels: levels[:, 1].fill(1e15),
    "infinite size": lambda levels: levels[:, 1::2].fill(np.inf),
    "stub quotes": lambda levels: levels[:, 8::4].fill(1e6),
    "repeats": lambda levels: np.copyto(levels, levels[0]),
    "tenfold price": lambda levels: np.multiply(levels[:, ::2], 10, out=levels[:, ::2]),
}


@pytest.mark.parametrize("start", [0, 1_000])
@pytest.mark.parametrize("fault", FAULTS)
def test_odd_books_give_bounded_inputs_that_recover(fault, start):
    clean = market(2_000).levels
    levels = clean.copy()
    FAULTS[fault](levels[start : start + 10])
    got = of(levels)
    assert abs(got).max() < BOUND
    later = slice(start + 500, start + 600)
    assert abs(got[later] - of(clean)[later]).mean() < 0.1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_feed_that_is_always_odd_gives_bounded_inputs(fault):
    levels = market(300).levels
    FAULTS[fault](levels)
    assert abs(of(levels)).max() < BOUND


def test_the_book_input_is_z_scored_in_float64_and_an_absent_level_is_the_mean():
    base = Model(BOOK.card, {"input.mean": np.full(40, 1e9), "input.scale": np.full(40, 0.5)})
    levels = np.full((1, 40), 1e9 + 0.25)
    levels[0, 4:] = np.nan
    assert of(levels, base)[0].tolist() == [0.5] * 4 + [0] * 36
