"""What an open status page costs a daemon that serves 5,000 symbols as fast as it can.

The page is opened once in Chromium. Rounds in which it is shown take turns with rounds in which its
tab is hidden, and asks nothing. The source is in the process and sends nothing, so that serving is
all that the daemon does. A round covers whole commits, since serving waits for those.
"""

import statistics
import tempfile
import threading
import time

import psutil
from playwright.sync_api import expect, sync_playwright

from benchmarks.workload import events
from streamer import logs
from streamer.daemon.buffer import COMMIT_ROWS
from streamer.web import server
from tests.local import live
from tests.web.rigs import launch_browser

SYMBOLS = 5_000
BATCH = 1_000
PAIRS = 8
ROUND_EVENTS = 3 * COMMIT_ROWS


def serve(source, done):
    for books in events(10**12, SYMBOLS, batch=BATCH):
        while source.partition().is_full and not done.wait(0.005):
            source.daemon.tick()
        if done.is_set():
            return
        source.serve(books)
        source.daemon.tick()


def events_a_second(meter):
    started = time.perf_counter()
    before = meter.books["served"]
    while meter.books["served"] < before + ROUND_EVENTS:
        time.sleep(0.05)
    return (meter.books["served"] - before) / (time.perf_counter() - started)


def seconds_to_find(page, symbol):
    started = time.perf_counter()
    page.get_by_role("searchbox").fill(symbol)
    expect(page.locator("#symbols tbody tr")).to_contain_text([symbol])
    expect(page.locator("#symbols tbody tr")).to_have_count(1)
    return time.perf_counter() - started


def hide(page, is_hidden):
    script = "value => Object.defineProperty(document, 'hidden', {value, configurable: true})"
    page.evaluate(script, is_hidden)


def measure(page, url, meter):
    started = time.perf_counter()
    page.goto(url)
    expect(page.locator("#shown")).to_contain_text(f"of {SYMBOLS:,} symbols", timeout=60_000)
    print(f"the page shows its symbols after {time.perf_counter() - started:.1f} s")
    closed, opened = [], []
    for pair in range(PAIRS):
        for is_hidden in (False, True) if pair % 2 else (True, False):
            hide(page, is_hidden)
            (closed if is_hidden else opened).append(events_a_second(meter))
    hide(page, False)
    finding = [seconds_to_find(page, f"stock{SYMBOLS - number}") for number in range(5)]
    losses = sorted(1 - one / other for one, other in zip(opened, closed, strict=True))
    hidden, shown = map(statistics.harmonic_mean, (closed, opened))  # over all their events
    print(f"page hidden {hidden:10,.0f} events/s")
    print(f"page shown  {shown:10,.0f} events/s")
    spread = f"(single pairs {losses[0]:.1%} to {losses[-1]:.1%})"
    print(f"slower by   {1 - shown / hidden:10.1%} {spread}  target 5% at most")
    print(f"a search shows its symbol after {1000 * statistics.median(finding):.0f} ms")


def main():
    logs.configure(quiet=True)
    done = threading.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        live(folder, adapt=False) as source,
        server.bind("127.0.0.1:0") as listener,
        server.serving(source.daemon, listener),
        sync_playwright() as playwright,
    ):
        source.send = lambda partition, step: None
        source.daemon.start_background()
        serving = threading.Thread(target=serve, args=(source, done), daemon=True)
        serving.start()
        page = launch_browser(playwright).new_page()
        # An operator's browser runs on another machine. Here it gets only what the daemon leaves.
        for process in psutil.Process().children(recursive=True):
            process.nice(19)
        meter = source.daemon.meter
        while meter.books["served"] < 30 * SYMBOLS and serving.is_alive():
            time.sleep(0.2)
        try:
            measure(page, server.address(listener), meter)
        finally:
            done.set()
            serving.join()


if __name__ == "__main__":
    main()
