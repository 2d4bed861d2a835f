"""The compiled calls of `streamer.engine.ticks`, in the form that the C shell makes them.

They take addresses as integers, with the bundle's first, and give a code of lob.h.

`python -m streamer.export.calls FILE` compiles them into an object file. It needs a process of its
own, since numba reads from its environment which processor to compile for, and only once.
"""

import sys
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba import types

from adapters.compiling import inlined
from adapters.numerics import Record
from adapters.serving import pipeline
from adapters.serving.bundling import viewer
from adapters.spec import CLASSES, MAX_HORIZONS
from replay.market import signals
from replay.market.checks import REASONS
from streamer.engine import ticks
from streamer.engine.ticks import BUNDLE_ROWS, DROPPED, NO_CALL

# What a call gives, by its number in lob.h. The sequencer's reasons follow from FIRST_REASON on.
OK, WARMING_UP = range(2)
FIRST_REASON = 2
CODES = ("ok", "warming_up", *REASONS[1:], "bad_time", "bad_symbol", "bad_argument", "failed")

PREDICTION = np.dtype(  # lob_prediction, whose `symbol` and `model` the shell fills in
    [
        ("symbol", np.intp),
        ("ts", np.int64),
        ("seq", np.int64),
        ("bid", np.float64),
        ("ask", np.float64),
        ("horizon_ms", np.int64, MAX_HORIZONS),
        ("expected_bps", np.float32, MAX_HORIZONS),
        ("sigma_bps", np.float32, MAX_HORIZONS),
        ("p_down", np.float32),
        ("p_flat", np.float32),
        ("p_up", np.float32),
        ("direction", np.int32),
        ("quality", np.int32),
        ("horizons", np.int32),
        ("model", np.uint8, 32),
    ],
    align=True,
)
_BUNDLE_SHAPE = (BUNDLE_ROWS, 4)
_CLASSES = len(CLASSES)
_bundle_at = viewer(np.zeros((1, 1), np.int64))
_side_at = viewer(np.zeros((1, 1)))
_name_at = viewer(np.zeros(1, np.int64))
_prediction_at = viewer(np.zeros(1, PREDICTION))
_memory_at = pipeline.BUNDLER.arrays


def lob_py_update(
    address: int,
    slot: int,
    ts_ns: int,
    bids: int,
    bid_count: int,
    asks: int,
    ask_count: int,
    out: int,
) -> int:
    bundle = _bundle_at(address, _BUNDLE_SHAPE)
    bid_levels = _side_at(bids, (bid_count, 2))
    ask_levels = _side_at(asks, (ask_count, 2))
    result = ticks.on_book(bundle, slot, ts_ns, bid_levels, ask_levels)
    if result < 0:
        return WARMING_UP if result == NO_CALL else _code(result)
    memory = _memory_at(bundle)
    horizons_ns = memory.rules[0].horizons_ns[: memory.blend.shape[1]]
    _fill(_prediction_at(out, (1,))[0], memory.latest[slot], horizons_ns)
    return OK


def lob_py_trade(
    address: int, slot: int, ts_ns: int, price: float, size: float, side: float
) -> int:
    return _code(ticks.on_trade(_bundle_at(address, _BUNDLE_SHAPE), slot, ts_ns, price, size, side))


def lob_py_signal(address: int, slot: int, ts_ns: int, name: int, value: float, kind: float) -> int:
    words = _name_at(name, (signals.NAME_WORDS,))
    return _code(
        ticks.on_signal(_bundle_at(address, _BUNDLE_SHAPE), slot, ts_ns, words, value, kind)
    )


def lob_py_gap(address: int, slot: int) -> int:
    ticks.on_gap(_bundle_at(address, _BUNDLE_SHAPE), slot)
    return OK


@inlined
def _code(result: int) -> int:
    return OK if result == NO_CALL else result + DROPPED - 1 + FIRST_REASON


@inlined
def _fill(prediction: Record, latest: Record, horizons_ns: Any) -> None:
    prediction.ts = latest.ts_ns
    prediction.seq = latest.seq
    prediction.bid = latest.bid
    prediction.ask = latest.ask
    prediction.p_down = latest.forecasts[0]
    prediction.p_flat = latest.forecasts[1]
    prediction.p_up = latest.forecasts[2]
    prediction.direction = latest.call - 1
    prediction.quality = latest.quality
    prediction.horizons = len(horizons_ns)
    for head in range(MAX_HORIZONS):
        is_used = head < len(horizons_ns)
        prediction.horizon_ms[head] = horizons_ns[head] // 10**6 if is_used else 0
        prediction.expected_bps[head] = latest.forecasts[_CLASSES + head] if is_used else np.nan
        prediction.sigma_bps[head] = latest.sigmas[head] if is_used else np.nan


def object_code() -> bytes:
    """The four calls under their own names, in numba's calling convention, with all they use."""
    whole, real = types.int64, types.float64
    signatures = {
        lob_py_update: (whole,) * 8,
        lob_py_trade: (whole, whole, whole, real, real, real),
        lob_py_signal: (whole, whole, whole, whole, real, real),
        lob_py_gap: (whole, whole),
    }
    jit: Any = numba.njit
    bare = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    module = binding.parse_assembly("")
    for function, arguments in signatures.items():
        compiled = jit(whole(*arguments), error_model="numpy", **bare)(function)
        own = binding.parse_assembly(compiled.inspect_llvm(arguments))
        (call,) = [each for each in own.functions if function.__name__ in each.name]
        call.name = function.__name__  # in place of numba's long name for it
        for each in (*own.functions, *own.global_variables):
            if not each.is_declaration and each.name != function.__name__:
                each.linkage = "internal"
        module.link_in(own)

    # Drop what only Python would call, so that the library needs nothing of it.
    config: Any = numba.config
    features = {"cpu": config.CPU_NAME, "features": config.CPU_FEATURES}
    machine = binding.Target.from_default_triple().create_target_machine(
        **features, opt=3, reloc="pic", codemodel="small"
    )
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(object_code())
