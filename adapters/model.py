"""Bases and adapters as plain arrays, their safetensors form, and merging, all without torch."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy
from msgspec.structs import replace
from numpy.typing import NDArray

from adapters.errors import ModelError
from adapters.spec import CLASSES, Horizon, Spec

FORMAT = 2
PACKAGED = Path(__file__).with_name("base.safetensors")
Weights = Mapping[str, NDArray[np.floating]]


class Span(msgspec.Struct, frozen=True):
    """The events of a symbol that fed a model's inputs or targets, both ends included."""

    symbol: str
    first_ns: int
    last_ns: int


class Card(msgspec.Struct, frozen=True):
    """All of a model but its weights."""

    spec: Spec
    trained_on: tuple[Span, ...] = ()
    base: str | None = None  # the id of the base, in an adapter and in what is merged from it
    events: int = 0  # windows trained on
    rank: int = 0
    paper: bool = False  # a base trained by the paper's recipe, as its adapters then are
    format: int = FORMAT
    sample: str | None = None  # the sampling that it was trained on; None if unknown or several
    data: tuple[str, ...] = ()  # the data sets behind a packaged base, with their credit


@dataclass(frozen=True, eq=False)
class Model:
    """A base, an adapter, or the two merged.

    A base's weights are float32 and have the paper's shapes. Layer i of a bilinear network has
    `i.w1` (D', D), `i.w2` (T, T') and `i.bias` (D', T'). A TABL layer also has `i.w` (T, T), whose
    diagonal is 1/T, and `i.lam` (1,). `0.context` (T' * D', 24) reads any context.

    Every layer but the last ends in a ReLU. The softmax of the first three outputs gives calibrated
    probabilities, which `call` (3,) weighs for the class-balanced call. The other outputs are the
    heads. A "book" input has `input.mean` and `input.scale`, (40,) float64.

    For a base's weight `name`, an adapter has either `name:delta`, which is added as it is, or the
    factors `name:0`, `name:1` (and `name:2` for a convolution), each (that axis, rank).
    """

    card: Card
    weights: Weights

    @cached_property
    def id(self) -> str:
        """A name derived from the content, so that any damage shows."""
        digest = hashlib.sha256(self._card_json)
        for name, weight in sorted(self.weights.items()):
            digest.update(f"{name}{weight.shape}".encode() + weight.tobytes())
        return f"{'adapter' if self.card.base else 'base'}-{digest.hexdigest()[:16]}"

    @cached_property
    def _card_json(self) -> bytes:
        """A loaded model keeps its stored text, so that its id outlives new fields of the card."""
        return msgspec.json.encode(self.card)

    @property
    def spec(self) -> Spec:
        return self.card.spec

    def to_bytes(self) -> bytes:
        header = msgspec.json.encode({"id": self.id, "card": msgspec.Raw(self._card_json)}).decode()
        tensors = {name: np.ascontiguousarray(weight) for name, weight in self.weights.items()}
        return safetensors.numpy.save(tensors, {"lob-streamer": header})

    @staticmethod
    def from_bytes(data: bytes) -> "Model":
        try:
            weights = safetensors.numpy.load(data)
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            stored = msgspec.json.decode(
                header["__metadata__"]["lob-streamer"], type=dict[str, msgspec.Raw]
            )
            model = Model(msgspec.json.decode(stored["card"], type=Card), weights)
            name = json.loads(bytes(stored["id"]))
            vars(model)["_card_json"] = bytes(stored["card"])
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise ModelError(f"damaged, or not a lob-streamer model ({error})") from error
        if model.card.format > FORMAT:
            raise ModelError(f"model format {model.card.format} needs a newer lob-streamer")
        if model.id != name:
            raise ModelError("damaged: the weights do not match their checksum")
        return model


def merge(base: Model, adapter: Model) -> Model:
    """Eq. 15: each weight plus its low-rank term (Eqs. 11-13, 24). The diagonal of W stays 1/T."""
    if adapter.card.base != base.id:
        raise ModelError(f"{adapter.id} was trained on {adapter.card.base}, not on {base.id}")
    merged = {
        name: weight + _term(name, weight.ndim, adapter.weights)
        for name, weight in base.weights.items()
    }
    return Model(adapter.card, merged)


def with_horizons(base: Model, horizons: tuple[Horizon, ...]) -> Model:
    """A base for other horizons, in which each takes the head of the nearest that `base` has.

    No training is needed, because the blend sizes a head by the outcomes of its new horizon.
    """
    if horizons == base.spec.horizons:
        return base
    if not horizons or not base.spec.horizons:
        raise ModelError(
            f"{base.id} cannot gain its first horizon or lose its last; train another base"
        )
    spec = replace(base.spec, horizons=horizons)
    distance = abs(np.log(spec.horizons_ns[:, None] / base.spec.horizons_ns))
    rows = [*range(len(CLASSES)), *(len(CLASSES) + distance.argmin(1))]
    last = len(spec.layers) - 1
    by_output = {f"{last}.w1", f"{last}.bias", f"{last}.filters"}
    weights = {
        name: weight[rows] if name in by_output else weight for name, weight in base.weights.items()
    }
    return Model(replace(base.card, spec=spec), weights)


def _term(name: str, axes: int, adapter: Weights) -> NDArray[np.floating] | float:
    if f"{name}:0" not in adapter:
        return adapter.get(f"{name}:delta", 0.0)
    factors = [adapter[f"{name}:{axis}"] for axis in range(axes)]
    term: NDArray[np.floating] = np.einsum("ak,bk->ab" if axes == 2 else "ak,bk,ck->abc", *factors)
    if name.endswith(".w"):
        np.fill_diagonal(term, 0)
    return term
