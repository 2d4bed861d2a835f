"""Keeps up with the models in a daemon's store, from a thread of its own."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from adapters.errors import ModelError
from adapters.model import Model
from replay.market.sequencer import Sampling
from streamer.daemon.snapshots import StoredRecords, newest_states
from streamer.engine import Prepared, States
from streamer.errors import StreamerError
from streamer.store.locations import open_blobs
from streamer.store.marker import read_marker
from streamer.store.policy import Policy
from streamer.store.store import Store, naming_the_store

_ENDING_SECONDS = 1.0  # a thread that takes longer is waiting for the store, which is harmless
# Each follower's thread, with what stops it.
_threads: weakref.WeakKeyDictionary[threading.Thread, threading.Event] = weakref.WeakKeyDictionary()


class Models(NamedTuple):
    """What a store serves at one moment. It is replaced whole, so it needs no lock."""

    policy: Policy
    base: Model
    adapters: Mapping[str, Prepared]  # by symbol


class Follower:
    """Reads and prepares models, so that the thread which forecasts only has to take them.

    After `models` is replaced, `changes` gets each symbol whose model changed, or None for all.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        symbols: Collection[str] | None,
        check_base: Callable[[Model], None],
    ) -> None:
        if isinstance(symbols, str):
            raise TypeError(f"symbols must be a list of names, such as [{symbols!r}]")
        self.changes: set[str | None] = set()
        self.error: str | None = None
        self._location = os.fspath(location)
        self._symbols = None if symbols is None else frozenset(symbols)
        self._check_base = check_base
        self._stopping = threading.Event()
        self._blobs = open_blobs(self._location)
        with naming_the_store(self._location):
            self._open()
            self.read_at = time.monotonic()
            self.models = self._read(None)
            self.blends = self._read_blends()

    def start(self, poll_seconds: float) -> None:
        if not poll_seconds > 0:
            raise ValueError(f"poll_seconds must be above 0, not {poll_seconds}")
        name = "lob-streamer follower"
        thread = threading.Thread(target=self._run, args=(poll_seconds,), name=name, daemon=True)
        thread.start()
        _threads[thread] = self._stopping

    def stop(self) -> None:
        self._stopping.set()

    def _run(self, poll_seconds: float) -> None:
        while not self._stopping.wait(poll_seconds):
            try:
                with naming_the_store(self._location):
                    self._refresh()
            except Exception as error:  # whatever it is, the last good models go on serving
                self.error = str(error) or type(error).__name__

    def _open(self) -> None:
        self._store = Store.existing(self._location)
        self._marker = read_marker(self._blobs, self._location)
        self._records = StoredRecords(self._store)

    def _refresh(self) -> None:
        started = time.monotonic()
        # A store that was made anew, or migrated, has nothing in common with what is cached.
        if read_marker(self._blobs, self._location) != self._marker:
            self._open()
        old = self.models
        new = self._read(old)
        self.models = new
        if new.base is not old.base or new.policy.markets != old.policy.markets:
            self.changes.add(None)
        else:
            self.changes.update([name for name, _ in old.adapters.items() ^ new.adapters.items()])
        if self.error is None:
            self.read_at = started

    def _read(self, old: Models | None) -> Models:
        """The store's models now. A symbol whose new adapter is unusable keeps what it had."""
        policy = self._store.policy()
        if old and _events_of(policy) != _events_of(old.policy):
            raise StreamerError("the store now has another sample or pause_minutes; follow it anew")
        if old is not None and old.base.id == policy.bases[-1]:
            base = old.base
            known = old.adapters
        else:
            base = self._store.load(policy.bases[-1])
            self._check_base(base)
            known = {}
        adapters = {}
        error = None
        for symbol, record in self._records.read().items():
            model_id = record.model
            if not self._is_wanted(symbol) or model_id in policy.bases:
                continue
            prepared = known.get(symbol)
            if prepared is None or prepared.id != model_id:
                try:
                    prepared = self._prepare(base, model_id)
                except (ModelError, StreamerError) as cause:
                    error = f"{symbol}: {cause}"
            if prepared is not None:
                adapters[symbol] = prepared
        self.error = error
        return Models(policy, base, adapters)

    def _read_blends(self) -> dict[str, States]:
        """Each symbol's state with nothing but its blend, which sizes its expected moves.

        Learning one anew takes hours. It is all of a symbol's state that outlasts a run and shapes
        its forecasts, apart from what is known of its feed of trades, which may not be the user's.
        """
        blends = {}
        for symbols in newest_states(self._store):
            only_blend = replace(symbols.states, tables={"blend": symbols.states["blend"]})
            for symbol in filter(self._is_wanted, only_blend.symbols):
                blends[symbol] = only_blend.select([symbol])
        return blends

    def _is_wanted(self, symbol: str) -> bool:
        return self._symbols is None or symbol in self._symbols

    def _prepare(self, base: Model, model_id: str) -> Prepared | None:
        """None for an adapter of an earlier base, which its partition has yet to retire."""
        adapter = self._store.load(model_id)
        return Prepared.of(base, adapter) if adapter.card.base == base.id else None


@atexit.register
def _end_threads() -> None:
    """At its exit Python would cut them off, and inside a C++ library that aborts the process."""
    for thread, stopping in list(_threads.items()):
        stopping.set()
        thread.join(_ENDING_SECONDS)


def _events_of(policy: Policy) -> tuple[Sampling, float]:
    """The settings that decide what an event is, which a running engine cannot change."""
    return Sampling.parse(policy.sample), policy.pause_minutes
