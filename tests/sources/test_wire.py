import json
import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from replay.errors import DataError
from replay.files.inputs import read
from replay.market import builder, ladder
from replay.market.book_table import to_arrow
from replay.market.books import BUY, NO_TIME, SELL, UNKNOWN_SIDE, concat
from replay.wire import decoder as decoding
from replay.wire.decoder import Decoder
from replay.wire.encoder import encode_arrow, encode_json
from replay.wire.ipc import declared_rows
from replay.wire.rejects import MAX_ARROW_SYMBOLS, MAX_DEPTH, MAX_MESSAGE_BYTES, REASONS
from replay.wire.scanner import scan_books
from tests.replay.recordings import assert_same, best_ten, market, names
from tests.sources.binance import capture_lines

BOOKS = market(("BTC/USD", "Ä€", "../x"), 5)
NS = 1_710_421_200_123_000_000


def event(**fields):
    fields = {"symbol": "A", "ts": NS, "bids": [[9, 1]], "asks": [[10, 2]]} | fields
    return json.dumps({name: value for name, value in fields.items() if value is not ...}).encode()


def snapshot(sequence=..., **fields):
    return event(type="snapshot", sequence=sequence, **fields)


def update(sequence=..., **fields):
    return event(**{"type": "update", "sequence": sequence, "asks": ...} | fields)


def trade(**fields):
    fields = {"type": "trade", "price": 9.5, "size": 2, "side": "buy"} | fields
    return event(bids=..., asks=..., **fields)


def cryptofeed(exchange="KRAKEN", timestamp=NS / 1e9, **fields):
    message = {"exchange": exchange, "symbol": "BTC-USD", **fields, "timestamp": timestamp}
    return json.dumps(message | {"receipt_timestamp": NS / 1e9 + 1}).encode()


def arrow(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def with_column(name, values):
    table = to_arrow(BOOKS)
    return table.set_column(table.schema.get_field_index(name), name, pa.array(values))


def outcomes(decoder, messages, keys=None):
    """For each message its reason, or whether its book comes after a loss."""
    decoded = decoder.decode(messages, keys)
    books = decoded.books
    losses = [False] * len(books) if books.after_loss is None else books.after_loss.tolist()
    found = dict(zip(books.origin.tolist(), losses, strict=True)) | {
        index: why for index, why, _ in decoded.rejects
    }
    return [found[index] for index in range(len(messages))]


@pytest.mark.parametrize(
    "encode", [encode_json, lambda books: [encode_arrow(books)]], ids=["json", "arrow"]
)
def test_books_come_back_as_they_were_sent(encode):
    books = replace(
        BOOKS,
        levels=BOOKS.levels.copy(),
        recorded_ns=np.where(BOOKS.symbol_id, BOOKS.ts_ns - 1, NO_TIME),
    )
    books.levels[2, 30:] = np.nan
    got = Decoder().decode(encode(books)).books
    assert_same(got, books)
    assert got.recorded_ns.tolist() == books.recorded_ns.tolist()


def test_an_event_has_only_the_documented_fields():
    for books in (BOOKS, replace(BOOKS, recorded_ns=np.full(15, NO_TIME))):
        assert list(json.loads(encode_json(books)[0])) == ["symbol", "ts", "bids", "asks"]


@pytest.mark.parametrize(
    "ts",
    [
        NS,
        NS // 1000,
        NS // 10**6,
        NS / 1e9,
        NS / 1e6,
        str(NS),
        "1710421200.123",
        "2024-03-14T13:00:00.123Z",
        "2024-03-14 13:00:00.123000000",
        "2024-03-14T14:00:00.123+01:00",
    ],
)
def test_spellings_of_time(ts):
    assert Decoder().decode([event(ts=ts)]).books.ts_ns.tolist() == [NS]


def test_iso_times_keep_their_nanoseconds():
    assert Decoder().decode([event(ts="2024-03-14T13:00:00.12300045Z")]).books.ts_ns[0] == NS + 450


@pytest.mark.parametrize("depth", [0, 3, 10, 16, 300])
def test_levels_in_any_number_and_order(depth):
    asks, bids = (
        {100.5 + i: i % 7 for i in range(depth)},
        {100.5 - i / 4: 1 + i for i in range(depth)},
    )
    spelt = [[str(price), str(size), "orders"] for price, size in asks.items()]
    random.Random(0).shuffle(spelt)
    books = (
        Decoder().decode([event(asks=spelt, bids=list(bids.items())[::-1], extra={"a": 1})]).books
    )
    np.testing.assert_array_equal(books.levels[0], best_ten(asks, bids))


def test_the_key_names_a_book_that_has_no_symbol():
    assert names(
        Decoder().decode([event(symbol=...), event(symbol=600519)], [b"K", b"K"]).books
    ) == ["K", "600519"]


BAD = [
    (None, "tombstone"),
    (b" " * (MAX_MESSAGE_BYTES + 1), "too_large"),
    (event()[:-1], "bad_json"),
    (b'{"symbol": "\xff"}', "bad_json"),
    (b'{"x":' + b"[" * 100_000, "bad_json"),
    (b"[]", "bad_field"),
    (event(bids=...), "bad_field"),
    (event(bids=[[9]]), "bad_field"),
    (event(bids=[[True, 1]]), "bad_field"),
    (event(type="quote"), "bad_field"),
    *((trade(**{name: ...}), "bad_field") for name in ("price", "size")),
    (trade(side="bid"), "bad_field"),
    (trade(price="nan"), "not_finite"),
    (trade(ts=...), "bad_time"),
    (event(bids=[[float("nan"), 1]]), "not_finite"),
    (event(bids=[[9, "inf"]]), "not_finite"),
    (event().replace(b"10,", b"1e999,"), "not_finite"),
    *((event(ts=ts), "bad_time") for ts in (..., 5, -NS, 10**30, "noon", [1], "9999-01-01")),
    *((event(symbol=symbol), "bad_symbol") for symbol in (..., "", "a\nb", "x" * 129, [1])),
    (event(bids=[[1, 1]] * (MAX_DEPTH + 1)), "too_deep"),
    (encode_arrow(BOOKS)[:-100], "bad_arrow"),
    (arrow(pa.concat_tables([to_arrow(BOOKS)] * 65)), "too_large"),
    (encode_arrow(BOOKS[:0]), "bad_arrow"),
    (encode_arrow(replace(BOOKS, priced=False)), "bad_arrow"),
    (arrow(to_arrow(BOOKS).drop_columns("bid_px_00")), "bad_arrow"),
    (arrow(with_column("ask_px_03", ["x"] * 15)), "bad_arrow"),
    (arrow(with_column("symbol", ["A"] * 14 + [None])), "bad_symbol"),
    (arrow(with_column("ts", [NS] * 14 + [None])), "bad_time"),
    (
        arrow(
            to_arrow(BOOKS[:1]).append_column("bomb", pa.array([bytes(2**26)])), compression="zstd"
        ),
        "too_large",
    ),
]


@pytest.mark.parametrize(("message", "reason"), BAD, ids=[reason for _, reason in BAD])
def test_a_bad_message_is_rejected_alone(message, reason):
    assert outcomes(Decoder(), [event(), message, event()]) == [False, reason, False]


def test_arrow_as_others_write_it():
    for table in (
        with_column("ts", BOOKS.ts_ns // 10**6),
        with_column("ts", BOOKS.ts_ns.astype("M8[ns]").astype("M8[us]")),
        with_column("symbol", pa.array(names(BOOKS)).dictionary_encode()),
        with_column("symbol", pa.array(names(BOOKS), pa.string_view())),
        with_column("ask_sz_00", BOOKS.levels[:, 1].astype(np.int32)),
    ):
        assert_same(Decoder().decode([arrow(table, compression="lz4")]).books, BOOKS)
    shallow = Decoder().decode([arrow(to_arrow(BOOKS).select(range(10)))]).books.levels
    assert (shallow[:, :8] == BOOKS.levels[:, :8]).all() and np.isnan(shallow[:, 8:]).all()


def test_arrow_and_json_stay_in_message_order():
    books = (
        Decoder()
        .decode([encode_arrow(BOOKS[:4]), *encode_json(BOOKS[4:6]), encode_arrow(BOOKS[6:])])
        .books
    )
    assert_same(books, BOOKS)
    assert books.origin.tolist() == [0] * 4 + [1, 2] + [3] * 9


def test_a_symbol_waits_for_a_snapshot_at_first_and_after_a_gap():
    decoder = Decoder()
    assert outcomes(
        decoder, [update(4), snapshot(5), update(6), update(6), update(9, previous=6)]
    ) == [*("no_snapshot", True, False, "stale_update", False)]
    assert outcomes(decoder, [update(11), update(12), snapshot(1, symbol="B")]) == [
        "sequence_gap",
        "no_snapshot",
        False,
    ]
    assert decoder.waiting == {"A"}
    assert outcomes(decoder, [snapshot(1), update(2)]) == [True, False]
    decoder.lose()
    assert Decoder(decoder.dump()).waiting == {"A", "B"}


@pytest.mark.parametrize(
    "bad", [update(bids=[["x", 1]]), update(bids=[["nan", 1]]), update(ts=0), update()[:-3]]
)
def test_an_update_that_cannot_be_read_loses_only_its_own_book(bad):
    decoder = Decoder()
    found = outcomes(
        decoder, [snapshot(), snapshot(symbol="B"), bad, update(), snapshot()], [b"A"] * 5
    )
    assert (found[3:], decoder.waiting) == (["no_snapshot", True], set())


def test_junk_does_not_cost_a_numbered_symbol_its_book():
    assert outcomes(Decoder(), [snapshot(1), b"junk", update(2)], [b"A"] * 3) == [
        False,
        "bad_json",
        False,
    ]


def test_updates_equal_a_book_kept_in_dicts_across_restarts():
    draw = random.Random(0)
    decoder = Decoder()
    asks = {100 + i: 1 for i in range(40)}
    bids = {99 - i: 1 for i in range(40)}
    decoder.decode([snapshot(0, asks=list(asks.items()), bids=list(bids.items()))])
    for sequence in range(1, 400):
        changes = {
            name: [
                (base + draw.randrange(120) / 2, draw.choice([0, 0, 3]))
                for _ in range(draw.randrange(5))
            ]
            for name, base in (("asks", 100), ("bids", 40))
        }
        asks.update(changes["asks"])
        bids.update(changes["bids"])
        decoder = Decoder(decoder.dump()) if sequence % 50 == 0 else decoder
        np.testing.assert_array_equal(
            decoder.decode([update(sequence, **changes)]).books.levels[0], best_ten(asks, bids)
        )


def test_the_builder_keeps_to_its_limits(monkeypatch):
    monkeypatch.setattr(builder, "MAX_SYMBOLS", 1)
    decoder = Decoder()
    depth = ladder.MAX_LEVELS
    deep = snapshot(asks=[[10 + i, 1] for i in range(depth + 500)])
    found = outcomes(decoder, [deep, *[update()] * 10, snapshot(symbol="B"), event(symbol="B")])
    assert found == [False] * 11 + ["too_many_symbols", False]
    emptied = decoder.decode([update(asks=[[10 + i, 0] for i in range(depth - 1)])]).books
    np.testing.assert_array_equal(emptied.levels[0], best_ten({9 + depth: 1}, {9: 1}))
    with pytest.raises(DataError, match="damaged"):
        Decoder(decoder.dump()[:-9])


def test_cryptofeed():
    book = {"bid": {"9.5": 1.0, "9.0": 2.0}, "ask": {"10.0": 3.0}}
    delta = {"bid": [[9.5, 0.0]], "ask": [[9.75, 4.0]]}
    messages = [
        cryptofeed(book=book),
        cryptofeed("OKX", delta=delta),
        cryptofeed(delta=delta, timestamp=None),
    ]
    decoder = Decoder()
    books = decoder.decode(messages, [b"book"] * 3).books
    assert (names(books), books.ts_ns.tolist()) == (["KRAKEN:BTC-USD"] * 2, [NS, NS + 10**9])
    np.testing.assert_array_equal(books.levels[1], best_ten({9.75: 4, 10: 3}, {9: 2}))
    assert decoder.waiting == {"OKX:BTC-USD"}
    assert outcomes(decoder, [messages[2][:-9], messages[2]], [b"book"] * 2) == [
        "bad_json",
        "no_snapshot",
    ]


def fuzzed(count, seed):
    draw = random.Random(seed)
    whole = [
        event(),
        event(ts="2024-03-14T13:00:00Z", bids=[["9", "1"]] * 3),
        snapshot(),
        update(),
        snapshot(1),
        update(2),
        trade(),
    ]
    whole += [
        cryptofeed(book={"bid": {"9": 1}, "ask": {}}),
        cryptofeed(delta={"bid": [[8, 1]], "ask": []}),
    ]
    batches = [
        encode_arrow(BOOKS[:2]),
        encode_arrow(Decoder().decode([event(), trade()]).books),
        arrow(
            with_column("symbol", pa.array(names(BOOKS)).dictionary_encode()), compression="zstd"
        ),
    ]
    odd = [
        None,
        True,
        -1,
        2**63,
        1e308,
        "",
        "nan",
        "\ud800",
        [],
        {},
        [[]],
        [[1, 2]],
        {"bid": 1},
        "update",
        "1" * 5000,
    ]
    fields = [
        "symbol",
        "ts",
        "timestamp",
        "bids",
        "asks",
        "type",
        "sequence",
        "previous",
        "recorded_ts",
        "book",
        "delta",
        "price",
        "side",
    ]
    for _ in range(count):
        message = bytearray(draw.choice(batches if draw.random() < 0.1 else whole))
        if message[0] == ord("{") and draw.random() < 0.4:
            message = bytearray(
                json.dumps(json.loads(message) | {draw.choice(fields): draw.choice(odd)}).encode()
            )
        for _ in range(draw.choice([0, 0, 1, 3])):
            at = draw.randrange(len(message))
            message[at : at + draw.choice([1, 1, 1, 4])] = draw.choice(
                [draw.randbytes(1), b"9", b"-", b'"', b"\xff"]
            )
        yield bytes(message)


@pytest.mark.slow
def test_any_bytes_are_accounted_for_however_they_are_cut_into_calls():
    messages = list(fuzzed(8000, seed=0))
    keys = random.Random(1).choices([None, b"A", b"book", b"\xff"], k=len(messages))
    whole = Decoder().decode(messages, keys)
    assert sorted(
        [*set(whole.books.origin.tolist()), *(reject.index for reject in whole.rejects)]
    ) == list(range(8000))
    assert {reject.reason for reject in whole.rejects} <= set(REASONS)
    assert 2000 < len(whole.rejects) < 7000
    decoder = Decoder()
    parts = []
    rejects = []
    for start in range(0, len(messages), 7):
        decoded = decoder.decode(messages[start : start + 7], keys[start : start + 7])
        parts.append(decoded.books)
        rejects += [
            (start + index, reason, detail.encode()) for index, reason, detail in decoded.rejects
        ]
        decoder = Decoder(decoder.dump())
    assert_same(concat(parts), whole.books)
    assert concat(parts).after_loss.tolist() == whole.books.after_loss.tolist()
    assert rejects == [(index, reason, detail.encode()) for index, reason, detail in whole.rejects]


def test_trades_keep_their_places_among_books():
    sides = [trade(), trade(side="SELL", price="9"), trade(side=None), trade(side=...)]
    books = Decoder().decode([event(), *sides, event(price="last", size=[])]).books
    wanted = [[9.5, 2, BUY], [9, 2, SELL], [9.5, 2, UNKNOWN_SIDE], [9.5, 2, UNKNOWN_SIDE]]
    assert books.is_trade.tolist() == [False, True, True, True, True, False]
    assert books.trade[1:5].tolist() == wanted
    assert np.isnan(books.levels[1:5]).all()
    assert json.loads(encode_json(books)[1]) == json.loads(trade())
    for messages in (encode_json(books), [encode_arrow(books)]):
        again = Decoder().decode(messages).books
        assert_same(again, books)
        np.testing.assert_array_equal(again.trade, books.trade)


def test_an_arrow_message_may_be_a_trade_table():
    columns = {"symbol": ["A"] * 2, "ts": [NS] * 2, "price": [9, 10], "size": [1.5, 2]}
    messages = [
        arrow(pa.table(columns | more))
        for more in ({}, {"side": [None, None]}, {"side": ["sell", None]}, {"side": ["x", "buy"]})
    ]
    decoded = Decoder().decode(messages)
    assert decoded.books.trade[:, 2].tolist() == [UNKNOWN_SIDE] * 4 + [SELL, UNKNOWN_SIDE]
    assert decoded.books.trade[-1].tolist() == [10, 2, UNKNOWN_SIDE]
    assert [reject[:2] for reject in decoded.rejects] == [(3, "bad_field")]


def test_a_last_price_beside_the_levels_does_not_make_a_book_a_trade():
    table = to_arrow(BOOKS).append_column("price", [[1.0] * 15]).append_column("size", [[1] * 15])
    assert Decoder().decode([arrow(table)]).books.trade is None


def test_cryptofeeds_trades():
    fields = {"side": "sell", "amount": 0.25, "price": 9.5, "id": "17"}
    messages = [cryptofeed(**fields, type=kind) for kind in (None, "market")]
    books = Decoder().decode(messages, [b"trades"] * 2).books
    assert names(books) == ["KRAKEN:BTC-USD"] * 2
    assert books.ts_ns.tolist() == [NS] * 2
    assert books.trade.tolist() == [[9.5, 0.25, SELL]] * 2


def test_a_bad_trade_costs_no_book():
    messages = [snapshot(), trade(size="many"), update()]
    assert outcomes(Decoder(), messages) == [False, "bad_field", False]


@pytest.mark.slow
def test_an_arrow_message_has_too_many_symbols():
    def message(symbols):
        table = to_arrow(BOOKS[np.zeros(symbols, int)]).select(range(6))
        return arrow(table.set_column(0, "symbol", pa.array(map(str, range(symbols)))))

    messages = [message(MAX_ARROW_SYMBOLS), message(MAX_ARROW_SYMBOLS + 1)]
    assert outcomes(Decoder(), messages) == [False, "too_many_symbols"]


def plain_books(count, seed):
    """Numbers of every length that the scanner takes, spelt as several writers spell them."""
    draw = random.Random(seed)

    def decimal(whole):
        places = draw.randint(0, 19 - len(str(whole)))
        text = f"{whole}.{draw.randrange(10**places):0{places}}" if places else str(whole)
        return f'"{text}"' if draw.random() < 0.1 else text

    for _ in range(count):
        sizes = [draw.randint(1, 10 ** draw.randint(0, 18)) for _ in range(24)]
        sides = {"bids": range(50, 50 - draw.randint(1, 12), -2), "asks": range(60, 84, 2)}
        fields = [f'"symbol":"S {draw.randrange(300)}"', f'"ts":{NS // 1000 ** draw.randrange(4)}']
        fields += [f'"recorded_ts":{NS}'] * draw.randrange(2)
        for name, prices in sides.items():
            pairs = (f"[{decimal(price)},{decimal(sizes.pop())}]" for price in prices)
            fields.append(f'"{name}":[{",".join(pairs)}]')
        draw.shuffle(fields)
        text = "{" + ",".join(fields) + "}"
        yield (text.replace(",", ", ").replace(":", ": ") if draw.randrange(2) else text).encode()


def test_the_scanner_reads_exactly_what_the_json_library_reads(monkeypatch):
    draw = random.Random(0)
    messages = list(plain_books(1500, seed=0))
    assert len(scan_books(messages)) == 1500
    for sound in messages[:1500] * 2:
        at = draw.randrange(len(sound) + 1)
        other = bytes(draw.choices(b'019.,:"[]{} -e\\\0\xc3', k=draw.randrange(3)))
        messages.append(sound[:at] + other + sound[at + draw.randrange(3) :])
    scanned = Decoder().decode(messages)
    monkeypatch.setattr(decoding, "scan_books", lambda values: scan_books([]))
    parsed = Decoder().decode(messages)
    assert_same(scanned.books, parsed.books)
    assert scanned.books.levels.tobytes() == parsed.books.levels.tobytes()
    assert scanned.books.source_ns.tolist() == parsed.books.source_ns.tolist()
    assert scanned.rejects == parsed.rejects


@pytest.mark.parametrize("kind", [update, snapshot])
def test_junk_symbols_lock_no_real_one_out(kind, monkeypatch):
    monkeypatch.setattr(builder, "MAX_SYMBOLS", 100)
    decoder = Decoder()
    decoder.decode([snapshot(), *[update()] * 10])
    sizes = []
    for first in (1000, 2000):
        decoder.decode([kind(symbol=f"junk {first + number}") for number in range(500)])
        sizes.append(len(decoder.dump()))
    assert sizes[0] == sizes[1]
    assert outcomes(decoder, [update(), snapshot(symbol="B"), update(symbol="B")]) == [False] * 3


def test_updates_of_junk_symbols_do_not_grow_the_saved_state():
    decoder = Decoder()
    decoder.decode([update(symbol=f"junk-{number}") for number in range(3000)])
    assert len(decoder.dump()) < 6000


def test_parsing_tells_whose_the_messages_are_and_changes_no_book():
    decoder = Decoder()
    messages = [snapshot(), event(symbol="B"), encode_arrow(BOOKS[:1]), trade(), update(), b"{}"]
    parsed = decoder.parse(messages)
    assert names(parsed.rows) == ["A", "B", "BTC/USD", "A", "A"]
    assert parsed.rows.origin.tolist() == [0, 1, 2, 3, 4]
    assert parsed.rows.is_trade.tolist() == [False, False, False, True, False]
    assert decoder.dump() == b""
    assert_same(decoder.apply(parsed).books, Decoder().decode(messages).books)


def test_a_known_loss_travels_with_its_book():
    books = replace(BOOKS, after_loss=np.arange(15) == 4)
    for messages in (encode_json(books), [encode_arrow(books)]):
        assert Decoder().decode(messages).books.after_loss.tolist() == books.after_loss.tolist()


def test_an_exchanges_message_may_hold_several_trades():
    trades = [{"s": "A", "T": NS // 10**6, "p": price, "v": "2", "S": "Sell"} for price in "98"]
    message = json.dumps({"topic": "publicTrade.A", "type": "snapshot", "data": trades}).encode()
    books = Decoder().decode([event(), message]).books
    assert books.trade[1:].tolist() == [[9, 2, SELL], [8, 2, SELL]]
    assert books.origin.tolist() == [0, 1, 1]


@pytest.mark.slow
def test_binances_own_messages_give_the_books_of_their_capture(tmp_path):
    """The snapshot comes late, as it does live, and then again when it is out of date."""
    lines = capture_lines(3000)
    (tmp_path / "capture.txt").write_bytes(b"".join(lines))
    wanted = concat(list(read([tmp_path / "capture.txt"])))
    messages = [line.partition(b" ")[2] for line in lines]
    (late,) = (message for message in messages if b"lastUpdateId" in message)
    messages.remove(late)
    messages = [*messages[:40], late, *messages[40:200], late, *messages[200:]]
    decoded = Decoder().decode(messages, [b"ETHUSDT"] * len(messages))
    books = decoded.books[~decoded.books.is_trade]
    assert {reject.reason for reject in decoded.rejects} == {"no_snapshot"}
    assert_same(books, wanted[~wanted.is_trade])
    assert np.flatnonzero(books.after_loss).tolist() == [0]
    assert decoded.books.is_trade.sum() == wanted.is_trade.sum()


def test_the_rows_of_an_arrow_message_are_counted_without_unpacking_it():
    table = with_column("symbol", pa.array(names(BOOKS)).dictionary_encode())
    assert declared_rows(arrow(pa.concat_tables([table] * 3), compression="zstd")) == 45
    assert declared_rows(encode_arrow(BOOKS)[:-100]) == 0
