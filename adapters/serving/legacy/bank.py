"""The model that each slot is served by, in the form that its forward pass needs."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from adapters.model import Model
from adapters.serving.legacy import kernel, pipeline
from adapters.serving.legacy.pipeline import Memory, Models, Serve
from adapters.serving.legacy.vectors import FLOAT, LANES, ROWS
from adapters.spec import WIDTH, WINDOW

Floats = NDArray[np.float32]


class CompiledBank:
    """Bilinear networks, packed for the kernel. Row 0 is the base, and row `slot + 1` that slot's own model."""

    def __init__(self, base: Model) -> None:
        self._plan, packed = _pack(base)
        self._scratch = _aligned(*kernel.scratch_shape(self._plan))
        self._rows = _aligned(1, len(packed))
        self._rows[0] = packed

    def put(self, row: int, model: Model) -> None:
        if row >= len(self._rows):
            rows = _aligned(2 * row, self._rows.shape[1])
            rows[: len(self._rows)] = self._rows
            self._rows = rows
        self._rows[row] = _pack(model)[1]

    def serving(self, memory: Memory, models: Models) -> Serve:
        """The pipeline on these arrays, until the next `put`."""
        return partial(
            pipeline.serve_compiled,
            ((*memory,), (*models,), (self._plan, self._rows, self._scratch)),
        )

    def forward(
        self,
        row_of: NDArray[np.int32],
        tape: Floats,
        windows: NDArray[np.int64],
        shadow: bool,
        out: Floats,
    ) -> None:
        kernel.forward(self._plan, self._rows, row_of, tape, windows, shadow, self._scratch, out)


class TorchBank:
    """Convolutional networks, which torch serves."""

    def __init__(self, base: Model) -> None:
        self._networks: dict[int, Callable[[Floats], Floats]] = {}
        self.put(0, base)

    def put(self, row: int, model: Model) -> None:
        from adapters.training import torch_forward

        self._networks[row] = torch_forward(model)

    def serving(self, memory: Memory, models: Models) -> Serve:
        return partial(pipeline.serve, (memory, models, self.forward))

    def forward(
        self,
        row_of: NDArray[np.int32],
        tape: Floats,
        windows: NDArray[np.int64],
        shadow: bool,
        out: Floats,
    ) -> None:
        windows = windows[row_of[windows[:, 2]] > 0] if shadow else windows
        rows = row_of[windows[:, 2]] * (not shadow)
        for row in np.unique(rows):
            first, events, _ = windows[rows == row].T
            out[events] = self._networks[row](tape[first[:, None] + np.arange(WINDOW)])


def bank_for(base: Model) -> CompiledBank | TorchBank:
    return CompiledBank(base) if base.spec.bilinear else TorchBank(base)


def _pack(model: Model) -> tuple[NDArray[np.int64], Floats]:
    """The kernel's plan, and the weights transposed for time-major activations, each on a vector's boundary."""
    plan: list[list[int]] = []
    parts: list[NDArray[np.floating]] = []
    for number, layer in enumerate(model.spec.layers):
        w1, w, w2, bias, share = (
            model.weights.get(f"{number}.{name}", np.empty(0)).T
            for name in ("w1", "w", "w2", "bias", "lam")
        )
        features, steps = (
            (plan[-1][kernel.D_OUT], plan[-1][kernel.T_OUT]) if plan else (WIDTH, WINDOW)
        )
        plan.append(
            [
                layer.kind == "tabl",
                features,
                steps,
                layer.features,
                layer.steps,
                _padded(w1).shape[1],
            ]
        )
        cycled = bias[np.arange(layer.steps + ROWS) % layer.steps]
        for weight in (_padded(w1), w, w2, _padded(cycled), share):
            plan[-1].append(FLOAT * sum(map(len, parts)))
            parts.append(_padded(weight.ravel()))
    return np.array(plan, np.int64), np.concatenate(parts, dtype=np.float32)


def _padded(weight: NDArray[np.floating]) -> NDArray[np.floating]:
    zeros = np.zeros((*weight.shape[:-1], -weight.shape[-1] % LANES), weight.dtype)
    return np.concatenate([weight, zeros], axis=-1)


def _aligned(rows: int, floats: int) -> Floats:
    """Zeros that start on a cache line: a vector that straddles two costs twice as much to load."""
    room = np.zeros(rows * floats + LANES, np.float32)
    start = -room.ctypes.data % (LANES * FLOAT) // FLOAT
    return room[start : start + rows * floats].reshape(rows, floats)
