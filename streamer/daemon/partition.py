"""One partition while this process owns it: the way of a batch, of a decision and of a commit."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from functools import partial

import structlog
from msgspec.structs import replace

from adapters.model import Model
from replay.market.books import Books, concat
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from streamer import clock
from streamer.daemon.activity import Activity
from streamer.daemon.committer import Committer, Draft
from streamer.daemon.decisions import Answer
from streamer.daemon.loading import load_adapters
from streamer.daemon.newcomers import Newcomers, WrittenMs
from streamer.daemon.rebasing import Rebased
from streamer.daemon.rejecting import Rejecter
from streamer.daemon.shared import MOST_UNCOMMITTED, Shared
from streamer.daemon.source import SourceBatch
from streamer.daemon.swaps import Swaps
from streamer.daemon.symbol_table import SymbolTable, short_name
from streamer.daemon.views import PartitionView
from streamer.engine import Engine, Prepared
from streamer.store.attachments import Attachments
from streamer.store.commits import CommitLog
from streamer.store.partitions import REPLAY, is_same_topic
from streamer.store.policy import Policy
from streamer.store.state import PartitionHeader, Position, Snapshot, SymbolRecord, Symbols
from streamer.store.upgrade.commits import read_snapshot
from streamer.store.upgrade.pasts import with_pasts

log = structlog.get_logger(__name__)
BEHIND_SECONDS = 5.0  # a partition whose next message is older than this is behind
_NOTHING = Books.empty()


class Partition:
    """Serves the symbols of one Kafka partition, replay or exchange feed.

    Only the serving thread changes it: `serve` takes a batch, the methods under "Decisions" take
    what the daemon has decided, and `commit` makes both durable. Any thread may read it.
    """

    def __init__(self, name: str, shared: Shared) -> None:
        """Claim the partition in the store, and go on from its latest commit."""
        store = shared.store
        commits = CommitLog(store, name)
        last = commits.claim()
        policy = store.policy()
        snapshot = read_snapshot(last, store.load) or Snapshot(PartitionHeader(policy.bases[-1]))
        header = snapshot.header.taken_over(shared.owner, shared.settings.commit_seconds)
        pause_ns = int(policy.pause_minutes * MINUTE_NS)
        sampling = Sampling.parse(policy.sample)
        engine = Engine(store.load(header.base), pause_ns, sampling, serves_once=True)

        self.name = name
        self.at_claim = snapshot.header
        self.source_state = snapshot.source_state
        self.undecoded = snapshot.undecoded  # messages that the source must serve before any other
        self.deferred = snapshot.deferred  # rows that the next `serve` begins with
        # An owner that died may have sent predictions past its last commit. They are made again
        # with the same models, so no model changes until the partition has caught up.
        self.is_repeating = name != REPLAY and not last.final
        self.has_final_commit = False
        self.committer = Committer(commits, header.position, shared)
        self.swaps = Swaps(engine, partial(shared.source.send, name))
        self._activity = Activity(engine, header.listened_seconds)
        self.symbols = SymbolTable(store.id, engine, self._activity)
        self._rejecter = Rejecter(name, snapshot, shared.meter, self.committer.add_reject)
        self.newcomers = Newcomers(name, self.symbols, self._rejecter, shared)
        self._shared = shared
        self._header = header
        self._policy = policy
        self._engine = engine
        self._amended: dict[str, SymbolRecord] | None = None  # if the next commit needs no more
        self._attachments = Attachments(snapshot)
        self._restore(snapshot)

    def serve(self, batch: SourceBatch, position: Position) -> None:
        """Predict a batch, and hand the predictions to the source. `position` is that after it."""
        with self._shared.lock:
            written_ms = self.position.record_ms
            events_before = self.events_served
            self._move_on(position, batch.lost)
            for rejected in batch.rejects:
                self.newcomers.reject(rejected)
            rows = concat([self.deferred, batch.books]) if len(self.deferred) else batch.books
            self.deferred = self._serve_rows(rows, written_ms, batch)
            seconds = clock.monotonic() - batch.arrived
            self._shared.meter.time_batch(seconds, self.events_served - events_before)

    def block(self, rows: Books, written_ms: WrittenMs, is_newest: bool) -> None:
        """Serve none of these rows until `moves.py` has decided on the symbol of the first."""
        with self._shared.lock:
            earlier = self.newcomers.blocked
            self.newcomers.block(rows, written_ms, is_newest)
        if self.newcomers.blocked != earlier:
            self.committer.hurry()  # other replicas may be waiting to hear how far this one is
        self._shared.has_work.set()

    def commit(self, final: bool = False) -> futures.Future[None]:
        """Begin a commit, which a writer thread finishes while serving goes on.

        The last one must have been collected. After a `final` one, the next owner repeats nothing.
        """
        self.has_final_commit = final
        amended = self._amended
        self._amended = None
        if amended is not None and self.committer.can_amend:
            return self.committer.amend(amended)
        with self._shared.lock:
            return self.committer.begin(self._draft(final))

    def collect(self) -> bool:
        """Take note if the last commit is over, and tell whether it is. Raise its error, if any."""
        if self.committer.collect():
            with self._shared.lock:
                self.swaps.release()
        return self.committer.writing is None

    def tick(self) -> None:
        """Between batches: commit if that is due, and go on with deferred rows if there is room."""
        if self.collect() and self.committer.is_due(self.position, self._header.heartbeat_seconds):
            self.commit()
        if len(self.deferred) and self.committer.has_room and not self.newcomers.is_waiting:
            self.serve(SourceBatch(_NOTHING), self.position)

    # Serving

    def _move_on(self, position: Position, lost: bool) -> None:
        header = self._header
        if position.input != header.position.input:
            self._engine.sequencer.change_source()
        header.position = position
        self.newcomers.unblock()
        if lost:
            header.epoch = short_name(header.epoch, position)
            self.symbols.open_runs(header.epoch)
            self.committer.hurry()

    def _serve_rows(self, rows: Books, written_ms: int, batch: SourceBatch) -> Books:
        """Serve the rows, and return those that must be deferred."""
        # 1. Symbols that do not live here yet. Kafka's feed keeps back those that must wait.
        if not self.newcomers.knows(rows.symbols):
            if self.newcomers.first_to_wait(rows, written_ms) is not None:
                self.block(rows, written_ms, is_newest=True)
                return rows
            rows = self.newcomers.admit_or_reject(rows, self._header.epoch, batch)

        # 2. Under a clock one book can give a thousand events, so the rest may wait for a commit.
        done = 0
        for portion in self._engine.sequencer.portions(rows):
            if done and not self.committer.has_room:
                return rows[done:]
            self._predict(portion, batch)
            done += len(portion)
        return _NOTHING

    def _predict(self, rows: Books, batch: SourceBatch) -> None:
        """Have the engine predict, send the predictions, and keep all for the next commit."""
        rows = self._engine.numbered(rows)
        self._activity.note_arrivals(rows.symbol_id, self._shared.source.now_ns())
        step, sequenced = self._engine.process(rows)
        self.swaps.send(step)  # to `Source.send`, at once unless a swap is being committed
        self.committer.add_step(step)
        self._rejecter.account(sequenced, batch)
        if sequenced.is_holding:
            self._rejecter.remember(self._engine.held_origins(), batch)

    # Decisions. The caller holds the lock.

    def answer(self, answers: Sequence[Answer]) -> None:
        """Carry out verdicts. They count only once they are committed, so that must come next."""
        now_ns = self._shared.source.now_ns()
        can_amend = answers and self._shared.in_real_time and all(map(self._can_amend, answers))
        for answer in answers:
            verdict = self.symbols.carry_out(answer, now_ns, self._lead_events)
            copies = [
                replace(verdict, request=each.id, trigger=each.trigger) for each in answer.also
            ]
            self.committer.add_verdicts([verdict, *copies])
            self.swaps.expect([verdict])
            if verdict.outcome == "forgotten":
                self._shared.source.set_books(self.name, [verdict.symbol], b"")
        if can_amend:
            records = (self.record(answer.verdict.symbol) for answer in answers)
            self._amended = {record.name: record for record in records if record}

    def _can_amend(self, answer: Answer) -> bool:
        """True if committing the answer takes only the symbol's new record, and not its state."""
        record = self.record(answer.verdict.symbol)
        is_settled = record and record.models[-1].since_seq <= self.stored_events(record.name)
        return bool(is_settled) and answer.verdict.outcome != "forgotten"

    def _lead_events(self, symbol: str) -> int:
        """How many more events the symbol's present model serves, while a swap is committed."""
        if self._header.behind_seconds or not self._shared.in_real_time:
            return 0
        slot = self._engine.slot_of[symbol]
        quiet_ns = self._shared.source.now_ns() - self._activity.table.rows["arrived_ns"][slot]
        return self.swaps.lead_events(slot, quiet_ns / 1e9, self.committer.last_seconds)

    def replace_base(self, rebased: Rebased) -> None:
        """Serve every symbol with another base. A commit must come next."""
        verdicts = self.symbols.replace_base(rebased, self._shared.source.now_ns())
        self._header.base = rebased.base.id
        self.committer.add_verdicts(verdicts)
        self.swaps.expect(verdicts)

    def arrive(
        self, symbols: Symbols, adapters: Mapping[str, Prepared], came_from: str, built_books: bytes
    ) -> None:
        """Begin to serve symbols that have moved here. `built_books` are their old source's."""
        source = self._shared.source
        names = symbols.states.symbols
        self.symbols.arrive(symbols, adapters)
        self._note_stored(names)
        self._engine.sequencer.change_source(names)

        # Within a topic nothing is missing in between, so runs and built books go on.
        broken = self.newcomers.welcome(names, self.position.record_ms)
        if not (is_same_topic(self.name, came_from) and source.reads(came_from)):
            broken = set(names)
        source.set_books(self.name, names, built_books)
        source.set_books(self.name, broken, b"")
        if REPLAY not in (self.name, came_from):
            self._engine.open_run(broken)
        self.committer.hurry()
        log.info("symbols moved", symbols=names[:20], came_from=came_from, to=self.name)

    def note_schedule(self, until_ns: int) -> None:
        """Every firing up to this time has been turned into a request."""
        self._header.fired_ns = until_ns

    def review(self, policy: Policy, seconds: float) -> None:
        """Take up the operator's policy, and count the seconds since the last review."""
        if policy is not self._policy:
            self._policy = policy
            self.symbols.follow(policy)
        is_listening = not self._header.behind_seconds and self._shared.meter.connected
        self._activity.listen(self._shared.source.now_ns(), seconds if is_listening else 0.0)
        if is_listening and self.name != REPLAY:  # a replay's clock is made of the stamps
            self._activity.measure_delays()
        self.swaps.note_rates()

    def note_lag(self, messages: int | None) -> None:
        """Note how many messages have yet to be served, and so whether the partition is behind."""
        header = self._header
        record_ms = header.position.record_ms
        age_seconds = clock.now_ns() / 1e9 - record_ms / 1000
        is_behind = bool(messages and record_ms and age_seconds > BEHIND_SECONDS)
        header.lag = messages
        header.behind_seconds = age_seconds if is_behind else 0.0
        if messages == 0:
            header.caught_up_ns = clock.now_ns()
        self.newcomers.is_live = header.caught_up_ns != self.at_claim.caught_up_ns and not is_behind
        since_claim = self.events_served - self.at_claim.counts.get("served", 0)
        if messages == 0 or since_claim > 2 * MOST_UNCOMMITTED:
            self.is_repeating = False

    # Commits

    def _draft(self, final: bool) -> Draft:
        checkpoint = self._shared.source.checkpoint(self.name)
        self._header.waiting = sorted(set(checkpoint.waiting) - self.newcomers.refusals.keys())
        changes = self.symbols.take_changes()
        plan = self._attachments.plan(changes.changed, changes.evicted)
        snapshot = Snapshot(
            replace(self.header(), owner="") if final else self.header(),
            self.symbols.export(plan.recent),
            source_state=checkpoint.state,
            undecoded=self.undecoded,
            deferred=self.deferred,
            messages=self._rejecter.keep(self._engine.held_origins()),
        )
        quiet = self.symbols.export(plan.quiet)
        return Draft(snapshot, plan, quiet, changes, checkpoint.confirm, final)

    def _restore(self, snapshot: Snapshot) -> None:
        store = self._shared.store
        placements = store.placements.read()
        if symbols := snapshot.symbols():
            symbols, upgraded = with_pasts(store, symbols)
            self.symbols.restore(symbols, self.name, placements, [*snapshot.amended, *upgraded])
        self.symbols.follow(self._policy)
        self._note_stored(self.served)
        records = [self.symbols.records[name] for name in self.served]
        adapters, damaged = load_adapters(store, self.base, records)
        self.symbols.load_models(self.served, adapters)
        self.answer(damaged)
        self.swaps.release()  # any next owner would put the base in their place too
        if damaged or self.name != REPLAY:
            self.committer.hurry()  # so that other replicas see the new owner

    def _note_stored(self, symbols: Iterable[str]) -> None:
        self.committer.stored_events.update((name, self._engine.next_seq(name)) for name in symbols)

    # What others may read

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
    def base(self) -> Model:
        return self._engine.base

    @property
    def served(self) -> set[str]:
        """The symbols that live here. Another thread must hold the lock to walk through them."""
        return self.symbols.served

    @property
    def is_full(self) -> bool:
        """True while the source should give it no batch."""
        return self._shared.is_full or len(self.deferred) > 0

    def record(self, symbol: str) -> SymbolRecord | None:
        """The symbol's record, if it lives here."""
        return self.symbols.records.get(symbol) if symbol in self.served else None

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
                blocked=self.newcomers.blocked,
                rejected_ns=self._rejecter.rejected_ns,
                connected=shared.meter.connected,
                written_ns=clock.now_ns(),
            )

    def view(self) -> PartitionView:
        with self._shared.lock:
            return PartitionView(
                self.header(),
                is_own=True,
                records=self.symbols.served_records(),
                readings=self._engine.readings().copy(),
                activity=self._activity.table.rows.copy(),
            )
