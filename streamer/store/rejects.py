"""The stored rejects, for an operator to read."""

import heapq
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from replay.files.journal import live_files
from streamer.engine.records import Reject, reading
from streamer.store.store import Store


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
