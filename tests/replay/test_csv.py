"""CSV files as people and spreadsheets save them."""

import pytest

from replay.errors import DataError
from tests.replay.recordings import assert_same, columns, market, read_all, sides, write_csv

BOOKS = market()


def padded(line):
    return ", ".join(line.split(","))


SAVED = {
    "BOM and CRLF": lambda lines: "\ufeff" + "\r\n".join(lines) + "\r\n",
    "CR": "\r".join,
    "tabs": lambda lines: "\n".join(lines).replace(",", "\t"),
    "spaces": lambda lines: "\n".join(lines).replace(",", " "),
    "decimal comma": lambda lines: "\n".join(lines).replace(",", ";").replace(".", ","),
    "thousands": lambda lines: (
        "\n".join(lines).replace(",", ";").replace(".", ",").replace(";1000,0", ";1.000,0")
    ),
    "spaces between thousands": lambda lines: (
        "\n".join(lines).replace(",", ";").replace(".", ",").replace(";1000,0", ";1\u00a0000,0")
    ),
    "upper case": lambda lines: "\n".join([lines[0].upper(), *lines[1:]]),
    "title": lambda lines: "\n".join(["Order book, AAPL", "Exported today" + "," * 41, "", *lines]),
    "sep line": lambda lines: "\n".join(["sep=,", *lines]),
    "blank rows": lambda lines: "\n".join(
        [*lines[:4], "", "," * 41, "  ", *lines[4:], "," * 41, ""]
    ),
    "header again": lambda lines: "\n".join([*lines[:9], lines[0], *lines[9:]]),
    "header again, with empty columns": lambda lines: (
        ",,\n".join([*lines[:9], lines[0], *lines[9:]]) + ",,\n"
    ),
    "padded cells": lambda lines: "\n".join([*map(padded, lines[:9]), " " + lines[9], *lines[10:]]),
    "quoted": lambda lines: "\n".join('"' + line.replace(",", '","') + '"' for line in lines),
    "R's index": lambda lines: "\n".join(
        [lines[0], *(f"{i},{line}" for i, line in enumerate(lines[1:]))]
    ),
    "separator at the end": lambda lines: ",\n".join(lines) + ",\n",
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_equals_the_clean_one(tmp_path, save):
    path = write_csv(tmp_path / "books.csv", columns(BOOKS))
    path.write_bytes(save(path.read_text().splitlines()).encode())
    books = read_all(path)
    assert_same(books, BOOKS)
    assert books.symbols == ("AAPL",)


@pytest.mark.parametrize("kind", ["lists", "trading days"])
def test_files_joined_end_to_end_where_some_columns_are_read_as_text(tmp_path, kind):
    asks, bids = sides(BOOKS)
    table = {"symbol": ["AAPL"] * 30, "ts": BOOKS.ts_ns.tolist(), "bids": bids, "asks": asks}
    if kind == "trading days":
        times = [moment[11:] for moment in BOOKS.ts_ns.astype("M8[ns]").astype(str)]
        table = columns(BOOKS) | {"TradingDay": ["20240102"] * 30, "UpdateTime": times}
        del table["timestamp"]
    path = write_csv(tmp_path / "books.csv", table)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:9], "\ufeff".encode(), lines[0], *lines[9:]]))
    assert_same(read_all(path), BOOKS)


def test_the_encoding_holds_for_a_txt_file_in_a_folder_but_not_for_its_readme(tmp_path):
    path = write_csv(tmp_path / "AAPL.txt", columns(BOOKS), delimiter="\t")
    path.write_bytes(path.read_text().encode("utf-16"))
    (tmp_path / "README.txt").write_text("Saved by a spreadsheet as Unicode text.\n")
    assert_same(read_all(tmp_path, encoding="utf-16"), BOOKS)


def test_bytes_that_are_not_utf8_in_a_cut_last_line(tmp_path):
    path = write_csv(tmp_path / "books.csv", columns(market(events=1500)))
    path.write_bytes(path.read_bytes() + b"AAPL,\xff")
    with pytest.raises(DataError, match="line 1502: it has 2 fields"):
        read_all(path)


def test_a_comma_that_may_mark_decimals_or_thousands(tmp_path):
    table = {
        "ts": [1710421200],
        "ask": ["1,002"],
        "ask_size": [5],
        "bid": ["1,001"],
        "bid_size": [5],
    }
    path = write_csv(tmp_path / "books.csv", table)
    with pytest.raises(DataError, match="--decimal"):
        read_all(path)
    assert [read_all(path, decimal=mark).levels[0, 0] for mark in ",."] == [1.002, 1002]


@pytest.mark.slow
@pytest.mark.parametrize("row", [3, 2500])
@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("bid_px_2", "#DIV/0!", "`bid_px_2` is '#DIV/0!', not a number"),
        ("symbol", "", "`symbol` is empty"),
        ("timestamp", "", "`timestamp` is"),
        ("timestamp", "noon", "`timestamp` is 'noon', not a time"),
        ("timestamp", "09:30:00", "`timestamp` has no date"),
    ],
)
def test_a_bad_cell_is_reported_with_its_line(tmp_path, monkeypatch, row, column, value, cause):
    monkeypatch.setattr("replay.files.inputs._BLOCK_BYTES", range(100_000, 100_001))
    books = market(events=2600)
    table = columns(books) | {"timestamp": books.ts_ns.astype("M8[ns]").astype(str).tolist()}
    table[column][row] = value
    path = write_csv(tmp_path / "books.csv", table)
    path.write_text("A title\n" + path.read_text().replace("\n", "\n\n", 2))
    with pytest.raises(DataError, match=f"books.csv, line {row + 5}: {cause}"):
        read_all(path)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_another_encoding_is_never_guessed_and_its_setting_reads_it(tmp_path, encoding):
    path = write_csv(tmp_path / "books.csv", columns(BOOKS) | {"symbol": ["螺纹"] * 30})
    path.write_bytes(path.read_text("utf-8").encode(encoding))
    with pytest.raises(DataError, match="--encoding"):
        read_all(path)
    assert read_all(path, encoding=encoding).symbols == ("螺纹",)
