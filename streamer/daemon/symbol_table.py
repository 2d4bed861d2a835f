"""The symbols of one partition: who comes, who goes, and which model serves each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from adapters.recipe import MIN_EVENTS
from adapters.spec import WINDOW
from streamer import clock
from streamer.daemon.activity import Activity
from streamer.daemon.decisions import Answer
from streamer.daemon.rebasing import Rebased
from streamer.engine import Engine, Prepared, States
from streamer.engine.spans import learnt
from streamer.store.policy import Policy
from streamer.store.requests import Verdict
from streamer.store.state import Attempts, ServedModel, SymbolRecord, Symbols
from streamer.store.store import digest
from streamer.store.tables import Placements

KEPT_MODELS = 6  # the one that serves, and five to roll back to


class SymbolChanges(NamedTuple):
    """What has happened to a partition's symbols since its last commit."""

    changed: set[str]
    admitted: set[str]  # they are not in the store's placements yet
    evicted: set[str]


class SymbolTable:
    """Keeps a partition's records in step with its engine, and notes what a commit must write.

    A symbol that has moved away or been forgotten keeps its record and its slot, but is not served.
    """

    def __init__(self, store_id: str, engine: Engine, activity: Activity) -> None:
        self.records: dict[str, SymbolRecord] = {}
        self.served: set[str] = set()
        self.streams: list[str] = []  # by slot
        self._store_id = store_id
        self._engine = engine
        self._activity = activity
        self._changed: set[str] = set()
        self._admitted: set[str] = set()
        self._evicted: set[str] = set()

    def restore(
        self, symbols: Symbols, partition: str, placements: Placements, changed: Iterable[str]
    ) -> None:
        """Take up the symbols of the last commit. The next must write the `changed` ones anew."""
        self._put(symbols)
        readings = self._engine.readings()
        evicted = []
        for record in symbols.records:
            lived_on = placements.get(record.name)
            if lived_on is None and not readings.has_filled[self._engine.slot_of[record.name]]:
                evicted.append(record.name)  # an old attachment still had it
            elif lived_on is None:
                self._admitted.add(record.name)
            elif lived_on[-1] != partition or len(lived_on) != record.moves + 1:
                continue
            if not record.forgotten:
                self.served.add(record.name)
        self._drop(evicted)
        self._changed = set(changed)

    def admit(self, epochs: Mapping[str, str], now_ns: int, placements: Placements) -> None:
        """Begin to serve new symbols, each with the epoch that its `stream` is named after.

        One that was forgotten goes on with its next `seq`.
        """
        if not epochs:
            return
        earlier = [self.records[name] for name in epochs if name in self.records]
        self._engine.drop([record.name for record in earlier if not record.forgotten])
        self._engine.add(list(epochs))
        base = self._engine.base
        for name, epoch in epochs.items():
            seq = self._engine.next_seq(name)
            known = learnt(base, name)
            is_known = known.first_ns <= known.last_ns
            self._set(
                SymbolRecord(
                    name,
                    (ServedModel(base.id, seq, now_ns),),
                    Attempts(regime_seq=seq, retry_seq=0 if is_known else seq + MIN_EVENTS),
                    epoch,
                    first_seq=seq,
                    moves=len(placements.get(name, ())[1:]),
                    arrived_seq=seq,
                )
            )
        self.served.update(epochs)
        self._admitted.update(epochs)
        self._activity.assign_markets(list(epochs), restart=True)

    def arrive(self, symbols: Symbols, adapters: Mapping[str, Prepared]) -> None:
        """Begin to serve symbols that bring their state from another partition."""
        self._put(symbols)
        names = [record.name for record in symbols.records]
        self.served.update(record.name for record in symbols.records if not record.forgotten)
        self._activity.assign_markets(names, restart=True)
        self.load_models(names, adapters)

    def displaced(self, partition: str, placements: Placements) -> list[str]:
        """The symbols that are placed on another partition, and have yet to depart."""
        return [
            name
            for name, record in self.records.items()
            if not record.departed and placements.get(name, (partition,))[-1] != partition
        ]

    def depart(self, symbols: Iterable[str]) -> None:
        """Stop serving these symbols. Their records tell the new partition that it may go on."""
        for name in self.records.keys() & symbols:
            self.served.discard(name)
            self._set(replace(self.records[name], departed=True))

    def evict(self, symbols: Sequence[str], now_ns: int) -> None:
        """Stop serving these symbols, which have never filled a window, to make room for others.

        One with ten or more stored events, in short runs or from before it was forgotten, keeps its
        `seq`. Otherwise its next events would get the numbers of stored ones.
        """
        junk = []
        for name in symbols:
            if self._engine.next_seq(name) < WINDOW:
                junk.append(name)
            else:
                self._forget(self.records[name], now_ns)
        self._drop(junk)

    def unfilled(self) -> dict[str, int]:
        """The served symbols that have never filled a window, each with its last arrival."""
        readings = self._engine.readings()
        slots = np.flatnonzero(~readings.has_filled)
        arrived_ns = self._activity.table.rows["arrived_ns"][slots].tolist()
        names = (readings.symbols[slot] for slot in slots.tolist())
        return {name: ns for name, ns in zip(names, arrived_ns, strict=True) if name in self.served}

    def count_awake(self, dormant_seconds: float) -> int:
        """How many served symbols are not dormant. Those that never filled a window all count."""
        readings = self._engine.readings()
        dormant = (self._activity.quiet_seconds() >= dormant_seconds) & readings.has_filled
        names = (readings.symbols[slot] for slot in np.flatnonzero(dormant).tolist())
        return len(self.served) - len(self.served.intersection(names))

    def open_runs(self, epoch: str) -> None:
        """Messages were lost, so every symbol opens a new run and a new stream."""
        self._engine.open_run()
        for name in self.served:
            self._set(replace(self.records[name], epoch=short_name(epoch, name)))

    def follow(self, policy: Policy) -> None:
        """Take up the operator's trading hours and exclusions.

        Recent scores cannot be taken apart, so those of a symbol with a new exclusion start again.
        """
        self._engine.excluded = policy.excluded
        self._engine.markets = policy.markets
        self._activity.follow(policy.markets)
        for name in self.served.intersection(span.symbol for span in policy.excluded):
            spans = tuple(span for span in policy.excluded if span.symbol == name)
            record = self.records[name]
            if record.excluded != spans:
                attempts = replace(record.attempts, attempted_seq=0)
                self._set(replace(record, excluded=spans, attempts=attempts))
                self._engine.restart_scores(name)

    def load_models(self, names: Iterable[str], adapters: Mapping[str, Prepared]) -> None:
        """Give these symbols the models that their records name, also where a swap lies ahead."""
        for name in names:
            latest = self.records[name].models[-1]
            if latest.since_seq > self._engine.next_seq(name):
                self._engine.swap(name, adapters.get(latest.previous))
            self._engine.swap(name, adapters.get(latest.model), from_seq=latest.since_seq)

    def carry_out(self, answer: Answer, now_ns: int, lead_events: Callable[[str], int]) -> Verdict:
        """Carry out an answer, and return its verdict with the models and times filled in.

        A new model serves `lead_events` later, which leaves its commit the time to become durable.
        """
        verdict = replace(answer.verdict, clock_ns=now_ns, decided_ns=clock.now_ns())
        name = verdict.symbol
        if name not in self.served:
            return verdict
        record = self.records[name]
        seq = self._engine.next_seq(name)
        verdict = replace(verdict, previous=record.model, model=record.model, from_seq=seq)
        if verdict.dry_run:
            return verdict
        if verdict.outcome == "forgotten":
            self._forget(record, now_ns)
            return verdict
        if answer.model not in (None, record.model):
            latest = record.models[-1]
            is_ahead = latest.since_seq > seq  # then the earlier swap never takes place
            from_seq = latest.since_seq if is_ahead else seq + lead_events(name)
            verdict = replace(verdict, model=answer.model, from_seq=from_seq)
            record = _with_model(record, verdict, latest.previous if is_ahead else latest.model)
            self._engine.swap(name, answer.adapter, from_seq=from_seq)
        if verdict.trigger == "drift":
            self._engine.restart_drift(name)
        self._set(replace(record, verdict=verdict, attempts=answer.attempts or record.attempts))
        return verdict

    def replace_base(self, rebased: Rebased, now_ns: int) -> list[Verdict]:
        """Retire every adapter, and return a verdict for each served symbol."""
        base = rebased.base
        old_base = self._engine.base.id
        self._engine.set_base(base)
        self._engine.take_warmed(rebased.warmed)
        verdicts = []
        for name, old in sorted(self.records.items()):
            seq = self._engine.next_seq(name)
            record = on_new_base(old, old_base, rebased, seq, now_ns)
            reason = "The operator replaced the base, so its adapters are retired."
            if adapter := rebased.adapters.get(name):
                self._engine.swap(name, adapter)
                reason = "The operator went back to an earlier base, so its adapter serves again."
            verdict = Verdict(
                request=f"base-{base.id}-{now_ns}",
                symbol=name,
                trigger="new_base",
                outcome="reverted",
                reason=reason,
                previous=old.model,
                model=record.model,
                from_seq=seq,
                clock_ns=now_ns,
                decided_ns=clock.now_ns(),
            )
            self._set(replace(record, verdict=verdict))
            if name in self.served:
                verdicts.append(verdict)
        return verdicts

    def take_warmed(self, warmed: States) -> None:
        self._engine.take_warmed(warmed)

    def take_changes(self) -> SymbolChanges:
        """What the next commit must write. It is then no longer counted as changed."""
        slots = self._activity.take_arrivals()
        changed = self._changed.union(self._engine.symbols[slot] for slot in slots)
        changed &= self.records.keys()
        changes = SymbolChanges(changed, self._admitted, self._evicted - changed)
        self._changed = set()
        self._admitted = set()
        self._evicted = set()
        return changes

    def served_records(self) -> dict[str, SymbolRecord]:
        if len(self.served) == len(self.records):
            return self.records.copy()  # which is many times quicker
        return {name: self.records[name] for name in self.served}

    def export(self, names: Sequence[str]) -> Symbols | None:
        if not names:
            return None
        return Symbols([self.records[name] for name in names], self._engine.export(names))

    def _put(self, symbols: Symbols) -> None:
        self._engine.restore(symbols.states)
        for record in symbols.records:
            self._set(record)

    def _set(self, record: SymbolRecord) -> None:
        self.records[record.name] = record
        self._changed.add(record.name)
        slot = self._engine.slot_of[record.name]
        self.streams.extend([""] * (slot + 1 - len(self.streams)))
        self.streams[slot] = short_name(self._store_id, record.epoch)

    def _drop(self, symbols: Sequence[str]) -> None:
        """Leave nothing of these symbols, not even their `seq`."""
        if not symbols:
            return
        self._engine.drop(symbols)
        for name in symbols:
            del self.records[name]
        for names in (self.served, self._admitted, self._changed):
            names.difference_update(symbols)
        self._evicted.update(symbols)

    def _forget(self, record: SymbolRecord, now_ns: int) -> None:
        """Its `seq` goes on if it returns, so that no two stored events share one."""
        name = record.name
        self._engine.forget([name])
        self.served.remove(name)
        on_base = ServedModel(self._engine.base.id, self._engine.next_seq(name), now_ns)
        self._set(SymbolRecord(name, (on_base,), moves=record.moves, forgotten=True))


def short_name(*parts: object) -> str:
    """Sixteen hex digits that stand for the parts."""
    return digest(repr(parts))[:16]


def on_new_base(
    record: SymbolRecord, old_base: str, rebased: Rebased, seq: int, now_ns: int
) -> SymbolRecord:
    """The record once the symbol has lost its adapters to another base.

    If it had an adapter on that base before, that one serves again. Otherwise it adapts from its
    journal at once, unless the base has trained on that journal: the gate then needs new events.
    """
    base = rebased.base
    known = learnt(base, record.name)
    retry_seq = MIN_EVENTS + (seq if known.first_ns <= known.last_ns else record.first_seq)
    models = [ServedModel(base.id, seq, now_ns, "reverted", clock.now_ns())]
    if adapter := rebased.adapters.get(record.name):
        models.append(replace(models[0], model=adapter.id))
        retry_seq = 0
    attempts = Attempts(
        regime_seq=record.first_seq, retry_seq=retry_seq, held_until_ns=record.held_until_ns
    )
    return replace(
        record,
        models=tuple(models),
        attempts=attempts,
        first_adapter=models[1] if adapter else None,
        retired=record.retired | {old_base: record.model},
    )


def _with_model(record: SymbolRecord, verdict: Verdict, previous: str) -> SymbolRecord:
    """The record with the verdict's model at the end of its list."""
    new = ServedModel(
        verdict.model,
        verdict.from_seq,
        verdict.clock_ns,
        verdict.outcome,
        verdict.decided_ns,
        previous,
    )
    earlier = record.models
    if verdict.outcome == "rolled_back" or verdict.trigger == "damage":
        earlier = earlier[:-1]  # nothing returns to a model that was taken back
    if earlier and earlier[-1].model == new.model:
        earlier = earlier[:-1]
    first_adapter = record.first_adapter or (new if verdict.outcome == "swapped" else None)
    return replace(record, models=(*earlier, new)[-KEPT_MODELS:], first_adapter=first_adapter)
