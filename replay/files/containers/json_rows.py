"""JSON and JSON Lines as a table whose every cell is text, just as in CSV."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from replay.files.containers.cells import SAMPLE_BYTES, SAMPLE_ROWS, Chunk
from replay.files.file import BOM, File, NotBooks
from replay.files.read_state import Reading

_START = re.compile(rb'(\xef\xbb\xbf)?(\s*(#|//).*\n)*[\s\[]*\{\s*"')
MAX_DOCUMENT_BYTES = 2**28  # JSON that is not one object to a line is held whole
_LEAST_SAMPLE_ROWS = 50
_MAX_FIELDS = 25_000  # in case each object brings new ones
_OPENINGS = {b"{", b"1", b"2"}  # of an object, or of the time before one
_NULL = msgspec.Raw(b"null")
_ESCAPED = re.compile(r'["\\\x00-\x1f]')
_COMMENTS = (b"#", b"//")
# Among our own messages, the first that has one of these fields may come at any time.
_MESSAGE_FIELDS = (
    "type",
    "sequence",
    "previous",
    "price",
    "size",
    "side",
    "recorded_ts",
    "after_loss",
)
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

JsonObject = dict[str, msgspec.Raw]


class Records(NamedTuple):
    """Some of a file's JSON texts, unparsed."""

    texts: list[bytes]
    numbers: Sequence[int]
    unit: str  # what the numbers count

    @property
    def place(self) -> Callable[[int], str]:
        """Says where a record is in the file, and does not keep the texts alive."""
        _, numbers, unit = self
        return lambda record: f"{unit} {numbers[record]}" if numbers else ""


def is_json(head: bytes) -> bool:
    """Whether a file that opens with these bytes is JSON, or has it on most of its lines."""
    lines = head.splitlines()[:20]
    return bool(_START.match(head)) or 2 * sum(line.startswith(b'{"') for line in lines) > len(
        lines
    )


def records(file: File, size: int) -> Iterator[Records]:
    """A file's lines, or the items of its one document, about `size` bytes at a time."""
    if not _is_document(file):
        yield from _lines(file, size)
        return
    items = _document_items(file)
    step = max(size * len(items) // (sum(map(len, items)) + 1), 1)
    for start in range(0, len(items), step):
        yield Records(items[start : start + step], range(start + 1, len(items) + 1), "item")


def first_records(file: File) -> Records:
    """Enough to judge a file by, even if it opens with a very long snapshot."""
    texts: list[bytes] = []
    numbers: list[int] = []
    unit = ""
    for part in islice(records(file, SAMPLE_BYTES), 32):
        texts += part.texts
        numbers += part.numbers[: len(part.texts)]
        unit = part.unit
        if len(texts) >= _LEAST_SAMPLE_ROWS:
            break
    return Records(texts, numbers, unit)


def parse_object(text: bytes | str) -> JsonObject:
    """An object's fields, each as its JSON text. Raises ValueError."""
    try:
        try:
            return _decode_object(text)
        except msgspec.DecodeError:
            return _decode_object(_standard(text))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def text_columns(rows: Sequence[JsonObject], names: Sequence[str]) -> pa.Table:
    """These fields as text. A list or an object stays JSON, and a missing field is null."""
    return pa.table({name: _as_text([row.get(name, _NULL) for row in rows]) for name in names})


def field_names(rows: Sequence[JsonObject]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


@dataclass
class JsonTable:
    """A FileTable with a row for each object. Its sample, taken first, settles its columns."""

    file: File
    reading: Reading
    matters: Callable[[str], bool]  # whether a field of this name would change the books
    _seen: Sequence[str] = ()  # the fields of the sample
    _names: Sequence[str] = ()  # those, and the ones that are expected later

    def sample(self) -> Chunk:
        first = first_records(self.file)
        rows = self._rows(first)
        self._names = self._seen = field_names(rows)
        if {"bids", "asks"} & set(self._names):
            self._names = list(dict.fromkeys([*self._names, "bids", "asks", *_MESSAGE_FIELDS]))
        return Chunk(text_columns(rows[:SAMPLE_ROWS], self._names), first.place)

    def chunks(self, other: Sequence[str] = (), numeric: Sequence[str] = ()) -> Iterator[Chunk]:
        names = [*other, *numeric]
        decoder = _StructDecoder(self._seen, numeric)
        for part in records(self.file, self.reading.block_bytes):
            try:
                table = decoder.table(part.texts, names)
            except (ValueError, RecursionError):
                rows = self._checked_rows(part)
                table = text_columns(rows, names)
                decoder = _StructDecoder(
                    [*decoder.attributes, *field_names(rows)][:_MAX_FIELDS], numeric
                )
            yield Chunk(table, part.place)

    def last_rows(self, names: Sequence[str]) -> pa.Table | None:
        if _is_document(self.file):
            return None
        rows = []
        for line in self.file.tail(SAMPLE_BYTES).splitlines():
            with suppress(ValueError):
                rows.append(parse_object(line))
        return text_columns(rows, names) if rows else None

    def _checked_rows(self, part: Records) -> list[JsonObject]:
        rows = self._rows(part)
        for name in filter(self.matters, set().union(*rows) - set(self._names)):
            place = part.place(next(i for i, row in enumerate(rows) if name in row))
            cause = f"`{name}` first appears here; give the first objects that field too"
            raise self.file.error(cause, place)
        return rows

    def _rows(self, part: Records) -> list[JsonObject]:
        rows: list[JsonObject] = []
        try:
            for text in part.texts:
                rows.append(parse_object(text))
        except ValueError as error:
            cause = f"it is not a JSON object ({error})"
            if text.startswith(b"{") and text is part.texts[-1] and not text.endswith(b"}"):
                cause += ": is it cut off?"
            raise self.file.error(cause, part.place(len(rows))) from None
        return rows


class _StructDecoder:
    """The quick way, for objects whose fields are all known. Any other raises ValueError."""

    def __init__(self, fields: Sequence[str], numeric: Sequence[str]) -> None:
        # A struct cannot have a field with a quote in its name, so such a field stays unknown.
        known = [name for name in dict.fromkeys(fields) if not _ESCAPED.search(name)]
        self.attributes = {name: f"field_{number}" for number, name in enumerate(known)}
        self._numeric = set(numeric)
        declared: list[Any] = [
            (attribute, float | None, None) if name in numeric else (attribute, msgspec.Raw, _NULL)
            for name, attribute in self.attributes.items()
        ]
        rename = {attribute: name for name, attribute in self.attributes.items()}
        row = msgspec.defstruct(
            "Row", declared, rename=rename, forbid_unknown_fields=True, gc=False
        )
        self._decode = msgspec.json.Decoder(row, strict=False).decode

    def table(self, texts: Sequence[bytes], names: Sequence[str]) -> pa.Table:
        rows = list(map(self._decode, texts))
        columns = dict.fromkeys(names, pa.nulls(len(rows), pa.string()))
        for name in columns.keys() & self.attributes.keys():
            cells = list(map(attrgetter(self.attributes[name]), rows))
            columns[name] = (
                pa.array(cells, pa.float64()) if name in self._numeric else _as_text(cells)
            )
        return pa.table(columns)


def _standard(text: bytes | str) -> bytes:
    """JSON as Python writes it, with NaN and Infinity made strings so that any parser takes it."""
    try:
        return msgspec.json.encode(json.loads(text, parse_constant=str))
    except UnicodeError:
        raise ValueError("its text is not UTF-8; set --encoding") from None


def _as_text(cells: list[Any]) -> pa.Array:
    if not cells:
        return pa.array([], pa.string())
    joined = b"\0".join(cells)
    column = pc.split_pattern(pa.array([joined]), b"\0").values.view(pa.string())
    if b"u" in joined:
        column = pc.if_else(pc.equal(column, "null"), None, column)
    if b"\\" not in joined and joined.isascii():
        return pc.ascii_trim(column, '"') if b'"' in joined else column
    texts = [
        cell and cell.decode(errors="replace") for cell in column.view(pa.binary()).to_pylist()
    ]
    return pa.array(
        [json.loads(text) if text and text[0] == '"' else text for text in texts], pa.string()
    )


def _lines(file: File, size: int) -> Iterator[Records]:
    first = 1
    for block in file.blocks(size, quoted=False):
        lines = bytes(block).removeprefix(BOM).splitlines()
        numbers: Sequence[int] = range(first, first + len(lines))
        texts = lines
        if not set(map(itemgetter(slice(1)), lines)) <= _OPENINGS:
            numbers = [number for number in numbers if _is_record(lines[number - first])]
            texts = [lines[number - first] for number in numbers]
        if texts:
            yield Records(texts, numbers, "line")
        first += len(lines)


def _is_record(line: bytes) -> bool:
    text = line.strip(b" \t\x1a")
    return bool(text) and not text.startswith(_COMMENTS)


def _is_document(file: File) -> bool:
    """Whether the file is one JSON text, and not one to a line."""
    with file.open() as stream:
        head = stream.read(4096).removeprefix(BOM).lstrip()
        if not head.startswith(b"{"):
            return head.startswith(b"[")
        line, _, rest = (head + stream.readline(MAX_DOCUMENT_BYTES)).partition(b"\n")
        if b"}\r" in line.rstrip():  # lines end as on an old Mac
            return False
        return not (rest + stream.read(4096)).strip() or line.rstrip().endswith((b"{", b",", b"["))


def _document_items(file: File) -> list[bytes]:
    with file.open() as stream:
        text = stream.read(MAX_DOCUMENT_BYTES + 1).removeprefix(BOM)
    if len(text) > MAX_DOCUMENT_BYTES - len(BOM):
        raise file.error("it is one JSON text of over 256 MiB; save it with one object to a line")
    try:
        try:
            return list(map(bytes, msgspec.json.decode(text, type=list[msgspec.Raw])))
        except msgspec.DecodeError:
            document = json.loads(text, parse_constant=str)
        return list(map(msgspec.json.encode, _objects_in(document)))
    except UnicodeError:
        raise file.error("its text is not UTF-8; set --encoding") from None
    except (ValueError, RecursionError) as error:
        if "Extra data" in str(error):
            raise NotBooks(f"{file}: its JSON is not one object to a line") from None
        raise file.error(f"it is not JSON ({error}): is it cut off?") from None


def _objects_in(document: Any) -> list[Any]:
    """The rows of a document: a list, an object around one list, or a table as pandas saves it."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if document.keys() >= {"columns", "data"}:
        index = document.get("index") or range(len(document["data"]))
        return [
            {"index": key} | dict(zip(document["columns"], row, strict=True))
            for key, row in zip(index, document["data"], strict=True)
        ]
    columns = list(document.values())
    if len(columns) > 2 and all(
        isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns
    ):
        return [
            {"index": key} | {name: column[key] for name, column in document.items()}
            for key in columns[0]
        ]
    lists = [name for name, value in document.items() if isinstance(value, list)]
    if len(lists) == 1 and all(isinstance(item, dict) for item in document[lists[0]]):
        items = document.pop(lists[0])
        if not any("bid_px" in item for item in items):
            return [document | item for item in items]
        document[lists[0]] = items
    return [document]
