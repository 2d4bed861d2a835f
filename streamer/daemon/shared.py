"""What the partitions of one process have in common."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

from streamer.daemon.capacity import Capacity
from streamer.daemon.meter import Meter
from streamer.daemon.source import Source
from streamer.daemon.symbol_table import SymbolTable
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
    moving_until: float = 0.0  # by the clock; until then, symbols are taken to be moving
    in_real_time: bool = False  # the background thread runs, and swaps are placed ahead
    partition_counts: Mapping[str, int] = field(default_factory=dict)  # by topic
    symbol_tables: dict[str, SymbolTable] = field(default_factory=dict)  # by own partition

    def siblings_of(self, partition: str) -> list[str]:
        """The other partitions of this one's topic, whichever replica serves them."""
        topic, own = topic_of(partition) or ("", 0)
        numbers = range(self.partition_counts.get(topic, 0))
        return [kafka_partition(topic, number) for number in numbers if number != own]

    @property
    def is_full(self) -> bool:
        return self.uncommitted_rows >= MOST_UNCOMMITTED

    @property
    def is_half_full(self) -> bool:
        return 2 * self.uncommitted_rows >= MOST_UNCOMMITTED
