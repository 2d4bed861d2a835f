"""The file `forecaster.lob`: the arrays of a Forecaster, laid out for the library to point at.

It is not stored data, since only the library of the same build reads it. In order, it holds:

1. a HEADER, and an ARRAY for each array that the compiled calls use;
2. a MODEL for each model, the base first, and a MARKET for each pattern of trading hours;
3. the weights, the edges of the hours, and the arrays that all symbols share;
4. each SYMBOL, followed by those of its rows that are not all zero. The first has no name, and
   every symbol that the file does not know starts as a copy of it;
5. a CRC-32 of all that.

`lob.c` has the same records as structs, and writes part 4 anew when it saves.
"""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapters.serving.memory import meanings, parts, signal_parts, unsaved_parts
from replay.market.hours import DAY_NS, MINUTE_NS
from replay.market.sequencer import Sampling
from streamer import clock
from streamer.api.model_reader import LEARNT
from streamer.api.saving import Contents
from streamer.engine import Engine, Prepared, ticks
from streamer.errors import StreamerError

MAGIC = b"lob-streamer lob"
TEXT_BYTES = 520  # of a symbol or a pattern in UTF-8, with a closing zero
_TEXT = f"S{TEXT_BYTES}"
HEADER = np.dtype(
    [
        ("magic", "S16"),
        ("build", "S16"),
        ("events", "u8"),  # stands for the settings that decide what an event is
        ("models", "i8"),
        ("markets", "i8"),
        ("symbols_at", "i8"),
    ]
)
ARRAY = np.dtype(
    [
        ("shape", "i8", 3),  # the first is left to the library where there is a row for each symbol
        ("bytes", "i8"),  # of it all, or of a symbol's row
        ("at", "i8"),  # 0 where there is a row for each symbol
        ("holds_for", "u8"),  # a reload keeps the rows if this stays the same, unless it is 0
        ("is_reloaded", "i8"),  # a reload that cannot keep them takes the file's, and not zeros
    ]
)
MODEL = np.dtype([("id", "S32"), ("at", "i8")])
MARKET = np.dtype([("pattern", _TEXT), ("at", "i8"), ("edges", "i8")])
SYMBOL = np.dtype([("name", _TEXT), ("model", "i8"), ("has_row", "u8")])  # a bit for each array

_UNKNOWN = "\0"  # in an engine, the symbol that has no name in the file
_SEQUENCERS = ("admission", "numbering", "signal_names")
_YEARS_OF_HOURS = 10  # after today
_CACHE_LINE = 64


class _Array(NamedTuple):
    array: NDArray[Any]
    holds_for: object = None  # what the rows depend on, if there is one for each symbol
    is_reloaded: bool = False


def image(contents: Contents, build: str) -> bytes:
    """The file for the library of this build."""
    engine = _engine(contents)
    arrays = _arrays(engine)
    adapters = filter(None, (contents.adapter, *contents.adapters.values()))
    models = {each.id: each for each in (Prepared.of(contents.base), *adapters)}
    records = (
        np.zeros(1, HEADER),
        np.zeros(len(arrays), ARRAY),
        np.zeros(len(models), MODEL),
        np.zeros(len(contents.markets), MARKET),
    )
    header, listed_arrays, listed_models, listed_markets = records
    file = bytearray(sum(each.nbytes for each in records))

    def put(array: NDArray[Any]) -> int:
        file.extend(bytes(-len(file) % _CACHE_LINE))
        file.extend(array.tobytes())
        return len(file) - array.nbytes

    for place, (array, holds_for, is_reloaded) in enumerate(arrays):
        shape = (*array.shape, 0, 0)[:3]
        if holds_for is None:
            listed_arrays[place] = (shape, array.nbytes, put(array), 0, False)
        else:
            key = _key(holds_for) if holds_for else 0
            listed_arrays[place] = (shape, array[:1].nbytes, 0, key, is_reloaded)
    listed_models[:] = [(name, put(model.weights)) for name, model in models.items()]
    for place, market in enumerate(contents.markets):
        edges = market.edges(*_days_of_hours(engine))
        listed_markets[place] = (_text(market.symbols), put(edges), len(edges))
    events = _key((engine.sequencer.pause_ns, engine.sequencer.sampling))
    header[0] = (MAGIC, build, events, len(models), len(contents.markets), put(header[:0]))
    opening = b"".join(each.tobytes() for each in records)
    file[: len(opening)] = opening

    places = {name: place for place, name in enumerate(models)}
    for symbol, slot in engine.slot_of.items():
        file += _symbol(symbol, places[engine.model_of(symbol)], arrays, slot)
    return bytes(file + zlib.crc32(file).to_bytes(4, "little"))


def _engine(contents: Contents) -> Engine:
    pause_ns = int(contents.pause_minutes * MINUTE_NS)
    engine = Engine(contents.base, pause_ns, Sampling.parse(contents.sample))
    engine.make_room_for_signals()
    engine.add([_UNKNOWN, *contents.adapters])
    for states in filter(None, [*contents.learnt, contents.states]):
        engine.restore(states)
    for symbol in engine.slot_of:
        engine.swap(symbol, contents.adapters.get(symbol, contents.adapter))
    return engine


def _arrays(engine: Engine) -> list[_Array]:
    """The arrays in the order of their bundle."""
    spec = engine.base.spec
    meaning = meanings(engine.base.id, spec)
    tables = parts(spec) | signal_parts(spec) | unsaved_parts(engine.memory().plan)
    holds_for = {name: meaning[part.depends_on] for name, part in tables.items()}
    holds_for |= dict.fromkeys(_SEQUENCERS, meaning["stream"])
    room = ticks.Room(engine.sequencer, spec)
    named = [*engine.memory()._asdict().items(), *room.stream._asdict().items()]
    arrays = [
        _Array(array, holds_for.get(name), name in (*LEARNT, "serving")) for name, array in named
    ]
    return arrays + [_Array(array) for array in room.batch._asdict().values()]


def _symbol(name: str, model: int, arrays: Sequence[_Array], slot: int) -> bytes:
    rows = {}
    for place, (array, holds_for, _) in enumerate(arrays):
        if holds_for is not None and (row := array[slot : slot + 1].tobytes()).strip(b"\0"):
            rows[place] = row
    record = (b"" if name == _UNKNOWN else _text(name), model, sum(1 << place for place in rows))
    return np.array([record], SYMBOL).tobytes() + b"".join(rows.values())


def _days_of_hours(engine: Engine) -> tuple[int, int]:
    """From a year before the oldest of the states, for a test on their past, until well ahead."""
    today = clock.now_ns() // DAY_NS
    last_ns = engine.memory().blend["scale"]["last_ns"]
    oldest = int(last_ns[last_ns > 0].min(initial=today * DAY_NS)) // DAY_NS
    # Whole years, so that the edges are worked out only once while a store is followed.
    return (oldest // 365 - 1) * 365, (today // 365 + 1 + _YEARS_OF_HOURS) * 365


def _text(name: str) -> bytes:
    if len(name.encode()) >= TEXT_BYTES:
        raise StreamerError(f"the name {name[:40]!r} is longer than {TEXT_BYTES - 1} bytes")
    return name.encode()


def _key(meaning: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(meaning).encode()).digest()[:8])
