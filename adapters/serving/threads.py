"""Serves a large batch on several cores.

No symbol's state depends on another's, so each thread takes whole symbols, and the results are
those that one thread would give.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from adapters.serving import pipeline
from adapters.serving.memory import Memory, workspace
from adapters.serving.pipeline import Batch

MOST_THREADS = 8
LEAST_EVENTS = 1_024  # for each thread; starting one costs as much as serving a hundred


class Threads:
    """Serves batches in one Memory. Each further thread gets a workspace of its own."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.pin = pipeline.MEMORY.pin(memory)
        self._others: list[Memory] = []

    def serve(self, batch: Batch) -> None:
        if len(batch.order) < 2 * LEAST_EVENTS:
            pipeline.serve(self.pin, (*batch,))
            return
        # Arrow's count goes by the cores that this process may use, and by OMP_NUM_THREADS.
        threads = min(len(batch.order) // LEAST_EVENTS, pa.cpu_count(), MOST_THREADS)
        own, *shares = _shares(batch, threads)
        while len(self._others) < len(shares):
            self._others.append(self.memory._replace(**workspace(self.memory.plan)))
        pins = map(pipeline.MEMORY.pin, self._others)
        # A pool that outlived the call would hang in a forked process, which has no threads.
        with ThreadPoolExecutor(threads) as pool:
            others = pool.map(pipeline.serve, pins, [(*share,) for share in shares])
            pipeline.serve(self.pin, (*own,))
            list(others)


def _shares(batch: Batch, count: int) -> list[Batch]:
    """At most `count` parts of about equal size, each with the events and trades of some slots."""
    slots = batch.slot[batch.order]
    starts = np.flatnonzero(np.diff(slots, prepend=-1))  # of each slot's events
    even_cuts = np.arange(1, count) * len(slots) // count
    nearest = np.abs(starts[:, None] - even_cuts).argmin(axis=0)
    cuts = np.unique(starts[nearest[nearest > 0]])
    trade_cuts = np.searchsorted(batch.trade_slot[batch.trade_order], slots[cuts])
    parts = zip(np.split(batch.order, cuts), np.split(batch.trade_order, trade_cuts), strict=True)
    return [batch._replace(order=order, trade_order=trades) for order, trades in parts]
