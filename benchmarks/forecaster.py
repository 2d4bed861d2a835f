"""`Forecaster`: a tick against ONNX Runtime's bare call, its tail during swaps, and its start.

`python -m benchmarks.forecaster memory` instead watches its memory over 50 million ticks.
"""

import itertools
import multiprocessing
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.serving import best_onnx, real_inputs
from benchmarks.workload import (
    START_NS,
    compare,
    events,
    in_turns,
    store_with_adapters,
    timed_command,
    whole,
)
from streamer import Forecaster, load_model, logs
from tests.local import ask, local, swapping

TICKS = 20_000
SYMBOL = "stock1"
SWAP_SECONDS = 0.1
POLL_SECONDS = 0.1  # ten times as often as by default, so that every swap arrives


def real_books():
    levels = whole(events(TICKS, 1)).levels.reshape(-1, 10, 4)
    return [(book[:, 2:].copy(), book[:, :2].copy()) for book in levels]


def clock():
    return itertools.count(START_NS, 10**7)


def mean_micros(forecaster, books, times):
    update = forecaster.update
    started = time.perf_counter()
    for (bids, asks), ts_ns in zip(books, times, strict=False):
        update(SYMBOL, ts_ns, bids, asks)
    return 1e6 * (time.perf_counter() - started) / len(books)


def compiled_micros(forecaster, books, times):
    """The compiled call of `update` alone."""
    call, bundle = forecaster._on_book, forecaster._bundle
    started = time.perf_counter()
    for (bids, asks), ts_ns in zip(books, times, strict=False):
        call(bundle, 0, ts_ns, bids, asks)
    return 1e6 * (time.perf_counter() - started) / len(books)


def show_parts(adapted, on_base, books, times, theirs):
    """Where a tick's time goes. An adapter adds a network's pass, and hardly anything else."""
    refused = [(np.zeros((1, 3)), asks) for _, asks in books]  # the call returns at once
    timers = (
        partial(mean_micros, adapted, books, times),
        partial(compiled_micros, adapted, books, times),
        partial(compiled_micros, on_base, books, times),
        partial(compiled_micros, adapted, refused, times),
        theirs,
    )
    whole, compiled, with_one_network, entry, bare = np.median(in_turns(*timers), axis=1)
    networks = 2 * (compiled - with_one_network)
    rest = compiled - entry - networks
    print(
        f"  µs: Python {whole - compiled:.2f}, entering compiled code {entry:.2f}, "
        f"two networks {networks:.2f}, checks, inputs, blends and scores {rest:.2f}; "
        f"without the last, {bare / (whole - rest):.2f}x"
    )


def tail_micros(forecaster, books, times, swapping_is_on, swaps):
    """The p99.9 of `update` over two seconds, at 20,000 ticks a second."""
    swapping_is_on.value = swaps
    time.sleep(3 * POLL_SECONDS)
    taken = []
    models = set()
    due = time.perf_counter_ns()
    for (bids, asks), ts_ns in zip(2 * books, times, strict=False):
        due += 50_000
        while (started := time.perf_counter_ns()) < due:
            pass
        prediction = forecaster.update(SYMBOL, ts_ns, bids, asks)
        taken.append(time.perf_counter_ns() - started)
        models.add(prediction.model)
    assert (len(models) > 3) == swaps, models
    return np.percentile(taken, 99.9) / 1e3


def keep_swapping(store, is_on):
    """A daemon in another process, which gives the symbol a new adapter again and again."""
    logs.configure(quiet=True)
    with local(store, swapping(), name="swaps", adapt=False) as replay:
        for number, books in enumerate(events(10**6, 1, START_NS, batch=1)):
            is_on.value = is_on.value if number else 0
            time.sleep(SWAP_SECONDS)
            if is_on.value > 0:
                replay.serve(books)
                ask(replay, "adapt", SYMBOL)


def speed(folder):
    model = load_model()
    books = real_books()
    times = clock()
    theirs = best_onnx(model, real_inputs(model), [1])
    store = store_with_adapters(folder / "store", 1)
    followed = Forecaster.follow(store, poll_seconds=POLL_SECONDS)
    on_base = Forecaster()
    for what, forecaster in (("the base", on_base), ("an adapter and its base", followed)):
        ours = partial(mean_micros, forecaster, books, times)
        compare(f"update with {what}, against the bare call", *in_turns(ours, theirs), "µs", "5x")
    show_parts(followed, on_base, books, times, theirs)

    context = multiprocessing.get_context("spawn")
    is_on = context.Value("b", -1)
    daemon = context.Process(target=keep_swapping, args=(store, is_on), daemon=True)
    daemon.start()
    while is_on.value < 0 and daemon.is_alive():
        time.sleep(0.1)
    tails = [partial(tail_micros, followed, books, times, is_on, swaps) for swaps in (True, False)]
    compare("p99.9 while swaps arrive, against without", *in_turns(*tails, rounds=5), "µs", "0.67x")
    daemon.kill()

    start = [sys.executable, "-c", "import streamer; streamer.Forecaster()"]
    print(f"start: {min(timed_command(start)[0] for _ in range(3)):.1f} s  target 2")


def memory():
    books = real_books()
    forecaster = Forecaster()
    times = clock()
    for millions in range(10, 51, 10):
        for _ in range(10**7 // TICKS):
            mean_micros(forecaster, books, times)
        print(f"{millions} million ticks: {psutil.Process().memory_info().rss / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        memory() if sys.argv[1:] == ["memory"] else speed(Path(scratch))
