"""The status page in Chromium, on a daemon in this process. test_incidents.py has it on Kafka."""

import re
import threading
import zipfile
from datetime import UTC, datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import numpy as np
import pytest
from playwright.sync_api import expect

from streamer.evaluation.outcomes import joined_outcomes
from streamer.sources.replaying import REVIEW_ROWS
from tests.local import ask, swapping
from tests.signals import among
from tests.web.rigs import HORIZONS, HOUR_NS, MARKUP, ROOT, assert_accessible, books, in_process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with in_process(tmp_path_factory.mktemp("page"), swapping(0.01), adapt=False) as daemon:
        daemon.serve(books([MARKUP, "PLAIN"], 3_100, trades=True, rate=10))
        ask(daemon.replay, "adapt", MARKUP, "PLAIN")
        daemon.serve(books([MARKUP, "PLAIN"], 2_000, hour=0.087, trades=True, rate=10))
        yield daemon


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    with in_process(tmp_path_factory.mktemp("crowded"), adapt=False) as daemon:
        daemon.serve(books([f"S{number:04}" for number in range(5_000)], 11))
        yield daemon


def test_it_shows_the_daemons_figures_and_loads_nothing_from_outside(page, daemon):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{daemon.url}/?symbol=PLAIN")
    own = daemon.symbols()["PLAIN"]
    f1 = [f"{100 * own['scores'][name]['macro_f1']:.1f}" for name in ("served", "base")]
    expect(page.locator("#summary")).to_have_text("All is well: 2 symbols are live.")
    for horizon in ("1s", "5s"):
        page.get_by_label("Horizon").select_option(horizon)
        expected = f"{own['prediction'][f'expected_bps_{horizon}']:+.3f} bp"
        r2 = [f"{own['moves'][horizon][name]['r2']:.1%}" for name in ("served", "base")]
        width = f"±{own['prediction'][f'sigma_bps_{horizon}']:.3f} bp"
        age = re.compile(r"\d m?s$")
        cells = ["PLAIN", "live", expected, width, *r2, age, "ok", *f1, own["model"]]
        expect(page.locator("tr[aria-current=true] td")).to_have_text(cells)
        expect(page.locator("#latest")).to_contain_text(f"{expected} {width} expected in {horizon}")
        expect(page.locator("#lately")).to_contain_text(re.compile(f"{horizon} ahead.*{r2[0]}"))
    expect(page.locator("#calls .tag")).to_have_text(own["prediction"]["direction"])
    expect(page.locator("#signal td:first-child")).to_have_text(HORIZONS)
    expect(page.locator("#signal-note")).to_contain_text(f"of {own['model']} alone")
    expect(page.locator("#chart .series")).to_have_count(3)
    expect(page.locator("#chart .change")).to_have_text([f"{own['model']} from here"])
    desk = daemon.get("/v1/peers?symbol=PLAIN")["r2"]["desk_regression"]["1s"]
    expect(page.locator("#peers tr", has_text="desk regression")).to_contain_text(f"{desk:.1%}")
    assert all(
        url.startswith(daemon.url) for url in urls[urls.index(f"{daemon.url}/?symbol=PLAIN") :]
    )


def test_the_chart_draws_the_stored_forecasts_and_what_followed_them(page, daemon):
    stored = joined_outcomes(daemon.daemon.store, "PLAIN")
    stored = stored.set_column(1, "ts", stored["ts"].cast("int64")).to_pylist()
    by_ts = {row["ts"]: row for row in stored}
    trace = daemon.get("/v1/forecasts?symbol=PLAIN&horizon=1s")
    forecasts = trace["forecasts"]
    assert forecasts[-1]["ts"] == stored[-1]["ts"]
    assert forecasts[-1]["ts"] - forecasts[0]["ts"] == pytest.approx(120e9, rel=0.02)
    for each in forecasts:
        row = by_ts[each["ts"]]
        assert each["mid"] == (row["bid"] + row["ask"]) / 2
        for name in ("expected_bps", "sigma_bps", "move_bps"):
            assert each[name] == pytest.approx(row[f"{name}_1s"])
    moves, expected, sigmas = np.array(
        [
            [row[f"{name}_bps_1s"] for name in ("move", "expected", "sigma")]
            for row in by_ts.values()
            if row["ts"] >= forecasts[0]["ts"] and row["move_bps_1s"] is not None
        ]
    ).T

    page.goto(f"{daemon.url}/?symbol=PLAIN")
    inside = np.mean(np.abs(moves - expected) <= sigmas)
    right = np.mean(np.sign(moves) == np.sign(expected), where=moves != 0)
    expect(page.locator("#forecast-note")).to_have_text(
        re.compile(f"{len(moves):,} forecasts .* {inside:.0%} ended inside .* for {right:.0%} of")
    )
    known = [each for each in forecasts if each["move_bps"] is not None]
    dots = page.locator("#forecast .outcome").evaluate_all(
        "dots => dots.map(dot => [dot.cx.baseVal.value, dot.cy.baseVal.value])"
    )
    across, down = np.array(dots).T
    assert np.corrcoef(across, [each["ts"] for each in known])[0, 1] > 0.999
    assert np.corrcoef(down, [each["move_bps"] for each in known])[0, 1] < -0.95
    tops = [page.locator(part).bounding_box()["y"] for part in ("#forecast", "#signal", "#chart")]
    assert tops == sorted(tops)


def test_the_chart_follows_the_feed_and_a_reload_keeps_its_horizon(page, tmp_path):
    market = books(["A"], 900, rate=10)
    market = among(market, **{"<b>alpha": np.sin(np.arange(900))})
    with in_process(tmp_path, adapt=False) as daemon:
        daemon.serve(market[:600])
        page.goto(daemon.url)
        page.get_by_label("Horizon").select_option("5s")
        page.reload()
        expect(page.get_by_label("Horizon")).to_have_value("5s")
        expect(page.locator("#forecast")).to_contain_text("over the next 5s")
        expect(page.locator("#own-signals")).to_have_text("<b>alpha: flowing")
        expect(page.locator("#latest")).to_contain_text("warming up it has seen few outcomes")
        daemon.serve(market[600:])
        newest = datetime.fromtimestamp(market.ts_ns[-1] // 10**9, UTC)
        expect(page.locator("#forecast")).to_contain_text(f"{newest:%H:%M:%S} UTC")


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (1366, "light")])
def test_the_forecast_fits_and_is_easy_to_read(page, daemon, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.goto(daemon.url)
    for part in ("#forecast .band", "#chart .series", "#peers td", "#verdicts td"):
        expect(page.locator(part).first).to_be_attached()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert_accessible(page)


def test_a_link_points_at_adapt_without_pressing_it_and_a_name_stays_text(page, daemon):
    page.goto(f"{daemon.url}/?symbol={quote(MARKUP)}#adapt")
    expect(page.locator("#adapt.pointed")).to_be_in_viewport()
    expect(page.locator("#name")).to_have_text(MARKUP)
    expect(page.locator("#verdicts")).to_contain_text(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.locator("#adapt").click()
    expect(page.locator("#question")).to_have_text(f"Adapt {MARKUP} now?")
    page.keyboard.press("Enter")  # the focus is on Cancel
    page.locator("#symbols").get_by_text("PLAIN").click()
    expect(page).to_have_url(f"{daemon.url}/?symbol=PLAIN")
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None
    assert daemon.get("/v1/requests") == []


def test_an_unknown_symbol_cannot_be_acted_on(page, daemon):
    page.goto(f"{daemon.url}/?symbol=NONE#adapt")
    expect(page.locator("#answer")).to_have_text("No symbol has this name.")
    expect(page.locator("#actions [aria-disabled=true]")).to_have_count(5)


def test_the_keyboards_focus_stays_with_its_symbol_when_rows_change_places(page, daemon):
    page.goto(daemon.url)
    page.locator("#symbols").get_by_role("button", name="PLAIN").focus()
    for pinned, first in ((True, "PLAIN"), (False, MARKUP)):
        daemon.ask("/v1/pins", {"symbol": "PLAIN", "pinned": pinned})
        daemon.settle()
        expect(page.locator("#symbols td").first).to_have_text(first)
        expect(page.locator(":focus")).to_have_text("PLAIN")
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_text("PLAIN")


def test_a_page_of_another_origin_can_neither_trigger_nor_read(browser, daemon, tmp_path):
    attempts = """(url) => Promise.all([
        fetch(`${url}/v1/adaptations`, {method: "POST", mode: "no-cors", body: "{}"})
            .then(() => "sent"),
        fetch(`${url}/v1/status`).then((answer) => answer.text(), () => "unread"),
    ])"""
    frame = f'<link rel="icon" href="data:,"><iframe src="{daemon.url}/"></iframe>'
    (tmp_path / "index.html").write_text(frame)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    # Chromium may open a spare connection and send nothing, which would block a single thread.
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other, browser.new_page() as page:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        assert page.evaluate(attempts, daemon.url) == ["sent", "unread"]
        assert page.frames[1].locator("#adapt").count() == 0
        other.shutdown()
    assert daemon.get("/v1/requests") == []


def test_a_first_adaptation_that_falls_on_the_schedule_has_one_verdict(page, tmp_path):
    with in_process(tmp_path, swapping(), schedule="0 * * * *") as daemon:
        # The hour strikes at the very row at which a replay first looks for new symbols to adapt.
        market = books(["A"], REVIEW_ROWS + 10, rate=10)
        market.ts_ns[:] -= market.ts_ns[REVIEW_ROWS - 1] % HOUR_NS
        daemon.serve(market)
        page.goto(daemon.url)
        page.get_by_label("Skipped ones too").check()
        expect(page.locator("#verdicts td[data-label=Outcome]")).to_have_text(["swapped"])
        assert [each["trigger"] for each in daemon.get("/v1/verdicts")] == ["schedule"]


def test_a_store_of_format_1_shows_no_move_until_it_takes_the_packaged_base(
    page, command, tmp_path
):
    with zipfile.ZipFile(ROOT / "tests/stores/format-1.zip") as archive:
        archive.extractall(tmp_path)
    store = min(tmp_path.rglob("store.json")).parent
    with in_process(store, adapt=False) as daemon:
        assert "expected bps" not in command(daemon, "status")
        page.goto(daemon.url)
        expect(page.locator("#signal-note")).to_contain_text("This base forecasts no move")
        expect(page.get_by_label("Horizon")).to_be_hidden()
        for symbol in daemon.get("/v1/policy")["pinned"]:
            command(daemon, "unpin", symbol)
        command(daemon, "base", "--packaged")
        daemon.settle()
        expect(page.locator("#signal td:first-child")).to_have_text(HORIZONS)
        expect(page.locator("#chart-note")).to_contain_text("scored events")
        expect(page.locator(".error:visible")).to_have_count(0)
        assert "expected bps" in command(daemon, "status")


def test_5000_symbols_are_found_in_small_answers_and_fit_a_phone(page, crowded):
    page.set_viewport_size({"width": 360, "height": 740})
    with page.expect_response(f"{crowded.url}/v1/overview?*") as answer:
        page.goto(crowded.url)
    assert len(answer.value.body()) < 200_000
    expect(page.locator("#shown")).to_contain_text("Showing 100 of 5,000 symbols")
    page.get_by_role("searchbox").fill("s499")
    expect(page.locator("#symbols tbody tr")).to_have_count(10)
    page.locator("#symbols").get_by_text("S4999").click()
    expect(page.locator("#name")).to_have_text("S4999")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_5000_symbols_make_a_bounded_scrape(crowded):
    lines = [line for line in crowded.get("/metrics").splitlines() if not line.startswith("#")]
    assert len(set(re.findall(r'symbol="(\w+)"', "".join(lines)))) == 100
    assert 'streamer_symbols{state="live"} 5000.0' in lines
    assert len(lines) < 100 * 70
