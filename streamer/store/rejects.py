"""The table of refused messages and books, which an operator reads to mend a feed."""

import heapq
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from streamer.store.parquet import Selection
from streamer.store.tables import Tables, retrying


class Reject(NamedTuple):
    """A message or book that was refused."""

    ts: int  # when it was refused, in nanoseconds
    reason: str
    detail: str
    topic: str | None
    partition: int | None
    offset: int  # of the message, or the row of the replay
    value: bytes | None
    symbol: str | None = None  # if it is known


REJECTS = pa.schema(
    {
        "ts": pa.timestamp("ns", "UTC"),
        "reason": pa.string(),
        "detail": pa.string(),
        "topic": pa.string(),
        "partition": pa.int32(),
        "offset": pa.int64(),
        "value": pa.binary(),
        "symbol": pa.string(),
    }
)


def rejects_table(rejects: Sequence[Reject]) -> pa.Table:
    """The rejects as rows of the store's table."""
    return pa.Table.from_pylist([reject._asdict() for reject in rejects], REJECTS)


def newest_rejects(store: Tables, reason: str | None, limit: int) -> list[Reject]:
    """List the newest rejects of all partitions, oldest first."""
    found: list[Reject] = []
    for partition in store.partitions():
        found += retrying(partial(_newest_of_partition, store, partition, reason, limit))
    return heapq.nlargest(limit, found, key=lambda reject: reject.ts)[::-1]


def _newest_of_partition(
    store: Tables, partition: str, reason: str | None, limit: int
) -> list[Reject]:
    found: list[Reject] = []
    for fragment in store.newest_first("rejects", partition, Selection()):
        rows = fragment.read()
        if reason:
            rows = rows.filter(pc.field("reason") == reason)
        rows = rows.slice(max(len(rows) - (limit - len(found)), 0))
        rows = rows.set_column(0, "ts", rows["ts"].cast(pa.int64()))
        found += [Reject(**row) for row in reversed(rows.to_pylist())]
        if len(found) == limit:
            break
    return found
