"""The report's charts, from its evidence and their summary."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES
from replay.market.hours import DAY_NS
from streamer.evaluation.charts import Axis, Chart, Line
from streamer.evaluation.class_scores import BANDS, class_figures
from streamer.evaluation.evidence import STRATEGIES, Evidence
from streamer.evaluation.intervals import (
    FEWEST_EVENTS,
    BlockSums,
    Estimates,
    KeyedSums,
    means_by_key,
)
from streamer.evaluation.peers import PEERS
from streamer.evaluation.summary import HorizonSummary

_FEWEST_DAYS = 5  # with fewer, the charts go by shorter stretches


class Timeline:
    """The axis of the charts over time: trading days, or equal stretches if there are few days."""

    def __init__(self, evidence: Evidence) -> None:
        self._symbols = evidence.symbols
        scored = [each.classes for each in self._symbols]
        swaps = [swap for each in self._symbols for swap in each.swaps]
        days = KeyedSums.added([each.days for each in scored]).keys
        self._by_day = len(days) >= _FEWEST_DAYS
        if self._by_day:
            self._length_ns = DAY_NS
            self._keys = days.tolist()
            title = "Trading day"
            self._swaps = Counter(swap.day for swap in swaps)
        else:
            blocks = BlockSums.pooled(scored)
            self._length_ns = blocks.length_ns
            self._keys = blocks.keys.tolist()
            title = f"Stretches of {_duration(blocks.length_ns)}, by their start (UTC)"
            self._swaps = Counter(swap.ts_ns // blocks.length_ns for swap in swaps)
        pattern = "%b %d" if self._by_day else "%b %d %H:%M" if len(days) > 1 else "%T"
        self.starts_ns = [key * self._length_ns for key in self._keys]
        names = [utc_time(start_ns, pattern) for start_ns in self.starts_ns]
        self._axis = Axis.of(title, names)

    def f1_chart(self, names: Mapping[str, str]) -> Chart:
        means = means_by_key(self._along([each.classes for each in self._symbols]), class_figures)
        lines = []
        for name in FORECASTERS:
            values = [100 * means[key][name] if key in means else None for key in self._keys]
            lines.append(Line(names[name], name, list(enumerate(values))))
        return self._chart("Macro-F1 (%)", lines, with_zero=False)

    def paper_rule_chart(self, names: Mapping[str, str]) -> Chart:
        lines = []
        for place, name in enumerate(STRATEGIES):
            trades = KeyedSums.added(
                self._along([each.paper_rule[place] for each in self._symbols])
            )
            gains_bps = [trades.sums[trades.keys <= key, 1].sum() for key in self._keys]
            lines.append(Line(names[name], name, list(enumerate(np.divide(gains_bps, 100)))))
        return self._chart("Sum of the trades' returns (%)", lines, with_zero=True)

    def _along(self, symbols: Sequence[BlockSums]) -> list[KeyedSums]:
        return [each.days if self._by_day else each.lengthened(self._length_ns) for each in symbols]

    def _chart(self, title: str, lines: list[Line], with_zero: bool) -> Chart:
        counts = [(place, self._swaps[key]) for place, key in enumerate(self._keys)]
        chart = Chart.fitted(self._axis, title, lines, with_zero)
        return replace(chart, swaps=[(place, count) for place, count in counts if count])


def r2_chart(horizons: Sequence[HorizonSummary]) -> Chart:
    names = {"served": "served", **PEERS}
    figures = [each.r2 for each in horizons]
    best = max(each.estimates[name].value for each in figures if each for name in names)
    # R² has no lower end, and one bad fit must not flatten the others.
    return _by_horizon(horizons, figures, names, "R² (%)", 100, lowest=-max(100 * best, 5))


def markout_chart(horizons: Sequence[HorizonSummary]) -> Chart:
    names = {"any": "fills that remain", "all": "all fills"}
    figures = [each.maker.figures for each in horizons]
    return _by_horizon(horizons, figures, names, "Markout (bps)", 1)


def decile_chart(summary: HorizonSummary) -> Chart:
    assert summary.deciles is not None
    points = [(forecast, moved) for forecast, moved in summary.deciles.tolist()]
    ends = [points[0][0], points[-1][0]]
    lines = [
        Line(f"tenths of the forecasts at {summary.horizon.name}", "served", points),
        Line("true to size", "guide", [(end, end) for end in ends]),
    ]
    return Chart.fitted(Axis.around("Expected move (bps)", ends), "Realised move (bps)", lines)


def calibration_chart(evidence: Evidence) -> Chart:
    lines = []
    for name, bands in zip(CLASSES, evidence.pooled.calibration.tolist(), strict=True):
        points = [
            (100 * given / events, 100 * true / events)
            for events, given, true in bands
            if events >= FEWEST_EVENTS
        ]
        lines.append(Line(name, name, points))
    lines.append(Line("perfect", "guide", [(0, 0), (100, 100)]))
    return Chart.fitted(Axis.around("Probability given (%)", [0, 100]), "Came true (%)", lines)


def confidence_chart(evidence: Evidence) -> Chart:
    moves = []
    costs = []
    for band, (calls, _, move_bps, spread_bps) in enumerate(evidence.pooled.confidence.tolist()):
        if calls >= FEWEST_EVENTS:
            middle = 100 * (band + 0.5) / BANDS
            moves.append((middle, move_bps / calls))
            costs.append((middle, spread_bps / calls + 2 * evidence.terms.fee_bps))
    lines = [
        Line("move in the called direction", "served", moves),
        Line("cost of a round trip", "down", costs),
    ]
    across = Axis.around("Probability of the called class (%)", [0, 100])
    return Chart.fitted(across, "Basis points", lines)


def utc_time(ts_ns: int, pattern: str = "%F %T") -> str:
    return datetime.fromtimestamp(ts_ns // 10**9, UTC).strftime(pattern)


def _by_horizon(
    horizons: Sequence[HorizonSummary],
    figures: Sequence[Estimates | None],
    names: Mapping[str, str],
    title: str,
    scale: float,
    lowest: float = -math.inf,
) -> Chart:
    """A line with intervals for each named figure, set a little apart so that all can be seen."""
    lines = []
    for order, (key, name) in enumerate(names.items()):
        shift = 0.05 * (order - (len(names) - 1) / 2)
        known = [(at + shift, each.estimates[key]) for at, each in enumerate(figures) if each]
        points = [(across, scale * each.value) for across, each in known]
        intervals = [(across, scale * each.low, scale * each.high) for across, each in known]
        lines.append(Line(name, key, points, intervals))
    axis = Axis.of("Horizon", [each.horizon.name for each in horizons])
    return Chart.fitted(axis, title, lines, lowest=lowest)


def _duration(length_ns: int) -> str:
    seconds = length_ns / 1e9
    unit, name = (3_600, "h") if seconds >= 3_600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"{seconds / unit:.3g} {name}"
