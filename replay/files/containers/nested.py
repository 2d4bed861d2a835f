"""Cells of text that hold objects, as columns of their own."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from replay.files.containers.cells import (
    BadCell,
    Chunk,
    FileTable,
    any_cell_matches,
    bad_cell,
    is_text,
    located,
    text,
)
from replay.files.containers.json_rows import JsonObject, field_names, parse_object, text_columns
from replay.files.file import File

_MAX_NESTING = 3
# An object with named fields, unlike one of prices to sizes; or a list of two-sided levels.
_OBJECT = r"""^\s*(\{\s*["'][^-\d"']|\[\s*\{[^}]*["']bid_(px|price)["'])"""
_PYTHON_WRAPPER = re.compile(r"(?:Decimal|np\.\w+|array)\(([^()]*?)(?:,\s*dtype=[^()]*)?\)")
_NO_COMMA = re.compile(r"(?<=[\d.\]}])\s+(?=[-\d\[{])")  # as NumPy prints
_NOT_A_NUMBER = re.compile(r"(?<![\w\"'])(nan|NaN|null)(?![\w\"'])")
_AS_JSON = str.maketrans("'()", '"[]')


def expanded(table: FileTable) -> tuple[FileTable, Chunk]:
    """The table with each such column replaced by its fields, as `column.field`; and its sample."""
    sample = table.sample()
    for _ in range(_MAX_NESTING):
        schema = sample.table.schema
        texts = [
            name for name, kind in zip(schema.names, schema.types, strict=True) if is_text(kind)
        ]
        parents = [name for name in texts if _holds_objects(sample.table, name)]
        fields = {}
        for parent in parents:
            try:
                fields[parent] = field_names(_objects(sample.table[parent], parent))
            except BadCell:  # text that only looks like an object
                continue
        if not fields:
            break
        table = _Expanded(table, fields)
        sample = table.expand_all(sample)
    return table, sample


def parse_literal(cell: str) -> Any:
    """The value that JSON, Python or NumPy writes this way. Raises ValueError."""
    plain = _NO_COMMA.sub(",", _PYTHON_WRAPPER.sub(r"\1", cell))
    try:
        try:
            return msgspec.json.decode(plain.translate(_AS_JSON))
        except msgspec.DecodeError:
            return ast.literal_eval(_NOT_A_NUMBER.sub("None", plain))
    except (TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


@dataclass(frozen=True)
class _Expanded:
    inner: FileTable
    fields: dict[str, list[str]]  # those of each column that holds objects

    @property
    def file(self) -> File:
        return self.inner.file

    def sample(self) -> Chunk:
        return self.expand_all(self.inner.sample())

    def expand_all(self, chunk: Chunk) -> Chunk:
        names = []
        for name in chunk.table.column_names:
            keys = self.fields.get(name)
            names += [name] if keys is None else [f"{name}.{key}" for key in keys]
        return self._expand(chunk, names)

    def chunks(self, other: Sequence[str] = (), numeric: Sequence[str] = ()) -> Iterator[Chunk]:
        names = [*other, *numeric]
        plain = [name for name in numeric if self._source(name) == name]
        rest = [name for name in dict.fromkeys(map(self._source, names)) if name not in plain]
        return (self._expand(chunk, names) for chunk in self.inner.chunks(rest, plain))

    def last_rows(self, names: Sequence[str]) -> pa.Table | None:
        rows = self.inner.last_rows(list(dict.fromkeys(map(self._source, names))))
        if rows is None:
            return None
        return self._expand(Chunk(rows, lambda row: "near its end"), names).table

    def _source(self, name: str) -> str:
        """The column of the inner table that holds this one."""
        for parent, keys in self.fields.items():
            if name.startswith(f"{parent}.") and name[len(parent) + 1 :] in keys:
                return parent
        return name

    def _expand(self, chunk: Chunk, names: Sequence[str]) -> Chunk:
        sources = {name: self._source(name) for name in names}
        columns = {name: chunk.table[name] for name, source in sources.items() if source == name}
        for parent in self.fields.keys() & sources.values():
            keys = [name[len(parent) + 1 :] for name in sources if sources[name] == parent]
            with located(self.file, chunk):
                parts = text_columns(_objects(chunk.table[parent], parent), keys)
            columns |= {f"{parent}.{key}": parts[key] for key in keys}
        return Chunk(pa.table({name: columns[name] for name in sources}), chunk.place)


def _holds_objects(sample: pa.Table, name: str) -> bool:
    if sample.schema.get_field_index(name) < 0:  # two columns have this name
        return False
    return any_cell_matches(sample[name], _OBJECT, b"{")


def _objects(column: pa.ChunkedArray, name: str) -> list[JsonObject]:
    rows: list[JsonObject] = []
    try:
        for cell in text(column).to_pylist():
            rows.append(_object(cell) if cell else {})
    except (ValueError, TypeError):
        raise bad_cell(column, len(rows), name, "an object like the others") from None
    return rows


def _object(cell: str) -> JsonObject:
    if cell.startswith('{"'):
        return parse_object(cell)
    value = parse_literal(cell)
    if isinstance(value, list):
        value = {str(number): item for number, item in enumerate(value)}
    return parse_object(msgspec.json.encode(value))
