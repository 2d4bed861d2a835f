import pytest

from streamer import logs
from streamer.cli import app
from streamer.errors import StreamerError
from tests.web.rigs import launch_browser


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


@pytest.fixture(scope="package")
def tab(browser):
    """One tab for all tests, since each new one costs Chromium a second or two."""
    page = browser.new_page(ignore_https_errors=True)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "-src" in line.text and errors.append(line.text))
    return page, errors


@pytest.fixture
def page(tab):
    """The tab, in which no script may fail and nothing may offend the page's security policy."""
    page, errors = tab
    errors.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(color_scheme="light")
    yield page
    if page.url.startswith("http"):
        # Without its token and hidden, the page asks nothing more of the daemon.
        page.evaluate("""() => {
            sessionStorage.clear();
            Object.defineProperty(document, "hidden", {value: true});
        }""")
    assert not errors


@pytest.fixture
def command(capsys):
    """Runs `streamer` against a daemon, in this process, and gives what it printed."""
    logs.configure()  # or the log of a daemon in this process would be printed in between

    def run(daemon, *arguments):
        capsys.readouterr()
        code = app([*map(str, arguments), "--url", daemon.url], standalone_mode=False)
        printed = capsys.readouterr().out
        if code:
            raise StreamerError(printed)
        return printed

    return run
