"""Vendors' tables whose headings have changed their case, as in a database's export."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from replay.files.containers.cells import Chunk, FileTable
from replay.files.file import File

# Databento, Tardis and Binance are known by these headings, and write all theirs in lower case.
_VENDORS = (
    {"ts_event", "rtype"},
    {"exchange", "local_timestamp"},
    {"first_update_id", "update_type"},
)


def in_vendors_case(table: FileTable, sample: Chunk) -> tuple[FileTable, Chunk]:
    """The table and its sample, with the headings that their vendor gave them if they have one."""
    names = sample.table.column_names
    stored = {name.lower(): name for name in names}
    is_recased = any(known <= stored.keys() and not known <= set(names) for known in _VENDORS)
    if not is_recased or len(stored) < len(names):
        return table, sample
    return _Lowered(table, stored), _lowered(sample)


@dataclass(frozen=True)
class _Lowered:
    inner: FileTable
    stored: dict[str, str]  # each heading as the file has it

    @property
    def file(self) -> File:
        return self.inner.file

    def sample(self) -> Chunk:
        return _lowered(self.inner.sample())

    def chunks(self, other: Sequence[str] = (), numeric: Sequence[str] = ()) -> Iterator[Chunk]:
        return map(_lowered, self.inner.chunks(self._as_stored(other), self._as_stored(numeric)))

    def last_rows(self, names: Sequence[str]) -> pa.Table | None:
        rows = self.inner.last_rows(self._as_stored(names))
        return None if rows is None else _in_lower_case(rows)

    def _as_stored(self, names: Sequence[str]) -> list[str]:
        return [self.stored[name] for name in names]


def _lowered(chunk: Chunk) -> Chunk:
    return Chunk(_in_lower_case(chunk.table), chunk.place)


def _in_lower_case(table: pa.Table) -> pa.Table:
    return table.rename_columns([name.lower() for name in table.column_names])
