"""Builds from the journal the time that a symbol has served, which formats 1 and 2 did not keep."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import structlog

from replay.market.book_table import from_arrow
from replay.market.books import Books
from replay.market.repeats import BOOKS, PAST, SEAM_ROWS, TRADES, remember_rows
from replay.market.trade_table import trades_from_arrow
from streamer.errors import Damaged
from streamer.store.parquet import Selection
from streamer.store.state import Symbols
from streamer.store.store import Store
from streamer.store.tables import retrying

log = structlog.get_logger(__name__)


def with_pasts(store: Store, symbols: Symbols) -> tuple[Symbols, list[str]]:
    """The symbols, each with its past, and the names of those that had none.

    It reads their whole journal, so it is for a thread that does not serve.
    """
    tables = symbols.states.tables
    pasts = tables["past"].copy() if "past" in tables else np.zeros((len(symbols.records), 2), PAST)
    next_seqs = tables["numbering"]["next_seq"]
    names = [
        record.name
        for record, past, next_seq in zip(symbols.records, pasts, next_seqs, strict=True)
        if not record.forgotten and next_seq > record.first_seq and not past["rows"][BOOKS]
    ]
    if not names:
        return symbols, names
    log.info("reading the journal once, to learn which times have been served", symbols=len(names))
    rows = [symbols.states.row_of[name] for name in names]
    pasts[rows] = retrying(lambda: _from_journal(store, symbols.select(names)))
    states = replace(symbols.states, tables={**tables, "past": pasts})
    return replace(symbols, states=states), names


def _from_journal(store: Store, symbols: Symbols) -> np.ndarray:
    names = symbols.states.symbols
    pasts = np.zeros((len(names), 2), PAST)
    first_seqs = np.array([record.first_seq for record in symbols.records])
    for kind, table in ((BOOKS, "journal"), (TRADES, "trades")):
        for rows in _stored(store, table, names):
            assert rows.seq is not None
            slots = np.array([symbols.states.row_of[name] for name in rows.symbols], np.int32)
            slot = slots[rows.symbol_id]
            own = rows.seq >= first_seqs[slot]  # earlier ones have been forgotten
            values = rows.levels if rows.trade is None else rows.trade
            opens_run = np.zeros_like(own) if rows.run is None else rows.seq == rows.run
            remember_rows(pasts, slot[own], rows.ts_ns[own], values[own], opens_run[own], kind)

    # The journal lacks the books that a sampling left out, and all books once it has expired. So
    # then the seam holds nothing but the last book, and all before it counts as served.
    is_sampled = store.policy().sample != "all"
    slot = np.flatnonzero((pasts["rows"][:, BOOKS] == 0) | is_sampled).astype(np.int32)
    last = symbols.states["admission"][slot]
    no_flags = np.zeros(len(slot), np.bool_)
    remember_rows(pasts, slot, last["last_ns"].copy(), last["book"].copy(), no_flags, BOOKS)
    pasts["seam_ns"][slot, BOOKS] = last["last_ns"][:, None]
    pasts["rows"][slot, BOOKS] += SEAM_ROWS
    return pasts


def _stored(store: Store, table: str, symbols: Sequence[str]) -> Iterator[Books]:
    """The symbols' rows in the order in which they were committed, on whichever partition."""
    selection = Selection(sorted(symbols))
    decode = trades_from_arrow if table == "trades" else from_arrow
    files = [filter(selection.overlaps, each.files_of(table)) for each in store.manifests()]
    for file in heapq.merge(*files, key=lambda file: file.written_ns):
        try:
            rows = store.fragment(file, selection).read()
        except Damaged as error:
            log.warning("rows of this file would be served again if they came", cause=str(error))
            continue
        if len(rows):
            yield decode(rows)
