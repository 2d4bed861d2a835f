"""The peers' answers. Each learns the move in running sizes and clipped, as our heads do."""

import itertools

import numpy as np

from adapters import baselines
from benchmarks.forecasts.task import Answer
from benchmarks.peers import trees

DAY_NS = 86_400 * 10**9
PENALTIES = 10.0 ** np.arange(1, 8)


def desk_regression(task, seed):
    """Ridge, with the penalty that does best on the newest fifth of the past."""
    history = task.history
    inputs = baselines.desk_inputs(baselines.new_state(), history.fresh, history.levels)
    answer = Answer.blank(len(history))
    for horizon in task.compared:
        rows = task.learnable(task.cut, horizon)
        x, y = inputs[rows].astype(np.float64), task.samples.moves[rows, horizon]
        cut = int(0.8 * len(rows))
        fits = [_ridge(x[:cut], y[:cut], penalty) for penalty in PENALTIES]
        errors = [np.square(x[cut:] @ weights - y[cut:]).sum() for weights in fits]
        weights = _ridge(x, y, PENALTIES[np.argmin(errors)])
        answer.expected_bps[:, horizon] = inputs @ weights * task.scales[:, horizon]
    return answer


def _ridge(x, y, penalty):
    return np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ y)


def lightgbm(task, seed):
    """Fitted once, on the events before the scored ones."""
    return _refitted(task, seed, [task.cut])


def lightgbm_nightly(task, seed):
    """Fitted again at each midnight, on all the past, at the size chosen the first time."""
    return _refitted(task, seed, [task.cut, *midnights(task.history, task.cut)])


def midnights(history, start):
    """The first event of each UTC day that begins after the event `start`."""
    return start + 1 + np.flatnonzero(np.diff(history.ts_ns[start:] // DAY_NS))


def _refitted(task, seed, starts):
    samples = task.samples
    answer = Answer.blank(len(task.history))
    for horizon in (*task.compared, None):
        target = samples.labels if horizon is None else samples.moves[:, horizon]
        objective = trees.CLASSES if horizon is None else {}
        size = None
        for start, stop in itertools.pairwise([*starts, len(task.history)]):
            rows = task.learnable(start, horizon)
            past = (samples.inputs[rows], target[rows], objective)
            size = size or trees.tuned(*past, seed)
            predict = trees.fitted(*past, *size)
            inputs = samples.inputs[start:stop]
            if horizon is None:
                answer.calls[start:stop] = trees.calls(predict, past[0], inputs)
            else:
                scales = task.scales[start:stop, horizon]
                answer.expected_bps[start:stop, horizon] = predict(inputs) * scales
    return answer
