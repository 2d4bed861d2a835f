"""The symbols of files that name none, and of files that give different books one name."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import timedelta
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from replay.files.file import File
from replay.files.inference.columns import SYMBOL, VENUE, letters, rank_among
from replay.files.inference.dates import DATE_IN_NAME, day_of
from replay.files.inference.separation import are_interleaved_books
from replay.files.overlap import checksums
from replay.files.read_state import Reading
from replay.files.reader import FileReader, Role
from replay.files.series import rows_by_symbol
from replay.market.books import Books, concat
from replay.market.epochs import datetime_ns

_NUMBERED = re.compile(
    r"(19|20)\d\d(-?(0[1-9]|1[0-2])(-?\d\d[\dT_-]*)?)?"  # a year, a month or a day
    r"|\d\d?|\d{10,}|(part|data|chunk)[_-]\d.*|\w+=.*"
)
_DATED = re.compile(
    rf"[-_. ]*({DATE_IN_NAME.pattern}(T\d+Z?|[T_ -][0-2]\d([-_:]\d\d){{0,2}}(?![^\W_]))?"
    r"|(?<![^\W_])20\d\d-(0[1-9]|1[0-2])$|(?<![^\W_])(part|chunk)[-_]?\d+$)"
)
# Words that say what a file holds, and not of which symbol.
_CONTENT = re.compile(
    r"(?<![^\W_])((agg)?trades?|(order_?)?books?|lob|l2|depth|quotes?|ticks?|snap(shot)?s?"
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
_EXPIRY = timedelta(days=7)  # a date in a name that is this far after the books names a contract


class _Span(NamedTuple):
    first_ns: int
    last_ns: int
    reader: FileReader


def settle_names(readers: Sequence[FileReader], reading: Reading) -> None:
    """Give each reader the symbol and the venue of its rows that name none."""
    for reader in readers:
        reader.venue = _partition_value(reader.file, VENUE)
    _name_files(readers, reading)
    _note_venues(readers, reading)
    if _tell_files_apart(readers, reading):
        _note_venues(readers, reading)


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
    nameless = []
    given: dict[Role, set[str]] = defaultdict(set)
    for reader in readers:
        first = reader.first_rows()
        first_ns = int(first.ts_ns.max(initial=0))
        reader.symbol = symbol_of(reader.file, first_ns)
        symbols = {label.symbol for label in first.labels} - {""}
        given[reader.role] |= symbols
        if not symbols:
            nameless.append(reader)
    in_rows = set().union(*given.values())
    taken = given[Role.BOOKS] | given[Role.UPDATES]
    _name_by_folders([reader for reader in nameless if not _subject(reader.symbol)])
    _pair_files(nameless, given)
    _shorten_names([reader for reader in nameless if reader.symbol not in in_rows], taken)
    if chosen := reading.options.symbol:
        for reader in set(readers) - set(nameless):
            reader.symbol = chosen
        _name_as_chosen(nameless, chosen)
    for reader in nameless:
        if (value := _partition_value(reader.file, _UNKNOWN_KEY)) != reader.symbol:
            reader.venue = reader.venue or value
    have_one_name = len({reader.symbol for reader in nameless}) == 1
    for reader in nameless:
        reader.detail_is_symbol = have_one_name


def _pair_files(nameless: Sequence[FileReader], given: dict[Role, set[str]]) -> None:
    """Snapshots are of the symbol of their updates, and other files of their books'."""
    for role in Role:
        symbols = given[Role.UPDATES] | (set() if role is Role.BOOKS else given[Role.BOOKS])
        for reader in [reader for reader in nameless if reader.role is role]:
            own = _subject(reader.symbol) if role is Role.TRADES else ""
            reader.symbol = _partner(reader.symbol, symbols) or own or reader.symbol
            given[role].add(reader.symbol)


def _shorten_names(readers: Sequence[FileReader], taken: Collection[str]) -> None:
    """`AAPL_book.csv` holds AAPL, unless that would give two books one name."""
    of_books = [reader for reader in readers if reader.role is not Role.TRADES]
    shorter = {name: _AROUND_SYMBOL.sub("", name) for name in {each.symbol for each in of_books}}
    uses = Counter([*shorter.values(), *taken])
    from_stems = {reader.symbol for reader in of_books if reader.symbol in reader.file.stem}
    for reader in readers:
        if reader.symbol in from_stems:
            name = shorter[reader.symbol]
            if uses[name] == 1 and (_subject(name) or name.isupper()):
                reader.symbol = name


def _name_as_chosen(readers: Sequence[FileReader], chosen: str) -> None:
    """The setting `symbol` names these files, unless it picks one from a file for each symbol."""
    roles = {reader.role for reader in readers if reader.symbol == chosen} - {Role.TRADES}
    own_names = {reader.symbol for reader in readers if reader.role in roles}
    for reader in readers:
        if reader.symbol not in own_names:
            reader.symbol = chosen


def _name_by_folders(readers: Sequence[FileReader]) -> None:
    """Files with names like `books.csv` take those of their folders, if these differ."""
    names = [_folder_name(reader.file) for reader in readers]
    if len({name for name in names if _subject(name)}) > 1:
        for reader, name in zip(readers, names, strict=True):
            reader.symbol = name or reader.symbol


def _partner(name: str, symbols: Collection[str]) -> str | None:
    """The one symbol that a file of this name is about, as `AAPL_trades` is about `AAPL_books`."""
    if name in symbols:
        return name
    subject = _subject(name).lower()
    fits = [symbol for symbol in symbols if _subject(symbol).lower() == subject]
    if not fits and not subject:
        fits = list(symbols)
    return fits[0] if len(fits) == 1 else None


def _note_venues(readers: Sequence[FileReader], reading: Reading) -> None:
    reading.venues.clear()
    for reader in readers:
        for label in reader.first_rows().labels if reader.role is not Role.TRADES else ():
            if venue := label.venue or reader.venue:
                first_venue = reading.venues.setdefault(reader.bare_name(label), venue)
                reading.names_venues |= first_venue != venue


def _tell_files_apart(readers: Sequence[FileReader], reading: Reading) -> bool:
    """Where two files have different books of one symbol at once, their paths name their venues."""
    spans = defaultdict(list)
    for reader in readers:
        if reader.role is Role.BOOKS:
            first = reader.named(*reader.first_rows())
            for symbol, rows in rows_by_symbol(first):
                ts_ns = first.ts_ns[rows]
                spans[symbol].append(_Span(int(ts_ns.min()), int(ts_ns.max()), reader))
    judged = set()
    parts: set[str] = set()
    for symbol, of_symbol in spans.items():
        for one, other in pairwise(sorted(of_symbol, key=lambda span: span.first_ns)):
            pair = _differing_parts(one.reader.file, other.reader.file)
            if other.first_ns < one.last_ns and pair not in judged:
                judged.add(pair)
                if _are_different_books(symbol, one.reader, other.reader, reading):
                    parts.update(pair)
    for reader in readers:
        if part := next((part for part in _path_parts(reader.file)[::-1] if part in parts), None):
            reader.venue = unquote(part.rpartition("=")[2])
    return bool(parts)


def _are_different_books(symbol: str, one: FileReader, other: FileReader, reading: Reading) -> bool:
    samples = [_first_books(reader, symbol) for reader in (one, other)]
    if not all(map(len, samples)):
        return False
    both = samples[1][samples[1].ts_ns <= samples[0].ts_ns.max()]
    if 5 * np.isin(checksums(both), checksums(samples[0])).sum() > len(both):
        return False  # the same books, which the merge takes once
    books = concat(samples)
    source = np.repeat([0, 1], list(map(len, samples)))
    order = np.argsort(books.ts_ns, kind="stable")
    depths = [int(np.isfinite(sample.levels[:, 0::4]).sum(axis=1).max()) for sample in samples]
    in_two_folders = _folders(one.file) != _folders(other.file)
    if are_interleaved_books(books[order], source[order], is_likely=in_two_folders):
        return True
    if min(depths) * 2 <= max(depths) and reading.options.check_market:
        raise one.file.error(
            f"it has {symbol} to {depths[0]} levels, and {other.file} has it to {depths[1]} at "
            "the same times; give only one of them"
        )
    return False


def _first_books(reader: FileReader, symbol: str) -> Books:
    counts = reader.reading.counts.copy()
    books = next(filter(len, reader.stream().open()), Books.empty())
    reader.reading.counts = counts
    rows = dict(rows_by_symbol(books)).get(symbol, np.empty(0, np.intp))
    return books[rows[~books.is_trade[rows]][:1000]]


def _differing_parts(one: File, other: File) -> tuple[str, str]:
    """The outermost folders, or else the names, in which two paths differ."""
    for parts in zip(_path_parts(one), _path_parts(other), strict=False):
        if parts[0] != parts[1]:
            return parts
    return one.location.name, other.location.name


def _path_parts(file: File) -> list[str]:
    """The folders, then the name without its date, then the whole name."""
    return [*_folders(file), _undated(file.stem) or file.stem, file.location.name]


def _folders(file: File) -> tuple[str, ...]:
    location = PurePath(file.path.absolute(), file.location.relative_to(file.path))
    return location.parent.parts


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
