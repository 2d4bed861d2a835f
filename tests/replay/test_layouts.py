"""One random market, written in every layout and container, reads back as the same books."""

import re
from typing import NamedTuple

import numpy as np
import pytest

from replay.errors import DataError
from tests.replay.recordings import (
    best_ten,
    names,
    read_all,
    summarised,
    table_of,
    write_lines,
    write_table,
)

START_MS = 1_710_421_200_000
CONTAINERS = ("csv", "json", "jsonl", "parquet", "feather")
DAMAGES = 4
JUNK = (b"", b"null", b"-1", b"1e999", b"9" * 25, b"[]", b"{}", b"true", b"x", b"\xff", b"\n", b'"')


class Step(NamedTuple):
    """One message of the market, and the book that it leaves."""

    symbol: str
    ms: int
    number: int  # counts the symbol's messages
    is_snapshot: bool
    changes: dict  # by side, [price, size] pairs
    book: dict  # by side, pairs from the best on


def random_market(seed, steps=70):
    random = np.random.default_rng(seed)
    books = {}
    numbers = dict.fromkeys(("AAA", "BBB"), 100)
    market = []
    for step in range(steps):
        symbol = ("AAA", "BBB")[random.integers(2)]
        mid = {"AAA": 100, "BBB": 2000}[symbol]
        is_snapshot = symbol not in books or random.random() < 0.08
        book = books[symbol] = {"ask": {}, "bid": {}} if is_snapshot else books[symbol]
        changes = {}
        for side, sign in (("ask", 1), ("bid", -1)):
            ticks = np.sort(random.choice(16, 12 if is_snapshot else 2, replace=False))
            changes[side] = []
            for tick in ticks.tolist():
                price = mid + sign * (tick + 1) / 4
                deletes = price in book[side] and len(book[side]) > 3 and random.random() < 0.5
                size = 0.0 if deletes else int(random.integers(1, 900)) / 8
                changes[side].append([price, size])
                book[side][price] = size
            book[side] = {price: size for price, size in book[side].items() if size}
        listed = {
            side: sorted(map(list, book[side].items()), reverse=side == "bid") for side in book
        }
        numbers[symbol] += 1
        ms = START_MS + 7 * step
        market.append(Step(symbol, ms, numbers[symbol], is_snapshot, changes, listed))
    return market


def stamps(market):
    return {"ticker": [step.symbol for step in market], "time": [step.ms for step in market]}


def wide(market):
    table = stamps(market)
    for level in range(12):
        for side in ("bid", "ask"):
            for at, field in enumerate(("price", "qty")):
                table[f"{side}_{field}_{level + 1}"] = [
                    step.book[side][level][at] if level < len(step.book[side]) else None
                    for step in market
                ]
    return table


def lists(spell):
    def table(market):
        sides = {f"{side}s": [spell(step.book[side]) for step in market] for side in ("bid", "ask")}
        return stamps(market) | sides

    return table


def parallel_lists(market):
    return stamps(market) | {
        f"{side}_{field}": [[level[at] for level in step.book[side]] for step in market]
        for side in ("bid", "ask")
        for at, field in enumerate(("prices", "sizes"))
    }


def nested(market):
    depth = [{"buy": step.book["bid"], "sell": step.book["ask"]} for step in market]
    return stamps(market) | {"depth": depth}


def single_orders(levels):
    return [[price, part] for price, size in levels for part in (size / 4, size * 3 / 4)]


def row_for_each_level(market):
    rows = [
        (step.symbol, step.ms, side, level, *pair)
        for step in market
        for side in step.book
        for level, pair in enumerate(step.book[side])
    ]
    return table_of(rows, "symbol ts side level price size")


def row_for_each_order(market):
    rows = [
        (step.symbol, step.ms, side, 1 + order // 2, *pair)
        for step in market
        for side in step.book
        for order, pair in enumerate(single_orders(step.book[side]))
    ]
    return table_of(rows, "symbol ts side level price size")


def row_for_each_change(market):
    rows = [
        (step.symbol, step.ms, "snapshot" if step.is_snapshot else "delta", side, *pair)
        for step in market
        for side in step.changes
        for pair in step.changes[side]
    ]
    return table_of(rows, "symbol ts what side price size")


def rows_with_deletes(market):
    rows = []
    for symbol, ms, kind, side, price, size in zip(
        *row_for_each_change(market).values(), strict=True
    ):
        action = "partial" if kind == "snapshot" else "update" if size else "delete"
        rows.append((symbol, ms, action, "Buy" if side == "bid" else "Sell", price, size or 9.0))
    return table_of(rows, "symbol timestamp action side price size")


def tardis(market):
    rows = [
        ("venue", symbol, 1000 * ms, 1000 * ms + 9, kind == "snapshot", *change)
        for symbol, ms, kind, *change in zip(*row_for_each_change(market).values(), strict=True)
    ]
    return table_of(rows, "exchange symbol timestamp local_timestamp is_snapshot side price amount")


def our_messages(market):
    rows = [
        (
            step.symbol,
            step.ms,
            "snapshot" if step.is_snapshot else "update",
            step.number,
            step.changes["bid"],
            step.changes["ask"],
        )
        for step in market
    ]
    return table_of(rows, "symbol ts type sequence bids asks")


def databento_orders(market):
    """Each level is one order, whose number comes from its price."""
    rows = []
    resting = {}
    for step in market:
        records = [("R", "N", None, 0.0, 0)] * step.is_snapshot
        for side, pairs in step.changes.items():
            for price, size in pairs:
                order = int(4 * price)
                action = "C" if not size else "A" if step.is_snapshot else "M"
                records.append(
                    (action, side[0].upper(), price, size or resting.get(order, 1.0), order)
                )
                resting[order] = size
        for number, record in enumerate(records, 1):
            flags = 128 if number == len(records) else 0
            rows.append((step.ms * 10**6, step.ms * 10**6 - 5, 160, 1, *record, flags, step.symbol))
    header = "ts_recv ts_event rtype publisher_id action side price size order_id flags symbol"
    return table_of(rows, header)


TABLES = {
    "wide": wide,
    "pairs": lists(lambda levels: levels),
    "strings, worst first": lists(lambda levels: [[str(p), str(s), "3"] for p, s in levels[::-1]]),
    "objects": lists(lambda levels: [{"px": price, "sz": size} for price, size in levels]),
    "single orders in lists": lists(single_orders),
    "parallel lists": parallel_lists,
    "nested": nested,
    "a row for each level": row_for_each_level,
    "a row for each order": row_for_each_order,
    "a row for each change": row_for_each_change,
    "rows with deletes": rows_with_deletes,
    "tardis": tardis,
    "our messages": our_messages,
    "databento's orders": databento_orders,
}


def texts(levels):
    return [[str(price), str(size)] for price, size in levels]


def iso(step):
    return f"{np.datetime64(step.ms, 'ms')}Z"


def kind(step, update="update"):
    return "snapshot" if step.is_snapshot else update


def okx_sides(step):
    return {"asks": texts(step.changes["ask"]), "bids": texts(step.changes["bid"])}


def okx_download(step):
    return {"instId": step.symbol, "action": kind(step), "ts": str(step.ms)} | okx_sides(step)


def okx_capture(step):
    numbers = {
        "seqId": 7 * step.number,
        "prevSeqId": -1 if step.is_snapshot else 7 * step.number - 7,
    }
    data = okx_sides(step) | {"ts": str(step.ms)} | numbers
    return {
        "arg": {"channel": "books", "instId": step.symbol},
        "action": kind(step),
        "data": [data],
    }


def bybit(step):
    sides = {"b": texts(step.changes["bid"]), "a": texts(step.changes["ask"])}
    data = {"s": step.symbol, "u": step.number} | sides
    topic = f"orderbook.200.{step.symbol}"
    return {"topic": topic, "type": kind(step, "delta"), "ts": step.ms, "data": data}


def coinbase(step):
    message = {"type": kind(step, "l2update"), "product_id": step.symbol, "time": iso(step)}
    if step.is_snapshot:
        return message | okx_sides(step)
    words = {"bid": "buy", "ask": "sell"}
    changes = [[words[side], *pair] for side in words for pair in texts(step.changes[side])]
    return message | {"changes": changes}


def coinbase_advanced(step):
    updates = [
        {"side": "offer" if side == "ask" else side, "price_level": price, "new_quantity": size}
        for side in step.changes
        for price, size in texts(step.changes[side])
    ]
    events = [{"type": kind(step), "product_id": step.symbol, "updates": updates}]
    return {"channel": "l2_data", "timestamp": iso(step), "events": events}


def hyperliquid_archive(step):
    levels = [
        [{"px": price, "sz": size, "n": 1} for price, size in texts(step.book[side])]
        for side in ("bid", "ask")
    ]
    data = {"coin": step.symbol, "time": step.ms, "levels": levels}
    return {"time": "2030-01-01T00:00:00", "ver_num": 1, "raw": {"channel": "l2Book", "data": data}}


def binance_polls(step):
    sides = {"bids": texts(step.book["bid"]), "asks": texts(step.book["ask"])}
    return {"lastUpdateId": step.number, "E": step.ms, "symbol": step.symbol} | sides


def binance_partial_depth(step):
    data = {"lastUpdateId": step.number, "bids": step.book["bid"], "asks": step.book["ask"]}
    text = str({"stream": f"{step.symbol.lower()}@depth20", "data": data}).replace("'", '"')
    return f"{step.ms * 10**6} {text}"


def cryptofeed(step):
    message = {"exchange": "X", "symbol": step.symbol, "timestamp": step.ms / 1000}
    if step.is_snapshot:
        return message | {"book": {side: dict(pairs) for side, pairs in step.changes.items()}}
    return message | {"delta": step.changes}


CAPTURES = (
    okx_download,
    okx_capture,
    bybit,
    coinbase,
    coinbase_advanced,
    hyperliquid_archive,
    binance_polls,
    binance_partial_depth,
    cryptofeed,
)


def assert_books_of(market, books, only_changes=False):
    wanted = []
    last = {}
    for step in market:
        levels = best_ten(dict(step.book["ask"]), dict(step.book["bid"]))
        if not (only_changes and np.array_equal(levels, last.get(step.symbol), equal_nan=True)):
            wanted.append((step.symbol, step.ms * 10**6, levels))
        last[step.symbol] = levels if only_changes else None
    symbols, ts_ns, levels = zip(*wanted, strict=True)
    assert [name.removeprefix("X:") for name in names(books)] == list(symbols)
    np.testing.assert_array_equal(books.ts_ns, ts_ns)
    np.testing.assert_array_equal(books.levels, levels)


@pytest.fixture(params=[0, pytest.param(1, marks=pytest.mark.slow)], ids=["whole", "in pieces"])
def market(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("replay.files.inputs._BLOCK_BYTES", range(2500, 2501))
    return random_market(request.param)


@pytest.mark.slow
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", TABLES)
def test_a_table(tmp_path, market, layout, container):
    books = read_all(write_table(tmp_path / f"market.{container}", TABLES[layout](market)))
    assert_books_of(market, books, only_changes=layout == "databento's orders")


@pytest.mark.parametrize("message", CAPTURES, ids=lambda message: message.__name__)
def test_a_capture(tmp_path, market, message):
    assert_books_of(market, read_all(write_lines(tmp_path / "market.data", map(message, market))))


@pytest.mark.slow
@pytest.mark.parametrize("message", CAPTURES, ids=lambda message: message.__name__)
def test_a_capture_cut_into_files_that_overlap(tmp_path, market, message):
    for number, part in enumerate((market[:30], market[25:50], market[50:])):
        write_lines(tmp_path / f"capture-{number}.jsonl", map(message, part))
    assert_books_of(market, read_all(tmp_path))


@pytest.mark.parametrize("layout", [row_for_each_change, our_messages])
def test_snapshots_and_updates_in_files_of_their_own(tmp_path, market, layout):
    for name, is_snapshot in (("z.csv", True), ("a.parquet", False)):
        write_table(tmp_path / name, layout([s for s in market if s.is_snapshot == is_snapshot]))
    assert_books_of(market, read_all(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_damaged_file_gives_rows_or_an_error_of_one_line(tmp_path, seed):
    random = np.random.default_rng(seed)
    market = random_market(seed, steps=6)
    paths = [write_lines(tmp_path / each.__name__, map(each, market)) for each in CAPTURES]
    for number, layout in enumerate(TABLES.values()):
        suffix = CONTAINERS[(number + seed) % 3]
        paths.append(write_table(tmp_path / f"{number}.{suffix}", layout(market)))
    for path in paths:
        words = re.split(rb"([^\w.]+)", path.read_bytes())
        for _ in range(DAMAGES):
            damaged = words.copy()
            damaged[random.integers(len(words))] = JUNK[random.integers(len(JUNK))]
            path.write_bytes(b"".join(damaged))
            try:
                summarised(path)
            except DataError as error:
                assert "\n" not in str(error)
