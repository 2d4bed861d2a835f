"""Where things lie in a chart. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 34, 24, 44  # margins


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]

    @staticmethod
    def around(title: str, values: Sequence[float | None]) -> "Axis":
        """With round ends and about five round ticks."""
        known = [value for value in values if value is not None] or [0.0]
        rough = (max(known) - min(known) or 1) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
        first = math.floor(min(known) / step)
        last, decimals = (
            max(math.ceil(max(known) / step), first + 1),
            max(-math.floor(math.log10(step)), 0),
        )
        ticks = [(each * step, f"{each * step:,.{decimals}f}") for each in range(first, last + 1)]
        return Axis(title, first * step, last * step, ticks)

    @staticmethod
    def of(title: str, names: Sequence[str], most_ticks: int) -> "Axis":
        """The names side by side, at 0, 1, 2 and so on."""
        return Axis(
            title, -0.5, len(names) - 0.5, list(enumerate(names))[:: len(names) // most_ticks + 1]
        )

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Line:
    name: str
    style: str
    points: Sequence[tuple[float, float | None]]  # None breaks the line


@dataclass(frozen=True)
class Chart:
    across: Axis
    up: Axis
    lines: Sequence[Line]
    marks: Sequence[tuple[float, str]] = ()  # places along the top, each with its text
    width: int = 960
    height: int = 300

    def x(self, value: float) -> float:
        return round(_LEFT + self.across.share(value) * (self.width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(
            self.height - _BOTTOM - self.up.share(value) * (self.height - _TOP - _BOTTOM), 1
        )

    def path(self, line: Line) -> str:
        steps, drawing = [], False
        for across, up in line.points:
            if up is not None:
                steps.append(f"{'L' if drawing else 'M'}{self.x(across)} {self.y(up)}")
            drawing = up is not None
        return "".join(steps)
