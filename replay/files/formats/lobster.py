"""LOBSTER: a file of books, and a file of messages that holds their times and the trades."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime, time
from functools import partial
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from replay.files.containers.cells import bad_cell, floats
from replay.files.containers.delimited import Delimited
from replay.files.containers.table import TableFile
from replay.files.file import File
from replay.files.inference.trades import after_trades
from replay.files.inference.wide import Wide
from replay.files.merge import RowSource
from replay.files.read_state import Reading
from replay.market.books import DEPTH, UNKNOWN_SIDE, Books, concat
from replay.market.epochs import datetime_ns, epoch_ns

_NAME = re.compile(
    r"(?P<symbol>.+)_(?P<date>\d{4}-\d\d-\d\d)_\d+_\d+_(?P<kind>message|orderbook)_\d+", re.I
)
_ZONE = ZoneInfo("America/New_York")
_PRICE_SCALE = 10_000
_TIME, _TYPE, _ORDER, _SIZE, _PRICE, _DIRECTION = range(6)  # the columns of the messages
_VISIBLE_EXECUTION, _HIDDEN_EXECUTION = 4, 5
_HIDDEN_SIDES_END = date(2014, 7, 14)  # since then Nasdaq reports every hidden order as a buy


def recognises(file: File) -> bool:
    return _NAME.fullmatch(file.stem) is not None


def streams(files: Sequence[File], reading: Reading) -> list[RowSource]:
    """One for each pair. A file that is given alone finds its partner beside it."""
    pairs: dict[tuple[object, ...], dict[str, File]] = defaultdict(dict)
    for file in files:
        pair = pairs[file.location.parent, _series(file)]
        is_alone = file.named and not file.members
        beside = map(File, sorted(file.path.parent.iterdir())) if is_alone else ()
        for each in (file, *beside):
            if (match := _NAME.fullmatch(each.stem)) and _series(each) == _series(file):
                pair.setdefault(match["kind"].lower(), replace(each, encoding=file.encoding))
    for pair in pairs.values():
        if len(pair) < 2:
            missing = "orderbook" if "message" in pair else "message"
            raise next(iter(pair.values())).error(f"LOBSTER's {missing} file is not beside it")
    return [
        RowSource(
            str(pair["orderbook"]), partial(_read, pair["message"], pair["orderbook"], reading)
        )
        for pair in pairs.values()
    ]


def _series(file: File) -> str:
    return re.sub("message|orderbook", "", file.stem.lower())


def _read(messages: File, orderbook: File, reading: Reading) -> Iterator[Books]:
    table = TableFile(Delimited.sniff(orderbook, reading), reading)
    names = table.sample.column_names
    if len(names) % 4:
        raise orderbook.error(f"it has {len(names)} columns, not four for each level")
    wide = Wide(names[: 4 * DEPTH], price_scale=_PRICE_SCALE)
    coming = _message_rows(messages, reading)
    rows = Books.empty()
    count = 0
    for levels in table.read(wide.books, wide.names, wide.names):
        while len(rows) < len(levels):
            if (more := next(coming, None)) is None:
                cause = "it is cut off: the orderbook file goes on"
                raise messages.error(cause, f"after row {count + len(rows)}")
            rows = concat([rows, more])
        yield after_trades(replace(rows[: len(levels)], levels=levels))
        rows = rows[len(levels) :]
        count += len(levels)
    if len(rows) or any(map(len, coming)):
        raise orderbook.error("it is cut off: the message file goes on", f"after row {count}")


def _message_rows(messages: File, reading: Reading) -> Iterator[Books]:
    symbol, written_day, _ = _NAME.findall(messages.stem)[0]
    try:
        day = date.fromisoformat(written_day)
    except ValueError as error:
        raise messages.error(f"the date in its name is wrong: {error}") from None
    table = TableFile(Delimited.sniff(messages, reading), reading)
    names = table.sample.column_names
    if len(names) <= _DIRECTION:
        raise messages.error(f"it has {len(names)} columns, and LOBSTER's messages have six")
    names = [names[column] for column in (_TIME, _TYPE, _SIZE, _PRICE, _DIRECTION)]
    return table.read(partial(_rows, symbol, day), names, names)


def _rows(symbol: str, day: date, table: pa.Table) -> Books:
    """Each message's time and, if it is an execution, its trade."""
    seconds, kind, size, price, resting_side = (floats(table, name) for name in table.column_names)
    if (wrong := ~np.isfinite(seconds)).any():
        raise bad_cell(table[0], int(wrong.argmax()), "time", "a count of seconds")
    ts_ns = datetime_ns(datetime.combine(day, time(), _ZONE)) + epoch_ns(seconds, "s")
    side = np.nan_to_num(-np.sign(resting_side))
    if day >= _HIDDEN_SIDES_END:
        side[kind == _HIDDEN_EXECUTION] = UNKNOWN_SIDE
    trade = np.stack([price / _PRICE_SCALE, size, side], axis=1)
    trade[(kind != _VISIBLE_EXECUTION) & (kind != _HIDDEN_EXECUTION)] = np.nan
    no_levels = np.empty((len(ts_ns), 0))
    return Books((symbol,), np.zeros(len(ts_ns), np.int32), ts_ns, no_levels, trade=trade)
