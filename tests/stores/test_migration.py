"""The migration from format 1: its lock, its kills, and what format 1 left half done."""

import contextlib
import fcntl
import itertools
import shutil
import zlib
from pathlib import Path

import msgspec
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from streamer.errors import StreamerError
from streamer.store.copying import copy_store
from streamer.store.rejects import newest_rejects
from streamer.store.store import Store
from streamer.store.verifying import verify
from tests.stores.building import Crash, fragile

TABLES = ("journal", "predictions", "outcomes")
NEWEST = "000000000005-000000000005.parquet"


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path / "store"


def content(store):
    """All that a reader can see of a store."""
    (verdict,) = store.requests.verdicts()
    return {
        "rejects": newest_rejects(store, None, 9),
        "rows": [store.count_rows(table) for table in TABLES],
        "states": [
            (store.latest(name).state, store.latest(name).final) for name in store.partitions()
        ],
        "policy": store.policy(),
        "placements": store.placements.read(),
        "progress": store.requests.progress(verdict.request),
        "id": store.id,
    }


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def migrated(path):
    with Store.serving(path, alone=False):
        return Store.existing(path)


def test_reading_changes_nothing_and_shows_what_the_migration_gives(old, tmp_path):
    before = files(old)
    preview = content(Store.existing(old))
    assert verify(Store.existing(old), dict).problems == []
    copy_store(Store.existing(old), tmp_path / "copy", fork=False)
    assert files(old) == before
    assert preview["rows"][0] == {"A": 3_200, "C": 2}
    assert preview["placements"] == {"A": ("replay",), "C": ("kafka-books-0",)}
    assert (preview["progress"].state, preview["policy"].pinned) == ("done", ("A",))
    assert content(migrated(old)) == content(Store.existing(tmp_path / "copy")) == preview
    assert verify(Store.existing(old), dict).problems == []
    assert not any((old / name).exists() for name in ("log", "symbols", "policy"))
    assert [path.name for path in old.glob("verdicts/*")] == ["replay"]


@pytest.mark.slow
def test_a_migration_that_is_killed_at_any_step_loses_nothing(old, tmp_path, monkeypatch):
    wanted = content(Store.existing(old))
    format_1 = {path.relative_to(old): bytes for path, bytes in files(old).items()}
    steps = fragile(monkeypatch, "link", "unlink", "rename", "rmdir")
    for crash_at in itertools.count():
        path = shutil.copytree(old, tmp_path / str(crash_at))
        steps.left = crash_at
        with contextlib.suppress(Crash):
            migrated(path)
        crashed = steps.left < 0
        steps.left = float("inf")
        if (path / "store.json").read_bytes() == format_1[Path("store.json")]:
            assert all((path / name).read_bytes() == bytes for name, bytes in format_1.items())
        assert content(Store.existing(path)) == content(migrated(path)) == wanted
        assert not (path / "log").exists()
        if not crashed:
            break
    assert crash_at > 30


def test_it_is_refused_while_an_old_replica_runs(old, monkeypatch):
    monkeypatch.setattr("streamer.store.upgrade.marker._LOCK_SECONDS", 0)
    before = files(old)
    with (old / "store.json").open("r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with pytest.raises(StreamerError, match="has format 1 and is in use; stop every process"):
            migrated(old)
    assert files(old) == before


def test_what_a_killed_owner_left_half_done_is_finished(old):
    wanted = content(Store.existing(old))
    # Its last commit's files have not got their names, and a later commit's never will.
    commit = msgspec.msgpack.decode((old / "log/replay/000000000005").read_bytes()[4:])
    for draft, name in commit["files"]:
        (old / name).rename(old / draft)
    shutil.copy(old / draft, old / "outcomes/replay/.1.000000000006-000000000006.parquet")
    # The verdict is only in the commit.
    (verdict,) = old.glob("verdicts/*/*.json")
    commit["verdicts"] = [msgspec.json.decode(verdict.read_bytes())]
    packed = msgspec.msgpack.encode(commit)
    (old / "log/replay/000000000005").write_bytes(zlib.crc32(packed).to_bytes(4) + packed)
    verdict.unlink()
    # A compaction has not dropped one of its parts.
    part = old / "journal/replay/000000000002-000000000002.parquet"
    joined = part.with_name("000000000002-000000000004.parquet")
    pq.write_table(pq.read_table(part), joined)
    assert content(Store.existing(old)) | {"id": 0} == wanted | {"id": 0}
    assert content(migrated(old)) | {"id": 0} == wanted | {"id": 0}
    assert ds.dataset(old / "journal").count_rows() == 3_202
    assert not list(old.rglob(".*"))


def test_a_users_own_folders_are_not_taken_for_leftovers(store):
    for name in ("log", "policy"):
        store.blobs.put(f"{name}/notes.txt", b"mine")
    with Store.serving(store.location, alone=False):
        assert len(list(store.folder.glob("*/notes.txt"))) == 2


def test_sampling_keeps_its_old_meaning(old):
    policy = old / "policy/000000000002"
    policy.write_text(policy.read_text().replace('"all"', '"100ms"'))
    assert Store.existing(old).policy().sample == migrated(old).policy().sample == "first:100ms"


@pytest.mark.parametrize(
    ("lost", "evidence"),
    [("log/replay/000000000005", "is from a later commit"), (f"*/replay/{NEWEST}", "is missing")],
)
def test_a_torn_copy_of_format_1_is_noticed(lost, evidence, old):
    for path in old.glob(lost):
        path.unlink()
    before = files(old)
    with pytest.raises(StreamerError, match=f"not whole: .*{NEWEST} {evidence}"):
        migrated(old)
    assert files(old) == before
    assert any(evidence in problem for problem in verify(Store.existing(old), dict).problems)
