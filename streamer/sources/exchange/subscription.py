"""The books and trades of an exchange: which connection is opened for which symbols, and when.

An exchange bans an address that asks too much. So symbols are subscribed in batches, only one
connection opens at a time, and nothing is asked while the exchange has told us to wait.
"""

import difflib
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Self

import structlog

from replay.market.books import Books
from replay.market.sides import SideCheck
from streamer import clock
from streamer.errors import StreamerError
from streamer.settings.sources import ExchangeSettings

try:
    import ccxt.pro
except ModuleNotFoundError:
    raise StreamerError("--exchange needs a library: pip install 'ccxt<5'") from None

from streamer.sources.exchange.connection import LASTING_ERRORS, Connection, described
from streamer.sources.exchange.updates import Updates
from streamer.sources.exchange.watch import MOST_IN_BATCH, Ending, Watch

log = structlog.get_logger(__name__)
SPARE_CONNECTIONS = 4  # beyond those that full batches need
_APART_SECONDS = 1.0  # between the openings of two connections
_CHECK_SECONDS = 0.02
_CLOSING_SECONDS = 5.0


class Subscription:
    """Stays subscribed from `with` to its end, and connects again whenever it must."""

    def __init__(self, settings: ExchangeSettings) -> None:
        self._settings = settings
        self._kind = _exchange_class(settings)
        self._watches = [Watch(name) for name in dict.fromkeys(settings.symbols)]
        self._updates = Updates([watch.name for watch in self._watches])
        self._sides = SideCheck()
        self._loaded: Any = None  # the instance of ccxt's class that has loaded the markets
        self._connections: list[Connection] = []
        self._next_opening = 0.0
        self._fault: Exception | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, name="exchange", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()

    @property
    def missing(self) -> dict[str, tuple[int, str]]:
        """Each symbol that has no right book, with since when and why."""
        return {watch.name: outage for watch in self._watches if (outage := watch.outage)}

    @property
    def outage(self) -> tuple[int, str] | None:
        """Since when no symbol has had a book, and why. None while any has one."""
        missing = self.missing
        return max(missing.values()) if len(missing) == len(self._watches) else None

    def read(self, seconds: float) -> tuple[Books, int]:
        """What has come, after waiting this long for anything, and how many rows were dropped."""
        if self._fault:
            raise self._fault
        rows, dropped = self._updates.take(seconds)
        for sentence in self._sides.warnings(rows) if len(rows) else ():
            log.warning(sentence)
        return rows, dropped

    def _work(self) -> None:
        try:
            self._load_markets()
            while not self._closed.wait(_CHECK_SECONDS):
                if self._may_open():
                    self._open_next()
                for watch in self._watches:
                    watch.check_wait()
        except Exception as error:
            self._fault = error
        for connection in self._connections:
            connection.close()
        for connection in self._connections:
            connection.thread.join(_CLOSING_SECONDS)

    def _load_markets(self) -> None:
        """Load the exchange's markets once for all connections, as it is the heaviest request."""
        while not self._loaded and not self._closed.wait(_CHECK_SECONDS):
            if not self._may_open() or clock.monotonic() < self._watches[0].due:
                continue
            loading = self._start(self._kind(self._settings.exchange_options), [])
            while loading.thread.is_alive():
                if self._closed.wait(_CHECK_SECONDS):
                    return
            if loading.fault:
                for watch in self._watches:
                    watch.end(Ending.BROKEN, described(loading.fault))
            else:
                _find_markets(loading.exchange, self._watches)
                self._loaded = loading.exchange
                self._loaded.options["marketHelperProps"] = []  # ccxt fails on those it lacks
                self._next_opening = 0.0

    def _may_open(self) -> bool:
        """Forget the ended connections, and tell whether it is time to open another."""
        ended = [each for each in self._connections if not each.thread.is_alive()]
        is_busy = any(each.is_opening for each in self._connections)
        for connection in self._connections:
            self._next_opening = max(self._next_opening, connection.paused_until)
            is_lasting = isinstance(connection.fault, LASTING_ERRORS)
            if is_lasting and all(watch.is_new for watch in self._watches):
                cause = str(connection.fault)[:300]
                raise StreamerError(f"{self._settings.exchange} has no such public feed: {cause}")
        self._connections = [each for each in self._connections if each not in ended]
        return not is_busy and clock.monotonic() >= self._next_opening

    def _open_next(self) -> None:
        """Connect the symbol that has been due the longest, with others that can go with it."""
        now = clock.monotonic()
        free = [watch for watch in self._watches if not watch.is_taken]
        first = min(free, key=lambda watch: watch.due, default=None)
        if first is None or first.due > now:
            return
        soon = [watch for watch in free if watch.group == first.group and watch.due <= now + 0.25]
        batch = sorted(soon, key=lambda watch: watch.due)[: first.batch]
        if self._makes_room(batch):
            return
        # The markets are shared. What else loading them has learnt is in the options.
        options = {"options": self._loaded.options}
        exchange = self._kind(self._settings.exchange_options | options)
        exchange.set_markets_from_exchange(self._loaded)
        self._start(exchange, batch)

    def _makes_room(self, batch: Sequence[Watch]) -> bool:
        """If there are too many connections, close a small one, whose symbols join the batch."""
        used = [each for each in self._connections if each.watches]
        if len(used) < math.ceil(len(self._watches) / MOST_IN_BATCH) + SPARE_CONNECTIONS:
            return False
        for connection in sorted(used, key=lambda each: len(each.watches)):
            watches = connection.watches
            fits = len(watches) + len(batch) <= batch[0].batch
            if fits and all(watch.group == batch[0].group for watch in watches):
                connection.close()
                self._next_opening = clock.monotonic() + _APART_SECONDS
                return True
        return False

    def _start(self, exchange: Any, watches: Sequence[Watch]) -> Connection:
        for watch in watches:
            watch.is_taken = True
        connection = Connection(exchange, watches, self._updates)
        self._connections.append(connection)
        self._next_opening = clock.monotonic() + _APART_SECONDS
        connection.thread.start()
        return connection


def _exchange_class(settings: ExchangeSettings) -> Any:
    name = (settings.exchange or "").lower()
    if name not in ccxt.pro.exchanges:
        raise StreamerError(f"unknown exchange {name!r}{_nearest(name, ccxt.pro.exchanges)}")
    if not settings.symbols:
        raise StreamerError("the setting symbols is missing: give --symbols, such as BTC/USDT")
    kind = getattr(ccxt.pro, name)
    if secrets := settings.exchange_options.keys() & kind.requiredCredentials.keys():
        cause = f"only public data is read, so {min(secrets)} is not taken"
        raise StreamerError(f"wrong setting exchange_options: {cause}")
    if not kind().has.get("watchOrderBook"):
        raise StreamerError(f"ccxt cannot stream the order books of {name}")
    return kind


def _find_markets(exchange: Any, watches: Iterable[Watch]) -> None:
    """Give each watch its market. Its name is ccxt's or the exchange's own."""
    names: dict[str, str] = {}
    for watch in watches:
        if watch.name not in exchange.markets and watch.name not in exchange.markets_by_id:
            nearest = _nearest(watch.name.upper(), exchange.markets)
            raise StreamerError(f"{exchange.id} has no symbol {watch.name!r}{nearest}")
        watch.market = exchange.market(watch.name)
        if (other := names.setdefault(watch.market["symbol"], watch.name)) != watch.name:
            cause = f"{other} and {watch.name} are the same market"
            raise StreamerError(f"wrong setting symbols: {cause}")


def _nearest(name: str, known: Iterable[str]) -> str:
    return f"; the nearest are {', '.join(difflib.get_close_matches(name, list(known), 3, 0))}"
