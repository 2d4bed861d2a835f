"""What the trainer process is given to do. Only `run` imports torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from adapters.gate import Judgement
from adapters.recipe import ADAPTER, BASE, MAX_BASE_EVENTS, PAPER_ADAPTER, PAPER_BASE
from adapters.spec import Spec
from streamer.adapt.journal import Reach, latest_days
from streamer.adapt.sample import Sample
from streamer.engine.engine import learnt
from streamer.errors import StreamerError
from streamer.sources.recording import Recording
from streamer.store.store import Store

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Adaptation:
    store: Path
    reach: Reach
    base: str
    serving: str
    rank: int | None
    seed: int
    dry_run: bool

    def run(self, progress: Progress) -> tuple[Judgement, str | None]:
        """The judgement, and the id of the new adapter if it is to serve."""
        from adapters.training import adapt

        store, symbol = Store(self.store), self.reach.symbol
        base, serving = (
            store.load(self.base),
            None if self.serving == self.base else store.load(self.serving),
        )
        if (history := latest_days(store, self.reach, base.spec.label)) is None:
            return Judgement(
                "skipped", "The journal has none of its events in trading hours and not excluded."
            ), None
        seen = learnt(base, symbol)
        trained = (history.ts_ns >= seen.first_ns) & (history.ts_ns <= seen.last_ns)
        if serving:
            trained |= history.ts_ns <= learnt(serving, symbol).last_ns
        gate_from = int(np.flatnonzero(trained).max(initial=-1)) + 1
        recipe = PAPER_ADAPTER if base.card.paper else ADAPTER
        judgement, adapter = adapt(
            base,
            serving,
            history,
            gate_from,
            replace(recipe, rank=self.rank or recipe.rank),
            self.seed,
        )
        if adapter is None or self.dry_run:
            return judgement, None
        store.save(adapter)
        return judgement, adapter.id


@dataclass(frozen=True)
class BaseTraining:
    recording: Recording
    rows: int | None  # how many of its first rows to learn from
    spec: Spec
    paper: bool
    seed: int

    def run(self, progress: Progress) -> bytes:
        from adapters.model import Model
        from adapters.training import train_base

        sample = Sample(MAX_BASE_EVENTS)
        for events in self.recording.usable_events(self.rows):
            sample.add(events)
        if not (histories := sample.histories(self.spec.label)):
            raise StreamerError("the input has no valid books in trading hours to train on")
        base = train_base(
            histories, self.spec, PAPER_BASE if self.paper else BASE, self.seed, progress
        )
        return Model(replace(base.card, paper=self.paper), base.weights).to_bytes()
