"""What `run` and `replay` share: the partitions of this process, and the work between their batches."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Self
from zoneinfo import ZoneInfo

import structlog

from adapters.errors import ModelError
from adapters.serving import scoreboard
from replay.market.books import Books
from streamer.adapt import swaps, triggers
from streamer.adapt.adaptations import Adaptations
from streamer.adapt.trainer import Trainer
from streamer.daemon import activity
from streamer.daemon.homes import Homes
from streamer.daemon.meter import Meter
from streamer.daemon.partition import Context, MessageAt, Partition
from streamer.daemon.upkeep import Upkeep
from streamer.engine.engine import Step
from streamer.errors import Fenced
from streamer.schedule import NEVER, Schedule
from streamer.settings import Settings
from streamer.store.requests import Request, Requests, Verdict
from streamer.store.store import Policy, Store

log = structlog.get_logger(__name__)
_WORK_SECONDS = 0.1
_REVIEW_SECONDS = 1.0
HEARTBEAT_SECONDS = (
    20.0  # an idle partition commits this often, so that other replicas can tell how it is
)


class Daemon:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        trainer: Trainer,
        clock: Callable[[], int],
        is_read: Callable[[str], bool],
    ) -> None:
        """`is_read` tells whether a partition is among those that this process and its replicas serve."""
        self.store, self.settings, self.clock, self.is_read = store, settings, clock, is_read
        self.partitions: dict[str, Partition] = {}
        self.lock = threading.RLock()
        self.meter = Meter(settings.metric_symbols)
        self.requests = Requests(store)
        self.schedule = Schedule(settings.schedule, settings.schedule_timezone)
        self.adaptations = Adaptations(store, settings, trainer, self._report)
        self.on_verdict: Callable[[Verdict], None] = lambda verdict: None
        homes, self._writer = (
            Homes(store, is_read, settings.silent_seconds),
            ThreadPoolExecutor(1, "writer"),
        )
        self.context = Context(
            store,
            homes,
            self.meter,
            self.lock,
            self._writer,
            self._has_room,
            clock,
            ZoneInfo(settings.timezone),
        )
        self._upkeep = Upkeep(store, settings)
        self._due: dict[str, int] = {}
        self._unusable_base = ""
        self._worked = self._reviewed = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._upkeep.close()
        self._writer.shutdown()

    def claim(self, name: str) -> Partition:
        partition = Partition(name, self.context)
        self._report(swaps.load_adapters(partition, self.store, self.clock()))
        self._follow(partition, self.store.policy())
        with self.lock:
            self.partitions[name] = partition
        log.info(
            "claimed",
            partition=name,
            symbols=len(partition.served),
            offset=partition.state.next_offset,
        )
        return partition

    def release(self, name: str) -> None:
        """Commit what is left, and let go."""
        partition = self.partitions[name]
        try:
            partition.state.owner = ""
            partition.commit(final=True)
            partition.wait()
        except Fenced:
            log.info("the next owner repeats what was not committed", partition=name)
        finally:
            self.drop(name)

    def drop(self, name: str) -> None:
        with self.lock:
            partition = self.partitions.pop(name)
        self._due.pop(name, None)
        self.adaptations.forget(partition)
        with suppress(Fenced):
            partition.wait()

    def process(self, partition: Partition, books: Books, message_at: MessageAt) -> Step:
        with self.lock:
            if not partition.served.issuperset(books.symbols):
                books = partition.admit(books, message_at)
                self._report(swaps.load_adapters(partition, self.store, self.clock()))
            return partition.process(books, message_at)

    def tick(self, automate: bool = True) -> None:
        """Between batches: commit what is due, and now and then see to everything else."""
        now = self.meter.alive_at = time.monotonic()
        self.commit_full()
        if now >= self._worked + _WORK_SECONDS:
            self._worked = now
            with self._fencing():
                self._work(now, automate)

    def commit_full(self) -> None:
        for partition in [each for each in self.partitions.values() if each.buffer.fullness >= 1]:
            with self._fencing():
                partition.commit()

    @contextmanager
    def _fencing(self) -> Iterator[None]:
        """Whoever fails to append a commit drops the partition."""
        try:
            yield
        except Fenced as fenced:
            log.warning("another process took the partition", partition=str(fenced))
            self.drop(str(fenced))

    def due_ns(self, partition: Partition) -> int:
        """When the schedule next fires for the partition."""
        if not self.settings.adapt or partition.state.fired_ns is None:
            return NEVER
        if partition.name not in self._due:
            self._due[partition.name] = self.schedule.after(partition.state.fired_ns)
        return self._due[partition.name]

    def fire_schedule(self, partition: Partition) -> bool:
        """Ask for the scheduled adaptation if it is due. A clock that has gone back takes the schedule with it."""
        now_ns, fired_ns = self.clock(), partition.state.fired_ns
        fires = now_ns >= self.due_ns(partition)
        if fires and partition.served:
            self.requests.submit(triggers.scheduled(partition, self.due_ns(partition)))
        if fires or fired_ns is None or now_ns < fired_ns:
            partition.state.fired_ns = now_ns
            self._due.pop(partition.name, None)
        return fires

    def _work(self, now: float, automate: bool) -> None:
        policy, reviewing = self.store.policy(), now >= self._reviewed + _REVIEW_SECONDS
        # One that may be repeating what an earlier owner sent keeps its models, so that the answers are the same.
        settled = [partition for partition in self.partitions.values() if not partition.repeating]
        for partition in self.partitions.values():
            self._follow(partition, policy)
            self._commit_if_due(partition, now)
        if reviewing:
            for partition in settled:
                seconds = min(now - self._reviewed, 5 * _REVIEW_SECONDS) * (
                    not partition.state.behind_seconds
                )
                activity.count_quiet(partition.engine.slots, policy.markets, self.clock(), seconds)
            self._reviewed = now
            self._upkeep.work(self.partitions.values())
        if automate:
            for partition in settled if reviewing else ():
                self.fire_schedule(partition)
                self.submit_early(partition)
            self.adaptations.work(settled, self.clock())

    def early_requests(self, partition: Partition) -> list[Request]:
        if not self.settings.adapt:
            return []
        policy, cooldown = self.store.policy(), self.settings.cooldown_minutes
        return list(
            triggers.early(partition, policy, self.adaptations.busy, self.clock(), cooldown)
        )

    def submit_early(self, partition: Partition) -> None:
        for request in self.early_requests(partition):
            self.requests.submit(request)

    def _commit_if_due(self, partition: Partition, now: float) -> None:
        moved = partition.state.next_offset != partition.durable.state.next_offset
        period = (
            self.settings.commit_seconds
            if moved
            else max(self.settings.commit_seconds, HEARTBEAT_SECONDS)
        )
        if not partition.is_writing() and now >= partition.committed_at + period:
            partition.commit()

    def _follow(self, partition: Partition, policy: Policy) -> None:
        """Bring the partition into line with what the operator has laid down."""
        if (
            policy.bases[-1] not in (partition.state.base, self._unusable_base)
            and not partition.repeating
        ):
            try:
                self._report(
                    swaps.replace_base(partition, self.store.load(policy.bases[-1]), self.clock())
                )
            except ModelError as error:
                self._unusable_base = policy.bases[-1]
                log.error("the new base is not served", cause=str(error))
        if partition.policy is not policy:
            partition.policy = policy
            self._exclude(partition, policy)

    def _exclude(self, partition: Partition, policy: Policy) -> None:
        """Recent scores cannot be taken apart, so those of a symbol with a new exclusion start again."""
        partition.engine.excluded = policy.excluded
        slots = partition.engine.slots
        for symbol in partition.served.intersection(span.symbol for span in policy.excluded):
            spans = tuple(span for span in policy.excluded if span.symbol == symbol)
            if partition.record(symbol).excluded != spans:
                partition.update(symbol, excluded=spans, attempted_seq=0)
                scoreboard.restart_recent(slots.arrays, slots.number[symbol])

    def _has_room(self) -> bool:
        return (
            sum(len(partition.served) for partition in self.partitions.values())
            < self.settings.max_symbols
        )

    def _report(self, verdicts: Sequence[Verdict]) -> None:
        for verdict in verdicts:
            self.meter.count_verdict(verdict)
            self.on_verdict(verdict)
