"""The status page as the engineer on call meets it.

Two replicas read Apache Kafka, and Chromium reaches them through nginx with TLS, under a path
prefix and with a token. The tests share all of that, and the last ones take it apart.
"""

import math
import re
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from replay.market.books import BID_PX
from tests.daemons import Daemons
from tests.local import ask, local, swapping
from tests.topics import Topics
from tests.web.rigs import (
    MARKUP,
    TOKEN,
    as_header,
    assert_accessible,
    books,
    feeding,
    program,
    tls_proxy,
)

pytestmark = pytest.mark.slow
# Each test that changes a model has a symbol of its own. All but SPARE have two poor adapters.
SYMBOLS = (MARKUP, "ADAPT", "BACK", "RACE", "SPARE")


@pytest.fixture(scope="module")
def desk_for_line(own_broker, tmp_path_factory):
    """Gives the desk to the test on a line of this file.

    A pytest worker that takes tests over from another may come back to an earlier one. That test
    gets a new desk, since the later ones have changed the old.
    """
    for name in ("openssl", "nginx"):
        program(name)  # or each test would set up a desk only to be skipped
    desk = None
    last_line = math.inf

    def desk_for(line):
        nonlocal desk, last_line
        if line < last_line:
            stack.close()
            desk = stack.enter_context(new_desk(own_broker, tmp_path_factory.mktemp("desk")))
        last_line = line
        return desk

    with ExitStack() as stack:
        yield desk_for


@pytest.fixture
def desk(desk_for_line, request):
    return desk_for_line(request.function.__code__.co_firstlineno)


@contextmanager
def new_desk(own_broker, folder):
    with local(folder / "store", swapping(scale=1.0), adapt=False) as replay:
        for hour, events in ((0, 3_100), (0.1, 100)):
            replay.serve(books(SYMBOLS, events, hour, trades=True, rate=10))
            ask(replay, "adapt", *SYMBOLS[:-1])
        replay.serve(books(SYMBOLS, 1_500, 0.2, trades=True, rate=10))
        replay.daemon.store.amend(lambda policy: replace(policy, paused=True))
    topics = Topics(own_broker.address, partitions=2)
    assert {topics.partition_of(symbol) for symbol in SYMBOLS} == {0, 1}
    with Daemons(folder) as daemons, feeding(topics, SYMBOLS, hour=1) as feed:
        replicas = [daemons.start(*topics.default_flags(), token=TOKEN) for _ in range(2)]
        for replica in replicas:
            replica.token = as_header(TOKEN)

        def owners():
            live = [each for each in replicas[0].symbols().values() if each["state"] == "live"]
            return len(live) == len(SYMBOLS) and len({each["owner"] for each in live}) == 2

        replicas[0].wait_for(owners, 300)
        with tls_proxy(folder, [replica.port for replica in replicas]) as urls:
            yield SimpleNamespace(
                broker=own_broker,
                topics=topics,
                feed=feed,
                store=daemons.store,
                replicas=replicas,
                daemon=replicas[0],
                urls=urls,
                has_bad_messages=False,
            )


def visit(page, desk, symbol="SPARE", replica=0):
    page.goto(f"{desk.urls[replica]}/?symbol={quote(symbol)}")
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#name")).to_have_text(symbol)


def act(page, label, consequence):
    """Press the button, read what will happen, and confirm."""
    page.get_by_role("button", name=label, exact=True).click()
    expect(page.locator("#consequence")).to_contain_text(consequence)
    page.get_by_role("dialog").get_by_role("button", name=label).click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def row(page, symbol):
    return page.locator("#symbols tr", has=page.get_by_role("button", name=symbol, exact=True))


def test_a_wrong_token_is_explained_and_the_right_one_stays_in_its_tab(page, desk):
    assert page.goto(desk.urls[0]).status == 401
    page.get_by_label("Token").fill("6 € à la carte")
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#summary")).to_contain_text("That token was refused")
    expect(page.locator("#content")).to_be_hidden()
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Open").click()
    page.reload()
    expect(page.locator("#symbols tbody tr")).to_have_count(len(SYMBOLS))
    assert page.evaluate("localStorage.length + document.cookie.length") == 0


@pytest.mark.parametrize("replica", [0, 1])
def test_either_replica_shows_which_one_owns_each_symbol(page, desk, replica):
    visit(page, desk, replica=replica)
    for owner in desk.replicas:
        for symbol in re.findall(r'symbol_state{.*symbol="(\w+)"', owner.get("/metrics")):
            cell = row(page, symbol).locator("[data-label=Replica]")
            expect(cell).to_have_text(re.compile(f":{owner.process.pid}$"))
    expect(page.locator("#replicas .serving")).to_have_count(2)
    expect(page.locator("#replicas")).to_contain_text(
        f":{desk.replicas[replica].process.pid} (this page)"
    )


def test_a_rollback_serves_the_confirmed_model_and_its_scores_start_again(page, desk):
    before = desk.daemon.symbols()["BACK"]
    earlier = before["models"][-2]["model"]
    visit(page, desk, "BACK")
    expect(page.locator("#signal-note")).to_contain_text(f"of {before['model']} alone")
    act(page, "Roll back", f"{earlier} will serve in place of {before['model']}")
    expect(page.locator("#answer")).to_contain_text("operator): rolled back.")
    expect(page.locator("#signal-note")).to_contain_text(f"of {earlier} alone")
    after = desk.daemon.symbols()["BACK"]
    assert after["model"] == earlier
    assert after["recent_labels"] <= max(after["events"] - after["verdict"]["from_seq"], 0)
    assert before["recent_labels"] > 1_400


def test_a_rollback_is_refused_if_a_swap_came_after_it_was_opened(page, desk):
    confirmed = desk.daemon.symbols()["RACE"]["model"]
    visit(page, desk, "RACE")
    page.get_by_role("button", name="Roll back").click()
    request = desk.replicas[1].ask("/v1/adaptations", {"symbols": ["RACE"]})[1]["id"]
    (verdict,) = desk.daemon.finished(request, 300)["verdicts"]
    assert verdict["model"] != confirmed
    expect(row(page, "RACE")).to_contain_text(verdict["model"])
    page.locator("#confirm").click()
    expect(page.locator("#refusal")).to_have_text(
        f"Refused: the model has changed: {verdict['model']} serves now, not {confirmed}."
    )
    assert desk.daemon.symbols()["RACE"]["verdict"] == verdict


def owner_of(desk, symbol):
    """The number of the replica that serves the symbol."""
    pid = int(desk.daemon.symbols()[symbol]["owner"].rpartition(":")[2])
    return [replica.process.pid for replica in desk.replicas].index(pid)


def test_an_open_request_outlasts_another_selection_and_a_reload(page, desk):
    owner = owner_of(desk, "ADAPT")
    other = desk.replicas[1 - owner]
    visit(page, desk, "ADAPT", 1 - owner)
    page.get_by_role("button", name="Adapt", exact=True).click()
    expect(page.locator("#consequence")).to_contain_text("only if the gate finds it better")
    # As briefly as can be, since Kafka soon gives the owner's partition to the other replica.
    with desk.replicas[owner].frozen():
        page.get_by_role("dialog").get_by_role("button", name="Adapt").click()
        expect(page.locator("#answer")).to_have_text("A request to adapt is queued (operator).")
        row(page, "SPARE").click()
        expect(page.locator("#answer")).not_to_contain_text("A request")
        page.reload()
        cells = ["adapt", "operator", "ADAPT", "queued", "0 of 1", re.compile("s$")]
        expect(page.locator("#requests td")).to_have_text(cells)
        (request,) = other.get("/v1/requests")
    expect(page.locator("#requests-note")).to_have_text("None is open.", timeout=300_000)
    row(page, "ADAPT").click()
    (verdict,) = other.finished(request["id"])["verdicts"]
    assert verdict["outcome"] in ("swapped", "reverted")
    answer = f"operator): {verdict['outcome']}. {verdict['reason']}"
    expect(page.locator("#answer")).to_contain_text(answer)
    expect(page.locator("#verdicts tbody tr").first).to_contain_text(verdict["reason"])


def test_pin_and_unpin_and_a_skipped_verdict_buries_nothing(page, desk):
    visit(page, desk)
    act(page, "Pin", "even against Adapt and Roll back")
    page.get_by_role("button", name="1 pinned").click()
    expect(page.locator("#symbols td:first-child")).to_have_text(["SPARE"])
    expect(page.locator("#adapt")).to_be_disabled()
    assert desk.replicas[1].get("/v1/policy")["pinned"] == ["SPARE"]
    desk.daemon.ask("/v1/adaptations", {"symbols": ["SPARE"]})
    expect(page.locator("#answer")).to_contain_text("skipped")
    expect(page.locator("#verdicts")).to_contain_text("swapped")
    expect(page.locator("#verdicts")).not_to_contain_text("skipped")
    page.get_by_label("Skipped ones too").check()
    expect(page.locator("#verdicts tbody tr").first).to_contain_text("skipped")
    act(page, "Unpin", "may change again")
    assert desk.replicas[1].get("/v1/policy")["pinned"] == []


def test_exclude_a_stretch_and_take_it_back(page, desk):
    visit(page, desk)
    page.get_by_role("button", name="Exclude").click()
    page.get_by_label("From (UTC)").fill("2024-01-02T09:00:07")
    page.get_by_label("To (UTC)").fill("2024-01-02T08:00")
    page.locator("#confirm").click()
    expect(page.locator("#refusal")).to_have_text("Refused: the stretch ends before it begins.")
    page.get_by_label("To (UTC)").fill("2024-01-02T10:00")
    page.locator("#confirm").click()
    expect(page.locator("#exclusions")).to_contain_text("09:00:07 to 2024-01-02 10:00:00")
    first_ns = int(datetime(2024, 1, 2, 9, 0, 7, tzinfo=UTC).timestamp()) * 10**9
    span = {"symbol": "SPARE", "first_ns": first_ns, "last_ns": first_ns + 3_593 * 10**9}
    assert desk.daemon.get("/v1/policy")["excluded"] == [span]
    act(page, "Take back", "count in training and scores again")
    expect(page.locator("#exclusions")).to_be_hidden()
    desk.daemon.ask("/v1/exclusions", span | {"first_ns": first_ns + 1})  # too fine for JavaScript
    act(page, "Take back", "count in training and scores again")
    assert desk.daemon.get("/v1/policy")["excluded"] == []


def send_bad_messages(desk):
    """Only once, however many of the tests that need them share the desk."""
    if desk.has_bad_messages:
        return
    desk.has_bad_messages = True
    crossed = books([MARKUP], 3, hour=1)
    crossed.levels[:, BID_PX] *= 2
    with desk.feed:
        desk.topics.send(crossed)
        desk.topics.send_raw([b"<b>first", b"<b>second"])


def test_bad_messages_show_by_reason_and_symbol_with_examples(page, desk):
    send_bad_messages(desk)
    visit(page, desk)
    expect(page.locator("#problems")).to_contain_text("Messages were rejected")
    cells = page.locator("#rejects td:nth-child(-n+3)")
    expect(cells).to_have_text(["crossed", MARKUP, "3", "bad json", "unknown", "2"])
    expect(page.locator("#rejects code").last).to_have_text("<b>second")
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1366, "light")])
def test_nothing_is_hidden_or_hard_to_read(page, desk, width, scheme):
    send_bad_messages(desk)
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    visit(page, desk, MARKUP)
    for part in ("#chart .series", "#peers td", "#verdicts td", "#rejects td"):
        expect(page.locator(part).first).to_be_attached()
    for cell in row(page, MARKUP).locator("td").all():
        box = cell.bounding_box()
        assert box["width"] and box["x"] + box["width"] <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert_accessible(page)
    page.get_by_role("button", name="Exclude").click()
    assert_accessible(page, "dialog")


def test_a_damaged_file_fails_only_the_chart_and_is_named(page, desk):
    path = min((desk.store / "outcomes" / "replay").rglob("*.parquet"))
    content = path.read_bytes()
    path.write_bytes(bytes(len(content)))
    try:
        visit(page, desk, MARKUP)
        expect(page.locator("#chart-note.error")).to_contain_text(path.name)
        expect(page.locator("#verdicts td").first).to_be_visible()
        events = page.locator("#totals dd").nth(1)
        for _ in range(2):  # the rest goes on
            expect(events).not_to_have_text(events.inner_text())
            assert "daemon" not in page.locator("#summary").inner_text()
    finally:
        path.write_bytes(content)
    expect(page.locator("#chart .series")).to_have_count(3)


def test_forget_a_symbol(page, desk):
    with desk.feed:
        desk.topics.send(books(["MISTAKE"], 12, hour=1))
    visit(page, desk, "MISTAKE")
    expect(row(page, "MISTAKE")).to_contain_text("live")
    act(page, "Forget", "dropped for good")
    expect(page.locator("#answer")).to_have_text("No symbol has this name.")
    expect(page.locator("#symbols tbody tr")).to_have_count(len(SYMBOLS))


def test_resume_and_pause(page, desk):
    visit(page, desk)
    expect(page.locator("#problems")).to_contain_text("Adaptation is paused")
    act(page, "Resume", "change by themselves again")
    assert not desk.replicas[1].get("/v1/policy")["paused"]
    expect(page.locator("#problems")).not_to_contain_text("Adaptation is paused")
    act(page, "Pause", "No model will change by itself")
    assert desk.replicas[1].get("/v1/policy")["paused"]


def test_a_replica_that_is_gone_shows_on_its_own_page_and_on_the_others(page, desk):
    visit(page, desk, replica=1)
    expect(page.locator("#symbols .live")).to_have_count(len(SYMBOLS))
    gone = desk.replicas[1]
    gone.kill()
    expect(page.locator("#summary")).to_contain_text("The daemon does not answer. What you see is")
    expect(page.locator("#symbols .unknown")).to_have_count(len(SYMBOLS))
    expect(page.locator("#adapt")).to_be_disabled()
    page.goto(desk.urls[0])
    named = re.compile(rf"Replica \S+:{gone.process.pid} is gone since")
    expect(page.locator("#summary")).to_contain_text(named, timeout=120_000)
    expect(page.locator("#replicas tr", has_text=f":{gone.process.pid}")).to_contain_text("gone")
    owners = [re.compile(f":{desk.daemon.process.pid}$")] * len(SYMBOLS)
    expect(page.locator("#symbols td[data-label=Replica]")).to_have_text(owners)


def test_when_kafka_stops_the_page_the_command_and_the_metrics_say_so(page, desk, command):
    visit(page, desk)
    expect(page.locator("#symbols .live")).to_have_count(len(SYMBOLS))
    with desk.feed, desk.broker.frozen():
        stopped = time.time()
        expect(page.locator("#summary")).to_have_text(re.compile("^Kafka unreachable since "))
        expect(page.locator("#symbols .disconnected")).to_have_count(len(SYMBOLS))
        noticed = time.time()
        assert noticed - stopped < 10
        assert page.locator(".live, .up, .serving").count() == 0
        assert page.title() == "(!) lob-streamer"
        assert_accessible(page, "#banner")
        printed = command(desk.daemon, "status", "--token", TOKEN)
        assert printed.startswith("Kafka unreachable since ")
        assert " live " not in printed
        metrics = desk.daemon.get("/metrics")
        assert "streamer_connected 0.0" in metrics
        assert 'streamer_symbols{state="live"} 0.0' in metrics
        (since,) = re.findall(r'outage_start\w+{cause="Kafka unreachable".*} (\S+)', metrics)
        # It dates from Kafka's last answer, unless a commit that waits in vain tells of it first.
        assert stopped - 5 < float(since) <= noticed
    expect(page.locator("#symbols .live")).to_have_count(len(SYMBOLS), timeout=120_000)
