"""Reading a running daemon from other threads, at a bounded cost to its serving."""

import heapq
import threading
import time
from collections.abc import Callable
from typing import Literal, get_args

import msgspec

from streamer import clock
from streamer.daemon.daemon import Daemon
from streamer.web.sentences import lately
from streamer.web.status import Flag, Status, SymbolStatus
from streamer.web.survey import Entry, Survey

Order = Literal["attention", "name", "gain"]
PAGE_ROWS = 100
# The page reuses a survey for this many times what it cost, so surveys take 1% of a core at most.
_REUSE_PER_COST = 100
_LONGEST_REUSE_SECONDS = 5.0
# The page's first rows, in this order. Sound symbols follow, and dormant ones come last.
_ATTENTION = ("disconnected", "unserved", "no_book", "silent", "lagging", *get_args(Flag))
_RANK = {name: rank for rank, name in enumerate(_ATTENTION, -len(_ATTENTION))} | {"dormant": 1}


class TimeSpan(msgspec.Struct):
    """An exclusion's times, as text, since JavaScript would round them as numbers."""

    first_ns: str
    last_ns: str


class Overview(msgspec.Struct, kw_only=True):
    """What the page shows each second: the status with one screen of symbols, and one in full."""

    status: Status
    total: int  # symbols
    matching: int  # those that the search and the filter leave
    events: int
    selected: SymbolStatus | None
    lately: dict[str, str]  # by horizon: how the selected symbol's forecast has done
    exclusions: list[TimeSpan]  # of the selected symbol


class Observer:
    """Gives the status of a daemon. Any thread may ask."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self._lock = threading.Lock()
        self._survey: Survey | None = None
        self._reusable_until = 0.0

    def survey(self, fresh: bool = True) -> Survey:
        """A survey of all replicas. Unless it must be `fresh`, a recent one will do."""
        with self._lock:
            expired = fresh or clock.monotonic() >= self._reusable_until
            if self._survey is None or expired or self._survey.is_outdated():
                started = time.thread_time()
                self._survey = Survey(self.daemon)
                reuse_seconds = _REUSE_PER_COST * (time.thread_time() - started)
                self._reusable_until = clock.monotonic() + min(
                    reuse_seconds, _LONGEST_REUSE_SECONDS
                )
            return self._survey

    def status(self) -> Status:
        """The status as it is now, with every symbol."""
        survey = self.survey()
        return survey.status(survey.named(None))

    def overview(
        self, symbol: str | None, search: str, only: str | None, order: Order, fresh: bool
    ) -> Overview:
        """Give one screen of the symbols whose name contains `search`, and `symbol` in full.

        `only` keeps those with that state or flag. An exact match of `search` always comes first.
        """
        survey = self.survey(fresh)
        entries = list(survey.entries.values())
        if search:
            entries = [each for each in entries if search.casefold() in each.symbol.casefold()]
        if only:
            entries = [each for each in entries if only == each.state or only in each.flags]

        def place(entry: Entry) -> tuple[bool, bool, float]:
            is_other = entry.symbol.casefold() != search.casefold()
            return is_other, entry.symbol != search, _SORT_KEYS[order](entry)

        shown = heapq.nsmallest(PAGE_ROWS, entries, key=place)
        if symbol is None and shown:
            symbol = shown[0].symbol
        entry = survey.entries.get(symbol or "")
        selected = survey.symbols([entry])[0] if entry else None
        return Overview(
            status=survey.status(shown),
            total=len(survey.entries),
            matching=len(entries),
            events=survey.events,
            selected=selected,
            lately=_lately(selected) if selected else {},
            exclusions=[
                TimeSpan(str(span.first_ns), str(span.last_ns))
                for span in self.daemon.policy.excluded
                if span.symbol == symbol
            ],
        )


def _lately(status: SymbolStatus) -> dict[str, str]:
    return {
        horizon: lately(horizon, scores["served"].r2, status.widths[horizon].error_sigmas)
        for horizon, scores in status.moves.items()
    }


def _attention(entry: Entry) -> int:
    rank = _RANK.get(entry.state, 0)
    return min(rank, _RANK[entry.flags[0]]) if entry.flags else rank


# Entries come by name, and equal ones keep that order.
_SORT_KEYS: dict[Order, Callable[[Entry], float]] = {
    "attention": _attention,
    "name": lambda entry: 0,
    "gain": lambda entry: entry.f1_gain,
}
