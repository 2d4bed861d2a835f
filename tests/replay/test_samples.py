"""Real files, each checked against a plain reading of its own."""

import csv
import gzip
import json
import lzma
import shutil
import struct
import zipfile
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replay.errors import DataError
from replay.market.book_table import PUBLISHED, from_arrow, to_arrow
from replay.market.books import BUY, COLUMNS, SELL
from replay.market.trade_table import trades_from_arrow
from tests.replay.recordings import assert_same, best_ten, names, read_all, read_books
from tests.shared_data import data

pytestmark = pytest.mark.slow


def rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", ["data.zip", "books.parquet"])
def test_fi2010_equals_the_recovered_books(name):
    assert to_arrow(read_books(data("fi2010") / name)).equals(
        pq.read_table(data("fi2010/books.parquet"))
    )


def test_fi2010_zscore_has_the_values_of_the_file_and_the_times_and_labels_of_the_books():
    path = data("fi2010/zscore/Test_Dst_NoAuction_ZScore_CF_2.txt.xz")
    books = read_books(path)
    day = pq.read_table(data("fi2010/books.parquet")).slice(39_512 + 38_397, 28_535)
    kept = ["symbol", "ts", *PUBLISHED]
    assert not books.priced
    assert to_arrow(books).select(kept).equals(day.select(kept))
    with lzma.open(path, "rt") as file:
        values = np.loadtxt(file, max_rows=len(COLUMNS)).T
    np.testing.assert_array_equal(books.levels[np.argsort(books.symbol_id, kind="stable")], values)


@pytest.mark.parametrize("name", ["cm_btcusd_perp", "spot_btcusdt"])
def test_binance_table(name):
    path = data(f"binance/books/{name}.csv.gz")
    books, table = read_books(path), rows(path)[1:]
    assert books.symbols == (name,)
    assert books.ts_ns.tolist() == [int(row[0]) * 10**6 for row in table]
    assert books.levels.tolist() == [list(map(float, row[2:42])) for row in table]


@pytest.mark.parametrize(
    ("capture", "table"), [("ethusdt", "spot_ethusdt"), ("ethusd_perp", "cm_ethusd_perp")]
)
def test_the_builder_turns_binance_captures_into_their_tables(capture, table):
    built = read_books(*data("binance/raw").glob(f"{capture}_2*"))
    assert built.symbols == (capture.upper(),)
    assert not built.after_loss[1:].any()  # updates came before the first snapshot
    assert_same(built, read_books(data(f"binance/books/{table}.csv.gz")), symbols=False)


def test_a_binance_capture_stops_at_a_gap_and_needs_a_snapshot(tmp_path):
    lines = gzip.decompress(data("binance/raw/ethusdt_20240808.gz").read_bytes()).splitlines(
        keepends=True
    )[:2000]
    updates = [number for number, line in enumerate(lines) if b"depthUpdate" in line]
    (tmp_path / "gap").write_bytes(b"".join(lines[: updates[12]] + lines[updates[12] + 1 :]))
    (tmp_path / "late").write_bytes(b"".join(lines[100:]))
    notes = []
    assert (
        len(read_books(tmp_path / "gap", notes=notes)) == 10
    )  # the snapshot already holds the first two
    assert any("ETHUSDT lacks updates" in note for note in notes)
    with pytest.raises(DataError, match="no snapshot to follow"):
        read_books(tmp_path / "late")


def test_tardis_snapshots():
    path = data("tardis/binance-futures_book_snapshot_25_BTCUSDT.csv")
    books, table = read_books(path), rows(path)[1:]
    assert books.symbols == ("BTCUSDT",)
    assert books.ts_ns.tolist() == [int(row[2]) * 1000 for row in table]
    assert books.levels.tolist() == [list(map(float, row[4:44])) for row in table]


def test_tardis_incremental():
    path = data("tardis/deribit_incremental_book_L2_BTC-PERPETUAL.csv")
    books, table = read_books(path), rows(path)[1:]
    asks, bids = (
        {float(row[6]): float(row[7]) for row in table if row[5] == side} for side in ("ask", "bid")
    )
    assert (names(books), books.ts_ns.tolist()) == (["BTC-PERPETUAL"], [1585699200245000000])
    np.testing.assert_array_equal(books.levels[0], best_ten(asks, bids))


@pytest.mark.parametrize("symbol", ["AAPL", "MSFT"])
def test_lobster(symbol):
    messages, orderbook = sorted(data("lobster").glob(f"{symbol}_*"))
    midnight = int(datetime(2012, 6, 21, 4, tzinfo=UTC).timestamp())
    books = read_books(orderbook)
    assert books.symbols == (symbol,)
    assert books.ts_ns.tolist() == [
        int((midnight + Decimal(row[0])) * 10**9) for row in rows(messages)
    ]
    assert books.levels.tolist() == [
        [float(Decimal(cell) / (1 if i % 2 else 10_000)) for i, cell in enumerate(row[:40])]
        for row in rows(orderbook)
    ]


def test_lobster_as_a_zip_with_its_readme(tmp_path):
    with zipfile.ZipFile(tmp_path / "day.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "LOBSTER_SampleFiles_ReadMe.txt",
            "Sample files\n\nTime, Type, Order ID\nand so on, and on\n",
        )
        for path in data("lobster").glob("AAPL_*"):
            archive.write(path, path.name)
    assert_same(read_books(tmp_path / "day.zip"), read_books(data("lobster"), symbol="AAPL"))


def test_lobster_files_of_unequal_length_and_a_file_alone(tmp_path):
    messages, orderbook = sorted(data("lobster").glob("AAPL_*"))
    shutil.copyfile(orderbook, tmp_path / orderbook.name)
    with pytest.raises(DataError, match="message file is not beside it"):
        read_books(tmp_path)
    (tmp_path / messages.name).write_text(
        "".join(messages.read_text().splitlines(keepends=True)[:500])
    )
    with pytest.raises(DataError, match=r"message_10\.csv, after row 500: it is cut off"):
        read_books(tmp_path)


DBN = {
    "GLBX.MDP3.test_data.mbp-10.dbn.zst": "ESH1",
    "IFEU.IMPACT.test_data.mbp-10.dbn.zst": "BRN FMJ0024!",
    "NDEX.IMPACT.test_data.mbp-10.dbn.zst": "TFM FMH0024!",
    "XNAS.ITCH.test_data.mbp-10.dbn.zst": "NVDA",
    "test_data.mbp-10.dbn": "ESH1",
    **{f"test_data.mbp-10.v{version}.dbn.zst": "ESH1" for version in (1, 2, 3)},
}


@pytest.mark.parametrize("name", DBN)
def test_dbn_equals_its_records_unpacked_by_hand(name):
    path = data("databento") / name
    raw = pa.input_stream(str(path)).read()
    times, levels = [], []
    for at in range(8 + int.from_bytes(raw[4:8], "little"), len(raw), 368):
        if not raw[at + 30] & 128:  # without F_LAST, the event is still under way
            continue
        times.append(struct.unpack_from("<Q", raw, at + 32)[0])
        pairs = [struct.unpack_from("<qqII", raw, at + 48 + 32 * level) for level in range(10)]
        levels.append(
            best_ten({p[1] / 1e9: p[3] for p in pairs}, {p[0] / 1e9: p[2] for p in pairs})
        )
    books = read_books(path)
    assert (books.symbols, books.ts_ns.tolist()) == ((DBN[name],), times)
    np.testing.assert_array_equal(books.levels, levels)


@pytest.mark.parametrize("pretty", [True, False])
@pytest.mark.parametrize("name", list(DBN)[:4])
@pytest.mark.parametrize("encoding", ["csv", "json"])
def test_a_databento_export_equals_its_dbn(tmp_path, name, pretty, encoding):
    import databento_dbn as dbn

    with (tmp_path / "export").open("wb") as file:
        export = dbn.Transcoder(
            file, dbn.Encoding(encoding), dbn.Compression.NONE, pretty_px=pretty, pretty_ts=pretty
        )
        export.write(pa.input_stream(str(data("databento") / name)).read())
        export.flush()
    assert_same(read_all(tmp_path / "export"), read_all(data("databento") / name))


@pytest.mark.parametrize("size", [100, 1000])
def test_cut_off_dbn(tmp_path, size):
    (tmp_path / "cut.dbn").write_bytes(data("databento/test_data.mbp-10.dbn").read_bytes()[:size])
    with pytest.raises(DataError, match=r"cut\.dbn.*cut off"):
        read_books(tmp_path / "cut.dbn")


def test_single_orders_give_the_books_and_trades_that_were_rebuilt_elsewhere():
    read = read_all(data("databento/ESH4.20231225.mbo.dbn.zst"))
    books = from_arrow(pq.read_table(data("markets/books/cme_ESH4.parquet")))
    trades = trades_from_arrow(pq.read_table(data("markets/trades/cme_ESH4.parquet")))
    before = read[read.ts_ns < books.ts_ns[0]]
    ask, _, bid = before.levels[~before.is_trade][-1, :3]
    assert bid >= ask  # the opening auction is yet to match
    session = read[len(before) :]
    assert_same(session[~session.is_trade], books, symbols=False)
    continuous = session[session.is_trade]
    np.testing.assert_array_equal(continuous.ts_ns, trades.ts_ns)
    np.testing.assert_array_equal(continuous.trade, trades.trade)


def test_lobster_executions_come_before_the_book_that_shows_them():
    messages, orderbook = sorted(data("lobster").glob("AAPL_*"))
    read = read_all(orderbook)
    executions = [(i, row) for i, row in enumerate(rows(messages)) if row[1] in ("4", "5")]
    assert read.trade[read.is_trade].tolist() == [
        [int(row[4]) / 10_000, int(row[3]), SELL if row[5] == "1" else BUY] for _, row in executions
    ]
    books_before = np.cumsum(~read.is_trade)[read.is_trade]
    assert books_before.tolist() == [i for i, _ in executions]


def test_a_binance_capture_gives_its_trades():
    path = data("binance/raw/ethusdt_20240808.gz")
    lines = gzip.decompress(path.read_bytes()).splitlines()
    wanted = [json.loads(line.split()[1])["data"] for line in lines if b"@trade" in line]
    read = read_all(path)
    assert read.trade[read.is_trade].tolist() == [
        [float(trade["p"]), float(trade["q"]), SELL if trade["m"] else BUY] for trade in wanted
    ]


def test_books_and_trades_of_one_name_in_two_folders():
    paths = [data(f"markets/{kind}/lobster_AMZN.parquet") for kind in ("trades", "books")]
    read = read_all(*paths)
    assert_same(read[~read.is_trade], from_arrow(pq.read_table(paths[1])))
    assert read.is_trade.sum() == pq.read_metadata(paths[0]).num_rows
    assert (np.diff(read.ts_ns) >= 0).all()
