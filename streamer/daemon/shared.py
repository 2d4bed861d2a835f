"""What the partitions of one process have in common."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

from streamer.daemon.capacity import Capacity
from streamer.daemon.meter import Meter
from streamer.daemon.source import Source
from streamer.settings.daemon import DaemonSettings
from streamer.store.partitions import kafka_partition, topic_of
from streamer.store.requests import Verdict
from streamer.store.store import Store

MOST_UNCOMMITTED = 600_000  # rows of one process; past this, reading waits for the store


@dataclass
class Shared:
    """The daemon makes one of these, and hands it to each partition that it claims."""

    store: Store
    source: Source
    settings: DaemonSettings
    meter: Meter
    writers: Executor
    capacity: Capacity
    owner: str  # this process, as host and process id
    report: Callable[[Sequence[Verdict]], None]  # writers tell it of durable verdicts
    # Held while a partition changes, and by any other thread that reads one.
    lock: "threading.RLock" = field(default_factory=threading.RLock)
    has_work: threading.Event = field(default_factory=threading.Event)  # wakes the background
    needs_tick: bool = False  # something is due before the next regular tick
    uncommitted_rows: int = 0
    in_real_time: bool = False  # the background thread runs, and swaps are placed ahead
    partition_counts: Mapping[str, int] = field(default_factory=dict)  # by topic
    caught_up: set[str] = field(default_factory=set)  # other replicas' partitions, once seen so

    def siblings_of(self, partitions: Iterable[str]) -> set[str]:
        """All partitions of these partitions' topics, whichever replica serves them."""
        topics = {place[0] for place in map(topic_of, partitions) if place}
        counts = self.partition_counts
        return {
            kafka_partition(topic, number)
            for topic in topics
            for number in range(counts.get(topic, 0))
        }

    @property
    def is_full(self) -> bool:
        return self.uncommitted_rows >= MOST_UNCOMMITTED

    @property
    def is_half_full(self) -> bool:
        return 2 * self.uncommitted_rows >= MOST_UNCOMMITTED
