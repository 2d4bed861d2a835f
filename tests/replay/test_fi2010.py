import zipfile

import numpy as np
import pytest

from replay.errors import DataError
from replay.files.formats import fi2010
from tests.replay.recordings import assert_same, read_all

EVENTS = np.arange(50).reshape(10, 5) + 35


@pytest.fixture(autouse=True)
def short_days(monkeypatch):
    monkeypatch.setattr(fi2010, "EVENTS", EVENTS)


def fold(days):
    """(149, events) in DecPre. The best ask's size tells day, stock and event."""
    events = []
    for stock in range(5):
        for day in days:
            for event in range(EVENTS[day, stock]):
                book = [
                    [1000 * (stock + 1) + 1 + level, 1, 1000 * (stock + 1) - level, 2]
                    for level in range(10)
                ]
                book[0][1] = 10_000 * day + 100 * stock + event + 1
                events.append(
                    [*(np.array(book) / [1e4, 1e5, 1e4, 1e5]).ravel(), *[0] * 104, 1, 2, 3, 1, 1]
                )
    return np.array(events).T


def text(values, newline="\r\n"):
    return "".join("".join(f"{value:16.7e}" for value in row) + newline for row in values.tolist())


def assert_days(books, days):
    order = np.lexsort((books.symbol_id, books.ts_ns // (86_400 * 10**9)))
    wanted = [
        10_000 * d + 100 * s + event + 1
        for d in days
        for s in range(5)
        for event in range(EVENTS[d, s])
    ]
    assert books.levels[order, 1].tolist() == wanted
    assert (books.levels[:, 0] == (1000 * (books.symbol_id + 1) + 1) / 100).all()
    assert (np.diff(books.ts_ns) >= 0).all()
    assert (books.published == [2, 1, 0, 2, 2]).all()


@pytest.mark.slow
def test_the_official_archive_gives_each_day_once_from_noauction_decpre(tmp_path):
    with zipfile.ZipFile(tmp_path / "BenchmarkDatasets.zip", "w") as archive:
        for last in (1, 2):
            for kind, days in (("Train", range(last)), ("Test", [last])):
                name = f"{{0}}/3.{{0}}_{{1}}/{{0}}_{{1}}_{kind}ing/"
                name += f"{kind}_Dst_{{0}}_{{1}}_CF_{last}.txt"
                archive.writestr(name.format("NoAuction", "DecPre"), text(fold(days)))
                archive.writestr(name.format("NoAuction", "ZScore"), "1.0 unread")
                archive.writestr(name.format("Auction", "DecPre"), "1.0 unread")
    with zipfile.ZipFile(tmp_path / "download.zip", "w", zipfile.ZIP_DEFLATED) as download:
        download.write(tmp_path / "BenchmarkDatasets.zip", "published/BenchmarkDatasets.zip")
    assert_days(read_all(tmp_path / "download.zip"), range(3))


def test_a_renamed_file_is_known_by_its_number_of_events(tmp_path):
    (tmp_path / "mine.txt").write_text(text(fold([9]), "\n") + "\n\n")
    books = read_all(tmp_path / "mine.txt")
    assert_days(books, [9])
    assert books.ts_ns[0].astype("M8[ns]") == np.datetime64("2010-06-14T07:30")


def test_a_day_of_unknown_counts_is_split_where_the_price_jumps(tmp_path):
    path = tmp_path / "Test_Dst_Auction_DecPre_CF_1.txt"
    path.write_text(text(fold([1])[:, 3:]))
    assert np.bincount(read_all(path).symbol_id).tolist() == (EVENTS[1] - [3, 0, 0, 0, 0]).tolist()


def test_the_csv_copy_equals_the_normalised_file(tmp_path):
    values = fold([9])
    values[:40] = (values[:40] - values[:40].mean(axis=1, keepdims=True)).round(6)
    (tmp_path / "Test_Dst_NoAuction_ZScore_CF_9.txt").write_text(text(values))
    lines = [["", *range(149)], *([i, *row] for i, row in enumerate(values.T.tolist()))]
    lines.insert(5, [""] * 150)  # a spreadsheet's blank row
    (tmp_path / "FI2010_test.csv").write_text(
        "".join(",".join(map(str, line)) + "\n" for line in lines)
    )
    copy = read_all(tmp_path / "FI2010_test.csv")
    assert not copy.priced
    assert_same(copy, read_all(tmp_path / "Test_Dst_NoAuction_ZScore_CF_9.txt"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[: len(whole) // 2], "line 75: it is cut off"),
        (lambda whole: whole[:-34], "line 149: it has .* values, and line 1 has"),
        (lambda whole: whole[:35] + "x" + whole[36:], "line 1, value 3: it is .*not a number"),
        (lambda whole: text(fold([0, 1])[:, 1:]), "its days cannot be told apart"),
    ],
)
def test_damage_is_reported_with_its_place(tmp_path, damage, message):
    path = tmp_path / "Train_Dst_NoAuction_DecPre_CF_2.txt"
    path.write_text(damage(text(fold([0, 1]))))
    with pytest.raises(DataError, match=message):
        read_all(path)
