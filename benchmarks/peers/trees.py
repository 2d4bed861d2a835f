"""LightGBM, given our inputs, our mirrored books, our scaled targets and our choice of the call."""

import lightgbm
import numpy as np

from adapters import scores
from adapters.inputs import MIRROR
from adapters.spec import DOWN, UP

SETTINGS = {
    "learning_rate": 0.08,
    "feature_fraction": 0.3,
    "bagging_fraction": 0.7,
    "bagging_freq": 1,
    "lambda_l2": 30,
    "min_data_in_leaf": 200,
    "max_bin": 63,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}
CLASSES = {"objective": "multiclass", "num_class": 3}
LEAVES = (8, 32)
DOUBLED_BELOW = 60_000  # windows; from there on, every other one is mirrored in place of all twice


def tuned(inputs, target, objective, seed):
    """The settings and the number of trees that do best on the newest fifth of the rows."""
    cut = int(0.8 * len(target))
    early = _table(inputs[:cut], target[:cut], objective)
    late = _table(inputs[cut:], target[cut:], objective)
    trials = []
    for leaves in LEAVES:
        settings = SETTINGS | objective | {"num_leaves": leaves, "seed": seed}
        stop = lightgbm.early_stopping(15, verbose=False)
        trees = lightgbm.train(settings, early, 600, [late], callbacks=[stop])
        (loss,) = trees.best_score["valid_0"].values()
        trials.append((loss, max(round(1.1 * trees.best_iteration), 10), settings))
    _, rounds, settings = min(trials, key=lambda trial: trial[0])
    return settings, rounds


def fitted(inputs, target, objective, settings, rounds):
    """A function from inputs to forecasts: probabilities, or moves in running sizes."""
    trees = lightgbm.train(settings, _table(inputs, target, objective), rounds)
    return lambda rows: trees.predict(rows, num_threads=1)


def calls(predict, learnt, inputs):
    """Class-balanced calls, with weights chosen on the inputs that were learnt from."""
    weights = scores.best_call(predict(learnt[:: len(learnt) // 10_000 + 1]))
    return scores.calls(predict(inputs), weights)


def _table(inputs, target, objective):
    opposite = UP + DOWN - target if objective else -target
    if len(target) < DOUBLED_BELOW:
        return lightgbm.Dataset(np.vstack([inputs, inputs * MIRROR]), np.r_[target, opposite])
    inputs, target = inputs.copy(), target.copy()
    inputs[::2] *= MIRROR
    target[::2] = opposite[::2]
    return lightgbm.Dataset(inputs, target)
