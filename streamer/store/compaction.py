"""A partition's newest small files, joined into one."""

import os
from itertools import takewhile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import structlog

from replay.files.journal import live_files
from streamer.errors import Damaged, Fenced
from streamer.store.commits import Commit, Commits, Staged
from streamer.store.parquet import reading
from streamer.store.store import TABLES, Store

log = structlog.get_logger(__name__)
MOST_ROWS = 250_000
_MOST_BYTES = 128 << 20  # unpacked; only rejects, whose rows can be large, reach this
_MANY_FILES = 16
_DAY_SECONDS = 86_400


def compact(store: Store, partition: str, commits: Commits, damaged: set[Path]) -> Commit:
    """Stage the joined files. The commit that takes them in also drops their parts.

    A file that has rotted is added to `damaged`. From then on only the files after it are joined.
    """
    files, dropped = [], []
    for kind in TABLES:
        newest_first = takewhile(
            lambda path: path not in damaged, reversed(live_files(store.path / kind / partition))
        )
        try:
            if parts := _worth_joining(list(newest_first)):
                files.append(_join(store, commits, kind, parts))
                dropped += [str(part.relative_to(store.path)) for part in parts]
        except (FileNotFoundError, Fenced):
            continue  # others got there first
        except Damaged as error:
            log.error(str(error))
            damaged.add(error.path)
    return Commit(files=files, dropped=dropped)


def _worth_joining(newest_first: list[Path]) -> list[Path]:
    """The newest files of one day. A file larger than all after it is left, so each row is rewritten few times."""
    parts: list[tuple[Path, int]] = []
    rows = size = 0
    for path in newest_first:
        with reading(path):
            footer = pq.read_metadata(path)
        size += sum(
            footer.row_group(group).total_byte_size for group in range(footer.num_row_groups)
        )
        if (
            rows + footer.num_rows > MOST_ROWS
            or size > _MOST_BYTES
            or _day(path) != _day(newest_first[0])
        ):
            break
        rows += footer.num_rows
        parts.append((path, footer.num_rows))
    while parts and 2 * parts[-1][1] > rows:
        rows -= parts.pop()[1]
    worth = len(parts) >= _MANY_FILES or (len(parts) > 2 and 2 * rows >= MOST_ROWS)
    return [path for path, _ in reversed(parts)] if worth else []


def _join(store: Store, commits: Commits, kind: str, parts: list[Path]) -> Staged:
    table = pa.concat_tables(map(_read, parts), promote_options="default")
    if kind == "journal":
        table = table.sort_by([("symbol", "ascending"), ("seq", "ascending")])
    name = f"{parts[0].name.partition('-')[0]}-{parts[-1].name.partition('-')[2]}"
    staged, written = commits.stage(kind, name, table), parts[-1].stat().st_mtime
    os.utime(store.path / staged[0], (written, written))  # age counts from the events' own writing
    return staged


def _read(path: Path) -> pa.Table:
    with reading(path):
        return pq.ParquetFile(path).read(use_threads=False)


def _day(path: Path) -> float:
    return path.stat().st_mtime // _DAY_SECONDS
