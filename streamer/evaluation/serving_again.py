"""A store's journal through an engine of its own, to see or to learn what another model does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adapters.model import Model
from adapters.spec import NO_LABEL
from replay.market.book_table import TIME, from_arrow, symbol_ids
from replay.market.books import Books, concat
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from replay.market.signals import signals_from_arrow
from replay.market.trade_table import trades_from_arrow
from streamer.engine import Engine
from streamer.engine.records import SIGNALS, TRADES, prediction_columns
from streamer.evaluation.outcomes import Events, Join
from streamer.evaluation.rows import TEXT, RowStream, thread_pool
from streamer.store.policy import Policy
from streamer.store.store import Store

WARM_UP = 3_000  # events that are not scored, unless an engine starts where the daemon did
_BATCH = 16_384
_RIDERS = {  # the tables whose rows precede books, each with its schema and decoder
    "trades": (TRADES.append(pa.field("recorded_ts", TIME)), trades_from_arrow),
    "signals": (SIGNALS.append(pa.field("recorded_ts", TIME)), signals_from_arrow),
}


class Variant(NamedTuple):
    """One way of serving stored events again."""

    swaps: Mapping[int, str]  # the models that serve after the base, by their first `seq`
    hidden: Sequence[int] = ()  # inputs that are set to zero
    change: Callable[[Books], Books] = lambda rows: rows  # what is done to each batch first


class Rerun:
    """Serves a symbol's newest events again in several variants. Each engine starts cold.

    It leaves out the events from before the present base. `swaps` are the models that did serve.
    """

    def __init__(self, join: Join, symbol: str, most_events: int) -> None:
        self._join = join
        self._symbol = symbol
        self._load = cache(join.store.load)
        newest = {"symbol": symbol, "last": most_events}
        journal = join.store.read("journal", pa.schema({"seq": pa.int64(), "ts": TIME}), **newest)
        served = join.store.read(
            "predictions", pa.schema({"seq": pa.int64(), "model": TEXT}), **newest
        )
        self.has_predictions = len(served) > 0
        self.swaps, from_seq = self._models_of_base(served)
        seq = journal["seq"].to_numpy()
        kept = seq >= max(from_seq, seq.max(initial=0) + 1 - most_events)
        self.ts_ns: NDArray[np.int64] = journal["ts"].cast(pa.int64()).to_numpy()[kept]
        self.first_seq = int(seq[kept][0]) if kept.any() else 0

    def serve(self, variants: Sequence[Variant]) -> None:
        """Make the forecasts that `at` gives. Each variant has an engine, and they work at once."""
        join = self._join
        events = len(self.ts_ns)
        # One more column stays empty, and stands for every event that is not served again.
        self._calls = np.full((len(variants), events + 1), NO_LABEL, np.int8)
        self._moves = np.full((len(join.spec.horizons), *self._calls.shape), np.nan, np.float32)
        engines = [spare_engine(join.base, join.policy) for _ in variants]
        for engine, variant in zip(engines, variants, strict=True):
            engine.hide_inputs(variant.hidden)
            engine.add([self._symbol])
        with thread_pool() as threads:
            for rows in newest_rows(join.store, self._symbol, events):
                rows = rows[seq_of(rows) < self.first_seq + events]  # the store may have grown
                if len(rows):
                    serve = partial(self._serve_batch, rows)
                    list(threads.map(serve, range(len(variants)), engines, variants))

    def at(self, events: Events) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        """The calls (variants, events) and the expected moves (horizons, variants, events).

        They are -1 and NaN for an event that was not served again, or while the engines warm up.
        """
        place = events.seq - self.first_seq
        place[(place < (WARM_UP if self.first_seq else 0)) | (place >= len(self.ts_ns))] = -1
        return self._calls.take(place, axis=-1), self._moves.take(place, axis=-1)

    def _serve_batch(self, rows: Books, number: int, engine: Engine, variant: Variant) -> None:
        rows = variant.change(rows)
        swaps = variant.swaps
        cuts = [0, *seq_of(rows).searchsorted(list(swaps)).tolist(), len(rows)]
        models = [engine.base.id, *swaps.values()]
        for model, (start, end) in zip(models, pairwise(cuts), strict=True):
            if start == end:
                continue
            if model != engine.model_of(self._symbol):
                engine.swap(self._symbol, None if model == engine.base.id else self._load(model))
            columns = prediction_columns(engine.process(rows[start:end])[0], with_offsets=True)
            place = columns["offset"] - self.first_seq
            self._calls[number, place] = columns["direction"]
            for moves, horizon in zip(self._moves, engine.base.spec.horizons, strict=True):
                moves[number, place] = columns[horizon.field]

    def _models_of_base(self, served: pa.Table) -> tuple[dict[int, str], int]:
        """The models since the present base took over, by first `seq`, and the `seq` of that."""
        seq = served["seq"].to_numpy()
        models, model_id = symbol_ids(served["model"])
        starts = np.flatnonzero(np.diff(model_id, prepend=-1))
        swaps = [(int(seq[row]), models[model_id[row]]) for row in starts]
        for place, (_, model) in reversed(list(enumerate(swaps))):
            if self._join.base.id not in (model, self._load(model).card.base):
                since = dict(swaps[place + 1 :])
                return since, min(since, default=np.iinfo(np.int64).max)
        return dict(swaps), 0


def seq_of(rows: Books) -> NDArray[np.int64]:
    """(rows,) the `seq` in the store of each of `newest_rows`, or of the event that it precedes."""
    assert rows.origin is not None
    return rows.origin


def spare_engine(base: Model, policy: Policy) -> Engine:
    """An engine like the daemon's, for books that have been sampled already."""
    engine = Engine(base, int(policy.pause_minutes * MINUTE_NS), Sampling())
    engine.markets = policy.markets
    engine.excluded = policy.excluded
    return engine


def newest_rows(store: Store, symbol: str, count: int) -> Iterator[Books]:
    """The symbol's last events, trades and signals as they came, with `seq` as `origin`."""
    ends = store.read("journal", pa.schema({"seq": pa.int64()}), symbol=symbol, last=1)
    first_seq = ends["seq"].to_numpy().max(initial=0) + 1 - count
    streams: dict[str, RowStream] = {}
    for piece in store.scan("journal", symbol=symbol, last=count):
        for batch in piece.filter(piece["seq"].to_numpy() >= first_seq).to_batches(_BATCH):
            books = from_arrow(batch)
            books.after_loss = np.asarray(books.run == books.seq)
            seq = batch["seq"].to_numpy()
            preceding = []
            for table, (schema, decode) in _RIDERS.items():
                if table not in streams:
                    start_ns = int(books.ts_ns[0]) if first_seq > 0 else None
                    pieces = store.scan(table, symbol=symbol, columns=schema, start_ns=start_ns)
                    streams[table] = RowStream(pieces, schema, "seq")
                preceding.append(decode(streams[table].between(seq[0], seq[-1])))
            rows = concat([*preceding, books])
            rows.origin = rows.seq
            yield rows[np.argsort(seq_of(rows), kind="stable")] if len(rows) > len(books) else rows
