"""A store's journal through an engine of its own, to see or to learn what another model does."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from adapters.model import Model
from replay.market.book_table import TIME, from_arrow
from replay.market.books import Books, concat
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from replay.market.signals import signals_from_arrow
from replay.market.trade_table import trades_from_arrow
from streamer.engine import Engine
from streamer.engine.records import SIGNALS, TRADES
from streamer.evaluation.rows import RowStream
from streamer.store.policy import Policy
from streamer.store.store import Store

WARM_UP = 3_000  # events that are not scored, unless an engine starts where the daemon did
_BATCH = 16_384
_RIDERS = {  # the tables whose rows precede books, each with its schema and decoder
    "trades": (TRADES.append(pa.field("recorded_ts", TIME)), trades_from_arrow),
    "signals": (SIGNALS.append(pa.field("recorded_ts", TIME)), signals_from_arrow),
}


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
            assert rows.seq is not None
            rows.origin = rows.seq
            yield rows[np.argsort(rows.seq, kind="stable")] if len(rows) > len(books) else rows


def by_model(batches: Iterable[Books], swaps: dict[int, str]) -> Iterator[tuple[str | None, Books]]:
    """The batches, cut at each swap, with the model that served them. It is None before all."""
    models = [None, *swaps.values()]
    for books in batches:
        assert books.origin is not None
        ends = books.origin.searchsorted(list(swaps)).tolist()
        for model, (start, end) in zip(models, pairwise([0, *ends, len(books)]), strict=True):
            if start < end:
                yield model, books[start:end]
