"""The endpoints and the operator's commands, against a daemon in this process."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from adapters.model import Model
from streamer import clock, load_model
from streamer.errors import StreamerError
from streamer.web import server
from streamer.web.access import MOST_MODEL_BYTES, Access
from streamer.web.api import application
from streamer.web.connections import MOST_CONNECTIONS
from streamer.web.observer import Observer
from tests.daemons import wait_for
from tests.local import ask, live, submit, swapping
from tests.web.rigs import HORIZONS, MANUAL, TOKEN, InProcess, books, in_process

ODD = "B/../C"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with in_process(tmp_path_factory.mktemp("http"), swapping(), adapt=False) as daemon:
        daemon.serve(books(["A", ODD], 3_100))
        yield daemon


@pytest.fixture
def own_daemon(tmp_path):
    with in_process(tmp_path, swapping(), adapt=False) as daemon:
        daemon.serve(books(["A", "B"], 3_100))
        yield daemon


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Host": "rebound.example"},
        {"Host": "rebound.example", "Sec-Fetch-Site": "same-origin"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_another_origin_can_neither_trigger_nor_read(daemon, headers):
    asked = (("/v1/adaptations", {}), ("/v1/status", None), ("/metrics", None))
    assert [daemon.ask(path, body, headers)[0] for path, body in asked] == [403] * 3


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/adaptations", b"{", 422, "the body is wrong"),
        pytest.param("/v1/adaptations", b"[" * 100_000, 422, "the body is wrong", id="nested"),
        ("/v1/adaptations", {"symbol": "A"}, 422, "unknown field"),
        ("/v1/adaptations", {"rank": 0}, 422, "rank"),
        ("/v1/adaptations", {"symbols": ["Z"]}, 404, "'Z'"),
        ("/v1/adaptations", {"symbols": []}, 422, "length >= 1"),
        ("/v1/adaptations/..", None, 404, "no request"),
        ("/v1/forget", {"symbols": []}, 422, "length >= 1"),
        ("/v1/forget", {}, 422, "symbols"),
        ("/v1/forget", {"symbols": ["A", "Z"]}, 404, "'Z'"),
        ("/v1/rollbacks", {}, 422, "symbol"),
        ("/v1/rollbacks", {"symbol": "A", "expected_model": "x"}, 409, "serves now, not x"),
        ("/v1/rollbacks", {"symbol": "A", "to_model": "x"}, 409, "to no model, not to x"),
        ("/v1/exclusions", {"symbol": "A", "first_ns": 2, "last_ns": 1}, 422, "ends before"),
        ("/v1/exclusions", {"symbol": "A", "first_ns": 1, "last_ns": 2}, 409, "no event"),
        ("/v1/exclusions", {"symbol": "A", "first_ns": 1, "last_ns": 2**63 - 1}, 409, "from now"),
        ("/v1/exclusions", {"symbol": "A", "first_ns": -(10**20), "last_ns": 1}, 422, "1970"),
        ("/v1/pins", {"symbol": "A", "expected_model": "x"}, 409, "serves now, not x"),
        ("/v1/adaptations", {"expected_model": "x"}, 409, "serves now, not x"),
        ("/v1/forecasts?symbol=A&horizon=2s", None, 404, "100ms, 1s, 5s, 30s"),
        ("/v1/base", b"garbage", 409, "not a lob-streamer model"),
        ("/v1/base?packaged=true", b"garbage", 422, "not both"),
        ("/v1/verdicts?limit=x", None, 422, "limit"),
        ("/v1/predictions?symbol=Z", None, 404, "'Z'"),
        ("/v1/scores?symbol=Z", None, 404, "'Z'"),
        ("/static/api.py", None, 404, "no such file"),
    ],
)
def test_a_wrong_request_is_told_why_and_changes_nothing(daemon, path, body, status, cause):
    answered, answer = daemon.ask(path, body)
    assert answered == status
    assert cause in answer["detail"]
    assert daemon.get("/v1/requests") == []


@pytest.mark.parametrize("damage", ["a tensor is missing", "weights are NaN"])
def test_a_base_that_cannot_serve_is_refused_before_it_is_stored(daemon, damage):
    sound = load_model()
    weights = dict(sound.weights)
    if damage == "a tensor is missing":
        del weights["0.w1"]
    else:
        weights["0.w1"] = np.full_like(weights["0.w1"], np.nan)
    before = daemon.get("/v1/policy"), sorted((daemon.daemon.store.folder / "models").iterdir())
    status, answer = daemon.ask("/v1/base", Model(sound.card, weights).to_bytes())
    assert status == 409
    assert re.search("0.w1|finite", answer["detail"])
    after = daemon.get("/v1/policy"), sorted((daemon.daemon.store.folder / "models").iterdir())
    assert after == before


@pytest.mark.slow
def test_idle_connections_use_up_no_more_files_and_shut_nobody_out(daemon):
    process = psutil.Process()
    before = process.num_fds()
    post = b"POST /v1/pause HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    unfinished = (b"", b"GET /metrics HT", post)
    made = 2 * MOST_CONNECTIONS
    with ExitStack() as idle:
        for number in range(made):
            connection = idle.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
            connection.sendall(unfinished[number % 3])
        assert daemon.ask("/healthz")[0] == 200
        assert not daemon.get("/v1/policy")["paused"]
        assert process.num_fds() - made < before + MOST_CONNECTIONS + 20


@pytest.mark.slow
def test_stalled_uploads_take_bounded_memory_and_shut_no_other_out(daemon):
    process = psutil.Process()
    head = (
        f"POST /v1/base HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MOST_MODEL_BYTES}\r\n\r\n"
    )
    unfinished = head.encode() + bytes(MOST_MODEL_BYTES - 1)
    before = process.memory_info().rss
    with ExitStack() as stalled:
        for _ in range(30):
            connection = stalled.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
            connection.sendall(unfinished)
        assert process.memory_info().rss - before < 150 << 20
        assert "not a lob-streamer model" in daemon.ask("/v1/base", bytes(1 << 20))[1]["detail"]


def test_a_large_body_is_refused_unread(daemon):
    assert daemon.ask("/v1/adaptations", b"", {"Content-Length": str(10**9)})[0] == 413


@pytest.mark.slow
def test_a_store_that_hangs_leaves_the_status_and_the_metrics_answering(daemon, monkeypatch):
    answers = threading.Event()
    waiting = []

    def hang(*_, **__):
        waiting.append(1)
        answers.wait()
        return []

    monkeypatch.setattr(daemon.daemon.store.requests, "verdicts", hang)
    with ThreadPoolExecutor(50) as clients:
        try:
            for _ in range(50):
                clients.submit(daemon.ask, "/v1/verdicts")
            wait_for(lambda: len(waiting) >= 8)
            assert daemon.ask("/v1/overview")[0] == daemon.ask("/metrics")[0] == 200
            assert len(waiting) == 8
        finally:
            answers.set()


def test_the_latest_prediction_is_the_stored_one_field_for_field(daemon):
    (latest,) = daemon.get("/v1/predictions?symbol=A")
    stored = list(daemon.daemon.store.scan("predictions", symbol="A"))[-1][-1:]
    stored = stored.set_column(1, "ts", stored["ts"].cast("int64")).to_pylist()[0]
    assert latest == stored
    assert all(isinstance(latest[f"expected_bps_{name}"], float) for name in HORIZONS)


@pytest.mark.slow
def test_the_operators_commands_reach_the_policy(own_daemon, command):
    stretch = ("A", "2024-01-02T09:00", "2024-01-02T11:00+01:00")
    with own_daemon.working():
        for arguments in (["pause"], ["pin", "A"], ["exclude", *stretch]):
            command(own_daemon, *arguments)
        policy = own_daemon.get("/v1/policy")
        assert policy["paused"]
        assert policy["pinned"] == ["A"]
        assert [each["last_ns"] - each["first_ns"] for each in policy["excluded"]] == [3600 * 10**9]
        assert re.search("A: skipped.*pinned", command(own_daemon, "adapt", "A"))
        for arguments in (["resume"], ["unpin", "A"], ["exclude", *stretch, "--undo"]):
            command(own_daemon, *arguments)
    assert own_daemon.get("/v1/policy") == policy | {"paused": False, "pinned": [], "excluded": []}


@pytest.mark.slow
def test_adapt_rollback_and_forget_print_their_verdicts(own_daemon, command):
    base = own_daemon.status()["base"]
    with own_daemon.working():
        assert "A: swapped" in command(own_daemon, "adapt", "--symbol", "A")
        adapter, first = json.loads(command(own_daemon, "models", "--symbol", "A", "--json"))
        assert (adapter["serving"], first["model"]) == (True, base)
        with pytest.raises(StreamerError, match=f"{adapter['model']} serves now, not {base}"):
            command(own_daemon, "rollback", "A", "--expected-model", base)
        command(own_daemon, "pin", "A")
        with pytest.raises(StreamerError, match=r"A: skipped\. Its model is pinned"):
            command(own_daemon, "rollback", "A")
        command(own_daemon, "unpin", "A")
        assert f"{base} serves from seq" in command(own_daemon, "rollback", "A")
        assert "B: forgotten" in command(own_daemon, "forget", "B")
    assert list(own_daemon.symbols()) == ["A"]


@pytest.mark.slow
def test_a_rollback_that_waits_is_refused_if_the_model_changes_first(own_daemon):
    confirmed = ask(own_daemon.replay, "adapt", "A").model
    body = {"symbol": "A", "expected_model": confirmed}
    first = own_daemon.ask("/v1/rollbacks", {"symbol": "A"})[1]["id"]
    second = own_daemon.ask("/v1/rollbacks", body)[1]["id"]
    ask(own_daemon.replay, "adapt", "B")
    verdicts = [own_daemon.get(f"/v1/rollbacks/{name}")["verdicts"][0] for name in (first, second)]
    assert sorted(verdict["outcome"] for verdict in verdicts) == ["failed", "rolled_back"]


@pytest.mark.slow
def test_a_pin_is_taken_back_if_a_swap_comes_while_it_is_stored(own_daemon, monkeypatch):
    store = own_daemon.daemon.store
    amend = store.amend

    def swap_first(change):
        monkeypatch.undo()
        ask(own_daemon.replay, "adapt", "A")
        return amend(change)

    body = {"symbol": "A", "expected_model": own_daemon.status()["base"]}
    monkeypatch.setattr(store, "amend", swap_first)
    assert own_daemon.ask("/v1/pins", body)[0] == 409
    assert own_daemon.get("/v1/policy")["pinned"] == []


def test_a_pin_is_taken_back_if_another_replica_swaps_before_it_hears_of_it(tmp_path, monkeypatch):
    with (
        live(tmp_path, swapping(), adapt=False) as owner,
        live(tmp_path, adapt=False) as other,
        server.bind("127.0.0.1:0") as listener,
        server.serving(other.daemon, listener),
    ):
        owner.serve(books(["A"], 3_100))
        owner.settle()
        unpinned = owner.daemon.store.policy()
        monkeypatch.setattr(owner.daemon.store, "policy", lambda: unpinned)

        def swap_meanwhile(seconds):
            if seconds > 1:
                submit(owner.daemon, "adapt")
                owner.settle()
                clock.advance(seconds)

        monkeypatch.setattr("streamer.web.actions.time", Mock(sleep=swap_meanwhile))
        asked = InProcess(other, listener.getsockname()[1], None)
        body = {"symbol": "A", "expected_model": unpinned.bases[0]}
        status, refusal = asked.ask("/v1/pins", body)
        assert status == 409
        assert refusal["detail"].startswith("the model has changed: adapter-")
        assert asked.get("/v1/policy")["pinned"] == []


@pytest.mark.slow
def test_a_store_moves_to_another_base_and_back_to_the_packaged_one(own_daemon, command, tmp_path):
    packaged = load_model()
    other = Model(packaged.card, {name: 0.9 * each for name, each in packaged.weights.items()})
    (path := tmp_path.parent / "other.safetensors").write_bytes(other.to_bytes())
    for arguments, wanted in (([path], other), (["--packaged"], packaged)):
        assert f"The base is now {wanted.id}" in command(own_daemon, "base", *arguments)
        own_daemon.settle()
        assert {each["model"] for each in own_daemon.symbols().values()} == {wanted.id}
    with pytest.raises(StreamerError, match="either a model file or --packaged"):
        command(own_daemon, "base")


@pytest.mark.slow
def test_off_loopback_all_but_monitoring_needs_the_token(tmp_path, command):
    with in_process(tmp_path, host="0.0.0.0", token=TOKEN) as daemon:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Host": "desk/metrics?"}):
            for path in ("/metrics", "/healthz", "/readyz", "/static/main.js"):
                assert daemon.ask(path, None, headers)[0] == 200
            for path in ("/", "/v1/status", "/v1/overview", "/v1/rejects", "/other"):
                assert daemon.ask(path, None, headers)[0] == 401
            assert daemon.ask("/v1/adaptations", {}, headers)[0] == 401
        # A token from a file ends in a line break.
        assert "No book has arrived" in command(daemon, "status", "--token", f"{TOKEN}\n")


@pytest.mark.slow
def test_repeats_of_an_open_request_share_it_and_the_open_ones_are_bounded(own_daemon):
    assert len({own_daemon.ask("/v1/adaptations", {})[1]["id"] for _ in range(3)}) == 1
    statuses = [own_daemon.ask("/v1/adaptations", {"rank": rank})[0] for rank in range(1, 33)]
    assert statuses == [202] * 31 + [429]


def test_the_manual_lists_every_endpoint_with_what_it_takes(daemon):
    from streamer.web import actions

    app = application(Observer(daemon.daemon), Access(True, None))
    bodies = {
        "/v1/adaptations": actions.AdaptBody,
        "/v1/rollbacks": actions.RollbackBody,
        "/v1/forget": actions.ForgetBody,
        "/v1/pause": actions.PauseBody,
        "/v1/pins": actions.PinBody,
        "/v1/exclusions": actions.ExclusionBody,
    }
    served = {}
    for path, methods in app.openapi()["paths"].items():
        for method, operation in methods.items():
            query = {
                each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"
            }
            fields = getattr(bodies.get(path), "__struct_fields__", ())
            served[f"{method.upper()} {path}"] = query.union(fields)
    for pages_own in ("/", "/static/{name}", "/v1/overview"):
        del served[f"GET {pages_own}"]
    for alias in ("/v1/rollbacks/{id}", "/v1/forget/{id}"):
        del served[f"GET {alias}"]
    rows = re.findall(r"^\| `((?:GET|POST) \S+)` \|([^|]*)\|", MANUAL, re.M)
    assert {request: set(re.findall(r"`\??(\w+)", takes)) for request, takes in rows} == served
