"""Old files go, by age and by the store's size. Deleting a committed file is safe for any replica at any time."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import pyarrow.parquet as pq

from streamer.errors import Damaged
from streamer.store.files import names
from streamer.store.parquet import reading
from streamer.store.store import TABLES, Store

_DRAFT_SECONDS = 24 * 3600  # a draft this old was left by a process that was killed


def expire(
    store: Store, seconds: float, most_bytes: float, needed: Callable[[], Mapping[str, int]]
) -> None:
    """`needed` gives, for each symbol, the `seq` from which its journal must stay."""
    files, needed = sorted(_files(store)), cache(needed)
    total = sum(size for _, size, _ in files)
    for written, size, path in files:
        if total <= most_bytes and written > time.time() - seconds:
            break
        with suppress(FileNotFoundError):
            if path.parent.parent.name != "journal" or not _is_needed(path, needed()):
                path.unlink()
                total -= size
    for draft in [*store.path.glob("log/*/.*.draft"), *store.path.glob("*/.*.draft")]:
        with suppress(FileNotFoundError):
            if draft.stat().st_mtime < time.time() - _DRAFT_SECONDS:
                draft.unlink()


def remove_strays(store: Store, kept: Callable[[], Collection[str]]) -> None:
    """Adapters that no commit took in, because their daemon died or lost the partition first."""
    old, kept = time.time() - _DRAFT_SECONDS, cache(kept)
    for path in store.path.glob("models/adapter-*"):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < old and path.stem not in kept():
                path.unlink()


def _files(store: Store) -> Iterator[tuple[float, int, Path]]:
    for folder in (
        store.path / kind / partition for kind in TABLES for partition in store.partitions()
    ):
        for name in names(folder):
            with suppress(FileNotFoundError):
                status = (folder / name).stat()
                yield status.st_mtime, status.st_size, folder / name


def _is_needed(path: Path, needed: Mapping[str, int]) -> bool:
    with suppress(Damaged), reading(path):  # one that has rotted is of no use
        return any(symbol in needed and seq >= needed[symbol] for symbol, seq in _last_seqs(path))
    return False


@lru_cache(256)
def _last_seqs(path: Path) -> list[tuple[str, int]]:
    table = pq.ParquetFile(path).read(["symbol", "seq"], use_threads=False)
    last = table.group_by("symbol", use_threads=False).aggregate([("seq", "max")])
    return list(zip(last["symbol"].to_pylist(), last["seq_max"].to_pylist(), strict=True))
