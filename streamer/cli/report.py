"""The commands that judge the forecasts in a store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from streamer.cli.flags import AsJson
from streamer.cli.outputs import Out, check_out
from streamer.cli.printing import show, show_json
from streamer.errors import StreamerError
from streamer.settings.reading import ReadingSettings, SymbolSettings
from streamer.settings.store import StoreSettings

if TYPE_CHECKING:
    from streamer.evaluation.comparison import SideBySide
    from streamer.evaluation.intervals import Estimate

_Location = Annotated[str | None, typer.Argument(help="The same as --store.", metavar="[STORE]")]
_DelayMs = Annotated[
    float, typer.Option(help="The time that an order or a cancellation takes.", metavar="MS")
]
_Size = Annotated[
    float, typer.Option(help="The taker's order, as price times quantity.", metavar="VALUE")
]
_FeeBps = Annotated[
    float, typer.Option(help="The fee of each buy and each sale at the spread.", metavar="BPS")
]
_Delay = Annotated[
    int,
    typer.Option(
        min=0, max=100_000, help="In the paper's rule, fill N events after the call.", metavar="N"
    ),
]
_Since = Annotated[
    str | None,
    typer.Option(
        help="Leave out earlier events. ISO, and UTC unless it has an offset.", metavar="TIME"
    ),
]
_Contenders = Annotated[
    list[str],
    typer.Argument(help="Stores, and tables of symbol, ts and expected_bps_*.", metavar="STORE..."),
]


class ReportSettings(SymbolSettings, StoreSettings):
    """The store, and the one symbol that the report may be limited to."""


def report(
    settings: ReportSettings,
    location: _Location = None,
    out: Out = Path("report.html"),
    delay_ms: _DelayMs = 10.0,
    size: _Size = 10_000.0,
    fee_bps: _FeeBps = 0.0,
    delay: _Delay = 1,
) -> None:
    """Write a store's scores, markouts and simulated trades as one HTML file."""
    from streamer import logs
    from streamer.evaluation.page import render
    from streamer.evaluation.taker import Terms
    from streamer.store.snapshots import first_adapters
    from streamer.store.store import Store

    _check_range("--delay-ms", delay_ms, 0, 60_000)
    _check_range("--size", size, 1e-9, 1e15)
    _check_range("--fee-bps", fee_bps, -1_000, 9_999)
    logs.configure()
    store = Store.existing(location or settings.store)
    check_out(out, [])
    terms = Terms(delay_ms, size, fee_bps, delay)
    page = render(store, settings.symbol, terms, first_adapters(store))
    out.write_text(page, encoding="utf-8")
    print(out)


def compare(
    settings: ReadingSettings, locations: _Contenders, since: _Since = None, as_json: AsJson = False
) -> None:
    """Score stores and your own forecasts side by side, on the events that all scored."""
    from replay.market.epochs import parse_time
    from streamer import logs
    from streamer.evaluation import comparison

    try:
        since_ns = None if since is None else parse_time(since)
    except ValueError as error:
        raise StreamerError(f"--since {since}: {error}") from None
    logs.configure()
    result = comparison.compare(locations, settings, since_ns)
    if as_json:
        show_json(result)
    else:
        _show_comparison(result)


def _check_range(flag: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # unlike typer's own check, this refuses NaN
        raise StreamerError(f"{flag} must lie between {low:g} and {high:g}, not {value:g}")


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


COMMANDS = (report, compare)
