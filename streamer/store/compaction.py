"""Joining a partition's small files, so that a symbol's rows come to lie together.

Each commit writes a segment for each table: files that are sorted by symbol. With many symbols a
segment has only a few rows of each. Neighbouring segments are therefore merged until a symbol fills
a row group, and reading one symbol then costs in proportion to that symbol.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc
import structlog

from streamer.errors import Damaged
from streamer.store.commits import CommitLog, discard
from streamer.store.manifest import EVENT_TABLES, TABLES, DataFile, Manifest
from streamer.store.parquet import (
    FILE_ROWS,
    LARGE_GROUP_ROWS,
    Selection,
    by_symbol,
    file_name,
    write_file,
)
from streamer.store.store import Store

log = structlog.get_logger(__name__)
Segment = list[DataFile]
MANY_SEGMENTS = 16
_MANY_LARGE_SEGMENTS = 6
_MOST_SEGMENTS = 256  # in one merge
_MOST_ROWS = 16_000_000
_MOST_UNSORTED_BYTES = 128 << 20  # unpacked; rejects and verdicts are merged in memory
_DAY_NS = 86_400 * 10**9


def compact(
    store: Store,
    commits: CommitLog,
    damaged: set[str],
    stopping: Callable[[], bool] = lambda: False,
) -> None:
    """Make each merge that is worth making, and commit it.

    A file that proves to be damaged is added to `damaged`, and is left out of merges from then on.
    """
    for table in TABLES:
        for parts in _merges(commits.manifest, table, damaged):
            merged: list[DataFile] = []
            try:
                for file in _merged(store, parts):
                    merged.append(file)
                    if stopping():
                        return
                written, merged = merged, []  # from here on, the commit decides what they are
                commits.replace_files(parts, written)
            except Damaged as error:
                log.error(str(error))
                where = store.blobs.where
                damaged.update(file.name for file in parts if where(file.name) == error.path)
            finally:
                discard(store.blobs, (file.name for file in merged))


def _merges(manifest: Manifest, table: str, damaged: Collection[str]) -> Iterator[list[DataFile]]:
    """Give the files of each merge that is worth making, the newest first."""
    # A merge across expired commits would hide from a scan under way that rows are gone.
    expired_commit = manifest.header.expired_commits.get(table, -1)
    files = [file for file in manifest.files_of(table) if file.first_commit > expired_commit]
    segments = [list(same) for _, same in groupby(files, lambda file: file.first_commit)]
    while segments:
        neighbours, most_rows = _take_newest(segments, damaged)
        rows = sum(map(_rows, neighbours))
        # A segment larger than all after it is left alone, so that a row is rewritten few times.
        while neighbours and 2 * _rows(neighbours[0]) > rows:
            rows -= _rows(neighbours.pop(0))
        # Each night reads every segment of the journal for every symbol, so those merge sooner.
        is_large = table == "journal" and rows >= _MANY_LARGE_SEGMENTS * FILE_ROWS // 2
        many = _MANY_LARGE_SEGMENTS if is_large else MANY_SEGMENTS
        if len(neighbours) >= many or (len(neighbours) > 2 and 2 * rows >= most_rows):
            yield [file for segment in neighbours for file in segment]


def _take_newest(segments: list[Segment], damaged: Collection[str]) -> tuple[list[Segment], int]:
    """Take from the end of `segments` as many as one merge can join, and give its limit of rows.

    The limit grows with the symbols, so that each can come to fill a row group. A merge stays
    within one day, because a file expires as a whole. It stops at a damaged file.
    """
    taken: list[Segment] = []
    day = segments[-1][0].written_ns // _DAY_NS
    most_rows = FILE_ROWS
    rows = 0
    unsorted_bytes = 0
    while segments and len(taken) < _MOST_SEGMENTS:
        segment = segments[-1]
        if any(file.name in damaged for file in segment):
            segments.pop()
            break
        symbols = sum(file.symbols for file in segment)
        most_rows = min(max(most_rows, symbols * LARGE_GROUP_ROWS), _MOST_ROWS)
        rows += _rows(segment)
        if segment[0].table not in EVENT_TABLES:
            unsorted_bytes += sum(file.unpacked_bytes for file in segment)
        is_full = rows > most_rows or unsorted_bytes > _MOST_UNSORTED_BYTES
        if taken and (is_full or segment[0].written_ns // _DAY_NS != day):
            break
        taken.insert(0, segments.pop())
    return taken, most_rows


def _rows(files: Sequence[DataFile]) -> int:
    return sum(file.rows for file in files)


def _merged(store: Store, parts: Sequence[DataFile]) -> Iterator[DataFile]:
    """Write the parts' rows as one segment, a file at a time."""
    table = parts[0].table
    span = (parts[0].first_commit, parts[-1].last_commit)
    for place, pieces in enumerate(_pieces_by_file(store, parts)):
        rows = pa.concat_tables(pieces, promote_options="default")
        if table in EVENT_TABLES:
            rows = by_symbol(rows)
        name = file_name(table, parts[0].partition, *span, place)
        yield write_file(store.blobs, name, rows, span, parts[-1].written_ns)


def _pieces_by_file(store: Store, parts: Sequence[DataFile]) -> Iterator[list[pa.Table]]:
    """Give the rows of each new file: a range of symbols, or a stretch of one large symbol."""
    for selection in _symbol_ranges(store, parts):
        pieces: list[pa.Table] = []
        for file in filter(selection.overlaps, parts):
            piece = store.fragment(file, selection).read()
            if sum(map(len, pieces)) + len(piece) > FILE_ROWS and any(map(len, pieces)):
                yield pieces
                pieces = []
            pieces.append(piece)
        if any(map(len, pieces)):
            yield pieces


def _symbol_ranges(store: Store, parts: Sequence[DataFile]) -> Iterator[Selection]:
    """Divide the parts' symbols into ranges that each fill about one file, to bound the memory."""
    if _rows(parts) <= FILE_ROWS:
        yield Selection()
        return
    rows: Counter[str] = Counter()
    for file in parts:
        counts = pc.value_counts(store.fragment(file, Selection()).read(["symbol"])["symbol"])
        rows.update({each["values"]: each["counts"] for each in counts.to_pylist()})
    symbols: list[str] = []
    total = 0
    for symbol in sorted(rows):
        if symbols and total + rows[symbol] > FILE_ROWS:
            yield Selection(symbols)
            symbols = []
            total = 0
        symbols.append(symbol)
        total += rows[symbol]
    yield Selection(symbols)
