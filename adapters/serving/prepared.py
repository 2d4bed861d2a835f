"""A model that is ready to serve."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from adapters.model import Model, merge
from adapters.serving import packing
from adapters.serving.kernel import LAYER
from adapters.serving.pipeline import Forward


@dataclass(frozen=True, eq=False)
class Prepared:
    """A base, or an adapter merged into it, packed for the kernel or built in torch."""

    model: Model  # the base or the adapter
    base_id: str
    call_weights: NDArray[np.floating]  # (3,)
    plan: NDArray[Any]
    weights: NDArray[np.float32]  # packed
    forward: Forward | None  # for a convolutional network, which torch serves

    @classmethod
    def of(cls, base: Model, adapter: Model | None = None) -> Self:
        merged = base if adapter is None else merge(base, adapter)
        named = (adapter or base, base.id, merged.weights["call"])
        if base.spec.bilinear:
            return cls(*named, *packing.pack(merged), None)
        from adapters.training.autograd import torch_forward  # slow to import, and rarely needed

        return cls(*named, np.zeros(0, LAYER), np.zeros(0, np.float32), torch_forward(merged))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy from another process needs its weights on a cache line again."""
        weights = packing.aligned(1, len(state["weights"]))[0]
        weights[:] = state["weights"]
        vars(self).update(state, weights=weights)

    @property
    def id(self) -> str:
        return self.model.id

    @property
    def number(self) -> int:
        """Its id as compiled code can compare it."""
        return int(self.id[-15:], 16)

    @property
    def address(self) -> int:
        return self.weights.ctypes.data
