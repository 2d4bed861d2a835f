"""Answers the requests that concern this process's symbols, training one symbol at a time."""

import time
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict, replace

from adapters.errors import ModelError
from adapters.gate import Judgement
from adapters.model import Model
from adapters.recipe import MAX_EVENTS, MIN_EVENTS
from adapters.serving import scoreboard, watch
from replay.market.hours import MINUTE_NS
from streamer.adapt import swaps
from streamer.adapt.jobs import Adaptation
from streamer.adapt.journal import Reach
from streamer.adapt.swaps import Decision
from streamer.adapt.trainer import Trainer
from streamer.adapt.triggers import restraint
from streamer.daemon.partition import Partition
from streamer.errors import StreamerError
from streamer.settings import Settings
from streamer.store.requests import Outcome, Request, Requests, Verdict
from streamer.store.store import Store

_ABANDONED_SECONDS = 24 * 3600  # a request whose symbols nobody serves is closed after this long
_DRAIN_SECONDS, _FEW_EVENTS = 2.0, 200


@dataclass(eq=False)
class Task:
    request: Request
    symbol: str
    partition: Partition

    def decision(
        self, outcome: Outcome, reason: str, model: Model | None = None, **figures: Any
    ) -> Decision:
        request = self.request
        asked = {
            "request": request.id,
            "symbol": self.symbol,
            "trigger": request.trigger,
            "dry_run": request.dry_run,
        }
        return Decision(Verdict(outcome=outcome, reason=reason, **asked, **figures), model)  # type: ignore[arg-type]


@dataclass
class Training:
    tasks: list[Task]  # all ask the same of one symbol
    job: Adaptation
    started: float | None = None  # None while the journal's newest events are being committed
    result: tuple[Judgement, str | None] | None = None
    draining_until: float | None = None


class Adaptations:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        trainer: Trainer,
        report: Callable[[Sequence[Verdict]], None],
    ) -> None:
        self._store, self._settings, self._trainer, self._report = store, settings, trainer, report
        self._requests = Requests(store)
        self._taken: dict[
            tuple[str, Partition], set[str]
        ] = {}  # the symbols of an open request that were seen to
        self._queue: list[Task] = []
        self._training: Training | None = None
        self._since = time.monotonic()

    @property
    def busy(self) -> set[str]:
        """The symbols that wait for a verdict."""
        return {task.symbol for task in self._queue}

    def forget(self, partition: Partition) -> None:
        """The partition is no longer ours; its next owner answers."""
        if self._training and self._training.tasks[0].partition is partition:
            self._trainer.stop()
            self._training = None
        self._queue = [task for task in self._queue if task.partition is not partition]

    def work(self, partitions: Collection[Partition], now_ns: int, patience: float = 0.0) -> None:
        """Do what can be done now, waiting at most `patience` seconds for the trainer."""
        requests = self._requests.open()
        for partition in partitions:
            self._take(requests, partition, now_ns)
        if self._training is None and self._queue:
            self._prepare(now_ns)
        if self._training:
            self._train(self._training, now_ns, patience)
        self._trainer.rest()
        self._close(requests)

    def _take(self, requests: list[Request], partition: Partition, now_ns: int) -> None:
        for request in sorted(requests, key=lambda request: request.due_ns):
            taken = self._taken.setdefault((request.id, partition), set())
            if new := partition.served.intersection(request.symbols) - taken:
                taken |= new
                tasks = [
                    Task(request, name, partition)
                    for name in self._requests.unanswered(request)
                    if name in new
                ]
                self._queue += tasks
                self._decide(
                    [(task, at_once) for task in tasks if (at_once := self._at_once(task, now_ns))],
                    now_ns,
                )

    def _at_once(self, task: Task, now_ns: int) -> Decision | None:
        """The decision, unless it takes training."""
        request, record, events = (
            task.request,
            task.partition.record(task.symbol),
            task.partition.next_seq(task.symbol),
        )
        by_operator = request.trigger == "operator"
        if not request.dry_run and (
            reason := restraint(record, self._store.policy(), now_ns, by_operator)
        ):
            return task.decision("skipped", reason)
        if request.action != "adapt":
            return self._roll_back(task) if request.action == "rollback" else self._withdraw(task)
        if events < MIN_EVENTS:
            return task.decision(
                "skipped", f"It has {events:,} events, and an adaptation needs {MIN_EVENTS:,}."
            )
        if events == record.attempted_seq and not request.dry_run:
            return task.decision("skipped", "It has no new events since the last attempt.")
        return None

    def _roll_back(self, task: Task) -> Decision:
        models = task.partition.record(task.symbol).models
        if len(models) < 2:
            return task.decision("failed", "It has no earlier model to roll back to.")
        try:
            model = swaps.usable(self._store, task.partition.engine.base, models[-2].model)
        except ModelError as error:
            return task.decision("failed", f"Nothing changed, because {error}.")
        return task.decision("rolled_back", "The operator asked for the model before.", model)

    def _withdraw(self, task: Task) -> Decision:
        engine = task.partition.engine
        loss = watch.worse_than_base(engine.slots["blocks"], engine.slots["block_counts"])
        if not (nats := loss[engine.slots.number[task.symbol]]):
            return task.decision("kept", "The adapter is no longer clearly worse than the base.")
        reason = f"On live labels the adapter's log-loss was {nats:.4f} above the base's, so the base serves again."
        return task.decision("withdrawn", reason, engine.base)

    def _prepare(self, now_ns: int) -> None:
        """The operator's requests go first, and among equals the symbol with the stalest model."""
        first = min(self._queue, key=_urgency)
        if decision := self._at_once(first, now_ns):
            self._decide([(first, decision)], now_ns)
            return
        alike = [
            task
            for task in self._queue
            if task.symbol == first.symbol and task.request.order == first.request.order
        ]
        tasks = [
            first,
            *(task for task in alike if task is not first and not self._at_once(task, now_ns)),
        ]
        for task in tasks:
            self._requests.mark_running(task.request)
        self._training = Training(tasks, self._job(first))
        if first.partition.durable_seq(first.symbol) < self._training.job.reach.seqs.stop:
            first.partition.commit()

    def _job(self, task: Task) -> Adaptation:
        request, partition, settings = task.request, task.partition, self._settings
        record, events, base = (
            partition.record(task.symbol),
            partition.next_seq(task.symbol),
            partition.engine.base,
        )
        first_seq = record.regime_seq if request.trigger == "follow_up" else 0
        if request.trigger == "drift":
            fallen = watch.RECENT_BLOCKS * scoreboard.block_events(partition.engine.delay)
            first_seq = max(events - max(fallen, MIN_EVENTS), 1)
        days, rank = request.days or settings.adapt_days, request.rank or settings.rank
        reach = Reach(task.symbol, record.homes, range(first_seq, events), days, request.due_ns)
        seed = zlib.crc32(f"{task.symbol} {events} {base.id}".encode(), settings.seed)
        return Adaptation(
            self._store.path, reach, base.id, record.models[-1].model, rank, seed, request.dry_run
        )

    def _train(self, training: Training, now_ns: int, patience: float) -> None:
        first = training.tasks[0]
        if training.started is None:
            if patience:
                first.partition.wait()
            if first.partition.durable_seq(first.symbol) < training.job.reach.seqs.stop:
                return
            self._trainer.start(training.job, self._settings.deadline_seconds)
            training.started = time.monotonic()
        try:
            training.result = training.result or self._trainer.result(patience)
            if training.result is None or not (patience or _has_drained(training)):
                return
            decision = self._judged(
                first, training.job, training.result[0], training.result[1], now_ns
            )
        except (StreamerError, ModelError) as error:
            decision = first.decision(
                "failed", f"Training failed, and serving goes on as it was: {error}."
            )
        self._training, others = None, training.tasks[1:]
        self._queue = [task for task in self._queue if task not in others]
        verdict = replace(decision.verdict, seconds=round(time.monotonic() - training.started, 2))
        decision = Decision(verdict, decision.model, [task.request for task in others])
        self._decide([(first, decision)], now_ns, training.job)

    def _judged(
        self, task: Task, job: Adaptation, judgement: Judgement, adapter: str | None, now_ns: int
    ) -> Decision:
        record, base = task.partition.record(task.symbol), task.partition.engine.base
        if job.dry_run or judgement.outcome not in ("swapped", "reverted"):
            return task.decision(**asdict(judgement))
        reason = restraint(record, self._store.policy(), now_ns, task.request.trigger == "operator")
        if reason or (job.base, job.serving) != (base.id, record.models[-1].model):
            if adapter:
                task.partition.discard(adapter)
            return task.decision(
                "skipped", reason or "Its model changed while the candidate was being trained."
            )
        return task.decision(
            model=swaps.usable(self._store, base, adapter or base.id), **asdict(judgement)
        )

    def _decide(
        self, answers: list[tuple[Task, Decision]], now_ns: int, job: Adaptation | None = None
    ) -> None:
        if not answers:
            return
        answered = {task for task, _ in answers}
        self._queue = [task for task in self._queue if task not in answered]
        for task, decision in answers:
            if not task.request.dry_run:
                self._plan(task, decision, job, now_ns)
        partition, decisions = answers[0][0].partition, [decision for _, decision in answers]
        self._report(swaps.carry_out(partition, decisions, now_ns))

    def _plan(self, task: Task, decision: Decision, job: Adaptation | None, now_ns: int) -> None:
        """Note the attempt, and put off whatever asked for it, so that it does not ask again at once."""
        partition, symbol, trigger, outcome = (
            task.partition,
            task.symbol,
            task.request.trigger,
            decision.verdict.outcome,
        )
        if outcome == "rolled_back":
            partition.update(
                symbol,
                held_until_ns=now_ns + int(self._settings.rollback_hold_hours * 60 * MINUTE_NS),
            )
        elif trigger == "operator" and decision.model is not None:
            partition.update(symbol, held_until_ns=0)
        if job and outcome != "failed":
            partition.update(symbol, attempted_seq=job.reach.seqs.stop)
        if trigger == "drift":
            partition.update(
                symbol,
                drifted_ns=now_ns,
                regime_seq=job.reach.seqs.start if job else 0,
                retry_seq=int(bool(job)),
            )
            partition.engine.slots["block_counts"][
                partition.engine.slots.number[symbol], scoreboard.SKILL
            ] = 0
        record = partition.record(symbol)
        if record.retry_seq and (job or trigger in ("first", "follow_up")):
            events = (
                job.reach.seqs.stop if job else partition.next_seq(symbol)
            ) - record.regime_seq
            partition.update(
                symbol, retry_seq=record.regime_seq + 2 * events if 2 * events <= MAX_EVENTS else 0
            )

    def _close(self, requests: list[Request]) -> None:
        waiting, names = (
            {task.request.id for task in self._queue},
            {request.id for request in requests},
        )
        self._taken = {key: taken for key, taken in self._taken.items() if key[0] in names}
        for request in requests:
            if request.id not in waiting:
                abandoned = (
                    min(self._requests.age(request), time.monotonic() - self._since)
                    > _ABANDONED_SECONDS
                )
                if abandoned or self._requests.is_answered(request):
                    self._requests.close(request)


def _has_drained(training: Training) -> bool:
    """Serving waits for the commit of a swap. So the events that have piled up go first, in one that it does not."""
    partition, now = training.tasks[0].partition, time.monotonic()
    if partition.is_writing():
        training.draining_until = training.draining_until or now + _DRAIN_SECONDS
        return now > training.draining_until
    if training.draining_until is None and partition.buffer.events > _FEW_EVENTS:
        training.draining_until = now + _DRAIN_SECONDS
        partition.commit()
        return False
    return True


def _urgency(task: Task) -> tuple[bool, int, str]:
    return (
        task.request.trigger != "operator",
        task.partition.record(task.symbol).models[-1].since_ns,
        task.symbol,
    )
