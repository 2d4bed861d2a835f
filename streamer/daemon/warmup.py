"""Gets a process ready for real time, so that no event waits for a compiler or a collection."""

import gc
import sys

import numpy as np

from adapters.model import Model
from replay.market.books import PUBLISHED_HORIZONS, Books
from replay.market.sequencer import Sampling
from replay.wire.decoder import Decoder
from replay.wire.encoder import encode_arrow
from replay.wire.json_rows import encode_rows
from streamer.daemon.buffer import Buffer
from streamer.daemon.lookup import Lookup
from streamer.daemon.overlaps import Overlaps
from streamer.engine import Engine
from streamer.store.store import Store

_BOOK = b'{"symbol": "x", "ts": %d, "bids": [[1, 1]], "asks": [[2, 1]]%s}'
_KINDS = (b"", b', "type": "snapshot"', b', "type": "update"')
_TRADE = b'{"type": "trade", "symbol": "x", "ts": 1700000020, "price": 2, "size": 1}'
# By default a busy thread, such as a scrape, holds up the serving loop for 5 ms at a time.
_SWITCH_SECONDS = 0.0005
_COLLECT_AFTER = 100_000  # objects; a batch makes tens of thousands, and none of them cycles


def warm_up(store: Store, base: Model) -> None:
    """Send a few made-up messages the whole way, which loads or compiles all that they meet."""
    decoder = Decoder()
    messages = [_BOOK % (1_700_000_000 + number, _KINDS[number % 3]) for number in range(12)]
    books = decoder.decode([*messages, _TRADE]).books
    Decoder(decoder.dump()).decode([encode_arrow(books[:-1])])
    Decoder().decode(messages[::3] * 8)  # a poll of plain books takes a quicker way
    books.priced = base.spec.priced
    books.published = np.ones((len(books), len(PUBLISHED_HORIZONS)), np.int8)
    engine = Engine(base, 10**10, Sampling.parse(store.policy().sample))
    buffer = Buffer()

    def predict(rows: Books) -> None:
        buffer.add(engine.process(rows)[0])

    Overlaps(engine, Lookup(store, list, bool), is_sampled=False).sift(books, 0, predict)
    buffer.tables()
    encode_rows({"bid": np.ones(1), "p_up": np.ones(1, np.float32)}, {}, 1)


def tune_interpreter() -> None:
    gc.freeze()
    gc.set_threshold(_COLLECT_AFTER)
    sys.setswitchinterval(_SWITCH_SECONDS)
