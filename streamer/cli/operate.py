"""The commands that talk to a running daemon."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from streamer.cli.flags import REMOTE, AsJson, takes
from streamer.cli.printing import f1, moment, show, show_json, verdict_lines
from streamer.cli.remote import Remote
from streamer.errors import StreamerError
from streamer.settings import Settings

Symbol = Annotated[str, typer.Argument(metavar="SYMBOL")]
_SOUND = ("served", "held", "repeat", "sampled_out", "already_stored")


@takes(*REMOTE, "symbol")
def status(settings: Settings, as_json: AsJson = False) -> None:
    """Show how each symbol is."""
    state = _status(settings)
    if as_json:
        return show_json(state)
    counts = sum((Counter(partition["counts"]) for partition in state["partitions"]), Counter())
    rejects = ", ".join(
        f"{count:,} {reason}" for reason, count in counts.most_common() if reason not in _SOUND
    )
    lag = sum(partition["lag"] or 0 for partition in state["partitions"] if partition["owner"])
    next_one = "paused" if state["paused"] else moment(state["next_adaptation_ns"]) or "off"
    print(
        f"{'connected' if state['connected'] else 'NOT CONNECTED'}, lag {lag:,}; rejects: {rejects or 'none'}"
    )
    print(f"base {state['base']}; next adaptation (UTC): {next_one}")
    headings = (
        "symbol",
        "state",
        "events>",
        "call",
        "model",
        "F1>",
        "base>",
        "naive>",
        "horizon ms>",
        "down/flat/up %",
    )
    note = f"Macro-F1 of the last few thousand labels. Naive: {state['naive']}."
    return show(headings, map(_status_row, state["symbols"]), note)


def _status_row(each: dict[str, Any]) -> list[object]:
    return [
        each["symbol"],
        each["state"].replace("_", " "),
        f"{each['events']:,}",
        each["prediction"] and each["prediction"]["direction"],
        each["model"] + " (pinned)" * each["pinned"],
        *(f1(each["scores"].get(name)) for name in ("served", "base", "naive")),
        None
        if each["horizon_ms"] is None
        else f"{each['horizon_ms']:,.{0 if each['horizon_ms'] > 100 else 2}f}",
        "/".join(f"{100 * share:.0f}" for share in each["class_mix"].values()) or None,
    ]


@takes(*REMOTE, "symbol")
def models(settings: Settings, as_json: AsJson = False) -> None:
    """List each symbol's model, and those that it can be rolled back to."""
    found = [
        {
            "symbol": each["symbol"],
            "serving": age == 0,
            "pinned": age == 0 and each["pinned"],
            **model,
        }
        for each in _status(settings)["symbols"]
        for age, model in enumerate(reversed(each["models"]))
    ]
    if as_json:
        return show_json(found)
    rows = (
        (each["symbol"], each["model"], "pinned" if each["pinned"] else "serving" * each["serving"],
         f"{each['since_seq']:,}", moment(each["since_ns"]), each["outcome"].replace("_", " "))
        for each in found
    )  # fmt: skip
    return show(("symbol", "model", "", "from seq>", "since (UTC)", "verdict"), rows)


@takes(*REMOTE, "symbol")
def adapt(
    settings: Settings,
    symbols: Annotated[
        list[str] | None, typer.Argument(help="By default, all.", metavar="[SYMBOL]...")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Give the verdict, but swap nothing.")
    ] = False,
    days: Annotated[
        int | None, typer.Option(help="Learn from this many of the latest days.", metavar="N")
    ] = None,
    rank: Annotated[int | None, typer.Option(help="The adapter's rank.", metavar="N")] = None,
    as_json: AsJson = False,
) -> None:
    """Train fresh adapters now, and print each verdict."""
    symbols = symbols or ([settings.symbol] if settings.symbol else None)
    _await(
        settings,
        "/v1/adaptations",
        {"symbols": symbols, "dry_run": dry_run, "days": days, "rank": rank},
        as_json,
    )


@takes(*REMOTE)
def rollback(settings: Settings, symbol: Symbol, as_json: AsJson = False) -> None:
    """Serve the symbol's model before this one."""
    _await(settings, "/v1/rollbacks", {"symbol": symbol}, as_json)


@takes(*REMOTE)
def pause(settings: Settings) -> None:
    """Stop models from changing by themselves."""
    Remote(settings).post("/v1/pause", {"paused": True})
    print("Adaptation is paused. `streamer adapt` and `streamer rollback` still work.")


@takes(*REMOTE)
def resume(settings: Settings) -> None:
    """Let models change by themselves again."""
    Remote(settings).post("/v1/pause", {"paused": False})
    print("Adaptation is resumed.")


@takes(*REMOTE)
def pin(settings: Settings, symbol: Symbol) -> None:
    """Keep the symbol's model, whoever asks for a change."""
    Remote(settings).post("/v1/pins", {"symbol": symbol, "pinned": True})
    print(f"{symbol} is pinned.")


@takes(*REMOTE)
def unpin(settings: Settings, symbol: Symbol) -> None:
    """Let the symbol's model change again."""
    Remote(settings).post("/v1/pins", {"symbol": symbol, "pinned": False})
    print(f"{symbol} is no longer pinned.")


@takes(*REMOTE)
def exclude(
    settings: Settings,
    symbol: Symbol,
    first: Annotated[
        str, typer.Argument(help="An ISO time; UTC unless it names an offset.", metavar="FROM")
    ],
    last: Annotated[str, typer.Argument(metavar="TO")],
    undo: Annotated[
        bool, typer.Option("--undo", help="Take back the exclusion with these times.")
    ] = False,
) -> None:
    """Leave a stretch of a symbol's events out of training and scores."""
    body = {"symbol": symbol, "first_ns": _ns(first), "last_ns": _ns(last), "excluded": not undo}
    spans = Remote(settings).post("/v1/exclusions", body)["excluded"]
    show(
        ("excluded", "from (UTC)", "to"),
        ((each["symbol"], moment(each["first_ns"]), moment(each["last_ns"])) for each in spans),
    )


@takes(*REMOTE)
def base(
    settings: Settings,
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, metavar="FILE")],
) -> None:
    """Replace the base without a stop. Its adapters are retired."""
    policy = Remote(settings).post("/v1/base", file.read_bytes())
    print(
        f"The base is now {policy['bases'][-1]}. Each symbol adapts again once it has enough new events."
    )


def _status(settings: Settings) -> Any:
    state = Remote(settings).get("/v1/status")
    if settings.symbol is not None:
        state["symbols"] = [each for each in state["symbols"] if each["symbol"] == settings.symbol]
        if not state["symbols"]:
            raise StreamerError(f"no symbol is called {settings.symbol!r}")
    return state


def _await(settings: Settings, path: str, body: dict[str, object], as_json: bool) -> None:
    from streamer import logs

    shown: set[str] = set()
    with logs.progress("waiting for verdicts") as tell:
        for progress in Remote(settings).progress(path, body):
            for verdict in progress["verdicts"]:
                if verdict["symbol"] not in shown and not as_json:
                    print(verdict_lines(verdict), flush=True)
                shown.add(verdict["symbol"])
            tell(len(shown), len(progress["symbols"]))
    if as_json:
        show_json(progress)
    if progress["state"] == "failed":
        raise typer.Exit(1)


def _ns(text: str) -> int:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise StreamerError(f"{text!r} is not an ISO time such as 2026-03-02T14:30:00") from None
    return (
        (time.replace(tzinfo=time.tzinfo or UTC) - datetime.fromtimestamp(0, UTC))
        // timedelta(microseconds=1)
        * 1000
    )


COMMANDS = (status, models, adapt, rollback, pause, resume, pin, unpin, exclude, base)
