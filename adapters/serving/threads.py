"""Serves a large batch on several cores.

No symbol's state depends on another's, so each thread takes whole symbols, and the results are
those that one thread would give.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from adapters.serving import pipeline
from adapters.serving.bundling import Bundle
from adapters.serving.memory import Memory, workspace
from adapters.serving.pipeline import Batch

MOST_THREADS = 8
LEAST_EVENTS = 1_024  # for each thread; waking one costs as much as serving a hundred


class Threads:
    """Serves batches in one Memory. Each further thread gets a workspace of its own."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.bundle = pipeline.BUNDLER.bundle(memory)
        self._others: list[Memory] = []  # kept alive for their bundles
        self._other_bundles: list[Bundle] = []

    def serve(self, batch: Batch) -> None:
        # Arrow's count goes by the cores that this process may use, and by OMP_NUM_THREADS.
        threads = min(len(batch.order) // LEAST_EVENTS, pa.cpu_count(), MOST_THREADS)
        if threads < 2:
            pipeline.serve(self.bundle, (*batch,))
            return
        own, *shares = _shares(batch, threads)
        while len(self._others) < len(shares):
            self._others.append(self.memory._replace(**workspace(self.memory.plan)))
            self._other_bundles.append(pipeline.BUNDLER.bundle(self._others[-1]))
        others = _pool(os.getpid()).map(pipeline.serve, self._other_bundles, shares)
        try:
            pipeline.serve(self.bundle, own)
        finally:  # even after Ctrl-C, no thread may be left working on the arrays
            list(others)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A pool for each process, since one that is forked has none of its parent's threads."""
    return ThreadPoolExecutor(MOST_THREADS - 1, "serving")


def _shares(batch: Batch, count: int) -> list[tuple[Any, ...]]:
    """At most `count` batches of about one size, each with the events and trades of some slots."""
    slots = batch.slot[batch.order]
    trade_slots = batch.trade_slot[batch.trade_order]
    shares = []
    start = trade_start = 0
    for left in range(count, 1, -1):
        even = start + (len(slots) - start) // left
        before, after = slots.searchsorted(slots[even] + np.arange(2, dtype=np.int32)).tolist()
        cut = before if before > start and even - before < after - even else after
        if cut == len(slots):
            break
        trade_cut = int(trade_slots.searchsorted(slots[cut]))
        shares.append(_part(batch, slice(start, cut), slice(trade_start, trade_cut)))
        start, trade_start = cut, trade_cut
    return [*shares, _part(batch, slice(start, None), slice(trade_start, None))]


def _part(batch: Batch, events: slice, trades: slice) -> tuple[Any, ...]:
    return (*batch._replace(order=batch.order[events], trade_order=batch.trade_order[trades]),)
