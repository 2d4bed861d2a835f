"""One partition while this process owns it: the way of a batch, of a decision and of a commit."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from functools import partial

import structlog
from msgspec.structs import replace

from adapters.model import Model
from replay.market.books import Books, concat
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from streamer.daemon import decisions
from streamer.daemon.activity import Activity
from streamer.daemon.attachments import Attachments
from streamer.daemon.committer import Committer, Draft
from streamer.daemon.intake import Intake, is_same_topic
from streamer.daemon.loading import load_adapters
from streamer.daemon.lookup import Lookup
from streamer.daemon.moving import Wait
from streamer.daemon.overlaps import Overlaps
from streamer.daemon.rejecting import Rejecter
from streamer.daemon.roster import Roster, short_name
from streamer.daemon.shared import MOST_UNCOMMITTED, Shared
from streamer.daemon.snapshots import PartitionView, Placements, read_snapshot
from streamer.daemon.source import Batch, Checkpoint, Position
from streamer.daemon.state import HEARTBEAT_SECONDS, PartitionHeader, Snapshot, SymbolRecord
from streamer.daemon.swaps import Swaps
from streamer.engine import Engine
from streamer.store.commits import CommitLog
from streamer.store.partitions import REPLAY
from streamer.store.policy import Policy

log = structlog.get_logger(__name__)
_NOTHING = Books.empty()
_BEHIND_SECONDS = 5.0
_SWAP_WAIT_SECONDS = 0.02


class Partition:
    """Serves the symbols of one Kafka partition, replay or exchange feed.

    Three verbs change it, all on the serving thread: `serve` takes a batch, `apply` takes a
    decision, and `commit` makes both durable. Everything else only reads, from any thread.
    """

    def __init__(self, name: str, shared: Shared, intakes: Callable[[], Iterable[Intake]]) -> None:
        """Claim the partition, and go on from its latest commit."""
        store = shared.store
        commits = CommitLog(store, name)
        last = commits.claim()
        policy = store.policy()
        snapshot = read_snapshot(store, name, last) or Snapshot(PartitionHeader(policy.bases[-1]))
        header = _taken_over(snapshot.header, shared)
        sampling = Sampling.parse(policy.sample)
        engine = Engine(store.load(header.base), int(policy.pause_minutes * MINUTE_NS), sampling)

        self.name = name
        self.at_claim = snapshot.header
        self.source_state = snapshot.source_state
        # An owner that died may have sent predictions past its last commit. They are made again
        # with the same models, so no model changes until the partition has caught up.
        self.is_repeating = name != REPLAY and not last.final
        self.deferred = snapshot.deferred  # rows that the next `serve` begins with
        self.committer = Committer(commits, header.position, shared)
        self._shared = shared
        self._header = header
        self._policy = policy
        self._engine = engine
        self._amended: dict[str, SymbolRecord] | None = None  # all that the next commit needs
        self._attachments = Attachments(snapshot)
        self._activity = Activity(engine, header.listened_seconds)
        lookup = Lookup(store, self.committer.recent_steps, lambda: self.committer.is_stalled)
        self._overlaps = Overlaps(engine, lookup)
        self._roster = Roster(store.id, engine, self._activity, self._overlaps)
        self._rejecter = Rejecter(name, snapshot, shared.meter, self.committer.add_reject)
        self._swaps = Swaps(engine, partial(shared.source.send, name))
        self.intake = Intake(name, header, self._roster, self._rejecter, shared, intakes)
        self._restore(snapshot)

    def serve(self, batch: Batch, position: Position) -> None:
        """Predict a batch, and hand the predictions to the source. `position` is that after it."""
        with self._shared.lock:
            self._move_on(position, batch.lost)
            for rejected in batch.rejects:
                self._rejecter.reject(rejected)
            books = concat([self.deferred, batch.books]) if len(self.deferred) else batch.books
            if batch.updates:
                books = self.intake.hold(books, batch.updates)
            if len(books):
                events_before = self.events_served
                self._rejecter.batch = batch
                self._serve_in_portions(books)
                self._rejecter.batch = None
                seconds = time.perf_counter() - batch.arrived
                self._shared.meter.time_batch(seconds, self.events_served - events_before)
        if len(self._swaps.withheld) == 1 and not self._header.behind_seconds:
            # The source's next poll would keep them waiting longer than the commit does.
            futures.wait(filter(None, [self.committer.writing]), _SWAP_WAIT_SECONDS)

    def apply(self, decision: decisions.Decision) -> None:
        """Carry out a decision. After one of the `Committed` kinds, `commit` must come next."""
        if isinstance(decision, decisions.Committed):
            self._collect(wait=True)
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
                case decisions.Refusal():
                    self.intake.turn_away(decision)
                case decisions.ScheduleServed(until_ns):
                    self._header.fired_ns = until_ns
                case decisions.Review(policy, seconds):
                    self._review(policy, seconds)
                case decisions.Lag(messages):
                    self._note_lag(messages)

    def commit(self, when_due: bool = False, final: bool = False) -> futures.Future[None] | None:
        """Begin a commit, which a writer thread finishes while serving goes on.

        This waits until the last commit is durable, and raises its error if it failed. With
        `when_due` it never waits, and begins one only if it is time. After a `final` commit, the
        next owner has nothing to repeat.
        """
        self._collect(wait=not when_due)
        if when_due and not self.committer.is_due(self.position, self._header.heartbeat_seconds):
            return None
        amended = self._amended
        self._amended = None
        if amended is not None and self.committer.can_amend:
            return self.committer.amend(amended)
        checkpoint = self._shared.source.checkpoint(self.name)
        with self._shared.lock:
            return self.committer.begin(self._draft(checkpoint, final))

    # Serving

    def _move_on(self, position: Position, lost: bool) -> None:
        header = self._header
        if position.input != header.position.input:
            self._overlaps.expect(self.served)
        header.position = position
        if lost:
            header.epoch = short_name(header.epoch, position)
            self._roster.open_runs(header.epoch)
            self.committer.hurry()

    def _serve_in_portions(self, books: Books) -> None:
        """Under a clock one book can give a thousand events, so the rest may wait for a commit."""
        self.deferred = _NOTHING
        done = 0
        for portion in self._engine.sequencer.portions(books):
            if done and not self.committer.has_room:
                self.deferred = books[done:]
                return
            self._serve_rows(self.intake.sort(portion))
            done += len(portion)

    def _serve_rows(self, books: Books) -> None:
        if len(books):
            repeats = self._overlaps.sift(books, self._shared.source.now_ns(), self._predict)
            self._rejecter.count("already_stored", repeats)
            if (undecided := self._overlaps.undecided.origin) is not None and len(undecided):
                self._rejecter.remember(undecided)

    def _predict(self, books: Books) -> None:
        step, sequenced = self._engine.process(books)
        self._swaps.send(step)
        self.committer.add_step(step)
        self._rejecter.count("served", len(step))
        if len(sequenced.reasons):
            self._rejecter.account(sequenced)
        if sequenced.is_holding:
            self._rejecter.remember(self._engine.held_origins())

    # Decisions

    def _answer(self, answers: Sequence[decisions.Answer]) -> None:
        now_ns = self._shared.source.now_ns()
        can_amend = (
            bool(answers) and self._shared.in_real_time and all(map(self._is_light, answers))
        )
        for answer in answers:
            verdict = self._roster.enter(answer, now_ns, self._lead_events)
            copies = [
                replace(verdict, request=each.id, trigger=each.trigger) for each in answer.also
            ]
            self.committer.add_verdicts([verdict, *copies])
            self._swaps.expect([verdict])
            if verdict.outcome == "forgotten":
                self._shared.source.forget(self.name, [verdict.symbol])
        if can_amend:
            records = (self.record(answer.verdict.symbol) for answer in answers)
            self._amended = {record.name: record for record in records if record}

    def _is_light(self, answer: decisions.Answer) -> bool:
        """True if the last commit's state and the symbol's new record suffice to repeat it."""
        record = self.record(answer.verdict.symbol)
        is_settled = record and record.models[-1].since_seq <= self.stored_events(record.name)
        return bool(is_settled) and answer.verdict.outcome != "forgotten"

    def _lead_events(self, symbol: str) -> int:
        """How many more events the symbol's present model serves, while a swap is committed."""
        if self._header.behind_seconds or not self._shared.in_real_time:
            return 0
        slot = self._engine.slot_of[symbol]
        quiet_seconds = (self._shared.source.now_ns() - self._overlaps.arrived_ns[slot]) / 1e9
        return self._swaps.lead_events(slot, quiet_seconds, self.committer.last_seconds)

    def _replace_base(self, base: Model) -> None:
        verdicts = self._roster.replace_base(base, self._shared.source.now_ns())
        self._header.base = base.id
        self.committer.add_verdicts(verdicts)
        self._swaps.expect(verdicts)

    def _arrive(self, arrival: decisions.Arrival) -> None:
        if arrival.symbols and arrival.came_from:
            names = arrival.names
            self._roster.arrive(arrival.symbols, arrival.adapters)
            self._overlaps.take_over(names, arrival.undecided)
            self._note_stored(names)
            came_from = arrival.came_from
            goes_on = is_same_topic(self.name, came_from) and self._shared.source.reads(came_from)
            if self.intake.builder:
                self.intake.builder.adopt(arrival.source_state if goes_on else b"", names)
            if not goes_on:
                self._overlaps.expect(names)
                if REPLAY not in (self.name, came_from):
                    self._engine.open_run(names)  # books may be missing between the two feeds
            log.info("symbols moved", symbols=names[:20], came_from=came_from, to=self.name)
        self._serve_rows(self.intake.let_in(arrival.names))
        self.committer.hurry()

    def _review(self, policy: Policy, seconds: float) -> None:
        if policy is not self._policy:
            self._policy = policy
            self._roster.follow(policy)
        is_listening = not self._header.behind_seconds and self._shared.meter.feed_outage is None
        self._activity.listen(self._shared.source.now_ns(), seconds if is_listening else 0.0)
        self._swaps.note_rates()
        self._serve_rows(self._overlaps.take_postponed(self.served))

    def _note_lag(self, messages: int | None) -> None:
        header = self._header
        record_ms = header.position.record_ms
        age_seconds = time.time() - record_ms / 1000
        is_behind = messages and record_ms and age_seconds > _BEHIND_SECONDS
        header.lag = messages
        header.behind_seconds = age_seconds if is_behind else 0.0
        if messages == 0:
            header.caught_up_ns = time.time_ns()
        since_claim = self.events_served - self.at_claim.counts.get("served", 0)
        if messages == 0 or since_claim > 2 * MOST_UNCOMMITTED:
            self.is_repeating = False

    # Commits

    def _collect(self, wait: bool) -> None:
        if self.committer.collect(wait):
            with self._shared.lock:
                self._swaps.release()

    def _draft(self, checkpoint: Checkpoint, final: bool) -> Draft:
        self._header.waiting = sorted(checkpoint.waiting)
        changes = self._roster.take_changes()
        plan = self._attachments.plan(changes.changed, changes.evicted)
        moving = self.intake.moving.rows()
        suspect = self._overlaps.undecided
        snapshot = Snapshot(
            replace(self.header(), owner="") if final else self.header(),
            self._roster.export(plan.recent),
            source_state=checkpoint.state,
            moving=moving,
            updates=[each for own in self.intake.moving.updates.values() for each in own],
            deferred=self.deferred,
            suspect=suspect,
            messages=self._rejecter.keep(
                self._engine.held_origins(), moving.origin, suspect.origin
            ),
        )
        quiet = self._roster.export(plan.quiet)
        return Draft(
            snapshot, plan, quiet, changes.admitted, changes.evicted, checkpoint.confirm, final
        )

    def _restore(self, snapshot: Snapshot) -> None:
        store = self._shared.store
        placements = store.placements.read()
        if symbols := snapshot.symbols():
            self._roster.restore(symbols, self.name, placements, snapshot.amended)
        self._roster.follow(self._policy)
        self._overlaps.undecided = snapshot.suspect
        if len(snapshot.moving):
            self.intake.moving.add(snapshot.moving, self.position.record_ms)
        self.intake.moving.add_updates(snapshot.updates)
        self._note_stored(self.served)
        records = [self._roster.records[name] for name in self.served]
        adapters, damaged = load_adapters(store, self.base, records)
        self._roster.load_models(self.served, adapters)
        self._answer(damaged)
        self._swaps.release()  # any next owner would put the base in their place too
        if damaged or self.name != REPLAY:
            self.committer.hurry()  # so that other replicas see the new owner

    def _note_stored(self, symbols: Iterable[str]) -> None:
        self.committer.stored_events.update((name, self._engine.next_seq(name)) for name in symbols)

    # What others may read

    @property
    def position(self) -> Position:
        return self._header.position

    @property
    def durable_position(self) -> Position:
        return self.committer.durable_position

    @property
    def fired_ns(self) -> int | None:
        """The time up to which the schedule has been served."""
        return self._header.fired_ns

    @property
    def events_served(self) -> int:
        return self._rejecter.counts["served"]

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
        is_holding = len(self.deferred) or self.intake.moving.is_full or self._overlaps.is_full
        return self._shared.is_full or bool(is_holding)

    def record(self, symbol: str) -> SymbolRecord | None:
        """The symbol's record, if it lives here."""
        return self._roster.records.get(symbol) if symbol in self.served else None

    def displaced(self, placements: Placements) -> list[str]:
        """The symbols that are placed on another partition, and have yet to depart."""
        with self._shared.lock:
            return self._roster.displaced(self.name, placements)

    def stored_events(self, symbol: str) -> int:
        """How many of the symbol's events are in the journal."""
        return self.committer.stored_events.get(symbol, 0)

    def header(self) -> PartitionHeader:
        """A copy of the header as it is now."""
        shared = self._shared
        with shared.lock:
            return replace(
                self._header,
                clock_ns=shared.source.now_ns(),
                counts=dict(self._rejecter.counts),
                listened_seconds=dict(self._activity.listened_seconds),
                is_blocked=self.intake.moving.is_full,
                rejected_ns=self._rejecter.rejected_ns,
                connected=shared.meter.feed_outage is None,
                written_ns=time.time_ns(),
            )

    def view(self) -> PartitionView:
        with self._shared.lock:
            return PartitionView(
                self.header(),
                is_own=True,
                records=self._roster.served_records(),
                readings=self._engine.readings().copy(),
                quiet_seconds=self._activity.quiet_seconds(),
            )

    def waits(self) -> dict[str, Wait]:
        """The symbols whose rows wait for a decision on where they live."""
        if not self.intake.moving.symbols:
            return {}
        with self._shared.lock:
            return self.intake.moving.waits()


def _taken_over(last: PartitionHeader, shared: Shared) -> PartitionHeader:
    """The header with which a new owner begins."""
    is_taken = last.owner not in ("", shared.owner)
    return replace(
        last,
        owner=shared.owner,
        taken_from=(last.owner, last.written_ns) if is_taken else None,
        lag=None,
        heartbeat_seconds=max(HEARTBEAT_SECONDS, shared.settings.commit_seconds),
    )
