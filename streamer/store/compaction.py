"""A partition's newest small files, joined into one."""

import os
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from replay.journal import live_files
from streamer.errors import Fenced
from streamer.store.commits import Commit, Commits, Staged
from streamer.store.store import TABLES, Store
from streamer.store.tables import passing_damage

MOST_ROWS = 250_000
_MOST_BYTES = 128 << 20  # unpacked; only rejects, whose rows can be large, reach this
_MANY_FILES = 16
_DAY_SECONDS = 86_400


def compact(store: Store, partition: str, commits: Commits) -> Commit:
    """Stage the joined files. The commit that takes them in also drops their parts."""
    files, dropped = [], []
    for kind in TABLES:
        with suppress(FileNotFoundError, Fenced), passing_damage(kind, partition):  # or others got there first
            if parts := _worth_joining(live_files(store.path / kind / partition)):
                files.append(_join(store, commits, kind, parts))
                dropped += [str(part.relative_to(store.path)) for part in parts]
    return Commit(files=files, dropped=dropped)


def _worth_joining(files: list[Path]) -> list[Path]:
    """The newest files of one day. A file larger than all after it is left, so each row is rewritten few times."""
    parts: list[tuple[Path, int]] = []
    rows = size = 0
    for path in reversed(files):
        footer = pq.read_metadata(path)
        size += sum(footer.row_group(group).total_byte_size for group in range(footer.num_row_groups))
        if rows + footer.num_rows > MOST_ROWS or size > _MOST_BYTES or _day(path) != _day(files[-1]):
            break
        rows += footer.num_rows
        parts.append((path, footer.num_rows))
    while parts and 2 * parts[-1][1] > rows:
        rows -= parts.pop()[1]
    worth = len(parts) >= _MANY_FILES or (len(parts) > 2 and 2 * rows >= MOST_ROWS)
    return [path for path, _ in reversed(parts)] if worth else []


def _join(store: Store, commits: Commits, kind: str, parts: list[Path]) -> Staged:
    table = pa.concat_tables(
        [pq.ParquetFile(part).read(use_threads=False) for part in parts], promote_options="default"
    )
    if kind == "journal":
        table = table.sort_by([("symbol", "ascending"), ("seq", "ascending")])
    name = f"{parts[0].name.partition('-')[0]}-{parts[-1].name.partition('-')[2]}"
    staged, written = commits.stage(kind, name, table), parts[-1].stat().st_mtime
    os.utime(store.path / staged[0], (written, written))  # age counts from the events' own writing
    return staged


def _day(path: Path) -> float:
    return path.stat().st_mtime // _DAY_SECONDS
