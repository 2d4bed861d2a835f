"""The state of some symbols, apart from any engine, and its stored form."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import msgspec
import numpy as np

from adapters.serving.memory import Records, parts
from adapters.spec import Spec
from replay.market.admission import ADMISSION
from replay.market.sampling import NUMBERING
from replay.market.signals import SIGNAL_NAMES
from streamer.engine.readings import Readings

MODELS = np.dtype(  # the ids of a symbol's models
    [
        ("serving", "S24"),
        ("earlier", "S24"),  # the one that made the latest prediction, if a swap has come since
    ]
)
_STREAM_TABLES = {
    "admission": ADMISSION,
    "numbering": NUMBERING,
    "signal_names": SIGNAL_NAMES,
    "models": MODELS,
}


class _StoredTable(msgspec.Struct):
    version: int
    fields: str  # the name and type of each, as NumPy's file format writes them
    shape: tuple[int, ...]
    content: bytes


class _Stored(msgspec.Struct):
    symbols: tuple[str, ...]
    base: str
    spec: Spec
    tables: dict[str, _StoredTable]


@dataclass(frozen=True, eq=False)
class States:
    """All that an engine needs to go on with these symbols. Each table has a row per symbol."""

    symbols: tuple[str, ...]
    base: str  # the id of the base that served them
    spec: Spec
    tables: Mapping[str, Records]

    def __len__(self) -> int:
        return len(self.symbols)

    def __getitem__(self, table: str) -> Records:
        return self.tables[table]

    @cached_property
    def row_of(self) -> dict[str, int]:
        return {symbol: row for row, symbol in enumerate(self.symbols)}

    def readings(self) -> Readings:
        return Readings.of(self.symbols, self.spec, self.tables)

    def select(self, symbols: Iterable[str]) -> Self:
        symbols = tuple(symbols)
        rows = [self.row_of[symbol] for symbol in symbols]
        tables = {name: take(table, rows) for name, table in self.tables.items()}
        return replace(self, symbols=symbols, tables=tables)

    def without_waiting(self) -> Self:
        """Without the forecasts that had yet to mature, whose outcomes another feed cannot tell."""
        blend = self["blend"].copy()
        blend["sample"]["waiting"] = 0
        blend["sample"]["waiting_events"] = 0
        return replace(self, tables={**self.tables, "blend": blend})

    @classmethod
    def join(cls, several: Sequence[Self]) -> Self:
        """States of different symbols on one base as one. A table that some lack is zero there."""
        if len({states.base for states in several}) > 1:
            raise ValueError("states of different bases cannot be joined")
        symbols = tuple(symbol for states in several for symbol in states.symbols)
        examples = {name: table for states in several for name, table in states.tables.items()}
        tables = {name: _zeros_like(table, len(symbols)) for name, table in examples.items()}
        start = 0
        for states in several:
            for name, table in states.tables.items():
                copy_fields(tables[name][start : start + len(states)], table)
            start += len(states)
        return replace(several[0], symbols=symbols, tables=tables)

    def to_bytes(self) -> bytes:
        versions = _versions(self.spec)
        tables = {
            name: _StoredTable(
                versions.get(name, 1), _describe(table.dtype), table.shape, _whole(table).tobytes()
            )
            for name, table in self.tables.items()
        }
        return msgspec.msgpack.encode(_Stored(self.symbols, self.base, self.spec, tables))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The states in today's records. A field or a part that was not saved starts at zero."""
        stored = msgspec.msgpack.decode(content, type=_Stored)
        versions = _versions(stored.spec)
        saved = {
            name: np.ndarray(table.shape, _described(table.fields), bytearray(table.content))
            for name, table in stored.tables.items()
            if table.version == versions.get(name, 1)
        }
        tables = empty_tables(len(stored.symbols), stored.spec)
        for name in tables.keys() & saved.keys():
            copy_fields(tables[name], saved[name])
        return cls(stored.symbols, stored.base, stored.spec, saved | tables)


def empty_tables(symbols: int, spec: Spec) -> dict[str, Records]:
    """The engine's own tables for so many new symbols."""
    tables = {name: np.zeros(symbols, record) for name, record in _STREAM_TABLES.items()}
    for name, part in parts(spec).items():
        tables[name] = np.zeros((symbols, *part.shape), part.record)
    return tables


def copy_fields(target: Records, source: Records) -> None:
    """Copy the fields that both have under one name and in one shape."""
    if target.shape != source.shape:
        return
    if target.dtype == source.dtype:
        _whole(target)[...] = _whole(source)
    elif target.dtype.names and source.dtype.names:
        for name in set(target.dtype.names) & set(source.dtype.names):
            copy_fields(target[name], source[name])
    else:
        target[...] = source


def take(table: Records, rows: Sequence[int]) -> Records:
    """A copy of some rows."""
    return np.asarray(_whole(table)[np.array(rows, np.intp)].view(table.dtype))


def put(table: Records, rows: Sequence[int], source: Records) -> None:
    """Set some rows from records that may have other fields."""
    conformed = _zeros_like(table, len(rows))
    copy_fields(conformed, source)
    _whole(table)[np.array(rows, np.intp)] = _whole(conformed)


def _versions(spec: Spec) -> dict[str, int]:
    return {name: part.version for name, part in parts(spec).items()}


@cache
def _describe(record: np.dtype[Any]) -> str:
    return repr(np.lib.format.dtype_to_descr(record))


@cache
def _described(fields: str) -> np.dtype[Any]:
    return np.lib.format.descr_to_dtype(ast.literal_eval(fields))


def _whole(table: Records) -> Records:
    """Records as blocks of bytes, which NumPy copies many times faster than field by field."""
    return table.view(f"V{table.dtype.itemsize}")


def _zeros_like(table: Records, rows: int) -> Records:
    return np.zeros((rows, *table.shape[1:]), table.dtype)
