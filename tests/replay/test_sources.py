import bz2
import gzip
import json
import lzma
import tarfile
import zipfile
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replay.errors import DataError
from replay.files.inputs import read
from replay.files.merge import BATCH, RowSource, merge
from replay.market.book_table import from_arrow, to_arrow, write_parquet
from replay.market.books import NO_TIME, Books, concat
from replay.wire.encoder import encode_json
from tests.replay.recordings import (
    assert_same,
    columns,
    market,
    names,
    read_all,
    summarised,
    write_csv,
    write_table,
)

BOOKS = market(("A", "B", "C"), 40)
PACK = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda raw: pa.compress(raw, "zstd", True),
}


def save(path, books):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        write_csv(path, columns(books))
    elif path.suffix == ".jsonl":
        path.write_bytes(b"\n".join(encode_json(books)) + b"\n")
    else:
        write_parquet([books], path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("codec", PACK)
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_format_and_compression_are_known_by_content_and_a_cut_is_reported(tmp_path, kind, codec):
    packed = PACK[codec](save(tmp_path / f"books.{kind}", BOOKS).read_bytes())
    (tmp_path / "unnamed").write_bytes(packed)
    assert_same(read_all(tmp_path / "unnamed"), BOOKS)
    (tmp_path / "unnamed").write_bytes(packed[:-30])
    with pytest.raises(DataError, match=r"unnamed.*cut off"):
        read_all(tmp_path / "unnamed")


@pytest.mark.parametrize(
    ("kind", "place"),
    [("csv", "line 121: .*cut off"), ("jsonl", "line 120: .*cut off"), ("parquet", "cut off")],
)
def test_a_plain_file_that_is_cut_off(tmp_path, kind, place):
    path = save(tmp_path / f"books.{kind}", BOOKS)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DataError, match=f"books.{kind}.*{place}"):
        read_all(path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_damaged_files_give_books_or_one_line(tmp_path, kind):
    path, random = tmp_path / f"books.{kind}", np.random.default_rng(0)
    whole, refused = save(path, BOOKS[:12]).read_bytes(), 0
    for _ in range(60):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(len(whole), size=3)] = random.choice(list(b'\0\xff",\n;x9-'), 3)
        path.write_bytes(damaged.tobytes())
        try:
            read_all(path)
        except DataError as error:
            refused += 1
            assert str(error).startswith(str(path)) and "\n" not in str(error)
    assert refused > 10


def test_a_folder_and_a_zip_are_merged_by_time_and_other_files_are_passed_over(tmp_path):
    folder = tmp_path / "data"
    for number, name in enumerate(["a.csv", "deep/b.parquet", "c.jsonl"]):
        save(folder / name, BOOKS[BOOKS.symbol_id == number])
    (folder / "README.md").write_text("Books, bids, asks\nand, some, more\nwords, here\n")
    (folder / "meta.json").write_text('{"from": 1, "to": 2, "by": 3}')
    (folder / ".hidden").write_text("x")
    write_csv(
        folder / "fills.csv", {"ts": [1710421200], "side": ["buy"], "price": [1], "amount": [2]}
    )
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in folder.rglob("*"):
            archive.write(path, path.relative_to(folder))
    for inputs in ([folder, folder / "a.csv"], [tmp_path / "data.zip"]):
        notes = []
        assert_same(read_all(*inputs, notes=notes), BOOKS)
        assert sum(note.startswith("passed over") for note in notes) == 3


def test_many_files_are_open_only_while_their_time_lasts():
    books, opened, most = market(events=400), set(), []

    def part(number):
        opened.add(number)
        try:
            yield books[10 * number : 10 * number + 10]
        finally:
            most.append(len(opened))
            opened.discard(number)

    streams = [RowSource("", lambda number=number: part(number)) for number in reversed(range(40))]
    assert_same(concat(list(merge(streams))), books)
    assert max(most) <= 2


@pytest.mark.slow
def test_long_streams_merge_like_a_stable_sort_in_bounded_batches():
    random = np.random.default_rng(1)
    parts = [
        Books(
            (str(i),),
            np.zeros(size, np.int32),
            np.sort(random.integers(5000, size=size)),
            random.random((size, 1)),
        )
        for i, size in enumerate([90_000, 3, 40_000, 70_000])
    ]
    streams = [
        RowSource("", lambda part=part: (part[i : i + 7001] for i in range(0, len(part), 7001)))
        for part in parts
    ]
    batches, whole = list(merge(streams)), concat(parts)
    assert_same(concat(batches), whole[np.argsort(whole.ts_ns, kind="stable")])
    assert max(map(len, batches)) <= BATCH


@pytest.mark.parametrize("wild", [4 * 10**18, 2 * 10**17])
@pytest.mark.parametrize("row", [0, 30, 117])
def test_a_wild_time_keeps_its_place_and_holds_nothing_up(tmp_path, row, wild):
    books = market(("A", "B", "C"), 40)
    books.ts_ns[row] = wild
    paths = [
        save(tmp_path / f"{number}.csv", books[books.symbol_id == number]) for number in range(3)
    ]
    got = read_all(*paths)
    assert_same(got[got.ts_ns != wild], books[books.ts_ns != wild])
    assert_same(got[np.array(names(got)) == "A"], books[books.symbol_id == 0])
    assert abs(np.argmax(got.ts_ns == wild) - row) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize("by_symbol", [True, False])
def test_any_usual_order_of_rows_comes_out_by_time(tmp_path, kind, step, by_symbol):
    books = market(("A", "B"), 1500)
    order = np.argsort(books.symbol_id, kind="stable") if by_symbol else np.arange(len(books))
    assert_same(read_all(save(tmp_path / f"books.{kind}", books[order[::step]])), books)


@pytest.mark.parametrize("by_symbol", [True, False])
def test_books_that_are_stamped_a_little_behind_keep_their_place(tmp_path, by_symbol):
    books = market(("A", "B"), 200)
    books.ts_ns -= np.random.default_rng(0).integers(1000, size=400) * 10**6
    order = np.argsort(books.symbol_id, kind="stable") if by_symbol else np.arange(400)
    save(tmp_path / "other.csv", market(("C",), 200))
    save(tmp_path / "books.csv", books[order])
    got, _ = summarised(tmp_path)
    for number, symbol in enumerate("AB"):
        assert_same(got[np.array(names(got)) == symbol], books[books.symbol_id == number])


def test_a_table_with_only_a_header_is_passed_over_among_others(tmp_path):
    empty = save(tmp_path / "empty.csv", BOOKS[:0])
    assert_same(read_all(empty, save(tmp_path / "books.csv", BOOKS)), BOOKS)
    with pytest.raises(DataError, match="it has no rows"):
        read_all(empty)


def test_the_symbol_option_selects_or_names(tmp_path):
    path = save(tmp_path / "books.csv", BOOKS)
    assert_same(read_all(path, symbol="B"), BOOKS[BOOKS.symbol_id == 1])
    with pytest.raises(DataError, match="no books of D, only of A, B, C"):
        read_all(path, symbol="D")
    table = {name: values for name, values in columns(BOOKS).items() if name != "symbol"}
    assert read_all(write_csv(tmp_path / "BRK.B.csv", table)).symbols == ("BRK.B",)
    assert read_all(tmp_path / "BRK.B.csv", symbol="D").symbols == ("D",)
    assert read_all(write_csv(tmp_path / "symbol=BTC%2FUSD" / "part-0.csv", table)).symbols == (
        "BTC/USD",
    )


def test_inputs_that_do_not_go_together(tmp_path):
    priced = save(tmp_path / "priced.parquet", BOOKS)
    with pytest.raises(DataError, match="normalised values do not mix"):
        read_all(priced, save(tmp_path / "scaled.parquet", replace(BOOKS, priced=False)))


def test_updates_go_on_from_one_json_lines_file_to_the_next(tmp_path):
    start = {
        "symbol": "A",
        "ts": 1710421200,
        "type": "snapshot",
        "bids": [[9, 1]],
        "asks": [[10, 1]],
    }
    (tmp_path / "feed-9.jsonl").write_text(json.dumps(start))
    (tmp_path / "feed-10.jsonl").write_text(
        json.dumps(start | {"type": "update", "bids": [[9, 5]], "asks": []})
    )
    assert read_all(tmp_path).levels[:, :4].tolist() == [[10, 1, 9, 1], [10, 1, 9, 5]]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, {}, "input: No such file"),
        (b"", {}, "input: it is empty"),
        (b"\0\1\2" * 50, {}, "input: it is in no format"),
        ("ts,bid,ask".encode("utf-16"), {}, "UTF-16"),
        (b"PK\x03\x04 and no more", {}, "the zip is cut off"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, content, options, cause):
    if content is not None:
        (tmp_path / "input").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        read_all(tmp_path / "input", **options)


def journalled():
    books = market(("A", "B", "C"), 40)
    books.seq = np.arange(len(books)) // 3
    books.run = np.where((books.symbol_id == 1) & (books.seq >= 20), 20, 0)
    return books


@pytest.mark.parametrize("rows", [0, 1, 120])
def test_the_book_table_holds_all_of_a_batch(rows):
    books = replace(
        journalled(), priced=False, published=np.tile(np.int8([0, 1, 2, -1, 0]), (120, 1))
    )
    books.recorded_ns = np.where(books.seq % 2, NO_TIME, books.ts_ns - 5)
    books.levels[::7, 36:] = np.nan
    books = books[:rows]
    table = to_arrow(books)
    assert table["bid_px_09"].null_count == len(books.levels[::7])
    for source in (table, pa.concat_tables([table[:1], table[1:]]), *table.to_batches()):
        back = from_arrow(source)
        assert_same(back, books)
        assert not back.priced and back.levels.flags.writeable and back.ts_ns.flags.writeable
        for name in ("published", "run", "seq", "recorded_ns"):
            np.testing.assert_array_equal(getattr(back, name), getattr(books, name), strict=True)


def test_converted_books_keep_their_losses(tmp_path):
    books = replace(BOOKS, after_loss=np.arange(120) == 50)
    assert write_parquet([books[:70], Books.empty(), books[70:]], tmp_path / "out.parquet") == 120
    assert np.flatnonzero(read_all(tmp_path / "out.parquet").after_loss).tolist() == [50]


def test_a_loss_that_comes_after_the_first_batch_is_converted_too(tmp_path):
    later = replace(BOOKS[70:], after_loss=np.arange(50) == 5)
    write_parquet([BOOKS[:70], later[:20], replace(later[20:], after_loss=None)], tmp_path / "a.pq")
    books = read_all(tmp_path)
    assert_same(books, BOOKS)
    assert np.flatnonzero(books.after_loss).tolist() == [75]


def test_a_journals_file_keeps_its_runs(tmp_path):
    books = read_all(save(tmp_path / "journal.parquet", journalled()))
    assert np.flatnonzero(books.after_loss).tolist() == [61]
    filtered = journalled()[np.arange(120) != 61]
    books = read_all(save(tmp_path / "journal.parquet", filtered))
    assert np.flatnonzero(books.after_loss).tolist() == [63]  # the next book of B


def test_a_failed_conversion_leaves_the_old_file(tmp_path):
    path = save(tmp_path / "out.parquet", BOOKS)

    def failing():
        yield BOOKS[:5]
        yield from read([tmp_path / "missing"])

    with pytest.raises(DataError):
        write_parquet(failing(), path)
    assert (pq.read_metadata(path).num_rows, list(tmp_path.iterdir())) == (120, [path])
    with pytest.raises(DataError, match="cannot be written"):
        write_parquet([BOOKS], tmp_path / "nowhere" / "out.parquet")


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_a_tar_is_read_like_a_folder(tmp_path, mode):
    with tarfile.open(tmp_path / "day.tar", mode) as archive:
        for number, name in enumerate(["a.csv", "b.parquet", "c.jsonl"]):
            archive.add(save(tmp_path / name, BOOKS[BOOKS.symbol_id == number]), name)
    assert_same(read_all(tmp_path / "day.tar"), BOOKS)


@pytest.mark.parametrize("container", ["csv", "parquet"])
def test_a_table_in_order_is_not_sorted_though_its_symbols_come_in_bursts(tmp_path, container):
    table = columns(market(events=1200)) | {"symbol": ["A"] * 600 + ["B"] * 600}
    notes = []
    read_all(write_table(tmp_path / f"day.{container}", table), notes=notes)
    assert len(notes) == 1 and "sorted" not in notes[0]
