"""A store's journal: a folder for each partition, of book tables named after their first and last commit."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from replay.files.formats.files import File, natural_order
from replay.files.merge import BATCH, Stream, by_time
from replay.market.book_table import from_arrow
from replay.market.books import COLUMNS, Books

_NAME = re.compile(r"(\d+)-(\d+)(-\w+)?\.parquet")


def live_files(folder: Path) -> list[Path]:
    """A partition's files in order, without those that a compacted file supersedes."""
    spans = [
        (int(match[1]), -int(match[2]), path)
        for path in folder.glob("*")
        if (match := _NAME.fullmatch(path.name))
    ]
    live, reached = [], -1
    for _, negated_last, path in sorted(spans):
        if -negated_last > reached:
            live.append(path)
            reached = -negated_last
    return live


def partitions(folder: Path) -> list[Path] | None:
    """Those of a store, of its journal or the partition itself. None for any other folder."""
    folder = folder.resolve()
    if (folder / "store.json").is_file():
        folder = folder / "journal"
    elif folder.parent.name == "journal" and live_files(folder):
        return [folder]
    elif folder.name != "journal" or not (
        (folder.parent / "store.json").is_file() or any(map(live_files, folder.glob("*/")))
    ):
        return None
    return sorted((path for path in folder.glob("[!.]*") if path.is_dir()), key=natural_order)


def stream(partition: Path) -> Stream:
    return Stream(str(partition), partial(_read, partition))


def with_losses(batches: Iterable[Books]) -> Iterator[Books]:
    """Marks the events at which a symbol's recorded run changes, so that they open a run again."""
    runs: dict[str, int] = {}
    for books in filter(len, batches):
        assert books.run is not None
        order = np.argsort(books.symbol_id, kind="stable")
        run, firsts = books.run[order], np.flatnonzero(np.diff(books.symbol_id[order], prepend=-1))
        before = np.roll(run, 1)
        for first, last in zip(firsts, np.append(firsts[1:], len(run)) - 1, strict=True):
            symbol = books.symbols[books.symbol_id[order[first]]]
            before[first], runs[symbol] = runs.get(symbol, run[first]), run[last]
        after_loss = np.empty(len(books), np.bool_)
        after_loss[order] = run != before
        yield replace(
            books,
            after_loss=after_loss if books.after_loss is None else after_loss | books.after_loss,
        )


def _read(partition: Path) -> Iterator[Books]:
    return with_losses(
        chain.from_iterable(by_time(_batches(File(path))) for path in live_files(partition))
    )


def _batches(file: File) -> Iterator[Books]:
    with file.random_access() as source:
        table = pq.ParquetFile(source)
        if missing := {"symbol", "ts", "run", *COLUMNS} - set(table.schema_arrow.names):
            raise file.error(f"it is no part of a journal: the column `{min(missing)}` is missing")
        yield from map(from_arrow, table.iter_batches(BATCH // 4))
