"""The HTTP application: its guard, its errors, the page, and the checks of health."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import ClientDisconnect

from adapters.errors import ModelError
from streamer import clock
from streamer.errors import StreamerError
from streamer.web import actions, views
from streamer.web.access import Access
from streamer.web.bodies import Body, answer, refusal
from streamer.web.metrics import registry
from streamer.web.observer import Observer
from streamer.web.survey import UnknownSymbol

_STALLED_SECONDS = 300.0
_MOST_STORE_CALLS = 8  # of the 40 threads that Starlette has
_TURN_SECONDS = 5.0
_STATIC = Path(__file__).parent / "static"
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def application(observer: Observer, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)
    page = (_STATIC / "index.html").read_bytes()
    _add_guard(app, access, page)
    _add_errors(app)
    _add_page(app, page)
    _add_health(app, observer)
    views.add_live_views(app.router, observer)
    on_store = APIRouter(dependencies=[Depends(_turns(_MOST_STORE_CALLS))])
    views.add_stored_views(on_store, observer)
    actions.add_requests(on_store, observer.daemon)
    actions.add_policy(on_store, observer.daemon)
    app.include_router(on_store)
    return app


def _turns(most: int) -> Callable[[Body], AsyncIterator[None]]:
    """A dependency that lets `most` requests in at once, each once its body has come.

    A store that hangs would otherwise take every thread, and with them the status and the metrics.
    """
    places = asyncio.Semaphore(most)

    async def turn(_: Body) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(places.acquire(), _TURN_SECONDS)
        except TimeoutError:
            raise HTTPException(503, "the store is slow to answer; try again") from None
        try:
            yield
        finally:
            places.release()

    return turn


def _add_guard(app: FastAPI, access: Access, page: bytes) -> None:
    @app.middleware("http")
    async def guard(request: Request, route: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            access.check(request)
            response = await route(request)
        except HTTPException as refused:
            # The page holds no data, and is where a person is asked for the token.
            if refused.status_code == 401 and request.scope["path"] == "/":
                response = HTMLResponse(page, 401)
            else:
                response = refusal(refused.detail, refused.status_code)
            response.headers.update(refused.headers or {})
        response.headers.update(_HEADERS)
        return response


def _add_errors(app: FastAPI) -> None:
    def on(kind: type[Exception], status: int, describe: Callable[[Any], str]) -> None:
        app.add_exception_handler(kind, lambda _, error: refusal(describe(error), status))

    on(UnknownSymbol, 404, str)
    on(StreamerError, 409, str)
    on(ModelError, 409, str)
    on(ClientDisconnect, 400, lambda _: "the body was cut short")
    on(OSError, 503, lambda error: f"the store failed: {error}")
    on(RequestValidationError, 422, _first_cause)


def _first_cause(error: RequestValidationError) -> str:
    first = error.errors()[0]
    return f"{first['loc'][-1]}: {first['msg']}"


def _add_page(app: FastAPI, page: bytes) -> None:
    """The files are read at the start, so that an upgrade on disk cannot mix two versions."""
    files = {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in _STATIC.iterdir()
        if path.suffix in _MEDIA_TYPES
    }

    @app.get("/")
    async def index() -> Response:
        return HTMLResponse(page)

    @app.get("/static/{name}")
    async def static(name: str) -> Response:
        if name not in files:
            raise HTTPException(404, "the page has no such file")
        content, media_type = files[name]
        return Response(content, media_type=media_type)


def _add_health(app: FastAPI, observer: Observer) -> None:
    meter = observer.daemon.meter
    metrics = registry(observer.daemon)

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/healthz")
    async def alive() -> Response:
        is_alive = clock.monotonic() < meter.alive_at + _STALLED_SECONDS
        return answer({"alive": is_alive}, 200 if is_alive else 503)

    @app.get("/readyz")
    async def ready() -> Response:
        outage = meter.feed_outage or meter.store_outage
        if outage:
            return answer({"ready": False, "cause": outage.cause}, 503)
        return answer({"ready": True})
