"""A store's scores by symbol and day, as `replay` prints them."""

from datetime import date, timedelta
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamer.evaluation import class_scores, move_scores
from streamer.evaluation.intervals import BlockSums
from streamer.evaluation.outcomes import Join, prediction_counts
from streamer.evaluation.rows import SymbolRows, in_groups
from streamer.store.store import Store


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
