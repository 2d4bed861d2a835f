"""The forward pass against ONNX Runtime on the same weights, and the engine on many symbols."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from adapters.compiling import compiled
from adapters.history import History
from adapters.inputs import inputs_of
from adapters.serving import kernel, packing
from adapters.serving.kernel import GROUP, KEPT, STRIDE
from adapters.serving.vectors import LANES
from adapters.spec import WINDOW
from benchmarks.peers import onnx_network
from benchmarks.workload import compare, events, in_turns, seconds, whole
from streamer import load_model
from tests.markets import engine, made_up_adapter

WINDOWS = 4096
SIZES = (16, 32, 64, 128, 256, 512, 1024, WINDOWS)


def real_inputs(model):
    """The inputs of enough real events for WINDOWS windows."""
    books = whole(events(WINDOWS + KEPT, 1))
    return inputs_of(model, History("A", books.ts_ns, books.origin == 0, books.levels))


@compiled(_nrt=False)
def _forward(plan, weights, strip, projected, scratch, out):
    for first in range(0, len(out), GROUP):
        windows = min(len(out) - first, GROUP)
        is_known = first > 0
        rows = strip[first:]
        kernel.forward(plan, weights, rows, windows, projected, is_known, scratch, out[first:])


def our_call(model, inputs):
    """The call that gives every window of these inputs, and the array that it fills."""
    plan, weights = packing.pack(model)
    strip = packing.aligned(len(inputs), STRIDE)
    strip[:, : inputs.shape[1]] = inputs
    out = packing.aligned(len(inputs) - KEPT, LANES)
    room = (packing.aligned(1, KEPT * plan["padded"][0])[0], packing.scratch_for(plan))
    call = partial(_forward, plan, weights.ctypes.data, strip, *room, out)
    call.kept = weights
    call()
    return call, out


def best_onnx(model, inputs, sizes):
    """A function that times a window in µs, at the peer's best layout and batch size."""
    windows = sliding_window_view(inputs, (WINDOW, inputs.shape[1]))[:, 0]
    _, wanted = our_call(model, inputs)
    timers = {}
    for size in sizes:
        for layout in onnx_network.LAYOUTS:
            call, out = onnx_network.call(model, windows[:size], layout)
            call()
            np.testing.assert_allclose(out, wanted[:size, :3], atol=1e-5)
            timers[f"{layout}, in batches of {size}"] = partial(micros, call, size)
    best = dict(zip(timers, map(min, in_turns(*timers.values(), rounds=7)), strict=True))
    name = min(best, key=best.get)
    print(f"  ONNX Runtime is best with {name}")
    return timers[name]


def micros(call, windows_a_call):
    return 1e6 * seconds(call, max(20_000 // windows_a_call, 5)) / windows_a_call


def engine_timer(symbols, batch):
    """A function that times an event in µs. The symbols take turns, and each has an adapter."""
    books = whole(events(20 * 2000 + 300_000, symbols))
    base = load_model()
    adapters = [engine(base).prepare(made_up_adapter(base, name)) for name in books.symbols]
    batches = [books[start : start + batch] for start in range(40_000, len(books), batch)]

    def timer():
        served = engine(base)
        for symbol, adapter in zip(books.symbols, adapters, strict=True):
            served.swap(symbol, adapter)
        served.process(books[:40_000])
        return 1e6 * sum(seconds(partial(served.process, each)) for each in batches) / 300_000

    return timer


def main():
    model = load_model()
    inputs = real_inputs(model)
    one = partial(micros, our_call(model, inputs[:WINDOW])[0], 1)
    compare("forward pass, one window", *in_turns(one, best_onnx(model, inputs, [1])), "µs", "6x")
    many = partial(micros, our_call(model, inputs)[0], WINDOWS)
    theirs = best_onnx(model, inputs, SIZES)
    compare("forward pass, in a batch", *in_turns(many, theirs), "µs", "3x")
    for batch in (4096, 65_536):
        taken = in_turns(engine_timer(2000, batch), engine_timer(5, batch), rounds=5)
        compare(
            f"the engine on 2,000 symbols against 5, batches of {batch:,}", *taken, "µs", "none"
        )


if __name__ == "__main__":
    main()
