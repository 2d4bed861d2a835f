"""The daemon on recorded or simulated books, with event time for its clock."""

import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import structlog

from replay.market.books import NO_TIME, Books
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import LAST_NS
from replay.pacing import paced
from streamer.daemon.daemon import Daemon
from streamer.daemon.state import Snapshots, current_homes
from streamer.store.store import REPLAY

log = structlog.get_logger(__name__)
REVIEW_ROWS = 4_096  # an unpaced replay looks at its live scores after every so many rows, whatever its batches


class EventClock:
    def __init__(self) -> None:
        self.ts_ns = 0

    def __call__(self) -> int:
        return self.ts_ns


class Replay:
    """Unpaced, it stops at each firing and review until all is answered, so a run and its repeat are the same."""

    def __init__(
        self, daemon: Daemon, clock: EventClock, name: str, stopping: Callable[[], bool]
    ) -> None:
        """`name` stands for the input: a replay of the same goes on where the last one stopped."""
        self.daemon, self._clock, self._stopping = daemon, clock, stopping
        self.partition = daemon.claim(REPLAY)
        state = self.partition.state
        clock.ts_ns = state.clock_ns
        if state.input != name:
            policy, snapshots = daemon.store.policy(), Snapshots(daemon.store).all()
            state.input, state.next_offset = (
                name,
                policy.base_rows if policy.base_input == name else 0,
            )
            homes = current_homes(snapshots).items()
            state.floors = {
                symbol: int(snapshots[home].arrays["clock"][slot, LAST_NS])
                for symbol, (home, slot) in homes
            }
        daemon.meter.connected = True

    def run(
        self, batches: Iterable[Books], speed: float | None, progress: Callable[[int], None]
    ) -> None:
        """`batches` begin at the partition's next offset, and their `origin` numbers the rows."""
        if speed:
            batches = paced(
                batches, speed, int(self.daemon.store.policy().pause_minutes * MINUTE_NS)
            )
        else:
            self._settle()
        for books in self._cut(batches):
            if self._stopping():
                break
            self._serve(books)
            self.daemon.tick(automate=bool(speed and self._clock()))
            if not speed:
                self._settle()
            elif self._clock() >= self.daemon.due_ns(self.partition):
                self.daemon.fire_schedule(self.partition)
            progress(self.partition.state.next_offset)
        self._answer_requests()
        if skipped := self.daemon.meter.fates["already_stored"]:
            log.warning(
                f"passed over {skipped:,} books that are no later than what the store has of their symbol"
            )
        self.partition.commit(final=True)
        self.partition.wait()

    def _cut(self, batches: Iterable[Books]) -> Iterator[Books]:
        """Parts that end at a review, or with the first book at or past the schedule's next firing."""
        for books in batches:
            if not len(books):
                yield books
            while len(books):
                rows = REVIEW_ROWS - self.partition.state.next_offset % REVIEW_ROWS
                started = self.partition.state.fired_ns is not None
                late = np.flatnonzero(
                    books.ts_ns[:rows]
                    >= (self.daemon.due_ns(self.partition) if started else NO_TIME)
                )
                rows = int(late[0]) + 1 if len(late) else rows
                yield books[:rows]
                books = books[rows:]

    def _serve(self, books: Books) -> None:
        started, state = time.perf_counter(), self.partition.state
        state.next_offset += len(books)
        if state.floors:
            floors = np.array(
                [state.floors.get(symbol, NO_TIME) for symbol in books.symbols], np.int64
            )
            new = books.source_ns > floors[books.symbol_id]
            self.partition.count("already_stored", len(books) - int(new.sum()))
            books = books if new.all() else books[new]
        if len(books) and not self._clock():
            self._clock.ts_ns = int(
                books.ts_ns[0]
            )  # or the first symbols' models would date from 1970
        if len(books) and len(
            events := self.daemon.process(self.partition, books, lambda offset: None).events
        ):
            self._clock.ts_ns = state.clock_ns = int(events.ts_ns[-1])
            self.daemon.meter.time_batch(time.perf_counter() - started, len(events))
            if state.fired_ns is None:
                self.daemon.fire_schedule(self.partition)

    def _settle(self) -> None:
        """Each request is made only once the events before it are committed, so a restart finds it at the same row."""
        daemon, partition = self.daemon, self.partition
        reviewing = partition.state.next_offset % REVIEW_ROWS == 0
        if partition.state.fired_ns is None:
            return
        if self._clock() >= daemon.due_ns(partition):
            self._commit()
            daemon.fire_schedule(partition)
        elif reviewing:
            daemon.fire_schedule(partition)
        self._answer_requests()
        while reviewing and not self._stopping() and daemon.early_requests(partition):
            self._commit()
            daemon.submit_early(partition)
            self._answer_requests()

    def _commit(self) -> None:
        self.partition.commit()
        self.partition.wait()

    def _answer_requests(self) -> None:
        adaptations = self.daemon.adaptations
        while not self._stopping():
            adaptations.work([self.partition], self._clock(), patience=0.1)
            self.daemon.meter.alive_at = time.monotonic()
            if not adaptations.busy:
                return
