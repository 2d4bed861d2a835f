"""Small recordings, and the books that they must give."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

from replay.files.inputs import ReadOptions, read
from replay.files.market_check import MarketCheck
from replay.market.books import concat
from replay.simulator import START_NS, simulate


def market(symbols=("AAPL",), events=30, **settings):
    """Times are whole milliseconds, which every format can hold."""
    books = concat(list(simulate(symbols, events, **settings)))
    books.ts_ns = settings.get("start_ns", START_NS) + np.arange(len(books)) * 125_000_000
    return books


def read_all(*paths, notes=None, **options):
    say = (lambda note: None) if notes is None else notes.append
    return concat(list(read([Path(path) for path in paths], ReadOptions(**options), say)))


def summarised(*paths, **options):
    """The rows as a command reads them, and all that it says."""
    notes = []
    options = ReadOptions(**options)
    check = MarketCheck("input", options.check_market)
    rows = concat(list(check.watch(read(list(map(Path, paths)), options, notes.append))))
    return rows, notes + check.summary()


def read_books(*paths, **options):
    rows = read_all(*paths, **options)
    return rows[~rows.is_trade]


def names(books):
    return [books.symbols[number] for number in books.symbol_id]


def tops(rows):
    """Each row in words: a book as "bid x size / ask x size", a trade as "buy 3 at 10"."""
    sides = {1: "buy", -1: "sell", 0: "unknown"}
    words = []
    for row, (ask, ask_size, bid, bid_size) in enumerate(rows.levels[:, :4].tolist()):
        if rows.is_trade[row]:
            price, size, side = rows.trade[row].tolist()
            words.append(f"{sides[side]} {size:g} at {price:g}")
        else:
            words.append(f"{bid:g}x{bid_size:g} / {ask:g}x{ask_size:g}".replace("nanxnan", "-"))
    return words


def assert_same(got, wanted, symbols=True):
    np.testing.assert_array_equal(got.ts_ns, wanted.ts_ns)
    np.testing.assert_array_equal(got.levels, wanted.levels)
    assert not symbols or names(got) == names(wanted)


def level_columns(books, patterns="ask_px_{},ask_sz_{},bid_px_{},bid_sz_{}", first=1, depth=10):
    return {
        pattern.format(first + level): books.levels[:, 4 * level + field].tolist()
        for level in range(depth)
        for field, pattern in enumerate(patterns.split(","))
    }


def columns(books):
    return {
        "symbol": names(books),
        "timestamp": (books.ts_ns // 10**6).tolist(),
        **level_columns(books),
    }


def sides(books):
    """Each event's asks and bids, as lists of [price, size]."""
    levels = books.levels.reshape(-1, 10, 2, 2)
    return levels[:, :, 0].tolist(), levels[:, :, 1].tolist()


def write_csv(path, table, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(
            [table, *zip(*table.values(), strict=True)]
        )
    return path


def write_lines(path, messages):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (each if isinstance(each, str) else json.dumps(each) for each in messages)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def write_table(path, table):
    """A table of columns, in the container that the path's suffix names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    if path.suffix == ".csv":
        write_csv(path, table)
    elif path.suffix == ".jsonl":
        write_lines(path, rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(table), path)
    else:
        pyarrow.feather.write_feather(pa.table(table), path)
    return path


def table_of(rows, header):
    return dict(zip(header.split(), map(list, zip(*rows, strict=True)), strict=True))


def best_ten(asks, bids):
    """The row of Books for two dicts of price to size."""
    row = np.full((10, 2, 2), np.nan)
    for side, levels in enumerate((sorted(asks.items()), sorted(bids.items(), reverse=True))):
        for level, pair in enumerate([pair for pair in levels if pair[1]][:10]):
            row[level, side] = pair
    return row.ravel()
