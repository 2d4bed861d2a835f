"""Recorded books, handed out at the pace at which they took place."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from replay.market.books import Books

_LONGEST_WAIT = 0.05  # seconds


def paced(batches: Iterable[Books], speed: float, pause_ns: int) -> Iterator[Books]:
    """Each book once it is due at `speed` times its own pace, and empty batches while none is.

    A step in time of more than `pause_ns`, such as a night or a wild timestamp, takes no time.
    """
    start = None
    last_ns = None
    elapsed = 0.0
    for books in filter(len, batches):
        start = start or time.monotonic()
        steps = np.diff(books.ts_ns, prepend=books.ts_ns[0] if last_ns is None else last_ns)
        offsets = elapsed + np.where(np.abs(steps) > pause_ns, 0, steps).cumsum() / (1e9 * speed)
        due = start + np.maximum.accumulate(offsets)
        elapsed = offsets[-1]
        last_ns = books.ts_ns[-1]
        done = 0
        while done < len(books):
            time.sleep(min(max(due[done] - time.monotonic(), 0), _LONGEST_WAIT))
            ready = int(due.searchsorted(time.monotonic(), "right"))
            yield books[done:ready]
            done = ready


def restamped(batches: Iterable[Books]) -> Iterator[Books]:
    """The rows stamped with the time at which they pass. Each keeps its own in `recorded_ns`."""
    last_ns = 0
    for books in batches:
        ts_ns = max(time.time_ns(), last_ns + 1) + np.arange(len(books))
        last_ns = int(ts_ns.max(initial=last_ns))
        yield replace(books, ts_ns=ts_ns, recorded_ns=books.source_ns)
