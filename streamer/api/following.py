"""Keeps a `Forecaster` up to date with the models in a daemon's store.

Reading a store takes milliseconds of Python, during which a thread would keep the interpreter's
lock from the strategy. So another process reads, and a thread here only takes in what has changed.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Collection
from pathlib import Path

from streamer.api.model_reader import Changes, Followed, ModelReader, read_learnt
from streamer.errors import StreamerError
from streamer.processes import spawn
from streamer.store.locations import is_remote
from streamer.store.store import Store, naming_the_store

_READER = "streamer.api.model_reader"
_RESTART_SECONDS = 1.0


class Follower:
    """Reads the store once when it is made, and again and again after `start`."""

    def __init__(self, location: str | os.PathLike[str], symbols: Collection[str] | None) -> None:
        if isinstance(symbols, str):
            raise TypeError(f"symbols must be a list of names, such as [{symbols!r}]")
        # The reader may have to be started again after the program has changed its directory.
        location = os.fspath(location if is_remote(location) else Path(location).absolute())
        with naming_the_store(location):
            store = Store.existing(location)
            self.followed = Followed.of(store, location, symbols)
            self.learnt = read_learnt(store, self.followed)
        self.read_at = time.monotonic()
        self.error: str | None = None
        self._stopping = threading.Event()

    def start(self, take: Callable[[Changes], None], poll_seconds: float) -> None:
        """Give `take` the adapters now, and all later changes from a thread.

        `take` is a method, whose object the thread does not keep alive.
        """
        if not poll_seconds > 0:
            raise ValueError(f"poll_seconds must be above 0, not {poll_seconds}")
        self._take = weakref.WeakMethod(take)
        self._poll_seconds = poll_seconds
        self._hand_over(ModelReader(self.followed).read())
        self._child = spawn(_READER)
        threading.Thread(target=self._run, name="lob-streamer follower", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        self._child.process.kill()

    def _run(self) -> None:
        while True:
            try:
                self._listen()
            except Exception as error:  # whatever it is, the last good models go on serving
                if not self._stopping.is_set():
                    self.error = str(error) or type(error).__name__
            self._child.stop()
            if self._stopping.wait(_RESTART_SECONDS):
                return

    def _listen(self) -> None:
        if self._child.connection.closed:
            self._child = spawn(_READER)
        connection = self._child.connection
        try:
            connection.send((self.followed, self._poll_seconds))
            while not self._stopping.is_set():
                changes = connection.recv()
                self._hand_over(changes)
                self.followed.note(changes)
        except (EOFError, OSError):
            raise StreamerError(f"the store's reader {self._child.ending()}") from None

    def _hand_over(self, changes: Changes) -> None:
        if take := self._take():
            take(changes)
        self.error = changes.error
        if changes.error is None:
            self.read_at = changes.read_at
