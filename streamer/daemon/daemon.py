"""The partitions of one process, and the work that goes on between and beside their batches."""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import NamedTuple, Protocol, Self

import structlog

from adapters.model import Model
from streamer import clock
from streamer.daemon.bases import BaseChange
from streamer.daemon.capacity import Capacity
from streamer.daemon.meter import Meter
from streamer.daemon.moves import Mover
from streamer.daemon.partition import Partition
from streamer.daemon.shared import MOST_UNCOMMITTED, Shared
from streamer.daemon.source import Source
from streamer.daemon.views import PartitionView, stored_view
from streamer.errors import BrokerError, Fenced
from streamer.priority import give_way
from streamer.schedule import Schedule
from streamer.settings.daemon import DaemonSettings
from streamer.store.blobs import Unavailable
from streamer.store.requests import Verdict
from streamer.store.snapshots import FRESH_SECONDS, Snapshots, stored_symbols
from streamer.store.store import Store
from streamer.store.upkeep import Upkeep

log = structlog.get_logger(__name__)
_TICK_SECONDS = 0.05
_WORK_SECONDS = 0.1
_REVIEW_SECONDS = 1.0
_PLACEMENT_SECONDS = 5.0
_RELEASE_SECONDS = 15.0  # for a last commit; then the next owner repeats what it held
_WRITERS = 4
_LOGGED = ("symbol", "outcome", "trigger", "model", "reason", "dry_run")


class _Decided(NamedTuple):
    """A change on its way to the serving thread."""

    partition: Partition
    change: Callable[[], None]
    commits: bool
    done: futures.Future[futures.Future[None] | None]  # gives the commit that followed, if any


class Automating(Protocol):
    """What changes models. The package `adapt` supplies it."""

    def work(self) -> None:
        """Do what can be done now. It may wait for the store, and calls `Daemon.decide`."""

    def queued_symbols(self) -> int:
        """How many symbols wait for a verdict."""


class Daemon:
    """Serves the partitions that a source claims.

    The source's thread serves batches and calls `tick` between them, and never waits for the
    store. Other threads make claims and write commits. One background thread does all else that
    needs the store, and hands its decisions to the serving thread. An unpaced replay has no such
    thread: it calls `work` itself, so that every decision falls on the same event each time.
    """

    def __init__(self, store: Store, settings: DaemonSettings, source: Source) -> None:
        self.store = store
        self.settings = settings
        self.meter = Meter(settings.metric_symbols)
        self.owner = f"{socket.gethostname()}:{os.getpid()}"
        self.policy = store.policy()
        self.schedule = Schedule(settings.schedule, settings.schedule_timezone)
        self.snapshots = Snapshots(store)
        self.automation: Automating | None = None
        self.on_verdict: Callable[[Verdict], None] = lambda verdict: None
        self.now_ns = source.now_ns
        self.reads = source.reads
        self._shared = Shared(
            store=store,
            source=source,
            settings=settings,
            meter=self.meter,
            writers=futures.ThreadPoolExecutor(_WRITERS, "writer", give_way),
            capacity=Capacity(settings),
            owner=self.owner,
            report=self._report,
        )
        self.partitions: dict[str, Partition] = {}
        self._mover = Mover(
            self._shared, self.partitions, self.snapshots, self._view_of, self.decide
        )
        self._base_change = BaseChange(self._shared, self.decide)
        self._upkeep = Upkeep(store, lambda: stored_symbols(store, settings.adapt_days))
        self._decided: deque[_Decided] = deque()
        self._reader = futures.ThreadPoolExecutor(1, "reader")  # of others' commits, for `views`
        self._claimer = futures.ThreadPoolExecutor(1, "claimer", give_way)
        self._leaving: dict[Partition, float] = {}  # being released, each with its deadline
        self._refresh: futures.Future[None] | None = None
        self._background: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._oldest_request_ns = 0
        self._pause_ms = 0.0  # for which the latest decision held serving up
        self._ticks = clock.Periodic(_TICK_SECONDS)
        self._reviews = clock.Periodic(_REVIEW_SECONDS)
        self._upkeep_rounds = clock.Periodic(_REVIEW_SECONDS)
        self._placement_reads = clock.Periodic(_PLACEMENT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        background = self._background
        self._shared.in_real_time = False
        self.store.give_up()
        for name in list(self.partitions):
            self.drop(name)
        self._upkeep.close()
        while background and background.is_alive():
            self._apply_decided()
            background.join(_TICK_SECONDS)
        self._shared.writers.shutdown()
        self._reader.shutdown()
        self._base_change.close()
        self._claimer.shutdown(cancel_futures=True)

    # What a source calls.

    def begin_claim(self, name: str) -> futures.Future[Partition]:
        """Begin to take the partition over, which reads the store. `finish_claim` comes next."""
        return self._claimer.submit(Partition, name, self._shared)

    def finish_claim(self, name: str, claim: futures.Future[Partition]) -> Partition:
        """Serve the partition from now on. Fenced if the claim must be tried again later."""
        try:
            partition = claim.result()
        except Unavailable as error:
            self.meter.store_stalled(str(error.strerror))
            raise Fenced(name) from None
        with self._shared.lock:
            self.partitions[name] = partition
            self._shared.symbol_tables[name] = partition.symbols
        self._shared.needs_tick = True
        offset = partition.position.next_offset
        log.info("claimed", partition=name, symbols=len(partition.served), offset=offset)
        return partition

    def claim(self, name: str) -> Partition:
        """Claim the partition and wait for it, as a source may that has no other to serve."""
        return self.finish_claim(name, self.begin_claim(name))

    def serves(self, partition: Partition) -> bool:
        """False once the partition is being released, or another process has taken it."""
        return self.partitions.get(partition.name) is partition and partition not in self._leaving

    def begin_release(self, name: str) -> None:
        """Have the next ticks commit what is left of the partition, and then let it go."""
        self._leaving.setdefault(self.partitions[name], clock.monotonic() + _RELEASE_SECONDS)
        self._shared.needs_tick = True

    def release_all(self) -> None:
        """Release every partition and wait for that, as a source does that has stopped serving."""
        for name in self.partitions:
            self.begin_release(name)
        while self.partitions:
            self._tick_partitions()
            self._wait_for_writers(list(self.partitions.values()))

    def commit(self, partition: Partition, final: bool = False) -> None:
        """Commit the partition and wait until that is durable, as a replay may."""
        self.wait_for_commit(partition)
        partition.commit(final)
        self.wait_for_commit(partition)

    def wait_for_commit(self, partition: Partition) -> None:
        """Wait until no commit of the partition is being written."""
        while not partition.collect():
            self._wait_for_writers([partition])

    def drop(self, name: str) -> None:
        """Let the partition go without a commit."""
        with self._shared.lock:
            partition = self.partitions.pop(name)
            del self._shared.symbol_tables[name]
            self._leaving.pop(partition, None)
            self._shared.uncommitted_rows -= partition.committer.rows

    def report_lag(self, name: str, messages: int | None) -> None:
        with self._shared.lock:
            self.partitions[name].note_lag(messages)

    def report_topics(self, partition_counts: Mapping[str, int]) -> None:
        """Say how many partitions each topic has, counting those of other replicas."""
        self._shared.partition_counts = partition_counts

    def tick(self) -> None:
        """Apply decisions and begin the commits that are due. Called between batches."""
        if not (self._ticks.elapsed() or self._shared.needs_tick):
            return
        self._shared.needs_tick = False
        self.meter.beat()
        if self._failure:
            raise self._failure
        if seconds := self._reviews.elapsed():
            self.review(min(seconds, 5 * _REVIEW_SECONDS))  # a process that slept did not listen
        self._apply_decided()
        self._tick_partitions()
        self._watch_store()

    def review(self, seconds: float) -> None:
        """Tell the partitions of the policy, and that so much time has passed."""
        for partition in self.partitions.values():
            with self._shared.lock:
                partition.review(self.policy, seconds)

    # The work beside serving.

    @property
    def has_background(self) -> bool:
        return self._background is not None

    def start_background(self) -> None:
        """From now on `work` runs in a thread of its own."""
        self._shared.in_real_time = True
        self._background = threading.Thread(target=self._work_on, name="background")
        self._background.start()

    def stop_background(self) -> None:
        """Let the thread finish what it is at. Then the caller may call `work` itself."""
        self._shared.in_real_time = False
        while self._background and self._background.is_alive():
            self.tick()
            self._background.join(_TICK_SECONDS)
        self._background = None

    def work(self) -> None:
        """Follow the operator's policy, settle moving symbols, and keep the store tidy."""
        self.policy = self.store.policy()
        self._base_change.work(self.policy.bases[-1], list(self.partitions.values()))
        self._mover.work()
        if self._upkeep_rounds.elapsed():
            self._upkeep.work([each.committer.log for each in list(self.partitions.values())])
            made_ns = [request.made_ns for request in self.store.requests.open()]
            self._oldest_request_ns = min(made_ns, default=0)
        if self._shared.uncommitted_rows and self._placement_reads.elapsed():
            self.store.placements.read()  # or a symbol of another replica would pass for new

    def decide(self, partition: Partition, change: Callable[[], None], *, commit: bool) -> None:
        """Have the serving thread make a change to the partition, and wait until it has.

        With `commit`, wait until the change is durable too. Fenced if the partition is not ours.
        """
        decided = _Decided(partition, change, commit, futures.Future())
        self._decided.append(decided)
        self._shared.needs_tick = True
        if self._background is None:
            self.wait_for_commit(partition)
            self._apply_decided()
        if writing := decided.done.result():
            writing.result()
            if self._background is None:
                partition.collect()

    # What the status may read, from any thread.

    @property
    def base(self) -> Model:
        return self._base_change.base

    def views(self, everywhere: bool) -> dict[str, PartitionView]:
        """This process's partitions as they are now and, if asked, the others as last committed."""
        own = {name: partition.view() for name, partition in list(self.partitions.items())}
        if not everywhere:
            return own
        if self._refresh is None or self._refresh.done():
            self._refresh = self._reader.submit(self._read_others)
            futures.wait([self._refresh], _REVIEW_SECONDS)  # a store that hangs gets no longer
        placements = self.store.placements.cached
        others = self.snapshots.known().items()
        return own | {
            name: stored_view(name, stored, placements, self.base)
            for name, stored in others
            if name not in own
        }

    def next_adaptation_ns(self) -> int | None:
        return self.schedule.after(self.now_ns()) if self.settings.adapt else None

    def queued_symbols(self) -> int:
        return self.automation.queued_symbols() if self.automation else 0

    def oldest_request_seconds(self) -> float:
        made_ns = self._oldest_request_ns
        return max(clock.now_ns() - made_ns, 0) / 1e9 if made_ns else 0.0

    def _work_on(self) -> None:
        give_way()
        has_work = self._shared.has_work
        while self._shared.in_real_time:
            has_work.clear()
            try:
                self.work()
                if self.automation:
                    self.automation.work()
            except (Fenced, BrokerError, Unavailable):
                pass  # the serving thread meets these too; nothing is lost by trying again
            except Exception as error:
                self._failure = error
                return
            has_work.wait(_WORK_SECONDS)

    def _apply_decided(self) -> None:
        while self._decided:
            partition, change, commits, done = self._decided[0]
            if self.serves(partition) and commits and partition.committer.is_busy:
                return
            self._decided.popleft()
            started = time.perf_counter()
            try:
                if not self.serves(partition):
                    raise Fenced(partition.name)
                partition.collect()
                with self._shared.lock:
                    change()
                done.set_result(partition.commit() if commits else None)
            except BaseException as error:
                done.set_exception(error)
                if not isinstance(error, Fenced):  # which the partition's next tick meets too
                    raise
            self._pause_ms = round(1000 * (time.perf_counter() - started), 2)

    def _tick_partitions(self) -> None:
        for partition in list(self.partitions.values()):
            try:
                if partition in self._leaving:
                    self._release(partition)
                else:
                    partition.tick()
            except Fenced:
                log.warning("another process took the partition", partition=partition.name)
                self.drop(partition.name)

    def _release(self, partition: Partition) -> None:
        """Take the next step: wait for the commit under way, make a final one, or let go."""
        if not partition.collect():
            if clock.monotonic() > self._leaving[partition]:
                log.info("the next owner repeats what was not committed", partition=partition.name)
                self.drop(partition.name)
        elif partition.has_final_commit:
            self.drop(partition.name)
        else:
            partition.commit(final=True)

    def _wait_for_writers(self, partitions: Sequence[Partition]) -> None:
        writing = [each.committer.writing for each in partitions if each.committer.writing]
        futures.wait(writing, _WORK_SECONDS, futures.FIRST_COMPLETED)
        self.meter.beat()

    def _watch_store(self) -> None:
        is_full = self._shared.is_full
        is_stalled = any(each.committer.is_stalled for each in self.partitions.values())
        if is_full and is_stalled:
            self.meter.store_stalled(f"{MOST_UNCOMMITTED:,} events are uncommitted; reading waits")
        elif self.meter.store_outage and self.partitions and not is_full:
            self.meter.store_outage = None

    def _read_others(self) -> None:
        if self.snapshots.all(list(self.partitions), FRESH_SECONDS):
            self.store.placements.read()

    def _view_of(self, name: str) -> PartitionView | None:
        if partition := self.partitions.get(name):
            return partition.view()
        stored = self.snapshots.of(name, FRESH_SECONDS)
        placements = self.store.placements.cached
        return stored_view(name, stored, placements, self.base) if stored else None

    def _report(self, verdicts: Sequence[Verdict]) -> None:
        for verdict in verdicts:
            shown = {name: getattr(verdict, name) for name in _LOGGED}
            write = log.error if verdict.outcome == "failed" else log.info
            write("verdict", **shown, pause_ms=self._pause_ms)
            self.meter.count_verdict(verdict)
            self.on_verdict(verdict)
