"""Forecasters that need no library."""

import numpy as np

from adapters import scores
from adapters.gate import Forecast
from adapters.spec import FLAT, NO_LABEL

BANDS = 20


def newest_label(task, seed):
    """Repeat the newest label that has arrived."""
    arrived = [judged.labels[judged.ends - task.rule.horizon, 0] for judged in task.judged]
    return [_certain(np.where(labels == NO_LABEL, FLAT, labels)) for labels in arrived]


def last_move(task, seed):
    """Repeat the mid's last move."""
    moves = [
        np.diff(history.levels[:, 0] + history.levels[:, 2], prepend=0).round(9)
        for history in task.histories
    ]
    return [
        _certain(FLAT + np.sign(move[judged.ends]))
        for move, judged in zip(moves, task.judged, strict=True)
    ]


def imbalance(task, seed):
    """How often each class followed each twentieth of the range of top-of-book imbalance."""
    seen = np.concatenate([_imbalance(history) for history in task.past])[task.learnt.ends]
    edges = np.quantile(seen, np.arange(1, BANDS) / BANDS)
    counts, band = np.ones((BANDS, 3)), np.searchsorted(edges, seen)
    np.add.at(counts, (band, task.learnt.truth), 1)
    shares = counts / counts.sum(1, keepdims=True)
    call = scores.best_call(shares[band])
    symbols = zip(task.histories, task.judged, strict=True)
    return [
        Forecast(shares[np.searchsorted(edges, _imbalance(all_)[judged.ends])], call)
        for all_, judged in symbols
    ]


def _imbalance(history):
    asks, bids = history.levels[:, 1], history.levels[:, 3]
    return (bids - asks) / (bids + asks)


def _certain(calls):
    return Forecast(np.eye(3)[calls.astype(int)], np.ones(3))
