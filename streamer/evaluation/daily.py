"""A store's scores by symbol and day, as `replay` prints them."""

from datetime import date, timedelta
from itertools import chain, groupby
from typing import Any

from adapters import scores
from adapters.spec import Spec
from streamer.evaluation import class_scores, move_scores
from streamer.evaluation.outcomes import Join, prediction_counts
from streamer.evaluation.rows import SymbolRows, for_each_symbol
from streamer.store.store import Store

Row = dict[str, Any]


def score_rows(store: Store) -> list[Row]:
    """A row for each trading day and symbol, and after each day of several symbols their mean.

    They count all predictions that no model had trained on and that are not excluded.
    """
    join = Join(store, brief=True)
    by_symbol = for_each_symbol(prediction_counts(store), lambda rows: _days(join, rows))
    by_day = sorted(chain.from_iterable(by_symbol), key=lambda row: row["day"])
    rows = []
    for day, group in groupby(by_day, key=lambda row: row["day"]):
        own = list(group)
        rows += own
        if len(own) > 1:
            names = ("r2", *forecasters_of(join.spec))
            mean = {name: _mean([row[name] for row in own]) for name in names}
            events = sum(row["events"] for row in own)
            rows.append({"day": day, "symbol": None, "events": events} | mean)
    return rows


def day_of(number: int) -> date:
    """The date of a trading day that is counted from 1970."""
    return date(1970, 1, 1) + timedelta(number)


def forecasters_of(spec: Spec) -> tuple[str, ...]:
    """The names under which the three forecasters' calls are shown."""
    return ("served", "base", "last_move" if spec.label.given else "naive")


def _days(join: Join, rows: SymbolRows) -> list[Row]:
    """One symbol's rows. An R² is None if the mid never moved."""
    calls = class_scores.confusion_sums(join.spec.label)
    errors = {horizon.name: move_scores.move_sums(horizon, 1) for horizon in join.horizons}
    for events in join.events(rows):
        class_scores.count_calls(calls, events, events.scored, events.calls.T)
        for place, sums in enumerate(errors.values()):
            move_scores.add_errors(sums, events, place, events.expected_bps.T[None, place])
    days = []
    for day in calls.days.keys.tolist():
        of_day = calls.days.at(day)
        r2 = {name: move_scores.first_r2(sums.days.at(day)) for name, sums in errors.items()}
        row = {"day": day_of(day), "symbol": rows.symbol, "events": int(of_day[0]), "r2": r2}
        confusions = class_scores.confusion(of_day)
        for name, counts in zip(forecasters_of(join.spec), confusions, strict=True):
            row[name] = {
                "macro_f1": scores.macro_f1(counts).item(),
                "mcc": scores.mcc(counts).item(),
            }
        days.append(row)
    return days


def _mean(figures: list[Row]) -> Row:
    """The mean of each figure over the symbols that have it."""
    known = {
        name: [each[name] for each in figures if each[name] is not None] for name in figures[0]
    }
    return {name: sum(values) / len(values) if values else None for name, values in known.items()}
