"""Stores of formats 1 and 2 go on under the rules of order, which they knew nothing of."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from replay.market.book_table import from_arrow
from replay.wire.decoder import Decoder
from replay.wire.encoder import encode_json
from streamer.store.copying import copy_store
from streamer.store.marker import FORMAT, MARKER
from streamer.store.store import Store
from streamer.store.upgrade import pasts
from tests.daemon.test_moves import unnumbered
from tests.daemon.topic import Topic, let_pass, rejected, replica
from tests.local import live, local
from tests.markets import ladder, market, stored
from tests.s3 import new_location

pytestmark = pytest.mark.slow


def unpacked(name, folder):
    shutil.unpack_archive(Path(__file__).with_name(f"{name}.zip"), folder)
    return folder / "store"


def journal_of(path, symbol):
    journal = from_arrow(stored(path, "journal"))
    return journal[journal.symbol_id == journal.symbols.index(symbol)]


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_the_time_served_is_built_from_the_journal_once(name, is_live, tmp_path, monkeypatch):
    store = unpacked(name, tmp_path)
    books = market(("A",), 3_300)
    for rows, served in ((books[100:3_250], 50), (books, 50)):
        with live(store, adapt=False) if is_live else local(store, adapt=False) as run:
            run.serve(rows)
            if is_live:
                run.settle()
        assert run.daemon.meter.books["served"] == served
        monkeypatch.delattr(pasts, "_from_journal", raising=False)
    assert journal_of(store, "A").ts_ns.tolist() == books.ts_ns.tolist()
    assert json.loads((store / MARKER).read_text())["format"] == FORMAT


@pytest.mark.parametrize("has_sampled", [False, True])
def test_neither_a_damaged_file_nor_a_sampling_stops_that(has_sampled, tmp_path):
    store = unpacked("format-2", tmp_path)
    if has_sampled:
        Store(store).amend(lambda policy: replace(policy, sample="changed"))
    else:
        min(store.glob("journal/replay/*")).write_bytes(b"rot")
    with local(store, adapt=False) as replay:
        replay.serve(market(("A",), 3_300)[3_150:])
    assert replay.daemon.meter.books["already_stored"] == 50


def test_a_store_on_s3_is_upgraded_in_place(s3, tmp_path):
    location = new_location()
    bucket = copy_store(Store.existing(unpacked("format-2", tmp_path)), location, fork=False).blobs
    old = json.loads(bucket.get(MARKER)) | {"format": 2}
    bucket.replace(MARKER, json.dumps(old).encode())
    with live(location, adapt=False) as run:
        run.serve(market(("A",), 3_300)[3_000:])
        run.settle()
    assert run.daemon.meter.books["served"] == 100
    assert json.loads(bucket.get(MARKER)) == old | {"format": FORMAT}


def test_rows_that_waited_in_a_commit_of_format_2_are_served(tmp_path, advance):
    """The store was written by release 0.2.0 from the messages below, as far as they are `read`.

    MOVED and A, which is built from updates, were moving to partitions 2 and 1. The last book of
    BACK might have been a repeat, and the second day of DAYS lies before its first.
    """
    store = unpacked("waiting-rows-of-format-2", tmp_path)
    updates = unnumbered(80)
    moved = ladder(100 + np.arange(80), symbol="MOVED")
    days = ladder(100 + np.arange(200), [*(86_400 + np.arange(100)), *range(100)], symbol="DAYS")
    back = ladder(100 + np.arange(32), [*range(30), -500, -499], symbol="BACK")
    topic = Topic(3, began_ms=0)
    read = [*updates[:40], *encode_json(moved[:40]), *encode_json(days), *encode_json(back[:31])]
    topic.put(0, read, written=2)
    topic.put(1, updates[40:], written=10)
    topic.put(2, moved[40:], written=10)
    topic.put(0, [*encode_json(back[31:]), *encode_json(days)], written=11)
    for seconds in (1, 8):  # with a crash while they still wait
        with replica(store, topic) as one:
            let_pass(seconds, one)

    built = Decoder().decode(updates).books
    np.testing.assert_array_equal(journal_of(store, "A").levels, built.levels[~built.is_trade])
    assert stored(store, "trades")["seq"].to_pylist() == list(
        np.cumsum(~built.is_trade)[built.is_trade]
    )
    for books in (moved, days, back):
        assert journal_of(store, books.symbols[0]).ts_ns.tolist() == books.ts_ns.tolist()
    assert rejected(store) == []
