"""From books to predictions and scores, for live and replay alike. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.model import Model, Span, merge
from adapters.serving.legacy import pipeline
from adapters.serving.legacy.bank import bank_for
from adapters.serving.legacy.scoreboard import confusion_by_slot
from adapters.spec import Spec
from replay.market.books import PUBLISHED_HORIZONS, Books, concat
from replay.market.sequencer_legacy import Sampling, Sequenced, Sequencer
from replay.market.slots_legacy import Slots
from streamer.engine.spans import learnt as learnt
from streamer.engine.spans import outside as outside
from streamer.errors import StreamerError

_EARLIEST, _LATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_UNPUBLISHED, _NONE_EXCLUDED = np.empty(0, np.int8), np.empty(0, np.bool_)


@dataclass(slots=True)
class Step:
    """What a batch gave. Every array has a row per event."""

    events: Books
    probabilities: NDArray[np.float32]  # (events, 3); meaningless where there is no call
    marks: NDArray[
        np.int8
    ]  # (events, 6) the call or -1, then the outcome of the event that this one labels
    labelled_ns: NDArray[np.int64]  # the time of that event
    move_bps: NDArray[np.float32]  # its move
    spec: Spec = Spec()
    models: Sequence[str] = ()
    model_id: Any = None
    trades: Books = field(default_factory=Books.empty)

    def __len__(self) -> int:
        return len(self.events)

    def confusion(self) -> NDArray[np.int64]:
        return confusion_by_slot(self.events.symbol_id, self.marks, len(self.events.symbols))

    @staticmethod
    def join(steps: Sequence["Step"]) -> "Step":
        number: dict[str, int] = {}
        ids = [
            np.array([number.setdefault(m, len(number)) for m in step.models], np.int32)[
                step.model_id
            ]
            for step in steps
        ]
        names = ("probabilities", "marks", "labelled_ns", "move_bps")
        arrays = [np.concatenate([getattr(step, name) for step in steps]) for name in names]
        events = concat([step.events for step in steps])
        return Step(events, *arrays, steps[0].spec, list(number), np.concatenate(ids))


class Engine:
    """Its output does not depend on how the stream is cut into batches."""

    def __init__(self, base: Model, pause_ns: int, sampling: Sampling) -> None:
        self.slots = Slots()
        self.sequencer = Sequencer(self.slots, pause_ns, sampling)
        self.excluded: Sequence[Span] = ()
        self._rule = base.spec.label
        self.delay = label_delay(base)
        self.slots.declare(**pipeline.new_state(self.delay))
        self.set_base(base)

    def set_base(self, base: Model) -> None:
        """Serve every symbol with this base, which has the same input and label rule as the one before."""
        self.base, self._priced = base, base.spec.priced
        self.models: list[str] = []  # (slots,) the id of each symbol's model
        self._bank, self._known = bank_for(base), pipeline.new_models(base)
        self._bind()

    def swap(self, symbol: str, adapter: Model | None) -> None:
        """Serve the symbol with the base and this adapter from its next event on."""
        model = self.base if adapter is None else merge(self.base, adapter)
        slot = self.slots.add(symbol)
        self._enrol()
        if adapter is not None:
            self._bank.put(slot + 1, model)
        self._known.row_of[slot] = 0 if adapter is None else slot + 1
        self._known.call_weights[slot + 1] = model.weights["call"]
        self._known.learnt[slot, 2] = (
            _EARLIEST if adapter is None else learnt(adapter, symbol).last_ns
        )
        self.models[slot] = (adapter or self.base).id
        self._bind()

    def model_ids(self) -> tuple[str, ...]:
        """(slots,) the model that serves each symbol."""
        self._enrol()
        return tuple(self.models)

    def process(self, books: Books) -> tuple[Step, Sequenced]:
        sequenced = self.sequencer.process(books)
        events, published, excluded = sequenced.events, _UNPUBLISHED, _NONE_EXCLUDED
        if len(self.models) < len(self.slots.names):
            self._enrol()
        if events.priced != self._priced and len(events):
            raise StreamerError(_UNPRICED[events.priced])
        if self._rule.kind == "published":
            published = published_labels(events, self._rule.horizon)
        if self.excluded:
            excluded = ~outside(self.excluded, self.slots.number, events.symbol_id, events.ts_ns)
        served = self._serve(
            events.symbol_id,
            events.run,
            events.seq,
            events.ts_ns,
            events.source_ns,
            events.levels,
            published,
            excluded,
        )
        return Step(
            events, *served, self.base.spec, tuple(self.models), events.symbol_id
        ), sequenced

    def _enrol(self) -> None:
        """New symbols are served by the base."""
        new, known = self.slots.names[len(self.models) :], self._known
        spans = [
            (span.first_ns, span.last_ns, _EARLIEST)
            for span in (learnt(self.base, symbol) for symbol in new)
        ]
        self._known = known._replace(
            row_of=np.concatenate([known.row_of, np.zeros(len(new), np.int32)]),
            call_weights=np.concatenate([known.call_weights, np.zeros((len(new), 3), np.float32)]),
            learnt=np.concatenate([known.learnt, np.array(spans, np.int64).reshape(-1, 3)]),
        )
        self.models += [self.base.id] * len(new)
        self._bind()

    def _bind(self) -> None:
        """Arrays move when they grow."""
        memory = pipeline.Memory(*map(self.slots.arrays.__getitem__, pipeline.Memory._fields))
        self._serve = self._bank.serving(memory, self._known)


_UNPRICED = {
    False: "these books are normalised and hold no prices, but the base was trained on prices; use --preset paper",
    True: "the base was trained on normalised books, which hold no prices; train one on books like these",
}


def label_delay(base: Model) -> int:
    """Events from a prediction to its label. One of FI-2010's columns stands for ten of the exchange's events."""
    rule = base.spec.label
    return rule.horizon // 10 if rule.kind == "published" else rule.horizon


def published_labels(events: Books, horizon: int) -> NDArray[Any]:
    if events.published is None:
        if len(events):
            raise StreamerError(
                "published labels exist only in FI-2010; use --input book for the paper's input alone"
            )
        return _UNPUBLISHED
    return events.published[:, PUBLISHED_HORIZONS.index(horizon)].copy()
