"""Makes this process's own requests, and answers all requests that concern its symbols."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from multiprocessing.connection import wait

from streamer import clock
from streamer.adapt import answers, triggers
from streamer.adapt.jobs import Adaptation
from streamer.adapt.queue import Task, TaskQueue
from streamer.adapt.trainer import Trainer
from streamer.daemon.daemon import Daemon
from streamer.daemon.decisions import Answer
from streamer.daemon.partition import Partition
from streamer.errors import StreamerError
from streamer.schedule import NEVER
from streamer.store.requests import Request

_REVIEW_SECONDS = 1.0
_LONG_QUEUE = 8  # beside live serving, a shorter queue is not worth a second trainer's memory


@dataclass
class _Training:
    tasks: list[Task]  # all ask the same of one symbol
    job: Adaptation
    started: float


class Automation:
    """Turns the schedule and the live scores into requests, and requests into committed verdicts.

    It runs on the daemon's background thread. An unpaced replay calls it between batches instead.
    """

    def __init__(self, daemon: Daemon, trainers: Sequence[Trainer]) -> None:
        self._daemon = daemon
        self._settings = daemon.settings
        self._requests = daemon.store.requests
        self._trainers = trainers
        self._queue = TaskQueue(self._requests)
        self._trainings: dict[Trainer, _Training] = {}
        self._firing_after = lru_cache(1024)(daemon.schedule.after)  # slow, and asked often
        self._reviews = clock.Periodic(_REVIEW_SECONDS)

    def queued_symbols(self) -> int:
        return len(self._queue.symbols())

    def work(self) -> None:
        """Answer what can be answered now, and once a second see whether anything is due."""
        self.answer()
        if self._reviews.elapsed() and self._daemon.now_ns():
            for partition in self._settled():
                if not self.fire_schedule(partition):
                    self.ask_early(partition)

    def due_ns(self, partition: Partition) -> int:
        """When the schedule next fires for the partition."""
        fired_ns = partition.fired_ns
        if not self._settings.adapt or fired_ns is None:
            return NEVER
        return self._firing_after(fired_ns)

    def fire_schedule(self, partition: Partition) -> bool:
        """Ask for the scheduled adaptation if it is due, and tell whether it was.

        If the clock has gone back, as in a backfill, the next firing is counted from the new time.
        """
        daemon = self._daemon
        now_ns = daemon.now_ns()
        due_ns = self.due_ns(partition)
        fires = now_ns >= due_ns
        if fires and not daemon.policy.paused:
            tasks = self._queue.tasks
            busy = {task.symbol for task in tasks if _trains_in_earnest(task.request)}
            hours = self._settings.dormant_hours
            request = triggers.scheduled(partition.name, partition.view(), due_ns, busy, hours)
            self._submit(partition, [request] if request else [])
        if fires or partition.fired_ns is None or now_ns < partition.fired_ns:
            daemon.decide(partition, partial(partition.note_schedule, now_ns), commit=False)
        return fires

    def ask_early(self, partition: Partition) -> bool:
        """Ask for what the partition's live scores call for, and tell whether there was any."""
        if not self._settings.adapt:
            return False
        daemon = self._daemon
        cooldown = self._settings.cooldown_minutes
        busy = self._queue.symbols()
        requests = triggers.early(partition.view(), daemon.policy, busy, daemon.now_ns(), cooldown)
        self._submit(partition, requests)
        return bool(requests)

    def answer(self, patience: float = 0.0) -> None:
        """Take up new requests, and collect and start trainings.

        A caller with `patience` waits so many seconds for a training to end. It is not serving
        meanwhile, so all trainers may work, where live serving would spare the memory of some.
        """
        partitions = self._settled()
        self._queue.keep_only(partitions)
        requests = sorted(self._requests.open(), key=lambda each: (each.due_ns, each.made_ns))
        for request in requests:
            for partition in partitions:
                self._take(request, partition)
        self._start_trainings(use_all=patience > 0)
        if connections := [each.connection for each in self._trainings if each.connection]:
            wait(connections, patience)
        for trainer, training in list(self._trainings.items()):
            if training.tasks[0].partition in partitions:
                self._collect(trainer, training)
            else:
                trainer.close()
                del self._trainings[trainer]
        for trainer in self._trainers:
            trainer.rest()
        self._queue.close_answered(requests)

    def _settled(self) -> list[Partition]:
        """The partitions whose models may change: not those that repeat a dead owner's events."""
        partitions = list(self._daemon.partitions.values())
        return [partition for partition in partitions if not partition.is_repeating]

    def _submit(self, partition: Partition, requests: Sequence[Request]) -> None:
        """Store requests, after the events that led to them, so that a restart finds both."""
        if requests:
            self._commit(partition)
        for request in requests:
            self._requests.submit(request)

    def _commit(self, partition: Partition) -> None:
        if partition.committer.rows:
            self._daemon.decide(partition, lambda: None, commit=True)

    def _take(self, request: Request, partition: Partition) -> None:
        tasks = self._queue.take(request, partition)
        if tasks and request.action == "adapt":
            self._commit(partition)  # trainers read the journal
        found = {task: answer for task in tasks if (answer := answers.at_once(self._daemon, task))}
        self._decide(list(found), list(found.values()))

    def _start_trainings(self, use_all: bool) -> None:
        is_long = use_all or len(self._queue.tasks) > _LONG_QUEUE
        for trainer in self._trainers if is_long else self._trainers[:1]:
            while trainer not in self._trainings:
                in_training = {each.tasks[0].symbol for each in self._trainings.values()}
                if not (tasks := self._queue.most_urgent(but=in_training)):
                    return
                self._start(trainer, tasks)

    def _start(self, trainer: Trainer, tasks: list[Task]) -> None:
        first = tasks[0]
        record = first.partition.record(first.symbol)
        if answer := answers.at_once(self._daemon, first):
            self._decide([first], [answer])
        elif record:
            others = [task for task in tasks[1:] if not answers.at_once(self._daemon, task)]
            tasks = [first, *others]
            for task in tasks:
                self._requests.mark_running(task.request)
            job = answers.job_for(self._daemon, first, record)
            trainer.start(job, self._settings.deadline_seconds)
            self._trainings[trainer] = _Training(tasks, job, clock.monotonic())

    def _collect(self, trainer: Trainer, training: _Training) -> None:
        try:
            if (result := trainer.result(0)) is None:
                return
        except StreamerError as error:
            result = error
        del self._trainings[trainer]
        seconds = clock.monotonic() - training.started
        # The trainer goes on to another symbol while this one's verdict is committed.
        in_training = {each.tasks[0].symbol for each in (training, *self._trainings.values())}
        if tasks := self._queue.most_urgent(but=in_training):
            self._start(trainer, tasks)
        answer = answers.after_training(self._daemon, training.tasks, training.job, result, seconds)
        self._decide(training.tasks, [answer])

    def _decide(self, tasks: Sequence[Task], answered: Sequence[Answer]) -> None:
        if tasks:
            partition = tasks[0].partition
            self._daemon.decide(partition, partial(partition.answer, answered), commit=True)
            self._queue.remove(tasks)


def _trains_in_earnest(request: Request) -> bool:
    return request.action == "adapt" and not request.dry_run
