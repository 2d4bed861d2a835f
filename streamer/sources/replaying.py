"""Recorded or simulated books as the daemon's source, with event time for its clock."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import structlog

from replay.market.books import NO_TIME, Books
from replay.market.hours import MINUTE_NS
from replay.pacing import paced
from streamer.adapt.automation import Automation
from streamer.clock import Periodic
from streamer.daemon.buffer import COMMIT_ROWS
from streamer.daemon.daemon import Daemon
from streamer.daemon.source import Checkpoint, SourceBatch
from streamer.engine import Step
from streamer.store.partitions import REPLAY
from streamer.store.state import Position

log = structlog.get_logger(__name__)
REVIEW_ROWS = 4_096  # an unpaced replay looks at its live scores after every so many rows
_WORK_SECONDS = 0.1
_MOST_ROUNDS = 3  # of requests at one review: a withdrawal can be followed by an adaptation


class ReplaySource:
    """A replay's side of `Source`. It sends nothing, and its clock is the latest event's time."""

    def __init__(self) -> None:
        self.clock_ns = 0

    def now_ns(self) -> int:
        return self.clock_ns

    def reads(self, partition: str) -> bool:
        return partition == REPLAY

    def send(self, partition: str, step: Step) -> None:
        if len(step):
            self.clock_ns = int(step.events.ts_ns[-1])

    def checkpoint(self, partition: str) -> Checkpoint:
        return Checkpoint()

    def set_books(self, partition: str, symbols: Collection[str], state: bytes) -> None:
        """A replay's books are built before they reach the daemon."""


class Replay:
    """The serving loop of a replay.

    An unpaced one stops at each firing of the schedule and at each review until all is answered, so
    it gives the same result every time. A paced one adapts in the background, as `run` does.
    """

    def __init__(
        self,
        daemon: Daemon,
        source: ReplaySource,
        automation: Automation,
        name: str,
        stopping: Callable[[], bool],
    ) -> None:
        """`name` stands for the input. A replay of the same one goes on where the last stopped."""
        self.daemon = daemon
        self.partition = daemon.claim(REPLAY)
        self._source = source
        self._automation = automation
        self._name = name
        self._stopping = stopping
        self._has_signals = False
        self._work_rounds = Periodic(_WORK_SECONDS, at_once=True)
        policy = daemon.policy
        self.next_row = policy.base_rows if policy.base_input == name else 0
        if self.partition.position.input == name:
            self.next_row = self.partition.position.next_offset
        source.clock_ns = self.partition.at_claim.clock_ns
        daemon.meter.feed_up()

    def run(
        self, batches: Iterable[Books], speed: float | None, progress: Callable[[int], None]
    ) -> None:
        """Serve batches that begin at `next_row`, and whose `origin` numbers the rows."""
        daemon = self.daemon
        self._catch_up()
        if speed:
            daemon.start_background()
            batches = paced(batches, speed, int(daemon.policy.pause_minutes * MINUTE_NS))
        else:
            self._settle()
            batches = self._cut(batches)
        for books in batches:
            if self._stopping():
                break
            self._serve(books)
            if not speed:
                self._settle()
            progress(self.next_row)
        daemon.stop_background()
        daemon.work()
        self._answer_requests()
        if repeats := daemon.meter.books["already_stored"]:
            log.warning(f"passed over {repeats:,} books and trades that the store already has")
            if self._has_signals:
                log.warning(
                    "signals cannot change predictions that were already made; "
                    "replay into a new --store to see what they add"
                )
        daemon.commit(self.partition, final=True)

    def _serve(self, books: Books) -> None:
        if len(books):
            self._source.clock_ns = self._source.clock_ns or int(books.ts_ns[0])
            self.next_row += len(books)
            self._has_signals |= books.signal is not None
            self.partition.serve(SourceBatch(books), Position(self.next_row, input=self._name))
        self._catch_up()

    def _catch_up(self) -> None:
        """Wait for commits where live serving would go on. Files can wait, and memory stays low."""
        partition = self.partition
        self.daemon.tick()
        while len(partition.deferred) or partition.committer.rows >= 2 * COMMIT_ROWS:
            if partition.newcomers.is_waiting:
                self._unblock()
            self.daemon.wait_for_commit(partition)
            self.daemon.tick()

    def _unblock(self) -> None:
        """Bring over the symbols that a live run has served. They need wait for nothing."""
        if self.daemon.has_background:
            time.sleep(_WORK_SECONDS)
        else:
            self.daemon.work()

    def _cut(self, batches: Iterable[Books]) -> Iterator[Books]:
        """Parts that end at a review, or with the first row at or past the next firing."""
        if not self.daemon.settings.adapt:
            yield from batches
            return
        for books in batches:
            while len(books):
                rows = REVIEW_ROWS - self.next_row % REVIEW_ROWS
                has_begun = self.partition.fired_ns is not None
                due_ns = self._automation.due_ns(self.partition) if has_begun else NO_TIME
                late = np.flatnonzero(books.ts_ns[:rows] >= due_ns)
                rows = int(late[0]) + 1 if len(late) else rows
                yield books[:rows]
                books = books[rows:]

    def _settle(self) -> None:
        """Make and answer the requests that are due at this row."""
        automation = self._automation
        partition = self.partition
        if self._work_rounds.elapsed():
            self.daemon.work()
            self._answer_requests()  # the operator's, or those that a killed replay left open
        if not self.daemon.settings.adapt or not partition.events_served:
            return
        is_review = self.next_row % REVIEW_ROWS == 0
        is_due = partition.fired_ns is None or self._source.clock_ns >= automation.due_ns(partition)
        if (is_review or is_due) and automation.fire_schedule(partition):
            self._answer_requests()
        for _ in range(_MOST_ROUNDS if is_review else 0):
            if self._stopping() or not automation.ask_early(partition):
                break
            self._answer_requests()

    def _answer_requests(self) -> None:
        while not self._stopping():
            self._automation.answer(patience=0.02)
            self.daemon.meter.beat()
            if not self._automation.queued_symbols():
                return
