"""Which events lie within spans of time, such as those that a model has learnt from."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from adapters.model import Model, Span

BEFORE_ALL_NS = np.iinfo(np.int64).min
AFTER_ALL_NS = np.iinfo(np.int64).max


def learnt(model: Model, symbol: str) -> Span:
    """The span from the first to the last event of the symbol that the model trained on.

    If it trained on none, the span ends before it starts.
    """
    spans = [span for span in model.card.trained_on if span.symbol == symbol]
    first_ns = min((span.first_ns for span in spans), default=AFTER_ALL_NS)
    last_ns = max((span.last_ns for span in spans), default=BEFORE_ALL_NS)
    return Span(symbol, first_ns, last_ns)


def outside(
    spans: Sequence[Span],
    number: Mapping[str, int],
    symbol_id: NDArray[np.integer],
    ts_ns: NDArray[np.int64],
) -> NDArray[np.bool_]:
    """(events,) true for an event in none of the spans. `number` gives each symbol's id."""
    kept = np.ones(len(ts_ns), np.bool_)
    earliest_ns = int(ts_ns.min(initial=AFTER_ALL_NS))
    for span in spans:
        if span.last_ns >= earliest_ns and span.symbol in number:
            within = (span.first_ns <= ts_ns) & (ts_ns <= span.last_ns)
            kept &= ~(within & (symbol_id == number[span.symbol]))
    return kept
