"""The status page in Chromium, where it could show or do something other than what it says."""

import re
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from replay.market.books import BID_PX, Books
from streamer.daemon.source import Rejected, SourceBatch
from streamer.store.state import Provenance
from streamer.web import server
from tests.local import ask, live, swapping
from tests.web.rigs import InProcess, assert_accessible, books, in_process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with in_process(tmp_path_factory.mktemp("faults"), swapping(), adapt=False) as daemon:
        daemon.serve(books(["A", "PIN", "ADAPT"], 3_100))
        daemon.serve(books([*(f"C{number:03}/USD" for number in range(300)), "USD"], 12))
        yield daemon


@contextmanager
def answering(page, answer):
    """The daemon's answers do not reach the page, which gets `answer` in their place."""
    page.route("**/v1/**", answer)
    try:
        yield
    finally:
        page.unroute("**/v1/**")


def choose(page, symbol):
    page.locator("#symbols").get_by_role("button", name=symbol, exact=True).click()


def test_with_the_daemon_away_a_symbol_shows_only_its_own_figures(page, daemon):
    latest = {name: each["prediction"] for name, each in daemon.symbols().items()}
    quotes = {name: f"{each['bid']:g} / {each['ask']:g}" for name, each in latest.items()}
    assert quotes["A"] != quotes["ADAPT"]
    daemon.ask("/v1/pins", {"symbol": "A"})
    daemon.settle()
    page.goto(f"{daemon.url}/?symbol=A")
    expect(page.locator("#pin")).to_have_text("Unpin")
    expect(page.locator("#forecast .expected")).to_be_attached()
    with answering(page, lambda route: route.abort()):
        expect(page.locator("#summary")).to_contain_text("does not answer")
        choose(page, "ADAPT")
        expect(page.locator("#name")).to_have_text("ADAPT")
        expect(page.locator("#facts")).to_contain_text(quotes["ADAPT"])
        expect(page.locator("#latest b")).to_have_text(
            f"{latest['ADAPT']['expected_bps_1s']:+.3f} bp"
        )
        expect(page.locator("#latest")).not_to_contain_text("ago")
        expect(page.locator("#pin")).to_have_text("Pin")
        expect(page.locator("#pin")).to_be_disabled()
        expect(page.locator("#forecast *, #lately:visible")).to_have_count(0)
    daemon.ask("/v1/pins", {"symbol": "A", "pinned": False})


def test_it_goes_on_by_itself_once_no_token_is_asked_for(page, daemon):
    with answering(page, lambda route: route.fulfill(status=401, json={"detail": "a token"})):
        page.goto(daemon.url)
        expect(page.get_by_label("Token")).to_be_visible()
    expect(page.locator("#content")).to_be_visible()
    expect(page.get_by_label("Token")).to_be_hidden()


@pytest.mark.parametrize("action", ["pin", "adapt"])
def test_an_action_is_refused_if_its_dialog_names_another_model(page, daemon, action):
    symbol = action.upper()
    confirmed = daemon.symbols()[symbol]["model"]
    page.goto(f"{daemon.url}/?symbol={symbol}")
    page.locator(f"#{action}").click()
    expect(page.locator("#consequence")).to_contain_text(confirmed)
    serving = ask(daemon.replay, "adapt", symbol).model
    page.locator("#confirm").click()
    expect(page.locator("#refusal")).to_have_text(
        f"Refused: the model has changed: {serving} serves now, not {confirmed}."
    )
    assert daemon.get("/v1/policy")["pinned"] == daemon.get("/v1/requests") == []


def test_an_exact_name_comes_first_and_enter_takes_it_or_the_only_match(page, daemon):
    page.goto(daemon.url)
    search = page.get_by_role("searchbox")
    for typed, found in (("usd", "USD"), ("c299", "C299/USD")):
        search.fill(typed)
        expect(page.locator("#symbols td").first).to_have_text(found)
        search.press("Enter")
        expect(page.locator("#name")).to_have_text(found)


def test_the_keyboard_reaches_adapt_in_a_few_steps(page, daemon):
    page.goto(f"{daemon.url}/?symbol=A")
    page.get_by_label("Order").select_option("name")
    expect(page.locator("#symbols tbody tr")).to_have_count(100)
    page.get_by_label("Order").focus()
    for key in ("Tab", "Tab", "Tab"):
        page.keyboard.press(key)
    expect(page.locator("#adapt")).to_be_focused()
    for key in ("Shift+Tab", "Shift+Tab", "ArrowDown", "Enter", "Tab", "Tab"):
        page.keyboard.press(key)
    expect(page.locator("#name")).to_have_text("ADAPT")
    expect(page.locator("#adapt")).to_be_focused()


def test_on_a_phone_a_tap_brings_the_panel_onto_the_screen(page, daemon):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(daemon.url)
    expect(page.locator("#forecast .expected")).to_be_attached()
    expect(page.locator("#latest")).not_to_be_in_viewport()
    choose(page, "ADAPT")
    for part in ("#name", "#latest", "#forecast .mid"):
        expect(page.locator(part)).to_be_in_viewport()


def test_exclude_questions_a_stretch_that_looks_like_a_slip(page, daemon):
    page.goto(f"{daemon.url}/?symbol=A")
    page.locator("#exclude").click()
    for first, last, refusal in (
        ("0024-01-02T09:00", "2024-01-02T09:01", "must lie from 1970 to 2261"),
        ("2024-01-02T09:00", "2025-01-02T09:00", "ends 366 d from now"),
        ("2024-01-02T07:00", "2024-01-02T08:00", "A has no event in this stretch (its newest is"),
    ):
        page.get_by_label("From (UTC)").fill(first)
        page.get_by_label("To (UTC)").fill(last)
        page.locator("#confirm").click()
        expect(page.locator("#refusal")).to_contain_text(refusal)
    assert daemon.get("/v1/policy")["excluded"] == []
    assert_accessible(page, "dialog")
    page.get_by_label("Force it").check()
    with daemon.working():
        page.locator("#confirm").click()
        expect(page.locator("#exclusions")).to_contain_text("07:00:00 to 2024-01-02 08:00:00")


def test_a_burst_of_rejects_hides_no_other_kind_and_each_is_counted_whole(page, tmp_path):
    broken = b'{"bids": [' + b"[1, 2], " * 200 + b"oops" + b", [1, 2]" * 200
    detail = f"JSON is malformed: invalid character (byte {broken.index(b'oops')})"
    rejects = [
        Rejected("bad_json", detail, Provenance("books", 0, 7, broken)),
        Rejected("offsets_lost", "deleted", Provenance("books", 0, 8), messages=5_000),
        Rejected("offsets_lost", "deleted", Provenance("books", 0, 9_000), messages=7_000),
    ]
    with in_process(tmp_path, adapt=False) as daemon:
        partition = daemon.replay.partition
        partition.serve(SourceBatch(Books.empty(), rejects), partition.position)
        daemon.settle()
        crossed = books(["A", "B"], 500)
        crossed.levels[:, BID_PX] *= 2
        daemon.serve(crossed)
        page.goto(daemon.url)
        expect(page.locator("#rejects td:nth-child(-n+3)")).to_have_text(
            [
                *("offsets lost", "unknown", "12,000"),
                *("crossed", "A, B", "1,000"),
                *("bad json", "unknown", "1"),
            ]
        )
        row = page.locator("#rejects tr", has_text="bad json")
        expect(row.locator("code:visible")).to_contain_text("[1, 2], oops, [1, 2]")
        row.locator("summary").click()
        daemon.serve(crossed)  # the table is drawn anew, and the message stays open
        expect(page.locator("#rejects")).to_contain_text("2,000")
        expect(row.locator("details code:visible")).to_have_text(broken.decode())


def test_a_feed_that_is_steadily_late_is_flagged_until_it_is_on_time(page, command, tmp_path):
    market = books(["LATE"], 60)

    def serve(rows, late_seconds):
        shift_ns = time.time_ns() - late_seconds * 10**9 - rows.ts_ns[-1]
        source.serve(replace(rows, ts_ns=rows.ts_ns + shift_ns))
        source.daemon.review(1)

    with (
        live(tmp_path) as source,
        server.bind("127.0.0.1:0") as listener,
        server.serving(source.daemon, listener),
    ):
        daemon = InProcess(source, listener.getsockname()[1], None)
        serve(market[:30], 900)
        assert daemon.status()["summary"].startswith("All is well")  # once is not steadily
        for row in range(30, 39):
            serve(market[row : row + 1], 900)
        page.goto(daemon.url)
        expect(page.locator("#summary")).to_have_text("1 symbol has a late feed.")
        expect(page.locator("#symbols .late")).to_have_text("late by 15 min")
        expect(page.locator("#symbols [data-label=Age]")).to_have_text(re.compile("^1[56] min$"))
        expect(page.locator("#grounds")).to_contain_text("15 min after their stamps")
        assert "LATE, late: Its books arrive 15 min after" in command(daemon, "status")
        assert 'streamer_symbol_delay_seconds{symbol="LATE"} 9' in daemon.get("/metrics")
        serve(market[39:], 0)
        expect(page.locator("#summary")).to_contain_text("All is well")
