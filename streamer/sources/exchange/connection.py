"""One instance of a ccxt class, which lives from its subscriptions to its first serious fault.

ccxt's own ways to recover cannot be trusted: they retry without a pause, outlive `close`, or end
the receiving without a word. So none of them is used. A connection subscribes once, and runs on an
event loop of its own, whose end stops all that ccxt has started. A symbol in trouble leaves it,
and `Subscription` gives that symbol a new one.

ccxt's `watch` calls skip what arrives while their caller is busy, and return a book that it goes on
changing. So they serve only to subscribe. Each update is copied when ccxt announces it.
"""

import asyncio
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ccxt.pro
import structlog

from streamer import clock
from streamer.sources.exchange.quirks import quirks_of
from streamer.sources.exchange.updates import Updates
from streamer.sources.exchange.watch import Ending, Watch

log = structlog.get_logger(__name__)
OPENING_SECONDS = 20.0  # for the first book
AFTER_ERROR_SECONDS = 5.0  # for the next book, once the exchange has sent an error
CROSSED_SECONDS = 2.0
_PAUSE_SECONDS = 60.0  # after a rate limit that names no time
_CHECK_SECONDS = 0.02
_FAREWELL_SECONDS = 1.0
_PING_MS = 3_000  # ccxt gives a connection up after two pings without an answer
LASTING_ERRORS = (ccxt.AuthenticationError, ccxt.NotSupported, ccxt.ArgumentsRequired)
_RATE_LIMIT = re.compile(r"rate.?limit|too.?many.?requests|DDoSProtection", re.IGNORECASE)


@dataclass
class _Member:
    """A symbol of this connection."""

    watch: Watch
    deadline: float  # for its next book
    has_book: bool = False
    doubt: str | None = None  # why its next book may never come
    crossed_since: float | None = None


class Connection:
    """Reads some symbols on a thread of its own. With no symbols, it only loads the markets."""

    def __init__(self, exchange: Any, watches: Sequence[Watch], updates: Updates) -> None:
        self.exchange = exchange
        self.fault: Exception | None = None  # that ended it as a whole
        self.paused_until = 0.0  # the exchange has asked for no requests before this
        deadline = clock.monotonic() + OPENING_SECONDS
        self._members = {watch.market["symbol"]: _Member(watch, deadline) for watch in watches}
        self._asked = list(self._members)
        self._updates = updates
        self._quirks = quirks_of(exchange)
        self._numbers: dict[str | None, int] = {}  # the last of each chain
        self._message: Any = None  # that ccxt is handling
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._work, name="exchange", daemon=True)

    @property
    def watches(self) -> list[Watch]:
        return [member.watch for member in list(self._members.values())]

    @property
    def is_opening(self) -> bool:
        return not all(member.has_book for member in list(self._members.values()))

    def close(self) -> None:
        self._closed.set()

    def _work(self) -> None:
        asyncio.run(self._run())

    async def _run(self) -> None:
        asyncio.get_running_loop().set_exception_handler(self._on_stray_error)
        try:
            await self._read()
        except Exception as error:
            self._end(error)
        self._closed.set()
        for symbol in list(self._members):
            self._drop(symbol, Ending.MOVED)
        with suppress(TimeoutError):  # a dead server does not answer the farewell
            await asyncio.wait_for(self.exchange.close_ws_clients(), _FAREWELL_SECONDS)
        self.exchange.clients = {}
        await self.exchange.close()

    async def _read(self) -> None:
        """Receive until it is closed, all its symbols have left, or the markets are loaded."""
        self.exchange.open()  # which ties it to this loop
        self._listen()
        calls = self._subscriptions() if self._asked else [self.exchange.load_markets]
        tasks = [asyncio.create_task(self._call(call)) for call in calls]
        while not self._closed.is_set() and (self._members if self._asked else not tasks[0].done()):
            await asyncio.sleep(_CHECK_SECONDS)
            self._check_deadlines()

    def _subscriptions(self) -> list[Callable[[], Any]]:
        """One request for all the books and one for all the trades, where ccxt can do that."""
        exchange = self.exchange
        markets = [watch.market for watch in self.watches]
        arguments = [self._quirks.book_arguments(exchange, market) for market in markets]
        calls: list[Callable[[], Any]] = []
        if len(markets) > 1 and exchange.has.get("watchOrderBookForSymbols"):
            calls += [partial(exchange.watch_order_book_for_symbols, self._asked, **arguments[0])]
        else:
            for symbol, given in zip(self._asked, arguments, strict=True):
                calls += [partial(exchange.watch_order_book, symbol, **given)]
        if len(markets) > 1 and exchange.has.get("watchTradesForSymbols"):
            calls += [partial(exchange.watch_trades_for_symbols, self._asked)]
        elif exchange.has.get("watchTrades"):
            calls += [partial(exchange.watch_trades, symbol) for symbol in self._asked]
        return calls

    async def _call(self, call: Callable[[], Any]) -> None:
        try:
            await call()
        except Exception as error:  # ccxt's parsers raise the likes of KeyError too
            if self._asked and not isinstance(error, LASTING_ERRORS):
                self._on_error(error)
            else:
                self._end(error)

    def _listen(self) -> None:
        """Put our own functions between ccxt and its sockets, and between it and its requests."""
        exchange = self.exchange
        if getattr(exchange, "ping", None) is None:  # so it sends the protocol's, which all answer
            exchange.streaming = exchange.streaming | {"keepAlive": _PING_MS}
        exchange.client = partial(self._socket, exchange.client)
        exchange.fetch = partial(self._fetch, exchange.fetch)
        exchange.on_rest_response = partial(self._on_response, exchange.on_rest_response)
        # Binance's classes announce only once after all the updates that came while they fetched a
        # snapshot, so their books are taken after each update too.
        if isinstance(exchange, ccxt.pro.binance):
            apply = exchange.handle_order_book_message
            exchange.handle_order_book_message = lambda *given: self._on_book(apply(*given), "")

    def _socket(self, socket_for: Callable[[str], Any], url: str) -> Any:
        socket = socket_for(url)
        if "resolve" not in vars(socket):
            socket.resolve = partial(self._on_result, socket.resolve)
            socket.reject = self._on_error
            socket.handle_message = partial(self._guarded, socket.handle_message)
            socket.on_message_callback = partial(self._on_message, socket.on_message_callback)
        return socket

    async def _fetch(self, fetch: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Make an HTTP request. If it fails, never return, as ccxt would repeat it at once."""
        try:
            if not self._closed.is_set():
                return await fetch(*given, **named)
        except Exception as error:
            if not (self._asked or self._closed.is_set()):
                raise  # some classes do without a part of their markets
            self._on_error(error)
        return await asyncio.Future()

    def _on_response(self, read: Callable[..., Any], status: int, *given: Any) -> Any:
        _, _, _, headers, *_ = given
        self._heed_status(status, headers)
        return read(status, *given)

    def _heed_status(self, status: int | None, headers: Mapping[str, str] | None) -> None:
        """Pause after HTTP 429, a rate limit, or 418, Binance's ban for ignoring one."""
        if status in (418, 429):
            told = {name.lower(): text for name, text in (headers or {}).items()}.get("retry-after")
            seconds = int(told) if told and told.isdecimal() else _PAUSE_SECONDS
            self.paused_until = max(self.paused_until, clock.monotonic() + max(seconds, 1))
            self._end(ccxt.RateLimitExceeded(f"HTTP {status}, so no request for {seconds:.0f} s"))

    def _heed_words(self, cause: str) -> None:
        """Pause if an error's text tells of a rate limit, as many exchanges send no status."""
        if _RATE_LIMIT.search(cause) and clock.monotonic() > self.paused_until:
            self.paused_until = clock.monotonic() + _PAUSE_SECONDS

    def _guarded(self, handle: Callable[[Any], None], frame: Any) -> None:
        """Handle a frame, and catch any error, which would end ccxt's receiving in silence."""
        try:
            handle(frame)
        except Exception as error:
            self._on_error(error)

    def _on_message(self, handle: Callable[[Any, Any], None], socket: Any, message: Any) -> None:
        self._message = message
        if not isinstance(message, dict):
            handle(socket, message)
            return
        if link := self._quirks.link(message):
            last = self._numbers.get(link.market_id, link.previous)
            self._numbers[link.market_id] = link.number
            for watch in self.watches if link.previous not in (None, last) else ():
                if link.market_id in (None, watch.market["id"]):
                    self._drop(watch.market["symbol"], Ending.BROKEN, "an update was lost")
        for part in self._quirks.parts(message):
            handle(socket, part)

    def _on_result(self, resolve: Callable[[Any, str], Any], result: Any, topic: str) -> Any:
        """Copy the books and trades that ccxt announces. Its `watch` calls never get them."""
        # Coinbase answers for BTC/USDC with the messages of BTC/USD. Only ccxt's topic tells.
        alias = str(topic).rpartition("::")[2]
        if isinstance(result, dict) and "bids" in result and "asks" in result:
            self._on_book(result, alias)
        elif isinstance(result, list) and len(result) and _is_trade(result[-1]):
            symbol = alias if alias in self._asked else result[-1]["symbol"]
            if member := self._members.get(symbol):
                self._updates.add_trades(member.watch.name, result, self._quirks.aggressor)
        else:
            resolve(result, topic)
        return result

    def _on_book(self, book: Any, alias: str) -> None:
        owners = (symbol for symbol, each in self.exchange.orderbooks.items() if each is book)
        symbol = alias if alias in self._asked else book.get("symbol") or next(owners, "")
        if symbol not in self._asked:
            for waiting in self._members.values():
                if not waiting.has_book and not waiting.doubt:
                    waiting.doubt = f"the exchange answers with books of {symbol}"
        if hasattr(book, "limit"):
            book.limit()  # the exchange sends no deletes for levels past the depth
        if not (member := self._members.get(symbol)):
            return
        watch = member.watch
        if not self._quirks.fits_checksum(self._message, book, watch.market):
            self._drop(symbol, Ending.BROKEN, "the book does not fit the exchange's checksum")
            return
        now = clock.monotonic()
        if member.has_book:
            self._updates.add_book(watch.name, book)
        else:
            watch.begin(self._updates.begin(watch.name, book))
        member.has_book = True
        member.deadline = now + watch.silence_seconds
        member.doubt = None
        is_crossed = book["bids"] and book["asks"] and book["bids"][0][0] >= book["asks"][0][0]
        member.crossed_since = (member.crossed_since or now) if is_crossed else None

    def _on_error(self, error: Any, topic: Any = None) -> None:
        """Handle an error. It seldom says whose it is, so each symbol must soon give a book."""
        if self._closed.is_set():
            return
        if not isinstance(error, Exception):
            error = ccxt.ExchangeError(error)
        cause = described(error)
        reply = error.args[0] if error.args else None  # to a socket's handshake, if that failed
        self._heed_status(getattr(reply, "status", None), getattr(reply, "headers", None))
        self._heed_words(cause)
        named = [symbol for symbol in self._asked if symbol in str(topic)]
        if isinstance(error, ccxt.InvalidNonce) and named:  # a gap or a checksum that ccxt found
            self._drop(max(named, key=len), Ending.BROKEN, cause)
        elif isinstance(error, ccxt.ExchangeError):
            log.warning(f"{self.exchange.id} sent an error: {cause}")
            for member in self._members.values():
                member.deadline = min(member.deadline, clock.monotonic() + AFTER_ERROR_SECONDS)
                member.doubt = cause
        else:
            self._end(error)

    def _on_stray_error(self, _: object, context: dict[str, Any]) -> None:
        """Log an error of a task that ccxt forgot. If it matters, a deadline will pass."""
        log.debug("ccxt: " + context["message"], error=repr(context.get("exception")))

    def _check_deadlines(self) -> None:
        now = clock.monotonic()
        for symbol, member in list(self._members.items()):
            if member.crossed_since and now > member.crossed_since + CROSSED_SECONDS:
                self._drop(symbol, Ending.BROKEN, "the book stays crossed")
            elif now > member.deadline and member.has_book:
                self._drop(symbol, Ending.BROKEN if member.doubt else Ending.SILENT, member.doubt)
            elif now > member.deadline:
                # One bad symbol can spoil a whole request. Halving the request singles it out.
                if member.doubt and not self.paused_until:
                    member.watch.batch = (len(self._asked) + 1) // 2
                self._drop(symbol, Ending.REFUSED, member.doubt or "the exchange sends no book")

    def _drop(self, symbol: str, ending: Ending, cause: str | None = None) -> None:
        """End a symbol's subscription. This connection's further messages of it are ignored."""
        if member := self._members.pop(symbol, None):
            self._updates.interrupt(member.watch.name, is_lost=cause is not None)
            member.watch.end(ending, cause or "")

    def _end(self, error: Exception) -> None:
        if self._closed.is_set():
            return
        self._heed_words(described(error))
        self.fault = error
        self._closed.set()
        for symbol in list(self._members):
            self._drop(symbol, Ending.BROKEN, described(error))


def _is_trade(item: Any) -> bool:
    return isinstance(item, dict) and "amount" in item and "symbol" in item


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]
