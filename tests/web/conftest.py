import pytest

from streamer.cli import app
from streamer.errors import StreamerError
from tests.web.rigs import launch_browser


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


@pytest.fixture
def page(browser):
    """A tab in which no script fails, and nothing offends the page's security policy."""
    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "-src" in line.text and errors.append(line.text))
        yield page
        assert not errors


@pytest.fixture
def command(capsys):
    """Runs `streamer` against a daemon, in this process, and gives what it printed."""

    def run(daemon, *arguments):
        capsys.readouterr()
        code = app([*map(str, arguments), "--url", daemon.url], standalone_mode=False)
        printed = capsys.readouterr().out
        if code:
            raise StreamerError(printed)
        return printed

    return run
