"""LightGBM and River, given our features, our mirrored books and our way of choosing the call."""

import lightgbm
import numpy as np
from river import linear_model, optim

from adapters import scores
from adapters.gate import Forecast
from adapters.inputs import MIRROR
from adapters.training.samples import MIRRORED_LABEL

TREES = {
    "objective": "multiclass",
    "num_class": 3,
    "learning_rate": 0.07,
    "feature_fraction": 0.3,
    "bagging_fraction": 0.7,
    "bagging_freq": 1,
    "lambda_l2": 30,
    "min_data_in_leaf": 100,
    "max_bin": 63,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}
RATES = (0.0003, 0.001, 0.003, 0.01)
TRIAL = 10_000  # events on which River's rates are compared


def boosted_trees(task, seed):
    """The size and number of trees are chosen on the newest fifth of the past, and then all of it is learnt from."""
    learnt = task.learnt
    early, late = _table(learnt[learnt.progress < 0.8]), _table(learnt[learnt.progress >= 0.8])
    sizes = (4, 12, 32) if len(learnt) < 100_000 else (48,)
    trials = [_trial(TREES | {"num_leaves": leaves, "seed": seed}, early, late) for leaves in sizes]
    _, rounds, settings = min(trials, key=lambda trial: trial[0])
    trees = lightgbm.train(settings, _table(learnt), max(int(1.1 * rounds), 20))
    call = scores.best_call(
        trees.predict(learnt.inputs[learnt.ends[:: len(learnt) // 20_000 + 1]], num_threads=1)
    )
    return [
        Forecast(trees.predict(judged.inputs[judged.ends], num_threads=1), call)
        for judged in task.judged
    ]


def _table(samples):
    rows, truth = samples.inputs[samples.ends], samples.truth
    return lightgbm.Dataset(
        np.vstack([rows, rows * MIRROR]), np.r_[truth, MIRRORED_LABEL[truth]], free_raw_data=False
    )


def _trial(settings, early, late):
    trees = lightgbm.train(
        settings, early, 1_000, [late], callbacks=[lightgbm.early_stopping(20, verbose=False)]
    )
    return trees.best_score["valid_0"]["multi_logloss"], trees.best_iteration, settings


def online(task, seed):
    """A softmax regression for each symbol. It goes on learning while it is scored, as each label arrives."""
    return [
        _online(samples, start, task.rule.horizon)
        for samples, start in zip(task.whole, task.starts, strict=True)
    ]


def _online(samples, start, delay):
    trial = samples[samples.ends < start - delay][-TRIAL:]
    newer = slice(len(trial) // 2, None)
    rate = min(
        RATES,
        key=lambda rate: scores.log_loss(trial.truth[newer], _follow(trial, delay, rate)[newer]),
    )
    given, past = _follow(samples, delay, rate), samples.ends < start
    return Forecast(given[~past], scores.best_call(given[past][-2 * TRIAL :]))


def _follow(samples, delay, rate):
    model, truth = linear_model.SoftmaxRegression(optim.SGD(rate)), samples.truth.tolist()
    rows = [dict(enumerate([1.0, *row])) for row in samples.inputs[samples.ends].tolist()]
    given = np.empty((len(rows), 3))
    for event, row in enumerate(rows):
        if event >= delay:
            model.learn_one(rows[event - delay], truth[event - delay])
        odds = model.predict_proba_one(row)
        given[event] = [odds.get(kind, 0.0) + 1e-4 for kind in range(3)]
    return given / given.sum(1, keepdims=True)
