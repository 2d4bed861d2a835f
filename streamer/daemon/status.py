"""How each symbol is, worked out from a partition's snapshot, whichever replica has it."""

import time
from collections.abc import Iterator
from typing import Literal

import msgspec
import numpy as np

from adapters import scores
from adapters.serving import scoreboard as board
from adapters.serving.windows import input_drift
from adapters.spec import CLASSES, WINDOW
from replay.market.hours import calendars
from replay.market.sequencer import NEXT_SEQ, RUN
from streamer.daemon.daemon import HEARTBEAT_SECONDS, Daemon
from streamer.daemon.state import Served, Snapshot, Snapshots, current_homes
from streamer.store.requests import Verdict

SymbolState = Literal[
    "warming_up", "live", "lagging", "no_book", "silent", "dormant", "closed", "unserved"
]


class Latest(msgspec.Struct):
    symbol: str
    ts: int
    seq: int
    bid: float
    ask: float
    p_down: float
    p_flat: float
    p_up: float
    direction: str
    model: str


class Score(msgspec.Struct):
    macro_f1: float  # 0 to 1
    mcc: float
    log_loss: float | None


class SymbolStatus(msgspec.Struct):
    symbol: str
    partition: str
    state: SymbolState
    events: int = 0
    model: str = ""
    models: tuple[Served, ...] = ()  # the last serves, and a rollback returns to the one before
    model_age_seconds: float = 0.0
    pinned: bool = False
    held_until_ns: int = 0
    prediction: Latest | None = None
    scored: int = 0
    scores: dict[str, Score] = {}  # of about the last twenty blocks
    class_mix: dict[str, float] = {}
    horizon_ms: float | None = None
    input_drift: float = 0.0
    quiet_seconds: float = 0.0
    verdict: Verdict | None = None


class PartitionStatus(msgspec.Struct):
    name: str
    owner: str | None
    next_offset: int
    lag: int | None
    behind_seconds: float
    counts: dict[str, int]


class Status(msgspec.Struct):
    clock_ns: int
    base: str
    naive: str  # what the naive forecaster does
    connected: bool
    paused: bool
    next_adaptation_ns: int | None
    partitions: list[PartitionStatus]
    symbols: list[SymbolStatus]


class Observer:
    """Reads the daemon from another thread."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon, self._stored = daemon, Snapshots(daemon.store)
        self.published = (
            daemon.store.load(daemon.store.policy().bases[-1]).spec.label.kind == "published"
        )

    def snapshots(self, everywhere: bool) -> dict[str, Snapshot]:
        """Its own partitions as they are now and, if asked, the others as last committed."""
        own = {}
        for name in list(self.daemon.partitions):
            with self.daemon.lock:
                if partition := self.daemon.partitions.get(name):
                    own[name] = partition.snapshot()
        return self._stored.all(own) if everywhere else own

    def symbols(self) -> list[str]:
        """Those that some replica serves, or will once it has its partitions."""
        homes = current_homes(self.snapshots(everywhere=True))
        return sorted(
            symbol for symbol, (partition, _) in homes.items() if self.daemon.is_read(partition)
        )

    def status(self, everywhere: bool = True) -> Status:
        daemon, snapshots = self.daemon, self.snapshots(everywhere)
        policy, homes, now_ns = daemon.store.policy(), current_homes(snapshots), daemon.clock()
        partitions: list[PartitionStatus] = []
        symbols: list[SymbolStatus] = []
        for name, snapshot in sorted(snapshots.items()):
            state, own = snapshot.state, daemon.partitions.get(name)
            owner = state.owner if own or _is_recent(state.written_ns, daemon) else None
            partitions.append(
                PartitionStatus(
                    name,
                    owner or None,
                    state.next_offset,
                    state.lag,
                    state.behind_seconds,
                    state.counts,
                )
            )
            slots = [
                slot
                for symbol, slot in snapshot.slots.items()
                if homes[symbol][0] == name and (not own or symbol in own.served)
            ]
            symbols += self._symbols(name, snapshot, slots, bool(owner))
            symbols += [
                SymbolStatus(symbol, name, "no_book")
                for symbol in state.waiting
                if symbol not in homes
            ]
        due_ns = daemon.schedule.after(now_ns) if daemon.settings.adapt else None
        naive = "repeat the last move" if self.published else "repeat the newest label"
        symbols.sort(key=lambda status: status.symbol)
        return Status(
            now_ns,
            policy.bases[-1],
            naive,
            daemon.meter.connected,
            policy.paused,
            due_ns,
            partitions,
            symbols,
        )

    def _symbols(
        self, name: str, snapshot: Snapshot, slots: list[int], served: bool
    ) -> Iterator[SymbolStatus]:
        arrays, records, policy = (
            snapshot.arrays,
            snapshot.state.symbols,
            self.daemon.store.policy(),
        )
        now_ns, tally = self.daemon.clock(), arrays["tally"]
        names = [record.name for record in records]
        _, is_open = calendars(
            policy.markets, names, np.arange(len(names)), np.full(len(names), now_ns)
        )
        recent = tally[:, board.RECENT : board.LOSS].reshape(-1, 3, 3, 3)
        labels = recent[:, 0].sum(axis=2)
        weight = np.maximum(labels.sum(axis=1, keepdims=True), 1e-9)
        losses = [
            [*row, None] for row in (tally[:, board.LOSS : board.BLOCK_CLASSES] / weight).tolist()
        ]
        f1, mcc, mix = (
            scores.macro_f1(recent).tolist(),
            scores.mcc(recent).tolist(),
            (labels / weight).tolist(),
        )
        scored, drift = (
            tally[:, board.CONFUSION : board.CONFUSION + 9].sum(axis=1),
            input_drift(arrays["moments"]),
        )
        for slot in slots:
            record, prediction, has_scores = (
                records[slot],
                _latest(snapshot, slot),
                labels[slot].any(),
            )
            state = (
                self._state(snapshot, slot, bool(is_open[slot]), prediction is not None)
                if served
                else "unserved"
            )
            figures = zip(
                board.FORECASTERS, map(Score, f1[slot], mcc[slot], losses[slot]), strict=True
            )
            yield SymbolStatus(
                record.name,
                name,
                state,
                snapshot.next_seq(slot),
                record.models[-1].model,
                record.models,
                max(now_ns - record.models[-1].since_ns, 0) / 1e9,
                record.name in policy.pinned,
                record.held_until_ns if record.held_until_ns > now_ns else 0,
                prediction,
                int(scored[slot]),
                dict(figures) if has_scores else {},
                dict(zip(CLASSES, mix[slot], strict=True)) if has_scores else {},
                float(tally[slot, board.HORIZON_NS]) / 1e6
                if scored[slot] or tally[slot, board.HORIZON_NS]
                else None,
                float(drift[slot]),
                _quiet_seconds(snapshot, slot),
                record.verdict,
            )

    def _state(self, snapshot: Snapshot, slot: int, is_open: bool, predicting: bool) -> SymbolState:
        settings, quiet_seconds = self.daemon.settings, _quiet_seconds(snapshot, slot)
        if quiet_seconds >= 3600 * settings.dormant_hours:
            return "dormant"
        if snapshot.state.symbols[slot].name in snapshot.state.waiting:
            return "no_book"
        if snapshot.state.behind_seconds:
            return "lagging"
        if not is_open:
            return "closed"
        if quiet_seconds >= settings.silent_seconds:
            return "silent"
        return "live" if predicting else "warming_up"


def _quiet_seconds(snapshot: Snapshot, slot: int) -> float:
    """It is counted only now and then, and an event since has ended it."""
    still = snapshot.arrays["heard"][slot, 0] == snapshot.next_seq(slot)
    return float(snapshot.arrays["quiet_seconds"][slot]) if still else 0.0


def _is_recent(written_ns: int, daemon: Daemon) -> bool:
    return time.time_ns() - written_ns < 3e9 * max(
        HEARTBEAT_SECONDS, daemon.settings.commit_seconds
    )


def _latest(snapshot: Snapshot, slot: int) -> Latest | None:
    """The prediction for the symbol's last event, which still waits for its label."""
    arrays, record = snapshot.arrays, snapshot.state.symbols[slot]
    seq = int(arrays["clock"][slot, NEXT_SEQ]) - 1
    if (age := seq - int(arrays["clock"][slot, RUN])) < WINDOW - 1:
        return None
    place = age % arrays["pending"].shape[1]
    pending, (bid, ask) = arrays["pending"][slot, place].tolist(), arrays["quote"][slot].tolist()
    model = record.models[-1].model if seq >= record.models[-1].since_seq else record.predicted_by
    direction, ts_ns = (
        CLASSES[int(pending[board.PENDING_CALLS])],
        int(arrays["pending_ns"][slot, place]),
    )
    return Latest(
        record.name, ts_ns, seq, bid, ask, pending[0], pending[1], pending[2], direction, model
    )
