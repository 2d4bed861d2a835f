"""A store given as input yields each symbol's books and trades in their recorded order."""

import numpy as np
import pytest

from replay.files.merge import merge
from replay.market.books import concat
from streamer.store.compaction import compact
from streamer.store.journal import store_at, streams_at
from tests.markets import cut
from tests.stores.building import Writer, with_trades


def read(path):
    return concat(list(merge(streams_at(path))))


def of_symbol(rows, symbol):
    own = rows[rows.symbol_id == rows.symbols.index(symbol)]
    return np.column_stack([own.ts_ns % 2**40, own.seq, own.levels, own.trade])


@pytest.mark.parametrize("seed", range(4))
def test_late_trades_stay_where_they_arrived_however_the_files_are_cut(seed, store, small_files):
    rows = with_trades(("A", "B", "C"), 80, seed)
    writer = Writer(store)
    for part in cut(rows, seed, 60):
        writer.record(part)
        if seed:
            compact(store, writer.log, set())
    got = read(store.folder)
    for symbol in rows.symbols:
        np.testing.assert_array_equal(of_symbol(got, symbol), of_symbol(rows, symbol))
    assert not got.after_loss.any()


def test_partitions_are_merged_by_time_and_a_new_run_is_kept(store):
    rows = with_trades(("A", "B", "C"), 40)
    rows = rows[~rows.is_trade]
    rows.run[(rows.symbol_id == 1) & (rows.seq >= 20)] = 20
    for partition in (0, 1):
        Writer(store, f"p{partition}").record(rows[(rows.symbol_id == 2) == partition])
    for path in (store.folder, store.folder / "journal"):
        got = read(path)
        assert got.ts_ns.tolist() == sorted(rows.ts_ns)
        assert (got.seq[got.after_loss].tolist(), store_at(path).id) == ([20], store.id)
    assert len(read(store.folder / "journal/p1")) == 40
    assert streams_at(store.folder.parent) is store_at(store.folder.parent) is None
