"""Which model serves each slot of an engine, and the swaps that have yet to begin."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from adapters.serving import move_scores, scoreboard, watch
from adapters.serving.pipeline import Forward
from adapters.serving.prepared import Prepared
from replay.market.slots import Slots
from streamer.engine.spans import BEFORE_ALL_NS, learnt


class SlotModels:
    """Keeps the models of one base alive, and points each slot's records at the one that serves."""

    def __init__(self, slots: Slots, base: Prepared) -> None:
        self.base = base
        self.ids: list[str] = []  # by slot. Steps keep this list, so every change makes a new one.
        self.planned: dict[int, tuple[int, Prepared]] = {}  # by slot, with the first `seq`
        # Restored slots whose state names an adapter. The base serves them, but their recent scores
        # stay until it has served an event, since that adapter is usually swapped in before.
        self.unconfirmed: set[int] = set()
        self._slots = slots
        self._adapters: dict[int, Prepared] = {}

    def start_on_base(self, slots: Sequence[int]) -> None:
        """Let the base serve these slots, and leave their state as it is."""
        self.release(slots)
        self.ids += [self.base.id] * (len(self._slots) - len(self.ids))
        spans = [learnt(self.base.model, self._slots.names[slot]) for slot in slots]
        serving = self._rows("serving")
        serving["base_first_ns"][slots] = [span.first_ns for span in spans]
        serving["base_last_ns"][slots] = [span.last_ns for span in spans]
        self._point_to(slots, self.base, BEFORE_ALL_NS)

    def release(self, slots: Sequence[int]) -> None:
        """Let go of the adapters of these slots."""
        self.ids = self.ids.copy()
        self.unconfirmed.difference_update(slots)
        for slot in slots:
            self.planned.pop(slot, None)
            if self._adapters.pop(slot, None):
                self.ids[slot] = self.base.id

    def swap(self, slot: int, prepared: Prepared) -> None:
        """Serve the slot with this model from its next event on."""
        if prepared is self.base:
            self._point_to(slot, prepared, BEFORE_ALL_NS)
            self._adapters.pop(slot, None)
        else:
            self._point_to(slot, prepared, learnt(prepared.model, self._slots.names[slot]).last_ns)
            self._adapters[slot] = prepared
        if self.ids[slot] != prepared.id:
            self.ids = self.ids.copy()
            self.ids[slot] = prepared.id
        self.unconfirmed.discard(slot)
        models = self._rows("models")[slot]
        if models["serving"] == prepared.id.encode():
            return
        latest = self._rows("latest")[slot]
        if latest["is_current"]:
            models["earlier"] = models["serving"]
            latest["is_current"] = False
        models["serving"] = prepared.id
        self.restart_scores(slot)

    def restart_scores(self, slot: int) -> None:
        """Start the slot's recent scores anew, since they belong to one model."""
        scoreboard.restart(self._rows("scoreboard")[slot : slot + 1], self._rows("pending")[slot])
        move_scores.restart(self._rows("move_scores")[slot])
        watch.forget_gains(self._rows("watch")[slot])

    def forwards(self, slot: int) -> list[Forward]:
        """For a network that torch serves: the slot's own, then any base beside it."""
        models = [self._adapters.get(slot), self.base]
        return [model.forward for model in models if model and model.forward]

    def _point_to(self, slots: Any, prepared: Prepared, last_learnt_ns: int) -> None:
        serving = self._rows("serving")
        serving["weights"][slots] = prepared.address
        serving["model_number"][slots] = prepared.number
        serving["call_weights"][slots] = prepared.call_weights
        serving["is_adapted"][slots] = prepared is not self.base
        serving["adapter_last_ns"][slots] = last_learnt_ns
        self._rows("is_projected")[slots] = False

    def _rows(self, table: str) -> NDArray[Any]:
        return self._slots.tables[table].rows
