"""Compile everything before the first event waits for it."""

import gc
import sys

import numpy as np

from adapters.model import Model
from replay.market.books import PUBLISHED_HORIZONS
from replay.market.sequencer import Sampling
from replay.wire.decoder import Decoder, encode_arrow
from streamer.daemon.buffer import Buffer
from streamer.engine.engine import Engine

_BOOK = b'{"symbol": "x", "ts": %d, "bids": [[1, 1]], "asks": [[2, 1]]%s}'
_SWITCH_SECONDS = 0.0005  # by default a busy thread, such as a scrape, holds up the serving loop for 5 ms at a time
_COLLECT_AFTER = 100_000  # objects; a batch makes tens of thousands, and none of them cycles


def warm_up(base: Model) -> None:
    decoder, kinds = Decoder(), (b"", b', "type": "snapshot"', b', "type": "update"')
    books = decoder.decode(
        [_BOOK % (1_700_000_000 + number, kinds[number % 3]) for number in range(12)]
    ).books
    Decoder(decoder.dump()).decode([encode_arrow(books)])
    books.priced, books.published = (
        base.spec.priced,
        np.ones((len(books), len(PUBLISHED_HORIZONS)), np.int8),
    )
    engine, buffer = Engine(base, 10**10, Sampling()), Buffer()
    buffer.add(engine.process(books)[0])
    buffer.tables(engine.slots.names, engine.model_ids(), engine.delay)


def tune_interpreter() -> None:
    gc.freeze()
    gc.set_threshold(_COLLECT_AFTER)
    sys.setswitchinterval(_SWITCH_SECONDS)
