"""The paper's tables of scores."""

from dataclasses import replace

import numpy as np

from adapters import scores
from adapters.recipe import PAPER_SPEC
from adapters.spec import CLASSES
from replay.files.formats.fi2010 import SYMBOLS
from streamer.paper import published
from streamer.paper.dataset import written
from streamer.paper.plan import Experiment, Method
from streamer.paper.result_table import Figure, ResultTable, Row
from streamer.paper.results import Counts, Results, on_test, validation_f1

_AVERAGE = "average"
_SCORES = {
    "accuracy": scores.accuracy,
    "precision": scores.precision,
    "recall": scores.recall,
    "F1": scores.macro_f1,
}


def setup_1(results: Results) -> ResultTable:
    rows: list[Row] = []
    for place, stock in enumerate((*SYMBOLS, _AVERAGE)):
        new_stocks = SYMBOLS if stock == _AVERAGE else [stock]
        experiments = list(map(results.plan.setup_1, new_stocks))
        printed: dict[str, Row] = {
            name: {"paper's F1": f1[place]} for name, f1 in published.SETUP_1_F1.items()
        }
        rows += [{"stock": stock} | row for row in _comparison(results, experiments, printed)]
    note = (
        "The base learns from the four other stocks. "
        "The average is over the stocks, its deviation over the seeds."
    )
    return ResultTable("Setup 1: one new stock (Tables 2-3)", note, rows)


def setup_2(results: Results) -> ResultTable:
    printed: dict[str, Row] = {
        name: {"paper's F1": f1, "paper's parameters": count}
        for name, (f1, count) in published.SETUP_2.items()
    }
    note = (
        "The base learns from stocks 1-3, stocks 4 and 5 get a model each, and all five are "
        "tested. Parameters are those of the base and of what is stored beside it."
    )
    rows = _comparison(results, [results.plan.setup_2()], printed, with_parameters=True)
    return ResultTable("Setup 2: two new stocks (Tables 5-6)", note, rows)


def online(results: Results) -> ResultTable:
    experiment = results.plan.online()
    printed: dict[str, Row] = {name: {"paper's F1": f1} for name, f1 in published.ONLINE_F1.items()}
    note = (
        f"The base learns from {written(experiment.old_days)}, and one model for all five stocks "
        f"from {written(experiment.new_days)}."
    )
    rows = _comparison(results, [experiment], printed)
    return ResultTable("Online learning (Tables 7-8)", note, rows)


def ranks(results: Results) -> ResultTable:
    rows: list[Row] = []
    for method in (method for method in results.plan.methods if method.kind == "adapter"):
        for stock in SYMBOLS:
            chosen = results.alone(stock, method)
            rows += [
                {
                    "method": method.name,
                    "stock": stock,
                    "rank": series[0].training.recipe.rank,
                    "parameters": series[0].parameters,
                    "validation F1": Figure.percent(validation_f1(series, [stock])),
                    "F1": Figure.percent(scores.macro_f1(on_test(series, stock))),
                    "naive F1": Figure.percent(scores.macro_f1(results.naive([stock]))),
                    "chosen": "yes" if series == chosen else None,
                }
                for series in results.candidates(results.plan.setup_1(stock), method, (stock,))
            ]
    note = (
        "Setup 1. The rank with the best mean F1 on validation is chosen. "
        f"Naive: {results.rule.naive_name.lower()}."
    )
    return ResultTable("The adapter's rank (Figures 4-5)", note, rows)


def confusion(results: Results) -> ResultTable:
    rows: list[Row] = []
    for stock in SYMBOLS:
        for name, counts in _best_and_naive(results, stock):
            for truth, label in enumerate(CLASSES):
                called = {
                    f"called {call}": Figure.of(counts[:, truth, place])
                    for place, call in enumerate(CLASSES)
                }
                rows.append({"stock": stock, "method": name, "label": label, **called})
    note = "Events, by the method of Setup 1 that is best on validation."
    return ResultTable("Confusion matrices (Figure 3)", note, rows)


def win_rate(results: Results) -> ResultTable:
    rows: list[Row] = []
    for stock, printed in zip(SYMBOLS, published.WIN_RATE, strict=True):
        (name, counts), (_, naive) = _best_and_naive(results, stock)
        rows.append(
            {
                "stock": stock,
                "method": name,
                "win rate": Figure.percent(scores.win_rate(counts)),
                "naive win rate": Figure.percent(scores.win_rate(naive)),
                "paper's win rate": printed if _comparable(results) else None,
            }
        )
    note = (
        "The share of the calls of up or down that were right, by the method of Setup 1 that is "
        f"best on validation. Naive: {results.rule.naive_name.lower()}."
    )
    return ResultTable("Win rate (Table 4)", note, rows)


def _comparison(
    results: Results,
    experiments: list[Experiment],
    printed: dict[str, Row],
    with_parameters: bool = False,
) -> list[Row]:
    """A row for each method and one for the naive rule, with the experiments' mean scores.

    `printed` has the paper's own figures, by the name of the method.
    """

    def counts(method: Method) -> Counts:
        return np.array([results.of(experiment, method).test for experiment in experiments])

    rows: list[Row] = []
    for method in results.plan.methods:
        own = counts(method)
        result = results.of(experiments[0], method)
        gain = scores.macro_f1(own) - scores.macro_f1(counts(replace(method, kind="base")))
        rows.append(
            {
                "method": method.name,
                **_scores(own),
                "F1 over base": None if method.kind == "base" else Figure.percent(gain.mean(0)),
                "rank": result.ranks if len(experiments) == 1 else (),
                **({"parameters": result.parameters} if with_parameters else {}),
                **(printed.get(method.name, {}) if _comparable(results) else {}),
            }
        )
    naive = np.array([results.naive(experiment.tested) for experiment in experiments])
    return [*rows, {"method": results.rule.naive_name, **_scores(naive)}]


def _scores(counts: Counts) -> Row:
    """The cells of one row, from (experiments, seeds, 3, 3) confusion matrices."""
    return {name: Figure.percent(score(counts).mean(0)) for name, score in _SCORES.items()}


def _best_and_naive(results: Results, stock: str) -> list[tuple[str, Counts]]:
    best = results.best_method(stock)
    return [
        (best.name, on_test(results.alone(stock, best), stock)),
        (results.rule.naive_name, results.naive([stock])),
    ]


def _comparable(results: Results) -> bool:
    """Whether the paper's figures are for the same labels."""
    return results.rule.given and results.rule.horizon == PAPER_SPEC.label.horizon
