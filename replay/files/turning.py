"""Users' tables of trades that name the maker's side, turned so that they name the aggressor's."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from replay.files.merge import RowSource
from replay.files.read_state import Reading
from replay.files.reader import FileReader
from replay.market.books import TRADE_SIDE, Books
from replay.market.sides import MAKER, MAKER_SHARE, SideCheck

_LEAST_VOTES = 5  # fewer decide nothing
_ENOUGH_VOTES = 200  # more are not waited for
_MOST_HELD_ROWS = 2**17


def marked(stream: RowSource, readers: Sequence[FileReader], reading: Reading) -> RowSource:
    """The stream of these files, with a number for its table as `origin` if it is to be judged.

    Files whose paths differ only in numbers, as daily files do, count as one table.
    """
    if not any(reader.may_name_maker for reader in readers):
        return stream
    table = zlib.crc32(re.sub(r"\d+", "", ascii(stream.name)).encode())
    reading.trade_tables.setdefault(table, stream.name)

    def opened() -> Iterator[Books]:
        return (replace(rows, origin=np.full(len(rows), table)) for rows in stream.open())

    return replace(stream, open=opened)


def with_sides_turned(batches: Iterator[Books], reading: Reading) -> Iterator[Books]:
    """The merged rows, with the sides turned in each marked table that names the maker.

    From a table's first trade on, rows are held back until enough of its trades have voted.
    """
    check = SideCheck()
    votes: dict[int, list[int]] = defaultdict(list)
    is_turned: dict[int, bool] = {}
    held: list[Books] = []

    def released() -> Iterator[Books]:
        for table, cast in votes.items():
            if table not in is_turned and len(cast) >= _LEAST_VOTES:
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
            for table in set(np.unique(tables[rows.is_trade]).tolist()) - {-1, *is_turned}:
                votes[table] += cast[(tables == table) & (cast != 0)][:_ENOUGH_VOTES].tolist()
        waits = any(len(votes[table]) < _ENOUGH_VOTES for table in votes.keys() - is_turned)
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
