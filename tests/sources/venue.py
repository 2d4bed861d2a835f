"""What every stand-in for an exchange does. All its coins have the same invented market."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import WSMsgType, web

from tests.sources import feeds
from tests.sources.loopback import Loopback

COINS = ["ETH", "BTC", *(f"C{letter}" for letter in "ABCDEFGHIJKLMN")]


@dataclass(eq=False)
class Client:
    socket: web.WebSocketResponse
    books: set = field(default_factory=set)  # of these coins
    trades: set = field(default_factory=set)
    count: int = 0  # messages so far


class Venue(Loopback):
    """What all exchanges do alike. A subclass says how it is put."""

    symbol = "{}/USDT"  # ccxt's, for a coin
    id = "{}USDT"  # the exchange's
    depth = 10
    sends_whole_books = False
    opens_with_a_row = True  # whether a subscription's snapshot has a time that ccxt passes on
    refuses_whole_request = True
    in_batches = True

    def __init__(self):
        super().__init__()
        self.market = feeds.moments(300, start_ms=int(time.time() * 1000), step_ms=10)
        self.at = self.market[0]
        self.clients = []
        self.requests = []  # the path of each, with those that open a socket
        self.subscriptions = []  # the kind and the coins of each message that subscribes
        self.refused = set()
        self.limited = None  # a word in the paths that get this status:
        self.status = 429

    def play(self, count=1, lost=(), crossed=()):
        """The next moments. Of the first, some coins' updates may be lost, or hold a wrong bid."""
        played = self.market[self.at.number :][:count]
        for at in played:
            self._call(self._tell(at, *((lost, crossed) if at is played[0] else ((), ()))))
        return played

    def fall_silent(self, with_error=False):
        """Forget all subscriptions, and leave the sockets open."""
        for client in self.clients:
            client.books, client.trades = set(), set()
        if with_error:
            self.send(self.error("the market is closed for now"))

    def send(self, message):
        for client in self.clients:
            self._call(self._send(client, message))

    def subscribed(self, coin):
        """How often this coin's books have been asked for."""
        return sum(kind == "books" and coin in coins for kind, coins in self.subscriptions)

    def has(self, coins):
        kinds = [[getattr(each, kind) for each in self.clients] for kind in ("books", "trades")]
        return all(set(coins) <= set().union(*sets) for sets in kinds)

    def greeting(self, asked):
        """What answers a subscription or a ping, before any data."""
        return []

    def opening(self, kind, coin):
        return [self.book(self.at, True, self.id.format(coin))] if kind == "books" else []

    async def _tell(self, at, lost, crossed):
        self.at = at
        wrong = at._replace(changed_bids=[*at.changed_bids, ["150.0", "1.0"]])
        for client in list(self.clients):
            for coin in sorted(client.books):
                told = wrong if coin in crossed else at
                message = self.book(told, self.sends_whole_books, self.id.format(coin))
                await self._send(client, message, is_lost=coin in lost)
            for coin in sorted(client.trades):
                await self._send(client, self.trade(at, self.id.format(coin)))

    async def _send(self, client, message, is_lost=False):
        if self.name == "coinbase" and "channel" in message:
            message = message | {"sequence_num": client.count}
            client.count += 1
        if not is_lost:
            with suppress(ConnectionError):
                await client.socket.send_json(message)

    async def _answer(self, request):
        self.requests.append(request.path)
        if self.limited is not None and self.limited in request.path:
            return web.json_response({}, status=self.status, headers={"Retry-After": "120"})
        if request.headers.get("Upgrade", "").lower() != "websocket":
            return web.json_response(
                self.rest(request.path, request.query_string + await request.text())
            )
        client = Client(web.WebSocketResponse())
        await client.socket.prepare(request)
        self.clients.append(client)
        async for message in client.socket:
            if message.type == WSMsgType.TEXT and message.data != "ping":
                await self._subscribe(client, message.data)
        self.clients.remove(client)
        return client.socket

    async def _subscribe(self, client, text):
        asked = json.loads(text)
        coins = [coin for coin in COINS if self.id.format(coin).lower() in text.lower()]
        kind = "trades" if "trade" in text.lower() or "match" in text else "books"
        if coins:
            self.subscriptions.append((kind, coins))
        for coin in self.refused.intersection(coins):
            await self._send(client, self.error(f"no market {self.id.format(coin)}", asked))
            if self.refuses_whole_request:
                return
        for message in self.greeting(asked):
            await self._send(client, message)
        for coin in (coin for coin in coins if coin not in self.refused):
            getattr(client, kind).add(coin)
            for message in self.opening(kind, coin):
                await self._send(client, message)

    def _old(self):
        """A moment of five minutes ago."""
        return self.at._replace(number=10**6 + self.at.number, ms=self.at.ms - 300_000)
