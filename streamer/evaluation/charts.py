"""Where things lie in a chart, in percent of its plot, so that it fits a screen of any width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]

    @staticmethod
    def around(title: str, values: Sequence[float | None]) -> "Axis":
        """An axis with round ends and three to seven round ticks."""
        known = [value for value in values if value is not None] or [0.0]
        rough = (max(known) - min(known) or 1) / 6
        exponent = math.floor(math.log10(rough))
        step = next(
            each * 10.0**exponent for each in (1, 2, 5, 10, 20) if each * 10.0**exponent >= rough
        )
        first = math.floor(min(known) / step)
        last = max(math.ceil(max(known) / step), first + 1)
        decimals = max(-math.floor(math.log10(step)), 0)
        ticks = [(each * step, f"{each * step:,.{decimals}f}") for each in range(first, last + 1)]
        return Axis(title, first * step, last * step, ticks)

    @staticmethod
    def of(title: str, names: Sequence[str]) -> "Axis":
        """An axis with the names side by side, at 0, 1, 2 and so on. At most six are written."""
        ticks = list(enumerate(names))[:: math.ceil(len(names) / 6) or 1]
        return Axis(title, -0.5, max(len(names), 1) - 0.5, ticks)

    def percent(self, value: float) -> float:
        return 100 * (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Line:
    name: str
    style: str
    points: Sequence[tuple[float, float | None]]  # None breaks the line
    intervals: Sequence[tuple[float, float, float]] = ()  # across, low, high


@dataclass(frozen=True)
class Chart:
    across: Axis
    up: Axis
    lines: Sequence[Line]
    swaps: Sequence[tuple[float, int]] = ()  # places along the top, each with its count

    @staticmethod
    def fitted(
        across: Axis,
        title: str,
        lines: Sequence[Line],
        with_zero: bool = True,
        lowest: float = -math.inf,
    ) -> "Chart":
        """A chart whose upright axis holds its points down to `lowest`.

        An interval may reach beyond the points by their own range. A wilder one is cut off.
        """
        values = [
            max(value, lowest) for line in lines for _, value in line.points if value is not None
        ]
        values += [0.0] * with_zero
        ends = [end for line in lines for _, *both in line.intervals for end in both]
        if ends:
            low, high = min(values), max(values)
            values += [end for end in ends if max(2 * low - high, lowest) <= end <= 2 * high - low]
        return Chart(across, Axis.around(title, values), lines)

    def cut_off(self, line: Line) -> list[tuple[float, float]]:
        """The points and ends of intervals that lie beyond the plot, and are drawn at its edge."""
        ends = [(across, end) for across, *both in line.intervals for end in both]
        return [
            (across, up)
            for across, up in [*line.points, *ends]
            if up is not None and not -0.01 <= self.up.percent(up) <= 100.01
        ]

    def x(self, value: float) -> float:
        return round(self.across.percent(value), 2)

    def y(self, value: float) -> float:
        return round(min(max(100 - self.up.percent(value), 0), 100), 2)

    def path(self, line: Line) -> str:
        steps = []
        is_drawing = False
        for across, up in line.points:
            if up is not None:
                steps.append(f"{'L' if is_drawing else 'M'}{self.x(across)} {self.y(up)}")
            is_drawing = up is not None
        return "".join(steps)
