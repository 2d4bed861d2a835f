"""A stand-in for Binance's spot API on loopback, which plays a real capture to ccxt."""

import asyncio
import gzip
import json
import threading
from itertools import islice

from aiohttp import WSMsgType, web

from tests.shared_data import DATA, lacking
from tests.sources.loopback import Loopback

CAPTURE = DATA / "binance" / "raw" / "ethusdt_20240808.gz"
_MARKETS = [
    {
        "symbol": f"{coin}USDT",
        "baseAsset": coin,
        "quoteAsset": "USDT",
        "status": "TRADING",
        "isSpotTradingAllowed": True,
        "filters": [],
    }
    for coin in ("ETH", "BTC")
]


def capture_lines(count):
    if not CAPTURE.exists():
        lacking(f"needs {CAPTURE.name}")
    with gzip.open(CAPTURE) as file:
        return [line for line in islice(file, count) if b"bookTicker" not in line]


class Binance(Loopback):
    """Sends the capture's messages as it is told to, and keeps the book for later snapshots."""

    name = "binance"

    def __init__(self, lines):
        super().__init__()
        messages = [json.loads(line.partition(b" ")[2]) for line in lines]
        (first,) = (each for each in messages if "lastUpdateId" in each)
        self.messages = [each["data"] for each in messages if "data" in each]
        self.snapshots = 0  # that have been asked for
        self.answers_snapshots = threading.Event()
        self.answers_snapshots.set()
        self._book = {side: dict(first[side]) for side in ("bids", "asks")}
        self._last_id = first["lastUpdateId"]
        self._sockets = {}  # by "depthUpdate" or "trade"

    def is_subscribed(self):
        return len(self._sockets) == 2

    def play(self, start, end=None, delivered=True):
        self._call(self._play(self.messages[start:end], delivered))

    def disconnect(self):
        sockets = list(self._sockets.values())
        self._sockets.clear()
        for socket in sockets:
            self._call(socket.close())

    async def _play(self, messages, delivered):
        for message in messages:
            if message["e"] == "depthUpdate" and message["u"] > self._last_id:
                self._book["bids"].update(message["b"])
                self._book["asks"].update(message["a"])
                self._last_id = message["u"]
            if delivered:
                await self._sockets[message["e"]].send_json(message)

    async def _answer(self, request):
        if request.path.endswith("/exchangeInfo"):
            return web.json_response({"symbols": _MARKETS})
        if not request.path.endswith("/depth"):
            return await self._subscribe(request)
        sides = {
            side: [level for level in levels.items() if float(level[1])]
            for side, levels in self._book.items()
        }
        snapshot = sides | {"lastUpdateId": self._last_id}
        self.snapshots += 1
        await asyncio.to_thread(self.answers_snapshots.wait, 60)
        return web.json_response(snapshot)

    async def _subscribe(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            if message.type == WSMsgType.TEXT:
                asked = message.json()
                await socket.send_json({"result": None, "id": asked["id"]})
                self._sockets["depthUpdate" if "@depth" in asked["params"][0] else "trade"] = socket
        return socket
