"""Reading a store: its latest commits, and the one scan that every reader of tables uses."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Generic, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamer.errors import Damaged
from streamer.store.blobs import Blobs, Result, at_once
from streamer.store.manifest import (
    EVENT_TABLES,
    Commit,
    DataFile,
    Manifest,
    commit_log,
    read_commit,
    read_manifest,
)
from streamer.store.numbered import Document
from streamer.store.parquet import Fragment, Selection, read_whole
from streamer.store.partitions import reading_order

Columns: TypeAlias = Sequence[str] | pa.Schema | None
Placements = dict[str, tuple[str, ...]]
SYMBOLS = pa.dictionary(pa.int32(), pa.string())


class Replaced(Exception):
    """A file was compacted or has expired since its manifest was read."""


class Tables:
    """The committed content of a store. Any thread may read it, also while the store is in use."""

    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        # The partitions that each symbol has lived on, in order. It lives on the last.
        self.placements: Document[Placements] = Document(blobs, "placements", Placements, {})
        self._manifests: dict[str, Manifest] = {}
        self._commits: dict[str, Commit] = {}

    def partitions(self) -> list[str]:
        """List the partitions that have a commit."""
        return list(self._latest_numbers())

    def manifests(self) -> list[Manifest]:
        """Give the latest manifest of every partition."""
        numbers = self._latest_numbers()
        known = dict(self._manifests)
        changed = [
            name for name in numbers if name not in known or known[name].number != numbers[name]
        ]
        read = at_once(lambda name: self._manifest(name, numbers[name]), changed)
        known.update(zip(changed, read, strict=True))
        return [known[name] for name in numbers]

    def live_files(self, table: str) -> list[DataFile]:
        """List the files that make up a table now, over all partitions."""
        return [file for manifest in self.manifests() for file in manifest.files_of(table)]

    def manifest(self, partition: str) -> Manifest:
        """Give a partition's latest manifest."""
        return self._manifest(partition, commit_log(self.blobs, partition).latest_number())

    def latest(self, partition: str) -> Commit:
        """Give a partition's latest commit. It is the same object until there is a newer one."""
        while True:
            manifest = self.manifest(partition)
            known = self._commits.get(partition)
            if known and known.number == manifest.number:
                return known
            try:
                commit = read_commit(self.blobs, manifest, known)
            except FileNotFoundError as error:
                self._expect_newer(partition, manifest.number, error)
                continue
            self._commits[partition] = commit
            return commit

    def remember(self, commit: Commit) -> None:
        """Note a commit that this process has written, so that it need not be read back."""
        self._manifests[commit.manifest.partition] = commit.manifest
        self._commits[commit.manifest.partition] = commit

    def scan(
        self,
        table: str,
        *,
        symbol: str | None = None,
        symbols: Collection[str] | None = None,
        columns: Columns = None,
        start_ns: int | None = None,
        end_ns: int | None = None,
        last: int | None = None,
    ) -> Iterator[pa.Table]:
        """Yield a table's rows in pieces, each row once, even if a compaction runs meanwhile.

        Each symbol's rows come in the order of `seq`. Within a piece they are grouped by symbol.
        Only the row groups that may hold the given symbols and times are fetched.

        `columns` are names, of which a file may lack some, or a schema, whose columns are null
        where a file lacks them. `last` keeps only so many of each partition's newest rows.
        """
        if symbol is not None:
            symbols = [symbol]
        names = None if symbols is None else sorted(symbols)
        selection = Selection(names, start_ns, end_ns, last)

        def pieces(partition: str, chosen: Selection) -> Iterator[pa.Table]:
            if last is not None:
                return iter(retrying(lambda: self._newest(table, partition, chosen, columns, last)))
            return (piece for _, piece in self.scan_partition(table, partition, chosen, columns))

        partitions, interleaved = self._plan(table, names)
        for name in partitions:
            for piece in pieces(name, selection):
                if interleaved:
                    piece = piece.filter(~pc.field("symbol").isin(interleaved))
                if len(piece):
                    yield _shaped(piece, columns)
        for each in interleaved:
            alone = replace(selection, symbols=[each])
            for piece in _merged_by_seq([pieces(name, alone) for name in partitions]):
                yield _shaped(piece, columns)

    def read(self, table: str, schema: pa.Schema, **options: Any) -> pa.Table:
        """Give all that `scan` yields as one table."""
        pieces = list(self.scan(table, columns=schema, **options))
        return pa.concat_tables(pieces) if pieces else schema.empty_table()

    def count_rows(self, table: str) -> dict[str, int]:
        """Count each symbol's rows in a table."""
        pieces = self.scan(table, columns=pa.schema({"symbol": SYMBOLS}))
        return dict(_total(pc.value_counts(piece["symbol"]) for piece in pieces))

    def symbols(self) -> list[str]:
        """List the symbols that the store has served."""
        return sorted(self.placements.read())

    def scan_partition(
        self, table: str, partition: str, selection: Selection, columns: Columns = None
    ) -> Iterator[tuple[DataFile, pa.Table]]:
        """Yield the selected rows of each of a partition's files, oldest first.

        When the next file has been compacted away, the scan goes on in the segment that took its
        rows in. Compaction keeps each symbol's order, so it is enough to pass over as many of each
        symbol's rows as were already yielded from that segment's commits.
        """
        manifest = self.manifest(partition)
        unread = deque(filter(selection.overlaps, manifest.files_of(table)))
        yielded: list[tuple[int, pa.Array]] = []  # each piece's first commit and rows by symbol
        repeats: Counter[str] = Counter()
        resumed_at = -1
        while unread:
            file = unread.popleft()
            try:
                piece = _decoded(self.fragment(file, selection), columns)
            except Replaced:
                unread = deque(
                    each
                    for each in filter(selection.overlaps, self.manifest(partition).files_of(table))
                    if each.last_commit >= file.first_commit
                    and each.first_commit <= manifest.number
                )
                resumed_at = unread[0].first_commit if unread else -1
                repeats = _total(counts for first, counts in yielded if first >= resumed_at)
                continue
            if file.first_commit == resumed_at:
                piece = _without_first(piece, _ordered_by(table, piece), repeats)
            if len(piece):
                yielded.append((file.first_commit, pc.value_counts(_ordered_by(table, piece))))
                yield file, piece

    def newest_first(self, table: str, partition: str, selection: Selection) -> Iterator[Fragment]:
        """Walk back through a partition's files. Use it within `retrying`."""
        for file in filter(selection.overlaps, reversed(self.manifest(partition).files_of(table))):
            yield self.fragment(file, selection)

    def fragment(self, file: DataFile, selection: Selection) -> Fragment:
        """Fetch the selected rows of a file. Raise Replaced if the file is rightly gone."""
        try:
            return Fragment(self.blobs, file, selection)
        except FileNotFoundError:
            raise self._why_missing(file) from None

    def content(self, file: DataFile) -> bytes:
        """Fetch a whole file and check it. Raise Damaged, or Replaced if it is rightly gone."""
        try:
            return read_whole(self.blobs, file)
        except FileNotFoundError:
            raise self._why_missing(file) from None

    def _why_missing(self, file: DataFile) -> Exception:
        """Tell a file that is lost from one that a later commit has dropped."""
        if file.name in self.manifest(file.partition).files:
            return Damaged(self.blobs.where(file.name), "it is missing")
        return Replaced(file.name)

    def _latest_numbers(self) -> dict[str, int]:
        numbers: dict[str, int] = {}
        for name in self.blobs.list("commits/"):
            partition, _, number = name.removeprefix("commits/").partition("/")
            if number.isdecimal():
                numbers[partition] = max(int(number), numbers.get(partition, 0))
        return {name: numbers[name] for name in sorted(numbers, key=reading_order)}

    def _manifest(self, partition: str, number: int) -> Manifest:
        known = self._manifests.get(partition, Manifest(partition))
        while known.number != number:
            try:
                known = self._manifests[partition] = read_manifest(self.blobs, partition, number)
            except FileNotFoundError as error:
                number = self._expect_newer(partition, number, error)
        return known

    def _expect_newer(self, partition: str, number: int, missing: FileNotFoundError) -> int:
        """Give the number of the commit that has replaced this one. Without one, a part is lost."""
        newer = commit_log(self.blobs, partition).latest_number()
        if newer == number:
            raise Damaged(missing.filename, "it is missing") from None
        return newer

    def _plan(self, table: str, symbols: Sequence[str] | None) -> tuple[list[str], list[str]]:
        """Give the partitions to read, in order, and the symbols whose rows must be merged.

        Those symbols have moved against that order, so their rows would not come by rising `seq`.
        """
        placements = self.placements.read() if table in EVENT_TABLES else {}
        if symbols is not None:
            placements = {name: placements[name] for name in symbols if name in placements}
        if symbols is not None and len(placements) == len(symbols):
            lived_on = {name for each in placements.values() for name in each}
            names = sorted(lived_on, key=reading_order)
        else:
            names = self.partitions()
        interleaved = [
            symbol
            for symbol, lived_on in placements.items()
            if len(lived_on) > 1 and list(lived_on) != sorted(set(lived_on), key=reading_order)
        ]
        return names, interleaved

    def _newest(
        self, table: str, partition: str, selection: Selection, columns: Columns, rows: int
    ) -> list[pa.Table]:
        pieces: list[pa.Table] = []
        for fragment in self.newest_first(table, partition, selection):
            piece = _decoded(fragment, columns)
            pieces.insert(0, piece.slice(max(len(piece) - rows, 0)))
            rows -= len(piece)
            if rows <= 0:
                break
        return list(filter(len, pieces))


class FileCache(Generic[Result]):
    """Remembers what `read` has made of each file. A file never changes, so once is enough."""

    def __init__(self, read: Callable[[DataFile], Result]) -> None:
        self._read = read
        self._known: dict[str, Result] = {}

    def get(self, file: DataFile) -> Result:
        known = self._known
        if file.name not in known:
            known[file.name] = self._read(file)
        return known[file.name]

    def keep_only(self, files: Iterable[DataFile]) -> None:
        """Forget all other files, so that the cache does not grow with the store's age."""
        known = self._known
        self._known = {file.name: known[file.name] for file in files if file.name in known}

    def get_all(self, files: Sequence[DataFile]) -> list[Result]:
        """Give the result for each of these files, and forget all others."""
        self.keep_only(files)
        at_once(self.get, [file for file in files if file.name not in self._known])
        return list(map(self.get, files))


def retrying(read: Callable[[], Result]) -> Result:
    """Repeat a read until no file is replaced under it."""
    while True:
        with suppress(Replaced):
            return read()


def _decoded(fragment: Fragment, columns: Columns) -> pa.Table:
    """Decode the wanted columns, and `seq`, by which partitions are merged."""
    if not isinstance(columns, pa.Schema):
        return fragment.read(None if columns is None else [*columns, "seq"])
    dictionaries = [field.name for field in columns if pa.types.is_dictionary(field.type)]
    return fragment.read([*columns.names, "seq"], dictionaries).unify_dictionaries()


def _shaped(piece: pa.Table, columns: Columns) -> pa.Table:
    if columns is None:
        return piece
    present = set(piece.column_names)
    if not isinstance(columns, pa.Schema):
        return piece.select([name for name in columns if name in present])
    arrays = [
        piece[field.name] if field.name in present else pa.nulls(len(piece), field.type)
        for field in columns
    ]
    return pa.table(arrays, schema=columns)


def _ordered_by(table: str, piece: pa.Table) -> Any:
    """Give the key within which compaction keeps rows in order: the symbol, or one for all."""
    return piece["symbol"] if table in EVENT_TABLES else pa.repeat("", len(piece))


def _total(value_counts: Iterable[pa.Array]) -> Counter[str]:
    total: Counter[str] = Counter()
    for counts in value_counts:
        keys, rows = counts.flatten()
        total.update(dict(zip(keys.to_pylist(), rows.to_pylist(), strict=True)))
    return total


def _without_first(piece: pa.Table, keys: Any, repeats: Counter[str]) -> pa.Table:
    """Drop each key's first rows, and count them off in `repeats`. Equal keys are neighbours."""
    keep = np.ones(len(piece), np.bool_)
    start = 0
    for key, rows in _total([pc.value_counts(keys)]).items():
        dropped = min(rows, repeats[key])
        keep[start : start + dropped] = False
        repeats[key] -= dropped
        start += rows
    return piece.filter(keep)


def _merged_by_seq(streams: Sequence[Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """Merge one symbol's rows from several partitions."""
    heads: list[tuple[int, int, pa.Table]] = []

    def push(place: int, piece: pa.Table | None) -> None:
        if piece is not None:
            heapq.heappush(heads, (piece["seq"][0].as_py(), place, piece))

    for place, stream in enumerate(streams):
        push(place, next(stream, None))
    while heads:
        _, place, piece = heapq.heappop(heads)
        rows = piece["seq"].to_numpy().searchsorted(heads[0][0], "right") if heads else len(piece)
        yield piece.slice(0, rows)
        push(place, piece.slice(rows) if rows < len(piece) else next(streams[place], None))
