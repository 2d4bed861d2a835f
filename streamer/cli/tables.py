"""What commands print."""

import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

_UNBOUNDED = 10_000  # columns; a pipe gets every figure whole


def show(headings: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    """Headings that end in `>` stand over figures. Every cell is plain text, whatever a symbol is called."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(
            heading.removesuffix(">"), justify="right" if heading.endswith(">") else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNBOUNDED, highlight=False)
    console.print(table)
    if note:
        console.print(Text(note, "dim"))


def show_json(content: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(content)).decode())


def f1(figures: dict[str, Any] | None) -> str | None:
    return f"{100 * figures['macro_f1']:.1f}" if figures else None


def moment(ts_ns: int | None) -> str | None:
    return f"{datetime.fromtimestamp(ts_ns // 10**9, UTC):%Y-%m-%d %H:%M:%S}" if ts_ns else None


def verdict_lines(verdict: dict[str, Any]) -> str:
    outcome = verdict["outcome"].replace("_", " ")
    lines = [
        f"{verdict['symbol']}: {f'dry run, would be {outcome}' if verdict['dry_run'] else outcome}. {verdict['reason']}"
    ]
    if verdict["candidate"]:
        lines.append(
            f"  trained on {verdict['trained_events']:,} events, judged on {verdict['gate_events']:,} later ones"
        )
        for name in ("candidate", "serving", "base"):
            figures = verdict[name]
            lines.append(
                f"  {name:<9}  log-loss {figures['log_loss']:.4f}  macro-F1 {f1(figures)}  MCC {figures['mcc']:.3f}"
            )
    if verdict["model"] != verdict["previous"]:
        lines.append(f"  {verdict['model']} serves from seq {verdict['from_seq']:,}")
    return "\n".join(lines)
