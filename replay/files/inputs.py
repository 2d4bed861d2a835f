"""Files, folders, zips and stores as one stream of books."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from replay.errors import DataError
from replay.files import journal
from replay.files.formats import binance, columnar, dbn, fi2010, jsonl, lobster
from replay.files.formats.delimited import Delimited
from replay.files.formats.files import File, NotBooks, is_hidden, natural_order
from replay.files.formats.reading import Reading
from replay.files.inference.cells import Table
from replay.files.inference.reader import TableReader
from replay.files.merge import BATCH, Stream, merge
from replay.files.options import ReadOptions
from replay.market.books import Books

__all__ = ["ReadOptions", "read"]


class _Format(Protocol):
    """One whose files depend on each other. Every other file is a table."""

    def recognises(self, file: File, head: bytes) -> bool: ...

    def streams(self, files: Sequence[File], reading: Reading) -> list[Stream]: ...


_FORMATS: tuple[_Format, ...] = (lobster, fi2010, binance, jsonl)
_DEFAULTS = ReadOptions()
_BLOCK_BYTES = range(
    2**17, 2**22 + 1
)  # the more files there are, the less is read of each at a time


def read(
    paths: Sequence[Path],
    options: ReadOptions = _DEFAULTS,
    say: Callable[[str], None] = lambda note: None,
) -> Iterator[Books]:
    """All the books, merged by time and not yet checked. `say` hears what was taken and what was passed over."""
    options.check()
    inputs = ", ".join(map(str, paths[:3])) + (" and the rest" if len(paths) > 3 else "")
    watch = _Watch(options.symbol, say)
    try:
        streams = _streams(paths, Reading(options, say))
        for books in merge(
            [replace(stream, open=partial(watch.read, stream)) for stream in streams]
        ):
            yield from (books[start : start + BATCH] for start in range(0, len(books), BATCH))
    except OSError as error:  # of a folder, or of the temporary files
        raise DataError(f"{error.filename or inputs}: {error.strerror or error}") from error
    if not watch.spans:
        others = (
            f" of {options.symbol}, only of {', '.join(sorted(watch.others)[:10])}"
            if watch.others
            else ""
        )
        raise DataError(f"{inputs}: found no books{others}")


def _streams(paths: Sequence[Path], reading: Reading) -> list[Stream]:
    found: dict[Path, File | Stream] = {}
    for path in map(Path, paths):
        found |= {place.resolve(): item for place, item in _walk(path, set(), named=True)}
    files = [file for item in found.values() if isinstance(item, File) for file in item.unzipped()]
    reading.block_bytes = min(max(2**24 // max(len(files), 1), _BLOCK_BYTES[0]), _BLOCK_BYTES[-1])
    reading.few_files = len(files) <= 4
    streams = [item for item in found.values() if isinstance(item, Stream)]
    groups: dict[_Format, list[File]] = defaultdict(list)
    for file in files:
        head = file.head()
        if kind := next((kind for kind in _FORMATS if kind.recognises(file, head)), None):
            groups[kind].append(file)
            continue
        try:
            streams.append(TableReader(_table(file, head, reading), reading).stream())
        except DataError as error:
            if (
                file.named
                or len(files) == 1
                or (file.may_be_data and not isinstance(error, NotBooks))
            ):
                raise
            reading.say(f"passed over {error}")
    return streams + [
        stream for kind, group in groups.items() for stream in kind.streams(group, reading)
    ]


def _walk(
    path: Path, above: set[Path], named: bool = False
) -> Iterator[tuple[Path, File | Stream]]:
    if not path.is_dir():
        if path.is_file() or (named and not path.exists()):
            yield path, File(path, named=named)
        elif named:
            raise DataError(
                f"{path}: it is a pipe or a device, which cannot be read twice; save it to a file"
            )
    elif (partitions := journal.partitions(path)) is not None:
        yield from ((partition, journal.stream(partition)) for partition in partitions)
    elif path.resolve() not in above:  # a link may lead back up
        for child in sorted(path.iterdir(), key=natural_order):
            if not is_hidden(child.name):
                yield from _walk(child, above | {path.resolve()})


def _table(file: File, head: bytes, reading: Reading) -> Table:
    if head.startswith(columnar.MAGIC):
        return columnar.Columnar(file, reading)
    if jsonl.START.match(head):
        return jsonl.JsonTable(file, reading)
    if head.startswith(dbn.MAGIC):
        file = dbn.DbnAsCsv(file.path, file.members, file.named)
    return Delimited.sniff(file, reading)


class _Watch:
    """Keeps the chosen symbol, and notices inputs that do not go together."""

    def __init__(self, symbol: str | None, say: Callable[[str], None]) -> None:
        self.spans: dict[
            str, tuple[str, int, int]
        ] = {}  # each symbol's latest batch: its input, first and last time
        self.others: set[str] = set()
        self._symbol, self._say = symbol, say
        self._kinds: dict[bool, str] = {}
        self._overlaps: set[str] = set()

    def read(self, stream: Stream) -> Iterator[Books]:
        for books in filter(len, map(self._chosen, stream.open())):
            self._kinds.setdefault(books.priced, stream.name)
            if len(self._kinds) > 1:
                raise DataError(
                    f"{self._kinds[False]}: normalised values do not mix with the prices of {self._kinds[True]}"
                )
            self._note_overlaps(books, stream.name)
            yield books

    def _chosen(self, books: Books) -> Books:
        if self._symbol is None:
            return books
        self.others.update(books.symbols)
        wanted = [self._symbol in (name, name.partition(":")[2]) for name in books.symbols]
        return books if all(wanted) else books[np.array(wanted)[books.symbol_id]]

    def _note_overlaps(self, books: Books, name: str) -> None:
        firsts, lasts = np.zeros((2, len(books.symbols)), np.int64)
        firsts[books.symbol_id[::-1]], lasts[books.symbol_id] = books.ts_ns[::-1], books.ts_ns
        for number in np.flatnonzero(np.bincount(books.symbol_id)).tolist():
            symbol, first, last = books.symbols[number], firsts[number], lasts[number]
            other, other_first, other_last = self.spans.get(symbol, (name, 0, 0))
            if (
                other != name
                and first < other_last
                and other_first < last
                and symbol not in self._overlaps
            ):
                self._overlaps.add(symbol)
                self._say(
                    f"{name}: {other} has {symbol} at the same times, and the books of both are taken"
                )
            self.spans[symbol] = (name, first, last)
