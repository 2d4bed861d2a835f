"""The symbols and venues of files whose rows name none, which come from their paths."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import timedelta
from functools import lru_cache
from urllib.parse import unquote

from replay.files.file import File
from replay.files.inference.columns import SYMBOL, VENUE, letters, rank_among
from replay.files.inference.dates import DATE_IN_NAME, day_of
from replay.files.read_state import Reading
from replay.files.reader import FileReader, Role
from replay.market.epochs import datetime_ns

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
    r"(?<![^\W_])((agg)?trades?|(order_?)?books?|lob|l2|depth|quotes?|ticks?|snapshots?"
    r"|(?-i:[sS]naps?)|updates?|diffs?|deltas?|data|time[-_ ]?(and|&)[-_ ]?sales)(?![^\W_])",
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


def name_files(readers: Sequence[FileReader], reading: Reading) -> None:
    """Give each reader the symbol and the venue of its rows that name none."""
    given: dict[Role, set[str]] = defaultdict(set)  # the symbols that rows name
    nameless = []
    for reader in readers:
        reader.venue = _partition_value(reader.file, VENUE)
        reader.symbol = symbol_of(reader.file, int(reader.first_rows.ts_ns.max(initial=0)))
        symbols = {label.symbol for label in reader.first_rows.labels} - {""}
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
    venues = {name for each in readers if each.role is not Role.TRADES for name in each.venues()}
    reading.has_several_venues = len(venues - {""}) > 1
    note_venues(readers, reading)


def note_venues(readers: Sequence[FileReader], reading: Reading) -> None:
    """Settle whether any symbol has books on two venues, so that all names need their venue."""
    reading.venues.clear()
    for reader in readers:
        for label in reader.labels if reader.role is not Role.TRADES else ():
            if venue := reader.venue_of(label):
                first_venue = reading.venues.setdefault(reader.bare_name(label), venue)
                reading.names_venues |= first_venue != venue


def path_parts(file: File) -> list[str]:
    """The folders, then the name without its date, then the whole name."""
    return [*file.folders, _undated(file.stem) or file.stem, file.location.name]


def is_serial(file: File, part: str) -> bool:
    """Whether this part of a file's path only gives its place in a series, as a date does."""
    return part == file.location.name or bool(_NUMBERED.fullmatch(part.rpartition("=")[2]))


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
    """Give the files of one instrument's books, updates and trades the same symbol.

    Where a file's rows spell the symbol, as `BTC/USD` beside `BTC_USD.csv`, theirs is taken.
    """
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
    """Apply the setting `symbol` to files that are named by their paths.

    If a file of books has that name already, the setting picks it from among the others, and they
    keep their names. Otherwise the setting renames all the files.
    """
    roles = {reader.role for reader in readers if reader.symbol == chosen} - {Role.TRADES}
    own_names = {reader.symbol for reader in readers if reader.role in roles}
    for reader in readers:
        if reader.symbol not in own_names:
            reader.symbol = chosen


def _name_by_folders(readers: Sequence[FileReader]) -> None:
    """Name files such as `books.csv` after their folders, if those can tell the symbols.

    They can if they differ, as `A/` and `B/` do, or if another file is named after the folder.
    """
    folders = {each: _folder_name(each.file) for each in readers if not _subject(each.symbol)}
    differ = len(set(filter(_subject, folders.values()))) > 1
    taken = {reader.symbol for reader in readers}
    for reader, folder in folders.items():
        if folder and (differ or folder in taken):
            reader.symbol = folder


def _partner(name: str, symbols: Collection[str]) -> str | None:
    """The one symbol that a file's name refers to, as `AAPL_trades` does to `AAPL_books`."""
    if name in symbols:
        return name
    subject = letters(_subject(name))
    fits = [symbol for symbol in symbols if letters(_subject(symbol)) == subject]
    if not fits and not subject:
        fits = list(symbols)
    return fits[0] if len(fits) == 1 else None


def _folder_name(file: File) -> str:
    """The nearest folder that may be called after a symbol."""
    if value := _partition_value(file, _UNKNOWN_KEY):
        return value
    for folder in reversed(file.folders):
        if not _NUMBERED.fullmatch(folder):
            return _undated(folder) or folder
    return ""


def _partition_value(file: File, keys: Sequence[str]) -> str:
    """The value of the nearest `key=value` folder with such a key, or ""."""
    for folder in reversed(file.folders):
        key, equals, value = folder.partition("=")
        if equals and rank_among(letters(key), keys) >= 0:
            return unquote(value)
    return ""


@lru_cache(2**14)
def _undated(name: str) -> str:
    return _DATED.sub("", name).strip("-_. ")


@lru_cache(2**14)
def _subject(name: str) -> str:
    """A name without the words that only say what a file holds."""
    return _CONTENT.sub("", name).strip("-_. ")
