"""Users' own tables, read with no settings wherever that needs no guess."""

import json
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from replay.errors import DataError
from replay.files.inputs import read
from tests.replay.recordings import (
    assert_same,
    best_ten,
    columns,
    level_columns,
    market,
    names,
    read_all,
    sides,
    table_of,
    write_csv,
)

BOOKS = market(start_ns=1_710_421_200 * 10**9)  # 2024-03-14 13:00 UTC
LEVELS = level_columns(BOOKS)
TIME = {"timestamp": BOOKS.ts_ns.tolist()}
MOMENTS = [datetime(1970, 1, 1) + timedelta(microseconds=ns // 1000) for ns in BOOKS.ts_ns.tolist()]
ASKS, BIDS = sides(BOOKS)


@pytest.fixture
def as_csv(tmp_path):
    return lambda table, **options: read_all(write_csv(tmp_path / "AAPL.csv", table), **options)


@pytest.fixture
def as_parquet(tmp_path):
    def saved(table, **options):
        pq.write_table(pa.table(table), tmp_path / "AAPL.parquet")
        return read_all(tmp_path / "AAPL.parquet", **options)

    return saved


def written(form):
    return [moment.strftime(form) for moment in MOMENTS]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    "patterns",
    [
        "ask_price_{},ask_qty_{},bid_price_{},bid_qty_{}",
        "AskPrice{},AskSize{},BidPrice{},BidSize{}",
        "asks[{}].price,asks[{}].amount,bids[{}].price,bids[{}].amount",
        "asks[{}][0],asks[{}][1],bids[{}][0],bids[{}][1]",
        "ask{},ask{}_volume,bid{},bid{}_volume",
        "ask{},asize{},bid{},bsize{}",
        "ap{},av{},bp{},bv{}",
        "OfferPrice{},OfferOrderQty{},BidPrice{},BidOrderQty{}",
        "SaleOrderPrice{},SaleOrderVolume{},BuyOrderPrice{},BuyOrderVolume{}",
        "sp{},sv{},bp{},bv{}",
        "a{}_p,a{}_v,b{}_p,b{}_v",
        "L{}-AskPrice,L{}-AskSize,L{}-BidPrice,L{}-BidSize",
        "PRICE_ASK_{},VOLUME_ASK_{},PRICE_BID_{},VOLUME_BID_{}",
        "Sell Price {} (USD),Sell Quantity {},Buy Price {} (USD),Buy Quantity {}",
        "offer_level_{}_px,offer_level_{}_sz,bid_level_{}_px,bid_level_{}_sz",
        "book.asks.{}.price,book.asks.{}.size,book.bids.{}.price,book.bids.{}.size",
    ],
)
def test_spellings_of_levels_in_any_order(as_csv, patterns, first):
    assert_same(
        as_csv({**dict(sorted(level_columns(BOOKS, patterns, first).items())), **TIME}), BOOKS
    )


def test_derived_columns_are_not_taken_for_levels_and_the_choice_is_said(as_csv):
    others = [
        "",
        "mid",
        "spread",
        "best_bid",
        "best_ask",
        "bid_ct_1",
        "bid_orders_1",
        "bid_order_qty_1",
        "bid_amount_1",
        "cum_bid_sz_1",
        "buys",
        "sells",
    ]
    notes = []
    assert_same(as_csv({name: [7] * 30 for name in others} | LEVELS | TIME, notes=notes), BOOKS)
    assert "`timestamp`" in notes[0] and "`bid_sz_1`" in notes[0]


def test_a_best_level_without_a_number(as_csv):
    best = level_columns(BOOKS, "ask_px,ask_sz,bid_px,bid_sz", depth=1)
    assert_same(as_csv(TIME | best | dict(list(LEVELS.items())[4:])), BOOKS)


def test_fewer_levels_padding_and_holes_become_absent_levels(as_csv):
    table = level_columns(BOOKS, depth=3)
    table["ask_sz_2"][0] = 0
    table["bid_px_3"][1] = table["bid_sz_3"][1] = ""
    levels = as_csv(TIME | table).levels
    np.testing.assert_array_equal(
        levels[0], best_ten(dict([ASKS[0][0], ASKS[0][2]]), dict(BIDS[0][:3]))
    )
    np.testing.assert_array_equal(levels[1], best_ten(dict(ASKS[1][:3]), dict(BIDS[1][:2])))


@pytest.mark.parametrize("header", [True, False])
def test_columns_without_names_are_told_by_their_values(tmp_path, header):
    rows = [
        [i, ns // 10**6, moment, *np.ravel(bids), *np.ravel(asks)]
        for i, (ns, moment, bids, asks) in enumerate(
            zip(TIME["timestamp"], MOMENTS, BIDS, ASKS, strict=True)
        )
    ]
    lines = [["", *range(42)]] * header + rows
    (tmp_path / "AAPL.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    assert_same(read_all(tmp_path / "AAPL.csv"), BOOKS)


def test_distances_from_the_mid_and_notionals(as_csv):
    mid, derived = BOOKS.levels[:, [0, 2]].mean(axis=1), market()
    derived.levels[:, 0::2] = BOOKS.levels[:, 0::2] / mid[:, None] - 1
    derived.levels[:, 1::2] = BOOKS.levels[:, 0::2] * BOOKS.levels[:, 1::2]
    table = level_columns(
        derived, "asks_distance_{},asks_notional_{},bids_distance_{},bids_notional_{}", 0
    )
    books = as_csv(
        {"system_time": MOMENTS, "midpoint": mid.tolist(), "buys": [1] * 30, "sells": [2] * 30}
        | table
    )
    np.testing.assert_allclose(books.levels, BOOKS.levels, rtol=1e-12)


@pytest.mark.parametrize(
    "table",
    [
        {"time": (BOOKS.ts_ns // 1000).tolist()},
        {"time": (BOOKS.ts_ns / 1e9).round(3).tolist()},
        {"time": [f"{ns // 10**6}.0" for ns in TIME["timestamp"]]},
        {"time": [f"{ns // 10**6:,}" for ns in TIME["timestamp"]]},
        {"": MOMENTS},
        {
            "time": [
                moment.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=-5.5)))
                for moment in MOMENTS
            ]
        },
        {"time": written("%Y-%m-%dT%H:%M:%S.%fZ")},
        {"time": written("%Y-%m-%d %H:%M:%S,%f UTC")},
        {"time": written("%Y.%m.%dD%H:%M:%S.%f000")},
        {"time": written("%Y%m%d-%H:%M:%S.%f")},
        {"time": [text[:-3] for text in written("%Y%m%d%H%M%S%f")]},
        {"time": written("%d.%m.%Y %H:%M:%S.%f")},
        {"time": written("%m/%d/%Y %I:%M:%S.%f %p")},
        {"time": written("%d-%b-%Y %H:%M:%S.%f")},
        {"Date": written("%d/%m/%Y"), "Time": written("%H:%M:%S.%f")},
        {"date": written("%Y.%m.%d"), "time": written("0D%H:%M:%S.%f")},
        {"date": written("%Y-%m-%d 00:00:00"), "time": written("0 days %H:%M:%S.%f")},
        {
            "TradingDay": written("%Y%m%d"),
            "UpdateTime": written("%H:%M:%S"),
            "UpdateMillisec": [moment.microsecond // 1000 for moment in MOMENTS],
        },
        {
            "received_time": (BOOKS.ts_ns + 5).tolist(),
            "expiry_date": written("%Y-12-31"),
            "origin_time": MOMENTS,
        },
        {
            "date": written("%Y-%m-%d"),
            "update_id": [1_700_000_000] * 30,
            "event_ts": TIME["timestamp"],
        },
    ],
    ids=lambda table: " ".join(str(column[1]) for column in table.values()),
)
def test_spellings_of_time(as_csv, table):
    assert_same(as_csv(table | LEVELS), BOOKS)


def test_decimal_seconds_keep_their_nanoseconds(as_csv):
    assert (
        as_csv({"time": ["1710421200.123456789"] * 30} | LEVELS).ts_ns == 1710421200123456789
    ).all()


@pytest.mark.parametrize(
    "table",
    [
        {"ts": pa.array(MOMENTS, pa.timestamp("ms"))},
        {"__index_level_0__": pa.array(BOOKS.ts_ns, pa.timestamp("ns", "Asia/Tokyo"))},
        {
            "date": [moment.date() for moment in MOMENTS],
            "time": [moment.time() for moment in MOMENTS],
        },
        {"ts": BOOKS.ts_ns.astype(np.uint64)},
        {"ts": [Decimal(ns) / 10**9 for ns in TIME["timestamp"]], "checksum": [b"\xff"] * 30},
        {"ts": BOOKS.ts_ns // 10**6 / 1e3},
    ],
    ids=range(6),
)
def test_types_of_time(as_parquet, table):
    assert_same(as_parquet(table | LEVELS), BOOKS)


def test_the_time_zone_places_only_times_that_have_none(as_csv):
    shifted = as_csv({"time": MOMENTS} | LEVELS, timezone="America/New_York")
    assert (shifted.ts_ns - BOOKS.ts_ns == 4 * 3600 * 10**9).all()
    assert_same(as_csv(TIME | LEVELS, timezone="America/New_York"), BOOKS)
    with pytest.raises(DataError, match="line 2: this time comes twice"):
        as_csv({"time": ["2024-11-03 01:30:00"] * 30} | LEVELS, timezone="America/New_York")


def test_times_of_day_take_their_date_from_the_file_name(tmp_path):
    path = write_csv(
        tmp_path / "AAPL" / "2024-03-14.csv", {"time": written("%H:%M:%S.%f")} | LEVELS
    )
    assert_same(read_all(path), BOOKS)


SECONDS = (BOOKS.ts_ns % (86_400 * 10**9) / 1e9).tolist()


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ({"time": written("%H:%M:%S.%f")} | LEVELS, {"date": "2024-03-14"}),
        ({"date": written("%Y%m%d"), "time": SECONDS} | LEVELS, {"time_unit": "s"}),
        (
            {"time": [45365 + second / 86_400 for second in SECONDS]} | LEVELS,
            {"time_unit": "excel"},
        ),
        (
            {"date": written("%Y%m%d"), "time": written("%H%M%S%f")} | LEVELS,
            {"time_format": "%H%M%S%f"},
        ),
        ({"time": written("%j/%Y %H:%M:%S.%f")} | LEVELS, {"time_format": "%j/%Y %H:%M:%S.%f"}),
        ({"row_id": TIME["timestamp"]} | LEVELS, {"time_column": "ROW_ID"}),
        (
            TIME | level_columns(BOOKS, "bk{},bm{},gk{},gm{}", depth=10) | {"bid": SECONDS},
            {"level_columns": "bk*,bm*,gk*,gm*"},
        ),
        (
            TIME | LEVELS | {"bid_qty_1": SECONDS},
            {"level_columns": "ask_px_*,ask_sz_*,bid_px_*,bid_sz_*"},
        ),
    ],
    ids=range(8),
)
def test_what_is_ambiguous_names_the_setting_that_resolves_it(as_csv, table, options):
    with pytest.raises(DataError, match="--" + next(iter(options)).replace("_", "-")):
        as_csv(table)
    assert_same(as_csv(table, **options), BOOKS)


def test_the_order_of_day_and_month_is_not_guessed(as_csv):
    table = {"time": ["01/02/2024 09:30"] * 30} | LEVELS
    with pytest.raises(DataError, match=r"line 2: '01/02/2024' may have .*--time-format"):
        as_csv(table)
    assert as_csv(table, time_format="%d/%m/%Y").ts_ns[0].astype("M8[ns]") == np.datetime64(
        "2024-02-01T09:30"
    )


@pytest.mark.parametrize(
    "kind", [pa.decimal128(18, 8), pa.decimal128(38, 20), pa.string()], ids=str
)
def test_types_of_levels(as_parquet, kind):
    table = {name: pa.array(map(str, values)).cast(kind) for name, values in LEVELS.items()}
    table["ask_sz_1"] = pa.array(LEVELS["ask_sz_1"]).cast(pa.uint32())
    assert_same(as_parquet(TIME | table), BOOKS)


@pytest.mark.parametrize(
    "spell",
    [
        lambda side: side,
        lambda side: [[str(price), str(size), "0", "4"] for price, size in side[::-1]],
        lambda side: [{"orders": 1, "qty": size, "px": price} for price, size in side],
        lambda side: {"price": [price for price, _ in side], "size": [size for _, size in side]},
        json.dumps,
        lambda side: str([(str(price), str(size)) for price, size in side]),
        lambda side: str([(Decimal(str(price)), np.float64(size)) for price, size in side]),
        lambda side: json.dumps([{"price": price, "amount": size} for price, size in side]),
        lambda side: str(dict(side)),
        lambda side: str(np.array(side)),
        lambda side: "[" + "\n ".join(map(repr, np.array(side))) + "]",
    ],
    ids=range(11),
)
def test_levels_in_lists(as_parquet, as_csv, spell):
    table = TIME | {"bids": list(map(spell, BIDS)), "asks": list(map(spell, ASKS))}
    assert_same(as_parquet(table), BOOKS)
    if isinstance(table["bids"][0], str):
        assert_same(as_csv(table), BOOKS)


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="this pyarrow has no JSON type")
def test_levels_in_columns_of_arrows_json_type(as_parquet):
    def typed(cells):
        return pa.array(list(map(json.dumps, cells)), pa.json_())

    assert_same(as_parquet(TIME | {"bids": typed(BIDS), "asks": typed(ASKS)}), BOOKS)
    whole = typed({"bids": bids, "asks": asks} for bids, asks in zip(BIDS, ASKS, strict=True))
    assert_same(as_parquet(TIME | {"book": whole}), BOOKS)


def test_the_layout_is_printed_before_any_row_is_read(tmp_path):
    table = columns(BOOKS[::-1]) | {"exchange": ["x"] * 30, "note": ["a"] * 30}
    notes = []
    next(read([write_csv(tmp_path / "a.csv", table)], say=notes.append))
    assert notes == [
        f"{tmp_path}/a.csv: took the time from `timestamp`; the symbol from `symbol`; the venue "
        "from `exchange`; levels to a depth of 10, the first from `ask_px_1`, `ask_sz_1`, "
        "`bid_px_1`, `bid_sz_1` (ask price and size, bid price and size); sorted the rows by "
        "time; did not read `note`"
    ]


def test_levels_in_maps(as_parquet):
    kind = pa.map_(pa.float64(), pa.float64())
    table = {
        name: pa.array([list(map(tuple, side)) for side in rows], kind)
        for name, rows in (("a", ASKS), ("b", BIDS))
    }
    assert_same(as_parquet(TIME | table), BOOKS)


def test_prices_and_sizes_in_lists_of_their_own(as_parquet, as_csv):
    table = {
        name: BOOKS.levels[:, i::4]
        for i, name in enumerate(["ask_prices", "ask_sizes", "bid_prices", "bid_sizes"])
    }
    assert_same(as_parquet(TIME | {name: rows.tolist() for name, rows in table.items()}), BOOKS)
    assert_same(as_csv(TIME | {name: rows.tolist() for name, rows in table.items()}), BOOKS)
    assert_same(as_csv(TIME | {name: list(map(str, rows)) for name, rows in table.items()}), BOOKS)


def test_lists_of_changed_levels_are_not_taken_for_books(as_parquet):
    table = TIME | {"type": ["snapshot"] + ["delta"] * 29, "bids": BIDS, "asks": ASKS}
    with pytest.raises(DataError, match="`type` says that its rows hold changed levels"):
        as_parquet(table)
    assert_same(as_parquet(table, layout="snapshots"), BOOKS)


@pytest.mark.parametrize(
    "table",
    [columns(BOOKS), {"time": written("%F %T.%f"), "bids": BIDS, "asks": ASKS}],
    ids=range(2),
)
def test_a_table_as_json_lines(tmp_path, table):
    (tmp_path / "AAPL.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in pa.table(table).to_pylist())
    )
    assert_same(read_all(tmp_path / "AAPL.jsonl"), BOOKS)


def test_feather(tmp_path):
    pyarrow.feather.write_feather(pa.table(columns(BOOKS)), tmp_path / "books.feather")
    assert_same(read_all(tmp_path / "books.feather"), BOOKS)


def test_a_row_for_each_level_even_of_books_at_the_same_time(as_csv):
    books = market()
    books.ts_ns[1] = books.ts_ns[0]
    both = [
        (ns, level, *row)
        for ns, book in zip(books.ts_ns, books.levels, strict=True)
        for level, row in enumerate(book.reshape(10, 4))
    ]
    assert_same(as_csv(table_of(both, "ts level ask_price ask_size bid_price bid_size")), books)
    apart = [
        row
        for ns, level, *pair in both
        for row in ((ns, level, "Sell", *pair[:2]), (ns, level, "Buy", *pair[2:]))
    ]
    assert_same(as_csv(table_of(apart, "ts level side price qty")), books)


def test_rows_of_side_price_and_size_need_their_layout(as_csv):
    rows = [(1710421200, "bid", 9, 1), (1710421200, "ask", 10, 1), (1710421201, "ask", 11, 2)]
    table = table_of(rows, "ts side price size")
    with pytest.raises(DataError, match="--layout"):
        as_csv(table)
    np.testing.assert_array_equal(
        as_csv(table, layout="updates").levels[1], best_ten({10: 1, 11: 2}, {9: 1})
    )
    np.testing.assert_array_equal(
        as_csv(table, layout="snapshots").levels[1], best_ten({11: 2}, {})
    )


@pytest.mark.slow
def test_tardis_changes_equal_a_book_kept_in_dicts(as_csv, monkeypatch):
    monkeypatch.setattr("replay.files.inputs._BLOCK_BYTES", range(3000, 3001))
    random, rows, wanted, kept = np.random.default_rng(0), [], [], {}
    for message in range(600):
        symbol = "AB"[random.integers(2)]
        snapshot = message % 97 in (5, 6, 7)
        us = 1_585_699_200_000_000 + message
        if snapshot:
            kept[symbol] = {"ask": {}, "bid": {}}
        for _ in range(30 if snapshot else random.integers(1, 5)):
            side = ("ask", "bid")[random.integers(2)]
            price, size = (
                int(random.integers(20)) + (100 if side == "ask" else 80),
                int(random.integers(3)),
            )
            rows.append(("deribit", symbol, us, us + 9, str(snapshot).lower(), side, price, size))
            if symbol in kept:
                kept[symbol][side][price] = size
        if symbol in kept:
            wanted.append((symbol, us * 1000, best_ten(kept[symbol]["ask"], kept[symbol]["bid"])))
    books = as_csv(
        table_of(rows, "exchange symbol timestamp local_timestamp is_snapshot side price amount")
    )
    assert list(zip(names(books), books.ts_ns.tolist(), strict=True)) == [row[:2] for row in wanted]
    np.testing.assert_array_equal(books.levels, [row[2] for row in wanted])


def test_one_symbol_on_two_exchanges_is_two_books(tmp_path):
    for venue in ("bats", "nyse"):
        write_csv(tmp_path / f"{venue}.csv", {"exchange": [venue] * 30} | columns(BOOKS))
    assert set(names(read_all(tmp_path))) == {"bats:AAPL", "nyse:AAPL"}
    assert set(names(read_all(tmp_path / "nyse.csv"))) == {"AAPL"}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (LEVELS | {"time": ["1.71042E+12"] * 30}, "a spreadsheet has rounded the times"),
        (LEVELS | {"time": ["30:01.9"] * 30}, "line 2: `time` .*'30:01.9'"),
        (LEVELS | {"date": written("%Y-%m-%d")}, "no column has the time of day"),
        (LEVELS, "no column holds the time"),
        (
            TIME | {name: values for name, values in LEVELS.items() if name != "ask_sz_4"},
            "the ask size of level 4",
        ),
        (TIME | {"bids": ["[[1, 2]"] * 30, "asks": ASKS}, "line 2: `bids` is .*not a list"),
        (
            TIME | {"open": SECONDS, "close": SECONDS},
            "found no bids and asks among `timestamp`, `open`",
        ),
    ],
    ids=range(7),
)
def test_a_table_that_cannot_be_read_names_the_cause(as_csv, table, cause):
    with pytest.raises(DataError, match=cause):
        as_csv(table)


def test_the_exchanges_time_wins_over_a_local_one_unless_it_is_missing(as_csv):
    local = {"timestamp": (BOOKS.ts_ns + 5000).tolist()}
    assert_same(as_csv(local | {"exchange_timestamp": TIME["timestamp"]} | LEVELS), BOOKS)
    assert_same(
        as_csv(TIME | {"exchange_timestamp": ["", *local["timestamp"][1:]]} | LEVELS), BOOKS
    )


@pytest.mark.parametrize(
    ("days", "wanted"),
    [
        ([20240311] * 3, ["08T21", "09T01", "11T09"]),  # a Monday's night is Friday's
        ([20240308, 20240309, 20240311], ["08T21", "09T01", "11T09"]),
    ],
)
def test_a_night_session_under_the_next_trading_day(as_csv, days, wanted):
    clock = {"TradingDay": days, "UpdateTime": ["21:00:00", "01:00:00", "09:00:00"]}
    books = as_csv(clock | level_columns(BOOKS[:3]))
    assert [str(hour)[8:] for hour in books.ts_ns.astype("M8[ns]").astype("M8[h]")] == wanted


@pytest.mark.parametrize("orient", ["records", "columns", "split", "wrapped"])
def test_a_json_document_as_pandas_and_web_services_write_it(tmp_path, orient):
    table = columns(BOOKS)
    records = pa.table(table).to_pylist()
    document = {
        "records": records,
        "columns": {name: dict(enumerate(values)) for name, values in table.items()},
        "split": {"columns": list(table), "data": [list(row.values()) for row in records]},
        "wrapped": {"status": "ok", "data": records},
    }[orient]
    (tmp_path / "books.json").write_text(json.dumps(document))
    assert_same(read_all(tmp_path / "books.json"), BOOKS)


def test_a_json_field_that_matters_and_comes_late_is_not_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("replay.files.containers.json_rows.SAMPLE_BYTES", 100)
    row = {"ts": 1710421200, "bid_1": 9, "bid_size_1": 1, "ask_1": 10, "ask_size_1": 1}
    rows = [row] * 80 + [row | {"bid_2": 8}]
    (tmp_path / "A.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(DataError, match="line 81: `bid_2` first appears here"):
        read_all(tmp_path / "A.jsonl")
