"""What drives a symbol's forecast: the R² that is lost without each group of inputs or each signal.

The symbol's newest events are served again by the models that served them, once as they were and
once for each thing that is taken away. Every pass starts cold and learns its own blend, so what one
input can stand in for another does not count as lost.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adapters.inputs import GROUPS
from adapters.spec import CLASSES
from replay.errors import first_few
from replay.market.books import Books, concat
from replay.market.signals import signals_from_arrow, signals_to_arrow
from streamer.engine.records import SIGNALS
from streamer.errors import StreamerError
from streamer.evaluation import move_scores
from streamer.evaluation.intervals import Estimate, Named, Sums, mean_over_symbols
from streamer.evaluation.outcomes import Join, model_starts
from streamer.evaluation.rows import TEXT, SymbolRows
from streamer.evaluation.serving_again import WARM_UP, by_model, newest_rows, spare_engine
from streamer.store.store import Store

EVENTS = 100_000  # that are served again, unless the caller says otherwise
_SECOND_NS = 10**9


class Worth(msgspec.Struct, omit_defaults=True):
    """The R² that a group of inputs or a signal adds at one horizon. 0.01 is one point."""

    name: str
    kind: str  # inputs or signal
    horizon: str
    gain: Estimate
    a_book_late: Estimate | None = None  # a signal's gain had each value come one book later
    a_second_late: Estimate | None = None


class Explanation(msgspec.Struct):
    symbol: str
    events: int  # that were served again
    r2: dict[str, Estimate]  # with everything, at each horizon that has enough data
    worths: list[Worth]


class _Pass(NamedTuple):
    """One way of serving the events again."""

    hidden: str = ""  # a group of inputs
    signal: str = ""
    change: str = ""  # of that signal: left_out, a_book_late or a_second_late


def explain(store: Store, symbol: str | None, most_events: int = EVENTS) -> Explanation:
    """Explain the forecasts of the symbol's newest events that the present base has served."""
    if most_events < 1:
        raise StreamerError(f"events must be at least 1, not {most_events}")
    symbol = _only_symbol(store) if symbol is None else symbol
    join = Join(store)
    if not join.horizons:
        raise StreamerError("this base gives no expected moves, so there is no R² to explain")
    again = _Again(store, join, symbol, most_events)
    groups = list(GROUPS) if join.spec.input != "book" else []
    passes = [_Pass(), *(_Pass(hidden=group) for group in groups)]
    for name in again.signal_names:
        passes += (_Pass("", name, each) for each in ("left_out", "a_book_late", "a_second_late"))
    forecasts = np.stack([again.serve(each) for each in passes])

    sums = [move_scores.move_sums(horizon, len(passes)) for horizon in join.horizons]
    rows = SymbolRows(store, [symbol], start_ns=again.start_ns)
    for chunk in join.chunks(rows, symbol) if again.events else ():
        places = chunk.events.seq - again.first_seq
        is_served = (places >= 0) & (places < again.events)
        for place, own in enumerate(sums if is_served.any() else ()):
            given = forecasts[:, places[is_served], place]
            move_scores.add_errors(own, chunk.events[is_served], place, list(given))

    explanation = Explanation(symbol, again.events, {}, [])
    for horizon, own in zip(join.horizons, sums, strict=True):
        if figures := mean_over_symbols([own], lambda each: _gains(passes, each)):
            found = {each: figures.estimates[str(each)] for each in passes}
            explanation.r2[horizon.name] = found[_Pass()]
            explanation.worths += _worths(found, horizon.name)
    return explanation


def _only_symbol(store: Store) -> str:
    symbols = store.symbols()
    if len(symbols) != 1:
        raise StreamerError(f"name a symbol; the store has {first_few(symbols) or 'none'}")
    return symbols[0]


def _gains(passes: Sequence[_Pass], sums: Sums) -> Named:
    """The first pass's R², and for each other the gain that it measures."""
    r2 = move_scores.r2_figures(list(map(str, passes)))(sums)
    whole = r2[str(_Pass())]
    gains = {str(_Pass()): whole}
    for each in passes[1:]:
        if each.change.endswith("_late"):
            gains[str(each)] = r2[str(each)] - r2[str(each._replace(change="left_out"))]
        else:
            gains[str(each)] = whole - r2[str(each)]
    return gains


def _worths(found: dict[_Pass, Estimate], horizon: str) -> Iterator[Worth]:
    for each, gain in found.items():
        if each.hidden:
            yield Worth(each.hidden, "inputs", horizon, gain)
        elif each.change == "left_out":
            late = [found[each._replace(change=f"a_{unit}_late")] for unit in ("book", "second")]
            yield Worth(each.signal, "signal", horizon, gain, *late)


class _Again:
    """A symbol's newest rows, held in memory so that they can be served many times."""

    def __init__(self, store: Store, join: Join, symbol: str, most_events: int) -> None:
        self._policy = join.policy
        self._symbol = symbol
        self._base = store.load(join.policy.bases[-1])
        self._load = cache(store.load)
        self._swaps, from_seq = self._models_of_base(store, most_events)
        self._batches: list[Books] = []  # of books and trades
        signals = [SIGNALS.empty_table()]
        for rows in newest_rows(store, symbol, most_events):
            assert rows.origin is not None
            rows = rows[rows.origin >= from_seq]
            if rows.is_signal.any():
                signals.append(signals_to_arrow(rows[rows.is_signal]))
            if len(rows):
                self._batches.append(rows[~rows.is_signal])
        self._signals = pa.concat_tables(signals, promote_options="default")
        self.signal_names: list[str] = self._signals["name"].unique().to_pylist()

        times = [rows.ts_ns[~rows.is_trade] for rows in self._batches]
        self._ts_ns = np.concatenate([np.empty(0, np.int64), *times])
        self.events = len(self._ts_ns)
        self.start_ns = int(self._ts_ns.min()) if self.events else None
        self.first_seq = _seqs(self._batches[0])[0] if self.events else 0

    def serve(self, way: _Pass) -> NDArray[np.float32]:
        """(events, horizons) the expected moves, or NaN while an engine warms up."""
        engine = spare_engine(self._base, self._policy)
        engine.hide_inputs(GROUPS.get(way.hidden, []))
        engine.add([self._symbol])
        horizons = len(self._base.spec.horizons)
        expected = np.full((self.events, horizons), np.nan, np.float32)
        for model, rows in by_model(_among(self._batches, self._changed(way)), self._swaps):
            if model and model != engine.model_of(self._symbol):
                engine.swap(self._symbol, None if model == self._base.id else self._load(model))
            step, _ = engine.process(rows)
            if len(step):
                places = _seqs(step.events) - self.first_seq
                expected[places] = step.forecasts[:, len(CLASSES) :][:, :horizons]
        expected[: WARM_UP if self.first_seq else 0] = np.nan
        return expected

    def _models_of_base(self, store: Store, most_events: int) -> tuple[dict[int, str], int]:
        """The models of the newest predictions by first `seq`, and where the present base began."""
        schema = pa.schema({"seq": pa.int64(), "model": TEXT})
        rows = store.read("predictions", schema, symbol=self._symbol, last=most_events)
        if not len(rows):
            raise StreamerError(
                f"the store {store.location} has no predictions of a symbol called {self._symbol!r}"
            )
        swaps: dict[int, str] = {}
        from_seq: int | None = 0
        for row, model in model_starts(rows):
            seq = rows["seq"][row].as_py()
            if self._base.id in (model, self._load(model).card.base):
                swaps[seq] = model
                from_seq = seq if from_seq is None else from_seq
            else:
                swaps.clear()
                from_seq = None
        return swaps, np.iinfo(np.int64).max if from_seq is None else from_seq

    def _changed(self, way: _Pass) -> pa.Table:
        """The signals, with the `seq` of the events that they precede in this pass."""
        signals = self._signals
        is_chosen = pc.equal(signals["name"], way.signal).to_numpy()
        if not is_chosen.any():
            return signals
        if way.change == "left_out":
            return signals.filter(~is_chosen)
        seq = signals["seq"].to_numpy()
        later = seq + 1 if way.change == "a_book_late" else self._a_second_later(signals)
        place = signals.schema.get_field_index("seq")
        return signals.set_column(place, "seq", [np.where(is_chosen, later, seq)]).sort_by("seq")

    def _a_second_later(self, signals: pa.Table) -> NDArray[np.int64]:
        """A signal came at its own time, as far as that lies between the books around it."""
        steps_ns = np.maximum(np.diff(self._ts_ns, prepend=self._ts_ns[0]), 0)
        elapsed_ns = steps_ns.cumsum()
        places = signals["seq"].to_numpy() - self.first_seq
        early_ns = self._ts_ns[places] - signals["ts"].cast(pa.int64()).to_numpy()
        came_ns = elapsed_ns[places] - early_ns.clip(0, steps_ns[places])
        later = np.maximum(elapsed_ns.searchsorted(came_ns + _SECOND_NS), places)
        return np.asarray(later + self.first_seq)


def _among(batches: Iterable[Books], signals: pa.Table) -> Iterator[Books]:
    """The batches with the signals, which are sorted by `seq`, before their events."""
    seq = signals["seq"].to_numpy()
    for rows in batches:
        start, end = seq.searchsorted(_seqs(rows)[[0, -1]] + [0, 1])
        if start < end:
            own = signals_from_arrow(signals[start:end])
            own.origin = own.seq
            rows = concat([own, rows])
            rows = rows[np.argsort(_seqs(rows), kind="stable")]
        yield rows


def _seqs(rows: Books) -> NDArray[np.int64]:
    """Each row's `seq` in the store."""
    assert rows.origin is not None
    return rows.origin
