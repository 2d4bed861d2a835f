"""Loads the adapters that symbols' records name."""

from collections.abc import Iterable

import numpy as np

from adapters.errors import ModelError
from adapters.model import Model, merge
from streamer.daemon.decisions import Answer
from streamer.engine import Prepared
from streamer.store.blobs import at_once
from streamer.store.requests import Verdict
from streamer.store.state import SymbolRecord
from streamer.store.store import Store, digest


def load_adapter(store: Store, base: Model, model: str) -> Prepared | None:
    """The stored model, ready to serve, or None if it is the base.

    ModelError if it is damaged, not finite, or of another base.
    """
    if model == base.id:
        return None
    adapter = store.load(model)
    if not all(np.isfinite(weight).all() for weight in merge(base, adapter).weights.values()):
        raise ModelError(f"{model} has weights that are not finite")
    return Prepared.of(base, adapter)


def load_adapters(
    store: Store, base: Model, records: Iterable[SymbolRecord]
) -> tuple[dict[str, Prepared], list[Answer]]:
    """The adapters of these symbols by id, and answers that put the base in place of bad ones."""

    def load(model: str) -> Prepared | ModelError | None:
        try:
            return load_adapter(store, base, model)
        except ModelError as error:
            return error

    serving = {record.name: record.models[-1] for record in records}
    named = {model for served in serving.values() for model in (served.model, served.previous)}
    models = sorted(named - {"", base.id})
    loaded = dict(zip(models, at_once(load, models), strict=True))
    answers = [
        _damaged(symbol, served.model, error, base)
        for symbol, served in sorted(serving.items())
        if isinstance(error := loaded.get(served.model), ModelError)
    ]
    return {model: each for model, each in loaded.items() if isinstance(each, Prepared)}, answers


def _damaged(symbol: str, model: str, error: ModelError, base: Model) -> Answer:
    verdict = Verdict(
        request=f"damage-{digest(model)}",
        symbol=symbol,
        trigger="damage",
        outcome="failed",
        reason=f"The base serves, because {error}.",
    )
    return Answer(verdict, base.id)
