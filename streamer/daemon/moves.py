"""Decides on the symbols that block a partition: which are new, which have moved, which are strays.

A symbol lives on one partition at a time, and its messages are served in the order in which Kafka
received them. So a symbol that turns up on another partition waits until the rest of the topic has
been read up to that message. If the symbol has no later books where it lives, it then moves with
its state. Otherwise the messages are strays, and are rejected.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from adapters.spec import WINDOW
from replay.market.checks import JITTER_NS
from replay.market.hours import MINUTE_NS
from streamer import clock
from streamer.daemon.decisions import Refusal
from streamer.daemon.handover import Decide, Handover
from streamer.daemon.newcomers import GRACE_MS, LEASE_MS, NO_REFUSAL
from streamer.daemon.partition import BEHIND_SECONDS, Partition
from streamer.daemon.shared import Shared
from streamer.daemon.views import PartitionView
from streamer.store.blobs import at_once
from streamer.store.snapshots import FRESH_SECONDS, Snapshots
from streamer.store.state import Blocked, PartitionHeader, Unserved
from streamer.store.tables import Placements

_PATIENCE_SECONDS = 3.0  # for which a partition that is up to date waits for another's backlog
_RENEWAL_SECONDS = 2.0
_MOVING_SECONDS = 20.0  # for which more moves are expected after one


@dataclass
class _Wait:
    """One symbol that blocks a partition."""

    symbol: str
    rows: Unserved
    since: float = field(default_factory=clock.monotonic)
    since_ns: int = field(default_factory=clock.now_ns)
    # Where it lived halfway through the grace, and the time of its last book there by then.
    halfway: tuple[str, int] | None = None


class Mover:
    """Unblocks this process's partitions. It reads the store, on the background thread."""

    def __init__(
        self,
        shared: Shared,
        partitions: Mapping[str, Partition],
        snapshots: Snapshots,
        view_of: Callable[[str], PartitionView | None],
        decide: Decide,
    ) -> None:
        self._shared = shared
        self._store = shared.store
        self._partitions = partitions
        self._snapshots = snapshots
        self._view_of = view_of
        self._decide = decide
        self._handover = Handover(shared, partitions, snapshots, decide)
        self._waits: dict[Partition, dict[str, _Wait]] = {}
        self._placements = self._store.placements.cached  # as they were last seen
        self._renewals = clock.Periodic(_RENEWAL_SECONDS)

    def work(self) -> None:
        partitions = list(self._partitions.values())
        self._handover.let_go(partitions)
        self._note_moves()
        self._waits = {partition: self._waits.get(partition, {}) for partition in partitions}
        are_leases_due = self._renewals.elapsed()
        for partition in partitions:
            if (blocked := partition.newcomers.blocked) and partition.newcomers.is_waiting:
                self._settle(partition, blocked)
            elif are_leases_due:
                self._renew_leases(partition)

    def _note_moves(self) -> None:
        """Symbols move together, so a move on any replica makes this one expect more."""
        earlier = self._placements
        self._placements = self._store.placements.cached
        moved = (self._placements.get(name, old) != old for name, old in earlier.items())
        if self._placements is not earlier and any(moved):
            self._shared.moving_until = clock.monotonic() + _MOVING_SECONDS

    def _settle(self, partition: Partition, blocked: Blocked) -> None:
        # 1. How far the others are. This comes first, or one could admit a symbol unseen.
        names = self._shared.siblings_of(partition.name)
        siblings = dict(zip(names, at_once(self._header_of, names), strict=True))
        placements = self._store.placements.read()

        # 2. The symbols that wait, by the partition on which they live.
        by_home: dict[str | None, list[_Wait]] = {}
        for wait in self._note_waits(partition, blocked):
            by_home.setdefault(self._home_of(wait.symbol, placements), []).append(wait)
        if not by_home:  # the partition has caught up since, so its new symbols need no decision
            self._admit(partition, [])

        # 3. A decision for each whose turn it is.
        for home, waits in by_home.items():
            # Nothing may hold up a new symbol for long, unless this partition has a backlog too.
            is_hurried = home is None and blocked.is_newest
            is_first = partial(_comes_first, partition.name, siblings, is_hurried)
            if home is None or home == partition.name or not self._shared.source.reads(home):
                names = [wait.symbol for wait in waits if is_first(wait)]
            elif view := self._view_of(home):
                names = [
                    wait.symbol
                    for wait in waits
                    if self._may_leave(partition, wait, home, view) and is_first(wait)
                ]
            else:
                continue
            if names and home:
                self._handover.bring(partition, names, home)
            elif names:
                self._admit(partition, names)

    def _home_of(self, symbol: str, placements: Placements) -> str | None:
        """A symbol that this process has just admitted is not in the placements yet."""
        own = (name for name, each in list(self._partitions.items()) if symbol in each.served)
        return placements[symbol][-1] if symbol in placements else next(own, None)

    def _admit(self, partition: Partition, symbols: list[str]) -> None:
        self._decide(partition, partial(partition.newcomers.let_in, symbols), commit=False)

    def _note_waits(self, partition: Partition, blocked: Blocked) -> list[_Wait]:
        """A symbol's wait goes on for as long as the same message of it is the first."""
        earlier = self._waits[partition]
        waits = {}
        for symbol, rows in blocked.symbols.items():
            if partition.newcomers.must_wait(symbol):
                wait = earlier.get(symbol)
                is_same = wait is not None and wait.rows.first_ms == rows.first_ms
                waits[symbol] = earlier[symbol] if is_same else _Wait(symbol, rows)
                waits[symbol].rows = rows
        self._waits[partition] = waits
        return list(waits.values())

    def _may_leave(self, partition: Partition, wait: _Wait, home: str, view: PartitionView) -> bool:
        """Tell whether the symbol is done with its home. If it is still there, refuse its rows."""
        rows = wait.rows
        last_ns = self._last_book_ns(wait.symbol, view, partition.name)
        if rows.earliest_ns < last_ns - JITTER_NS:
            self._refuse(partition, wait.symbol, home, last_ns, until_ms=-1)
            return False
        if _has_earlier(wait, partition.name, home, view.header):
            return False
        if not (wait.halfway and wait.halfway[0] == home):
            is_halfway = _has_passed(view.header, wait, GRACE_MS // 2)
            wait.halfway = (home, last_ns) if is_halfway else None
        if not _has_passed(view.header, wait, GRACE_MS):
            return False
        has_later_books = (home, last_ns) != wait.halfway or rows.latest_ns < last_ns
        if last_ns and (has_later_books or not self._is_plausible(partition, wait, last_ns)):
            self._refuse(partition, wait.symbol, home, last_ns, rows.first_ms + GRACE_MS)
            return False
        return True

    def _last_book_ns(self, symbol: str, home: PartitionView, asking: str) -> int:
        """The time of the symbol's last book at home, or 0 if that gives it no reason to stay.

        A symbol that has just left the asking partition may return: strays may have taken it away.
        """
        if (record := home.records.get(symbol)) is None:
            return 0
        slot = home.slot_of[symbol]
        has_come_from_there = self._store.placements.cached.get(symbol, ())[-2:-1] == (asking,)
        if has_come_from_there and home.readings.next_seq[slot] < record.arrived_seq + WINDOW:
            return 0
        return int(home.readings.last_ns[slot])

    def _is_plausible(self, partition: Partition, wait: _Wait, last_ns: int) -> bool:
        """True if the new books are no wild strays.

        Their stamps lie near the symbol's last book or Kafka's time, or else they fill a window.
        """
        rows = wait.rows
        pause_ns = self._store.policy().pause_minutes * MINUTE_NS
        is_near_last = rows.earliest_ns <= last_ns + pause_ns
        is_near_kafka = abs(rows.earliest_ns - rows.first_ms * 10**6) <= pause_ns
        books = rows.books + partition.newcomers.refused_rows[wait.symbol]
        return is_near_last or is_near_kafka or books >= WINDOW

    def _refuse(
        self, partition: Partition, symbol: str, home: str, last_ns: int, until_ms: int
    ) -> None:
        """Refuse the symbol's rows. One that keeps coming on both partitions gets a lease.

        Without it, a second feed of one symbol would block its partition again and again.
        """
        now_ms = clock.now_ns() // 10**6
        earlier = partition.newcomers.refusals.get(symbol, NO_REFUSAL)
        is_recent = now_ms < min(earlier.made_ms, partition.position.record_ms) + LEASE_MS
        is_lease = is_recent and earlier.before_ns < last_ns
        until_ms = now_ms + LEASE_MS if is_lease else max(until_ms, earlier.until_ms)
        rows = partition.newcomers.refused_rows[symbol]
        refusal = Refusal(symbol, home, last_ns, until_ms, is_lease, now_ms, rows)
        self._decide(partition, partial(partition.newcomers.refuse, refusal), commit=False)
        self._waits[partition].pop(symbol, None)

    def _renew_leases(self, partition: Partition) -> None:
        """A lease goes on while the symbol has both strays here and new books at home."""
        newcomers = partition.newcomers
        for symbol, refusal in list(newcomers.refusals.items()):
            is_in_use = refusal.is_lease and newcomers.refused_rows[symbol] > refusal.rows_before
            if is_in_use and (view := self._view_of(refusal.lives_on)):
                last_ns = self._last_book_ns(symbol, view, partition.name)
                if last_ns > refusal.before_ns:
                    self._refuse(partition, symbol, refusal.lives_on, last_ns, refusal.until_ms)

    def _header_of(self, name: str) -> PartitionHeader:
        """Another partition as it is now, or as its owner last committed it."""
        if partition := self._partitions.get(name):
            return partition.header()
        stored = self._snapshots.of(name, FRESH_SECONDS)
        return stored.header if stored else PartitionHeader(base="")  # nothing of it has been read


def _comes_first(
    partition: str, siblings: Mapping[str, PartitionHeader], is_hurried: bool, wait: _Wait
) -> bool:
    """True if no other partition of the topic can still bring an earlier message of the symbol.

    On a live partition, the wait for another's backlog ends after `_PATIENCE_SECONDS` all the same.
    """
    first_ns = wait.rows.first_ms * 10**6
    is_hurried |= wait.since_ns < first_ns + BEHIND_SECONDS * 1e9
    is_overdue = is_hurried and clock.monotonic() >= wait.since + _PATIENCE_SECONDS
    for name, header in siblings.items():
        has_caught_up = header.has_caught_up() and header.caught_up_ns >= first_ns
        is_read = has_caught_up or _has_passed(header, wait, 0)
        if _has_earlier(wait, partition, name, header) or not (is_read or is_overdue):
            return False
    return True


def _has_earlier(wait: _Wait, partition: str, other: str, header: PartitionHeader) -> bool:
    """True if the other partition is blocked with an earlier message of the symbol in hand.

    Every replica comes to the same order, in which some message is the first. So partitions that
    wait for one another cannot do so for ever.
    """
    rival = header.blocked.symbols.get(wait.symbol) if header.blocked else None
    return rival is not None and (rival.first_ms, other) < (wait.rows.first_ms, partition)


def _has_passed(header: PartitionHeader, wait: _Wait, grace_ms: int) -> bool:
    """True if a partition has been read to `grace_ms` past the time of the waiting message."""
    if header.blocked:
        return header.blocked.until_ms >= wait.rows.first_ms  # it may be waiting for us
    is_further = header.position.record_ms >= wait.rows.first_ms + grace_ms
    return is_further or header.caught_up_ns >= wait.since_ns + grace_ms * 10**6
