"""Users' tables of trades that name the maker's side, turned so that they name the aggressor's."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from replay.files.file import File
from replay.files.read_state import Reading
from replay.market.books import TRADE_SIDE, Books
from replay.market.sides import MAKER, MAKER_SHARE, SideCheck

_VOTES = range(5, 200)  # fewer decide nothing, and more are not waited for
_MOST_HELD_ROWS = 2**17

_Opener = Callable[[], Iterator[Books]]


def marked(opened: _Opener, file: File, reading: Reading) -> _Opener:
    """The same rows with a number for their table as `origin`. Daily files are one table."""
    table = zlib.crc32(re.sub(r"\d+", "", ascii(str(file))).encode())
    reading.trade_tables.setdefault(table, str(file))
    return lambda: (replace(rows, origin=np.full(len(rows), table)) for rows in opened())


def with_sides_turned(batches: Iterator[Books], reading: Reading) -> Iterator[Books]:
    """Merged rows, which wait while a marked table's first trades are judged against the books."""
    check = SideCheck()
    votes: dict[int, list[int]] = defaultdict(list)
    is_turned: dict[int, bool] = {}
    held: list[Books] = []

    def released() -> Iterator[Books]:
        for table, cast in votes.items():
            if table not in is_turned and len(cast) >= _VOTES.start:
                is_turned[table] = cast.count(MAKER) > MAKER_SHARE * len(cast)
                if is_turned[table]:
                    reading.say(
                        f"{reading.trade_tables[table]}: turned the trades' sides, since they name "
                        f"the maker: {cast.count(MAKER)} of the first {len(cast)} were buys at the "
                        "bid or sells at the ask"
                    )
        while held:
            yield _turned(held.pop(0), [table for table in is_turned if is_turned[table]])

    for rows in batches:
        held.append(rows)
        if len(is_turned) < len(reading.trade_tables):
            cast = check.votes(rows)
            tables = np.full(len(rows), -1) if rows.origin is None else rows.origin
            for table in set(np.unique(tables[cast != 0]).tolist()) - {-1, *is_turned}:
                votes[table] += cast[(tables == table) & (cast != 0)][: _VOTES.stop].tolist()
        waits = any(len(votes[table]) < _VOTES.stop for table in votes.keys() - is_turned)
        if not waits or sum(map(len, held)) >= _MOST_HELD_ROWS:
            yield from released()
    yield from released()


def _turned(rows: Books, tables: list[int]) -> Books:
    trade = rows.trade
    if tables and trade is not None and rows.origin is not None:
        trade = trade.copy()
        is_wrong = np.isin(rows.origin, tables)
        trade[is_wrong, TRADE_SIDE] = 0 - trade[is_wrong, TRADE_SIDE]
    return replace(rows, trade=trade, origin=None)
