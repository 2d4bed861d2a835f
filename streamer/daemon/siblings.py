"""Whether another partition has earlier rows of a symbol than those that wait on this one.

In a backlog from before a topic gained partitions, a symbol's later rows can be read first. Serving
them would make its earlier ones too late, so they wait for the topic's other partitions.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from streamer.daemon.intake import is_same_topic
from streamer.daemon.moving import MovingRows, Wait
from streamer.daemon.partition import Partition
from streamer.daemon.shared import Shared
from streamer.daemon.snapshots import FRESH_SECONDS, Snapshots
from streamer.daemon.state import PartitionHeader
from streamer.schedule import Periodic

_SURVEY_SECONDS = 2.0
_DEADLOCK_SECONDS = 30.0


class Sibling(NamedTuple):
    """Another partition, as it is now or as its owner last committed it."""

    name: str
    header: PartitionHeader | None  # None if it does not matter how far it has been read
    waits: Mapping[str, Wait]


class Siblings:
    """Looks at this process's other partitions, and at other replicas' of the same topic."""

    def __init__(
        self, shared: Shared, partitions: Mapping[str, Partition], snapshots: Snapshots
    ) -> None:
        self._shared = shared
        self._partitions = partitions
        self._snapshots = snapshots
        self._surveys = Periodic(_SURVEY_SECONDS, at_once=True)

    def survey(self) -> None:
        """Note which partitions of other replicas have caught up. None is asked about twice."""
        if not self._surveys.elapsed():
            return
        own = list(self._partitions)
        for name in self._shared.siblings_of(own) - self._shared.caught_up - set(own):
            stored = self._snapshots.of(name, FRESH_SECONDS)
            if stored and stored.header.has_caught_up():
                self._shared.caught_up.add(name)

    def of(self, partition: Partition, origin: str | None = None) -> list[Sibling]:
        """Of other replicas' partitions, those that may be behind, and the symbols' `origin`."""
        own = dict(self._partitions)
        found = []
        for name, other in own.items():
            if other is not partition:
                # The header is read first, or the sibling could pass a symbol's rows unseen.
                header = other.header() if is_same_topic(partition.name, name) else None
                found.append(Sibling(name, header, other.waits()))
        names = self._shared.siblings_of([partition.name]) - (self._shared.caught_up - {origin})
        return found + [self._stored(name) for name in names - own.keys()]

    def _stored(self, name: str) -> Sibling:
        stored = self._snapshots.of(name, FRESH_SECONDS)
        if stored is None:
            return Sibling(name, PartitionHeader(base=""), {})  # nothing of it has been read
        moving = MovingRows()
        if len(stored.snapshot.moving):
            moving.add(stored.snapshot.moving, stored.header.position.record_ms)
        return Sibling(name, stored.header, moving.waits() if moving.symbols else {})


def is_first(
    symbol: str,
    wait: Wait,
    partition: str,
    siblings: Sequence[Sibling],
    counts: Callable[[Wait], bool] = lambda rival: True,
) -> bool:
    """True if no sibling has earlier rows of the symbol that `counts`, or can still bring any."""
    is_deadlocked = time.time_ns() > wait.since_ns + _DEADLOCK_SECONDS * 1e9
    for name, header, waits in siblings:
        if rival := waits.get(symbol):
            if counts(rival) and _order(rival, name) < _order(wait, partition):
                return False
        elif header and not (has_passed(header, wait, 0) or (header.is_blocked and is_deadlocked)):
            return False
    return True


def has_passed(header: PartitionHeader, wait: Wait, grace_seconds: float) -> bool:
    """True if the partition has been read up to the time at which the waiting rows were written."""
    ahead_ms = header.position.record_ms - wait.record_ms
    if header.is_blocked and ahead_ms >= 0:
        return True  # it may be waiting for us
    caught_up_after = (header.caught_up_ns - wait.since_ns) / 1e9
    return ahead_ms >= 1000 * grace_seconds or caught_up_after >= grace_seconds


def _order(wait: Wait, partition: str) -> tuple[bool, int, str]:
    """Every replica must come to the same order, so it rests on the rows alone."""
    return not wait.books, wait.first_ns, partition
