"""The commands that judge the forecasts in a store."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from streamer.cli.flags import AsJson, Location, argument, option, time_ns
from streamer.cli.printing import printable, show, show_json
from streamer.settings.reading import ReadingSettings, SymbolSettings
from streamer.settings.store import StoreSettings
from streamer.store.guarding import check_out

if TYPE_CHECKING:
    from streamer.evaluation.comparison import SideBySide
    from streamer.evaluation.explaining import Explanation
    from streamer.evaluation.intervals import Estimate

_Page = Annotated[Path | None, option("The page. [default: report.html]", "FILE", dir_okay=False)]
_ReportJson = Annotated[
    bool, typer.Option("--json", help="Print every figure as JSON. Only --out then writes a page.")
]
_Events = Annotated[int | None, option("Use the newest N events. [default: 100000]", "N", min=1)]
_DelayMs = Annotated[float, option("The time that an order or a cancellation takes.", "MS")]
_Size = Annotated[float, option("The taker's order, as price times quantity.", "VALUE")]
_FeeBps = Annotated[float, option("The taker's fee for each buy and each sale.", "BPS")]
_MakerFeeBps = Annotated[float, option("The maker's fee a fill. A rebate is negative.", "BPS")]
_Delay = Annotated[
    int, option("In the paper's rule, fill N events after the call.", "N", min=0, max=100_000)
]
_Since = Annotated[str | None, option("Leave out earlier events. ISO, in UTC.", "TIME")]
_Contenders = Annotated[
    list[str], argument("STORE...", "Stores, and tables of symbol, ts and expected_bps_*.")
]


class ReportSettings(SymbolSettings, StoreSettings):
    """The store, and the one symbol that the command is limited to."""


def report(
    settings: ReportSettings,
    location: Location = None,
    out: _Page = None,
    delay_ms: _DelayMs = 10.0,
    size: _Size = 10_000.0,
    fee_bps: _FeeBps = 0.0,
    maker_fee_bps: _MakerFeeBps = 0.0,
    delay: _Delay = 1,
    as_json: _ReportJson = False,
) -> None:
    """Write a store's scores, markouts and simulated trades as one HTML file."""
    from streamer.evaluation.answers import QUESTIONS
    from streamer.evaluation.page import render
    from streamer.evaluation.report import Report
    from streamer.evaluation.taker import Terms
    from streamer.store.store import Store

    terms = Terms(delay_ms, size, fee_bps, delay, maker_fee_bps)
    store = Store.existing(location or settings.store)
    out = out if as_json else out or Path("report.html")
    if out:
        check_out(out, [])
    found = Report(store, settings.symbol, terms)
    if out:
        out.write_text(render(found), encoding="utf-8")
    if as_json:
        show_json(found.figures())
        return
    for question, findings in found.answers.items():
        print(QUESTIONS[question])
        for each in findings:
            line = printable(f"{each.verdict} {each.text}")
            print(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="  "))
    print(f"The whole report is in {out}")


def explain(
    settings: ReportSettings,
    location: Location = None,
    events: _Events = None,
    as_json: AsJson = False,
) -> None:
    """Show the R² that each group of inputs and each signal adds to a symbol's forecast."""
    from streamer.evaluation import explaining
    from streamer.store.store import Store

    store = Store.existing(location or settings.store)
    found = explaining.explain(store, settings.symbol, events or explaining.EVENTS)
    if as_json:
        show_json(found)
    else:
        _show_explanation(found)


def compare(
    settings: ReadingSettings, locations: _Contenders, since: _Since = None, as_json: AsJson = False
) -> None:
    """Score stores and your own forecasts side by side, on the events that all scored."""
    from streamer.evaluation import comparison

    since_ns = None if since is None else time_ns("--since", since)
    result = comparison.compare(locations, settings, since_ns)
    if as_json:
        show_json(result)
    else:
        _show_comparison(result)


def _show_explanation(found: "Explanation") -> None:
    cells = {"everything": [_percent(each, "") for each in found.r2.values()]}
    for each in found.worths:
        name = f"signal {each.name}" if each.kind == "signal" else each.name
        late = {", a book late": each.a_book_late, ", a second late": each.a_second_late}
        for ending, gain in ({"": each.gain} | late).items():
            if gain:
                cells.setdefault(name + ending, []).append(_percent(gain, "+"))
    note = (
        f"R² in percent with everything, then the points that each adds, with 95% intervals. "
        f"Taken on the newest {found.events:,} events of {printable(found.symbol)}."
    )
    if not found.r2:
        note = f"{printable(found.symbol)} has too few scored events to explain."
    rows = [[name, *figures] for name, figures in cells.items() if figures]
    show(["", *(f"{horizon}>" for horizon in found.r2)], rows, note)


def _show_comparison(result: "SideBySide") -> None:
    rows: list[list[str | None]] = []
    for contest in result.scores:
        score = contest.score.replace("macro_f1", "macro-F1").replace("r2_", "R² ")
        events = f"{contest.events:,}"
        if not contest.standings:
            rows.append([score, events, None, None, None, "too little data"])
        for each in contest.standings:
            verdict = (
                ("unclear", "better", "worse")[each.difference.sign] if each.difference else ""
            )
            figures = [_percent(each.score, ""), _percent(each.difference, "+")]
            rows.append([score, events, each.name, *figures, verdict])
    sizes = ", ".join(f"{count:,} in {name}" for name, count in result.forecasts.items())
    notes = [
        f"Compared on {result.events:,} events, one for each timestamp. Forecasts: {sizes}.",
        "Scores are means over the symbols, with 95% intervals.",
        *result.notes,
    ]
    headings = ["score", "events>", "forecasts", "percent>", "against the first>", ""]
    show(headings, rows, "\n".join(notes))
    if result.settings:
        print()
        stores = next(iter(result.settings.values()))
        settings = [[name, *values.values()] for name, values in result.settings.items()]
        show(["setting", *stores], settings)


def _percent(estimate: "Estimate | None", sign: str) -> str | None:
    if estimate is None:
        return None
    value, low, high = (
        f"{100 * each:{sign}z.2f}" for each in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} ({low} to {high})"
