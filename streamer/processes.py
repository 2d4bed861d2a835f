"""How this process is stopped, and the children that work for it and end when it does."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Stop:
    """Tells whether SIGTERM or Ctrl-C has come.

    A second signal ends the process at once, which loses nothing either.
    """

    def __init__(self) -> None:
        self._asked = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._ask)

    def __call__(self) -> bool:
        return self._asked

    def _ask(self, number: int, _: object) -> None:
        self._asked = True
        signal.signal(number, signal.SIG_DFL)


class Child(NamedTuple):
    """A process that `spawn` started, and our end of its pipe."""

    process: "subprocess.Popen[bytes]"
    connection: Connection

    def ending(self) -> str:
        """Wait for a child that has hung up, and say how it ended."""
        code = self.process.wait()
        if code < 0:
            return f"was killed by {signal.Signals(-code).name}"
        return f"ended with code {code}"

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def spawn(module: str, *arguments: int) -> Child:
    """Call the module's `main(connection, *arguments)` in another process.

    It gets a new interpreter, because a fork would share Kafka's sockets and `multiprocessing`
    would run the user's script again. Its own process group keeps Ctrl-C from reaching it.
    """
    same_imports = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    ours, theirs = Pipe()
    with theirs:
        numbers = map(str, (theirs.fileno(), os.getpid(), *arguments))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, module, *numbers],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | _ONE_THREAD | same_imports,
            process_group=0,
        )
    return Child(process, ours)


def _run(module: str, pipe: int, parent: int, *arguments: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the parent has hung up
        import_module(module).main(Connection(pipe), *arguments)


def _end_with(parent: int) -> None:
    """End this process once its parent is gone, since a killed parent cannot stop it.

    Linux's PR_SET_PDEATHSIG will not do: it fires when the thread that started the child ends.
    """
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    _run(sys.argv[1], *map(int, sys.argv[2:]))
