"""Models from files, and the engine that serves one of them in the user's process."""

import os
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from adapters.model import PACKAGED, Model, merge
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from streamer.engine import Engine, Prepared
from streamer.errors import StreamerError
from streamer.store.store import read_model


@dataclass(frozen=True, eq=False)
class Adapted(Model):
    """An adapter merged with its base. It keeps both, as an expected move draws on both."""

    base: Model
    adapter: Model

    @property
    def id(self) -> str:
        """The adapter's, as the daemon's predictions name it."""
        return self.adapter.id


def load_model(path: str | os.PathLike[str] | None = None) -> Model:
    """The packaged base, or the model in a file.

    An adapter comes merged with its base, which must lie beside it.
    """
    path = Path(path or PACKAGED)
    model = read_model(path)
    if model.card.base is None:
        return model
    base = read_model(path.with_stem(model.card.base))
    return Adapted(model.card, merge(base, model).weights, base, model)


def engine_for(
    model: Model, pause_minutes: float, sample: str | None
) -> tuple[Engine, Prepared | None]:
    """An engine with the model's base, and the adapter that every symbol is to get, if any.

    Without `sample`, it takes the books that the model was trained on.
    """
    if not isinstance(model, Model):
        raise TypeError(f"a model comes from streamer.load_model, and is no {type(model).__name__}")
    if not isinstance(pause_minutes, Real):
        kind = type(pause_minutes).__name__
        raise TypeError(f"pause_minutes must be a number, not a {kind}; give trades as trades=")
    if not 0 < pause_minutes <= 10**6:
        raise ValueError(f"pause_minutes must be above 0 and at most 1000000, not {pause_minutes}")
    base = model.base if isinstance(model, Adapted) else model
    trained_on = model.card.sample or base.card.sample
    try:
        sampling = Sampling.parse(str(sample or trained_on or "all"))
    except ValueError as error:
        raise ValueError(f"sample {error}, not {sample!r}") from None
    if trained_on and Sampling.parse(trained_on) != sampling:
        raise StreamerError(
            f"{model.id} was trained with sample={trained_on!r}, so it cannot serve {sample!r}"
        )
    engine = Engine(base, int(pause_minutes * MINUTE_NS), sampling)
    return engine, engine.prepare(model.adapter) if isinstance(model, Adapted) else None


def check_servable(model: Model) -> None:
    """Refuse a model that a `Forecaster` cannot serve."""
    if not isinstance(model, Model):
        raise TypeError(f"model must come from streamer.load_model, not be {model!r}")
    if not model.spec.bilinear:
        raise StreamerError(f"{model.id} is a CNN, which needs torch; use streamer.predict")
    if not model.spec.live:
        raise StreamerError(f"{model.id} needs FI-2010's own files; use streamer.predict")
