"""From a batch of events to its predictions and scores, in one compiled call: each call costs more than an event."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from adapters import inputs, labels
from adapters.compiling import compiled
from adapters.model import Model
from adapters.serving.legacy import kernel, scoreboard, windows

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]
Serve = Callable[..., tuple[Floats, NDArray[np.int8], Integers, Floats]]


class Memory(NamedTuple):
    """What is remembered of each symbol. Every array is (slots, ...)."""

    inputs: Doubles
    window: Floats
    moments: Floats
    mids: Doubles
    last_mid: Doubles
    pending: Floats
    pending_ns: Integers
    tally: Doubles
    blocks: Floats
    block_counts: Integers


class Models(NamedTuple):
    """What the engine knows of the models beside their weights."""

    row_of: NDArray[np.int32]  # (slots,) each symbol's row in the bank; 0 is the base
    call_weights: Floats  # (rows of the bank, 3)
    learnt: Integers  # (slots, 3) the base's first and last event, the adapter's last
    z_score: Doubles  # (2, 40) the mean and scale of a "book" input, or no rows
    threshold_bps: float


def new_state(delay: int) -> dict[str, NDArray[Any]]:
    """The fields of Memory for one slot."""
    return {
        "inputs": inputs.new_state(1),
        "window": windows.new_state(1),
        "moments": windows.new_moments(1),
        "mids": labels.new_state(1, delay),
        "last_mid": labels.new_state(1, 1),
        **scoreboard.new_state(1, delay),
    }


def new_models(base: Model) -> Models:
    call_weights, threshold_bps = (
        np.array([base.weights["call"]], np.float32),
        float(base.spec.label.threshold_bps),
    )
    return Models(
        np.empty(0, np.int32),
        call_weights,
        np.empty((0, 3), np.int64),
        inputs.z_score(base),
        threshold_bps,
    )


def _forward(network: Any, row_of: Any, tape: Any, full: Any, shadow: Any, out: Any) -> Any:
    """Uncompiled, `network` is torch's forward pass. Compiled, it is the kernel's arrays."""
    network(row_of, tape, full, shadow, out)


@overload(_forward)
def _compiled_forward(
    network: Any, row_of: Any, tape: Any, full: Any, shadow: Any, out: Any
) -> Any:
    def forward(network: Any, row_of: Any, tape: Any, full: Any, shadow: Any, out: Any) -> Any:
        kernel.forward(network[0], network[1], row_of, tape, full, shadow, network[2], out)

    return forward


def _serving(sources: int) -> Serve:
    def serve(
        arrays: Any,
        slot: NDArray[np.int32],
        run: Integers,
        seq: Integers,
        ts_ns: Integers,
        source_ns: Integers,
        levels: Doubles,
        published: NDArray[np.int8],
        excluded: NDArray[np.bool_],
    ) -> tuple[Floats, NDArray[np.int8], Integers, Floats]:
        """The probabilities, the marks, and the time and the move of the event that each one labels.

        `arrays` is the Memory and the Models, as plain tuples, which numba unpacks twice as fast, and the network.
        `published` and `excluded` have a value for each event, or are empty.
        """
        assert sources >= 0  # to close over it
        memory, models, network = Memory(*arrays[0]), Models(*arrays[1]), arrays[2]
        age = seq - run
        fresh = age == 0
        features = inputs.step(models.z_score, memory.inputs, slot, fresh, levels)
        tape, full = windows.advance(memory.window, memory.moments, slot, seq, run, features)
        served, base = np.empty((len(slot), 3), np.float32), np.empty((len(slot), 3), np.float32)
        _forward(network, models.row_of, tape, full, np.False_, served)
        _forward(network, models.row_of, tape, full, np.True_, base)

        arrived, move_bps = labels.arrive(memory.mids, slot, fresh, levels, models.threshold_bps)
        naive = (
            labels.arrive(memory.last_mid, slot, fresh, levels, 0.0)[0]
            if len(published)
            else arrived
        )
        scorable = scoreboard.scorable(models.learnt, slot, source_ns, excluded)
        marks, labelled_ns = scoreboard.score(
            memory.pending, memory.pending_ns, memory.tally, memory.blocks, memory.block_counts,
            models.call_weights, models.row_of, slot, age, ts_ns, served, base, scorable, arrived, naive, published,
        )  # fmt: skip
        return served, marks, labelled_ns, move_bps

    return serve


# numba's cache notices no edit to a callee in another file, but it does go by what a function closes over.
_PACKAGE = Path(__file__).parents[1]
serve = _serving(zlib.crc32(b"".join(map(Path.read_bytes, sorted(_PACKAGE.glob("**/[!.]*.py"))))))
serve_compiled = compiled(nogil=True)(serve)
