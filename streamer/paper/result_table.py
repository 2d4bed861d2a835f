"""A table of results, as text and as data."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike


class Figure(Struct, frozen=True):
    """One score over the seeds."""

    mean: float
    deviation: float | None  # of a sample; None for one value
    by_seed: list[float]

    @classmethod
    def of(cls, by_seed: ArrayLike) -> Self:
        values = np.asarray(by_seed, np.float64)
        deviation = float(values.std(ddof=1)) if len(values) > 1 else None
        return cls(float(values.mean()), deviation, values.tolist())

    @classmethod
    def percent(cls, shares: ArrayLike) -> Self:
        return cls.of(100 * np.asarray(shares))


Cell = Figure | str | int | float | tuple[int, ...] | None
Row = dict[str, Cell]


@dataclass(frozen=True)
class ResultTable:
    """One of the paper's tables. A row maps the names of its columns to its cells."""

    title: str
    note: str
    rows: list[Row] = field(repr=False)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that at least one row fills."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) not in (None, ()) for row in self.rows)]

    def holds_text(self, column: str) -> bool:
        return any(isinstance(row.get(column), str) for row in self.rows)

    def texts(self) -> list[list[str]]:
        columns = self.columns
        return [[_text(row.get(column)) for column in columns] for row in self.rows]

    def markdown(self) -> str:
        rule = ["---" if self.holds_text(column) else "---:" for column in self.columns]
        lines = "\n".join(
            f"| {' | '.join(cells)} |" for cells in (self.columns, rule, *self.texts())
        )
        return f"## {self.title}\n\n{lines}\n\n{self.note}\n"


def _text(cell: Cell) -> str:
    match cell:
        case None | ():
            return "-"
        case Figure(mean, deviation):
            return f"{mean:,.1f}" + ("" if deviation is None else f" ± {deviation:,.1f}")
        case tuple():
            return ", ".join(map(str, cell))
        case float():
            return f"{cell:.1f}"
        case int():
            return f"{cell:,}"
    return str(cell)
