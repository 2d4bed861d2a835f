"""Files that give different books one symbol, told apart by what else differs between them.

That is a column with one value in each file, or a part of their paths. Each such difference is
judged once, on the books of one symbol in the first two files that show it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from replay.files.inference.separation import are_interleaved_books, find_separators
from replay.files.naming import is_serial, note_venues, path_parts
from replay.files.overlap import checksums
from replay.files.read_state import Reading
from replay.files.reader import FileReader, Role
from replay.files.series import rows_by_symbol
from replay.market.books import NO_TIME, Books, concat
from replay.market.epochs import LATEST_NS

_COMPARED_BOOKS = 1000


def tell_apart(readers: Sequence[FileReader], reading: Reading) -> list[FileReader]:
    """Give different books different names, and return the files that are worth reading.

    A file is left out if another has all its books, to at least twice as many levels.
    """
    judged: set[tuple[str, ...]] = {()}
    marks: dict[str, set[str]] = defaultdict(set)  # the columns and parts of paths, by verdict
    for symbol, one, other, parts in _neighbours(readers):
        shared = [name for name in one.constants if name in other.constants]
        columns = [name for name in shared if one.constants[name] != other.constants[name]]
        if (*columns, *parts) not in judged:
            judged.add((*columns, *parts))
            verdict, names = _judge(symbol, one, other, columns, parts)
            marks[verdict].update(names)
    shallow = {}
    for reader in readers:
        details = [value for name, value in reader.constants.items() if name in marks["column"]]
        parts = path_parts(reader.file)
        for part in [part for part in parts if part in marks["path"]][-1:]:
            if _has_venue_column(reader):
                details.append(unquote(part.rpartition("=")[2]))
            else:
                reader.venue = unquote(part.rpartition("=")[2])
        reader.detail = ":".join(details)
        if reader.role is Role.BOOKS and (found := marks["shallow"].intersection(parts)):
            shallow[reader] = min(found)
    kept = [reader for reader in readers if reader not in shallow]
    deep = {each.name(label) for each in kept if each.role is Role.BOOKS for label in each.labels}
    for reader, part in shallow.items():
        if deep.issuperset(map(reader.name, reader.labels)):
            reading.say(f"passed over {reader.file}: another file has its books to more levels")
        else:  # it has symbols of its own too
            reader.detail = part
            kept.append(reader)
    note_venues(kept, reading)
    return kept


def _neighbours(
    readers: Sequence[FileReader],
) -> Iterator[tuple[str, FileReader, FileReader, Sequence[str]]]:
    """Yield each symbol's files in pairs that follow each other in time.

    If the two overlap in time, the last item has the first parts in which their paths differ.
    """
    spans = defaultdict(list)  # of each symbol's rows among each file's first
    for reader in readers:
        first = reader.named(reader.first_rows)
        for symbol, rows in rows_by_symbol(first) if reader.role is Role.BOOKS else ():
            spans[symbol].append((first.ts_ns[rows].min(), first.ts_ns[rows].max(), reader))
    for symbol, of_symbol in spans.items():
        of_symbol.sort(key=lambda span: span[0])
        for (_, last_ns, one), (start_ns, _, other) in pairwise(of_symbol):
            pairs = zip(path_parts(one.file), path_parts(other.file), strict=False)
            parts = next((pair for pair in pairs if pair[0] != pair[1]), ("", ""))
            # The files of a series follow each other, so their ends are not worth a search.
            end_ns = last_ns if is_serial(one.file, parts[0]) else one.end_ns()
            yield symbol, one, other, parts if start_ns < end_ns else ()


def _judge(
    symbol: str, one: FileReader, other: FileReader, columns: Sequence[str], parts: Sequence[str]
) -> tuple[str, Sequence[str]]:
    """Compare one symbol's books in two files. Returns a verdict, and the names that it rests on.

    The verdict is "same"; or "column" or "path" for different books, which those columns or parts
    of paths tell apart; or "shallow" if the file with that part has only fewer levels.
    """
    later = _books_from(other, symbol, NO_TIME)
    earlier = _books_from(one, symbol, int(later.ts_ns.min(initial=LATEST_NS)))
    both = later[later.ts_ns <= earlier.ts_ns.max(initial=NO_TIME)]
    is_shared = 5 * np.isin(checksums(both), checksums(earlier)).sum() > len(both)
    if is_shared or not (len(earlier) and len(later)):
        return "same", ()  # the merge takes the shared books once
    books = concat([earlier, later])
    source = np.repeat([0, 1], [len(earlier), len(later)])
    values = pa.table({name: [one.constants[name], other.constants[name]] for name in columns})
    by_column = find_separators(books, values.take(source))[:1] if columns else []
    if parts:
        order = np.argsort(books.ts_ns, kind="stable")
        is_likely = bool(columns) or one.file.location.parent != other.file.location.parent
        depths = [np.isfinite(each.levels[:, 0::4]).sum(axis=1).max() for each in (earlier, later)]
        is_series = is_serial(one.file, parts[0])
        if are_interleaved_books(books[order], source[order], is_likely):
            if not (by_column and (is_series or _has_venue_column(one))):
                return "path", parts
        elif 2 * min(depths) <= max(depths) and not is_series:
            return "shallow", [parts[int(np.argmin(depths))]]
    return "column", by_column


def _has_venue_column(reader: FileReader) -> bool:
    return any(label.venue for label in reader.labels)


def _books_from(reader: FileReader, symbol: str, start_ns: int) -> Books:
    """A symbol's first books from this time on, or its last ones if it ends before."""
    counts = reader.reading.counts.copy()
    books = Books.empty()
    for batch in reader.stream().open():
        if symbol in batch.symbols:
            is_wanted = (batch.symbol_id == batch.symbols.index(symbol)) & ~batch.is_trade
            books = concat([books[-_COMPARED_BOOKS:], batch[is_wanted]])
        if np.count_nonzero(books.ts_ns >= start_ns) >= _COMPARED_BOOKS:
            break
    reader.reading.counts = counts
    later = books[books.ts_ns >= start_ns]
    return later[:_COMPARED_BOOKS] if len(later) else books[-_COMPARED_BOOKS:]
