"""A trainer process, as the daemon sees it. Nothing waits for it unless it asks to."""

import math
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from streamer import clock
from streamer.adapt.worker import OVER_MEMORY_LIMIT
from streamer.errors import StreamerError
from streamer.processes import Child, spawn

_IDLE_SECONDS = 300.0  # then it is stopped, and its memory is free until the next job


class Trainer:
    """Runs one job at a time in a process of its own, which it starts when needed."""

    def __init__(self, in_background: bool, memory_gb: float = math.inf) -> None:
        """A trainer `in_background` runs at low priority, beside live serving.

        An adaptation is stopped if the process holds more than `memory_gb`.
        """
        self.progress: Callable[[int, int], None] = lambda done, total: None
        self._in_background = in_background
        self._memory_gb = memory_gb
        self._worker: Child | None = None
        self._start_error: OSError | None = None
        self._started_at: float | None = None  # of the job in hand
        self._deadline_seconds = 0.0
        self._idle_since = 0.0

    @property
    def connection(self) -> Connection | None:
        """Becomes readable when `result` has news, so that a caller can wait for many trainers."""
        return self._worker.connection if self._worker else None

    def warm_up(self) -> None:
        """Start the process ahead of its first job, since its imports take a second."""
        self._start_error = None
        if self._worker is None or self._worker.process.poll() is not None:
            self.close()
            self._idle_since = clock.monotonic()
            try:
                self._worker = spawn("streamer.adapt.worker", int(self._in_background))
            except OSError as error:
                self._start_error = error

    def start(self, job: object, deadline_seconds: float) -> None:
        """Hand over a job. If that fails, `result` says why."""
        self.warm_up()
        self._started_at = clock.monotonic()
        self._deadline_seconds = deadline_seconds
        try:
            if self._worker:
                self._worker.connection.send((job, self._memory_gb))
        except OSError as error:
            self._start_error = error

    def result(self, patience: float) -> Any:
        """What the job returned, or None if it is still at work after `patience` seconds.

        StreamerError if it could not start, failed, died, or passed its deadline or memory limit.
        """
        assert self._started_at is not None
        if self._start_error or self._worker is None:
            self.close()
            cause = self._start_error and self._start_error.strerror
            raise StreamerError(f"the trainer could not be started ({cause})")
        try:
            if self._worker.connection.poll(patience):
                return self._receive(*self._worker.connection.recv())
        except (EOFError, OSError):
            ending = self._worker.ending()
            if self._worker.process.returncode == OVER_MEMORY_LIMIT:
                limit = f"{self._memory_gb:g} GB of memory"
                ending = f"was stopped at the {limit} that the setting trainer_gb allows"
            self.close()
            raise StreamerError(f"the trainer {ending}") from None
        if clock.monotonic() > self._started_at + self._deadline_seconds:
            self.close()
            seconds = self._deadline_seconds
            raise StreamerError(f"the trainer was stopped at its deadline of {seconds:g} seconds")
        return None

    def rest(self) -> None:
        """Stop the process if it has long had nothing to do."""
        if self._started_at is None and clock.monotonic() > self._idle_since + _IDLE_SECONDS:
            self.close()

    def close(self) -> None:
        """End the process, with any job in hand. The next job starts another."""
        if self._worker:
            self._worker.stop()
        self._worker = None
        self._started_at = None

    def _receive(self, kind: str, content: Any) -> Any:
        if kind == "progress":
            self.progress(*content)
            return None
        self._started_at = None
        self._idle_since = clock.monotonic()
        if kind == "failed":
            raise StreamerError(content)
        return content
