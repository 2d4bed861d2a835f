"""`verify` names each kind of damage, a torn copy does not open, and `copy` tears nothing."""

import shutil
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

import pyarrow as pa
import pytest
from msgspec.structs import replace

from streamer import load_model
from streamer.errors import Damaged, StreamerError
from streamer.store.blobs import Folder
from streamer.store.compaction import compact
from streamer.store.copying import copy_store
from streamer.store.guarding import check_out
from streamer.store.marker import OWN_NAMES
from streamer.store.requests import Request
from streamer.store.store import Store
from streamer.store.verifying import repair, verify
from tests.markets import made_up_adapter
from tests.stores.building import TIME, Writer, rot, seqs


@pytest.fixture
def writer(store):
    """The owner of a store that has one of everything, and is stopped."""
    writer = Writer(store)
    base = load_model()
    store.save(base)
    store.save(adapter := made_up_adapter(base, "A"))
    store.amend(lambda policy: replace(policy, bases=(base.id,), group="live", pinned=("A",)))
    store.requests.submit(Request("open", "adapt", "operator", ("A",), 0))
    store.requests.close(Request("closed", "adapt", "operator", ("A",), 0))
    row = {"symbol": ["A"], "ts": pa.array([0], TIME), "seq": [0], "model": [adapter.id]}
    writer.log.commit(b"", {"predictions": pa.table(row)}, attach={"quiet": b"symbols"})
    for _ in range(4):
        writer.commit("AB" * 10, state=b"a state of some length", final=True)
    return writer


def problems(writer):
    return verify(Store(writer.store.location), writer.needs).problems


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def delete(path):
    path.unlink()


def duplicate(path):
    shutil.copy(path, path.with_name("copy.parquet"))


@pytest.mark.parametrize(
    ("files", "damage", "words"),
    [
        ("journal/p/*", rot, "checksum fails"),
        ("journal/p/*", lambda path: rot(path, slice(40, 41)), "checksum fails"),
        ("journal/p/*", cut_short, "bytes, not"),
        ("journal/p/*", delete, "is missing"),
        ("predictions/p/*", delete, "is missing"),
        ("commits/p/*", rot, "checksum fails"),
        ("commits/p/*", lambda path: rot(path, slice(10, 11)), "checksum fails"),
        ("state/p/*", rot, "checksum fails"),
        ("state/p/*", delete, "is missing"),
        ("models/adapter-*", rot, "cannot be used"),
        ("models/adapter-*", delete, "cannot be used"),
        ("models/base-*", delete, "cannot be used"),
        ("policies/*", rot, "is damaged"),
        ("placements/*", rot, "is damaged"),
        ("requests/*", rot, "is damaged"),
        ("closed/*", rot, "is damaged"),
    ],
)
def test_a_damaged_file_is_named(files, damage, words, writer):
    damage(path := max(writer.store.folder.glob(files)))
    (problem,) = problems(writer)
    assert str(path) in problem and words in problem


def test_doubled_and_missing_rows_are_named(writer):
    assert problems(writer) == []
    writer.next_seq.update({"A": -15, "B": 3})
    writer.commit("A" * 15 + "B")
    writer.next_seq["B"] += 2
    duplicate(max(writer.store.folder.glob("journal/p/*")))
    stray, *rows = problems(writer)
    assert "copy.parquet belongs to no commit" in stray
    assert rows == [
        "journal: 'A' has events twice, from seq 25 on",
        "journal: 'B' is missing seq 40 to 42",
        "journal: 'B' is missing seq 44 to 45",
    ]


@pytest.mark.parametrize("stale", ["commits", "journal"])
def test_a_copy_whose_folders_are_of_different_moments_does_not_open(stale, writer, tmp_path):
    torn = tmp_path / "torn"
    shutil.copytree(writer.store.folder / stale, torn / stale)
    committed = Counter(writer.next_seq)
    writer.commit("AB")
    writer.commit("AB")
    shutil.copytree(
        writer.store.folder,
        torn,
        ignore=lambda folder, names: [stale] * (folder == writer.store.location),
        dirs_exist_ok=True,
    )
    with pytest.raises(StreamerError, match=r"not whole: .*\.parquet is (missing|from a later)"):
        Store.serving(torn, alone=False).__enter__()
    with pytest.raises(StreamerError, match="not whole"):
        copy_store(Store.existing(torn), tmp_path / "copy", fork=False)
    with Store.serving(torn, alone=True, for_repair=True) as store:
        findings = verify(store, dict)
        assert len(findings.problems) == 2
        repair(store, findings)
    with Store.serving(torn, alone=False) as store:
        assert verify(store, dict).problems == []
        assert store.count_rows("journal") == committed
    assert len(list(torn.glob("lost+found/journal/p/*"))) == 2 * (stale == "commits")


@pytest.mark.parametrize("folder", ["policies", "placements"])
def test_a_copy_that_missed_a_change_of_policy_or_a_new_symbol_does_not_open(
    folder, writer, tmp_path
):
    writer.commit("C")
    torn = shutil.copytree(writer.store.folder, tmp_path / "torn")
    (lost := max(torn.glob(f"{folder}/*"))).unlink()
    with pytest.raises(StreamerError, match=f"not whole: {lost} is missing"):
        Store.serving(torn, alone=False).__enter__()
    with Store.serving(torn, alone=True, for_repair=True) as store:
        findings = verify(store, dict)
        assert findings.problems == [f"{lost} is missing, although a commit counts on it"]
        repair(store, findings)
        assert verify(store, dict).problems == []


def test_a_copy_is_whole_although_the_store_is_written_and_compacted_meanwhile(
    writer, tmp_path, small_files
):
    disturbances = [3]

    def disturb(done, total):
        if disturbances[0]:
            disturbances[0] -= 1
            for _ in range(3):
                writer.commit("AB", state=repr(sum(writer.next_seq.values()) + 2).encode())
            compact(writer.store, writer.log, set())

    copy_store(Store.existing(writer.store.location), tmp_path / "copy", False, disturb)
    with Store.serving(tmp_path / "copy", alone=True) as copy:
        events = int(copy.latest("p").state) // 2
        assert seqs(copy.scan("journal")) == {symbol: list(range(events)) for symbol in "AB"}
        assert copy.blobs.list("journal/") == {
            file.name for file in copy.manifest("p").files_of("journal")
        }
        assert verify(copy, dict).problems == []


@pytest.mark.parametrize("fork", [False, True])
def test_a_backup_is_the_same_store_and_a_fork_is_another(fork, writer, tmp_path):
    source = writer.store
    copy_store(source, tmp_path / "copy", fork)
    copy = Store.existing(tmp_path / "copy")
    assert (copy.id != source.id, copy.identity() != source.identity()) == (fork, True)
    assert replace(copy.policy(), forked_ns=0) == replace(
        source.policy(), group=None if fork else "live"
    )
    assert len(copy.requests.open()) == (not fork)
    assert copy.model_ids() == source.model_ids()
    assert copy.latest("p").attachments == {"quiet": b"symbols"}


def test_a_copy_overwrites_nothing_and_copies_no_damage(writer, tmp_path):
    source = writer.store
    for target, cause in [(tmp_path, "is not empty"), (source.folder / "backup", "lies in the")]:
        with pytest.raises(StreamerError, match=cause):
            copy_store(source, target, fork=False)
    rot(max(source.folder.glob("journal/p/*")))
    with pytest.raises(Damaged, match="checksum fails"):
        copy_store(source, tmp_path / "copy", fork=False)
    with pytest.raises(StreamerError, match="is not a store"):
        Store.existing(tmp_path / "copy")


class Killed(BaseException):
    pass


@contextmanager
def killed_after(changes):
    """Ends the block once so many blobs have been written or deleted. Yields the written ones."""
    written = []
    left = iter(range(changes))

    def counted(change):
        def apply(folder, name, *content):
            if next(left, None) is None:
                raise Killed
            written.extend([name] * len(content))
            return change(folder, name, *content)

        return apply

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(Folder, "put", counted(Folder.put))
        patch.setattr(Folder, "delete", counted(Folder.delete))
        yield written


def test_a_copy_goes_on_wherever_it_was_killed_although_the_store_has_moved_on(
    writer, tmp_path, small_files
):
    source = writer.store
    for changes in count():
        target = tmp_path / f"copy-{changes}"
        with killed_after(changes) as first:
            copy_store(source, target, fork=True)
        if "store.json" in first:
            break
        with pytest.raises(StreamerError, match="is not a store"):
            Store.existing(target)
        writer.commit("AB", state=b"%d" % changes, final=True)
        compact(source, writer.log, set())
        source.amend(partial(replace, base_rows=changes))
        with killed_after(2) as second:
            copy_store(source, target, fork=False)
        with killed_after(10**6) as third:
            copy_store(source, target, fork=False)

        large = [name for name in first + second + third if name.endswith(("parquet", "tensors"))]
        assert len(large) == len(set(large))
        copy = Store.existing(target)
        assert verify(copy, writer.needs).problems == []
        assert seqs(copy.scan("journal")) == writer.expected()
        assert (copy.id, copy.policy()) == (source.id, source.policy())
        assert copy.latest("p").state == b"%d" % changes
        assert {path.name for path in target.iterdir()} <= OWN_NAMES
    assert changes > 12


def test_only_an_unfinished_copy_of_the_same_store_is_gone_on_with(writer, tmp_path):
    source = writer.store
    fork = copy_store(source, tmp_path / "fork", fork=True)
    with pytest.raises(StreamerError, match="is not empty"):
        copy_store(source, fork.location, fork=True)
    with killed_after(3):
        copy_store(source, tmp_path / "copy", fork=False)
    with pytest.raises(StreamerError, match="an unfinished copy of another store"):
        copy_store(fork, tmp_path / "copy", fork=False)
    with pytest.raises(StreamerError, match="neither empty nor a store"):
        Store.serving(tmp_path / "copy", alone=True).__enter__()
    (notes := tmp_path / "copy" / "notes.txt").touch()
    copy_store(source, tmp_path / "copy", fork=False)
    assert notes.exists()


def test_of_two_copies_to_one_place_the_earlier_gives_way(writer, tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.store.blobs._MOST_AT_ONCE", 2)

    def overtake(done, total):
        if done == 2:
            writer.commit("AB", final=True)
            copy_store(writer.store, tmp_path / "copy", fork=False)

    with pytest.raises(StreamerError, match="another `copy` has taken over"):
        copy_store(writer.store, tmp_path / "copy", False, overtake)
    assert verify(Store.existing(tmp_path / "copy"), writer.needs).problems == []


def test_no_command_may_write_over_a_stores_file_or_its_own_input(writer, tmp_path):
    folder = writer.store.folder
    (tmp_path / "link").symlink_to(folder / "store.json")
    (tmp_path / "models").symlink_to(folder / "models")
    (tmp_path / "data").mkdir()
    (books := tmp_path / "data/books.csv").touch()
    (tmp_path / "twin").hardlink_to(books)
    for out in ("store/store.json", "store/journal/p/new.parquet", "link", "models/x"):
        with pytest.raises(StreamerError, match="belongs to the store"):
            check_out(tmp_path / out, [])
    for out, given in [(books, books), (tmp_path / "twin", books), (books, books.parent)]:
        with pytest.raises(StreamerError, match="both read and written"):
            check_out(out, [None, given])
    (folder / "report.html").touch()
    check_out(folder / "report.html", [folder])
    (model := books.with_suffix(".safetensors")).touch()
    check_out(model, [books.parent])
    check_out(tmp_path / "data/new.parquet", [books.parent])
