"""What this process counts and knows of its own health, for the status and the metrics."""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamer import clock
from streamer.engine import Step
from streamer.engine.step import confusion_of
from streamer.store.requests import Verdict

LATENCY_BOUNDS_SECONDS = tuple(
    float(f"{step}e{power}") for power in range(-5, 1) for step in (1, 2.5, 5)
)
_STARTING = "The daemon is starting. A first start compiles its code before it connects."
OTHERS = ""  # the name under which all symbols past `metric_symbols` are counted


class Outage(msgspec.Struct, frozen=True):
    """A fault that is still going on."""

    cause: str  # opens with its subject, as in "Kafka unreachable"
    since_ns: int  # by the wall clock
    detail: str = ""


class Meter:
    """The counters and outages of one process.

    Every count only grows, so that Prometheus can add up periods and replicas. The serving loop
    and the writer report here, and the HTTP threads read.
    """

    def __init__(self, most_symbols: int) -> None:
        self.alive_at = clock.monotonic()
        self.feed_outage: Outage | None = Outage("Waiting for the feed", clock.now_ns(), _STARTING)
        self.store_outage: Outage | None = None
        self.latency_counts = [0] * (len(LATENCY_BOUNDS_SECONDS) + 1)
        self.latency_sum = 0.0
        self.books: Counter[str] = Counter()  # "served", or the reason for dropping or rejecting
        self.verdicts: Counter[tuple[str, str]] = Counter()  # by trigger and outcome
        self.lost_messages = 0
        self._most_symbols = most_symbols
        self._lock = threading.Lock()
        self._confusion = {OTHERS: _no_confusion()}

    @property
    def connected(self) -> bool:
        return self.feed_outage is None

    def beat(self) -> None:
        """Note that the serving loop still turns, which `/healthz` asks."""
        self.alive_at = clock.monotonic()

    def feed_down(self, cause: str, since_ns: int | None = None, detail: str = "") -> None:
        """Report that the feed is lost. A further report of one outage keeps its first time."""
        self.feed_outage = _continued(self.feed_outage, cause, since_ns, detail)

    def feed_up(self) -> None:
        self.feed_outage = None

    def store_stalled(self, detail: str, since_ns: int | None = None) -> None:
        """Report that commits fail or take so long that reading waits for them."""
        self.store_outage = _continued(self.store_outage, "Store not keeping up", since_ns, detail)

    def time_batch(self, seconds: float, events: int) -> None:
        """Count a batch's time once for each of its events, since each waits for all of it."""
        self.latency_counts[bisect_left(LATENCY_BOUNDS_SECONDS, seconds)] += events
        self.latency_sum += seconds * events

    def count_verdict(self, verdict: Verdict) -> None:
        if not verdict.dry_run:
            self.verdicts[verdict.trigger, verdict.outcome] += 1

    def count_scores(self, steps: Sequence[Step]) -> None:
        """Count the outcomes of steps that have been committed.

        Counting them earlier would count twice what the partition's next owner repeats.
        """
        symbols, counts = confusion_of(steps)
        with self._lock:
            for slot in np.flatnonzero(counts.any(axis=(1, 2, 3))).tolist():
                self._confusion[self._series_of(symbols[slot])] += counts[slot]

    def confusion(self, served: Collection[str]) -> dict[str, NDArray[np.int64]]:
        """The confusion counts of each symbol that has series of its own, and of OTHERS.

        A symbol that is no longer among `served` gives its series up to one that is.
        """
        with self._lock:
            self._confusion = {
                name: counts
                for name, counts in self._confusion.items()
                if name in served or name == OTHERS
            }
            for symbol in served:
                self._series_of(symbol)
            return {name: counts.copy() for name, counts in self._confusion.items()}

    def _series_of(self, symbol: str) -> str:
        if symbol not in self._confusion and len(self._confusion) <= self._most_symbols:
            self._confusion[symbol] = _no_confusion()
        return symbol if symbol in self._confusion else OTHERS


def _no_confusion() -> NDArray[np.int64]:
    """(forecaster, label, call) zeros."""
    return np.zeros((3, 3, 3), np.int64)


def _continued(outage: Outage | None, cause: str, since_ns: int | None, detail: str) -> Outage:
    began_ns = outage.since_ns if outage else since_ns or clock.now_ns()
    return Outage(cause, began_ns, detail)
