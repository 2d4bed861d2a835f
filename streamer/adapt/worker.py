"""The trainer process itself. It does the jobs from its pipe, and ends with its parent."""

import importlib
import os
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from streamer import logs


def main(pipe: int, parent: int, in_background: int) -> None:
    logs.configure()
    if in_background:
        os.nice(10)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    importlib.import_module("streamer.adapt.jobs")  # before the first job, which may come late
    connection = Connection(pipe)

    def progress(done: int, total: int) -> None:
        connection.send(("progress", (done, total)))

    with suppress(EOFError, ConnectionError):
        while True:
            job = connection.recv()
            try:
                connection.send(("done", job.run(progress)))
            except Exception as error:
                connection.send(("failed", str(error).partition("\n")[0] or type(error).__name__))


def _end_with(parent: int) -> None:
    """A killed daemon cannot stop its trainer. Linux's signal for that follows a thread's death."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
