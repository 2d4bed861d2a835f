"""LOBSTER: a file of books, and a file of messages that holds their times."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import chain
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from replay.files.formats.delimited import Delimited
from replay.files.formats.files import File
from replay.files.formats.reading import Reading
from replay.files.inference.cells import bad_cell, blank_rows, located, numbers
from replay.files.inference.wide import Wide
from replay.files.merge import Stream
from replay.market.books import DEPTH, Books
from replay.market.epochs import datetime_ns, epoch_ns

_NAME = re.compile(
    r"(?P<symbol>.+)_(?P<date>\d{4}-\d\d-\d\d)_\d+_\d+_(?P<kind>message|orderbook)_\d+", re.I
)
_ZONE = ZoneInfo("America/New_York")


def recognises(file: File, head: bytes) -> bool:
    return _NAME.fullmatch(file.stem) is not None


def streams(files: Sequence[File], reading: Reading) -> list[Stream]:
    """One for each pair. A file that is given alone finds its partner beside it."""
    pairs: dict[tuple[object, str], dict[str, File]] = {}
    for file in chain(files, *map(_partners, files)):
        kind = _parts(file)["kind"].lower()
        pairs.setdefault(
            (file.location.parent, file.stem.lower().replace(kind, "")), {}
        ).setdefault(kind, file)
    for pair in pairs.values():
        if len(pair) < 2:
            [(kind, file)] = pair.items()
            raise file.error(
                f"LOBSTER's {'orderbook' if kind == 'message' else 'message'} file is not beside it"
            )
    return [
        Stream(str(pair["orderbook"]), partial(_read, pair["message"], pair["orderbook"], reading))
        for pair in pairs.values()
    ]


def _parts(file: File) -> re.Match[str]:
    match = _NAME.fullmatch(file.stem)
    assert match
    return match


def _partners(file: File) -> list[File]:
    if file.members or not file.named:
        return []
    stems = {
        file.stem.replace(_parts(file)["kind"], kind).lower() for kind in ("message", "orderbook")
    }
    return [
        other
        for other in map(File, sorted(file.path.parent.iterdir()))
        if other.stem.lower() in stems
    ]


def _read(messages: File, orderbook: File, reading: Reading) -> Iterator[Books]:
    table = Delimited.sniff(orderbook, reading)
    if len(table.names) % 4:
        raise orderbook.error(f"it has {len(table.names)} columns, not four for each level")
    shape = Wide(table.names[: 4 * DEPTH], price_scale=10_000)
    clock, ts_ns, rows = _times(messages, reading), np.empty(0, np.int64), 0
    for chunk in reading.ahead(table.chunks(numeric=shape.numeric)):
        with located(orderbook, chunk):
            levels = shape.levels(chunk.table)
        if (blank := blank_rows(chunk.table)).any():
            levels = levels[~blank]
        while len(ts_ns) < len(levels):
            if (more := next(clock, None)) is None:
                raise messages.error(
                    "it is cut off: the orderbook file goes on", f"after row {rows + len(ts_ns)}"
                )
            ts_ns = np.concatenate([ts_ns, more])
        yield Books(
            (_parts(orderbook)["symbol"],),
            np.zeros(len(levels), np.int32),
            ts_ns[: len(levels)],
            levels,
        )
        ts_ns, rows = ts_ns[len(levels) :], rows + len(levels)
    if len(ts_ns) or any(map(len, clock)):
        raise orderbook.error("it is cut off: the message file goes on", f"after row {rows}")


def _times(messages: File, reading: Reading) -> Iterator[NDArray[np.int64]]:
    try:
        midnight = datetime_ns(
            datetime.fromisoformat(_parts(messages)["date"]).replace(tzinfo=_ZONE)
        )
    except ValueError as error:
        raise messages.error(f"the date in its name is wrong: {error}") from None
    table = Delimited.sniff(messages, reading)
    for chunk in table.chunks(numeric=table.names[:2]):
        with located(messages, chunk):
            column, kept = numbers(chunk.table[0], "time"), ~blank_rows(chunk.table)
            seconds = column.to_numpy()
            if (wrong := kept & ~np.isfinite(seconds)).any():
                raise bad_cell(column, int(wrong.argmax()), "time", "seconds after midnight")
        yield midnight + epoch_ns(seconds[kept], "s")
