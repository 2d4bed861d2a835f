"""Gets symbols ready for a new base, so that their forecasts do not start from nothing."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import structlog

from adapters.errors import ModelError
from adapters.model import Model
from streamer.daemon.loading import load_adapter
from streamer.engine import Engine, Prepared, States
from streamer.engine.spans import learnt
from streamer.errors import Damaged
from streamer.evaluation.serving_again import newest_rows, spare_engine
from streamer.store.state import SymbolRecord
from streamer.store.store import Store

log = structlog.get_logger(__name__)
_MOST_EVENTS = 500_000  # of one symbol
_FEWEST_EVENTS = 10_000
_PARTITION_EVENTS = 20_000_000  # shared out among the symbols; about a minute of one core


class Rebased(NamedTuple):
    """What some symbols start with on a new base."""

    base: Model
    warmed: States  # what an engine learnt by serving their journal with it
    adapters: Mapping[str, Prepared]  # by symbol: the one that it had when it left this base


def rebase(store: Store, base: Model, records: Sequence[SymbolRecord]) -> Rebased:
    """Serve each symbol's newest journalled events with the base, apart from the serving thread."""
    engine = spare_engine(base, store.policy())
    engine.add(record.name for record in records)
    events = int(np.clip(_PARTITION_EVENTS // max(len(records), 1), _FEWEST_EVENTS, _MOST_EVENTS))
    adapters = {}
    for record in takewhile(lambda _: not store.has_given_up, records):
        with suppress(ModelError):  # the base serves in place of a damaged adapter
            if adapter := load_adapter(store, base, record.retired.get(base.id, base.id)):
                adapters[record.name] = adapter
        try:
            _warm(engine, store, record, adapters.get(record.name), events)
        except Damaged as error:
            log.warning("the new base starts less warm", symbol=record.name, cause=str(error))
    return Rebased(base, engine.export(), adapters)


def _warm(
    engine: Engine, store: Store, record: SymbolRecord, adapter: Prepared | None, events: int
) -> None:
    """A model forecasts too well what it has trained on, so it serves none of that."""
    symbol = record.name
    trained = learnt(engine.base, symbol)
    adapter_from_ns = learnt(adapter.model, symbol).last_ns if adapter else None
    for rows in newest_rows(store, symbol, events):
        assert rows.seq is not None
        is_trained = (trained.first_ns <= rows.source_ns) & (rows.source_ns <= trained.last_ns)
        rows = rows[~is_trained & (rows.seq >= record.first_seq)]
        if adapter_from_ns is not None and (rows.source_ns > adapter_from_ns).any():
            first = int(np.argmax(rows.source_ns > adapter_from_ns))
            engine.process(rows[:first])
            engine.swap(symbol, adapter)
            rows = rows[first:]
            adapter_from_ns = None
        engine.process(rows)
