"""Stand-ins for exchanges. Their messages are modelled on what ccxt's classes read."""

import zlib

from tests.sources import feeds
from tests.sources.venue import COINS, Venue


class Binance(Venue):
    name = "binance"
    opens_with_a_row = False
    book = staticmethod(lambda at, whole, id: feeds.binance(at, symbol=id))
    trade = staticmethod(lambda at, id: feeds.binance_trade(at, symbol=id))

    def rest(self, path, asked):
        if path.endswith("/depth"):
            return feeds.binance(self.at, whole=True)
        spot = {"quoteAsset": "USDT", "status": "TRADING", "filters": []}
        return {"symbols": [spot | {"symbol": f"{coin}USDT", "baseAsset": coin} for coin in COINS]}

    def greeting(self, asked):
        return [{"result": None, "id": asked["id"]}]

    def opening(self, kind, coin):
        return []

    def error(self, text, asked=None):
        return {"id": (asked or {}).get("id"), "status": 400, "error": {"code": 2, "msg": text}}


class Bybit(Venue):
    name = "bybit"
    book = staticmethod(lambda at, whole, id: feeds.bybit(at, whole, symbol=id))
    trade = staticmethod(feeds.bybit_trade)

    def rest(self, path, asked):
        spot = {"quoteCoin": "USDT", "status": "Trading"}
        listed = [spot | {"symbol": f"{coin}USDT", "baseCoin": coin} for coin in COINS]
        return {"retCode": 0, "result": {"list": listed}}

    def error(self, text, asked=None):
        request = (asked or {}).get("req_id", "")
        return {"success": False, "ret_msg": text, "req_id": request, "op": "subscribe"}


class Okx(Venue):
    name = "okx"
    id = "{}-USDT"
    refuses_whole_request = False
    book = staticmethod(feeds.okx)
    trade = staticmethod(lambda at, id: feeds.okx_trade(at, symbol=id))

    def rest(self, path, asked):
        spot = {"instType": "SPOT", "quoteCcy": "USDT", "state": "live"}
        listed = [spot | {"instId": f"{coin}-USDT", "baseCcy": coin} for coin in COINS]
        return {"code": "0", "data": listed}

    def error(self, text, asked=None):
        return {"event": "error", "code": "60018", "msg": text}


class Coinbase(Venue):
    """It tells a coin's market in USDC as that in USD."""

    name = "coinbase"
    symbol = "{}/USD"
    id = "{}-USD"
    ccxt_options = {}  # noqa: RUF012
    book = staticmethod(feeds.coinbase)
    trade = staticmethod(lambda at, id: feeds.coinbase_trade(at, symbol=id))

    def rest(self, path, asked):
        products = [
            {"product_id": f"{coin}-{quote}", "base_currency_id": coin, "quote_currency_id": quote}
            for coin in COINS
            for quote in ("USD", "USDC")
        ]
        products = [product | {"product_type": "SPOT", "status": "online"} for product in products]
        return {"products": [] if "FUTURE" in asked else products, "data": []}

    def greeting(self, asked):
        listed = {asked["channel"]: asked["product_ids"]}
        return [{"channel": "subscriptions", "events": [{"subscriptions": listed}]}]

    def opening(self, kind, coin):
        """Its list of old trades reaches up to the present."""
        old = feeds.coinbase_trade(self.at._replace(number=0), "snapshot", self.id.format(coin))
        return super().opening(kind, coin) or [old]

    def error(self, text, asked=None):
        return {"type": "error", "message": text}


class Kraken(Venue):
    name = "kraken"
    symbol = id = "{}/USD"
    opens_with_a_row = False
    refuses_whole_request = False

    def rest(self, path, asked):
        spot = {"quote": "USD", "pair_decimals": 1, "lot_decimals": 8, "status": "online"}
        pairs = {
            f"{coin}USD": spot | {"base": coin, "wsname": f"{coin}/USD", "altname": f"{coin}USD"}
            for coin in COINS
        }
        return {"error": [], "result": pairs if path.endswith("AssetPairs") else {}}

    def book(self, at, whole, id):
        """Of ten levels. One that moves up into them comes as an update."""
        before = self.market[at.number - 2]
        sides = {}
        for side in ("bids", "asks"):
            best = getattr(at, side)[:10]
            new = [level for level in best if level not in getattr(before, side)[:10]]
            levels = best if whole else getattr(at, f"changed_{side}") + new
            sides[side] = [{"price": float(price), "qty": float(size)} for price, size in levels]
        best = at.asks[:10] + at.bids[:10]
        digits = "".join(f"{price}{size}0000000" for price, size in best).replace(".", "")
        data = {"symbol": id, "checksum": zlib.crc32(digits.encode()), "timestamp": at.iso}
        return {
            "channel": "book",
            "type": "snapshot" if whole else "update",
            "data": [data | sides],
        }

    def trade(self, at, id):
        data = {"symbol": id, "side": at.side, "price": float(at.price), "qty": float(at.size)}
        data |= {"ord_type": "market", "trade_id": at.number, "timestamp": at.iso}
        return {"channel": "trade", "type": "update", "data": [data]}

    def error(self, text, asked=None):
        request = (asked or {}).get("req_id", 1)
        return {"error": text, "method": "subscribe", "req_id": request, "success": False}


class Hyperliquid(Venue):
    name = "hyperliquid"
    symbol = "{}/USDC:USDC"
    id = '"{}"'
    ccxt_options = {"fetchMarkets": {"types": ["swap"]}}  # noqa: RUF012
    depth = 5
    sends_whole_books = True
    in_batches = False

    def rest(self, path, asked):
        if "metaAndAssetCtxs" not in asked:
            return {"tokens": [], "universe": []}
        listed = [{"name": coin, "szDecimals": 2, "maxLeverage": 5} for coin in COINS]
        return [{"universe": listed}, [{"markPx": "100.0"}] * len(COINS)]

    def greeting(self, asked):
        if asked.get("subscription", {}).get("type") == "l2Book":
            self.depth = 5 if asked["subscription"].get("fast") else 20
        return []

    def book(self, at, whole, id):
        at = at._replace(bids=at.bids[: self.depth], asks=at.asks[: self.depth])
        return feeds.hyperliquid(at, id.strip('"'))

    def trade(self, at, id):
        return feeds.hyperliquid_trade(at, id.strip('"'))

    def opening(self, kind, coin):
        """Nothing marks its opening trades as old."""
        return super().opening(kind, coin) or [self.trade(self._old(), coin)]

    def error(self, text, asked=None):
        return {"channel": "error", "data": text}


class Deribit(Venue):
    name = "deribit"
    id = "{}_USDT"
    refuses_whole_request = False

    def rest(self, path, asked):
        spot = {"kind": "spot", "counter_currency": "USDT", "is_active": True}
        listed = [spot | {"instrument_name": f"{c}_USDT", "base_currency": c} for c in COINS]
        return {"result": listed if path.endswith("get_instruments") else []}

    def book(self, at, whole, id):
        bids, asks = (
            [
                ["new" if float(size) else "delete", float(price), float(size)]
                for price, size in side
            ]
            for side in at.levels(whole)
        )
        data = {"instrument_name": id, "timestamp": at.ms, "bids": bids, "asks": asks}
        data |= {"change_id": at.number} | ({} if whole else {"prev_change_id": at.number - 1})
        return {"method": "subscription", "params": {"channel": f"book.{id}.100ms", "data": data}}

    def trade(self, at, id):
        trade = {"instrument_name": id, "trade_id": str(at.number), "timestamp": at.ms}
        data = [trade | {"price": float(at.price), "amount": float(at.size), "direction": at.side}]
        return {"method": "subscription", "params": {"channel": f"trades.{id}.100ms", "data": data}}

    def error(self, text, asked=None):
        return {"jsonrpc": "2.0", "error": {"code": 11050, "message": text}}


class Gate(Venue):
    name = "gate"
    id = "{}_USDT"
    refuses_whole_request = False
    in_batches = False

    def rest(self, path, asked):
        spot = {"quote": "USDT", "trade_status": "tradable"}
        listed = [spot | {"id": f"{coin}_USDT", "base": coin} for coin in COINS]
        return listed if path.endswith("spot/currency_pairs") else []

    def book(self, at, whole, id):
        bids, asks = at.levels(whole)
        result = {"t": at.ms, "s": f"ob.{id}.50", "u": at.number, "b": bids, "a": asks}
        result |= {"full": True} if whole else {"U": at.number}
        return {"channel": "spot.obu", "event": "update", "result": result}

    def trade(self, at, id):
        result = {"id": at.number, "create_time_ms": f"{at.ms}.0", "currency_pair": id}
        result |= {"side": at.side, "amount": at.size, "price": at.price}
        return {"channel": "spot.trades", "event": "update", "result": result}

    def error(self, text, asked=None):
        return {"channel": "spot.obu", "event": "subscribe", "error": {"code": 9, "message": text}}


class GateFutures(Gate):
    """Only as far as ccxt's request for a snapshot, which the first update sets off."""

    symbol = "{}/USDT:USDT"
    ccxt_options = {"fetchMarkets": {"types": ["swap"]}}  # noqa: RUF012

    def rest(self, path, asked):
        listed = [{"name": f"{coin}_USDT", "quanto_multiplier": "1"} for coin in COINS]
        return listed if path.endswith("usdt/contracts") else []

    def greeting(self, asked):
        return [asked | {"result": {"status": "success"}}]

    def book(self, at, whole, id):
        result = {"t": at.ms, "s": id, "U": at.number, "u": at.number, "b": [], "a": []}
        return {"channel": "futures.order_book_update", "event": "update", "result": result}


class Kucoin(Venue):
    """It has only the stream of whole books."""

    name = "kucoin"
    id = "{}-USDT"
    sends_whole_books = True

    def rest(self, path, asked):
        if path.endswith("bullet-public"):
            server = {"endpoint": f"ws://127.0.0.1:{self.port}/ws", "pingInterval": 18000}
            return {"code": "200000", "data": {"token": "t", "instanceServers": [server]}}
        spot = {"quoteCurrency": "USDT", "enableTrading": True}
        listed = [spot | {"symbol": f"{coin}-USDT", "baseCurrency": coin} for coin in COINS]
        return {"code": "200000", "data": listed if path.endswith("/symbols") else []}

    def greeting(self, asked):
        self.refused |= set(COINS) if "/level2:" in asked.get("topic", "") else set()
        return [{"id": asked["id"], "type": "ack"}]

    def book(self, at, whole, id):
        data = {"bids": at.bids, "asks": at.asks, "timestamp": at.ms}
        topic = f"/spotMarket/level2Depth50:{id}"
        return {"type": "message", "topic": topic, "subject": "level2", "data": data}

    def trade(self, at, id):
        data = {"symbol": id, "side": at.side, "price": at.price, "size": at.size}
        data |= {"tradeId": str(at.number), "time": str(at.ms * 10**6 + 5000), "type": "match"}
        topic = f"/market/match:{id}"
        return {"type": "message", "topic": topic, "subject": "trade.l3match", "data": data}

    def error(self, text, asked=None):
        return {"id": (asked or {}).get("id", "1"), "type": "error", "code": 404, "data": text}


VENUES = [Binance, Bybit, Okx, Coinbase, Kraken, Hyperliquid, Deribit, Gate, Kucoin]
