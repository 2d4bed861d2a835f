"""The symbols of files that name none, and of files that give different books one name."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from replay.files.file import File
from replay.files.inference.columns import SYMBOL, VENUE, letters, rank_among
from replay.files.inference.dates import DATE_IN_NAME, day_of
from replay.files.inference.separation import are_interleaved_books, find_separators
from replay.files.overlap import checksums
from replay.files.read_state import Reading
from replay.files.reader import FileReader, Role
from replay.files.series import rows_by_symbol
from replay.market.books import NO_TIME, Books, concat
from replay.market.epochs import LATEST_NS, datetime_ns

_NUMBERED = re.compile(
    r"(19|20)\d\d(-?(0[1-9]|1[0-2])(-?\d\d[\dT_-]*)?)?"  # a year, a month or a day
    r"|\d\d?|\d{10,}|(part|data|chunk)[_-]\d.*|\w+=.*"
)
_DATED = re.compile(
    rf"[-_. ]*({DATE_IN_NAME.pattern}(T\d+Z?|[T_ -][0-2]\d([-_:]\d\d){{0,2}}(?![^\W_]))?"
    r"|(?<![^\W_])20\d\d-(0[1-9]|1[0-2])$|(?<![^\W_])((part|chunk)[-_]?\d+|latest|current)$)"
)
# Words that say what a file holds, and not of which symbol.
_CONTENT = re.compile(
    r"(?<![^\W_])((agg)?trades?|(order_?)?books?|lob|l2|depth|quotes?|ticks?|snapshots?|(?-i:[sS]naps?)"
    r"|updates?|diffs?|deltas?|data|time[-_ ]?(and|&)[-_ ]?sales)(?![^\W_])",
    re.I,
)
# Those of them that are left out of a symbol. Others, such as DATA and SNAP, are tickers too.
_BOOK_WORD = r"(order[-_ ]?)?books?|depth|quotes?|snapshots?|updates?|l2|(?-i:lob|ticks?|data)"
_AROUND_SYMBOL = re.compile(
    rf"^(?:(?:order[-_ ]?)?books?|depth|quotes?|l2)[-_ ]+|(?:[-_. ]+(?:{_BOOK_WORD}))+$", re.I
)
# The keys of `key=value` folders that cut one book into parts.
_PART_KEY = (
    r".*(date|day|time|year|month|week|hour|minute|type|kind)|d[st]|ts|part(ition)?|batch|bucket"
    r"|chunk|shard|worker|run|session|version|table|channel|schema|stream|depth|levels?"
)
_UNKNOWN_KEY = [f"(?!({'|'.join([_PART_KEY, *SYMBOL, *VENUE])})$).+"]
_COMPARED_BOOKS = 1000
_EXPIRY = timedelta(days=7)  # a date in a name that is this far after the books names a contract


class _Start(NamedTuple):
    """The times of a symbol's rows among a file's first."""

    first_ns: int
    last_ns: int
    reader: FileReader


def settle_names(readers: Sequence[FileReader], reading: Reading) -> list[FileReader]:
    """Give each reader the symbol and the venue of its rows that name none.

    Returns the readers without those that have only fewer levels of other files' books.
    """
    for reader in readers:
        reader.venue = _partition_value(reader.file, VENUE)
    _name_files(readers, reading)
    _note_venues(readers, reading)
    kept = _tell_files_apart(readers, reading)
    _note_venues(kept, reading)
    return kept


def symbol_of(file: File, first_ns: int = 0) -> str:
    """The symbol in a file's path: a `symbol=` folder, its name without the date, or its folder."""
    if symbol := _partition_value(file, SYMBOL):
        return symbol
    if not _NUMBERED.fullmatch(file.stem):
        day = day_of(file.stem)
        is_expiry = first_ns and day and datetime_ns(day - _EXPIRY) > first_ns
        if name := file.stem if is_expiry else _undated(file.stem):
            return name
    return _folder_name(file) or file.stem


def _name_files(readers: Sequence[FileReader], reading: Reading) -> None:
    given: dict[Role, set[str]] = defaultdict(set)  # the symbols that rows name
    nameless = []
    for reader in readers:
        reader.symbol = symbol_of(reader.file, int(reader.first_rows().ts_ns.max(initial=0)))
        symbols = {label.symbol for label in reader.first_rows().labels} - {""}
        given[reader.role] |= symbols
        if not symbols:
            nameless.append(reader)
    _name_by_folders(nameless)
    _shorten_names([reader for reader in nameless if reader.role is not Role.TRADES], given)
    _pair_files(nameless, given)
    if chosen := reading.options.symbol:
        for reader in set(readers) - set(nameless):
            reader.symbol = chosen
        _name_as_chosen(nameless, chosen)
    have_one_name = len({reader.symbol for reader in nameless}) == 1
    for reader in nameless:
        reader.detail_is_symbol = have_one_name
        if (value := _partition_value(reader.file, _UNKNOWN_KEY)) != reader.symbol:
            reader.venue = reader.venue or value


def _shorten_names(readers: Sequence[FileReader], given: dict[Role, set[str]]) -> None:
    """`AAPL_book.csv` holds AAPL, unless that would give two books one name."""
    shorter = {reader: _AROUND_SYMBOL.sub("", reader.symbol) for reader in readers}
    names = {reader.symbol: shorter[reader] for reader in readers if reader.role is Role.BOOKS}
    uses = Counter([*names.values(), *given[Role.BOOKS]])
    for reader, name in shorter.items():
        is_subject = _subject(name) or name.isupper()
        if reader.symbol in reader.file.stem and uses[name] <= 1 and is_subject:
            reader.symbol = name


def _pair_files(nameless: Sequence[FileReader], given: dict[Role, set[str]]) -> None:
    """Books, updates and trades of one subject get one symbol, spelt as any rows spell it."""
    for role in Role:
        symbols = given[Role.UPDATES] | (set() if role is Role.BOOKS else given[Role.BOOKS])
        traded = {letters(symbol): symbol for symbol in given[Role.TRADES]}
        for reader in [reader for reader in nameless if reader.role is role]:
            own = _subject(reader.symbol) if role is Role.TRADES else ""
            if not own and reader.symbol not in given[Role.TRADES]:
                own = traded.get(letters(reader.symbol), "")
            reader.symbol = _partner(reader.symbol, symbols) or own or reader.symbol
            given[role].add(reader.symbol)


def _name_as_chosen(readers: Sequence[FileReader], chosen: str) -> None:
    """The setting `symbol` names these files, unless it picks one from a file for each symbol."""
    roles = {reader.role for reader in readers if reader.symbol == chosen} - {Role.TRADES}
    own_names = {reader.symbol for reader in readers if reader.role in roles}
    for reader in readers:
        if reader.symbol not in own_names:
            reader.symbol = chosen


def _name_by_folders(readers: Sequence[FileReader]) -> None:
    """A file such as `books.csv` takes its folder's name, if another differs or has taken it."""
    folders = {each: _folder_name(each.file) for each in readers if not _subject(each.symbol)}
    differ = len(set(filter(_subject, folders.values()))) > 1
    taken = {reader.symbol for reader in readers}
    for reader, folder in folders.items():
        if folder and (differ or folder in taken):
            reader.symbol = folder


def _partner(name: str, symbols: Collection[str]) -> str | None:
    """The one symbol that a file of this name is about, as `AAPL_trades` is about `AAPL_books`."""
    if name in symbols:
        return name
    subject = letters(_subject(name))
    fits = [symbol for symbol in symbols if letters(_subject(symbol)) == subject]
    if not fits and not subject:
        fits = list(symbols)
    return fits[0] if len(fits) == 1 else None


def _note_venues(readers: Sequence[FileReader], reading: Reading) -> None:
    reading.venues.clear()
    for reader in readers:
        for label in reader.labels if reader.role is not Role.TRADES else ():
            if venue := label.venue or reader.venue:
                first_venue = reading.venues.setdefault(reader.bare_name(label), venue)
                reading.names_venues |= first_venue != venue


def _tell_files_apart(readers: Sequence[FileReader], reading: Reading) -> list[FileReader]:
    """Where two files have different books of one symbol, what differs between them names these.

    That is a column with one value in each, or else a part of their paths. Each is judged once.
    """
    judged: set[tuple[str, ...]] = {()}
    columns: set[str] = set()
    venues: set[str] = set()
    shallow: set[str] = set()
    for symbol, one, other, overlap in _neighbours(readers):
        values = {
            name: [value, other.constants[name]]
            for name, value in one.constants.items()
            if other.constants.get(name, value) != value
        }
        parts = _differing_parts(one.file, other.file) if overlap else ()
        if (*values, *parts) in judged:
            continue
        judged.add((*values, *parts))
        later = _books_from(other, symbol, NO_TIME)
        earlier = _books_from(one, symbol, int(later.ts_ns.min(initial=LATEST_NS)))
        both = later[later.ts_ns <= earlier.ts_ns.max(initial=NO_TIME)]
        is_shared = 5 * np.isin(checksums(both), checksums(earlier)).sum() > len(both)
        if is_shared or not (len(earlier) and len(later)):
            continue  # the merge takes the same books once
        books = concat([earlier, later])
        source = np.repeat([0, 1], [len(earlier), len(later)])
        order = np.argsort(books.ts_ns, kind="stable")
        depths = [np.isfinite(each.levels[:, 0::4]).sum(axis=1).max() for each in (earlier, later)]
        in_two_folders = _folders(one.file) != _folders(other.file)
        if values and (found := find_separators(books, pa.table(values).take(source))):
            columns.add(found[0])
        elif overlap and are_interleaved_books(books[order], source[order], in_two_folders):
            venues.update(parts)
        elif overlap and 2 * min(depths) <= max(depths):
            shallow.add(parts[int(np.argmin(depths))])
    for reader in readers:
        reader.detail = ":".join(
            reader.constants[name] for name in reader.constants if name in columns
        )
        if part := next((part for part in _path_parts(reader.file)[::-1] if part in venues), None):
            reader.venue = unquote(part.rpartition("=")[2])
    return _without_shallow(readers, shallow, reading)


def _neighbours(
    readers: Sequence[FileReader],
) -> Iterator[tuple[str, FileReader, FileReader, bool]]:
    """Each symbol's files of books, two by two in order of time, and whether they overlap."""
    starts = defaultdict(list)
    for reader in readers:
        if reader.role is Role.BOOKS:
            first = reader.named(*reader.first_rows())
            for symbol, rows in rows_by_symbol(first):
                ts_ns = first.ts_ns[rows]
                starts[symbol].append(_Start(int(ts_ns.min()), int(ts_ns.max()), reader))
    for symbol, of_symbol in starts.items():
        for one, other in pairwise(sorted(of_symbol, key=lambda start: start.first_ns)):
            # Paths that differ only in numbers are one series, whose ends are not worth a search.
            shapes = {re.sub(r"\d+", "", str(start.reader.file)) for start in (one, other)}
            end_ns = one.last_ns if len(shapes) == 1 else one.reader.end_ns()
            yield symbol, one.reader, other.reader, other.first_ns < end_ns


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


def _without_shallow(
    readers: Sequence[FileReader], parts: set[str], reading: Reading
) -> list[FileReader]:
    """A file with such a part in its path goes. If it has symbols of its own, it is named apart."""
    part_of = {reader: parts.intersection(_path_parts(reader.file)) for reader in readers}
    kept = [reader for reader in readers if not part_of[reader] or reader.role is not Role.BOOKS]
    deep = {each.name(label) for each in kept if each.role is Role.BOOKS for label in each.labels}
    for reader in [reader for reader in readers if part_of[reader] and reader not in kept]:
        if deep.issuperset(map(reader.name, reader.labels)):
            reading.say(f"passed over {reader.file}: another file has its books to more levels")
        else:
            reader.detail = min(part_of[reader])
            kept.append(reader)
    return kept


def _differing_parts(one: File, other: File) -> tuple[str, ...]:
    """The outermost folders, or else the names, in which two paths differ."""
    for parts in zip(_path_parts(one), _path_parts(other), strict=False):
        if parts[0] != parts[1]:
            return parts
    return one.location.name, other.location.name


def _path_parts(file: File) -> list[str]:
    """The folders, then the name without its date, then the whole name."""
    return [*_folders(file), _undated(file.stem) or file.stem, file.location.name]


def _folders(file: File) -> tuple[str, ...]:
    return Path(file.location).absolute().parts[:-1]


def _folder_name(file: File) -> str:
    """The nearest folder that may be called after a symbol."""
    if value := _partition_value(file, _UNKNOWN_KEY):
        return value
    for folder in reversed(_folders(file)):
        if not _NUMBERED.fullmatch(folder):
            return _undated(folder) or folder
    return ""


def _partition_value(file: File, keys: Sequence[str]) -> str:
    """The value of the nearest `key=value` folder with such a key, or ""."""
    for folder in reversed(_folders(file)):
        key, equals, value = folder.partition("=")
        if equals and rank_among(letters(key), keys) >= 0:
            return unquote(value)
    return ""


def _undated(name: str) -> str:
    return _DATED.sub("", name).strip("-_. ")


@lru_cache(2**14)
def _subject(name: str) -> str:
    """A name without the words that only say what a file holds."""
    return _CONTENT.sub("", name).strip("-_. ")
