"""The state of every symbol at one moment, worked out from the views of the partitions.

A survey waits for neither the store nor the feed, so the status answers while those hang.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from adapters import scores
from adapters.serving.scoreboard import BASE, FORECASTERS, SERVED
from adapters.spec import CLASSES
from replay.market.checks import REASONS
from replay.market.hours import calendars
from streamer import clock
from streamer.daemon.activity import is_steadily_late
from streamer.daemon.daemon import Daemon
from streamer.daemon.rejecting import DROP_REASONS
from streamer.daemon.views import PartitionView
from streamer.store.requests import Verdict
from streamer.web import problems
from streamer.web.grounds import ground
from streamer.web.status import (
    ClassScore,
    Flag,
    MoveScore,
    PartitionStatus,
    Replica,
    Status,
    SymbolState,
    SymbolStatus,
    WidthScore,
)

_FEWEST_LABELS = 200  # before the classes' live scores are shown
_GONE_SHOWN_SECONDS = 3600  # for a replica whose partitions others have taken over
_NOTICE_SECONDS = 10  # within which every replica notices that the feed is lost


class UnknownSymbol(LookupError):
    """A request names a symbol that no replica knows."""


class Entry(NamedTuple):
    """As much of a symbol as counting, finding and ordering need."""

    symbol: str
    partition: str
    state: SymbolState
    flags: tuple[Flag, ...] = ()
    events: int = 0
    f1_gain: float = math.inf  # the served model's macro-F1 less the base's; inf while unknown


class Survey:
    """An entry for every symbol, and the full status of those asked for.

    With `everywhere` it covers other replicas' partitions too, as they last committed them.
    With `only` it leaves all other symbols out, so that a question on a few of them is cheap.
    """

    def __init__(self, daemon: Daemon, everywhere: bool = True, only: Sequence[str] = ()) -> None:
        self._daemon = daemon
        self._policy = daemon.policy
        self._feed_outage = daemon.meter.feed_outage
        self._now_ns = daemon.now_ns()
        self._views = dict(sorted(daemon.views(everywhere).items()))
        entries: dict[str, Entry] = {}
        for name, view in self._views.items():
            symbols = [each for each in only or view.records if each in view.records]
            entries.update((entry.symbol, entry) for entry in self._entries(name, symbols))
        for name, view in self._views.items():
            state = self._partition_state(name) or "no_book"
            for symbol in view.header.waiting:
                entries.setdefault(symbol, Entry(symbol, name, state))
            for symbol in view.header.blocked.symbols if view.header.blocked else ():
                state = self._partition_state(name) or "warming_up"
                entries.setdefault(symbol, Entry(symbol, name, state, ("blocked",)))
        self.entries = dict(sorted(entries.items()))
        self.events = sum(entry.events for entry in entries.values())
        self._counts = Counter[str](entry.state for entry in entries.values())
        self._counts.update(flag for entry in entries.values() for flag in entry.flags)
        self._symbols_of = Counter(entry.partition for entry in entries.values())

    def is_outdated(self) -> bool:
        """Whether the policy or the feed's health, which decide states and flags, has changed."""
        daemon = self._daemon
        return self._policy != daemon.policy or self._feed_outage != daemon.meter.feed_outage

    def named(self, symbol: str | None) -> list[Entry]:
        """The entry of the symbol that a request names, or all if it names none."""
        if symbol is None:
            return list(self.entries.values())
        if symbol not in self.entries:
            raise UnknownSymbol(f"no symbol is called {symbol[:200]!r}")
        return [self.entries[symbol]]

    def models(self, symbol: str) -> list[str]:
        """The symbol's models, the serving one last. It has none before its first book."""
        (entry,) = self.named(symbol)
        record = self._views[entry.partition].records.get(symbol)
        return [served.model for served in record.models] if record else []

    def predictions(self, entries: Sequence[Entry]) -> list[Any]:
        """The latest predictions of these symbols, without the cost of their whole status."""
        found: dict[str, Any] = {}
        for view, symbols in self._by_view(entries):
            latest = view.readings.latest([view.slot_of[symbol] for symbol in symbols])
            found.update(zip(symbols, latest, strict=True))
        return [found[entry.symbol] for entry in entries if found.get(entry.symbol)]

    def status(self, entries: Sequence[Entry]) -> Status:
        """The status of the whole, which lists the symbols of these entries."""
        daemon = self._daemon
        spec = daemon.base.spec
        names = (*get_args(SymbolState), *get_args(Flag))
        committers = [partition.committer for partition in list(daemon.partitions.values())]
        free_bytes, size_bytes = daemon.store.disk_usage() or (None, None)
        status = Status(
            summary="",
            problems=[],
            clock_ns=daemon.now_ns(),
            base=daemon.base.id,
            horizons=[horizon.name for horizon in spec.horizons],
            naive=spec.label.naive_name.lower(),
            connected=self._feed_outage is None,
            feed_outage=self._feed_outage,
            store_outage=daemon.meter.store_outage,
            commit_wait_seconds=max((each.busy_seconds for each in committers), default=0.0),
            disk_free_bytes=free_bytes,
            disk_size_bytes=size_bytes,
            oldest_request_seconds=daemon.oldest_request_seconds(),
            paused=self._policy.paused,
            next_adaptation_ns=daemon.next_adaptation_ns(),
            counts={name: self._counts[name] for name in names},
            replicas=self._replicas(),
            partitions=self.partitions(),
            symbols=self.symbols(entries),
        )
        status.problems = problems.find_problems(status)
        status.summary = problems.summarize(status)
        return status

    def partitions(self) -> list[PartitionStatus]:
        return [self._partition(name) for name in self._views]

    def symbols(self, entries: Sequence[Entry]) -> list[SymbolStatus]:
        """The full status of these entries' symbols, in their order."""
        found = {
            entry.symbol: SymbolStatus(
                symbol=entry.symbol,
                partition=entry.partition,
                owner=self._owner(entry.partition),
                state=entry.state,
                flags=entry.flags,
                events=entry.events,
                pinned="pinned" in entry.flags,
            )
            for entry in entries
        }
        for view, symbols in self._by_view(entries):
            statuses = [found[symbol] for symbol in symbols]
            self._add_records(view, statuses)
            _add_readings(view, statuses)
        for status in found.values():
            view = self._views[status.partition]
            status.grounds = {flag: ground(flag, status, view) for flag in status.flags}
        return list(found.values())

    def _by_view(self, entries: Sequence[Entry]) -> list[tuple[PartitionView, list[str]]]:
        """Group by partition the symbols that have a state in the engine."""
        symbols: dict[str, list[str]] = {}
        for entry in entries:
            if entry.symbol in self._views[entry.partition].records:
                symbols.setdefault(entry.partition, []).append(entry.symbol)
        return [(self._views[name], group) for name, group in symbols.items()]

    def _entries(self, name: str, symbols: list[str]) -> Iterator[Entry]:
        view = self._views[name]
        readings = view.readings
        slots = np.array([view.slot_of[symbol] for symbol in symbols], np.int64)
        f1 = scores.macro_f1(readings.confusion[slots])
        has_scores = readings.recent_labels[slots] >= _FEWEST_LABELS
        gains = np.where(has_scores, f1[:, SERVED] - f1[:, BASE], np.inf)
        states = self._states(name, symbols, slots.tolist())
        # Most flags are left off a symbol that gets no events, since its state says all.
        is_flowing = np.isin(states, ("live", "lagging"))
        has_failed = [_has_failed(view.records[symbol].verdict) for symbol in symbols]
        pinned = set(self._policy.pinned)
        flags: dict[Flag, Any] = {
            "all_dropped": view.drop_reasons[slots] > 0,
            "blocked": np.full(len(symbols), view.header.blocked is not None),
            "late": is_steadily_late(view.activity)[slots] & is_flowing,
            "worse_than_base": (readings.worse_than_base[slots] > 0) & is_flowing,
            "adaptation_failed": np.logical_and(has_failed, is_flowing),
            "clock_off": readings.clock_is_off[slots] & is_flowing,
            "trades_stopped": readings.trades_stopped[slots] & is_flowing,
            "signal_stopped": readings.signal_stopped[slots] & is_flowing,
            "pinned": [symbol in pinned for symbol in symbols],
        }
        flags_of = np.column_stack(list(flags.values())).tolist()
        events_of = readings.next_seq[slots].tolist()
        rows = zip(symbols, states, flags_of, events_of, gains.tolist(), strict=True)
        for symbol, state, is_set, events, gain in rows:
            yield Entry(symbol, name, state, tuple(compress(flags, is_set)), events, gain)

    def _states(self, name: str, symbols: list[str], slots: list[int]) -> list[SymbolState]:
        """Each symbol's state, which is the first in this list that holds."""
        view = self._views[name]
        settings = self._daemon.settings
        quiet_seconds = view.quiet_seconds[slots]
        waiting = set(view.header.waiting)
        partition_state = self._partition_state(name)
        now_ns = np.full(len(symbols), self._now_ns)
        _, is_open = calendars(self._policy.markets, symbols, np.arange(len(symbols)), now_ns)
        is_silent = quiet_seconds >= settings.silent_seconds
        has_only_trades = (view.readings.trades[slots] > 0) & (view.readings.last_ns[slots] <= 0)
        conditions = [
            ("dormant", quiet_seconds >= 3600 * settings.dormant_hours),
            # What a replay or an old topic has left in the store is nobody's to serve.
            ("dormant", not self._daemon.reads(name)),
            (partition_state or "", partition_state is not None),
            ("no_book", np.array([symbol in waiting for symbol in symbols], bool)),
            ("lagging", view.header.behind_seconds > 0),
            ("closed", ~is_open),
            ("no_book", is_silent & has_only_trades),
            ("silent", is_silent),
            ("live", view.readings.is_predicting[slots]),
        ]
        choices, holds = zip(*conditions, strict=True)
        states: list[SymbolState] = np.select(holds, choices, "warming_up").tolist()
        return states

    def _partition_state(self, name: str) -> SymbolState | None:
        """The state of all the partition's symbols, if something keeps them from being served."""
        view = self._views[name]
        outage = self._feed_outage
        if view.is_own:
            return "disconnected" if outage else None
        # Until another replica has had time to notice and commit, assume that it fares alike.
        if outage and view.header.written_ns < outage.since_ns + _NOTICE_SECONDS * 1e9:
            return "disconnected"
        if self._owner(name) is None:
            return "disconnected" if outage else "unserved"
        return None if view.header.connected else "disconnected"

    def _owner(self, name: str) -> str | None:
        view = self._views[name]
        is_other = view.header.owner not in ("", self._daemon.owner) and view.header.is_live()
        return view.header.owner if view.is_own or is_other else None

    def _partition(self, name: str) -> PartitionStatus:
        header = self._views[name].header
        return PartitionStatus(
            name=name,
            owner=self._owner(name),
            next_offset=header.position.next_offset,
            lag=header.lag,
            behind_seconds=header.behind_seconds,
            blocked_by=header.blocked.symbol if header.blocked else None,
            counts=header.counts,
            rejects={
                reason: count
                for reason, count in header.counts.items()
                if reason not in ("served", *DROP_REASONS)
            },
            rejected_ns=header.rejected_ns,
        )

    def _replicas(self) -> list[Replica]:
        """This process, the owners of the other partitions, and those that were lately replaced."""
        own = Replica(
            name=self._daemon.owner,
            state="disconnected" if self._feed_outage else "serving",
            is_answering=True,
            heard_ns=clock.now_ns(),
        )
        replicas = {own.name: own}

        def heard(name: str, heard_ns: int) -> Replica:
            unheard = Replica(name=name, state="gone", is_answering=False, heard_ns=0)
            replica = replicas.setdefault(name, unheard)
            replica.heard_ns = max(replica.heard_ns, heard_ns)
            return replica

        for name, view in self._views.items():
            header = view.header
            if (
                header.taken_from
                and own.heard_ns - header.taken_from[1] < _GONE_SHOWN_SECONDS * 1e9
            ):
                heard(*header.taken_from)
            if not header.owner or not self._daemon.reads(name):
                continue
            replica = heard(header.owner, header.written_ns)
            replica.partitions.append(name)
            replica.symbols += self._symbols_of[name]
            # A replica that has lost the feed commits nothing, so an outage can hide a live one.
            if replica is not own and (header.is_live() or self._feed_outage):
                is_lost = self._partition_state(name) == "disconnected"
                replica.state = "disconnected" if is_lost else "serving"
        return sorted(replicas.values(), key=lambda replica: replica.name)

    def _add_records(self, view: PartitionView, statuses: Sequence[SymbolStatus]) -> None:
        """Fill in what the daemon keeps of each symbol."""
        for status in statuses:
            record = view.records[status.symbol]
            slot = view.slot_of[status.symbol]
            status.model = record.models[-1].model
            status.models = record.models
            status.model_age_seconds = max(self._now_ns - record.models[-1].since_ns, 0) / 1e9
            status.held_until_ns = record.held_until_ns * (record.held_until_ns > self._now_ns)
            status.quiet_seconds = float(view.quiet_seconds[slot])
            status.verdict = record.verdict
            if "all_dropped" in status.flags:
                status.drop_reason = REASONS[view.drop_reasons[slot]]
            if view.readings.is_predicting[slot]:
                age_ns = self._now_ns - int(view.readings.predicted_ns[slot])
                status.age_seconds = max(age_ns, 0) / 1e9
            if view.activity["timed_seq"][slot]:
                status.delay_seconds = float(view.activity["delay_seconds"][slot])


def _add_readings(view: PartitionView, statuses: Sequence[SymbolStatus]) -> None:
    """Fill in what the engine measures of each symbol."""
    readings = view.readings.copy([view.slot_of[status.symbol] for status in statuses])
    confusion = readings.confusion  # (symbols, forecaster, label, call)
    labels = confusion[:, SERVED].sum(axis=2)
    mix = (labels / np.maximum(labels.sum(axis=1, keepdims=True), 1e-9)).tolist()
    f1 = scores.macro_f1(confusion).tolist()
    mcc = scores.mcc(confusion).tolist()
    moves = _stacked(readings.r2, readings.correlation, readings.slope)
    widths = _stacked(readings.error_sigmas, readings.width_gain)
    predictions = readings.latest(range(len(statuses)))
    horizons = readings.horizons

    for place, status in enumerate(statuses):
        status.prediction = predictions[place]
        status.trades = int(readings.trades[place])
        status.signals = readings.signal_states(place)
        status.scored = int(readings.scored[place])
        status.horizon_ms = float(readings.label_delay_ns[place]) / 1e6 or None
        status.input_drift = float(readings.input_drift[place])
        status.clock_offset_ms = _known(readings.clock_offset_ms[place])
        if status.models[-1].since_seq > status.events:
            continue  # its swap lies just ahead, and the scores are still the earlier model's
        status.recent_labels = int(readings.recent_labels[place])
        status.moves = {
            horizon: {"served": MoveScore(*served), "base": MoveScore(*base)}
            for horizon, (served, base) in zip(horizons, moves[place], strict=True)
        }
        status.widths = {
            horizon: WidthScore(*figures)
            for horizon, figures in zip(horizons, widths[place], strict=True)
        }
        if status.recent_labels >= _FEWEST_LABELS:
            losses = [*readings.log_loss[place].tolist(), None]
            figures = map(ClassScore, f1[place], mcc[place], losses)
            status.scores = dict(zip(FORECASTERS, figures, strict=True))
            status.class_mix = dict(zip(CLASSES, mix[place], strict=True))


def _stacked(*figures: NDArray[np.float64]) -> Any:
    """Nested lists whose innermost has one of each figure, with None for NaN."""
    stacked = np.stack(figures, -1)
    return np.where(np.isfinite(stacked), stacked.astype(object), np.array(None)).tolist()


def _has_failed(verdict: Verdict | None) -> bool:
    """Whether automation's last attempt failed. An operator sees their own fail at once."""
    return verdict is not None and verdict.outcome == "failed" and verdict.trigger != "operator"


def _known(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
