"""The part of a commit that runs beside serving, on a writer thread."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from streamer.daemon.attachments import Plan
from streamer.daemon.buffer import Buffer
from streamer.daemon.meter import Meter
from streamer.daemon.state import Snapshot, Symbols
from streamer.errors import Fenced
from streamer.store.commits import CommitLog
from streamer.store.requests import Verdict
from streamer.store.store import Store

_Placed = Mapping[str, tuple[str, ...]]


@dataclass
class Draft:
    """One commit, as the serving thread has copied it out of its partition."""

    partition: str
    snapshot: Snapshot
    plan: Plan
    quiet: Symbols | None  # what goes into the plan's new attachment
    buffer: Buffer
    verdicts: Sequence[Verdict]
    admitted: Collection[str]
    evicted: Collection[str]
    confirm: Callable[[], None]
    stored_events: dict[str, int]  # the partition's own count for each symbol, to be updated
    final: bool
    begun: float = field(default_factory=time.monotonic)
    seconds: float = 0.0  # how long it took, once it is durable

    def write(self, store: Store, log: CommitLog, meter: Meter) -> "Draft":
        """Make the commit durable. Fenced if another process has the partition or a symbol."""
        # 1. Output before position: what is committed is never sent again.
        self.confirm()
        # 2. New symbols are placed before any row of theirs is stored.
        if self.admitted:
            store.patiently(lambda: store.placements.amend(self._with_admitted))
        # 3. The tables, the state and the verdicts count together or not at all.
        tables, step = self.buffer.tables()
        attach: dict[str, bytes | None] = dict.fromkeys(self.plan.dropped)
        if self.quiet:
            attach[self.plan.attachments[-1]] = self.quiet.to_bytes()
        state = self.snapshot.to_bytes(self.plan.attachments)
        log.commit(state, tables, self.verdicts, attach, self.final)
        self.seconds = time.monotonic() - self.begun
        if recent := self.snapshot.recent:
            next_seqs = recent.states.readings().next_seq.tolist()
            self.stored_events.update(zip(recent.states.symbols, next_seqs, strict=True))
        for symbol in self.evicted:
            self.stored_events.pop(symbol, None)
        # 4. What may be left undone.
        if self.evicted:
            store.patiently(lambda: store.placements.amend(self._without_evicted))
        if step:
            meter.count_scores(step.events.symbols, step)
        return self

    def _with_admitted(self, placed: _Placed) -> _Placed:
        here = (self.partition,)
        if any(placed.get(symbol, here)[-1] != self.partition for symbol in self.admitted):
            raise Fenced(self.partition)  # whoever claims it next sees where the symbol lives
        return {**dict.fromkeys(self.admitted, here), **placed}

    def _without_evicted(self, placed: _Placed) -> _Placed:
        return {
            symbol: lived_on
            for symbol, lived_on in placed.items()
            if symbol not in self.evicted or lived_on[-1] != self.partition
        }
