"""How processes on S3 do without a file lock, and how they hear of each other's changes.

Each process keeps a blob in `processes/` while it runs. One that may not run beside another puts a
question next to the other's blob. A live process answers by deleting the question, so the blob of
one that stays silent was left by a kill. An idle process therefore needs to write nothing. This
only turns a mistake into a clear refusal: it is the commits that keep the data safe.

Whoever changes the policy or the requests, or moves a symbol, also rewrites the blob `changed`.
Reading that is the only request that an idle process makes.
"""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import structlog

from streamer import clock
from streamer.errors import StreamerError
from streamer.store.blobs import DRAFT_SUFFIX, Blobs, Unavailable, get_if_any

log = structlog.get_logger(__name__)
POLL_SECONDS = 2.0
# Symbols often move one after another, and each waits for the one before to be heard of. So for a
# while after a change, a process polls more often.
_ALERT_SECONDS = 10.0
_ALERT_POLL_SHARE = 0.125
ANSWER_SECONDS = 10.0
_REREAD_SECONDS = 600.0  # in case a process died between a change and its announcement
_CHANGED = "changed"
_PROCESSES = "processes/"
_QUESTION = ".asked"


class Presence:
    """This process's entry among those on the store, and the thread that polls for changes."""

    def __init__(self, blobs: Blobs, alone: bool) -> None:
        self._blobs = blobs
        self._alone = alone
        self._name = f"{_PROCESSES}{'alone' if alone else 'replica'}-{secrets.token_hex(8)}"
        self._closed = threading.Event()
        self._failure = ""  # why the latest poll failed, if it did

    def __enter__(self) -> Self:
        self._blobs.put(self._name, b"running")
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if not self._failure:  # or else the stop would wait for a timeout
            with suppress(Unavailable):
                self._blobs.delete(self._name)
                self._blobs.delete(self._name + _QUESTION)  # one that came since the last poll

    def start(self, on_change: Callable[[], None], on_poll: Callable[[], None]) -> None:
        """Begin to poll, and refuse the start if this process may not run beside another."""
        on_change()
        threading.Thread(target=self._poll, args=(on_change, on_poll), daemon=True).start()
        rivals = {
            name
            for name in self._blobs.list(_PROCESSES)
            if name != self._name and not name.endswith(_QUESTION)
            if self._alone or name.startswith(f"{_PROCESSES}alone")
        }
        if rivals:
            self._question(rivals)

    def _question(self, rivals: set[str]) -> None:
        log.info("asking whether another process still uses the store")
        for name in rivals:
            self._blobs.put(name + _QUESTION, b"running?")
        announce_change(self._blobs)
        deadline = clock.monotonic() + ANSWER_SECONDS
        while clock.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 2)
            names = self._blobs.list(_PROCESSES)
            if any(name in names and name + _QUESTION not in names for name in rivals):
                raise in_use(self._blobs.where("").rstrip("/"))
        for name in rivals:
            self._blobs.delete(name)
            self._blobs.delete(name + _QUESTION)

    def _poll(self, on_change: Callable[[], None], on_poll: Callable[[], None]) -> None:
        seen = None
        reread_at = 0.0
        alert_until = 0.0
        while not self._closed.is_set():
            try:
                announced = get_if_any(self._blobs, _CHANGED)
                if announced != seen and reread_at:  # what the first poll finds is no news
                    alert_until = clock.monotonic() + _ALERT_SECONDS
                if announced != seen or clock.monotonic() > reread_at:
                    self._blobs.delete(self._name + _QUESTION)
                    on_change()
                    seen = announced
                    reread_at = clock.monotonic() + _REREAD_SECONDS
                on_poll()
                self._failure = ""
            except Exception as error:  # without this thread, no request would be heard of again
                failure = getattr(error, "strerror", None) or str(error) or type(error).__name__
                if failure != self._failure:
                    log.warning("the policy and the requests cannot be read", cause=failure)
                self._failure = failure
            share = _ALERT_POLL_SHARE if clock.monotonic() < alert_until else 1
            self._closed.wait(share * POLL_SECONDS)


def announce_change(blobs: Blobs) -> None:
    """Tell all processes on the store to read the policy, placements and requests again."""
    blobs.delete(_CHANGED)
    blobs.put(_CHANGED, secrets.token_hex(8).encode())


def check_conditional_writes(blobs: Blobs) -> None:
    """Refuse a server that lets a second write replace the first: it could fence nobody."""
    name = f".{secrets.token_hex(8)}{DRAFT_SUFFIX}"
    blobs.put(name, b"first")
    replaced = blobs.put(name, b"second")
    blobs.delete(name)
    if replaced:
        raise StreamerError(
            f"the server of {blobs.where('').rstrip('/')} ignores If-None-Match on writes, so two "
            "replicas could overwrite each other's commits; use one that has conditional writes"
        )


def in_use(location: str) -> StreamerError:
    """Give the error for a store that another process holds."""
    return StreamerError(
        f"the store {location} is in use; only replicas on Kafka can share a store, and a replay, "
        "a repair or a run on an exchange needs it to itself"
    )
