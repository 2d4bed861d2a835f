"""The stored rejects, for an operator to read."""

import heapq
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from replay.files.journal import live_files
from replay.market.book_table import TIME
from streamer.store.parquet import reading
from streamer.store.store import Store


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
        "ts": TIME,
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


def newest_rejects(store: Store, reason: str | None, limit: int) -> list[Reject]:
    """Oldest first."""
    found: list[Reject] = []
    for partition in store.partitions():
        wanted = limit
        for path in reversed(live_files(store.path / "rejects" / partition)):
            with suppress(FileNotFoundError), reading(path):
                table = pq.read_table(path, filters=reason and [("reason", "=", reason)])[-wanted:]
                table = table.set_column(0, "ts", table["ts"].cast(pa.int64()))
                found += [Reject(**row) for row in table.to_pylist()]
                if not (wanted := wanted - len(table)):
                    break
    return heapq.nlargest(limit, found, key=lambda reject: reject.ts)[::-1]
