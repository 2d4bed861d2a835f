"""JSON and JSON Lines as a table whose every cell is text, just as in CSV."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from replay.files.containers.cells import SAMPLE_BYTES, SAMPLE_ROWS, Chunk
from replay.files.file import BOM, File

_START = re.compile(rb'(\xef\xbb\xbf)?(\s*(#|//).*\n)*[\s\[]*\{\s*"')
MAX_DOCUMENT_BYTES = 2**28  # JSON that is not one object to a line is held whole
_LEAST_SAMPLE_ROWS = 50
_MAX_FIELDS = 25_000  # in case each object brings new ones
_OPENINGS = {b"{", b"1", b"2"}  # of an object, or of the time before one
_NULL = msgspec.Raw(b"null")
_ESCAPED = re.compile(r'["\\\x00-\x1f]')
_RECORD = re.compile(rb"[ \t\x1a]*+(?!#|//).")  # a line that is neither blank nor a comment
# Among our own messages, the first that has one of these fields may come at any time.
_MESSAGE_FIELDS = (
    "bids asks type sequence previous price size side name value recorded_ts after_loss"
)
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

JsonObject = dict[str, msgspec.Raw]


class JsonTexts(NamedTuple):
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
    objects = sum(line.startswith(b'{"') for line in lines)
    return bool(_START.match(head)) or 2 * objects > len(lines)


def records(file: File, size: int) -> Iterator[JsonTexts]:
    """A file's lines, or the items of its one document, about `size` bytes at a time."""
    if not _is_document(file):
        yield from _lines(file, size)
        return
    items = _document_items(file)
    step = max(size * len(items) // (sum(map(len, items)) + 1), 1)
    for start in range(0, len(items), step):
        yield JsonTexts(items[start : start + step], range(start + 1, start + step + 1), "item")


def first_records(file: File) -> JsonTexts:
    """The file's first texts: enough to judge it by, even after a very long snapshot."""
    texts: list[bytes] = []
    numbers: list[int] = []
    unit = ""
    for part in islice(records(file, SAMPLE_BYTES), 32):
        texts += part.texts
        numbers += part.numbers[: len(part.texts)]
        unit = part.unit
        if len(texts) >= _LEAST_SAMPLE_ROWS:
            break
    return JsonTexts(texts, numbers, unit)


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
    """A Container with a row for each object. Its sample, taken first, settles its columns."""

    file: File
    matters: Callable[[str], bool]  # whether a field of this name would change the books
    _seen: Sequence[str] = ()  # the fields of the sample
    _names: Sequence[str] = ()  # those, and the ones that are expected later

    def sample(self) -> Chunk:
        first = first_records(self.file)
        rows = self._rows(first)
        self._names = self._seen = field_names(rows)
        if {"bids", "asks"} & set(self._names):
            self._names = list(dict.fromkeys([*self._names, *_MESSAGE_FIELDS.split()]))
        return Chunk(text_columns(rows[:SAMPLE_ROWS], self._names), first.place)

    def chunks(
        self, names: list[str], numeric: Collection[str], block_bytes: int, thinned: bool
    ) -> Iterator[Chunk]:
        fields = list(self._seen)
        decode = _quick_decoder(fields, names, numeric)
        for texts, numbers, unit in records(self.file, block_bytes):
            skip = max(len(texts) - _LEAST_SAMPLE_ROWS, 0) if thinned else 0
            part = JsonTexts(texts[skip:], numbers[skip:], unit)
            try:
                table = decode(part.texts)
            except (ValueError, RecursionError):
                rows = self._rows(part)
                self._refuse_late_fields(rows, part)
                table = text_columns(rows, names)
                fields = list(dict.fromkeys([*fields, *field_names(rows)]))[:_MAX_FIELDS]
                decode = _quick_decoder(fields, names, numeric)
            yield Chunk(table, part.place)

    def _refuse_late_fields(self, rows: Sequence[JsonObject], part: JsonTexts) -> None:
        """A field of levels that the sample lacked would be lost in silence, so it is an error."""
        for name in filter(self.matters, set().union(*rows) - set(self._names)):
            place = part.place(next(i for i, row in enumerate(rows) if name in row))
            cause = f"`{name}` first appears here; give the first objects that field too"
            raise self.file.error(cause, place)

    def _rows(self, part: JsonTexts) -> list[JsonObject]:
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


def _quick_decoder(
    fields: Sequence[str], names: Sequence[str], numeric: Collection[str]
) -> Callable[[Sequence[bytes]], pa.Table]:
    """Reads the columns `names` from objects with no other than these fields. Raises ValueError."""
    # A struct cannot have a field with a quote in its name, so such a field stays unknown.
    known = {name: f"field_{i}" for i, name in enumerate(fields) if not _ESCAPED.search(name)}
    declared: list[Any] = [
        (attribute, float | None, None) if name in numeric else (attribute, msgspec.Raw, _NULL)
        for name, attribute in known.items()
    ]
    rename = {attribute: name for name, attribute in known.items()}
    row = msgspec.defstruct("Row", declared, rename=rename, forbid_unknown_fields=True, gc=False)
    decode_row = msgspec.json.Decoder(row, strict=False).decode

    def decode(texts: Sequence[bytes]) -> pa.Table:
        rows = list(map(decode_row, texts))
        columns = dict.fromkeys(names, pa.nulls(len(rows), pa.string()))
        for name in columns.keys() & known.keys():
            cells = list(map(attrgetter(known[name]), rows))
            columns[name] = pa.array(cells, pa.float64()) if name in numeric else _as_text(cells)
        return pa.table(columns)

    return decode


def _standard(text: bytes | str) -> bytes:
    """JSON as Python writes it, with NaN and Infinity made strings so that any parser takes it."""
    try:
        return msgspec.json.encode(json.loads(text, parse_constant=str))
    except UnicodeError:
        raise ValueError("its text is not UTF-8; set --encoding") from None


def _as_text(cells: list[Any]) -> pa.Array:
    """Raw JSON values as a column of text, with strings unquoted and `null` as null."""
    if not cells:
        return pa.array([], pa.string())
    joined = b"\0".join(cells)
    column = pc.split_pattern(pa.array([joined]), b"\0").values.view(pa.string())
    if b"u" in joined:
        column = pc.if_else(pc.equal(column, "null"), None, column)
    if b"\\" not in joined and joined.isascii():
        return pc.ascii_trim(column, '"') if b'"' in joined else column
    texts = [cell and cell.decode(errors="replace") for cell in column.view("binary").to_pylist()]
    unquoted = [json.loads(text) if text and text[0] == '"' else text for text in texts]
    return pa.array(unquoted, pa.string())


def _lines(file: File, size: int) -> Iterator[JsonTexts]:
    first = 1
    for block in file.blocks(size, quoted=False):
        lines = block.removeprefix(BOM).splitlines()
        numbers: Sequence[int] = range(first, first + len(lines))
        texts = lines
        if not set(map(itemgetter(slice(1)), lines)) <= _OPENINGS:
            numbers = [number for number in numbers if _RECORD.match(lines[number - first])]
            texts = [lines[number - first] for number in numbers]
        if texts:
            yield JsonTexts(texts, numbers, "line")
        first += len(lines)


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
            raise file.no_books("its JSON is not one object to a line") from None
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
