"""The partitions of one process, and the work that goes on between and beside their batches."""

import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from types import TracebackType
from typing import Protocol, Self

import structlog

from adapters.errors import ModelError
from replay.market.books import Books
from streamer.daemon import decisions
from streamer.daemon.capacity import Capacity
from streamer.daemon.intake import Intake
from streamer.daemon.meter import Meter
from streamer.daemon.moves import Mover
from streamer.daemon.partition import Partition
from streamer.daemon.shared import MOST_UNCOMMITTED, Shared
from streamer.daemon.snapshots import (
    FRESH_SECONDS,
    PartitionView,
    Snapshots,
    stored_symbols,
    stored_view,
)
from streamer.daemon.source import Batch, Source
from streamer.errors import BrokerError, Fenced
from streamer.schedule import Periodic, Schedule
from streamer.settings.daemon import DaemonSettings
from streamer.store.blobs import Unavailable
from streamer.store.requests import Verdict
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
_Applied = futures.Future[futures.Future[None] | None]  # gives the commit that followed, if any


class Automating(Protocol):
    """What changes models. The package `adapt` supplies it."""

    def work(self) -> None:
        """Do what can be done now. It may wait for the store, and calls `Daemon.decide`."""

    def queued_symbols(self) -> int:
        """How many symbols wait for a verdict."""


class Daemon:
    """Serves the partitions that a source claims.

    The source's thread serves batches and calls `tick` between them, and never waits for the
    store. Writer threads make commits durable. One background thread does all else that needs the
    store, and hands its decisions to the serving thread. An unpaced replay has no such thread: it
    calls `work` itself, so that every decision falls on the same event each time.
    """

    def __init__(self, store: Store, settings: DaemonSettings, source: Source) -> None:
        self.store = store
        self.settings = settings
        self.meter = Meter(settings.metric_symbols)
        self.owner = f"{socket.gethostname()}:{os.getpid()}"
        self.policy = store.policy()
        self.base = store.load(self.policy.bases[-1])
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
            writers=futures.ThreadPoolExecutor(_WRITERS, "writer"),
            capacity=Capacity(settings),
            owner=self.owner,
            report=self._report,
        )
        self.partitions: dict[str, Partition] = {}
        self._mover = Mover(
            self._shared, self.partitions, self.snapshots, self._view_of, self.decide
        )
        self._upkeep = Upkeep(store, settings, lambda: stored_symbols(store, settings.adapt_days))
        self._decided: deque[tuple[Partition, decisions.Decision, _Applied]] = deque()
        self._reader = futures.ThreadPoolExecutor(1, "reader")  # of others' commits, for `views`
        self._refresh: futures.Future[None] | None = None
        self._background: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._unusable_base = ""
        self._oldest_request_ns = 0
        self._pause_ms = 0.0  # for which the latest decision held serving up
        self._timed_out_at = -math.inf
        self._ticks = Periodic(_TICK_SECONDS)
        self._reviews = Periodic(_REVIEW_SECONDS)
        self._upkeep_rounds = Periodic(_REVIEW_SECONDS)
        self._placement_reads = Periodic(_PLACEMENT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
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

    # What a source calls.

    def claim(self, name: str) -> Partition:
        """Take the partition over. Fenced if that must be tried again later."""
        if self._is_store_stalled():
            raise Fenced(name)  # the claim would hang too, and hold up the others
        try:
            partition = Partition(name, self._shared, self._intakes)
        except Unavailable as error:
            self.meter.store_stalled(str(error.strerror))
            raise Fenced(name) from None
        with self._shared.lock:
            self.partitions[name] = partition
        self._shared.needs_tick = True
        offset = partition.position.next_offset
        log.info("claimed", partition=name, symbols=len(partition.served), offset=offset)
        return partition

    def release(self, name: str) -> None:
        """Commit what is left of the partition, and let it go."""
        partition = self.partitions[name]
        # Once the store has timed out, the other partitions do not wait as long again.
        is_hopeless = time.monotonic() < self._timed_out_at + _RELEASE_SECONDS
        try:
            self.commit(partition, final=True, seconds=0 if is_hopeless else _RELEASE_SECONDS)
        except (Fenced, TimeoutError) as error:
            if isinstance(error, TimeoutError) and not is_hopeless:
                self._timed_out_at = time.monotonic()
            log.info("the next owner repeats what was not committed", partition=name)
        finally:
            self.drop(name)

    def commit(self, partition: Partition, final: bool = False, seconds: float = math.inf) -> None:
        """Commit the partition, and wait until that is durable. TimeoutError after `seconds`."""
        deadline = time.monotonic() + seconds
        self.wait_for_commit(partition, deadline)
        partition.commit(final=final)
        self.wait_for_commit(partition, deadline)
        partition.commit(when_due=True)  # which collects it

    def wait_for_commit(self, partition: Partition, deadline: float = math.inf) -> None:
        """Wait until no commit of the partition is being written."""
        while (writing := partition.committer.writing) and not writing.done():
            if time.monotonic() > deadline:
                raise TimeoutError
            futures.wait([writing], _WORK_SECONDS)
            self.meter.beat()

    def drop(self, name: str) -> None:
        """Let the partition go without a commit."""
        with self._shared.lock:
            self._shared.uncommitted_rows -= self.partitions.pop(name).committer.rows

    def report_lag(self, name: str, messages: int | None) -> None:
        self.partitions[name].apply(decisions.Lag(messages))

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
        try:
            self._apply_decided()
            for partition in list(self.partitions.values()):
                partition.commit(when_due=True)
                if len(partition.deferred) and partition.committer.has_room:
                    partition.serve(Batch(Books.empty()), partition.position)
        except Fenced as fenced:
            log.warning("another process took the partition", partition=str(fenced))
            self.drop(str(fenced))
        self._watch_store()

    def review(self, seconds: float) -> None:
        """Tell the partitions of the policy, and that so much time has passed."""
        for partition in self.partitions.values():
            partition.apply(decisions.Review(self.policy, seconds))

    # The work beside serving.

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
        self._follow_policy()
        self._mover.work()
        if self._upkeep_rounds.elapsed():
            self._upkeep.work([each.committer.log for each in list(self.partitions.values())])
            made_ns = [request.made_ns for request in self.store.requests.open()]
            self._oldest_request_ns = min(made_ns, default=0)
        if self._shared.uncommitted_rows and self._placement_reads.elapsed():
            self.store.placements.read()  # or a symbol of another replica would pass for new

    def decide(self, partition: Partition, decision: decisions.Decision) -> None:
        """Have the serving thread apply the decision, and wait until it counts.

        Fenced if the partition is no longer ours.
        """
        applied = _Applied()
        self._decided.append((partition, decision, applied))
        self._shared.needs_tick = True
        if self._background is None:
            self.wait_for_commit(partition)
            self._apply_decided()
        if commit := applied.result():
            commit.result()
            if self._background is None:
                partition.commit(when_due=True)

    # What the status may read, from any thread.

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
        return max(time.time_ns() - made_ns, 0) / 1e9 if made_ns else 0.0

    def _work_on(self) -> None:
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

    def _follow_policy(self) -> None:
        self.policy = self.store.policy()
        wanted = self.policy.bases[-1]
        if wanted not in (self.base.id, self._unusable_base):
            try:
                self.base = self.store.load(wanted)
            except ModelError as error:
                self._unusable_base = wanted
                log.error("the new base is not served", cause=str(error))
        for partition in list(self.partitions.values()):
            is_outdated = partition.base.id != wanted and self.base.id == wanted
            if is_outdated and not partition.is_repeating:
                self.decide(partition, decisions.NewBase(self.base))

    def _apply_decided(self) -> None:
        while self._decided:
            partition, decision, applied = self._decided[0]
            is_ours = self.partitions.get(partition.name) is partition
            is_committed = isinstance(decision, decisions.Committed)
            if is_ours and is_committed and partition.committer.busy_seconds is not None:
                return
            self._decided.popleft()
            try:
                if not is_ours:
                    applied.set_exception(Fenced(partition.name))
                    continue
                started = time.perf_counter()
                partition.apply(decision)
                applied.set_result(partition.commit() if is_committed else None)
                self._pause_ms = round(1000 * (time.perf_counter() - started), 2)
            except BaseException as error:
                applied.set_exception(error)
                raise

    def _watch_store(self) -> None:
        is_full = self._shared.is_full
        if is_full and self._is_store_stalled():
            self.meter.store_stalled(f"{MOST_UNCOMMITTED:,} events are uncommitted; reading waits")
        elif self.meter.store_outage and self.partitions and not is_full:
            self.meter.store_recovered()

    def _is_store_stalled(self) -> bool:
        return any(partition.committer.is_stalled for partition in self.partitions.values())

    def _intakes(self) -> list[Intake]:
        return [partition.intake for partition in self.partitions.values()]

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
