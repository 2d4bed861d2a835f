"""An adaptation as a trainer process is given it.

Every trainer imports this module as it starts, so it keeps clear of the readers and the settings.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from adapters.gate import Judgement
from adapters.recipe import ADAPTER, PAPER_ADAPTER
from adapters.training import adapt
from adapters.training.descent import Progress
from streamer.adapt.journal import Lookback, latest_days
from streamer.engine.spans import learnt
from streamer.store.store import Store


@dataclass(frozen=True)
class Adaptation:
    """Train a candidate adapter for one symbol, and put it to the gate."""

    store: str
    lookback: Lookback
    base: str
    serving: str
    rank: int | None
    seed: int
    dry_run: bool

    def run(self, progress: Progress) -> tuple[Judgement, str | None]:
        """The judgement, and the id of the new adapter if it is to serve."""
        store = _opened(self.store)
        symbol = self.lookback.symbol
        base = store.load(self.base)
        serving = None if self.serving == self.base else store.load(self.serving)
        history = latest_days(store, self.lookback, base.spec)
        if history is None:
            reason = "The journal has none of its events in trading hours and not excluded."
            return Judgement("skipped", reason), None

        # The gate may judge only on events after all that the base or the adapter has seen.
        seen = learnt(base, symbol)
        trained = (history.ts_ns >= seen.first_ns) & (history.ts_ns <= seen.last_ns)
        if serving:
            trained |= history.ts_ns <= learnt(serving, symbol).last_ns
        gate_from = int(np.flatnonzero(trained).max(initial=-1)) + 1

        recipe = PAPER_ADAPTER if base.card.paper else ADAPTER
        recipe = replace(recipe, rank=self.rank or recipe.rank)
        judgement, adapter = adapt(base, serving, history, gate_from, recipe, self.seed)
        if adapter is None or self.dry_run:
            return judgement, None
        store.save(adapter)
        return judgement, adapter.id


@lru_cache(maxsize=1)
def _opened(location: str) -> Store:
    """A night's jobs share one store, and with it the connection and what it has read."""
    return Store(location)
