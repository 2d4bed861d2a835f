"""A store of every format that was ever released opens whole, and resumes."""

import json
import shutil
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from streamer import joined_outcomes, load_model
from streamer.store.store import Store
from tests.daemons import streamer
from tests.local import local
from tests.markets import assert_same_predictions, stored
from tests.stores.make import incremental


@pytest.fixture(params=[1])
def store(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{request.param}.zip"), tmp_path)
    return tmp_path / "store"


def test_all_of_it_can_be_read(store):
    (verdict,), outcomes = Store.existing(store).requests.verdicts(), joined_outcomes(store)
    assert (verdict.outcome, verdict.from_seq, Store.existing(store).policy().pinned) == (
        "swapped",
        3_000,
        ("A",),
    )
    assert load_model(Store.existing(store).model_path(verdict.model)).card.base == verdict.previous
    assert (len(outcomes), pc.sum(outcomes["scored"]).as_py()) == (3_200 - 9, 3_200 - 9 - 10 - 100)
    assert (
        "3,202 books" in streamer("convert", store, "--out", store.parent / "books.parquet").stdout
    )
    assert [
        each["reason"]
        for each in json.loads(streamer("rejects", "--store", store, "--json").stdout)
    ] == ["bad_json"]
    streamer("report", store, "--out", store.parent / "report.html")
    assert verdict.model in (store.parent / "report.html").read_text()


def test_a_replay_goes_on_with_its_windows_labels_and_adapter(store):
    streamer("replay", store.parent / "next.parquet", "--store", store, "--no-adapt")
    assert_same_predictions(
        stored(store, "predictions")[-101:], pq.read_table(store.parent / "predicted.parquet")
    )
    assert stored(store, "outcomes")["seq"].to_pylist() == list(range(9, 3_300 - 10))


def test_a_kafka_partition_goes_on_with_its_offset_and_its_deep_book(store):
    with local(store, adapt=False) as replay:
        assert replay.daemon.claim("kafka-books-0").state.next_offset == 2
        book = incremental(replay, 2, "update", [[99 - level, 0] for level in range(15)])
    assert book.levels[0, 2::4].tolist() == list(range(84, 74, -1))
