"""What this process has counted. Every count only grows, so that periods and replicas add up."""

import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from adapters.serving.scoreboard import confusion_by_slot
from streamer.engine.engine import Step
from streamer.store.requests import Verdict

LATENCY_BOUNDS = tuple(
    float(f"{step}e{power}") for power in range(-5, 1) for step in (1, 2.5, 5)
)  # seconds
OTHERS = ""  # stands for all symbols past the limit


class Meter:
    def __init__(self, most_symbols: int) -> None:
        self.alive_at = time.monotonic()
        self.connected = False
        self.latency_counts = [0] * (len(LATENCY_BOUNDS) + 1)
        self.latency_sum = 0.0
        self.fates: Counter[str] = Counter()
        self.verdicts: Counter[tuple[str, str]] = Counter()  # by trigger and outcome
        self.lost_offsets = 0
        self._most_symbols, self._lock = most_symbols, threading.Lock()
        self._confusion = {OTHERS: np.zeros((3, 3, 3), np.int64)}  # (forecaster, label, call)

    def time_batch(self, seconds: float, events: int) -> None:
        """Every event of a batch waits for the whole of it."""
        self.latency_counts[bisect_left(LATENCY_BOUNDS, seconds)] += events
        self.latency_sum += seconds * events

    def count_verdict(self, verdict: Verdict) -> None:
        if not verdict.dry_run:
            self.verdicts[verdict.trigger, verdict.outcome] += 1

    def count_scores(self, symbols: Sequence[str], step: Step) -> None:
        """Only once they are committed: what a later owner repeats is then counted by that owner alone."""
        counts = confusion_by_slot(step.events.symbol_id, step.marks, len(symbols))
        with self._lock:
            for slot in np.flatnonzero(counts.any(axis=(1, 2, 3))).tolist():
                self._confusion[self._series_of(symbols[slot])] += counts[slot]

    def confusion(self, served: Collection[str]) -> dict[str, NDArray[np.int64]]:
        """The counts of the symbols that have series of their own, and of OTHERS. Those no longer served go."""
        with self._lock:
            self._confusion = {
                name: counts
                for name, counts in self._confusion.items()
                if name in served or not name
            }
            for symbol in served:
                self._series_of(symbol)
            return {name: counts.copy() for name, counts in self._confusion.items()}

    def _series_of(self, symbol: str) -> str:
        if symbol not in self._confusion and len(self._confusion) <= self._most_symbols:
            self._confusion[symbol] = np.zeros((3, 3, 3), np.int64)
        return symbol if symbol in self._confusion else OTHERS
