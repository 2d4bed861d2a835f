"""What re-adapting earns: the served model beside the symbol's first adapter, kept frozen.

The frozen model's forecasts are not stored, so the engine serves the journal again with it. That
costs more than all the other figures together. A large store is therefore judged on each symbol's
newest events.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from adapters.model import Model
from adapters.spec import NO_LABEL
from replay.market.book_table import TIME, from_arrow
from replay.market.books import Books, concat
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from replay.market.trade_table import trades_from_arrow
from streamer.engine import Engine
from streamer.engine.records import TRADES, prediction_columns
from streamer.evaluation.class_scores import confusion_sums, count_calls
from streamer.evaluation.move_scores import add_errors, move_sums
from streamer.evaluation.outcomes import EventChunk, Join
from streamer.evaluation.rows import RowStream
from streamer.store.store import Store

FirstAdapter = tuple[str, int]  # its id, and the `seq` from which it served

SERVED_AGAIN = 2_000_000  # events of all symbols together
FEWEST_SERVED = 40_000  # events of one symbol; with more symbols, only the busiest are judged
WARM_UP = 10_000  # events that are not scored, unless the engine starts where the daemon did
_BATCH = 16_384
_TRADES = TRADES.append(pa.field("recorded_ts", TIME))


class Frozen:
    """One symbol's scores, from the first prediction of a later model on.

    In `classes` and in each horizon's `moves`, the served model comes before the frozen one.
    """

    def __init__(
        self, store: Store, join: Join, symbol: str, first: FirstAdapter, most_events: int
    ) -> None:
        self.classes = confusion_sums(join.spec.label, 2)
        self.moves = [move_sums(horizon, 2) for horizon in join.spec.horizons]
        self._first_model, self._first_seq = first
        self._is_replaced = False
        self._fields = [horizon.field for horizon in join.spec.horizons]
        schema = pa.schema(
            {"seq": pa.int64(), "direction": pa.int8()} | dict.fromkeys(self._fields, pa.float32())
        )
        predictions = _serve_again(store, join, symbol, first, most_events, schema)
        self._predictions = RowStream(predictions, schema, "seq")

    def add(self, chunk: EventChunk) -> None:
        events = chunk.events
        if not self._is_replaced:
            later = (
                row
                for row, model in chunk.models()
                if model != self._first_model and events.seq[row] > self._first_seq
            )
            events = events[next(later, len(events)) :]
            self._is_replaced = len(events) > 0
        if self._is_replaced:
            frozen = self._predictions.at(events.seq)
            call = frozen["direction"].fill_null(NO_LABEL).to_numpy()
            calls = np.stack([events.calls[:, 0], call], axis=1)
            count_calls(self.classes, events, events.scored & (call >= 0), calls)
            for place, field in enumerate(self._fields):
                forecasts = [events.expected_bps[:, place], frozen[field].to_numpy()]
                add_errors(self.moves[place], events, place, forecasts)


def _serve_again(
    store: Store, join: Join, symbol: str, first: FirstAdapter, most_events: int, schema: pa.Schema
) -> Iterator[pa.Table]:
    """The predictions of the symbol's newest events, had it kept its first adapter."""
    model, from_seq = first
    adapter = store.load(model)
    engine = _engine(store.load(join.policy.bases[-1]), join)
    first_seq = None
    for books in _newest(store, symbol, most_events):
        assert books.origin is not None
        if first_seq is None:
            first_seq = int(books.origin[0])
            engine.swap(symbol, adapter, from_seq=max(from_seq - first_seq, 0))
        columns = prediction_columns(engine.process(books)[0], with_offsets=True)
        columns["seq"] = columns["offset"]
        warm = columns["seq"] >= (first_seq and first_seq + WARM_UP)
        yield pa.table([columns[name][warm] for name in schema.names], schema=schema)


def _engine(base: Model, join: Join) -> Engine:
    """An engine like the daemon's, for books that have been sampled already."""
    engine = Engine(base, int(join.policy.pause_minutes * MINUTE_NS), Sampling())
    engine.markets = join.policy.markets
    engine.excluded = join.policy.excluded
    return engine


def _newest(store: Store, symbol: str, count: int) -> Iterator[Books]:
    """The symbol's last events and their trades, in order of arrival, with `seq` as `origin`."""
    trades = RowStream(store.scan("trades", symbol=symbol, columns=_TRADES), _TRADES, "seq")
    ends = store.read("journal", pa.schema({"seq": pa.int64()}), symbol=symbol, last=1)
    first_seq = ends["seq"].to_numpy().max(initial=0) + 1 - count
    for piece in store.scan("journal", symbol=symbol, last=count):
        for batch in piece.filter(piece["seq"].to_numpy() >= first_seq).to_batches(_BATCH):
            seq = batch["seq"].to_numpy()
            yield _in_order(from_arrow(batch), trades.between(seq[0], seq[-1]))


def _in_order(books: Books, trades: pa.Table) -> Books:
    books.after_loss = np.asarray(books.run == books.seq)
    rows = concat([trades_from_arrow(trades), books])
    assert rows.seq is not None
    rows.origin = rows.seq
    return rows[np.argsort(rows.seq, kind="stable")] if len(trades) else rows
