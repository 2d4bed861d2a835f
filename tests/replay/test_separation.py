"""Different books never share a name, and one book is never split."""

from dataclasses import replace

import numpy as np
import pytest

from replay.errors import DataError
from tests.replay.recordings import (
    assert_same,
    level_columns,
    market,
    names,
    read_all,
    summarised,
    table_of,
    write_table,
)

pytestmark = pytest.mark.slow

ONE = market(("A",), 120)


def other(scale=1.0, seed=5, books=ONE):
    """Another book at the same times. With a scale of 1 it is another venue of the instrument."""
    levels = market(("A",), len(books), seed=seed).levels
    levels[:, 0::2] = (books.levels[:, 0::2] * scale).round(4)
    return replace(books, levels=levels, ts_ns=books.ts_ns + 10**6)


def table(books, **more):
    return {"time": (books.ts_ns // 10**6).tolist()} | more | level_columns(books)


def stacked(tables, order=None):
    columns = {name: [cell for each in tables for cell in each[name]] for name in tables[0]}
    order = range(len(columns["time"])) if order else np.argsort(columns["time"], kind="stable")
    return {name: [cells[row] for row in order] for name, cells in columns.items()}


def assert_apart(read, **wanted):
    symbols = np.array(names(read))
    assert set(symbols) == set(wanted)
    for symbol, books in wanted.items():
        assert_same(read[symbols == symbol], books, symbols=False)


@pytest.mark.parametrize("container", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("order", [None, "one after another"])
@pytest.mark.parametrize("scale", [1, 3], ids=["two venues", "two instruments"])
def test_a_column_under_any_heading_tells_books_apart(tmp_path, container, order, scale):
    two = other(scale)
    noise = {"colour": ["red", "red", "blue"] * 40, "lot": [100] * 120}
    parts = [table(ONE, foo=[17] * 120, **noise), table(two, foo=[4] * 120, **noise)]
    path = write_table(tmp_path / f"day.{container}", stacked(parts, order))
    assert_apart(read_all(path), **{"17": ONE, "4": two})


@pytest.mark.parametrize("container", ["csv", "parquet"])
def test_a_second_instrument_long_after_the_first_rows(tmp_path, container):
    one = market(("A",), 1500)
    two = other(2, books=one)
    parts = [table(one, foo=["x"] * 1500), table(two, foo=["y"] * 1500)]
    path = write_table(tmp_path / f"day.{container}", stacked(parts, "one after another"))
    assert_apart(read_all(path), x=one, y=two)


def test_two_outcomes_of_one_market(tmp_path):
    two = other(1.001)
    parts = [
        table(books, market=["rain"] * 120, outcome=[outcome] * 120)
        for outcome, books in (("Yes", ONE), ("No", two))
    ]
    path = write_table(tmp_path / "day.csv", stacked(parts))
    assert_apart(read_all(path), **{"rain:Yes": ONE, "rain:No": two})
    assert_apart(read_all(path, symbol="Yes"), **{"rain:Yes": ONE})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("every", [1, 10, 100])
def test_columns_that_follow_from_one_book_split_nothing(tmp_path, seed, every):
    books = market(("A",), 200 * every, seed=seed)[::every]
    books.levels = books.levels.copy()
    asks, ask_sizes, bids, bid_sizes = books.levels[:, :4].T
    derived = {
        "a1": ((asks - bids) * 100).round().astype(int).tolist(),
        "b2": (bid_sizes > ask_sizes).tolist(),
        "c3": np.sign(np.diff(asks, prepend=asks[0])).astype(int).tolist(),
        "d4": (asks * 100).round().astype(int).tolist(),
        "e5": (np.arange(200) % 3).tolist(),
        "f6": (np.arange(200) // 50).tolist(),
    }
    columns = {f"x_{name[::-1]}q": values for name, values in derived.items()}
    assert_apart(read_all(write_table(tmp_path / "A.parquet", table(books, **columns))), A=books)


def test_jumps_alone_split_nothing_and_give_a_refusal_that_can_be_overridden(tmp_path):
    path = write_table(tmp_path / "day.csv", stacked([table(ONE), table(other(3))]))
    with pytest.raises(DataError, match=r"over 5% from the book before.*--no-check-market"):
        summarised(path)
    assert names(summarised(path, check_market=False)[0]) == ["day"] * 240


@pytest.mark.parametrize(
    ("paths", "symbols"),
    [
        (["stock_id=0/part-0.csv", "stock_id=1/part-0.csv"], ["0", "1"]),
        (["foo=p/date=2024-01-02/books.csv", "foo=q/date=2024-01-02/books.csv"], ["p", "q"]),
        (["foo=p/BTC.csv", "foo=q/BTC.csv"], ["p:BTC", "q:BTC"]),
        (["AAPL/books.csv", "MSFT/books.csv"], ["AAPL", "MSFT"]),
        (["exchange=x/BTC.csv", "exchange=y/BTC.csv"], ["x:BTC", "y:BTC"]),
        (["okx/BTC.csv", "bybit/BTC.csv"], ["okx:BTC", "bybit:BTC"]),
        (["BTC-20240329.csv", "BTC-20240628.csv"], ["BTC-20240329", "BTC-20240628"]),
        (["207940.csv", "005930.csv"], ["207940", "005930"]),
    ],
)
def test_paths_tell_books_apart(tmp_path, paths, symbols):
    both = [ONE, other()]
    for path, books in zip(paths, both, strict=True):
        write_table(tmp_path / path, table(books))
    assert_apart(read_all(tmp_path), **dict(zip(symbols, both, strict=True)))


def test_parts_of_one_book_that_take_turns_stay_one_book(tmp_path):
    for part in range(2):
        write_table(tmp_path / f"worker={part}" / "A.csv", table(ONE[part::2]))
    assert_apart(read_all(tmp_path), A=ONE)


@pytest.mark.parametrize(
    "name",
    ["AAPL_2024-01-0{}.csv", "2024010{}-AAPL.csv", "AAPL.2024.01.0{}_09.csv", "AAPL_part{}.csv"],
)
def test_daily_files_are_one_symbol(tmp_path, name):
    for day in (1, 2):
        write_table(tmp_path / name.format(day), table(ONE[60 * day - 60 : 60 * day]))
    assert_apart(read_all(tmp_path), AAPL=ONE)


@pytest.mark.parametrize("container", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("row", [10, 1500])
def test_symbols_do_not_depend_on_the_row_in_which_a_second_venue_first_shows(
    tmp_path, container, row
):
    venues = ["x"] * row + ["y"] + ["x"] * (1999 - row)
    columns = table(market(("A",), 2000), symbol=["A"] * 2000, venue=venues)
    got = read_all(write_table(tmp_path / f"day.{container}", columns))
    assert names(got) == [f"{venue}:A" for venue in venues]


@pytest.mark.parametrize("container", ["csv", "parquet"])
@pytest.mark.parametrize("rows", [20, 1200])
@pytest.mark.parametrize(("heading", "scale"), [("foo", 2), ("issue_code", 1.1)])
def test_instruments_in_blocks_of_times_that_go_on(tmp_path, container, rows, heading, scale):
    whole = market(("A",), 2 * rows)
    one, two = whole[:rows], other(scale, books=whole[rows:])
    parts = [table(books, **{heading: [code] * rows}) for code, books in (("07", one), ("x", two))]
    path = write_table(tmp_path / f"day.{container}", stacked(parts))
    assert_apart(read_all(path), **{"07": one, "x": two})


@pytest.mark.parametrize(("heading", "days"), [("run", 30), ("session", 0)])
def test_a_price_may_leap_between_sessions_or_over_days(tmp_path, heading, days):
    later = other(2, books=ONE[60:])
    later.ts_ns += days * 86_400 * 10**9
    parts = [table(ONE[:60], **{heading: ["a"] * 60}), table(later, **{heading: ["b"] * 60})]
    rows, notes = summarised(write_table(tmp_path / "A.csv", stacked(parts)))
    assert set(names(rows)) == {"A"}
    assert notes[-1] == "the price jumps by over 5% at 1 book, in A"


@pytest.mark.parametrize(
    ("heading", "scale", "later_s"),
    [("market_type", 1, 0), ("market_type", 1, 60), ("foo", 1, 0), ("foo", 2, 60)],
)
def test_two_files_that_differ_in_a_column(tmp_path, heading, scale, later_s):
    two = other(scale)
    two.ts_ns += later_s * 10**9
    for name, kind, books in (("one", "spot", ONE), ("two", "swap", two)):
        columns = table(books, symbol=["A"] * 120, venue=["x"] * 120, **{heading: [kind] * 120})
        write_table(tmp_path / f"{name}.csv", columns)
    assert_apart(read_all(tmp_path), **{"A:spot": ONE, "A:swap": two})


def test_files_of_one_book_that_differ_in_a_column_stay_one_book(tmp_path):
    for host, books in (("a", ONE[:50]), ("b", ONE[30:90]), ("c", ONE[90:])):
        columns = table(books, symbol=["A"] * len(books), host=[host] * len(books))
        write_table(tmp_path / f"{host}.csv", columns)
    assert_apart(read_all(tmp_path), A=ONE)


@pytest.mark.parametrize("name", ["_latest.csv", "latest.csv", "A_latest.csv", "book_latest.csv"])
def test_the_latest_file_in_a_symbols_folder_is_of_that_symbol(tmp_path, name):
    write_table(tmp_path / "A" / "2024-01-02.csv", table(ONE[:90]))
    write_table(tmp_path / "A" / name, table(ONE[80:]))
    assert_apart(read_all(tmp_path), A=ONE)


@pytest.mark.parametrize("kept", ["ask_px_1 bid_px_1", "ask_px_1 ask_sz_1 bid_px_1 bid_sz_1"])
def test_a_side_file_of_quotes_is_passed_over(tmp_path, kept):
    deep = table(ONE, symbol=["A"] * 120)
    write_table(tmp_path / "depth_A.csv", deep)
    write_table(
        tmp_path / "prices_A.csv", {name: deep[name] for name in f"time symbol {kept}".split()}
    )
    notes = []
    assert_apart(read_all(tmp_path, notes=notes), A=ONE)
    assert sum(note.startswith(f"passed over {tmp_path}/prices_A.csv") for note in notes) == 1


def test_a_side_file_of_quotes_keeps_the_symbols_that_it_alone_has(tmp_path):
    write_table(tmp_path / "depth.csv", table(ONE, symbol=["A"] * 120))
    quotes = stacked([table(ONE, symbol=["A"] * 120), table(other(2), symbol=["B"] * 120)])
    write_table(tmp_path / "quotes.csv", dict(list(quotes.items())[:6]))
    assert set(names(read_all(tmp_path))) == {"A", "A:quotes", "B:quotes"}


def test_a_chain_of_thin_options_whose_books_mostly_have_one_side(tmp_path):
    rows = []
    for step in range(20):
        for strike in range(10):
            ask = (None, None) if strike < 3 else (2 + strike, 5)
            bid = (None, None) if strike > 4 - step // 15 else (1 + strike, 1 + step)
            rows.append((1_710_421_200 + step, f"C{strike}", *bid, *ask))
    path = write_table(
        tmp_path / "chain.csv", table_of(rows, "ts symbol bid bid_size ask ask_size")
    )
    books, notes = summarised(path)
    assert len(books) == 200
    assert "one-sided 82.5% (165)" in notes[-1]


def test_two_files_of_one_busy_book_with_coarse_stamps_stay_one_book(tmp_path):
    books = market(("A",), 900)
    books.ts_ns = books.ts_ns[0] + np.arange(900) // 100 * 10**9
    books.levels[:, 1::2] += (np.arange(900) // 7 % 50)[:, None]
    write_table(tmp_path / "one" / "A.parquet", table(books[:700]))
    write_table(tmp_path / "two" / "A.parquet", table(books[150:]))
    assert_apart(read_all(tmp_path), A=books)


@pytest.mark.parametrize(
    ("heading", "values", "ticks_apart", "ms_apart"),
    [("item_id", (7, 8), 2, 1), ("foo", ("x", "y"), 0, 0), ("source", (1, 2), 0, 1)],
)
def test_slow_quotes_of_two_books_at_much_the_same_price(
    tmp_path, heading, values, ticks_apart, ms_apart
):
    sizes = iter(np.random.default_rng(0).integers(1, 999, 240).tolist())
    rows = [
        (
            1_710_421_200_000 + 1000 * step + ms_apart * book,
            value,
            bid,
            next(sizes),
            bid + 1,
            next(sizes),
        )
        for step in range(60)
        for book, value in enumerate(values)
        for bid in [1000 + step // 9 + ticks_apart * book]
    ]
    path = write_table(
        tmp_path / "A.csv", table_of(rows, f"ts {heading} bid bid_size ask ask_size")
    )
    assert names(read_all(path)) == list(map(str, values)) * 60


@pytest.mark.parametrize("folders", [("x", "y"), ("feed1", "feed2")])
def test_a_second_venue_whose_file_starts_later(tmp_path, folders):
    one = market(("A",), 1300)
    two = other(books=one)[1100:]
    for folder, books in zip(folders, (one, two), strict=True):
        write_table(tmp_path / folder / "A.parquet", table(books))
    assert_apart(read_all(tmp_path), **{f"{folders[0]}:A": one, f"{folders[1]}:A": two})


def test_folders_tell_apart_two_books_of_one_venue(tmp_path):
    for folder, books in (("spot", ONE), ("swap", other())):
        write_table(tmp_path / folder / "A.csv", table(books, exchange=["x"] * 120))
    assert_apart(read_all(tmp_path), **{"A:spot": ONE, "A:swap": other()})


def test_a_venue_that_is_spelt_in_two_ways_is_one_venue(tmp_path):
    path = write_table(tmp_path / "A.csv", table(ONE, exchange=["Okx", "OKX", "okx."] * 40))
    assert_apart(read_all(path), A=ONE)


def test_a_days_file_is_not_passed_over_for_having_fewer_levels_than_the_next(tmp_path):
    write_table(tmp_path / "A_2024-01-02.csv", dict(list(table(ONE[:70]).items())[:21]))
    write_table(tmp_path / "A_2024-01-03.csv", table(ONE[60:]))
    assert set(read_all(tmp_path).ts_ns) == set(ONE.ts_ns)


def test_a_kind_of_instrument_that_the_symbols_already_tell_apart_changes_no_name(tmp_path):
    two = other(3)
    parts = [
        table(books, symbol=[symbol] * 120, instrument_type=[kind] * 120)
        for symbol, kind, books in (("A", "future", ONE), ("B", "option", two))
    ]
    assert_apart(read_all(write_table(tmp_path / "day.csv", stacked(parts))), A=ONE, B=two)


def test_a_symbol_that_comes_late_to_a_second_venues_folder_has_its_venue_in_both(tmp_path):
    late = ["B", "C"] * 750 + ["A"] * 500
    write_table(tmp_path / "venue=x" / "day.csv", table(market(("A",), 2000), symbol=late))
    write_table(tmp_path / "venue=y" / "day.csv", table(other(), symbol=["A"] * 120))
    assert set(names(read_all(tmp_path))) == {"x:A", "x:B", "x:C", "y:A"}
