"""A file of rows and columns, read in the same way whatever its container."""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol, TypeVar

import msgspec
import pyarrow as pa

from replay.files.containers import cells
from replay.files.containers.cells import SAMPLE_BYTES, SAMPLE_ROWS, BadCell, Chunk, located
from replay.files.containers.json_rows import JsonObject, field_names, parse_object, text_columns
from replay.files.file import File, NoRows
from replay.files.read_state import Reading

_MAX_NESTING = 6
# An object with named fields, unlike one of prices to sizes; or a list of two-sided levels.
_OBJECT = r"""^\s*(\{\s*["'][^-\d"']|\[\s*\{[^}]*["']bid_(px|price)["'])"""
_PYTHON_WRAPPER = re.compile(r"(?:Decimal|np\.\w+|array)\(([^()]*?)(?:,\s*dtype=[^()]*)?\)")
_NO_COMMA = re.compile(r"(?<=[\d.\]}])\s+(?=[-\d\[{])")  # as NumPy prints
_NOT_A_NUMBER = re.compile(r"(?<![\w\"'])(nan|NaN|null)(?![\w\"'])")
_AS_JSON = str.maketrans("'()", '"[]')

Result = TypeVar("Result")
_Path = tuple[str, ...]  # a stored column, and the fields within it that lead to a value


class Container(Protocol):
    """A way to store a table, such as CSV or Parquet."""

    @property
    def file(self) -> File: ...

    def sample(self) -> Chunk:
        """The first rows, with every column."""

    def chunks(
        self, names: list[str], numeric: Collection[str], block_bytes: int, thinned: bool
    ) -> Iterator[Chunk]:
        """These columns of all rows, with the `numeric` ones fit for `cells.numbers`.

        A chunk is about `block_bytes` of the file. If `thinned`, a container that is slow to parse
        may give just the end of each.
        """


class TableFile:
    """The rows of a container, without blank ones. A nested field is a column `column.field`."""

    def __init__(self, container: Container, reading: Reading) -> None:
        self.file = container.file
        self._container = container
        self._reading = reading
        stored, place = container.sample()
        if len(set(names := stored.column_names)) < len(names):
            raise self.file.error(f"two columns are called `{max(names, key=names.count)}`")
        leaves = _leaves(stored, (), None)
        self._paths = {".".join(path): path for path in leaves}
        flat = pa.table({name: leaves[path] for name, path in self._paths.items()})
        self._is_flat = flat.schema == stored.schema
        first = Chunk(flat.replace_schema_metadata(stored.schema.metadata), place).filled()
        self.sample = first.table.slice(0, SAMPLE_ROWS)
        self._place = first.place
        if not self.sample.num_rows:
            raise NoRows(f"{self.file}: it has no rows")

    def placing_faults(self) -> AbstractContextManager[None]:
        """Turns a bad cell of the sample into an error that names the file and the line."""
        return located(self.file, self._place)

    def read(
        self,
        convert: Callable[[pa.Table], Result],
        names: Sequence[str],
        numeric: Collection[str] = (),
        thinned: bool = False,
        only_start: bool = False,
    ) -> Iterator[Result]:
        """Read these columns in chunks, and yield what `convert` makes of each.

        A thread may parse the next chunk meanwhile. With `only_start` the chunks are small, and
        none is read before it is asked for. For `thinned` see Container.
        """
        paths = {name: self._paths[name] for name in names}
        stored = list(dict.fromkeys(path[0] for path in paths.values()))
        block_bytes = SAMPLE_BYTES if only_start else self._reading.block_bytes
        chunks = self._container.chunks(stored, set(numeric), block_bytes, thinned)
        for table, place in chunks if only_start else self._reading.ahead(chunks):
            if not self._is_flat:
                with located(self.file, place):
                    leaves = _leaves(table, (), set(paths.values()))
                table = pa.table({name: leaves[path] for name, path in paths.items()})
            table, place = Chunk(table, place).filled()
            if table.num_rows:
                with located(self.file, place):
                    yield convert(table)


def parse_literal(cell: str) -> Any:
    """The value that JSON, Python or NumPy writes this way. Raises ValueError."""
    try:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(cell)
        plain = _NO_COMMA.sub(",", _PYTHON_WRAPPER.sub(r"\1", cell))
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(plain.translate(_AS_JSON))
        return ast.literal_eval(_NOT_A_NUMBER.sub("None", plain))
    except (TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def _leaves(table: pa.Table, above: _Path, wanted: set[_Path] | None) -> dict[_Path, Any]:
    """Each wanted column or nested field of a table, by its path. None wants all of them."""
    leaves: dict[_Path, Any] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        path = (*above, name)
        if isinstance(column.type, pa.BaseExtensionType):  # such as JSON, which is stored as text
            column = column.cast(column.type.storage_type)
        fields = None
        if wanted is None:
            with suppress(BadCell):  # text that only looks like an object
                fields = _fields(column, path, None) if _has_fields(column, path) else None
        elif path not in wanted:
            keys = [each[len(path)] for each in wanted if each[: len(path)] == path]
            fields = _fields(column, path, keys)
        leaves |= {path: column} if fields is None else _leaves(fields, path, wanted)
    return leaves


def _has_fields(column: pa.ChunkedArray, path: _Path) -> bool:
    if len(path) <= _MAX_NESTING and cells.is_text(column.type):
        return cells.any_cell_matches(column, _OBJECT, b"{")
    return bool(pa.types.is_struct(column.type))


def _fields(column: pa.ChunkedArray, path: _Path, keys: list[str] | None) -> pa.Table:
    """These fields of a column of structs, or of text that spells objects. None is all of them."""
    if pa.types.is_struct(column.type):
        fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        return pa.table({key: fields[key] for key in keys or fields})
    rows: list[JsonObject] = []
    try:
        for cell in cells.text(column).to_pylist():
            rows.append(_object(cell) if cell else {})
    except (ValueError, TypeError):
        name = ".".join(path)
        raise cells.bad_cell(column, len(rows), name, "an object like the others") from None
    return text_columns(rows, keys or field_names(rows))


def _object(cell: str) -> JsonObject:
    if cell.startswith('{"'):
        return parse_object(cell)
    value = parse_literal(cell)
    if isinstance(value, list):
        value = {str(number): item for number, item in enumerate(value)}
    return parse_object(msgspec.json.encode(value))
