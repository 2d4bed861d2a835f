"""Requests and verdicts are files, so that any replica can ask and the symbol's owner answers."""

import os
import re
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from adapters.gate import Figures
from streamer.store.files import Kind, decoded, make_folder, names, write_once
from streamer.store.store import Store, file_name

Trigger = Literal[
    "operator", "schedule", "first", "drift", "follow_up", "live_score", "new_base", "damage"
]
Outcome = Literal["swapped", "kept", "reverted", "skipped", "failed", "rolled_back", "withdrawn"]
_KEPT = 5_000  # finished requests


class Request(msgspec.Struct, frozen=True):
    id: str
    action: Literal["adapt", "rollback", "withdraw"]
    trigger: Trigger
    symbols: tuple[str, ...]
    due_ns: int  # by the daemon's clock
    days: int | None = None
    rank: int | None = None
    dry_run: bool = False

    @property
    def order(self) -> tuple[object, ...]:
        """What is asked of each symbol: requests that agree in this share one answer."""
        return self.action, self.days, self.rank, self.dry_run


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    request: str
    symbol: str
    trigger: Trigger
    outcome: Outcome
    reason: str
    dry_run: bool = False
    previous: str = ""  # the model that served until now
    model: str = ""  # the one that serves from `from_seq` on
    from_seq: int = 0
    clock_ns: int = 0  # by the daemon's clock
    decided_ns: int = 0  # by the wall clock
    seconds: float = 0.0
    trained_events: int = 0
    gate_events: int = 0
    candidate: Figures | None = None
    serving: Figures | None = None
    base: Figures | None = None
    gain: float | None = None
    standard_error: float | None = None


class Progress(msgspec.Struct, frozen=True):
    id: str
    state: Literal["queued", "running", "done", "failed"]
    trigger: Trigger
    symbols: tuple[str, ...]
    verdicts: list[Verdict]


class Requests:
    """An open request lies in `requests/`. A finished one lies with its verdicts in `verdicts/ID/`."""

    def __init__(self, store: Store) -> None:
        self._open, self._verdicts = store.path / "requests", store.path / "verdicts"
        self._parsed: dict[str, Request] = {}

    def submit(self, request: Request) -> None:
        """Asking again under the same id changes nothing."""
        if not (self._verdicts / request.id / "request").exists():
            write_once(self._open / request.id, msgspec.json.encode(request))

    def open(self) -> list[Request]:
        parsed = {}
        for name in names(self._open):
            with suppress(FileNotFoundError):
                parsed[name] = self._parsed.get(name) or _read(self._open / name, Request)
        self._parsed = parsed
        return list(parsed.values())

    def age(self, request: Request) -> float:
        """Seconds since it was made."""
        try:
            return time.time() - (self._open / request.id).stat().st_mtime
        except FileNotFoundError:
            return 0.0

    def mark_running(self, request: Request) -> None:
        make_folder(self._verdicts / request.id)
        (self._verdicts / request.id / "running").touch()

    def answer(self, verdict: Verdict) -> None:
        write_once(
            self._verdicts / verdict.request / _verdict_name(verdict.symbol),
            msgspec.json.encode(verdict),
        )

    def unanswered(self, request: Request) -> list[str]:
        answered = set(names(self._verdicts / request.id))
        return [symbol for symbol in request.symbols if _verdict_name(symbol) not in answered]

    def is_answered(self, request: Request) -> bool:
        return sum(name.endswith(".json") for name in names(self._verdicts / request.id)) >= len(
            request.symbols
        )

    def close(self, request: Request) -> None:
        make_folder(self._verdicts / request.id)
        with suppress(FileNotFoundError):
            (self._open / request.id).rename(self._verdicts / request.id / "request")

    def progress(self, name: str) -> Progress | None:
        if not re.fullmatch(r"\w[\w.-]{0,254}", name, re.ASCII):
            return None
        for path, closed in ((self._open / name, False), (self._verdicts / name / "request", True)):
            with suppress(FileNotFoundError):
                return self._progress(_read(path, Request), closed)
        return None

    def _progress(self, request: Request, closed: bool) -> Progress:
        verdicts = self._read_verdicts(request.id, "")
        state: Literal["queued", "running", "done", "failed"]
        if len(verdicts) >= len(request.symbols):
            state = "failed" if any(verdict.outcome == "failed" for verdict in verdicts) else "done"
        else:
            state = (
                "failed"
                if closed
                else "running"
                if names(self._verdicts / request.id)
                else "queued"
            )
        return Progress(request.id, state, request.trigger, request.symbols, verdicts)

    def verdicts(self, symbol: str | None = None, limit: int | None = None) -> list[Verdict]:
        """Newest first."""
        found: list[Verdict] = []
        for name in self._newest_first():
            if limit is not None and len(found) >= limit:
                break
            found += self._read_verdicts(name, "" if symbol is None else _verdict_name(symbol))
        return sorted(found, key=lambda verdict: -verdict.decided_ns)[:limit]

    def prune(self, seconds: float) -> None:
        for place, name in enumerate(self._newest_first()):
            with suppress(FileNotFoundError):
                old = (
                    place >= _KEPT
                    or time.time() - (self._verdicts / name).stat().st_mtime > seconds
                )
                if old and not (self._open / name).exists():
                    shutil.rmtree(self._verdicts / name)

    def _newest_first(self) -> list[str]:
        times = {}
        for name in names(self._verdicts):
            with suppress(FileNotFoundError):
                if stat.S_ISDIR((status := os.stat(f"{self._verdicts}/{name}")).st_mode):  # noqa: PTH116
                    times[name] = status.st_mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)

    def _read_verdicts(self, request: str, only: str) -> list[Verdict]:
        found = []
        for name in [only] if only else names(self._verdicts / request):
            if name.endswith(".json"):
                with suppress(FileNotFoundError):
                    found.append(_read(self._verdicts / request / name, Verdict))
        return sorted(found, key=lambda verdict: verdict.decided_ns)


def _read(path: Path, kind: type[Kind]) -> Kind:
    return decoded(path, path.read_bytes(), kind)


def _verdict_name(symbol: str) -> str:
    return f"{file_name(symbol)}.json"
