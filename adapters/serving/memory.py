"""All that serving remembers of each symbol, and the room that it works in.

Each part's record is declared in its own module. A new field there needs nothing here: in a state
that was saved without it, it starts at zero. Raise a part's version when a field changes its
meaning, and saved records of that part start afresh.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters import features, inputs
from adapters.blend import BLEND, EVENT
from adapters.conditions import CONDITIONS
from adapters.context import CONTEXT_MEMORY
from adapters.model import Model
from adapters.numerics import Floats32
from adapters.serving import packing
from adapters.serving.calls import CALLING
from adapters.serving.clock_offset import CLOCK_OFFSET
from adapters.serving.kernel import GROUP, KEPT, LAYER, STRIDE
from adapters.serving.move_scores import MOVE_SCORES
from adapters.serving.scoreboard import PENDING_CALL, SCOREBOARD
from adapters.serving.vectors import LANES
from adapters.serving.watch import WATCH
from adapters.serving.windows import WINDOW_RECORD
from adapters.signals import DESCRIBED, MOST_SIGNALS, SIGNAL
from adapters.spec import CLASSES, MAX_HORIZONS, WIDTH, Spec
from adapters.stacking import STACK
from adapters.width import VARIANCES

Records = NDArray[Any]

LATEST = np.dtype(  # a symbol's newest prediction
    [
        ("ts_ns", np.int64),
        ("seq", np.int64),
        ("bid", np.float64),
        ("ask", np.float64),
        ("forecasts", np.float32, len(CLASSES) + MAX_HORIZONS),  # probabilities, expected moves
        ("sigmas", np.float32, MAX_HORIZONS),  # 0 or NaN where there is none
        ("call", np.int8),
        ("quality", np.int8),
        ("is_set", np.bool_),  # false until the window of the symbol's last event is full
        ("is_current", np.bool_),  # no swap has come since
        ("was_ever_set", np.bool_),
        # For single ticks: the `model_number` that made it, until a call has returned it.
        ("unreturned", np.int64),
        ("signals", np.int8),  # how many the symbol has
        ("signal_states", np.int8, MOST_SIGNALS),  # of `adapters.signals`
    ],
    align=True,
)
SERVING = np.dtype(  # the model that serves a symbol in this process, which is never saved
    [
        ("weights", np.int64),  # the address of its packed weights
        ("is_adapted", np.bool_),
        ("model_number", np.int64),
        ("call_weights", np.float32, len(CLASSES)),
        # Events that a model has learnt from are never scored. An adapter counts as having seen
        # everything up to its last event.
        ("base_first_ns", np.int64),
        ("base_last_ns", np.int64),
        ("adapter_last_ns", np.int64),
        # For single ticks: the address of the times at which its market closes and opens in turn.
        ("edges", np.int64),
        ("edge_count", np.int64),
    ],
    align=True,
)
RULES = np.dtype(  # what the base fixes for every symbol
    [
        ("base_weights", np.int64),
        ("base_call_weights", np.float32, len(CLASSES)),
        ("has_context", np.bool_),
        ("labels_are_given", np.bool_),
        ("is_live", np.bool_),  # its books are a market's own, so their conditions are judged
        ("threshold_bps", np.float64),
        ("least_unit", np.float64),
        ("horizons_ns", np.int64, MAX_HORIZONS),
        ("hides_inputs", np.bool_),  # only to find out what they are worth
        ("is_hidden", np.int8, STRIDE),
    ],
    align=True,
)

NOTE = np.dtype(  # what was known of an event in the group when its inputs were made
    [
        ("age", np.int64),  # how many events its window had before it
        ("unit_bps", np.float64),  # of its heads; 0 for a "book" input
        ("mark", np.int8),  # of `adapters.conditions`
        ("quality", np.int8),
        ("has_stale_rows", np.bool_),
        ("is_upheaval", np.bool_),
        ("has_signals", np.bool_),
    ],
    align=True,
)


class Part(NamedTuple):
    """A table of per-symbol state."""

    record: np.dtype[Any]
    shape: tuple[int, ...]  # of one symbol's records
    # What its content depends on. It starts afresh when another base changes that.
    depends_on: Literal["stream", "horizons", "classes", "base", "process"]
    version: int = 1


def parts(spec: Spec) -> dict[str, Part]:
    """The tables that serving keeps for a base of this spec."""
    horizons = len(spec.horizons)
    delay = spec.label.delay
    return {
        "features": Part(features.FEATURE_MEMORY, (), "classes"),
        "window": Part(WINDOW_RECORD, (), "classes"),
        "mids": Part(np.dtype(np.float64), (delay + 2,), "classes"),
        "last_mids": Part(np.dtype(np.float64), (3,), "classes"),
        "pending": Part(PENDING_CALL, (delay,), "classes"),
        "scoreboard": Part(SCOREBOARD, (), "classes"),
        "context": Part(CONTEXT_MEMORY, (), "classes"),
        "calls": Part(CALLING, (), "base"),
        "blend": Part(BLEND, (horizons,), "base"),
        "move_scores": Part(MOVE_SCORES, (horizons,), "base"),
        "watch": Part(WATCH, (len(spec.targets),), "base"),
        "conditions": Part(CONDITIONS, (), "stream"),
        "variances": Part(VARIANCES, (), "stream"),
        "clock_offset": Part(CLOCK_OFFSET, (), "stream"),
        "latest": Part(LATEST, (), "stream"),
    }


def meanings(base_id: str, spec: Spec) -> dict[str, object]:
    """For each `Part.depends_on`, what must stay the same for the content to go on holding."""
    return {
        "stream": "always",
        "horizons": ("horizons", spec.horizons),
        "classes": (spec.input, spec.label),
        "base": base_id,
        "process": "",
    }


def signal_parts(spec: Spec) -> dict[str, Part]:
    """The tables for signals. They are large, so an engine has them only once a signal has come."""
    return {
        "signals": Part(SIGNAL, (MOST_SIGNALS,), "stream"),
        "stacks": Part(STACK, (len(spec.horizons),), "horizons"),
    }


def unsaved_parts(plan: Records) -> dict[str, Part]:
    """The tables that make sense only in this process. See `kernel.forward` for the last two."""
    first_features = int(plan["padded"][:1].sum())
    return {
        "serving": Part(SERVING, (), "process"),
        "projected": Part(np.dtype(np.float32), (2, KEPT * first_features), "process"),
        "is_projected": Part(np.dtype(np.bool_), (), "process"),
    }


class Memory(NamedTuple):
    """What compiled code works on: each of the `parts` by slot, then what all symbols share."""

    features: Records
    window: Records
    mids: NDArray[np.float64]
    last_mids: NDArray[np.float64]
    pending: Records
    scoreboard: Records
    context: Records
    calls: Records
    blend: Records
    move_scores: Records
    watch: Records
    conditions: Records
    variances: Records
    clock_offset: Records
    latest: Records
    serving: Records  # this and the next two are the `unsaved_parts`
    projected: Floats32
    is_projected: NDArray[np.bool_]
    signals: Records  # this and the next have only one row, never used, until a signal has come
    stacks: Records
    rules: Records  # (1,)
    z_score: NDArray[np.float64]  # (2, 40) for a "book" input, else no rows
    plan: Records  # (layers,); no rows for a network that torch serves
    scratch: Floats32  # from here on, each thread has its own `workspace`
    strip: Floats32  # (KEPT + GROUP, STRIDE) the inputs of the group in hand
    notes: Records  # (GROUP,)
    described_signals: Records  # (GROUP,) of the events that have any
    event: Records  # (1,) the one whose moves are being forecast
    outputs: Floats32  # (2, GROUP, LANES) of the served model and of the base


def shared_memory(base: Model | None, plan: Records, base_weights: int) -> dict[str, Records]:
    """The fields of Memory that all symbols share. Without a base, they only have the types."""
    rules = np.zeros(1, RULES)
    rules["base_weights"] = base_weights
    if base is not None:
        rules["base_call_weights"] = base.weights["call"]
        rules["has_context"] = base.spec.has_context
        rules["labels_are_given"] = base.spec.label.given
        rules["is_live"] = base.spec.live
        rules["least_unit"] = base.spec.least_unit
        rules["threshold_bps"] = base.spec.label.threshold_bps
        rules["horizons_ns"][0, : len(base.spec.horizons)] = base.spec.horizons_ns
    unused = signal_parts(base.spec if base else Spec())
    return {
        **{name: np.zeros((1, *part.shape), part.record) for name, part in unused.items()},
        "rules": rules,
        "z_score": np.empty((0, WIDTH)) if base is None else inputs.z_score(base),
        "plan": plan,
        **workspace(plan),
    }


def workspace(plan: Records) -> dict[str, Records]:
    """The fields of Memory in which one thread works on its group of events."""
    return {
        "scratch": packing.scratch_for(plan),
        "strip": packing.aligned(KEPT + GROUP, STRIDE),
        "notes": np.zeros(GROUP, NOTE),
        "described_signals": np.zeros(GROUP, DESCRIBED),
        "event": np.zeros(1, EVENT),
        "outputs": packing.aligned(2 * GROUP, LANES).reshape(2, GROUP, LANES),
    }


def example_memory() -> Memory:
    """A Memory of one symbol, from which the types of every other are known."""
    plan = np.zeros(0, LAYER)
    tables = parts(Spec()) | unsaved_parts(plan)
    rows = {name: np.zeros((1, *part.shape), part.record) for name, part in tables.items()}
    return Memory(**rows, **shared_memory(None, plan, 0))
