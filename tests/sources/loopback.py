"""A server on loopback that stands in for every host of one of ccxt's classes."""

import asyncio
import json
import re
import threading

import ccxt.pro
from aiohttp import web

from tests.broker import free_port


class Loopback:
    """A subclass names ccxt's class, and gives `_answer`."""

    name = ""
    ccxt_options = {"fetchMarkets": {"types": ["spot"]}}  # noqa: RUF012

    def __init__(self):
        self.port = free_port()
        self._loop = asyncio.new_event_loop()

    def options(self):
        """ccxt's options that point every URL it knows for the exchange at this server."""
        urls = json.dumps(getattr(ccxt.pro, self.name)().urls)
        urls = re.sub(r'(http|ws)s?://([^/"]+)', rf"\1://127.0.0.1:{self.port}/\2", urls)
        assert set(re.findall(r'://([^/"]+)', urls)) == {f"127.0.0.1:{self.port}"}
        quick = {"enableRateLimit": False, "timeout_on_exit": 0, "verify": False}
        return {"urls": json.loads(urls), "options": self.ccxt_options} | quick

    def flags(self, symbols):
        options = json.dumps(self.options())
        return ["--exchange", self.name, "--symbols", symbols, "--exchange-options", options]

    def __enter__(self):
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(application, shutdown_timeout=0.1)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._call(self._runner.setup())
        self._call(web.TCPSite(self._runner, "127.0.0.1", self.port).start())
        return self

    def __exit__(self, *_):
        self._call(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)
