"""The trainer process, as the daemon sees it. The serving loop never waits for it unless it asks to."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from types import TracebackType
from typing import Any, Self

from streamer.errors import StreamerError

_IDLE_SECONDS = 300.0  # then it is stopped, and its memory is free until the next job
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Trainer:
    def __init__(self, in_background: bool) -> None:
        self._in_background = in_background
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._deadline: tuple[float, float] | None = (
            None  # of the job in hand: when, and after how many seconds
        )
        self._idle_since = 0.0
        self.progress: Callable[[int, int], None] = lambda done, total: None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.stop()

    def start(self, job: object, seconds: float) -> None:
        if self._running is None or self._running[0].poll() is not None:
            self.stop()
            self._running = self._spawn()
        self._deadline = time.monotonic() + seconds, seconds
        self._running[1].send(job)

    def result(self, patience: float) -> Any:
        """What the job returned, or None while it is at work. StreamerError if it failed, died or ran too long."""
        assert self._running and self._deadline
        (process, connection), (deadline, seconds) = self._running, self._deadline
        try:
            if connection.poll(patience):
                return self._receive(*connection.recv())
        except (EOFError, OSError):
            code = process.wait()
            self.stop()
            ending = (
                f"was killed by {signal.Signals(-code).name}"
                if code < 0
                else f"ended with code {code}"
            )
            raise StreamerError(f"the trainer {ending}") from None
        if time.monotonic() > deadline:
            self.stop()
            raise StreamerError(f"the trainer was stopped at its deadline of {seconds:g} seconds")
        return None

    def rest(self) -> None:
        if (
            self._running
            and not self._deadline
            and time.monotonic() > self._idle_since + _IDLE_SECONDS
        ):
            self.stop()

    def stop(self) -> None:
        if self._running:
            process, connection = self._running
            process.kill()
            process.wait()
            connection.close()
        self._running = self._deadline = None

    def _receive(self, kind: str, content: Any) -> Any:
        if kind == "progress":
            self.progress(*content)
            return None
        self._deadline, self._idle_since = None, time.monotonic()
        if kind == "failed":
            raise StreamerError(content)
        return content

    def _spawn(self) -> tuple[subprocess.Popen[bytes], Connection]:
        """A new interpreter, as a fork would share Kafka's sockets. Its own group keeps Ctrl-C from reaching it."""
        ours, theirs = Pipe()
        with theirs:
            arguments = map(str, (theirs.fileno(), os.getpid(), int(self._in_background)))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "streamer.adapt.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD,
                process_group=0,
            )
        return process, ours
