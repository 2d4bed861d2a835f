"""Stores that are written without a daemon, from rows that say what they are."""

import io
import os
from collections import Counter
from contextlib import redirect_stdout
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from replay.market.book_table import to_arrow
from replay.market.books import concat
from replay.market.trade_table import trades_to_arrow
from streamer.store.commits import CommitLog
from streamer.store.expiry import SymbolNeeds
from streamer.store.policy import Policy
from tests.markets import market

TIME = pa.timestamp("ns", "UTC")
KEYS = pa.schema({"symbol": pa.string(), "seq": pa.int64()})


class Writer:
    """Commits a journal whose rows are numbered, and keeps count of them."""

    def __init__(self, store, partition="p", next_seq=None):
        store.begin(Policy((), 30, "all"))
        self.store = store
        self.log = CommitLog(store, partition)
        self.log.claim()
        self.next_seq = Counter() if next_seq is None else next_seq

    def commit(self, symbols, table="journal", state=b"state", **options):
        """Commit one row for each of the symbols, which may repeat."""
        self.store.placements.amend(lambda old: old | self._placed(old, symbols))
        seq = []
        for symbol in symbols:
            seq.append(self.next_seq[symbol])
            self.next_seq[symbol] += 1
        rows = {
            "symbol": pa.array(list(symbols), pa.string()),
            "ts": pa.array(seq, TIME),
            "value": np.sin(seq),
            "seq": pa.array(seq, pa.int64()),
        }
        self.log.commit(state, {table: pa.table(rows)}, **options)

    def record(self, rows):
        """Commit numbered books and trades."""
        books = to_arrow(rows[~rows.is_trade])
        self.log.commit(b"", {"journal": books, "trades": trades_to_arrow(rows[rows.is_trade])})

    def needs(self, needed_seq=None):
        return {
            symbol: SymbolNeeds(seq, (needed_seq or {}).get(symbol, seq), seq - 1, ())
            for symbol, seq in self.next_seq.items()
        }

    def expected(self):
        return {symbol: list(range(count)) for symbol, count in self.next_seq.items()}

    def _placed(self, old, symbols):
        here = self.log.partition
        return {
            symbol: (*old.get(symbol, ()), here)
            for symbol in set(symbols)
            if old.get(symbol, ("",))[-1] != here
        }


def seqs(pieces):
    """Each symbol's `seq` in the order in which the pieces give them."""
    found = {}
    for piece in pieces:
        for symbol, seq in zip(piece["symbol"].to_pylist(), piece["seq"].to_pylist(), strict=True):
            found.setdefault(symbol, []).append(seq)
    return found


class Counting:
    """Blobs that count their requests and the bytes that they move."""

    def __init__(self, blobs):
        self.requests = Counter()
        self.bytes = Counter()
        self.where = blobs.where
        self._blobs = blobs

    def put(self, name, content):
        self.requests["put"] += 1
        self.bytes["put"] += len(content)
        return self._blobs.put(name, content)

    def get(self, name, start=0, stop=None):
        self.requests["get"] += 1
        content = self._blobs.get(name, start, stop)
        self.bytes["get"] += len(content)
        return content

    def list(self, prefix):
        self.requests["list"] += 1
        return self._blobs.list(prefix)

    def delete(self, name):
        self.requests["delete"] += 1
        self._blobs.delete(name)


def rot(path, where=slice(-10, None)):
    content = bytearray(path.read_bytes())
    content[where] = bytes(byte ^ 0xFF for byte in content[where])
    path.write_bytes(content)


class Crash(BaseException):
    pass


def fragile(monkeypatch, *names):
    """Make these functions of `os` raise Crash once the result's `left` steps are used up."""
    steps = SimpleNamespace(left=float("inf"))

    def counted(function):
        def call(*arguments, **options):
            steps.left -= 1
            if steps.left < 0:
                raise Crash
            return function(*arguments, **options)

        return call

    for name in names:
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    return steps


def with_trades(symbols, events, seed=0):
    """Numbered books, and between them trades whose times are off by up to a few books."""
    chance = np.random.default_rng(seed)
    books = market(symbols, events)
    books = books[~books.is_trade]
    books.seq = np.zeros(len(books), np.int64)
    for number in range(len(symbols)):
        own = books.symbol_id == number
        books.seq[own] = np.arange(own.sum())
    books.run = np.zeros_like(books.seq)
    after = np.sort(chance.integers(0, len(books), len(books)))
    after = np.append(after, len(books) - 1)
    trades = books[after]
    trades.seq = trades.seq + 1
    trades.run = None
    trades.ts_ns = books.ts_ns[
        np.clip(after + chance.integers(-9, 9, len(after)), 0, len(books) - 1)
    ]
    trades.levels = np.full_like(trades.levels, np.nan)
    sides = chance.integers(-1, 2, len(after))
    trades.trade = np.column_stack([100.0 + np.arange(len(after)), np.ones(len(after)), sides])
    order = np.argsort(np.append(np.arange(len(books)), after), kind="stable")
    return concat([books, trades])[order]


def command(*arguments):
    """Run a command in this process, and give what it printed. Its errors are raised."""
    from streamer.cli import app

    with redirect_stdout(io.StringIO()) as printed:
        app(list(map(str, arguments)), standalone_mode=False)
    return printed.getvalue()
