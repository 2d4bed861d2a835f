"""The report's page, from the totals of a store."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NamedTuple

import jinja2
import numpy as np

from adapters import scores
from adapters.serving.scoreboard import FORECASTERS
from adapters.spec import CLASSES
from streamer.errors import StreamerError
from streamer.evaluation.charts import Axis, Chart, Line
from streamer.evaluation.totals import BANDS, STRATEGIES, Stint, Sums, Totals
from streamer.store.requests import Requests, Verdict
from streamer.store.store import Store

FEWEST_EVENTS = 100  # a point of a chart that rests on fewer is left out
_FEWEST_DAYS = 5  # with fewer, the charts go by shorter stretches
_MOST_SWAPS, _MOST_VERDICTS = 200, 20_000


class Timeline(NamedTuple):
    title: str
    names: list[str]
    sums: list[Sums]
    swaps: list[int]


class Swap(NamedTuple):
    symbol: str
    stint: Stint
    model: str
    verdict: Verdict | None


def render(store: Store, symbol: str | None = None, delay: int = 0, fee_bps: float = 0.0) -> str:
    totals = Totals(store, symbol, delay, fee_bps)
    if symbol is not None and not totals.predictions:
        raise StreamerError(
            f"the store {store.path} has no predictions of a symbol called {symbol!r}"
        )
    names, swaps, verdicts = (
        list(totals.reader.symbols),
        totals.swaps(),
        Requests(store).verdicts(symbol, _MOST_VERDICTS),
    )
    called = {name: name for name in STRATEGIES} | {"free": "served, at the mid and with no fee"}
    if totals.spec.label.kind == "published":
        called["naive"] = "last move"
    days, swaps_of = _days(totals, swaps), Counter(swap.symbol for swap in swaps)
    timeline = days if len(days.sums) >= _FEWEST_DAYS else _stretches(totals, swaps)
    return _template().render(
        totals=totals,
        symbol=symbol,
        called=called,
        total=totals.by_symbol.total(),
        days=days,
        symbols=sorted(
            (names[key], sums, swaps_of[key]) for key, sums in totals.by_symbol.sums().items()
        ),
        swap_count=len(swaps),
        swaps=list(_explained(totals, swaps[::-1][:_MOST_SWAPS], verdicts)),
        outcomes=Counter(
            verdict.outcome for verdict in verdicts if not verdict.dry_run
        ).most_common(),
        all_verdicts=len(verdicts) < _MOST_VERDICTS,
        score_chart=_score_chart(timeline, called),
        trading_chart=_trading_chart(timeline, called),
        calibration_chart=_calibration_chart(totals),
        move_chart=_move_chart(totals),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("streamer.evaluation", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _number,
        "over": _over,
        "moment": lambda ts_ns: _time(ts_ns // 10**9, "%F %T"),
    }
    environment.globals |= {"scores": scores, "zip": zip, "version": version("lob-streamer")}
    environment.globals |= {
        "CLASSES": CLASSES,
        "FORECASTERS": FORECASTERS,
        "STRATEGIES": STRATEGIES,
    }
    environment.globals |= {"BANDS": BANDS, "FEWEST_EVENTS": FEWEST_EVENTS}
    return environment.get_template("report.html")


def _number(value: float | None, decimals: int = 0, sign: str = "") -> str:
    return "–" if value is None else f"{value:{sign}z,.{decimals}f}".replace("-", "−")


def _over(above: float, below: float) -> float | None:
    return above / below if below else None


def _time(seconds: int, pattern: str) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(pattern)


def _days(totals: Totals, swaps: list[Stint]) -> Timeline:
    sums, counts = totals.by_day.sums(), Counter(swap.day for swap in swaps)
    names = [_time(86_400 * day, "%F") for day in sums]
    return Timeline("Trading day", names, list(sums.values()), [counts[day] for day in sums])


def _stretches(totals: Totals, swaps: list[Stint]) -> Timeline:
    seconds, sums = totals.by_stretch.seconds, totals.by_stretch.sums()
    counts = Counter(swap.ts_ns // (seconds * 10**9) for swap in swaps)
    pattern = "%b %d %H:%M" if len(totals.by_day.rows) > 1 and seconds >= 60 else "%T"
    length = next(
        f"{seconds // each} {unit}"
        for each, unit in ((3_600, "h"), (60, "min"), (1, "s"))
        if seconds >= each
    )
    return Timeline(
        f"Stretches of {length} that have predictions, by their start (UTC)",
        [_time(stretch * seconds, pattern) for stretch in sums],
        list(sums.values()),
        [counts[stretch] for stretch in sums],
    )


def _explained(totals: Totals, swaps: list[Stint], verdicts: list[Verdict]) -> Iterator[Swap]:
    """Each swap with the newest verdict that put its model in place before it."""
    symbols, models = list(totals.reader.symbols), list(totals.reader.models)
    changes = [verdict for verdict in verdicts if verdict.model != verdict.previous]
    for swap in swaps:
        symbol, model = symbols[swap.symbol], models[swap.model]
        causes = (
            each
            for each in changes
            if (each.symbol, each.model) == (symbol, model) and each.from_seq <= swap.seq
        )
        yield Swap(symbol, swap, model, next(causes, None))


def _over_time(
    timeline: Timeline, title: str, lines: list[Line], also: Sequence[float] = ()
) -> Chart:
    values = [*also, *(value for line in lines for _, value in line.points)]
    marks = [(place, f"Swaps: {count:,}") for place, count in enumerate(timeline.swaps) if count]
    return Chart(
        Axis.of(timeline.title, timeline.names, 8), Axis.around(title, values), lines, marks
    )


def _score_chart(timeline: Timeline, called: dict[str, str]) -> Chart:
    f1 = [
        (100 * scores.macro_f1(sums.confusion)).tolist()
        if sums.events >= FEWEST_EVENTS
        else [None] * 3
        for sums in timeline.sums
    ]
    lines = [
        Line(called[name], name, list(enumerate(row[at] for row in f1)))
        for at, name in enumerate(FORECASTERS)
    ]
    return _over_time(timeline, "Macro-F1 (%)", lines)


def _trading_chart(timeline: Timeline, called: dict[str, str]) -> Chart:
    percent = 100 * np.array([sums.returns for sums in timeline.sums]).reshape(
        -1, len(STRATEGIES)
    ).cumsum(0)
    lines = [
        Line(called[name], name, list(enumerate(percent[:, at].tolist())))
        for at, name in enumerate(STRATEGIES)
    ]
    return _over_time(timeline, "Sum of the trades' returns (%)", lines, [0])


def _calibration_chart(totals: Totals) -> Chart:
    lines = [
        Line(
            name,
            name,
            [(100 * given / n, 100 * true / n) for n, given, true in bands if n >= FEWEST_EVENTS],
        )
        for name, bands in zip(CLASSES, totals.calibration.tolist(), strict=True)
    ]
    across, up = (
        Axis.around("Probability given (%)", [0, 100]),
        Axis.around("How often it came true (%)", [0, 100]),
    )
    return Chart(
        across, up, [*lines, Line("perfect", "guide", [(0, 0), (100, 100)])], width=460, height=340
    )


def _move_chart(totals: Totals) -> Chart:
    bands = [
        (100 * (band + 0.5) / BANDS, row)
        for band, row in enumerate(totals.confidence)
        if row[0] >= FEWEST_EVENTS
    ]
    lines = [
        Line(name, style, [(middle, row[column] / row[0]) for middle, row in bands])
        for name, style, column in (
            ("mean move in the called direction", "served", 2),
            ("half the spread", "down", 3),
        )
    ]
    up = Axis.around("Basis points", [0, *(value for line in lines for _, value in line.points)])
    return Chart(
        Axis.around("Probability of the called class (%)", [0, 100]),
        up,
        lines,
        width=460,
        height=340,
    )
