"""Finds out what has changed among the models that a store serves.

`main` is the process that does so again and again for a `Follower`.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import NamedTuple, Self

from adapters.errors import ModelError
from adapters.model import Model
from replay.market.sequencer import Sampling
from streamer.api.models import check_servable
from streamer.engine import Prepared, States
from streamer.errors import StreamerError
from streamer.store.locations import open_blobs
from streamer.store.marker import read_marker
from streamer.store.policy import Policy
from streamer.store.snapshots import Snapshots, StoredRecords, newest_states
from streamer.store.store import Store, naming_the_store

LEARNT = ("blend", "calls", "variances", "conditions", "signal_names", "signals", "stacks")


class Changes(NamedTuple):
    """The result of one reading of the store. What has not changed is left out."""

    read_at: float  # by the monotonic clock, which all processes share
    error: str | None = None
    policy: Policy | None = None
    base: Model | None = None
    adapters: Mapping[str, Prepared | None] = {}  # by symbol; None where the base serves again
    learnt: Mapping[str, States] = {}  # by symbol, with a new base


@dataclass
class Followed:
    """What is followed, and which of its models the follower already has."""

    location: str
    symbols: frozenset[str] | None  # None for all
    policy: Policy
    base: Model
    adapter_ids: dict[str, str] = field(default_factory=dict)  # by symbol

    @classmethod
    def of(cls, store: Store, location: str, symbols: Collection[str] | None) -> Self:
        """The store's policy and base as they are now, and no adapters yet."""
        base = store.load(served_base(store))
        check_servable(base)
        return cls(location, None if symbols is None else frozenset(symbols), store.policy(), base)

    def wants(self, symbol: str) -> bool:
        return self.symbols is None or symbol in self.symbols

    def note(self, changes: Changes) -> None:
        self.policy = changes.policy or self.policy
        self.base = changes.base or self.base
        for symbol, adapter in changes.adapters.items():
            if adapter is None:
                del self.adapter_ids[symbol]
            else:
                self.adapter_ids[symbol] = adapter.id


class ModelReader:
    """Compares the store with what is followed, and prepares the models that are new."""

    def __init__(self, followed: Followed) -> None:
        self._followed = followed
        self._blobs = open_blobs(followed.location, patient=False)
        self._marker: object = None

    def read(self) -> Changes:
        """The changes since the last call."""
        with naming_the_store(self._followed.location):
            changes = self._compare()
        self._followed.note(changes)
        return changes

    def _compare(self) -> Changes:
        followed = self._followed
        read_at = time.monotonic()
        # A store that was made anew, or migrated, has nothing in common with what is cached.
        if (marker := read_marker(self._blobs, followed.location)) != self._marker:
            self._store = Store.existing(followed.location)
            self._records = StoredRecords(self._store)
            self._marker = marker
        policy = self._store.policy()
        if _events_of(policy) != _events_of(followed.policy):
            raise StreamerError("the store now has another sample or pause_minutes; follow it anew")
        base = followed.base
        learnt = {}
        if base.id != policy.bases[-1] and base.id != (served := served_base(self._store)):
            base = self._store.load(served)
            check_servable(base)
            learnt = read_learnt(self._store, followed)
        adapters, error = self._changed_adapters(policy, base)
        new_policy = None if policy == followed.policy else policy
        new_base = None if base is followed.base else base
        return Changes(read_at, error, new_policy, new_base, adapters, learnt)

    def _changed_adapters(
        self, policy: Policy, base: Model
    ) -> tuple[dict[str, Prepared | None], str | None]:
        """A symbol whose new adapter is unusable keeps what it had, if that fits the base."""
        had = self._followed.adapter_ids
        still_fit = had if base is self._followed.base else {}
        kept = set()
        new = {}
        error = None
        for symbol, record in self._records.read().items():
            if not self._followed.wants(symbol) or record.model in policy.bases:
                continue
            if still_fit.get(symbol) == record.model:
                kept.add(symbol)
                continue
            try:
                adapter = self._store.load(record.model)
            except (ModelError, StreamerError) as cause:
                error = f"{symbol}: {cause}"
                kept |= still_fit.keys() & {symbol}
                continue
            if adapter.card.base == base.id:  # or else its partition has yet to retire it
                new[symbol] = Prepared.of(base, adapter)
        return dict.fromkeys(had.keys() - kept) | new, error


def served_base(store: Store) -> str:
    """The id of the store's base, or of the one before until its partitions have warmed it."""
    wanted = store.policy().bases[-1]
    headers = [stored.header for stored in Snapshots(store).all().values()]
    outdated = [each for each in headers if each.base != wanted]
    if len(outdated) < len(headers):  # then one that nobody serves is not waited for
        outdated = [each for each in outdated if each.is_live()]
    return max(outdated, key=lambda each: each.written_ns).base if outdated else wanted


def read_learnt(store: Store, followed: Followed) -> dict[str, States]:
    """Each followed symbol's state with nothing but what sizes its expected moves and their widths.

    Learning that anew takes hours. It is all of a symbol's state that outlasts a run and shapes its
    forecasts, apart from what is known of its feed of trades, which may not be the user's.
    """
    learnt = {}
    for symbols in newest_states(store):
        tables = {name: symbols.states[name] for name in LEARNT if name in symbols.states.tables}
        states = replace(symbols.states, tables=tables)
        for symbol in filter(followed.wants, states.symbols):
            learnt[symbol] = states.select([symbol])
    return learnt


def _events_of(policy: Policy) -> tuple[Sampling, float]:
    """The settings that decide what an event is, which a running engine cannot change."""
    return Sampling.parse(policy.sample), policy.pause_minutes


def main(connection: Connection) -> None:
    """Send the follower the changes that each reading finds."""
    followed, poll_seconds = connection.recv()
    reader = ModelReader(followed)
    while True:
        try:
            changes = reader.read()
        except Exception as error:  # whatever it is, the last good models go on serving
            changes = Changes(time.monotonic(), str(error) or type(error).__name__)
        connection.send(changes)
        time.sleep(poll_seconds)
