"""A partition's output on its way into the store, one commit at a time."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import partial

import msgspec

from streamer import clock
from streamer.daemon.buffer import COMMIT_ROWS, Buffer
from streamer.daemon.shared import Shared
from streamer.daemon.symbol_table import SymbolChanges
from streamer.engine import Step
from streamer.errors import Fenced
from streamer.store.attachments import AttachmentPlan
from streamer.store.commits import CommitLog
from streamer.store.rejects import RejectRow
from streamer.store.requests import Verdict
from streamer.store.state import AMENDED, Position, Snapshot, SymbolRecord, Symbols
from streamer.store.tables import Placements

_STALLED_SECONDS = 3.0
_FIRST_HEARTBEAT_SECONDS = 4.0
_MOVING_COMMIT_SECONDS = 1.0


@dataclass(frozen=True)
class Draft:
    """The state that a commit writes, as the serving thread has copied it out."""

    snapshot: Snapshot
    plan: AttachmentPlan
    quiet: Symbols | None  # what goes into the plan's new attachment
    changes: SymbolChanges
    confirm: Callable[[], None]
    final: bool


class Committer:
    """Gathers steps, rejects and verdicts, and has a writer thread commit them with a draft."""

    def __init__(self, log: CommitLog, position: Position, shared: Shared) -> None:
        self.log = log
        self.durable_position = position
        self.stored_events: dict[str, int] = {}  # how many the journal has of each symbol
        self.last_seconds = 0.0  # that the last commit took
        self.writing: futures.Future[None] | None = None  # until it has been collected
        self._shared = shared
        self._buffer = Buffer()
        self._in_flight = Buffer()
        self._last_state = b""  # of the last full commit
        self._amended: dict[str, SymbolRecord] = {}  # since then
        self._drafted = clock.monotonic()
        self._news_drafted = self._drafted  # the last commit that had news, or else the claim
        self._begun = clock.monotonic()
        self._is_urgent = False

    @property
    def rows(self) -> int:
        """The rows that are not known to be durable."""
        return self._buffer.rows + self._in_flight.rows

    @property
    def is_busy(self) -> bool:
        """True while a commit is being written."""
        writing = self.writing
        return writing is not None and not writing.done()

    @property
    def busy_seconds(self) -> float:
        """How long the commit that is being written has taken so far, or else 0."""
        return clock.monotonic() - self._begun if self.is_busy else 0.0

    @property
    def is_stalled(self) -> bool:
        return self.busy_seconds > _STALLED_SECONDS

    @property
    def has_room(self) -> bool:
        return self._buffer.rows < COMMIT_ROWS and not self._shared.is_full

    @property
    def can_amend(self) -> bool:
        return bool(self._last_state) and not self._is_urgent

    def add_step(self, step: Step) -> None:
        self._count(self._buffer.add(step))

    def add_reject(self, reject: RejectRow) -> None:
        self._count(self._buffer.reject(reject))

    def add_verdicts(self, verdicts: Sequence[Verdict]) -> None:
        self._buffer.verdicts += verdicts

    def hurry(self) -> None:
        """Make the next commit due as soon as the last one is durable."""
        self._is_urgent = True
        self._shared.needs_tick = True

    def is_due(self, position: Position, heartbeat_seconds: float) -> bool:
        rows = self._buffer.rows
        if self._is_urgent or rows >= COMMIT_ROWS or (rows and self._shared.is_half_full):
            return True
        period = self._shared.settings.commit_seconds
        if not self._has_news(position):
            # A partition may have fallen quiet because its symbols are moving. Their new partition
            # waits to see that in a commit, so heartbeats begin close together and thin out.
            quiet_seconds = self._drafted - self._news_drafted
            period = min(max(period, quiet_seconds, _FIRST_HEARTBEAT_SECONDS), heartbeat_seconds)
        if clock.monotonic() < self._shared.moving_until:
            period = min(period, _MOVING_COMMIT_SECONDS)  # each step of a move waits for a commit
        return clock.monotonic() >= self._drafted + period

    def begin(self, draft: Draft) -> futures.Future[None]:
        """Hand everything gathered so far to a writer. The last commit must have been collected."""
        self._drafted = clock.monotonic()
        if self._has_news(draft.snapshot.header.position):
            self._news_drafted = self._drafted
        buffer = self._buffer
        self._buffer = Buffer()
        self._amended = {}
        self._is_urgent = False
        return self._submit(buffer, partial(self._write, draft, buffer))

    def amend(self, records: Mapping[str, SymbolRecord]) -> futures.Future[None]:
        """Commit only the verdicts and these records, on top of the last full commit.

        That copies no state and waits for no output, so a swap costs serving almost nothing.
        """
        verdicts = Buffer()
        verdicts.verdicts = self._buffer.verdicts
        self._buffer.verdicts = []
        self._amended |= records
        return self._submit(verdicts, partial(self._write_amendment, verdicts.verdicts))

    def collect(self) -> bool:
        """Take note of a commit that has become durable, and tell whether there was one.

        If it failed, this raises its error, now and at every later call.
        """
        if self.writing is None or not self.writing.done():
            return False
        self.writing.result()
        self.writing = None
        self._shared.uncommitted_rows -= self._in_flight.rows
        self._in_flight = Buffer()
        return True

    def _has_news(self, position: Position) -> bool:
        return bool(self._buffer.rows) or position != self.durable_position

    def _count(self, rows: int) -> None:
        self._shared.uncommitted_rows += rows
        if self._buffer.rows >= COMMIT_ROWS and not self.writing:
            self._shared.needs_tick = True

    def _submit(self, buffer: Buffer, write: Callable[[], None]) -> futures.Future[None]:
        self._in_flight = buffer
        self._begun = clock.monotonic()
        self.writing = self._shared.writers.submit(write)
        self.writing.add_done_callback(self._ask_for_tick)
        return self.writing

    def _ask_for_tick(self, _: object) -> None:
        self._shared.needs_tick = True

    def _write(self, draft: Draft, buffer: Buffer) -> None:
        """The writer thread's part. Fenced if another process has the partition, or a symbol."""
        _, admitted, evicted = draft.changes
        # 1. Output before position, because what is committed is never sent again.
        draft.confirm()

        # 2. New symbols are placed before any row of theirs is stored.
        if admitted:
            self._amend_placements(partial(self._placed, admitted))

        # 3. The tables, the state and the verdicts count together or not at all.
        tables = buffer.tables()
        attach: dict[str, bytes | None] = dict.fromkeys([*draft.plan.dropped, AMENDED])
        if draft.quiet:
            attach[draft.plan.attachments[-1]] = draft.quiet.to_bytes()
        state = draft.snapshot.to_bytes(draft.plan.attachments)
        self.log.commit(state, tables, buffer.verdicts, attach, draft.final)
        self._last_state = state
        self._note_durable(draft)

        # 4. What a crash may leave undone.
        if evicted:
            self._amend_placements(partial(self._unplaced, evicted))
        if buffer.steps:
            self._shared.meter.count_scores(buffer.steps)
        self._shared.report(buffer.verdicts)

    def _write_amendment(self, verdicts: Sequence[Verdict]) -> None:
        attach = {AMENDED: msgspec.msgpack.encode(self._amended)}
        self.log.commit(self._last_state, {}, verdicts, attach)
        self._shared.report(verdicts)

    def _note_durable(self, draft: Draft) -> None:
        self.last_seconds = clock.monotonic() - self._begun
        self.durable_position = draft.snapshot.header.position
        if recent := draft.snapshot.recent:
            next_seqs = recent.states.readings().next_seq.tolist()
            self.stored_events.update(zip(recent.states.symbols, next_seqs, strict=True))
        for symbol in draft.changes.evicted:
            self.stored_events.pop(symbol, None)

    def _amend_placements(self, change: Callable[[Placements], Placements]) -> None:
        store = self._shared.store
        store.patiently(partial(store.placements.amend, change))

    def _placed(self, symbols: Collection[str], placed: Placements) -> Placements:
        partition = self.log.partition
        if any(placed.get(symbol, [partition])[-1] != partition for symbol in symbols):
            raise Fenced(partition)  # whoever claims it next sees where the symbol lives
        return {**dict.fromkeys(symbols, (partition,)), **placed}

    def _unplaced(self, symbols: Collection[str], placed: Placements) -> Placements:
        return {
            symbol: lived_on
            for symbol, lived_on in placed.items()
            if symbol not in symbols or lived_on[-1] != self.log.partition
        }
