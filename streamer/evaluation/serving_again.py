"""A store's journal through an engine of its own, to see or to learn what another model does."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from adapters.model import Model
from replay.market.book_table import TIME, from_arrow
from replay.market.books import Books, concat
from replay.market.hours import MINUTE_NS
from replay.market.sequencer import Sampling
from replay.market.trade_table import trades_from_arrow
from streamer.engine import Engine
from streamer.engine.records import TRADES
from streamer.evaluation.rows import RowStream
from streamer.store.policy import Policy
from streamer.store.store import Store

_BATCH = 16_384
_TRADES = TRADES.append(pa.field("recorded_ts", TIME))


def spare_engine(base: Model, policy: Policy) -> Engine:
    """An engine like the daemon's, for books that have been sampled already."""
    engine = Engine(base, int(policy.pause_minutes * MINUTE_NS), Sampling())
    engine.markets = policy.markets
    engine.excluded = policy.excluded
    return engine


def newest_rows(store: Store, symbol: str, count: int) -> Iterator[Books]:
    """The symbol's last events and their trades, in order of arrival, with `seq` as `origin`."""
    ends = store.read("journal", pa.schema({"seq": pa.int64()}), symbol=symbol, last=1)
    first_seq = ends["seq"].to_numpy().max(initial=0) + 1 - count
    trades = None
    for piece in store.scan("journal", symbol=symbol, last=count):
        for batch in piece.filter(piece["seq"].to_numpy() >= first_seq).to_batches(_BATCH):
            books = from_arrow(batch)
            if trades is None:
                start_ns = int(books.ts_ns[0]) if first_seq > 0 else None
                pieces = store.scan("trades", symbol=symbol, columns=_TRADES, start_ns=start_ns)
                trades = RowStream(pieces, _TRADES, "seq")
            seq = batch["seq"].to_numpy()
            yield _in_order(books, trades.between(seq[0], seq[-1]))


def _in_order(books: Books, trades: pa.Table) -> Books:
    books.after_loss = np.asarray(books.run == books.seq)
    rows = concat([trades_from_arrow(trades), books])
    assert rows.seq is not None
    rows.origin = rows.seq
    return rows[np.argsort(rows.seq, kind="stable")] if len(trades) else rows
