"""The daemon's engine inside a user's own process, one tick at a time."""

import logging
import operator
import os
import threading
import time
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from adapters.conditions import QUALITIES
from adapters.model import Model
from adapters.serving.memory import LATEST
from adapters.spec import CLASSES, WINDOW
from replay.errors import first_few
from replay.market import signals
from replay.market.books import BUY, SELL, UNKNOWN_SIDE
from replay.market.checks import EXPLANATIONS, REASONS
from replay.market.epochs import EARLIEST_NS, LATEST_NS, parse_time
from replay.market.hours import DAY_NS, DAYS_AHEAD, market_of
from streamer.api import saving
from streamer.api.models import check_servable, engine_for, load_model
from streamer.engine import Prepared, States, ticks
from streamer.engine.records import latest_reader, prediction_type
from streamer.settings.model import DEFAULT_PAUSE_MINUTES

if TYPE_CHECKING:
    from streamer.api.following import Follower
    from streamer.api.model_reader import Changes

log = logging.getLogger("streamer")
_SIDES: dict[object, float] = {
    **dict.fromkeys(("buy", BUY), BUY),
    **dict.fromkeys(("sell", SELL), SELL),
    **dict.fromkeys((None, UNKNOWN_SIDE), UNKNOWN_SIDE),
}
_WARMING_UP = f"warming_up: a prediction needs {WINDOW} events of one run"
_DROPPED = [f"{reason}: {EXPLANATIONS[reason]}" for reason in REASONS]
_ARRAY = np.ndarray
_FLOAT = np.dtype(np.float64)


@dataclass(slots=True)
class _Route:
    """What a tick needs to know of its symbol."""

    slot: int
    offset: int  # of its latest prediction, in bytes
    model: str
    edges: NDArray[np.int64] | None  # of its trading hours, which the engine has the address of
    from_ns: int  # the times for which all this holds
    until_ns: int
    signals: dict[str, tuple[float, ...]] = field(default_factory=dict)  # their number and kind


class Forecaster:
    """Gives the predictions that the daemon gives on the same books, trades and models.

    Threads may share a Forecaster, as when books and trades come on two connections. Their calls
    take turns, and none ever waits for I/O.

    `reason` says why the last `update` gave None, or why the last `trade` or `signal` gave False.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        pause_minutes: float = DEFAULT_PAUSE_MINUTES,
        sample: str | None = None,
    ) -> None:
        """Serve every symbol with one model of `load_model`, by default the packaged base."""
        model = load_model() if model is None else model
        check_servable(model)
        self.reason: str | None = None
        self._engine, self._adapter = engine_for(model, pause_minutes, sample)
        self._pause_minutes = float(pause_minutes)
        self._follower: Follower | None = None
        self._adapters: dict[str, Prepared | None] = {}  # by symbol, from a followed store
        self._learnt: dict[str, States] = {}  # what that store knew of symbols yet to be served
        self._unknown: set[str] = set()  # symbols that it did not know, once that has been logged
        self._lock = threading.Lock()
        self._routes: dict[str, _Route] = {}
        self._on_book, self._on_trade = ticks.entry_points()
        self._bind()

    @classmethod
    def follow(
        cls,
        store: str | os.PathLike[str],
        *,
        symbols: Collection[str] | None = None,
        poll_seconds: float = 1.0,
    ) -> Self:
        """Serve each symbol with its current model in a daemon's store, and keep up with it.

        A process of its own reads the store and prepares the models. With `symbols`, it loads
        only their adapters. Expected moves go on from what the daemon has learnt by now.
        """
        from streamer.api.following import Follower  # only this needs the daemon's modules

        follower = Follower(store, symbols)
        policy = follower.followed.policy
        base = follower.followed.base
        forecaster = cls(base, pause_minutes=policy.pause_minutes, sample=policy.sample)
        forecaster._engine.markets = policy.markets
        forecaster._follower = follower
        forecaster._learnt = follower.learnt
        follower.start(forecaster._take, poll_seconds)
        weakref.finalize(forecaster, follower.stop)
        return forecaster

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Go on exactly where the Forecaster that saved this file was. It follows no store."""
        saved = saving.read(Path(path))
        assert saved.states is not None
        forecaster = cls(saved.base, pause_minutes=saved.pause_minutes, sample=saved.sample)
        forecaster._engine.markets = saved.markets
        forecaster._engine.restore(saved.states)
        forecaster._adapter = saved.adapter
        forecaster._adapters = saved.adapters
        forecaster._learnt = {states.symbols[0]: states for states in saved.learnt}
        return forecaster

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the models and every symbol's state to one file, for `load`.

        Other threads' ticks wait only while the state is copied, not while it is written.
        """
        engine = self._engine
        with self._lock:
            settings = (self._pause_minutes, str(engine.sequencer.sampling), engine.markets)
            adapters = (self._adapter, dict(self._adapters))
            states = (list(self._learnt.values()), engine.export())
            contents = saving.Contents(engine.base, *settings, *adapters, *states)
        saving.write(contents, Path(path))

    def update(self, symbol: str, ts_ns: int, bids: Any, asks: Any) -> Any:
        """Take a whole book, and return its prediction, or None.

        Each side is (levels, 2): a price and a size for each level, in any order.
        """
        if type(bids) is not _ARRAY or bids.dtype is not _FLOAT or bids.ndim != 2:
            bids = _side("bids", bids)
        if type(asks) is not _ARRAY or asks.dtype is not _FLOAT or asks.ndim != 2:
            asks = _side("asks", asks)
        with self._lock:
            route = self._routes.get(symbol)
            if (
                route is None
                or type(ts_ns) is not int
                or not route.from_ns <= ts_ns < route.until_ns
            ):
                checked = self._check(symbol, ts_ns)
                if checked is None:
                    return None
                route, ts_ns = checked
            code = self._on_book(self._bundle, route.slot, ts_ns, bids, asks)
            if code < 0:
                self._explain(code, bids, asks)
                return None
            self.reason = None
            prediction = self._prediction(*self._read(self._latest, route.offset))
            prediction.symbol = symbol
            prediction.direction = CLASSES[code]
            prediction.model = route.model
            prediction.quality = QUALITIES[prediction.quality]
            return prediction

    def trade(
        self, symbol: str, ts_ns: int, price: float, size: float, side: str | int | None = None
    ) -> bool:
        """Take a trade, which counts from the symbol's next book on. False if it is dropped.

        `side` is the aggressor: "buy" or 1, "sell" or -1, or None if it is unknown.
        """
        sign = _SIDES.get(side.lower() if isinstance(side, str) else side)
        if sign is None:
            raise ValueError(f'side must be "buy", "sell" or None, not {side!r}')
        try:
            values = (float(price), float(size), sign)
        except (TypeError, ValueError):
            raise TypeError(f"price and size must be numbers, not {price!r}, {size!r}") from None
        with self._lock:
            checked = self._check(symbol, ts_ns)
            return checked is not None and self._take_trade(*checked, values)

    def signal(self, symbol: str, ts_ns: int, name: str, value: float) -> bool:
        """Take a value of your own signal, from the symbol's next book on. False if it is dropped.

        `ts_ns` is when you had the value. A name that ends in `_price` is a reference price.
        """
        try:
            value = float(value)
        except (TypeError, ValueError):
            raise TypeError(f"a signal's value must be a number, not {value!r}") from None
        if not isinstance(name, str):
            raise TypeError(f"a signal's name must be text, not {name!r}")
        with self._lock:
            checked = self._check(symbol, ts_ns)
            if checked is None:
                return False
            route, ts_ns = checked
            known = route.signals.get(name) or self._number(route, name, value)
            return self._take_trade(route, ts_ns, (value, *known))

    def gap(self, symbol: str | None = None) -> None:
        """Say that books of this symbol, or of all, were lost, as after a reconnect.

        The next book opens a new run, so no window or outcome spans the gap. All that has been
        learnt stays.
        """
        with self._lock:
            self._engine.open_run(
                None if symbol is None else self._engine.slot_of.keys() & {symbol}
            )

    def forget(self, symbol: str) -> None:
        """Drop the symbol's window and all that it has learnt here, as after a delisting."""
        with self._lock:
            self._routes.pop(symbol, None)
            self._engine.drop([symbol])

    @property
    def age_seconds(self) -> float | None:
        """How long ago the store last confirmed the models. None if no store is followed."""
        return None if self._follower is None else time.monotonic() - self._follower.read_at

    @property
    def store_error(self) -> str | None:
        """Why the last reading of the store failed, if it did."""
        return None if self._follower is None else self._follower.error

    def close(self) -> None:
        """Stop following the store. The models that it last had go on serving."""
        if self._follower is not None:
            self._follower.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take(self, changes: "Changes") -> None:
        """Follow the store. Its thread calls this between two ticks, so that neither pays."""
        engine = self._engine
        with self._lock:
            if changes.base:
                engine.set_base(changes.base)
                self._learnt.update(changes.learnt)
                for states in changes.learnt.values():
                    engine.take_warmed(states)
                self._routes.clear()
            if changes.policy and changes.policy.markets != engine.markets:
                engine.markets = changes.policy.markets
                self._routes.clear()
            self._adapters.update(changes.adapters)
            for symbol, adapter in changes.adapters.items():
                if route := self._routes.get(symbol):
                    engine.swap(symbol, adapter)
                    route.model = engine.model_of(symbol)

    def _check(self, symbol: str, ts_ns: int) -> tuple[_Route, int] | None:
        """The symbol's route and the time in nanoseconds, or None if the time is impossible."""
        if not isinstance(symbol, str) or not symbol:
            raise TypeError(f"symbol must be a name, not {symbol!r}")
        try:
            ts_ns = operator.index(ts_ns)
        except TypeError:
            raise TypeError(f"ts_ns must be whole nanoseconds since 1970, not {ts_ns!r}") from None
        if not EARLIEST_NS <= ts_ns <= LATEST_NS:
            try:
                ts_ns = parse_time(ts_ns)  # the daemon, too, tells a coarser unit by its size
            except ValueError as error:
                self.reason = f"bad_time: {error}"
                return None
        route = self._routes.get(symbol)
        if route is None or not route.from_ns <= ts_ns < route.until_ns:
            known = route.signals if route else {}
            route = self._new_route(symbol, ts_ns)
            route.signals = known
            self._routes[symbol] = route
        return route, ts_ns

    def _new_route(self, symbol: str, ts_ns: int) -> _Route:
        engine = self._engine
        if symbol not in engine.slot_of:
            self._begin(symbol)
        engine.swap(symbol, self._adapters.get(symbol, self._adapter))
        if engine.bundle() is not self._memory_bundle:
            self._bind()
        slot = engine.slot_of[symbol]
        offset = slot * LATEST.itemsize
        route = _Route(slot, offset, engine.model_of(symbol), None, EARLIEST_NS, LATEST_NS + 1)
        serving = engine.memory().serving[slot]
        serving["edge_count"] = 0
        if engine.markets:
            day = ts_ns // DAY_NS
            route.edges = market_of(symbol, engine.markets).edges(day - 1, day + DAYS_AHEAD)
            route.from_ns = max(day * DAY_NS, route.from_ns)
            route.until_ns = min((day + 1) * DAY_NS, route.until_ns)
            serving["edges"] = route.edges.ctypes.data
            serving["edge_count"] = len(route.edges)
        return route

    def _begin(self, symbol: str) -> None:
        """Start a symbol from what the followed store had learnt of it, or say that it is new."""
        if symbol in self._learnt:
            self._engine.restore(self._learnt[symbol])
        elif self._follower and symbol not in self._unknown:
            self._unknown.add(symbol)
            log.warning(
                "lob-streamer: the store %s had no symbol %r among those followed, so it starts "
                "cold and is warming_up; the store's symbols include %s",
                self._follower.followed.location,
                symbol,
                first_few(sorted(self._learnt)) or "none",
            )

    def _bind(self) -> None:
        """Point at the engine's arrays, which move when they grow or the base changes."""
        spec = self._engine.base.spec
        self._room = ticks.Room(self._engine.sequencer, spec)
        self._memory_bundle = self._engine.bundle()
        self._bundle = self._room.bundle(self._memory_bundle)
        self._latest = self._engine.memory().latest.view(np.uint8).data
        self._prediction = prediction_type(spec)
        self._read = latest_reader(spec)

    def _take_trade(self, route: _Route, ts_ns: int, values: tuple[float, ...]) -> bool:
        """Take a row of `Books.trade`, which may be a signal."""
        code = self._on_trade(self._bundle, route.slot, ts_ns, *values)
        self.reason = None if code == ticks.NO_CALL else _DROPPED[code + ticks.DROPPED]
        return self.reason is None

    def _number(self, route: _Route, name: str, value: float) -> tuple[float, float]:
        """A signal's number and kind. Once it has a number, the route remembers both."""
        words = signals.as_words(np.array([signals.checked_name(name)], signals.NAME))[0]
        kind = signals.kind_of(name)
        self._engine.make_room_for_signals()
        if self._engine.bundle() is not self._memory_bundle:
            self._bind()
        known = self._room.stream.signal_names[route.slot]
        number = signals.number_of(known, words, value, kind)
        if number != signals.NO_NUMBER:
            route.signals[name] = (number, kind)
        return number, kind

    def _explain(self, code: int, bids: Any, asks: Any) -> None:
        """Say why a book has given no prediction."""
        if code == ticks.WRONG_SHAPE:
            _side("bids", bids)
            _side("asks", asks)
        self.reason = _WARMING_UP if code == ticks.NO_CALL else _DROPPED[code + ticks.DROPPED]


def _side(name: str, levels: ArrayLike) -> NDArray[np.float64]:
    """A side of a book as (levels, 2) floats."""
    try:
        array = np.array(levels, _FLOAT, order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be pairs of price and size ({error})") from None
    if array.shape == (0,):
        return array.reshape(0, 2)
    if array.ndim != 2 or array.shape[1] != 2:
        raise ValueError(f"{name} must have the shape (levels, 2), not {array.shape}")
    return array
