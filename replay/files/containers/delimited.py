"""CSV as people save it: any separator, a title, blank rows, a decimal comma."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count, islice, takewhile
from operator import itemgetter
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from replay.files.containers.cells import NULLS, SAMPLE_BYTES, SAMPLE_ROWS, Chunk, any_cell_matches
from replay.files.file import MAX_LINE_BYTES, File, last_line_end
from replay.files.read_state import Reading

csv.field_size_limit(MAX_LINE_BYTES)  # a cell may hold a whole side of a deep book

_SNIFFED_LINES = 100
_THINNED_BYTES = 2**14
_BLANKS = str.maketrans("01", "\t ")  # a count in binary, which stays short
_NO_DATA = re.compile(r"#|[ \t\x1a]*$")
_JSON_LIST = re.compile(rb'(\xef\xbb\xbf)?\s*\[\s*(\[|[\d."]+\s*,)')
_GROUPING = " '’\u00a0\u202f"  # marks that stand only between thousands
_NUMBER = re.compile(r"\s*-?[\d.,]*\d([eE][+-]?\d+)?\s*")
# A number in which this mark cannot be one that groups thousands.
_DECIMAL = (
    r"\s*-?([\d{other}]*{mark}(\d\d?|\d{{4,}}|\d+[eE].*)"
    r"|(0|\d{{4,}}|\d+{other}[\d{other}]+){mark}\d+)\s*"
)


@dataclass(frozen=True)
class Delimited:
    """A Container of text. Arrow parses each block, and Python only those that Arrow cannot."""

    file: File
    reading: Reading
    names: tuple[str, ...]  # a file with no header has "0", "1" and so on
    separator: str = ","
    decimal: str = "."
    start: int = 0  # the byte at which the rows begin

    @classmethod
    def sniff(cls, file: File, reading: Reading, least_width: int = 3) -> Self:
        """Find the separator, the header and the decimal mark from the first lines."""
        head = next(file.blocks(SAMPLE_BYTES), b"")
        if head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise file.error("it is UTF-16 text; set --encoding utf-16, or save it as UTF-8")
        if b"\0" in head[:1024] or head.startswith(b"PK"):
            raise file.no_books("it is in no format that can be read; save it as CSV or Parquet")
        if _JSON_LIST.match(head):
            cause = "its rows are JSON lists, which have no column names"
            raise file.no_books(f"{cause}; save each as an object, or as CSV with a header")
        lines = head.splitlines(keepends=True)[:_SNIFFED_LINES]
        texts = [line.decode("utf-8-sig", errors="replace") for line in lines]
        marks = [mark for mark in "\t;|, " if mark.encode() in head]
        splits = [split for mark in marks if (split := _split(texts, mark, least_width))]
        if not splits:
            raise file.no_books("it is no table of books" if head.strip() else "it is empty")
        _, separator, rows, starts, width = max(splits, key=itemgetter(0))
        top = _top(rows, width)
        headed = _is_header(rows[top])
        names = _names(rows[top], rows[top + 1 :], width) if headed else map(str, range(width))
        start = sum(map(len, lines[: starts[top + headed]]))
        decimal = reading.options.decimal or _decimal_mark(file, rows[top + headed :])
        return cls(file, reading, tuple(names), separator, decimal, start)

    def sample(self) -> Chunk:
        block = next(self.file.blocks(SAMPLE_BYTES, self.start), b"")
        table, place = self._chunk(block, self.start, self.names, ())
        if self.separator != "," or re.search(rb"\"|[' \x80-\xff]\d{3}", block):
            table = self._plain_numbers(table.slice(0, SAMPLE_ROWS), set(self.names))
        return Chunk(table, place)

    def chunks(
        self, names: list[str], numeric: Collection[str], block_bytes: int, thinned: bool
    ) -> Iterator[Chunk]:
        offset = self.start
        for block in self.file.blocks(block_bytes, self.start):
            if not block.endswith((b"\n", b"\r")):
                note = "the last line has no line end, so its last value may be cut off"
                self.reading.note(self.file, note)
            skip = last_line_end(block, max(len(block) - _THINNED_BYTES, 1)) if thinned else 0
            yield self._chunk(block[skip:], offset + skip, names, numeric)
            offset += len(block)

    def _chunk(
        self, block: bytes, offset: int, names: Sequence[str], numeric: Collection[str]
    ) -> Chunk:
        place = partial(self._place, offset)
        with suppress(pa.ArrowInvalid):
            table = self._parse(block, names, numeric, 2**20)
            # Among numbers, a header that comes again fails by itself.
            if pa.float64() in table.schema.types or not _may_repeat_header(table):
                return Chunk(table, place)
        table = self._parse(self._cleaned(block, offset), names, (), 2 * MAX_LINE_BYTES)
        return Chunk(self._plain_numbers(table, numeric), place)

    def _parse(
        self, block: bytes, names: Sequence[str], numeric: Collection[str], step: int
    ) -> pa.Table:
        """Arrow parses `step` bytes at a time, and no row may be longer."""
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(block)),
            pyarrow.csv.ReadOptions(column_names=self.names, block_size=step),
            pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=b'"' in block),
            pyarrow.csv.ConvertOptions(
                column_types={name: "float64" if name in numeric else "string" for name in names},
                include_columns=names,
                null_values=NULLS,
                decimal_point=self.decimal,
            ),
        )

    def _cleaned(self, block: bytes, offset: int) -> bytes:
        """The block with comments and repeated headers blanked. A ragged row is an error."""
        kept = io.StringIO()
        writer = csv.writer(kept, delimiter=self.separator)
        end_of_header = _last_words(self.names)
        for line, row in self._rows(block):
            is_header = _last_words(row) == end_of_header and not end_of_header[0].isdigit()
            is_ragged = len(row) != len(self.names)
            if is_header or (is_ragged and _NO_DATA.match("".join(row))):
                row = [""] * len(self.names)
            elif is_ragged:
                cause = f"it has {len(row)} fields, and the other rows have {len(self.names)}"
                is_last = line == len(block.splitlines()) and not block.endswith((b"\n", b"\r"))
                if is_last and len(row) < len(self.names):
                    cause += ": is it cut off?"
                raise self.file.error(cause, f"line {self._lines_before(offset) + line}")
            writer.writerow(row)
        return kept.getvalue().encode() + b"\n"

    def _rows(self, block: bytes) -> Iterator[tuple[int, list[str]]]:
        """The block's rows as Arrow counts them, without empty lines, each with its line."""
        lines = io.StringIO(block.decode("utf-8-sig", errors="replace"), newline="")
        reader = csv.reader(lines, delimiter=self.separator)
        try:
            yield from ((reader.line_num, row) for row in reader if row)
        except csv.Error as error:
            cause = f"a quote is not closed, or a cell is too long ({error})"
            raise self.file.error(cause) from None

    def _plain_numbers(self, table: pa.Table, numeric: Collection[str]) -> pa.Table:
        """These columns without marks between thousands, and with a decimal point."""
        groups = f"[.,{_GROUPING}]".replace(self.decimal, "")
        grouped = rf"^\s*-?\d{{1,3}}({groups}\d{{3}})+([{self.decimal}]\d*)?\s*$"
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for name in columns.keys() & numeric:
            cells = columns[name]
            if pc.any(is_grouped := pc.match_substring_regex(cells, grouped)).as_py():
                cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, groups, ""), cells)
            if self.decimal == ",":
                cells = pc.replace_substring_regex(
                    cells, r"^(\s*-?\d*),(\d+([eE].*)?\s*)$", r"\1.\2"
                )
            columns[name] = cells
        return pa.table(columns)

    def _place(self, offset: int, row: int) -> str:
        block = next(self.file.blocks(max(self.reading.block_bytes, SAMPLE_BYTES) * 2, offset), b"")
        line = next((line for line, _ in islice(self._rows(block), row, None)), 1)
        return f"line {self._lines_before(offset) + line}"

    def _lines_before(self, offset: int) -> int:
        with self.file.open() as stream:
            lines = io.TextIOWrapper(stream, "latin-1", newline="")
            return sum(1 for _ in takewhile(lambda end: end <= offset, accumulate(map(len, lines))))


class _Split(NamedTuple):
    """The first lines, as one separator splits them."""

    merit: float  # the share of rows that are alike; a space separates only if nothing else does
    separator: str
    rows: list[list[str]]
    starts: list[int]  # the line at which each row starts
    width: int  # the usual count of fields


def _split(lines: list[str], separator: str, least_width: int) -> _Split | None:
    """The lines split at this separator, or None if too few rows then have one width."""
    reader = csv.reader(lines, delimiter=separator)
    try:
        read = [(row, reader.line_num) for row in reader]
    except csv.Error:
        return None
    rows = [row for row, _ in read]
    widths = Counter(len(row) for row in rows if len(row) >= least_width)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    if not width or not sum(map(any, rows)) - 6 <= 2 * widths.total() <= 4 * widths[width]:
        return None
    merit = widths[width] / len(rows) - (separator == " ")
    return _Split(merit, separator, rows, [0, *(end for _, end in read)], width)


def _top(rows: list[list[str]], width: int) -> int:
    """The index of the table's first row, below any title. A title has fewer filled cells."""
    filled = [
        sum(map(bool, map(str.strip, row))) if abs(len(row) - width) <= 1 else -1 for row in rows
    ]
    most = max(filled)
    wide = [i for i, cells in enumerate(filled) if 2 * cells > most or cells == most]
    # A title with a few commas is as wide as a narrow table, whose header then has more words.
    for i in takewhile(lambda i: _is_header(rows[i]), wide):
        if filled[i] == _count_words(rows[i]) > _count_words(rows[wide[0]]):
            return i
    return wide[0]


def _count_words(row: list[str]) -> int:
    return sum(cell.strip()[:1].isalpha() for cell in row)


def _last_words(row: Sequence[str]) -> list[str]:
    """The last two cells that are filled, the very last first."""
    return list(islice(filter(None, map(str.strip, reversed(row))), 2))


def _may_repeat_header(table: pa.Table) -> bool:
    """Whether a column of text holds its own name, as where files were joined end to end."""
    name = max(table.column_names, key=lambda name: len(name.strip()))
    pattern = f"^[ \t\ufeff]*{re.escape(name.strip())}[ \t]*$"
    return any_cell_matches(table[name], pattern, name.strip().encode())


def _is_header(row: list[str]) -> bool:
    """Whether the cells are mostly words, or else count the columns, as pandas writes them."""
    cells = [cell.strip() for cell in row if cell.strip()]
    if cells and cells[-1].isdecimal():
        last = int(cells[-1])
        if cells[-3:] == [str(last - 2), str(last - 1), str(last)]:
            return True
    values = sum(1 for cell in cells if _NUMBER.fullmatch(cell) or cell[0] in "[{")
    return 2 * values < len(cells) - 1


def _names(header: list[str], rows: list[list[str]], width: int) -> tuple[str, ...]:
    """A distinct name for each column.

    A repeated name gets blanks at its end. They make it distinct for Arrow, and do not change what
    it means, since names are compared by their letters.
    """
    cells = [cell.strip() for cell in header]
    if len(cells) < width:  # a separator ends each row, or R has left its index unnamed
        trailing = not any(row[-1].strip() for row in rows if len(row) == width)
        cells = [*cells, ""] if trailing else ["", *cells]
    elif len(cells) > width and not cells[-1]:
        cells.pop()
    seen: dict[str, Iterator[int]] = defaultdict(count)
    return tuple(cell + f"{next(seen[cell]):b}".lstrip("0").translate(_BLANKS) for cell in cells)


def _decimal_mark(file: File, rows: list[list[str]]) -> str:
    """The decimal mark that the rows show. A comma that may be either, as in 1,234, is an error."""
    if "," not in "".join(map("".join, rows)):
        return "."
    grouping = re.compile(rf"(?<=\d)[{_GROUPING}](?=\d{{3}})")
    cells = [grouping.sub("", cell) for row in rows for cell in row]
    with_comma = next((cell for cell in cells if "," in cell and _NUMBER.fullmatch(cell)), None)
    if with_comma is None:
        return "."
    for mark, other in (",.", ".,"):
        decimal = re.compile(_DECIMAL.format(mark=f"[{mark}]", other=re.escape(other)))
        if any(map(decimal.fullmatch, cells)):
            return mark
    raise file.error(
        f"the comma in {with_comma!r} may mark decimals or thousands; set --decimal to , or ."
    )
