"""The tables as pictures. Only this module needs matplotlib."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from numpy.typing import NDArray

from adapters.spec import CLASSES
from streamer.paper.table import Figure, Row, Table
from streamer.paper.trading import Trades

_PANEL_INCHES = 3.2
_DPI = 90


def draw(name: str, table: Table, trades: list[Trades], path: Path) -> None:
    if name == "trading":
        canvas = _trading(trades)
    else:
        canvas = {"ranks": _ranks, "confusion": _confusion, "win-rate": _win_rate}.get(
            name, _comparison
        )(table)
    canvas.suptitle(table.title)
    legend = {
        label: handle
        for axes in canvas.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if legend:
        canvas.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    canvas.savefig(path, dpi=_DPI)


def _comparison(table: Table) -> Canvas:
    groups = _grouped(table.rows, "stock")
    canvas, panels = _panels(list(groups), columns=3)
    for axes, (*rows, naive) in zip(panels, groups.values(), strict=True):
        _dots(axes, rows, "method", "F1")
        axes.axvline(
            _values([naive], "F1")[0][0], color="grey", linestyle="--", label=str(naive["method"])
        )
    return canvas


def _win_rate(table: Table) -> Canvas:
    canvas, (axes,) = _panels([""], columns=1)
    _dots(axes, table.rows, "stock", "win rate")
    axes.plot(
        _values(table.rows, "naive win rate")[0],
        range(len(table.rows)),
        "s",
        color="grey",
        label="Naive rule",
    )
    return canvas


def _dots(axes: Axes, rows: list[Row], names: str, score: str) -> None:
    (means, deviations), places = _values(rows, score), range(len(rows))
    axes.errorbar(means, places, xerr=deviations, fmt="o", label="Measured")
    printed = np.array([row.get(f"paper's {score}") for row in rows], np.float64)
    if not np.isnan(printed).all():
        axes.plot(printed, places, "x", label="The paper, days 8-10")
    axes.set_yticks(places, [str(row[names]) for row in rows])
    axes.set(xlabel=f"{score} (%)", ylim=(len(rows) - 0.5, -0.5))


def _ranks(table: Table) -> Canvas:
    groups = _grouped(table.rows, "stock")
    canvas, panels = _panels(list(groups), columns=3)
    for axes, of_stock in zip(panels, groups.values(), strict=True):
        for method, rows in _grouped(of_stock, "method").items():
            ranks, (means, deviations) = (
                np.array([row["rank"] for row in rows]),
                _values(rows, "F1"),
            )
            axes.plot(ranks, means, ".-", label=method)
            axes.fill_between(ranks, means - deviations, means + deviations, alpha=0.2)
        axes.axhline(
            _values(of_stock, "naive F1")[0][0], color="grey", linestyle="--", label="Naive rule"
        )
        axes.locator_params("x", integer=True)
        axes.set(xlabel="rank", ylabel="test F1 (%)")
    return canvas


def _confusion(table: Table) -> Canvas:
    matrices = {
        f"{stock}\n{method}": np.array([_values(rows, f"called {call}")[0] for call in CLASSES]).T
        for stock, of_stock in _grouped(table.rows, "stock").items()
        for method, rows in _grouped(of_stock, "method").items()
    }
    titles = list(matrices)
    titles = titles[::2] + titles[1::2]  # the naive rule under each model
    canvas, panels = _panels(titles, columns=len(titles) // 2)
    for axes, counts in zip(panels, map(matrices.__getitem__, titles), strict=True):
        shares = counts / counts.sum(1, keepdims=True).clip(1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1.5)  # light enough for black text
        for (label, call), count in np.ndenumerate(counts):
            axes.text(call, label, f"{count:,.0f}", ha="center", va="center")
        axes.set(
            xticks=range(3),
            xticklabels=CLASSES,
            xlabel="call",
            yticks=range(3),
            yticklabels=CLASSES,
            ylabel="label",
        )
    return canvas


def _trading(simulated: list[Trades]) -> Canvas:
    stocks = list(dict.fromkeys(trades.stock for trades in simulated))
    canvas, panels = _panels(stocks, columns=3)
    for trades in simulated:
        axes = panels[stocks.index(trades.stock)]
        axes.plot(100 * trades.curve, linewidth=1, label=trades.method)
        axes.set(xlabel="test event", ylabel="sum of returns (%)")
    return canvas


def _panels(titles: list[str], columns: int) -> tuple[Canvas, list[Axes]]:
    columns = min(columns, len(titles))
    rows = -(-len(titles) // columns)
    canvas = Canvas(
        (_PANEL_INCHES * max(columns, 2), _PANEL_INCHES * rows + 0.6), layout="constrained"
    )
    return canvas, [
        canvas.add_subplot(rows, columns, place, title=title)
        for place, title in enumerate(titles, 1)
    ]


def _grouped(rows: list[Row], column: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(str(row.get(column, "")), []).append(row)
    return groups


def _values(rows: list[Row], column: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Means and deviations."""
    figures = [cell for row in rows if isinstance(cell := row[column], Figure)]
    return np.array([each.mean for each in figures]), np.array(
        [each.deviation or 0.0 for each in figures]
    )
