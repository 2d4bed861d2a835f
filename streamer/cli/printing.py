"""Tables, figures and verdicts, as commands print them."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from rich.cells import cell_len


def show(headings: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    """Print a table. A heading that ends in `>` stands over figures, which are aligned right.

    rich's own tables would take a second for a thousand rows.
    """
    lines = [[heading.removesuffix(">") for heading in headings]]
    lines += [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for heading, cell, width in zip(headings, line, widths, strict=True):
            gap = " " * (width - cell_len(cell))
            cells.append(gap + cell if heading.endswith(">") else cell + gap)
        print("  ".join(cells).rstrip())
    if note:
        print(note)


def show_json(content: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(content)).decode())


def printable(text: str) -> str:
    """The text with its control characters escaped, so that a name cannot steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def f1(figures: dict[str, Any] | None) -> str | None:
    return f"{100 * figures['macro_f1']:.1f}" if figures else None


def moment(ts_ns: int | None) -> str | None:
    return f"{datetime.fromtimestamp(ts_ns // 10**9, UTC):%Y-%m-%d %H:%M:%S}" if ts_ns else None


def verdict_lines(verdict: dict[str, Any]) -> str:
    """A verdict with the figures that the gate saw, and the model that serves if that changed."""
    outcome = verdict["outcome"].replace("_", " ")
    if verdict["dry_run"]:
        outcome = f"dry run, would be {outcome}"
    lines = [printable(f"{verdict['symbol']}: {outcome}. {verdict['reason']}")]
    if verdict["candidate"]:
        trained = f"trained on {verdict['trained_events']:,} events"
        lines.append(f"  {trained}, judged on {verdict['gate_events']:,} later ones")
        lines += [_figures_line(name, verdict[name]) for name in ("candidate", "serving", "base")]
    if verdict["model"] != verdict["previous"] and verdict["outcome"] != "forgotten":
        lines.append(f"  {verdict['model']} serves from seq {verdict['from_seq']:,}")
    return "\n".join(lines)


def _figures_line(name: str, figures: dict[str, Any]) -> str:
    line = f"  {name:<9}  log-loss {figures['log_loss']:.4f}"
    line += f"  macro-F1 {f1(figures)}  MCC {figures['mcc']:.3f}"
    if figures.get("r2") is not None:
        line += f"  R² {figures['r2']:.1%}"
    return line
