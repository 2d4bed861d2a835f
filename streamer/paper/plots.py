"""The tables as pictures. Only this module needs matplotlib."""

import math
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from numpy.typing import NDArray

from adapters.spec import CLASSES
from replay.files.formats.fi2010 import SYMBOLS
from streamer.paper.long_only import round_trips
from streamer.paper.result_table import Figure, ResultTable, Row
from streamer.paper.results import Results

_PANEL_INCHES = 3.2
_DPI = 90


def draw(name: str, table: ResultTable, results: Results, path: Path) -> None:
    """Write the picture of the part with this name."""
    if name == "trading":
        canvas = _trading(results)
    else:
        special = {"ranks": _ranks, "confusion": _confusion, "win-rate": _win_rate}
        canvas = special.get(name, _comparison)(table)
    canvas.suptitle(table.title)
    legend: dict[str, Artist] = {}  # by label, so that a line that every panel has is listed once
    for axes in canvas.axes:
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    if legend:
        canvas.legend(
            list(legend.values()), list(legend), loc="outside lower center", ncols=5, frameon=False
        )
    canvas.savefig(path, dpi=_DPI)


def _comparison(table: ResultTable) -> Canvas:
    groups = _grouped(table.rows, "stock")
    canvas, panels = _panels(list(groups), columns=3)
    for axes, (*rows, naive) in zip(panels, groups.values(), strict=True):
        _dots(axes, rows, "method", "F1")
        (naive_f1,), _ = _values([naive], "F1")
        axes.axvline(naive_f1, color="grey", linestyle="--", label=str(naive["method"]))
    return canvas


def _win_rate(table: ResultTable) -> Canvas:
    canvas, (axes,) = _panels([""], columns=1)
    _dots(axes, table.rows, "stock", "win rate")
    naive, _ = _values(table.rows, "naive win rate")
    axes.plot(naive, range(len(naive)), "s", color="grey", label="Naive rule")
    return canvas


def _dots(axes: Axes, rows: list[Row], names: str, score: str) -> None:
    means, deviations = _values(rows, score)
    places = range(len(rows))
    axes.errorbar(means, places, xerr=deviations, fmt="o", label="Measured")
    printed = np.array([row.get(f"paper's {score}") for row in rows], np.float64)
    if not np.isnan(printed).all():
        axes.plot(printed, places, "x", label="The paper, days 8-10")
    axes.set_yticks(places, [str(row[names]) for row in rows])
    axes.set(xlabel=f"{score} (%)", ylim=(len(rows) - 0.5, -0.5))


def _ranks(table: ResultTable) -> Canvas:
    groups = _grouped(table.rows, "stock")
    canvas, panels = _panels(list(groups), columns=3)
    for axes, of_stock in zip(panels, groups.values(), strict=True):
        for method, rows in _grouped(of_stock, "method").items():
            ranks = np.array([row["rank"] for row in rows])
            means, deviations = _values(rows, "F1")
            axes.plot(ranks, means, ".-", label=method)
            axes.fill_between(ranks, means - deviations, means + deviations, alpha=0.2)
        naive_f1, _ = _values(of_stock, "naive F1")
        axes.axhline(naive_f1[0], color="grey", linestyle="--", label="Naive rule")
        axes.locator_params("x", integer=True)
        axes.set(xlabel="rank", ylabel="test F1 (%)")
    return canvas


def _confusion(table: ResultTable) -> Canvas:
    matrices = {}
    for stock, of_stock in _grouped(table.rows, "stock").items():
        for method, rows in _grouped(of_stock, "method").items():
            by_call = [_values(rows, f"called {call}")[0] for call in CLASSES]
            matrices[f"{stock}\n{method}"] = np.array(by_call).T
    titles = list(matrices)
    titles = titles[::2] + titles[1::2]  # the naive rule under each model
    canvas, panels = _panels(titles, columns=len(titles) // 2)
    for axes, title in zip(panels, titles, strict=True):
        counts = matrices[title]
        shares = counts / counts.sum(1, keepdims=True).clip(1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1.5)  # light enough for black text
        for (label, call), count in np.ndenumerate(counts):
            axes.text(call, label, f"{count:,.0f}", ha="center", va="center")
        axes.set(xticks=range(3), xticklabels=CLASSES, xlabel="call")
        axes.set(yticks=range(3), yticklabels=CLASSES, ylabel="label")
    return canvas


def _trading(results: Results) -> Canvas:
    """Each method's sum of returns so far, as a mean over the seeds."""
    canvas, panels = _panels(list(SYMBOLS), columns=3)
    for axes, stock in zip(panels, SYMBOLS, strict=True):
        events = len(results.cache.dataset.test(stock))
        for method, by_seed in round_trips(results, stock).items():
            by_event = [np.bincount(each.exits, each.returns, events) for each in by_seed]
            axes.plot(100 * np.mean(by_event, 0).cumsum(), linewidth=1, label=method)
        axes.set(xlabel="test event", ylabel="sum of returns (%)")
    return canvas


def _panels(titles: list[str], columns: int) -> tuple[Canvas, list[Axes]]:
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    width = _PANEL_INCHES * max(columns, 2)
    height = _PANEL_INCHES * rows + 0.6  # with room for the title and the legend
    canvas = Canvas((width, height), layout="constrained")
    panels = [
        canvas.add_subplot(rows, columns, place, title=title)
        for place, title in enumerate(titles, 1)
    ]
    return canvas, panels


def _grouped(rows: list[Row], column: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(str(row.get(column, "")), []).append(row)
    return groups


def _values(rows: list[Row], column: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The means and the deviations in one column of the rows."""
    figures = [cell for row in rows if isinstance(cell := row[column], Figure)]
    means = np.array([figure.mean for figure in figures])
    deviations = np.array([figure.deviation or 0.0 for figure in figures])
    return means, deviations
