"""What commands print."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from rich.cells import cell_len


def show(headings: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    """Headings that end in `>` stand over figures. rich's own tables would take a second for a thousand rows."""
    lines = [[heading.removesuffix(">") for heading in headings]]
    lines += [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = zip(headings, line, gaps, strict=True)
        print(
            "  ".join(
                gap + cell if heading.endswith(">") else cell + gap for heading, cell, gap in cells
            ).rstrip()
        )
    if note:
        print(note)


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
