"""The report's charts, drawn from its summary."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from replay.market.hours import DAY_NS
from streamer.evaluation.charts import Axis, Chart, Line
from streamer.evaluation.class_scores import BANDS
from streamer.evaluation.intervals import FEWEST_EVENTS, Estimates
from streamer.evaluation.peers import PEERS
from streamer.evaluation.summary import HorizonSummary, Summary

STRATEGY_NAMES = {"free": "served, at the mid and with no fee"}  # where the key does not say it


def time_chart(summary: Summary, figure: str, title: str, with_zero: bool) -> Chart:
    """One figure of `summary.over_time` in percent, with the swaps along the top."""
    over_time = summary.over_time
    heading, pattern = "Trading day", "%b %d"
    if over_time["period_ns"] != DAY_NS:
        heading = f"Stretches of {_duration(over_time['period_ns'])}, by their start (UTC)"
        pattern = "%b %d %H:%M" if len(summary.days) > 1 else "%T"
    axis = Axis.of(heading, [utc_time(each, pattern) for each in over_time["periods_from_ns"]])
    lines = []
    for name, values in over_time[figure].items():
        percents = [None if value is None else 100 * value for value in values]
        lines.append(Line(STRATEGY_NAMES.get(name, name), name, list(enumerate(percents))))
    swaps = [(place, count) for place, count in enumerate(over_time["swaps"]) if count]
    return replace(Chart.fitted(axis, title, lines, with_zero), swaps=swaps)


def r2_chart(horizons: Sequence[HorizonSummary]) -> Chart:
    names = {"served": "served", **PEERS}
    figures = [each.r2 for each in horizons]
    best = max(each[name].value for each in figures if each for name in names)
    # R² has no lower end, and one bad fit must not flatten the others.
    return _by_horizon(horizons, figures, names, "R² (%)", 100, lowest=-max(100 * best, 5))


def markout_chart(horizons: Sequence[HorizonSummary]) -> Chart:
    names = {"any": "fills that remain", "all": "all fills"}
    figures = [each.maker["markouts_bps"] for each in horizons]
    return _by_horizon(horizons, figures, names, "Markout (bps)", 1)


def decile_chart(summary: HorizonSummary) -> Chart:
    points = [(each["expected_bps"], each["realised_bps"]) for each in summary.deciles]
    ends = [points[0][0], points[-1][0]]
    lines = [
        Line(f"tenths of the forecasts at {summary.name}", "served", points),
        Line("true to size", "guide", [(end, end) for end in ends]),
    ]
    return Chart.fitted(Axis.around("Expected move (bps)", ends), "Realised move (bps)", lines)


def calibration_chart(summary: Summary) -> Chart:
    lines = []
    for name, bands in summary.calibration.items():
        points = [
            (100 * band["sum_probability"] / events, 100 * band["came_true"] / events)
            for band in bands
            if (events := band["events"]) >= FEWEST_EVENTS
        ]
        lines.append(Line(name, name, points))
    lines.append(Line("perfect", "guide", [(0, 0), (100, 100)]))
    return Chart.fitted(Axis.around("Probability given (%)", [0, 100]), "Came true (%)", lines)


def confidence_chart(summary: Summary, fee_bps: float) -> Chart:
    moves = []
    costs = []
    for band in summary.confidence:
        if band["calls"] >= FEWEST_EVENTS:
            middle = 100 * (band["from_probability"] + 0.5 / BANDS)
            moves.append((middle, band["sum_move_bps"] / band["calls"]))
            costs.append((middle, band["sum_spread_bps"] / band["calls"] + 2 * fee_bps))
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
        known = [(at + shift, each[key]) for at, each in enumerate(figures) if each]
        points = [(across, scale * each.value) for across, each in known]
        intervals = [(across, scale * each.low, scale * each.high) for across, each in known]
        lines.append(Line(name, key, points, intervals))
    axis = Axis.of("Horizon", [each.name for each in horizons])
    return Chart.fitted(axis, title, lines, lowest=lowest)


def _duration(length_ns: int) -> str:
    seconds = length_ns / 1e9
    unit, name = (3_600, "h") if seconds >= 3_600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"{seconds / unit:.3g} {name}"
