"""The open requests, split into one task for each symbol that this process serves."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from streamer import clock
from streamer.daemon.partition import Partition
from streamer.store.requests import Outcome, Request, Requests, Verdict

_ABANDONED_SECONDS = 24 * 3600  # a request whose symbols nobody serves is closed after this long


@dataclass(eq=False)
class Task:
    """What one request asks of one symbol."""

    request: Request
    symbol: str
    partition: Partition

    def verdict(self, outcome: Outcome, reason: str, **figures: Any) -> Verdict:
        return Verdict(
            request=self.request.id,
            symbol=self.symbol,
            trigger=self.request.trigger,
            dry_run=self.request.dry_run,
            outcome=outcome,
            reason=reason,
            **figures,
        )


class TaskQueue:
    """The tasks that wait or are being worked on, each until its verdict is committed."""

    def __init__(self, requests: Requests) -> None:
        self.tasks: list[Task] = []
        self._requests = requests
        self._taken: dict[tuple[str, Partition], set[str]] = {}  # symbols, by request
        self._started = clock.monotonic()

    def symbols(self) -> set[str]:
        return {task.symbol for task in self.tasks}

    def take(self, request: Request, partition: Partition) -> list[Task]:
        """Queue the request's unanswered symbols that live on the partition, each once."""
        taken = self._taken.setdefault((request.id, partition), set())
        bookless = set(partition.header().waiting) if request.action == "forget" else ()
        new = {
            symbol
            for symbol in request.symbols
            if symbol not in taken and (symbol in partition.served or symbol in bookless)
        }
        if not new:
            return []
        unanswered = self._requests.unanswered(request)
        tasks = [Task(request, symbol, partition) for symbol in unanswered if symbol in new]
        taken |= new
        self.tasks = [*self.tasks, *tasks]
        return tasks

    def remove(self, tasks: Iterable[Task]) -> None:
        done = set(tasks)
        self.tasks = [task for task in self.tasks if task not in done]

    def keep_only(self, partitions: Collection[Partition]) -> None:
        """Drop the tasks of partitions that were lost. Their next owners answer."""
        self.tasks = [task for task in self.tasks if task.partition in partitions]
        self._taken = {key: taken for key, taken in self._taken.items() if key[1] in partitions}

    def most_urgent(self, but: Collection[str]) -> list[Task]:
        """The next task, and all that ask the same of its symbol.

        The operator's requests go first, and among equals the symbol with the stalest model.
        """
        first = min(
            (task for task in self.tasks if task.symbol not in but), key=_rank, default=None
        )
        if first is None:
            return []
        alike = (task for task in self.tasks if task.symbol == first.symbol and task is not first)
        return [first, *(task for task in alike if task.request.order == first.request.order)]

    def close_answered(self, requests: Sequence[Request]) -> None:
        """Close those of the open requests that have all their verdicts, or that nobody takes."""
        waiting = {task.request.id for task in self.tasks}
        open_ids = {request.id for request in requests}
        self._taken = {key: taken for key, taken in self._taken.items() if key[0] in open_ids}
        for request in requests:
            if request.id not in waiting:
                age = min(self._requests.age(request), clock.monotonic() - self._started)
                if age > _ABANDONED_SECONDS or self._requests.is_answered(request):
                    self._requests.close(request)


def _rank(task: Task) -> tuple[bool, int, str]:
    record = task.partition.record(task.symbol)
    since_ns = record.models[-1].since_ns if record else 0
    return task.request.trigger != "operator", since_ns, task.symbol
