"""A store of every format that was ever released opens whole, and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from replay.market.book_table import from_arrow
from replay.wire.decoder import Decoder
from streamer import joined_outcomes, load_model
from streamer.store.store import Store
from tests.local import ask, live, local
from tests.markets import stored
from tests.stores.building import command
from tests.stores.make import PARTITION, incremental

pytestmark = pytest.mark.slow


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*.zip")), ids=lambda zip: zip.stem)
def store(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path / "store"


def test_all_of_it_can_be_read(store):
    opened = Store.existing(store)
    (verdict,) = opened.requests.verdicts()
    assert (verdict.outcome, verdict.from_seq, opened.policy().pinned) == ("swapped", 3_000, ("A",))
    assert (
        load_model(store / "models" / f"{verdict.model}.safetensors").card.base == verdict.previous
    )
    outcomes = joined_outcomes(store)
    assert (len(outcomes), pc.sum(outcomes["scored"]).as_py()) == (3_200 - 9, 3_200 - 9 - 10 - 100)
    command("convert", store, "--out", store.parent / "books.parquet")
    assert pq.read_metadata(store.parent / "books.parquet").num_rows == 3_202
    (reject,) = json.loads(command("rejects", "--store", store, "--json"))
    assert reject["reason"] == "bad_json"
    command("report", store, "--out", store.parent / "report.html")
    assert verdict.model in (store.parent / "report.html").read_text()
    assert "is whole" in command("verify", store)


def test_a_replay_goes_on_with_its_windows_labels_adapter_pin_and_exclusion(store):
    with local(store, name="next", adapt=False) as replay:
        replay.serve(from_arrow(pq.read_table(store.parent / "next.parquet")))
        assert ask(replay, "rollback").reason == "Its model is pinned."
    wanted = pq.read_table(store.parent / "predicted.parquet")
    outcomes = joined_outcomes(store)
    got = outcomes[-len(wanted) :]
    for name in wanted.column_names:
        if name.startswith("expected_bps_"):  # each release has its own blend
            assert got[name].is_null() == wanted[name].is_null()
        elif pa.types.is_floating(wanted[name].type):
            np.testing.assert_allclose(got[name], wanted[name], atol=1e-4, rtol=0)
        else:
            assert got[name].equals(wanted[name])
    assert stored(store, "outcomes")["seq"].to_pylist() == list(range(9, 3_300 - 10))
    assert pc.sum(outcomes["scored"]).as_py() == 3_300 - 9 - 10 - 100
    assert "is whole" in command("verify", store)


def test_a_kafka_partition_goes_on_with_its_offset_and_its_deep_book(store):
    with live(store, adapt=False) as source:
        partition = source.daemon.claim(PARTITION)
        assert partition.position.next_offset == 2
        decoder = Decoder(partition.source_state)
        book = incremental(decoder, 2, "update", [[99 - level, 0] for level in range(15)])
    assert book.levels[0, 2::4].tolist() == list(range(84, 74, -1))
