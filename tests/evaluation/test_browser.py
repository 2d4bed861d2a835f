"""The report in Chromium: on a phone, in the dark and on paper."""

import re
import subprocess

import pytest
from playwright.sync_api import sync_playwright

from streamer.evaluation.intervals import Estimate
from streamer.evaluation.page import render
from streamer.evaluation.report import Report
from streamer.evaluation.taker import Terms
from streamer.store.store import Store
from tests.evaluation.desk import CALL, PUT
from tests.evaluation.pages import report, rows_of
from tests.shared_data import program

pytestmark = pytest.mark.slow

QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def html(readapted):
    """With fees that make the figures wide."""
    return report(readapted, fee_bps=-600)


@pytest.fixture(scope="module")
def page(html):
    path = program("chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path, args=QUIET).new_page()
        page.set_content(html)
        yield page


def test_on_a_phone_charts_are_whole_and_rows_keep_their_full_names(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    boxes = page.locator("figure :is(circle, text)").evaluate_all(
        "all => all.map(each => each.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) > 100
    assert all(box["left"] >= 0 and box["right"] <= 390 for box in boxes)

    page.locator("#symbols").evaluate("table => table.parentNode.scrollLeft = 10000")
    names = page.locator("#symbols tbody th")
    assert names.all_inner_texts() == [CALL, PUT]
    assert names.evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")
    name = names.first.bounding_box()
    last = page.locator("#symbols td").last.bounding_box()
    assert 0 <= name["x"] < name["x"] + name["width"] < last["x"] < last["x"] + last["width"] <= 390


# The words in the tables' headings that lie on more than one line. A hyphen may end a line.
BROKEN_WORDS = """() => [...document.querySelectorAll('th')].flatMap(cell =>
    [...(cell.firstChild?.data ?? '').matchAll(/[^\\s–-]+/g)].filter(word => {
        const range = new Range();
        range.setStart(cell.firstChild, word.index);
        range.setEnd(cell.firstChild, word.index + word[0].length);
        return range.getClientRects().length > 1;
    }).map(word => word[0]))"""


@pytest.mark.parametrize(("media", "width"), [("screen", 390), ("print", 703)])  # A4 less margins
def test_no_name_breaks_in_mid_word_and_verdicts_are_whole(page, html, media, width):
    page.set_content(
        html.replace(PUT, "binanceum_BTCUSDT_2024").replace("Made up.", "The loss fell. " * 9)
    )
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 800})
    broken = page.evaluate(BROKEN_WORDS)
    whole_width = page.evaluate("document.documentElement.scrollWidth")
    boxes = [each.bounding_box() for each in page.locator("#swaps .reason").all()]
    page.emulate_media(media="null")
    page.set_content(html)
    assert broken == [] and whole_width == width and len(boxes) == 4
    assert all(0.8 * width < box["width"] <= width - box["x"] for box in boxes)


def test_one_wild_interval_leaves_the_chart_readable(page, html, readapted):
    found = Report(Store.existing(readapted), CALL, Terms())
    found.summary.horizons["30s"].r2.estimates["order_flow"] = Estimate(-3, -40, 34)
    page.set_content(render(found))
    figure = page.locator("figure:has(g.order_flow)")
    plot = figure.locator(".plot > svg").bounding_box()
    served, cut = (
        [each.bounding_box()["y"] for each in figure.locator(marks).all()]
        for marks in ("g.served circle", ".cut")
    )
    legend = figure.locator("figcaption").inner_text()
    page.set_content(html)
    assert max(served) - min(served) > plot["height"] / 10
    assert cut and all(plot["y"] - 20 < y < plot["y"] + plot["height"] for y in cut)
    assert "runs off the chart" in legend


def test_the_base_is_drawn_in_dashes_over_the_served_model(page):
    figure = page.locator("figure:has(g.base)").first
    lines = figure.locator("g:has(path)").evaluate_all(
        """all => all.map(group =>
            [group.classList[0], getComputedStyle(group.querySelector('path')).strokeDasharray])"""
    )
    assert lines[:2] == [["served", "none"], ["base", "6px, 5px"]]


def test_it_is_dark_on_a_dark_screen_and_light_on_paper(page):
    background = "getComputedStyle(document.body).backgroundColor"
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) == "rgb(18, 22, 29)"
    page.emulate_media(media="print")
    assert page.evaluate(background) == "rgb(255, 255, 255)"


def test_on_a4_tables_are_whole_and_headings_stay_with_their_charts(page, html, tmp_path):
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    command = [program("pdftotext"), "-layout", tmp_path / "report.pdf", "-"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for name in ("r2", "deciles", "markouts", "paper-rule", "confidence", "days", "symbols"):
        for _, *cells in rows_of(html, name):
            figures = [re.escape(cell.removesuffix(" (thin)")) for cell in cells if cell[-1] != "a"]
            assert re.search(r"\s.*".join(figures), text), (name, cells)
    sheets = [" ".join(sheet.split()) for sheet in text.split("\f")]
    for heading, axis in (
        ("The forecast, beside the signals that desks use", "Expected move (bps)"),
        ("The three classes", "by their start (UTC)"),
        ("Markouts for a maker", "fills that remain"),
        ("The paper's rule", "Sum of the trades' returns"),
        ("Calibration and confidence", "Probability given (%)"),
    ):
        (sheet,) = (sheet for sheet in sheets if heading in sheet)
        assert axis in sheet.partition(heading)[2], heading
