"""The forward pass, the engine and `replay`, against ONNX Runtime on the same events and weights."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import sliding_window_view

from adapters import inputs
from adapters.serving import vectors, windows
from adapters.serving.bank import bank_for
from benchmarks.peers import onnx_network
from benchmarks.workload import compare, events, seconds, store_with_adapters, timed_command, whole
from replay.market.book_table import write_parquet
from streamer import load_model
from tests.daemons import STREAMER
from tests.markets import engine, made_up_adapter

ROUNDS, BATCH, REPLAYED = 15, 4096, 3_000_000


def ours(model, features):
    """The call that gives every window of these inputs, and the array that it fills."""
    bank, slot, seq = bank_for(model), np.zeros(len(features), np.int32), np.arange(len(features))
    tape, full = windows.advance(
        windows.new_state(1), windows.new_moments(1), slot, seq, 0 * seq, features
    )
    out = np.empty((len(features), 3), np.float32)
    return partial(bank.forward, slot[:1], tape, full, False, out), out[9:]


def best_onnx(model, features, sizes, layouts=onnx_network.LAYOUTS):
    """A function that times a window in µs, at the best layout and batch size."""
    every, (reference, wanted) = (
        sliding_window_view(features, (10, 40))[:, 0],
        ours(model, features),
    )
    reference()
    options = []
    for size in sizes:
        for layout in layouts:
            call, out = onnx_network.call(model, every[:size], layout)
            call()
            np.testing.assert_allclose(out, wanted[:size], atol=1e-5)
            options.append((partial(micros, call, size), f"{layout}, batches of {size}"))
    timer, name = options[
        np.min([[timer() for timer, _ in options] for _ in range(9)], axis=0).argmin()
    ]
    print(f"  ONNX Runtime is best with {name}")
    return timer


def micros(call, windows_a_call):
    return 1e6 * seconds(call, max(20_000 // windows_a_call, 5)) / windows_a_call


def rounds(*timers, count=ROUNDS):
    return zip(*([timer() for timer in timers] for _ in range(count)), strict=True)


def engine_timer(books, batch, adapted):
    def timer():
        served = engine()
        for symbol in books.symbols if adapted else ():
            served.swap(symbol, made_up_adapter(served.base, symbol))
        served.process(books[:100])
        batches = [books[start : start + batch] for start in range(100, len(books), batch)]
        return (
            1e6
            * seconds(lambda: [None for each in batches if served.process(each) is None])
            / (len(books) - 100)
        )

    timer()
    return timer


def arithmetic(model):
    """Floating-point operations in a window that shares its first projection, in the cheaper order of products."""
    total, features, steps = 0, 40, 10
    for number, layer in enumerate(model.spec.layers):
        shortens = number and layer.kind == "bl" and layer.steps < steps
        total += features * layer.features * (layer.steps if shortens else steps if number else 1)
        total += (
            steps
            * (layer.steps + steps * (layer.kind == "tabl"))
            * (features if shortens else layer.features)
        )
        features, steps = layer.features, layer.steps
    return 2 * total


@njit
def _tiles(address, count):
    for _ in range(count):
        vectors.wide(
            vectors.ROWS, address, address + 8192, address + 16384, 0, 64, 64, 64, np.float32(0)
        )


def peak():
    """GFLOP/s of the kernel's innermost loop alone, on operands that stay in the first-level cache."""
    room = np.zeros(20_000, np.float32)
    call = partial(_tiles, room.ctypes.data + -room.ctypes.data % 64, 100_000)
    return (
        2e5
        * vectors.ROWS
        * 64
        * vectors.VECTORS
        * vectors.LANES
        / min(seconds(call) for _ in range(9))
        / 1e9
    )


def main():
    model, books = load_model(), whole(events(BATCH + 9, 1))
    features = inputs.step(
        inputs.z_score(model), inputs.new_state(1), books.symbol_id, books.origin == 0, books.levels
    )
    one, sizes = best_onnx(model, features, [1]), [16, 32, 64, 128, 256, 512, 1024, BATCH]
    batched = best_onnx(model, features, sizes)
    usual = best_onnx(model, features, sizes, layouts=["batch first"])
    compare(
        "forward pass, one window",
        *rounds(partial(micros, ours(model, features[:10])[0], 1), one),
        "µs",
        "6x",
    )
    in_batch = partial(micros, ours(model, features)[0], BATCH)
    compare("forward pass, in a batch", *rounds(in_batch, batched), "µs", "3x")
    compare(
        "  the same, against the usual batch-first graph", *rounds(in_batch, usual), "µs", "none"
    )
    print(
        f"  {arithmetic(model):,} operations a window: {arithmetic(model) / min(in_batch() for _ in range(5)) / 1e3:.0f} GFLOP/s, of {peak():.0f} at most"
    )
    compare(
        "one event through the engine, with an adapter",
        *rounds(engine_timer(whole(events(20_000)), 1, True), one),
        "µs",
        "1x",
    )
    compare(
        "the engine in batches, with adapters",
        *rounds(engine_timer(whole(events(200_000)), BATCH, True), batched),
        "µs",
        "none",
    )
    with tempfile.TemporaryDirectory() as folder:
        replays(Path(folder), batched, usual)


def replays(folder, batched, usual):
    peaks = {}

    def replay(symbols, start):
        shutil.rmtree(folder / "store", ignore_errors=True)
        if start:
            shutil.copytree(start, folder / "store")
        command = [
            *STREAMER,
            "replay",
            folder / f"{symbols}.parquet",
            "--no-adapt",
            "--store",
            folder / "store",
        ]
        took, peaks[symbols] = timed_command(command)
        return 1e6 * took / REPLAYED

    for symbols in (5, 1000):
        write_parquet(events(REPLAYED, symbols), folder / f"{symbols}.parquet")
    replay(5, None)
    taken, theirs, batch_first = rounds(partial(replay, 5, None), batched, usual, count=3)
    compare("replay of 3 million events, start-up included", taken, theirs, "µs", "1x")
    compare("  the same, against the usual batch-first graph", taken, batch_first, "µs", "none")
    many, few = (
        partial(replay, count, store_with_adapters(folder / f"start-{count}", count))
        for count in (1000, 5)
    )
    compare(
        "replay of 1,000 symbols with adapters, against 5",
        *rounds(many, few, count=3),
        "µs",
        "0.5x",
    )
    print(
        f"  peak memory: {peaks[1000]:.0f} MB with 1,000 symbols (target 1,000), {peaks[5]:.0f} MB with 5"
    )


if __name__ == "__main__":
    main()
