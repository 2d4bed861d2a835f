"""The store on a real S3 server, also when the way to it misbehaves."""

import logging
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from streamer import load_model
from streamer.errors import Fenced, StreamerError
from streamer.store.blobs import Folder, Unavailable
from streamer.store.commits import CommitLog
from streamer.store.compaction import compact
from streamer.store.copying import copy_store
from streamer.store.locations import open_blobs
from streamer.store.manifest import TABLES, Commit, Manifest
from streamer.store.presence import Presence, announce_change
from streamer.store.requests import Request
from streamer.store.snapshots import Snapshots
from streamer.store.store import Store
from streamer.store.upkeep import Upkeep
from streamer.store.verifying import verify
from tests.s3 import ACCESS_KEY, BUCKET, SECRET_KEY, Cut, error, new_location
from tests.stores.building import Writer, seqs

pytestmark = pytest.mark.slow


@pytest.fixture
def location(s3):
    return new_location()


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr("streamer.store.presence.POLL_SECONDS", 0.1)
    monkeypatch.setattr("streamer.store.store._RETRY_SECONDS", 0.1)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def once(fault, method, path):
    """A fault for the first request of its kind only."""
    left = [fault]

    def apply(request, forward):
        if left and request.command == method and path in request.path:
            return left.pop()(forward)
        return forward()

    return apply


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_a_bucket_and_a_folder_hold_blobs_alike(kind, location, tmp_path):
    blobs = Folder(tmp_path) if kind == "folder" else open_blobs(Path(location))
    assert [blobs.put("a/b+c.d", content) for content in (b"0123", b"01234")] == [True, False]
    blobs.put("ab/c", b"5")
    ranges = [(0, None), (1, 3), (2, 99), (9, 99)]
    assert [blobs.get("a/b+c.d", *each) for each in ranges] == [b"0123", b"12", b"23", b""]
    assert (blobs.list("a/"), len(blobs.list("")), blobs.list("b/")) == ({"a/b+c.d"}, 2, set())
    blobs.delete("a/b+c.d")
    blobs.delete("a/b+c.d")
    with pytest.raises(FileNotFoundError):
        blobs.get("a/b+c.d")


def test_of_writers_that_race_for_a_name_one_wins(location):
    blobs = open_blobs(location)
    with ThreadPoolExecutor(6) as pool:
        for name in map(str, range(3)):
            won = list(pool.map(blobs.put, [name] * 6, [b"%d" % each for each in range(6)]))
            assert sum(won) == 1 and blobs.get(name) == b"%d" % won.index(True)


def test_a_listing_is_followed_through_its_pages(location, s3):
    blobs = open_blobs(location)
    for number in range(7):
        blobs.put(f"many/{number}", b"x")
    blobs.client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=3)
    )
    s3.requests.clear()
    assert sorted(blobs.list("many/")) == [f"many/{number}" for number in range(7)]
    assert len(s3.requests) == 3


@pytest.mark.parametrize(
    "fault",
    [lambda forward: forward() and None, lambda forward: error(409, "ConditionalRequestConflict")],
    ids=["answer lost", "409"],
)
def test_a_commit_that_had_to_be_repeated_counts_once_and_fences_nobody(fault, location, s3):
    with Store.serving(location, alone=True) as store:
        writer = Writer(store)
        s3.fault = once(fault, "PUT", "/commits/")
        s3.requests.clear()
        writer.commit("A")
        assert sum(method == "PUT" and "/commits/" in path for method, path in s3.requests) == 2
        writer.commit("A")
    assert seqs(Store.existing(location).scan("journal")) == {"A": [0, 1]}


def test_an_owner_is_fenced_and_its_rows_are_gone(location, small_files):
    sleeper = Writer(Store(location))
    owner = Writer(store := Store(location))
    for _ in range(4):
        owner.commit("AB" * 20)
    with pytest.raises(Fenced):
        sleeper.commit("A")
    compact(store, owner.log, set())
    assert seqs(Store(location).scan("journal")) == owner.expected()
    assert store.blobs.list("journal/") == store.manifest("p").files.keys()


def test_a_server_that_ignores_the_condition_is_refused(location, s3, s3_server):
    direct = s3_server.client()

    def overwriting(request, forward):
        if request.command == "PUT":
            direct.delete_object(Bucket=BUCKET, Key=request.path.removeprefix(f"/{BUCKET}/"))
        return forward()

    s3.fault = overwriting
    with pytest.raises(StreamerError, match="ignores If-None-Match"):
        Store.serving(location, alone=False).__enter__()
    assert open_blobs(location).list("") == set()


def test_a_replay_and_replicas_exclude_each_other_but_the_killed_exclude_nobody(
    location, quick_polls, monkeypatch
):
    replicas = [Store.serving(location, alone=False) for _ in range(2)]
    with replicas[0], replicas[1], pytest.raises(StreamerError, match="is in use"):
        Store.serving(location, alone=True).__enter__()
    with Store.serving(location, alone=True), pytest.raises(StreamerError, match="is in use"):
        Store.serving(location, alone=False).__enter__()
    monkeypatch.setattr("streamer.store.presence.ANSWER_SECONDS", 0.3)
    open_blobs(location).put("processes/replica-killed", b"running")
    with Store.serving(location, alone=True) as store:
        assert len(store.blobs.list("processes/")) == 1


def test_replicas_hear_of_each_others_changes_and_idle_on_one_read(location, s3, quick_polls):
    with ExitStack() as stack:
        one, other = (stack.enter_context(Store.serving(location, alone=False)) for _ in range(2))
        writer = Writer(one)
        other.policy()
        one.amend(lambda policy: replace(policy, paused=True))
        one.requests.submit(request := Request("night", "adapt", "operator", ("A",), 0))
        eventually(lambda: other.policy().paused and other.requests.open())
        other.requests.close(request)
        eventually(lambda: not one.requests.open())
        one.placements.amend(lambda old: old | {"A": ("p", "q")})
        one.announce()
        eventually(lambda: other.announced_placements().get("A") == ("p", "q"))
        upkeep = Upkeep(one, dict)
        upkeep.run([writer.log])

        def is_idle():
            s3.requests.clear()
            while len(s3.requests) < 6:
                one.policy()
                one.requests.open()
                one.announced_placements()
                upkeep.run([writer.log])
                time.sleep(0.01)
            return set(s3.requests) == {("GET", location.removeprefix("s3:/") + "/changed")}

        eventually(is_idle)


def test_a_start_and_a_claim_wait_for_the_listings_of_all_tables_at_once(location, s3):
    together = threading.Barrier(len(TABLES), timeout=5)

    def meeting(request, forward):
        if any(f"store%2F{table}%2F" in request.path for table in TABLES):
            together.wait()
        return forward()

    s3.fault = meeting
    s3.requests.clear()
    with Store.serving(location, alone=False) as store:
        CommitLog(store, "p").claim()
    assert sum("store%2Fjournal%2F" in path for _, path in s3.requests) == 2


def test_in_an_outage_writes_wait_and_reads_come_from_memory(location, s3, quick_polls):
    with Store.serving(location, alone=False) as store, ThreadPoolExecutor(2) as pool:
        writer = Writer(store)
        writer.commit("A")
        request = Request("night", "adapt", "schedule", ("A",), 0)
        s3.fault = lambda request, forward: error(503, "SlowDown")
        with pytest.raises(Unavailable):
            store.requests.submit(request, patient=False)
        assert store.requests.open() == []
        assert (store.requests.unanswered(request), store.policy().paused) == (["A"], False)
        s3.requests.clear()
        writes = [pool.submit(store.requests.submit, request), pool.submit(writer.log.commit, b"1")]
        eventually(lambda: sum(method == "PUT" for method, _ in s3.requests) > 6)
        assert not any(each.done() for each in writes)
        s3.fault = None
        assert [each.result() for each in writes] == [None, None]
        store.requests.mark_running(request)
        reader = Store.existing(location)
        assert reader.latest("p").state == b"1"
        assert reader.requests.progress("night").state == "running"
        s3.fault = lambda request, forward: error(403, "ExpiredToken")
        store.give_up()
        with pytest.raises(Unavailable, match=r"403 \(ExpiredToken\)"):
            writer.log.commit(b"never")


def cut(forward):
    status, headers, body = forward()
    return status, headers, Cut(body)


@pytest.mark.parametrize(
    "fault",
    [
        lambda forward: error(503, "SlowDown"),
        lambda forward: error(400, "RequestTimeout"),
        lambda forward: (502, {}, b"<html>Bad Gateway</html>"),
        lambda forward: forward() and None,
        cut,
    ],
    ids=["503", "request timeout", "gateway", "answer lost", "download cut"],
)
def test_a_copy_and_its_check_outlast_three_faults_of_every_request(
    fault, location, s3, tmp_path, monkeypatch
):
    monkeypatch.setattr("streamer.store.s3._FIRST_WAIT_SECONDS", 0.001)
    with Store.serving(tmp_path / "store", alone=True) as store:
        writer = Writer(store)
        store.save(base := load_model())
        store.amend(lambda policy: replace(policy, bases=(base.id,)))
        writer.commit("AB", final=True)
    tries = Counter()

    def three_times(request, forward):
        tries[request.command, request.path] += 1
        return fault(forward) if tries[request.command, request.path] % 4 else forward()

    s3.fault = three_times
    copy_store(store, location, fork=False)
    assert verify(Store.existing(location), writer.needs).problems == []
    copy_store(Store.existing(location), tmp_path / "back", fork=False)
    assert seqs(Store.existing(tmp_path / "back").scan("journal")) == writer.expected()


def test_a_reader_gives_up_in_the_end_and_at_once_if_it_is_refused(location, s3, monkeypatch):
    monkeypatch.setattr("streamer.store.s3._FIRST_WAIT_SECONDS", 0.001)
    s3.fault = lambda request, forward: error(503, "SlowDown")
    with pytest.raises(StreamerError, match=r"503 \(SlowDown\)"):
        Store.existing(location)
    s3.fault = lambda request, forward: error(403, "AccessDenied")
    s3.requests.clear()
    with pytest.raises(StreamerError, match=r"403 \(AccessDenied\)"):
        Store.existing(location)
    assert len(s3.requests) == 1


def test_a_serving_process_tries_twice_and_leaves_the_waiting_to_its_caller(location, s3):
    with Store.serving(location, alone=False) as store:
        s3.fault = lambda request, forward: error(503, "SlowDown")
        with pytest.raises(Unavailable):
            store.blobs.get("wanted")
        s3.fault = None
    assert sum(path.endswith("/wanted") for _, path in s3.requests) == 2


@pytest.fixture
def credentials_expire(monkeypatch):
    """Keys that botocore renews from the environment at each request, as they are about to end."""

    def expire(in_seconds):
        moment = datetime.now(UTC) + timedelta(seconds=in_seconds)
        monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", moment.isoformat())

    expire(300)
    return expire


def test_expired_credentials_are_named(location, credentials_expire):
    credentials_expire(-1)
    with pytest.raises(StreamerError, match="credentials for S3 have expired"):
        Store.existing(location)


def test_requests_are_heard_of_after_credentials_had_expired(
    location, credentials_expire, quick_polls
):
    with Store.serving(location, alone=False) as store, capture_logs() as logged:
        Writer(store)
        credentials_expire(-1)
        eventually(lambda: "have expired" in str(logged))
        credentials_expire(300)
        Store(location).requests.submit(Request("late", "adapt", "operator", ("A",), 0))
        eventually(store.requests.open)


def test_a_file_of_credentials_is_read_again_once_they_have_expired(
    location, s3, tmp_path, monkeypatch
):
    def renew(token):
        keys = f"aws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}"
        (tmp_path / "keys").write_text(f"[default]\n{keys}\n{token}")

    def refuse_the_old(request, forward):
        is_old = request.headers["X-Amz-Security-Token"] == "old"
        return error(400, "ExpiredToken") if is_old else forward()

    renew("aws_session_token=old")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3.fault = refuse_the_old
    blobs = open_blobs(location)
    with pytest.raises(Unavailable, match="ExpiredToken"):
        blobs.list("")
    renew("")
    assert blobs.list("") == set()


def test_polling_outlasts_any_error(tmp_path, quick_polls):
    errors = [None, KeyError("odd"), FileNotFoundError(2, "No such key"), MemoryError()]

    def on_poll():
        if errors and (error := errors.pop()):
            raise error

    with Presence(Folder(tmp_path), alone=False) as presence:
        presence.start(lambda: None, on_poll)
        eventually(lambda: not errors)


def test_polls_are_closer_together_for_a_while_after_a_change(tmp_path, advance):
    blobs = Folder(tmp_path)
    announce_change(blobs)  # before the start
    pauses = []

    def wait(seconds):
        pauses.append(seconds)
        advance(seconds)
        if len(pauses) == 2:
            announce_change(blobs)

    presence = Presence(blobs, alone=False)
    presence._closed = SimpleNamespace(is_set=lambda: len(pauses) == 44, wait=wait)
    presence.start(lambda: None, lambda: None)
    eventually(lambda: len(pauses) == 44)
    assert pauses == [2, 2, *[0.25] * 40, 2, 2]


def test_other_partitions_are_read_at_the_same_time():
    """One after another, the reads would hold up each move for seconds."""
    names = [f"kafka-books-{number}" for number in range(8)]
    all_have_begun = threading.Barrier(len(names), timeout=30)
    asked = []

    def latest(partition):
        all_have_begun.wait()
        asked.append(partition)
        return Commit(Manifest(partition))

    snapshots = Snapshots(SimpleNamespace(latest=latest, load=None))
    assert snapshots.several(names) == snapshots.several(names, max_age_seconds=60) == {}
    assert sorted(asked) == names


def test_failures_name_their_cause_and_no_key(location, s3, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    messages = []

    def refused(where, cause):
        with pytest.raises(StreamerError, match=cause) as raised:
            Store.existing(where)
        messages.append(str(raised.value))

    refused(location, "is not a store")
    refused("s3://no-such-bucket/store", "NoSuchBucket")
    refused(f"s3://{ACCESS_KEY}:{SECRET_KEY}@{BUCKET}/store", "give the keys .* as AWS_")
    s3.fault = lambda request, forward: error(400, "Malformed", request.headers["Authorization"])
    refused(location, r"400 \(Malformed\)")
    s3.fault = None
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"wrong-{SECRET_KEY}")
    refused(location, "SignatureDoesNotMatch")
    assert not any(key in f"{messages} {caplog.text}" for key in (ACCESS_KEY, SECRET_KEY))
