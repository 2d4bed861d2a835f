"""A method's result in an experiment, over the seeds.

Ranks and methods are chosen on validation events, never on the test days.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from adapters import scores
from adapters.labels import labels_of, last_moves
from adapters.spec import FLAT, NO_LABEL, LabelRule
from adapters.training.samples import full_windows
from streamer.paper.cache import Evaluation, TrainingCache
from streamer.paper.plan import Experiment, Method, Plan, Stocks

Series = list[Evaluation]  # one for each seed
Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Result:
    """The models that one method ends up with in one experiment."""

    serving: dict[str, Series]  # by tested stock
    parameters: int  # of the base and of all that is stored beside it
    ranks: tuple[int, ...]  # of the adapters

    @property
    def test(self) -> Counts:
        """(seeds, 3, 3) over all the tested stocks."""
        return np.asarray(sum(on_test(series, stock) for stock, series in self.serving.items()))


@dataclass(frozen=True)
class Results:
    """Answers the questions that the tables ask of the finished trainings."""

    plan: Plan
    cache: TrainingCache
    rule: LabelRule

    def of(self, experiment: Experiment, method: Method) -> Result:
        """The method's models in the experiment. Of several ranks, validation picks the best."""
        bases = [self.plan.base(experiment, method, seed) for seed in self.plan.seeds]
        base = list(map(self.cache.evaluation, bases))
        serving = dict.fromkeys(experiment.tested, base)
        chosen = []
        for stocks in experiment.new:
            if candidates := self.candidates(experiment, method, stocks):
                best = max(candidates, key=lambda series: validation_f1(series, stocks).mean())
                serving |= dict.fromkeys(stocks, best)
                chosen.append(best[0])
        ranks = [each.training.recipe.rank for each in chosen if method.kind == "adapter"]
        parameters = sum(each.parameters for each in (base[0], *chosen))
        return Result(serving, parameters, tuple(ranks))

    def candidates(self, experiment: Experiment, method: Method, stocks: Stocks) -> list[Series]:
        """What `Plan.candidates` gives, with each candidate's seeds together."""
        plan = self.plan
        by_seed = [plan.candidates(experiment, method, stocks, seed) for seed in plan.seeds]
        return [list(map(self.cache.evaluation, each)) for each in zip(*by_seed, strict=True)]

    def alone(self, stock: str, method: Method) -> Series:
        """The models that serve the stock in Setup 1, where it alone is new."""
        return self.of(self.plan.setup_1(stock), method).serving[stock]

    def best_method(self, stock: str) -> Method:
        return max(
            self.plan.methods,
            key=lambda method: validation_f1(self.alone(stock, method), [stock]).mean(),
        )

    def naive_calls(self, stock: str) -> NDArray[np.int8]:
        """(events,) the calls of the naive rule, on the test events that have a full window."""
        history = self.cache.dataset.test(stock)
        if self.rule.given:
            call = last_moves(history)
        else:  # a run's last events have no label, so none rolls into the next run
            call = np.roll(labels_of(history, self.rule), self.rule.horizon)
        call = np.where(call == NO_LABEL, FLAT, call)
        return np.where(full_windows(history), call, NO_LABEL).astype(np.int8)

    def naive(self, stocks: Iterable[str]) -> Counts:
        """(1, 3, 3) the naive rule's confusion matrix. There is one, as the rule has no seed."""
        test = self.cache.dataset.test
        counts = [
            scores.confusion(labels_of(test(stock), self.rule), self.naive_calls(stock))
            for stock in stocks
        ]
        return np.asarray(np.sum(counts, 0, keepdims=True))


def on_test(series: Series, stock: str) -> Counts:
    """(seeds, 3, 3) the confusion matrices on a stock's test days."""
    return np.array([evaluation.test[stock] for evaluation in series])


def validation_f1(series: Series, stocks: Iterable[str]) -> scores.Score:
    """(seeds,) the macro-F1 on the validation events of all the stocks together."""
    by_stock = [[evaluation.validation[stock] for evaluation in series] for stock in stocks]
    return scores.macro_f1(np.sum(by_stock, axis=0))
