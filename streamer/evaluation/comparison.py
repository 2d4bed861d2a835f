"""Stores and tables of forecasts side by side, on the events that all of them scored.

The first store gives the outcomes, so every contender is judged against the same truth. Each
difference is taken block by block, which cancels what the market did to all of them.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from adapters.spec import NO_LABEL
from replay.errors import first_few
from replay.files.options import ReadOptions
from streamer.errors import StreamerError
from streamer.evaluation import class_scores, move_scores
from streamer.evaluation.contenders import Contender, StoreContender, TableContender, comparable
from streamer.evaluation.intervals import BlockSums, Estimate, Statistic, mean_over_symbols
from streamer.evaluation.outcomes import Events, Join
from streamer.evaluation.rows import RowStream, SymbolRows, in_groups

_DEFAULTS = ReadOptions()


class Standing(msgspec.Struct):
    """A contender's score, and its lead over the first contender that has this score."""

    name: str
    score: Estimate
    difference: Estimate | None


class Contest(msgspec.Struct):
    """One score, as a mean over symbols. It has no standings if there is too little data."""

    score: str  # macro_f1, or r2_ and a horizon
    events: int
    symbols: int
    standings: list[Standing]


class SideBySide(msgspec.Struct):
    events: int  # that all contenders scored
    forecasts: dict[str, int]  # the rows that each contender has in all
    scores: list[Contest]
    settings: dict[str, dict[str, Any]]  # those in which the stores differ, by setting and store
    notes: list[str]


def compare(
    locations: Sequence[str], options: ReadOptions = _DEFAULTS, since_ns: int | None = None
) -> SideBySide:
    """Compare stores and files of forecasts, on all their common symbols or on `options.symbol`.

    The other options say how to read the files. `since_ns` leaves out earlier events, such as the
    history that a fork shares with its origin.
    """
    symbol = options.symbol
    if len(set(locations)) < len(locations):
        raise StreamerError("each store or table can be given only once")
    contenders: list[Contender] = [
        TableContender(Path(each), options) if Path(each).is_file() else StoreContender(each)
        for each in locations
    ]
    stores = [each for each in contenders if isinstance(each, StoreContender)]
    if not stores:
        raise StreamerError("give at least one store, from which the outcomes are taken")
    judge = _Judge(contenders, stores, since_ns)
    common = set.intersection(*(set(each.counts) for each in contenders))
    counts = {
        name: max(each.counts[name] for each in contenders)
        for name in common
        if symbol in (None, name)
    }
    if not counts:
        missing = f"forecasts of {symbol!r}" if symbol else "a symbol"
        held = "; ".join(map(_symbols_held, contenders))
        raise StreamerError(f"{' and '.join(locations)} do not have {missing} in common: {held}")
    symbols = [each for group in in_groups(counts, judge.score) for each in group]
    events = int(sum(sums[0].total()[0] for sums in symbols))
    if not events:
        raise StreamerError(
            "no event was scored by all of them; events match by symbol and by their exact time"
        )
    return SideBySide(
        events=events,
        forecasts={each.name: sum(each.counts.values()) for each in contenders},
        scores=list(judge.contests(symbols)),
        settings=_differences(stores),
        notes=judge.notes(),
    )


class _Judge:
    """Decides who takes part in which score, and sums their results.

    A symbol's sums are those of the classes, then those of each horizon.
    """

    def __init__(
        self,
        contenders: Sequence[Contender],
        stores: Sequence[StoreContender],
        since_ns: int | None,
    ) -> None:
        self._since_ns = since_ns
        self._contenders = contenders
        self._truth = stores[0]
        self._callers = [each.name for each in stores if _labels(each) == _labels(self._truth)]
        self._other_labels = [each.name for each in stores if each.name not in self._callers]
        horizons = sorted({horizon for each in contenders for horizon in each.horizons})
        self._forecasters = {
            horizon: [each.name for each in contenders if horizon in each.horizons]
            for horizon in horizons
            if self._truth.join.spec.priced
        }
        self._join = Join(self._truth.store, list(self._forecasters))

    def score(self, symbols: list[str]) -> list[list[BlockSums]]:
        rows = SymbolRows(self._truth.store, symbols, start_ns=self._since_ns)
        others = [each for each in self._contenders if each is not self._truth]
        forecasts = [each.forecasts(symbols, self._since_ns) for each in others]
        found = []
        for symbol in symbols:
            streams = {
                each.name: RowStream(next(own), each.schema, "ts")
                for each, own in zip(others, forecasts, strict=True)
            }
            sums = [class_scores.confusion_sums(self._join.spec.label, len(self._callers))]
            sums += [
                move_scores.move_sums(key, len(names)) for key, names in self._forecasters.items()
            ]
            for events in comparable(chunk.events for chunk in self._join.chunks(rows, symbol)):
                matched = {name: stream.at(events.ts_ns) for name, stream in streams.items()}
                self._add(sums, events, matched)
            found.append(sums)
        return found

    def contests(self, symbols: Sequence[list[BlockSums]]) -> Iterator[Contest]:
        """A score that only one of several contenders has is left out."""
        scores = {"macro_f1": (self._callers, class_scores.f1_figures)}
        for horizon, names in self._forecasters.items():
            scores[f"r2_{horizon.name}"] = (names, move_scores.r2_figures)
        for place, (score, (names, figures_of)) in enumerate(scores.items()):
            if len(names) >= min(len(self._contenders), 2):
                statistic = figures_of([str(number) for number in range(len(names))])
                yield _contest(score, names, [sums[place] for sums in symbols], statistic)

    def notes(self) -> list[str]:
        """Why a contender lacks a score."""
        notes = [
            f"{name} has no macro-F1, as its labels or sampling are not the first store's."
            for name in self._other_labels
        ]
        for each in self._contenders:
            lacking = [
                horizon.name for horizon in self._forecasters if horizon not in each.horizons
            ]
            if lacking:
                notes.append(f"{each.name} has no forecasts at {', '.join(lacking)}.")
        return notes

    def _add(self, sums: list[BlockSums], events: Events, matched: dict[str, pa.Table]) -> None:
        common = np.ones(len(events), np.bool_)
        for rows in matched.values():
            common &= rows["ts"].is_valid().to_numpy()
        calls = [matched[name]["call"].fill_null(NO_LABEL).to_numpy() for name in self._callers[1:]]
        class_scores.count_calls(sums[0], events, common, np.stack([events.calls[:, 0], *calls]).T)
        for place, (horizon, names) in enumerate(self._forecasters.items()):
            forecasts = [
                matched[name][horizon.field].to_numpy()
                if name in matched
                else events.expected_bps[:, place]
                for name in names
            ]
            forecasts[0] = np.where(common, forecasts[0], np.float32("nan"))
            move_scores.add_errors(sums[1 + place], events, place, forecasts)


def _contest(
    score: str, names: Sequence[str], symbols: Sequence[BlockSums], statistic: Statistic
) -> Contest:
    """`statistic` names the contenders by their numbers."""
    figures = mean_over_symbols(symbols, statistic)
    if figures is None:
        return Contest(score, int(sum(sums.total()[0] for sums in symbols)), 0, [])
    standings = []
    for number, name in enumerate(names):
        behind = figures.estimates.get(f"over_{number}")
        ahead = Estimate(-behind.value, -behind.high, -behind.low) if behind else None
        standings.append(Standing(name, figures.estimates[str(number)], ahead))
    return Contest(score, figures.events, figures.symbols, standings)


def _symbols_held(contender: Contender) -> str:
    return f"{contender.name} has {first_few(sorted(contender.counts)) or 'none'}"


def _labels(store: StoreContender) -> tuple[object, ...]:
    """What decides an event's label."""
    return store.join.spec.label, store.join.policy.sample


def _differences(stores: Sequence[StoreContender]) -> dict[str, dict[str, Any]]:
    settings = {each.name: each.settings() for each in stores}
    differences = {}
    for setting in sorted(set().union(*settings.values())):
        values = [own.get(setting) for own in settings.values()]
        if any(value != values[0] for value in values):
            differences[setting] = dict(zip(settings, values, strict=True))
    return differences
