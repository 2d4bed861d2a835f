"""Gets a process ready for real time, so that no event waits for a compiler or a collection."""

import gc
import subprocess
import sys
from contextlib import closing

import numpy as np
from numba.core import event

from adapters.model import Model
from replay.market.books import PUBLISHED_HORIZONS, Books
from replay.market.sequencer import Sampling, Sequencer
from replay.market.sides import SideCheck
from replay.wire.decoder import Decoder
from replay.wire.encoder import encode_arrow
from replay.wire.json_rows import encode_rows
from streamer.daemon.buffer import Buffer
from streamer.engine import Engine
from streamer.store.store import Store

_BOOK = b'{"symbol": "x", "ts": %d, "bids": [[1, 1]], "asks": [[2, 1]]%s}'
_PAUSE_NS = 10**10
_KINDS = (b"", b', "type": "snapshot"', b', "type": "update"')
_TRADE = b'{"type": "trade", "symbol": "x", "ts": 1700000020, "price": 2, "size": 1}'
_SIGNAL = b'{"type": "signal", "symbol": "x", "ts": 1700000020, "name": "x", "value": 1}'
# While another thread is busy, as in a scrape, the serving loop waits so long for the interpreter
# after each call into Kafka's client or compiled code. A batch makes several. The default is 5 ms.
_SWITCH_SECONDS = 0.0001


def warm_up(store: Store, base: Model) -> None:
    """Send a few made-up messages the whole way, which loads or compiles all that they meet."""
    engine = Engine(base, _PAUSE_NS, Sampling.parse(store.policy().sample), serves_once=True)
    with closing(_SecondCompiler()) as second, event.install_listener("numba:compile", second):
        engine.load_code()
    books = _warm_up_around_the_engine()
    books.priced = base.spec.priced
    books.published = np.ones((len(books), len(PUBLISHED_HORIZONS)), np.int8)
    buffer = Buffer()
    buffer.add(engine.process(books)[0])
    buffer.tables()


def tune_interpreter() -> None:
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)


class _SecondCompiler(event.Listener):
    """If the engine has to be compiled, another process compiles the rest into the cache."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def on_start(self, _: event.Event) -> None:
        if self._process is None:
            # Whatever goes wrong there comes up again here, where it is reported.
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def on_end(self, _: event.Event) -> None:
        pass

    def close(self) -> None:
        if self._process:
            self._process.wait()


def _warm_up_around_the_engine() -> Books:
    """Decode, number and encode some rows. Returns them as they were decoded."""
    decoder = Decoder()
    messages = [_BOOK % (1_700_000_000 + number, _KINDS[number % 3]) for number in range(12)]
    books = decoder.decode([*messages, _TRADE, _SIGNAL]).books
    Decoder(decoder.dump()).decode([encode_arrow(books[:-2])])
    Decoder().decode(messages[::3] * 8)  # a poll of plain books takes a quicker way
    Sequencer(_PAUSE_NS, Sampling()).process(books)
    SideCheck().warnings(books)
    encode_rows({"ts": books.ts_ns}, len(books))
    return books


if __name__ == "__main__":
    _warm_up_around_the_engine()
