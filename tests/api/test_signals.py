"""Signals give the same forecasts from Python, from files, from messages and from a store."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import streamer
from replay.errors import DataError
from replay.files.inputs import read
from replay.market.book_table import to_arrow
from replay.market.books import concat
from replay.wire.decoder import Decoder
from replay.wire.encoder import encode_arrow, encode_json
from streamer import Forecaster, load_model
from streamer.engine import records
from streamer.web.observer import Observer
from tests.daemons import streamer as command
from tests.local import local
from tests.markets import START, assert_same_predictions, engine, ladder, saved, stored
from tests.signals import among, foretold, table_of
from tests.topics import Topics

BOOKS, KNOWN = foretold(2500)
COLUMNS = {
    "alpha": KNOWN,
    "Löwe, b_price": np.where(np.arange(2500) % 3, np.roll(BOOKS.levels[:, 0], -1), np.nan),
}
ROWS = among(BOOKS, **COLUMNS)
TABLE = table_of(BOOKS, **COLUMNS)


def wanted(rows=ROWS, sample="all"):
    return records.predictions(engine(sample=sample).process(rows)[0])


def ticks(forecaster, rows):
    """The expected moves that a loop gets, by `seq`."""
    expected = {}
    for row, ts_ns in enumerate(rows.ts_ns.tolist()):
        levels = rows.levels[row].reshape(10, 4)
        if name := rows.signal[row].decode():
            assert forecaster.signal("A", ts_ns, name, rows.trade[row, 0])
        elif p := forecaster.update("A", ts_ns, levels[:, 2:], levels[:, :2]):
            expected[p.seq] = p.expected_bps_1s
    return expected


@pytest.mark.parametrize("sample", ["all", "2"])
def test_a_forecaster_gives_what_the_engine_gives_also_after_a_load(sample, tmp_path):
    first = Forecaster(sample=sample)
    got = ticks(first, ROWS[:4001])
    first.save(tmp_path / "state")
    got |= ticks(Forecaster.load(tmp_path / "state"), ROWS[4001:])
    expected = wanted(sample=sample)["expected_bps_1s"]
    np.testing.assert_allclose(list(got.values()), expected, atol=1e-4)
    assert not np.allclose(expected, wanted(BOOKS, sample)["expected_bps_1s"], atol=1e-2)


def test_under_a_clock_no_tick_sees_a_signal_that_came_after_it():
    forecaster = Forecaster(sample="1s")
    ticks(forecaster, ROWS)
    batched = engine(sample="1s")
    _, sequenced = batched.process(ROWS)
    assert forecaster._engine.readings().latest([0]) == batched.readings().latest([0])
    signals = sequenced.trades[10:-10]  # the first book waits for the second, and predicts nothing
    assert (signals.ts_ns <= sequenced.events.ts_ns[signals.seq]).all()


def test_a_forecaster_says_why_it_refuses_a_signal():
    forecaster = Forecaster()
    assert all(forecaster.signal("A", START, f"s{place}_price", 1) for place in range(8))
    for name, value, reason in [
        ("s0_price", float("nan"), "not_finite"),
        ("s0_price", -1, "bad_price"),
        ("ninth", 1, "too_many_signals"),
    ]:
        assert not forecaster.signal("A", START, name, value)
        assert forecaster.reason.startswith(reason)
    assert forecaster.signal("B", START, "ninth", 1) and forecaster.reason is None
    for name in ("", "a\n", "x" * 65):
        with pytest.raises(ValueError, match="1 to 64 bytes"):
            forecaster.signal("B", START, name, 1)
    with pytest.raises(TypeError, match="must be a number"):
        forecaster.signal("B", START, "a", None)


def test_predict_takes_a_table_of_signals_and_names_a_column_that_it_does_not_read():
    books = to_arrow(BOOKS)
    assert streamer.predict(load_model(), books, signals=TABLE).equals(wanted())
    with pytest.warns(UserWarning, match="did not read alpha; .* `signals`"):
        streamer.predict(load_model(), books.append_column("alpha", [KNOWN]))


def test_a_signal_goes_before_the_last_book_of_its_timestamp():
    books = ladder([100, 101, 102, 103, 104], [0, 1, 1, 1, 2])
    rows = among(books, x=np.array([np.nan, 7, np.nan, np.nan, np.nan]))
    assert rows.is_signal.tolist() == [False, False, False, True, False, False]


@pytest.mark.parametrize(
    "signals", [{"symbol": ["B"], "ts": [START]}, {"symbol": ["A"], "ts": [START // 2]}]
)
def test_signals_that_meet_no_book_are_named(signals):
    with pytest.warns(UserWarning, match="met no book of that symbol and time; the books are of A"):
        streamer.predict(load_model(), to_arrow(BOOKS), signals=signals | {"x": [1.0]})


@pytest.mark.parametrize(
    ("columns", "cause"), [({}, "no column for a signal"), ({"x": ["high"]}, "`x`.*not a number")]
)
def test_a_table_that_holds_no_signals_is_refused(columns, cause):
    signals = {"symbol": ["A"], "ts": [START]} | columns
    with pytest.raises(DataError, match=cause):
        streamer.predict(load_model(), to_arrow(BOOKS), signals=signals)


@pytest.mark.parametrize("encode", [encode_json, lambda rows: [encode_arrow(rows)]])
def test_messages_carry_signals(encode):
    decoded = Decoder().decode(encode(ROWS))
    assert not decoded.rejects and wanted(decoded.books).equals(wanted())


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ('"name": "a", "value": NaN', "not_finite"),
        ('"name": "a", "value": "nan"', "not_finite"),
        ('"name": "a"', "bad_field"),
        ('"name": "a", "value": null', "bad_field"),
        ('"name": " ", "value": 1', "bad_field"),
        (f'"name": "{"é" * 33}", "value": 1', "bad_field"),
    ],
)
def test_a_bad_message_of_a_signal_is_rejected_and_costs_no_book(fields, reason):
    book = {"symbol": "A", "ts": START, "bids": [[1, 1]], "asks": [[2, 1]]}
    messages = [
        json.dumps(book | {"type": "snapshot"}),
        f'{{"type": "signal", "symbol": "A", "ts": {START}, {fields}}}',
        json.dumps(book | {"type": "update"}),
    ]
    decoded = Decoder().decode([each.encode() for each in messages])
    assert [each.reason for each in decoded.rejects] == [reason]
    assert len(decoded.books) == 2


@pytest.mark.slow
def test_a_spreadsheet_a_file_of_messages_and_the_store_replay_alike(tmp_path):
    books = saved(BOOKS, tmp_path / "books.parquet")
    pyarrow.csv.write_csv(TABLE, tmp_path / "plain.csv", pyarrow.csv.WriteOptions(delimiter=";"))
    header, *lines = (tmp_path / "plain.csv").read_text().replace("nan", "").splitlines()
    header = header.replace("symbol", "Symbol").replace('"ts"', "Timestamp")
    (tmp_path / "signals.csv").write_text("\n".join(["My alphas", "", header, *lines]))
    (tmp_path / "all.jsonl").write_bytes(b"\n".join(encode_json(ROWS)))
    inputs = {
        "first": ([books], tmp_path / "signals.csv"),
        "messages": ([tmp_path / "all.jsonl"], None),
        "again": ([tmp_path / "first"], None),
    }
    for name, (paths, signals) in inputs.items():
        streamer.replay(paths, signals=signals, store=tmp_path / name, adapt=False)
        assert_same_predictions(stored(tmp_path / name, "predictions"), wanted())
        assert len(streamer.table(tmp_path / name, "signals")) == ROWS.is_signal.sum()
        assert not len(streamer.table(tmp_path / name, "trades"))


@pytest.mark.slow
def test_signals_for_books_that_were_served_change_nothing_and_the_replay_says_so(tmp_path):
    books = saved(BOOKS, tmp_path / "books.parquet")
    store = tmp_path / "store"
    pq.write_table(TABLE, tmp_path / "signals.parquet")
    streamer.replay([books], store=store, adapt=False)
    signals = ("--signals", tmp_path / "signals.parquet")
    again = command("replay", books, *signals, "--store", store, "--no-adapt")
    assert "signals cannot change predictions that were already made" in again.stderr
    assert_same_predictions(stored(store, "predictions"), wanted(BOOKS))


@pytest.mark.slow
def test_the_status_names_a_signal_that_stopped_and_a_follower_goes_on_from_the_weights(tmp_path):
    rows = among(BOOKS, alpha=KNOWN, early=np.where(np.arange(2500) < 500, KNOWN, np.nan))
    with local(tmp_path, adapt=False) as replay:
        replay.serve(rows[:-200])
        status = Observer(replay.daemon).status()
        (symbol,) = status.symbols
        assert symbol.signals == {"alpha": "flowing", "early": "stopped"}
        assert symbol.flags == ("signal_stopped",) and symbol.trades == 0
        assert "a signal that stopped" in status.summary
        replay.daemon.commit(replay.partition, final=True)
    with Forecaster.follow(tmp_path) as follower:
        got = list(ticks(follower, rows[-200:]).values())[-50:]
    assert np.corrcoef(got, wanted(rows)["expected_bps_1s"][-50:])[0, 1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("form", ["json", "arrow"])
def test_published_signals_are_served_from_kafka_across_a_kill(form, brokers, daemons, tmp_path):
    topics = Topics(brokers)
    to_kafka = ("--brokers", brokers, "--topic", topics.name, "--format", form)
    for number, part in enumerate((slice(1500), slice(1500, None))):
        books = saved(BOOKS[part], tmp_path / "books.parquet")
        pq.write_table(TABLE[part], tmp_path / "signals.parquet")
        printed = command("publish", books, "--signals", tmp_path / "signals.parquet", *to_kafka)
        assert re.fullmatch(r"published 1,\d00 books and [\d,]+ signals\n", printed.stdout)
        daemon = daemons.start(*topics.flags(), "--no-adapt")
        daemon.wait_for_events((1500, 2500)[number])
        (daemon.kill, daemon.stop)[number]()
    assert_same_predictions(stored(daemons.store, "predictions"), wanted())
    names = pa.table(streamer.read(daemons.store, rows="signals"))["name"]
    assert names.to_pylist() == [each.decode() for each in ROWS.signal[ROWS.is_signal]]


@pytest.mark.parametrize("quiet_rows", [0, 20_000])
def test_a_file_may_mix_signals_with_updates_and_trades_and_bring_the_first_late(
    quiet_rows, tmp_path
):
    book = {"symbol": "A", "bids": [[1, 1]], "asks": [[1.01, 1]]}
    messages = [book | {"type": "snapshot"}, *[book | {"type": "update"}] * quiet_rows]
    messages += [
        {"symbol": "A", "type": "signal", "name": "x_price", "value": 3.5},
        {"symbol": "A", "type": "trade", "price": 1, "size": 2},
        {"symbol": "A", "type": "signal", "name": "y", "value": -1},
        book | {"type": "update"},
    ]
    lines = [
        json.dumps(each | {"ts": START + place}).encode() for place, each in enumerate(messages)
    ]
    (tmp_path / "A.jsonl").write_bytes(b"\n".join(lines))
    from_file = concat(list(read([tmp_path / "A.jsonl"])))
    assert encode_json(from_file) == encode_json(Decoder().decode(lines).books)
    assert from_file.signal[-4:].tolist() == [b"x_price", b"", b"y", b""]
