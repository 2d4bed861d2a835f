"""The trainer process itself: it does the jobs that come down its pipe, and ends with its parent."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def main(pipe: int, parent: int, in_background: int) -> None:
    if sys.platform == "linux":  # elsewhere it ends when it next uses the pipe
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    if in_background:
        os.nice(10)
    connection = Connection(pipe)
    with suppress(EOFError, ConnectionError):
        while True:
            job = connection.recv()
            try:
                connection.send(
                    ("done", job.run(lambda *done: connection.send(("progress", done))))
                )
            except Exception as error:
                connection.send(("failed", str(error).partition("\n")[0] or type(error).__name__))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
