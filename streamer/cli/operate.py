"""The commands that act on a running daemon."""

from pathlib import Path
from typing import Annotated

import typer

from streamer.cli.flags import AsJson, argument, option, time_ns
from streamer.cli.printing import moment, show, show_json, verdict_lines
from streamer.cli.remote import Remote
from streamer.cli.status import models, status
from streamer.errors import StreamerError
from streamer.settings.http import RemoteSettings, RemoteSymbolSettings

Symbol = Annotated[str, argument("SYMBOL")]
ExpectedModel = Annotated[str | None, option("Refuse unless this model is serving.", "MODEL")]


def adapt(
    settings: RemoteSymbolSettings,
    symbols: Annotated[list[str] | None, argument("[SYMBOL]...", "By default, all.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Judge, but swap nothing.")] = False,
    days: Annotated[int | None, option("Learn from this many of the latest days.", "N")] = None,
    rank: Annotated[int | None, option("The adapter's rank.", "N")] = None,
    as_json: AsJson = False,
) -> None:
    """Train fresh adapters now, and print each verdict."""
    if not symbols:
        symbols = None if settings.symbol is None else [settings.symbol]
    body: dict[str, object] = {"symbols": symbols, "dry_run": dry_run, "days": days, "rank": rank}
    _await_verdicts(settings, "/v1/adaptations", body, as_json)


def rollback(
    settings: RemoteSettings,
    symbol: Symbol,
    expected_model: ExpectedModel = None,
    as_json: AsJson = False,
) -> None:
    """Serve the symbol's model before this one."""
    body: dict[str, object] = {"symbol": symbol, "expected_model": expected_model}
    if "skipped" in _await_verdicts(settings, "/v1/rollbacks", body, as_json):
        raise typer.Exit(1)  # the model that was to go still serves


def forget(
    settings: RemoteSettings,
    symbols: Annotated[list[str], argument("SYMBOL...")],
    as_json: AsJson = False,
) -> None:
    """Drop the live state of delisted or mistaken symbols. Their stored rows stay."""
    _await_verdicts(settings, "/v1/forget", {"symbols": symbols}, as_json)


def pause(settings: RemoteSettings) -> None:
    """Stop models from changing by themselves."""
    Remote(settings).post("/v1/pause", {"paused": True})
    print("Adaptation is paused. `streamer adapt` and `streamer rollback` still work.")


def resume(settings: RemoteSettings) -> None:
    """Let models change by themselves again."""
    Remote(settings).post("/v1/pause", {"paused": False})
    print("Adaptation is resumed.")


def pin(settings: RemoteSettings, symbol: Symbol, expected_model: ExpectedModel = None) -> None:
    """Keep the symbol's model, whoever asks for a change."""
    body = {"symbol": symbol, "pinned": True, "expected_model": expected_model}
    Remote(settings).post("/v1/pins", body)
    print(f"{symbol} is pinned.")


def unpin(settings: RemoteSettings, symbol: Symbol) -> None:
    """Let the symbol's model change again."""
    Remote(settings).post("/v1/pins", {"symbol": symbol, "pinned": False})
    print(f"{symbol} is no longer pinned.")


def exclude(
    settings: RemoteSettings,
    symbol: Symbol,
    first: Annotated[str, argument("FROM", "An ISO time; UTC unless it names an offset.")],
    last: Annotated[str, argument("TO")],
    undo: Annotated[bool, typer.Option("--undo", help="Take this exclusion back.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also if it has no events, or ends over a day ahead.")
    ] = False,
) -> None:
    """Leave a stretch of a symbol's events out of training and scores."""
    times = {"first_ns": time_ns("FROM", first), "last_ns": time_ns("TO", last)}
    body = {"symbol": symbol, **times, "excluded": not undo, "force": force}
    spans = Remote(settings).post("/v1/exclusions", body)["excluded"]
    rows = ((each["symbol"], moment(each["first_ns"]), moment(each["last_ns"])) for each in spans)
    show(("excluded", "from (UTC)", "to"), rows)


def base(
    settings: RemoteSettings,
    file: Annotated[Path | None, argument("[FILE]", "A model from `streamer train`.")] = None,
    packaged: Annotated[
        bool, typer.Option("--packaged", help="Take the base that came with the daemon.")
    ] = False,
) -> None:
    """Replace the base without a stop. Its adapters are retired."""
    if packaged == bool(file):
        raise StreamerError("give either a model file or --packaged")
    path = "/v1/base?packaged=true" if packaged else "/v1/base"
    policy = Remote(settings).post(path, file.read_bytes() if file else b"")
    print(f"The base is now {policy['bases'][-1]}.")
    print(
        "Each symbol adapts again once its journal has enough events that this base has not seen."
    )


def _await_verdicts(
    settings: RemoteSettings, path: str, body: dict[str, object], as_json: bool
) -> set[str]:
    """Make a request, print its verdicts as they come, and return their outcomes.

    Exit with 1 if any has failed.
    """
    from streamer import logs  # structlog takes a while to import

    shown: set[str] = set()
    with logs.progress("waiting for verdicts") as report_progress:
        for progress in Remote(settings).progress(path, body):
            for verdict in progress["verdicts"]:
                if verdict["symbol"] not in shown and not as_json:
                    print(verdict_lines(verdict), flush=True)
                shown.add(verdict["symbol"])
            report_progress(len(shown), len(progress["symbols"]))
    if as_json:
        show_json(progress)
    if progress["state"] == "failed":
        raise typer.Exit(1)
    return {verdict["outcome"] for verdict in progress["verdicts"]}


COMMANDS = (status, models, adapt, rollback, forget, pause, resume, pin, unpin, exclude, base)
