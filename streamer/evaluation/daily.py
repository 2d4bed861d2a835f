"""A store's scores by symbol and day, as `replay` prints them."""

from datetime import date, timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters import scores
from adapters.spec import Spec
from streamer.evaluation import class_scores, move_scores
from streamer.evaluation.intervals import BlockSums
from streamer.evaluation.outcomes import Join, prediction_counts
from streamer.evaluation.rows import SymbolRows, in_groups
from streamer.store.store import Store

Row = dict[str, Any]


class DayScores(NamedTuple):
    symbol: str
    day: date
    confusion: NDArray[np.int64]  # (forecaster, label, call)
    r2: dict[str, float | None]  # by the horizon's name; None if the mid never moved


def daily_scores(store: Store) -> list[DayScores]:
    """The scores by trading day, then by symbol.

    They count all predictions that no model had trained on and that are not excluded.
    """
    join = Join(store)
    names = [horizon.name for horizon in join.horizons]

    def score(symbols: list[str]) -> list[tuple[str, BlockSums, list[BlockSums]]]:
        rows = SymbolRows(store, symbols)
        return [(symbol, *_symbol_sums(join, rows, symbol)) for symbol in symbols]

    found = [each for group in in_groups(prediction_counts(store), score) for each in group]
    days = []
    for symbol, confusion, errors in found:
        r2_by_day = [
            {day: move_scores.first_r2(sums) for day, sums in each.days.items()} for each in errors
        ]
        for day, sums in confusion.days.items():
            counts = class_scores.confusion(sums).astype(np.int64)
            r2 = {name: each.get(day) for name, each in zip(names, r2_by_day, strict=True)}
            days.append(DayScores(symbol, day_of(day), counts, r2))

    return sorted(days, key=lambda each: (each.day, each.symbol))


def day_of(number: int) -> date:
    """The date of a trading day that is counted from 1970."""
    return date(1970, 1, 1) + timedelta(number)


def _symbol_sums(join: Join, rows: SymbolRows, symbol: str) -> tuple[BlockSums, list[BlockSums]]:
    confusion = class_scores.confusion_sums(join.spec.label)
    errors = [move_scores.move_sums(horizon, 1) for horizon in join.horizons]
    for chunk in join.chunks(rows, symbol):
        events = chunk.events
        class_scores.count_calls(confusion, events, events.scored, events.calls)
        for place, sums in enumerate(errors):
            move_scores.add_errors(sums, events, place, [events.expected_bps[:, place]])
    return confusion, errors


def forecasters_of(spec: Spec) -> tuple[str, ...]:
    """The names under which the three forecasters' calls are shown."""
    return ("served", "base", "last_move" if spec.label.given else "naive")


def score_rows(store: Store) -> list[Row]:
    """A row for each day and symbol, and after each day of several symbols their mean."""
    forecasters = forecasters_of(store.load(store.policy().bases[-1]).spec)
    by_day: dict[date, list[Row]] = {}
    for symbol, day, confusion, r2 in daily_scores(store):
        row = {"day": day, "symbol": symbol, "events": int(confusion[0].sum()), "r2": r2}
        by_day.setdefault(day, []).append(row | _class_scores(confusion, forecasters))
    rows = []
    for of_day in by_day.values():
        rows += of_day
        if len(of_day) > 1:
            mean = {name: _mean([row[name] for row in of_day]) for name in ("r2", *forecasters)}
            events = sum(row["events"] for row in of_day)
            rows.append({"day": of_day[0]["day"], "symbol": None, "events": events} | mean)
    return rows


def _class_scores(confusion: NDArray[np.int64], forecasters: tuple[str, ...]) -> Row:
    figures = zip(scores.macro_f1(confusion).tolist(), scores.mcc(confusion).tolist(), strict=True)
    return {
        name: {"macro_f1": macro_f1, "mcc": mcc}
        for name, (macro_f1, mcc) in zip(forecasters, figures, strict=True)
    }


def _mean(figures: list[Row]) -> Row:
    """The mean of each figure over the symbols that have it."""
    known = {
        name: [each[name] for each in figures if each[name] is not None] for name in figures[0]
    }
    return {name: sum(values) / len(values) if values else None for name, values in known.items()}
