"""Polls and steps with next to nothing in them pass through the decoder and the output."""

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from replay.market.books import NO_TIME, Books, concat
from replay.wire.decoder import Decoder
from replay.wire.encoder import encode_arrow, encode_json
from streamer.engine import records
from streamer.sources.kafka.output import Output
from tests.daemon.sparse import ROWS, SAMPLES, Feed
from tests.markets import engine

FORMATS = ("json", "arrow", "arrow-mixed")
JUNK = (None, b"", b"{}", b"[]", b"{", b'{"symbol": "A"}', b'{"type": "trade", "symbol": "A"}')


class FakeProducer:
    def __init__(self):
        self.values = []

    def send(self, keys, values, partition=None):
        self.values += [value for _, value in zip(keys, values, strict=True)]

    def partition_count(self):
        return 3


def stretches(random, count=30):
    feed = Feed(random, recorded_lag_ns=1)
    kinds = [kind for kind in ROWS if kind != "resent"] + ["books"] * 3
    return [feed.stretch(str(random.choice(kinds))) for _ in range(count)]


def by_symbol(books):
    """Each row as text, in which NaN equals NaN. A symbol's rows keep their order."""
    count = len(books)
    names = [books.symbols[number] for number in books.symbol_id]
    recorded_ns = [NO_TIME] * count if books.recorded_ns is None else books.recorded_ns.tolist()
    after_loss = [False] * count if books.after_loss is None else books.after_loss.tolist()
    trade = np.full((count, 3), np.nan) if books.trade is None else books.trade
    values = np.hstack([books.levels, trade]).tolist()
    rows = zip(names, books.ts_ns.tolist(), recorded_ns, after_loss, values, strict=True)
    return [repr(row) for row in sorted(rows, key=lambda row: row[0])]


@pytest.mark.parametrize("message_format", FORMATS)
def test_any_step_sends_its_predictions_and_nothing_else(message_format, seed=0):
    random = np.random.default_rng(seed)
    served = engine(sample=SAMPLES[seed % len(SAMPLES)])
    producer = FakeProducer()
    output = Output(producer, message_format)
    wanted = []
    for books in [Books.empty(), *stretches(random), Books.empty()]:
        books.origin = np.arange(len(books))
        step, _ = served.process(books)
        output.send_predictions(step, ["stream"] * len(served.symbols), 0)
        wanted += records.predictions(step).select(["symbol", "seq", "bid"]).to_pylist()
    if message_format == "json":
        rows = list(map(msgspec.json.decode, producer.values))
    else:
        tables = (pa.ipc.open_stream(value).read_all() for value in producer.values)
        rows = [row for table in tables for row in table.drop(["ts", "emitted_ts"]).to_pylist()]
    got = [(row["symbol"], row["seq"], row["bid"]) for row in rows]
    assert sorted(got) == sorted(tuple(row.values()) for row in wanted)
    assert output.sent == len(producer.values)


@pytest.mark.parametrize("message_format", FORMATS)
def test_any_published_batch_is_decoded_as_it_was(message_format, seed=0):
    for books in stretches(np.random.default_rng(seed)):
        producer = FakeProducer()
        Output(producer, message_format).send_books(books)
        decoded = Decoder().decode(producer.values)
        assert decoded.rejects == []
        assert by_symbol(decoded.books) == by_symbol(books)


def test_any_poll_gives_each_message_its_rows_or_one_reject(seed=0):
    random = np.random.default_rng(seed)
    messages = []
    for books in stretches(random):
        if random.random() < 0.5:
            messages.append((encode_arrow(books), books))
        else:
            messages += [(value, books[at : at + 1]) for at, value in enumerate(encode_json(books))]
        for _ in range(random.choice([0, 0, 1, 4])):
            messages.append((JUNK[random.integers(len(JUNK))], Books.empty()))
    decoder = Decoder()
    while messages:
        count = random.choice([0, 1, 2, 5])
        poll, messages = messages[:count], messages[count:]
        decoded = decoder.decode([value for value, _ in poll])
        counts = [len(books) for _, books in poll]
        assert by_symbol(decoded.books) == by_symbol(concat([books for _, books in poll]))
        assert np.bincount(decoded.books.origin, minlength=len(poll)).tolist() == counts
        assert [each[0] for each in decoded.rejects] == np.flatnonzero(np.equal(counts, 0)).tolist()
