"""The trainer process itself. It does the jobs from its pipe."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import psutil  # type: ignore[import-untyped]

from streamer import logs
from streamer.priority import give_way

OVER_MEMORY_LIMIT = 75  # the exit code of a trainer that has ended itself for that reason
_MEMORY_CHECK_SECONDS = 0.02


def main(connection: Connection, in_background: int) -> None:
    logs.configure()
    if in_background:
        os.nice(10)
        give_way()
    from streamer.adapt.jobs import Adaptation  # slow, and not needed to read the exit code

    def progress(done: int, total: int) -> None:
        connection.send(("progress", (done, total)))

    while True:
        job, memory_gb = connection.recv()
        try:
            # A base is trained before serving begins, and may take what it needs.
            with _memory_limit(memory_gb if isinstance(job, Adaptation) else math.inf):
                result = job.run(progress)
            connection.send(("done", result))
        except Exception as error:
            connection.send(("failed", str(error).partition("\n")[0] or type(error).__name__))


@contextmanager
def _memory_limit(gigabytes: float) -> Iterator[None]:
    """End this process if it holds more, since Kubernetes would kill the daemon along with it.

    The system's own limits count what is reserved, and Arrow reserves a gigabyte in advance.
    """
    has_ended = threading.Event()

    def watch() -> None:
        process = psutil.Process()
        while not has_ended.wait(_MEMORY_CHECK_SECONDS):
            if process.memory_info().rss > gigabytes * 1e9:
                os._exit(OVER_MEMORY_LIMIT)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
