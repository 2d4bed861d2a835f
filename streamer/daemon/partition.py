"""One partition while this process owns it: its engine, its uncommitted output and its commits."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np
import structlog
from msgspec.structs import replace

from adapters.model import Model
from replay.market.books import Books
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from streamer.daemon import decisions
from streamer.daemon.activity import Activity
from streamer.daemon.attachments import Attachments
from streamer.daemon.buffer import COMMIT_ROWS, Buffer
from streamer.daemon.capacity import Capacity
from streamer.daemon.lookup import Lookup
from streamer.daemon.meter import Meter
from streamer.daemon.models import load_adapters
from streamer.daemon.moving import MovingRows, Wait, rows_of
from streamer.daemon.overlaps import Overlaps
from streamer.daemon.pace import Pace
from streamer.daemon.rejecting import Rejecter
from streamer.daemon.roster import Roster, short_name
from streamer.daemon.snapshots import PartitionView, read_snapshot
from streamer.daemon.source import Batch, Position, Source
from streamer.daemon.state import HEARTBEAT_SECONDS, Header, Snapshot, SymbolRecord
from streamer.daemon.writer import Draft
from streamer.engine import Engine, Step
from streamer.settings.daemon import DaemonSettings
from streamer.store.commits import CommitLog
from streamer.store.partitions import REPLAY, topic_of
from streamer.store.policy import Policy
from streamer.store.rejects import Reject
from streamer.store.requests import Verdict
from streamer.store.store import Store

log = structlog.get_logger(__name__)
MOST_UNCOMMITTED = 600_000  # rows of one process; past this, reading waits for the store
_BEHIND_SECONDS = 5.0
_SWAP_WAIT_SECONDS = 0.02


@dataclass
class Shared:
    """What the partitions of one process have in common."""

    store: Store
    source: Source
    settings: DaemonSettings
    meter: Meter
    writers: futures.Executor
    capacity: Capacity
    owner: str  # this process, as host and process id
    report: Callable[[Sequence[Verdict]], None]  # hears of verdicts once they are durable
    partitions: dict[str, "Partition"] = field(default_factory=dict)
    # Held while a partition changes, and by any other thread that reads one.
    lock: "threading.RLock" = field(default_factory=threading.RLock)
    has_work: threading.Event = field(default_factory=threading.Event)  # wakes the background
    needs_tick: bool = False  # something is due before the next regular tick
    uncommitted_rows: int = 0
    in_real_time: bool = False


class Partition:
    """Serves the symbols of one Kafka partition, replay or exchange feed.

    Three verbs change it, all on the serving thread: `serve` takes a batch, `apply` takes a
    decision, and `commit` makes both durable. None of them waits for the store. All else only
    reads, from any thread.
    """

    def __init__(self, name: str, shared: Shared) -> None:
        """Claim the partition, and go on from its latest commit."""
        store = shared.store
        self.name = name
        self.log = CommitLog(store, name)
        last = self.log.claim()
        policy = store.policy()
        snapshot = read_snapshot(store, name, last) or Snapshot(Header(policy.bases[-1]))
        self.at_claim = snapshot.header
        self.source_state = snapshot.source_state
        self.durable_position = snapshot.header.position
        # An owner that died may have sent predictions past its last commit. They are made again
        # with the same models, so no model changes until the partition has caught up.
        self.is_repeating = name != REPLAY and not last.final
        self._shared = shared
        self._header = _taken_over(snapshot.header, shared)
        self._policy = policy
        self._buffer = Buffer()
        self._last_buffer = Buffer()
        self._attachments = Attachments(snapshot)
        self._pace = Pace()
        self._verdicts: list[Verdict] = []
        self._writing: futures.Future[Draft] | None = None
        self._committed_at = time.monotonic()
        self._is_urgent = name != REPLAY  # so that other replicas see the new owner
        self._new_models: dict[str, int] = {}  # the first `seq` of each swap that is not durable
        self._withheld: list[Step] = []

        sampling = Sampling.parse(policy.sample)
        pause_ns = int(policy.pause_minutes * MINUTE_NS)
        self._engine = Engine(store.load(self._header.base), pause_ns, sampling)
        self._activity = Activity(self._engine, self._header.listened_seconds)
        lookup = Lookup(store, lambda: self._last_buffer.steps + self._buffer.steps)
        self._overlaps = Overlaps(self._engine, lookup, sampling != Sampling())
        self._moving = MovingRows()
        self._roster = Roster(store.id, self._engine, self._activity, self._overlaps)
        self._rejecter = Rejecter(
            name, self._header.counts, snapshot.messages, shared.meter, self._keep_reject
        )
        self._restore(snapshot)

    def _restore(self, snapshot: Snapshot) -> None:
        store = self._shared.store
        if symbols := snapshot.symbols():
            self._roster.restore(symbols, self.name, store.placements.read())
        self._roster.follow(self._policy)
        self._overlaps.undecided = snapshot.suspect
        if len(snapshot.moving):
            self._moving.add(snapshot.moving, self.position.record_ms)
        self._stored_events = {name: self._engine.next_seq(name) for name in self.served}
        records = [self._roster.records[name] for name in self.served]
        adapters, damaged = load_adapters(store, self.base, records)
        self._roster.load_models(self.served, adapters)
        self._answer(damaged)

    # The three verbs.

    def serve(self, batch: Batch, position: Position) -> None:
        """Predict a batch, and hand the predictions to the source. `position` is that after it."""
        shared = self._shared
        with shared.lock:
            if position.input != self._header.position.input:
                self._overlaps.expect(self.served)
            self._header.position = position
            if batch.lost:
                self._header.epoch = short_name(self._header.epoch, position)
                self._roster.open_runs(self._header.epoch)
                self._is_urgent = shared.needs_tick = True
            for rejected in batch.rejects:
                self._rejecter.reject(rejected)
            if len(batch.books):
                served_before = self.events_served
                self._rejecter.batch = batch
                self._serve_rows(batch.books)
                self._rejecter.batch = None
                events = self.events_served - served_before
                shared.meter.time_batch(time.perf_counter() - batch.arrived, events)
        if self._withheld:
            self._send_once_durable()

    def apply(self, decision: decisions.Decision) -> None:
        """Carry out a decision. After one of the `Committed` kinds, `commit` must come next."""
        with self._shared.lock:
            match decision:
                case decisions.Answers(answers):
                    self._answer(answers)
                case decisions.NewBase(base):
                    self._replace_base(base)
                case decisions.Departure(symbols):
                    self._roster.depart(symbols)
                case decisions.Arrival():
                    self._arrive(decision)
                case decisions.Refusal(symbol, lives_on, last_ns):
                    rows = self._moving.take({symbol}, last_ns)
                    detail = f"lives on {lives_on}; key its messages by symbol"
                    self._rejecter.reject_rows(rows, repeat("other_partition"), detail)
                case decisions.ScheduleServed(until_ns):
                    self._header.fired_ns = until_ns
                case decisions.Review(policy, seconds):
                    self._review(policy, seconds)
                case decisions.Lag(messages):
                    self._note_lag(messages)

    def commit(
        self, *, when_due: bool = False, final: bool = False
    ) -> futures.Future[Draft] | None:
        """Begin a commit, which a writer thread finishes while serving goes on.

        One commit is written at a time. With `when_due` this returns at once unless the last one is
        durable and the next is due; otherwise it waits for the last one. A commit that failed
        raises its error here.
        """
        if self._writing and (self._writing.done() or not when_due):
            self._finish(self._writing.result())
        if when_due and (self._writing or not self._is_due()):
            return None
        shared = self._shared
        checkpoint = shared.source.checkpoint(self.name)
        with shared.lock:
            changed, removed = self._roster.take_changes()
            plan = self._attachments.plan(changed, removed)
            self._header.waiting = sorted(checkpoint.waiting)
            draft = Draft(
                partition=self.name,
                snapshot=self._snapshot(plan.recent, checkpoint.state, final),
                plan=plan,
                quiet=self._roster.export(plan.quiet),
                buffer=self._buffer,
                verdicts=self._verdicts,
                admitted=self._roster.unplaced,
                evicted=removed,
                confirm=checkpoint.confirm,
                stored_events=self._stored_events,
                final=final,
            )
            self._last_buffer = self._buffer
            self._buffer = Buffer()
            self._verdicts = []
            self._roster.unplaced = set()
        self._committed_at = time.monotonic()
        self._is_urgent = False
        self._writing = shared.writers.submit(draft.write, shared.store, self.log, shared.meter)
        self._writing.add_done_callback(self._ask_for_tick)
        return self._writing

    # What others may read.

    @property
    def position(self) -> Position:
        return self._header.position

    @property
    def fired_ns(self) -> int | None:
        """The time up to which the schedule has been served."""
        return self._header.fired_ns

    @property
    def events_served(self) -> int:
        return self._rejecter.counts["served"]

    @property
    def has_moving_rows(self) -> bool:
        return bool(self._moving.symbols)

    @property
    def base(self) -> Model:
        return self._engine.base

    @property
    def served(self) -> set[str]:
        """The symbols that live here. Another thread must hold the lock to walk through them."""
        return self._roster.served

    @property
    def streams(self) -> list[str]:
        """(slots,) the `stream` of each symbol's predictions."""
        return self._roster.streams

    @property
    def is_full(self) -> bool:
        """True while the source should read no more of this partition."""
        return self._shared.uncommitted_rows >= MOST_UNCOMMITTED or self._moving.is_full

    @property
    def writing(self) -> futures.Future[Draft] | None:
        """The commit that is being written, or that has not been collected since."""
        return self._writing

    @property
    def committing_seconds(self) -> float | None:
        """How long the commit that is being written has taken so far, if there is one."""
        writing = self._writing
        return time.monotonic() - self._committed_at if writing and not writing.done() else None

    @property
    def uncommitted_rows(self) -> int:
        return self._buffer.rows + (self._last_buffer.rows if self._writing else 0)

    def record(self, symbol: str) -> SymbolRecord | None:
        """The symbol's record, if it lives here."""
        return self._roster.records.get(symbol) if symbol in self.served else None

    def stored_events(self, symbol: str) -> int:
        """How many of the symbol's events are in the journal."""
        return self._stored_events.get(symbol, 0)

    def header(self) -> Header:
        """A copy of the header as it is now."""
        shared = self._shared
        with shared.lock:
            return replace(
                self._header,
                clock_ns=shared.source.now_ns(),
                counts=dict(self._rejecter.counts),
                listened_seconds=dict(self._activity.listened_seconds),
                is_blocked=self._moving.is_full,
                connected=shared.meter.feed_outage is None,
                written_ns=time.time_ns(),
            )

    def view(self) -> PartitionView:
        with self._shared.lock:
            records = self._roster.records
            return PartitionView(
                self.header(),
                True,
                {name: records[name] for name in self.served},
                self._engine.readings().copy(),
                self._activity.quiet_seconds(),
            )

    def waits(self) -> dict[str, Wait]:
        """The symbols whose rows wait for a decision on where they live."""
        with self._shared.lock:
            return self._moving.waits() if self._moving.symbols else {}

    # Serving.

    def _serve_rows(self, books: Books) -> None:
        if not self.served.issuperset(books.symbols):
            books = self._admit(books)
        if len(books):
            repeats = self._overlaps.sift(books, self._shared.source.now_ns(), self._predict)
            self._rejecter.count("already_stored", repeats)

    def _predict(self, books: Books) -> None:
        step, sequenced = self._engine.process(books)
        self._rejecter.count("served", len(step))
        self._add_rows(self._buffer.add(step))
        if len(sequenced.reasons):
            self._rejecter.account(sequenced)
        if len(step) + len(step.trades) + len(sequenced.reasons) < len(books):
            self._rejecter.remember(self._engine.held_origins())
        if self._withheld or (self._new_models and self._has_reached_new_model()):
            self._withheld.append(step)
        else:
            self._shared.source.send(self.name, step)

    def _has_reached_new_model(self) -> bool:
        new_models = self._new_models.items()
        return any(
            name in self.served and self._engine.next_seq(name) > seq for name, seq in new_models
        )

    def _send_once_durable(self) -> None:
        """Events have come faster than a swap's commit. Its predictions must not go out before."""
        if self._writing and len(self._withheld) == 1 and not self._header.behind_seconds:
            futures.wait([self._writing], _SWAP_WAIT_SECONDS)
        self._shared.needs_tick = True

    def _admit(self, books: Books) -> Books:
        """Take in the batch's new symbols, and return the rows that can be served now."""
        counts = np.bincount(books.symbol_id, minlength=len(books.symbols)).tolist()
        present = {name: rows for name, rows in zip(books.symbols, counts, strict=True) if rows}
        newcomers = [name for name in present if name not in self.served]
        if not newcomers:
            return books
        if waiting := self._must_wait(newcomers):
            waits = rows_of(books, waiting)
            assert books.origin is not None
            self._moving.add(books[waits], self.position.record_ms)
            self._rejecter.remember(books.origin[waits])
            self._shared.has_work.set()
            books = books[~waits]
        new = {name: present[name] for name in newcomers if name not in waiting}
        return self._admit_new(books, new, present) if new else books

    def _must_wait(self, newcomers: Sequence[str]) -> set[str]:
        """Those that live on another partition, or may prove to have earlier books on one."""
        others = [other for other in self._shared.partitions.values() if other is not self]
        if any(self._may_follow(other) for other in others):
            return set(newcomers)
        placements = self._shared.store.placements.cached
        here = (self.name,)
        return {
            name
            for name in newcomers
            if name in self._moving.symbols
            or placements.get(name, here) != here
            or any(name in other.served or name in other._moving.symbols for other in others)
        }

    def _may_follow(self, other: "Partition") -> bool:
        """True if another partition of this topic has unread messages from before this one's."""
        header = other._header
        is_behind = header.lag != 0 and header.position.record_ms < self.position.record_ms
        return is_behind and is_same_topic(self.name, other.name)

    def _admit_new(self, books: Books, new: dict[str, int], spared: dict[str, int]) -> Books:
        """Admit as many of the `new` symbols as fit, those with the most rows first."""
        shared = self._shared
        now_ns = shared.source.now_ns()
        rosters = [partition._roster for partition in shared.partitions.values()]
        fit = shared.capacity.make_room(rosters, len(new), spared, now_ns)
        refused = set(sorted(new, key=lambda name: -new[name])[fit:])
        ids, first_rows = np.unique(books.symbol_id, return_index=True)
        assert books.origin is not None
        epochs = {
            name: short_name(self._header.epoch, self.name, origin, name)
            for number, origin in zip(ids, books.origin[first_rows].tolist(), strict=True)
            if (name := books.symbols[number]) in new and name not in refused
        }
        self._roster.admit(epochs, now_ns, shared.store.placements.cached)
        if not refused:
            return books
        rows = rows_of(books, refused)
        detail = "is past the setting max_symbols"
        self._rejecter.reject_rows(books[rows], repeat("too_many_symbols"), detail)
        return books[~rows]

    def _keep_reject(self, reject: Reject) -> None:
        self._header.rejected_ns = reject.ts
        self._add_rows(self._buffer.reject(reject))

    def _add_rows(self, rows: int) -> None:
        self._shared.uncommitted_rows += rows
        if self._buffer.rows >= COMMIT_ROWS and not self._writing:
            self._shared.needs_tick = True

    # Decisions.

    def _answer(self, answers: Sequence[decisions.Answer]) -> None:
        now_ns = self._shared.source.now_ns()
        for answer in answers:
            verdict = self._roster.enter(answer, now_ns, self._lead_events)
            if verdict.model != verdict.previous:
                self._new_models[verdict.symbol] = verdict.from_seq
            if verdict.outcome == "forgotten":
                self._shared.source.forget(self.name, [verdict.symbol])
            self._verdicts.append(verdict)
            self._verdicts += [
                replace(verdict, request=request.id, trigger=request.trigger)
                for request in answer.also
            ]
            self._is_urgent = True

    def _lead_events(self, symbol: str) -> int:
        """How many more events the symbol's present model serves, while a swap is committed."""
        slot = self._engine.slot_of[symbol]
        quiet_ns = self._shared.source.now_ns() - self._overlaps.table.rows["arrived_ns"][slot]
        is_flowing = quiet_ns < 1e9 * self._pace.lead_seconds and not self._header.behind_seconds
        return self._pace.lead_events(slot) if is_flowing and self._shared.in_real_time else 0

    def _replace_base(self, base: Model) -> None:
        verdicts = self._roster.replace_base(base, self._shared.source.now_ns())
        self._header.base = base.id
        self._new_models |= {verdict.symbol: verdict.from_seq for verdict in verdicts}
        self._verdicts += verdicts

    def _arrive(self, arrival: decisions.Arrival) -> None:
        rows = self._moving.take(set(arrival.names))
        if arrival.symbols and arrival.came_from:
            names = [record.name for record in arrival.symbols.records]
            self._roster.arrive(arrival.symbols)
            self._roster.load_models(names, arrival.adapters)
            self._stored_events.update((name, self._engine.next_seq(name)) for name in names)
            if not is_same_topic(self.name, arrival.came_from):
                self._overlaps.expect(names)
                if REPLAY not in (self.name, arrival.came_from):
                    self._engine.open_run(names)  # the two feeds may not meet
            log.info("symbols moved", symbols=names[:20], came_from=arrival.came_from, to=self.name)
        new = {name: 1 for name in arrival.names if name not in self.served}
        self._serve_rows(self._admit_new(rows, new, new) if new else rows)
        self._is_urgent = True

    def _review(self, policy: Policy, seconds: float) -> None:
        if policy is not self._policy:
            self._policy = policy
            self._roster.follow(policy)
        is_listening = not self._header.behind_seconds and self._shared.meter.feed_outage is None
        self._activity.listen(self._shared.source.now_ns(), seconds * is_listening)
        self._pace.note(self._engine.readings().next_seq)

    def _note_lag(self, messages: int | None) -> None:
        header = self._header
        record_ms = header.position.record_ms
        age_seconds = time.time() - record_ms / 1000
        is_behind = messages and record_ms and age_seconds > _BEHIND_SECONDS
        header.lag = messages
        header.behind_seconds = age_seconds if is_behind else 0.0
        if messages == 0:
            header.caught_up_ns = time.time_ns()
        served = self.events_served - self.at_claim.counts.get("served", 0)
        if messages == 0 or served > MOST_UNCOMMITTED + COMMIT_ROWS:
            self.is_repeating = False

    # Commits.

    def _is_due(self) -> bool:
        rows = self._buffer.rows
        is_crowded = rows and self._shared.uncommitted_rows >= MOST_UNCOMMITTED // 2
        if self._is_urgent or rows >= COMMIT_ROWS or is_crowded:
            return True
        has_news = rows or self.position != self.durable_position
        period = (
            self._shared.settings.commit_seconds if has_news else self._header.heartbeat_seconds
        )
        return time.monotonic() >= self._committed_at + period

    def _snapshot(self, recent: Sequence[str], source_state: bytes, final: bool) -> Snapshot:
        moving = self._moving.rows()
        suspect = self._overlaps.undecided
        self._rejecter.keep_only(self._engine.held_origins(), moving.origin, suspect.origin)
        return Snapshot(
            replace(self.header(), owner="") if final else self.header(),
            self._roster.export(recent),
            source_state=source_state,
            moving=moving,
            suspect=suspect,
            messages=dict(self._rejecter.messages),
        )

    def _ask_for_tick(self, _: object) -> None:
        self._shared.needs_tick = True

    def _finish(self, draft: Draft) -> None:
        """The commit is durable, so what waited for it can go out."""
        shared = self._shared
        self._writing = None
        self.durable_position = draft.snapshot.header.position
        self._pace.commit_seconds = draft.seconds
        shared.uncommitted_rows -= draft.buffer.rows
        if not self._verdicts:
            self._new_models.clear()
            withheld, self._withheld = self._withheld, []
            for step in withheld:
                shared.source.send(self.name, step)
        shared.report(draft.verdicts)


def is_same_topic(partition: str, other: str) -> bool:
    place, other_place = topic_of(partition), topic_of(other)
    return place is not None and other_place is not None and place[0] == other_place[0]


def _taken_over(last: Header, shared: Shared) -> Header:
    """The header with which a new owner begins."""
    is_taken = last.owner not in ("", shared.owner)
    return replace(
        last,
        owner=shared.owner,
        taken_from=(last.owner, last.written_ns) if is_taken else None,
        lag=None,
        heartbeat_seconds=max(HEARTBEAT_SECONDS, shared.settings.commit_seconds),
    )
