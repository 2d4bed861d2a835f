"""The tables of the forecast benchmark."""

from dataclasses import dataclass

import numpy as np
from rich.table import Table

from adapters import scores
from adapters.recipe import DEFAULT_SPEC
from benchmarks.forecasts import markets

FIRST_EVENTS = 1_000


@dataclass
class Result:
    """One market's figures. Each is a mean over the seeds, and so are the ends of an interval."""

    market: str
    compared: dict  # forecaster: (3,) R² at the two compared horizons and macro-F1, in percent
    honesty: dict  # horizon: our R² (first events, all events, scored events) and slope, each (3,)

    @staticmethod
    def of(task, answers):
        compared = {
            name: np.mean([_compared(task, answer) for answer in seeds], 0)
            for name, seeds in answers.items()
        }
        honesty = {
            horizon.name: np.mean([_honesty(task, answer, index) for answer in answers["ours"]], 0)
            for index, horizon in enumerate(DEFAULT_SPEC.horizons)
            if "ours" in answers and np.nan_to_num(task.moves[task.scored, index]).any()
        }
        return Result(task.history.symbol, compared, honesty)

    @property
    def kind(self):
        return self.market if self.market.startswith("cme") else self.market.partition("_")[0]


def _compared(task, answer):
    r2 = [task.move_scores(answer, horizon, task.scored)[0][0] for horizon in task.compared]
    has_calls = (answer.calls >= 0).any()
    return 100 * np.array([*r2, scores.macro_f1(task.confusion(answer)) if has_calls else np.nan])


def _honesty(task, answer, horizon):
    first = task.answerable[task.answerable < FIRST_EVENTS]
    spans = [task.move_scores(answer, horizon, rows) for rows in (first, task.answerable)]
    r2, slope = task.move_scores(answer, horizon, task.scored)
    return [*(100 * np.array(span[0]) for span in spans), 100 * np.array(r2), slope]


def comparison(results):
    """A mean counts each kind of market once. Without a nightly fit, the single one stands in."""
    names = list(dict.fromkeys(name for result in results for name in result.compared))
    table = Table("Market", *names, title="R² at the two horizons, and macro-F1, in percent")
    kinds = {}
    for result in results:
        table.add_row(result.market, *(_triple(result.compared.get(name)) for name in names))
        if markets.is_typical(result.market):
            stand_in = result.compared.get("lightgbm", np.full(3, np.nan))
            row = [result.compared.get(name, stand_in) for name in names]
            kinds.setdefault(result.kind, []).append(row)
    if not kinds:
        return table
    table.add_section()
    for kind, rows in kinds.items():
        table.add_row(kind, *map(_triple, np.mean(rows, 0)))
    means = np.mean([np.mean(rows, 0) for rows in kinds.values()], 0)
    r2 = means[:, :2].mean(1)
    table.add_section()
    table.add_row("Mean R²", *(f"{value:.2f}" for value in r2))
    table.add_row(f"R² of {names[0]} over it", *(f"{r2[0] / value:.2f}" for value in r2))
    table.add_row("Mean macro-F1", *(f"{value:.2f}" for value in means[:, 2]))
    return table


def honesty(results):
    """A bound is missed only where the whole interval lies outside it."""
    headings = (f"R², first {FIRST_EVENTS:,}", "R², all", "R², scored", "Slope, scored")
    table = Table("Market", "Horizon", *headings, "Missed", title="Ours, with 95% intervals")
    for result in results:
        for horizon, (*r2, slope) in result.honesty.items():
            missed = ["R² under -1%"] * any(high < -1 for _, _, high in r2)
            missed += ["slope"] * bool(r2[-1][0] > 2 and (slope[2] < 0.8 or slope[1] > 1.25))
            cells = [_interval(*figure, 1) for figure in r2]
            table.add_row(result.market, horizon, *cells, _interval(*slope, 2), ", ".join(missed))
    return table


def _triple(figures):
    if figures is None:
        return ""
    return " / ".join(f"{figure:.1f}" for figure in figures if np.isfinite(figure))


def _interval(value, low, high, digits):
    return f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
