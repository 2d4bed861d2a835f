"""The books and trades of an exchange, read by ccxt on a thread of its own.

ccxt's `watch` calls skip what arrives while their caller is busy, and return a book that it goes on
changing. So they serve only to subscribe and to learn of faults. Each update is copied at the
moment when ccxt announces it.
"""

import asyncio
import difflib
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self

import structlog

from replay.market.books import Books
from streamer.errors import StreamerError
from streamer.settings.sources import ExchangeSettings
from streamer.sources.exchange.updates import Updates

try:
    import ccxt.pro
except ModuleNotFoundError:
    raise StreamerError("--exchange needs a library: pip install 'ccxt<5'") from None

log = structlog.get_logger(__name__)
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 20.0
_LASTING_ERRORS = (ccxt.AuthenticationError, ccxt.NotSupported, ccxt.ArgumentsRequired)
_PING_MS = 3_000  # ccxt gives a connection up after two pings without an answer


class Subscription:
    """Stays subscribed from `with` to its end, and connects again whenever it must."""

    def __init__(self, settings: ExchangeSettings) -> None:
        self.outage: tuple[int, str] | None = (time.time_ns(), "connecting")  # since when, and why
        self._settings = settings
        self._kind = _exchange_class(settings)
        self._updates = Updates(list(dict.fromkeys(settings.symbols)))
        self._names: dict[str, str] = {}  # the user's name for each of ccxt's symbols
        self._sockets: dict[str, Any] = {}  # that brought each symbol's last book
        self._fault: Exception | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, name="exchange", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join(5)

    def read(self, seconds: float) -> tuple[Books, int]:
        """What has come, after waiting this long for anything, and how many rows were dropped."""
        if self._fault:
            raise self._fault
        return self._updates.take(seconds)

    def _work(self) -> None:
        try:
            asyncio.run(self._until_closed())
        except Exception as error:
            self._fault = error

    async def _until_closed(self) -> None:
        connections = asyncio.create_task(self._connect_again_and_again())
        while not self._closed.is_set() and not connections.done():
            await asyncio.wait([connections], timeout=0.1)
        connections.cancel()
        with suppress(asyncio.CancelledError):
            await connections

    async def _connect_again_and_again(self) -> None:
        wait_seconds = _FIRST_WAIT_SECONDS
        while True:
            exchange = self._new_exchange()
            began = time.monotonic()
            try:
                await self._watch_all(exchange)
            except _LASTING_ERRORS as error:
                cause = f"{self._settings.exchange} has no such public feed: {str(error)[:300]}"
                raise StreamerError(cause) from None
            except StreamerError:
                raise
            except Exception as error:  # ccxt's parsers raise the likes of KeyError too
                self._note_outage(error)
            finally:
                self._names = {}  # nothing more is taken from this connection
                await exchange.close()
            if time.monotonic() > began + _LONGEST_WAIT_SECONDS:
                wait_seconds = _FIRST_WAIT_SECONDS
            await asyncio.sleep(wait_seconds)
            wait_seconds = min(2 * wait_seconds, _LONGEST_WAIT_SECONDS)

    async def _watch_all(self, exchange: Any) -> None:
        """Ends only with an error. No depth is asked for: ccxt would forget the levels past it."""
        await exchange.load_markets()
        self._names = _resolved(exchange, self._updates.symbols)
        watches = [self._watch_book(exchange, symbol) for symbol in self._names]
        if exchange.has.get("watchTrades"):
            watches += [_watch_trades(exchange, symbol) for symbol in self._names]
        tasks = list(map(asyncio.create_task, watches))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch_book(self, exchange: Any, symbol: str) -> None:
        while True:
            try:
                await exchange.watch_order_book(symbol)
            except ccxt.InvalidNonce as error:  # a gap or a wrong checksum; watching starts anew
                log.warning("the book has a gap", symbol=self._names[symbol], cause=str(error))
                self._updates.lose(self._names[symbol])
                await asyncio.sleep(_FIRST_WAIT_SECONDS)

    def _new_exchange(self) -> Any:
        exchange = self._kind(self._settings.exchange_options)
        if getattr(exchange, "ping", None) is None:  # so it sends the protocol's, which all answer
            exchange.streaming = exchange.streaming | {"keepAlive": _PING_MS}
        _listen(exchange, self._announced)
        return exchange

    def _announced(self, exchange: Any, socket: Any, result: Any) -> None:
        if isinstance(result, dict) and "bids" in result and "asks" in result:
            owners = (symbol for symbol, book in exchange.orderbooks.items() if book is result)
            if name := self._names.get(result.get("symbol") or next(owners, "")):
                self._add_book(name, socket, result)
        elif isinstance(result, list) and len(result) and isinstance(result[-1], dict):
            name = self._names.get(result[-1].get("symbol", ""))
            if name and "amount" in result[-1]:
                self._updates.add_trades(name, result)

    def _add_book(self, name: str, socket: Any, book: dict[str, Any]) -> None:
        # If a socket closes between two `watch` calls, ccxt opens another without a word.
        if self._sockets.get(name) is not socket:
            self._updates.lose(name)
            self._sockets[name] = socket
        if self.outage:
            log.info("connected", exchange=self._settings.exchange, symbols=self._updates.symbols)
            self.outage = None
        self._updates.add_book(name, book)

    def _note_outage(self, error: Exception) -> None:
        cause = f"{type(error).__name__}: {error}"[:300]
        if not self.outage or self.outage[1] != cause:
            log.warning(f"cannot read {self._settings.exchange}: {cause}; trying again")
        self.outage = (self.outage[0] if self.outage else time.time_ns(), cause)


async def _watch_trades(exchange: Any, symbol: str) -> None:
    while True:
        await exchange.watch_trades(symbol)


def _listen(exchange: Any, announced: Callable[[Any, Any, Any], None]) -> None:
    """Have `announced` called with each result that ccxt has for its watchers.

    Binance's classes announce only once after all the updates that came while they fetched a
    snapshot, so their books are taken after each update instead.
    """
    is_binance = isinstance(exchange, ccxt.pro.binance)
    socket_for = exchange.client

    def listened_socket(url: str) -> Any:
        socket = socket_for(url)
        if "resolve" in vars(socket):
            return socket
        resolve = socket.resolve

        def announce(result: Any, message_hash: str) -> Any:
            if not (is_binance and isinstance(result, dict)):
                announced(exchange, socket, result)
            return resolve(result, message_hash)

        socket.resolve = announce
        return socket

    exchange.client = listened_socket
    if is_binance:
        apply = exchange.handle_order_book_message
        exchange.handle_order_book_message = lambda socket, update, book: announced(
            exchange, socket, apply(socket, update, book)
        )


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


def _resolved(exchange: Any, names: Iterable[str]) -> dict[str, str]:
    """The user's name for each of ccxt's symbols. A name is ccxt's or the exchange's own."""
    resolved: dict[str, str] = {}
    for name in names:
        if name not in exchange.markets and name not in exchange.markets_by_id:
            nearest = _nearest(name.upper(), exchange.markets)
            raise StreamerError(f"{exchange.id} has no symbol {name!r}{nearest}")
        other = resolved.setdefault(exchange.market(name)["symbol"], name)
        if other != name:
            raise StreamerError(f"wrong setting symbols: {other} and {name} are the same market")
    return resolved


def _nearest(name: str, known: Iterable[str]) -> str:
    return f"; the nearest are {', '.join(difflib.get_close_matches(name, list(known), 3, 0))}"
