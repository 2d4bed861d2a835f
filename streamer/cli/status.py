"""The commands that show how a running daemon is."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from streamer.cli.flags import AsJson
from streamer.cli.printing import f1, moment, printable, show, show_json
from streamer.cli.remote import Remote
from streamer.errors import StreamerError
from streamer.settings.http import RemoteSymbolSettings
from streamer.web.sentences import duration, lately

Json = dict[str, Any]
_MOST_DETAILED = 10  # symbols; the daemon reads the store to score each one's peers


def status(settings: RemoteSymbolSettings, as_json: AsJson = False) -> None:
    """Show what needs attention, and how each symbol is."""
    remote = Remote(settings)
    state = remote.get("/v1/status", settings.symbol)
    is_detailed = len(state["symbols"]) <= _MOST_DETAILED
    failure = _add_peers(remote, state) if is_detailed and state["horizons"] else None
    if as_json:
        show_json(state)
        return
    _show_head(state)
    if not state["symbols"]:
        return
    print()
    _show_symbols(state)
    if state["horizons"]:
        print()
        _show_moves(state, is_detailed)
    if failure:
        print(f"The peers cannot be scored: {failure}")
    print()
    _show_classes(state)


def _add_peers(remote: Remote, state: Json) -> str | None:
    """Give each symbol its `peers`, or else the cause. The status is shown without them too."""
    if state["store_outage"]:
        return "the store is not keeping up"
    try:
        for each in state["symbols"]:
            each["peers"] = remote.get("/v1/peers", each["symbol"])
    except StreamerError as error:
        return str(error)
    return None


def _show_head(state: Json) -> None:
    print(printable(state["summary"]))
    for problem in state["problems"]:
        text = f"{problem['text']}. {problem['detail']}"
        text = text.removeprefix(f"{state['summary']} ")  # a lone problem is the summary too
        print(printable(f"  {problem['severity']}: {text}"))
    partitions = state["partitions"]
    counts = sum((Counter(partition["rejects"]) for partition in partitions), Counter())
    rejects = ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
    lag = sum(partition["lag"] or 0 for partition in partitions if partition["owner"])
    feed = f"connected, lag {lag:,}" if state["connected"] else "NOT CONNECTED"
    print(f"{feed}; rejects: {rejects or 'none'}")
    due = "paused" if state["paused"] else moment(state["next_adaptation_ns"]) or "off"
    print(f"base {state['base']}; next adaptation (UTC): {due}")


def _show_symbols(state: Json) -> None:
    symbols = state["symbols"]
    headings = ["symbol", "state", "events>", "forecast's age>", "quality", "model"]
    rows = [_symbol_row(each) for each in symbols]
    if any(each["signals"] for each in symbols):
        headings.append("signals")
        rows = [[*row, _signals(each)] for row, each in zip(rows, symbols, strict=True)]
    if len(state["replicas"]) > 1:
        headings.append("replica")
        rows = [[*row, each["owner"]] for row, each in zip(rows, symbols, strict=True)]
    show(headings, rows)
    for each in symbols:
        for flag, ground in each["grounds"].items():
            if flag != "pinned":
                print(printable(f"{each['symbol']}, {flag.replace('_', ' ')}: {ground}"))


def _symbol_row(each: Json) -> list[object]:
    warnings = [flag for flag in each["flags"] if flag != "pinned"]
    if reason := each["drop_reason"]:
        warnings[warnings.index("all_dropped")] += f" ({reason})"
    return [
        each["symbol"],
        ", ".join([each["state"], *warnings]).replace("_", " "),
        f"{each['events']:,}",
        None if each["age_seconds"] is None else duration(each["age_seconds"]),
        each["prediction"] and each["prediction"]["quality"].replace("_", " "),
        f"{each['model']} (pinned)" if each["pinned"] else each["model"],
    ]


def _signals(each: Json) -> str | None:
    states = (f"{name} ({state.replace('_', ' ')})" for name, state in each["signals"].items())
    return ", ".join(states) or None


def _show_classes(state: Json) -> None:
    headings = ["symbol", "call", "F1>", "base>", "naive>", "horizon ms>", "down/flat/up %"]
    note = "The call looks a number of events ahead (`horizon ms`), so it can differ from a move.\n"
    note += f"Macro-F1 of the recent labels of the model that serves. Naive: {state['naive']}."
    show(headings, map(_class_row, state["symbols"]), note)


def _class_row(each: Json) -> list[object]:
    delay_ms = each["horizon_ms"]
    return [
        each["symbol"],
        each["prediction"] and each["prediction"]["direction"],
        *(f1(each["scores"].get(name)) for name in ("served", "base", "naive")),
        _formatted(delay_ms, ",.0f" if delay_ms and delay_ms >= 10 else ".2f"),
        "/".join(f"{100 * share:.0f}" for share in each["class_mix"].values()) or None,
    ]


def _show_moves(state: Json, is_detailed: bool) -> None:
    headings = ["symbol", "horizon", "expected bps>", "sigma bps>", "error/sigma>"]
    headings += ["R²>", "base R²>", "correlation>", "slope>"]
    peers = next((list(each["peers"]["r2"]) for each in state["symbols"] if "peers" in each), [])
    headings += [f"{'stored' if name == 'served' else name.replace('_', ' ')}>" for name in peers]
    note = (
        "Live scores of the expected move, for the model that serves. A bp is 0.01% of the mid.\n"
        "`sigma` is the standard deviation around the expected move, "
        "and `error/sigma` is 1 where it is right."
    )
    if peers:
        note += "\nFrom `stored` on: R² of the newest stored predictions, and of a desk's own"
        note += " signals on the same events."
    elif not is_detailed:
        note += " `--symbol` adds those of a desk's own signals."
    show(headings, (row for each in state["symbols"] for row in _move_rows(each, peers)), note)
    horizon = "1s" if "1s" in state["horizons"] else state["horizons"][0]
    for each in state["symbols"] if is_detailed else ():
        if horizon in each["moves"]:
            r2 = each["moves"][horizon]["served"]["r2"]
            sentence = lately(horizon, r2, each["widths"][horizon]["error_sigmas"])
            print(printable(f"{each['symbol']}: {sentence}"))


def _move_rows(each: Json, peers: list[str]) -> Iterator[list[object]]:
    stored = each.get("peers", {}).get("r2", {})
    for horizon, scores in each["moves"].items():
        latest = each["prediction"] or {}
        yield [
            each["symbol"],
            horizon,
            _formatted(latest.get(f"expected_bps_{horizon}"), "+z.3f"),
            _formatted(latest.get(f"sigma_bps_{horizon}"), ".3f"),
            _formatted(each["widths"][horizon]["error_sigmas"], ".2f"),
            _formatted(scores["served"]["r2"], "z.1%"),
            _formatted(scores["base"]["r2"], "z.1%"),
            _formatted(scores["served"]["correlation"], "z.2f"),
            _formatted(scores["served"]["slope"], "z.2f"),
            *(_formatted(stored.get(name, {}).get(horizon), "z.1%") for name in peers),
        ]


def _formatted(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)


def models(settings: RemoteSymbolSettings, as_json: AsJson = False) -> None:
    """List each symbol's model, and those that it can be rolled back to."""
    found = [
        {
            "symbol": each["symbol"],
            "serving": age == 0,
            "pinned": age == 0 and each["pinned"],
            **model,
        }
        for each in Remote(settings).get("/v1/status", settings.symbol)["symbols"]
        for age, model in enumerate(reversed(each["models"]))
    ]
    if as_json:
        show_json(found)
        return
    show(("symbol", "model", "", "from seq>", "since (UTC)", "verdict"), map(_model_row, found))


def _model_row(each: Json) -> list[object]:
    return [
        each["symbol"],
        each["model"],
        next((role for role in ("pinned", "serving") if each[role]), ""),
        f"{each['since_seq']:,}",
        moment(each["since_ns"]),
        each["outcome"].replace("_", " "),
    ]
