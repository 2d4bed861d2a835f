"""Fencing, crashes, and what a commit costs."""

import contextlib
import errno
import itertools
import os
from pathlib import Path

import pyarrow.dataset as ds
import pytest

from streamer.errors import Fenced, StreamerError
from streamer.store.blobs import Folder
from streamer.store.commits import CommitLog
from streamer.store.compaction import compact
from streamer.store.requests import Request, Verdict
from streamer.store.store import Store
from tests.stores.building import Counting, Crash, Writer, fragile, rot, seqs


def verdict(request, symbol, outcome="kept", decided_ns=0):
    asked = {"request": request, "symbol": symbol, "trigger": "operator"}
    return Verdict(**asked, outcome=outcome, reason="", decided_ns=decided_ns)


def test_an_owner_that_slept_cannot_commit_even_where_its_number_was_pruned(store):
    sleeper = Writer(Store(store.location))
    owner = Writer(store)
    for number in range(20):
        with pytest.raises(Fenced):
            sleeper.commit("A", state=b"stale")
        owner.commit("A", state=b"%d" % number)
    assert Store(store.location).latest("p").state == b"19"
    assert len(list((store.folder / "commits/p").iterdir())) == 8
    assert ds.dataset(store.folder / "journal").to_table()["seq"].to_pylist() == list(range(20))


def test_an_owner_that_is_fenced_just_after_its_commit_leaves_that_commits_files(
    store, monkeypatch
):
    writer = Writer(store)
    put = Folder.put

    def put_then_lose_the_partition(blobs, name, content):
        done = put(blobs, name, content)
        if name == "commits/p/000000000002":
            CommitLog(Store(store.location), "p").claim()
        return done

    monkeypatch.setattr(Folder, "put", put_then_lose_the_partition)
    with pytest.raises(Fenced):
        writer.commit("AA")
    assert seqs(store.scan("journal")) == {"A": [0, 1]}


def test_a_crash_at_any_step_loses_and_repeats_nothing(tmp_path, monkeypatch, small_files):
    steps = fragile(monkeypatch, "link", "unlink")
    for crash_at in itertools.count():
        path = tmp_path / str(crash_at)
        crashed = True
        with contextlib.suppress(Crash), Store.serving(path, alone=True) as store:
            writer = Writer(store)
            writer.commit("AB", state=b"1", attach={"part": b"1"})
            writer.commit("AB", state=b"2", attach={"part": b"2"})
            steps.left = crash_at
            writer.commit("AB", state=b"3", attach={"part": b"3"})
            compact(store, writer.log, set())
            crashed = False
        steps.left = float("inf")
        with Store.serving(path, alone=True) as store:
            last = CommitLog(store, "p").claim()
            assert last.attachments == {"part": last.state}
            whole = {symbol: list(range(int(last.state))) for symbol in "AB"}
            assert seqs(store.scan("journal")) == whole
            assert seqs([ds.dataset(path / "journal").to_table()]) == whole
            assert len(list(path.glob("state/p/*"))) == 1
            assert not list(path.rglob(".*"))
        if not crashed:
            break
    assert crash_at > 10


def test_a_commit_does_not_grow_with_the_store_or_with_its_attachments(tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.store.manifest._MOST_CHANGES", 12)
    monkeypatch.setattr("streamer.store.manifest._RECENT_FILES", 6)
    store = Store(tmp_path)
    writer = Writer(store)
    writer.commit("A", attach={"quiet": os.urandom(100_000)})
    sizes = []
    for _ in range(100):
        writer.commit("A")
        sizes.append(max(tmp_path.glob("commits/p/*")).stat().st_size)
    assert max(sizes[50:]) < 1.2 * max(sizes[:20]) < 2_000
    reader = Store(tmp_path)
    assert seqs(reader.scan("journal")) == writer.expected()
    assert len(reader.latest("p").attachments["quiet"]) == 100_000
    assert len(list(tmp_path.glob("state/p/*"))) == 2  # the attachment and one catalog


def test_the_requests_of_a_commit_do_not_grow_with_its_symbols(tmp_path):
    def requests(symbols):
        path = tmp_path / str(len(symbols))
        store = Store(path, blobs := Counting(Folder(path)))
        writer = Writer(store)
        writer.commit(symbols, verdicts=[verdict("night", symbol) for symbol in symbols])
        CommitLog(store, "p").claim()
        return blobs.requests

    assert requests([f"S{number}" for number in range(500)]) == requests(["S"])


def test_a_request_is_queued_runs_and_is_done_for_every_process(store):
    other = Store(store.location).requests
    writer = Writer(store)
    request = Request("night", "adapt", "operator", ("A", "B"), 0)
    store.requests.submit(request)
    assert other.progress("night").state == "queued"
    store.requests.mark_running(request)
    assert (other.progress("night").state, len(other.open())) == ("running", 1)
    writer.commit("", verdicts=[first := verdict("night", "B", "skipped", 1)])
    assert other.unanswered(request) == ["A"]
    writer.commit("", verdicts=[second := verdict("night", "A", "swapped", 2)])
    assert other.is_answered(request)
    other.close(request)
    assert store.requests.open() == []
    assert store.requests.progress("night").state == "done"
    assert store.requests.progress("night").verdicts == [first, second]
    assert other.verdicts() == [second, first]
    assert other.verdicts(limit=1) == other.verdicts(skip=["skipped"]) == other.verdicts("A")
    assert other.progress("../store.json") is other.progress("day") is None


def test_a_rotten_file_of_verdicts_does_not_stop_a_claim(store):
    writer = Writer(store)
    writer.commit("", verdicts=[verdict("old", "A")])
    writer.commit("", verdicts=[kept := verdict("new", "A")])
    rot(min(store.folder.glob("verdicts/p/*")))
    assert Writer(Store(store.location)).store.requests.verdicts() == [kept]


def test_a_request_that_is_closed_unanswered_has_failed(store):
    request = Request("night", "adapt", "operator", ("A",), 0)
    store.requests.submit(request)
    store.requests.close(request)
    assert store.requests.progress("night").state == "failed"


def test_a_request_is_known_while_another_thread_closes_it(store, monkeypatch):
    requests = store.requests
    request = Request("night", "adapt", "operator", ("A",), 0)
    requests.submit(request)
    Writer(store).commit("", verdicts=[verdict("night", "A")])
    monkeypatch.setattr(requests, "refresh", lambda: requests.close(request))
    assert requests.progress("night").state == "done"


def test_a_file_that_nfs_calls_stale_counts_as_missing(tmp_path, monkeypatch):
    def stale(path, *arguments, **options):
        raise OSError(errno.ESTALE, "Stale file handle", str(path))

    blobs = Folder(tmp_path)
    blobs.put("a/b", b"content")
    with monkeypatch.context() as patch:
        for owner, name in ((Path, "open"), (Path, "unlink"), (os, "scandir")):
            patch.setattr(owner, name, stale)
        with pytest.raises(FileNotFoundError):
            blobs.get("a/b")
        blobs.delete("a/b")
        assert blobs.list("a/") == set()


def test_a_foreign_folder_a_later_format_and_a_second_replay_are_refused(tmp_path, store):
    with pytest.raises(StreamerError, match="neither empty nor a store"):
        Store.serving(tmp_path, alone=True).__enter__()
    with pytest.raises(StreamerError, match="is in use"):
        Store.serving(store.location, alone=True).__enter__()
    with pytest.raises(StreamerError, match="not gs://"):
        Store.existing("gs://bucket/prefix")
    (store.folder / "store.json").write_text('{"format": 4}')
    with pytest.raises(StreamerError, match="needs a newer"):
        Store.existing(store.location)
