import socket
from contextlib import ExitStack

import psutil
import pytest

from streamer.web.access import MOST_MODEL_BYTES
from streamer.web.connections import MOST_CONNECTIONS
from tests.daemons import Daemons
from tests.markets import market, saved


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    return saved(
        market(("A", "B/../C"), 60_000), tmp_path_factory.mktemp("books") / "books.parquet"
    )


@pytest.fixture(scope="module")
def daemon(books, tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("http")) as daemons:
        started = daemons.start("replay", books, "--speed", 1, "--no-adapt", "--metric-symbols", 1)
        started.wait_for_events(100)
        yield started


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Host": "rebound.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_another_origin_can_neither_trigger_nor_read(daemon, headers):
    assert [
        daemon.ask(path, body, headers)[0]
        for path, body in (("/v1/adaptations", {}), ("/v1/status", None), ("/metrics", None))
    ] == [403] * 3


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/adaptations", b"{", 422, "the body is wrong"),
        ("/v1/adaptations", b"[" * 100_000, 422, "the body is wrong"),
        ("/v1/adaptations", {"symbol": "A"}, 422, "unknown field"),
        ("/v1/adaptations", {"rank": 0}, 422, "rank"),
        ("/v1/adaptations", {"symbols": ["Z"]}, 404, "'Z'"),
        ("/v1/adaptations", {"symbols": []}, 422, "length >= 1"),
        ("/v1/adaptations/..", None, 404, "no request"),
        ("/v1/rollbacks", {}, 422, "symbol"),
        ("/v1/exclusions", {"symbol": "A", "first_ns": 2, "last_ns": 1}, 422, "ends before"),
        ("/v1/base", b"garbage", 409, "not a lob-streamer model"),
        ("/v1/verdicts?limit=x", None, 422, "limit"),
        ("/v1/predictions?symbol=Z", None, 404, "'Z'"),
    ],
)
def test_a_wrong_request_is_told_why(daemon, path, body, status, cause):
    answered, answer = daemon.ask(path, body)
    assert answered == status and cause in answer["detail"]


def test_idle_connections_use_up_no_more_files_and_shut_nobody_out(daemon):
    process = psutil.Process(daemon.process.pid)
    before, post = (
        process.num_fds(),
        b"POST /v1/pause HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
    )
    unfinished = (b"", b"GET /metrics HT", post)
    with ExitStack() as idle:
        for number in range(2 * MOST_CONNECTIONS):
            connection = idle.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
            connection.sendall(unfinished[number % 3])
        assert daemon.ask("/healthz")[0] == 200
        assert process.num_fds() < before + MOST_CONNECTIONS + 20
    assert not daemon.get("/v1/policy")["paused"] and "Traceback" not in daemon.output()


def test_stalled_uploads_take_bounded_memory_and_shut_no_other_out(daemon):
    process = psutil.Process(daemon.process.pid)
    before = process.memory_info().rss
    head = (
        f"POST /v1/base HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MOST_MODEL_BYTES}\r\n\r\n"
    )
    with ExitStack() as stalled:
        for _ in range(30):
            connection = stalled.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
            connection.sendall(head.encode() + bytes(MOST_MODEL_BYTES - 1))
        assert process.memory_info().rss - before < 150 << 20
        assert "not a lob-streamer model" in daemon.ask("/v1/base", bytes(1 << 20))[1]["detail"]
    assert "Traceback" not in daemon.output()


def test_a_large_body_is_refused_unread(daemon):
    assert daemon.ask("/v1/adaptations", b"", {"Content-Length": str(10**9)})[0] == 413


def test_the_operators_commands_reach_the_policy(daemon):
    stretch = ("B/../C", "2024-01-02T10:00", "2024-01-02T12:00+01:00")
    for command in (("pause",), ("pin", "B/../C"), ("exclude", *stretch)):
        daemon.command(*command)
    policy = daemon.get("/v1/policy")
    assert (policy["paused"], policy["pinned"]) == (True, ["B/../C"])
    assert [each["last_ns"] - each["first_ns"] for each in policy["excluded"]] == [3600 * 10**9]
    assert "pinned" in daemon.command("adapt", "B/../C").stdout
    for command in (("resume",), ("unpin", "B/../C"), ("exclude", *stretch, "--undo")):
        daemon.command(*command)
    assert daemon.get("/v1/policy") == policy | {"paused": False, "pinned": [], "excluded": []}


def test_off_loopback_all_but_metrics_and_health_needs_the_token_and_triggers_coalesce(
    books, daemons
):
    daemon = daemons.start(
        "replay", books, "--speed", 20, "--no-adapt", host="0.0.0.0", token="s3cret"
    ).ready()
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Host": "desk/metrics?"}):
        assert [
            daemon.ask(path, None, headers)[0] for path in ("/metrics", "/healthz", "/readyz")
        ] == [200] * 3
        assert {
            daemon.ask(path, None, headers)[0]
            for path in ("/", "/v1/status", "/v1/predictions", "/other")
        } == {401}
        assert daemon.ask("/v1/adaptations", {}, headers)[0] == 401
    daemon.wait_for_events(7000)
    assert len({daemon.ask("/v1/adaptations", {})[1]["id"] for _ in range(10)}) == 1
    statuses = [daemon.ask("/v1/adaptations", {"rank": rank})[0] for rank in range(1, 41)]
    assert statuses[:31] == [202] * 31 and statuses[-1] == 429
    daemon.stop()
    assert "s3cret" not in daemon.output()
