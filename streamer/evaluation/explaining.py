"""What drives a symbol's forecast: the R² that is lost without each group of inputs or each signal.

The symbol's newest events are served again by the models that served them, once as they were and
once for each thing that is taken away. Every pass starts cold and learns its own blend, so what one
input can stand in for another does not count as lost.
"""

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adapters.inputs import GROUPS
from replay.errors import first_few
from replay.market.books import Books, concat
from streamer.errors import StreamerError
from streamer.evaluation import move_scores
from streamer.evaluation.intervals import Estimate, Named, Sums, mean_over_symbols
from streamer.evaluation.outcomes import Join, no_predictions
from streamer.evaluation.rows import SymbolRows
from streamer.evaluation.serving_again import Rerun, Variant, seq_of
from streamer.store.store import Store

EVENTS = 100_000  # that are served again, unless the caller says otherwise
_SECOND_NS = 10**9
_DELAYS = ("never", "book", "second")  # of a signal, in the order of the gains in `Worth`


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


def explain(store: Store, symbol: str | None, most_events: int = EVENTS) -> Explanation:
    """Explain the forecasts of the symbol's newest events that the present base has served."""
    if most_events < 1:
        raise StreamerError(f"events must be at least 1, not {most_events}")
    symbol = _only_symbol(store) if symbol is None else symbol
    join = Join(store, brief=True)
    if not join.horizons:
        raise StreamerError("this base gives no expected moves, so there is no R² to explain")
    rerun = Rerun(join, symbol, most_events)
    if not rerun.has_predictions:
        raise no_predictions(store, symbol)
    explanation = Explanation(symbol, len(rerun.ts_ns), {}, [])
    if not explanation.events:
        return explanation

    groups = GROUPS if join.spec.input != "book" else {}
    signals = _signal_names(store, symbol, rerun)
    variants = {"whole": Variant(rerun.swaps)}
    for group, columns in groups.items():
        variants[f"inputs {group}"] = Variant(rerun.swaps, hidden=columns)
    for name in signals:
        for delay in _DELAYS:
            variants[f"{delay} {name}"] = Variant(rerun.swaps, change=_Delay(rerun, name, delay))
    rerun.serve(list(variants.values()))

    sums = [move_scores.move_sums(horizon, len(variants)) for horizon in join.horizons]
    for events in join.events(SymbolRows(symbol, {"start_ns": int(rerun.ts_ns.min())})):
        for place, forecasts in enumerate(rerun.at(events)[1]):
            move_scores.add_errors(sums[place], events, place, forecasts)

    def gains(own: Sums) -> Named:
        """What is lost in each variant. A late signal's gain is taken against none at all."""
        r2 = move_scores.r2_figures(list(variants))(own)
        late = [(f"{delay} {name}", f"never {name}") for name in signals for delay in _DELAYS[1:]]
        lost = {name: r2[f"over_{name}"] for name in list(variants)[1:]}
        return {"whole": r2["whole"]} | lost | {one: r2[one] - r2[other] for one, other in late}

    for horizon, own in zip(join.horizons, sums, strict=True):
        if found := mean_over_symbols([own], gains):
            explanation.r2[horizon.name] = found["whole"]
            for group in groups:
                worth = Worth(group, "inputs", horizon.name, found[f"inputs {group}"])
                explanation.worths.append(worth)
            for name in signals:
                by_delay = (found[f"{delay} {name}"] for delay in _DELAYS)
                explanation.worths.append(Worth(name, "signal", horizon.name, *by_delay))
    return explanation


def _only_symbol(store: Store) -> str:
    symbols = store.symbols()
    if len(symbols) != 1:
        raise StreamerError(f"name a symbol; the store has {first_few(symbols) or 'none'}")
    return symbols[0]


def _signal_names(store: Store, symbol: str, rerun: Rerun) -> list[str]:
    """The signals that came among the events that are served again, in order of arrival."""
    schema = pa.schema({"seq": pa.int64(), "name": pa.string()})
    start_ns = int(rerun.ts_ns[0]) if rerun.first_seq else None
    signals = store.read("signals", schema, symbol=symbol, start_ns=start_ns)
    place = signals["seq"].to_numpy() - rerun.first_seq
    among = signals["name"].filter((place >= 0) & (place < len(rerun.ts_ns)))
    return list(among.unique().to_pylist())


class _Delay:
    """Holds back one signal's values in consecutive batches: for ever, for a book or a second."""

    def __init__(self, rerun: Rerun, name: str, delay: str) -> None:
        self._rerun = rerun
        self._name = name.encode()
        self._delay = delay
        self._held = Books.empty()

    def __call__(self, rows: Books) -> Books:
        is_chosen = np.zeros(len(rows), bool) if rows.signal is None else rows.signal == self._name
        if self._delay == "never":
            return rows[~is_chosen]
        late = rows[is_chosen]
        late.origin = seq_of(late) + 1 if self._delay == "book" else self._a_second_later(late)
        held = concat([self._held or late[:0], late])
        is_due = seq_of(held) <= seq_of(rows)[-1]
        self._held = held[~is_due]
        rows = concat([held[is_due], rows[~is_chosen]])
        return rows[np.argsort(seq_of(rows), kind="stable")]

    def _a_second_later(self, signals: Books) -> NDArray[np.int64]:
        """The `seq` of the first event a second after each signal.

        A signal came at its own time, as far as that lies between the books around it.
        """
        ts_ns = self._rerun.ts_ns
        steps_ns = np.maximum(np.diff(ts_ns, prepend=ts_ns[0]), 0)
        elapsed_ns = steps_ns.cumsum()
        places = seq_of(signals) - self._rerun.first_seq
        came_ns = elapsed_ns[places] - (ts_ns[places] - signals.ts_ns).clip(0, steps_ns[places])
        later = np.maximum(elapsed_ns.searchsorted(came_ns + _SECOND_NS), places)
        return np.asarray(later + self._rerun.first_seq)
