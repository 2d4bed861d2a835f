import numpy as np
import pytest

from adapters import scores
from tests.adapters.books import calibration_error

COUNTS = np.array([[5, 2, 1], [1, 6, 3], [0, 2, 4]])


def drawn(events, concentration):
    """Probabilities, and labels that follow them."""
    random = np.random.default_rng(0)
    given = random.dirichlet(concentration, events)
    return given, (random.random((events, 1)) > given.cumsum(1)).sum(1)


def test_confusion_is_truth_by_call_and_leaves_out_what_is_missing():
    counts = scores.confusion(
        np.array([0, 0, 2, -1, 1], np.int8), np.array([0, 2, 2, 1, -1], np.int8)
    )
    assert counts.tolist() == [[1, 0, 1], [0, 0, 0], [0, 0, 1]]


def test_scores_of_a_worked_example():
    assert scores.accuracy(COUNTS) == pytest.approx(15 / 24)
    assert scores.precision(COUNTS) == pytest.approx((5 / 6 + 6 / 10 + 4 / 8) / 3)
    assert scores.recall(COUNTS) == pytest.approx((5 / 8 + 6 / 10 + 4 / 6) / 3)
    assert scores.macro_f1(COUNTS) == pytest.approx((10 / 14 + 12 / 20 + 8 / 14) / 3)
    assert scores.win_rate(COUNTS) == pytest.approx(9 / 14)


def test_mcc_is_the_correlation_of_one_hot_truth_and_call():
    truth, call = (
        np.eye(3)[classes] for classes in np.divmod(np.repeat(np.arange(9), COUNTS.ravel()), 3)
    )
    expected = np.corrcoef((truth - truth.mean(0)).ravel(), (call - call.mean(0)).ravel())[0, 1]
    assert scores.mcc(COUNTS) == pytest.approx(expected)
    assert scores.mcc(COUNTS * 10**9) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["accuracy", "precision", "recall", "macro_f1", "mcc", "win_rate"])
def test_a_stack_is_scored_matrix_by_matrix_and_no_events_score_zero(name):
    score = getattr(scores, name)
    assert score(np.stack([COUNTS, 0 * COUNTS])).tolist() == [score(COUNTS), 0]


def test_a_class_with_no_truth_and_no_call_counts_as_zero():
    assert scores.macro_f1(np.diag([4, 0, 4])) == pytest.approx(2 / 3)


def test_calls_weigh_the_probabilities():
    given = np.array([[0.3, 0.5, 0.2], [0.1, 0.8, 0.1], [np.nan] * 3])
    assert scores.calls(given, [2, 1, 2]).tolist() == [0, 1, -1]


def test_the_best_call_beats_the_likeliest_class_when_moves_are_rare():
    given, truth = drawn(20_000, [1, 12, 1])
    best, likeliest = (
        scores.confusion(truth, scores.calls(given, call)) for call in (scores.best_call(given), 1)
    )
    assert scores.macro_f1(best) > scores.macro_f1(likeliest) + 0.05


def test_overconfidence_shows_in_calibration_and_log_loss():
    given, truth = drawn(20_000, [2, 2, 2])
    sharp = given**3 / (given**3).sum(1, keepdims=True)
    assert calibration_error(truth, given) < 0.01 < 0.1 < calibration_error(truth, sharp)
    assert scores.log_loss(truth, given) < np.log(3) < scores.log_loss(truth, sharp)


def test_the_block_error_sees_that_neighbours_are_alike():
    independent = np.random.default_rng(0).normal(size=1_000)
    assert scores.block_error(np.repeat(independent, 10)) == pytest.approx(1_000**-0.5, rel=0.3)
    assert scores.block_error(independent[:60]) == np.inf


def test_scores_of_moves_equal_numpys():
    f, noise = np.random.default_rng(0).normal(size=(2, 500))
    y = 0.5 * f + noise + 0.1
    sums = np.array([500, f.sum(), y.sum(), f @ f, f @ y, y @ y])
    wanted = (1 - ((y - f) ** 2).sum() / (y @ y), np.corrcoef(f, y)[0, 1], (f @ y) / (f @ f))
    np.testing.assert_allclose(scores.move_scores(sums), wanted)
    assert np.isnan(scores.move_scores(np.zeros(6))).all()


@pytest.mark.parametrize(("size", "slope"), [(0.03, 1 / 0.03), (0.01, np.nan)])
def test_a_forecast_that_has_shrunk_to_nothing_has_no_slope(size, slope):
    sums = np.array([100, 0, 0, 100 * size**2, 100 * size, 100])
    np.testing.assert_allclose(scores.move_scores(sums), [2 * size - size**2, 1, slope])


def test_the_best_call_is_the_best_of_all_its_options():
    given = np.random.default_rng(0).dirichlet([1, 6, 1], 2_000)

    def expected(weights):
        return scores.macro_f1(given.T @ np.eye(3)[scores.calls(given, weights)])

    options = [expected([weight, 1, weight]) for weight in np.geomspace(1 / 8, 32, 65)]
    assert expected(scores.best_call(given)) == pytest.approx(max(options))
