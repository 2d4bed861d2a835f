"""What adapting earns: adapters beside the base, and later adapters beside the first, kept frozen.

Only the served forecasts are stored, so an engine serves the journal again with each rival. That is
costly, and a large store is judged on each symbol's newest events. An engine that starts there has
yet to learn the size of its forecasts, so the models that served are run again from the same start.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from adapters.spec import NO_LABEL
from streamer.engine import Engine
from streamer.engine.records import Columns, prediction_columns
from streamer.evaluation.class_scores import confusion_sums, count_calls
from streamer.evaluation.move_scores import add_errors, move_sums
from streamer.evaluation.outcomes import Events, Join, model_starts
from streamer.evaluation.rows import TEXT, RowStream
from streamer.evaluation.serving_again import WARM_UP, by_model, newest_rows, spare_engine
from streamer.store.store import Store

FirstAdapter = tuple[str, int]  # its id, and the `seq` from which it served

SERVED_AGAIN = 1_000_000  # events of all symbols together
FEWEST_SERVED = 25_000  # events of one symbol; with more symbols, only the busiest are judged
SIDES = ("served", "frozen")
BASE_SIDES = ("served", "base")


class Frozen:
    """One symbol's adapters, each scored only on the events that it served.

    `over_base` holds the errors of BASE_SIDES under any adapter. `classes` and `moves` hold those
    of SIDES under a later adapter, so a return to the base or to the first counts for neither side.
    """

    def __init__(
        self, store: Store, join: Join, symbol: str, first: FirstAdapter, most_events: int
    ) -> None:
        self.classes = confusion_sums(join.spec.label, len(SIDES))
        self.moves = [move_sums(horizon, len(SIDES)) for horizon in join.spec.horizons]
        self.over_base = [move_sums(horizon, len(BASE_SIDES)) for horizon in join.spec.horizons]
        self._store = store
        self._policy = join.policy
        self._symbol = symbol
        self._first = first
        self._most_events = most_events
        self._fields = [horizon.field for horizon in join.spec.horizons]
        types = {"direction": pa.int8()} | dict.fromkeys(self._fields, pa.float32())
        self._schema = pa.schema(
            {"seq": pa.int64()}
            | {f"{side}_{name}": kind for side in (*SIDES, "base") for name, kind in types.items()}
        )
        self._predictions = RowStream(self._serve_again(), self._schema, "seq")

    def add(self, events: Events) -> None:
        rows = self._predictions.at(events.seq)
        if rows["seq"].null_count == len(rows):
            return
        calls = np.stack([rows[f"{side}_direction"].fill_null(NO_LABEL) for side in SIDES], axis=1)
        count_calls(self.classes, events, events.scored & (calls[:, 1] != NO_LABEL), calls)
        for place, field in enumerate(self._fields):
            for sums, sides in ((self.moves, SIDES), (self.over_base, BASE_SIDES)):
                forecasts = [rows[f"{side}_{field}"].to_numpy() for side in sides]
                add_errors(sums[place], events, place, forecasts)

    def _serve_again(self) -> Iterator[pa.Table]:
        """Each side's predictions of the newest events that an adapter served."""
        first_model, first_seq = self._first
        swaps = {first_seq: first_model} | self._later_swaps()
        base = self._store.load(self._policy.bases[-1])
        later = set(swaps.values()) - {first_model, base.id}
        rivals = ["frozen"] * bool(later) + ["base"] * bool(self._fields)
        if not rivals:
            return
        engines = {side: spare_engine(base, self._policy) for side in ("served", *rivals)}
        scored_seq = None
        for model, books in by_model(
            newest_rows(self._store, self._symbol, self._most_events), swaps
        ):
            assert books.origin is not None
            if scored_seq is None:
                scored_seq = books.origin[0] + WARM_UP if books.origin[0] > 0 else 0
            models = {"served": model, "frozen": model and first_model, "base": None}
            columns: Columns = {}
            for side, engine in engines.items():
                self._put(engine, models[side])
                predicted = prediction_columns(engine.process(books)[0], with_offsets=True)
                if side != "frozen" or model in later:
                    columns |= {f"{side}_{name}": column for name, column in predicted.items()}
            if model not in (None, base.id):
                columns["seq"] = columns["served_offset"]
                nulls = pa.nulls(len(columns["seq"]))
                rows = pa.table({name: columns.get(name, nulls) for name in self._schema.names})
                yield rows.cast(self._schema).filter(columns["seq"] >= scored_seq)

    def _later_swaps(self) -> dict[int, str]:
        """The models of the newest predictions after the first adapter's, by their first `seq`."""
        schema = pa.schema({"seq": pa.int64(), "model": TEXT})
        rows = self._store.read("predictions", schema, symbol=self._symbol, last=self._most_events)
        swaps = {rows["seq"][row].as_py(): model for row, model in model_starts(rows)}
        return {seq: model for seq, model in swaps.items() if seq > self._first[1]}

    def _put(self, engine: Engine, model: str | None) -> None:
        engine.add([self._symbol])
        if model and model != engine.model_of(self._symbol):
            engine.swap(self._symbol, None if model == engine.base.id else self._store.load(model))
