"""The HTTP endpoints. Whatever changes anything goes through the store, so any replica can be asked."""

import secrets
import threading
import time
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Query, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import ClientDisconnect

from adapters.errors import ModelError
from adapters.model import Model, Span
from streamer.adapt import bases
from streamer.daemon.status import Observer
from streamer.errors import StreamerError
from streamer.evaluation.scores import recent_scores
from streamer.settings.daemon import MAX_DAYS, MAX_RANK
from streamer.store.requests import Request, Requests
from streamer.web.access import Access
from streamer.web.metrics import registry

_MOST_OPEN = 32  # requests of operators
_MOST_EXCLUSIONS = 1_000
_STALLED_SECONDS = 300.0
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
Body = TypeVar("Body")
Time = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Adapt(msgspec.Struct, forbid_unknown_fields=True):
    symbols: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    days: Annotated[int, msgspec.Meta(ge=1, le=MAX_DAYS)] | None = None
    rank: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANK)] | None = None
    dry_run: bool = False


class Rollback(msgspec.Struct, forbid_unknown_fields=True):
    symbol: str


class Pause(msgspec.Struct, forbid_unknown_fields=True):
    paused: bool = True


class Pin(msgspec.Struct, forbid_unknown_fields=True):
    symbol: str
    pinned: bool = True


class Exclude(msgspec.Struct, forbid_unknown_fields=True):
    symbol: str
    first_ns: Time
    last_ns: Time
    excluded: bool = True


async def _content(request: HttpRequest) -> bytes:
    return await request.body()


Content = Annotated[bytes, Depends(_content)]


def application(observer: Observer, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)
    page = (files("streamer.web") / "page.html").read_text(encoding="utf-8")

    @app.middleware("http")
    async def guard(
        request: HttpRequest, answer: Callable[[HttpRequest], Awaitable[Response]]
    ) -> Response:
        try:
            access.check(request)
            response = await answer(request)
        except HTTPException as refusal:
            # The page holds no data, and is where a person is asked for the token.
            asks = refusal.status_code == 401 and request.scope["path"] == "/"
            response = (
                HTMLResponse(page, 401)
                if asks
                else _json({"detail": refusal.detail}, refusal.status_code)
            )
            response.headers.update(refusal.headers or {})
        response.headers.update(_HEADERS)
        return response

    for kind in (StreamerError, ModelError):
        app.add_exception_handler(kind, lambda _, error: _json({"detail": str(error)}, 409))
    app.add_exception_handler(
        ClientDisconnect, lambda *_: _json({"detail": "the body was cut short"}, 400)
    )
    app.add_exception_handler(
        OSError, lambda _, error: _json({"detail": f"the store failed: {error}"}, 503)
    )
    app.add_exception_handler(
        RequestValidationError, lambda _, error: _json({"detail": _first_cause(error)}, 422)
    )
    app.get("/")(lambda: HTMLResponse(page))
    _add_health(app, observer)
    _add_views(app, observer)
    _add_requests(app, observer)
    _add_policy(app, observer)
    return app


def _add_health(app: FastAPI, observer: Observer) -> None:
    meter, metrics = observer.daemon.meter, registry(observer)

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/healthz")
    async def alive() -> Response:
        turning = time.monotonic() < meter.alive_at + _STALLED_SECONDS
        return _json({"alive": turning}, 200 if turning else 503)

    @app.get("/readyz")
    async def ready() -> Response:
        return _json({"ready": meter.connected}, 200 if meter.connected else 503)


def _add_views(app: FastAPI, observer: Observer) -> None:
    store = observer.daemon.store

    @app.get("/v1/status")
    def status() -> Response:
        return _json(observer.status())

    @app.get("/v1/predictions")
    def predictions(symbol: str | None = None) -> Response:
        symbols = [each for each in observer.status().symbols if symbol in (None, each.symbol)]
        if symbol is not None and not symbols:
            raise HTTPException(404, f"no symbol is called {symbol!r}")
        return _json([each.prediction for each in symbols if each.prediction])

    @app.get("/v1/verdicts")
    def verdicts(
        symbol: str | None = None, limit: Annotated[int, Query(ge=1, le=10_000)] = 100
    ) -> Response:
        return _json(Requests(store).verdicts(symbol, limit))

    @app.get("/v1/scores")
    def scores(symbol: str) -> Response:
        found = next((each for each in observer.status().symbols if each.symbol == symbol), None)
        if found is None:
            raise HTTPException(404, f"no symbol is called {symbol!r}")
        return _json(recent_scores(store, found.partition, symbol))


def _add_requests(app: FastAPI, observer: Observer) -> None:
    requests, lock = Requests(observer.daemon.store), threading.Lock()

    def submit(action: Literal["adapt", "rollback"], asked: Adapt) -> Response:
        """A request that is still open stands for all repeats of it."""
        name, symbols = (
            f"{action}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}",
            _served(observer, asked.symbols),
        )
        request = Request(
            name,
            action,
            "operator",
            symbols,
            observer.daemon.clock(),
            asked.days,
            asked.rank,
            asked.dry_run,
        )
        with lock:
            waiting = [
                each
                for each in requests.open()
                if each.trigger == "operator" and not requests.is_answered(each)
            ]
            same = next(
                (
                    each
                    for each in waiting
                    if (each.order, each.symbols) == (request.order, symbols)
                ),
                None,
            )
            if same is None and len(waiting) >= _MOST_OPEN:
                raise HTTPException(
                    429, f"{_MOST_OPEN} requests are open already; wait for their verdicts"
                )
            if same is None:
                requests.submit(request)
        return _json({"id": (same or request).id, "symbols": symbols}, 202)

    @app.post("/v1/adaptations")
    def adapt(content: Content) -> Response:
        return submit("adapt", _parsed(content, Adapt))

    @app.post("/v1/rollbacks")
    def roll_back(content: Content) -> Response:
        return submit("rollback", Adapt([_parsed(content, Rollback).symbol]))

    @app.get("/v1/adaptations/{name}")
    @app.get("/v1/rollbacks/{name}")
    def progress(name: str) -> Response:
        if (found := requests.progress(name)) is None:
            raise HTTPException(404, "no request has this id")
        return _json(found)


def _add_policy(app: FastAPI, observer: Observer) -> None:
    store = observer.daemon.store

    @app.get("/v1/policy")
    def policy() -> Response:
        return _json(store.policy())

    @app.post("/v1/pause")
    def pause(content: Content) -> Response:
        paused = _parsed(content, Pause).paused
        return _json(store.amend(lambda policy: replace(policy, paused=paused)))

    @app.post("/v1/pins")
    def pin(content: Content) -> Response:
        asked = _parsed(content, Pin)
        if asked.symbol not in store.policy().pinned:
            _served(observer, [asked.symbol])
        return _json(
            store.amend(
                lambda policy: replace(
                    policy, pinned=_toggled(policy.pinned, asked.symbol, asked.pinned)
                )
            )
        )

    @app.post("/v1/exclusions")
    def exclude(content: Content) -> Response:
        asked, excluded = _parsed(content, Exclude), store.policy().excluded
        span = Span(asked.symbol, asked.first_ns, asked.last_ns)
        if not asked.excluded and span not in excluded:
            raise HTTPException(404, "no exclusion has this symbol and these times")
        if asked.excluded:
            _served(observer, [asked.symbol])
            if span.first_ns > span.last_ns:
                raise HTTPException(422, "the stretch ends before it begins")
            if len(excluded) >= _MOST_EXCLUSIONS:
                raise HTTPException(
                    409, f"the store has {_MOST_EXCLUSIONS} exclusions already; undo old ones"
                )
        return _json(
            store.amend(
                lambda policy: replace(
                    policy, excluded=_toggled(policy.excluded, span, asked.excluded)
                )
            )
        )

    @app.post("/v1/base")
    def replace_base(content: Content) -> Response:
        bases.install(store, Model.from_bytes(content))
        return _json(store.policy())


def _served(observer: Observer, asked: list[str] | None) -> tuple[str, ...]:
    served = observer.symbols()
    if unknown := sorted(set(asked or ()) - set(served)):
        raise HTTPException(404, f"no served symbol is called {unknown[0][:200]!r}")
    if not served:
        raise HTTPException(409, "no symbol is served yet")
    return tuple(sorted(set(asked or served)))


def _toggled(members: tuple[Body, ...], member: Body, wanted: bool) -> tuple[Body, ...]:
    return (*(each for each in members if each != member), *[member] * wanted)


def _parsed(content: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(content or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HTTPException(422, f"the body is wrong: {error}") from None


def _first_cause(error: Any) -> str:
    first = error.errors()[0]
    return f"{first['loc'][-1]}: {first['msg']}"


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
