"""What adapting earns: adapters beside the base, and later adapters beside the first, kept frozen.

Only the served forecasts are stored, so an engine serves the journal again with each rival. That is
costly, and a large store is judged on each symbol's newest events. An engine that starts there has
yet to learn the size of its forecasts, so the models that served are run again from the same start.
"""

from adapters.spec import NO_LABEL
from streamer.evaluation.class_scores import confusion_sums, count_calls
from streamer.evaluation.move_scores import add_errors, move_sums
from streamer.evaluation.outcomes import Events, Join
from streamer.evaluation.serving_again import Rerun, Variant

FirstAdapter = tuple[str, int]  # its id, and the `seq` from which it served

SERVED_AGAIN = 1_000_000  # events of all symbols together
FEWEST_SERVED = 25_000  # events of one symbol; with more symbols, only the busiest are judged


class Frozen:
    """One symbol's adapters, each scored only on the events that it served.

    `over_base` holds the errors of the served model and of the base, under any adapter. `classes`
    and `over_first` hold those of the served model and of the first adapter, under a later one. So
    a return to the base or to the first adapter counts for neither side.
    """

    def __init__(self, join: Join, symbol: str, first: FirstAdapter, most_events: int) -> None:
        self.classes = confusion_sums(join.spec.label, 2)
        self.over_first = [move_sums(horizon, 2) for horizon in join.spec.horizons]
        self.over_base = [move_sums(horizon, 2) for horizon in join.spec.horizons]
        self._base = join.base.id
        self._first, self._first_seq = first
        self._rerun = Rerun(join, symbol, most_events)
        swaps = self._rerun.swaps
        variants = [Variant(swaps), Variant({})]
        if set(swaps.values()) - {self._first, self._base}:
            variants.append(Variant({seq: self._first for seq in swaps if seq >= self._first_seq}))
        self._rerun.serve(variants)

    def add(self, events: Events) -> None:
        calls, moves = self._rerun.at(events)
        is_served = events.scored & (calls[0] != NO_LABEL) & (events.seq >= self._first_seq)
        is_adapted = is_served & (events.model != self._base)
        is_later = is_adapted & (events.model != self._first)
        count_calls(self.classes, events, is_later, calls[[0, -1]])
        for place, forecasts in enumerate(moves):
            add_errors(self.over_base[place], events, place, forecasts[:2], is_adapted)
            add_errors(self.over_first[place], events, place, forecasts[[0, -1]], is_later)
