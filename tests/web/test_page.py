"""The status page, in headless Chromium."""

import re
import signal
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.daemons import Daemons
from tests.evaluation.stores import MARKUP, SYMBOLS, held_open, program

TOKEN = "sésame ouvre-toi"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


@pytest.fixture(scope="module")
def daemon(copied, tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("open")) as daemons:
        copied(daemons.store)
        books = held_open(daemons.folder / "books.parquet", SYMBOLS, 2_000)
        daemon = daemons.start("replay", books, "--speed", 1, "--commit-seconds", 0.5)
        daemon.wait_for_events(2 * 7_500 - 1)
        yield daemon


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A thousand symbols, behind a token."""
    with Daemons(tmp_path_factory.mktemp("locked")) as daemons:
        books = held_open(
            daemons.folder / "books.parquet", [f"S{number:03}" for number in range(1_000)], 30
        )
        daemon = daemons.start("replay", books, "--speed", 1, token=TOKEN)
        daemon.token = TOKEN.encode().decode("latin-1")  # as urllib sends a header's bytes
        daemon.wait_for_events(29_999)
        yield daemon


def unlock(page, url, token=TOKEN):
    assert page.goto(url).status == 401
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Open").click()


def asked(daemon):
    """The operator's requests, open or answered."""
    store = daemon.log.parent / "store"
    return {path.name for kind in ("adapt", "rollback") for path in store.glob(f"*/{kind}-*")}


def test_it_shows_the_daemons_figures_and_loads_nothing_from_outside(page, daemon):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{daemon.url}/?symbol=PLAIN")
    own = daemon.symbols()["PLAIN"]
    f1 = [f"{100 * own['scores'][name]['macro_f1']:.1f}" for name in ("served", "base", "naive")]
    cells = [
        "PLAIN",
        re.compile("live|silent"),
        own["prediction"]["direction"],
        "",
        own["model"],
        f"{own['events']:,}",
    ]
    expect(page.locator("tr[aria-current=true] td")).to_have_text([*cells, *f1])
    expect(page.locator("#chart .series")).to_have_count(3)
    expect(page.locator("#chart .change.swapped").first).to_be_attached()
    assert own["model_age_seconds"] < 20 * 86_400
    assert all(url.startswith(daemon.url) for url in urls)


def test_a_link_points_at_adapt_without_pressing_it_and_a_name_stays_text(page, daemon):
    before = asked(daemon)
    page.goto(f"{daemon.url}/?symbol={quote(MARKUP)}#adapt")
    expect(page.locator("#adapt.pointed")).to_be_in_viewport()
    expect(page.locator("#name")).to_have_text(MARKUP)
    expect(page.locator("#verdicts")).to_contain_text(MARKUP)
    expect(page.locator("#chart .series")).to_have_count(3)
    page.keyboard.press("Enter")
    page.locator("#symbols").get_by_text("PLAIN").click()
    expect(page).to_have_url(f"{daemon.url}/?symbol=PLAIN")
    assert page.locator("img").count() == 0 and page.evaluate("window.ran") is None
    assert asked(daemon) == before


def test_an_unknown_symbol_cannot_be_adapted(page, daemon):
    page.goto(f"{daemon.url}/?symbol=NONE#adapt")
    expect(page.get_by_role("status")).to_have_text("No symbol has this name.")
    expect(page.locator("#adapt")).to_be_disabled()


def test_roll_back_and_then_adapt(page, daemon):
    earlier = daemon.symbols()[MARKUP]["models"][-2]["model"]
    page.goto(f"{daemon.url}/?symbol={quote(MARKUP)}")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Roll back").click()
    expect(page.get_by_role("status")).to_contain_text("Verdict: rolled back.")
    expect(page.locator("tr[aria-current=true]")).to_contain_text(earlier)

    page.get_by_role("button", name="Adapt").click()
    expect(page.get_by_role("status")).to_contain_text(re.compile("Verdict: (swapped|kept)"))
    verdict = daemon.symbols()[MARKUP]["verdict"]
    assert verdict["trigger"] == "operator" and verdict["candidate"]
    expect(page.locator("#verdicts tbody tr").first).to_contain_text(verdict["reason"])
    expect(page.locator("tr[aria-current=true]")).to_contain_text(verdict["model"])


def test_a_page_of_another_origin_can_neither_trigger_nor_read(page, daemon, tmp_path):
    attempts = """(url) => {
        const post = (path, body) => fetch(url + path, {method: "POST", mode: "no-cors", body}).then(() => "sent");
        const read = fetch(`${url}/v1/status`).then((answer) => answer.text(), () => "unread");
        return Promise.all([post("/v1/adaptations", "{}"), post("/v1/rollbacks", '{"symbol": "PLAIN"}'), read]);
    }"""
    before = asked(daemon)
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as other:
        (tmp_path / "index.html").write_text(
            f'<link rel="icon" href="data:,"><iframe src="{daemon.url}/"></iframe>'
        )
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        assert page.evaluate(attempts, daemon.url) == ["sent", "sent", "unread"]
        assert page.frames[1].locator("#adapt").count() == 0
        other.shutdown()
    assert asked(daemon) == before


def test_it_says_when_the_daemon_stops_answering_and_recovers(page, daemon):
    page.goto(daemon.url)
    expect(page.locator("#link")).to_have_text("connected")
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert")).to_contain_text(
            "The daemon does not answer. What you see is from"
        )
        expect(page.locator("#link")).to_be_empty()
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_with_a_token_a_click_leads_to_a_verdict(page, locked):
    unlock(page, f"{locked.url}/?symbol=S777#adapt", "wrong")
    expect(page.locator("#refusal")).to_contain_text("That token was refused")
    expect(page.locator("main")).to_be_hidden()
    unlock(page, f"{locked.url}/?symbol=S777&again#adapt")
    page.locator("#adapt.pointed").click()
    expect(page.get_by_role("status")).to_contain_text("Verdict: skipped. It has")
    page.reload()
    expect(page.locator("#verdicts")).to_contain_text("S777")
    assert page.evaluate("localStorage.length + document.cookie.length") == 0


def test_a_thousand_symbols_fit_a_phone(page, locked):
    page.set_viewport_size({"width": 360, "height": 740})
    unlock(page, locked.url)
    expect(page.locator("#shown")).to_contain_text("100 of 1,000 symbols")
    page.get_by_role("searchbox").fill("s99")
    expect(page.locator("#symbols tbody tr")).to_have_count(10)
    page.locator("#symbols").get_by_text("S999").click()
    expect(page.locator("#name")).to_have_text("S999")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_thousand_symbols_make_a_bounded_scrape(locked):
    lines = [line for line in locked.get("/metrics").splitlines() if not line.startswith("#")]
    assert len({match[1] for line in lines if (match := re.search(r'symbol="(\w+)"', line))}) == 100
    assert len(lines) < 4_200
