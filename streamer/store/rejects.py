"""The table of refused messages and books, which an operator reads to mend a feed."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from streamer.store.parquet import Selection
from streamer.store.tables import Tables, retrying


class RejectRow(NamedTuple):
    """A row of the table: a message or book that was refused."""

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


def rejects_table(rejects: Sequence[RejectRow]) -> pa.Table:
    """The rejects as rows of the store's table."""
    return pa.Table.from_pylist([reject._asdict() for reject in rejects], REJECTS)


def newest_rejects(store: Tables, reason: str | None, limit: int) -> list[RejectRow]:
    """List the newest rejects of all partitions, oldest first."""

    def newest_first(partition: str) -> Iterator[RejectRow]:
        for fragment in store.newest_first("rejects", partition, Selection()):
            rows = fragment.read()
            if reason:
                rows = rows.filter(pc.field("reason") == reason)
            yield from reversed(_as_rejects(rows[-limit:]))

    found = retrying(
        lambda: [row for name in store.partitions() for row in islice(newest_first(name), limit)]
    )
    return heapq.nlargest(limit, found, key=lambda reject: reject.ts)[::-1]


class Example(NamedTuple):
    """The newest reject of one reason, and the symbols that had this reason at about that time."""

    newest: RejectRow
    symbols: list[str]


class Examples:
    """Finds the newest reject of each reason, however many of other reasons came after it.

    It remembers which reasons each file holds, so that a burst is read only once.
    """

    def __init__(self, store: Tables) -> None:
        self._store = store
        self._reasons: dict[str, dict[str, set[str]]] = {}  # by partition, then by file

    def find(self, partition: str, reasons: Collection[str]) -> dict[str, Example]:
        """Give an example for each of these reasons of which the partition still has a reject."""
        return retrying(partial(self._find, partition, set(reasons)))

    def _find(self, partition: str, reasons: set[str]) -> dict[str, Example]:
        files = self._store.manifest(partition).files_of("rejects")
        earlier = self._reasons.get(partition, {})
        known = {file.name: earlier[file.name] for file in files if file.name in earlier}
        found: dict[str, Example] = {}
        for file in reversed(files):
            missing = reasons - found.keys()
            if not missing & known.get(file.name, missing):
                continue
            rows = self._store.fragment(file, Selection()).read()
            known[file.name] = set(rows["reason"].unique().to_pylist())
            for reason in missing & known[file.name]:
                found[reason] = _example(rows.filter(pc.field("reason") == reason))
        self._reasons[partition] = known
        return found


def _example(rows: pa.Table) -> Example:
    has_symbols = "symbol" in rows.column_names  # the oldest stores lack the column
    symbols = rows["symbol"].drop_null().unique().to_pylist() if has_symbols else []
    return Example(_as_rejects(rows[-1:])[0], symbols)


def _as_rejects(rows: pa.Table) -> list[RejectRow]:
    rows = rows.set_column(0, "ts", rows["ts"].cast(pa.int64()))
    return [RejectRow(**row) for row in rows.to_pylist()]
