"""From books and trades to predictions and scores, for live, replay and Python alike. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapters.model import Model, Span
from adapters.serving import pipeline, watch
from adapters.serving.memory import (
    Memory,
    meanings,
    parts,
    shared_memory,
    signal_parts,
    unsaved_parts,
)
from adapters.serving.pipeline import Batch
from adapters.serving.prepared import Prepared
from adapters.serving.threads import Threads
from adapters.spec import CLASSES, Spec
from replay.market.books import Books
from replay.market.hours import Market, closes
from replay.market.sequencer import Sampling, Sequenced, Sequencer
from replay.market.slots import Table
from streamer.engine.readings import Readings
from streamer.engine.slot_models import SlotModels
from streamer.engine.spans import outside
from streamer.engine.states import MODELS, States, put, take
from streamer.engine.step import Step
from streamer.errors import StreamerError

_NO_TIMES = np.empty(0, np.int64)
_NO_LABELS = np.empty(0, np.int8)
_NO_FLAGS = np.empty(0, np.bool_)
_WARMED = ("blend", "calls")  # the tables that a base fills slowly, from matured outcomes
_SIGNAL_TABLES = tuple(signal_parts(Spec()))


class Engine:
    """Serves every symbol with the base, or with an adapter of its own.

    Its output does not depend on how the stream is cut into batches. Only `prepare` may be called
    while another thread uses the engine.
    """

    def __init__(
        self, base: Model, pause_ns: int, sampling: Sampling, serves_once: bool = False
    ) -> None:
        self.excluded: Sequence[Span] = ()  # events that are served but not scored
        self.markets: Sequence[Market] = ()  # no outcome of a horizon reaches past their closes
        self.sequencer = Sequencer(pause_ns, sampling, serves_once)
        self._slots = self.sequencer.slots
        self._tables = self._slots.tables
        self._slots.declare("models", MODELS)
        self._threads: Threads | None = None
        self._take_base(base, kept=())
        self._own_tables = {*self._tables, *_SIGNAL_TABLES}

    @property
    def symbols(self) -> Sequence[str]:
        """Each slot's symbol, or "" if the slot is free."""
        return self._slots.names

    @property
    def slot_of(self) -> dict[str, int]:
        return self._slots.number

    def process(self, books: Books) -> tuple[Step, Sequenced]:
        """Serve a batch of books and trades."""
        if books.priced != self.base.spec.priced and len(books):
            raise StreamerError(_WRONG_KIND[books.priced])
        self.add(self._slots.missing(books))
        sequenced = self.sequencer.process(books)
        events = sequenced.events
        if self._models.unconfirmed:
            for slot in self._models.unconfirmed.intersection(events.symbol_id.tolist()):
                self._models.swap(slot, self._models.base)
        if sequenced.trades.signal is not None:
            self.make_room_for_signals()
        batch = self._batch(sequenced)
        models = self._models.ids
        model_id = events.symbol_id
        if self._models.planned and (due := self._due_swaps()):
            is_later = self._serve_around(batch, due)
            model_id = np.where(is_later, model_id + len(models), model_id)
            models = [*models, *self._models.ids]
        else:
            self._serve(batch)
        results = (batch.forecasts, batch.classes, batch.labelled_ns, batch.move_bps)
        return Step(self.base.spec, events, sequenced.trades, models, model_id, *results), sequenced

    def load_code(self) -> None:
        """Load or compile the code that serves events, by serving none."""
        nothing = replace(Books.empty(), run=_NO_TIMES, seq=_NO_TIMES)
        self._serve(self._batch(Sequenced(nothing, nothing, nothing, np.empty(0, np.int8))))

    # Symbols

    def add(self, symbols: Iterable[str]) -> None:
        """Give a slot to each symbol that has none. The base serves it."""
        if new := self._slots.add(symbols):
            self._start_new(new)

    def numbered(self, books: Books) -> Books:
        """The same rows with slots for symbol ids. New symbols are added."""
        self.add(self._slots.missing(books))
        return self._slots.numbered(books)

    def drop(self, symbols: Iterable[str]) -> None:
        """Remove the symbols with all their state. Later symbols reuse their slots."""
        self._models.release(self._slots.drop(symbols))

    def forget(self, symbols: Iterable[str]) -> None:
        """Make the symbols as good as new, except that their `seq` goes on."""
        symbols = list(symbols)
        slots = [self.slot_of[symbol] for symbol in symbols]
        next_seq = self._rows("numbering")["next_seq"][slots]
        for name in self._own_tables & self._tables.keys():
            self._rows(name)[slots] = np.zeros((), self._rows(name).dtype)
        self._rows("numbering")["next_seq"][slots] = next_seq
        self._start_new(symbols)

    def open_run(self, symbols: Iterable[str] | None = None) -> None:
        """Make the next book of these symbols, or of all, open a run, because events were lost."""
        self.sequencer.open_run(symbols)

    def next_seq(self, symbol: str) -> int:
        return int(self._rows("numbering")["next_seq"][self.slot_of[symbol]])

    def held_origins(self) -> list[int]:
        """The `origin` of each book that waits for its time to be confirmed."""
        return self.sequencer.held_origins()

    # Models

    def prepare(self, adapter: Model) -> Prepared:
        """Merge and pack an adapter of the base, so that its swap takes only microseconds."""
        return Prepared.of(self.base, adapter)

    def swap(
        self, symbol: str, adapter: Model | Prepared | None, from_seq: int | None = None
    ) -> None:
        """Serve the symbol with this adapter, or with the base alone.

        That begins with event `from_seq`, or with the next one if that is later. It replaces any
        swap of the symbol that has not begun.
        """
        prepared = self.prepare(adapter) if isinstance(adapter, Model) else adapter
        prepared = prepared or self._models.base
        if prepared.base_id != self.base.id:
            raise StreamerError(f"{prepared.id} was prepared for {prepared.base_id}")
        self.add([symbol])
        slot = self.slot_of[symbol]
        if from_seq is not None and from_seq > self.next_seq(symbol):
            self._models.planned[slot] = (from_seq, prepared)
        else:
            self._models.planned.pop(slot, None)
            self._models.swap(slot, prepared)

    def set_base(self, base: Model) -> None:
        """Serve every symbol with this base from its next event on.

        Windows and waiting calls go on if the base has the input and the classes of the one
        before. Otherwise predictions resume once the windows have filled again.
        """
        old = self.base
        self._take_base(base, _kept_parts(old.id, old.spec, base))
        self._outdate_latest(list(self.slot_of.values()), old.spec)
        for slot in self.slot_of.values():
            self._models.swap(slot, self._models.base)

    def take_warmed(self, warmed: States) -> None:
        """Let these symbols go on with what they learnt on the same base in another engine."""
        symbols = [symbol for symbol in warmed.symbols if symbol in self.slot_of]
        if warmed.base != self.base.id or not symbols:
            return
        slots = [self.slot_of[symbol] for symbol in symbols]
        warmed = warmed.select(symbols).without_waiting()
        for name in _WARMED:
            put(self._rows(name), slots, warmed[name])

    def hide_inputs(self, columns: Sequence[int]) -> None:
        """Serve as if these inputs were always zero, to find out what they are worth."""
        self._shared["rules"]["hides_inputs"] = len(columns) > 0
        self._shared["rules"]["is_hidden"][0, list(columns)] = True

    def model_of(self, symbol: str) -> str:
        """The id of the model that serves the symbol's next event."""
        return self._models.ids[self.slot_of[symbol]]

    def restart_scores(self, symbol: str) -> None:
        """Start the symbol's recent scores anew, and with them the watch for drift."""
        self._models.restart_scores(self.slot_of[symbol])
        self.restart_drift(symbol)

    def restart_drift(self, symbol: str) -> None:
        """Take the market as it is from now on for the one to compare with."""
        watch.forget_skills(self._rows("watch")[self.slot_of[symbol]])

    # State

    def declare(self, name: str, record: np.dtype[Any]) -> Table:
        """Add a table of the caller's own, which is exported and restored with the engine's."""
        return self._slots.declare(name, record)

    def readings(self) -> Readings:
        tables = {name: table.rows for name, table in self._tables.items()}
        return Readings.of(self.symbols, self.base.spec, tables)

    def export(self, symbols: Iterable[str] | None = None) -> States:
        """A copy of the state of these symbols, or of all."""
        symbols = tuple(self.slot_of if symbols is None else symbols)
        slots = [self.slot_of[symbol] for symbol in symbols]
        has_signals = (self._rows("signal_names")["names"][slots, 0] != b"").any()
        left_out = self._unsaved if has_signals else (*self._unsaved, *_SIGNAL_TABLES)
        names = [name for name in self._tables if name not in left_out]
        tables = {name: take(self._rows(name), slots) for name in names}
        return States(symbols, self.base.id, self.base.spec, tables)

    def restore(self, states: States) -> None:
        """Add these symbols, or overwrite them. The base serves them until they are swapped.

        Swapping in the model that a state names leaves its recent scores as they were.
        """
        self._slots.add(states.symbols)
        slots = [self.slot_of[symbol] for symbol in states.symbols]
        if "signals" in states.tables:  # which it has wherever a symbol has had one
            self.make_room_for_signals()
        holding = _kept_parts(states.base, states.spec, self.base)
        outdated = (parts(states.spec) | signal_parts(states.spec)).keys() - holding
        for name in self._tables:
            is_given = name in states.tables and name not in outdated
            put(self._rows(name), slots, states[name] if is_given else _NO_TIMES)
        self._outdate_latest(slots, states.spec)
        self._models.start_on_base(slots)
        named = self._rows("models")["serving"][slots] != self.base.id.encode()
        self._models.unconfirmed.update(np.array(slots, np.intp)[named].tolist())

    def make_room_for_signals(self) -> None:
        """Add the tables for signals, if they are not there yet."""
        if "signals" not in self._tables:
            for name, part in signal_parts(self.base.spec).items():
                self._slots.declare(name, part.record, part.shape)
            self._threads = None

    def bundle(self) -> NDArray[np.int64]:
        """The serving memory for compiled code. A new symbol, base or first signal outdates it."""
        return self._current_threads().bundle

    def memory(self) -> Memory:
        """The arrays that are bundled."""
        return self._current_threads().memory

    def _current_threads(self) -> Threads:
        if self._threads is None or len(self._threads.memory.serving) != self._slots.capacity:
            own = self._tables.keys() & Memory._fields
            tables = {name: self._tables[name].allocated for name in own}
            self._threads = Threads(Memory(**(self._shared | tables)))
        return self._threads

    def _rows(self, table: str) -> NDArray[Any]:
        return self._tables[table].rows

    def _take_base(self, base: Model, kept: Iterable[str]) -> None:
        prepared = Prepared.of(base)
        self.base = base
        self._models = SlotModels(self._slots, prepared)
        self._shared = shared_memory(base, prepared.plan, prepared.address)
        self._threads = None
        self._unsaved = unsaved_parts(prepared.plan)
        for_signals = signal_parts(base.spec) if "signals" in self._tables else {}
        for name, part in (self._unsaved | parts(base.spec) | for_signals).items():
            if name not in kept:
                self._slots.declare(name, part.record, part.shape)
        self._models.start_on_base(list(self.slot_of.values()))

    def _outdate_latest(self, slots: list[int], old: Spec) -> None:
        """A prediction from before a change of horizons has no expected moves at the new ones."""
        if old.horizons != self.base.spec.horizons:
            self._rows("latest")["forecasts"][slots, len(CLASSES) :] = np.nan
            self._rows("latest")["sigmas"][slots] = np.nan

    def _start_new(self, symbols: Sequence[str]) -> None:
        slots = [self.slot_of[symbol] for symbol in symbols]
        self._models.start_on_base(slots)
        self._rows("models")["serving"][slots] = self.base.id

    def _batch(self, sequenced: Sequenced) -> Batch:
        spec = self.base.spec
        events = sequenced.events
        trades = sequenced.trades
        assert events.seq is not None and events.run is not None
        count = len(events.seq)
        source_ns = events.source_ns
        close_ns = _NO_TIMES
        if self.markets and spec.horizons:
            close_ns = closes(self.markets, events.symbols, events.symbol_id, source_ns)
        excluded = _NO_FLAGS
        if self.excluded:
            excluded = ~outside(self.excluded, self.slot_of, events.symbol_id, events.ts_ns)
        traded = pipeline.NO_TRADES
        if trades.trade is not None and trades.seq is not None:
            traded = {
                "trade_order": self._by_slot(trades.symbol_id),
                "trade_slot": trades.symbol_id,
                "trade_seq": trades.seq,
                "trade_ns": trades.source_ns,
                "trades": trades.trade,
            }
        return Batch(
            self._by_slot(events.symbol_id),
            events.symbol_id,
            events.seq,
            events.run,
            events.ts_ns,
            source_ns,
            events.levels,
            close_ns,
            events.published_labels(spec.label.horizon) if spec.label.given else _NO_LABELS,
            excluded,
            **traded,
            **pipeline.room_for_results(count, spec),
        )

    def _by_slot(self, slot: NDArray[np.int32]) -> NDArray[np.int64]:
        """The rows in a stable order by slot. NumPy sorts 16-bit numbers in linear time."""
        keys = slot.astype(np.uint16) if self._slots.capacity <= 2**16 else slot
        return keys.argsort(kind="stable")

    def _serve(self, batch: Batch) -> None:
        if self.base.spec.bilinear:
            self._current_threads().serve(batch)
        else:
            pipeline.serve_by_torch(self.bundle(), self.memory(), batch, self._models.forwards)

    def _due_swaps(self) -> list[int]:
        """The slots whose planned swap falls within the batch just sequenced, or right after it."""
        next_seq = self._rows("numbering")["next_seq"]
        planned = self._models.planned.items()
        return [slot for slot, (from_seq, _) in planned if from_seq <= next_seq[slot]]

    def _serve_around(self, batch: Batch, due: list[int]) -> NDArray[np.bool_]:
        """Serve what comes before the due swaps, make them, and serve the rest, which is marked."""
        from_seq = np.full(len(self.symbols), np.iinfo(np.int64).max)
        from_seq[due] = [self._models.planned[slot][0] for slot in due]
        is_later = batch.seq >= from_seq[batch.slot]
        is_later_trade = batch.trade_seq >= from_seq[batch.trade_slot]

        def serve_part(later: bool) -> None:
            order = batch.order[is_later[batch.order] == later]
            trade_order = batch.trade_order[is_later_trade[batch.trade_order] == later]
            self._serve(batch._replace(order=order, trade_order=trade_order))

        serve_part(later=False)
        for slot in due:
            self._models.swap(slot, self._models.planned.pop(slot)[1])
        serve_part(later=True)
        return is_later


_WRONG_KIND = {  # by whether the books hold prices
    False: "these books are normalised and hold no prices, but the base was trained on prices; "
    "use --preset paper",
    True: "the base was trained on normalised books, which hold no prices; "
    "train one on books like these",
}


def _kept_parts(base_id: str, spec: Spec, new: Model) -> list[str]:
    """The parts of a state from one base that still hold under another."""
    before = meanings(base_id, spec)
    after = meanings(new.id, new.spec)
    tables = (parts(spec) | signal_parts(spec)).items()
    return [name for name, part in tables if before[part.depends_on] == after[part.depends_on]]
