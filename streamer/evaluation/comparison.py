"""Stores and tables of forecasts side by side, on the events that all of them scored.

The first store gives the outcomes, so every contender is judged against the same truth. Each
difference is taken block by block, which cancels what the market did to all of them.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from adapters.spec import NO_LABEL
from replay.errors import first_few
from replay.files.options import ReadOptions
from streamer.errors import StreamerError
from streamer.evaluation import class_scores, move_scores
from streamer.evaluation.contenders import StoreContender, TableContender, comparable
from streamer.evaluation.intervals import BlockSums, Estimate, Statistic, mean_over_symbols
from streamer.evaluation.outcomes import Join
from streamer.evaluation.rows import RowStream, SymbolRows, for_each_symbol

Contender = StoreContender | TableContender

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

    The other options say how to read the files. `since_ns` leaves out earlier events. If a store
    is a fork that has served anything since, it defaults to the time of the fork.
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

    truth = stores[0].join
    callers = [each for each in stores if _labels(each.join) == _labels(truth)]
    horizons = sorted({horizon for each in contenders for horizon in each.horizons})
    join = Join(truth.store, horizons if truth.spec.priced else (), brief=True)
    judge = _Judge(join, contenders, callers)
    notes = judge.notes()
    if since_ns is None and (since_ns := _after_fork(stores)):
        notes.append(
            f"Events up to {np.datetime64(since_ns, 'ns').astype('M8[s]')} are left out, since a "
            "fork has copied their predictions. --since sets another start."
        )
    symbols = list(for_each_symbol(counts, judge.score, start_ns=since_ns))
    events = int(sum(sums[0].total[0] for sums in symbols))
    if not events:
        raise StreamerError(
            "no event was scored by all of them; events match by symbol and by their exact time"
        )
    return SideBySide(
        events=events,
        forecasts={each.name: sum(each.counts.values()) for each in contenders},
        scores=judge.contests(symbols),
        settings=_differences(stores),
        notes=notes,
    )


class _Judge:
    """Decides who takes part in which score, and sums their results.

    A symbol's sums are those of the classes, then those of each horizon.
    """

    def __init__(
        self, join: Join, contenders: Sequence[Contender], callers: Sequence[StoreContender]
    ) -> None:
        """`callers` are the stores whose classes mean the same. `join` reads the first of them."""
        self._join = join
        self._contenders = contenders
        self._callers = [each.name for each in callers]
        self._forecasters = {
            horizon: [each.name for each in contenders if horizon in each.horizons]
            for horizon in join.horizons
        }

    def score(self, rows: SymbolRows) -> list[BlockSums]:
        streams = {
            each.name: RowStream(each.forecasts(rows), each.schema, "ts")
            for each in self._contenders
            if each.name != self._callers[0]
        }
        sums = [class_scores.confusion_sums(self._join.spec.label, len(self._callers))]
        sums += [move_scores.move_sums(at, len(names)) for at, names in self._forecasters.items()]
        for events in comparable(self._join, rows):
            others = {name: stream.at(events.ts_ns) for name, stream in streams.items()}
            common = np.ones(len(events), np.bool_)
            for each in others.values():
                common &= each["ts"].is_valid().to_numpy()
            calls = [others[name]["call"].fill_null(NO_LABEL) for name in self._callers[1:]]
            class_scores.count_calls(
                sums[0], events, common, np.stack([events.calls[:, 0], *calls])
            )
            for place, (horizon, names) in enumerate(self._forecasters.items()):
                own = events.expected_bps[:, place]
                given = [others[name][horizon.field] if name in others else own for name in names]
                move_scores.add_errors(sums[1 + place], events, place, np.stack(given), common)
        return sums

    def contests(self, symbols: Sequence[list[BlockSums]]) -> list[Contest]:
        """A score that only one of several contenders has is left out."""
        scores = [("macro_f1", self._callers, class_scores.f1_figures)]
        for horizon, names in self._forecasters.items():
            scores.append((f"r2_{horizon.name}", names, move_scores.r2_figures))
        return [
            _contest(score, names, [sums[place] for sums in symbols], figures_of)
            for place, (score, names, figures_of) in enumerate(scores)
            if len(names) >= min(len(self._contenders), 2)
        ]

    def notes(self) -> list[str]:
        """Why a contender lacks a score."""
        notes = [
            f"{each.name} has no macro-F1, as its labels or sampling are not the first store's."
            for each in self._contenders
            if isinstance(each, StoreContender) and each.name not in self._callers
        ]
        for each in self._contenders:
            if lacking := [at.name for at in self._forecasters if at not in each.horizons]:
                notes.append(f"{each.name} has no forecasts at {', '.join(lacking)}.")
        return notes


def _contest(
    score: str,
    names: Sequence[str],
    symbols: Sequence[BlockSums],
    figures_of: Callable[[Sequence[str]], Statistic],
) -> Contest:
    """The figures go by the contenders' numbers, since a store may have any name."""
    figures = mean_over_symbols(symbols, figures_of([str(number) for number in range(len(names))]))
    if figures is None:
        return Contest(score, int(sum(sums.total[0] for sums in symbols)), 0, [])
    standings = []
    for number, name in enumerate(names):
        behind = figures.estimates.get(f"over_{number}")
        ahead = Estimate(-behind.value, -behind.high, -behind.low) if behind else None
        standings.append(Standing(name, figures[str(number)], ahead))
    return Contest(score, figures.events, figures.symbols, standings)


def _after_fork(stores: Sequence[StoreContender]) -> int | None:
    """The first time after the history that a fork has copied, if every store has gone past it.

    That history is the same in both stores, and a long one would drown what came after it.
    """
    forked_ns = max(each.join.policy.forked_ns for each in stores)
    if len(stores) < 2 or not forked_ns:
        return None
    files = [each.join.store.live_files("predictions") for each in stores]
    have_gone_on = all(any(file.max_ns > forked_ns for file in own) for own in files)
    return forked_ns + 1 if have_gone_on else None


def _symbols_held(contender: Contender) -> str:
    return f"{contender.name} has {first_few(sorted(contender.counts)) or 'none'}"


def _labels(join: Join) -> tuple[object, ...]:
    """What decides an event's label."""
    return join.spec.label, join.policy.sample


def _differences(stores: Sequence[StoreContender]) -> dict[str, dict[str, Any]]:
    settings = {each.name: each.settings() for each in stores}
    differences = {}
    for setting in sorted(set().union(*settings.values())):
        values = [own.get(setting) for own in settings.values()]
        if any(value != values[0] for value in values):
            differences[setting] = dict(zip(settings, values, strict=True))
    return differences
