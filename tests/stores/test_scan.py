"""Every row once and in order, at a cost in proportion to what is asked for."""

import gc
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from streamer.errors import Damaged
from streamer.store.blobs import Folder
from streamer.store.compaction import compact
from streamer.store.rejects import RejectRow, newest_rejects, rejects_table
from streamer.store.store import Store
from streamer.store.tables import SYMBOLS
from tests.stores.building import KEYS, Counting, Writer, rot, seqs

NAMES = ["A", "B", "b", "é", "../x", "大"]


@pytest.mark.parametrize("seed", range(6))
def test_a_scan_gives_each_row_once_whatever_is_compacted_under_it(seed, store, small_files):
    chance = random.Random(seed)
    writer = Writer(store)

    def write():
        writer.commit(chance.choices(NAMES, [20, 1, 1, 3, 1, 5], k=chance.randint(1, 70)))

    for _ in range(12):
        write()
    before = writer.expected()
    symbols = chance.choice([NAMES, NAMES[:1], NAMES[1:4]])
    columns = chance.choice([None, pa.schema({"symbol": SYMBOLS, "seq": pa.int64()})])
    pieces = []
    for piece in Store(store.location).scan("journal", symbols=symbols, columns=columns):
        pieces.append(piece)
        if len(pieces) < 8 and chance.random() < 0.7:
            write()
            compact(store, writer.log, set())
    found = seqs(pieces)
    assert found.keys() == set(symbols)
    for symbol, own in found.items():
        assert own == list(range(len(own))) and len(own) >= len(before[symbol])
    assert seqs([ds.dataset(store.folder / "journal").to_table()]) == writer.expected()


def test_a_symbol_that_moves_to_and_fro_is_read_in_order(store, small_files):
    counts = Counter()
    writers = {name: Writer(store, name, counts) for name in ("replay", "a", "z")}
    for partition, symbols in [("replay", "AB"), ("z", "AB"), ("a", "AC"), ("z", "AB")] * 2:
        writers[partition].commit(symbols * 3)
        compact(store, writers[partition].log, set())
    whole = writers["a"].expected()
    assert seqs(store.scan("journal", columns=KEYS)) == whole
    assert seqs(store.scan("journal", symbol="A")) == {"A": whole["A"]}
    assert store.count_rows("journal") == counts
    assert store.symbols() == ["A", "B", "C"]


def test_times_columns_and_the_newest_rows_can_be_chosen(store):
    writer = Writer(store)
    for _ in range(3):
        writer.commit("AB" * 10)
    assert seqs(store.scan("journal", symbol="A", start_ns=8, end_ns=12)) == {"A": [8, 9, 10, 11]}
    assert seqs(store.scan("journal", symbol="B", last=12)) == {"B": list(range(18, 30))}
    assert list(store.scan("journal", symbol="C")) == list(store.scan("trades")) == []
    assert next(store.scan("journal", columns=["value", "new"])).column_names == ["value"]
    schema = pa.schema({"new": pa.float32(), "symbol": SYMBOLS})
    table = store.read("journal", schema, symbol="A")
    assert (table.schema, table["new"].null_count) == (schema, 30)


def test_the_newest_rows_cost_a_part_of_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.store.parquet._SMALL_GROUP_ROWS", 100)
    monkeypatch.setattr("streamer.store.parquet.LARGE_GROUP_ROWS", 100)
    Writer(Store(tmp_path)).commit("A" + "B" * 2_000 + "C")
    reader = Store(tmp_path, blobs := Counting(Folder(tmp_path)))

    def fetched(wanted, **options):
        blobs.bytes.clear()
        assert seqs(reader.scan("journal", symbol="B", **options)) == {"B": list(wanted)}
        return blobs.bytes["get"]

    fetched(range(2_000))  # the footer is kept from now on
    whole = fetched(range(2_000), last=5_000)
    assert fetched(range(1_850, 2_000), last=150) < whole / 6
    assert fetched(range(901, 1_001), last=100, end_ns=1_001) < whole / 6
    fetched(range(1_990, 2_000), last=100, start_ns=1_990)


def test_a_symbol_that_would_lie_between_two_row_groups_has_no_rows(store, small_files):
    Writer(store).commit("AC" * 20)
    assert list(store.scan("journal", symbol="B", columns=KEYS)) == []


def test_reading_a_symbol_costs_the_same_among_ten_times_as_many(tmp_path, monkeypatch):
    for module in ("commits", "compaction"):
        monkeypatch.setattr(f"streamer.store.{module}.FILE_ROWS", 1_000)
    monkeypatch.setattr("streamer.store.parquet._SMALL_GROUP_ROWS", 100)
    monkeypatch.setattr("streamer.store.parquet._TAIL_BYTES", 8)

    def cost(symbols):
        store = Store(path := tmp_path / str(symbols))
        writer = Writer(store)
        for _ in range(16):
            writer.commit([f"S{number:03}" for number in range(symbols)] * 20)
        compact(store, writer.log, set())
        reader = Store(path, blobs := Counting(Folder(path)))
        reader.manifests()
        reader.placements.read()
        blobs.bytes.clear()
        assert seqs(reader.scan("journal", symbol="S004")) == {"S004": list(range(320))}
        return np.array([blobs.requests["get"], blobs.bytes["get"]])

    assert (cost(100) <= 1.2 * cost(10)).all()


def test_small_files_do_not_pile_up(store):
    writer = Writer(store)
    for _ in range(100):
        writer.commit("BA")
        compact(store, writer.log, set())
    assert len(list(store.folder.glob("journal/p/*"))) <= 16
    assert seqs(store.scan("journal")) == writer.expected()


@pytest.mark.parametrize("where", [slice(-10, None), slice(30, 34)])
def test_a_rotten_file_is_named_and_does_not_stop_compaction(where, store, small_files):
    writer = Writer(store)
    writer.commit("AB")
    rot(rotten := next(store.folder.glob("journal/p/*")), where)
    damaged = set()
    for _ in range(10):
        writer.commit("AB")
        compact(store, writer.log, damaged)
    assert damaged == {f"journal/p/{rotten.name}"}
    assert len(list(rotten.parent.iterdir())) <= 5
    with pytest.raises(Damaged, match=f"{rotten} is damaged"):
        list(store.scan("journal"))
    rotten.unlink()
    with pytest.raises(Damaged, match="it is missing"):
        list(store.scan("journal"))


def test_the_newest_rejects_of_a_reason_come_oldest_first(store, small_files):
    writer = Writer(store)
    rejects = [RejectRow(ts, "ab"[ts % 2], "", None, None, ts, b"{") for ts in range(20)]
    for start in range(0, 20, 4):
        writer.log.commit(b"", {"rejects": rejects_table(rejects[start : start + 4])})
        compact(store, writer.log, set())
    assert newest_rejects(store, "b", 7) == rejects[7::2]
    assert newest_rejects(store, None, 99) == rejects


def test_no_footer_waits_for_the_garbage_collector(store, small_files):
    """A daemon seldom collects, and a footer can take a megabyte."""

    def footers():
        return sum(type(each) is pq.FileMetaData for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        writer = Writer(store)
        for _ in range(70):  # more files than have their footers cached
            writer.commit(NAMES)
        list(store.scan("journal"))
        compact(store, writer.log, set())
        left = footers()
        gc.collect()
        assert footers() == left > 0
    finally:
        gc.enable()
